"""``Operand``: a tensor argument of a ``MutableCall``, whose dtype, shape, values and layout can be changed separately.

An operand's values are either *literal* (a NumPy array) or come from a *recipe* (such as "uniform from -1 to 1"), which
takes no space in the store. A *position* is the name of a tensor in a case, such as ``args[0]``. A *case dict* is a
case, or a part of a case, in the form that case files use.
"""

import base64
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from goldens.arrays import dtypes, recipes
from goldens.arrays.content import Array, content_digest, strided
from goldens.model.values import INLINE_BYTES, CaseDict
from goldens.mutation.layout import Layout, Shape
from goldens.mutation.structure import STRUCTURES

# The value in the unused storage of a literal view. It is not 0 or 1, which a stray write most likely leaves.
_FILLER = 3
_MIN_DISTINCT_INTEGERS = 3  # in the default recipe for integer data
_MAX_LISTED_VALUES = 32  # more values than this are written as bytes, not as a list of numbers
_MAX_REPEATED_ELEMENTS = 2**24  # literal values never grow past this, since two long axes would fill the memory


@dataclass(frozen=True)
class Recipe:
    """A rule that generates a tensor's values: a ``kind`` from ``goldens.arrays.recipes``, and its ``parameters``."""

    kind: str  # such as "uniform", "integers", "choice" or "constant"
    parameters: tuple[Any, ...]
    planted: tuple[tuple[int, Any], ...] = ()  # (row-major index, value) pairs that overwrite single elements


@dataclass(frozen=True, eq=False)
class Operand:
    """One tensor argument. It is immutable: each method that changes something returns a new operand.

    If ``fill`` is an array, that array has the operand's dtype and shape.
    """

    dtype: str
    shape: Shape
    layout: Layout
    fill: Recipe | Array | None = None  # the values; None means the default recipe
    value_range: tuple[float, float] = (-1.0, 1.0)  # the lowest and highest value of the default recipe
    structure: str = ""  # a key of STRUCTURES, such as "symmetric", which is imposed on the values
    is_index: bool = False  # an index, a mask or a count of steps: it keeps its dtype when the call's data is cast
    is_fixed: bool = False  # only its layout may change
    is_unchecked: bool = False  # the CPU does not check that the values are valid, so they stay in the sample's range
    same_as: str = ""  # the position of another operand that is exactly the same view of the same storage
    shares_with: str = ""  # the position of the operand that owns the storage, if this is a different view of it
    options: Mapping[str, Any] = field(default_factory=dict)  # the tensor's other case-file keys, such as `host`

    @property
    def is_integer_index(self) -> bool:
        """Whether the values are indices, which may point into another operand. A bool mask does not count."""
        return self.is_index and "int" in self.dtype

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def recipe(self) -> Recipe:
        """The recipe in ``fill``, or else the default recipe: uniform floats or integers within ``value_range``.

        An integer range is clipped to the dtype, and widened where it is very narrow.
        """
        if isinstance(self.fill, Recipe):
            return self.fill
        if dtypes.is_inexact(self.dtype):
            return Recipe("uniform", self.value_range)
        dtype_range = dtypes.integer_range(self.dtype)
        low = min(max(math.ceil(self.value_range[0]), dtype_range.start), dtype_range.stop - 2)
        high = max(math.floor(self.value_range[1]) + 1, low + (1 if self.is_index else _MIN_DISTINCT_INTEGERS))
        return Recipe("integers", (low, min(high, dtype_range.stop)))

    def resized(self, axis: int, size: int, kept: Array | None = None) -> "Operand":
        """Return a copy whose ``axis`` has the length ``size``.

        Literal values are taken at the indices ``kept`` along that axis. Without ``kept``, the first values are taken,
        and repeated if there are too few. If the axis was empty, or the result would be very large, literal values are
        replaced by the default recipe. A recipe loses the planted values that no longer fit.
        """
        fill, shape = self.fill, (*self.shape[:axis], size, *self.shape[axis + 1 :])
        if isinstance(fill, np.ndarray):
            indices = np.arange(size) if kept is None else kept
            can_repeat = self.shape[axis] and math.prod(shape) <= max(self.numel, _MAX_REPEATED_ELEMENTS)
            fill = fill.take(indices % self.shape[axis], axis) if can_repeat else None
        elif fill:
            fill = replace(fill, planted=tuple(pair for pair in fill.planted if pair[0] < math.prod(shape)))
        return replace(self, shape=shape, fill=fill)

    def reshaped(self, shape: Shape) -> "Operand":
        """Return a copy with the new ``shape``, with literal values cut or repeated to fill it.

        The layout is kept if the rank stays the same. Otherwise the copy is contiguous.
        """
        layout = self.layout if len(shape) == len(self.shape) else Layout.plain(len(shape))
        fill = self.fill
        if isinstance(fill, np.ndarray):
            fill = np.resize(fill, shape) if fill.size else None
        return replace(self, shape=shape, layout=layout, fill=fill)

    def without_axis(self, axis: int) -> "Operand":
        """Return a copy without ``axis``. Literal values are those at index 0 of that axis."""
        shape = self.shape[:axis] + self.shape[axis + 1 :]
        return replace(self.resized(axis, 1).reshaped(shape), layout=self.layout.without_axis(axis))

    def row(self, index: int) -> "Operand":
        """Return the operand for ``tensor[index]``."""
        return self.resized(0, 1, np.array([index])).without_axis(0)

    def cast(self, dtype: str) -> "Operand":
        """Return this operand in ``dtype``.

        If the dtype changes, literal values are converted, and a recipe is replaced by the default recipe.
        """
        fill = convert(self.fill, dtype) if isinstance(self.fill, np.ndarray) else None
        return self if dtype == self.dtype else replace(self, dtype=dtype, fill=fill)

    def values(self, key: str) -> Array:
        """Return the elements as an array, with ``structure`` imposed. ``key`` seeds the recipe, if any."""
        values = self.fill if isinstance(self.fill, np.ndarray) else self._draw(key)
        if not self.structure:
            return values
        with np.errstate(all="ignore"):
            return convert(STRUCTURES[self.structure].impose(widened(values)), self.dtype)

    def _draw(self, key: str) -> Array:
        """Generate the recipe's values, from a random stream that depends on ``key``, the shape and the dtype."""
        recipe, stream_key = self.recipe, json.dumps([key, self.shape, self.dtype])
        values = recipes.generate(recipe.kind, recipe.parameters, self.numel, self.dtype, stream_key)
        for index, value in recipe.planted:
            values[index] = recipes.literal([value], self.dtype)[0]
        return values.reshape(self.shape)

    def serialized(self, position: str, stored: dict[str, Array]) -> CaseDict:
        """Return the case dict of this tensor, which is the argument at ``position``.

        Values that are too large to be written inline are added to ``stored``, under their digest.
        """
        strides, offset = self.layout.strides(self.shape), self.layout.offset
        if isinstance(self.fill, np.ndarray) or self.structure:
            storage = recipes.generate("constant", [_FILLER], self.layout.storage_length(self.shape), self.dtype, "")
            strided(storage, self.shape, strides, offset)[...] = self.values(position)
            return self._tensor_fields(self, _literal_fields(storage, stored))
        return self._tensor_fields(self, self._recipe_fields(strides, offset))

    def serialized_as_view_of(self, owner: "Operand", position: str) -> CaseDict:
        """Return the case dict of this tensor as a view of the storage of ``owner``, which is at ``position``."""
        return self._tensor_fields(owner, {"shares": position})

    def _tensor_fields(self, owner: "Operand", source: CaseDict) -> CaseDict:
        """Return this tensor's case dict, with the storage size of ``owner`` and the values from ``source``."""
        base_shape = owner.shape if owner.layout.is_plain else (owner.layout.storage_length(owner.shape),)
        fields = {"shape": list(base_shape), "dtype": self.dtype, **source}
        if not self.layout.is_plain or base_shape != self.shape:
            strides = self.layout.strides(self.shape)
            fields["view"] = {"shape": list(self.shape), "strides": list(strides), "offset": self.layout.offset}
        return fields | dict(self.options)

    def _recipe_fields(self, strides: Shape, offset: int) -> CaseDict:
        """Return the case-file keys for the recipe. Planted values go under ``put``, by their index in the storage."""
        recipe = self.recipe
        parameters = [_serialize_number(parameter) for parameter in recipe.parameters]
        fields: CaseDict = {recipe.kind: parameters[0] if recipe.kind == "constant" else parameters}
        for flat_index, value in recipe.planted:
            index = np.unravel_index(flat_index, self.shape)
            storage_index = offset + sum(int(coordinate) * stride for coordinate, stride in zip(index, strides))
            fields.setdefault("put", []).append([storage_index, _serialize_number(value)])
        return fields


