"""The stubs of ``torch_npu``, ``torch.npu`` and ``torch.compile`` that ``adopt`` and ``capture`` share.

The real torch_npu needs CANN (Ascend's software stack), and is never loaded. The stub reports one NPU, but every tensor
stays on the CPU. Each command adds its own parts, in ``adopt/stubs.py`` and ``capture/device/``. They say what a call
on the NPU does, and what an unknown name means.

Users may pass arguments by keyword, so the stubs keep the parameter names of the functions that they imitate.
"""

import enum
import importlib.abc
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from goldens.execution.base import internals
from goldens.model.npu import FORMATS

NPU = "npu"
DEFAULT_CHIP = "Ascend910B1"
_CANN_VERSION = "99.0.0"  # high enough to pass any version check
# A dtype such as `torch_npu.int4` is an integer: CANN's number for it, from the table below, plus this offset.
DTYPE_OFFSET = 256
DTYPES = {
    **{"float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "int16": 6, "uint16": 7, "uint32": 8, "int64": 9},
    **{"uint64": 10, "float64": 11, "bool": 12, "complex64": 16, "complex128": 17, "bfloat16": 27, "int4": 29},
    **{"hifloat8": 34, "float8_e5m2": 35, "float8_e4m3fn": 36, "float8_e8m0fnu": 37, "float6_e3m2": 38},
    **{"float6_e2m3": 39, "float4_e2m1fn_x2": 40, "float4_e1m2fn_x2": 41},
}
LEGACY_TYPES = [
    f"{kind}Tensor" for kind in ("Float", "Half", "BFloat16", "Double", "Int", "Long", "Char", "Byte", "Bool")
]
_ASCEND_PACKAGES = ("torch_npu", "torchair")
_SUBMODULES = ("npu", "atb", "testing", "utils", "contrib", "profiler", "distributed", "optim")


class StubModule(ModuleType):
    """A stub module that has every attribute, so that code fails only where it uses an unknown part.

    ``unknown`` makes the value of an attribute that was not defined, from its name. A subclass must define it, and one
    module may replace it.
    """

    unknown: Callable[[str], Any]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.unknown(name)


class StubFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook that supplies a stub module for each of ``packages``, and for any submodule of them.

    A subclass must define ``module_class``, the class of those modules.
    """

    module_class: type[StubModule]

    def __init__(self, packages: tuple[str, ...]) -> None:
        self._packages = packages

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in self._packages else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self.module_class(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def patch_module(name: str, /, **members: Any) -> ModuleType:
    """Import the module ``name``, which may be real or a stub, set ``members`` as its attributes, and return it."""
    vars(module := importlib.import_module(name)).update(members)
    return module


def install_npu(finder_class: type[StubFinder]) -> None:
    """Install the stub of ``torch_npu``, and register "npu" as a device of torch, for the rest of the process.

    The stub takes the place of a real torch_npu, even if one is installed. ``finder_class`` supplies its modules.
    Tensors and modules get the method ``npu()``, which calls ``to("npu")``. The caller must intercept that call.
    """

    def autocast(enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True, **_: Any) -> Any:
        return torch.autocast(NPU, dtype, enabled, cache_enabled)

    sys.meta_path.insert(0, finder_class(_ASCEND_PACKAGES))
    for name in _SUBMODULES:
        importlib.import_module(f"torch_npu.{name}")
    patch_module(
        "torch_npu",
        __version__=torch.__version__,
        Format=enum.IntEnum("Format", {"UNDEFINED": -1, **FORMATS}),
        **{name: DTYPE_OFFSET + number for name, number in DTYPES.items()},
    )
    versions = {"get_cann_version": lambda *_, **__: _CANN_VERSION, "_is_gte_cann_version": lambda *_, **__: True}
    patch_module("torch_npu.utils", **versions)
    patch_module("torch_npu.npu.utils", **versions, is_support_inf_nan=lambda: True)
    patch_module("torch_npu.npu.amp", autocast=autocast)
    device_module = patch_module(
        "torch_npu.npu",
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), lambda *_, **__: True),
        **dict.fromkeys(("_is_in_bad_fork", "is_current_stream_capturing"), lambda: False),
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda *_, **__: nullcontext(),
        get_device_name=lambda *_, **__: DEFAULT_CHIP,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_rng_state=lambda *_, **__: torch.get_rng_state(),
    )
    internals.register_device(NPU, device_module)
    for owner in (torch.Tensor, torch.nn.Module, torch.nn.utils.rnn.PackedSequence):
        setattr(owner, NPU, lambda self, *_, **__: self.to(NPU))


class CompiledModule(torch.nn.Module):
    """What the stub of ``torch.compile`` returns for a ``module``. Its other attributes are those of the module."""

    def __init__(self, run: Callable[..., Any], module: torch.nn.Module) -> None:
        super().__init__()
        self.forward = partial(run, module)
        self.training = module.training
        self.add_module("_orig_mod", module)  # the name that the real torch.compile uses

    def __getattr__(self, name: str) -> Any:
        module = super().__getattr__("_orig_mod")
        return module if name == "_orig_mod" else getattr(module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("forward", "training"):
            super().__setattr__(name, value)
        else:
            setattr(super().__getattr__("_orig_mod"), name, value)


def replace_compile(run: Callable[..., Any]) -> None:
    """Replace ``torch.compile`` and dynamo's ``optimize`` with stubs that compile nothing, whatever the backend.

    A call of the "compiled" function or module becomes ``run(function, *args, **kwargs)``.
    """

    def compile(model: Any = None, *, disable: bool = False, **_: Any) -> Any:
        if model is None:
            return partial(compile, disable=disable)
        if disable:
            return model
        if isinstance(model, torch.nn.Module):
            return CompiledModule(run, model)
        return lambda *args, **kwargs: run(model, *args, **kwargs)

    torch.compile = compile
    internals.dynamo().optimize = lambda *_, **__: compile
