"""One worker process, seen from its parent."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from goldens.errors import GoldensError
from goldens.model.tasks import Answer, Calling, Died, Preparing, Ready, Refused, Setup, Task
from goldens.workers.channel import Channel

START_SECONDS = 900.0  # for importing torch and loading a compiler, which no case pays for
_LOG_TAIL_BYTES = 3000
_NO_THREAD_CACHE = "glibc.malloc.tcache_count=0"  # cached blocks escape poisoning
# The first touch of a large tensor's pages costs more than most kernels, and far less with huge ones.
_QUICK_HEAP = ("glibc.malloc.hugetlb=1", f"glibc.malloc.top_pad={16 << 20}")
_decoder = msgspec.msgpack.Decoder(Answer | Ready | Preparing | Calling)


def module_command(module: str, *arguments: str) -> list[str]:
    """Run a module's `main` in a process that ends with this one.

    The current folder is not on its path, since that may be a checkout of torch.
    """
    root = str(Path(__file__).parents[2])
    statements = [
        f"import sys; sys.path[:] = [*filter(None, sys.path), {root!r}]",
        f"from goldens.workers.lifetime import die_with; die_with({os.getpid()})",
        f"from {module} import main; main()",
    ]
    return [sys.executable, "-u", "-c", "; ".join(statements), *arguments]


def torch_variables() -> dict[str, str]:
    """Where torch_npu is installed and CANN is not, torch imports only if it leaves back ends alone."""
    return {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}


def worker_variables(scratch: str) -> dict[str, str]:
    tunables = [*_QUICK_HEAP, os.environ.get("GLIBC_TUNABLES"), _NO_THREAD_CACHE]  # the last setting of each wins
    return {
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        **torch_variables(),
        **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
        "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor",
        "TRITON_CACHE_DIR": f"{scratch}/triton",
        "GLIBC_TUNABLES": ":".join(filter(None, tunables)),
    }


class Worker:
    """Linux kills it when the thread that made it ends, so that none is ever left behind."""

    def __init__(self, setup: Setup, scratch: str) -> None:
        ours, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                module_command("goldens.workers.main", str(theirs.fileno())),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=worker_variables(scratch) | setup.variables,
                start_new_session=True,
            )
        self._channel = Channel(ours)
        threading.Thread(target=self._hang_up_at_death, daemon=True).start()
        self.send(msgspec.structs.replace(setup, scratch=scratch))

    def _hang_up_at_death(self) -> None:
        """The socket alone would not tell, since a child that the worker forked may hold it open."""
        with suppress(OSError):
            os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
            self._channel.connection.shutdown(socket.SHUT_RDWR)  # what it sent can still be read

    def await_ready(self) -> Ready:
        answer = self.receive(START_SECONDS)
        if isinstance(answer, Ready):
            return answer
        self.stop()
        if isinstance(answer, Died):
            raise GoldensError(
                f"a worker could not start: {answer.message}; check that torch imports\n{answer.log}".strip()
            )
        assert isinstance(answer, Refused)
        raise GoldensError(answer.message)

    def send(self, message: Setup | Sequence[Task]) -> None:
        self._channel.connection.settimeout(START_SECONDS)
        with suppress(OSError):  # a death shows in the answer
            self._channel.send(message)

    def receive(self, seconds: float) -> Answer | Ready:
        allowed = seconds
        last_call = Calling()
        while True:
            try:
                self._channel.connection.settimeout(allowed)
                message = self._channel.receive(_decoder)
            except TimeoutError:
                self.kill()
                why = f"no answer after {allowed:g} s; raise --timeout if it is only slow"
                return Died("timeout", why, self._tail(), last_call)
            except (EOFError, OSError, MemoryError, OverflowError, msgspec.DecodeError):
                return Died(
                    "crash", f"the worker {self._await_end() or 'exited with status 0'}", self._tail(), last_call
                )
            if isinstance(message, Calling):
                last_call, allowed = message, seconds
            elif isinstance(message, Preparing):
                allowed = seconds if message.finished else max(seconds, START_SECONDS)
            else:
                return message

    def finish(self) -> Died | None:
        """Let the worker leave by itself. One whose memory was corrupted may not manage."""
        with suppress(OSError):
            self._channel.connection.shutdown(socket.SHUT_WR)
        ending = self._await_end()
        died = Died("crash", f"the worker {ending}", self._tail()) if ending else None
        self.stop()
        return died

    def kill(self) -> None:
        """Safe from any thread. Takes the compilers that the worker started with it."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def stop(self) -> None:
        self.kill()
        self._process.wait()
        self._channel.close()
        self._log.close()

    def _await_end(self) -> str:
        with suppress(OSError, MemoryError, ValueError):
            self._channel.connection.settimeout(10)
            while self._channel.connection.recv(1 << 16):
                pass
        self.kill()  # a process that is already leaving keeps its own status
        status = self._process.wait()
        if status >= 0:
            return f"exited with status {status}" if status else ""
        hint = " (out of memory? try a lower -j)" if status == -signal.SIGKILL else ""
        return f"died of {signal.Signals(-status).name if -status in set(signal.Signals) else -status}{hint}"

    def _tail(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        text = os.pread(self._log.fileno(), 1 << 16, max(0, size - (1 << 16))).decode(errors="replace")
        return text.partition("\nExtension modules:")[0][-_LOG_TAIL_BYTES:]
