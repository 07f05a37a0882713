"""Parsing the table that describes a tensor in a case file into a canonical ``TensorSpec``.

An example is ``{ shape = [8, 32], dtype = "float32", normal = [0, 1], permute = [1, 0] }``. docs/cases.md lists the
keys. ``arguments.py`` and ``given.py`` call ``parse_tensor``. Every function raises ``GoldensError`` for a wrong value.

- The *base* is the contiguous buffer behind the tensor. The key ``shape`` gives the shape of the base.
- The *source* says what fills the base. A *recipe* is a source whose values are generated when they are needed.
- The *view* is the shape, strides and offset with which the op sees the base.
"""

import base64
import math
import re
from collections.abc import Mapping
from typing import Any

from goldens import limits
from goldens.arrays import dtypes
from goldens.errors import GoldensError, check_keys
from goldens.model.values import GENERATOR_VERSION, RECIPE_KINDS, Json, TensorSpec, contiguous_strides, encode_number

SOURCES = (*RECIPE_KINDS, "values", "data", "stored", "shares")
TENSOR_KEYS = (
    *SOURCES,
    *("file", "key"),  # file_tensors.py replaces these by a source before the table is parsed
    *("shape", "dtype", "seed", "put", "slice", "permute", "expand", "view", "names", "host", "conj", "neg", "format"),
    "far_stride",
)
_MAX_FAR_ROWS = 1024  # each row of a tensor with a far stride is copied to the device by itself
_MAX_RANK = 32  # the most axes that HDF5 and NumPy 1 allow

View = tuple[tuple[int, ...], tuple[int, ...], int]  # the shape, the strides and the offset, counted in elements


def parse_tensor(table: Mapping[str, Any]) -> TensorSpec:
    """Check a tensor's ``table`` and return its canonical form.

    The key ``format`` is accepted but not read. It is not part of the tensor, so the caller handles it.
    """
    check_keys(table, TENSOR_KEYS, "tensor key")
    if "file" in table:
        raise GoldensError("file can stand only in a TOML case's own arguments; in Python, load it and pass the tensor")
    if "key" in table:
        raise GoldensError("key picks a tensor from a file; add file, or remove key")
    kinds = [kind for kind in SOURCES if kind in table]
    if len(kinds) != 1:
        raise GoldensError(f"a tensor needs exactly one of {', '.join(SOURCES)}, file; this one has {len(kinds)}")
    kind = kinds[0]
    if "dtype" not in table or ("shape" not in table and kind != "values"):
        raise GoldensError("a tensor needs a shape and a dtype, such as shape = [8, 32], dtype = 'float32'")
    dtype = dtypes.canonical(table["dtype"])
    base = _parse_sizes(table["shape"], "shape") if "shape" in table else _flatten(table["values"])[0]
    _check_size(base, dtype)
    source = (
        _recipe_source(kind, table, dtype, base) if kind in RECIPE_KINDS else _literal_source(kind, table, dtype, base)
    )
    shape, strides, offset = _parse_view(table, base)
    _check_size(shape, dtype)
    names = table.get("names", [])
    if not isinstance(names, (list, tuple)) or (
        names and len({name for name in names if isinstance(name, str)}) != len(shape)
    ):
        raise GoldensError(f"names must list {len(shape)} different strings, one for each axis")
    host, conj, neg = (parse_flag(table, key) for key in ("host", "conj", "neg"))
    far_stride = parse_integer(table.get("far_stride", 0), "far_stride")
    spec = TensorSpec(dtype, base, source, shape, strides, offset, host, conj, neg, tuple(names), far_stride)
    if "far_stride" in table:
        _check_far_stride(spec)
    return spec


