"""The JSON form of a call's arguments, which is what goldens store and case hashes cover.

None, booleans, integers, finite floats, strings and lists are written as themselves. Any other value is an object with
one key. The key is the value's kind, and what it maps to is the body, as in {"dtype": "float32"}. The kinds are tensor,
float, complex, dtype, layout, memory_format, device, dimension, tuple, dict, slice and ellipsis.

A position is the name of a tensor argument, such as "args[0]", "args[1][2]" or "out".
"""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import msgspec

from goldens.arrays.dtypes import ITEM_SIZES

Json: TypeAlias = Any

GENERATOR_VERSION = 1  # of arrays/recipes.py, which generates input values
RECIPE_KINDS = ("uniform", "normal", "integers", "choice", "constant")  # the ways to generate them
INLINE_BYTES = 2048  # a literal tensor of up to this size is written in the case, and a larger one is stored

CaseDict = dict[str, Any]  # a case, or a part of one, as a case file writes it


class TensorSpec(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A tensor argument, described as a view of a contiguous buffer, its base.

    The field names are stored keys, and are part of the case hash.
    """

    dtype: str
    base: tuple[int, ...]  # the shape of the buffer
    # What fills the buffer: a recipe such as "uniform", inline "data", a "stored" file, or the buffer of the input that
    # it "shares".
    source: dict[str, Json]
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, as is `offset`
    offset: int = 0
    host: bool = False  # the tensor stays on the CPU when the call runs on an accelerator
    conj: bool = False  # torch's lazy conjugate bit is set
    neg: bool = False  # torch's lazy negative bit is set
    names: tuple[str, ...] = ()  # the names of its dimensions, which are not hashed
    far_stride: int = 0  # if set, a replay uses this in place of the stride of the outermost axis

    @property
    def base_bytes(self) -> int:
        """The size of the buffer in bytes."""
        return math.prod(self.base) * ITEM_SIZES[self.dtype]

    @property
    def is_whole_base(self) -> bool:
        """Whether the tensor is the whole buffer, with the same shape and contiguous strides."""
        return self.shape == self.base and self.offset == 0 and self.strides == contiguous_strides(self.base)

    @property
    def outermost_axis(self) -> int:
        """The axis with the largest stride, among those of a size above 1 if there are any."""
        return max(range(len(self.shape)), key=lambda axis: (self.shape[axis] > 1, self.strides[axis]))

    def encode(self) -> Json:
        """Return the tensor in the JSON form of an argument."""
        return {"tensor": msgspec.to_builtins(self)}


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the row-major strides for ``shape``, in elements. As in torch, an axis of size 0 counts as size 1."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def encode_number(number: bool | int | float | complex) -> Json:
    """Return the JSON form of ``number``. An infinity or a NaN becomes text with its sign, as in {"float": "-inf"}."""
    if isinstance(number, complex):
        return {"complex": [encode_number(number.real), encode_number(number.imag)]}
    if isinstance(number, float) and not math.isfinite(number):
        return {"float": ("-" if math.copysign(1, number) < 0 else "") + str(abs(number))}
    return number


def decode_number(value: Json) -> Any:
    """Return the Python number for a ``value`` from ``encode_number``."""
    if not isinstance(value, dict):
        return value
    return complex(*map(decode_number, value["complex"])) if "complex" in value else float(value["float"])


def tensor_nodes(args: list[Json], kwargs: dict[str, Json]) -> Iterator[tuple[str, dict[str, Json]]]:
    """Yield the position and the fields of each tensor in ``args`` and then in ``kwargs``, sorted by keyword."""
    yield from _walk(args, "args")
    for key in sorted(kwargs):
        yield from _walk(kwargs[key], keyword_position(key))


def keyword_position(key: str) -> str:
    """Return the position of the keyword argument ``key``.

    This is ``key`` itself, unless it would be confused with the positional arguments or with the result.
    """
    return f"kwargs.{key}" if key in ("args", "output") else key


def _walk(value: Json, position: str) -> Iterator[tuple[str, dict[str, Json]]]:
    """Yield the position and the fields of each tensor inside ``value``, which is at ``position``."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            if isinstance(item, (list, dict)):
                yield from _walk(item, f"{position}[{index}]")
    elif isinstance(value, dict):
        if "tensor" in value:
            yield position, value["tensor"]
        elif "tuple" in value:
            yield from _walk(value["tuple"], position)
        elif "dict" in value:
            for key in sorted(value["dict"]):
                yield from _walk(value["dict"][key], f"{position}[{key}]")


def objects_in(value: Json) -> Iterator[tuple[str, Json]]:
    """Yield the kind and the body of each object inside ``value``. Tuples and dicts are searched, but not yielded."""
    if isinstance(value, list):
        for item in value:
            yield from objects_in(item)
    elif isinstance(value, dict):
        ((kind, body),) = value.items()
        if kind in ("tuple", "dict"):
            yield from objects_in(body if kind == "tuple" else list(body.values()))
        else:
            yield kind, body


def is_out_argument(position: str) -> bool:
    """Return whether ``position`` is the keyword argument ``out``, or a tensor inside it such as "out[1]"."""
    return position.partition("[")[0] == "out"
