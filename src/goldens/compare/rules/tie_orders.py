"""Judging a tensor that depends on the order of ties, so that it passes only if one order gives all of it.

A selection, such as ``sort`` or ``topk``, may put equal keys in any order. What a call computes from the selection's
indices then has several correct values, but its elements cannot choose separately: a top-p mask that must keep one of
two tied tokens may not drop both. A record describes the correct orders in one of three ways.

- Groups. The tensor is cut into equal slots, one for each key or for each returned index. Another order of a tie only
  permutes the slots of that tie, so a kernel's slots are sorted into the recorded order before they are judged. This
  works for ties of any size.
- Variants. The tensor is cut into rows, one for each line of keys. Each row must match the recorded row, or one of its
  stored variants, as a whole.
- Counts. The tensor says how often each key was chosen, as the loads of experts do. It must count the kernel's own
  choices, which another result shows.

If the call also returns integers or a mask that show the order, such as the indices, the tensor must follow the order
that those show. execution/budgets/ambiguity/tie_orders.py makes these parts of a record.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .base import Expected, TwoSided, require_stored
from .formats import Array, as_double

ANY_TIE = "any_tie"  # the precision profile that opens the ties whose winner PyTorch specifies


def matched(
    expected: Expected, found: Mapping[str, Array], profiles: frozenset[str]
) -> tuple[Expected, Mapping[str, Array]]:
    """Return the record and the kernel's tensors ``found``, changed so that both have their ties in the same order.

    They can then be compared element by element. Both are returned as they are if the record has no ties.
    """
    if not isinstance(expected, TwoSided):
        return expected, found
    if expected.is_count and expected.indices_name in found:
        counts = counts_of(found[str(expected.indices_name)], expected.values.size).reshape(expected.values.shape)
        return replace(expected, values=counts.astype(expected.values.dtype), is_count=False), found
    if expected.tie_groups is not None:
        reordered = in_recorded_order(expected, found, profiles)
        return without_ties(expected), {**found, expected.name: reordered}
    return (expected if expected.variants is None else _with_nearest_variants(expected, found)), found


def depends_on_ties(expected: Expected) -> bool:
    """Return whether ``matched`` may change the record, or the kernel's tensor."""
    return isinstance(expected, TwoSided) and (
        expected.is_count or expected.tie_groups is not None or expected.variants is not None
    )


def without_ties(expected: Expected) -> Expected:
    """Return the record with no groups, variants or counts, so that it accepts only the recorded order."""
    if not isinstance(expected, TwoSided):
        return expected
    return replace(
        expected,
        tie_groups=None,
        variant_rows=None,
        variants=None,
        indices=None,
        variant_indices=None,
        indices_name=None,
    )


def counts_of(choices: Array, size: int) -> Array:
    """Return how often each of ``size`` keys is chosen. ``choices`` holds indices, or rows of a mask."""
    indices = np.flatnonzero(choices) % size if choices.dtype == bool else choices.reshape(-1).astype(np.int64)
    return np.bincount(indices[(indices >= 0) & (indices < size)], minlength=size)


def inverted(indices: Array, axis: int, shape: tuple[int, ...]) -> Array:
    """Return, in ``shape``, the place along ``axis`` at which each number occurs in ``indices``, or -1 if it does not.

    This turns the indices that a selection returned into the rank of each key, and the reverse. Numbers that are out
    of range are ignored, since the record of the indices fails them.
    """
    lines = np.moveaxis(indices.reshape(*shape[:axis], -1, *shape[axis + 1 :]), axis, -1).astype(np.int64)
    places = np.full((*lines.shape[:-1], shape[axis] + 1), -1)  # the last column takes the numbers out of range
    in_range = np.where((lines >= 0) & (lines < shape[axis]), lines, shape[axis])
    np.put_along_axis(places, in_range, np.arange(lines.shape[-1]), -1)
    return np.moveaxis(places[..., :-1], -1, axis)