def _check_far_stride(spec: TensorSpec) -> None:
    """Raise unless the rows of ``spec``, along its outermost axis, can be moved ``spec.far_stride`` elements apart.

    Recording uses the view as it is written. It must have gaps already, because an op such as ``reshape`` copies a
    tensor with gaps, and returns a view of one without.
    """
    if 0 in spec.shape or math.prod(spec.shape) == 1:
        raise GoldensError("far_stride needs a tensor of at least two elements")
    rows, stride = spec.shape[spec.outermost_axis], spec.strides[spec.outermost_axis]
    row_span = 1 + sum((size - 1) * step for size, step in zip(spec.shape, spec.strides)) - (rows - 1) * stride
    if row_span >= stride:
        raise GoldensError(
            "far_stride needs a view with a gap after each row, such as shape = [3, 8] with slice = [':', ':4']"
        )
    if rows > _MAX_FAR_ROWS or spec.far_stride < stride:
        raise GoldensError(
            f"far_stride must be at least the view's own stride, {stride}, and takes at most {_MAX_FAR_ROWS:,} rows"
        )
    limits.TENSOR_BYTES.check((rows - 1) * spec.far_stride * dtypes.ITEM_SIZES[spec.dtype], "the bytes that it spans")


def parse_flag(table: Mapping[str, Any], key: str) -> bool:
    """Return the boolean under ``key`` in ``table``, or False if the key is absent."""
    value = table.get(key, False)
    if not isinstance(value, bool):
        raise GoldensError(f"{key} must be true or false, not {value!r}")
    return value


def parse_integer(value: Any, what: str) -> int:
    """Return ``value`` if it is an int that fits 64 bits and is not a bool. ``what`` names it in the error message."""
    if type(value) is not int or abs(value) >= 2**63:
        raise GoldensError(f"{what} must be a whole number, not {value!r}")
    return value


def _parse_integers(values: Any, what: str) -> tuple[int, ...]:
    if not isinstance(values, (list, tuple)):
        raise GoldensError(f"{what} must be a list of whole numbers, not {values!r}")
    return tuple(parse_integer(value, f"each entry of {what}") for value in values)


def _parse_sizes(values: Any, what: str) -> tuple[int, ...]:
    """Return ``values`` as a tuple of integers, none of which may be negative."""
    sizes = _parse_integers(values, what)
    if min(sizes, default=0) < 0:
        raise GoldensError(f"{what} {list(sizes)} has a negative entry")
    return sizes


def _check_size(shape: tuple[int, ...], dtype: str) -> None:
    """Raise if a tensor has too many axes or too many bytes. An axis of size 0 counts as size 1."""
    if len(shape) > _MAX_RANK:
        raise GoldensError(f"a tensor has {len(shape)} axes; at most {_MAX_RANK} can be stored")
    size = math.prod(filter(None, shape)) * dtypes.ITEM_SIZES[dtype]
    if size > 1024:
        limits.TENSOR_BYTES.check(size, "a tensor's size in bytes")


def _parse_real(value: Any, what: str) -> float:
    """Return a recipe's parameter as a finite float."""
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not abs(value) < 1.7e308:
        raise GoldensError(f"{what} must be finite numbers, not {value!r}")
    return float(value) + 0.0  # adding 0.0 turns -0.0 into 0.0, so that both give the same hash


def _parse_element(value: Any, dtype: str) -> Any:
    """Convert one element to the Python type for ``dtype``: complex, float or int. Raises if it does not fit.

    So 1, 1.0 and true have the same canonical form wherever they give the same element.
    """
    if isinstance(value, dict) and list(value) == ["complex"]:
        value = complex(*value["complex"])
    if not isinstance(value, (int, float, complex)) or (isinstance(value, complex) and "complex" not in dtype):
        raise GoldensError(f"{value!r} is not a {dtype} value")
    if dtypes.is_inexact(dtype):
        return complex(value) if "complex" in dtype else float(value.real)
    if dtype == dtypes.PACKED_FLOAT4 and (isinstance(value, float) or value not in dtypes.integer_range(dtype)):
        raise GoldensError(
            f"{value!r} is not a {dtype} element; write each as a byte from 0 to 255 that holds two values, "
            "such as 0x72 for 1 and 6"
        )
    if not (math.isfinite(value.real) and value == int(value.real) and int(value.real) in dtypes.integer_range(dtype)):
        raise GoldensError(f"{value!r} does not fit {dtype}")
    return int(value.real)


