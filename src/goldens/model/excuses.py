"""Summarize a failure, and decide whether a later failure is still the same one.

``goldens excuse`` records an expected failure in the policy as a list of ``Mismatch`` values. Each says what was wrong
and how badly. A later failure is expected only if it is of the same kind, in the same place, and not much worse. So an
expected failure cannot hide a new bug. ``goldens diff`` compares the failures of two runs in the same way.
"""

import re
from collections.abc import Iterable, Mapping, Sequence

from goldens.model.redaction import redact
from goldens.model.results import Checked, Failure, Mismatch, Result

_MAX_GROWTH = 3  # a later failure may be up to this many times as large in each measure
_SPARE_COUNT = 2  # this many more wrong elements or wrong calls may be chance
_UNBOUNDED = 1e300  # JSON has no infinity
# The kinds of explanation that distinguish two faults in the same place.
_PATTERNS = ("zeros", "unwritten", "swapped_ties")
_MAX_MESSAGE_LINES = 3
_VALUES, _SIDE_EFFECT = "values", "side effect"
# The parts of an error message that differ from run to run. Other numbers are kept, since they may be error codes.
_VOLATILE_DETAILS = re.compile(
    r"""0x[0-9a-f]{9,}                                                # an address
    | (?<![\w.])~?/[^\s'"]+                                           # a path
    | \d{4}-\d\d-\d\d[-\d:.T ]*\d                                     # a date
    | \b(pid|tid|process|thread|device|npu|cuda|gpu|rank|stream|task)[_ ]?(id)?[:= ]{1,3}\d+
    | (?<![\d.])[\d.]+\ ?([KMGT]i?B|bytes|s)\b                        # a size or a time
    """,
    re.IGNORECASE | re.VERBOSE,
)


def mismatches_of(result: Result) -> tuple[Mismatch, ...]:
    """Return the mismatches of a ``result`` that went wrong.

    They come from its repeated calls if it has those, or else from its failures, or else from its message.
    """
    if result.flaws:
        return result.flaws
    return mismatches_of_failures(result.failures, result.outputs) or (mismatch_of_message(result.message),)


def mismatch_of_message(message: str) -> Mismatch:
    """Return the mismatch for an error ``message``, with secrets hidden and volatile details replaced by "#".

    Only the first line is kept. But a line that ends in a colon says only that something raised, so the next line is
    then kept too, up to three lines.
    """
    lines = [line for line in message.splitlines() if line.strip()][:_MAX_MESSAGE_LINES]
    end = next((number for number, line in enumerate(lines, 1) if not line.rstrip().endswith(":")), len(lines))
    return Mismatch(_VOLATILE_DETAILS.sub("#", redact("\n".join(lines[:end]))))


def mismatches_of_failures(failures: Sequence[Failure], outputs: Mapping[str, Checked]) -> tuple[Mismatch, ...]:
    """Return a mismatch for each of the ``failures``. ``outputs`` supplies the score of each tensor."""
    return tuple(_mismatch_of_failure(failure, outputs) for failure in failures)


def _mismatch_of_failure(failure: Failure, outputs: Mapping[str, Checked]) -> Mismatch:
    """Return the mismatch for ``failure``: its measurements if elements differ, and otherwise its message."""
    if not failure.total:
        return Mismatch(failure.message, failure.tensor, digest=failure.digest)
    checked = outputs.get(failure.tensor) if failure.histogram else None  # only wrong values have one
    score = 0.0
    if checked is not None:
        score = _UNBOUNDED if checked.score is None else checked.score
    problem = _VALUES if failure.histogram else f"batch: {failure.batch}" if failure.batch else _SIDE_EFFECT
    if failure.distance is None:  # release 1.0 measured neither `distance` nor `not_finite`
        return Mismatch(problem, failure.tensor, failure.count, failure.count, score, _UNBOUNDED)
    pattern = next((kind for kind in _PATTERNS if kind in failure.explanations), "")
    measures = failure.count, failure.not_finite, score, failure.distance
    return Mismatch(problem, failure.tensor, *measures, failure.where, pattern=pattern)


