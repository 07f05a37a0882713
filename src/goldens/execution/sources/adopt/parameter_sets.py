"""Numbering the parameter sets of a pytest test, and choosing a few of them if there are too many.

An *axis* is one ``parametrize`` mark, or one fixture with ``params``. A *point* describes a parameter set: for each
axis, the index of the value that the set has.
"""

from collections import Counter
from collections.abc import Sequence

import pytest

Point = tuple[int, ...]


def choose_parameter_sets(items: Sequence[pytest.Function], limit: int) -> dict[int, pytest.Function]:
    """Return at most ``limit`` of ``items``, which are the parameter sets of one test, in order and by their numbers.

    The numbers count all the sets, with the topmost decorator changing most slowly. So they do not depend on ``limit``.
    """
    ordered = sorted(zip(_points_of(items), items), key=lambda pair: pair[0])
    return {number: ordered[number][1] for number in spread([point for point, _ in ordered], limit)}


def spread(points: Sequence[Point], limit: int) -> list[int]:
    """Return the sorted indices of at most ``limit`` of ``points``, chosen so that their values differ.

    Each step takes the first point whose values have been used least. In a full grid, no value of an axis is therefore
    repeated until all have been used. A higher limit only adds points.
    """
    if len(points) <= limit:
        return list(range(len(points)))
    uses: Counter[tuple[int, int]] = Counter()
    waiting, chosen = list(range(len(points))), []
    for _ in range(limit):
        chosen.append(best := min(waiting, key=lambda index: sum(uses[value] for value in enumerate(points[index]))))
        waiting.remove(best)
        uses.update(enumerate(points[best]))
    return sorted(chosen)


def _points_of(items: Sequence[pytest.Function]) -> list[Point]:
    """Return the point of each of ``items``. The axis of the topmost decorator comes first, and fixtures come last."""
    axes = []
    for mark in items[0].iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        axes.append(names.replace(",", " ").split() if isinstance(names, str) else list(names))
    axes = [[name] for name in items[0].callspec.params if not any(name in axis for axis in axes)] + axes
    columns = []
    for axis in reversed(axes):
        # Values are told apart by identity, because they may be tensors, which have no plain equality.
        values = [tuple(id(item.callspec.params.get(name)) for name in axis) for item in items]
        indices = {value: index for index, value in enumerate(dict.fromkeys(values))}
        columns.append([indices[value] for value in values])
    return list(zip(*columns))
