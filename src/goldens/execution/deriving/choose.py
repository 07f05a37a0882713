"""Choosing each tensor's rule from the ops behind it, in the order of the table of rules."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from goldens.arrays.content import Array
from goldens.compare.rule_table import derivers
from goldens.compare.rules import Expected
from goldens.compare.rules.budget import Budgeted
from goldens.compare.rules.exact import Exact
from goldens.execution.deriving import factors, overwrites, selections, sides
from goldens.execution.deriving.evidence import Evidence
from goldens.execution.tracing.trace import Trace
from goldens.execution.tracing.tracer import Traced
from goldens.model.case import Call
from goldens.model.ops import is_function

_SEED_DIGITS = 15  # of the case hash: 60 bits, which torch takes as a seed
_NOISE_SHARE = 1 / 2  # of the largest value: a median budget above it cannot tell much from anything


def choose_rules(
    traced: Traced, natives: Mapping[str, Array], call: Call, case_hash: str
) -> tuple[list[Expected], list[str]]:
    """A record for each of the native call's tensors, and notes on anything that a user should know."""
    refs = {name: traced.refs[name] for name in natives if name in traced.refs}
    evidence = Evidence(_as_asked(traced, call), refs, natives, call.reference, int(case_hash[:_SEED_DIGITS], 16))
    # Empty tensors stay exact, and so do Python numbers that no step rounded.
    chosen: dict[str, Expected] = {
        name: Exact(name=name, dtype=evidence.dtype_of(name), values=values) for name, values in natives.items()
    }
    waiting = [name for name in refs if natives[name].size]
    for derive in derivers():
        taken = {expected.name: expected for expected in derive(evidence, waiting)}
        chosen |= taken
        waiting = [name for name in waiting if name not in taken]
    sides.add_flips(evidence, chosen)
    return list(chosen.values()), evidence.notes + list(_warnings(evidence, chosen))


def may_be_refused(trace: Trace) -> bool:
    """Whether choosing rules could find that the call has no unique result."""
    return factors.decomposes(trace) or any(map(selections.leaves_choice_open, trace.steps))


def _as_asked(traced: Traced, call: Call) -> Trace:
    """A reference that widens to double says what the result is, not how precisely the device must work."""
    has_doubles = any(ref.dtype in (torch.float64, torch.complex128) for ref in traced.refs.values())
    return traced.trace.in_single_precision() if is_function(call.reference) and not has_doubles else traced.trace


def _warnings(evidence: Evidence, chosen: Mapping[str, Expected]) -> Iterator[str]:
    for name, expected in chosen.items():
        if isinstance(expected, Budgeted) and _is_mostly_noise(expected):
            yield f"{name} is mostly rounding noise, so a pass says little about its values"
    if overwrites.has_contested_writes(evidence.trace, list(evidence.refs.values())):
        yield (
            "an index repeats, and PyTorch leaves open which write wins; "
            "the golden holds the CPU's choice, so a right kernel may fail it"
        )


def _is_mostly_noise(expected: Budgeted) -> bool:
    everything = slice(None)
    with np.errstate(all="ignore"):
        centre, _, budget = expected.allowance(expected.centre_at(everything), everything, frozenset())
    largest = np.abs(centre[np.isfinite(centre)]).max(initial=0.0)
    return bool(largest and np.median(budget) > largest * _NOISE_SHARE)
