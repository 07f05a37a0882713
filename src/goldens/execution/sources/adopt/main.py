"""The child process of ``goldens adopt``, which ``workflows/adopt.py`` starts.

It imports torch and installs the stubs once. Then it forks a process for each test file, so that a crash or a hang in
one file does not affect the others. Each file has a numbered folder, in which its process appends cases and reports to
``ITEMS_FILE``. ``ENDED_FILE`` is created there when the file is finished.
"""

import multiprocessing
import os
import signal
import sys
import time
import warnings
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import msgspec

from goldens.execution.sources.adopt.assertions import install_assertions
from goldens.execution.sources.adopt.frameworks import install_frameworks, install_torch_npu_testing
from goldens.execution.sources.adopt.isolation import restrict_process
from goldens.execution.sources.adopt.named_dims import install_named_dims
from goldens.execution.sources.adopt.plugin_ops import install_extension_ops
from goldens.execution.sources.adopt.running import FileRun
from goldens.execution.sources.adopt.stubs import install_compile, install_torch_npu
from goldens.execution.sources.adopt.watcher import Watcher
from goldens.execution.sources.common.case_writer import CaseWriter
from goldens.model.collection import ENDED_FILE, ITEMS_FILE, AdoptRequest, Ended

# How long after the timeout a file's process is killed. The process's own timer gets this time to stop a slow test,
# so that the rest of the file can still run.
_GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.5


def _adopt_file(request: AdoptRequest, number: int, watcher: Watcher) -> None:
    """Run test file ``number`` of the request in this forked process, and then kill the process.

    The tests run in an empty current folder, and their output is discarded.
    """
    os.mkdir(scratch := os.path.join(request.folder, str(number), "current"))
    os.chdir(scratch)
    with open(os.devnull, "wb") as devnull:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(devnull.fileno(), stream.fileno())
    restrict_process(request.memory_bytes)
    FileRun(request, number, watcher).run()
    signal.raise_signal(signal.SIGKILL)  # a normal exit would wait for any threads that a test has left running


def _how_it_ended(child: BaseProcess, folder: Path, timeout: float) -> Ended | None:
    """Return how a file's process ended, or None if it is still running. Kill it if it has hung.

    A process has hung if it has written nothing to its ``folder`` for longer than the timeout. Every process that has
    exited is reported here as having died. That is harmless for one that finished: it has written its own ``Ended``
    item, and only the first such item counts.
    """
    if child.exitcode is not None:
        cause = signal.strsignal(-child.exitcode) if child.exitcode < 0 else f"status {child.exitcode}"
        return Ended("dies", f"its process ended with {cause}")
    if time.time() - (folder / ITEMS_FILE).stat().st_mtime > timeout + _GRACE_SECONDS:
        child.kill()
        child.join()
        return Ended("too slow", f"it hung for over {timeout:g} s; raise --timeout if it is only slow")
    return None


def main() -> None:
    """Run the files of an ``AdoptRequest``, at most ``jobs`` at a time. ``sys.argv[1]`` is its JSON file."""
    request = msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=AdoptRequest)
    sys.dont_write_bytecode = True  # do not write into the user's test folders
    warnings.simplefilter("ignore")
    watcher = Watcher()
    # The order matters: torch's test utilities must be imported before the stub NPU exists, so that they find none.
    for install in (
        install_assertions,
        install_frameworks,
        install_compile,
        install_torch_npu,
        install_torch_npu_testing,
        install_extension_ops,
    ):
        install(watcher)
    install_named_dims()
    watcher.draws.watch_numpy()
    waiting = list(reversed(range(len(request.files))))
    running: dict[Path, BaseProcess] = {}
    while waiting or running:
        while waiting and len(running) < request.jobs:
            folder = Path(request.folder, str(number := waiting.pop()))
            folder.mkdir()
            (folder / ITEMS_FILE).touch()
            running[folder] = multiprocessing.get_context("fork").Process(
                target=_adopt_file, args=(request, number, watcher)
            )
            running[folder].start()
        wait([child.sentinel for child in running.values()], _POLL_SECONDS)
        for folder, child in list(running.items()):
            if ended := _how_it_ended(child, folder, request.timeout):
                CaseWriter(str(folder)).add(ended)
                (folder / ENDED_FILE).touch()
                del running[folder]
