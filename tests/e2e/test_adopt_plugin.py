"""`adopt` on the pytest files of a made-up plugin, which is not built and whose dependencies are missing."""

import os
import shutil
import subprocess
import sys

import pytest
import tomli
from workspace import TESTS, Workspace, snapshot

pytestmark = pytest.mark.slow

PLUGIN = TESTS / "inputs/plugin"
OPS = [
    *(f"torch.ops._C_toy.{name}" for name in ("cube", "cube_into", "cube_of_every_second", "powers")),
    *(f"absent_plugin.kernels.{name}" for name in ("scale_in_place", "scale_kernel")),
    "torch.ops.toy_declared.cube",
    "toy_plugin.square",
]
KERNELS = [f"--impl={op}={PLUGIN / 'kernels.py'}:{op.rpartition('.')[2]}" for op in OPS]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("plugin"))
    shutil.copytree(PLUGIN, workspace.path / "plugin", ignore=shutil.ignore_patterns("__pycache__"))
    workspace.run("init", "--empty")
    return workspace


@pytest.fixture(scope="module")
def done(workspace):
    before = snapshot(workspace.path / "plugin")
    done = workspace.run("adopt", "--suite=a", "--json", "--all", "--limit=3", "plugin/tests")
    assert snapshot(workspace.path / "plugin") == before
    return done


@pytest.fixture(scope="module")
def lines(done):
    return {line["test"].partition("::")[2]: line for line in done.json}


def of_class(lines, name):
    return {test.partition("::test_")[2]: line for test, line in lines.items() if test.startswith(name)}


def test_each_case_passes_a_right_kernel_and_fails_a_wrong_one(workspace, lines):
    linked = of_class(lines, "TestLinked")
    assert len(linked) == 16 and [line for line in linked.values() if line["cases"] != 1 or "reason" in line] == []
    workspace.run("record", "-j1")
    for variables, status in (({}, "pass"), ({"WRONG": "1"}, "fail")):
        replayed = workspace.replay("--tag=custom", *KERNELS, env=variables, code=int(status == "fail"))
        assert [result["status"] for result in replayed.results] == [status] * (len(linked) + 5)


def test_a_kernel_that_overwrites_an_input_fails_and_so_does_its_repro(workspace, lines):
    selected = "a/*test_fixture*", "a/*needs_a_driver*"
    workspace.run("record", *selected, "-j1")
    cube, square = KERNELS[0], KERNELS[-1]
    replayed = workspace.replay(*selected, cube, square, env={"OVERWRITE": "1"}, code=1)
    assert [[failure["tensor"] for failure in result["failures"]] for result in replayed.results] == [["args[0]"]] * 2
    workspace.run("repro", "a/test_ops.py::TestLinked::test_fixture.000", "--run=run.jsonl", "-o", "bug", cube)
    for variables, code in (({"OVERWRITE": "1"}, 1), ({}, 0)):
        command = [sys.executable, workspace.path / "bug/repro.py"]
        assert subprocess.run(command, env=os.environ | variables, capture_output=True).returncode == code


def test_a_function_runs_only_if_the_user_names_its_code(workspace, lines):
    workspace.run("record", "a/*needs_a_driver*", "-j1")
    replayed = workspace.replay("a/*needs_a_driver*", code=None)
    assert replayed.code != 0 and "--impl toy_plugin.square=" in replayed.results[0]["message"]


def test_nothing_that_depends_on_a_missing_package_or_an_unknown_write_is_guessed(lines):
    unsure = of_class(lines, "TestUnsure")
    assert {test: (line["cases"], line["kinds"][0]) for test, line in unsure.items()} == {
        "reference_is_missing": (0, "no sure reference"),
        "reference_is_another_kernel": (0, "no sure reference"),
        "branch_on_a_missing_value": (0, "no sure reference"),
        "result_is_the_argument": (0, "no sure reference"),
        "input_comes_from_a_written_tensor": (0, "needs the NPU's result"),
        "state_behind_a_view": (0, "needs the NPU's result"),
        "reference_reads_a_buffer": (0, "no sure reference"),
        "object": (0, "not an operator"),
        "expected_failure": (0, "skipped"),
        "unknown_fixture": (0, "stops early"),
    }
    assert "No module named 'absent_plugin'; install it" in unsure["reference_is_missing"]["reason"]
    assert "no fixture 'mocker'" in unsure["unknown_fixture"]["reason"]


def test_a_bound_is_read_on_either_side(lines):
    bounds = of_class(lines, "Bounds")
    assert bounds["upper_bound_first"]["cases"] == 1 and "weak" not in bounds["upper_bound_first"]
    assert bounds["lower_bound_first"]["cases"] == 0
    assert bounds["lower_bound_on_the_result"]["weak"][0].startswith("the case checks less than the test")


def test_a_grid_is_cut_to_sets_that_differ_and_the_rest_is_counted(workspace, lines):
    cases = tomli.loads((workspace.store / "cases/a.toml").read_text())["case"]
    grid = {case["name"].partition("::")[2]: case["args"][0] for case in cases if "test_grid" in case["name"]}
    assert {name: (tensor["shape"], tensor["dtype"]) for name, tensor in grid.items()} == {
        "test_grid[0].000": ([1, 8], "float32"),
        "test_grid[9].000": ([2, 16], "float16"),
        "test_grid[16].000": ([3, 24], "float32"),
    }
    assert "15 of the 18 parameter sets of test_grid; raise --limit" in lines["test_grid[0]"]["reason"]
    assert "at least 1" in workspace.run("adopt", "--suite=b", "--limit=0", "plugin", code=2).text


def test_the_summary_counts_the_cases_of_the_tested_ops_and_names_the_stubs(workspace, done, lines):
    assert lines["TestLinked::test_launch"]["custom_ops"] == {"absent_plugin.kernels.scale_kernel": 1}
    assert lines["test_stops_before_its_op"]["incidental"] == 1
    assert "21 of 22 cases are of the ops that the tests are about" in done.text
    assert "absent_server: No module named" in done.text and "toy_plugin: RuntimeError: there is no driver" in done.text
    assert list(workspace.listed("--tag=put-off")) == ["a/test_ops.py::TestLinked::test_put_off.000"]


def test_a_file_that_pytest_cannot_collect_has_its_reason(empty):
    test = "def test_a(): pass\n"
    empty.write("broken/conftest.py", "\nraise KeyError('a slip')")
    empty.write("broken/test_a.py", test)
    empty.write("t/test_b.py", "1 / 0\n" + test)
    empty.write("t/test_c.py", "import pytest\npytest.skip('not here', allow_module_level=True)\n" + test)
    script = """
        import pytest, torch, torch_npu
        from torch_npu.testing.testcase import TestCase, run_tests

        class T(TestCase):
            def test_a(self): torch.rand(9).npu().exp()

        if __name__ == "__main__":
            torch.npu.set_compile_mode(jit_compile=True)
            run_tests()
    """
    empty.write("t/test_d.py", script)
    empty.run("init", "--empty")
    broken, raising, skipped, _ = empty.run("adopt", "--suite=a", "--json", "-j1", "broken", "t").json
    assert broken["reason"].endswith("conftest.py, line 2: KeyError: 'a slip'")
    assert raising["reason"] == "cannot be loaded: line 1: ZeroDivisionError: division by zero"
    assert skipped["reason"] == "skipped: the file skips it: not here"
    (case,) = tomli.loads((empty.store / "cases/a.toml").read_text())["case"]
    assert case["npu"] == {"jit_compile": True}
