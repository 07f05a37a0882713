"""n and v of the `calibrated` rule, noted while the call runs in its widest precision."""

import math
from typing import Any

import torch

from goldens.execution.deriving import storing
from goldens.execution.tracing import aten
from goldens.execution.tracing.rerun import Arguments, run_step
from goldens.execution.tracing.trace import Ref, Step, flat

# Errors on equal terms grow with their number, not with its root. So with a chance c that two terms are equal, n
# counts as (n·c/20)² where that is more. Tuned; it cannot be more for n up to 20².
_REPEATS_PER_ROOT = 20
_SAMPLED_TERMS = 4096
_MOST_SQUARE_TO_VARIANCE = 1e30  # for a variance of zero


class Lengths:
    def __init__(self) -> None:
        self.terms: dict[Step, int] = {}  # n, for each step that reduces
        self.square_to_variance = 0.0  # v: E[x²] over the variance, which is what a one-pass variance loses

    def watch(self, step: Step, args: Arguments) -> Any:
        if step.rounds and (length := _reduction_length(step)) > 1:
            self.terms[step] = _with_repeats(length, args)
        result = run_step(step, args)
        ratios = _squared_mean_to_variance(step, args, result)
        if ratios is not None and ratios.numel():
            largest = float(ratios.nan_to_num(0, _MOST_SQUARE_TO_VARIANCE).max())
            self.square_to_variance = max(self.square_to_variance, 1 + largest)
        return result


def _reduction_length(step: Step) -> int:
    """About how many terms go into one output element."""
    if step.pointwise or step.narrows or not step.inputs or not step.results:
        return 1
    if "convolution" in step.name and isinstance(weight := step.args.get("weight"), Ref):
        return _convolution_length(step, weight)
    if step.name in aten.PRODUCTS:
        left = step.inputs[-2]
        return max(left.shape[-1], 1)
    largest_input = max(step.inputs, key=lambda ref: math.prod(ref.shape))
    smallest_output = min((size for ref in step.results if (size := math.prod(ref.shape))), default=1)
    inputs_per_output = math.prod(largest_input.shape) // smallest_output
    return max(_length_along_axes(step, largest_input.shape), inputs_per_output, 1)


def _convolution_length(step: Step, weight: Ref) -> int:
    is_backward = "backward" in step.name
    outputs = min(weight.shape[:2]) if is_backward or step.arg("transposed") else weight.shape[0]
    weights_per_output = math.prod(weight.shape) // max(outputs, 1)
    # A weight's gradient sums over every position of every image.
    images = step.inputs[0].shape
    positions = math.prod(images) // max(images[1], 1) if is_backward else 1
    return max(weights_per_output, positions)


def _length_along_axes(step: Step, shape: tuple[int, ...]) -> int:
    axes = [axis for axis in flat(step.arg("dim")) if isinstance(axis, int)]
    if axes and shape and all(-len(shape) <= axis < len(shape) for axis in axes):
        return math.prod(shape[axis] for axis in axes)
    # A normalisation also returns its means, whose number tells. Of any other op, assume the longest axis.
    return 1 if step.name in aten.NORMALISATIONS else max(shape, default=1)


def _with_repeats(length: int, args: Arguments) -> int:
    if length <= _REPEATS_PER_ROOT**2:
        return length
    root = length * _chance_of_equal_terms(args, length) / _REPEATS_PER_ROOT
    return max(length, round(root**2))


def _chance_of_equal_terms(args: Arguments, length: int) -> float:
    """c, judged by the reduction's least repetitive operand. Zeros add no error."""
    chances = []
    for tensor in args.values():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.numel() >= length:
            sample = storing.sample(tensor.reshape(-1), _SAMPLED_TERMS).double()
            counts = sample[sample != 0].unique(return_counts=True)[1].double()
            chances.append(float((counts**2).sum()) / len(sample) ** 2)
    return min(chances, default=0.0)


def _squared_mean_to_variance(step: Step, args: Arguments, result: Any) -> torch.Tensor | None:
    if step.name in aten.NORMALISATIONS:
        mean, inverse_deviation = result[1], result[2]
        return (mean * inverse_deviation) ** 2
    if step.name in aten.VARIANCES and args["self"].numel():
        variance, mean = torch.var_mean(args["self"], step.arg("dim") or None, correction=0)
        return mean.abs() ** 2 / variance
    return None
