"""Do in advance what ``torch.compile`` does once in each process, so that forked workers do not each repeat it.

Nothing is compiled here. A compilation would freeze tables that user code may still add to, such as inductor's
decompositions. Every step only saves time: if a release of torch lacks it, the first compilation does that work.
"""

import importlib
from collections.abc import Callable
from contextlib import suppress

import torch

_INDUCTOR_MODULES = ("torch._inductor.compile_fx",)


def import_backend(backend: str) -> None:
    """Import the parts of torch that compiling with ``backend`` needs, and that dynamo does not import by itself."""
    for module in _INDUCTOR_MODULES if backend == "inductor" else ():
        importlib.import_module(module)


def prepare_inductor_for_cpu() -> None:
    """Let inductor test the CPU's vector instructions, find its precompiled header and build its patterns."""
    from torch._inductor import codecache, cpu_vec_isa, decomposition
    from torch._inductor.fx_passes import joint_graph

    steps: list[Callable[[], object]] = [
        cpu_vec_isa.pick_vec_isa,
        codecache.torch_key,
        lambda: codecache.CppPythonBindingsCodeCache.load_pybinding_async(["float*"], ""),
        lambda: joint_graph.lazy_init(torch.device("cpu")),
    ]
    for step in steps:
        with suppress(Exception):  # the worker's test of the compiler reports what is wrong
            step()
    decomposition.fast_random_decomps.cache_clear()  # building the patterns froze the table of decompositions