def _recipe_source(kind: str, table: Mapping[str, Any], dtype: str, base: tuple[int, ...]) -> dict[str, Json]:
    """Return the canonical source for a recipe of this ``kind``, such as "uniform".

    It holds the recipe's parameters, the generator's version, any seed, and the elements that ``put`` overrides.
    """
    raw = [table[kind]] if kind == "constant" else table[kind]
    if kind in ("constant", "choice"):
        if not isinstance(raw, (list, tuple)) or not raw:
            raise GoldensError("choice must be a list of at least one value")
        parameters = [encode_number(_parse_element(value, dtype)) for value in raw]
    else:
        parameters = _recipe_parameters(kind, raw, dtype)
    source = {kind: parameters, "generator": GENERATOR_VERSION}
    if seed := parse_integer(table.get("seed", 0), "seed"):
        source["seed"] = seed
    count, overrides = math.prod(base), {}
    for pair in table.get("put", ()):
        if not isinstance(pair, (list, tuple)) or len(pair) != 2 or pair[0] not in range(-count, count):
            raise GoldensError(f"put takes pairs of a flat index below {count} and a value, not {pair!r}")
        overrides[int(pair[0]) % count] = encode_number(_parse_element(pair[1], dtype))
    if overrides:
        source["put"] = [[index, overrides[index]] for index in sorted(overrides)]
    return source


def _recipe_parameters(kind: str, raw: Any, dtype: str) -> list[Any]:
    """Check and return the two parameters of a "normal", "uniform" or "integers" recipe."""
    form = "[mean, deviation]" if kind == "normal" else "[low, high]"
    if not isinstance(raw, (list, tuple)) or len(raw) != 2:
        raise GoldensError(f"{kind} takes {form}, not {raw!r}")
    first, second = (_parse_real(value, f"{kind}'s {form}") for value in raw)
    if kind == "normal" and second < 0:
        raise GoldensError(f"normal takes {form}, and the deviation {second:g} is negative")
    if kind == "uniform" and first > second:
        raise GoldensError(f"uniform takes {form}, and {first:g} is above {second:g}")
    if kind != "integers":
        return [first, second]
    low, high = map(int, raw)
    allowed = dtypes.integer_range("int64" if dtypes.is_inexact(dtype) else dtype)
    if [low, high] != list(raw) or not allowed.start <= low < high <= allowed.stop:
        raise GoldensError(f"integers takes whole numbers {form} that fit {dtype}, with high excluded, not {raw!r}")
    return [low, high]


def _flatten(values: Any) -> tuple[tuple[int, ...], list[Any]]:
    """Return the shape of a nested list, and its elements in row-major order."""
    shape, level = [], [values]
    while level and isinstance(level[0], (list, tuple)):
        if any(not isinstance(row, (list, tuple)) or len(row) != len(level[0]) for row in level):
            raise GoldensError("the rows of values differ in length")
        shape.append(len(level[0]))
        level = [item for row in level for item in row]
    return tuple(shape), level


def _literal_source(kind: str, table: Mapping[str, Any], dtype: str, base: tuple[int, ...]) -> dict[str, Json]:
    """Return the canonical source for a ``kind`` that is not a recipe.

    "values" and "data" both become ``{"data": <base64>}``. "stored" (a file's digest) and "shares" (another argument's
    position) are kept as they are.
    """
    if "seed" in table or "put" in table:
        raise GoldensError(f"seed and put go with a recipe, not with {kind}")
    raw = table[kind]
    if kind == "stored" and not (isinstance(raw, str) and re.fullmatch("[0-9a-f]{64}", raw)):
        raise GoldensError("stored must be the SHA-256 that names a file under inputs/")
    if kind in ("shares", "stored"):
        return {kind: raw}
    if kind == "values":
        from goldens.arrays.recipes import literal

        content = literal([_parse_element(value, dtype) for value in _flatten(raw)[1]], dtype).tobytes()
    else:
        try:
            content = base64.b64decode(raw, validate=True)
        except (TypeError, ValueError):
            raise GoldensError("data must be the tensor's bytes in base64") from None
    if len(content) != math.prod(base) * dtypes.ITEM_SIZES[dtype]:
        raise GoldensError(f"{kind} holds {len(content) // dtypes.ITEM_SIZES[dtype]} elements, not shape {list(base)}")
    return {"data": base64.b64encode(content).decode()}


