"""The stubs that a script gets for ``torch_npu``, ``torch.npu`` and ``torch.cuda`` under ``goldens capture``.

They extend the stubs of ``common/device_stub.py``. Streams, events, memory statistics, profilers and settings do
nothing. A function that would compute must have a formula in ``formulas.py``, and otherwise raises. So no result is
ever made up.

torch itself must find no device, or it would call a driver. So the functions that say whether there is a device look
at who calls them.
"""

import importlib
import inspect
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from goldens.execution.base import internals
from goldens.execution.sources.capture.device.distributed import install_distributed
from goldens.execution.sources.capture.device.formulas import FORMULAS
from goldens.execution.sources.capture.device.own_code import OwnCode
from goldens.execution.sources.capture.device.relocation import CUDA, TRANSFER, Relocation
from goldens.execution.sources.capture.watching import Capture
from goldens.execution.sources.common import device_stub
from goldens.execution.sources.common.device_stub import DEFAULT_CHIP, LEGACY_TYPES, NPU, patch_module
from goldens.execution.sources.common.trees import leaves
from goldens.model.npu import FORMATS

_MEMORY_BYTES, _CAPABILITY = 64 << 30, (8, 0)  # of a device that is large and recent enough for most scripts
_DO_NOTHING = """init set_device set_stream synchronize empty_cache ipc_collect reset_peak_memory_stats
    reset_max_memory_allocated reset_max_memory_cached reset_accumulated_memory_stats set_per_process_memory_fraction
    set_sync_debug_mode graph_pool_handle set_device_index""".split()  # noqa: SIM905
_ALWAYS_ZERO = """memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_cached
    max_memory_cached utilization current_device current_device_index""".split()  # noqa: SIM905
# Each of torch_npu's optimizers, without its prefix "NpuFused", with the optimizer of torch that runs in its place.
_SAME_OPTIMIZERS = {name: getattr(torch.optim, name) for name in ("SGD", "Adam", "AdamW", "Adadelta", "RMSprop")}
_SIMILAR_OPTIMIZERS = dict.fromkeys(("Lamb", "AdamP", "BertAdam"), torch.optim.AdamW) | {
    "RMSpropTF": torch.optim.RMSprop
}


class _Unknown:
    """A part of torch_npu that is not imitated. It is false, and works as a function, decorator or context manager.

    It does nothing. But a call that takes a tensor, or whose name is that of an op, raises ``NotImplementedError``.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> "_Unknown":
        if name.startswith("__"):
            raise AttributeError(name)
        return _Unknown(f"{self._name}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if leaves([args, kwargs], torch.Tensor) or self._name.startswith(("torch_npu.npu_", "torch.ops.")):
            raise _cannot_run(self._name)
        is_decorating = len(args) == 1 and (inspect.isfunction(args[0]) or isinstance(args[0], (type, torch.nn.Module)))
        return args[0] if is_decorating else self

    def __bool__(self) -> bool:
        return False

    def __enter__(self) -> "_Unknown":
        return self

    def __exit__(self, *error: Any) -> None:
        pass


def _cannot_run(what: str) -> NotImplementedError:
    """Return the error for a script that needs ``what``, which only an NPU can compute."""
    return NotImplementedError(
        f"`goldens capture` cannot run {what} on the CPU; assign a function of plain torch ops to that name before the "
        "script uses it, or capture a dump of the script's run on the NPU"
    )


class _Module(device_stub.StubModule):
    """A stub module whose unknown attributes are ``_Unknown``."""

    def unknown(self, name: str) -> Any:
        return _Unknown(f"{self.__name__}.{name}")


class _Finder(device_stub.StubFinder):
    module_class = _Module


class _Event:
    """An event of a device. All work is done at once, so it only keeps the time at which it was recorded."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.seconds = time.perf_counter()

    def record(self, stream: Any = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end_event: "_Event") -> float:
        """Return the milliseconds from this event to ``end_event``."""
        return 1000 * (end_event.seconds - self.seconds)

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None:
        pass

    synchronize = wait


class _Stream(_Event):
    """A stream of a device. All work is done at once, so there is nothing to wait for."""

    device, cuda_stream, npu_stream = torch.device("cpu"), 0, 0
    wait_stream = wait_event = _Event.wait

    def record_event(self, event: _Event | None = None) -> _Event:
        (event := event or _Event()).record()
        return event

    def __enter__(self) -> "_Stream":
        return self

    def __exit__(self, *error: Any) -> None:
        pass


@contextmanager
def _no_context(*_: Any, **__: Any) -> Iterator[None]:
    """A context manager, or decorator, that takes any arguments and does nothing."""
    yield


