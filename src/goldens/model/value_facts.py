"""Add to a result the kinds of value that its inputs hold, such as NaN or negative numbers. No value is kept.

This runs for every case of a replay, so it must be cheap. Floats are examined through their bit patterns, because NumPy
computes slowly in half precision. facts.py gives the facts that need no values.
"""

import math
from collections.abc import Mapping
from functools import cache

import numpy as np
from msgspec.structs import replace

from goldens.arrays.content import Array, strided
from goldens.arrays.dtypes import is_inexact, to_numpy
from goldens.model.facts import OTHER_TENSORS, OUTPUT
from goldens.model.golden import GoldenMeta
from goldens.model.inputs import Input
from goldens.model.results import Result, TensorFacts
from goldens.model.values import TensorSpec, is_out_argument

TIES_AMONG = 1024  # only this many elements, from the start, are searched for equal values
_CHUNK = 1 << 16  # elements; so that temporaries stay in the CPU's cache
_MAX_CACHED = 1024
_FRACTION_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}

_Summary = tuple[frozenset[str], float]  # the kinds of value in a tensor, and its largest finite magnitude
_cached: dict[tuple[object, ...], _Summary] = {}


def add_value_facts(
    result: Result, specs: Mapping[str, TensorSpec], inputs: Mapping[str, Input], meta: GoldenMeta
) -> None:
    """Complete ``result.tensors`` in place, with the values of the ``inputs`` and with the golden's first result."""
    summaries: dict[str, _Summary] = {}
    for position, spec in specs.items():
        if not is_out_argument(position):
            kinds, largest = _cached_summary(spec, inputs[spec.source.get("shares", position)])
            key = position if position in result.tensors else OTHER_TENSORS
            earlier_kinds, earlier_largest = summaries.get(key, (kinds, largest))
            summaries[key] = kinds | earlier_kinds, max(largest, earlier_largest)
    for key, (kinds, largest) in summaries.items():
        exponent = math.frexp(largest)[1] - 1 if largest else None
        result.tensors[key] = replace(result.tensors[key], values=" ".join(sorted(kinds)), exponent=exponent)
    for tensor in meta.tensors[:1]:
        result.tensors[OUTPUT] = TensorFacts(tensor.dtype, tensor.shape)


def _cached_summary(spec: TensorSpec, base: Input) -> _Summary:
    """Return the summary of the view ``spec`` of ``base``. Many cases of a suite have the same input."""
    key = base.digest, spec.dtype, spec.shape, spec.strides, spec.offset, spec.neg
    if key not in _cached:
        if len(_cached) >= _MAX_CACHED:
            _cached.clear()
        _cached[key] = _summary(spec, base.values)
    return _cached[key]


def _summary(spec: TensorSpec, base: Array) -> _Summary:
    """Return the kinds of value in the view ``spec`` of ``base``, and its largest finite magnitude."""
    view = strided(base, spec.shape, spec.strides, spec.offset)
    if not view.size:
        return frozenset(), 0.0
    first = view.reshape(-1)[:TIES_AMONG] if view.flags.c_contiguous else view.flat[:TIES_AMONG]
    first = np.sort(first.view(f"u{first.itemsize}") if first.itemsize <= 8 else first)
    kinds, largest = {"ties"} if (first[1:] == first[:-1]).any() else set(), 0.0
    distinct = view[(..., *(slice(None if stride else 1) for stride in spec.strides))]  # without expanded axes
    flags = ["external_loop", "buffered"]
    for chunk in np.nditer(distinct.view(f"V{view.itemsize}"), flags, buffersize=_CHUNK):  # type: ignore[arg-type]
        values = np.ascontiguousarray(chunk).view(base.dtype)
        summarize = _add_floats if is_inexact(spec.dtype) else _add_integers
        largest = max(largest, summarize(values, kinds))
    if spec.neg:
        kinds = {kind.translate(str.maketrans("+-", "-+")) for kind in kinds}
    return frozenset(kinds), largest


def _add_integers(values: Array, kinds: set[str]) -> float:
    """Add the kinds of the integers or bools in ``values`` to ``kinds``, and return their largest magnitude."""
    values = values.view(np.uint8) if values.dtype.kind == "b" else values
    low, high = int(values.min()), int(values.max())
    has_zero = low <= 0 <= high and np.count_nonzero(values) < values.size
    kinds.update(kind for kind, is_present in (("-", low < 0), ("+", high > 0), ("0", has_zero)) if is_present)
    return float(max(high, -low))


def _add_floats(values: Array, kinds: set[str]) -> float:
    """Add the kinds of the floats in ``values`` to ``kinds``, and return their largest finite magnitude.

    A complex number counts as its two parts.
    """
    if values.dtype.kind == "c":
        values = values.view(values.real.dtype)
    elif values.itemsize == 1:  # a float8
        values = values.astype(np.float32)
    sign, infinity, min_normal = _bit_patterns(values.dtype)
    bits = values.view(sign.dtype)
    magnitudes = bits & ~sign
    if (largest := magnitudes.max()) >= infinity:
        present = {"nan": largest > infinity, "+inf": (bits == infinity).any(), "-inf": (bits == infinity | sign).any()}
        kinds.update(kind for kind, is_present in present.items() if is_present)
        if not (is_finite := magnitudes < infinity).any():
            return 0.0
        bits, magnitudes = bits[is_finite], magnitudes[is_finite]
        largest = magnitudes.max()
    smallest = magnitudes.min()
    present = {
        "-": bits.max() > sign,
        "+": bits.view(f"i{bits.itemsize}").max() > 0,
        "0": smallest == 0,
        "subnormal": smallest < min_normal and ((magnitudes > 0) & (magnitudes < min_normal)).any(),
    }
    kinds.update(kind for kind, is_present in present.items() if is_present)
    return float(np.array(largest).view(values.dtype))


@cache
def _bit_patterns(dtype: "np.dtype[np.generic]") -> Array:
    """Return the sign bit, the bits of infinity and those of the smallest normal number of a float ``dtype``."""
    fraction_bits = next(bits for name, bits in _FRACTION_BITS.items() if to_numpy(name) == dtype)
    sign, min_normal = 1 << 8 * dtype.itemsize - 1, 1 << fraction_bits
    return np.array([sign, sign - min_normal, min_normal], f"u{dtype.itemsize}")
