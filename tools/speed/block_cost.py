"""Measure what it costs to capture and record decoder blocks, and check that the goldens are still good.

By default it runs one block of width 2048 with this code and with the commit 78e645f. This code must take at most a
third of the CPU time, or the script exits 3. It exits 1 if a case is lost, if a case's error bounds are over 5% wider
on average, if a correct kernel fails, or if a wrong one passes.

With --blocks it runs a stack, with this code alone. One late block then has far larger values than the others, and a
kernel that is wrong only for those values must be named as the first divergence.

Run it as `python -m tools.speed.block_cost`. The comparison needs the git history of this repository.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from goldens.store.golden_file import GoldenFile
from goldens.store.store import Store
from tools.speed.measuring import command_of_commit, measure
from tools.support import (
    ANY_EXIT,
    GOLDENS,
    ROOT,
    SCALAR_KERNELS,
    exit_status,
    goldens,
    print_alarms,
    print_table,
    replay,
)

EARLIER, MIN_SPEED_UP, MAX_WIDENING = "78e645f", 3, 1.05
LINEAR, SILU = "torch.nn.functional.linear", "torch.nn.functional.silu"
REPLAY_FLAGS = "block", "-j1", "--device=cpu", "--mode=eager", "--keep-outputs=0"
KERNELS = """
import torch

def in_float32(x, weight, bias=None):
    return (x.float() @ weight.float().T).to(x.dtype)

def in_float64(x, weight, bias=None):
    return (x.double() @ weight.double().T).to(x.dtype)

def split_sum(x, weight, bias=None):
    parts = zip(x.float().chunk(8, -1), weight.chunk(8, -1))
    return sum(left @ right.float().T for left, right in parts).to(x.dtype)

def lost_tail(x, weight, bias=None):
    return in_float32(x[..., :-16], weight[:, :-16])

def saturated(x, inplace=False):
    return (x.float().clamp(max=16) * x.float().sigmoid()).to(x.dtype)
"""


def capture_and_record(command, store, script):
    """Make a new ``store`` from ``script`` with the goldens ``command``. Return the ``Cost`` of both commands."""
    goldens("init", "--empty", "--store", store, command=command)
    capture = measure([*command, "capture", "--store", store, "--level=module", "--suite=block", "--", *script])
    return capture, measure([*command, "record", "-j1", "--store", store])


def mean_bounds(path):
    """Return the mean error bound of each case's output in the store at ``path``, by case."""
    store, bounds, whole = Store(path), {}, slice(None)
    for name, entry in store.manifest("block").items():
        golden = GoldenFile(store.golden(entry), entry.hash, entry.outputs)
        record = golden.expected(golden.meta.tensors[0])
        _, rounding, budget = record.error_bound(record.reference_at(whole), whole, frozenset())
        bounds[name] = float((rounding + budget).mean())
    return bounds


def is_as_sharp(earlier, store):
    """Print and return whether ``store`` has every case of the store ``earlier``, with error bounds as tight."""
    before, now = mean_bounds(earlier), mean_bounds(store)
    ratios = {name: now.get(name, float("inf")) / bound for name, bound in before.items()}
    print_table(["case", "mean error bound, over the earlier one"], [[name, f"{ratios[name]:.3f}"] for name in ratios])
    return max(ratios.values()) <= MAX_WIDENING


def has_right_verdicts(store, folder):
    """Print and return whether correct `linear` kernels pass every case of ``store``, and a wrong one fails its own.

    The other ops run with torch's scalar kernels, which round in other places than those that were recorded.
    """

    def replayed(kernel):
        impl = f"--impl={LINEAR}={folder}/kernels.py:{kernel}"
        return replay(store, folder / f"{kernel}.jsonl", *REPLAY_FLAGS, impl, env=SCALAR_KERNELS)

    alarms = 0
    for kernel in ("in_float64", "split_sum"):
        found = replayed(kernel)
        alarms += print_alarms(found)
        worst = max(output["score"] for result in found for output in result["outputs"].values())
        print(f"the correct kernel {kernel} uses at most {worst:.2f} of a budget, in {len(found)} cases")
    affected = [result for result in replayed("lost_tail") if LINEAR in (result["op"], *result.get("inner_ops", ()))]
    caught = sum(result["status"] == "fail" for result in affected)
    print(f"a kernel that loses the last 16 terms fails {caught} of the {len(affected)} cases that call it")
    return not alarms and caught == len(affected) > 0


def names_the_late_fault(store, folder, hot):
    """Print and return whether a `silu` that is wrong only for large values is blamed on the block ``hot``."""
    blocks = {name.partition("/")[2].partition("[")[0].partition(".")[0] for name in Store(store).manifest("block")}
    impls = f"--impl={SILU}={folder}/kernels.py:saturated", f"--impl={LINEAR}={folder}/kernels.py:in_float32"
    output = goldens("replay", "--store", store, *REPLAY_FLAGS, *impls, "--out", folder / "late.jsonl", allow=ANY_EXIT)
    line = next((line for line in output.splitlines() if line.startswith("first divergence")), "no divergence")
    print(f"blocks with cases: {', '.join(sorted(blocks, key=int))}\n{line}")
    return f"(eager): {hot}.mlp " in line


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048, help="a multiple of 128; a 7B model has 4096")
    parser.add_argument("--blocks", type=int, default=1, help="a 7B model has 32")
    parser.add_argument("--alone", action="store_true", help=f"do not run {EARLIER}")
    parser.add_argument("--script", default=ROOT / "tools/kernels/decoder_blocks.py", help="it is given the width")
    options = parser.parse_args()
    hot = options.blocks * 3 // 4 - 1
    script = [options.script, options.width, *([options.blocks, hot] if options.blocks > 1 else [])]
    with tempfile.TemporaryDirectory() as scratch:
        folder, missed = Path(scratch), []
        (folder / "kernels.py").write_text(KERNELS)
        commands = {"now": GOLDENS}
        if options.blocks == 1 and not options.alone:
            commands[EARLIER] = command_of_commit(EARLIER, folder)
        costs = {name: capture_and_record(command, folder / name, script) for name, command in commands.items()}
        rows = [
            [name, step, f"{cost.cpu_seconds:.1f}", f"{cost.peak_megabytes:,.0f}"]
            for name in costs
            for step, cost in zip(("capture", "record"), costs[name])
        ]
        print_table(["code", "command", "CPU seconds", "peak MB"], rows)
        if options.blocks > 1:
            return exit_status(names_the_late_fault(folder / "now", folder, hot), missed)
        is_correct = has_right_verdicts(folder / "now", folder)
        if EARLIER in costs:
            is_correct &= is_as_sharp(folder / EARLIER, folder / "now")
            before, now = (sum(cost.cpu_seconds for cost in costs[name]) for name in (EARLIER, "now"))
            print(f"{before / now:.2f} times as fast as {EARLIER}")
            missed += [f"that is below {MIN_SPEED_UP} times"] * (before < MIN_SPEED_UP * now)
    return exit_status(is_correct, missed)


if __name__ == "__main__":
    sys.exit(main())
