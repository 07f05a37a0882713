"""Comparing two runs case by case, for ``goldens diff``.

Each (case, mode) gets one ``Change``, whose kind is one of ``goldens.model.changes.RUN_CHANGES``. A result's *score* is
the share of its error budget that it used. Its *reference* is the case together with its golden. A *platform* is the
device, chip and compiler backend whose kernels ran. An *incident* is a crash that belongs to no single case. The
statuses "xfail" and "xpass" are a failure and a pass of a case that the policy expects to fail.
"""

import math
import sys
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from goldens.errors import GoldensError
from goldens.model.changes import RUN_CHANGES, Change, Diff, describe_versions
from goldens.model.excuses import is_same_failure, mismatches_of, share_of_calls
from goldens.model.identity import describe_code, differing_code, hardware_of, platform_of
from goldens.model.modules import ModuleCall
from goldens.model.policy import EXCUSABLE
from goldens.model.results import FAILING_STATUSES, OK_STATUSES, UNCHECKED_STATUSES, Incident, Mismatch, Result
from goldens.model.timing import Timing, is_slower
from goldens.runs.causes.finding import find_causes
from goldens.runs.reading import Run

_HASH_DIGITS = 16


class _ResultSummary(NamedTuple):
    """The parts of a result that the comparison needs. These are kept in memory for the whole old run."""

    status: str
    op: str
    reference: str  # the start of the case hash, followed by the start of the golden's digest
    outputs: str  # the digests of the outputs, joined
    score: float | None  # None if no budget could cover the error
    launched: str  # the names of the device kernels that ran, if they are known
    kernels: str  # in compiled modes: whether the kernels were generated, eager or mixed
    time: Timing | None
    hardware: tuple[str, ...]
    calls: int
    wrong_calls: int
    platform: tuple[str, ...]
    mismatches: tuple[Mismatch, ...]
    share_of_calls: float  # the share of the repeated calls that failed; 1 if the result counts no wrong calls
    inner_ops: tuple[str, ...]
    module: ModuleCall | None
    mode: str
    raised_at: tuple[str, ...]  # the innermost frame of the user's code, if that raised


def _summaries(run: Run) -> Iterator[tuple[Result, _ResultSummary]]:
    """Yield each result of ``run`` with its summary."""
    hardware = {key: hardware_of(environment) for key, environment in run.environments.items()}
    platforms = {
        (key, mode): platform_of(environment, run.header.backend * (mode != "eager"))
        for key, environment in run.environments.items()
        for mode in run.counts
    }
    for result in run.results():
        platform = platforms.get((result.environment, result.mode)) or platforms[run.header.environment_id, result.mode]
        yield result, _summarize(result, hardware.get(result.environment, ()), platform)


def _summarize(result: Result, hardware: tuple[str, ...], platform: tuple[str, ...]) -> _ResultSummary:
    outputs = "".join(result.outputs[name].digest[:16] for name in sorted(result.outputs))
    score = result.score if math.isfinite(result.score) else None
    launched = sys.intern(", ".join(result.launched))
    reference = result.hash[:_HASH_DIGITS] + result.golden[:16]
    return _ResultSummary(
        result.status,
        result.op,
        reference,
        outputs,
        score,
        launched,
        result.kernels,
        result.time,
        hardware,
        result.calls or 1,
        result.wrong_calls,
        platform,
        mismatches_of(result) if result.status in EXCUSABLE else (),
        share_of_calls(result),
        result.inner_ops,
        result.module,
        result.mode,
        result.frames[:1] if (result.excused or result.status) == "error" else (),
    )


