"""Accepting the results of a compiler that does not round a literal to the dtype of its tensor.

``torch.full(size, 0.1, dtype=torch.float16)`` holds 0.09998 in eager mode, and so it does in the reference. A compiler
that fuses this step with the next may keep 0.1 in float32, as inductor does. Likewise it may keep a float32 literal in
float64. Both results are correct. The second one is stored as another correct value of each element (see sides.py), so
the error budget stays as it is.

A step is one ATen op in the call's trace. A record is what a golden stores about one tensor.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import combinations
from typing import Any

import torch

from goldens.arrays.content import Array
from goldens.compare.rules import ComparisonOptions, Expected, judge
from goldens.compare.rules.budget import Budgeted
from goldens.execution.budgets import storage
from goldens.execution.budgets.ambiguity import sides
from goldens.execution.budgets.context import DerivationContext
from goldens.execution.tracing import aten
from goldens.execution.tracing.rerun import RERUN_ERRORS, Arguments, Rerun, run_step
from goldens.execution.tracing.trace import NARROWER_THAN_DOUBLE, Step

_MAX_STEPS_FOR_SUBSETS = 3  # each subset costs a rerun
_MAX_SYSTEMATIC_SCORE = 1 / 2  # a kernel adds its own errors to those of the rerun


def allow_unrounded_literals(
    context: DerivationContext, chosen: Mapping[str, Expected], alternatives: Mapping[str, sides.Alternatives]
) -> None:
    """Let the records ``chosen`` accept the results of reruns in which literals keep more precision.

    The results are added to a tensor's ``alternatives``, for the caller to write. A sum that has none gets them in its
    record here.
    """
    sums = {
        name: sides.Alternatives(record)
        for name, record in chosen.items()
        if name not in alternatives and isinstance(record, Budgeted) and record.low is None
    }
    collected = {**alternatives, **sums}
    names_by_rerun: dict[tuple[tuple[Step, ...], torch.dtype], list[str]] = defaultdict(list)
    for name in collected:
        for rerun in _reruns(context.steps_behind(name)):
            names_by_rerun[rerun].append(name)
    for (unrounded, dtype), names in names_by_rerun.items():
        with suppress(*RERUN_ERRORS):
            hook, refs = partial(_run_unrounded, unrounded, dtype), {name: context.refs[name] for name in names}
            for name, values in Rerun(context.trace, context.precision, hook).arrays(refs).items():
                _add(collected[name], values)
    for sum_alternatives in sums.values():
        sum_alternatives.write_to_record()


def _reruns(steps: list[Step]) -> Iterator[tuple[tuple[Step, ...], torch.dtype]]:
    """Yield the reruns for a tensor with these ``steps``: those whose literals are kept, and the dtype to keep them in.

    A compiler may still round some literals, for example those that go into a library's kernel. So each subset is
    tried, if there are only a few.
    """
    literal_steps = [step for step in steps if step.rounded_literals]
    for dtype in (torch.float32, torch.float64):
        fusable = [
            step
            for step in literal_steps
            if step.results[0].dtype != dtype
            and any(step.feeds(later) and _shows_extra_bits(later, step.results[0].dtype, dtype) for later in steps)
        ]
        sizes = range(1, len(fusable) + 1) if len(fusable) <= _MAX_STEPS_FOR_SUBSETS else [len(fusable)]
        yield from ((subset, dtype) for size in sizes for subset in combinations(fusable, size))


def _shows_extra_bits(step: Step, narrow: torch.dtype, wide: torch.dtype) -> bool:
    """Return whether the result of ``step`` may change if an input of the dtype ``narrow`` is kept in ``wide``."""
    if wide == torch.float64:
        return any(ref.dtype in NARROWER_THAN_DOUBLE for ref in step.results)
    changes_dtype = any(ref.dtype != narrow for ref in step.results)
    return step.rounds or (step.name not in aten.SELECTIONS and (changes_dtype or step.is_discontinuous))


def _run_unrounded(unrounded: Collection[Step], dtype: torch.dtype, step: Step, args: Arguments) -> Any:
    """Run ``step``. If it is one of ``unrounded``, its literals have the precision of ``dtype``."""
    names = step.rounded_literals if step in unrounded else ()
    return run_step(step, args | {name: torch.tensor(step.args[name], dtype=dtype).item() for name in names})


def _add(alternatives: sides.Alternatives, values: Array) -> None:
    """Add the result ``values`` to ``alternatives``.

    A literal moves all its elements in one direction. If that would look like a systematic error, even the elements
    that are within their bounds are kept, because the tests for systematic error ignore those with two values.
    """
    record, leans = alternatives.record, False
    if isinstance(record, Budgeted):
        values = storage.narrowed_reference(sides.comparable(record, values), record.dtype)  # as the reference is
        returned = {record.name: storage.round_to(values, record.dtype)}
        leans = abs(judge(record, returned, ComparisonOptions()).systematic_error) > _MAX_SYSTEMATIC_SCORE
    alternatives.add(values, even_if_passing=leans)
