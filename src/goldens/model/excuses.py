"""A failure as it was seen, and whether a later one is still that failure."""

import math
import re
from collections.abc import Sequence

import msgspec

from goldens.model.results import Failure, Result

_MUCH_WORSE = 3  # times
_SPARE_ELEMENTS = 2  # so that a few elements at the edge of their budget may come and go
_FEWEST_WRONG_CALLS = 3  # that can show a rare failure to have become common
_VALUES, _SIDE_EFFECT = "values", "side effect"
# Addresses, paths and numbers differ from run to run. An error's code does not.
_PASSING_DETAILS = re.compile(r"\b0x\w+|(?<![\w.])/[^\s'\"]+|(?<![\w.])(?<!code )(?<!code is )\d[\d,.]*")


class Flaw(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One thing that was wrong, and how wrong."""

    problem: str
    tensor: str = ""
    wrong: int = 0  # elements
    not_finite: int = 0
    score: float = 0.0
    distance: float = 0.0

    def covers(self, later: "Flaw") -> bool:
        return (
            (later.problem, later.tensor) == (self.problem, self.tensor)
            and later.wrong <= _MUCH_WORSE * self.wrong + _SPARE_ELEMENTS
            and later.not_finite <= _MUCH_WORSE * self.not_finite
            and later.score <= _MUCH_WORSE * self.score
            and later.distance <= _MUCH_WORSE * self.distance
        )


def flaws_of(result: Result) -> tuple[Flaw, ...]:
    if not result.failures:
        return (Flaw(_PASSING_DETAILS.sub("#", result.message.partition("\n")[0])),)
    return tuple(_flaw(failure, result) for failure in result.failures)


def _flaw(failure: Failure, result: Result) -> Flaw:
    if not failure.total:
        return Flaw(failure.message, failure.tensor)
    checked = result.outputs.get(failure.tensor) if failure.histogram else None  # only values have a histogram
    score = 0.0 if checked is None else math.inf if checked.score is None else checked.score
    problem = _VALUES if failure.histogram else _SIDE_EFFECT
    if failure.distance is None:  # goldens 1.0 measured neither
        return Flaw(problem, failure.tensor, failure.count, failure.count, score, math.inf)
    return Flaw(problem, failure.tensor, failure.count, failure.not_finite, score, failure.distance)


def share_of_calls(result: Result) -> float:
    """That went wrong."""
    return float(f"{result.wrong_calls / result.calls:.3g}") if result.wrong_calls else 1.0


def is_as_seen(result: Result, seen: Sequence[Flaw], share: float) -> bool:
    most_wrong_calls = max(_MUCH_WORSE * share * result.calls, _FEWEST_WRONG_CALLS)
    are_covered = (any(it.covers(flaw) for it in seen) for flaw in flaws_of(result))
    return result.wrong_calls <= most_wrong_calls and all(are_covered)
