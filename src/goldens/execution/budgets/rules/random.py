"""Deriving the ``random`` rule, for the tensors that depend on the draws of a random op.

The rule needs each element as ``offset + slope * draw``. So the draws are followed through the trace, which may only
copy, add and scale them. Two reruns, in which every draw is 0 and then 1, give the offset and the slope. Two more, on
magnitudes, bound the rounding errors (Higham, "Accuracy and Stability of Numerical Algorithms", 2002, section 3.3).

A step is one ATen op in the trace, and a ``Ref`` is a tensor in it. The draws of all the steps are numbered in one row.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from goldens.arrays.content import Array, fast_digest
from goldens.compare.draws import judging
from goldens.compare.draws.distributions import smallest_kept
from goldens.compare.rules.random import Random
from goldens.execution.base.tensors import dtype_name, is_inexact, is_real_float
from goldens.execution.budgets.context import DerivationContext
from goldens.execution.budgets.rules.random_ops import Draws, cannot_judge, describe_draws
from goldens.execution.tracing import aten
from goldens.execution.tracing.rerun import Arguments, Rerun, as_float64, native_dtype, run_step
from goldens.execution.tracing.trace import Ref, Step, Trace, refs_in

_SUMS = aten.op_names("add sub rsub")
_PRODUCTS = aten.op_names("mul div neg native_dropout_backward rrelu_with_noise_backward")
_COPIES = aten.CASTS | {"clone"}
_SCALING_DRAWS = aten.op_names("native_dropout rrelu_with_noise rrelu_with_noise_functional")  # they scale an input
# These ops use only the shape of their tensor argument.
_SHAPE_ONLY = aten.UNINITIALISED | aten.op_names("zeros_like ones_like full_like new_zeros new_ones new_full zero")
_SCALABLE = ("Bernoulli", "uniform", "closed uniform", "normal", "exponential")  # their draws have no large outliers
_MAX_RELATIVE_ERROR = 1 / 4


def derive(context: DerivationContext, names: list[str]) -> Iterator[Random]:
    """Yield a record for each of the tensors ``names`` that depends on a draw.

    Raises:
        Unrecordable: If the call draws, and the rule cannot describe what it does with the draws.
    """
    trace = context.trace
    sources = {step: _draws_of(step, trace) for step in trace.steps if step.draws}
    if not sources:
        return
    numbers = _follow_draws(trace, list(sources))
    starts = np.cumsum([0, *(math.prod(step.results[0].shape) for step in sources)])
    records = []
    for name in names:
        index = _view(numbers, trace, context.refs[name]).reshape(-1).numpy()
        if (index < 0).all():
            continue
        source = int(np.searchsorted(starts, index.max(), "right")) - 1
        if index[index >= 0].min() < starts[source]:
            raise cannot_judge(f"{name} has the draws of several random ops")
        step = list(sources)[source]
        index = np.where(index < 0, -1, index - starts[source])
        records.append(_record(context, name, source, step, sources[step], index))
    if not records:
        raise cannot_judge("no tensor that it returns or writes has the draws")
    scaled = {record.source for record in records if record.slope is not None}
    for record in records:
        if record.distribution == "uniform" and record.source in scaled:
            record.distribution = "closed uniform"
        digests = "".join(map(fast_digest, record.facts().values())).encode()
        record.arrays_digest = fast_digest(np.frombuffer(digests, np.uint8))
    judged = judging.sources_of(records)
    for group in judged:
        if group.records[0].distribution.startswith(("permutation", "categorical")) and not group.is_seen.all():
            raise cannot_judge("its results have only a part of the indices that it draws")
    judging.plan_calls(judged)
    yield from records


def _draws_of(step: Step, trace: Trace) -> Draws:
    """Return what ``step`` draws. Its tensor parameters must be the same for every correct kernel."""

    def value_of(ref: Ref) -> torch.Tensor:
        before = trace.steps_in_mask(step.upstream)
        for earlier in before:
            if earlier.draws or earlier.rounds or earlier.narrows or earlier.gives_indices:
                raise cannot_judge(f"a parameter of {step.name} comes from {earlier.name}, where kernels may differ")
        return Rerun(trace, native_dtype).run(before).view(ref)

    return describe_draws(step, value_of)


def _view(numbers: dict[int, torch.Tensor], trace: Trace, ref: Ref) -> torch.Tensor:
    """Return the number of the draw in each element of ``ref``, or -1, as a view into ``numbers`` if possible."""
    if ref.storage not in numbers:
        return torch.tensor(-1).expand(ref.shape)
    if ref.dtype != trace.storages[ref.storage][0] or ref.conj or ref.neg:
        raise cannot_judge("its draws are viewed as another dtype, conjugated or negated")
    return numbers[ref.storage].as_strided(ref.shape, ref.strides, ref.offset)


def _follow_draws(trace: Trace, sources: list[Step]) -> dict[int, torch.Tensor]:
    """Return the number of the draw in each element, or -1, for each storage that has had draws."""
    numbers: dict[int, torch.Tensor] = {}
    count = 0
    for step in trace.steps:
        is_overwriting = step.name in ("copy", "fill") or (step in sources and step.name not in _SCALING_DRAWS)
        read = [value for key, value in step.args.items() if key not in step.destinations]
        read = [] if step.name in _SHAPE_ONLY else read[1:] if is_overwriting else read
        drawn = [ref for ref in refs_in(read) if ref.storage in numbers and (_view(numbers, trace, ref) >= 0).any()]
        if drawn and (step in sources or not _is_linear(step, drawn)):
            raise cannot_judge(f"goldens cannot follow its draws through {step.name}")
        if step in sources:
            shape = step.results[0].shape
            found = torch.arange(count, count + math.prod(shape)).view(shape)
            count += math.prod(shape)
        elif drawn:
            both = torch.stack(torch.broadcast_tensors(*(_view(numbers, trace, ref) for ref in drawn)))
            found = both.amax(0)
            if ((both != found) & (both >= 0)).any():
                raise cannot_judge(f"{step.name} combines several draws in one element")
        elif is_overwriting or step.name == "zero":
            found = torch.tensor(-1)
        else:
            continue
        for ref in step.results:
            if ref.storage not in numbers and (drawn or step in sources):
                numbers[ref.storage] = torch.full((trace.storages[ref.storage][1],), -1)
            if ref.storage in numbers:
                if 0 in [stride for stride, size in zip(ref.strides, ref.shape) if size > 1]:
                    raise cannot_judge("it writes draws to elements that share memory")
                _view(numbers, trace, ref).copy_(found)
    return numbers


def _is_linear(step: Step, drawn: list[Ref]) -> bool:
    """Return whether ``step`` only copies, scales or adds the elements of ``drawn``, its inputs that have draws."""
    is_foreach = isinstance(step.arg("self"), list)
    if is_foreach or len(set(step.results)) != 1 or (len(drawn) > 1 and step.name not in _SUMS):
        return False
    target = step.results[0].dtype
    if step.name in _COPIES:
        return target == drawn[0].dtype or (is_real_float(target) and target.itemsize > 1)
    if step.name == "div" and (step.arg("other") == drawn[0] or step.arg("rounding_mode")):
        return False
    return step.name in _SUMS | _PRODUCTS and is_real_float(target)


def _record(context: DerivationContext, name: str, source: int, step: Step, draws: Draws, index: Array) -> Random:
    """Return the record of the tensor ``name``, whose elements have the ``draws`` of ``step`` at the flat ``index``."""
    ref, dtype = context.refs[name], step.results[0].dtype
    parameters = [step.arg(key) for key in ("self", "p", "mean", "std") if "_like" not in step.name]
    inexact = [tensor.dtype for tensor in refs_in([parameters, step.results]) if is_inexact(tensor.dtype)]
    first, second = (value if isinstance(value, np.ndarray) else None for value in (draws.first, draws.second))
    record = Random(
        name=name,
        dtype=context.dtype_of(name),
        values=np.zeros(ref.shape, context.native_results[name].dtype),
        source=source,
        distribution=draws.distribution,
        parameters=[None if isinstance(value, np.ndarray) else value for value in (draws.first, draws.second)],
        first=first,
        second=second,
        draws_shape=list(draws.shape),
        draws_dtype=dtype_name(dtype),
        coarsest_dtype=dtype_name(_coarsest(inexact)),
    )
    steps = context.steps_behind(name)
    changes = [later for later in steps if step.feeds(later) and later.name not in _SHAPE_ONLY]
    is_copy = all(later.name in _COPIES for later in changes) and step.name not in _SCALING_DRAWS
    is_copy &= all(result.dtype == dtype for later in changes for result in later.results)
    is_mask = step.name == "native_dropout" and ref.dtype == torch.bool
    is_direct = (is_copy or is_mask) and index.min() >= 0
    if dtype.is_complex:
        index = (2 * index[:, None] + np.arange(2)).reshape(-1)
    if not np.array_equal(index, np.arange(math.prod(draws.shape))):
        record.draw_index = index
    if is_direct:
        return record
    if draws.distribution not in _SCALABLE or dtype.is_complex or ref.dtype.is_complex:
        raise cannot_judge(f"goldens can judge the draws of {step.name} only if {name} is nothing but those draws")
    return _with_linear_form(record, context.trace, ref, step, steps)


def _coarsest(dtypes: list[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def _with_linear_form(record: Random, trace: Trace, ref: Ref, source: Step, steps: list[Step]) -> Random:
    """Return ``record`` with the offset, the slope and the allowed errors of ``ref``, which ``steps`` compute."""
    for step in steps:
        is_modelled = step.draws or step.name in _SUMS | _PRODUCTS | _COPIES
        # An exact step must not come after a rounding, nor a division after a difference that may have cancelled.
        operands = refs_in([step.arg("other")]) if step.name == "div" else [] if is_modelled else step.inputs
        is_unsure = step.name not in _SHAPE_ONLY and trace.roundings_before(step, operands)
        if is_unsure or (not is_modelled and (step.rounds or step.gives_indices)) or step.arg("rounding_mode"):
            raise cannot_judge(f"goldens cannot bound the rounding errors of {step.name} together with its draws")
    dtypes = {result.dtype for step in steps for result in step.results if is_inexact(result.dtype)} or {torch.float32}
    eps, tiny = torch.finfo(_coarsest(list(dtypes))).eps, max(smallest_kept(dtype_name(dtype)) for dtype in dtypes)
    # A kernel may round its scale and the inverse of that too. It may also compute 1 - p from a p in float32.
    relative = eps * (max(sum(step.rounds or step.narrows for step in steps if not step.draws), 2) + 2) / 2
    if record.distribution == "Bernoulli" and record.parameters[0]:
        relative += min(eps, torch.finfo(torch.float32).eps) / max(record.parameters[0], 1e-4)

    def rerun(draw: float, floor: float | None) -> Array:
        def hook(step: Step, args: Arguments) -> Any:
            if step.draws:
                return _run_with_draws(step, args, draw, floor is not None)
            return run_step(step, args) if floor is None else _run_on_magnitudes(step, args, floor)

        return Rerun(trace, as_float64, hook).run(steps).view(ref).double().reshape(-1).numpy()

    distribution = judging.Source([record]).distribution
    reach = judging.for_elements(np.maximum(np.abs(distribution.low), np.abs(distribution.high)), record)
    with np.errstate(all="ignore"):
        offset, size = rerun(0, None), np.abs(rerun(0, tiny / relative))
        slope, growth = rerun(1, None) - offset, np.abs(np.abs(rerun(1, tiny / relative)) - size)
        largest = min(torch.finfo(dtype).max for dtype in dtypes)
        is_open = ~((size + growth * np.maximum(reach, 1)) * (1 + relative) < largest) | ~np.isfinite(slope)
        absolute_error, relative_error = relative * size + tiny, relative * growth / np.abs(slope)
        is_hidden = is_open | ~(relative_error < _MAX_RELATIVE_ERROR)
        absolute_error += np.where(is_hidden, (relative * growth + np.abs(slope)) * reach, 0)
    return replace(
        record,
        offset=_compact(np.where(is_open, 0, offset)),
        slope=_compact(np.where(is_hidden, 0, slope)),
        absolute_error=_compact(np.where(is_open, 0, absolute_error)),
        relative_error=_compact(np.where(is_hidden, relative, relative_error).astype(np.float32)),
        is_open=is_open if is_open.any() else None,
    )


def _compact(values: Array) -> Array:
    """Return only the first of ``values`` if they are all equal, and otherwise all."""
    return values[:1].copy() if (values == values[0]).all() else values


def _run_with_draws(step: Step, args: Arguments, draw: float, on_magnitudes: bool) -> list[torch.Tensor]:
    """Do what the random ``step`` does if every draw is ``draw``, and return its outputs."""
    if step.name == "native_dropout":
        results = [args["input"] * (draw / (1 - args["p"]) if args["p"] < 1 else 0), torch.tensor(bool(draw))]
    elif step.name in _SCALING_DRAWS:
        noise = torch.where(args["self"] <= 0, draw, 1.0)
        results = [args["self"] * noise, noise]
        if "noise" in step.written:
            args["noise"].copy_(noise)
    else:
        results = [torch.tensor(draw)]
    results = [result.abs() if on_magnitudes and result.is_floating_point() else result for result in results]
    for key, result in zip(sorted(step.written - {"noise"}), results):
        args[key].copy_(result)
    return [result.expand(output.shape) for result, output in zip(results, refs_in(step.outputs))]


def _run_on_magnitudes(step: Step, args: Arguments, floor: float) -> Any:
    """Run ``step`` so that nothing cancels: a sum or a product gets magnitudes, and a difference adds them.

    A magnitude that is not zero is raised to ``floor``, so that the bound covers a kernel that flushes subnormals.
    """
    if step.name not in _SUMS | _PRODUCTS or not step.rounds:
        return run_step(step, args)

    def magnitude(key: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and is_real_float(value.dtype) and key not in step.destinations:
            is_divisor = (step.name, key) == ("div", "other")
            raised = value.abs() if is_divisor else value.abs().clamp_min(floor) * (value != 0)
            return value.copy_(raised) if key in step.written else raised
        return abs(value) if isinstance(value, (int, float)) and not isinstance(value, bool) else value

    args = {key: magnitude(key, value) for key, value in args.items()}
    if step.name in ("sub", "rsub"):
        args["alpha"] = -args.get("alpha", 1)
    return run_step(step, args)
