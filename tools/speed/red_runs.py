"""Measure how much longer a run takes when its cases crash or fail, and how fast `goldens shrink` is on such cases.

It replays 30 small sums with one worker: with a right kernel, with one that aborts, and compiled with a wrong one. The
compiled runs are timed twice: when every kernel must be built, and when the compile cache has them. It then shrinks a
crash and a compiled failure, with this version and with goldens 1.1.0. It exits 1 if a verdict is wrong, and 3 if a
target is missed.

Run it as `python -m tools.speed.red_runs`.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from tools.speed.measuring import command_of_commit, measure
from tools.support import GOLDENS, exit_status, goldens, print_table, results

RELEASE = "78e645f"  # goldens 1.1.0
MAX_CRASH_RATIO, MAX_FAILURE_RATIO, MIN_SHRINK_SPEED_UP = 4, 1.5, 5
CASES = f"""
[[case]]
name = "rows"
op = "torch.sum"
matrix = {{ rows = {list(range(3, 33))} }}
args = [{{ shape = ["$rows", 33], dtype = "float32", uniform = [1, 2] }}, 1]

[[case]]
name = "large"
op = "torch.sum"
args = [{{ shape = [12, 70, 300], dtype = "float32", uniform = [1, 2] }}, 1]
"""
KERNELS = """
import os

def right(x, dim):
    return x.sum(dim)

def wrong(x, dim):
    return x.sum(dim) * (2 if x.shape[dim] > 16 else 1)

def aborts(x, dim):
    return os.abort() if x.shape[dim] > 16 else x.sum(dim)
"""
STATUS_OF_KERNEL = {"right": "pass", "wrong": "fail", "aborts": "crash"}


def make_store(command, store):
    goldens("init", "--empty", "--store", store, command=command)
    (store / "cases" / "sums.toml").write_text(CASES)
    goldens("record", "--store", store, command=command)


def flags(folder, kernel, mode):
    return ["--device=cpu", f"--mode={mode}", f"--impl=torch.sum={folder / 'kernels.py'}:{kernel}"]


def time_replay(folder, kernel, mode, select="sums/rows*"):
    """Return the seconds of one replay with ``kernel``. End the script if a case gets another status than it should."""
    run = folder / "run.jsonl"
    run.unlink(missing_ok=True)
    command = [*GOLDENS, "replay", select, "--store", folder / "new", "-j1", "--out", run, *flags(folder, kernel, mode)]
    seconds = measure(command, allow=(0, 1)).seconds
    if (found := {result["status"] for result in results(run)}) != {STATUS_OF_KERNEL[kernel]}:
        sys.exit(f"the kernel '{kernel}' got the statuses {found}")
    return seconds


def time_shrink(command, store, kernel, mode):
    arguments = ["shrink", "sums/large", "--store", store, f"--suite={kernel}", "--time-limit=3000"]
    return measure([*command, *arguments, *flags(store.parent, kernel, mode)]).seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-shrink", action="store_true", help="leave out shrinking, which takes minutes in 1.1.0")
    with_shrink = not parser.parse_args().no_shrink
    missed = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["GOLDENS_COMPILE_CACHE"] = str(folder / "cache")
        (folder / "kernels.py").write_text(KERNELS)
        make_store(GOLDENS, folder / "new")
        time_replay(folder, "right", "compiled", "sums/large")  # so that no timed run pays for testing the toolchain
        rows = []
        for name, kernel, mode, limit in [
            ("crashes", "aborts", "eager", MAX_CRASH_RATIO),
            ("compiled failures, new kernels", "wrong", "compiled", MAX_FAILURE_RATIO),
            ("compiled failures, cached kernels", "wrong", "compiled", MAX_FAILURE_RATIO),
        ]:
            green, red = time_replay(folder, "right", mode), time_replay(folder, kernel, mode)
            rows.append([name, f"{green:.1f}", f"{red:.1f}", f"{red / green:.2f}"])
            missed += [f"{name} take {red / green:.2f} times as long as passes, above {limit}"] * (red > limit * green)
        print_table(["30 cases", "seconds if they pass", "seconds if not", "ratio"], rows)
        if with_shrink:
            del os.environ["GOLDENS_COMPILE_CACHE"]  # each version uses its default
            os.environ["XDG_CACHE_HOME"] = str(folder)
            (folder / "cache").rename(folder / "goldens")
            release = command_of_commit(RELEASE, folder)
            make_store(release, folder / "old")
            rows = []
            for name, kernel, mode in [("a crash", "aborts", "eager"), ("a compiled failure", "wrong", "compiled")]:
                old = time_shrink(release, folder / "old", kernel, mode)
                new = time_shrink(GOLDENS, folder / "new", kernel, mode)
                rows.append([name, f"{old:.1f}", f"{new:.1f}", f"{old / new:.1f}"])
                if old < MIN_SHRINK_SPEED_UP * new:
                    missed.append(f"shrinking {name} is {old / new:.1f} times as fast, below {MIN_SHRINK_SPEED_UP}")
            print()
            print_table(["shrinking", "seconds in 1.1.0", "seconds now", "times as fast"], rows)
    return exit_status(True, missed)


if __name__ == "__main__":
    sys.exit(main())
