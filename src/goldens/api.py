"""The Python API. Each function raises GoldensError where its command would exit 2 without a result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from goldens.engine import options
from goldens.engine.progress import SILENT, Progress
from goldens.errors import GoldensError
from goldens.model.tasks import Setup
from goldens.store.store import PathLike, Store
from goldens.suites.selection import Selection

if TYPE_CHECKING:
    from goldens.arrays.content import Array
    from goldens.model.changes import Diff
    from goldens.runs.reading import Paths, Run
    from goldens.workflows.record import Recording


def record(
    select: str | Sequence[str] = (),
    *,
    store: PathLike | None = None,
    baseline: str | None = None,
    tags: str | Sequence[str] = (),
    refresh: bool = False,
    accept: bool = False,
    check: bool = False,
    imports: str | Sequence[str] = (),
    timeout: float = options.RECORD_TIMEOUT,
    jobs: int | None = None,
    ray: str | None = None,
    progress: Progress = SILENT,
) -> Recording:
    """Compute the selected cases' missing goldens on this machine's CPU, as `goldens record` does."""
    from goldens.workers.opening import open_pool
    from goldens.workflows.record import StoreUpdate

    options.check_jobs(jobs)
    if accept and check:
        raise GoldensError("--check writes nothing, so it cannot --accept; drop one of them")
    opened = Store(store, baseline)
    pool = open_pool(Setup(imports=options.as_tuple(imports)), options.check_timeout(timeout), ray=ray)
    return StoreUpdate(opened, pool, refresh, accept, check, progress).record(Selection(select, tags), jobs)


def replay(
    select: str | Sequence[str] = (),
    *,
    store: PathLike | None = None,
    baseline: str | None = None,
    tags: str | Sequence[str] = (),
    device: str = "npu",
    modes: str | Sequence[str] = ("eager", "compiled"),
    backend: str = "inductor",
    out: PathLike | None = None,
    impl: Mapping[str, str] | None = None,
    imports: str | Sequence[str] = (),
    allow_code: bool = False,
    any_soc: bool = False,
    timeout: float = options.REPLAY_TIMEOUT,
    jobs: int | None = None,
    shard: str = "1/1",
    resume: bool = False,
    compile_cache: PathLike | None = None,
    keep_outputs: int = options.KEEP_MEGABYTES,
    ray: str | None = None,
    repeat: int = 1,
    time: bool = False,
    progress: Progress = SILENT,
) -> Run:
    """Run the selected cases on a device and judge them, as `goldens replay` does. `impl` maps ops to FILE.py:NAME."""
    from goldens.engine.session import Session
    from goldens.engine.sharding import parse_shard
    from goldens.workflows import replay as workflow

    options.check_jobs(jobs)
    target = options.make_target(
        device, modes, backend, impl, imports, allow_code, any_soc, timeout, compile_cache, repeat, time
    )
    if ray is not None and ":" in device:
        raise GoldensError(f"Ray chooses the cards, so write --device {target.device}")
    if time and (ray is None or target.device == "cpu"):  # Ray gives each worker a card of its own
        jobs = len(target.cards)
    session = Session(Store(store, baseline), target, min(max(keep_outputs, 0), 1 << 40) << 20, ray)
    path = None if out is None else Path(out)
    return workflow.replay(session, Selection(select, tags), path, parse_shard(shard), resume, jobs, progress)


def diff(
    old: Paths, new: Paths, *, store: PathLike | None = None, baseline: str | None = None, fail_slower: bool = False
) -> Diff:
    """Compare two stores, `STORE@BASELINE`s or bundles, or two runs (each a file, or a list of its shards)."""
    from goldens.workflows import diff as workflow

    return workflow.diff(old, new, store, baseline, fail_slower)


def load(case: str, *, store: PathLike | None = None, baseline: str | None = None) -> dict[str, Array]:
    """A golden's tensors as NumPy arrays: `output`, `output[1]`, `grad(args[0])`, and inputs as the call found them.

    An input that the call writes is there a second time, as `after(args[0])`.
    """
    from goldens.engine.loading import load_tensors

    return load_tensors(Store(store, baseline), case)
