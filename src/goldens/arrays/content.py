"""An array's bytes and digests."""

import hashlib
from typing import Any, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def raw_bytes(array: Array) -> NDArray[np.uint8]:
    """The elements in row-major order; a view where the array is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def fast_digest(array: Array) -> str:
    """Guards against accidents, at memory speed."""
    return xxhash.xxh3_128_hexdigest(raw_bytes(array).data)


def content_digest(array: Array) -> str:
    """Names a literal tensor in case hashes and in a store."""
    return hashlib.sha256(raw_bytes(array).data).hexdigest()


def strided(base: Array, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Array:
    """A view of `base`, with strides and offset counted in elements as torch does."""
    if 0 in shape:
        return np.empty(shape, base.dtype)
    size = base.itemsize
    return np.ndarray(shape, base.dtype, raw_bytes(base).data, offset * size, tuple(step * size for step in strides))
