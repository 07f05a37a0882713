"""Run a function under ``torch.compile``, with proof that a graph was compiled and run.

Replay uses this module in its compiled modes, and imports it only then. Dynamo is the part of ``torch.compile`` that
traces Python into a graph. A backend, such as inductor, turns that graph into code. Dynamo *declines* a call when it
cannot trace it as one whole graph.
"""

import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._dynamo
from torch._dynamo import exc
from torch._dynamo.backends import registry

from goldens.compare.raising import exception_chain
from goldens.errors import GoldensError, suggestion_for
from goldens.execution.base.operators import Operator

# These backends generate no kernels. Their graphs call the eager ones.
_EAGER_BACKENDS = ("eager", "aot_eager", "aot_eager_decomp_partition", "cudagraphs", "npugraphs")
# These backends declare that they capture kernel launches and replay them into the same buffers.
_GRAPH_BACKENDS = ("cudagraphs", "npugraphs", "npugraph_ex")
# These backends keep no values from one call to the next.
_STATELESS_BACKENDS = ("inductor", "eager", "aot_eager", "aot_eager_decomp_partition")
# The packages to install when one of these backends is missing.
_BACKEND_PACKAGES = {
    "npu": "torch_npu and torchair",
    "npugraphs": "torch_npu",
    "npugraph_ex": "torch_npu",
    "tvm": "tvm",
}
_CACHED_FUNCTION = type(cache(len))


def check_backend(name: str) -> None:
    """Raise ``GoldensError``, with a remedy, if ``torch.compile`` has no backend called ``name``."""
    known = torch._dynamo.list_backends(exclude_tags=())
    if name not in known:
        package = _BACKEND_PACKAGES.get(name)
        hint = (
            f"install {package}"
            if package
            else f"load the package that provides it with --import, or {suggestion_for(name, known)}"
        )
        raise GoldensError(f"there is no torch.compile backend '{name}'; {hint}")


def replays_graphs(backend: str) -> bool:
    """Return whether ``backend`` captures kernel launches and replays them into the same buffers."""
    from torch._inductor import config

    return backend in _GRAPH_BACKENDS or (backend == "inductor" and config.triton.cudagraphs)


def may_keep_values(backend: str) -> bool:
    """Return whether a call under ``backend`` could still use the values of an earlier call."""
    return backend not in _STATELESS_BACKENDS or replays_graphs(backend)


def _kernel_counts() -> tuple[int, int]:
    """Return how many kernels inductor has generated in this process, and how many calls it left to eager kernels."""
    from torch._dynamo.utils import counters
    from torch._inductor import metrics

    return metrics.generated_kernel_count, counters["inductor"]["extern_calls"]


