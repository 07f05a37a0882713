"""`goldens history`: reads many run files, and finds the trend of each case in each mode.

A trend is one of passing, failing, regressed, fixed and flaky. runs/summaries.py reduces each run to a few numbers for
each case, and runs/trends.py finds the trends. This module orders the files, groups the new failures by their
likely causes, and adds notes about unusual runs.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from goldens.engine.progress import Progress
from goldens.errors import GoldensError, first_and_more
from goldens.model.identity import platform_of
from goldens.model.policy import EXCUSABLE
from goldens.model.results import Header
from goldens.runs.causes.finding import CauseFinder
from goldens.runs.reading import Run, expand_paths, read_lines
from goldens.runs.summaries import RunSummaries, RunSummary
from goldens.runs.trends import CaseHistory, History, Trends

_MAX_RUNS_WITH_CAUSES = 5


def history(locations: Sequence[str], progress: Progress) -> History:
    """Return the history of the runs in ``locations``, which are given oldest first.

    Each location is a run file, a folder, a glob pattern, or several of those joined by commas. The files of a folder
    or a pattern are sorted by their start time. A list with commas keeps its order. Empty files, and cases that no run
    judged, are left out with a note. Raises ``GoldensError`` if every file is empty, or if a file cannot be read.
    """
    paths: list[Path] = []
    empty: list[Path] = []
    for location in locations:
        files = expand_paths(location)
        empty += filter(_is_empty, files)
        runs = [path for path in files if path not in empty]
        paths += runs if "," in location else sorted(runs, key=_started)
    if not paths:
        raise GoldensError(f"{first_and_more(list(map(str, empty)))}: empty; copy it again, or replay again")
    summaries = RunSummaries()
    progress.begin("reading runs", len(paths))
    for path in paths:
        summaries.add(path)
        progress.advance()
    result = History(summaries.runs, summaries.grid(), [], [], list(_notes(summaries.runs)))
    if empty:
        result.notes.append(f"note: {first_and_more(list(map(str, empty)))}: empty, so left out")
    trends, unjudged = Trends(result.runs), []
    for (case, mode), row in sorted(summaries.rows.items()):
        if case_history := trends.case_history(case, mode, result.grid[row]):
            result.case_histories.append(case_history)
            result.rows.append(row)
        else:
            unjudged.append(case)
    if unjudged:
        result.notes.append(f"note: {first_and_more(unjudged)}: skipped or unchecked in every run, so with no trend")
    try:
        _add_causes(result)
    except GoldensError as error:
        result.notes.append(f"note: the new failures were not grouped, since {error}")
    return result


def _add_causes(history: History) -> None:
    """Group the failures of the latest run that began after the first run. Those that began apart are kept apart.

    A flaky case is left out. Only the latest few runs in which failures began are looked at.
    """
    run_index = {shard.file: number for number, run in enumerate(history.runs) for shard in run.shards}
    new: dict[int, dict[tuple[str, str], CaseHistory]] = defaultdict(dict)
    for item in history.case_histories:
        if item.trend in ("regressed", "failing") and item.status in EXCUSABLE and run_index[item.since]:
            new[run_index[item.since]][item.case, item.mode] = item
    if not new:
        return
    finder = CauseFinder(Run(list(dict.fromkeys(shard.file for shard in history.runs[-1].shards))))
    for number in sorted(new, reverse=True)[:_MAX_RUNS_WITH_CAUSES]:
        history.causes[history.runs[number].shards[0].file] = causes = finder.causes(new[number])
        for cause in causes:
            sentence = cause.sentence
            for key in cause.results:
                new[number][key].cause = sentence


def _started(path: Path) -> str:
    """Return the start time of the run in ``path``, as ISO 8601 text that sorts by time."""
    header = next(read_lines(path))
    assert isinstance(header, Header)
    return header.started


def _is_empty(path: Path) -> bool:
    """Return whether ``path`` is a file of zero bytes, which a failed copy can leave."""
    return path.is_file() and not path.stat().st_size


def _notes(runs: Sequence[RunSummary]) -> Iterator[str]:
    """Yield notes about runs that may mislead.

    Those are runs that are unfinished, had a crash outside any case, lack shards, ran on different devices, or are out
    of order. A run's ``parts`` are its shards.
    """
    parts = [part for run in runs for part in run.shards]
    if unfinished := [part.file for part in parts if not part.is_finished]:
        yield f"note: {first_and_more(unfinished)}: unfinished, so its failures count, and its passes fix nothing"
    if crashed := [part.file for part in parts if part.incidents]:
        yield f"note: {first_and_more(crashed[::-1])}: had a crash that belongs to no one case; `goldens report` has it"
    first_parts = [run.shards[0] for run in runs]
    if partial := [part.file for part, run in zip(first_parts, runs) if len(run.shards) < part.header.shard[1]]:
        yield f"note: {first_and_more(partial[::-1])}: some of its run's shards are absent, and may hold failures"
    if len(devices := sorted({" ".join(platform_of(part.header.environment, "")) for part in parts})) > 1:
        yield f"note: these runs are of {' and '.join(devices)}, and a pass on one fixes nothing on another"
    if out_of_order := [
        new.file for old, new in zip(first_parts, first_parts[1:]) if new.header.started < old.header.started
    ]:
        yield f"note: {first_and_more(out_of_order)}: started before the run in front of it; give them oldest first"
