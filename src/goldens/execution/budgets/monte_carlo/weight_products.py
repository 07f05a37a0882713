"""Cheaper Monte Carlo runs for a call that multiplies by large weights, as a block of a language model does.

Nearly all the time of such a call goes into its matrix products, and calibration.py and native_errors.py repeat the
call many times. A *weight* here is a large input that the call uses only as the right factor of ``mm`` or ``addmm``.
Such a step is a *weight product*. A step is one ATen op in the call's trace. eps is a dtype's machine epsilon.

The runs keep each weight as it is stored, and widen only one block of it at a time. So they make no copy of a weight.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch

from goldens.execution.base.tensors import is_real_float
from goldens.execution.budgets.monte_carlo.noise import Noise, absolute
from goldens.execution.budgets.monte_carlo.op_families.base import is_foreach
from goldens.execution.tracing import aten
from goldens.execution.tracing.rerun import Arguments, TensorChange, run_step
from goldens.execution.tracing.trace import Ref, Step, Trace, float_bits, is_half, refs_in

WEIGHT = "mat2"  # the name of the right factor
_MIN_WEIGHT_ELEMENTS = 1 << 18
_BLOCK_ELEMENTS, _MIN_BLOCK_COLUMNS = 1 << 21, 64
_MIN_WIDENED_TERMS = 1 << 26  # a half-precision product with fewer terms in all is quick on any CPU
# The float32 run of a pair moves a product by this many times the difference that the pair before had there. That is
# about how far it would move if the earlier weights were perturbed.
_MOVE_PER_DIFFERENCE = 8

# For each weight product, its left factor and its result in the reference run, as float32.
References = Mapping[Step, tuple[torch.Tensor, torch.Tensor]]


def find_weight_products(trace: Trace) -> dict[Step, Ref]:
    """Return the weight products of ``trace``, each with its weight."""
    found = {step: step.args[WEIGHT] for step in trace.steps if _multiplies_by_large_input(trace, step)}
    otherwise_used = {
        ref.storage
        for step in trace.steps
        for ref in refs_in(value for name, value in step.args.items() if step not in found or name != WEIGHT)
    }
    return {step: weight for step, weight in found.items() if weight.storage not in otherwise_used}


def _multiplies_by_large_input(trace: Trace, step: Step) -> bool:
    """Return whether ``step`` is left @ weight, with or without a bias, and with no scale, ``out=`` or cast."""
    if step.name not in ("mm", "addmm") or step.written or is_foreach(step):
        return False
    storage = step.args[WEIGHT].storage
    dtype, length = trace.storages[storage]
    return (
        length >= _MIN_WEIGHT_ELEMENTS
        and {step.arg("alpha"), step.arg("beta")} <= {None, 1}
        and storage in trace.initial_values
        and is_real_float(dtype)
        and float_bits(dtype) in (16, 32)
        and all(ref.dtype == dtype and 0 not in ref.shape for ref in step.inputs + step.results)
    )


def _left_name(step: Step) -> str:
    """Return the name of the left factor of the weight product ``step``."""
    return "mat1" if step.name == "addmm" else "self"


def _times_weight(left: torch.Tensor, weight: torch.Tensor, change: TensorChange | None = None) -> torch.Tensor:
    """Return the float32 matrix ``left`` times ``weight``. ``change`` is applied to each block of the weight."""
    columns = max(_MIN_BLOCK_COLUMNS, _BLOCK_ELEMENTS // len(weight))
    products = []
    for stored in weight.split(columns, dim=1):
        block = stored.float()
        if change:  # it is several times as fast on rows that are contiguous
            block = change(block.T).T if block.stride(0) == 1 else change(block)
        products.append(left @ block)
    return torch.cat(products, dim=1)


def run_with_changed_weight(step: Step, args: Arguments, change: TensorChange | None) -> torch.Tensor:
    """Run the weight product ``step`` in float32, with any elementwise ``change`` applied to its weight."""
    product = _times_weight(args[_left_name(step)], args[WEIGHT], change)
    return product.add_(args["self"]) if step.name == "addmm" else product


def run_if_changed(references: References, changed: Collection[Step], step: Step, args: Arguments) -> Any:
    """Run ``step`` in a float32 run that adds errors only to the steps ``changed``.

    A weight product that none of those errors reaches gives its result from ``references``.
    """
    if step not in references:
        return run_step(step, args)
    if any(other is step or other.feeds(step) for other in changed):
        return run_with_changed_weight(step, args, None)
    return references[step][1].clone()


def run_widened(step: Step, args: Arguments) -> Any:
    """Run ``step``. If it is a large half-precision matrix product, compute it in float32 and round its result.

    PyTorch's own kernels add in float32 too, but take five times as long on a CPU without half-precision arithmetic.
    """
    if step.name not in aten.PRODUCTS or step.written or is_foreach(step):
        return run_step(step, args)
    left, result = step.inputs[-2], step.results[0]
    is_large = math.prod(result.shape) * left.shape[-1] >= _MIN_WIDENED_TERMS
    if not (is_large and is_real_float(left.dtype) and is_half(left.dtype)):
        return run_step(step, args)
    widened = {name: value.float() if torch.is_tensor(value) else value for name, value in args.items()}
    return run_step(step, widened).to(result.dtype)


class PairedProducts:
    """Runs the weight products for pairs of runs, with at most one multiplication for a pair.

    native_errors.py measures how far a run in the call's own dtypes is from a float32 run, near the call's inputs. Only
    that difference matters, and a product is linear. So the float32 run takes the product's result from the reference
    run, and moves it a little. The native run then adds weight times the difference of the two runs' operands.

    For each pair, make the float32 run with ``run_in_float32``, and then the native run with ``run_natively``.

    Args:
        references: What the reference run gave.
        noise: The source of the random moves.
        move_eps: The result moves as if each factor were off by this many eps.
    """

    def __init__(self, references: References, noise: Noise, move_eps: float) -> None:
        self._references, self._noise, self._move_eps = references, noise, move_eps
        self._move_sizes: dict[Step, torch.Tensor] = {}
        self._in_float32: dict[Step, tuple[Arguments, torch.Tensor]] = {}  # its other operands, and its result
        self._differences: dict[Step, torch.Tensor] = {}  # of its results in the pair before

    def run_in_float32(self, step: Step, args: Arguments) -> Any:
        """Run one step of the float32 run.

        A weight product gives its moved reference. The move makes each pair round other values, and takes an element
        near a kink, as that of ``relu``, to both sides. A whole column shares one draw, so equal rows round alike.
        """
        if step not in self._references:
            return run_step(step, args)
        left, reference = self._references[step]
        if step not in self._move_sizes:
            squares = _times_weight(left.square(), args[WEIGHT], torch.square)  # of the terms of each element
            self._move_sizes[step] = (2 * squares).sqrt().hypot(reference).nan_to_num(0, 0)
        scale = self._move_eps * torch.finfo(step.results[0].dtype).eps
        draws = self._noise.perturbed(torch.zeros(reference.shape[1], dtype=torch.float32), [absolute(1.0)], scale)
        moved = reference.addcmul(self._move_sizes[step], draws)
        if step in self._differences:
            moved.add_(self._differences.pop(step), alpha=_MOVE_PER_DIFFERENCE)
        operands = {name: value.clone() for name, value in args.items() if torch.is_tensor(value) and name != WEIGHT}
        self._in_float32[step] = operands, moved
        return moved.clone()  # a later step may write to it

    def run_natively(self, step: Step, args: Arguments) -> Any:
        """Run one step of the run in the call's own dtypes."""
        if step not in self._references:
            return run_widened(step, args)
        operands, moved = self._in_float32.pop(step)
        # Equal infinities do not differ.
        differences = {name: torch.where(args[name] == wide, 0, args[name] - wide) for name, wide in operands.items()}
        left = differences.pop(_left_name(step))
        difference = _times_weight(left, args[WEIGHT]) if left.any() else torch.zeros_like(moved)
        for bias in differences.values():
            difference += bias
        self._differences[step] = difference.nan_to_num(0, 0, 0)
        return moved.add_(difference).to(step.results[0].dtype)


def left_and_result(step: Step, args: Arguments, result: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the entry in ``References`` of the weight product ``step``, from its ``args`` and its ``result``."""
    return args[_left_name(step)].to(torch.float32, copy=True), result.to(torch.float32, copy=True)
