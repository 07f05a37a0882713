"""A program's own name is a digest, so reports must say what it is."""

import pytest

from goldens.model.modules import ModuleCall
from goldens.report import files, terminal
from goldens.report.table import of_diff, of_run
from goldens.runs.diffing import diff_runs
from goldens.runs.reading import Run

OPS = ("torch.sigmoid", "torch.Tensor.exp", "torch.Tensor.__mul__")
PROGRAM = {"op": "program.0123456789ab", "inner_ops": OPS}
MODULE = PROGRAM | {"module": ModuleCall("Net", "layers.1", "Gate", 0, 1, OPS)}


@pytest.mark.parametrize(
    ("fields", "title", "note"),
    [
        (MODULE, "Gate: sigmoid, exp, mul", "layers.1 (Gate in Net)"),
        (PROGRAM, "program.0123456789ab: sigmoid, exp, mul", "sigmoid, exp, mul"),
    ],
)
@pytest.mark.parametrize("is_removed", [False, True])
def test_every_report_says_what_a_program_is(write_run, fields, title, note, is_removed):
    passing = Run(write_run("old.jsonl", {"s/c": {"status": "pass", **fields}}))
    failing = Run(write_run("new.jsonl", {"s/c": {"status": "fail", **fields}}))
    diff = diff_runs(passing, Run(write_run("other.jsonl", {"s/d": "pass"})) if is_removed else failing)
    lines = list(terminal.diff_lines(diff))
    assert f"\n{title}" in lines and note in "".join(lines)
    assert note in "".join(terminal.run_lines(failing, of_run(failing)))
    for table in (of_run(failing), of_diff(diff)):
        assert next(table.rows()).op_title == title
        assert [name for name, form in files.FORMATS.items() if note not in "".join(form.render(table))] == []
