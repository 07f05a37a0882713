"""The command line and the environment variables of a child process that imports torch."""

import os
import sys
from pathlib import Path

# Workers fill new memory with a pattern, to expose unwritten results. Blocks from malloc's thread cache are not filled.
_NO_THREAD_CACHE = "glibc.malloc.tcache_count=0"
# The page faults of a new large tensor take longer than most kernels. Huge pages make them much cheaper.
_FAST_HEAP_TUNABLES = ("glibc.malloc.hugetlb=1", f"glibc.malloc.top_pad={16 << 20}")


def module_command(module: str, *arguments: str, parent: int | None = None) -> list[str]:
    """Return a command line that runs ``main()`` of ``module`` with ``arguments``, and ends when its parent ends.

    ``parent`` is that process's pid; the default is this process. The current folder is kept off the child's
    ``sys.path``, because that folder may be a checkout of torch.
    """
    root = str(Path(__file__).parents[2])
    statements = [
        f"import sys; sys.path[:] = [*filter(None, sys.path), {root!r}]",
        f"from goldens.workers.lifetime import die_with; die_with({parent or os.getpid()})",
        f"from {module} import main; main()",
    ]
    return [sys.executable, "-u", "-c", "; ".join(statements), *arguments]


def torch_variables() -> dict[str, str]:
    """Return this process's environment, with torch's automatic loading of device backends turned off.

    Otherwise ``import torch`` fails on a machine that has torch_npu but not CANN, the Ascend toolkit.
    """
    return {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}


def worker_variables(scratch: str) -> dict[str, str]:
    """Return a worker's environment: single threads, compiler caches under ``scratch``, and malloc settings."""
    tunables = [
        *_FAST_HEAP_TUNABLES,
        os.environ.get("GLIBC_TUNABLES"),
        _NO_THREAD_CACHE,
    ]  # the last setting of each wins
    return {
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        **torch_variables(),
        **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
        "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor",
        "TRITON_CACHE_DIR": f"{scratch}/triton",
        "GLIBC_TUNABLES": ":".join(filter(None, tunables)),
    }
