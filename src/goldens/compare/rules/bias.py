"""The bias gate: errors that each fit their budget, but point the same way, as a truncating cast's do."""

import math

from .formats import Array

# The mean error may be 0.1 + 1.5/√N of a typical one: a right kernel's own lean, and chance. Both are tuned.
_OWN_LEAN = 0.1
_CHANCE_LEAN = 1.5
# Misroundings one way may outnumber the others by 1% of the elements (tuned), and five deviations of chance.
_OWN_EXCESS = 0.01
_CHANCE_DEVIATIONS = 5


class BiasGate:
    """`outward` is each element's error away from zero: sign(r)·(y − r)."""

    def __init__(self, distinct: int) -> None:
        self._distinct = distinct  # N
        self._elements = 0
        self._total = 0.0
        self._too_large = self._too_small = 0

    def add_errors(self, outward: Array, half_ulp: Array, typical: Array, elements: int) -> None:
        """An error within half an ulp is the best that the dtype allows, and counts as none."""
        self._elements += elements
        self._total += float((outward / typical)[abs(outward) > half_ulp].sum())

    def add_misroundings(self, outward: Array, reach: Array) -> None:
        """For a float32 result that is rounded once. Few of its elements lie beyond `reach`, and as many each way."""
        self._too_large += int((outward > reach).sum())
        self._too_small += int((-outward > reach).sum())

    def score(self) -> float:
        """Signed: positive is away from zero."""
        return max(self._mean_score(), self._excess_score(), key=abs)

    def _mean_score(self) -> float:
        mean = self._total / max(self._elements, 1)
        return mean / (_OWN_LEAN + _CHANCE_LEAN / math.sqrt(self._distinct))

    def _excess_score(self) -> float:
        elements = max(self._elements, 1)
        excess = (self._too_large - self._too_small) / elements
        misrounded = (self._too_large + self._too_small) / elements  # q
        return excess / (_OWN_EXCESS + _CHANCE_DEVIATIONS * math.sqrt(misrounded / self._distinct))
