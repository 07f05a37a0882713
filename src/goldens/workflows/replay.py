"""`goldens replay`: runs the selected cases, and writes each result to a run file as it arrives.

engine/session.py runs and judges the cases. This module adds sharding, resuming and the run file, which is JSON Lines:
a header, one line for each result, and a footer. With `--dump`, engine/dumps/ judges the results in a dump instead.
"""

import hashlib
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from msgspec.structs import replace

from goldens.engine.progress import Progress
from goldens.engine.session import Session
from goldens.engine.sharding import take_shard
from goldens.model.case import CaseData
from goldens.model.results import OK_STATUSES, RUN_FORMAT, UNCHECKED_STATUSES, Header, Incident, Result
from goldens.model.tasks import Ready
from goldens.runs import writing
from goldens.runs.reading import Run
from goldens.runs.writing import RunWriter, digest_of
from goldens.store.writer import lock_output
from goldens.suites.selection import Selection
from goldens.version import __version__

_COPIES_OF_INPUTS = 3  # a worker holds each input as generated, on the device, and as read back


def replay(
    session: Session,
    selection: Selection,
    out: Path | None,
    shard: tuple[int, int],
    resume: bool,
    jobs: int | None,
    progress: Progress,
) -> Run:
    """Replay one shard of the selected cases in each mode of ``session``, and return the run, read from its file.

    Args:
        session: Has the store, the device, the modes and the workers. Its workers are closed afterwards.
        selection: The cases to replay.
        out: The run file, or None for a file in goldens-runs/.
        shard: The shard's index (from 1) and the number of shards.
        resume: If the run file exists, keep its results and run only the remaining cases.
        jobs: The number of workers, or None for the default. There is at least one for each card.
        progress: Receives progress updates, and a line for each failure.

    Raises:
        GoldensError: The replay cannot start, or the run to resume had other cases, settings or code.
    """
    path, modes = out or writing.default_path(shard, resume), session.target.modes
    writing.check_target(path)
    resumes = resume and path.exists() and path.stat().st_size > 0
    with session.pool as pool, ExitStack() as stack:
        if resumes:
            pool.setup = replace(pool.setup, earlier_code=writing.loaded_code_of(path))
        pool.warm_up(jobs)  # the first workers import torch while the cases are being selected
        selected = session.plan(selection)
        cases = take_shard(selected, modes, shard)
        jobs = jobs or pool.default_jobs(_COPIES_OF_INPUTS * max(case.input_bytes for case in cases))
        jobs = max(jobs, len(pool.cards))
        writer = RunWriter(path, _header(session, selected, cases, shard, pool.await_ready()), pool.setup.keep_bytes)
        stack.enter_context(lock_output(path))
        if resumes:
            _resume(writer, cases)
        else:
            writer.begin()
        remaining = {mode: [case for case in cases if (case.name, mode) not in writer.done] for mode in modes}
        progress.begin("replaying", sum(map(len, remaining.values())))
        work = ((mode, batch) for mode in modes for batch in session.batches(remaining[mode], mode, jobs))
        with writer.appending():
            for event in session.run(work, jobs):
                if isinstance(event, Incident):
                    writer.add(event)
                    continue
                writer.add_result(*event)
                progress.advance()
                if event.result.status not in (*OK_STATUSES, *UNCHECKED_STATUSES):
                    progress.say(f"{event.result.status}: {event.result.case} ({event.result.mode})")
            for incident in pool.finish():
                writer.add(incident)
        session.suites.clear()  # free their memory before the run is read back
        return Run(path)


