"""Classifying each case's results over many runs as passing, failing, regressed, fixed or flaky.

``goldens history`` uses this, with the grid from ``summaries``. Terms:
- *cell*: one result, reduced to a few numbers (``summaries.CELL``). A case has one cell for each run.
- *verdict*: whether the kernel was right or wrong. A skipped or absent case has no verdict.
- *flip*: a change of verdict between one judged run and the next.
- *platform*: the device, chip and compiler backend whose kernels ran.
- *shard*: one part of a run that was split over several files.
- *score*: the share of the error budget that a result used.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

from goldens.arrays.content import Array
from goldens.model.causes import Cause
from goldens.model.changes import describe_versions
from goldens.model.identity import describe_code, differing_code, identifying_entries, platform_of
from goldens.model.policy import EXCUSABLE
from goldens.runs.summaries import STATUSES, RunSummary, ShardSummary

TRENDS = ("regressed", "flaky", "failing", "fixed", "passing")  # worst first
# Both are indexed by a cell's status. Marking a failure as expected does not change what the kernel did.
_IS_RIGHT = np.isin(STATUSES, ("pass", "xpass"))
_IS_WRONG = np.isin(STATUSES, (*EXCUSABLE, "xfail"))
_SETTLED_RUNS = 10  # after this many runs in a row with the same verdict, earlier flips are ignored
_FLAKY_FLIPS = 3  # this many recent flips make a case flaky
_MIN_CREEP = 0.1  # the smallest rise in the score that is reported
_MAX_RUNS_IN_A_MEDIAN = 5


class Creep(msgspec.Struct):
    """A rise in a passing case's score: the median of its ``first`` passes, and of its ``latest`` passes."""

    first: float
    latest: float


class CaseHistory(msgspec.Struct, omit_defaults=True):
    """The trend of one case in one mode. This is one line of ``goldens history --json``."""

    case: str
    mode: str
    trend: str  # one of TRENDS
    since: str  # the run file in which the trend began
    status: str  # in the latest run
    last_judged: str = ""  # the file of the last run that judged the case, if that is not the latest run
    changed: list[str] = []  # what differs between the run `since` and the judged run before it
    creep: Creep | None = None
    cause: str = ""  # for a failure that is new since the first run: the sentence about its likely cause


@dataclass
class History:
    """Everything that ``goldens history`` reports: the runs, their cells, each case's trend, and notes for the user."""

    runs: list[RunSummary]  # the runs, oldest first
    grid: Array  # the cells, indexed by [row, run]
    case_histories: list[CaseHistory]
    rows: list[int]  # the grid row of each case history, in the same order
    notes: list[str]
    # The likely causes of the latest run's failures that began after the first run, by the file of the run in which
    # they began. The latest comes first.
    causes: dict[str, list[Cause]] = field(default_factory=dict)


