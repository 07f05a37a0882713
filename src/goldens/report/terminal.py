"""Renders runs and diffs as text for a terminal. The package cli/ prints the lines.

Long lists are shortened unless ``show_all``, the flag `--all`, is set.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from goldens.errors import first_and_more
from goldens.model.causes import Cause
from goldens.model.changes import QUIET_CHANGES, Change, Diff
from goldens.model.frames import is_other_frame
from goldens.model.redaction import without_home
from goldens.model.results import FAILING_STATUSES, UNCHECKED_STATUSES, describe_profile
from goldens.report.advice import common_profiles
from goldens.report.naming import op_title
from goldens.report.table import (
    STATUS_ORDER,
    Row,
    Table,
    cause_details,
    causes_heading,
    format_counts,
    of_diff,
    result_row,
)
from goldens.runs.reading import Run

_MAX_CAUSES = 20
_MAX_EXAMPLES = 3  # failures that are shown for a small or unexplained group; otherwise only the smallest is
_FEW_FAILURES = 8  # up to this many failures are all shown
_MAX_REASONS = 40  # for skips
_MAX_PER_OP = 8  # changes in a diff
_MAX_LINES = 20  # of one failure's message
_MAX_LOG_LINES = 12  # of a worker's output, after a crash or a timeout
_HEADLINE_FACTS = ("device", "chip", "torch", "torch_npu", "cann", "driver", "backend", "shards")


def run_lines(run: Run, table: Table, show_all: bool = False) -> Iterator[str]:
    """Yield the summary of ``run``. ``table`` must be ``of_run(run)``.

    The order is: the likely causes with their smallest failures, the cases that were skipped or not checked, the
    environment, the counts for each suite and mode, the findings, the problems of the whole run, and last the verdict.
    """
    by_suite: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    reasons: dict[tuple[str, str], list[str]] = defaultdict(list)  # skipped or unchecked, by (status, message)
    shown, rows = _examples(table.causes, show_all), {}
    kernels: Counter[str] = Counter()
    profiles = {} if show_all else common_profiles(run)  # the findings name each of these once for all
    for result in run.results():
        by_suite[result.case.partition("/")[0], result.mode][result.status] += 1
        kernels[result.kernels] += 1
        if result.status in (*UNCHECKED_STATUSES, "skip"):
            reasons[result.status, result.message].append(result.case)
        elif (result.case, result.mode) in shown:
            if result.profile in profiles:
                result.notes = [note for note in result.notes if note != describe_profile(result.profile)]
            if result.saved:  # the run file has the path from its own folder
                result.saved = without_home(str(run.failures[result.case, result.mode][1].parent / result.saved))
            rows[result.case, result.mode] = result_row(result)
    yield from cause_lines(table.causes, show_all, causes_heading(table.causes), rows)
    if hidden := len(run.failures) - len(rows):
        yield f"{hidden:,} more failures are not shown; `goldens report --all` with the run's files shows each\n"
    yield from _reason_lines(reasons, show_all)
    yield ", ".join(f"{key} {table.facts[key]}" for key in _HEADLINE_FACTS if key in table.facts)
    yield from (f"note: {text}" for key, text in table.facts.items() if key == "stand_in")
    yield from dict.fromkeys(f"note: {text}" for header in run.headers for text in header.notes)
    width = max((len(suite) for suite, _ in by_suite), default=0)
    for (suite, mode), counts in sorted(
        by_suite.items(), key=lambda item: (item[0][0], list(run.counts).index(item[0][1]))
    ):
        totals = format_counts({status: counts[status] for status in reversed(STATUS_ORDER)})
        yield f"  {suite:{width}}  {mode:8}  {totals}"
    if kernels["eager"] or kernels["mixed"]:
        others = f"{kernels['generated']:,} only generated ones, and {kernels['mixed']:,} both"
        yield f"{kernels['eager']:,} compiled results ran only eager kernels, {others}"
    yield from table.findings
    yield from ["", *table.policy_lines.splitlines(), ""] if table.policy_lines else ()
    yield from table.problems
    yield table.verdict


def _examples(causes: Sequence[Cause], show_all: bool) -> set[tuple[str, str]]:
    """Return the case and mode of each failure that a summary shows in full."""
    if show_all or sum(len(cause.results) for cause in causes) <= _FEW_FAILURES:
        return {result for cause in causes for result in cause.results}
    return {
        (case, cause.mode)
        for cause in causes[:_MAX_CAUSES]
        for case in cause.cases[: 1 if cause.is_explained and len(cause.cases) > _MAX_EXAMPLES else _MAX_EXAMPLES]
    }


def cause_lines(
    causes: Sequence[Cause], show_all: bool, heading: str, rows: Mapping[tuple[str, str], Row] | None = None
) -> Iterator[str]:
    """Yield ``heading``, and each of ``causes`` with its counts, its smallest case and the command for a repro.

    ``rows`` has the failures of a run to show under their causes, by case and mode. With ``rows``, each cause is also
    named by its id, which `excuse` takes. With no causes, nothing is yielded.
    """
    if not causes:
        return
    yield f"{heading}\n"
    listed = causes if show_all else causes[:_MAX_CAUSES]
    for number, cause in enumerate(listed, 1):
        yield f"{number}. {cause.sentence}"
        yield f"   {'' if rows is None else f'cause {cause.id}: '}{cause_details(cause)}"
        yield f"   {cause.repro}"
        for row in (rows[result] for result in cause.results if rows and result in rows):
            yield from (f"   {line}" for line in _failure_lines(row, show_all))
        yield ""
    if rest := causes[len(listed) :]:
        failures = sum(len(cause.results) for cause in rest)
        yield f"... and {len(rest):,} smaller groups, with {failures:,} failures; --all shows each\n"


def _failure_lines(row: Row, show_all: bool) -> Iterator[str]:
    """Yield one failure: its status and case, its message and notes, and the worker's log after a crash or timeout."""
    yield f"{row.label.upper()} {row.case} ({row.mode})"
    message = row.message.splitlines()
    if not show_all and len(message) > _MAX_LINES:
        message[_MAX_LINES:] = [f"... and {len(message) - _MAX_LINES:,} more lines; --all shows each"]
    log = row.log.strip().splitlines() if row.label in ("crash", "timeout") else []
    # The stack of a crash ends in frames of goldens, and the notes have those of the user's code.
    log = log if show_all else [line for line in log if not is_other_frame(line)][-_MAX_LOG_LINES:]
    yield from (f"    {line}" for line in [*message, *row.notes, *(f"| {log_line}" for log_line in log)])


