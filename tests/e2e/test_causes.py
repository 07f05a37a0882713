"""The likely causes of real failures, in each command that shows them."""

import csv
import re
import shlex
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from workspace import DROPS_LAST, Workspace

SUITE = """
[[case]]
name = "rows"
op = "torch.cumsum"
matrix = { dtype = ["float32", "float64", "int32"], rows = [1, 2, 3], columns = [8, 16, 33, 40], dim = [0, -1] }
args = [{ shape = ["$rows", "$columns"], dtype = "$dtype", integers = [1, 9] }, "$dim"]
"""
KERNEL = """
import os
def launch(x):
    raise ValueError(f"<img src=x onerror=alert(1)> {os.environ['MY_TOKEN']} cannot take {list(x.shape)}")
def kernel(x, dim):
    if x.dtype == torch.int32 and "error" in os.environ["FAULTS"]:
        launch(x)
    result = x.cumsum(dim)
    if x.shape[dim] > 32 and "tail" in os.environ["FAULTS"]:
        result[:, 32:] = 0
    return result
"""
SECRET = "made-up-secret-4711"
WRONG = "`torch.cumsum` is wrong where the length along `dim` is above 32"


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    """A workspace with two runs. The kernel raises for int32 in both, and is wrong for long rows in the second."""
    workspace = Workspace(tmp_path_factory.mktemp("causes"))
    workspace.recorded("s.toml", SUITE)
    workspace.kernel = workspace.impl("torch.cumsum", KERNEL)
    for name, faults in (("old run.jsonl", "error"), ("new run.jsonl", "error tail")):
        workspace.done = workspace.replay(
            workspace.kernel, out=name, env={"FAULTS": faults, "MY_TOKEN": SECRET}, code=1
        )
    return workspace


def test_the_summary_opens_with_the_causes_and_their_places(nights):
    lines = [line for line in nights.done.out.splitlines() if line]
    file = nights.kernel.partition("=")[2].partition("=")[2].partition(":")[0]
    assert lines[1:3] == [
        "36 failures: 2 likely causes",
        '1. `torch.cumsum` raises "ValueError: <img src=x onerror=alert(1)> *** cannot take #" '
        f"at {file}:5 (from {file}:8) where `input` is int32: "
        "24 of 24 such cases, and none of the other 36",
    ]
    assert f"2. {WRONG}: 12 of 12 such cases, and none of the other 36" in nights.done.out
    assert "the smallest case is s/rows[dtype=float32,rows=1,columns=33,dim=-1]" in nights.done.out
    assert SECRET not in (nights.path / "new run.jsonl").read_text()


def test_json_needs_only_the_run_file_and_has_each_failure_once(nights, empty):
    empty.write("run.jsonl", (nights.path / "new run.jsonl").read_bytes())
    errors, wrong = empty.run("report", "run.jsonl", "--json", code=1).json
    for group, status in ((errors, "error"), (wrong, "fail")):
        assert sorted(group["cases"]) == sorted(
            item["case"] for item in nights.done.results if item["status"] == status
        )
    assert wrong["cause"].startswith(WRONG) and (wrong["count"], wrong["smallest"]) == (12, wrong["cases"][0])


def test_the_command_of_a_cause_writes_a_repro_that_fails(nights):
    command = nights.run("report", "new run.jsonl", "--json", code=1).json[1]["repro"]
    assert f"   {command}\n" in nights.done.out
    nights.run(*shlex.split(command)[1:])
    (script,) = nights.path.glob("repro-*/repro.py")
    done = subprocess.run([sys.executable, script], env={"FAULTS": "tail"}, capture_output=True, text=True)
    assert done.returncode == 1 and "1 of 33 elements are wrong" in done.stdout, done.stderr


