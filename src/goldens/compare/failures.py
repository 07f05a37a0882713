"""Describe a wrong tensor as a ``Failure``: how many elements are wrong, which is worst, and where they are.

call.py calls this once a tensor is known to be wrong. The failure goes into the run file, and reports display it.

``expected`` is the golden's record of the tensor, with its recorded ``values``. A score is the fraction of its error
budget that an element uses, and an element is wrong if its score is above 1.
"""

from collections.abc import Mapping

import numpy as np

from goldens.arrays.content import Array
from goldens.arrays.dtypes import PACKED_FLOAT4, name_of
from goldens.arrays.microscaling import unpack_float4
from goldens.compare.explain import explain
from goldens.compare.rules import Expected, Scores
from goldens.compare.rules.formats import FORMATS, as_double, chunks
from goldens.model.results import HISTOGRAM_EDGES, Failure

_MAP_ROWS, _MAP_COLUMNS = 16, 64  # the largest size of an error map
_MAX_RANGES = 16  # for each axis
_MAX_DISTANCE = 1e300  # JSON has no infinity


def value_failure(
    expected: Expected, arrays: Mapping[str, Array], scores: Scores, inputs: Mapping[str, Array]
) -> Failure:
    """Describe the tensor ``arrays[expected.name]``, which failed its rule with these ``scores``.

    If no single element is wrong, the tensor failed the test for systematic error (errors that mostly point the same
    way), and the message says so. ``inputs`` holds the inputs as they were before the call, which help to explain the
    failure. The failure also gets a histogram of the scores.
    """
    found = arrays[expected.name]
    wrong = (scores.scores > 1).reshape(found.shape)
    worst = int(scores.scores.argmax())
    failure = _failure_at(expected.name, expected.values, found, wrong, worst, scores.allowed(worst))
    if failure.count:
        problem = scores.problem or "are wrong"
        failure.message = f"{failure.count:,} of {failure.total:,} elements {problem}; {_describe_worst(failure)}"
    else:
        direction = "away from" if scores.systematic_error > 0 else "toward"
        failure.message = (
            f"each of {failure.total:,} elements is within its budget, but the errors lean {direction} zero, "
            f"{abs(scores.systematic_error):.3g} times as much as rounding allows; {_describe_worst(failure)}"
        )
    # A rule that names its own problem did not compare with the recorded values, which the explanations rely on.
    failure.explanations = {} if scores.problem else explain(expected, found, wrong, inputs)
    bins = np.searchsorted(np.array(HISTOGRAM_EDGES, np.float32), scores.scores)
    failure.histogram = np.bincount(bins, minlength=len(HISTOGRAM_EDGES) + 1).tolist()
    return failure


def draw_failure(name: str, problem: str, found: Array, wrong: Array, allowed: str) -> Failure:
    """Describe the ``wrong`` elements of the random tensor ``found``, which no correct draw can give.

    ``problem`` completes the message "N of M elements ...". ``allowed`` says what the first of them may be.
    """
    failure = _failure_at(name, found, found, wrong, int(wrong.argmax()), allowed)
    first = f"first at index {list(failure.index or ())}: found {failure.found}, allowed {allowed}"
    failure.expected, failure.message = "", f"{failure.count:,} of {failure.total:,} elements {problem}; {first}"
    failure.histogram = [failure.total - failure.count, *[0] * (len(HISTOGRAM_EDGES) - 1), failure.count]
    return failure


def statistical_failure(name: str, message: str, total: int) -> Failure:
    """Describe a random tensor of ``total`` elements, each of which is possible, but which are wrong as a whole."""
    return Failure(name, message, total=total, distance=0.0, histogram=[total, *[0] * len(HISTOGRAM_EDGES)])


def side_effect_failure(position: str, problem: str, before: Array, after: Array, changed: Array) -> Failure:
    """Describe a forbidden write to the buffer of the input at ``position``.

    ``changed`` marks the elements that differ between ``before`` and ``after``. The first of them is shown. ``problem``
    completes the message "N of M elements ...".
    """
    failure = _failure_at(position, before, after, changed, int(changed.argmax()), "no difference")
    failure.message = f"{failure.count:,} of {failure.total:,} elements {problem}; {_describe_worst(failure)}"
    return failure


