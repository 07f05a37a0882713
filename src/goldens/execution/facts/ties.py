"""Facts for the `ties` rule: results that depend on which of several equal keys an op picks."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from goldens.arrays.content import Array
from goldens.compare.rules.base import widen
from goldens.execution.facts.rerun import Rerun, native
from goldens.execution.facts.trace import Ref, Step, Trace, inexact_steps
from goldens.execution.tensors import is_inexact, to_array

_OPEN = ("sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "mode")
_SCANS = ("cummax", "cummin")
# PyTorch documents the first tie for these, and the scans' last tie is what every backend gives.
_PROMISED = ("max", "min", "argmax", "argmin", *_SCANS)
_MOST_KEYS_FOR_A_PROFILE = 1 << 18


def _gives_indices(step: Step) -> bool:
    return step.name in ("argsort", "argmax", "argmin") or (step.name in _OPEN + _PROMISED and len(step.outputs) == 2)


def leaves_choice_open(step: Step) -> bool:
    return step.name in _OPEN and _gives_indices(step) and not step.arg("stable")


def tie_facts(trace: Trace, name: str, refs: Mapping[str, Ref]) -> tuple[dict[str, Any], dict[str, Array]] | None:
    """For a selection's own output, of exact keys: its parameters and facts, empty if no tie matters."""
    steps = trace.behind([refs[name]])
    picking = [step for step in steps if _gives_indices(step)]
    if not picking or inexact_steps(steps):
        return None
    step = picking[-1]
    copies = {it.results[0]: it.inputs[-1] for it in steps[steps.index(step) + 1 :] if it.name in ("copy", "clone")}
    if len(copies) < len(steps) - steps.index(step) - 1 or any(map(leaves_choice_open, picking[:-1])):
        return None

    def is_output(ref: Ref, output: Ref | None) -> bool:
        return copies.get(ref, ref).is_same_elements(output)

    is_indices = is_output(refs[name], step.outputs[-1])
    if not is_indices and not is_output(refs[name], step.outputs[0]):
        return None
    keys = to_array(Rerun(trace, native).run(trace.in_mask(step.upstream)).view(step.args["self"]))
    axis = step.arg("dim")
    keys, axis = (keys.reshape(-1), 0) if axis is None or keys.ndim == 0 else (keys, axis % keys.ndim)
    promised, unordered = not leaves_choice_open(step), step.arg("sorted") is False
    if (promised and keys.size > _MOST_KEYS_FOR_A_PROFILE) or not (unordered or _has_ties(keys, axis, step)):
        return {}, {}
    shape = list(keys.shape)
    shape[axis] = math.prod(refs[name].shape) * keys.shape[axis] // keys.size
    role = "indices" if is_indices else "values"
    params = {"role": role, "axis": axis, "shape": shape, "promised": promised, "unordered": unordered}
    params["scan"] = step.name in _SCANS
    partner = next((other for other, ref in refs.items() if is_output(ref, step.outputs[-1])), None)
    if not is_indices and partner:
        params["indices"] = partner
    return params, {"keys": np.ascontiguousarray(keys)} if is_indices or partner else {}


def _has_ties(keys: Array, axis: int, step: Step) -> bool:
    ordered = np.moveaxis(np.sort(widen(keys) if is_inexact(step.inputs[0].dtype) else keys, axis), axis, 0)
    return bool(((ordered[1:] == ordered[:-1]) | (ordered[:-1] != ordered[:-1])).any())
