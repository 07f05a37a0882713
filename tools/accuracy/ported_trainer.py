"""Check `goldens capture` on a `transformers` Trainer step that was ported to an NPU, and is not modified.

The script, tools/kernels/ported_trainer.py, uses gradient checkpointing and bfloat16 autocast. It trains two blocks of
the pretrained DistilGPT2 with reentrant checkpoints, and a small Llama with non-reentrant ones. Each capture must pass
with the CPU's scalar kernels, and must cover nearly all of its forward and backward passes. Then a wrong gradient is
planted in an op that runs only inside the checkpoints, and the first divergence must name its module in the last block.
It exits 1 on a false alarm, a missed bug, or too little coverage.

Run it as `python -m tools.accuracy.ported_trainer`. It needs transformers 5 and accelerate, and downloads DistilGPT2.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

from tools.accuracy.capture_models import EAGER, KERNELS
from tools.accuracy.mixed_precision import first_divergence
from tools.support import SCALAR_KERNELS, exit_status, goldens, print_alarms, print_table, replay

# For each model: its kind of checkpoint, a bug of tools/kernels/mixed_faults.py, and where that first goes wrong.
RUNS = {
    "gpt2": ("reentrant", "early_saturation", "transformer.h.1.mlp.act, backward"),
    "llama": ("non-reentrant", "larger_silu_gradient", "model.layers.1.mlp.act_fn, backward"),
}
MIN_COVERAGE = 0.8  # of each pass. The rest is dropout, and the sums of gradient accumulation.


def check(folder, model):
    """Capture, record and replay ``model`` in ``folder``. Return its row of the table, and whether all is correct."""
    checkpoint, fault, place = RUNS[model]
    store = folder / model
    goldens("init", "--empty", "--store", store)
    script = (KERNELS / "ported_trainer.py", model, checkpoint)
    output = goldens("capture", "--store", store, "--suite=model", "--level=module", "--", *script)
    print(output, flush=True)
    passes = re.search(r"forward ([\d,]+) of ([\d,]+), backward ([\d,]+) of ([\d,]+)", output)
    forward, all_forward, backward, all_backward = (int(number.replace(",", "")) for number in passes.groups())
    goldens("record", "--store", store)
    found = replay(store, store / "scalar.jsonl", *EAGER, env=SCALAR_KERNELS)
    alarms, uninformative = print_alarms(found), sum(bool(result.get("blind")) for result in found)
    named = first_divergence(fault, store, [])
    covered = f"{forward} of {all_forward}", f"{backward} of {all_backward}"
    is_covered = min(forward / all_forward, backward / all_backward) >= MIN_COVERAGE
    row = model, checkpoint, *covered, len(found), uninformative, alarms, named
    return row, is_covered and not alarms and named == place


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=RUNS, action="append")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the stores")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows, are_correct = zip(*(check(arguments.keep or Path(scratch), model) for model in arguments.model or RUNS))
    print_table(("Model", "Checkpoint", "Forward", "Backward", "Cases", "Blind", "False alarms", "Named"), rows)
    return exit_status(all(are_correct), [])


if __name__ == "__main__":
    sys.exit(main())
