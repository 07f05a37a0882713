"""A whole replay, from a selection to a run file."""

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
from goldens.model.results import FINE, RUN_FORMAT, UNCHECKED, Header, Incident, Result
from goldens.model.tasks import Ready
from goldens.runs import writing
from goldens.runs.reading import Run
from goldens.runs.writing import RunWriter, digest_of
from goldens.store.writer import claiming
from goldens.suites.selection import Selection
from goldens.version import __version__

_COPIES_OF_INPUTS = 3  # as generated, on the device, and read back


def replay(
    session: Session,
    selection: Selection,
    out: Path | None,
    shard: tuple[int, int],
    resume: bool,
    jobs: int | None,
    progress: Progress,
) -> Run:
    path, modes = out or writing.default_path(shard, resume), session.target.modes
    writing.check_target(path)
    resumes = resume and path.exists() and path.stat().st_size > 0
    with session.pool as pool, ExitStack() as stack:
        if resumes:
            pool.setup = replace(pool.setup, earlier_code=writing.code_of(path))
        pool.warm_up(jobs)
        selected = session.plan(selection)
        cases = take_shard(selected, modes, shard)
        jobs = max(jobs or pool.default_jobs(_COPIES_OF_INPUTS * max(it.input_bytes for it in cases)), len(pool.cards))
        writer = RunWriter(path, _header(session, selected, cases, shard, pool.await_ready()), pool.setup.keep_bytes)
        stack.enter_context(claiming(path))
        if resumes:
            _resume(writer, cases)
        else:
            writer.begin()
        left = {mode: [case for case in cases if (case.name, mode) not in writer.done] for mode in modes}
        progress.begin("replaying", sum(map(len, left.values())))
        work = ((mode, batch) for mode in modes for batch in session.batches(left[mode], mode, jobs))
        with writer.appending():
            for event in session.run(work, jobs):
                if isinstance(event, Incident):
                    writer.add(event)
                    continue
                writer.add_result(*event)
                progress.advance()
                if event.result.status not in (*FINE, *UNCHECKED):
                    progress.say(f"{event.result.status}: {event.result.case} ({event.result.mode})")
            for incident in pool.finish():
                writer.add(incident)
        session.suites.clear()
        return Run(path)


def _header(
    session: Session, selected: Sequence[CaseData], cases: Sequence[CaseData], shard: tuple[int, int], worker: Ready
) -> Header:
    target = session.target
    selection = hashlib.sha256(",".join(target.modes).encode())
    for case in selected:
        picked = session.suites[case.suite]
        entry = picked.entries.get(case.name)
        selection.update(
            f"\n{case.name} {case.hash} {case.npu} {entry and entry.sha256} {picked.suite.digest}".encode()
        )
    kernels = {op: (kernel.source.text, kernel.function) for op, kernel in target.kernels.items()}
    settings = [target.device, target.backend, kernels, target.imports, target.any_soc, session.rules]
    if target.repeat > 1 or target.timed:  # or else the digest stays what earlier releases gave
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
    units: dict[str, list[str]] = defaultdict(list)
    for case in cases:
        units[case.op].append(case.name)
    whole: dict[str, bool] = {}

    def is_reusable(result: Result, present: set[tuple[str, str]]) -> bool:
        """Half a dynamic unit is not, since its later cases need the function that its earlier ones compiled."""
        if result.mode != "dynamic":
            return result.status not in UNCHECKED
        if result.op not in whole:
            whole[result.op] = all((name, "dynamic") in present for name in units[result.op])
        return whole[result.op]

    writer.resume(is_reusable)
