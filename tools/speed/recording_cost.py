"""Compare the time and memory of recording two large cases with this code and with goldens 1.0.0.

Each case must be at least 3 times as fast as with 1.0.0, and use at most 6 times the size of its tensors as float32. It
exits 3 if one of these targets is missed.

Run it as `python -m tools.speed.recording_cost`. It needs the git history of this repository.
"""

import sys
import tempfile
from pathlib import Path

from tools.speed.measuring import command_of_commit, measure
from tools.support import GOLDENS, exit_status, goldens, print_table

RELEASE = "29341c6"  # the commit of goldens 1.0.0
MIN_SPEED_UP, MAX_MEMORY_RATIO = 3, 6
TENSOR_MEGABYTES = 4096 * 4096 * 4 / 2**20
# The number of large tensors in each case: the input, the output, and for layer_norm the input's gradient.
# The incoming gradient is not counted.
TENSORS = {"softmax": 2, "layer_norm": 3}
SUITE = """
[[case]]
name = "softmax"
op = "torch.softmax"
args = [{ shape = [4096, 4096], dtype = "float32", normal = [0, 1] }, -1]

[[case]]
name = "layer_norm"
op = "torch.nn.functional.layer_norm"
args = [
  { shape = [4096, 4096], dtype = "bfloat16", normal = [0, 1] },
  [4096],
  { shape = [4096], dtype = "bfloat16", normal = [1, 0.2] },
  { shape = [4096], dtype = "bfloat16", normal = [0, 0.1] },
]
grad = true
"""


def cost(command, case):
    """Return the ``Cost`` of recording ``case`` into a new store with the goldens ``command``."""
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch) / "store"
        goldens("init", "--empty", "--store", store, command=command)
        (store / "cases" / "large.toml").write_text(SUITE)
        return measure([*command, "record", "-j1", "--store", store, f"large/{case}"])


def main():
    rows, missed = [], []
    with tempfile.TemporaryDirectory() as scratch:
        release = command_of_commit(RELEASE, Path(scratch))
        assert "1.0.0" in goldens("--version", command=release)
        for case, tensors in TENSORS.items():
            before, now = cost(release, case), cost(GOLDENS, case)
            speed_up = before.seconds / now.seconds
            memory_before, memory = (
                measured.peak_megabytes / (tensors * TENSOR_MEGABYTES) for measured in (before, now)
            )
            if speed_up < MIN_SPEED_UP:
                missed.append(f"{case} is {speed_up:.2f} times as fast as with 1.0.0, below {MIN_SPEED_UP}")
            if memory > MAX_MEMORY_RATIO:
                missed.append(f"{case} uses {memory:.2f} times the memory of its tensors, above {MAX_MEMORY_RATIO}")
            seconds = f"{before.seconds:.1f} -> {now.seconds:.1f}"
            rows.append([case, seconds, f"{speed_up:.1f}", f"{memory_before:.1f} -> {memory:.1f}"])
    print("The whole command. Memory is the peak of all its processes together, torch itself included.")
    print_table(["case", "seconds", "times as fast", "memory over its tensors'"], rows)
    return exit_status(True, missed)


if __name__ == "__main__":
    sys.exit(main())
