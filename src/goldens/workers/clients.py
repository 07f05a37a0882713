"""Workers that answer one task at a time, for ``generate``, ``shrink`` and ``capture``.

In a search, the next task depends on the last answer, so the tasks cannot be sent in batches as ``Pool`` does.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

from goldens.model.tasks import Answer, Setup, Task
from goldens.workers.fork_server import ForkServer
from goldens.workers.slot import Batch, Done, LocalSlot

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class WorkerClient(ExitStack):
    """One worker process, which is replaced when it dies.

    Use it as a context manager, which kills the worker on exit. ``workers`` is a fork server to share, or the setup for
    a new one, which starts at once. ``timeout`` is in seconds, for each task.
    """

    def __init__(self, workers: Setup | ForkServer, timeout: float, card: int = 0) -> None:
        super().__init__()
        if isinstance(workers, Setup):
            workers = self.enter_context(ForkServer(workers))
            workers.start()
        self.slot = LocalSlot(workers, timeout, card)
        self.callback(self.slot.finish)
        self.callback(self.slot.abort)

    def ask(self, task: Task) -> Answer:
        """Run ``task`` and return its answer, which is ``Died`` if the worker crashed or timed out."""
        (answer,) = (event.answer for event in self.slot.run(Batch([task])) if isinstance(event, Done))
        return answer


class WorkerClients(ExitStack):
    """A pool of ``jobs`` threads, each with its own ``WorkerClient``. Use it as a context manager."""

    def __init__(self, setup: Setup, timeout: float, jobs: int) -> None:
        super().__init__()
        self._server, self._timeout = self.enter_context(ForkServer(setup)), timeout
        self._clients: dict[int, WorkerClient] = {}  # by thread id
        self._client_stack = self.enter_context(ExitStack())
        self._threads = ThreadPoolExecutor(jobs)
        self.callback(self._stop)

    def map(self, work: Callable[[WorkerClient, _Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        """Call ``work(client, item)`` for all ``items`` in parallel, and return the results in the items' order."""
        return self._threads.map(lambda item: work(self.client_of_this_thread(), item), items)

    def client_of_this_thread(self) -> WorkerClient:
        """Return the client that belongs to the calling thread. Its worker starts with its first task."""
        if (thread := threading.get_ident()) not in self._clients:
            self._clients[thread] = self._client_stack.enter_context(WorkerClient(self._server, self._timeout))
        return self._clients[thread]

    def _stop(self) -> None:
        """Cancel the waiting items, kill the workers and wait for the threads. A busy thread then raises an error."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for client in list(self._clients.values()):
            client.slot.abort()
        self._threads.shutdown()
