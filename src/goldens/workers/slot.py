"""A place for one worker at a time: replacing it, and blaming the right case when it dies."""

from collections import deque
from collections.abc import Iterator
from itertools import takewhile
from typing import Protocol

import msgspec
from msgspec.structs import replace

from goldens.errors import GoldensError
from goldens.model.results import Incident
from goldens.model.tasks import (
    Answer,
    CallOrder,
    Died,
    EvaluateTask,
    Ready,
    RecordTask,
    Replayed,
    ReplayTask,
    Setup,
    Source,
    Task,
)
from goldens.workers.process import Worker

_SUSPECTS_NAMED = 20


class Batch(msgspec.Struct):
    """Tasks that go to one worker, in order. Those of a unit share a compiled function."""

    tasks: list[Task]
    is_unit: bool = False


class Done(msgspec.Struct, tag=True):
    index: int  # in the batch
    answer: Answer
    worker: Ready


class Lost(Exception):
    """The slot's machine went away before it answered."""


class Slot(Protocol):
    def start(self) -> Ready: ...

    def run(self, batch: Batch) -> Iterator[Done | Incident]: ...

    def finish(self) -> Incident | None: ...

    def abort(self) -> None:
        """Stop at once. Called from another thread."""


class LocalSlot:
    def __init__(self, setup: Setup, timeout: float, scratch: str) -> None:
        self._setup, self._timeout, self._scratch = setup, timeout, scratch
        self._worker: Worker | None = None
        self._aborted = False
        self._history: deque[str] = deque(maxlen=_SUSPECTS_NAMED)
        self._served = 0
        self._suite: Source | None = None  # the Python suite that this worker has run

    def start(self) -> Ready:
        if self._worker is None:
            self._worker = worker = Worker(self._setup, self._scratch)
            if self._aborted:
                self._drop()
                raise GoldensError("the run was stopped")
            try:
                self._ready = worker.await_ready()
            except GoldensError:
                self._worker = None
                raise
        return self._ready

    def run(self, batch: Batch) -> Iterator[Done | Incident]:
        held: list[Done] = []
        doubts: dict[int, Incident] = {}
        earlier_answers: dict[int, Answer] = {}  # of tasks that run again
        index, tasks = 0, list(batch.tasks)
        while index < len(tasks):
            yield from self._dedicate(_suite_code(tasks[index]))
            ready, inherited = self.start(), self._served > 0
            assert self._worker
            sent = list(takewhile(lambda task: _suite_code(task) == self._suite, tasks[index:]))
            end = index + len(sent)
            self._worker.send(sent)
            while self._worker and index < end:
                task, answer = tasks[index], self._worker.receive(self._timeout)
                assert not isinstance(answer, Ready)
                if isinstance(answer, Died) and answer.status == "crash" and self._served:
                    doubts[index] = self._incident(_label(task), answer)
                    self._drop()
                    if batch.is_unit and inherited:
                        index, held = 0, []
                    break
                if isinstance(task, ReplayTask) and (order := _order_of_second_run(answer)):
                    tasks[index], earlier_answers[index] = replace(task, order=order), answer
                    if isinstance(answer, Died):
                        doubts.pop(index, None)
                    self._drop()
                    break
                answer = _combined(earlier_answers.pop(index, None), answer)
                self._history.appendleft(_label(task))
                self._served += 1
                if isinstance(answer, Died) or (isinstance(answer, Replayed) and answer.retire):
                    self._drop()
                held.append(Done(index, answer, ready))
                if index in doubts and not (isinstance(answer, Died) and answer.status == "crash"):
                    yield doubts.pop(index)
                index += 1
                if not batch.is_unit:
                    yield held.pop()
        yield from held

    def _dedicate(self, suite: Source | None) -> Iterator[Incident]:
        """A suite's Python can change its process in any way, so that process does nothing else afterwards."""
        if self._suite not in (None, suite):
            yield from filter(None, [self.finish()])
            self._drop()
        self._suite = suite

    def finish(self) -> Incident | None:
        died = self._worker.finish() if self._worker else None
        self._worker = None
        return self._incident("", died) if died and self._served and not self._aborted else None

    def abort(self) -> None:
        self._aborted = True
        if worker := self._worker:
            worker.kill()

    def _drop(self) -> None:
        if self._worker:
            self._worker.stop()
        self._worker, self._served = None, 0
        self._history.clear()

    def _incident(self, died_in: str, died: Died) -> Incident:
        when = f"in {died_in}, which a fresh worker survives" if died_in else "after its last case"
        message = (
            f"{died.message} {when}, so one of its {self._served} earlier cases may have corrupted memory; "
            f"replay those one by one, starting with {self._history[0]}"
        )
        return Incident("crash", died_in, list(self._history), self._served, message)


def _order_of_second_run(answer: Answer) -> CallOrder | None:
    """Say in which order a replay must run again in a fresh worker, or return None if its answer is final."""
    if isinstance(answer, Died):
        return "own_only" if answer.last_call.may_be_invalid else None
    return answer.again if isinstance(answer, Replayed) else None


def _combined(first: Answer | None, second: Answer) -> Answer:
    """Choose between the answers of two runs of a task. If both passed, only the first has the repeats and the time."""
    if not (isinstance(first, Replayed) and isinstance(second, Replayed)):
        return second
    if first.result.status == second.result.status == "pass":
        first.result.code += second.result.code
        return Replayed(first.result, retire=second.retire)
    return second


def _suite_code(task: Task) -> Source | None:
    if isinstance(task, EvaluateTask):
        return task.source
    return task.code if isinstance(task, (RecordTask, ReplayTask)) else None


def _label(task: Task) -> str:
    if isinstance(task, ReplayTask):
        return f"{task.case.name} ({task.mode})"
    if isinstance(task, RecordTask):
        return task.case.name
    return task.suite if isinstance(task, EvaluateTask) else "a question about an op"
