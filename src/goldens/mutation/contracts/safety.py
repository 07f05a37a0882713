"""What may change in a call that has no contract, although the CPU does not check its integer tensors.

Such a tensor may be a block table, lengths, offsets or counts. This module calls each a *table*. Nothing says how the
tables relate to the sizes, so every relation that they could have in the original call is kept.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from random import Random

import numpy as np

from goldens.arrays.content import Array
from goldens.mutation.axes import SizeRef
from goldens.mutation.contracts import data, resizing
from goldens.mutation.mutable_call import MutableCall, Place, listed_tables_of, position_of, tables_of


def advice(call: MutableCall) -> str:
    """Return a sentence that says what a contract would add for ``call``, or "" if it has one or needs none."""
    if call.contract or not call.original:
        return ""
    tables = ", ".join(
        map(position_of, [*tables_of(call.original), *((key,) for key in listed_tables_of(call.original))])
    )
    return (
        f"the integers in {tables} may be tables, lengths or offsets, which the CPU does not check, so only safe "
        "changes were made; with a contract (takes and dims, see docs/contracts.md), those integers and the sizes "
        "that they depend on change too"
    )


def unsafe_changes(call: MutableCall, original: MutableCall) -> Iterator[str]:
    """Yield a phrase for each difference from ``original`` that could make ``call`` invalid.

    The two calls must have the same tensors, with the same ranks.
    """
    tables = _table_values(original)
    for place, old in original.operands.items():
        if place not in tables and not data.is_finite(call.operands[place]) and data.is_finite(old):
            yield f"{position_of(place)} is not finite, and the reference may read a part that a kernel skips"
    listed = listed_tables_of(original)
    if call.leaves.keys() != original.leaves.keys() or any(list(call.arguments[key]) != listed[key] for key in listed):
        yield "a list has other items"
        return
    for place, leaf in original.leaves.items():
        new = call.leaves[place]
        if type(new) is not type(leaf) or (type(new) is float and new != leaf and not math.isfinite(new)):
            yield f"{position_of(place)} is another kind of value"
            return
    for place, values in tables.items():
        new, old = call.operands[place], original.operands[place]
        has_own_values = isinstance(new.fill, np.ndarray) and not new.structure and new.same_as in ("", old.same_as)
        overlaps = resizing.may_overlap(new.layout) and new.layout != old.layout
        if overlaps or not has_own_values or not _is_safe_table(original, place, values, new.values("")):
            yield f"{position_of(place)} has other integers"
            return
    yield from _unsafe_sizes(call, original)


def lowered(original: MutableCall, random: Random) -> tuple[Place, Array] | None:
    """Return the place of the one table whose values may safely fall, and lower values for it. Otherwise None."""
    for place, values in _table_values(original).items():
        if _may_fall(original, place):
            levels = np.unique(values[values >= 0]).tolist()
            unit, lower = math.gcd(*levels), levels[:1]
            for level in levels[1:]:
                lower.append(random.randrange(lower[-1] + unit, level + 1, unit))
            return place, np.where(values < 0, values, np.array(lower)[np.searchsorted(levels, values)])
    return None


def _table_values(call: MutableCall) -> dict[Place, Array]:
    return {place: table.values("").astype(np.int64) for place, table in tables_of(call).items()}


def _refs_by_size(call: MutableCall) -> dict[int, list[SizeRef]]:
    """Return every axis and every integer argument of ``call``, by its size or value."""
    by_size = defaultdict(list)
    for place, operand in call.operands.items():
        for axis, size in enumerate(operand.shape):
            by_size[size].append(SizeRef(place, axis))
    for place, leaf in call.leaves.items():
        if type(leaf) is int:
            by_size[leaf].append(SizeRef(place))
    return by_size


def _size_at(call: MutableCall, ref: SizeRef) -> int:
    return int(call.value_at(ref.place) if ref.axis is None else call.operands[ref.place].shape[ref.axis])


def _sizes_added_up(call: MutableCall, values: Array) -> set[int]:
    """Return the sizes of ``call`` that equal the sum of ``values``, alone or as a product of two."""
    sizes, total = [size for size, refs in _refs_by_size(call).items() for _ in refs[:2]], int(values.sum())
    pairs = [pair for pair in combinations(sizes, 2) if math.prod(pair) == total]
    return {size for size in sizes if size == total} | {size for pair in pairs for size in pair}


def _may_be_offsets_or_counts(call: MutableCall, values: Array) -> bool:
    """Return whether the elements of a vector may depend on each other: it ascends, or it adds up to a size."""
    return values.ndim == 1 and (bool((np.diff(values) >= 0).all()) or bool(_sizes_added_up(call, values)))


def _may_fall(call: MutableCall, place: Place) -> bool:
    """Return whether the table at ``place`` can only be lengths or indices, for which a lower value is valid too.

    It must be the only vector among the tables, since two may have to agree. No integer argument may be its maximum.
    """
    tables = _table_values(call)
    values = tables[place]
    return (
        [other for other, table in tables.items() if table.ndim == 1] == [place]
        and not listed_tables_of(call)
        and np.unique(values[values >= 0]).size > 2
        and not _may_be_offsets_or_counts(call, values)
        and not any(type(leaf) is int and leaf == values.max() for leaf in call.leaves.values())
    )


def _is_safe_table(original: MutableCall, place: Place, old: Array, new: Array) -> bool:
    """Return whether the table at ``place`` is unchanged, has only lost rows, or has fallen as ``lowered`` does."""
    if new.shape == old.shape:
        if np.array_equal(new, old):
            return True
        if not _may_fall(original, place):
            return False
        order, natural = np.argsort(old, kind="stable"), old[old >= 0]
        is_in_range = np.where(old < 0, new == old, (natural.min() <= new) & (new <= old)).all()
        keeps_order = np.array_equal(np.sign(np.diff(new[order])), np.sign(np.diff(old[order])))
        return bool(is_in_range and keeps_order and not (new[old >= 0] % np.gcd.reduce(natural)).any())
    if any(_may_be_offsets_or_counts(original, table) for table in _table_values(original).values()):
        return False
    remaining = iter(old.tolist())
    return len(new) > 0 and all(row in remaining for row in new.tolist())


def _unsafe_sizes(call: MutableCall, original: MutableCall) -> Iterator[str]:
    """Yield a phrase for each size that has changed in a way that the tables may not allow.

    Equal sizes must stay equal. A size may grow, unless a table may give it exactly. It may fall while it stays above
    every integer of the tables. The rows of the tables may be dropped, with the same rows of the other tensors.
    """
    listed: dict[Place, Array] = {(key,): np.array(values) for key, values in listed_tables_of(original).items()}
    old_tables, new_tables = _table_values(original) | listed, _table_values(call) | listed
    highest = {place: int(values.max(initial=0)) for place, values in new_tables.items()}
    exact = {0, 1}
    for values in old_tables.values():
        exact |= {int(values.max(initial=0)), values.size, values.size - 1, *_sizes_added_up(original, values)}
    for old, refs in _refs_by_size(original).items():
        found = {_size_at(call, ref) for ref in refs}
        if found == {old}:
            continue
        new = min(found)
        if any(ref.place in old_tables for ref in refs):
            bounded = [place for place, values in old_tables.items() if values.max(initial=0) < old]
            are_rows = not listed and all(ref.axis == 0 for ref in refs)
            is_safe = are_rows and all(highest[place] < new for place in bounded)
        else:
            is_safe = refs[0].axis is not None and old not in exact and (new > old or new > max(highest.values()))
        if len(found) > 1 or not is_safe:
            yield f"the size {old:,} has changed, and the integers may depend on it"
