"""Remembers the results of large matrix products, so that one process does not compute the same product twice.

The cases of a captured model repeat each other's products: a block's case has those of its attention, and that has
those of its linear layers. Capture also runs each case again to check it. A result is found by the digests and layouts
of its operands, so it has the bits that the op would give.

A recording's native run and the reruns of its trace do not use this.
"""

import threading
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from goldens.arrays.content import fast_digest
from goldens.execution.base import internals
from goldens.execution.base.tensors import to_array

# For each op, the positions of its left factor and of its weight. Inference mode does not split ``linear`` up.
_FACTORS = {
    torch.ops.aten.mm.default: (0, 1),
    torch.ops.aten.addmm.default: (1, 2),
    torch.ops.aten.linear.default: (0, 1),
}
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MIN_WEIGHT_ELEMENTS = 1 << 20
_MIN_ROWS = 16  # with fewer, the product takes little longer than the digest of the weight
_MAX_BYTES = 128 << 20

_results: dict[Hashable, torch.Tensor] = {}  # the least recently used comes first
_lock = threading.Lock()


def call_op(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return the result of the ATen ``op``. For a large product that was computed before, it is a copy of that result.

    Call this from a dispatch mode, where autograd does not see it.
    """
    if op not in _FACTORS or kwargs or not _is_worth_remembering(op, args):
        return op(*args, **kwargs)
    with internals.function_modes_disabled(), internals.dispatch_modes_disabled():
        key = op, *(None if tensor is None else _identity(tensor) for tensor in args)
        with _lock:
            if key in _results:
                _results[key] = _results.pop(key)
                return _results[key].clone()
    result = op(*args)
    if result.nbytes <= _MAX_BYTES:
        with internals.function_modes_disabled(), internals.dispatch_modes_disabled(), _lock:
            _results[key] = result.detach().clone()
            while sum(kept.nbytes for kept in _results.values()) > _MAX_BYTES:
                del _results[next(iter(_results))]
    return result


def _is_worth_remembering(op: Any, args: Sequence[Any]) -> bool:
    """Return whether the product ``op`` has a large weight and many rows, and only plain dense CPU tensors."""
    left, weight = (args[position] for position in _FACTORS[op])
    return (
        weight.numel() >= _MIN_WEIGHT_ELEMENTS
        and all(tensor is None or _is_plain(tensor) for tensor in args)
        and left.shape[:-1].numel() >= _MIN_ROWS
    )


def _is_plain(tensor: torch.Tensor) -> bool:
    """Return whether ``tensor`` is a dense floating-point tensor on the CPU, and not of a subclass with its own ops."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense and tensor.is_cpu and tensor.dtype in _DTYPES


def _identity(tensor: torch.Tensor) -> Hashable:
    """Return the dtype, the layout and a digest of the values of ``tensor``."""
    in_memory_order = tensor.detach().permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.dtype, tensor.shape, tensor.stride(), fast_digest(to_array(in_memory_order))


def remembering_products() -> AbstractContextManager[None]:
    """Return a context manager that runs each ATen op with ``call_op``, and hides it from the modes outside."""
    return internals.only_dispatch_mode(_Remembering())


class _Remembering(internals.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # this avoids importing dynamo

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_op(op, args, kwargs or {})