class Trends:
    """Finds the trend of each case over ``runs``, which are given oldest first."""

    def __init__(self, runs: Sequence[RunSummary]) -> None:
        self._runs = runs
        self._is_finished = np.zeros((len(runs), max(len(run.shards) for run in runs)), bool)
        for number, run in enumerate(runs):
            self._is_finished[number, : len(run.shards)] = [shard.is_finished for shard in run.shards]
        headers = [run.shards[0].header for run in runs]
        self._platforms = {  # a platform id for each run, by whether the mode is eager
            is_eager: _as_ids(
                [platform_of(header.environment, "" if is_eager else header.backend) for header in headers]
            )
            for is_eager in (True, False)
        }
        self._is_cpu = np.array([header.environment.get("device") == "cpu" for header in headers])
        self._replaced_ops = _as_ids([tuple(sorted(header.impl)) for header in headers])
        self._repeat = np.array([header.repeat for header in headers])
        self._differences: dict[tuple[int, int], list[str]] = {}

    def case_history(self, case: str, mode: str, cells: Array) -> CaseHistory | None:
        """Return the history of ``case`` in ``mode`` from its ``cells``, or None if no run judged it.

        With no flips, the case is passing or failing. It is flaky if it has three or more recent flips, or if a single
        run differed for no known reason. Otherwise it is regressed or fixed, according to its last verdict.
        """
        judged = self._judged_runs(cells, self._platforms[mode == "eager"])
        if not len(judged):
            return None
        is_wrong = _IS_WRONG[cells["status"][judged]]
        flips = (np.flatnonzero(is_wrong[1:] != is_wrong[:-1]) + 1).tolist()  # indices into `judged`
        recent_flips = _recent_flips(flips, len(judged))
        if not flips:
            trend, start = "failing" if is_wrong[-1] else "passing", 0
        elif len(recent_flips) >= _FLAKY_FLIPS or self._is_unexplained_outlier(cells, judged, recent_flips):
            trend, start = "flaky", recent_flips[0]
        else:
            trend, start = "regressed" if is_wrong[-1] else "fixed", flips[-1]
        history = CaseHistory(
            case, mode, trend, self._shard_of(cells, judged[start]).file, STATUSES[cells["status"][-1]]
        )
        if judged[-1] != len(cells) - 1:
            history.last_judged = self._shard_of(cells, judged[-1]).file
        if start:
            history.changed = self._changes_between(cells, judged[start - 1], judged[start])
        if not is_wrong[-1]:
            history.creep = _creep(cells[judged])
        return history

    def _judged_runs(self, cells: Array, platforms: Array) -> Array:
        """Return the indices of the runs whose verdicts count: all failures, and passes while no failure is open.

        A failure stays open until the case passes in a run that could have shown that failure again. Such a run is
        finished, and is on the same platform. If only some calls had failed, it must also have at least as many
        repeats.
        """
        run_indices = np.arange(len(cells))
        is_right, is_wrong = _IS_RIGHT[cells["status"]], _IS_WRONG[cells["status"]]
        is_open = np.zeros(len(cells), bool)
        for platform in set(platforms[is_wrong].tolist()):
            is_on_platform = platforms == platform
            # For each run, the index of the latest failure on this platform so far, or -1.
            last_failure = np.maximum.accumulate(np.where(is_wrong & is_on_platform, run_indices, -1))
            has_enough_calls = ~cells["is_rare"][last_failure] | (self._repeat >= self._repeat[last_failure])
            # On the CPU, replacing the failing kernel (with or without --impl) ends the failure, even if the vector
            # instructions differ.
            is_replaced = (
                self._is_cpu & self._is_cpu[last_failure] & (self._replaced_ops != self._replaced_ops[last_failure])
            )
            could_show_failure = (
                self._is_finished[run_indices, cells["part"]] & (is_on_platform | is_replaced) & has_enough_calls
            )
            last_pass = np.maximum.accumulate(np.where(is_right & could_show_failure, run_indices, -1))
            is_open |= last_failure > last_pass
        return np.flatnonzero(is_wrong | (is_right & ~is_open))

    def _is_unexplained_outlier(self, cells: Array, judged: Array, flips: list[int]) -> bool:
        """Return whether ``flips`` are just one run with the other verdict, and no change explains that run.

        If something changed both before and after that run, it was a bug and its fix, and so is explained.
        """
        if len(flips) != 2 or flips[1] - flips[0] != 1:
            return False
        return not all(self._changes_between(cells, judged[flip - 1], judged[flip]) for flip in flips)

    def _shard_of(self, cells: Array, run: int) -> ShardSummary:
        """Return the shard of the run at index ``run`` that holds this case's result."""
        return self._runs[run].shards[cells["part"][run]]

    def _changes_between(self, cells: Array, before: int, after: int) -> list[str]:
        """Describe what differs for this case between the runs at the indices ``before`` and ``after``."""
        old, new = self._shard_of(cells, before), self._shard_of(cells, after)
        if (key := (id(old), id(new))) not in self._differences:
            self._differences[key] = describe_differences(old, new)
        has_new_reference = cells["reference"][before] != cells["reference"][after]
        return self._differences[key] + ["the case or its golden"] * bool(has_new_reference)


def _as_ids(values: list[tuple[str, ...]]) -> Array:
    """Return an integer for each of ``values``, such that equal values get equal integers."""
    numbers = {value: number for number, value in enumerate(values)}
    return np.array([numbers[value] for value in values])


def describe_differences(old: ShardSummary, new: ShardSummary) -> list[str]:
    """Describe what differs between two runs: versions and conditions, loaded code, or else the settings."""
    found = [describe_versions(identifying_entries(old.header.conditions), identifying_entries(new.header.conditions))]
    if code := differing_code(old.code, new.code):
        found.append(f"the code of {describe_code(code)}")
    if old.header.settings != new.header.settings and not any(found):  # settings include kernels' source text
        found.append("the policy, a kernel's file or the flags")
    return list(filter(None, found))


def _recent_flips(flips: list[int], run_count: int) -> list[int]:
    """Return the recent ``flips``: those after the last long stretch of one verdict that began with a flip."""
    ends = [*flips[1:], run_count]
    settled = [index for index, (flip, end) in enumerate(zip(flips, ends)) if end - flip >= _SETTLED_RUNS]
    return flips[settled[-1] + 1 :] if settled else flips


def _creep(cells: Array) -> Creep | None:
    """Return the rise in the score, or None if it is small. Only passes against the latest golden count.

    Medians of the first and the latest few passes are compared, so that one unusual run does not count as a rise.
    """
    scores = cells["score"][(cells["reference"] == cells["reference"][-1]) & ~np.isnan(cells["score"])]
    if len(scores) < 2 or scores.max() - scores.min() < _MIN_CREEP:
        return None
    count = min(_MAX_RUNS_IN_A_MEDIAN, max(1, len(scores) // 3))
    first, latest = (round(float(np.median(part)), 3) for part in (scores[:count], scores[-count:]))
    return Creep(first, latest) if latest - first >= _MIN_CREEP else None
