"""`goldens adopt`: makes a suite from test files that were written for torch_npu, or for a plugin of it.

A child process (execution/sources/adopt/) runs the tests on the CPU, and turns the calls that they would send to the
NPU into cases. It logs each file's cases in a temporary folder. This module starts that process, waits for it, and
writes the suite. A file's *label* is the short name with which the names of its cases start.
"""

import os
import re
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from goldens.engine.adopted_tests import MISSING_PACKAGE, AdoptedTest, summarize_tests
from goldens.engine.collecting import Collection, new_suite_path, read_items, store_collected
from goldens.engine.options import check_jobs, check_timeout
from goldens.engine.progress import Progress
from goldens.errors import GoldensError
from goldens.model.collection import ENDED_FILE, AdoptRequest
from goldens.model.tasks import Setup
from goldens.store.store import Store
from goldens.store.writer import Writer
from goldens.suites.catalog import load_suite, suite_files
from goldens.workers import capacity
from goldens.workers.child_process import module_command, worker_variables

_TEST_FILE_PATTERNS = ("test_*.py", "*_test.py")
_MIN_BYTES_PER_FILE = 4 << 30
_SHARE_OF_FREE_MEMORY = 0.5  # for all test files together, so that the machine keeps enough memory to work
_POLL_SECONDS = 0.2
_STUBS_IN_HEADING = ", with stubs for "  # the first line of a suite lists the packages that could not be imported
# The kinds of reason that mean that a test did not run to its end.
_UNFINISHED_KINDS = ("cannot be loaded", "stops early", "not reached", "too slow", "too large", "dies", MISSING_PACKAGE)


