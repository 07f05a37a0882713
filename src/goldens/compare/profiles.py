"""Choosing the precision profile that a failure names, as a hint that the kernel has a known, less accurate design.

A team is likely to allow the profile that is named, and that would hide a bug of the same size. So it is not enough
that a profile passes the result. The errors must also look like those of its design, in size, sign and shape.

``pattern`` describes the errors of one failed tensor (error_patterns.py). r is an element's float64 reference, and u is
the unit roundoff. A constant that is called tuned has no derivation. It was set on the kernels of
tools/accuracy/scorecard.py and foreign_kernels.py.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from goldens.arrays.content import Array
from goldens.compare import rules
from goldens.compare.error_patterns import ErrorPattern
from goldens.compare.rules.budget import Budgeted
from goldens.compare.rules.calibrated import CANCELLING, FAST_MATH_UNITS, GATED, Calibrated
from goldens.compare.rules.tie_orders import ANY_TIE, depends_on_ties, without_ties
from goldens.compare.rules.ties import Ties
from goldens.compare.sensitivity import at_elements, is_judged_per_element, sensitivity_of
from goldens.model.policy import PROFILES

# A profile that adds less than this fraction to the budgets of the wrong elements passes them only by chance. Tuned.
_MIN_WIDENING = 1 / 4
_MIN_INACCURATE_SHARE = 0.03  # a design affects most elements, and a fault of indexing affects few. Tuned.
# Errors point one way if their mean is this fraction of their mean magnitude. Tuned.
_ONE_WAY, _MOSTLY_ONE_WAY = 0.8, 0.25
# Roundings to nearest give a mean error of at most this fraction of their error bound, plus the second over √N for
# chance, where N is the number of distinct values. Tuned.
_MAX_LEAN, _CHANCE_LEAN = 0.12, 0.5
_SAMPLED_ELEMENTS = 1 << 14
_CANCELLATION_UNITS = 8  # an accurate function that cancels near 1 leaves an absolute error below this many u. Tuned.


def best_profile(
    failed: list[tuple[rules.Expected, rules.Scores]],
    arrays: Mapping[str, Array],
    comparison_options: rules.ComparisonOptions,
) -> str:
    """Return the further precision profile that best explains all the ``failed`` tensors, or "" if none does.

    ``failed`` has each tensor's record, and its scores under ``comparison_options``. Each profile is tried alone, on
    top of those in the options. It counts only if it passes the tensors, if the golden stays informative under it, and
    if the errors look like its design's. The best is the narrowest, which is the one with the highest score. But a
    profile that counts wins if the errors have a mark that only it explains.

    Judging a large tensor is slow. So that comes last, after the checks that need only a sample.
    """
    allowed = comparison_options.profiles
    wider = {name: replace(comparison_options, profiles=allowed | {name}) for name in PROFILES if name not in allowed}
    with np.errstate(all="ignore"):
        for expected, scores in failed:
            wider = _not_ruled_out(expected, scores, arrays[expected.name], allowed, wider)
        patterns = [
            ErrorPattern(expected, arrays[expected.name], scores.scores > 1)
            for expected, scores in failed
            if wider and isinstance(expected, Budgeted)
        ]
        passing_scores = {}
        for name, options in wider.items():
            if all(_fits(name, pattern, allowed) for pattern in patterns):
                score = max(rules.judge(expected, arrays, options).score for expected, _ in failed)
                if score <= 1 and not any(sensitivity_of(expected, arrays, options).is_blind for expected, _ in failed):
                    passing_scores[name] = score
        fitting = list(passing_scores)
        # "hf32" or "tf32" might pass these too, but operands that are rounded to fewer bits err in both directions.
        if "truncating_accumulator" in fitting and all(scores.systematic_error < -1 for _, scores in failed):
            return "truncating_accumulator"
        # Half precision hides a relative error of 100 float32 ulps, unless the function cancels.
        cancels = any(_fast_functions(pattern) & {CANCELLING, GATED} for pattern in patterns)
        if {"fast_math", "half_intermediates"} <= set(fitting) and not cancels:
            fitting.remove("fast_math")
        if {"fast_math", "absolute_error"} <= set(fitting):
            fitting.remove("absolute_error" if any(map(_has_inaccurate_function, patterns)) else "fast_math")
    return max(fitting, key=passing_scores.__getitem__, default="")


def _not_ruled_out(
    expected: rules.Expected,
    scores: rules.Scores,
    found: Array,
    allowed: frozenset[str],
    wider: dict[str, rules.ComparisonOptions],
) -> dict[str, rules.ComparisonOptions]:
    """Return the entries of ``wider``, which has the options for each profile, under which ``found`` may still pass.

    ``found`` has these ``scores`` under the profiles ``allowed``. A profile is ruled out if it does not relax the
    record ``expected``, or if it fails one of a sample of the elements. The sample has the worst one.
    """
    has_ties = isinstance(expected, Ties) or depends_on_ties(expected)
    if scores.score <= 1 or (has_ties and isinstance(expected, Budgeted)):
        return wider
    if not isinstance(expected, Budgeted):
        return {name: options for name, options in wider.items() if name == ANY_TIE and has_ties}
    if not is_judged_per_element(expected):
        return wider
    picked: Any = np.append(np.arange(0, found.size, found.size // _SAMPLED_ELEMENTS | 1), scores.scores.argmax())
    sample, values = at_elements(without_ties(expected), picked), {expected.name: found.reshape(-1)[picked]}

    def budget(profiles: frozenset[str]) -> Array:
        return expected.error_bound(expected.reference_at(picked), picked, profiles).budget

    return {
        name: options
        for name, options in wider.items()
        if (budget(options.profiles) != budget(allowed)).any()
        and rules.judge(sample, values, options).scores.max() <= 1
    }


def _fits(profile: str, pattern: ErrorPattern, allowed: frozenset[str]) -> bool:
    """Return whether the errors look like those of ``profile``, if it is added to the profiles ``allowed``.

    No design explains a faulty final cast, or errors that the profile passes only because they were barely too large.
    """
    before, after = pattern.bound(allowed), pattern.bound(allowed | {profile})
    is_widened = (after.budget >= (1 + _MIN_WIDENING) * before.budget)[pattern.is_wrong]
    misrounding = pattern.misrounding()
    if is_widened.sum() < is_widened.size / 2 or (misrounding and misrounding.is_cast):
        return False
    return profile not in _DESIGNS or _DESIGNS[profile](pattern, after.rounding + after.budget)


# Each function below says whether ``pattern`` fits one design. ``bound`` holds the error bounds under its profile.


def _fits_short_operands(pattern: ErrorPattern, bound: Array) -> bool:
    """Each operand rounds in its own way, so the errors are scattered over the tensor, and are not one factor."""
    return pattern.inaccurate_share() >= _MIN_INACCURATE_SHARE and not pattern.is_scaled()


def _fits_truncating_accumulator(pattern: ErrorPattern, bound: Array) -> bool:
    """The errors of a product lean toward zero. Later steps may turn them around."""
    mean, magnitude = pattern.lean(bound)
    leans_toward_zero = mean < -_MOSTLY_ONE_WAY * magnitude
    return (
        (leans_toward_zero or not _is_one_product(pattern.record))
        and pattern.inaccurate_share() >= _MIN_INACCURATE_SHARE
        and not _is_only_scaled(pattern)
    )


def _fits_one_pass_variance(pattern: ErrorPattern, bound: Array) -> bool:
    """Each group's variance has its own error. So only a normalisation of a single group is off by one factor."""
    is_one_group = pattern.record.values.size == pattern.record.terms
    return is_one_group or not (pattern.is_scaled() or _is_misrounded_widely(pattern))