def merge_mismatches(mismatches: Iterable[Mismatch]) -> tuple[Mismatch, ...]:
    """Merge ``mismatches`` into one for each problem of each tensor, with the worst value of each measure.

    Their index ranges are joined. Digests that differ become "varies", and patterns that differ are dropped.
    """
    worst: dict[tuple[str, str], Mismatch] = {}
    for mismatch in mismatches:
        known = worst.get(key := (mismatch.problem, mismatch.tensor), mismatch)
        worst[key] = Mismatch(
            *key,
            max(known.wrong, mismatch.wrong),
            max(known.not_finite, mismatch.not_finite),
            max(known.score, mismatch.score),
            max(known.distance, mismatch.distance),
            tuple(
                ",".join(dict.fromkeys(f"{known_ranges},{new_ranges}".split(",")))
                for known_ranges, new_ranges in zip(known.where, mismatch.where)
            ),
            known.digest if known.digest == mismatch.digest else "varies",
            known.pattern if known.pattern == mismatch.pattern else "",
        )
    return tuple(worst.values())


def share_of_calls(result: Result) -> float:
    """Return the fraction of a result's repeated calls that went wrong, to 3 digits. Return 1 if none is counted."""
    return float(f"{result.wrong_calls / result.calls:.3g}") if result.wrong_calls else 1.0


def is_same_failure(result: Result, seen: Sequence[Mismatch], seen_failure_rate: float) -> bool:
    """Return whether the failure in ``result`` is the known one that ``seen`` describes, and is not much worse.

    ``seen_failure_rate`` is the fraction of the calls that went wrong when the failure was recorded. The calls must not
    go wrong much more often now, and each mismatch of ``result`` must be covered by one in ``seen``.
    """
    is_as_rare = result.wrong_calls <= _MAX_GROWTH * seen_failure_rate * result.calls + _SPARE_COUNT
    # An intermittent failure, such as a race, may appear anywhere in the tensor.
    needs_same_place = seen_failure_rate == 1
    return is_as_rare and all(
        any(_covers(known, later, needs_same_place) for known in seen) for later in mismatches_of(result)
    )


def _covers(seen: Mismatch, later: Mismatch, needs_same_place: bool) -> bool:
    """Return whether ``later`` is the same problem in the same tensor as ``seen``, and not much worse in any measure.

    If ``needs_same_place`` is set, its wrong elements must also lie within the index ranges of ``seen``.
    """
    # When the errors are only just over the budget, rounding decides which elements fail. So their place may change.
    is_marginal = later.problem == _VALUES and later.score <= _MAX_GROWTH
    is_in_place = is_marginal or not needs_same_place or _ranges_are_within(later.where, seen.where)
    return (
        later.tensor == seen.tensor
        and seen.problem in (later.problem, later.problem.partition("\n")[0])  # release 1.1 kept one line
        and seen.digest in ("", later.digest)
        and seen.pattern in ("", later.pattern)
        and is_in_place
        and later.wrong <= _MAX_GROWTH * seen.wrong + _SPARE_COUNT
        and later.not_finite <= _MAX_GROWTH * seen.not_finite
        and later.score <= _MAX_GROWTH * seen.score
        and later.distance <= _MAX_GROWTH * seen.distance
    )


def _ranges_are_within(later: Sequence[str], seen: Sequence[str]) -> bool:
    """Return whether, on each axis, the index ranges of ``later`` lie inside the union of those of ``seen``."""
    for later_ranges, seen_ranges in zip(later, seen):
        for start, end in _parse_ranges(later_ranges):
            # Move `start` past each seen range that covers it. Whatever remains is not covered.
            for low, high in _parse_ranges(seen_ranges):
                start = max(start, high) if low <= start else start
            if start < end:
                return False
    return True


def _parse_ranges(text: str) -> list[tuple[int, int]]:
    """Parse text such as "0:4,56:64" into sorted pairs of a start and an end."""
    return sorted((int(low), int(high)) for low, high in re.findall(r"(\d+):(\d+)", text))
