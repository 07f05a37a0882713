"""Slots, which run tasks in one worker process at a time, replace it when it dies, and find the cause of a crash.

A kernel can corrupt memory and return normally, so that the worker crashes in a later case. So a crash is blamed on a
case only if it happens in a *fresh* worker, which has run nothing before. After any other crash, the case runs again in
a fresh worker. If it does not crash there, the slot reports an *incident*: a crash that one of the earlier cases
probably caused.

``Pool`` and ``WorkerClient`` use slots. A *unit* is a batch whose cases share one dynamically compiled function.
"""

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
    Source,
    Task,
)
from goldens.workers.fork_server import ForkServer
from goldens.workers.process import Worker

_MAX_SUSPECTS = 20


class Batch(msgspec.Struct):
    """Tasks for one slot, which runs them in order. If ``is_unit``, they share one compiled function."""

    tasks: list[Task]
    is_unit: bool = False


class Done(msgspec.Struct, tag=True):
    """The answer to one task, and the start-up message of the worker that ran it."""

    index: int  # of the task in its batch
    answer: Answer
    worker: Ready


class Lost(Exception):
    """The slot's cluster node was lost before it answered."""


class Slot(Protocol):
    """What a pool needs from a slot. ``LocalSlot`` runs its workers here, and ``cluster`` runs them on Ray nodes."""

    def start(self) -> Ready:
        """Start a worker, and return its start-up message. Raise ``GoldensError`` if it cannot start."""

    def run(self, batch: Batch) -> Iterator[Done | Incident]:
        """Run ``batch``, and yield one ``Done`` for each task, and any incidents. A remote slot may raise ``Lost``."""

    def finish(self) -> Incident | None:
        """Let the worker exit. Return an incident if it crashes while exiting."""

    def abort(self) -> None:
        """Stop the work at once. Another thread may call this."""