def in_recorded_order(expected: Expected, found: Mapping[str, Array], profiles: frozenset[str] = frozenset()) -> Array:
    """Return the tensor ``found[expected.name]``, with the slots of each group of ties moved to their recorded places.

    Slots are paired by the integers that show the order, if ``found`` has those. The others are paired by their own
    values, smallest with smallest. Without groups, the tensor is returned as it is.
    """
    values = found[expected.name]
    if not isinstance(expected, TwoSided) or expected.tie_groups is None:
        return values
    if expected.needs_any_tie and ANY_TIE not in profiles:
        return values
    all_groups = expected.tie_groups.reshape(-1)
    tied = np.flatnonzero(all_groups >= 0)
    groups = all_groups[tied]

    def slots_of(array: Array) -> Array:
        return array.reshape(len(all_groups), -1)[tied]

    # An element near a discontinuity has two values. Sorting by both puts it between those that have only one of them.
    recorded = [expected.values] if expected.low is None else [require_stored(expected.high, "high"), expected.low]
    recorded_keys = [_sort_key(slots_of(array), expected.values.dtype) for array in recorded]
    found_keys = [_sort_key(slots_of(values), expected.values.dtype)]
    if expected.indices_name in found:
        shown, shape = found[str(expected.indices_name)], expected.tie_groups.shape
        shown = shown if expected.indices_axis is None else inverted(shown, expected.indices_axis, shape)
        pairs = _paired(groups, slots_of(require_stored(expected.indices, "order"))[:, 0], slots_of(shown)[:, 0])
        recorded_keys.append(pairs[0])
        found_keys.append(pairs[1])
    reordered = values.reshape(len(all_groups), -1).copy()
    reordered[tied[np.lexsort([*recorded_keys, groups])]] = slots_of(values)[np.lexsort([*found_keys, groups])]
    return reordered.reshape(values.shape)


def _sort_key(slots: Array, dtype: Any) -> Array:
    """Return one number for each row of ``slots``, to sort by: its only element, or else a checksum of its elements.

    Equal rows have equal checksums after rounding to ``dtype``. Rows that differ by rounding errors do not, so those
    can be paired only by their indices.
    """
    if slots.shape[1] == 1:
        return as_double(slots[:, 0]).real
    weights = 2 + np.cos(np.arange(slots.shape[1]))  # any weights that differ from each other would do
    return (np.nan_to_num(as_double(slots.astype(dtype)).real, nan=1, posinf=2, neginf=3) * weights).sum(1)


def _paired(groups: Array, recorded: Array, found: Array) -> tuple[Array, Array]:
    """Return a sort key for each recorded slot and each found slot. Equal indices in one group get equal keys.

    An index that only one side has gets -1. That happens if a tie has more keys than the selection returns.
    """
    both = np.stack([np.tile(groups, 2), np.concatenate([recorded, found]).astype(np.int64)], 1)
    left, right = np.split(np.unique(both, axis=0, return_inverse=True)[1].reshape(-1), 2)
    return np.where(np.isin(left, right), left, -1), np.where(np.isin(right, left), right, -1)


def _with_nearest_variants(expected: TwoSided, found: Mapping[str, Array]) -> Expected:
    """Return the record with each row replaced by its variant that is nearest to the kernel's row, if one is nearer.

    A variant whose indices are the kernel's comes before any whose indices are not.
    """
    rows, variants = (
        require_stored(expected.variant_rows, "variant_rows"),
        require_stored(expected.variants, "variants"),
    )
    centre = getattr(expected, "centre", None)  # only a record with an error budget has this float64 reference
    reference = (expected.values if centre is None else centre).reshape(-1, variants.shape[1]).astype(variants.dtype)
    # The recorded rows come first, so that they win if a variant is just as near.
    candidate_rows, candidates = np.concatenate([rows, rows]), np.concatenate([reference[rows], variants])
    got = as_double(found[expected.name].reshape(reference.shape)[candidate_rows])
    wanted = as_double(candidates)
    differs = (got != wanted) & ((got == got) | (wanted == wanted))  # a NaN equals a NaN
    distances = np.where(differs, np.nan_to_num(np.abs(got - wanted), nan=np.inf), 0).sum(1)
    keys = [distances]
    if expected.indices_name in found:
        recorded = require_stored(expected.indices, "order")
        wanted_indices = np.concatenate([recorded[rows], require_stored(expected.variant_indices, "variant_order")])
        keys.append(
            (found[str(expected.indices_name)].reshape(recorded.shape)[candidate_rows] != wanted_indices).any(1)
        )
    order = np.lexsort([*keys, candidate_rows])
    best = order[np.unique(candidate_rows[order], return_index=True)[1]]
    best = best[best >= len(rows)]

    chosen = reference.copy()
    chosen[candidate_rows[best]] = candidates[best]
    chosen = chosen.reshape(expected.values.shape)
    is_changed = chosen != reference.reshape(chosen.shape)
    if expected.low is not None:  # a side of a discontinuity is no change, and keeps the other side
        is_changed &= ~((expected.low <= chosen) & (chosen <= require_stored(expected.high, "high")))
    changes: dict[str, Any] = {
        name: np.where(is_changed, chosen.astype(array.dtype), array)
        for name in ("values", "centre", "low", "high")
        if (array := getattr(expected, name, None)) is not None
    }
    return replace(without_ties(expected), **changes)
