"""Check the core cases as an ordinary operator test does. benchmark.py compares the speed of replay with this.

Each case draws new inputs, computes a CPU reference, runs the op again on a copy, and compares with
torch.testing.assert_close. The second run is also on the CPU, in place of a device. The addmm case is left out: its
float16 product takes about 8 s on a CPU, which would hide everything else.

Run it as `python -m tools.speed.live_baseline`. With `--compiled`, the second run is under torch.compile.
"""

import sys
from itertools import product

import numpy as np
import torch


def uniform(low, high, shape, dtype):
    return torch.from_numpy(np.asarray(np.random.uniform(low, high, shape)).astype(dtype))


def core_cases():
    """Yield the input of each case, and a function that applies the op to it."""
    for shape, dim in [((8, 32), -1), ((8, 8, 8, 2048), -1), *product([(32, 16, 64, 128)], range(3))]:
        yield torch.randn(shape) * 2000, lambda x, dim=dim: torch.sum(x, dim)

    scans = [(2, 1), (6, 4), (6, 5), (2, 1), (5, 2), (4, 0), (4, 2)]
    for rank, dim in scans:
        yield uniform(-1, 1, (3,) * rank, "float32"), lambda x, dim=dim: tuple(torch.cummin(x, dim))
    yield uniform(-1, 1, (10,) * 6, "float32"), lambda x: tuple(torch.cummin(x, 2))
    for _ in range(2):
        yield uniform(-1, 1, (3, 3), "int32"), lambda x: tuple(torch.cummin(x, 1))

    sorts = [((8, 4, 3, 9), 2, False), ((1, 7), 0, True), ((1, 5, 6), 1, False)] * 2 + [((2, 3), -1, False)]
    for dtype, (shape, dim, down) in product(["float32", "float16"], sorts):
        yield uniform(-100, 100, shape, dtype), lambda x, dim=dim, down=down: torch.argsort(x, dim, down)

    values = [0.8, 1.25, torch.tensor(0.8), torch.tensor(1.25)]
    shapes = [(1024,), (32, 1024), (32, 8, 1024), (128, 32, 8, 1024)]
    for dtype, _format, shape, value in product(["float16", "float32"], range(2), shapes, values):
        yield uniform(0, 100, shape, dtype), lambda x, value=value: torch.fill_(x, value)
    for dtype, start, value in product([torch.float16, torch.float32], [3, 73, 1000], values):
        yield torch.tensor(start, dtype=dtype), lambda x, value=value: torch.fill_(x, value)


if __name__ == "__main__":
    count = 0
    for tensor, op in core_cases():
        count += 1
        on_device = tensor.clone()
        if "--compiled" in sys.argv:
            torch.compiler.reset()
            compiled = torch.compile(op, fullgraph=True, dynamic=False)
            # Inductor adds in another order, and these sums cancel, so the default tolerance would fail them.
            torch.testing.assert_close(compiled(on_device), op(tensor), rtol=1e-3, atol=0.1)
        else:
            torch.testing.assert_close(op(on_device), op(tensor))
    print(count, "cases passed")