def _returning(value: Any) -> Callable[..., Any]:
    """Return a function that takes any arguments, and returns ``value``."""
    return lambda *_, **__: value


def install_device(capture: Capture) -> None:
    """Install the stubs for the rest of the process, and make ``capture`` send the script's calls to the CPU."""
    own_code = OwnCode(capture.request.script)
    relocation = Relocation(own_code, capture.note)
    capture.outer_modes.append(relocation)
    device_stub.install_npu(_Finder)
    internals.hide_accelerator()
    relocation.install()
    shared = _device_functions(capture.note)
    patch_module("torch_npu.npu", **shared)
    patch_module("torch.cuda", **shared, nvtx=_Unknown("torch.cuda.nvtx"), profiler=_Unknown("torch.cuda.profiler"))
    random_states = {name: function for name, function in shared.items() if "rng_state" in name}
    patch_module("torch_npu.npu.random", **random_states)
    patch_module("torch.cuda.random", **random_states)
    if hasattr(torch, "accelerator"):  # since torch 2.6
        patch_module("torch.accelerator", **{name: shared[name] for name in shared.keys() & vars(torch.accelerator)})
    _answer_by_caller(own_code)
    _install_amp()
    _install_ops(capture)
    _install_optimizers(capture.note)
    # A choice among a device's attention kernels could leave the CPU with none.
    patch_module("torch.nn.attention", sdpa_kernel=_no_context)
    patch_module("torch.backends.cuda", sdp_kernel=_no_context, enable_math_sdp=_returning(None))
    if torch.distributed.is_available():
        install_distributed()


def _device_functions(note: Callable[[str], None]) -> dict[str, Any]:
    """Return the members that ``torch.npu`` and ``torch.cuda`` have in common, by name."""

    class Graph:
        """A graph of kernel launches. Its calls run once, while it is captured."""

        capture_begin = capture_end = reset = pool = _returning(None)

        def replay(self) -> None:
            note("the replays of a device graph did not run, so the script went on with the results of its first run")

    stream, (major, minor) = _Stream(), _CAPABILITY
    sizes = dict.fromkeys(("multi_processor_count", "cube_core_num", "vector_core_num"), 24)
    properties = SimpleNamespace(name=DEFAULT_CHIP, total_memory=_MEMORY_BYTES, major=major, minor=minor, **sizes)
    return {
        **dict.fromkeys(_DO_NOTHING, _returning(None)),
        **dict.fromkeys(_ALWAYS_ZERO, _returning(0)),
        **dict.fromkeys(("device", "device_of", "device_index", "stream", "StreamContext", "graph"), _no_context),
        **dict.fromkeys(("current_stream", "default_stream"), _returning(stream)),
        **dict.fromkeys(("CUDAGraph", "NPUGraph"), Graph),
        **{name: getattr(torch, name) for name in LEGACY_TYPES},
        "Stream": _Stream,
        "Event": _Event,
        "make_graphed_callables": lambda callables, *_, **__: callables,
        "is_bf16_supported": _returning(True),
        "is_current_stream_capturing": _returning(False),
        "get_device_name": _returning(DEFAULT_CHIP),
        "get_device_capability": _returning(_CAPABILITY),
        "get_device_properties": _returning(properties),
        "mem_get_info": _returning((_MEMORY_BYTES, _MEMORY_BYTES)),
        "memory_stats": lambda *_, **__: defaultdict(int),
        "memory_summary": _returning(""),
        "default_generators": (torch.default_generator,),
        "initial_seed": torch.initial_seed,
        "get_rng_state": lambda *_, **__: torch.get_rng_state(),
        "get_rng_state_all": lambda: [torch.get_rng_state()],
        "set_rng_state": _set_rng_state,
        "set_rng_state_all": lambda new_states: _set_rng_state(new_states[0]),
    }


def _set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    """Restore the CPU's generator. A state that a real device saved has another size, and is ignored."""
    if new_state.shape == torch.get_rng_state().shape:
        torch.set_rng_state(new_state)


