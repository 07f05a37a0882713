"""``Worker``: one worker process as the command sees it, with its start-up, deadlines and exit."""

import os
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from goldens.errors import GoldensError
from goldens.model.frames import with_short_stacks
from goldens.model.tasks import Answer, Calling, Died, Preparing, Ready, Refused, Task
from goldens.workers.channel import CARD, Channel

START_SECONDS = 900.0  # the time limit for importing torch or loading a compiler, separate from a case's limit
_LOG_TAIL_BYTES = 3000
_decoder = msgspec.msgpack.Decoder(Answer | Ready | Preparing | Calling)


class Worker:
    """A process that runs tasks, and the connection to it.

    It is a child of the fork server. Linux kills it when the server ends, so no worker is ever left behind.
    """

    def __init__(self, server: "subprocess.Popen[bytes]", requests: socket.socket, card: int, scratch: str) -> None:
        """Ask the fork ``server``, through ``requests``, for a worker on ``card``. This does not wait for it.

        The worker's log goes in ``scratch``, where the server's log is too.
        """
        ours, theirs = socket.socketpair()
        self._reports, their_reports = socket.socketpair()  # carries the worker's pid, and then its exit status
        self._log = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        self._channel = Channel(ours)
        self._pid = self._status = 0
        self._is_killed = self._is_given_up = False
        self._has_ended = threading.Event()
        with theirs, their_reports, suppress(ConnectionError):  # if the server has died, `_watch` reports that
            socket.send_fds(requests, [CARD.pack(card)], [theirs.fileno(), their_reports.fileno(), self._log.fileno()])
        threading.Thread(target=self._watch, args=(server, Path(scratch, "server.log")), daemon=True).start()

    def _watch(self, server: "subprocess.Popen[bytes]", server_log: Path) -> None:
        """Wait for the process to end, and then shut the socket down, so that ``receive`` stops waiting.

        The socket would not always close by itself, because a child that the worker forked may hold it open.
        """
        with suppress(OSError), self._reports.makefile() as reports:
            for kind, number in map(str.split, reports):
                if kind == "status":
                    self._status = int(number)
                    break
                self._pid = int(number)
                if self._is_killed:
                    self._kill_group()
            else:  # the server has ended, or the worker was given up before it started
                self._kill_group()
                # Wait for a dying server, so that the next worker is not requested from it.
                server_status = 0 if self._is_given_up else server.wait()
                self._status = -signal.SIGKILL if self._is_killed or self._pid else server_status
                os.write(self._log.fileno(), b"" if self._pid else server_log.read_bytes())
        with suppress(OSError):
            self._channel.connection.shutdown(socket.SHUT_RDWR)  # messages that were sent already can still be read
        self._has_ended.set()

    def await_ready(self) -> Ready:
        """Wait for the worker's start-up message and return it. Raise ``GoldensError`` if the worker cannot start."""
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

    def send(self, tasks: Sequence[Task]) -> None:
        """Send a list of tasks. This does not raise if the worker has died."""
        self._channel.connection.settimeout(START_SECONDS)
        with suppress(OSError):  # if the worker has died, `receive` reports that
            self._channel.send(tasks)

    def receive(self, seconds: float) -> Answer | Ready:
        """Return the worker's next answer, or ``Died`` if it crashes or sends nothing for ``seconds``.

        A worker that times out is killed. Two kinds of progress message restart the clock, and are not returned.
        ``Calling`` comes before a kernel call, and the latest is included in ``Died``. ``Preparing`` marks the start
        and the end of one-time work, which gets a longer limit.
        """
        time_limit = seconds
        last_call = Calling()
        while True:
            try:
                self._channel.connection.settimeout(time_limit)
                message = self._channel.receive(_decoder)
            except TimeoutError:
                self.kill()
                reason = f"no answer after {time_limit:g} s; raise --timeout if it is only slow"
                return Died("timeout", reason, self._log_tail(), last_call)
            except (EOFError, OSError, MemoryError, OverflowError, msgspec.DecodeError):
                return Died(
                    "crash", f"the worker {self._await_exit() or 'exited with status 0'}", self._log_tail(), last_call
                )
            if isinstance(message, Calling):
                last_call, time_limit = message, seconds
            elif isinstance(message, Preparing):
                time_limit = seconds if message.finished else max(seconds, START_SECONDS)
            else:
                return message

    def finish(self) -> Died | None:
        """Let the worker exit by itself. Return ``Died`` if the exit is not clean, as after memory corruption."""
        with suppress(OSError):
            self._channel.connection.shutdown(socket.SHUT_WR)
        ending = self._await_exit()
        died = Died("crash", f"the worker {ending}", self._log_tail()) if ending else None
        self.stop()
        return died

    def kill(self) -> None:
        """Kill the worker, and any processes that it started, such as compilers. Any thread may call this."""
        self._is_killed = True
        if self._pid:
            self._kill_group()
        else:
            self._is_given_up = True
            with suppress(OSError):
                self._reports.shutdown(socket.SHUT_RDWR)  # the server may still be importing torch, so do not wait

    def _kill_group(self) -> None:
        if self._pid and not self._has_ended.is_set():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)

    def stop(self) -> None:
        """Kill the worker, wait for it to end, and close its connection and its log."""
        self.kill()
        self._has_ended.wait()
        self._channel.close()
        self._reports.close()
        self._log.close()

    def _await_exit(self) -> str:
        """Wait for the worker to end, killing it after 10 silent seconds. Describe the exit, or return "" if clean."""
        with suppress(OSError, MemoryError, ValueError):
            self._channel.connection.settimeout(10)
            while self._channel.connection.recv(1 << 16):
                pass
        if not self._has_ended.wait(0 if self._pid else 10):
            self.kill()  # a process that is already exiting keeps its own exit status
        self._has_ended.wait()
        status = self._status
        if status >= 0:
            return f"exited with status {status}" if status else ""
        hint = " (out of memory? try a lower -j)" if status == -signal.SIGKILL else ""
        return f"died of {signal.Signals(-status).name if -status in set(signal.Signals) else -status}{hint}"

    def _log_tail(self) -> str:
        """Return the end of the worker's output.

        A crash prints its stacks with the innermost frame first, and then a list of extension modules. The stacks are
        shortened and the list is dropped, so that the place of the crash is within the part that is returned.
        """
        size = os.fstat(self._log.fileno()).st_size
        text = os.pread(self._log.fileno(), 1 << 16, max(0, size - (1 << 16))).decode(errors="replace")
        return with_short_stacks(text.partition("\nExtension modules:")[0])[-_LOG_TAIL_BYTES:]
