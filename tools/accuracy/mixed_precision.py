"""Check `goldens capture` on mixed precision and routing: a decoder under autocast, and a mixture of experts.

The model "decoder" is a training step of the pretrained DistilGPT2 under bfloat16 autocast. To save time, it keeps only
its 4,096 commonest tokens. All six blocks run, but only the first and the last are recorded. The models "moe-generate"
and "moe-train" are a small Mixtral in bfloat16, with random weights.

The check "alarms" replays each module capture with the scalar kernels, and one case of each class of module under
inductor. The check "faults" plants five bugs, and the first divergence must name the correct module and pass. It exits
1 on a false alarm or a missed bug.

Run it as `python -m tools.accuracy.mixed_precision`. It needs transformers 5, and downloads the decoder.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

from tools.accuracy.capture_models import COMPILED, EAGER, KERNELS, fault_variables
from tools.support import ANY_EXIT, SCALAR_KERNELS, exit_status, goldens, listed, print_alarms, print_table, replay

MODELS = ("decoder", "moe-generate", "moe-train")
MIDDLE_BLOCKS = re.compile(r"model/transformer\.h\.[1-4]\b")
# Each bug of tools/kernels/mixed_faults.py, with its model, and the module and pass in which it first goes wrong.
FAULTS = {
    "scale_of_wider_head": ("decoder", "transformer.h.0.attn, forward"),
    "early_saturation": ("decoder", "transformer.h.5.mlp.act, backward"),
    "coarse_keys": ("moe-generate", "model.layers.0.mlp.gate, forward"),
    "lost_last_row": ("moe-train", "model.layers.0.mlp.experts, forward"),
    "sum_misses_last_expert": ("moe-train", "model.layers.1.mlp.gate, backward"),
}


def recorded(folder, model):
    """Return a store with the module capture of ``model``, and the names of the cases that are recorded in it.

    A capture that is already in ``folder`` is used again, and so are its goldens.
    """
    store = folder / model
    if not (store / "captured").exists():
        goldens("init", "--empty", "--store", store)
        script = (KERNELS / "mixed_models.py", model)
        flags = "--suite=model", "--level=module", "--module=*"  # keep every block
        print(goldens("capture", "--store", store, *flags, "--", *script), flush=True)
        (store / "captured").touch()
    cases = [line["case"] for line in listed(store) if not MIDDLE_BLOCKS.match(line["case"])]
    goldens("record", "--store", store, *cases)
    return store, cases


def check_alarms(stores):
    """Replay each capture with the scalar kernels, and one case of each class of module compiled. Print a table.

    ``stores`` has the result of ``recorded`` for each model. Return whether there is no false alarm.
    """
    rows = []
    for model, (store, cases) in stores.items():
        scalar = replay(store, store / "scalar.jsonl", *cases, *EAGER, env=SCALAR_KERNELS)
        compiled = replay(store, store / "compiled.jsonl", *one_of_each_class(scalar), *COMPILED)
        for kernels, found in (("scalar", scalar), ("inductor", compiled)):
            uninformative = sum(bool(result.get("blind")) for result in found)
            ran = [result for result in found if not is_declined(result)]
            if all(result.get("blind") for result in ran):
                sys.exit(f"{model}, {kernels}: no case was judged, since each is uninformative or was not compiled")
            rows.append((model, kernels, len(found), uninformative, len(found) - len(ran), print_alarms(ran)))
    print_table(("Model", "Kernels", "Cases", "Blind", "Not compiled", "False alarms"), rows)
    return not any(alarms for *_, alarms in rows)


def is_declined(result):
    """Return whether dynamo could not trace the case, as in a loop over experts whose sizes depend on the routing."""
    return result["status"] == "skip" and "data-dependent" in result["message"]


def one_of_each_class(found):
    """Return a case for each class of module in the results ``found``.

    It is the earliest call with an informative golden, if there is one. A module's single fused ops are left out.
    """
    cases = {}
    for result in sorted(found, key=lambda result: (bool(result.get("blind")), result["module"]["began"])):
        if result["module"].get("extent") != "call":
            cases.setdefault(result["module"]["kind"], result["case"])
    return cases.values()


def check_faults(stores):
    """Plant each bug whose model is in ``stores``, and print a table. Return whether each is named correctly."""
    rows = [
        (fault, model, place, first_divergence(fault, *stores[model]))
        for fault, (model, place) in FAULTS.items()
        if model in stores
    ]
    print_table(("Fault", "Model", "First goes wrong in", "Named"), rows)
    return all(place == named for *_, place, named in rows)


def first_divergence(fault, store, cases):
    """Replay ``cases`` with the bug ``fault`` planted. Return the module and pass that are named, or None."""
    flags = ("--out", store / f"{fault}.jsonl", "--keep-outputs=0", "--import=mixed_faults", *EAGER)
    variables = fault_variables("") | {"PLANTED_MIXED_FAULT": fault}
    output = goldens("replay", "--store", store, *cases, *flags, allow=ANY_EXIT, env=variables)
    named = re.search(r"^first divergence \(eager\): ([\w.]+)(.*)", output, re.MULTILINE)
    return named and f"{named[1]}, {'backward' if 'in its gradients' in named[2] else 'forward'}"


CHECKS = {"alarms": check_alarms, "faults": check_faults}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CHECKS, action="append")
    parser.add_argument("--model", choices=MODELS, action="append")
    parser.add_argument("--keep", type=Path, help="a folder for the stores, which a later run uses again")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        stores = {model: recorded(arguments.keep or Path(scratch), model) for model in arguments.model or MODELS}
        for store, _ in stores.values():
            for run_file in store.glob("*.jsonl"):
                run_file.unlink()
        are_correct = [CHECKS[name](stores) for name in arguments.only or CHECKS]
    return exit_status(all(are_correct), [])


if __name__ == "__main__":
    sys.exit(main())
