"""The rules that judge one tensor's values. They import only NumPy and each other."""

from collections.abc import Mapping

import numpy as np

from .base import AbsentFact, Array, Expected, Finding, Leniency, is_inexact
from .budget import judge_budget
from .exact import judge_exact
from .factors import judge_factors
from .ties import judge_ties
from .tolerance import judge_tolerance

__all__ = ["AbsentFact", "Expected", "Finding", "Leniency", "judge"]

_JUDGES = {
    "exact": judge_exact,
    "ties": judge_ties,
    "sum": judge_budget,
    "calibrated": judge_budget,
    "factors": judge_factors,
}


def judge(expected: Expected, found: Mapping[str, Array], leniency: Leniency) -> Finding:
    """Judge `found[expected.name]`. Every tensor in `found` is known to have the recorded shape and dtype."""
    with np.errstate(all="ignore"):
        if leniency.tolerance and is_inexact(expected.dtype) and expected.rule not in ("ties", "factors"):
            return judge_tolerance(expected, found, leniency)
        return _JUDGES[expected.rule](expected, found, leniency)
