"""Error budgets around a float64 centre: derived for sums and products, calibrated for other functions."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from .base import FORMATS, Array, Expected, Finding, Format, Leniency, chunks, sides, widen

_OPERAND_ERROR = {"hf32": 2.0**-12, "tf32": 2.0**-11}  # the largest relative error of a shortened operand
_JUST_ABOVE_1 = 1 + 2.0**-23  # scores are kept as float32


def _column(expected: Expected, name: str, part: slice) -> Array:
    return widen(expected.fact(name).reshape(-1)[part])


def _operand_error(expected: Expected, profiles: frozenset[str]) -> float:
    if not expected.param("single_product"):
        return 0.0
    return max((error for name, error in _OPERAND_ERROR.items() if name in profiles), default=0.0)


def _sum_budget(expected: Expected, size: Array, part: slice, profiles: frozenset[str]) -> Array:
    form, unit = FORMATS[expected.dtype], expected.param("unit")
    norm = _column(expected, "norm", part)
    terms = _column(expected, "terms", part) if "terms" in expected.facts else expected.param("terms")
    budget = expected.param("deviations") * unit * np.sqrt(terms) * np.hypot(norm, size)
    if expected.param("rounds_product"):
        budget += form.ulp(_column(expected, "partial", part))
    if expected.param("rounds_operand"):
        budget += 2 * form.eps * norm
    if error := _operand_error(expected, profiles):
        budget += error * (5 * norm + 2 * size)
    if "truncating_accumulator" in profiles and expected.param("product"):
        budget += terms / 4 * unit * (size + norm)
    return budget


def spread_factor(terms: int) -> float:
    return max(16, 4 * math.sqrt(terms))


def _calibrated_budget(expected: Expected, size: Array, part: slice, profiles: frozenset[str]) -> Array:
    form, unit, terms = FORMATS[expected.dtype], expected.param("unit"), expected.param("terms")
    spread = _column(expected, "spread", part)
    scale = size + expected.param("floor")
    budget = spread_factor(terms) * (spread + unit * scale)
    if expected.param("rounds_inside"):
        budget += 8 * _column(expected, "rounding", part)
    if expected.param("rounds_product"):
        partial_result = _column(expected, "partial", part)
        budget += form.ulp(partial_result)
        scale = scale + partial_result
    # The spread answers moves of one unit, so a coarser rounding of the same values scales it.
    if error := _operand_error(expected, profiles):
        budget += error * (4 * spread / unit + 2 * scale)
    if "truncating_accumulator" in profiles and expected.param("product"):
        budget += terms / 4 * (spread + unit * scale)
    if "one_pass_variance" in profiles:
        budget += min(0.5, 4 * math.sqrt(terms) * unit * expected.param("mean_to_variance")) * scale
    if "half_intermediates" in profiles and form.fraction_bits < 23:
        budget += form.eps * (2 * spread / unit + 4 * scale) + form.ulp(np.zeros(1))
    return budget


# For each rule: the ulps allowed for the final rounding, and the budget for all that came before it.
_RULES = {"sum": (0.5, _sum_budget), "calibrated": (1.0, _calibrated_budget)}


def centre_of(expected: Expected, part: slice) -> Array:
    return widen(expected.facts.get("centre", expected.values).reshape(-1)[part])


def allowance(expected: Expected, centre: Array, part: slice, profiles: frozenset[str]) -> tuple[Array, Array]:
    """The error allowed for the final rounding, and the budget."""
    ulps, formula = _RULES[expected.rule]
    form = FORMATS[expected.dtype]
    size = np.abs(centre)
    size[~np.isfinite(size)] = 0
    flushed_subnormal = 2.0**-125 if expected.param("unit") > 2.0**-53 else 2.0**-1021
    budget = formula(expected, size, part, profiles) + flushed_subnormal
    parts = math.sqrt(2) if centre.dtype.kind == "c" else 1
    return ulps * parts * form.ulp(size + budget), budget


def _scores(got: Array, centre: Array, rounding: Array, budget: Array, form: Format) -> Array:
    scores = np.maximum(np.abs(got - centre) - rounding, 0) / budget
    unusual = ~(np.isfinite(got) & np.isfinite(centre))
    if unusual.any():
        if got.dtype.kind == "c":  # libraries disagree on which part of a complex result is NaN or infinite
            overflows = np.abs(centre) + budget >= form.largest
            right = ~np.isfinite(got) & (~np.isfinite(centre) | overflows)
        else:
            overflows = np.abs(centre) + budget >= form.largest + form.ulp(np.array(form.largest)) / 2
            right = (np.isnan(got) & np.isnan(centre)) | (np.isinf(got) & overflows & (np.sign(got) == np.sign(centre)))
        scores[unusual] = np.where(right[unusual], 0, np.inf)
    scores[np.isnan(scores)] = np.inf
    return scores


def _as_told(scores: Array, got: Array, centre: Array, allowed: Array) -> Array:
    """A wrong element's score is what its message tells: its error over all that is allowed, rounding included."""
    wrong = scores > 1
    if wrong.any():
        told = np.nan_to_num(np.abs(got - centre) / allowed, nan=np.inf, posinf=np.inf)
        scores = np.where(wrong & np.isfinite(scores), np.maximum(told, _JUST_ABOVE_1), scores)
    return scores