class LocalSlot:
    """A slot whose workers run on this machine.

    Each worker comes from ``server``, uses ``card``, and has ``timeout`` seconds for each answer.
    """

    def __init__(self, server: ForkServer, timeout: float, card: int = 0) -> None:
        self._server, self._timeout, self._card = server, timeout, card
        self._worker: Worker | None = None
        self._aborted = False
        self._recent_tasks: deque[str] = deque(maxlen=_MAX_SUSPECTS)  # their labels, the latest first
        self._tasks_done = 0  # by the present worker
        self._suite: Source | None = None  # the Python suite that this worker has run

    def start(self) -> Ready:
        """Start a worker if there is none, and return its start-up message. Raise ``GoldensError`` if that fails."""
        if self._worker is None:
            self._worker = worker = self._server.new_worker(self._card)
            if self._aborted:
                self._discard_worker()
                raise GoldensError("the run was stopped")
            try:
                self._ready = worker.await_ready()
            except GoldensError:
                self._worker = None
                raise
        return self._ready

    def run(self, batch: Batch) -> Iterator[Done | Incident]:
        """Run the tasks of ``batch`` in order, and yield one ``Done`` for each, and any incidents.

        A task that crashes a fresh worker, or times out, gets the answer ``Died``. The remaining tasks go to a new
        worker, as they do when an answer asks to retire the worker.

        A unit's answers are yielded together at the end. If a worker crashes in a unit and had run other tasks before,
        the whole unit runs again, because its later cases need the function that its earlier cases compiled.
        """
        held_answers: list[Done] = []  # answers that are not yielded yet
        pending_incidents: dict[
            int, Incident
        ] = {}  # by task index: reported unless the task also crashes a fresh worker
        earlier_answers: dict[int, Answer] = {}  # by task index, for replays that run again in another call order
        index, tasks = 0, list(batch.tasks)
        while index < len(tasks):
            yield from self._switch_suite(_suite_code(tasks[index]))
            ready, was_used_before = self.start(), self._tasks_done > 0
            assert self._worker
            sent = list(takewhile(lambda task: _suite_code(task) == self._suite, tasks[index:]))
            end = index + len(sent)
            self._worker.send(sent)
            while self._worker and index < end:
                task, answer = tasks[index], self._worker.receive(self._timeout)
                assert not isinstance(answer, Ready)
                if isinstance(answer, Died) and answer.status == "crash" and self._tasks_done:
                    # An earlier task may have caused this crash, so try again in a fresh worker.
                    pending_incidents[index] = self._incident(_label(task), answer)
                    self._discard_worker()
                    if batch.is_unit and was_used_before:
                        index, held_answers = 0, []  # the whole unit starts again
                    break
                if isinstance(task, ReplayTask) and (order := _order_of_second_run(answer)):
                    # This answer is not final: run the task again in a fresh worker, in another call order.
                    tasks[index], earlier_answers[index] = replace(task, order=order), answer
                    if isinstance(answer, Died):
                        pending_incidents.pop(index, None)
                    elif isinstance(answer, Replayed) and answer.sets_compiler_variables:
                        self._server.stop_preloading_compiler()
                    self._discard_worker()
                    break
                answer = _combine_answers(earlier_answers.pop(index, None), answer)
                self._recent_tasks.appendleft(_label(task))
                self._tasks_done += 1
                if isinstance(answer, Died) or (isinstance(answer, Replayed) and answer.needs_new_worker):
                    self._discard_worker()
                held_answers.append(Done(index, answer, ready))
                if index in pending_incidents and not isinstance(answer, Died):
                    yield pending_incidents.pop(index)
                index += 1
                if not batch.is_unit:
                    yield held_answers.pop()
        yield from held_answers

    def _switch_suite(self, suite: Source | None) -> Iterator[Incident]:
        """Prepare for tasks that use the Python ``suite``, or no suite. Yield an incident if the old worker crashes.

        A suite's code can change its process in any way. So a worker that has run one suite is replaced before any
        other work.
        """
        if self._suite not in (None, suite):
            yield from filter(None, [self.finish()])
            self._discard_worker()
        self._suite = suite

    def finish(self) -> Incident | None:
        """Let the worker exit. Return an incident if it crashes then, unless it ran no task or the slot was aborted."""
        died = self._worker.finish() if self._worker else None
        self._worker = None
        return self._incident("", died) if died and self._tasks_done and not self._aborted else None

    def abort(self) -> None:
        """Kill the worker, and refuse to start another. Another thread may call this."""
        self._aborted = True
        if worker := self._worker:
            worker.kill()

    def _discard_worker(self) -> None:
        """Stop the worker, and forget which tasks it ran."""
        if self._worker:
            self._worker.stop()
        self._worker, self._tasks_done = None, 0
        self._recent_tasks.clear()

    def _incident(self, died_in: str, died: Died) -> Incident:
        """Describe a crash in the task ``died_in`` (empty for a crash at exit), with the recent tasks as suspects."""
        when = f"in {died_in}, which a fresh worker survives" if died_in else "after its last case"
        message = (
            f"{died.message} {when}, so one of its {self._tasks_done} earlier cases may have corrupted memory; "
            f"replay those one by one, starting with {self._recent_tasks[0]}"
        )
        return Incident("crash", died_in, list(self._recent_tasks), self._tasks_done, message)


def _order_of_second_run(answer: Answer) -> CallOrder | None:
    """Return the call order in which a replay must run again in a fresh worker, or None if ``answer`` is final.

    A replay also calls the kernel with other values than the case's. If the worker died on those, they may be invalid
    for the op, so the second run uses only the case's own values. A worker may also ask for a second run itself.
    """
    if isinstance(answer, Died):
        return "own_only" if answer.last_call.may_be_invalid else None
    return answer.again if isinstance(answer, Replayed) else None


def _combine_answers(first: Answer | None, second: Answer) -> Answer:
    """Return the final answer of a task that may have run twice. ``first`` is None if it ran once.

    The second answer counts, unless both runs passed. Then the first result is kept, because only it has the repeats
    and the timing, and the code that the second run loaded is added to it.
    """
    if not (isinstance(first, Replayed) and isinstance(second, Replayed)):
        return second
    if first.result.status == second.result.status == "pass":
        first.result.code += second.result.code
        return Replayed(first.result, needs_new_worker=second.needs_new_worker)
    return second


def _suite_code(task: Task) -> Source | None:
    """Return the Python suite whose code ``task`` runs, or None."""
    if isinstance(task, EvaluateTask):
        return task.source
    return task.code if isinstance(task, (RecordTask, ReplayTask)) else None


def _label(task: Task) -> str:
    """Return a short name for ``task``, for the message of an incident."""
    if isinstance(task, ReplayTask):
        return f"{task.case.name} ({task.mode})"
    if isinstance(task, RecordTask):
        return task.case.name
    return task.suite if isinstance(task, EvaluateTask) else "a question about an op"
