"""Shrinking passes that shorten the axes of a call's tensors, and remove axes. ``shrinker`` runs them.

Each pass offers smaller versions of ``search.best``, the smallest failing call so far. ``search.attempt`` keeps a
version if it still fails in the same way. An *axis group* is a set of axes that must be resized together.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from goldens.arrays.content import Array
from goldens.mutation import axes, constraints, ranks
from goldens.mutation.axes import AxisGroup
from goldens.mutation.mutable_call import MutableCall
from goldens.mutation.shrink.search import Search

# These are tried first. A bug in the handling of a last, partial vector shows at such lengths, but not at every
# greater length, so bisection could miss it.
_SHORT_LENGTHS = (1, 2, 3, 5, 9, 17, 33)
_MAX_PIECES = 8


def collapse_axes(search: Search) -> None:
    """Try each axis group at length 1, the longest first, and then remove the axes that have that length.

    Most axes play no part in a failure. Without them, ``shorten_axes`` need not repeat its search for each new rank.
    """
    for group in _axis_groups(search):
        _try_keeping(search, group, np.arange(1))
    drop_axes(search)


def shorten_axes(search: Search) -> None:
    """Shorten each axis group as far as the call still fails, the longest first. Try an empty axis at length 1."""
    for group in _axis_groups(search):
        if axes.size_of(search.best, group):
            _shorten(search, group)
        else:
            label = axes.label_of(search.best, group)
            search.attempt(axes.resized(search.best, group, 1), label, f"{label} is 0: it needs an empty axis")


def _axis_groups(search: Search) -> list[AxisGroup]:
    """Return the groups to shorten, the longest first.

    If the CPU cannot tell which sizes must be equal, all equal sizes are one group.
    """
    call, parameters = search.best, search.parameters()
    if not call.original:
        groups = axes.find_groups(call, parameters, search.accepts)
    else:
        groups = [
            tuple(refs)
            for size, refs in axes.size_refs_by_size(call, parameters).items()
            if refs[0].axis is not None and constraints.may_resize(call, size)
        ]
    return sorted(groups, key=lambda group: -axes.size_of(call, group))


def _try_keeping(search: Search, group: AxisGroup, kept: Array) -> bool:
    """Try the call with only the elements at ``kept`` along ``group``. Return whether it is shorter and still fails."""
    size, label = axes.size_of(search.best, group), axes.label_of(search.best, group)
    finding = f"{label}: fails from length {size:,}" if len(kept) == size - 1 else ""
    # Index tensors may or may not point into this axis, so try them both unchanged and remapped.
    candidates = (axes.resized(search.best, group, len(kept), kept, remap) for remap in (False, True))
    return 0 < len(kept) < size and any(search.attempt(candidate, label, finding) for candidate in candidates)


def _shorten(search: Search, group: AxisGroup) -> None:
    """Remove elements along one axis group, for as long as the call still fails.

    This is in the style of delta debugging (Zeller and Hildebrandt, "Simplifying and Isolating Failure-Inducing Input",
    2002). It tries short prefixes, then either half, then the shortest prefix and suffix, and last the removal of inner
    pieces.
    """
    try_keeping = partial(_try_keeping, search, group)

    def indices() -> Array:
        return np.arange(axes.size_of(search.best, group))

    any(try_keeping(indices()[:size]) for size in _SHORT_LENGTHS)  # stops at the first length that still fails
    while any(map(try_keeping, _equal_pieces(indices(), 2))):
        pass
    _bisect_length(lambda size: try_keeping(indices()[:size]), len(indices()))
    _bisect_length(lambda size: try_keeping(indices()[-size:]), len(indices()))
    while any(try_keeping(np.delete(indices(), piece)) for piece in _inner_pieces(indices())):
        pass


def _bisect_length(try_length: Callable[[int], bool], size: int) -> None:
    """Bisect for the least length below ``size`` that still fails. Stop at once if ``size - 1`` does not fail.

    ``try_length`` shortens the best call to a length if it still fails there, and returns whether it did.
    """
    if size < 2 or not try_length(size - 1):
        return
    too_short, enough = 0, size - 1
    while enough - too_short > 1:
        middle = (too_short + enough) // 2
        too_short, enough = (too_short, middle) if try_length(middle) else (middle, enough)


def _inner_pieces(indices: Array) -> Iterator[Array]:
    """Yield pieces to remove between the first and the last index: the whole middle, then its halves, and so on.

    This shrinks a failure that needs elements that are far apart.
    """
    inner, count = indices[1:-1], 1
    while count < 2 * len(inner) and count <= _MAX_PIECES:
        yield from _equal_pieces(inner, count)
        count *= 2


def _equal_pieces(indices: Array, count: int) -> list[Array]:
    """Cover ``indices`` with at most ``count`` pieces of one length. The last may overlap the one before it.

    Trials with equal shapes share one kernel, so a compiled search builds fewer of them.
    """
    length = math.ceil(len(indices) / count)
    return [indices[: start + length][-length:] for start in range(0, len(indices), length)]


def drop_axes(search: Search) -> None:
    """Remove axes of length 1, for as long as the call still fails."""
    while any(map(search.attempt, _calls_with_one_axis_fewer(search))):
        pass


def _calls_with_one_axis_fewer(search: Search) -> Iterator[MutableCall]:
    """Yield versions of the best call in which one or more tensors have lost an axis of length 1."""
    call, parameters = search.best, search.parameters()
    size_one_refs = (
        axes.size_refs_by_size(call, parameters).get(1, []) if not constraints.has_own_reference(call) else []
    )
    # First all the axes at the same distance from the end, as broadcasting aligns them. Then all the axes with the
    # same number. Then each axis alone.
    size_one_axes = [ref for ref in size_one_refs if ref.axis is not None]
    from_end = {ref: (ref.axis or 0) - len(call.operands[ref.place].shape) for ref in size_one_axes}
    groups = [tuple(ref for ref in size_one_axes if from_end[ref] == from_end[first]) for first in size_one_axes]
    groups += [tuple(ref for ref in size_one_axes if ref.axis == first.axis) for first in size_one_axes] + [
        (ref,) for ref in size_one_axes
    ]
    for group in dict.fromkeys(groups):
        yield ranks.without_axis(call, group, parameters)