def _parse_view(table: Mapping[str, Any], base: tuple[int, ...]) -> View:
    """Return the view of the base: the table's ``view``, or else its slice, permute and expand, in that order."""
    steps = [(key, step) for key, step in _VIEW_STEPS.items() if key in table]
    if "view" in table:
        if steps:
            raise GoldensError("view gives the whole layout, so it cannot go with slice, permute or expand")
        return _explicit_view(table["view"], math.prod(base))
    view: View = (base, contiguous_strides(base), 0)
    for key, step in steps:
        view = step(view, table[key])
    return view


def _explicit_view(table: Any, base_elements: int) -> View:
    """Parse a ``view`` table, and check that the view lies within a base of ``base_elements`` elements."""
    if not isinstance(table, Mapping) or not {"shape", "strides"} <= set(table):
        raise GoldensError("view must be a table of shape, strides and offset")
    check_keys(table, ("shape", "strides", "offset"), "view key")
    shape, strides = _parse_sizes(table["shape"], "view.shape"), _parse_sizes(table["strides"], "view.strides")
    (offset,) = _parse_sizes([table.get("offset", 0)], "view.offset")
    last_index = offset + sum((size - 1) * stride for size, stride in zip(shape, strides))
    if len(shape) != len(strides) or (0 not in shape and last_index >= base_elements):
        raise GoldensError(
            f"view needs one stride for each axis, and must lie within the base's {base_elements} elements"
        )
    return shape, strides, offset


def _slice(view: View, ranges: Any) -> View:
    """Return ``view`` with its first axes sliced, one for each of ``ranges``."""
    shape, strides, offset = list(view[0]), list(view[1]), view[2]
    if not isinstance(ranges, (list, tuple)) or len(ranges) > len(shape):
        raise GoldensError(f"slice takes at most {len(shape)} ranges such as '1:9:2' or [1, 9, 2], one for each axis")
    for axis, axis_range in enumerate(ranges):
        start, stop, step = _as_slice(axis_range).indices(shape[axis])
        offset += start * strides[axis]
        shape[axis], strides[axis] = len(range(start, stop, step)), strides[axis] * step
    return tuple(shape), tuple(strides), offset


def _as_slice(axis_range: Any) -> slice:
    """Convert "1:9:2", [1, 9, 2] or a Python slice to a slice with a positive step."""
    if isinstance(axis_range, str) and re.fullmatch(r"(-?\d{1,18})?(:(-?\d{1,18})?){1,2}", axis_range.replace(" ", "")):
        axis_range = slice(*(int(part) if part.strip() else None for part in axis_range.split(":")))
    elif isinstance(axis_range, (list, tuple)) and len(axis_range) in (2, 3):
        axis_range = slice(*_parse_integers(axis_range, "slice"))
    if not isinstance(axis_range, slice) or (axis_range.step is not None and axis_range.step < 1):
        raise GoldensError(f"{axis_range!r} is not a range such as '1:9:2' or [1, 9, 2] with a positive step")
    return axis_range


def _permute(view: View, axes: Any) -> View:
    """Return ``view`` with its axes reordered, like ``Tensor.permute``."""
    shape, strides, offset = view
    order = [axis + len(shape) if axis < 0 else axis for axis in _parse_integers(axes, "permute")]
    if sorted(order) != list(range(len(shape))):
        raise GoldensError(f"permute must list each of the {len(shape)} axes once, not {axes!r}")
    return tuple(shape[axis] for axis in order), tuple(strides[axis] for axis in order), offset


def _expand(view: View, sizes: Any) -> View:
    """Return ``view`` broadcast to ``sizes``, like ``Tensor.expand``. A size of -1 keeps that axis as it is."""
    wanted = _parse_integers(sizes, "expand")
    new_axes = len(wanted) - len(view[0])
    shape, strides = [1] * new_axes + list(view[0]), [0] * new_axes + list(view[1])
    if new_axes < 0 or any(
        size not in (-1, old_size) and (old_size != 1 or size < 0) for size, old_size in zip(wanted, shape)
    ):
        raise GoldensError(f"shape {list(view[0])} cannot expand to {list(wanted)}; only axes of size 1 can grow")
    for axis, size in enumerate(wanted):
        if size not in (-1, shape[axis]):
            shape[axis], strides[axis] = size, 0
    return tuple(shape), tuple(strides), view[2]


_VIEW_STEPS = {"slice": _slice, "permute": _permute, "expand": _expand}
