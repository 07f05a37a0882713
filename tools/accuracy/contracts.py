"""Count the right and wrong serving kernels that are misjudged on cases generated from contracts.

The kernels are those for paged attention in tools/kernels/serving/first/, and all in tools/kernels/contracts/. A right
kernel must pass every generated case. A wrong kernel must fail on at least one generated case of each dtype.

Run it as `python -m tools.accuracy.contracts`. It exits 1 if a kernel is misjudged.
"""

import argparse
import runpy
import shutil
import sys
import tempfile
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path

from tools.support import ROOT, exit_status, goldens, print_alarms, print_table, replay

# Each folder under tools/kernels/, with the start of the names of its ops that have a contract.
SETS = {"serving/first": "paged_attention", "contracts": ""}


def runs_of_each_kernel(folder, prefix, flags, scratch):
    """Generate cases with ``flags`` from the suite in ``folder``, and yield (name, label, results) for each kernel."""
    store, seeds = scratch / "store", f"suite/{prefix}*"
    goldens("init", "--empty", "--store", store)
    shutil.copy(folder / "suite.py", store / "cases")
    goldens("record", seeds, "--store", store, "-j1")
    goldens("generate", "--suite=hard", f"--from={seeds}", *flags, "--store", store, "-j1")
    goldens("record", "hard", "--store", store, "-j1")
    by_op = defaultdict(list)
    for kernel in runpy.run_path(str(folder / "kernels.py"))["KERNELS"]:
        if kernel[0].startswith(prefix):
            by_op[kernel[0]].append(kernel)
    for number, row in enumerate(zip_longest(*by_op.values())):  # one replay takes one kernel of every op
        kernels = list(filter(None, row))
        impls = [f"--impl=hard:{op}={folder / 'kernels.py'}:{name}" for op, name, _ in kernels]
        found = replay(store, scratch / f"{number}.jsonl", "hard", *impls, "--device=cpu", "--mode=eager", "-j1")
        for op, name, label in kernels:
            yield name, label, [result for result in found if result["op"] == f"hard:{op}"]


def dtypes_of(found):
    return {result["traits"]["dtype"] for result in found}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=int, default=40, help="the number of cases for each op")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", choices=SETS, help="use only this folder")
    args = parser.parse_args()
    flags, rows = [f"--limit={args.limit}", f"--seed={args.seed}"], []
    for folder, prefix in [(args.set, SETS[args.set])] if args.set else SETS.items():
        with tempfile.TemporaryDirectory() as scratch:
            for name, label, found in runs_of_each_kernel(
                ROOT / "tools/kernels" / folder, prefix, flags, Path(scratch)
            ):
                failed = [result for result in found if result["status"] == "fail"]
                is_as_labelled = not print_alarms(found) if label == "right" else dtypes_of(failed) == dtypes_of(found)
                rows.append((name, label, len(found), len(failed), "yes" if found and is_as_labelled else "NO"))
    print_table(("Kernel", "Is", "Cases", "Failed", "Judged correctly"), rows)
    return exit_status(all(row[-1] == "yes" for row in rows), [])


if __name__ == "__main__":
    sys.exit(main())
