"""Check `capture --dump` and `replay --dump` on real dumps that msprobe writes of pretrained models.

Each dump is one forward and one backward pass on the CPU. It is made with torch's scalar kernels, so that its results
do not come from the kernels that record the goldens. For each dump, at least 90% of the forward calls must be cases.

- A `tensor` dump must give no false alarm. One result is then made too large (by 0.1% in float32, and 5% in half
  precision), and only its call must fail. Then all results are, which shows how many calls would catch that. Each
  float32 result that changes must be caught.
- The cases of a `statistics` dump must pass on the CPU, and `replay --dump` must judge none of them.

Run it as `python -m tools.accuracy.msprobe_dumps`. It exits 1 if a check fails. It downloads the models, and needs
transformers and mindstudio-probe, which may be in another environment (`--python`).
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch

from goldens.engine.dumps.reading import tensor_nodes
from tools.support import ROOT, SCALAR_KERNELS, exit_status, goldens, listed, print_alarms, print_table, replay

DUMPS = (
    *("llama-float32-tensor", "bert-float32-tensor", "resnet-float32-tensor"),
    *("llama-bfloat16-tensor", "bert-float16-tensor", "gpt2-autocast-tensor"),
    *("llama-bfloat16-statistics", "resnet-float32-statistics", "gpt2-float32-statistics"),
)
FACTORS = {torch.float32: 1.001, torch.float16: 1.05, torch.bfloat16: 1.05}
HEADING = ("Dump", "Forward calls", "Forward cases", "Backward cases", "Blind", "False alarms", "One fault", "Caught")


@contextmanager
def too_large(folder, entries):
    """Scale the results of ``entries`` in the dump ``folder`` during the block. Give the calls that changed.

    The calls are given by name, each with whether it has a float32 result that changed.
    """
    originals, changed = {}, {}
    try:
        for name, entry in entries.items():
            for node in tensor_nodes(entry["output"]):
                if "data_name" not in node:
                    continue
                file = folder / "dump_tensor_data" / node["data_name"]
                values = torch.load(file, weights_only=True)
                if values.dtype in FACTORS and not torch.equal(scaled := values * FACTORS[values.dtype], values):
                    originals[file] = file.read_bytes()
                    torch.save(scaled, file)
                    changed[name] = changed.get(name, False) or values.dtype == torch.float32
        yield changed
    finally:
        for file, content in originals.items():
            file.write_bytes(content)


def failing(store, folder):
    """Return the names of the calls that `replay --dump` fails."""
    found = replay(store, store / "faulty.jsonl", "--dump", folder, "--keep-outputs=0")
    return {result["case"].partition("/")[2] for result in found if result["status"] == "fail"}


def check_faults(store, folder, entries):
    """Make one result of the dump wrong, and then all. ``entries`` has the calls that are cases.

    Return whether the verdicts are correct, and the last two cells of the dump's row.
    """
    products = [name for name in entries if name.split(".")[1] in ("linear", "addmm", "conv2d")]
    chosen = products[len(products) // 2]
    with too_large(folder, {chosen: entries[chosen]}):
        is_named = failing(store, folder) == {chosen}
    with too_large(folder, entries) as changed:
        caught = failing(store, folder)
    for name in sorted(changed.keys() - caught):
        print(f"  missed {name}" + " in float32" * changed[name])
    is_sharp = all(name in caught for name, is_float32 in changed.items() if is_float32)
    cells = "named alone" if is_named else "NOT NAMED ALONE", f"{len(caught)} of {len(changed)}"
    return is_named and is_sharp and caught <= changed.keys(), cells


def check(root, name, store):
    """Capture, record and judge the dump ``name`` under ``root``. Return whether all is correct, and its row."""
    (index,) = (root / name).rglob("dump.json")
    entries = json.loads(index.read_text())["data"]
    goldens("init", "--empty", "--store", store)
    print(f"{name}:\n" + goldens("capture", "--store", store, "--suite=dumped", "--dump", root / name), flush=True)
    goldens("record", "--store", store)
    cases = [line["case"].partition("/")[2] for line in listed(store)]
    calls, forward = (sum(call.endswith(".forward") for call in names) for names in (entries, cases))
    found = replay(store, store / "dump.jsonl", "--dump", root / name)
    if name.endswith("statistics"):
        is_correct, cells = all(result.get("unchecked") for result in found), ("", "")
        found = replay(store, store / "cpu.jsonl", "--device=cpu", "--mode=eager", env=SCALAR_KERNELS)
    else:
        is_correct, cells = check_faults(store, index.parent, {case: entries[case] for case in cases})
        found = [result for result in found if entries[result["case"].partition("/")[2]]["output"] != [None]]
    blind, alarms = sum(bool(result.get("blind")) for result in found), print_alarms(found)
    row = (name, calls, forward, len(cases) - forward, blind, alarms, *cells)
    return is_correct and not alarms and forward >= 0.9 * calls, row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=DUMPS, help="MODEL-PRECISION-TASK; see dumped_models.py")
    parser.add_argument("--python", default=sys.executable, help="a Python that has mindstudio-probe and transformers")
    parser.add_argument("--keep", type=Path, help="a folder for the dumps, which a later run uses again")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.keep or Path(scratch)
        if absent := [name for name in arguments.names if not (root / name).exists()]:
            script = ROOT / "tools/kernels/dumped_models.py"
            subprocess.run([arguments.python, script, root, *absent], env=os.environ | SCALAR_KERNELS, check=True)
        outcomes = [check(root, name, Path(scratch, f"store-{name}")) for name in arguments.names]
    print_table(HEADING, [row for _, row in outcomes])
    return exit_status(all(is_correct for is_correct, _ in outcomes), [])


if __name__ == "__main__":
    sys.exit(main())