def diff_runs(old: Run, new: Run, fail_slower: bool = False) -> Diff:
    """Return what changed from the run ``old`` to the run ``new``, sorted by case and mode.

    Results are paired by case and mode. If each run has one mode, they are paired by case, whatever the modes are.
    With ``fail_slower``, a slowdown makes the diff's exit code 1, and having no times to compare makes it 2. Raise
    ``GoldensError`` if either run is unfinished or lacks a shard.
    """
    if gaps := old.require_all_shards().gaps + new.require_all_shards().gaps:
        raise GoldensError("\n".join(gaps))
    diff = Diff(", ".join(map(str, old.paths)), ", ".join(map(str, new.paths)), RUN_CHANGES)
    # This digest leaves out what the compiler imports, so it depends on the modes.
    ignored = {} if old.counts.keys() == new.counts.keys() else {"imported_code": ""}
    versions = describe_versions(old.header.conditions | ignored, new.header.conditions | ignored)
    diff.versions = [versions] * bool(versions)
    if changed := differing_code(old.code, new.code):
        diff.versions.append(f"the code of {describe_code(changed)}")
    diff.incidents = _new_incidents(old.incidents, new.incidents)
    diff.unchecked_reasons = list(new.caveats)
    if any(count[status] for count in new.counts.values() for status in UNCHECKED_STATUSES):
        diff.unchecked_reasons.append("goldens are missing, stale or damaged; record them, and replay again")
    has_other_kernels = old.header.impl.keys() != new.header.impl.keys()
    new_modes = {mode: mode for mode in old.counts}  # the mode that each old mode is paired with
    if len(old.counts) == len(new.counts) == 1 and old.counts.keys() != new.counts.keys():
        new_modes = dict(zip(old.counts, new.counts))
        diff.versions[:0] = [f"mode {before} -> {after}" for before, after in new_modes.items()]
    elif not old.counts.keys() & new.counts.keys():
        diff.notes.append("the runs share no mode, so nothing was compared; to compare two modes, give each run one")
    earlier = {(result.case, new_modes[result.mode]): summary for result, summary in _summaries(old)}
    for result, after in _summaries(new):
        before = earlier.pop((result.case, result.mode), None)
        if before and has_other_kernels and before.platform[0] == after.platform[0] == "cpu":
            # --impl replaces other ops now, so a pass counts as a fix even if the CPU's vector instructions differ.
            before = before._replace(platform=after.platform)
        diff.changes.append(change := _compare(before, after, result))
        if before:
            _compare_times(before, after, change, fail_slower)
    if not any(change.time_after for change in diff.changes):
        if fail_slower:
            diff.unchecked_reasons.append(_why_no_times(old, new))
        elif old.timed or new.timed:
            diff.notes.append(_why_no_times(old, new))
    for (case, mode), summary in earlier.items():
        diff.changes.append(change := Change(case, "removed", mode, summary.op, fails=True, before=summary.status))
        change.inner_ops, change.module = summary.inner_ops, summary.module
    diff.changes.sort(key=lambda change: (change.case, change.mode))
    new_failures = {(change.case, change.mode): change for change in diff.changes if change.fails}
    diff.causes = find_causes(new, new_failures.keys() & new.failures.keys())
    for cause in diff.causes:
        sentence = cause.sentence
        for key in cause.results:
            new_failures[key].cause = sentence
    return diff


def _new_incidents(old: list[Incident], new: list[Incident]) -> list[str]:
    """Return the messages of the ``new`` incidents that the old run did not have.

    Each old incident matches one new incident that happened in the same case, directly after the same case.
    """
    unmatched_old = Counter((incident.died_in, *incident.suspects[:1]) for incident in old)
    messages = []
    for incident in new:
        key = (incident.died_in, *incident.suspects[:1])
        unmatched_old[key] -= 1
        if unmatched_old[key] < 0:
            messages.append(incident.message)
    return messages


