"""The other right answers near a discontinuity."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from goldens.arrays.content import Array
from goldens.execution.facts import aten, ties
from goldens.execution.facts.calibration import RERUN_ERRORS, can_jump
from goldens.execution.facts.rerun import (
    Arguments,
    Hook,
    Precision,
    Rerun,
    native,
    run_step,
    with_changed_inputs,
    working,
)
from goldens.execution.facts.trace import Ref, Step, Trace, bits, flat
from goldens.execution.tensors import from_array, is_inexact, to_array

_RUNS = 24  # in pairs of opposite signs, so that a lone boundary is always crossed
_ULPS_OF_DOUBT = 8


def flipped_runs(trace: Trace, refs: Mapping[str, Ref], precision: Precision, seed: int) -> Iterator[dict[str, Array]]:
    """Results with every doubtful comparison nudged either way, and open ties broken at random."""
    steps = trace.behind(refs.values())
    jumping = {step for step in steps if can_jump(trace, step)}
    tied = {step for step in steps if ties.leaves_choice_open(step)}
    if not jumping and not tied:
        return
    generator = torch.Generator().manual_seed(seed)

    def flipping(run: int, step: Step, args: Arguments) -> Any:
        if step not in jumping and step not in tied:
            return run_step(step, args)
        if step.name not in aten.SELECTIONS:
            return run_step(step, _nudged(trace, step, args, run))
        # A selection's values are continuous, so only its indices come from the nudged keys.
        keys = _nudged(trace, step, args, run) if step in jumping else args
        picks = [
            it.clone() for it in flat(_shuffled(step, keys, run, generator) if step in tied else run_step(step, keys))
        ]
        result = run_step(step, args)
        for output, pick in zip(flat(result), picks):
            if not is_inexact(output.dtype):
                output.copy_(pick)
        return result

    plans: list[tuple[Precision, Hook]] = [(precision, partial(flipping, run)) for run in range(_RUNS)]
    for level, hook in (*plans, (working, run_step), (native, run_step)):
        try:
            yield Rerun(trace, level, hook).arrays(refs)
        except RERUN_ERRORS:  # the flip changed a shape or an index's range; the other runs still count
            continue


def doubt(trace: Trace, step: Step, keys: torch.Tensor) -> torch.Tensor:
    """How far rounding may have moved each of a selection's keys."""
    return (_nudged(trace, step, {"self": keys}, 0)["self"] - keys).abs().nan_to_num(0)


def retied_run(trace: Trace, refs: Mapping[str, Ref], precision: Precision) -> tuple[dict[str, Array], int] | None:
    """The results with every open choice made the other way round, and the size of the largest tie."""
    largest = 1

    def reversing(step: Step, args: Arguments) -> Any:
        nonlocal largest
        result = run_step(step, args)
        if ties.leaves_choice_open(step) and args["self"].ndim:
            largest = max(largest, ties.largest_tie(args["self"], step))
            for output, other in zip(flat(result), [it.clone() for it in _shuffled(step, args, 0, torch.Generator())]):
                output.copy_(other.flip(step.arg("dim")) if step.arg("sorted") is False else other)
        return result

    if not any(map(ties.leaves_choice_open, trace.behind(refs.values()))):
        return None
    try:
        return Rerun(trace, precision, reversing).arrays(refs), largest
    except RERUN_ERRORS:
        return None


def _shuffled(step: Step, args: Arguments, run: int, generator: torch.Generator) -> Any:
    keys, axis = args["self"], step.arg("dim")
    if keys.ndim == 0:
        return run_step(step, args)
    size = keys.shape[axis]
    order = torch.arange(size).flip(0) if run == 0 else torch.randperm(size, generator=generator)
    *values, indices = flat(run_step(step, args | {"self": keys.index_select(axis, order)}))
    return [*values, order[indices]]


def _nudged(trace: Trace, step: Step, args: Arguments, run: int) -> Arguments:
    before = [it for it in trace.in_mask(step.upstream) if it.rounds or it.narrows]
    own = step.rounds and step.name in aten.SELF_ROUNDING
    subject = step.args.get("grid", step.inputs[0])

    def doubtful(name: str, ref: Ref) -> bool:
        computed = any(trace.writers.get(ref.storage, 0) >> it.index & 1 for it in before)
        return not name.startswith("grad") and not ref.dtype.is_complex and (computed or (own and ref == subject))

    dtypes = [ref.dtype for it in (*before, step) for ref in it.inputs + it.results if is_inexact(ref.dtype)]
    coarsest = min(dtypes, key=lambda dtype: -torch.finfo(dtype).eps)
    fine = _ULPS_OF_DOUBT * torch.finfo(working(coarsest)).eps
    coarse = torch.finfo(coarsest).eps * len(before or [step]) ** 0.5 if bits(coarsest) < 32 else 0.0
    # After a sum or a chain of ops, an error follows the typical size of the values rather than each one's own.
    single_product = len(before) <= 1 and all(it.name in ("mul", "div") or it.narrows for it in before)
    sizes = [
        it[it.isfinite()].abs()
        for name, it in args.items()
        if isinstance(step.args[name], Ref) and doubtful(name, step.args[name])
    ]
    typical = 0.0 if single_product or not sizes or not sizes[0].numel() else float(sizes[0].double().mean())
    absolute = typical * (fine + coarse * (len(before) > 1))
    reliable = all(it.name in aten.CORRECTLY_ROUNDED or it.narrows for it in before)

    def nudge(values: torch.Tensor) -> torch.Tensor:
        certain = (values == 0) | ~values.isfinite()
        if reliable and not own:
            certain |= values.to(coarsest).to(values.dtype) == values
        elif reliable and step.name in aten.QUOTIENTS and not isinstance(args["other"], list):
            divides = torch.fmod(values, args["other"]) == 0
            certain |= divides if divides.shape == values.shape else False
        step_size = values.abs() * (fine + coarse) + absolute
        return torch.where(certain, values, values + _signs(values, run) * step_size)

    return with_changed_inputs(step, args, nudge, doubtful)


def _signs(values: torch.Tensor, run: int) -> torch.Tensor:
    """A sign that depends on the value alone, so that a tensor still equals its own maximum."""
    if run < 2:
        return torch.full_like(values, 1 - 2 * run)
    words = np.array(to_array(values.double()), order="C").view(np.uint64).reshape(-1) + np.uint64(run // 2 << 32)
    for _ in range(2):
        words *= np.uint64(0x9E3779B97F4A7C15)
        words ^= words >> np.uint64(29)
    bit = (words >> np.uint64(40) & np.uint64(1)).astype(np.float64)
    return from_array((2 * bit - 1) * (1 - 2 * (run % 2))).reshape(values.shape).to(values.dtype)
