"""Shrinking passes for a call that has a contract: they lower its named sizes and its integers. ``shrinker`` runs them.

Each pass offers smaller versions of ``search.best``, the smallest failing call so far. ``search.attempt`` keeps a
version if it meets the contract, and still fails in the same way.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from goldens.arrays.content import Array
from goldens.model.contract import ArgumentRule
from goldens.mutation.contracts import integers, resizing
from goldens.mutation.contracts.sizes import SizeChooser
from goldens.mutation.mutable_call import Place
from goldens.mutation.shrink.search import Search

_FIRST_TRIES = (0, 1, 2, 4, 8, 16, 32)  # indices into the lower values; bisection could miss a failure at a small one
_WAYS_TO_CUT = ((False, True), (True, True), (False, False))  # the arguments `from_end` and `wrap` of `resizing.cut`
_MAX_LOWERED_ONE_BY_ONE = 8


def lower_sizes(search: Search) -> None:
    """Lower each name of the contract as far as the call still fails, the largest first."""
    if not search.best.contract:
        return
    start = SizeChooser(search.best)
    for name in sorted(start.names, key=lambda name: -start.present[name]):
        chooser = SizeChooser(search.best)
        values = chooser.values_of(name, chooser.present)
        lower = values[: bisect_left(values, chooser.present[name])]
        # A size that is too small for another argument, such as a cache for its table, is not worth a trial.
        first = bisect_left(lower, True, key=partial(_is_possible, chooser, name))
        _find_lowest(lower[first:], partial(_try_size, search, name))


def _is_possible(chooser: SizeChooser, name: str, size: int) -> bool:
    sizes = chooser.completed(chooser.present | {name: size})
    return bool(sizes and chooser.is_possible(sizes))


def _try_size(search: Search, name: str, size: int, is_next_lower: bool) -> bool:
    """Try the best call with ``name`` at ``size``, and return whether it still fails."""
    call, chooser = search.best, SizeChooser(search.best)
    sizes = chooser.completed(chooser.present | {name: size})
    if not (sizes and chooser.is_possible(sizes)) or any(
        sizes[other] > chooser.present[other] for other in chooser.names
    ):
        return False
    finding = f"{name} is {chooser.present[name]:,}: it does not fail at {size:,}" * is_next_lower
    return any(search.attempt(resizing.cut(call, sizes, *way), name, finding) for way in _WAYS_TO_CUT)


def _find_lowest(lower: Sequence[int], attempt: Callable[[int, bool], bool]) -> None:
    """Search the ascending values ``lower`` for the lowest at which the call still fails.

    ``attempt`` takes a value, and whether it is the last of ``lower``. It keeps the call if that still fails.
    """
    last = len(lower) - 1
    enough = next(
        (index for index in (*_FIRST_TRIES, last) if 0 <= index <= last and attempt(lower[index], index == last)), 0
    )
    too_low = max((index for index in _FIRST_TRIES if index < enough), default=-1)
    while enough - too_low > 1:
        middle = (too_low + enough) // 2
        too_low, enough = (too_low, middle) if attempt(lower[middle], False) else (middle, enough)


def lower_integers(search: Search) -> None:
    """Lower the values of each argument whose integers the contract names: all at once, or else one by one."""
    for place, rule, _ in list(resizing.ruled_arguments(search.best)) if search.best.contract else ():
        if not rule.integers:
            continue
        steps, low = _steps(search, place, rule), rule.range_at(resizing.sizes_of(search.best)).start
        finding = f"{rule.position} has values that matter: with the lowest that it may hold, it does not fail"
        if _try_steps(search, place, rule, np.full_like(steps, low), finding):
            continue
        is_independent = not rule.distinct and rule.sum is None
        for index in range(steps.size) if is_independent and steps.size <= _MAX_LOWERED_ONE_BY_ONE else ():
            lower = range(low, int(_steps(search, place, rule).flat[index]))
            _find_lowest(lower, partial(_try_element, search, place, rule, index))


def _steps(search: Search, place: Place, rule: ArgumentRule) -> Array:
    return integers.without_totals(rule, resizing.integers_of(search.best.value_at(place)))


def _try_element(search: Search, place: Place, rule: ArgumentRule, index: int, value: int, is_next_lower: bool) -> bool:
    steps = _steps(search, place, rule)
    steps.flat[index] = value
    return _try_steps(search, place, rule, steps)


def _try_steps(search: Search, place: Place, rule: ArgumentRule, steps: Array, finding: str = "") -> bool:
    """Try the best call with the argument at ``place`` fitted to ``steps``. Return whether it differs and fails."""
    old, sizes = search.best.value_at(place), resizing.sizes_of(search.best)
    if not integers.can_fill(rule, resizing.shape_of(old), sizes):
        return False
    values = integers.fitted(rule, steps, sizes)
    changed = search.best.with_changes({place: resizing.with_integers(old, values)})
    return not np.array_equal(values, resizing.integers_of(old)) and search.attempt(changed, rule.position, finding)
