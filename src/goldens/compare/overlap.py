"""Whether tensors share memory, from their addresses alone."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from goldens.arrays.content import Array


class Extent(NamedTuple):
    """The bytes that a tensor with at least one element covers."""

    device: str
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    item_size: int

    @property
    def end(self) -> int:
        return self.start + self.item_size + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))

    def within(self, marks: Array, first_address: int) -> Array:
        """Its part of an array that has a mark for each byte."""
        return np.ndarray((*self.shape, self.item_size), bool, marks, self.start - first_address, (*self.strides, 1))


def overlaps_itself(extent: Extent) -> bool:
    covered = extent.item_size
    for stride, size in sorted(zip(extent.strides, extent.shape)):
        if size > 1 and stride < covered:  # the axes interleave, so only counting can tell
            marks = np.zeros(extent.end - extent.start, bool)
            extent.within(marks, extent.start)[...] = True
            return int(np.count_nonzero(marks)) < math.prod(extent.shape) * extent.item_size
        covered += (size - 1) * stride
    return False


def overlapping(extents: Mapping[str, Extent], others: Mapping[str, Extent]) -> Iterator[tuple[str, str]]:
    """Each of `extents` that shares a byte with one of `others`, or with an earlier one of its own, and that one."""
    seen = [(name, extent, extent.end) for name, extent in others.items()]
    for name, extent in extents.items():
        end = extent.end
        for other_name, other, other_end in seen:
            is_near = extent.device == other.device and extent.start < other_end and other.start < end
            if is_near and _share_a_byte(extent, other):
                yield name, other_name
                break
        seen.append((name, extent, end))


def _share_a_byte(one: Extent, other: Extent) -> bool:
    first = min(one.start, other.start)
    space = np.empty(max(one.end, other.end) - first, bool)  # never touched: NumPy works from the strides
    return bool(np.shares_memory(one.within(space, first), other.within(space, first)))
