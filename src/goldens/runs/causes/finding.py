"""Finds the likely causes of a run's failures, in all its modes."""

import gc
import os
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from goldens.model.causes import Cause
from goldens.model.redaction import redact, without_home
from goldens.model.results import FAILING_STATUSES, MODES, Result
from goldens.runs.causes.grouping import Grouping
from goldens.runs.causes.outcomes import Outcome, family_of, outcome_of
from goldens.runs.causes.patterns import signatures
from goldens.runs.causes.sentences import describe
from goldens.runs.reading import Run
from goldens.runs.writing import digest_of

_ID_DIGITS, _HASH_DIGITS = 6, 12
_Way = tuple[str, object]  # a case, and how it failed


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the cycle collector. In a large run, it would spend a quarter of the time on results that stay in use."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CauseFinder:
    """Reads the results of the ops that fail in ``run``, and groups any of the failures on request."""

    def __init__(self, run: Run) -> None:
        self._run = run
        outcomes: dict[str, list[Outcome]] = defaultdict(list)
        for outcome in _read_outcomes(run):
            outcomes[outcome.result.mode].append(outcome)
        modes = sorted(outcomes, key=lambda mode: (MODES.index(mode) if mode in MODES else len(MODES), mode))
        self._groupings = {mode: Grouping(outcomes[mode]) for mode in modes}
        self._failures = {mode: [item for item in outcomes[mode] if item.result.status != "pass"] for mode in modes}

    def causes(self, only: Collection[tuple[str, str]] | None = None) -> list[Cause]:
        """Return the causes, largest first. Each failing result is in exactly one.

        ``only`` limits this to the results with these cases and modes. A case that fails in the same way in an earlier
        mode has the same cause as there.
        """
        causes: list[Cause] = []
        earlier: dict[_Way, tuple[Cause, Outcome]] = {}
        for mode, all_failures in self._failures.items():
            failures = [item for item in all_failures if only is None or (item.result.case, mode) in only]
            has_second_bug, new = _with_a_second_bug(failures, earlier), []
            for outcome in failures:
                if _way(outcome) in earlier and outcome not in has_second_bug:
                    earlier[_way(outcome)][0].also.setdefault(mode, []).append(outcome.result.case)
                else:
                    new.append(outcome)
            for group in self._groupings[mode].groups(new):
                claim, evidence, is_explained = describe(group)
                if count := len(group.outer):
                    evidence += f"; {count:,} enclosing {'modules fail' if count > 1 else 'module fails'} too"
                cases = [member.result.case for member in group.members + group.outer]
                name = digest_of([mode, sorted(cases)])[:_ID_DIGITS]
                command = _repro_command(self._run, group.members[0].result)
                causes.append(cause := Cause(name, redact(claim), evidence, mode, cases, command, is_explained))
                earlier |= {_way(member): (cause, member) for member in group.members + group.outer}
        for cause in causes:
            order = {case: index for index, case in enumerate(cause.cases)} if cause.also else {}
            cause.also = {mode: sorted(cases, key=order.__getitem__) for mode, cases in cause.also.items()}
        return sorted(causes, key=lambda cause: (-len(cause.results), not cause.is_explained, cause.claim, cause.id))


@_without_garbage_collection()
def find_causes(run: Run, only: Collection[tuple[str, str]] | None = None) -> list[Cause]:
    """Return the likely causes of the failures in ``run``, as ``CauseFinder.causes`` does."""
    return CauseFinder(run).causes(only) if run.failures and (only is None or only) else []


def _read_outcomes(run: Run) -> list[Outcome]:
    """Return the outcome of each pass and failure in ``run``, for the families of ops that have a failure."""
    families = {family_of(op) for op, _ in run.failures.values()}
    results = []
    parameters: dict[str, str] = {}
    for result in run.results():
        if result.status in ("pass", *FAILING_STATUSES) and family_of(result.op) in families:
            results.append(_slimmed(result))
            if len(result.parameters) >= len(parameters.get(result.op, "")):
                parameters[result.op] = result.parameters
    # A worker that crashed could not name the parameters, so those of another call of the op are used.
    return [outcome_of(result, result.parameters or parameters[result.op]) for result in results]


def _slimmed(result: Result) -> Result:
    """Return ``result`` without the large fields that grouping does not read."""
    result.outputs, result.code, result.notes, result.launched = {}, [], [], []
    result.log = result.log if result.status == "crash" else ""
    for failure in result.failures:
        failure.error_map = []
    return result


def _way(outcome: Outcome) -> _Way:
    """Return the case of a failure, and how it fails. A compiler rewords an exception, but keeps its place."""
    ending = outcome.ending
    return outcome.result.case, (ending.kind, ending.frames[:1] or ending.text) if ending else "wrong"


def _with_a_second_bug(failures: list[Outcome], earlier: dict[_Way, tuple[Cause, Outcome]]) -> set[Outcome]:
    """Return the wrong results of one mode that were wrong in an ``earlier`` mode too, but probably from another bug.

    Their pattern of errors has changed, to one that the op has in cases that are wrong only in this mode.
    """
    wrong = [outcome for outcome in failures if outcome.symptom] if earlier else []
    patterns = {outcome: (outcome.family, text) for outcome, text in zip(wrong, signatures(wrong)) if text}
    only_here = {pattern for outcome, pattern in patterns.items() if _way(outcome) not in earlier}
    return {
        outcome
        for outcome, pattern in patterns.items()
        if pattern in only_here
        and _way(outcome) in earlier
        and len(set(signatures([earlier[_way(outcome)][1], outcome]))) > 1
    }


def _repro_command(run: Run, result: Result) -> str:
    """Return the shell command that writes a repro folder for ``result``, from the folder in which ``run`` was read.

    A name that a report would have to alter, or that would be taken for a flag, is replaced by the case's hash.
    """
    name = result.case
    is_plain = name.isprintable() and redact(name) == name and not name.startswith("-")
    words = ["goldens repro", shlex.quote(name if is_plain else result.hash[:_HASH_DIGITS])]
    words += ["--run", _shell_path(run.failures[name, result.mode][1])]
    words += ["--store", _shell_path(run.header.store)] * (run.header.store != "golden_store")
    words += [f"--baseline={shlex.quote(run.header.baseline)}"] * (run.header.baseline != "main")
    if result.mode != "eager" and sum((name, mode) in run.failures for mode in run.counts) > 1:
        words += ["--mode", shlex.quote(result.mode)]
    return " ".join(words)


def _shell_path(path: str | Path) -> str:
    """Return ``path`` as one word for a shell, with an unquoted ``~`` for the home folder."""
    text = os.fsencode(path).decode(errors="backslashreplace")
    if (short := without_home(text)).startswith("~/") and short != text:
        return "~/" + shlex.quote(short[2:])
    return shlex.quote("./" * text.startswith("-") + text)
