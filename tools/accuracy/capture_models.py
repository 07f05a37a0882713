"""Check `goldens capture` on two real models: text generation with GPT-2, and a training step of ResNet-50.

The check "alarms" captures and replays both models, and measures the stores. The check "faults" plants bugs in GPT-2,
and the first divergence must name the correct module. The check "sharpness" makes one matrix product 0.1% too large,
and every block must fail. It exits 1 on a false alarm or a missed bug. It exits 3 if the verdicts are correct, but a
store is too large.

Run it as `python -m tools.accuracy.capture_models`. It needs transformers, and downloads both models.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from pathlib import Path

from tools.support import ROOT, SCALAR_KERNELS, exit_status, goldens, print_alarms, print_table, replay, results

KERNELS = ROOT / "tools" / "kernels"
RUNS = [("generate", "float32"), ("generate", "bfloat16"), ("train", "float32")]
BLOCK_KINDS = ("GPT2Block", "ResNetEmbeddings", "ResNetBottleNeckLayer")
MAX_STORE_RATIO = 1.5  # a module capture's size, over that of the weights and the distinct activations
EAGER_FAULTS = """short_index no_causal_mask last_key_lost long_inner_axis wide_product half_variance unsigned_cube
    stale_cache late_overflow""".split()  # noqa: SIM905
COMPILED_FAULT = "fused_norm"
PRODUCTS = ("c_attn", "scores", "mixing", "attn_proj", "c_fc", "mlp_proj")
EAGER, COMPILED = ("--device=cpu", "--mode=eager"), ("--device=cpu", "--mode=compiled")


def fault_variables(fault):
    """Return the environment variables that plant the bug ``fault`` of tools/kernels/model_faults.py."""
    return {"PLANTED_FAULT": fault, "PYTHONPATH": os.pathsep.join([str(KERNELS), os.environ.get("PYTHONPATH", "")])}


def run_model(*run, env=None):
    """Run tools/kernels/real_models.py without capture, and return the JSON summary that it prints."""
    return json.loads(goldens(*run, command=[sys.executable, KERNELS / "real_models.py"], env=env))


def captured(folder, level, run):
    """Return a store with the recorded capture of ``run`` at ``level``. Reuse one that is already in ``folder``."""
    store = folder / "-".join([level, *run])
    if not (store / "recorded").exists():
        goldens("init", "--empty", "--store", store)
        script = (KERNELS / "real_models.py", *run)
        flags = "--suite=model", "--level", level, *["--module=*"] * (level == "module")  # keep every block
        print(goldens("capture", "--store", store, *flags, "--", *script), flush=True)
        goldens("record", "--store", store)
        (store / "recorded").touch()
    return store


def check_alarms(folder):
    """Replay each capture with the scalar kernels, and one block of each kind compiled. Print a table.

    Return whether all the verdicts are correct, and the size targets that are missed.
    """
    rows, is_correct, missed = [], True, []
    for run in RUNS:
        summary = run_model(*run, "--sizes")
        for level in ("module", "op"):
            store = captured(folder, level, run)
            scalar = replay(store, store / "scalar.jsonl", *EAGER, env=SCALAR_KERNELS)
            blocks = {result["module"]["kind"]: result["case"] for result in scalar if is_block(result)}
            compiled = replay(store, store / "compiled.jsonl", *blocks.values(), *COMPILED) if blocks else []
            size = sum(path.stat().st_size for path in store.rglob("*.h5"))
            tensors = summary["weight_bytes"] + summary["activation_bytes"]
            ratio, with_gradients = size / tensors, size / (tensors + summary["weight_gradient_bytes"])
            alarms, uninformative = print_alarms(scalar), sum(bool(result.get("blind")) for result in scalar)
            passes = sum(result["status"] == "pass" for result in compiled)
            print_alarms(compiled)
            cells = f"{passes} of {len(compiled)}", f"{size / 2**20:,.0f} MB", f"{ratio:.2f}", f"{with_gradients:.2f}"
            rows.append((" ".join(run), level, len(scalar), alarms, uninformative, *cells))
            is_correct &= not alarms and (level == "op" or 0 < passes == len(compiled))
            if level == "module" and ratio > MAX_STORE_RATIO:
                missed.append(f"the store {store.name} is {ratio:.2f} times its tensors, above {MAX_STORE_RATIO}")
    sizes = ("Store", "Ratio", "Ratio with the weights' gradients")
    print_table(("Run", "Level", "Cases", "Fail", "Blind", "Blocks that pass compiled", *sizes), rows)
    return is_correct, missed


def is_block(result):
    """Return whether ``result`` is for a whole block of the model, and not for a part of one."""
    module = result.get("module", {})
    return module.get("kind") in BLOCK_KINDS and "extent" not in module


def check_faults(folder):
    """Plant each bug in GPT-2, and print a table.

    Each bug must change the generated text, and the first divergence must name the module that first goes wrong. A bug
    in eager mode must also fail a case of the op capture. Return whether all of that holds, and no missed targets.
    """
    rows, answer = [], run_model(*RUNS[0])["answer"]
    modules, ops = (captured(folder, level, RUNS[0]) for level in ("module", "op"))
    for fault in (*EAGER_FAULTS, COMPILED_FAULT):
        summary, is_eager = run_model(*RUNS[0], env=fault_variables(fault)), fault != COMPILED_FAULT
        # Compiling all twelve blocks, and each module in them, would show no more.
        flags = EAGER if is_eager else ("model/transformer.h.0*[call=0*", *EAGER, "--mode=compiled")
        output = replayed_with(fault, modules, *flags)
        named = next(iter(re.findall(r"^first divergence \(\w+\): ([\w.]+)", output, re.MULTILINE)), None)
        failing = "not eager"
        if is_eager:
            replayed_with(fault, ops, *EAGER)
            failing = sum(result["status"] == "fail" for result in results(ops / f"{fault}.jsonl"))
        rows.append((fault, summary["answer"] != answer, summary["first_wrong"], named, failing))
        print(*rows[-1], flush=True)
    print_table(("Fault", "Changes the text", "First goes wrong in", "Named", "Op cases that fail"), rows)
    return all(changes and first == named and failing for _, changes, first, named, failing in rows), []


def replayed_with(fault, store, *flags):
    """Replay ``store`` with the bug ``fault`` planted, and return the output. The run file is saved in the store."""
    out = ("--out", store / f"{fault}.jsonl", "--keep-outputs=0")
    return goldens(
        "replay", "--store", store, *out, "--import=model_faults", *flags, allow=(0, 1), env=fault_variables(fault)
    )


def check_sensitivity(folder):
    """Make each matrix product of a GPT-2 block 0.1% too large in turn, and print a table.

    Return whether every block fails each time, and no missed targets.
    """
    rows, store = [], captured(folder, "module", RUNS[0])
    for product in PRODUCTS:
        replayed_with(f"larger_{product}", store, "--tag=GPT2Block", *EAGER)
        found = results(store / f"larger_{product}.jsonl")
        blocks = {result["module"]["path"] for result in found}
        failed = [result["module"]["path"] for result in found if result["status"] == "fail"]
        rows.append((product, len(set(failed)), len(blocks), len(failed), len(found)))
    print_table(("0.1% too large", "Blocks that fail", "Of", "Cases that fail", "Of"), rows)
    return all(0 < row[1] == row[2] for row in rows), []


CHECKS = {"alarms": check_alarms, "faults": check_faults, "sharpness": check_sensitivity}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CHECKS, action="append")
    parser.add_argument("--keep", type=Path, help="a folder for the stores, which a later run uses again")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        for run_file in folder.glob("*/*.jsonl"):
            run_file.unlink()
        are_correct, missed = zip(*[CHECKS[name](folder) for name in arguments.only or CHECKS])
    return exit_status(all(are_correct), sum(missed, []))


if __name__ == "__main__":
    sys.exit(main())