def widened(values: Array) -> Array:
    """Return ``values`` as int64, float64 or complex128, so that NumPy can compute with them without rounding."""
    if values.dtype.kind in "biu":
        return values if values.dtype == np.int64 else values.astype(np.int64)
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def convert(values: Array, dtype: str) -> Array:
    """Cast ``values`` to ``dtype`` with the same result on every machine.

    A plain cast of an out-of-range value differs by machine. So for an integer dtype, values are first clipped to its
    range, and NaN becomes 0. For a real dtype, imaginary parts are dropped.
    """
    wide = widened(np.asarray(values))
    wide = wide if "complex" in dtype else wide.real
    if not dtypes.is_inexact(dtype):
        dtype_range = dtypes.integer_range(dtype)
        if wide.dtype.kind == "f":
            wide = np.nan_to_num(wide).clip(-(2.0**62), 2.0**62).astype(np.int64)
        wide = wide.clip(dtype_range.start, min(dtype_range.stop, 2**63) - 1)
    with np.errstate(all="ignore"):
        return np.asarray(wide.astype(np.float32) if dtypes.is_foreign(dtype) else wide).astype(dtypes.to_numpy(dtype))


def _serialize_number(value: Any) -> Any:
    return {"complex": [value.real, value.imag]} if isinstance(value, complex) else value


def _literal_fields(storage: Array, stored: dict[str, Array]) -> CaseDict:
    """Return the case-file key that holds ``storage``: inline if it is small, or else a digest added to ``stored``."""
    if storage.nbytes <= INLINE_BYTES:
        return _listed_values(storage) or {"data": base64.b64encode(storage.tobytes()).decode()}
    digest = content_digest(storage)
    stored[digest] = storage
    return {"stored": digest}


def _listed_values(storage: Array) -> CaseDict:
    """Return ``storage`` as a list of numbers under ``values``, or {} if it is long or would not keep its bytes."""
    if not 0 < storage.size <= _MAX_LISTED_VALUES:
        return {}
    numbers = (storage if storage.dtype.kind in "biu" else widened(storage)).tolist()
    if recipes.literal(numbers, dtypes.name_of(storage.dtype)).tobytes() != storage.tobytes():
        return {}
    return {"values": list(map(_serialize_number, numbers))}
