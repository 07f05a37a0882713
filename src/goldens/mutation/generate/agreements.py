"""Axes that must have equal sizes, although the CPU kernel does not check it.

If such axes differ, the kernel reads past the end of the shorter one and raises nothing, so a dry run cannot find the
rule. ``generate`` infers it from the op's sample calls instead: two axes that are equal in every sample stay equal.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

from goldens.mutation import axes
from goldens.mutation.axes import SizeRef
from goldens.mutation.mutable_call import MutableCall

AxisPair = tuple[SizeRef, SizeRef]  # axes of two different inputs

_MIN_DISTINCT_SIZES = 3  # two axes that are equal at this many different sizes are not equal by chance


def _axis_pairs(call: MutableCall) -> Iterator[tuple[AxisPair, int, int]]:
    """Yield each pair of axes that belong to different inputs, with the sizes of both."""
    sizes = {
        SizeRef(place, axis): size for place, operand in call.inputs.items() for axis, size in enumerate(operand.shape)
    }
    for first, second in combinations(sizes, 2):
        if first.place != second.place:
            yield (first, second), sizes[first], sizes[second]


def always_equal_axes(calls: Sequence[MutableCall]) -> set[AxisPair]:
    """Return the pairs of axes that are equal in all the ``calls`` that have them, at three or more different sizes."""
    seen: dict[AxisPair, set[tuple[int, int]]] = defaultdict(set)
    for call in calls:
        for pair, first, second in _axis_pairs(call):
            seen[pair].add((first, second))
    return {pair for pair, sizes in seen.items() if len(sizes) >= _MIN_DISTINCT_SIZES and all(a == b for a, b in sizes)}


def equal_axes(call: MutableCall) -> set[AxisPair]:
    """Return the pairs of axes that are equal in ``call``."""
    return {pair for pair, first, second in _axis_pairs(call) if first == second}


def unchecked_pairs(
    seed: MutableCall, always_equal: set[AxisPair], accepts: Callable[[MutableCall], bool]
) -> list[AxisPair]:
    """Return the pairs of ``always_equal`` for which the CPU accepts unequal sizes in the call ``seed``.

    ``accepts`` runs a call on the CPU. The test doubles the second axis, because a longer tensor is safe to read.
    """
    return [
        pair
        for pair, _, size in _axis_pairs(seed)
        if pair in always_equal and size and accepts(axes.resized(seed, pair[1:], 2 * size))
    ]


def are_equal(pairs: Sequence[AxisPair], call: MutableCall) -> bool:
    """Return whether each of ``pairs`` has equal sizes in ``call``, ignoring pairs with an absent input."""

    def size_of(ref: SizeRef) -> int | None:
        shape = call.inputs[ref.place].shape
        return shape[ref.axis] if ref.axis is not None and ref.axis < len(shape) else None

    present = (pair for pair in pairs if all(ref.place in call.inputs for ref in pair))
    return all(size_of(first) is not None and size_of(first) == size_of(second) for first, second in present)
