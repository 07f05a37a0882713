import pytest

from goldens.errors import GoldensError
from goldens.model.results import Checked, Incident
from goldens.model.timing import Timing
from goldens.runs.diffing import diff_runs
from goldens.runs.reading import Run


@pytest.fixture
def diff(write_run):
    """A function that compares two runs, given as their results. Keywords change the new run."""

    def compare(old, new, fail_slower=False, **new_run):
        return diff_runs(Run(write_run("old.jsonl", old)), Run(write_run("new.jsonl", new, **new_run)), fail_slower)

    return compare


def passing(**fields):
    return {"status": "pass", **fields}


def timed(seconds):
    return passing(time=Timing(seconds, 0.0, 15, 1.0))


@pytest.mark.parametrize(
    ("before", "after", "kind", "detail"),
    [
        ("pass", "pass", "unchanged", ""),
        ("fail", "fail", "unchanged", ""),
        ("pass", {"status": "fail", "message": "wrong\nmore"}, "regressed", "pass -> fail; wrong"),
        ("pass", "skip", "regressed", "pass -> skip"),
        ("skip", "fail", "regressed", "skip -> fail"),
        ("fail", "crash", "regressed", "fail -> crash"),
        ("fail", "pass", "fixed", "fail -> pass"),
        ("xfail", "xpass", "fixed", "xfail -> xpass"),
        (
            {"status": "error", "message": "tiling"},
            {"status": "error", "message": "memory"},
            "regressed",
            "it fails in another way, or much worse; memory",
        ),
        (
            {"status": "fail", "calls": 10, "wrong_calls": 1},
            "pass",
            "fixed",
            "fail -> pass; perhaps by chance, with fewer calls: only 1 of 10 had failed",
        ),
        (passing(golden="old"), passing(golden="new"), "reference_moved", ""),
        (
            passing(golden="old"),
            {"status": "fail", "golden": "new"},
            "regressed",
            "pass -> fail; its reference moved too",
        ),
        (
            passing(outputs={"output": Checked("old", 0.25)}),
            passing(outputs={"output": Checked("new", 0.5)}),
            "drifted",
            "budget used 25% -> 50%",
        ),
        (passing(launched=["Add"]), passing(launched=["AddV2"]), "rerouted", "kernels Add -> AddV2"),
        (passing(launched=["Add"]), "pass", "unchanged", ""),
    ],
)
def test_each_kind_of_change(diff, before, after, kind, detail):
    (change,) = diff({"a": before}, {"a": after}).changes
    assert (change.change, change.detail, change.fails) == (kind, detail, kind == "regressed")


def test_a_removed_case_fails_and_an_added_case_fails_only_if_it_is_wrong(diff):
    found = diff({"b": "pass"}, {"c": "fail", "a": "pass"})
    changes = [(change.case, change.change, change.fails) for change in found.changes]
    assert changes == [("a", "added", False), ("b", "removed", True), ("c", "added", True)]
    assert found.exit_code == 1


def test_a_pass_on_another_chip_is_no_fix(diff):
    found = diff({"a": "fail"}, {"a": "pass"}, environment={"device": "npu", "chip": "B"})
    (change,) = found.changes
    assert change.change == "passes_elsewhere"
    assert change.detail == "fail -> pass; that was on npu A, and this is on npu B"
    assert found.versions == ["chip A -> B"]


@pytest.mark.parametrize(
    ("seconds", "fail_slower", "kind", "exit_code"),
    [(2.0, False, "slower", 0), (2.0, True, "slower", 1), (1.3, True, "unchanged", 0), (0.5, True, "faster", 0)],
)
def test_times_are_compared(diff, seconds, fail_slower, kind, exit_code):
    found = diff({"a": timed(1.0)}, {"a": timed(seconds)}, fail_slower)
    (change,) = found.changes
    assert (change.change, change.time_before, change.time_after, found.exit_code) == (kind, 1.0, seconds, exit_code)


def test_times_from_other_hardware_are_not_compared(diff):
    runs, other_chip = ({"a": timed(1.0)}, {"a": timed(9.0)}), {"device": "npu", "chip": "B"}
    found = diff(*runs, environment=other_chip)
    assert (found.counts, found.exit_code) == ({"unchanged": 1}, 0)
    assert found.notes == [
        "no times were compared, since the hardware or TASK_QUEUE_ENABLE differs; time both on one kind"
    ]
    assert diff(*runs, fail_slower=True, environment=other_chip).exit_code == 2


def test_each_old_incident_explains_one_new_incident(write_run):
    def incident(previous_case, message):
        return Incident("crash", "b", [previous_case], 1, message)

    old = write_run("old.jsonl", {"a": "pass"}, incidents=[incident("a", "old")])
    incidents = [incident("c", "after another case"), incident("a", "known"), incident("a", "a second time")]
    found = diff_runs(Run(old), Run(write_run("new.jsonl", {"a": "pass"}, incidents=incidents)))
    assert (found.incidents, found.exit_code) == (["after another case", "a second time"], 1)


def test_a_missing_golden_exits_2_even_if_it_was_missing_before(diff):
    found = diff({"a": "missing"}, {"a": "missing"})
    assert (found.counts, found.exit_code) == ({"unchanged": 1}, 2)


@pytest.mark.parametrize(("new_run", "message"), [({"finished": False}, "unfinished"), ({"shard": (1, 2)}, "absent")])
def test_an_incomplete_run_is_refused(diff, new_run, message):
    with pytest.raises(GoldensError, match=message):
        diff({"a": "pass"}, {"a": "pass"}, **new_run)


@pytest.mark.parametrize(
    ("before", "after", "kind", "exit_code"),
    [
        ("pass", {"status": "pass"}, "unchanged", 0),
        ("pass", {"status": "fail"}, "regressed", 1),
        ("fail", {"status": "pass"}, "passes_elsewhere", 0),
        ("pass", {"status": "skip"}, "skipped", 0),
        ("pass", {"status": "skip", "unchecked": True}, "regressed", 2),
    ],
)
def test_two_runs_of_one_mode_each_are_paired_by_case(diff, before, after, kind, exit_code):
    compiled = {"a": after | {"mode": "compiled"}, "b": passing(mode="compiled")}
    environment = {"device": "npu", "chip": "A", "imported_code": "without what the compiler imports"}
    found = diff({"a": before, "b": "pass"}, compiled, planned={"compiled": ["a", "b"]}, environment=environment)
    assert [(change.change, change.mode) for change in found.changes] == [(kind, "compiled"), ("unchanged", "compiled")]
    assert (found.exit_code, found.versions) == (exit_code, ["mode eager -> compiled"])


@pytest.mark.parametrize(
    ("mode", "frames", "kind"),
    [
        ("compiled", ("k.py:3 in f",), "unchanged"),
        ("compiled", ("k.py:4 in f",), "regressed"),
        ("compiled", (), "regressed"),
        ("eager", ("k.py:3 in f",), "regressed"),
    ],
)
def test_only_another_mode_may_reword_an_exception(diff, mode, frames, kind):
    before = {"status": "error", "message": "RuntimeError: invalid shape", "frames": ("k.py:3 in f",)}
    after = {"status": "error", "message": "TorchRuntimeError: a fake call failed", "frames": frames, "mode": mode}
    assert diff({"a": before}, {"a": after}, planned={mode: ["a"]}).changes[0].change == kind
