"""``Pool``: running batches of tasks on several workers at once, for ``record``, ``replay`` and ``doctor``.

A *slot* holds one worker process at a time, and replaces it when it dies. Each slot has a thread, which takes batches
from a shared queue and waits for the worker's answers. The threads pass all answers and errors to the caller's thread
through an event queue. An *incident* is a crash that cannot be blamed on a single case.
"""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from queue import SimpleQueue
from typing import Any, NamedTuple

from goldens.errors import GoldensError
from goldens.model.results import Incident
from goldens.model.tasks import Answer, Ready, Setup, Task
from goldens.workers import capacity
from goldens.workers.fork_server import ForkServer
from goldens.workers.slot import Batch, Done, LocalSlot, Lost, Slot

_MAX_LOST_NODES = 3  # how often one batch is sent again after its cluster node was lost
_BATCH_DONE = object()  # the event that follows a batch's last answer


class Answered(NamedTuple):
    """A task, its answer, and the start-up message of the worker that ran it."""

    task: Task
    answer: Answer
    worker: Ready


class Pool(ExitStack):
    """Workers on this machine. Use it as a context manager, which kills the remaining workers on exit.

    Each worker gets ``setup`` and one of ``cards`` in turn, and has ``timeout`` seconds for each answer.
    """

    def __init__(self, setup: Setup, timeout: float, cards: Sequence[int] = (0,)) -> None:
        super().__init__()
        self.setup, self.timeout, self.cards = setup, timeout, cards
        self._slots: list[tuple[Slot, threading.Thread]] = []
        self._todo: SimpleQueue[Batch | None] = SimpleQueue()  # None tells one thread to stop
        self._events: SimpleQueue[Any] = SimpleQueue()
        self._started: list[Ready] = []
        self._starting: set[Slot] = set()
        self._losses: Counter[int] = Counter()  # lost nodes, by the id of the batch

    @cached_property
    def server(self) -> ForkServer:
        """The server of all local workers. It is made with the first slot, so ``setup`` may be replaced until then."""
        return self.enter_context(ForkServer(self.setup))

    def new_slot(self, number: int) -> Slot:
        """Create the slot with index ``number``, without starting it. A subclass may run its slots elsewhere."""
        return LocalSlot(self.server, self.timeout, self.cards[number % len(self.cards)])

    def default_jobs(self, case_bytes: int) -> int:
        """Return how many workers fit, if one case may need ``case_bytes`` of memory."""
        return capacity.default_jobs(self.setup, len(self.cards), case_bytes)

    def warm_up(self, jobs: int | None) -> None:
        """Start the first workers, so that torch is imported while the parent plans the run.

        This starts one for each card, and at least two if ``jobs`` (by default, the machine's capacity) allows.
        """
        for _ in range(max(len(self.cards), min(2, jobs or self.default_jobs(0)))):
            self._add_slot()

    def await_ready(self) -> Ready:
        """Wait until all the slots so far have started a worker, and return the first worker's start-up message.

        Call ``warm_up`` first. Raise ``GoldensError`` if a worker cannot start.
        """
        while len(self._started) < len(self._slots):
            self._next_event()
        return self._started[0]

    def run(self, batches: Iterable[Batch], jobs: int) -> Iterator[Answered | Incident]:
        """Run ``batches`` on up to ``jobs`` workers, and yield each answer and incident as it arrives.

        Batches are read, and workers are added, only as they are needed. An error in a slot's thread is raised here.
        """
        waiting, pending = iter(batches), 0
        while True:
            # Keep a spare batch queued for each worker, unless spare slots would then run more than `jobs` at once.
            while pending < (jobs if len(self._slots) > jobs else 2 * jobs) and (batch := next(waiting, None)):
                pending += 1
                self._todo.put(batch)
                if len(self._slots) < min(jobs, pending):
                    self._add_slot()
            if not pending:
                return
            event = self._next_event()
            if event is _BATCH_DONE:
                pending -= 1
            elif isinstance(event, (Answered, Incident)):
                yield event

    def finish(self) -> list[Incident]:
        """Let every worker exit, and return an incident for each that crashed while exiting."""
        self._stop_threads()
        events = (self._events.get() for _ in range(self._events.qsize()))
        return [event for event in events if isinstance(event, Incident)]

    def __exit__(self, *error: Any) -> None:
        for slot, _ in self._slots:
            slot.abort()
        self._stop_threads()
        super().__exit__(*error)

    def _stop_threads(self) -> None:
        """Tell each slot's thread to stop, and wait for it. Workers that are still starting are killed."""
        for slot, _ in self._slots:
            self._todo.put(None)
            if slot in self._starting:
                slot.abort()
        for _, thread in self._slots:
            thread.join()
        self._slots = []

    def _next_event(self) -> Any:
        """Wait for the next event from any slot and return it. If it is an exception, raise it."""
        event = self._events.get()
        if isinstance(event, BaseException):
            raise event
        if isinstance(event, Ready):
            self._started.append(event)
        return event

    def _add_slot(self) -> None:
        slot = self.new_slot(len(self._slots))
        thread = threading.Thread(target=self._serve, args=(slot,), daemon=True)
        self._slots.append((slot, thread))
        self._starting.add(slot)
        thread.start()

    def _serve(self, slot: Slot) -> None:
        """Run a slot's thread: start the worker, run batches until told to stop, and let the worker exit."""
        try:
            self._events.put(slot.start())
            self._starting.discard(slot)
            while batch := self._todo.get():
                self._serve_batch(slot, batch)
        except BaseException as error:
            self._events.put(error)
        finally:
            self._events.put(slot.finish())

    def _serve_batch(self, slot: Slot, batch: Batch) -> None:
        """Run ``batch`` and queue its events. If the node is lost, queue the batch again and restart the slot."""
        try:
            for event in slot.run(batch):
                done = isinstance(event, Done) and Answered(batch.tasks[event.index], event.answer, event.worker)
                self._events.put(done or event)
        except Lost as lost:
            self._losses[id(batch)] += 1
            if self._losses[id(batch)] > _MAX_LOST_NODES:
                raise GoldensError(
                    f"the same cases lost {_MAX_LOST_NODES + 1} nodes ({lost}); check the cluster"
                ) from None
            self._starting.add(slot)
            self._todo.put(batch)  # let any slot take it, since this slot may never get a machine again
            slot.start()
            self._starting.discard(slot)
        else:
            self._losses.pop(id(batch), None)
            self._events.put(_BATCH_DONE)
