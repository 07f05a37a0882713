"""Check that the cases from `goldens generate` catch emulations of publicly reported kernel bugs.

For each bug's op it generates cases with the default flags, records them, and replays them with the faulty kernel. With
--shrink it also shrinks the first case that fails. It exits 1 if too few bugs are caught. It exits 3 if enough are
caught, but shrinking a case takes a minute or more.

Run it as `python -m tools.accuracy.generated_bugs`.
"""

import argparse
import re
import runpy
import sys
import tempfile
import time
from pathlib import Path

from tools.support import ROOT, exit_status, goldens, print_table, replay

MAIN_FILE = ROOT / "tests/inputs/kernel_bugs.py"
# For each file, the share of its bugs that must be caught. For the last two, that is their count at first sight.
MIN_SHARES = {
    MAIN_FILE: 23 / 24,
    ROOT / "tools/kernels/more_kernel_bugs.py": 21 / 24,
    ROOT / "tools/kernels/further_kernel_bugs.py": 21 / 24,
    ROOT / "tools/kernels/reported_bugs_1.py": 9 / 10,
    ROOT / "tools/kernels/reported_bugs_2.py": 6 / 10,
    ROOT / "tools/kernels/reported_bugs_3.py": 5 / 10,
}
MIN_SHARE_OF_OTHERS = 21 / 24
MAX_SHRINK_SECONDS = 60


def make_store(store, bugs, flags):
    """Create ``store``, and generate and record cases for the ops of ``bugs``. Do nothing if the store exists."""
    if not store.exists():
        goldens("init", "--empty", "--store", store)
        started = time.monotonic()
        ops = sorted({f"--op={bug.opinfo}" for bug in bugs})
        print(goldens("generate", "--store", store, "--suite=generated", *ops, *flags), end="")
        middle = time.monotonic()
        print(goldens("record", "--store", store), end="")
        print(f"generating took {middle - started:.0f} s, and recording {time.monotonic() - middle:.0f} s", flush=True)


def shrink(store, case, run_file):
    """Shrink ``case``. Return the change in its number of elements, as text, and the seconds that this took."""
    started = time.monotonic()
    text = goldens("shrink", case, "--store", store, "--suite=shrunk", "--force", "--run", run_file)
    print(text, file=sys.stderr, flush=True)
    return re.search(r"from (.*) elements to (.*), in", text).expand(r"\1 to \2"), round(time.monotonic() - started)


def check_file(file, folder, options):
    """Replay generated cases with each faulty kernel in ``file``, and print a table.

    Return whether enough bugs are caught, and the speed targets that are missed.
    """
    sys.path.insert(0, str(file.parent))  # the file may import the modules beside it, as it can under --impl
    bugs = runpy.run_path(str(file))["BUGS"]
    bugs = [bug for bug in bugs if not options.bug or bug.kernel in options.bug]
    store, run_file, rows = folder / file.stem, folder / "run.jsonl", []
    make_store(store, bugs, [f"--seed={options.seed}", *[f"--limit={options.limit}"] * bool(options.limit)])
    for bug in bugs:
        flags = "--device=cpu", "--mode=eager", "--keep-outputs=0", f"--impl={bug.op}={file}:{bug.kernel}"
        run_file.unlink(missing_ok=True)
        results = sorted(
            replay(store, run_file, f"generated/{bug.opinfo}.*", *flags), key=lambda result: result["case"]
        )
        # An emulation may raise on calls that its author did not foresee, and that is not the bug.
        failing = [result["case"] for result in results if result["status"] == "fail"]
        errors = sum(result["status"] == "error" for result in results)
        rows.append([bug.kernel, len(results), len(failing), errors, failing[0].rpartition(".")[2] if failing else ""])
        rows[-1] += shrink(store, failing[0], run_file) if options.shrink and failing else ["", ""]
    print_table(["Bug", "Cases", "Fail", "Error", "First", "Shrunk", "Seconds"], rows)
    caught = sum(row[2] > 0 for row in rows)
    print(f"{file.name}: {caught} of {len(bugs)} caught\n", flush=True)
    min_share = MIN_SHARES.get(file, MIN_SHARE_OF_OTHERS)
    missed = [
        f"shrinking {kernel} took {seconds} s, not under {MAX_SHRINK_SECONDS}"
        for kernel, *_, seconds in rows
        if (seconds or 0) >= MAX_SHRINK_SECONDS
    ]
    return caught >= max(min_share * len(bugs), 1), missed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files", nargs="*", type=Path, default=list(MIN_SHARES), help="of emulations, each with a list BUGS"
    )
    parser.add_argument("--bug", action="append", metavar="KERNEL", help="only this one (repeatable)")
    parser.add_argument("--shrink", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="work here, and reuse the stores that are here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        are_correct, missed = zip(*[check_file(file.resolve(), folder, options) for file in options.files])
    return exit_status(all(are_correct), sum(missed, []))


if __name__ == "__main__":
    sys.exit(main())
