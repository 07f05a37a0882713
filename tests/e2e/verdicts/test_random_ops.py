"""A random case goes through the commands as any other case does."""

import subprocess
import sys

CASES = """
[[case]]
name = "noise"
op = "torch.randn"
args = [[3, 2, 2, 4, 5]]

[[case]]
name = "dropout"
op = "torch.nn.functional.dropout"
args = [{ shape = [8, 40], dtype = "bfloat16", constant = 3 }, 0.25]
grad = true
"""
UNSCALED = "import torch\ndef kernel(x, p=0.5):\n    return x * (torch.rand(x.shape) >= p)\n"


def test_a_random_case_records_travels_fails_and_reproduces(empty):
    empty.recorded("s.toml", CASES)
    assert "240 draws of normal(0, 1)" in empty.run("show", "s/noise").out
    assert "0 or 4, by a draw of Bernoulli(0.75)" in empty.run("show", "s/dropout", "--index=0,1").out
    empty.run("pack", "-o", "s.goldens")
    assert empty.replay("--store=s.goldens").statuses() == {"noise": "pass", "dropout": "pass"}
    done = empty.replay("s/dropout", empty.impl("torch.nn.functional.dropout", UNSCALED), out="wrong.jsonl", code=1)
    assert "wrong scale" in done.text
    empty.run("repro", "s/dropout", "--run", "wrong.jsonl", "-o", "bug")
    repro = subprocess.run([sys.executable, empty.path / "bug/repro.py"], capture_output=True, text=True, cwd="/")
    assert repro.returncode == 1 and "wrong scale" in repro.stdout
