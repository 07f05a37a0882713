"""Rounding errors that pile up in one direction, which moving the inputs at random does not reveal.

A float32 sum of equal or sorted terms rounds the same way again and again.
"""

import math
from typing import Any

import numpy as np
import torch

from goldens.execution.tensors import to_array
from goldens.execution.tracing import aten
from goldens.execution.tracing.rerun import Arguments, run_step
from goldens.execution.tracing.trace import Step, bits, flat

_MARGIN = 2  # over the drift of the one order that is tried. Tuned.


def takes_a_mean(step: Step) -> bool:
    if step.name not in aten.VARIANCES | aten.NORMALISATIONS or step.arg("training") is False:
        return False
    return step.inputs[0].dtype.is_floating_point and math.prod(step.inputs[0].shape) > 1


def with_drifted_mean(step: Step, args: Arguments) -> Any:
    """The step's result had it summed its mean one term after another."""
    if not takes_a_mean(step):
        return run_step(step, args)
    values = args["self" if step.name in aten.VARIANCES else "input"]
    grouped, axes = _grouped(step, values)
    error = _MARGIN * _mean_error(grouped, axes, double=bits(step.inputs[0].dtype) == 64)
    result = run_step(step, args)
    output = next(flat(result))
    if step.name in aten.VARIANCES:
        error = error.reshape(output.shape)
        output.copy_(torch.hypot(output, error) if step.name.startswith("std") else output + error**2)
        return result
    shift = (error * result[2].reshape(error.shape)).expand(grouped.shape).reshape(values.shape)
    if (weight := args.get("weight")) is not None:
        shift = shift * (weight if step.name == "native_layer_norm" else weight.reshape(-1, *[1] * (values.ndim - 2)))
    output.add_(shift)
    return result


def _grouped(step: Step, values: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    """The input, and the axes of it that one mean runs over."""
    if step.name == "native_group_norm":
        return values.reshape(len(values), step.arg("group"), -1), [2]
    if step.name == "native_layer_norm":
        return values, list(range(values.ndim - len(step.arg("normalized_shape")), values.ndim))
    if step.name in aten.NORMALISATIONS:
        return values, [0, *range(2, values.ndim)]
    given = [axis % values.ndim for axis in flat(step.arg("dim")) if axis is not None]
    return values, sorted(given or range(values.ndim))


def _mean_error(values: torch.Tensor, axes: list[int], double: bool) -> torch.Tensor:
    """The worst error of any running mean, so that it also covers kernels that sum in shorter runs."""
    count = math.prod(values.shape[axis] for axis in axes)
    rows = to_array(values.movedim(axes, list(range(-len(axes), 0))).reshape(-1, count))
    with np.errstate(all="ignore"):
        terms = rows.astype(np.float64 if double else np.float32)
        exact = np.cumsum(terms, axis=1, dtype=np.longdouble if double else np.float64)
        errors = np.abs(np.cumsum(terms, axis=1) - exact) / np.arange(1, count + 1)
    worst = np.nan_to_num(errors.astype(np.float64), nan=0.0, posinf=0.0).max(axis=1)
    return torch.from_numpy(worst).reshape([1 if axis in axes else size for axis, size in enumerate(values.shape)])