def adopt(
    store: Store,
    suite: str,
    force: bool,
    paths: Sequence[str],
    jobs: int | None,
    timeout: float,
    limit: int,
    progress: Progress,
) -> tuple[Collection, list[AdoptedTest]]:
    """Run the test files in ``paths``, and write their cases as the new ``suite`` of ``store``.

    ``paths`` are files, or folders to search. ``force`` allows an existing suite to be replaced. ``jobs`` is the number
    of files that run at once, and ``timeout`` is the time limit for each test in seconds. ``limit`` is the most
    parameter sets to run for one pytest test.

    Returns:
        What was written, and a summary of each test. If there are no cases, no suite is written.

    Raises:
        GoldensError: An argument is invalid, the child process failed, or replacing the suite would lose the cases of a
            test that did not finish.
    """
    check_jobs(jobs)
    if limit < 1:
        raise GoldensError(f"--limit must be at least 1, not {limit}")
    files = _test_files(paths)
    jobs = min(len(files), jobs or capacity.default_jobs(Setup(), 1, _MIN_BYTES_PER_FILE))
    bytes_per_file = max(_MIN_BYTES_PER_FILE, int(_SHARE_OF_FREE_MEMORY * capacity.free_memory()) // jobs)
    with Writer(store) as writer, tempfile.TemporaryDirectory(prefix="goldens-") as folder:
        collected = Collection(new_suite_path(store, suite, force))
        labelled_files = list(zip(map(os.path.abspath, files), _labels(files)))
        request = AdoptRequest(
            folder, suite, labelled_files, jobs, check_timeout(timeout), bytes_per_file, limit, os.getcwd()
        )
        folders = [Path(folder, str(number)) for number in range(len(files))]
        _run_test_files(request, folders, progress)
        tests = [
            test
            for file, file_folder in zip(files, folders)
            for test in summarize_tests(str(file), read_items(file_folder))
        ]
        if collected.file.exists():
            _check_nothing_is_lost(store, suite, dict(zip(_labels(files), folders)))
        stubs = " ".join(sorted({name for test in tests for name in test.stubs}))
        origin = f"Adopted from {len(files):,} test files" + f"{_STUBS_IN_HEADING}{stubs}" * bool(stubs)
        store_collected(writer, collected, folders, origin, keeps_repeats=True)
    return collected, tests


def _check_nothing_is_lost(store: Store, suite: str, folders: Mapping[str, Path]) -> None:
    """Raise if a test gives fewer cases than the existing ``suite`` has for it, and did not run to its end.

    Also raise if a test that has cases there now needs a stub for a package which could be imported before.

    ``folders`` has the temporary folder of each test file, by the file's label.
    """
    try:
        cases = load_suite(store, suite, suite_files(store)[suite]).cases
    except GoldensError:
        return  # the file is damaged
    heading = (store.files.read(suite_files(store)[suite]) or b"").partition(b"\n")[0].decode(errors="replace")
    old_stubs = set(re.findall(r"\w+", heading.partition(_STUBS_IN_HEADING)[2]))
    # A case's name is SUITE/FILE::TEST.SUFFIX. Count the existing cases of each test, and then of each whole file.
    old_counts = Counter(case.name.partition("/")[2].rpartition(".")[0] for case in cases)
    old_counts.update(test.partition("::")[0] for test in list(old_counts.elements()))
    for label, folder in folders.items():
        for summary in summarize_tests(label, read_items(folder)):
            reasons = [f"{kind}: {reason}" for kind, reason in summary.reasons() if kind in _UNFINISHED_KINDS]
            reasons = reasons if summary.cases < old_counts[summary.test] else []
            reasons += [f"{name}: {reason}" for name, reason in summary.stubs.items() if name not in old_stubs]
            if reasons and old_counts[summary.test]:
                raise GoldensError(
                    f"{summary.test} would lose cases ({reasons[0]}), so the suite {suite} stays as it was; "
                    "fix that, leave the file out, or name a new suite"
                )


def _test_files(paths: Sequence[str]) -> list[Path]:
    """Return the files in ``paths``, and the test files under its folders, each once. Raise if a path gives none."""
    files: dict[Path, Path] = {}
    for path in map(Path, paths):
        if not path.exists():
            raise GoldensError(f"{path} does not exist; name test files, or folders of them")
        found = sorted(match for pattern in _TEST_FILE_PATTERNS for match in path.rglob(pattern) if match.is_file())
        if path.is_dir() and not found:
            raise GoldensError(
                f"{path} holds no file named {' or '.join(_TEST_FILE_PATTERNS)}; name the files themselves"
            )
        for file in found if path.is_dir() else [path]:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _labels(files: Sequence[Path]) -> list[str]:
    """Return each file's label: its name, with as many parent folders as are needed to make it unique."""
    all_parts = [Path(os.path.abspath(file)).parts for file in files]
    endings = Counter(path_parts[-length:] for path_parts in all_parts for length in range(1, len(path_parts) + 1))
    shortest = (
        next(path_parts[-length:] for length in range(1, len(path_parts) + 1) if endings[path_parts[-length:]] == 1)
        for path_parts in all_parts
    )
    return ["".join(filter(str.isprintable, "/".join(ending))) for ending in shortest]


def _run_test_files(request: AdoptRequest, folders: Sequence[Path], progress: Progress) -> None:
    """Run the child process until each of ``folders`` is marked as ended, then kill it and all its children.

    Raises ``GoldensError`` if the process exits before that.
    """
    (request_file := Path(request.folder, "order.json")).write_bytes(msgspec.json.encode(request))
    command = module_command("goldens.execution.sources.adopt.main", str(request_file))
    variables = {**worker_variables(request.folder), "PYTHONHASHSEED": "0", "CUDA_VISIBLE_DEVICES": ""}
    progress.begin("adopting files", len(folders))
    waiting = list(folders)
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, env=variables, start_new_session=True) as child:
        try:
            while waiting and child.poll() is None:
                time.sleep(_POLL_SECONDS)
                for folder in [candidate for candidate in waiting if (candidate / ENDED_FILE).exists()]:
                    waiting.remove(folder)
                    progress.advance()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    if not all((folder / ENDED_FILE).exists() for folder in waiting):
        raise GoldensError(
            f"the process that runs the files ended with status {child.returncode}; see its output above"
        )