def _fits_half_intermediates(pattern: ErrorPattern, bound: Array) -> bool:
    """Several roundings to nearest give errors in most elements, and in both directions.

    A single product or convolution has no intermediate value but its accumulator, which must be float32.
    """
    mean, magnitude = pattern.lean(bound)
    leans = abs(mean) > max(_ONE_WAY * magnitude, _MAX_LEAN + _CHANCE_LEAN / math.sqrt(pattern.record.distinct))
    return pattern.inaccurate_share() >= _MIN_INACCURATE_SHARE and not (
        leans or _is_one_product(pattern.record) or pattern.is_scaled() or pattern.misrounding()
    )


def _fits_absolute_error(pattern: ErrorPattern, bound: Array) -> bool:
    """An absolute error does not grow with the result."""
    return not _is_only_scaled(pattern)


_DESIGNS: dict[str, Callable[[ErrorPattern, Array], bool]] = {
    "hf32": _fits_short_operands,
    "tf32": _fits_short_operands,
    "truncating_accumulator": _fits_truncating_accumulator,
    "one_pass_variance": _fits_one_pass_variance,
    "half_intermediates": _fits_half_intermediates,
    "absolute_error": _fits_absolute_error,
}


def _is_one_product(record: Budgeted) -> bool:
    """Return whether the tensor is the result of one matrix product or convolution, which is rounded only once."""
    return record.has_matrix_product and record.final_ulps < 1


def _is_only_scaled(pattern: ErrorPattern) -> bool:
    """Return whether a common factor explains the errors, and the values differ enough to tell it from a shift."""
    return pattern.is_scaled() and not pattern.is_shifted()


def _is_misrounded_widely(pattern: ErrorPattern) -> bool:
    """Return whether several elements are misrounded, all in one direction and by less than an ulp."""
    misrounding = pattern.misrounding()
    return misrounding is not None and misrounding.share * pattern.errors.size > 3


def _fast_functions(pattern: ErrorPattern) -> set[str]:
    """Return the kinds of function behind the tensor that are built on ``exp`` or ``log``; see rules/calibrated.py."""
    return set(pattern.record.fast_functions or ()) if isinstance(pattern.record, Calibrated) else set()


def _has_inaccurate_function(pattern: ErrorPattern) -> bool:
    """Return whether the errors point at an inaccurate ``exp`` or ``log``, and not at an accurate one that cancels.

    They do if they are all relative errors of that size, or if a quarter of them are too large for a cancellation. In a
    function that cancels, the wrong elements alone are counted, since only they show an error beside the rounding.
    """
    unit, sizes = pattern.record.unit, np.abs(pattern.reference)
    excess = np.abs(pattern.errors) - pattern.ulp / 2
    is_relative = (excess <= pattern.budget + FAST_MATH_UNITS * unit * sizes).all()
    is_large = excess > _CANCELLATION_UNITS * unit * np.maximum(sizes, 1)
    if CANCELLING in _fast_functions(pattern):
        is_large = is_large[pattern.is_wrong]
    return bool(is_relative or is_large.sum() > is_large.size / 4)
