"""Measure the time and memory of `goldens replay`, and the start-up time of the commands that only read.

It replays the 117 core cases other than addmm, eagerly on the CPU, and compares with live_baseline.py. It compares
`list`, `show` and `diff` with `import torch`. It times whole processes, one after another, and reports medians. It
exits 1 if a case does not pass. It exits 3 if all pass, but a target for speed or memory is missed.

Run it as `python -m tools.speed.benchmark`.
"""

import argparse
import cProfile
import os
import pstats
import statistics
import sys
import tempfile
from pathlib import Path

from tools.speed.measuring import measure
from tools.support import GOLDENS, ROOT, STORE, exit_status, print_table

SUITES = ("sum", "cummin", "argsort", "fill")
MIN_SPEED_UP, MAX_MEMORY_RATIO = 6, 1.5  # of replay, against the live baseline
MAX_READING_RATIO = 0.5  # the time of a command that only reads, over that of `import torch`
# The function that does each phase, as "file name:function name".
PHASES = {
    "generating inputs": "inputs.py:_get",
    "reading goldens": "golden_file.py:__init__",
    "copying to the device": "calls.py:place",
    "the kernels, with poisoned allocation": "calls.py:invoke",
    "judging": "call.py:judge_call",
}


def phases():
    """Return the seconds that one worker spends in each phase, from a profile of the same tasks in this process."""
    from goldens.engine.options import make_target
    from goldens.engine.session import Session
    from goldens.execution.executor import Executor
    from goldens.execution.preloading import Preloaded
    from goldens.model.tasks import Setup
    from goldens.store.store import Store
    from goldens.suites.selection import Selection

    session = Session(Store(STORE), make_target("cpu", "eager"))
    batches = session.batches(session.plan(Selection(SUITES, "core")), "eager", 1)
    tasks = [session.task(case, "eager") for batch in batches for case in batch]
    executor = Executor(Preloaded(Setup(), with_compiler=False), 0, lambda finished: None, lambda calling: None)
    with tempfile.TemporaryFile() as log, cProfile.Profile() as profile:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)  # a worker reads its own log
        statuses = {answer.result.status for answer in executor.run(tasks)}
        os.dup2(stderr, 2)
    assert statuses == {"pass"}
    stats = pstats.Stats(profile)
    spent = {f"{Path(file).name}:{name}": entry[3] for (file, _, name), entry in stats.stats.items()}
    return {phase: spent[function] for phase, function in PHASES.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        replay = [*GOLDENS, "replay", *SUITES, "--tag=core", "--device=cpu", "--mode=eager", "--store", STORE]
        commands = {
            "live baseline": [sys.executable, ROOT / "tools" / "speed" / "live_baseline.py"],
            "replay": [*replay, "--out", f"{scratch}/run.jsonl"],
            "replay -j 1": [*replay, "--out", f"{scratch}/run.jsonl", "-j1"],
            "import torch": [sys.executable, "-c", "import torch"],
            "list": [*GOLDENS, "list", "--store", STORE],
            "show": [*GOLDENS, "show", "addmm/split_k", "--store", STORE],
            "diff": [*GOLDENS, "diff", STORE, STORE],
        }
        costs = {name: [] for name in commands}
        for _ in range(rounds):
            for name, command in commands.items():
                costs[name].append(measure(command))
    seconds = {name: statistics.median(cost.seconds for cost in runs) for name, runs in costs.items()}
    memory = {name: statistics.median(cost.peak_megabytes for cost in runs) for name, runs in costs.items()}
    print_table(["", "seconds", "peak MiB"], [[name, f"{seconds[name]:.2f}", f"{memory[name]:.0f}"] for name in costs])
    speed, size = seconds["live baseline"] / seconds["replay"], memory["replay"] / memory["live baseline"]
    reading = max(seconds[name] for name in ("list", "show", "diff")) / seconds["import torch"]
    print(f"\nReplay is {speed:.1f} times as fast as the baseline, with {size:.2f} times its memory.")
    print(f"The slowest reading command takes {reading:.2f} of the time of `import torch`.\n")
    print_table(["phase, in one worker", "seconds"], [[name, f"{spent:.2f}"] for name, spent in phases().items()])
    missed = []
    if speed < MIN_SPEED_UP:
        missed.append(f"replay is {speed:.2f} times as fast as the baseline, below {MIN_SPEED_UP}")
    if size > MAX_MEMORY_RATIO:
        missed.append(f"replay uses {size:.2f} times the memory of the baseline, above {MAX_MEMORY_RATIO}")
    if reading >= MAX_READING_RATIO:
        missed.append(f"a reading command takes {reading:.2f} of `import torch`, not under {MAX_READING_RATIO}")
    return exit_status(True, missed)  # after a wrong verdict, `measure` has already exited 1


if __name__ == "__main__":
    sys.exit(main())
