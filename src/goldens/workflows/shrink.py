"""`goldens shrink`: reduces a failing case to a small case that fails in the same way, and writes it as a suite.

mutation/shrink/ does the search. In each *trial*, one worker records a smaller call on the CPU, and another replays it
on the device. A *failure signature* is the status and kind of a failure; a smaller call counts only if its signature
matches the original's. This module sets up the search, and then writes and records the suite.
"""

import math
import shlex
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from goldens.arrays.content import Array
from goldens.engine.as_run import given_flags, replay_settings_of
from goldens.engine.collecting import new_suite_path, write_suite
from goldens.engine.options import RECORD_TIMEOUT, Target, make_target
from goldens.engine.planning import select_one_case
from goldens.engine.progress import SILENT, Progress
from goldens.engine.recording import StoreUpdate
from goldens.engine.session import Session
from goldens.errors import GoldensError, counted
from goldens.model.aliases import kernels_that_run
from goldens.model.call_text import call_text, program_lines
from goldens.model.case import CaseData
from goldens.model.results import UNCHECKED_STATUSES
from goldens.model.tasks import Setup, Source
from goldens.mutation.contracts.check import check_case
from goldens.mutation.contracts.safety import advice
from goldens.mutation.mutable_call import MutableCall, mutable_call_of
from goldens.mutation.roles import with_roles
from goldens.mutation.shrink.failure_signature import FailureSignature, failure_signature_of
from goldens.mutation.shrink.search import Search, ShrinkSetup
from goldens.mutation.shrink.shrinker import shrink_fully
from goldens.mutation.suite_text import case_as_toml, suite_text
from goldens.mutation.validator import serialize_call
from goldens.runs.reading import Run
from goldens.store.golden_file import read_input
from goldens.store.store import Store, input_file
from goldens.store.writer import Writer
from goldens.suites.imports import used_helpers
from goldens.suites.selection import Selection
from goldens.workers.clients import WorkerClient
from goldens.workers.pool import Pool


@dataclass
class ShrinkOutcome:
    """The outcome of `shrink`."""

    original: CaseData
    name: str  # of the small case, with its new suite
    case: CaseData  # the small case
    target: Target  # the device, kernels and imports that were used
    mode: str  # in which it fails
    failure_signature: FailureSignature  # of the small case
    findings: list[str]  # sentences about what the failure needs, from trials that passed
    trials: int
    is_finished: bool  # false if the time limit ended the search
    advice: str  # what a contract would add, if the lack of one limited the search
    problems: list[str]  # why the new suite could not be recorded

    def lines(self) -> Iterator[str]:
        """Yield the summary to print: the sizes before and after, the small call, its failure, and the findings."""
        before, after = (
            sum(math.prod(spec.shape) for spec in case.call.tensors().values()) for case in (self.original, self.case)
        )
        sizes = f"from {counted(before, 'element')} to {after:,}"
        yield f"shrank {self.original.name} {sizes}, in {counted(self.trials, 'trial')}"
        yield from ["the time ran out, so a smaller case may fail too; raise --time-limit"] * (not self.is_finished)
        call = self.case.call
        yield ""
        yield from (
            f"    {line}"
            for program in call.programs.values()
            if program.name() == call.op
            for line in program_lines(program, "program")
        )
        yield f"    {call_text(call)}"
        yield from (f"    {position}: {spec.dtype} {list(spec.shape)}" for position, spec in call.tensors().items())
        yield f"\n{self.failure_signature.status.upper()} ({self.mode})"
        yield from (f"    {line}" for line in self.failure_signature.message.splitlines())
        yield "\nwhat matters:" if self.findings else "\nnothing was found that it needs"
        yield from (f"    {finding}" for finding in self.findings)
        yield from [f"\nnote: {self.advice}"] * bool(self.advice)

    def repro_command(self) -> str:
        """Return the `goldens repro` command for the small case, quoted for a shell and without `--store`."""
        target = self.target
        device = f"{target.device}:{target.cards[0]}" if any(target.cards) else target.device
        words = ["goldens", "repro", self.name, f"--device={device}", f"--mode={self.mode}"]
        words += [f"--backend={target.backend}"] * (target.backend not in ("", "inductor"))
        words += [f"--repeat={target.repeat}"] * (target.repeat > 1)
        words += [
            f"--impl={op}={target.kernels[op].source.path}:{target.kernels[op].function}"
            for op in sorted(kernels_that_run(self.case.ops, target.kernels))
        ]
        return shlex.join([*words, *(f"--import={name}" for name in target.imports)])


