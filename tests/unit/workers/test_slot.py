from collections import deque

import pytest

from goldens.errors import GoldensError
from goldens.model.case import NO_NPU_OPTIONS, CaseData
from goldens.model.results import Incident, Result
from goldens.model.tasks import Blob, Calling, Died, Ready, Replayed, ReplayTask, Source
from goldens.workers.slot import Batch, Done, LocalSlot

CRASH = Died("crash", "the worker died of SIGSEGV", "")


class FakeWorker:
    """Answers a replay task as the name of its case says. ``ran`` lists the cases that it has begun."""

    def __init__(self):
        self.ran, self._tasks, self.is_stopped = [], deque(), False

    def await_ready(self):
        return Ready({}, "node")

    def send(self, tasks):
        self._tasks += tasks

    def receive(self, seconds):
        task = self._tasks.popleft()
        name = task.case.name
        self.ran.append(name)
        if name == "crashes" or (name == "victim" and "corrupts" in self.ran):
            return CRASH
        if name == "hangs":
            return Died("timeout", f"no answer after {seconds} s", "")
        if name == "needs its values" and task.order != "own_only":
            return Died("crash", CRASH.message, "", Calling(may_be_invalid=True))
        status = "fail" if name == "twice, then fails" and task.order == "own_first" else "pass"
        again = "own_first" if name.startswith("twice") and task.order == "other_first" else None
        return Replayed(
            Result(name, "", "eager", status, message=task.order), needs_new_worker=name == "retires", again=again
        )

    def finish(self):
        self.stop()
        return CRASH if "corrupts" in self.ran else None

    def stop(self):
        self.is_stopped = True

    kill = stop


class FakeServer:
    """Makes fake workers. ``workers`` lists every one that has been started, in order."""

    def __init__(self):
        self.workers = []

    def new_worker(self, card):
        self.workers.append(FakeWorker())
        return self.workers[-1]


@pytest.fixture
def server():
    return FakeServer()


@pytest.fixture
def workers(server):
    return server.workers


@pytest.fixture
def slot(server):
    return LocalSlot(server, 30)


def task(name, code=None):
    case = CaseData(name, "", "torch.neg", (), NO_NPU_OPTIONS, b"", 0, "", (), False)
    return ReplayTask(case, "eager", Blob("golden"), "", {}, code)


def run(slot, *names, is_unit=False):
    """Return the status of each task by its index in the batch, and the incidents."""
    events = list(slot.run(Batch(list(map(task, names)), is_unit)))
    answers = [(event.index, event.answer) for event in events if isinstance(event, Done)]
    assert [index for index, _ in answers] == list(range(len(names)))
    statuses = [answer.status if isinstance(answer, Died) else answer.result.status for _, answer in answers]
    return statuses, [event for event in events if isinstance(event, Incident)]


def ran(workers):
    return [worker.ran for worker in workers]


def test_one_worker_runs_every_batch(slot, workers):
    assert run(slot, "a", "b") == (["pass", "pass"], [])
    assert run(slot, "c") == (["pass"], [])
    assert (slot.finish(), ran(workers)) == (None, [["a", "b", "c"]])


def test_a_crash_in_a_fresh_worker_is_blamed_at_once(slot, workers):
    assert run(slot, "crashes", "a") == (["crash", "pass"], [])
    assert ran(workers) == [["crashes"], ["a"]]
    assert [worker.is_stopped for worker in workers] == [True, False]


def test_a_crash_after_other_cases_is_blamed_only_if_a_fresh_worker_crashes_too(slot, workers):
    assert run(slot, "a", "crashes", "b") == (["pass", "crash", "pass"], [])
    assert ran(workers) == [["a", "crashes"], ["crashes"], ["b"]]


def test_a_crash_that_a_fresh_worker_survives_is_an_incident_with_the_earlier_cases_as_suspects(slot, workers):
    message = (
        "the worker died of SIGSEGV in victim (eager), which a fresh worker survives, so one of its 2 earlier cases "
        "may have corrupted memory; replay those one by one, starting with a (eager)"
    )
    incident = Incident("crash", "victim (eager)", ["a (eager)", "corrupts (eager)"], 2, message)
    assert run(slot, "corrupts", "a", "victim", "b") == (["pass"] * 4, [incident])
    assert ran(workers) == [["corrupts", "a", "victim"], ["victim", "b"]]


def test_a_crash_at_exit_is_an_incident_that_names_the_last_twenty_cases(slot):
    run(slot, "corrupts", *map(str, range(24)))
    incident = slot.finish()
    assert (incident.died_in, incident.earlier) == ("", 25)
    assert incident.suspects == [f"{number} (eager)" for number in range(23, 3, -1)]


@pytest.mark.parametrize(("name", "status"), [("hangs", "timeout"), ("retires", "pass")])
def test_a_timeout_or_a_request_for_a_new_worker_replaces_the_worker_and_repeats_nothing(slot, workers, name, status):
    assert run(slot, "a", name, "b") == (["pass", status, "pass"], [])
    assert ran(workers) == [["a", name], ["b"]]


def test_a_unit_starts_again_if_an_earlier_batch_may_have_caused_its_crash(slot, workers):
    run(slot, "corrupts")
    statuses, (incident,) = run(slot, "a", "victim", "b", is_unit=True)
    assert (statuses, incident.suspects) == (["pass"] * 3, ["a (eager)", "corrupts (eager)"])
    assert ran(workers) == [["corrupts", "a", "victim"], ["a", "victim", "b"]]


def test_a_unit_that_began_in_a_fresh_worker_does_not_start_again(slot, workers):
    assert run(slot, "a", "crashes", "b", is_unit=True) == (["pass", "crash", "pass"], [])
    assert ran(workers) == [["a", "crashes"], ["crashes"], ["b"]]


def test_a_crash_on_other_values_than_the_cases_is_no_failure_and_no_incident(slot, workers):
    assert run(slot, "a", "needs its values") == (["pass", "pass"], [])
    assert ran(workers) == [["a", "needs its values"], ["needs its values"], ["needs its values"]]


@pytest.mark.parametrize(
    ("name", "status", "order"), [("twice", "pass", "other_first"), ("twice, then fails", "fail", "own_first")]
)
def test_of_two_runs_the_second_counts_unless_both_pass(slot, workers, name, status, order):
    (done,) = slot.run(Batch([task(name)]))
    assert (done.answer.result.status, done.answer.result.message) == (status, order)
    assert ran(workers) == [[name], [name]]


def test_a_worker_that_ran_a_python_suite_runs_nothing_else(slot, workers):
    first, second = Source("first.py", ""), Source("second.py", "")
    tasks = [task("a"), task("b", first), task("c", first), task("d", second), task("e")]
    assert [done.index for done in slot.run(Batch(tasks))] == [0, 1, 2, 3, 4]
    assert ran(workers) == [["a", "b", "c"], ["d"], ["e"]]


def test_an_aborted_slot_reports_no_incident_and_keeps_no_worker(slot, workers):
    run(slot, "corrupts")
    slot.abort()
    assert workers[0].is_stopped and slot.finish() is None
    with pytest.raises(GoldensError, match="the run was stopped"):
        slot.start()
    assert [worker.is_stopped for worker in workers] == [True, True]
