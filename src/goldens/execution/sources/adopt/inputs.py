"""Serializing the arguments of a test's call for a case, in the form that a TOML suite uses.

``goldens adopt`` stores as few values as it can. A tensor that comes from a *draw* (one call of a random function, see
``draws.py``) becomes a *recipe*, which generates new values from the same distribution. A large constant tensor becomes
its one value. Any other tensor keeps its values. A *position*, such as ``args[0]``, names a tensor argument.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from goldens import limits
from goldens.arrays import dtypes
from goldens.errors import Unrecordable
from goldens.execution.base.tensors import bytes_if_packed, contiguous_copy, require_recordable_tensor
from goldens.execution.sources.adopt.draws import DrawMatch, Draws
from goldens.execution.sources.adopt.named_dims import Dimension
from goldens.execution.sources.adopt.placement import has_storage, memory_of
from goldens.execution.sources.common.serialize import Serializer
from goldens.execution.sources.common.trees import leaves, map_leaves
from goldens.model.values import INLINE_BYTES, CaseDict

# New memory is filled with this byte. So a tensor that a test never initializes has the same values in each run, and
# they are ordinary numbers: about 0.01, or about 1 in float16.
FILL_BYTE = 0x3C
_MAX_BYTES_FOR_REPEATED_DRAW = 1 << 20


class InputSerializer(Serializer):
    """Serializes the arguments of one call, with recipes for its draws and with each tensor's place on the NPU.

    Without ``draws``, every tensor keeps its values. With ``keeps_integers``, so does every tensor whose dtype is not a
    real floating-point type, such as a tensor of indices.
    """

    def __init__(self, draws: Draws | None = None, keeps_integers: bool = False) -> None:
        super().__init__(literal_strings=True)
        self._draws, self._keeps_integers = draws, keeps_integers
        self.matches: dict[str, DrawMatch] = {}  # the tensors that became recipes of a draw, by position
        self.literals: list[str] = []  # the positions of the tensors that are neither a draw nor constant

    def name_of_dtype(self, dtype: torch.dtype) -> str:
        """Return the name for a dtype argument. It may be a quantized dtype, which custom ops take."""
        return dtypes.canonical_for_argument(dtype)

    def base_shape_of(self, tensor: torch.Tensor, storage: torch.Tensor) -> list[int]:
        """Return the shape of the *base*: the buffer that holds all of ``storage``, and of which ``tensor`` is a view.

        This is the shape with which the storage was put on the NPU, if that is known, because an NPU format applies to
        that shape. But a contiguous tensor that covers its whole storage and has no format keeps its own shape.
        """
        memory, default_base = memory_of(tensor), super().base_shape_of(tensor, storage)
        is_reshaped = len(default_base) == tensor.ndim and tensor.is_contiguous() and not memory.format
        has_base = memory.base is not None and math.prod(memory.base) == storage.numel()
        return list(memory.base or ()) if has_base and not is_reshaped else default_base

    def extra_fields_of(self, tensor: torch.Tensor) -> CaseDict:
        """Return the tensor's ``format`` key if it has an NPU format, or its ``host`` key if it is not on the NPU."""
        memory = memory_of(tensor)
        return {"format": memory.format} if memory.format else {} if memory.on_device else {"host": True}

    def value_fields_of(self, storage: torch.Tensor, position: str) -> CaseDict:
        """Return the keys that say what fills ``storage``: a draw's recipe, a constant, or its values.

        Updates ``matches`` and ``literals`` for ``position``. Raises ``Unrecordable`` if the values are too large.
        """
        is_constant = _is_constant(storage)
        may_use_recipe = storage.is_floating_point() or not self._keeps_integers
        if (
            self._draws
            and may_use_recipe
            and (match := self._draws.match(storage, allow_scaling=not memory_of(storage).is_mixed))
        ):
            self.matches[position] = match
            return dict(match.recipe)
        if is_constant and storage.nbytes > INLINE_BYTES:
            value = bytes_if_packed(storage)[0].item()
            return {"constant": {"complex": [value.real, value.imag]} if isinstance(value, complex) else value}
        if not is_constant:
            self.literals.append(position)
        check_stored_size(storage.nbytes)
        return super().value_fields_of(storage, position)

    def has_repeated_draw(self) -> bool:
        """Return whether two storages come from the same draw. Their recipes would give them unrelated values."""
        return len({id(match.draw) for match in self.matches.values()}) < len(self.matches)


def serialize(
    draws: Draws | None, args: Sequence[Any], kwargs: Mapping[str, Any], keeps_integers: bool = False
) -> tuple[CaseDict, InputSerializer]:
    """Return the serialized ``args`` and ``kwargs`` of a call, and the ``InputSerializer`` that made them.

    ``draws`` and ``keeps_integers`` are as for that class. If two storages come from the same draw and the call's
    tensors are small, all the tensors keep their values, so that the two stay related. Raises ``GoldensError`` if a
    case cannot hold an argument.
    """
    tensors = leaves([args, kwargs], torch.Tensor)
    for tensor in tensors:
        require_recordable_tensor(tensor)
    has_names = any(getattr(tensor, "names", None) for tensor in tensors)
    args, kwargs = map_leaves(
        [args, kwargs], Dimension, lambda dimension: dimension.name if has_names else int(dimension)
    )
    args, kwargs = map_leaves([args, kwargs], (np.ndarray, range), _as_list)
    serializer = InputSerializer(draws, keeps_integers)
    serialized = serializer.call(args, kwargs)
    if serializer.has_repeated_draw() and sum(tensor.nbytes for tensor in tensors) <= _MAX_BYTES_FOR_REPEATED_DRAW:
        return serialize(None, args, kwargs)
    return serialized, serializer


def _as_list(sequence: Any) -> Any:
    """Convert a range or a 1-d integer array to a list, as torch does for sizes and indices. Leave others unchanged."""
    array = np.asarray(sequence)
    return array.tolist() if array.ndim == 1 and array.dtype.kind in "iu" else sequence


def check_stored_size(size: int) -> None:
    """Raise ``Unrecordable`` if ``size`` bytes are more than one test may store."""
    limit = limits.ADOPTED_STORED_BYTES
    if size > limit.value:
        raise Unrecordable("too large", f"the test's computed values pass {limit.variable}, {limit.value:,} bytes")


def only_byte_of(tensor: torch.Tensor) -> int | None:
    """Return the value that all the bytes of the storage of ``tensor`` have, or None if there is no such value."""
    if not has_storage(tensor):
        return None
    raw = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    return int(raw[0]) if _is_constant(raw) else None


def has_one_value(tensor: torch.Tensor) -> bool:
    """Return whether ``tensor`` has no elements that differ in their bits."""
    return not has_storage(tensor) or not tensor.numel() or _is_constant(contiguous_copy(tensor.detach()).view(-1))


def _is_constant(flat: torch.Tensor) -> bool:
    """Return whether a 1-d tensor is not empty and all its elements have the same bits."""
    if not flat.numel():
        return False
    elements = flat.view(torch.uint8).view(-1, flat.element_size())
    return elements[0].equal(elements[-1]) and elements[1:].equal(elements[:-1])
