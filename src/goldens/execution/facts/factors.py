"""Facts for the `factors` rule: decompositions whose vectors have arbitrary signs."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from goldens.arrays.content import Array
from goldens.execution.facts.rerun import Arguments, Precision, Rerun, run_step, wide
from goldens.execution.facts.trace import Ref, Step, Trace
from goldens.execution.tensors import to_array

# For each op: its kind, and for each output the axis that counts its vectors, or None where it holds values.
_DECOMPOSITIONS: dict[str, tuple[str, tuple[int | None, ...]]] = {
    "_linalg_svd": ("svd", (-1, None, -2)),
    "_linalg_eigh": ("eigh", (None, -1)),
    "linalg_eig": ("eig", (None, -1)),
    "linalg_qr": ("qr", (-1, -2)),
    "_linalg_eigvals": ("eig", (None,)),
    "linalg_eigvals": ("eig", (None,)),
}


def factor_facts(trace: Trace, name: str, refs: Mapping[str, Ref]) -> tuple[dict[str, Any], dict[str, Array]] | None:
    """For a decomposition's own vectors when all its factors are returned, and for unordered eigenvalues."""
    steps = trace.behind([refs[name]])
    if not steps or steps[-1].name not in _DECOMPOSITIONS:
        return None
    step = steps[-1]
    kind, axes = _DECOMPOSITIONS[step.name]
    names = [
        next((it for it, ref in refs.items() if output and ref.storage == output.storage), None)
        for output in step.outputs
    ]
    if name not in names or sorted(refs[name].shape) != sorted(step.results[names.index(name)].shape):
        return None
    matrix = Rerun(trace, wide).run(trace.in_mask(step.upstream)).view(step.inputs[0])
    if axes[names.index(name)] is None:
        if kind != "eig":
            return None
        # Bauer and Fike's bound, capped where a defective matrix makes it useless.
        condition = torch.linalg.cond(torch.linalg.eig(matrix)[1]).nan_to_num(1e3).clamp(1, 1e3)
        return {"kind": "spectrum"}, {"matrix": to_array(matrix).copy(), "condition": to_array(condition).copy()}
    returned = [refs[it] for it in names if it]
    if (
        len(returned) == 3
        and returned[2] != step.outputs[2]
        and returned[2].shape[-2:] == step.results[2].shape[:-3:-1]
    ):
        kind, returned = "svd_with_v", returned[:2] + step.results[2:]
    if returned != step.outputs:
        return None
    if kind == "eigh":
        half = matrix.tril(-1) if step.arg("UPLO").upper() == "L" else matrix.triu(1)
        matrix = half + half.mH + torch.diag_embed(matrix.diagonal(dim1=-2, dim2=-1).real)
    return {"kind": kind, "factors": names}, {"matrix": to_array(matrix).copy()}


def resigned_runs(trace: Trace, refs: Mapping[str, Ref], precision: Precision) -> Iterator[dict[str, Array]]:
    """Results with other, equally right, signs for the vectors."""

    def resigning(vectors: int, step: Step, args: Arguments) -> Any:
        result = run_step(step, args)
        for output, axis in zip(result, _DECOMPOSITIONS[step.name][1]) if _has_vectors(step) else ():
            if axis is not None and output.ndim > 1:
                output.narrow(axis, 0, min(vectors, output.shape[axis])).neg_()
        return result

    if any(map(_has_vectors, trace.behind(refs.values()))):
        for vectors in (1, np.iinfo(np.int32).max):
            yield Rerun(trace, precision, partial(resigning, vectors)).arrays(refs)


def decomposes(trace: Trace) -> bool:
    return any(map(_has_vectors, trace.steps))


def _has_vectors(step: Step) -> bool:
    return step.name in _DECOMPOSITIONS and len(step.outputs) > 1 and step.arg("mode") != "r"
