"""Facts for the `sum` rule: outputs that are one sum, or one matrix product, of exactly known terms."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from goldens.arrays.content import Array
from goldens.execution.facts import aten, storing
from goldens.execution.facts.rerun import Arguments, Rerun, input_cast, run_step, wide
from goldens.execution.facts.trace import Ref, Step, Trace, bits, flat, inexact_steps
from goldens.execution.tensors import dtype_name, to_array

_PROBED_SUMS, _PROBED_PRODUCTS, _PROBED_TERMS = 1024, 256, 1 << 24
_NUMBERING_OFFSET = 2.0**30 + 1 / math.pi  # no narrower dtype holds such a number, so data is not mistaken for one


@dataclass
class _Terms:
    """About each output of one step, in that output's shape or broadcastable to it."""

    count: int
    probe: torch.Tensor  # the terms of a few outputs, one output to a row
    facts: dict[str, torch.Tensor]
    params: dict[str, bool] = field(default_factory=dict)
    also_right: list[torch.Tensor] = field(default_factory=list)
    addend: torch.Tensor | None = None


@dataclass
class SumFacts:
    params: dict[str, Any]
    facts: dict[str, Array]
    centre: Array
    alternatives: list[Array]


def derive(trace: Trace, ref: Ref) -> SumFacts | None:
    """None unless the tensor's elements are those of a single sum or product."""
    steps = trace.behind([ref])
    inexact = inexact_steps(steps)
    cast = inexact[1] if len(inexact) == 2 and inexact[1].narrows else None
    if cast and cast.results[0].dtype == ref.dtype and cast.upstream >> inexact[0].index & 1:
        inexact.pop()  # a float32 result cast to half precision is the one final rounding
    if len(inexact) != 1 or inexact[0].name not in aten.SUMS | aten.PRODUCTS:
        return None
    step = inexact[0]
    later = [it for it in steps if it.upstream >> step.index & 1]
    rounded_once = step.results[0].dtype == ref.dtype or (
        step.results[0].dtype == torch.float32 and bits(ref.dtype) < 32
    )
    if not rounded_once or any(it.name not in ("clone", "copy", "_to_copy", "cat", "stack") for it in later):
        return None
    found: list[_Terms] = []

    def measuring(current: Step, args: Arguments) -> Any:
        if current is step:
            is_product = step.name in aten.PRODUCTS
            found.append(_product_terms(step, args, ref.dtype) if is_product else _sum_terms(step, args, trace))
        return run_step(current, args)

    centre = Rerun(trace, wide, measuring).arrays({"": ref})[""]
    origin = _origins(trace, step, ref)
    if origin is None:
        return None
    terms, dtype, shape = found[0], dtype_name(ref.dtype), step.results[0].shape

    def placed(fact: torch.Tensor) -> Array:
        return np.asarray(to_array(fact.expand(shape)).reshape(-1)[origin])

    double = storing.is_double(dtype)
    params = {
        "unit": 2.0**-53 if double else 2.0**-24,
        "terms": max(terms.count, 1),
        # A double-precision centre is no better than the kernel, so its own error is allowed for too.
        "deviations": round(
            max(4.0, 3 * _probe(to_array(terms.probe), double, step.name == "cumsum")) * (1 + double), 2
        ),
        "product": step.name in aten.PRODUCTS,
        "single_product": step.name in aten.PRODUCTS and bits(step.results[0].dtype) == 32,
        "rounds_product": False,
        "rounds_operand": False,
        **terms.params,
    }
    facts = {name: storing.rounded_up(placed(fact), dtype) for name, fact in terms.facts.items()}
    if terms.addend is not None:
        facts["addend"] = storing.round_to(placed(terms.addend), dtype)
    if step.name == "cumsum" and bits(ref.dtype) >= 32:  # the errors along one scan are one random walk
        params["distinct"] = storing.distinct_values(to_array(terms.probe.sum(1)))
    return SumFacts(params, facts, centre, [placed(it) for it in terms.also_right])


def _origins(trace: Trace, step: Step, ref: Ref) -> Array | None:
    """Which of the step's outputs each element of the tensor is, found by sending their numbers down the trace."""
    count = math.prod(step.results[0].shape)
    if ref.is_same_elements(step.results[0]) and trace.behind([ref])[-1] is step:
        return np.arange(count).reshape(ref.shape)

    def numbering(current: Step, args: Arguments) -> Any:
        result = run_step(current, args)
        if current is step:
            output = next(flat(result))
            output.copy_(torch.arange(count, dtype=torch.float64).reshape(output.shape) + _NUMBERING_OFFSET)
        return result

    numbers = Rerun(trace, wide, numbering).arrays({"": ref})[""].real - _NUMBERING_OFFSET
    whole = np.round(np.nan_to_num(numbers, nan=-1.0, posinf=-1.0, neginf=-1.0))
    valid = (np.abs(numbers - whole) < 1e-5) & (whole >= 0) & (whole < count)
    return whole.astype(np.intp) if valid.all() else None


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.isfinite().all() else torch.where(tensor.isfinite(), tensor, 0)


def _squares(tensor: torch.Tensor) -> tuple[torch.Tensor, float]:
    """Squared magnitudes, and the scale that was divided out first so that none overflows."""
    magnitudes = tensor.abs()
    scale = (float(magnitudes.max()) if magnitudes.numel() else 0.0) or 1.0
    scale = scale if not 1e-100 < scale < 1e100 else 1.0
    return magnitudes.div_(scale).square_(), scale