def _answer_by_caller(own_code: OwnCode) -> None:
    """Patch the functions that say whether there is a device.

    torch finds none. Other libraries find an NPU, and also CUDA after ``transfer_to_npu``, as they would on the node.
    The script's ``own_code`` finds both.
    """

    def finds(caller: str, device: str) -> bool:
        return caller == "script" or (caller == "library" and (device == NPU or TRANSFER in sys.modules))

    def availability(device: str) -> dict[str, Callable[[], Any]]:
        return {
            "is_available": lambda: finds(own_code.who_called(), device),
            "device_count": lambda: int(finds(own_code.who_called(), device)),
        }

    def current_accelerator(check_available: bool = False) -> torch.device | None:
        return torch.device(NPU) if finds(own_code.who_called(), NPU) else None

    patch_module("torch_npu.npu", **availability(NPU))
    patch_module("torch.cuda", **availability(CUDA))
    patch_module("torch_npu.contrib", unknown=lambda name: importlib.import_module(f"torch_npu.contrib.{name}"))
    if hasattr(torch, "accelerator"):
        patch_module("torch.accelerator", **availability(NPU), current_accelerator=current_accelerator)


def _install_amp() -> None:
    """Define ``torch.npu.amp``, and the functions of ``torch.npu`` that ask about autocast."""

    class GradScaler(torch.amp.GradScaler):
        """torch_npu's scaler, whose ``dynamic`` can keep the scale fixed."""

        def __init__(
            self,
            init_scale: float = 2.0**16,
            growth_factor: float = 2.0,
            backoff_factor: float = 0.5,
            growth_interval: int = 2000,
            dynamic: bool = True,
            enabled: bool = True,
        ) -> None:
            super().__init__(NPU, init_scale, growth_factor, backoff_factor, growth_interval, enabled)
            self._fixed_scale = None if dynamic else float(init_scale)

        def update(self, new_scale: Any = None) -> None:
            super().update(self._fixed_scale if new_scale is None else new_scale)

    members = {
        "autocast": importlib.import_module("torch_npu.npu.amp").autocast,
        "GradScaler": GradScaler,
        "custom_fwd": partial(torch.amp.custom_fwd, device_type=NPU),
        "custom_bwd": partial(torch.amp.custom_bwd, device_type=NPU),
    }
    for name in ("amp", "amp.autocast_mode", "amp.grad_scaler"):
        sys.modules[f"torch.npu.{name}"] = patch_module(f"torch_npu.npu.{name}", **members)
    patch_module(
        "torch_npu.npu",
        is_autocast_enabled=partial(torch.is_autocast_enabled, NPU),
        get_autocast_dtype=partial(torch.get_autocast_dtype, NPU),
    )


def _install_ops(capture: Capture) -> None:
    """Define the fused ops that have formulas, in ``torch_npu`` and ``torch.ops.npu``. Their work is not covered."""

    def op(name: str) -> Callable[..., Any]:
        formula, full_name = FORMULAS[name], f"torch_npu.{name}"

        def run(*args: Any, **kwargs: Any) -> Any:
            if "input" in kwargs and "self" in inspect.signature(formula).parameters:  # both names are in use
                kwargs["self"] = kwargs.pop("input")
            try:
                inspect.signature(formula).bind(*args, **kwargs)
            except TypeError as error:
                raise _cannot_run(f"{full_name} with these arguments ({error})") from None
            try:
                with capture.coverage.substituting(full_name), torch.autocast("cpu", enabled=False):
                    return formula(*args, **kwargs)
            except NotImplementedError as error:
                raise _cannot_run(f"{full_name} with {error}") from None

        run.default = run  # type: ignore[attr-defined]
        return run

    ops = {name: op(name) for name in FORMULAS}
    patch_module("torch_npu", **ops, get_npu_format=_returning(FORMATS["ND"]))
    vars(namespace := _Module(f"torch.ops.{NPU}")).update(ops)
    setattr(torch.ops, NPU, namespace)


def _install_optimizers(note: Callable[[str], None]) -> None:
    """Define torch_npu's fused optimizers, and let an optimizer that was prepared for a device graph run."""

    def fused(name: str, base: Any) -> type:
        class Fused(base):  # type: ignore[misc]
            def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
                if name in _SIMILAR_OPTIMIZERS:  # their other parameters differ
                    args, kwargs = args[:1], {key: kwargs[key] for key in kwargs.keys() & {"lr", "weight_decay"}}
                note(f"torch.optim.{base.__name__} ran in place of NpuFused{name}, whose own kernels are in no case")
                super().__init__(params, *args, **kwargs)

            def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> torch.Tensor:
                parameters = [parameter for group in self.param_groups for parameter in group["params"]]
                return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

        Fused.__name__ = f"NpuFused{name}"
        return Fused

    def not_capturable(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            if group.get("capturable"):
                group["capturable"] = False

    classes = (fused(name, base) for name, base in (_SAME_OPTIMIZERS | _SIMILAR_OPTIMIZERS).items())
    patch_module("torch_npu.optim", **{optimizer.__name__: optimizer for optimizer in classes})
    register_optimizer_step_pre_hook(not_capturable)
