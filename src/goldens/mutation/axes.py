"""Finding the axes of a call that must have equal sizes, and resizing them together.

In a matrix product, for example, the last axis of the first input must match the first axis of the second. Such a set
is an *axis group*. It may include integer arguments, such as an item of ``normalized_shape``. No table lists the
groups: they are found by dry runs, because the CPU rejects a call in which only part of a group is resized.
``generate`` and ``shrink`` both use this. A *place* is the path to a value in the call's arguments.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import combinations, islice
from typing import Any, NamedTuple

import numpy as np

from goldens.arrays.content import Array
from goldens.model.signatures import Parameter
from goldens.model.tasks import DryRunResult
from goldens.mutation import constraints
from goldens.mutation.mutable_call import Key, MutableCall, Place, position_of
from goldens.mutation.operand import Operand
from goldens.mutation.parameters import is_axis_parameter

_MAX_SEARCHED_GROUP_SIZE = 3  # for larger groups, only a few likely sets are tried
_MAX_COMBINATIONS = 48  # that are tried for each number of members
_MAX_DOUBLED_SIZE = 64  # an axis is probed at twice its size up to here, and at half its size above
_UNUSUAL_SIZE = 43  # no sample has an axis of this size

DryRun = Callable[[MutableCall], DryRunResult]


class SizeRef(NamedTuple):
    """One size in a call: an ``axis`` of the tensor at ``place``, or the integer at ``place`` if ``axis`` is None."""

    place: Place
    axis: int | None = None


AxisGroup = tuple[SizeRef, ...]  # tensors' axes come first. A group with none is a *count*, such as `k` or a size.


def size_of(call: MutableCall, group: AxisGroup) -> int:
    """Return the size that the members of ``group`` have in ``call``."""
    place, axis = group[0]
    return int(call.value_at(place) if axis is None else call.operands[place].shape[axis])


def intact_groups(call: MutableCall, groups: list[AxisGroup]) -> list[AxisGroup]:
    """Return those of ``groups`` whose members ``call`` still has. A changed argument may have taken some away."""

    def is_present(place: Place, axis: int | None) -> bool:
        if axis is None:
            return type(call.leaves.get(place)) is int
        return place in call.operands and axis < len(call.operands[place].shape)

    return [group for group in groups if all(is_present(*ref) for ref in group)]


def resized(
    call: MutableCall, group: AxisGroup, size: int, kept: Array | None = None, remap_indices: bool = True
) -> MutableCall:
    """Return the call with every member of ``group`` set to ``size``.

    Args:
        kept: The indices, in ascending order, of the elements to keep along the axis. The default is the first ones.
        remap_indices: Whether to adjust index tensors when an axis of the data gets shorter. This applies to each index
            tensor that may point into the axis: its values are all below the old size, or the CPU does not check them.
    """
    old_size = size_of(call, group)
    changes: dict[Place, Any] = {}
    for place, axis in group:
        changes[place] = size if axis is None else changes.get(place, call.value_at(place)).resized(axis, size, kept)
    resizes_data = any(axis is None or not call.operands[place].is_index for place, axis in group)
    for place, operand in call.inputs.items() if remap_indices and resizes_data and size < old_size else ():
        if operand.is_integer_index and (_highest_index(operand) < old_size or operand.is_unchecked):
            changes[place] = _remapped_index(changes.get(place, operand), np.arange(size) if kept is None else kept)
    return call.with_changes(changes)


def _highest_index(index: Operand) -> float:
    return index.fill.max(initial=0).item() if isinstance(index.fill, np.ndarray) else index.value_range[1]


def _remapped_index(index: Operand, kept: Array) -> Operand:
    """Return the index tensor ``index``, changed to stay in bounds of an axis that has only the elements ``kept``.

    An index of a kept element still points at that element. A recipe is replaced by random indices within the bounds.
    """
    last = max(len(kept) - 1, 0)
    value_range = (min(max(index.value_range[0], -len(kept)), last), min(index.value_range[1], last))
    if not isinstance(index.fill, np.ndarray):
        return replace(index, value_range=value_range, fill=None)
    old = index.fill.astype(np.int64)
    moved = np.where(old < 0, np.maximum(old, -len(kept)), np.searchsorted(kept, old) % (last + 1))
    return replace(index, value_range=value_range, fill=np.asarray(moved, index.fill.dtype))


def label_of(call: MutableCall, group: AxisGroup) -> str:
    """Return a name for ``group`` after its first member, such as ``args[0].shape[-1]``."""
    place, axis = group[0]
    if axis is None:
        return position_of(place)
    is_last = axis == len(call.operands[place].shape) - 1
    return f"{position_of(place)}.shape[{-1 if is_last else axis}]"


def find_groups(
    call: MutableCall, parameters: Mapping[Key, Parameter], accepts: Callable[[MutableCall], bool]
) -> list[AxisGroup]:
    """Return the smallest groups of equal sizes that can be resized together.

    ``accepts`` says whether the CPU accepts a changed call. A size that cannot be changed is in no group, and every
    group has at least one tensor axis.
    """
    groups = []
    for size, refs in size_refs_by_size(call, parameters).items():
        other_size = max(2 * size, 2) if size <= _MAX_DOUBLED_SIZE else size // 2

        def can_resize(group: AxisGroup, other_size: int = other_size) -> bool:
            return accepts(resized(call, group, other_size))

        if constraints.may_resize(call, size) and any(ref.axis is not None for ref in refs):
            groups += [group for group in _partition(refs, can_resize) if group[0].axis is not None]
    return groups


def find_counts(
    call: MutableCall, parameters: Mapping[Key, Parameter], groups: list[AxisGroup], dry_run: DryRun
) -> list[AxisGroup]:
    """Return a group for each integer argument that gives the size of a result's axis, such as ``num_classes``.

    Integers that are in one of ``groups`` are left out. ``dry_run`` makes a changed call on the CPU.
    """
    grouped = {ref for group in groups for ref in group}
    counts: list[AxisGroup] = []
    for size, refs in size_refs_by_size(call, parameters).items():
        for ref in refs if size > 0 and constraints.may_resize(call, size) else ():
            if ref.axis is None and ref not in grouped:
                results = dry_run(resized(call, (ref,), _UNUSUAL_SIZE)).results
                counts += [(ref,)] * any(_UNUSUAL_SIZE in shape for _, shape in results)
    return counts


def size_refs_by_size(call: MutableCall, parameters: Mapping[Key, Parameter]) -> dict[int, list[SizeRef]]:
    """Return the input axes and the integer arguments that may be changed, by their present size or value.

    Axes come before integers in each list. Integers that are axis numbers, such as ``dim``, are left out.
    """
    by_size = defaultdict(list)
    for place, operand in call.inputs.items():
        for axis, size in enumerate(operand.shape):
            if not operand.same_as and not operand.is_fixed and constraints.may_change(call, place[0]):
                by_size[size].append(SizeRef(place, axis))
    for place, leaf in call.leaves.items():
        if type(leaf) is int and not is_axis_parameter(parameters[place[0]]) and constraints.may_change(call, place[0]):
            by_size[leaf].append(SizeRef(place))
    return by_size


def _partition(refs: list[SizeRef], can_resize: Callable[[AxisGroup], bool]) -> Iterator[AxisGroup]:
    """Yield disjoint groups of ``refs`` for which ``can_resize`` is true. The smallest groups are tried first."""
    remaining = list(refs)
    for count in range(1, _MAX_SEARCHED_GROUP_SIZE + 1):
        for group in list(islice(combinations(remaining, count), _MAX_COMBINATIONS)):
            if set(group) <= set(remaining) and can_resize(group):
                remaining = [ref for ref in remaining if ref not in group]
                yield group
    for group in _larger_groups(remaining):
        if len(group) > 1 and set(group) <= set(remaining) and can_resize(group):
            remaining = [ref for ref in remaining if ref not in group]
            yield group


def _larger_groups(refs: list[SizeRef]) -> Iterator[AxisGroup]:
    """Yield likely groups: the axes with the same number (the most common), then all axes, then all of ``refs``."""
    for axis in sorted({ref.axis for ref in refs if ref.axis is not None}):
        yield tuple(ref for ref in refs if ref.axis == axis)
    yield tuple(ref for ref in refs if ref.axis is not None)
    yield tuple(refs)