def replay_dump(session: Session, selection: Selection, dump: Path, out: Path | None, progress: Progress) -> Run:
    """Judge the results in the msprobe dumps at or under ``dump``, and return the run. No worker is started.

    The other arguments are as for ``replay``. The session's only mode must be eager. An empty ``selection`` takes all
    the cases that came from a dump. Raises ``GoldensError`` if there is no dump, or nothing is selected.
    """
    from goldens.engine.dumps.calls import DUMP_TAG
    from goldens.engine.dumps.judging import DumpJudge
    from goldens.engine.dumps.reading import find_dumps

    path = out or writing.default_path((1, 1), resume=False)
    writing.check_target(path)
    dumps = find_dumps(dump)
    cases = session.plan(selection if selection.terms or selection.tags else Selection(tags=DUMP_TAG))
    judge = DumpJudge(session, cases, dumps)
    session.target.device = judge.source.environment["device"]
    header = _header(session, cases, judge.cases, (1, 1), judge.source)
    writer = RunWriter(path, replace(header, notes=header.notes + judge.notes()), session.pool.setup.keep_bytes)
    with lock_output(path):
        writer.begin()
        progress.begin("judging", len(cases))
        with writer.appending():
            for judged in judge.results():
                writer.add_result(*judged)
                progress.advance()
        return Run(path)


def _header(
    session: Session, selected: Sequence[CaseData], cases: Sequence[CaseData], shard: tuple[int, int], worker: Ready
) -> Header:
    """Return the run file's header. ``selected`` has the cases of all shards, and ``cases`` those of this shard.

    The header has a digest of the selected cases with their goldens, and a digest of the settings. Resuming a run, and
    joining its shards, both require these digests to match.
    """
    target = session.target
    selection = hashlib.sha256(",".join(target.modes).encode())
    for case in selected:
        selected_suite = session.suites[case.suite]
        entry = selected_suite.entries.get(case.name)
        selection.update(
            f"\n{case.name} {case.hash} {case.npu} {entry and entry.sha256} {selected_suite.suite.digest}".encode()
        )
        if case.batch:  # only when used, so that other runs keep the digest of earlier releases
            selection.update(f" {case.batch}".encode())
    kernels = {op: (kernel.source.text, kernel.function) for op, kernel in target.kernels.items()}
    settings = [target.device, target.backend, kernels, target.imports, target.any_soc, session.rules]
    if target.repeat > 1 or target.timed:  # only when used, so that other runs keep the digest of earlier releases
        settings += [target.repeat, target.timed]
    names = [case.name for case in cases]
    return Header(
        format=RUN_FORMAT,
        goldens=__version__,
        started=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        store=str(session.store.path),
        baseline=session.store.baseline,
        device=target.device + (":" + ",".join(map(str, target.cards))) * (target.cards != [0]),
        backend=target.backend,
        impl={op: f"{kernel.source.path}:{kernel.function}" for op, kernel in target.kernels.items()},
        environment=worker.environment,
        environment_id=digest_of(worker.environment),
        selection=selection.hexdigest()[:16],
        settings=digest_of(settings),
        shard=shard,
        planned=dict.fromkeys(target.modes, names),
        imports=target.imports,
        code=worker.code,
        lost=session.lost,
        repeat=target.repeat,
        timed=target.timed,
        unused=session.unused.problems,
        notes=session.unused.notes,
    )


def _resume(writer: RunWriter, cases: Sequence[CaseData]) -> None:
    """Continue the existing run file of ``writer``, keeping each result that need not be run again.

    A result with a missing, stale or corrupt golden is run again. In dynamic mode, the cases of one op (a *unit*) share
    one compiled function. So their results are kept only if the whole unit has results.
    """
    units: dict[str, list[str]] = defaultdict(list)
    for case in cases:
        units[case.op].append(case.name)
    is_unit_complete: dict[str, bool] = {}

    def is_reusable(result: Result, present: set[tuple[str, str]]) -> bool:
        """Return whether to keep ``result``. ``present`` has the (case, mode) of every result in the file."""
        if result.mode != "dynamic":
            return result.status not in UNCHECKED_STATUSES
        if result.op not in is_unit_complete:
            is_unit_complete[result.op] = all((name, "dynamic") in present for name in units[result.op])
        return is_unit_complete[result.op]

    writer.resume(is_reusable)
