"""Facts for the `ties` rule: results that depend on which of several equal keys an op picks."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from goldens.arrays.content import Array
from goldens.compare.rules.base import widen
from goldens.execution.facts import storing
from goldens.execution.facts.calibration import RERUN_ERRORS, can_jump
from goldens.execution.facts.rerun import Rerun, native, wide
from goldens.execution.facts.trace import Ref, Step, Trace, inexact_steps
from goldens.execution.tensors import dtype_name, is_inexact, to_array
from goldens.model.values import contiguous_strides

_OPEN = ("sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "mode")
_SCANS = ("cummax", "cummin")
# PyTorch documents the first tie for these, and the scans' last tie is what every backend gives.
_PROMISED = ("max", "min", "argmax", "argmin", *_SCANS)
_MOST_KEYS_FOR_A_PROFILE = 1 << 18

Doubt = Callable[[Trace, Step, torch.Tensor], torch.Tensor]
Facts = tuple[dict[str, Any], dict[str, Array]]


def _gives_indices(step: Step) -> bool:
    return step.name in ("argsort", "argmax", "argmin") or (step.name in _OPEN + _PROMISED and len(step.outputs) == 2)


def leaves_choice_open(step: Step) -> bool:
    return step.name in _OPEN and _gives_indices(step) and not step.arg("stable")


def _same_order(left: Ref, right: Ref | None) -> bool:
    def outline(ref: Ref) -> Ref:
        plain = ref.strides == contiguous_strides(ref.shape)
        return ref._replace(shape=(math.prod(ref.shape),), strides=(1,)) if plain else ref

    return right is not None and (left.is_same_elements(right) or outline(left).is_same_elements(outline(right)))


def _copies_unchanged(step: Step) -> bool:
    if step.name not in ("copy", "clone", "_to_copy"):
        return False
    source, target = step.inputs[-1].dtype, step.results[0].dtype
    return source == target or (source == torch.int64 and target == torch.int32)


def selected_by(trace: Trace, ref: Ref) -> tuple[Step, str] | None:
    """The selection whose own "values" or "indices" a tensor is, perhaps copied or reshaped since."""
    steps = trace.behind([ref])
    picking = [step for step in steps if _gives_indices(step)]
    if not picking or any(map(leaves_choice_open, picking[:-1])):
        return None
    step = picking[-1]
    for later in reversed(steps[steps.index(step) + 1 :]):
        if not _copies_unchanged(later) or not _same_order(ref, later.results[0]):
            return None
        ref = later.inputs[-1]
    if _same_order(ref, step.outputs[-1]):
        return step, "indices"
    return (step, "values") if _same_order(ref, step.outputs[0]) else None


def layout(step: Step, ref: Ref) -> dict[str, Any]:
    """The keys' axis, and the tensor's shape with that axis in its place."""
    shape, axis = list(step.args["self"].shape), step.arg("dim")
    shape, axis = ([math.prod(shape)], 0) if axis is None or not shape else (shape, axis % len(shape))
    shape[axis] = math.prod(ref.shape) * shape[axis] // math.prod(shape)
    return {"axis": axis, "shape": shape, "unordered": step.arg("sorted") is False}


def tie_facts(trace: Trace, name: str, refs: Mapping[str, Ref], doubt: Doubt) -> Facts | None:
    """For a selection's own output: its parameters and facts, empty if no tie matters."""
    step, role = selected_by(trace, refs[name]) or (None, "")
    if step is None:
        return None
    before = trace.in_mask(step.upstream)
    computed = is_inexact(step.inputs[0].dtype) and bool(inexact_steps([*before, step]))
    if any(can_jump(trace, it) for it in before) or (computed and (role == "values" or step.name == "mode")):
        return None
    try:
        tensor = Rerun(trace, wide if computed else native).run(before).view(step.args["self"])
    except RERUN_ERRORS:
        return None
    params = {"role": role, **layout(step, refs[name]), "scan": step.name in _SCANS}
    flat, axis = len(params["shape"]) != tensor.ndim, params["axis"]
    facts = {"keys": np.ascontiguousarray(to_array(tensor.reshape(-1) if flat else tensor))}
    keys, promised = facts["keys"], not leaves_choice_open(step)
    if computed:  # rounding may order keys that lie close either way
        slack = to_array(doubt(trace, step, tensor)).reshape(keys.shape)
        if _has_near_ties(keys, slack, axis):
            facts["slack"] = storing.rounded_up(slack, dtype_name(step.inputs[0].dtype))
            return params | {"promised": False}, facts
    if (promised and keys.size > _MOST_KEYS_FOR_A_PROFILE) or not (params["unordered"] or _largest_tie(keys, axis) > 1):
        return {}, {}
    partner = next((other for other, ref in refs.items() if selected_by(trace, ref) == (step, "indices")), None)
    if role == "values" and partner:
        params["indices"] = partner
    return params | {"promised": promised}, facts if partner else {}


def largest_tie(keys: torch.Tensor, step: Step) -> int:
    return _largest_tie(to_array(keys), step.arg("dim")) if keys.ndim and keys.numel() else 1


def _largest_tie(keys: Array, axis: int) -> int:
    """The most equal keys along the axis, counted no higher than 8."""
    ordered = np.moveaxis(np.sort(keys if keys.dtype.kind in "iub" else widen(keys), axis), axis, 0)
    gaps = range(1, min(len(ordered), 8))
    return 1 + sum(bool(((ordered[gap:] == ordered[:-gap]) | (ordered[:-gap] != ordered[:-gap])).any()) for gap in gaps)


def _has_near_ties(keys: Array, slack: Array, axis: int) -> bool:
    order = np.argsort(keys, axis)
    keys, slack = (np.moveaxis(np.take_along_axis(it, order, axis), axis, 0) for it in (keys, slack))
    with np.errstate(all="ignore"):
        return bool((np.diff(keys, axis=0) < slack[1:] + slack[:-1]).any())
