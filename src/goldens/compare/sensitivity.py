"""Measure the sensitivity of a golden: which wrong results its rule would catch.

An error budget can be so wide that a wrong result passes. To detect this, the recorder builds simple wrong results from
the recorded values, and has the rule judge them. The golden stores the outcome as a ``Sensitivity``.

A floating-point tensor is uninformative (``is_blind``) if its rule passes any of these:

- all zeros, when the true result is not zero;
- every relative error that is tried, up to 50%;
- in most elements, an error as large as the largest element ("garbage").

In this module, ``record`` is what the golden stores for one tensor: its recorded ``values``, as a NumPy array, and the
data of the rule that judges it. A ``Budgeted`` record gives each element an error bound around its float64 reference.
``score_values`` judges an array as if a kernel had returned it for that tensor. A score above 1 fails. ``profiles`` are
the less accurate kernel designs that the policy allows, which widen the bounds. eps is the dtype's machine epsilon.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from goldens.arrays.content import Array
from goldens.compare.rules import ComparisonOptions, Expected, Scores, judge
from goldens.compare.rules.base import TwoSided
from goldens.compare.rules.budget import Budgeted
from goldens.compare.rules.exact import Exact, equal_elements
from goldens.compare.rules.factors import Factors
from goldens.compare.rules.formats import DOUBLE_UNIT, FORMATS, as_double, chunks, is_inexact
from goldens.compare.rules.measured import Measured
from goldens.compare.rules.random import Random
from goldens.compare.rules.tie_orders import without_ties
from goldens.compare.rules.ties import Ties
from goldens.model.golden import Sensitivity

# The kinds of wrong result. A golden stores these strings in ``Sensitivity.misses``.
ZEROS, SCALED, TAIL, NEIGHBOUR, INTEGER_STEP = "zeros", "factor", "tail", "neighbour", "step"
COARSE = "coarse"  # not a wrong result, but the mark of a golden for which ``is_too_coarse`` holds
_DESCRIPTIONS = {
    ZEROS: "all zeros",
    SCALED: "a small common factor",
    TAIL: "a lost tail",
    NEIGHBOUR: "each element's neighbour in its place",
    INTEGER_STEP: "one integer step toward zero",
}
CATCHES_ANY_ERROR = Sensitivity(catches=0.0)

_SAMPLED_ELEMENTS = 1 << 14
_TAIL_BYTES = 32  # one block of an Ascend vector unit
_SMALL_ERROR, _SMALL_ERROR_EPS = 0.01, 8  # a small relative error is 1% or 8 eps, whichever is more
_UNINFORMATIVE_ERROR = 0.5  # a rule that passes this relative error does not check even one bit
_UNINFORMATIVE_FRACTION = 1 / 2  # if more of the elements pass garbage, the others prove too little
# The float64 reference of a true zero is rounding noise. That noise is at most 2⁻²⁹ of a float32 budget, but a large
# part of a float64 budget. These are the fractions of the budget that count as noise. A float64 budget must also be
# negligible itself.
_ZERO_NOISE, _ZERO_NOISE_FLOAT64, _NEGLIGIBLE_BUDGET = 2.0**-28, 1 / 4, 2.0**-30

Scorer = Callable[[Array], Scores]


def sensitivity_of(
    record: Expected, recorded: Mapping[str, Array], comparison_options: ComparisonOptions | None = None
) -> Sensitivity:
    """Return which wrong results ``record`` catches, under ``comparison_options`` or else the default options.

    ``recorded`` holds all the call's tensors by name, for a rule that reads the call's other results. A large tensor is
    tested on a sample of its elements, if its rule allows that.
    """
    if isinstance(record, Random):
        return Sensitivity(None, is_blind=record.is_too_small)
    if _accepts_only_correct_results(record):
        return CATCHES_ANY_ERROR
    record = _sampled(without_ties(record))

    def score_values(values: Array) -> Scores:
        return judge(record, {**recorded, record.name: values}, comparison_options or ComparisonOptions())

    with np.errstate(all="ignore"):
        if not is_inexact(record.dtype):
            return _integer_sensitivity(record, score_values)
        return _float_sensitivity(record, score_values, (comparison_options or ComparisonOptions()).profiles)


def is_too_coarse(record: Expected, recorded: Mapping[str, Array], sensitivity: Sensitivity) -> bool:
    """Return whether a budget that allows for half-precision steps is so wide that it passes a large error.

    That is so if the relative error ``max_missed_error`` passes in either direction. Such a budget shows how badly the
    CPU computes, as in a long bfloat16 ``prod``, and not what a correct kernel has to round. Only a record of the
    ``calibrated`` rule (``Measured``) with ``has_native_error`` has such a budget.

    ``recorded`` holds all the call's tensors, and ``sensitivity`` is what ``sensitivity_of`` returned. If that names no
    caught error, return False: the result is zero, or is already marked uninformative.
    """
    if not isinstance(record, Measured) or not record.has_native_error or sensitivity.catches is None:
        return False
    limit = max_missed_error(record.dtype)
    if sensitivity.catches <= limit:
        return False
    record = _sampled(without_ties(record))
    with np.errstate(all="ignore"):
        wrong_results = (as_double(record.values) * (1 + sign * limit) for sign in (1, -1))
        return any(
            judge(record, {**recorded, record.name: values}, ComparisonOptions()).score <= 1 for values in wrong_results
        )


def max_missed_error(dtype: str) -> float:
    """Return the relative error that a golden of ``dtype`` must catch, if its computation has half-precision steps.

    It is 8 eps, but at least 1% and at most 50%. A dtype wider than half precision uses the eps of bfloat16.
    """
    form = FORMATS[dtype] if FORMATS[dtype].is_half else FORMATS["bfloat16"]
    return min(_UNINFORMATIVE_ERROR, max(_SMALL_ERROR, _SMALL_ERROR_EPS * form.eps))


def describe_sensitivity(sensitivity: Sensitivity) -> str:
    """Return a phrase that says what a tensor's rule catches and misses, such as "catches any difference"."""
    if sensitivity.is_blind:
        return "cannot tell its result from garbage"
    parts = [] if sensitivity.catches is None else [_describe_catch(sensitivity.catches)]
    if sensitivity.misses:
        parts.append("passes " + " and ".join(_DESCRIPTIONS.get(miss, miss) for miss in sensitivity.misses))
    return "; ".join(parts) or "has no size for an error to be relative to"


