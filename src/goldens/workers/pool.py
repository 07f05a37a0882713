"""Spreading batches over slots. Each slot has a thread, which only waits for its worker."""

import tempfile
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Any, NamedTuple

import msgspec

from goldens.errors import GoldensError
from goldens.model.results import Incident
from goldens.model.tasks import Answer, Ready, Setup, Task
from goldens.workers import capacity
from goldens.workers.slot import Batch, Done, LocalSlot, Lost, Slot

_MOST_LOSSES = 3
_BATCH_DONE = object()


class Answered(NamedTuple):
    task: Task
    answer: Answer
    worker: Ready


class Pool(ExitStack):
    """Workers on this machine."""

    def __init__(self, setup: Setup, timeout: float, cards: Sequence[int] = (0,)) -> None:
        super().__init__()
        self.setup, self.timeout, self.cards = setup, timeout, cards
        self._slots: list[tuple[Slot, threading.Thread]] = []
        self._todo: SimpleQueue[Batch | None] = SimpleQueue()
        self._events: SimpleQueue[Any] = SimpleQueue()
        self._started: list[Ready] = []
        self._starting: set[Slot] = set()
        self._losses: Counter[int] = Counter()
        self._scratch = ""

    def new_slot(self, number: int) -> Slot:
        if not self._scratch:
            self._scratch = self.enter_context(
                tempfile.TemporaryDirectory(prefix="goldens-", ignore_cleanup_errors=True)
            )
        setup = msgspec.structs.replace(self.setup, card=self.cards[number % len(self.cards)])
        return LocalSlot(setup, self.timeout, self._scratch)

    def default_jobs(self, case_bytes: int) -> int:
        """How many workers fit, when a case may need that much memory."""
        return capacity.default_jobs(self.setup, len(self.cards), case_bytes)

    def warm_up(self, jobs: int | None) -> None:
        """Start the first workers, so that they import torch while the parent plans."""
        for _ in range(max(len(self.cards), min(2, jobs or self.default_jobs(0)))):
            self._add_slot()

    def await_ready(self) -> Ready:
        while len(self._started) < len(self._slots):
            self._next_event()
        return self._started[0]

    def run(self, batches: Iterable[Batch], jobs: int) -> Iterator[Answered | Incident]:
        waiting, pending = iter(batches), 0
        while True:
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
        """Let every worker leave, and report those that could not."""
        self._release()
        events = (self._events.get() for _ in range(self._events.qsize()))
        return [event for event in events if isinstance(event, Incident)]

    def __exit__(self, *error: Any) -> None:
        for slot, _ in self._slots:
            slot.abort()
        self._release()
        super().__exit__(*error)

    def _release(self) -> None:
        for slot, _ in self._slots:
            self._todo.put(None)
            if slot in self._starting:
                slot.abort()
        for _, thread in self._slots:
            thread.join()
        self._slots = []

    def _next_event(self) -> Any:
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
        try:
            for event in slot.run(batch):
                done = isinstance(event, Done) and Answered(batch.tasks[event.index], event.answer, event.worker)
                self._events.put(done or event)
        except Lost as lost:
            self._losses[id(batch)] += 1
            if self._losses[id(batch)] > _MOST_LOSSES:
                raise GoldensError(
                    f"the same cases lost {_MOST_LOSSES + 1} nodes ({lost}); check the cluster"
                ) from None
            self._starting.add(slot)
            self._todo.put(batch)  # for another slot, since this one may never get a machine again
            slot.start()
            self._starting.discard(slot)
        else:
            self._losses.pop(id(batch), None)
            self._events.put(_BATCH_DONE)
