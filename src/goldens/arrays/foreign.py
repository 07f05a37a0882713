"""The dtypes that NumPy lacks: bfloat16 and the float8s. A repro folder has a twin of this file without ml_dtypes."""

from typing import Any

import numpy as np

from goldens.arrays.content import Array


def dtype(name: str) -> np.dtype[Any]:
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


def from_bits(bits: Array, name: str) -> Array:
    return bits.view(dtype(name))


def to_bits(values: Array) -> Array:
    """In an integer dtype that torch has."""
    return values.view(np.uint8 if values.itemsize == 1 else np.int16)