def test_each_report_has_the_causes(nights):
    nights.run("report", "new run.jsonl", "--junit=r.xml", "--markdown=r.md", "--csv=r.csv", code=1)
    properties = ElementTree.parse(nights.path / "r.xml").findall("testsuite/properties/property")
    assert properties[1].get("name") == "cause 2" and properties[1].get("value").startswith(WRONG)
    rows = csv.DictReader((nights.path / "r.csv").open(newline=""))
    assert {row["status"] for row in rows if row["cause"].startswith(WRONG)} == {"fail"}
    markdown = (nights.path / "r.md").read_text()
    assert markdown.split("\n\n")[2] == "36 failures: 2 likely causes" and "<img" not in markdown


@pytest.mark.parametrize("command", ["diff", "history"])
def test_diff_and_history_group_only_what_is_new(nights, command):
    arguments, code = (command, "old run.jsonl", "new run.jsonl"), int(command == "diff")
    heading, _, first, *_ = nights.run(*arguments, code=code).out.splitlines()
    assert heading.startswith("12 new failures") and heading.endswith(": 1 likely cause")
    assert first.startswith(f"1. {WRONG}")
    assert [line["cause"] for line in nights.run(*arguments, "--json", code=code).json if "cause" in line] == [
        first[3:]
    ] * 12


def test_diff_checks_its_report_paths_first(nights):
    done = nights.run("diff", "old run.jsonl", "new run.jsonl", "--html", "golden_store/format.json", code=2)
    assert "format.json" in done.text and not done.out


def test_excuse_takes_one_cause(nights, empty):
    empty.copy_store(nights.store)
    run = nights.path / "new run.jsonl"
    name = empty.run("report", run, "--json", code=1).json[1]["id"]
    assert f"cause {name}: " in nights.done.out
    assert "this run has no cause 'other'" in empty.run("excuse", run, "--cause=other", "--reason=known", code=2).text
    done = empty.run("excuse", run, "--cause", name, "--reason=known")
    assert "added 12 known failures" in done.out and "24 failures have other causes" in done.text
    later = empty.replay(empty.impl("torch.cumsum", KERNEL), env={"FAULTS": "error tail", "MY_TOKEN": SECRET}, code=1)
    assert "24 failures: 1 likely cause" in later.out and "24 error, 12 xfail, 36 pass" in later.out


@pytest.mark.slow
def test_the_pages_open_on_the_causes_and_filter_by_them(nights, page):
    nights.run("report", "new run.jsonl", "--html=r.html", code=1)
    page.goto((nights.path / "r.html").as_uri())
    assert page.locator(".cause > button").all_inner_texts() == ["24 failures", "12 failures"]
    assert "<img src=x" in page.inner_text(".cause p") and page.locator("img").count() == 0
    page.locator(".cause > button").last.click()
    assert page.locator("#rows .row .label").all_inner_texts() == ["fail"] * 12
    page.click("#cause")
    assert page.inner_text("#shown") == "1 to 72 of 72"
    for command, code in (("diff", 1), ("history", 0)):
        nights.run(command, "old run.jsonl", "new run.jsonl", f"--html={command}.html", code=code)
        page.goto((nights.path / f"{command}.html").as_uri())
        page.click(".cause > button")
        assert page.inner_text("#shown") == "1 to 12 of 12"


def test_a_crash_deep_in_a_stack_keeps_its_place(small):
    kernel = """
import copy, ctypes
class Crashes:
    def __deepcopy__(self, memo):
        ctypes.string_at(0)
def kernel(x, *args, **kwargs):
    nested = Crashes()
    for _ in range(30):
        nested = [nested]
    copy.deepcopy(nested)
"""
    done = small.replay("small/sum[rows=4]", small.impl("torch.sum", kernel), code=1)
    assert re.search(r"crashes with SIGSEGV at \S+:6 \(from \S+:11\)", done.out)


def test_the_summary_names_saved_outputs_from_the_current_folder(small):
    (small.path / "runs").mkdir()
    done = small.replay(small.impl("torch.sum", DROPS_LAST), out="runs/red.jsonl", code=1)
    assert (small.path / re.search(r"outputs saved in (.*)", done.out)[1]).is_file()
