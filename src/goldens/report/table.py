"""Turns a run or a diff into one ``Table``, which terminal.py and files.py render in each format.

The field names of ``Row`` and ``Table`` are also the JSON keys that page/page.js reads.
"""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import msgspec

from goldens.model.causes import Cause
from goldens.model.changes import QUIET_CHANGES, Change, Diff
from goldens.model.frames import describe_frames
from goldens.model.modules import ModuleCall
from goldens.model.ops import is_program
from goldens.model.results import FAILING_STATUSES, UNCHECKED_STATUSES, Failure, Result
from goldens.report import advice
from goldens.report.divergence import Divergence, first_divergences
from goldens.report.naming import op_title, origin_notes
from goldens.runs.causes.finding import find_causes
from goldens.runs.reading import Run

# How a row is shown. "neutral" is for rows such as skips and expected failures, which do not fail the command.
Level: TypeAlias = Literal["good", "neutral", "bad", "unchecked"]
STATUS_ORDER = (*UNCHECKED_STATUSES, *FAILING_STATUSES, "xfail", "skip", "pass")  # worst first
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


class Row(msgspec.Struct, omit_defaults=True):
    """One result of a run, or one change of a diff."""

    case: str
    label: str  # a result's status, or the kind of change
    level: Level
    mode: str = ""
    op: str = ""
    dtype: str = ""
    message: str = ""
    notes: list[str] = []
    score: float | None = None  # the largest share of an error budget that was used; None if there is no finite score
    seconds: float = 0.0  # spent on the whole case
    catches: float | None = None  # the smallest relative error that the golden is sure to detect; 0 for any
    failures: list[Failure] = []
    log: str = ""  # the end of the worker's output
    module: ModuleCall | None = None  # where in a model the case was captured
    time: float | None = None  # the median seconds for one call, if it was timed
    op_title: str = ""  # for a program: the name that the table of ops gives it

    @property
    def is_problem(self) -> bool:
        """Whether the row is wrong or could not be checked, so that the command does not exit 0."""
        return self.level in ("bad", "unchecked")


@dataclass
class Table:
    """All that a report shows about a run or a diff."""

    title: str
    heading: str  # of the column that holds each row's label: "status" or "change"
    verdict: str  # one line, such as "FAILED: 2 fail, 10 pass"
    exit_code: int
    facts: dict[str, str]  # about the run or diff as a whole, such as the store, the device and versions
    counts: dict[str, int]  # of rows by label, worst first
    problems: list[str]  # what is wrong and belongs to no single row, such as an absent shard
    findings: list[str]  # hints and advice, which do not affect the exit status
    rows: Callable[[], Iterator[Row]]  # each call starts again, so a large run need not be in memory
    policy_lines: str = ""  # suggested TOML for policy.toml
    divergences: Sequence[Divergence] = ()  # the first failing module of each captured model, in each mode
    causes: Sequence[Cause] = ()  # of the failures of a run, or of the new failures of a diff; largest first


def printable(text: str) -> str:
    """Return ``text`` with control characters as Python escapes. XML forbids them, and a terminal would act on them.

    Tabs and newlines stay as they are.
    """
    return _UNPRINTABLE.sub(lambda match: repr(match[0])[1:-1], text)


def format_counts(counts: dict[str, int]) -> str:
    """Return ``counts`` as text such as "2 fail, 1,200 pass", leaving out the zeros."""
    return ", ".join(f"{count:,} {label}" for label, count in counts.items() if count)


def causes_heading(causes: Sequence[Cause], kind: str = "", since: str = "") -> str:
    """Return a line such as "129 new failures: 12 likely causes".

    ``kind`` is the word before "failures", and ``since`` names the run in which they began.
    """
    count, known = sum(len(cause.results) for cause in causes), sum(cause.is_explained for cause in causes)
    unexplained = sum(len(cause.results) for cause in causes if not cause.is_explained)
    failures = f"{count:,} {kind}{' ' * bool(kind)}failure{'s' * (count != 1)}" + f" in {since}" * bool(since)
    if not known:
        return f"{failures}: no likely cause was found"
    rest = f"; {unexplained:,} of the failures {'are' if unexplained > 1 else 'is'} unexplained" * bool(unexplained)
    return f"{failures}: {known:,} likely cause{'s' * (known > 1)}{rest}"


def cause_details(cause: Cause) -> str:
    """Return the line that says in which modes ``cause`` has how many failures, and names its smallest case."""
    modes = [f"{len(cause.cases):,} in {cause.mode} mode"]
    modes += [f"{len(cases):,} of the same in {mode} mode" for mode, cases in cause.also.items()]
    return f"{', '.join(modes)}; the smallest case is {cause.cases[0]}"


