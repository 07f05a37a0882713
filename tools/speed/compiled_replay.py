"""Measure what the compile cache saves, and compare compiled replay with a live `torch.compile` test.

It replays the core cases twice in compiled mode on the CPU, with default flags and a new home for the cache. The live
test is `live_baseline.py --compiled`, also with empty caches. It leaves out addmm unless `--addmm` is given. The live
test has no addmm case, so it is not run then. It exits 1 if a case does not pass, and 3 if the second replay is not
fast enough.

Run it as `python -m tools.speed.compiled_replay`.
"""

import argparse
import os
import sys
import tempfile

from tools.speed.benchmark import SUITES
from tools.speed.measuring import measure
from tools.support import GOLDENS, ROOT, STORE, exit_status, print_table

MIN_SPEED_UP = 3  # of the second replay, against the first


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--addmm", action="store_true", help="also replay addmm, whose product is slow on a CPU")
    with_addmm = parser.parse_args().addmm
    suites = [*SUITES, "addmm"] if with_addmm else SUITES
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.pop("GOLDENS_COMPILE_CACHE", None)
        os.environ.update(XDG_CACHE_HOME=scratch, TMPDIR=scratch)  # torch's own caches are in TMPDIR
        replay = [*GOLDENS, "replay", *suites, "--tag=core", "--device=cpu", "--mode=compiled", "--store", STORE]
        costs = {
            "first replay": measure([*replay, "--out", f"{scratch}/first.jsonl"]),
            "second replay": measure([*replay, "--out", f"{scratch}/second.jsonl"]),
        }
        if not with_addmm:
            costs["live test"] = measure([sys.executable, ROOT / "tools" / "speed" / "live_baseline.py", "--compiled"])
    rows = [[name, f"{cost.seconds:.1f}", f"{cost.cpu_seconds:.1f}"] for name, cost in costs.items()]
    print_table(["", "seconds", "CPU seconds"], rows)
    first, second = costs["first replay"].seconds, costs["second replay"].seconds
    print(f"\nThe second replay is {first / second:.2f} times as fast as the first.")
    if not with_addmm:
        print(f"The first takes {first / costs['live test'].seconds:.2f} times as long as the live test.")
    missed = [f"the second replay is less than {MIN_SPEED_UP} times as fast"] * (first < MIN_SPEED_UP * second)
    return exit_status(True, missed)


if __name__ == "__main__":
    sys.exit(main())