def _compare(before: _ResultSummary | None, after: _ResultSummary, result: Result) -> Change:
    """Return the change from ``before`` (None for an added case) to ``after``, which summarizes ``result``.

    Times are not compared here. A pass on another platform, or in another mode, does not count as a fix. A known skip
    in another mode is no regression, and nor is an exception from the same line. Any other failure that is of another
    kind than before, or much worse, is one.
    """
    change = Change(result.case, "added", result.mode, result.op, result.traits.get("dtype", ""), after=after.status)
    change.score_after, change.inner_ops, change.module = after.score, result.inner_ops, result.module
    message = result.message.partition("\n")[0]
    if before is None:
        change.fails = after.status not in OK_STATUSES
        change.detail = f"{after.status}: {message}" if change.fails else ""
        return change
    change.before, change.score_before = before.status, before.score
    # A result with no golden has only the case's hash to compare.
    reference_moved = not (before.reference.startswith(after.reference) or after.reference.startswith(before.reference))
    change.change = _kind_of_change(before, after, reference_moved)
    parts = [f"{before.status} -> {after.status}"] if before.status != after.status else []
    if change.change == "fixed" and before.platform != after.platform:
        change.change = "passes_elsewhere"
        parts.append(f"that was on {' '.join(before.platform)}, and this is on {' '.join(after.platform)}")
    elif change.change == "fixed" and before.mode != after.mode:
        change.change = "passes_elsewhere"
        parts.append(f"that was in {before.mode} mode")
    elif before.mode != after.mode and (before.status, after.status) == ("pass", "skip") and not result.unchecked:
        change.change = "skipped"  # for an accepted reason, such as a stock call that dynamo cannot trace
        parts.append(message)
    elif before.mode != after.mode and before.raised_at and before.raised_at == after.raised_at:
        pass  # a compiler rewords an exception, but keeps its place
    elif (
        before.mismatches and after.mismatches and not is_same_failure(result, before.mismatches, before.share_of_calls)
    ):
        change.change = "regressed"
        parts.append("it fails in another way, or much worse")
    change.fails = change.change == "regressed"
    has_new_bits = before.outputs != after.outputs and after.score is not None
    if before.outputs and after.outputs and (has_new_bits or before.score != after.score):
        parts.append(f"budget used {_describe_score(before.score)} -> {_describe_score(after.score)}")
    was_rare = 0 < before.wrong_calls < before.calls
    if change.change == "fixed" and was_rare and after.calls < before.calls:
        parts.append(f"perhaps by chance, with fewer calls: only {before.wrong_calls} of {before.calls} had failed")
    parts += filter(None, [_describe_kernel_change(before, after)])
    if reference_moved and change.change != "reference_moved":
        parts.append("its reference moved too")
    change.detail = "; ".join(parts + [message] * bool(change.fails and message))
    return change


def _compare_times(before: _ResultSummary, after: _ResultSummary, change: Change, fail_slower: bool) -> None:
    """Add both times to ``change``, and mark it "slower" or "faster" if they differ by more than noise.

    This applies only if the same call passed and was timed in both runs, on the same hardware.
    """
    if not before.status == after.status == "pass":  # an xpass is timed too, but "slower" must not hide its status
        return
    is_same_call = before.reference[:_HASH_DIGITS] == after.reference[:_HASH_DIGITS]
    if not (before.time and after.time and is_same_call and before.hardware and before.hardware == after.hardware):
        return
    change.time_before, change.time_after = before.time.median, after.time.median
    if is_slower(after.time, before.time):
        change.change, change.fails = "slower", fail_slower
    elif is_slower(before.time, after.time):
        change.change = "faster"
    else:
        return
    change.detail = "; ".join(filter(None, [f"time {before.time} -> {after.time}", change.detail]))


def _why_no_times(old: Run, new: Run) -> str:
    """Return the message that explains why no times could be compared."""
    if not (old.timed and new.timed):
        return "no times were compared; replay both with --time"
    if hardware_of(old.header.environment) != hardware_of(new.header.environment):
        return "no times were compared, since the hardware or TASK_QUEUE_ENABLE differs; time both on one kind"
    return "no times were compared, since no call was timed in both; select the same cases"


def _kind_of_change(before: _ResultSummary, after: _ResultSummary, reference_moved: bool) -> str:
    """Classify a change, by the statuses first, then the reference, then the output bits, then the kernels that ran."""
    if before.status != after.status:
        if before.status == "pass":
            return "regressed"
        if after.status == "pass" or (after.status == "xpass" and before.status != "skip"):
            return "fixed"
        if before.status in (*OK_STATUSES, *UNCHECKED_STATUSES, "xpass") and after.status in FAILING_STATUSES:
            return "regressed"
        if after.status in ("crash", "timeout"):  # worse than any earlier kind of failure
            return "regressed"
    if reference_moved:
        return "reference_moved"
    if before.status == after.status and before.outputs != after.outputs:
        return "drifted"
    return "rerouted" if _describe_kernel_change(before, after) else "unchanged"


def _describe_kernel_change(before: _ResultSummary, after: _ResultSummary) -> str:
    """Describe how the kernels that ran have changed. Return "" if they have not, or if either run does not say."""
    for old, new in ((before.launched, after.launched), (before.kernels, after.kernels)):
        if old and new and old != new:
            return f"kernels {old} -> {new}"
    return ""


def _describe_score(score: float | None) -> str:
    """Format a score as a percentage of the budget, or as a multiple if it is large."""
    return "beyond any" if score is None else f"{100 * score:.3g}%" if score < 10 else f"{score:.3g} times"