def of_run(run: Run) -> Table:
    """Return the table of ``run``, with one row for each result.

    If the run has failures, the table has their likely causes, and names the first failing module of a model.
    """
    header, totals = run.header, sum(run.counts.values(), Counter[str]())
    counts = {status: totals[status] for status in STATUS_ORDER if totals[status]}
    facts = {"store": f"{header.store}@{header.baseline}", "started": header.started, **header.environment}
    facts |= {
        "device": header.device,
        **{f"kernel for {op}": os.path.basename(location) for op, location in header.impl.items()},
    }
    facts |= {"backend": header.backend} if header.backend else {}
    if header.shard[1] > 1:
        facts["shards"] = ", ".join(f"{index}/{count}" for index, count in sorted(shard.shard for shard in run.headers))
    problems = run.gaps + run.caveats + [f"crash: {incident.message}" for incident in run.incidents]
    outcome = ("PASSED", "FAILED", "COULD NOT CHECK")[run.exit_code]
    divergences = first_divergences(run.results()) if run.failures and run.has_modules else []
    suggestions = advice.Suggestions(run)
    findings = [line for divergence in divergences for line in divergence.lines]
    verdict = f"{outcome}: {format_counts(counts) or 'no results'}"
    return Table(
        "goldens replay",
        "status",
        verdict,
        run.exit_code,
        facts,
        counts,
        problems,
        [*findings, *advice.findings(run), *suggestions.findings()],
        lambda: map(result_row, run.results()),
        suggestions.policy_lines(),
        divergences,
        find_causes(run),
    )


def result_row(result: Result) -> Row:
    """Return the row for ``result``. Its notes include where it raised, its hints, and the policy rules it met."""
    status = result.status
    level: Level = "good" if status == "pass" else "bad" if status in FAILING_STATUSES else "neutral"
    if status in UNCHECKED_STATUSES or result.unchecked:
        level = "unchecked"
    notes = describe_frames(result)
    notes += [f"{failure.tensor}: {text}" for failure in result.failures for text in failure.explanations.values()]
    notes += result.notes
    notes += [f"policy {rule}" for rule in result.policy] + [f"outputs saved in {result.saved}"] * bool(result.saved)
    notes += [f"a call takes {result.time}"] * bool(result.time)
    notes += origin_notes(result.op, result.inner_ops, result.module)
    score = result.score if result.outputs and math.isfinite(result.score) else None
    dtype = result.traits.get("dtype", "")
    return Row(
        result.case,
        status,
        level,
        result.mode,
        result.op,
        dtype,
        result.message,
        notes,
        score,
        result.seconds,
        result.catches,
        result.failures,
        result.log,
        result.module,
        result.time.median if result.time else None,
        _program_title(result),
    )


def _program_title(item: Result | Change) -> str:
    """Return the ``op_title`` of a row, which is empty unless its op is a program."""
    return op_title(item.op, item.inner_ops, item.module) if is_program(item.op) else ""


def of_diff(diff: Diff) -> Table:
    """Return the table of ``diff``, with one row for each change, including the cases that did not change."""
    verdict = f"{('OK', 'DIFFERENT', 'COULD NOT CHECK')[diff.exit_code]}: {format_counts(diff.counts)}"
    facts = {"old": diff.old, "new": diff.new} | ({"versions": "; ".join(diff.versions[:3])} if diff.versions else {})
    problems = [f"crash in the new run: {message}" for message in diff.incidents]
    problems += [f"in the new run, {problem}" for problem in diff.unchecked_reasons]
    return Table(
        "goldens diff",
        "change",
        verdict,
        diff.exit_code,
        facts,
        diff.counts,
        problems,
        diff.notes,
        lambda: map(_change_row, diff.changes),
        causes=diff.causes,
    )


def _change_row(change: Change) -> Row:
    """Return the row for ``change``. A case that has the same bad status in both runs gets a note that says so."""
    level: Level = (
        "bad" if change.fails else "good" if change.change in (*QUIET_CHANGES, "fixed", "faster") else "neutral"
    )
    notes = (
        [f"still {change.after}"]
        if change.before == change.after and change.after in (*FAILING_STATUSES, *UNCHECKED_STATUSES)
        else []
    )
    notes += origin_notes(change.op, change.inner_ops, change.module)
    score = change.score_after if change.after else None
    row = Row(change.case, change.change, level, change.mode, change.op, change.dtype, change.detail, notes, score)
    row.time, row.op_title = change.time_after or None, _program_title(change)
    return row