def _spread_out(count: int, most: int, terms: int) -> torch.Tensor:
    return torch.linspace(
        0, count - 1, min(count, most, max(1, _PROBED_TERMS // max(terms, 1))), dtype=torch.float64
    ).long()


def _sum_terms(step: Step, args: Arguments, trace: Trace) -> _Terms:
    shape = step.results[0].shape
    values = _finite(args["self"].to(wide(step.results[0].dtype)))
    values = torch.atleast_1d(values.diagonal() if step.name == "trace" else values)
    given = step.arg("dim")
    axes = sorted({axis % values.ndim for axis in flat(given)}) if given not in (None, []) else list(range(values.ndim))
    moved = values.movedim(axes, list(range(-len(axes), 0)))
    count = math.prod(values.shape[axis] for axis in axes)
    rows = moved.reshape(math.prod(moved.shape[: moved.ndim - len(axes)]), count)
    rows = rows / max(count, 1) if step.name == "mean" else rows
    squares, scale = _squares(rows)

    def per_output(terms: torch.Tensor) -> torch.Tensor:
        if step.name == "cumsum":
            return terms.cumsum(1).reshape(moved.shape).movedim(-1, axes[0]).reshape(shape)
        return terms.sum(1).reshape(shape)

    facts = {"norm": per_output(squares).sqrt() * scale}
    if step.name == "cumsum":
        facts["terms"] = per_output(torch.ones_like(squares))
    terms = _Terms(count, rows[_spread_out(len(rows), _PROBED_SUMS, count)], facts)
    if input_cast(step):
        # A compiler may fuse the cast of the input away, and so be nearer the true sum.
        uncast = Rerun(trace, wide).run(trace.in_mask(step.upstream)).view(step.args["self"])
        fused = {name: value for name, value in args.items() if name not in step.destinations}
        op = getattr(torch.ops.aten, step.name)
        terms.also_right = [op(**{**fused, "self": uncast})]
    return terms


def _product_terms(step: Step, args: Arguments, dtype: torch.dtype) -> _Terms:
    *addend, left, right = (
        it for name, it in args.items() if isinstance(it, torch.Tensor) and name not in step.destinations
    )
    shape = step.results[0].shape
    alpha, beta = (step.arg("alpha"), step.arg("beta")) if addend else (1, 0)
    left = left.conj() if step.name == "vdot" else left
    left, right = (
        left[(None,) * (3 - left.ndim)],
        (right[:, None] if right.ndim == 1 else right)[(None,) * (right.ndim < 3)],
    )
    poisoned = (left @ right).reshape(shape) * 0 if alpha == 0 else None
    left, right = _finite(left), _finite(right)
    count = left.shape[-1]
    (left_squares, left_scale), (right_squares, right_scale) = _squares(left), _squares(right)
    norm = (left_squares @ right_squares).sqrt().reshape(shape) * (left_scale * right_scale * abs(alpha))
    del left_squares, right_squares
    probed = _spread_out(math.prod(shape), _PROBED_PRODUCTS, count)
    batch, row, column = (
        torch.from_numpy(np.asarray(it)) for it in np.unravel_index(probed.numpy(), (*left.shape[:2], right.shape[2]))
    )
    terms = _Terms(count + (beta != 0), left[batch, row, :] * right[batch, :, column], {"norm": norm})
    terms.params["rounds_operand"] = alpha != 1
    bias = addend[0] * beta if beta != 0 else torch.zeros((), dtype=left.dtype)
    if beta != 0:
        terms.facts["norm"] = torch.hypot(norm, _finite(bias).abs())
    # One Ascend path rounds the product, and the scaled bias, to the output's dtype before it adds them.
    if alpha == beta == 1 and bits(dtype) < 32:
        terms.addend = _finite(bias)
    elif beta != 0 or alpha != 1:
        terms.params["rounds_product"] = True
        terms.facts["partial"] = torch.maximum(
            (left @ right).abs().reshape(shape) * abs(alpha), _finite(bias).abs() * (beta != 1)
        )
    if poisoned is not None:  # PyTorch says that beta=0 ignores NaN, and leaves alpha=0 open
        terms.also_right = [bias, poisoned + bias]
    return terms


def _probe(rows: Array, double: bool, scan: bool) -> float:
    """The worst error of three plain summation orders, in standard deviations of the model. Sorted input is bad."""
    if rows.shape[1] < 3 or not len(rows):
        return 0.0
    rows = np.concatenate([rows.real, rows.imag]) if rows.dtype.kind == "c" else rows
    with np.errstate(all="ignore"):
        rows = np.ldexp(rows, -np.frexp(np.abs(rows).max(axis=1, keepdims=True))[1])
        terms = rows if double else rows.astype(np.float32)
        exact = terms.astype(np.longdouble if double else np.float64)
        unit = np.finfo(terms.dtype).eps / 2

        def total(part: Array) -> Array:
            return np.cumsum(part, axis=1, dtype=terms.dtype)[:, -1:]

        truth = exact.sum(axis=1, keepdims=True)
        sigma = unit * np.sqrt(rows.shape[1] * ((exact**2).sum(axis=1, keepdims=True) + truth**2))
        orders = total(terms), total(terms[:, ::-1]), total(terms[:, ::2]) + total(terms[:, 1::2])
        errors = [np.abs(order - truth) / sigma for order in orders]
        if scan:
            truth = np.cumsum(exact, axis=1)
            sigma = unit * np.sqrt(np.arange(1, rows.shape[1] + 1) * (np.cumsum(exact**2, axis=1) + truth**2))
            errors.append(np.abs(np.cumsum(terms, axis=1, dtype=terms.dtype) - truth) / sigma)
    return float(max(np.nan_to_num(error, posinf=0.0).max() for error in errors))