def _second_centre(expected: Expected, got: Array, centre: Array, budget: Array, part: slice) -> Array:
    """A right kernel may round its product to the output's dtype before it adds the bias. That is a second centre."""
    form, addend = FORMATS[expected.dtype], _column(expected, "addend", part)
    lowest, highest = form.round(centre - addend - budget), form.round(centre - addend + budget)
    return np.clip(form.round(got - addend), lowest, highest) + addend


class _Lean:
    """Whether errors that each fit their budget point the same way."""

    def __init__(self, expected: Expected) -> None:
        self._expected = expected
        self._count = self._outward = self._inward = 0
        self._total = 0.0

    def add(self, got: Array, centre: Array, rounding: Array, budget: Array, usable: Array, part: slice) -> None:
        expected, size = self._expected, np.abs(centre)
        outward = np.where(usable & (size > 0), ((got - centre) * (centre / size).conj()).real, 0)
        half_ulp = FORMATS[expected.dtype].ulp(size) / 2
        scale = rounding + budget
        if expected.params.get("rounds_alone"):  # no rounding is shared, so the typical error is the measure
            scale = scale - 6 * _column(expected, "rounding", part)
        self._count += int(usable.sum())
        self._total += float((outward / scale)[np.abs(outward) > half_ulp].sum())
        if expected.params.get("rounds_once"):
            if expected.param("rounds_product"):  # here the second centre stands for that rounding
                budget = budget - FORMATS[expected.dtype].ulp(_column(expected, "partial", part))
            self._outward += int((outward > half_ulp + budget).sum())
            self._inward += int((-outward > half_ulp + budget).sum())

    def score(self) -> float:
        count, distinct = max(self._count, 1), self._expected.param("distinct")
        average = self._total / count / (0.1 + 1.5 / math.sqrt(distinct))
        # A float32 reduction that is rounded once has few elements on the wrong side, and as many each way.
        chance = 5 * math.sqrt((self._outward + self._inward) / count / distinct)
        return max(average, (self._outward - self._inward) / count / (0.01 + chance), key=abs)


def _in_recorded_order(expected: Expected, found: Array) -> Array:
    """`topk(sorted=False)` may give its values in any order."""
    if not expected.params.get("unordered"):
        return found
    axis, shape = expected.param("axis"), expected.param("shape")
    ranks = centre_of(expected, slice(None)).reshape(shape).argsort(axis).argsort(axis)
    return np.take_along_axis(np.sort(widen(found).reshape(shape), axis), ranks, axis)


def judge_budget(expected: Expected, found: Mapping[str, Array], leniency: Leniency) -> Finding:
    values, form = _in_recorded_order(expected, found[expected.name]).reshape(-1), FORMATS[expected.dtype]
    scores = np.empty(values.size, np.float32)
    leans = [_Lean(expected) for _ in range(1 + ("addend" in expected.facts))]  # a kernel keeps to one centre
    for part in chunks(values.size):
        got, centre = widen(values[part]), centre_of(expected, part)
        rounding, budget = allowance(expected, centre, part, leniency.profiles)
        share = _scores(got, centre, rounding, budget, form)
        centres = [(centre, rounding, budget)]
        if "addend" in expected.facts:
            second = _second_centre(expected, got, centre, budget, part)
            centres.append((second, *allowance(expected, second, part, leniency.profiles)))
            if not expected.param("rounds_product"):  # which would have allowed for it already
                share = np.minimum(share, _scores(got, *centres[1], form))
        usable = np.isfinite(got) & np.isfinite(centre)
        if open_choice := sides(expected, part):
            low, high, between = widen(open_choice[0]), widen(open_choice[1]), open_choice[2]
            usable &= low == high
            for side in (low, high):
                share = np.minimum(share, _scores(got, side, *allowance(expected, side, part, leniency.profiles), form))
            share[between & (low.real <= got.real) & (got.real <= high.real)] = 0
        scores[part] = _as_told(share, got, centre, rounding + budget)
        for lean, about in zip(leans, centres):
            lean.add(got, *about, usable, part)
    bias = min((lean.score() for lean in leans), key=abs)
    return Finding(scores, partial(_describe_allowed, expected, leniency.profiles), bias=bias)


def _describe_allowed(expected: Expected, profiles: frozenset[str], index: int) -> str:
    part = slice(index, index + 1)
    with np.errstate(all="ignore"):
        centre = centre_of(expected, part)
        rounding, budget = allowance(expected, centre, part, profiles)
    return f"{(rounding + budget)[0]:.3g} from {centre[0]:.9g}" if np.isfinite(centre[0]) else "no difference"
