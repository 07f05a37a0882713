import pytest

from goldens.errors import GoldensError
from goldens.model.results import Incident
from goldens.model.tasks import Ready, Refused, Setup, SignatureTask
from goldens.workers.pool import Answered, Pool
from goldens.workers.slot import Batch, Done, Lost

READY = Ready({}, "node")
INCIDENT = Incident("crash", "", ["a"], 1, "the worker died")


class FakeSlot:
    """Answers each task with its op. It first raises ``errors``, one for each batch."""

    def __init__(self, card, errors):
        self.card, self._errors = card, errors
        self.starts, self.ran, self.is_aborted, self.is_finished = 0, [], False, False

    def start(self):
        self.starts += 1
        return READY

    def run(self, batch):
        if self._errors:
            raise self._errors.pop()
        for index, task in enumerate(batch.tasks):
            self.ran.append(task.op)
            if task.op == "victim":
                yield INCIDENT
            yield Done(index, Refused(task.op), READY)

    def finish(self):
        self.is_finished = True
        return INCIDENT if "corrupts" in self.ran else None

    def abort(self):
        self.is_aborted = True


@pytest.fixture
def errors():
    return []


@pytest.fixture
def slots(monkeypatch, errors):
    """Every slot that has been made, in order."""
    made = []

    def make(server, timeout, card):
        made.append(FakeSlot(card, errors))
        return made[-1]

    monkeypatch.setattr("goldens.workers.pool.LocalSlot", make)
    return made


@pytest.fixture
def pool(slots):
    with Pool(Setup(), 30) as pool:
        yield pool


def batch(*ops):
    return Batch(list(map(SignatureTask, ops)))


def answered(op):
    return Answered(SignatureTask(op), Refused(op), READY)


@pytest.mark.parametrize(("jobs", "slot_count"), [(1, 1), (2, 2), (8, 3)])
def test_each_task_is_answered_once_by_no_more_slots_than_are_needed(pool, slots, jobs, slot_count):
    events = pool.run([batch("a", "b"), batch("c"), batch("d", "e")], jobs)
    assert sorted(events, key=lambda event: event.task.op) == list(map(answered, "abcde"))
    assert (pool.finish(), [slot.is_finished for slot in slots]) == ([], [True] * slot_count)


def test_only_two_batches_for_each_worker_are_read_ahead(pool):
    batches = iter([batch(op) for op in "abcde"])
    assert next(pool.run(batches, 1)) == answered("a")
    assert list(batches) == [batch(op) for op in "cde"]


@pytest.mark.parametrize(("cards", "jobs", "used"), [([0], 1, [0]), ([0], 8, [0, 0]), ([4, 5, 6], 1, [4, 5, 6])])
def test_warming_up_starts_a_worker_on_each_card(slots, cards, jobs, used):
    with Pool(Setup(), 30, cards) as pool:
        pool.warm_up(jobs)
        assert pool.await_ready() == READY
        assert [(slot.card, slot.starts) for slot in slots] == [(card, 1) for card in used]


def test_incidents_are_passed_on_during_the_run_and_at_its_end(pool):
    assert list(pool.run([batch("corrupts", "victim")], 1)) == [answered("corrupts"), INCIDENT, answered("victim")]
    assert pool.finish() == [INCIDENT]


def test_a_batch_runs_again_after_its_node_is_lost(pool, slots, errors):
    errors += [Lost("gone")] * 3
    assert list(pool.run([batch("a")], 1)) == [answered("a")]
    assert [slot.starts for slot in slots] == [4]


def test_a_batch_that_loses_four_nodes_ends_the_run(pool, errors):
    errors += [Lost("gone")] * 4
    with pytest.raises(GoldensError, match=r"the same cases lost 4 nodes \(gone\)"):
        list(pool.run([batch("a")], 1))


def test_an_error_in_a_slot_reaches_the_caller_and_stops_every_slot(slots, errors):
    errors.append(GoldensError("no device"))
    with pytest.raises(GoldensError, match="no device"), Pool(Setup(), 30) as pool:
        pool.warm_up(2)
        list(pool.run([batch("a")], 2))
    assert [(slot.is_aborted, slot.is_finished) for slot in slots] == [(True, True)] * 2
