"""Recognises wrong results that have the same pattern of errors, such as a faulty final cast or one constant factor."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from goldens.compare.rules.formats import FORMATS
from goldens.model.facts import OUTPUT
from goldens.runs.causes.outcomes import VALUES, Outcome, worst_values

Cast = tuple[str, str]  # the dtype of a faulty final cast, and the direction in which it rounds

_MIN_CASTS = 3  # results that must show a cast by themselves
_CAST = re.compile(r"the final cast to (\w+) looks faulty.* are rounded ([a-z ]+), ")
# These patterns depend on the size or the values of a case more than on the fault.
_VAGUE_PATTERNS = ("", "factor", "slight", "lost")


def faulty_casts(failures: Sequence[Outcome]) -> tuple[dict[Cast, list[Outcome]], list[Outcome]]:
    """Return the wrong results of each faulty final cast, and the other ``failures``.

    A small result has too few elements to show such a cast. It is counted too, if others show the cast and its own
    worst element is off by at most one step in the same direction.
    """
    matches = [_CAST.match(outcome.result.failures[0].explanations.get("cast", "")) for outcome in failures]
    shown = [(match[1], match[2]) if match else None for match in matches]
    known = [cast for cast, count in Counter(shown).items() if cast and count >= _MIN_CASTS]
    casts: dict[Cast, list[Outcome]] = defaultdict(list)
    rest: list[Outcome] = []
    for outcome, cast in zip(failures, shown):
        if cast not in known:
            cast = next((other for other in known if _fits_cast(outcome, *other)), None)
        (casts[cast] if cast else rest).append(outcome)
    return casts, rest


def _fits_cast(outcome: Outcome, dtype: str, direction: str) -> bool:
    """Return whether a cast to ``dtype`` that rounds in ``direction`` could have made the result's worst element."""
    result, failure = outcome.result, outcome.result.failures[0]
    own_dtype = result.tensors[OUTPUT].dtype if OUTPUT in result.tensors else result.traits.get("dtype")
    if own_dtype != dtype or dtype not in FORMATS or not failure.histogram or not (values := worst_values(failure)):
        return False
    expected, found = values[0].real, values[1].real
    if not math.isfinite(found - expected):
        return False
    sign = {"toward zero": -expected, "away from zero": expected, "down": -1.0, "up": 1.0}.get(direction, 0.0)
    step = float(FORMATS[dtype].ulp(np.array(max(abs(expected), abs(found)))))
    return abs(found - expected) <= 1.5 * step and (found - expected) * sign >= 0  # the values are printed rounded


def signatures(failures: Sequence[Outcome]) -> list[str]:
    """Return a text for each of the wrong results ``failures``. Equal texts mean the same pattern, and "" means none.

    A worst element is both some multiple of the right value, and off by some amount. Of those two, the one that more
    of ``failures`` share is taken.
    """
    options = [_possible_signatures(outcome) for outcome in failures]
    counts = Counter(text for texts in options for text in texts)
    return [max(texts, key=counts.__getitem__, default="") for texts in options]


def _possible_signatures(outcome: Outcome) -> list[str]:
    symptom, failure = outcome.symptom, outcome.result.failures[0]
    assert symptom
    if symptom.problem != VALUES:
        return [symptom.problem]
    if later := re.search(r"\[([1-9]\d*)\]$", failure.tensor):  # such as the indices of a sort, and not its values
        return [f"result {later[1]}"]
    if symptom.pattern not in _VAGUE_PATTERNS:
        return [symptom.pattern]
    expected, found = (value.real for value in worst_values(failure) or (0j, 0j))
    if expected == found or not math.isfinite(found - expected):
        return []
    factors = [f"times {found / expected:.2f}"] if expected else []
    return [f"plus {found - expected:.2g}", *(factor for factor in factors if factor != "times 1.00")]