def show_element(values: Array, index: tuple[int, ...]) -> str:
    """Return the element of ``values`` at ``index`` as text, with enough digits to identify it in its dtype.

    A bool whose byte is above 1 is shown as that byte. A packed float4 byte is shown as its two values, as "(1, -6)".
    """
    element = np.asarray(values[index])
    if element.dtype.kind == "b":
        byte = int(values.view(np.uint8)[index])
        return str(bool(byte)) if byte < 2 else f"byte {byte}"
    if name_of(values.dtype) == PACKED_FLOAT4:
        return "({:g}, {:g})".format(*unpack_float4(element))
    form = FORMATS.get(name_of(values.dtype))
    if form is None:  # an integer
        return str(element)
    # One bit is about 0.302 decimal digits.
    return f"{as_double(element).item():.{int(form.fraction_bits * 0.302) + 3}g}"


def _failure_at(name: str, wanted: Array, found: Array, wrong: Array, flat_index: int, allowed: str) -> Failure:
    """Return a failure with its measurements filled in, but no message.

    ``wrong`` marks the wrong elements. The element at ``flat_index`` is shown, and ``allowed`` describes its bound.
    """
    index = tuple(int(i) for i in np.unravel_index(flat_index, found.shape))
    distance, not_finite = _relative_distance(wanted.reshape(-1), found.reshape(-1), wrong.reshape(-1))
    return Failure(
        name,
        "",
        count=int(np.count_nonzero(wrong)),
        total=found.size,
        index=index,
        expected=show_element(wanted, index),
        found=show_element(found, index),
        allowed=allowed,
        error_map=_error_map(wrong),
        distance=distance,
        not_finite=not_finite,
        where=_wrong_ranges(wrong),
    )


def _relative_distance(wanted: Array, found: Array, wrong: Array) -> tuple[float, int]:
    """Return Σ|found − wanted| / Σ|wanted|, and the number of ``wrong`` elements whose error is not finite.

    Both sums are over all the elements whose error is finite. If Σ|wanted| is 0, the divisor is 1. The ratio is
    rounded to 4 significant digits, and is at most 1e300.
    """
    error, size, not_finite = 0.0, 0.0, 0
    with np.errstate(all="ignore"):
        for part in chunks(found.size):
            expected = as_double(wanted[part])
            errors = np.abs(as_double(found[part]) - expected)
            is_finite = np.isfinite(errors)
            error += float(errors[is_finite].sum())
            size += float(np.abs(expected[is_finite]).sum())
            not_finite += int(np.count_nonzero(wrong[part] & ~is_finite))
    distance = error / (size or 1.0)
    return float(f"{distance:.4g}") if distance < _MAX_DISTANCE else _MAX_DISTANCE, not_finite


def _wrong_ranges(wrong: Array) -> tuple[str, ...]:
    """Return, for each axis, the ranges of indices that hold a wrong element, as text such as "0:4,56:64".

    As in a slice, a range excludes its end. If an axis has more than 16 ranges, those with the narrowest gaps between
    them are merged. The result is empty if no element is wrong.
    """
    axes = []
    for axis in range(wrong.ndim) if wrong.any() else ():
        wrong_indices = np.flatnonzero(wrong.any(axis=tuple(other for other in range(wrong.ndim) if other != axis)))
        gaps = np.diff(wrong_indices)
        cuts = np.flatnonzero(gaps > 1)
        cuts = np.sort(cuts[np.argsort(-gaps[cuts], kind="stable")[: _MAX_RANGES - 1]])
        axes.append(",".join(f"{part[0]}:{part[-1] + 1}" for part in np.split(wrong_indices, cuts + 1)))
    return tuple(axes)


def _describe_worst(failure: Failure) -> str:
    index = list(failure.index or ())
    return f"worst at index {index}: expected {failure.expected}, found {failure.found}, allowed {failure.allowed}"


def _error_map(wrong: Array) -> list[str]:
    """Return a small picture of where the wrong elements are, as rows of digits.

    The last axis runs across, and all other axes run down. Each digit gives the density of wrong elements in its cell,
    from 0 (none) to 9. The density is rounded up, so that a single wrong element shows.
    """
    counts = wrong.reshape(-1, wrong.shape[-1] if wrong.ndim else 1)
    cell_sizes = []
    for axis, cells in ((1, _MAP_COLUMNS), (0, _MAP_ROWS)):
        edges = np.linspace(0, counts.shape[axis], min(cells, counts.shape[axis]) + 1).astype(np.intp)
        counts = np.add.reduceat(counts, edges[:-1], axis=axis, dtype=np.int64)
        cell_sizes.append(np.diff(edges))
    levels = np.ceil(9 * counts / np.outer(cell_sizes[1], cell_sizes[0])).astype(int)
    return ["".join(map(str, row)) for row in levels]
