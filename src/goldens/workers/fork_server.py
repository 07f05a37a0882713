"""``ForkServer``: the process from which a command's workers are forked, as the command sees it.

The server imports torch once, so a new worker costs only a fork. main.py is the code inside it. The standard library's
fork server does not fit: there is only one for a whole process, it cannot have its own environment variables, it uses
pickle, and it imports the user's main script again.
"""

import os
import signal
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from goldens.model.tasks import Preload, Setup
from goldens.store import cache_folders
from goldens.workers.child_process import module_command, worker_variables
from goldens.workers.process import Worker


class ForkServer(ExitStack):
    """Makes workers that all get ``setup``. Use it as a context manager, which kills them and deletes their files.

    Any thread may call its methods. Nothing is started until ``start`` or ``new_worker`` is called.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self._setup = setup
        self._preload: Preload = "compiler" if setup.backend else "torch"
        self._lock = threading.Lock()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None  # the process and the socket to it
        # Linux kills the server when the thread that started it ends, so that thread must be one that lasts.
        self._starter = self.enter_context(ThreadPoolExecutor(1))

    def start(self) -> tuple["subprocess.Popen[bytes]", socket.socket]:
        """Start the server unless it is running, without waiting for it. Return its process and the socket to it.

        Raises:
            GoldensError: If the compile cache cannot be used as the user asked.
        """
        with self._lock:
            if not self._setup.scratch:
                self._make_folders()
            if self._server is None or self._server[0].poll() is not None:
                self._server = self._starter.submit(self._start_process).result()
            return self._server

    def new_worker(self, card: int) -> Worker:
        """Ask for a worker that uses ``card``, and return it without waiting for it."""
        return Worker(*self.start(), card, self._setup.scratch)

    def stop_preloading_compiler(self) -> None:
        """Make later workers import the compiler themselves. The present workers keep running."""
        with self._lock:
            if self._preload == "compiler":
                self._preload, self._server = "torch", None

    def _make_folders(self) -> None:
        """Make the scratch folder and the compile cache, and write the setup where the server reads it."""
        scratch = self.enter_context(tempfile.TemporaryDirectory(prefix="goldens-", ignore_cleanup_errors=True))
        cache = cache_folders.choose_root(self._setup.compile_cache, scratch) if self._setup.backend else ""
        if cache:
            self.callback(cache_folders.trim, cache, cache_folders.max_bytes())
        self._setup = msgspec.structs.replace(self._setup, scratch=scratch, compile_cache=cache)
        Path(scratch, "setup").write_bytes(msgspec.msgpack.encode(self._setup))

    def _start_process(self) -> tuple["subprocess.Popen[bytes]", socket.socket]:
        scratch = self._setup.scratch
        ours, theirs = socket.socketpair()
        with theirs, open(f"{scratch}/server.log", "wb") as log:
            process = subprocess.Popen(
                module_command("goldens.workers.main", str(theirs.fileno()), f"{scratch}/setup", self._preload),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env=worker_variables(scratch) | self._setup.variables,
                start_new_session=True,
            )
        self.enter_context(ours)
        self.callback(_kill, process)
        return process, ours


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """Kill a server and any compiler that it has started, and wait for it. Linux then kills its workers."""
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()
