"""A run or a diff as one table, which every format then writes in its own way."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import msgspec

from goldens.model.changes import QUIET_CHANGES, Change, Diff
from goldens.model.modules import ModuleCall
from goldens.model.results import UNCHECKED, WRONG, Failure, Result
from goldens.report import advice
from goldens.report.divergence import Divergence, first_divergences
from goldens.report.shared_traits import what_failures_share
from goldens.runs.reading import Run

Level: TypeAlias = Literal["good", "neutral", "bad", "unchecked"]
STATUS_ORDER = (*UNCHECKED, *WRONG, "xfail", "skip", "pass")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


class Row(msgspec.Struct, omit_defaults=True):
    case: str
    label: str  # a status or a change
    level: Level
    mode: str = ""
    op: str = ""
    dtype: str = ""
    message: str = ""
    notes: list[str] = []
    score: float | None = None
    seconds: float = 0.0
    catches: float | None = None
    failures: list[Failure] = []
    log: str = ""
    module: ModuleCall | None = None
    time: float | None = None  # of one call

    @property
    def is_problem(self) -> bool:
        return self.level in ("bad", "unchecked")


@dataclass
class Table:
    title: str
    heading: str  # of the label's column
    verdict: str
    exit_code: int
    facts: dict[str, str]
    counts: dict[str, int]  # worst first
    problems: list[str]  # what is wrong beyond any one row
    findings: list[str]
    rows: Callable[[], Iterator[Row]]
    policy_lines: str = ""  # to paste
    divergences: Sequence[Divergence] = ()


def printable(text: str) -> str:
    """Control characters spelt out: XML forbids them, and a terminal obeys them."""
    return _UNPRINTABLE.sub(lambda match: repr(match[0])[1:-1], text)


def in_words(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {label}" for label, count in counts.items() if count)


def of_run(run: Run) -> Table:
    header, totals = run.header, sum(run.counts.values(), Counter[str]())
    counts = {status: totals[status] for status in STATUS_ORDER if totals[status]}
    facts = {"store": f"{header.store}@{header.baseline}", "started": header.started, **header.environment}
    facts |= {"device": header.device, **{f"kernel for {op}": os.path.basename(it) for op, it in header.impl.items()}}
    facts |= {"backend": header.backend} if header.backend else {}
    if header.shard[1] > 1:
        facts["shards"] = ", ".join(f"{index}/{count}" for index, count in sorted(it.shard for it in run.headers))
    problems = run.gaps + run.doubts + [f"crash: {incident.message}" for incident in run.incidents]
    word = ("PASSED", "FAILED", "COULD NOT CHECK")[run.exit_code]
    has_failures = bool(totals.keys() & set(WRONG))
    findings = what_failures_share(run.results()) if has_failures else []
    divergences = first_divergences(run.results()) if has_failures else []
    findings += [line for it in divergences for line in it.lines]
    verdict = f"{word}: {in_words(counts) or 'no results'}"
    return Table(
        "goldens replay",
        "status",
        verdict,
        run.exit_code,
        facts,
        counts,
        problems,
        [*findings, *advice.findings(run)],
        lambda: map(result_row, run.results()),
        advice.policy_lines(run),
        divergences,
    )


def result_row(result: Result) -> Row:
    status = result.status
    level: Level = "good" if status == "pass" else "bad" if status in WRONG else "neutral"
    if status in UNCHECKED or result.unchecked:
        level = "unchecked"
    notes = [f"{it.tensor}: {text}" for it in result.failures for text in it.explanations.values()] + result.notes
    notes += [f"policy {rule}" for rule in result.policy] + [f"outputs saved in {result.saved}"] * bool(result.saved)
    notes += [f"a call takes {result.time}"] * bool(result.time)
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
    )


def of_diff(diff: Diff) -> Table:
    verdict = f"{('OK', 'DIFFERENT', 'COULD NOT CHECK')[diff.exit_code]}: {in_words(diff.counts)}"
    facts = {"old": diff.old, "new": diff.new} | ({"versions": "; ".join(diff.versions[:3])} if diff.versions else {})
    problems = [f"crash in the new run: {message}" for message in diff.incidents]
    problems += [f"in the new run, {doubt}" for doubt in diff.doubts]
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
    )


def _change_row(change: Change) -> Row:
    level: Level = (
        "bad" if change.fails else "good" if change.change in (*QUIET_CHANGES, "fixed", "faster") else "neutral"
    )
    notes = [f"still {change.after}"] if change.before == change.after and change.after in (*WRONG, *UNCHECKED) else []
    score = change.score_after if change.after else None
    row = Row(change.case, change.change, level, change.mode, change.op, change.dtype, change.detail, notes, score)
    row.time = change.time_after or None
    return row
