"""Generator version 1: inputs that are the same on every machine and library version.

Only PCG64's raw words, integer steps and single correctly rounded float operations are used. Any change to the
values that this module gives needs a new generator version, since case hashes name the old one.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from goldens.arrays import dtypes
from goldens.arrays.content import Array

_CHUNK = 1 << 16  # even, so that 32-bit draws never straddle two chunks

Draw = Callable[[np.random.PCG64, int], Array]


def generate(kind: str, parameters: Sequence[Any], count: int, dtype: str, key: str) -> Array:
    """`count` values of a recipe, from the stream that `key` names."""
    if kind == "constant":
        return np.full(count, literal(parameters, dtype)[0], dtypes.to_numpy(dtype))
    draw = _RECIPES[kind](parameters, dtype)
    result = np.empty(count, dtypes.to_numpy(dtype))
    target = result.view(result.real.dtype) if "complex" in dtype and kind in ("uniform", "normal") else result
    stream = _stream(key)
    with np.errstate(all="ignore"):
        for start in range(0, len(target), _CHUNK):
            part = target[start : start + _CHUNK]
            part[:] = draw(stream, len(part))
    return result


def literal(values: Sequence[Any], dtype: str) -> Array:
    """Python numbers as an array. Casts treat a NaN's sign differently by machine, so it is set by hand."""
    if not dtypes.is_inexact(dtype) or "complex" in dtype:
        return np.array(values, dtypes.to_numpy(dtype))
    wide = np.array(values, np.float64)
    with np.errstate(all="ignore"):
        result = (wide.astype(np.float32) if dtypes.is_foreign(dtype) else wide).astype(dtypes.to_numpy(dtype))
    if not dtype.endswith("fnuz"):
        bits = result.view(f"u{result.itemsize}")
        sign = bits.dtype.type(1 << 8 * result.itemsize - 1)
        bits[np.isnan(wide)] &= ~sign
        bits[np.isnan(wide) & np.signbit(wide)] |= sign
    return result


def _stream(key: str) -> np.random.PCG64:
    digest = hashlib.sha256(key.encode()).digest()
    stream = np.random.PCG64(0)
    stream.state = {
        "bit_generator": "PCG64",
        "state": {"state": int.from_bytes(digest[:16], "little"), "inc": int.from_bytes(digest[16:], "little") | 1},
        "has_uint32": 0,
        "uinteger": 0,
    }
    return stream


def _words32(stream: np.random.PCG64, count: int) -> Array:
    return stream.random_raw((count + 1) // 2).view(np.uint32)[:count]


def _needs_double(dtype: str) -> bool:
    return dtype in ("float64", "complex128") or not dtypes.is_inexact(dtype)


def _fit(values: Array, dtype: str) -> Array:
    """Truncate toward zero for an integer dtype, within its range: other casts differ by machine."""
    if dtypes.is_inexact(dtype):
        return values
    limits = dtypes.integer_range(dtype)
    return np.clip(np.trunc(values), limits.start, math.nextafter(limits.stop, 0)).astype(
        np.uint8 if dtype == "bool" else dtype
    )


def _uniform(bounds: Sequence[float], dtype: str) -> Draw:
    low, high = bounds

    def single(stream: np.random.PCG64, count: int) -> Array:
        words = _words32(stream, count)
        words >>= np.uint32(8)
        values = words.view(np.int32).astype(np.float32)
        values *= np.float32((high - low) / 2**24)
        values += np.float32(low)
        return values

    def double(stream: np.random.PCG64, count: int) -> Array:
        steps = (stream.random_raw(count) >> np.uint64(11)).astype(np.float64)
        return _fit(steps * (high / 2**53 - low / 2**53) + low, dtype)

    return double if _needs_double(dtype) else single


@cache
def _normal_knots() -> tuple[Array, Array]:
    """4096 times the inverse normal CDF at 4,097 even steps, and the rise after each. The file holds the upper half."""
    upper = np.array(Path(__file__).with_name("normal_knots.txt").read_text().split(), np.int32)
    knots = np.concatenate([-upper[:0:-1], upper])
    return knots[:-1], np.diff(knots)


def _normal(moments: Sequence[float], dtype: str) -> Draw:
    mean, deviation = moments
    knots, rises = _normal_knots()

    def single(stream: np.random.PCG64, count: int) -> Array:
        words = _words32(stream, count)
        segment = (words >> np.uint32(20)).astype(np.intp)
        within = (words & np.uint32(0xFFFF)).view(np.int32)
        values = (rises.take(segment) * within + (knots.take(segment) << np.int32(16))).astype(np.float32)
        values *= np.float32(deviation / 2**28)
        values += np.float32(mean)
        return values

    def double(stream: np.random.PCG64, count: int) -> Array:
        words = stream.random_raw(count)
        segment = (words >> np.uint64(52)).astype(np.intp)
        within = (words & np.uint64(2**44 - 1)).astype(np.int64)
        steps = rises.take(segment).astype(np.int64) * within + (knots.take(segment).astype(np.int64) << np.int64(44))
        return _fit(steps.astype(np.float64) * (deviation / 2**56) + mean, dtype)

    return double if _needs_double(dtype) else single


def _integers(bounds: Sequence[int], dtype: str) -> Draw:
    low, high = bounds

    def draw(stream: np.random.PCG64, count: int) -> Array:
        words = stream.random_raw(count)
        if high - low < 2**64:
            words %= np.uint64(high - low)
        words += np.uint64(low % 2**64)
        if dtypes.is_inexact(dtype):
            return words.view(np.int64).astype(np.float64 if _needs_double(dtype) else np.float32)
        return words if dtype == "uint64" else words.view(np.int64)

    return draw


def _choice(options: Sequence[Any], dtype: str) -> Draw:
    values = literal(options, dtype)
    return lambda stream, count: values[(stream.random_raw(count) % np.uint64(len(values))).astype(np.intp)]


_RECIPES: dict[str, Callable[[Any, str], Draw]] = {
    "uniform": _uniform,
    "normal": _normal,
    "integers": _integers,
    "choice": _choice,
}
