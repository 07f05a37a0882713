"""Compare a generated call on two sets of torch's own CPU kernels, and reject it if they disagree.

The *plain kernels* are ATen's scalar ones, without oneDNN, and with attention written as matrix products. They check
some arguments that the fast kernels trust, and they show where a result belongs to one kernel and not to the op. ATen
chooses its kernels when a process starts, so ``generate`` keeps a second worker for them. dry_run.py uses this module.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from goldens.arrays import dtypes
from goldens.compare.call import Golden, Observed, base_name, judge_tensors, normalize_bool_bytes
from goldens.compare.rules import ComparisonOptions
from goldens.errors import Unrecordable
from goldens.execution.base import internals
from goldens.model import rejections
from goldens.model.inputs import Input
from goldens.model.tasks import ArrayBytes


def checked_attention() -> AbstractContextManager[None]:
    """Return a context manager in which attention runs its plain kernel, the only one that checks all its shapes."""
    return sdpa_kernel(SDPBackend.MATH)


@contextmanager
def in_use() -> Iterator[None]:
    """Turn off oneDNN and fused attention during a ``with`` block."""
    was_enabled = bool(torch.backends.mkldnn.enabled)
    internals.set_onednn_enabled(False)
    try:
        with checked_attention():
            yield
    finally:
        internals.set_onednn_enabled(was_enabled)


def as_message(observed: Observed) -> dict[str, ArrayBytes]:
    """Return the results, the inputs and the inputs' buffers of a finished call, by their names in a golden."""
    arrays = observed.arrays | {base_name(position): base for position, base in observed.bases.items()}
    return {
        name: ArrayBytes(dtypes.name_of(array.dtype), array.shape, array.tobytes()) for name, array in arrays.items()
    }


def reject_if_they_disagree(golden: Golden, results: Mapping[str, ArrayBytes], inputs: Mapping[str, Input]) -> None:
    """Raise ``Unrecordable`` unless the plain kernels' ``results``, from ``as_message``, pass ``golden``."""
    arrays = {}
    for wanted in golden.meta.tensors:
        found = results.get(wanted.name)
        if not found or (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            raise Unrecordable(rejections.KERNELS_DIFFER, f"the plain kernels give no such {wanted.name}")
        arrays[wanted.name] = np.frombuffer(found.data, dtypes.to_numpy(found.dtype)).reshape(found.shape)
    arrays = normalize_bool_bytes(arrays, inputs)
    for failure in judge_tensors(golden, arrays, ComparisonOptions(), {}, random_results=[]).failures:
        raise Unrecordable(rejections.KERNELS_DIFFER, f"with the plain kernels, {failure.tensor}: {failure.message}")
