"""Runs and diffs as plain text."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from goldens.errors import first_and_more
from goldens.model.changes import QUIET_CHANGES, Change, Diff
from goldens.model.results import FINE, UNCHECKED, WRONG, describe_profile
from goldens.report.advice import common_profiles
from goldens.report.table import STATUS_ORDER, Row, Table, in_words, of_diff, result_row
from goldens.runs.reading import Run

_MOST_FAILURES, _MOST_PER_CAUSE, _MOST_PER_OP = 40, 5, 8
_MOST_LINES, _MOST_LOG_LINES = 20, 12
_HEADLINE_FACTS = ("device", "chip", "torch", "torch_npu", "cann", "driver", "backend", "shards")


def run_lines(run: Run, table: Table, everything: bool = False) -> Iterator[str]:
    by_suite: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    causes: dict[tuple[str, str], list[str]] = defaultdict(list)
    shown: Counter[str] = Counter()
    failures: list[Row] = []
    kernels: Counter[str] = Counter()
    profiles = common_profiles(run)
    for result in run.results():
        by_suite[result.case.partition("/")[0], result.mode][result.status] += 1
        kernels[result.kernels] += 1
        if result.status in (*UNCHECKED, "skip"):
            causes[result.status, result.message].append(result.case)
        elif result.status not in FINE:
            cause = result.message
            if result.profile in profiles and not everything:  # the summary says it once
                cause, result.notes = (
                    result.profile,
                    [it for it in result.notes if it != describe_profile(result.profile)],
                )
            shown[cause] += 1
            if everything or (len(failures) < _MOST_FAILURES and shown[cause] <= _MOST_PER_CAUSE):
                failures.append(result_row(result))
    for row in sorted(failures, key=lambda row: (row.op, row.case, row.mode)):
        yield from _failure_lines(row, everything)
    if hidden := sum(table.counts.get(status, 0) for status in WRONG) - len(failures):
        yield f"... and {hidden:,} more; `goldens report --all {run.paths[0]}` shows each\n"
    yield from _cause_lines(causes, everything)
    yield ", ".join(f"{key} {table.facts[key]}" for key in _HEADLINE_FACTS if key in table.facts)
    yield from (f"note: {text}" for key, text in table.facts.items() if key == "stand_in")
    yield from dict.fromkeys(f"note: {text}" for header in run.headers for text in header.notes)
    width = max((len(suite) for suite, _ in by_suite), default=0)
    for (suite, mode), counts in sorted(
        by_suite.items(), key=lambda item: (item[0][0], list(run.counts).index(item[0][1]))
    ):
        yield f"  {suite:{width}}  {mode:8}  {in_words({status: counts[status] for status in reversed(STATUS_ORDER)})}"
    if kernels["eager"] or kernels["mixed"]:
        others = f"{kernels['generated']:,} only generated ones, and {kernels['mixed']:,} both"
        yield f"{kernels['eager']:,} compiled results ran only eager kernels, {others}"
    yield from table.findings
    yield from ["", *table.policy_lines.splitlines(), ""] if table.policy_lines else ()
    yield from table.problems
    yield table.verdict


def _failure_lines(row: Row, everything: bool) -> Iterator[str]:
    yield f"{row.label.upper()} {row.case} ({row.mode})"
    message = row.message.splitlines()
    if not everything and len(message) > _MOST_LINES:
        message[_MOST_LINES:] = [f"... and {len(message) - _MOST_LINES:,} more lines; --all shows each"]
    log = row.log.strip().splitlines() if row.label in ("crash", "timeout") else []
    log = log if everything else log[-_MOST_LOG_LINES:]
    yield from (f"    {line}" for line in [*message, *row.notes, *(f"| {it}" for it in log)])
    yield ""


def _cause_lines(causes: dict[tuple[str, str], list[str]], everything: bool) -> Iterator[str]:
    ordered = sorted(causes.items(), key=lambda item: (item[0][0] == "skip", -len(item[1])))
    for (status, message), names in ordered if everything else ordered[:_MOST_FAILURES]:
        cases = sorted(set(names))
        listed = ", ".join(cases) if everything else first_and_more(cases)
        yield f"{status.upper()} {listed}\n    {message}\n"
    if not everything and len(ordered) > _MOST_FAILURES:
        yield f"... and {len(ordered) - _MOST_FAILURES:,} more reasons; --all shows each\n"


def diff_lines(diff: Diff, everything: bool = False) -> Iterator[str]:
    table = of_diff(diff)
    yield from (f"{key}: {value}" for key, value in table.facts.items())
    yield from change_lines([it for it in diff.changes if it.change not in QUIET_CHANGES], diff.order, everything)
    if still := sum(it.after in (*WRONG, *UNCHECKED) and not it.fails and it.change != "fixed" for it in diff.changes):
        yield f"\n{still:,} results pass in neither run"
    yield from ["", *table.findings, *table.problems, table.verdict]


def change_lines(changes: list[Change], order: tuple[str, ...], everything: bool) -> Iterator[str]:
    """Grouped by op, and the worst first within and among the groups."""

    def badness(change: Change) -> tuple[bool, int, float]:
        size = math.inf if change.ulps is None or change.score_after is None else change.ulps + change.score_after
        return not change.fails, order.index(change.change), -size

    by_op: dict[str, list[Change]] = defaultdict(list)
    for change in changes:
        by_op[change.op].append(change)
    for op, group in sorted(by_op.items(), key=lambda item: (min(map(badness, item[1])), item[0])):
        yield f"\n{op}"
        shown = heapq.nsmallest(
            len(group) if everything else max(_MOST_PER_OP, min(sum(it.fails for it in group), _MOST_FAILURES)),
            group,
            key=badness,
        )
        for change in shown:
            yield f"  {change.change:15} {change.case}" + f" ({change.mode})" * bool(change.mode)
            yield from [f"      {change.detail}"] * bool(change.detail)
        if rest := Counter(it.change for it in group) - Counter(it.change for it in shown):
            yield f"  ... and {in_words(dict(rest))}; --all shows each"
