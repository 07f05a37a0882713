"""Renders the result of `goldens history` as text for a terminal.

Each case in each mode has a *trend*: regressed, flaky, failing, fixed or passing. A passing case is *creeping* if the
share of its error budget that it uses has been rising. ``History.runs`` lists the runs, oldest first.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from goldens.errors import counted
from goldens.report.table import causes_heading, format_counts
from goldens.report.terminal import cause_lines
from goldens.runs.trends import TRENDS, CaseHistory, History

_MAX_GROUPS, _MAX_CASES = 10, 8  # groups shown for each trend, and cases shown in each group


def verdict(history: History) -> str:
    """Return the one-line summary: the number of runs, and the number of cases with each trend."""
    counts = Counter(case_history.trend for case_history in history.case_histories)
    creeping = sum(case_history.creep is not None for case_history in history.case_histories)
    words = format_counts({trend: counts[trend] for trend in TRENDS}) or "no results"
    return f"{counted(len(history.runs), 'run')}: {words}" + f"; {creeping:,} creeping" * bool(creeping)


def lines(history: History, show_all: bool) -> Iterator[str]:
    """Yield the lines of the report.

    The likely causes of new failures come first.
    Cases are grouped by trend, worst first, and then by the run in which the trend began, latest first. Then come the
    creeping cases, the passing cases that the latest run did not judge, the notes and the verdict. Unless ``show_all``
    is set, long lists are shortened and the trend "passing" is left out.
    """
    for since, causes in history.causes.items():
        yield from cause_lines(causes, show_all, causes_heading(causes, "new", since))
    run_index = {part.file: number for number, run in enumerate(history.runs) for part in run.shards}
    for trend in TRENDS if show_all else TRENDS[:-1]:
        groups: dict[tuple[str, tuple[str, ...]], list[str]] = defaultdict(list)
        for case_history in history.case_histories:
            if case_history.trend == trend:
                groups[case_history.since, tuple(case_history.changed)].append(_name(case_history))
        latest_first = sorted(groups, key=lambda key: -run_index[key[0]])
        for since, changed in latest_first if show_all else latest_first[:_MAX_GROUPS]:
            yield f"{trend} since {since}"
            if trend not in ("failing", "passing"):
                yield f"  changed then: {'; '.join(changed) or 'nothing that a run records'}"
            yield from _listed(groups[since, changed], show_all)
        if not show_all and (rest := sum(len(groups[key]) for key in latest_first[_MAX_GROUPS:])):
            yield f"... and {rest:,} more {trend} since earlier runs; --all shows each\n"
    creeps = [
        (case_history.creep, _name(case_history)) for case_history in history.case_histories if case_history.creep
    ]
    if creeps:
        yield "creeping up in the share of the budget used"
        creeps.sort(key=lambda pair: -pair[0].latest)
        yield from _listed([f"{name}: {creep.first:.0%} -> {creep.latest:.0%}" for creep, name in creeps], show_all)
    if no_longer_judged := [
        _name(case_history)
        for case_history in history.case_histories
        if case_history.last_judged and case_history.trend == "passing"
    ]:
        yield "passing when last judged"
        yield from _listed(no_longer_judged, show_all)
    yield from history.notes
    yield verdict(history)


def _name(case_history: CaseHistory) -> str:
    """Return the case and its mode. Add a remark if the latest run did not judge it, or expected it to fail."""
    name = f"{case_history.case} ({case_history.mode})"
    if case_history.last_judged:
        return f"{name}, last judged in {case_history.last_judged}"
    return name + ", excused" * (case_history.status == "xfail")


def _listed(names: list[str], show_all: bool) -> Iterator[str]:
    """Yield ``names`` indented, and then an empty line. Unless ``show_all`` is set, only the first few are listed."""
    yield from (f"    {name}" for name in (names if show_all else names[:_MAX_CASES]))
    if not show_all and len(names) > _MAX_CASES:
        yield f"    ... and {len(names) - _MAX_CASES:,} more; --all shows each"
    yield ""
