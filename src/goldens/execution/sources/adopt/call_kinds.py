"""Classifying the torch calls that a test makes, for the watcher of ``goldens adopt``.

The sets hold *short names*. A short name is the last part of a function's name, such as "sum" for ``torch.Tensor.sum``.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from goldens.execution.sources.adopt import named_dims
from goldens.execution.sources.common.function_names import name_of_function
from goldens.execution.sources.common.trees import leaves


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


CASTS = _words("to type type_as float double half bfloat16 int long short char byte bool cfloat cdouble")
# Calls that can move a tensor between the host and the NPU.
TRANSFERS = _words("to cpu device_put type type_as tensor as_tensor asarray")
# Calls whose result has the values of their input, and keeps its NPU memory format.
COPIES = CASTS | TRANSFERS | _words("clone contiguous detach data __deepcopy__")
# Calls that hand a tensor's values to Python.
TO_PYTHON_CALLS = _words("item tolist numpy __array__ __bool__ __int__ __float__ __index__ __contains__")
# Calls that tell Python something about a tensor's values, through their answer or the size of their result.
DATA_DEPENDENT_CALLS = _words(
    "equal allclose is_nonzero nonzero masked_select unique unique_consecutive argwhere bincount"
)
COMPARISONS = _words("equal allclose isclose")
# Calls that only read or set metadata, or that drive autograd. They never become a case, or a call in a program.
BOOKKEEPING = _words(
    """size stride dim ndimension numel nelement element_size storage_offset is_contiguous is_floating_point is_complex
    is_signed is_conj is_neg is_inference is_pinned is_same_size is_set_to data_ptr untyped_storage storage __len__
    __hash__ __repr__ __format__ __dir__ requires_grad_ retain_grad register_hook backward grad result_type
    _has_compatible_shallow_copy_type _parse_to _set_grad_enabled device record_stream _is_view __set__ __get__
    shape dtype ndim layout
    requires_grad is_leaf grad_fn is_cpu is_cuda is_sparse is_meta is_nested is_quantized is_mkldnn nbytes itemsize"""
)
_VIEW_PROPERTIES = _words("T mT H mH real imag")
# Calls that only create or prepare a tensor.
_SETUP_CALLS = _words("copy_ detach_ new resize_ resize_as_ set_ empty_like zeros_like ones_like full_like")


def original_name(function: Callable[..., Any]) -> str:
    """Return the full name of ``function``, such as ``torch.sum``, even if a wrapper has replaced it in torch."""
    return named_dims.ORIGINAL_NAMES.get(function) or name_of_function(function)


def is_tensor_literal(short_name: str, args: Sequence[Any]) -> bool:
    """Return whether the call is ``torch.tensor([...])``. Its list may be too long to search for tensors."""
    return short_name == "tensor" and bool(args) and isinstance(args[0], list)


def reads_no_values(short_name: str) -> bool:
    """Return whether the call takes only the shape, dtype or device of a tensor, as ``zeros_like`` does."""
    return short_name.endswith("_like") or (short_name.startswith("new_") and short_name != "new_tensor")


def is_auxiliary(short_name: str, args: Sequence[Any], tensors: Sequence[torch.Tensor]) -> bool:
    """Return whether a call is *auxiliary*: it only creates, copies, views or compares tensors.

    Such a call becomes a case only in a test that does nothing else. ``tensors`` are the tensors among its arguments.
    Indexing is auxiliary unless the index holds a tensor or a list.
    """
    if short_name == "__getitem__":
        return len(tensors) == 1 and not any(isinstance(index, list) for index in (args[1], *leaves(args[1], list)))
    is_factory = not tensors or short_name.startswith("new_")
    return (
        is_factory
        or short_name in COPIES
        or short_name in COMPARISONS
        or short_name in _SETUP_CALLS
        or makes_views(short_name)
    )


@cache
def makes_views(short_name: str) -> bool:
    """Return whether the name is that of a view property, or of an ATen op with an overload that returns a view."""
    packet: Any = getattr(torch.ops.aten, short_name, None) if not short_name.startswith("__") else None
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return short_name in _VIEW_PROPERTIES or any(getattr(packet, overload).is_view for overload in overloads)
