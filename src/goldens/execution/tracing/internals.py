"""Small things that torch offers only privately, under plain names."""

from collections.abc import Callable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["StorageWeakRef", "TorchDispatchMode", "tree_leaves", "tree_map_only"]


def is_lazy_zeros(tensor: torch.Tensor) -> bool:
    """Autograd's zeros that have no memory."""
    return tensor._is_zerotensor()


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def storage_number(tensor: torch.Tensor) -> int:
    """The same for all views of one storage, even an empty one, for as long as it lives."""
    return tensor.untyped_storage()._cdata


def registered_ops() -> list[str]:
    """The dispatcher's, such as `aten::sum.dim_IntList`."""
    return torch._C._dispatch_get_all_op_names()


def is_registered_op(function: object) -> bool:
    return isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))


def running_autograd_node() -> int | None:
    """The number of the backward node that is running, if one is."""
    node = torch._C._current_autograd_node()
    return node._sequence_nr() if node else None


def next_autograd_node() -> int:
    return torch._C._autograd._get_sequence_nr()


def compiler_named(backend: str) -> Callable[..., Any]:
    from torch._dynamo.backends import registry

    return registry.lookup_backend(backend)


def opinfo_entries() -> list[Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db