class Compiled:
    """One function, compiled as a single graph by ``torch.compile``, with a count of the graph's runs.

    Creating an instance resets dynamo, which discards everything that was compiled before. Compilation itself happens
    on the first call.

    Attributes:
        function: The compiled function. It takes the same arguments as the original.
        graph_runs: How many times a compiled graph has run. If a call does not increase it, that call ran no compiled
            code.
    """

    def __init__(self, function: Operator, backend: str, dynamic: bool) -> None:
        """Wrap ``function`` for the backend named ``backend``, with dynamic shapes if ``dynamic`` is true."""
        torch._dynamo.reset()
        config: Any = torch._dynamo.config
        config.suppress_errors = False
        config.cache_size_limit = config.accumulated_cache_size_limit = 1 << 16
        self._backend_name = backend
        is_inductor = backend == "inductor"
        self._backend = (
            torch._TorchCompileInductorWrapper(None, None, dynamic) if is_inductor else registry.lookup_backend(backend)
        )
        self._counts_before = _kernel_counts()
        self.graph_runs = 0

        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        def counting(graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
            return self._compile(graph, example_inputs)

        counting.__name__ = backend  # dynamo's error messages show this name
        self.function: Operator = torch.compile(call, backend=counting, fullgraph=True, dynamic=dynamic)

    def _compile(self, graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        """Compile ``graph`` with the real backend, and wrap the result so that each run adds to ``graph_runs``."""
        compiled = self._backend(graph, example_inputs)

        def run(*args: Any) -> Any:
            self.graph_runs += 1
            return compiled(*args)

        return run

    @property
    def kernel_origin(self) -> str:
        """Which kernels the graphs run: "generated" by the compiler, "eager", both ("mixed"), or "unknown"."""
        if self._backend_name != "inductor":
            return "eager" if self._backend_name in _EAGER_BACKENDS else "unknown"
        has_generated, has_eager = (now > before for now, before in zip(_kernel_counts(), self._counts_before))
        return "eager" if not has_generated else "mixed" if has_eager else "generated"


def redirect_graph_caches(folder: str) -> None:
    """Make inductor and AOTAutograd keep their graph caches in ``folder``, which should be new for each run.

    These caches identify an op by its name alone. A cache that outlived the run would therefore return an op's old code
    after the user edits it. The caches are not turned off, because users run with them and they have bugs of their own.
    The output of the C++ or Triton compiler is cached by its source text, so that cache is safe to keep.

    The choices of autotuning are not kept either. With them, a later run would skip the autotuning call, and so pass a
    case that failed in that call.
    """
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
    from torch._inductor.codecache import CacheBase, FxGraphCache

    for graph_cache in (FxGraphCache, AOTAutogradCache):
        cache_folder = os.path.join(folder, graph_cache.__name__)
        # This raises if a torch release has removed ``_get_tmp_dir``.
        mock.patch.object(graph_cache, "_get_tmp_dir", staticmethod(partial(str, cache_folder))).start()
    mock.patch.object(CacheBase, "get_local_cache_path", staticmethod(partial(Path, folder, "timings"))).start()
    config: Any = torch._inductor.config
    config.fx_graph_remote_cache = config.autotune_local_cache = config.autotune_remote_cache = False


def skip_work_for_logs() -> None:
    """Turn off two steps of each compilation whose results only go to a log. They take a fifth of a small one.

    One describes the key of the graph cache. The other times the guards, after it fills 32 MB to empty the CPU's cache.
    """
    from torch._dynamo import guards
    from torch._inductor.codecache import FxGraphCachePickler

    mock.patch.object(FxGraphCachePickler, "debug_lines", staticmethod(lambda details: []), create=True).start()
    mock.patch.object(guards, "profile_guard_manager", lambda *arguments: 0.0, create=True).start()


def forget_cached_tables() -> None:
    """Undo a compilation's effect on what user code can still register: tracing rules and decompositions.

    torch copies those tables in its first compilation, and would not see an entry that is added later.
    """
    from torch._dynamo import trace_rules
    from torch._inductor import decomposition
    from torch._subclasses import fake_tensor

    torch._dynamo.reset()
    for module in (trace_rules, decomposition, fake_tensor):
        for function in list(vars(module).values()):
            if isinstance(function, _CACHED_FUNCTION):
                function.cache_clear()


def runs_only_eager_kernels(backend: str) -> bool:
    """Return whether a call under ``backend`` only calls the eager kernels, one after another."""
    return backend in _EAGER_BACKENDS and not replays_graphs(backend)


class _WasTraced(Exception):
    """Raised by a dummy backend to stop compilation as soon as dynamo has made a graph."""


def is_untraceable(function: Operator, make_call: Callable[[Operator], object], dynamic: bool) -> bool:
    """Return whether dynamo declines a call, or finds no tensor operation in it. No graph is compiled.

    ``make_call`` receives ``function`` wrapped by ``torch.compile``, and must call it with the arguments in question.
    """

    def stop(graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        raise _WasTraced

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    try:
        make_call(torch.compile(call, backend=stop, fullgraph=True, dynamic=dynamic))
    except Exception as error:
        return (is_declined(error) and not call_raised_during_tracing(error)) or "no compiled frames" in str(error)
    return True


def is_declined(error: BaseException) -> bool:
    """Return whether ``error`` says that dynamo would not trace the call.

    A function that raises an exception of its own can give the same error. Only an eager run tells the two apart.
    """
    return isinstance(error, (exc.Unsupported, exc.UserError))


def call_raised_during_tracing(error: BaseException) -> bool:
    """Return whether ``error`` says that the traced call raised an exception of its own while dynamo traced it."""
    return isinstance(error, exc.TorchRuntimeError) or (is_declined(error) and "exception" in first_line(error).lower())


def non_compiler_causes(error: BaseException) -> list[BaseException]:
    """Return ``error`` and its causes, without those whose class dynamo or inductor defines."""
    return [
        cause
        for cause in exception_chain(error)
        if not type(cause).__module__.startswith(("torch._dynamo", "torch._inductor"))
    ]


def is_compiler_error(error: BaseException) -> bool:
    """Return whether dynamo or inductor defines the class of ``error``. Such an error may wrap the real cause."""
    return error not in non_compiler_causes(error)


def first_line(error: BaseException) -> str:
    """Return the first line of the message of ``error``, or the name of its class if the message is empty."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