def _describe_catch(catches: float) -> str:
    return f"catches a relative error of {catches:.2g}" if catches else "catches any difference"


def _accepts_only_correct_results(record: Expected) -> bool:
    """Return whether ``record`` needs no test, because it is empty or allows nothing for rounding.

    A ``Ties`` record (for a sort or a selection) allows for rounding if its keys have a ``slack``. An ``Exact`` record
    needs a test if it has other correct values near a discontinuity (``low``), or undefined elements (``is_open``).
    """
    if isinstance(record, Ties):
        return record.slack is None
    return not record.values.size or (isinstance(record, Exact) and record.low is None and record.is_open is None)


def _sampled(record: Expected) -> Expected:
    """Return a smaller record with a sample of the elements: evenly spaced ones, the largest, and the last 32.

    The wrong results need those: garbage is sized by the largest element, and a lost tail is in the last ones. Return
    ``record`` itself if it is small, if it is not ``Budgeted``, or if a sample would change its meaning.
    """
    count = record.values.size
    if not is_judged_per_element(record) or count <= _SAMPLED_ELEMENTS:
        return record
    # `| 1` makes the step odd, so that it does not line up with rows whose length is a power of two.
    spaced = np.arange(0, count, count // _SAMPLED_ELEMENTS | 1)
    return at_elements(
        record, np.unique([*spaced, _index_of_largest(record.values), *range(count - _TAIL_BYTES, count)])
    )


def is_judged_per_element(record: Expected) -> bool:
    """Return whether ``record`` has error bounds, and each element's score depends only on that element's own data."""
    # Values that may come in any order are sorted in whole rows. `contested` holds flat indices into the whole tensor.
    is_unordered = isinstance(record, Measured) and record.is_unordered
    return isinstance(record, Budgeted) and record.contested is None and not is_unordered


def at_elements(record: Expected, picked: Array) -> Expected:
    """Return the record of only the elements with the flat indices ``picked``.

    ``record`` must be one that ``is_judged_per_element``, and must not depend on the order of ties.
    """
    field_values = {field.name: getattr(record, field.name) for field in fields(record)}
    arrays = {name: value for name, value in field_values.items() if isinstance(value, np.ndarray)}
    samples: dict[str, Any] = {name: value.reshape(-1)[picked] for name, value in arrays.items()}
    return replace(record, **samples)


def _index_of_largest(values: Array) -> int:
    """Return the flat index of the first finite element with the largest magnitude, or 0 if none is above zero.

    ``values`` must not be empty. It is searched in slices (``chunks``), to avoid a float64 copy of all of it.
    """
    flat = values.reshape(-1)
    with np.errstate(all="ignore"):
        largest = [part.start + int(_finite_magnitudes(flat[part]).argmax()) for part in chunks(flat.size)]
        return largest[_finite_magnitudes(flat[largest]).argmax()]


def _finite_magnitudes(values: Array) -> Array:
    """Return |values| in float64, with 0 in place of NaN and infinity."""
    sizes = np.abs(as_double(values))
    return np.where(np.isfinite(sizes), sizes, 0)


def _wrong_results(values: Array) -> Iterator[tuple[str, Array]]:
    """Yield three wrong versions of ``values``, each with its kind.

    They are all zeros, zeros in the last 32 bytes, and every element moved to the next flat index.
    """
    yield ZEROS, np.zeros_like(values)
    without_tail = values.copy().reshape(-1)
    without_tail[-_TAIL_BYTES // values.itemsize :] = 0
    yield TAIL, without_tail.reshape(values.shape)
    yield NEIGHBOUR, np.roll(values, 1)


def _missed_results(record: Expected, candidates: list[tuple[str, Array]], score_values: Scorer) -> list[str]:
    """Return the kinds of the wrong ``candidates`` that pass. One that equals the recorded values is not wrong."""
    inexact = is_inexact(record.dtype)
    wrong = (
        (name, values)
        for name, values in candidates
        if not equal_elements(values, record.values, inexact, any_zero=True).all()
    )
    return [name for name, values in wrong if score_values(values).score <= 1]


def _integer_sensitivity(record: Expected, score_values: Scorer) -> Sensitivity:
    """Return the sensitivity of an integer or bool tensor.

    It counts as catching any difference if every wrong result that is tried fails. It is uninformative if it passes the
    bitwise complement of its values. It is also uninformative if it wrongly passes all zeros, unless its values are
    integers from -1 to 1.
    """
    values, is_bool = record.values, record.values.dtype.kind == "b"
    candidates = list(_wrong_results(values))
    if not is_bool:
        candidates.append((INTEGER_STEP, np.asarray(values - np.sign(values))))
    misses = _missed_results(record, candidates, score_values)
    passes_garbage = score_values(np.asarray(~values)).score <= 1
    # If every integer is within 1 of zero, rounding can explain a result of all zeros.
    passes_zeros = ZEROS in misses and (is_bool or np.abs(as_double(values)).max() > 1)
    return Sensitivity(None if misses else 0.0, tuple(misses), is_blind=bool(passes_garbage or passes_zeros))


def _float_sensitivity(record: Expected, score_values: Scorer, profiles: frozenset[str]) -> Sensitivity:
    """Return the sensitivity of a floating-point or complex tensor.

    The module's docstring says when it is uninformative. It misses ``SCALED`` unless it catches a relative error of 1%,
    or of 8 eps if that is more.

    A result that is really zero has no relative error. It is uninformative only if it passes the dtype's largest value.
    """
    if _is_really_zero(record):
        accepts_anything = score_values(np.full(record.values.shape, FORMATS[record.dtype].largest)).score <= 1
        return Sensitivity(None, is_blind=accepts_anything)
    misses = _missed_results(record, list(_wrong_results(record.values)), score_values)
    catches = _smallest_caught_error(record, score_values, profiles)
    if catches is None or catches > max(_SMALL_ERROR, _SMALL_ERROR_EPS * FORMATS[record.dtype].eps):
        misses.append(SCALED)
    is_uninformative = (
        ZEROS in misses or catches is None or _fraction_passing_garbage(record, score_values) > _UNINFORMATIVE_FRACTION
    )
    return Sensitivity(catches, tuple(misses), is_uninformative)


def _is_really_zero(record: Expected) -> bool:
    """Return whether all the finite recorded values are zero. This also holds if none is finite.

    In a ``Budgeted`` record, a value also counts as zero if it is only the rounding noise of the float64 reference.
    """
    sizes = _finite_magnitudes(record.values).reshape(-1)
    if not isinstance(record, Budgeted):
        return not sizes.any()
    whole = slice(None)
    budget = record.error_bound(record.reference_at(whole), whole, frozenset()).budget
    # A value that is so near the subnormal range that a kernel may flush it counts as zero.
    is_flushed = sizes <= record.flush_error
    is_noise = sizes <= budget * _ZERO_NOISE
    if record.unit == DOUBLE_UNIT:  # the kernel computes in float64 too
        is_noise |= (sizes <= budget * _ZERO_NOISE_FLOAT64) & (budget < _NEGLIGIBLE_BUDGET)
    return bool((is_flushed | is_noise).all())


def _smallest_caught_error(record: Expected, score_values: Scorer, profiles: frozenset[str]) -> float | None:
    """Return a small relative error that fails in both directions when every element has it.

    The search starts at the error that should just fail in the most tightly bounded element, or at eps if the rule has
    no budget. It doubles that error until it does fail, so the result may be up to twice the smallest such error. The
    result has two significant digits. Return None if the search passes 50% first.
    """
    form, values = FORMATS[record.dtype], as_double(record.values)
    error = min(form.eps, _UNINFORMATIVE_ERROR)  # the eps of float8_e8m0fnu is 1
    if isinstance(record, Budgeted):
        whole = slice(None)
        reference, rounding, budget = record.error_bound(record.reference_at(whole), whole, profiles)
        size = _finite_magnitudes(reference)
        # Add half an ulp: a wrong kernel rounds too, and may round back toward the reference.
        error = float(np.min((rounding + budget + form.ulp(size) / 2) / size))
    elif record.HAS_BUDGET and (score := score_values(values * (1 + _SMALL_ERROR)).score):
        error = max(error, _SMALL_ERROR / score)  # assume that the score is proportional to the error
    while error <= _UNINFORMATIVE_ERROR:
        error = _round_up_to_two_digits(error)
        if all(score_values(values * (1 + sign * error)).score > 1 for sign in (1, -1)):
            return error
        error *= 2
    return None


def _round_up_to_two_digits(number: float) -> float:
    step = 10.0 ** (np.floor(np.log10(number)) - 1)
    return float(f"{np.ceil(number / step) * step:.2g}")


def _fraction_passing_garbage(record: Expected, score_values: Scorer) -> float:
    """Return the fraction of the elements that still pass when the largest magnitude is added to each.

    Only finite elements that PyTorch defines are counted. Return 1 if there are none.
    """
    values = as_double(record.values)
    is_counted = np.isfinite(values).reshape(-1)
    if isinstance(record, (TwoSided, Factors)) and record.is_open is not None:  # the mask of undefined elements
        is_counted &= ~record.is_open.reshape(-1)
    passes = score_values(values + _finite_magnitudes(values).max()).scores <= 1
    return float(passes[is_counted].mean()) if is_counted.any() else 1.0