def shrink(
    store: Store,
    into: Store,
    term: str,
    suite: str,
    force: bool,
    run: Run | None,
    flags: Mapping[str, Any],
    seconds: float,
    progress: Progress,
) -> ShrinkOutcome:
    """Shrink the one case that ``term`` selects, and write and record the result as a new suite.

    Args:
        store: The store or bundle that has the failing case.
        into: The store to write the new suite into. It may be ``store``.
        term: The case's name, or a prefix of its hash.
        suite: The name of the new suite.
        force: Allow an existing suite to be replaced.
        run: A run whose device, mode, kernels and imports to use, or None.
        flags: Keyword arguments for ``make_target``. Each that is not empty replaces the run's setting.
        seconds: The time limit of the search. When it ends, the smallest failing case so far is kept.
        progress: Receives a message each time that the case has halved in size.

    Raises:
        GoldensError: An argument is invalid, or the case does not fail when it runs alone, or it does not fail against
            a newly recorded golden.
    """
    if not seconds > 0:
        raise GoldensError(f"--time-limit must be a number of seconds above 0, not {seconds}")
    if into.is_bundle:
        raise GoldensError(f"{into.path} is a bundle, which is read-only; name a store for the new suite with --into")
    deadline = time.monotonic() + seconds
    selected, case = select_one_case(store, term)
    code = selected.suite.source if case.uses_code else None
    file = new_suite_path(into, suite, force, "py" if code else "toml")
    if into.path.resolve() == store.path.resolve() and suite == case.suite:
        raise GoldensError(f"{case.name} is in the suite {suite}, which would be lost; name another with --suite")
    target = make_target(**(replay_settings_of(run, selected, case) if run else {}) | given_flags(flags))
    if code and store.is_bundle and not target.allow_code:
        raise GoldensError(
            f"{case.name} needs Python from the bundle; pass --allow-code if you trust where it came from"
        )

    def read_stored(digest: str) -> Array:
        return read_input(store.files.blob(input_file(digest)), digest)

    try:
        check_case(case, read_stored)
    except GoldensError as error:
        raise GoldensError(f"{case.name}: {error}") from None
    session = Session(store, target)
    session.plan(Selection([case.name]))
    with Pool(Setup(imports=target.imports), RECORD_TIMEOUT) as cpu_pool:
        with (
            Writer(into) as writer,
            WorkerClient(session.pool.setup, target.timeout, target.cards[0]) as device_worker,
            WorkerClient(cpu_pool.server, RECORD_TIMEOUT) as cpu_worker,
        ):
            cpu_pool.server.start()  # so that both servers import torch at the same time
            mode, failure_signature = _first_failure(session, device_worker, case)
            setup = ShrinkSetup(cpu_worker, device_worker, case, mode, code)
            mutable_call = with_roles(mutable_call_of(case, read_stored))
            search = Search(setup, mutable_call, failure_signature, deadline, _SizeReporter(progress))
            _check_fails_again(search, case)
            is_finished = shrink_fully(search)
            written, name = serialize_call(search.best), case.name.partition("/")[2]
            writer.add_inputs(written.files)
            _write_helpers(writer, code)
            text = suite_text(f"Shrunk from {case.name}", [case_as_toml(written, name, ["shrunk"])], code)
            write_suite(writer, file, text)
        update = StoreUpdate(into, cpu_pool, refresh=False, accept=True, check=False, progress=SILENT)
        recording = update.record(Selection([suite]), jobs=1)
    findings = list(search.findings.values())
    return ShrinkOutcome(
        case,
        f"{suite}/{name}",
        written.case,
        target,
        mode,
        search.failure_signature,
        findings,
        search.cases_tried,
        is_finished,
        advice(search.best),
        recording.problems,
    )


def _first_failure(session: Session, device_worker: WorkerClient, case: CaseData) -> tuple[str, FailureSignature]:
    """Replay ``case`` in each mode of ``session``, and return the first mode that fails, with the failure.

    Raises ``GoldensError`` if no mode fails, or if the golden cannot be used.
    """
    outcomes = []
    for mode in session.target.modes:
        failure_signature = failure_signature_of(device_worker.ask(session.task(case, mode)))
        if failure_signature.is_failure:
            return mode, failure_signature
        if failure_signature.status in UNCHECKED_STATUSES:
            raise GoldensError(f"{case.name}: {failure_signature.message}")
        outcomes.append(
            f"{failure_signature.status} in {mode} mode"
            + f" ({failure_signature.message})" * bool(failure_signature.message)
        )
    raise GoldensError(
        f"{case.name} does not fail alone: {', '.join(outcomes)}; give the --run where it failed, or its flags"
    )


def _check_fails_again(search: Search, case: CaseData) -> None:
    """Raise ``GoldensError`` unless the unchanged case also fails against a golden that is recorded now."""
    if not search.confirm_failure():
        raise GoldensError(
            f"{case.name} fails, but not against a golden that is recorded here and now; "
            "see with `goldens record --refresh --check` whether its reference moved, or whether it fails every time"
        )


class _SizeReporter:
    """A callback for the search. It reports the first failing call, and then each that is at most half as large."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._last_reported = progress, 0

    def __call__(self, call: MutableCall) -> None:
        if not self._last_reported or 0 < 2 * call.input_numel <= self._last_reported:
            self._last_reported = max(call.input_numel, 1)
            self._progress.say(f"fails with {counted(call.input_numel, 'element')}")


def _write_helpers(writer: Writer, code: Source | None) -> None:
    """Copy the helper modules that a Python suite's ``code`` imports into the store, unless they are there already."""
    for name, text in used_helpers(code).items() if code else ():
        if writer.store.files.read(f"cases/{name}.py") is None:
            writer.write(f"cases/{name}.py", text.encode())
