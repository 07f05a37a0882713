"""`goldens capture`: makes a suite from the calls that a user's script makes.

A child process (execution/sources/capture/) runs the script on the CPU. It logs the cases that it finds, as *collected
items*, in a temporary folder. This module starts that process, checks its cases, and writes the suite.
"""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from goldens.engine import options
from goldens.engine.collecting import Collection, kept_items, new_suite_path, read_items, start_source, store_collected
from goldens.engine.progress import Progress
from goldens.errors import GoldensError
from goldens.model.collection import ITEMS_FILE, CaptureRequest, Found, LeftOut, TooLarge, Withdrawn
from goldens.model.coverage import WORK_FILE, Work
from goldens.model.tasks import Blob, CheckTask, Died, DryRunResult, Refused, Setup
from goldens.report.coverage import describe_coverage
from goldens.store.store import Store, input_file
from goldens.store.writer import Writer
from goldens.suites.toml_suite import read_toml_suite
from goldens.workers.clients import WorkerClient

_MEGABYTE = 2**20
_MAX_MEGABYTES = 1e12  # in effect, no limit


def capture(
    store: Store,
    suite: str,
    force: bool,
    script: Sequence[str],
    level: str,
    ops: list[str],
    modules: list[str],
    limit: int | None,
    max_stored: float | None,
    max_size: float,
    progress: Progress,
) -> Collection:
    """Run ``script``, and write its calls as the new ``suite`` of ``store``.

    Args:
        store: The store to write into.
        suite: The name of the suite.
        force: Allow an existing suite to be replaced.
        script: What would follow `python` on a command line: a file, or "-m" and a module, then its arguments.
        level: "op" makes cases from calls of ops, and "module" from calls of ``torch.nn.Module`` objects.
        ops: Patterns for the ops to keep. An empty list keeps all.
        modules: Patterns for the paths of the modules to keep. An empty list keeps all.
        limit: The most calls to keep for each op or module, or None for the level's default.
        max_stored: The size in megabytes of the largest tensor that keeps its real values, or None for the default.
        max_size: The most megabytes that all the cases' inputs and results may take.
        progress: Receives progress updates.

    Returns:
        What was written and left out. The last note says how much of the script's work the cases cover. If the script
        fails, its calls until then are kept, and ``exit_code`` is 1.

    Raises:
        GoldensError: An argument is invalid, the capture is above ``max_size``, or the script failed and an existing
            suite would have been replaced.
    """
    program = _script_name(script)
    limit = options.CAPTURE_LIMITS[level] if limit is None else limit
    if max_stored is None:
        max_stored = options.CAPTURE_STORED_MEGABYTES if level == "op" else _MAX_MEGABYTES
    if limit < 1 or not all(0 <= size <= _MAX_MEGABYTES for size in (max_stored, max_size)):
        raise GoldensError("--limit must be at least 1, and --max-stored and --max-size sizes in megabytes")
    with Writer(store) as writer, tempfile.TemporaryDirectory(prefix="goldens-") as folder_name:
        collected, folder = Collection(new_suite_path(store, suite, force)), Path(folder_name)
        sizes = int(max_stored * _MEGABYTE), int(max_size * _MEGABYTE)
        status = _run_script(CaptureRequest(folder_name, suite, list(script), level, ops, modules, limit, *sizes))
        if status and collected.file.exists():
            raise GoldensError(
                f"{program} failed with status {status}, so {collected.file} stays as it was; "
                "fix the script, or name a new suite to keep the calls that it makes until then"
            )
        if status:
            collected.exit_code = 1
            collected.problems.append(f"{program} failed with status {status}; its calls until then are kept")
        _check_size(folder, max_size)
        if level == "module":
            _withdraw_unrecordable(folder, suite, progress)
        store_collected(
            writer, collected, [folder], f"Captured from {Path(program).name}", keeps_repeats=level == "module"
        )
        collected.notes.append(_coverage(folder))
    return collected


def _script_name(script: Sequence[str]) -> str:
    """Return the file or module that ``script`` runs. Raise ``GoldensError`` if it names none, or a missing file."""
    if len(script) > 1 and script[0] == "-m":
        return script[1]
    if not script or not os.path.isfile(script[0]):
        cause = script[0] + " is not a file" if script and script[0] != "-m" else "no script was given"
        raise GoldensError(f"{cause}; end with -- SCRIPT.py [ARGS], or with -- -m MODULE [ARGS]")
    return script[0]


def _run_script(request: CaptureRequest) -> int:
    """Run the user's script in a child process, and return its exit status. Ctrl-C stops only the script."""
    with start_source("goldens.execution.sources.capture.main", request) as child:
        try:
            child.wait()
        except KeyboardInterrupt:  # the script gets the Ctrl-C too; keep the calls that it has made so far
            with suppress(subprocess.TimeoutExpired):
                child.wait(2)
            child.kill()
    return child.returncode


def _coverage(folder: Path) -> str:
    """Return the account of the script's work that the cases in ``folder`` cover, and of the rest."""
    try:
        work = msgspec.json.decode((folder / WORK_FILE).read_bytes(), type=list[Work])
    except (FileNotFoundError, msgspec.DecodeError):
        return "the script ended abruptly, so it is not known how much of its work the cases cover"
    return describe_coverage(work, {item.name for item in kept_items(folder) if isinstance(item, Found)})


def _check_size(folder: Path, max_size: float) -> None:
    """Raise ``GoldensError`` if the child process logged in ``folder`` that the capture is above ``max_size``."""
    if too_large := [item for item in read_items(folder) if isinstance(item, TooLarge)]:
        largest = ", ".join(f"{name} ({size / _MEGABYTE:,.1f} MB)" for name, size in too_large[-1].largest)
        raise GoldensError(
            f"the capture's inputs and results would take {too_large[-1].size / _MEGABYTE:,.1f} MB, above the "
            f"{max_size:,g} MB of --max-size, so nothing was written; the largest are {largest}; "
            "narrow it with --module PATH, --op NAME or a lower --limit, or raise --max-size"
        )


def _withdraw_unrecordable(folder: Path, suite: str, progress: Progress) -> None:
    """Try each case in ``folder`` in a worker, and mark those that `record` would refuse as withdrawn and left out.

    A module's case is a program of many calls. Only running the whole program can show that its result is
    uninitialised, or that it has more than one correct result.
    """
    cases = [item for item in kept_items(folder) if isinstance(item, Found)]
    progress.begin("checking", len(cases))
    items = list(read_items(folder))  # this drops the incomplete last line that a killed script may leave
    with WorkerClient(Setup(), options.RECORD_TIMEOUT) as client:
        for found in cases:
            (case,) = read_toml_suite(suite, found.table, found.name)
            inputs = {digest: Blob(input_file(digest), path=str(folder / f"{digest}.h5")) for digest in found.inputs}
            answer = client.ask(CheckTask(case, inputs, None))
            dry_run = (
                DryRunResult("cannot be recorded", answer.message) if isinstance(answer, (Died, Refused)) else answer
            )
            if isinstance(dry_run, DryRunResult) and dry_run.kind:
                first_clause = dry_run.reason.partition("\n")[0].partition("; ")[0]
                left_out = LeftOut(dry_run.kind, found.op, found.name, first_clause)
                items += [Withdrawn(found.name), left_out]
            progress.advance()
    (folder / ITEMS_FILE).write_bytes(msgspec.json.Encoder().encode_lines(items))
