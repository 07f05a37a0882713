import csv
import json
import time
from xml.etree import ElementTree

import h5py
import pytest
from workspace import Workspace

pytestmark = pytest.mark.slow

NAMES = ["<script>", "</script><img src=x onerror=alert(1)>", "a|b *c* [d](e)"]
SUITE = "".join(
    f"[[case]]\nname = '{name}'\nop = 'torch.sum'\nmatrix.dtype = ['float32', 'float16']\n"
    f"args = [{{ shape = [40, 33, {9 + number}], dtype = '$dtype', uniform = [1, 2] }}, 2]\n"
    for number, name in enumerate([*NAMES, "raises"])
)
KERNEL = """
def kernel(x, dim):
    result = x.sum(dim)
    if x.dtype == torch.float16:
        result[:, -3:] = 0
        if x.shape[2] == 12:
            raise ValueError("=cmd() \\x1b[31m \\x00 <b>")
    return result
"""


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("reports"))
    workspace.recorded("s.toml", SUITE)
    flags = ["--junit", "r.xml", "--html", "r.html", "--markdown", "r.md", "--csv", "r.csv"]
    workspace.done = workspace.replay(workspace.impl("torch.sum", KERNEL), *flags, code=1)
    return workspace


def test_the_terminal_explains_and_says_what_failures_share(reported):
    shown = reported.done.out
    assert "only the last 3 of 33 positions along axis 1 are wrong" in shown
    assert "`torch.sum` is wrong where `input` is float16: 3 of 3 such cases, and none of the other 4" in shown
    assert "\x1b" not in shown


def test_failing_outputs_are_saved_beside_the_run_up_to_a_size(reported):
    with h5py.File(reported.path / reported.done.of("<script>[dtype=float16]")["saved"]) as file:
        assert file["tensor0"].shape == (40, 33)
    done = reported.replay(reported.impl("torch.sum", KERNEL), "--keep-outputs", 0, out="none.jsonl", code=1)
    assert not any("saved" in result for result in done.results) and not (reported.path / "none.outputs").exists()


def test_users_text_stays_text(reported):
    (suite,) = ElementTree.parse(reported.path / "r.xml").getroot()
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["8", "3", "1"]
    assert "s/<script>[dtype=float16] (eager)" in [case.get("name") for case in suite.iter("testcase")]
    rows = list(csv.DictReader((reported.path / "r.csv").open(newline="")))
    assert len(rows) == 8 and {row["case"].partition("[dtype")[0][2:] for row in rows} == {*NAMES, "raises"}
    markdown = (reported.path / "r.md").read_text()
    assert "<script>" not in markdown and "<img" not in markdown and r"a\|b \*c\* \[d\](e)" in markdown


def test_a_cell_never_starts_a_formula(reported):
    lines = (reported.path / "run.jsonl").read_text().replace('"ValueError: =cmd', '"=cmd')
    reported.write("formula.jsonl", lines.encode())
    reported.run("report", "formula.jsonl", "--csv", "f.csv", code=1)
    assert ",'=cmd()" in (reported.path / "f.csv").read_text()


def test_a_later_report_is_the_same_and_an_unfinished_run_exits_2(reported):
    reported.run("report", "run.jsonl", "--html", "later.html", code=1)
    assert (reported.path / "later.html").read_text() == (reported.path / "r.html").read_text()
    reported.write("cut.jsonl", (reported.path / "run.jsonl").read_bytes().splitlines(True)[0])
    reported.run("report", "cut.jsonl", "--junit", "cut.xml", code=2)
    assert ElementTree.parse(reported.path / "cut.xml").getroot().get("errors") == "1"


def test_the_html_report_in_a_browser(reported, page):
    page.goto((reported.path / "r.html").as_uri())
    assert page.inner_text("#verdict") == "FAILED: 3 fail, 1 error, 4 pass"
    assert page.locator("#rows .row").count() == 8 and page.locator("img").count() == 0
    assert page.locator("#grid button").all_inner_texts() == ["4 of 4", "4"]
    page.fill("#search", "s/<script>")
    assert page.locator("#rows .row td:nth-child(2)").all_inner_texts()[0] == "s/<script>[dtype=float16]"
    painted = "map => [0, map.width - 1].map(x => map.getContext('2d').getImageData(x, 0, 1, 1).data[3] > 0)"
    assert page.eval_on_selector("canvas.map", painted) == [False, True]
    assert page.locator(".histogram > div").last.inner_text().split() == ["120", "more"]
    page.fill("#search", "")
    page.click("#grid button.good")
    assert page.locator("#rows .row .label").all_inner_texts() == ["pass"] * 4


def test_the_html_report_of_a_diff(reported, page):
    reported.replay(out="right.jsonl")
    reported.run("diff", "right.jsonl", "run.jsonl", "--html", "diff.html", "--junit", "diff.xml", code=1)
    page.goto((reported.path / "diff.html").as_uri())
    assert page.inner_text("#verdict") == "DIFFERENT: 4 regressed, 4 unchanged"
    assert ElementTree.parse(reported.path / "diff.xml").getroot().get("failures") == "4"


def test_the_html_report_stays_usable_at_20000_results(reported, page):
    header, *results, footer = reported.done.lines
    many = [
        {**result, "case": f"s/{n}{result['case']}", "op": f"op{n % 600}"} for n in range(2500) for result in results
    ]
    header = {**header, "planned": {"eager": [result["case"] for result in many]}}
    footer = {**footer, "counts": {status: count * 2500 for status, count in footer["counts"].items()}}
    reported.write("many.jsonl", "".join(json.dumps(line) + "\n" for line in [header, *many, footer]).encode())
    reported.run("report", "many.jsonl", "--html", "many.html", code=1)
    started = time.monotonic()
    page.goto((reported.path / "many.html").as_uri())
    assert page.inner_text("#shown") == "1 to 100 of 20000"
    page.click("#next")
    assert page.inner_text("#shown") == "101 to 200 of 20000"
    page.fill("#search", "s/2499s/")
    assert page.inner_text("#shown") == "1 to 8 of 8"
    assert time.monotonic() - started < 30
