"""The Python API: ``record``, ``replay``, ``diff`` and ``load``. Use them as ``goldens.record`` and so on.

The commands call these same functions. Ops run in worker processes, so the caller never imports torch and needs no
``__main__`` guard. Each function raises ``GoldensError`` where its command would exit 2 without a result. A wrong
result raises nothing: read the ``exit_code`` of the returned object.

Terms:

* A *case* is a named call of an op, and a *suite* is a file of cases.
* A *golden* is the recorded result of a case, with its *budget*: the error that a correct kernel may have.
* A *store* is the folder that holds suites and goldens. A *bundle* is a store packed into one read-only file.
* A *baseline* is a named set of goldens in a store, for example one for each version of torch.
* A *run* is the results of one replay, kept in a *run file*.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from goldens.engine import options
from goldens.engine.progress import SILENT, Progress
from goldens.errors import GoldensError
from goldens.store.store import PathLike, Store
from goldens.suites.selection import Selection

if TYPE_CHECKING:
    from goldens.arrays.content import Array
    from goldens.engine.recording import Recording
    from goldens.model.changes import Diff
    from goldens.runs.reading import Paths, Run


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
    """Compute the missing and stale goldens of the selected cases on the CPU, as `goldens record` does.

    Args:
        select: Suite names, case names (``*`` is a wildcard) or prefixes of case hashes. The default is every suite.
        store: The store's folder. The default is ``$GOLDENS_STORE``, or else ``./golden_store``.
        baseline: The baseline to record into. The default is ``main``.
        tags: Take only the cases that have at least one of these tags.
        refresh: Also recompute the goldens that are up to date, and compare the new results with them.
        accept: Replace a golden even if the new result is outside its budget. Without this, the old golden is kept and
            the change is reported.
        check: Write nothing. Only report the goldens that are missing or stale, and with ``refresh`` those that
            changed.
        imports: Modules or ``.py`` files that each worker imports first, such as a library of custom ops.
        timeout: The time limit for each case, in seconds.
        jobs: The number of worker processes. The default is as many as the cores and memory allow.
        ray: The address of a Ray cluster to run on. An empty string uses ``$RAY_ADDRESS``, or else starts a local
            cluster. With None, Ray is not used.
        progress: Receives progress updates. It is for the command line, and its type is private.

    Returns:
        A ``Recording``, with ``counts`` by outcome, ``changes``, and the lists of messages ``pending``, ``problems``
        and ``notes``. Its ``exit_code`` is 2 if something could not be recorded. Otherwise it is 1 if a change was not
        accepted or ``check`` found work to do, and else 0.

    Raises:
        GoldensError: An argument is invalid, the store cannot be used, or the selection matches nothing.
    """
    from goldens.workflows import record as workflow

    return workflow.record(
        Store(store, baseline),
        Selection(select, tags),
        refresh=refresh,
        accept=accept,
        check=check,
        imports=imports,
        timeout=timeout,
        jobs=jobs,
        ray=ray,
        progress=progress,
    )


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
    dump: PathLike | None = None,
    progress: Progress = SILENT,
) -> Run:
    """Run the selected cases on a device and judge each result against its golden, as `goldens replay` does.

    The results go to a run file. No reference is computed, and nothing is written into the store.

    Args:
        select: Suite names, case names (``*`` is a wildcard) or prefixes of case hashes. The default is every suite.
        store: A store's folder, or a bundle. The default is ``$GOLDENS_STORE``, or else ``./golden_store``.
        baseline: The baseline to judge against. The default is ``main``, or for a bundle the baseline that was packed.
        tags: Take only the cases that have at least one of these tags.
        device: ``"npu"``, ``"cuda"``, ``"cpu"``, or a device that another package adds. Choose cards as in
            ``"npu:0,1"``.
        modes: Any of ``"eager"``, ``"compiled"`` (static shapes) and ``"dynamic"`` (one compilation with dynamic shapes
            for all the cases of an op). Give a sequence, or one string with commas.
        backend: The ``torch.compile`` backend for the two compiled modes.
        out: The run file to write. The default is a new file in ``goldens-runs/``.
        impl: Your own kernels, to run in place of ops: for example ``{"torch.sum": "my_kernels.py:row_sum"}``.
        imports: Modules or ``.py`` files that each worker imports first, such as a library of custom ops.
        allow_code: Allow the Python code in a bundle to run. Use it only for a bundle that you trust.
        any_soc: Also run the cases that are marked for other chips, which are otherwise skipped.
        timeout: The time limit for each case, in seconds.
        jobs: The number of worker processes. The default is as many as the cores, cards and memory allow.
        shard: ``"I/N"`` splits the cases into N parts of about equal cost, and runs part I (from 1).
        resume: Continue the interrupted run in ``out``, or else the latest run in ``goldens-runs/``.
        compile_cache: A folder that keeps compiled code between runs, or ``"off"`` to keep none. The default is
            ``$GOLDENS_COMPILE_CACHE``, or else ``~/.cache/goldens``.
        keep_outputs: The most megabytes of failing outputs to save beside the run file.
        ray: The address of a Ray cluster to run on. An empty string uses ``$RAY_ADDRESS``, or else starts a local
            cluster. With None, Ray is not used.
        repeat: How many times to make and judge each call. Repeating finds races and reads of unwritten memory.
        time: Also time each call that passes. There is then one worker for each card.
        dump: A folder that msprobe wrote. Its results are judged, and no op runs. The cases must have been captured
            from that dump. ``device`` and ``jobs`` are not used.
        progress: Receives progress updates. It is for the command line, and its type is private.

    Returns:
        A ``Run``, with ``counts`` by mode and status, ``paths``, ``header`` and ``incidents`` (crashes that belong to
        no single case). Its method ``results()`` reads the results from the run file, one by one. Its ``exit_code`` is
        0 if all was checked and right, 1 if something was wrong, and 2 if something could not be checked.

    Raises:
        GoldensError: An argument is invalid, the store or the device cannot be used, or the selection matches nothing.
    """
    from goldens.engine.session import Session
    from goldens.engine.sharding import parse_shard
    from goldens.workflows import replay as workflow

    options.check_jobs(jobs)
    target = options.make_target(
        device, modes, backend, impl, imports, allow_code, any_soc, timeout, compile_cache, repeat, time
    )
    if dump is not None:
        options.check_dump_options(target, shard, resume, ray)
        target = options.make_target("cpu", "eager")
    if ray is not None and ":" in device:
        raise GoldensError(f"Ray chooses the cards, so write --device {target.device}")
    if time and (ray is None or target.device == "cpu"):  # Ray gives each worker a card of its own
        jobs = len(target.cards)
    opened_store = Store(store, baseline)
    keep_bytes = min(max(keep_outputs, 0), 1 << 40) << 20  # megabytes to bytes, limited to fit in 64 bits
    session = Session(opened_store, target, keep_bytes, ray)
    path = None if out is None else Path(out)
    if dump is not None:
        return workflow.replay_dump(session, Selection(select, tags), Path(dump), path, progress)
    return workflow.replay(session, Selection(select, tags), path, parse_shard(shard), resume, jobs, progress)


def diff(
    old: Paths, new: Paths, *, store: PathLike | None = None, baseline: str | None = None, fail_slower: bool = False
) -> Diff:
    """Compare two baselines or two runs, case by case, as `goldens diff` does.

    Args:
        old: The earlier side. For a baseline, give a store, ``"STORE@BASELINE"`` or a bundle. For a run, give a run
            file, a folder of its shards, or a list of its shards.
        new: The later side, of the same kind as ``old``.
        store: The store for a side that is written as ``"@BASELINE"``.
        baseline: The baseline for a side that names a store and no baseline.
        fail_slower: For two timed runs: make ``exit_code`` 1 if a call became slower, and 2 if no times can be
            compared.

    Returns:
        A ``Diff``, with ``changes`` (one for each case, or for runs each case and mode) and ``counts`` by kind of
        change. Its ``exit_code`` is 1 if a change is a failure, such as a changed golden or a regression, and 2 if the
        new run could not check something. Otherwise it is 0. docs/upgrading.md lists the kinds of change.

    Raises:
        GoldensError: A side cannot be read, a run is incomplete, or one side is a baseline and the other a run.
    """
    from goldens.workflows import diff as workflow

    return workflow.diff(old, new, store, baseline, fail_slower)


def load(case: str, *, store: PathLike | None = None, baseline: str | None = None) -> dict[str, Array]:
    """Return the inputs and the recorded results of one case, as NumPy arrays.

    Args:
        case: The case's name, or a prefix of its hash.
        store: A store's folder, or a bundle. The default is ``$GOLDENS_STORE``, or else ``./golden_store``.
        baseline: The baseline to read. The default is ``main``, or for a bundle the baseline that was packed.

    Returns:
        The arrays by name. Results have names such as ``output``, ``output[1]`` and ``grad(args[0])``. Inputs have
        names such as ``args[0]``, and hold their values from before the call. An input that the call writes to is there
        a second time, with its final values, as ``after(args[0])``. bfloat16 and float8 arrays use the dtypes of
        ``ml_dtypes``. A float4_e2m1fn_x2 array holds its packed bytes, as uint8.

    Raises:
        GoldensError: ``case`` does not select exactly one call, or its golden is missing, stale or damaged.
    """
    from goldens.engine.loading import load_tensors

    return load_tensors(Store(store, baseline), case)
