"""Snapshots of tensors, which keep the values that a tensor had when a captured call used it.

Snapshots are copy-on-write. A snapshot first refers to the script's own storage. Just before an op writes that
storage, ``StorageTracker.before_writing`` gives the snapshot a copy. So a storage that nothing writes, such as a weight
during inference, is never copied.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from goldens.errors import Unrecordable
from goldens.execution.base import internals
from goldens.execution.base.tensors import require_recordable_tensor
from goldens.execution.calling.memory_faults import has_memory


@dataclass(eq=False)
class StorageSnapshot:
    """The bytes of one storage at one moment."""

    storage: torch.UntypedStorage  # the script's own storage, or a copy once an op has written that
    cache: dict[Any, Any]  # what has been computed from these bytes, such as their digest and their extreme values


@dataclass(eq=False)
class StorageHandle:
    """Identifies one of the script's storages, before and after writes. It does not keep the storage alive."""

    latest: "weakref.ref[StorageSnapshot] | None" = None  # the snapshot of the storage's present bytes, if any
    cache: dict[Any, Any] = field(default_factory=dict)  # shared by the snapshots of a weight, until the next write


@dataclass(eq=False)
class TensorSnapshot:
    """A tensor at one moment: its dtype and layout, over a snapshot of its storage."""

    contents: StorageSnapshot
    handle: StorageHandle  # of the storage that the snapshot was taken from
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    is_conj: bool
    is_neg: bool
    is_weight: bool  # it is an ``nn.Parameter``, or a view of one
    needs_grad: bool  # it requires a gradient, and grad mode was on in some call that used it

    @property
    def signature(self) -> tuple[Any, ...]:
        """The dtype, shape, strides and conjugate bit. Tensors with equal signatures are the same kind of input."""
        return self.dtype, self.shape, self.strides, self.is_conj

    def tensor(self, storage: torch.UntypedStorage | None = None) -> torch.Tensor:
        """Return a tensor with this dtype and layout, as a view of ``storage``, or else of the snapshot's bytes.

        The snapshot's bytes may still be the script's own. To get a tensor that may be written, pass a copy of them.
        """
        storage = self.contents.storage if storage is None else storage
        tensor = torch.empty(0, dtype=self.dtype).set_(storage, self.offset, self.shape, self.strides)
        tensor = tensor.conj() if self.is_conj else tensor
        return internals.negated_view(tensor) if self.is_neg else tensor


class StorageTracker:
    """Takes snapshots of tensors, and keeps a handle for each storage for as long as that storage lives."""

    def __init__(self) -> None:
        self._handles = WeakIdKeyDictionary()  # by storage

    def snapshot(self, tensor: torch.Tensor, earlier: dict[StorageHandle, StorageSnapshot]) -> TensorSnapshot:
        """Return a snapshot of ``tensor``, without copying its values.

        ``earlier`` holds the storage snapshots that the same case uses already. If the tensor's storage is among them,
        that snapshot is used again, so that tensors which shared a storage still share it in the case. Otherwise the
        storage's snapshot is added to ``earlier``.

        Raises ``Unrecordable`` if a case cannot hold the tensor, for example because it is sparse.
        """
        require_recordable_tensor(tensor)
        if _has_own_dispatch(tensor):
            raise Unrecordable("not a dense tensor", f"it uses a {type(tensor).__name__}, which has ops of its own")
        if internals.is_lazy_zeros(tensor):  # autograd's ZeroTensor has no memory to refer to
            tensor = torch.zeros(tensor.shape, dtype=tensor.dtype)
        storage, is_weight = tensor.untyped_storage(), internals.is_parameter_or_view(tensor)
        handle = self._handles.setdefault(storage, StorageHandle())
        if handle not in earlier:
            # Writes through NumPy are not seen, and would make a cache wrong. So only a weight, which is unlikely to be
            # written that way, keeps its cache from one snapshot to the next.
            latest = handle.latest and handle.latest()
            earlier[handle] = latest or StorageSnapshot(storage, handle.cache if is_weight else {})
            handle.latest = weakref.ref(earlier[handle])
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.is_conj(), tensor.is_neg()
        needs_grad = tensor.requires_grad and torch.is_grad_enabled()
        return TensorSnapshot(earlier[handle], handle, tensor.dtype, *layout, is_weight, needs_grad)

    def handle_of(self, tensor: torch.Tensor) -> StorageHandle | None:
        """Return the handle of the storage of ``tensor``, and create it on first use.

        Return None if the tensor is empty or has no dense memory, as a sparse or meta tensor has none.
        """
        is_plain = has_memory(tensor) and not _has_own_dispatch(tensor)
        return self._handles.setdefault(tensor.untyped_storage(), StorageHandle()) if is_plain else None

    def before_writing(self, tensors: Iterable[torch.Tensor]) -> set[StorageHandle]:
        """Prepare for an op to write ``tensors``, and return the handles of their storages.

        Each snapshot that still refers to one of those storages gets its own copy of the bytes. Tensors for which
        ``handle_of`` gives None are ignored.
        """
        handles = set(filter(None, map(self.handle_of, tensors)))
        for handle in handles:
            if latest := handle.latest and handle.latest():
                latest.storage = latest.storage.clone()
            handle.latest, handle.cache = None, {}
        return handles


def _has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Return whether ``tensor`` is of a subclass that implements the ops itself, as a sharded or quantised one does."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
