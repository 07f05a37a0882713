"""The code inside the fork server and its workers. ``goldens.workers.fork_server.ForkServer`` starts it.

The server reads the ``Setup``, imports torch, and then forks a worker for each request. It opens no device and runs no
user code, so every worker starts from the same clean state. A worker replies with ``Ready`` or ``Refused``. Then it
receives lists of tasks and sends their answers, until the command closes the connection.
"""

import faulthandler
import gc
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import msgspec

from goldens.errors import GoldensError, describe_exception
from goldens.model.tasks import Preparing, Ready, Refused, Setup, Task
from goldens.workers.channel import CARD, Channel
from goldens.workers.child_process import module_command
from goldens.workers.lifetime import die_with

if TYPE_CHECKING:
    from goldens.execution.preloading import Preloaded

_LESS_PRELOADING = {"compiler": "torch", "torch": "nothing"}


def main() -> None:
    """Run the fork server. The arguments are its socket's file descriptor, the setup's file, and what to preload.

    A crash prints a Python traceback, and writes no core file.
    """
    descriptor, setup_file, preload = sys.argv[1:]
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    faulthandler.enable()
    setup = msgspec.msgpack.decode(Path(setup_file).read_bytes(), type=Setup)
    requests, variables = socket.socket(fileno=int(descriptor)), dict(os.environ)
    requests.set_inheritable(False)
    gc.disable()  # importing torch makes a million objects and no garbage
    preloaded = None if preload == "nothing" else _preload(setup, preload == "compiler")
    if preloaded and not isinstance(preloaded, Refused) and not preloaded.can_fork():
        _start_again(requests, setup_file, _LESS_PRELOADING[preload], variables)
    gc.freeze()
    _fork_for_each_request(requests, partial(_serve, setup, preloaded))
    os._exit(0)


def _preload(setup: Setup, with_compiler: bool) -> "Preloaded | Refused":
    """Import what the workers of ``setup`` need. If that fails, return the reply that each worker must give."""
    try:
        from goldens.execution.executor import Executor  # noqa: F401
        from goldens.execution.preloading import Preloaded

        return Preloaded(setup, with_compiler)
    except Exception as error:
        return _refusal(error)


def _refusal(error: Exception) -> Refused:
    if isinstance(error, GoldensError):
        return Refused(str(error))
    remedy = "install or reinstall the package that this names"
    return Refused(f"a worker could not start ({describe_exception(error, 600)}); {remedy}")


def _start_again(requests: socket.socket, setup_file: str, preload: str, variables: dict[str, str]) -> NoReturn:
    """Replace this process with a new server that preloads less. The requests that are waiting stay in the socket."""
    os.closerange(3, requests.fileno())
    os.closerange(requests.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
    requests.set_inheritable(True)
    command = module_command(__name__, str(requests.fileno()), setup_file, preload, parent=os.getppid())
    os.execve(command[0], command, variables)


def _fork_for_each_request(requests: socket.socket, serve: Callable[[Channel, int], None]) -> None:
    """Fork a worker that calls ``serve(channel, card)`` for each request, and report how it ends.

    A request is a card's index and three file descriptors: the channel, the socket for reports, and the log. This
    returns when the command closes ``requests``.
    """
    server = os.getpid()
    reports: dict[int, int] = {}  # the descriptor of each living worker's socket for reports, by pid
    signal.signal(signal.SIGCHLD, lambda *_: _report_exits(reports))
    while True:
        card, descriptors, _, _ = socket.recv_fds(requests, CARD.size, 3)
        if not card:
            return
        channel, report, log = descriptors
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])  # until the worker is in `reports`
        if not (pid := os.fork()):
            requests.close()
            _become_worker(server, report, log, unused=[*reports.values()])
            os.set_inheritable(channel, False)
            with suppress(EOFError, ConnectionError):
                serve(Channel(socket.socket(fileno=channel)), *CARD.unpack(card))
            os._exit(0)  # skip Python's shutdown: unloading torch usually takes longer than a hundred cases
        reports[pid] = report
        os.close(channel)
        os.close(log)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])


def _report_exits(reports: dict[int, int]) -> None:
    """For each worker that has ended, kill the processes that it left, and send its exit status to the command."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            if pid in reports:
                with suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
                with suppress(OSError), socket.socket(fileno=reports.pop(pid)) as report:
                    report.sendall(f"status {os.waitstatus_to_exitcode(status)}\n".encode())


def _become_worker(server: int, report: int, log: int, unused: list[int]) -> None:
    """Give a new fork its own process group and ``log``, send its pid to ``report``, and close the ``unused`` files."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    os.setsid()
    die_with(server)
    for stream in (1, 2):
        os.dup2(log, stream)
    try:
        os.write(report, f"pid {os.getpid()}\n".encode())
    except OSError:  # the command no longer wants this worker
        os._exit(0)
    for descriptor in (report, log, *unused):
        os.close(descriptor)


def _serve(setup: Setup, preloaded: "Preloaded | Refused | None", channel: Channel, card: int) -> None:
    """Set up the executor on ``card``, and answer tasks until the channel raises. Return early if the setup fails."""
    preloaded = preloaded or _preload(setup, with_compiler=False)
    if isinstance(preloaded, Refused):
        return channel.send(preloaded)
    try:
        from goldens.execution.executor import Executor

        executor = Executor(preloaded, card, lambda finished: channel.send(Preparing(finished)), channel.send)
    except Exception as error:
        return channel.send(_refusal(error))
    gc.freeze()
    gc.enable()
    channel.send(Ready(executor.environment, socket.gethostname(), executor.code))
    decoder = msgspec.msgpack.Decoder(list[Task])
    while True:
        for answer in executor.run(channel.receive(decoder)):
            channel.send(answer)
