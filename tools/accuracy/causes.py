"""Check that `goldens report` groups the failures of planted faults by their real causes.

Each set of tools/kernels/planted_faults.py has nine faults in three ops, and is replayed on 900 generated cases. A
failure belongs to the first fault that acted on it. A group is led by the fault that has the most failures in it. The
script exits 1 if a set has more than 18 groups, or if under 90% of its failures are in a group that their fault leads.

Run it as `python -m tools.accuracy.causes`. It needs the `opinfo` extra, and about ten minutes.
"""

import argparse
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tools.kernels.planted_faults import SETS
from tools.support import ROOT, goldens, likely_causes, print_table, replay, results

KERNELS = ROOT / "tools/kernels/planted_faults.py"
CASES_PER_OP, MAX_GROUPS, MIN_SHARE = 300, 18, 0.9


def run_of(number, folder):
    """Return the run file of the set ``number``. Its store and the run are made only if ``folder`` lacks them."""
    ops = SETS[number]
    store, run_file = folder / "-".join(ops), folder / f"{number}.jsonl"
    if not store.exists():
        goldens("init", "--empty", "--store", store)
        flags = "--suite=generated", f"--limit={CASES_PER_OP}", *(f"--op={op}" for op in ops)
        goldens("generate", "--store", store, "-j1", *flags)
        goldens("record", "--store", store, "-j1")
    if not run_file.exists():
        kernels = [f"--impl=torch.{op}={KERNELS}:{op}_{number}" for op in ops]
        replay(store, run_file, "--device=cpu", "--mode=eager", "--keep-outputs=0", "-j1", *kernels)
    return run_file


def fault_of(result):
    """Return the first fault that acted in the last call of the failing ``result``."""
    found = re.search("^planted: (.*)", result.get("log", "").rpartition("called\n")[2], re.MULTILINE)
    return found[1] if found else "not planted"


def score(run_file, is_verbose):
    """Return the numbers of failures, faults that were seen, groups, and failures in a group that their fault leads."""
    failures = [result for result in results(run_file) if result["status"] not in ("pass", "skip")]
    faults = {result["case"]: fault_of(result) for result in failures}
    groups = likely_causes(run_file)
    if not faults or sorted(case for group in groups for case in group["cases"]) != sorted(faults):
        sys.exit(f"the groups of {run_file} do not hold each failure exactly once")
    members = [Counter(faults[case] for case in group["cases"]) for group in groups]
    for group, counts in zip(groups, members) if is_verbose else ():
        print(f"{group['cause']}\n    {dict(counts.most_common())}")
    return len(faults), len(set(faults.values())), len(groups), sum(max(counts.values()) for counts in members)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", type=int, default=list(SETS))
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="work here, and reuse the stores and runs here")
    parser.add_argument("--verbose", action="store_true", help="print each group, and the faults in it")
    options = parser.parse_args()
    rows, is_met = [], True
    with tempfile.TemporaryDirectory() as scratch:
        for number in options.sets:
            failures, faults, groups, led = score(run_of(number, options.keep or Path(scratch)), options.verbose)
            rows.append([number, ", ".join(SETS[number]), failures, faults, groups, f"{led / failures:.1%}"])
            is_met &= groups <= MAX_GROUPS and led >= MIN_SHARE * failures
    print_table(["Set", "Ops", "Failures", "Faults seen", "Groups", "Led by their fault"], rows)
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
