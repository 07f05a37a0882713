"""The other right values of elements near a discontinuity: the facts `low`, `high` and `between`."""

from collections.abc import Iterable, Mapping

import numpy as np

from goldens.arrays.content import Array
from goldens.compare.rules import Expected, Leniency, judge
from goldens.compare.rules.base import TwoSided
from goldens.compare.rules.budget import Budgeted
from goldens.compare.rules.formats import widen
from goldens.errors import Unrecordable
from goldens.execution.deriving import flips
from goldens.execution.deriving.evidence import Evidence

_LARGEST_OPEN_TIE = 4  # shuffling finds every result of a tie this small
_MOST_OPEN_SHARE = 1 / 4  # of the nonzero elements: with more left open, a pass would say too little


def is_outside(expected: Expected, values: Array) -> Array:
    """Which elements the record, as it is so far, would fail."""
    return (judge(expected, {expected.name: values}, Leniency()).scores > 1).reshape(values.shape)


def add_flips(evidence: Evidence, chosen: Mapping[str, Expected]) -> None:
    refs = {name: ref for name, ref in evidence.refs.items() if name in evidence.may_flip}
    if retied := flips.retied_run(evidence.trace, refs, evidence.precision):
        for name, values in retied.results.items():
            _check_open_ties(chosen[name], values, retied.largest_tie)
    runs = list(flips.flipped_runs(evidence.trace, refs, evidence.precision, evidence.seed))
    for name in refs:
        expected = chosen[name]
        assert isinstance(expected, TwoSided)
        alternatives = [run[name] for run in runs]
        if isinstance(expected, Budgeted):
            alternatives.append(_with_native_overflows(expected, evidence.natives[name]))
        add_sides(expected, alternatives)


def _check_open_ties(expected: Expected, retied: Array, largest_tie: int) -> None:
    """A few elements may each take a tie's other result. Beyond that no rule could tell right from wrong."""
    moved = is_outside(expected, _comparable(expected, retied)).sum()
    if moved and (largest_tie > _LARGEST_OPEN_TIE or moved > np.count_nonzero(expected.values) * _MOST_OPEN_SHARE):
        raise Unrecordable(
            "no unique result",
            f"{expected.name} depends on an order that PyTorch leaves open, of ties or under sorted=False; "
            "pass stable=True, use keys without ties, or return the selection's own values and indices",
        )


def _with_native_overflows(expected: Budgeted, native: Array) -> Array:
    """An intermediate that overflows natively gives no number where the wide run gives one. Both are right."""
    centre, native = _centre(expected), widen(native)
    return np.where(np.isfinite(native) == np.isfinite(centre), centre, native)


def add_sides(expected: TwoSided, alternatives: Iterable[Array]) -> None:
    """Keep, for each element, the lowest and highest alternative that the record does not already pass."""
    candidates = (_comparable(expected, it) for it in alternatives)
    failing = [(values, outside) for values in candidates if (outside := is_outside(expected, values)).any()]
    if not failing:
        return
    centre = _centre(expected)
    low, high = np.array(centre), np.array(centre)
    with np.errstate(all="ignore"):
        for values, outside in failing:
            is_lower = values.real < low.real
            # Negated comparisons, so that a NaN goes to the high side.
            is_above_centre = ~(values.real < centre.real)
            is_higher = is_above_centre & ~(values.real < high.real)
            np.copyto(low, values, where=outside & is_lower)
            np.copyto(high, values, where=outside & is_higher)
    expected.low, expected.high, expected.between = low, high, np.zeros(centre.shape, bool)
    # Where several flips add up, there are more right answers than two sides.
    expected.between |= np.any([is_outside(expected, values) for values, _ in failing], axis=0)


def _centre(expected: Expected) -> Array:
    if isinstance(expected, Budgeted):
        return expected.centre_at(slice(None)).reshape(expected.values.shape)
    return expected.values


def _comparable(expected: Expected, values: Array) -> Array:
    return widen(values) if isinstance(expected, Budgeted) else values.astype(expected.values.dtype)