def _reason_lines(reasons: dict[tuple[str, str], list[str]], show_all: bool) -> Iterator[str]:
    """Yield one entry for each (status, message) in ``reasons``, naming its cases.

    Skips come last, and otherwise the entries with the most cases come first.
    """
    ordered = sorted(reasons.items(), key=lambda item: (item[0][0] == "skip", -len(item[1])))
    for (status, message), names in ordered if show_all else ordered[:_MAX_REASONS]:
        cases = sorted(set(names))
        listed = ", ".join(cases) if show_all else first_and_more(cases)
        yield f"{status.upper()} {listed}\n    {message}\n"
    if not show_all and len(ordered) > _MAX_REASONS:
        yield f"... and {len(ordered) - _MAX_REASONS:,} more reasons; --all shows each\n"


def diff_lines(diff: Diff, show_all: bool = False) -> Iterator[str]:
    """Yield the summary of ``diff``: the causes of new failures, its two sides, the changes, and last the verdict."""
    table = of_diff(diff)
    yield from cause_lines(diff.causes, show_all, causes_heading(diff.causes, "new"))
    yield from (f"{key}: {value}" for key, value in table.facts.items())
    yield from change_lines(
        [change for change in diff.changes if change.change not in QUIET_CHANGES], diff.order, show_all
    )
    not_passing = (change for change in diff.changes if change.after in (*FAILING_STATUSES, *UNCHECKED_STATUSES))
    if never_passed := sum(not change.fails and change.change != "fixed" for change in not_passing):
        yield f"\n{never_passed:,} results pass in neither run"
    yield from ["", *table.findings, *table.problems, table.verdict]


def change_lines(changes: list[Change], order: tuple[str, ...], show_all: bool) -> Iterator[str]:
    """Yield ``changes`` grouped by op, with the worst first, both within a group and among the groups.

    ``order`` lists the kinds of change, worst first. Failures come before other changes. Changes of one kind are
    ordered by size.
    """

    def worst_first(change: Change) -> tuple[bool, int, float]:
        """Return a sort key that is smallest for the worst change. A change with no measured size counts as largest."""
        size = math.inf if change.ulps is None or change.score_after is None else change.ulps + change.score_after
        return not change.fails, order.index(change.change), -size

    by_op: dict[str, list[Change]] = defaultdict(list)
    for change in changes:
        by_op[op_title(change.op, change.inner_ops, change.module)].append(change)
    for op, group in sorted(by_op.items(), key=lambda item: (min(map(worst_first, item[1])), item[0])):
        yield f"\n{op}"
        failures = min(sum(change.fails and not change.cause for change in group), _MAX_REASONS)  # that no cause covers
        shown = heapq.nsmallest(len(group) if show_all else max(_MAX_PER_OP, failures), group, key=worst_first)
        for change in shown:
            yield f"  {change.change:15} {change.case}" + f" ({change.mode})" * bool(change.mode)
            yield from [f"      {change.detail}"] * bool(change.detail)
            yield from [f"      module {change.module}"] * bool(change.module)
        if rest := Counter(change.change for change in group) - Counter(change.change for change in shown):
            yield f"  ... and {format_counts(dict(rest))}; --all shows each"
