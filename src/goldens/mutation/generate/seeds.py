"""Choosing the *seeds* of ``goldens generate``: the valid calls to which variations are applied.

An op may have many sample calls, so the most different ones are chosen. A seed must work at other sizes and dtypes. So
its literal values are replaced by random values, with the range and the *structure* (such as sorted or symmetric) that
the samples have. A *place* is the path to a tensor in the arguments.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from goldens.arrays import dtypes
from goldens.arrays.content import Array
from goldens.mutation import constraints
from goldens.mutation.layout import Layout
from goldens.mutation.mutable_call import OUT, MutableCall, Place
from goldens.mutation.operand import Operand, convert, widened
from goldens.mutation.roles import is_index, value_range_of
from goldens.mutation.structure import STRUCTURES

_MAX_SEEDS = 32
_MIN_DISTINCT_VALUES = 4  # with fewer, a tensor shows no range, and may have a structure by chance
_OUTLIER_FACTOR = 2  # a sample is an outlier if its largest magnitude exceeds the median sample's by this factor
_KEPT_BITS = 10  # of literal values, since the lower bits may depend on the machine that computed them


def choose_seeds(calls: Sequence[MutableCall]) -> Iterator[tuple[MutableCall, MutableCall]]:
    """Yield two versions of each chosen call: with random values, and with its own in case the CPU rejects those.

    Calls that must raise, or that promise something about their values, are not used. ``out`` arguments are removed.
    """
    usable = [call.without_argument(OUT) for call in calls if not call.raises and not _promises_something(call)]
    samples: dict[tuple[str, Place], list[Array]] = defaultdict(list)
    for call in usable:
        for place, operand in call.inputs.items():
            if not _is_fixed(call, place):
                samples[call.op, place].append(widened(operand.values("")))
    usual = {key: (_usual_range(arrays), _common_structure(arrays)) for key, arrays in samples.items()}
    for call in _most_different(usable):
        original = {place: _with_sample_values(call, place) for place in call.inputs}
        randomized = {
            place: operand if operand.is_fixed else _with_random_values(operand, *usual[call.op, place])
            for place, operand in original.items()
        }
        yield call.with_changes(randomized), call.with_changes(original)


def _with_random_values(operand: Operand, value_range: tuple[float, float], structure: str) -> Operand:
    """Return ``operand`` with random values in ``value_range``, and with ``structure``.

    An index tensor keeps its values, because its valid range is not known. A bool tensor gets random bools.
    """
    if operand.dtype == "bool":
        return replace(operand, fill=None, value_range=(0, 1))
    if operand.is_index:
        return replace(operand, structure=structure)
    return replace(operand, fill=None, value_range=value_range, structure=structure)


def _is_fixed(call: MutableCall, place: Place) -> bool:
    """Return whether the input at ``place`` must keep its values, shape and dtype."""
    operand = call.inputs[place]
    return operand.is_fixed or not constraints.may_change(call, place[0]) or _is_in_argsort_pair(call, operand)


def _promises_something(call: MutableCall) -> bool:
    """Return whether a flag such as ``assume_unique`` is set. Other values would break that promise."""
    return any(str(key).startswith("assume") and value is True for key, value in call.arguments.items())


def _with_sample_values(call: MutableCall, place: Place) -> Operand:
    """Return the input at ``place`` as a contiguous, unshared operand with the sample's values, and its role set.

    The values are rounded, unless the call has its own reference.
    """
    operand = call.inputs[place]
    values = operand.values("")
    return replace(
        operand,
        layout=Layout.plain(len(operand.shape)),
        fill=values if constraints.has_own_reference(call) else _rounded_coarsely(values, operand.dtype),
        value_range=value_range_of(widened(values)) or operand.value_range,
        is_index=operand.is_index or is_index(call, operand),
        is_fixed=_is_fixed(call, place),
        options={key: option for key, option in operand.options.items() if key != "far_stride"},
        same_as="",
        shares_with="",
    )


def _is_in_argsort_pair(call: MutableCall, operand: Operand) -> bool:
    """Return whether ``operand`` is either input of a pair in which one input is the argsort of the other."""
    same_shape = [other for other in call.inputs.values() if other.shape == operand.shape and other.numel > 1]
    return any(
        operand in (data, order) and np.array_equal(np.argsort(widened(data.values("")).real), order.values(""))
        for data in same_shape
        for order in same_shape
        if is_index(call, order) and not is_index(call, data)
    )


def _rounded_coarsely(values: Array, dtype: str) -> Array:
    """Round floating-point ``values`` to a multiple of about 2**-10 of their largest magnitude."""
    value_range = value_range_of(widened(values))
    if not dtypes.is_inexact(dtype) or not value_range:
        return values
    step = 2.0 ** (math.frexp(max(map(abs, value_range)))[1] - _KEPT_BITS)
    with np.errstate(all="ignore"):
        return convert(np.round(widened(values) / step) * step + 0.0, dtype)


def _usual_range(arrays: list[Array]) -> tuple[float, float]:
    """Return the range of the values in ``arrays``, ignoring arrays with extreme values or few distinct values.

    The range is rounded inward, because its ends may be the limits of the op's domain.
    """
    informative = [array for array in arrays if np.unique(array).size >= _MIN_DISTINCT_VALUES] or arrays
    value_ranges = list(filter(None, map(value_range_of, informative))) or [(-1.0, 1.0)]
    median_magnitude = statistics.median_low(max(map(abs, value_range)) for value_range in value_ranges)
    value_ranges = [
        value_range for value_range in value_ranges if max(map(abs, value_range)) <= _OUTLIER_FACTOR * median_magnitude
    ]
    low, high = min(value_range[0] for value_range in value_ranges), max(value_range[1] for value_range in value_ranges)
    step = 2.0 ** (math.frexp(high - low or abs(high))[1] - 6)  # a power of two, near 1/64 of the range
    return min(math.ceil(low / step), math.floor(high / step)) * step, math.floor(high / step) * step


def _common_structure(arrays: list[Array]) -> str:
    """Return the name of the first structure that all of ``arrays`` have.

    Return "" if there is none, or if the arrays have so few values that it could be chance.
    """
    min_distinct = _MIN_DISTINCT_VALUES if any(array.dtype.kind != "i" for array in arrays) else 2
    if not any(array.ndim and array.shape[-1] > 1 and np.unique(array).size >= min_distinct for array in arrays):
        return ""
    testable = [array for array in arrays if array.size > 1 and np.isfinite(array).all()]
    return next(
        (name for name, structure in STRUCTURES.items() if testable and all(map(structure.holds, testable))), ""
    )


def is_trivial(call: MutableCall) -> bool:
    """Return whether the call has an empty input, or only single elements. Variations of it would show little."""
    counts = [operand.numel for operand in call.inputs.values()]
    return bool(counts) and (max(counts) <= 1 or 0 in counts)


def _most_different(calls: list[MutableCall]) -> list[MutableCall]:
    """Choose a limited number of ``calls`` greedily: each has the most features that the earlier choices lack."""
    # Among calls with the same features, keep the first, and prefer one that is not trivial.
    by_features = {_features(call): call for call in reversed(sorted(calls, key=is_trivial))}
    waiting = list(reversed(by_features))
    chosen: list[MutableCall] = []
    times_seen: dict[Any, int] = defaultdict(int)

    def novelty(features: tuple[Any, ...]) -> float:
        return sum(4.0 ** -times_seen[feature] for feature in features) / (
            4 if is_trivial(by_features[features]) else 1
        )

    while waiting and len(chosen) < _MAX_SEEDS:
        waiting.remove(best := max(waiting, key=novelty))
        chosen.append(by_features[best])
        for feature in best:
            times_seen[feature] += 1
    return chosen


def _features(call: MutableCall) -> tuple[Any, ...]:
    """Return a rough description of a call: its op, its argument keys, and a summary of each value.

    A tensor is reduced to its dtype, and whether each size is 0, 1 or more. A number is reduced to its type and sign.
    """

    def summarize(leaf: Any) -> Any:
        if isinstance(leaf, Operand):
            return leaf.dtype, tuple(min(size, 2) for size in leaf.shape)
        return (type(leaf).__name__, leaf > 0, leaf == 0) if type(leaf) in (int, float) else repr(leaf)

    leaves = ((place, summarize(leaf)) for place, leaf in call.leaves.items())
    return call.op, call.contract, tuple(call.arguments), *leaves
