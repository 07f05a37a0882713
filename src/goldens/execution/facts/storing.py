"""Facts in the narrowest form that keeps a budget from shrinking."""

import numpy as np

from goldens.arrays import dtypes
from goldens.arrays.content import Array
from goldens.compare.rules.base import FORMATS

_MOST_DISTINCT = 2500


def is_double(dtype: str) -> bool:
    return dtype in ("float64", "complex128")


def rounded_up(magnitudes: Array, dtype: str) -> Array:
    """Eight significant bits. Where a magnitude is not finite the centre is not either, and needs no budget."""
    values = np.array(np.nan_to_num(magnitudes, nan=0.0, posinf=0.0), np.float64, order="C")
    spare = np.uint64(2**45 - 1)
    with np.errstate(all="ignore"):
        values = np.asarray((values.view(np.uint64) + spare) & ~spare).view(np.float64)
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


def distinct_values(centre: Array) -> int:
    """How many independent roundings the bias gate may count on. Equal values round alike, and count as one."""
    sample = centre.reshape(-1)[:: max(1, centre.size >> 16) | 1]
    counts = np.unique(np.abs(sample[np.isfinite(sample) & (sample != 0)]), return_counts=True)[1].astype(np.float64)
    return min(_MOST_DISTINCT, round(counts.sum() ** 2 / (counts**2).sum())) if len(counts) else 1
