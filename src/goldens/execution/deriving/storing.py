"""Facts in the narrowest form that keeps a budget from shrinking."""

from typing import Any, TypeVar

import numpy as np

from goldens.arrays import dtypes
from goldens.arrays.content import Array
from goldens.compare.rules.formats import FORMATS

_Flat = TypeVar("_Flat", bound=Any)
_SPARE_BITS = np.uint64(2**45 - 1)  # the fraction bits of a float64 that a bfloat16 lacks


def is_double(dtype: str) -> bool:
    return dtype in ("float64", "complex128")


def rounded_up(magnitudes: Array, dtype: str) -> Array:
    """Eight significant bits. Where a magnitude is not finite the centre is not either, and needs no budget."""
    values = np.array(np.nan_to_num(magnitudes, nan=0.0, posinf=0.0), np.float64, order="C")
    with np.errstate(all="ignore"):
        values = np.asarray((values.view(np.uint64) + _SPARE_BITS) & ~_SPARE_BITS).view(np.float64)  # a ceiling
        if is_double(dtype) or values.max(initial=0.0) > FORMATS["bfloat16"].largest:
            return values
        return values.astype(np.float32).astype(dtypes.to_numpy("bfloat16"))


def as_centre(centre: Array, dtype: str) -> Array:
    """Single precision is enough beside a budget of at least four units, unless it overflows."""
    if is_double(dtype):
        return centre
    with np.errstate(all="ignore"):
        single = centre.astype(np.complex64 if centre.dtype.kind == "c" else np.float32)
    return single if (np.isfinite(single) == np.isfinite(centre)).all() else centre


def round_to(values: Array, dtype: str) -> Array:
    with np.errstate(all="ignore"):
        rounded = np.array(values, order="C").astype(dtypes.to_numpy(dtype))
        if "complex" not in dtype:
            rounded[np.isnan(values)] = np.nan  # one NaN on every machine
    return rounded


def sample(flat: _Flat, about: int) -> _Flat:
    """Evenly spaced elements. The step is odd, so that it does not fall in with a power-of-two row."""
    step = len(flat) // about
    return flat[:: step if step % 2 else step + 1]
