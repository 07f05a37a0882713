"""Captures a training step and distilgpt2's forward pass, replays both with scalar kernels, and plants a fault.

Needs transformers, and downloads distilbert/distilgpt2.
"""

import sys
import tempfile
from pathlib import Path

from support import ROOT, SCALAR_KERNELS, goldens, replay

LANGUAGE_MODEL = """
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

name = "distilbert/distilgpt2"
tokens = AutoTokenizer.from_pretrained(name)("A golden file holds what an operator should give.", return_tensors="pt")
with torch.no_grad():
    AutoModelForCausalLM.from_pretrained(name)(**tokens)
"""
FAULTY_OP = "torch.ops.aten.addmm.default"
FAULT = """
import torch

def drops_last_term(bias, left, right, **scales):
    return torch.addmm(bias, left[:, :-1], right[:-1], **scales)
"""


def check(folder, suite, script):
    store, eager = folder / suite, ("--device=cpu", "--mode=eager")
    goldens("init", "--empty", "--store", store)
    print(goldens("capture", "--store", store, "--suite", suite, "--", script))
    goldens("record", "--store", store)
    results = replay(store, folder / "run.jsonl", *eager, env=SCALAR_KERNELS)
    alarms = [result for result in results if result["status"] != "pass"]
    planted = replay(store, folder / "run.jsonl", *eager, f"--impl={FAULTY_OP}={folder}/fault.py:drops_last_term")
    failed = {result["case"] for result in planted if result["status"] != "pass"}
    affected = {result["case"] for result in planted if result["op"] == FAULTY_OP}
    megabytes = sum(path.stat().st_size for path in store.rglob("*.h5")) / 1e6
    print(f"{suite}: {len(results)} cases in {megabytes:.0f} MB; {len(alarms)} fail with scalar kernels.")
    print(*(f"  {result['case']}: {result['message']}\n" for result in alarms), end="")
    print(f"With a fault in addmm, {len(failed & affected)} of its {len(affected)} cases fail,", end=" ")
    print(f"and {len(failed - affected)} others.\n")
    return not alarms and failed == affected


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "fault.py").write_text(FAULT)
        (folder / "language_model.py").write_text(LANGUAGE_MODEL)
        scripts = {"convnet": ROOT / "tests/inputs/train_convnet.py", "distilgpt2": folder / "language_model.py"}
        return int(not all([check(folder, suite, script) for suite, script in scripts.items()]))


if __name__ == "__main__":
    sys.exit(main())
