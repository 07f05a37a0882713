"""The `calibrated` rule: any other floating-point function. budget.py judges; this gives its h and b."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from .base import fact, param, required
from .budget import TRUNCATED_PER_TERM, Allowance, Budgeted, column
from .formats import SINGLE, Array, widen

# k = max(16, 4√n): a kernel's own roundings, and a random walk over a reduction. Both are tuned.
_FEWEST_SPREADS = 16
_SPREADS_PER_ROOT_TERM = 4
_NATIVE_ERRORS = 8  # times t. Tuned: 5 rejected a right kernel.
_NATIVE_ERRORS_IN_GATE = 2  # times t, in the bias gate, where no two elements share a rounding. Tuned.

# The spread answers moves of one unit, so s/u is what a move of any other size is multiplied by. All are tuned.
_SHORTENED_PER_SPREAD, _SHORTENED_PER_SCALE = 4, 2
_HALF_PER_SPREAD, _HALF_PER_SCALE = 2, 4
_ONE_PASS_DEVIATIONS = 4  # of a sum of squares, as the sum rule's least λ
_ONE_PASS_MOST = 0.5  # a variance that has lost half its size is no result


def spread_factor(terms: int) -> float:
    """k."""
    return max(_FEWEST_SPREADS, _SPREADS_PER_ROOT_TERM * math.sqrt(terms))


@dataclass(kw_only=True)
class Calibrated(Budgeted):
    FINAL_ULPS: ClassVar[float] = 1.0  # h: a library's function need not round correctly

    # execution/deriving/lengths.py works out n and v, and calibration.py beside it r, M, s, t and P.
    median_size: float = param("floor")  # M, or 0 for ops that any kernel computes to relative accuracy
    square_to_variance: float = param("mean_to_variance")  # v: the largest E[x²] over a variance in the call
    spread: Array = fact("spread")  # s, which includes a mean's drift (drift.py)
    has_native_error: bool = param("rounds_inside")  # the native call rounds to half precision on its way
    native_error: Array | None = fact("rounding", None)  # t, which includes attention's rounded weights (attention.py)
    # For the bias gate:
    is_rounded_once: bool = param("rounds_once")  # one float32 reduction to half precision: the second test applies
    is_elementwise_chain: bool = param("rounds_alone")  # no two elements share a rounding: 2t in place of 8t
    # For the values of topk(sorted=False), which may come in any order along an axis:
    is_unordered: bool = param("unordered", False)
    axis: int | None = param("axis", None)
    shape: list[int] | None = param("shape", None)

    def budget(self, size: Array, part: slice, profiles: frozenset[str]) -> Array:
        spread = column(self.spread, part)
        scale = size + self.median_size  # S = |r| + M
        budget = spread_factor(self.terms) * (spread + self.unit * scale)  # k·(s + u·S)
        if self.has_native_error:
            budget += _NATIVE_ERRORS * self._native_error(part)  # 8t
        if self.adds_partial_ulp:
            budget += self.format.ulp(self.partial_size(part))  # ulp(P)
            scale = scale + self.partial_size(part)  # for the profiles, S includes |P|
        return self._with_profiles(budget, spread, scale, profiles)

    def _with_profiles(self, budget: Array, spread: Array, scale: Array, profiles: frozenset[str]) -> Array:
        unit, form = self.unit, self.format
        if error := self.operand_error(profiles):
            budget += error * (_SHORTENED_PER_SPREAD * spread / unit + _SHORTENED_PER_SCALE * scale)  # e·(4s/u + 2S)
        if "truncating_accumulator" in profiles and self.is_product:
            budget += self.terms * TRUNCATED_PER_TERM * (spread + unit * scale)  # n/4·(s + u·S)
        if "one_pass_variance" in profiles:
            lost = _ONE_PASS_DEVIATIONS * math.sqrt(self.terms) * unit * self.square_to_variance
            budget += min(_ONE_PASS_MOST, lost) * scale  # min(½, 4√n·u·v)·S
        if "half_intermediates" in profiles and form.fraction_bits < SINGLE.fraction_bits:
            relative = form.eps * (_HALF_PER_SPREAD * spread / unit + _HALF_PER_SCALE * scale)
            budget += relative + form.ulp(np.zeros(1))  # eps·(2s/u + 4S) + ulp(0)
        return budget

    def typical_error(self, allowance: Allowance, part: slice) -> Array:
        allowed = super().typical_error(allowance, part)
        if self.is_elementwise_chain:
            return allowed - (_NATIVE_ERRORS - _NATIVE_ERRORS_IN_GATE) * self._native_error(part)
        return allowed

    def budget_before_one_rounding(self, allowance: Allowance, part: slice) -> Array | None:
        if not self.is_rounded_once:
            return None
        if self.adds_partial_ulp:  # the second centre stands for that rounding
            return allowance.budget - self.format.ulp(self.partial_size(part))
        return allowance.budget

    def in_recorded_order(self, found: Array) -> Array:
        if not self.is_unordered:
            return found
        axis, shape = required(self.axis, "axis"), required(self.shape, "shape")
        ranks = self.centre_at(slice(None)).reshape(shape).argsort(axis).argsort(axis)
        return np.take_along_axis(np.sort(widen(found).reshape(shape), axis), ranks, axis)

    def _native_error(self, part: slice) -> Array:
        return column(required(self.native_error, "rounding"), part)
