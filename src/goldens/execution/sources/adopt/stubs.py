"""The stubs that a test gets for ``torch_npu``, ``torch.npu`` and ``torch.compile`` under ``goldens adopt``.

They extend the stubs of ``common/device_stub.py``, and ``main.py`` installs them. They report to the ``Watcher``, which
turns the test's calls into cases. Every tensor stays on the CPU.

- A *custom op* is an op of torch_npu, such as ``npu_rms_norm``. It cannot run here.
- A ``Placeholder`` is a value that accepts almost any operation. It replaces the result of a custom op, and every part
  of torch_npu that is not imitated here.
- A *format* is a tensor's memory layout on the NPU, such as FRACTAL_NZ. Here it is only a mark on the storage.

Tests may pass arguments by keyword, so the stubs keep the parameter names of the functions that they imitate.
"""

import sys
from functools import partial
from typing import Any

import torch

from goldens.errors import Unrecordable
from goldens.execution.base import internals
from goldens.execution.sources.adopt.named_dims import ORIGINAL_NAMES
from goldens.execution.sources.adopt.placeholder import Placeholder
from goldens.execution.sources.adopt.placement import NPU, mark_on_device, memory_of
from goldens.execution.sources.adopt.relocation import LegacyType
from goldens.execution.sources.adopt.watcher import Watcher
from goldens.execution.sources.common import device_stub
from goldens.execution.sources.common.device_stub import DEFAULT_CHIP, LEGACY_TYPES, patch_module
from goldens.execution.sources.common.trees import leaves
from goldens.model.npu import BASE_FORMATS, FORMATS, parse_format

_OP_NAMESPACES = ("torch_npu", "torch_npu.atb", "torch.ops.npu", "torch.ops.atb")


class StubModule(device_stub.StubModule):
    """A stub module whose unknown attributes are placeholders. So only the tests that use such a part fail."""

    unknown = staticmethod(lambda name: Placeholder())


class StubFinder(device_stub.StubFinder):
    """An import hook that supplies stub modules whose unknown attributes are placeholders."""

    module_class = StubModule


class _SettingStub:
    """A stub for a settings object, such as ``torch.npu.matmul``, of which only one ``attribute`` matters.

    That attribute reads and writes the field ``switch`` of the watcher's NPU settings. Any other attribute reads as a
    placeholder, and writes to it are ignored.
    """

    def __init__(self, watcher: Watcher, attribute: str, switch: str) -> None:
        vars(self).update(switches=watcher.switches, attribute=attribute, switch=switch)

    def __getattr__(self, name: str) -> Any:
        return bool(getattr(self.switches, self.switch)) if name == self.attribute else Placeholder()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == self.attribute:
            setattr(self.switches, self.switch, bool(value))


def install_torch_npu(watcher: Watcher) -> None:
    """Install the stub of ``torch_npu``, and register "npu" as a device of torch, for the rest of the process.

    The stub takes the place of a real torch_npu, even if one is installed.
    """
    device_stub.install_npu(StubFinder)
    for namespace in _OP_NAMESPACES:
        module = sys.modules.get(namespace) or StubModule(namespace)
        vars(module)["unknown"] = partial(_stub_for_name, watcher, namespace)
        if namespace.startswith("torch.ops."):
            setattr(torch.ops, namespace.rpartition(".")[2], module)
    casts = {
        "npu_format_cast": partial(_format_cast, watcher),
        "npu_format_cast_": partial(_format_cast_in_place, watcher),
        "npu_dtype_cast": partial(_dtype_cast, watcher),
    }
    vars(torch.ops.npu).update(casts)
    patch_module("torch_npu", get_npu_format=_format_of, **casts)
    _add_settings(watcher)
    _add_methods()


def _add_settings(watcher: Watcher) -> None:
    """Make the stub module ``torch.npu`` record the test's settings, and give it the legacy tensor types."""

    def chip(*_: Any) -> str:
        return next(iter(watcher.switches.soc), DEFAULT_CHIP)

    def set_compile_mode(jit_compile: bool = False) -> None:
        watcher.switches.jit_compile = bool(jit_compile)

    patch_module(
        "torch_npu.npu",
        **{name: LegacyType(getattr(torch, name)) for name in LEGACY_TYPES},
        get_device_name=chip,
        set_compile_mode=set_compile_mode,
        is_jit_compile_false=lambda: not watcher.switches.jit_compile,
        config=_SettingStub(watcher, "allow_internal_format", "allows_internal_formats"),
        matmul=_SettingStub(watcher, "allow_hf32", "matmul_hf32"),
        conv=_SettingStub(watcher, "allow_hf32", "conv_hf32"),
    )


def _add_methods() -> None:
    """Add ``.is_npu``, and patch two torch functions to accept the objects that the stubs return."""

    def is_npu(tensor: torch.Tensor) -> bool:
        return tensor.device.type == NPU

    setattr(torch.Tensor, f"is_{NPU}", property(is_npu))
    # torch's argument parser would refuse `tensor.type(torch.npu.HalfTensor)` and `torch.from_numpy(placeholder)`
    # before the watcher saw them.
    original_type = torch.Tensor.type

    def cast_to_type(tensor: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_legacy = isinstance(dtype, LegacyType)
        return tensor.to(NPU, dtype.on_host.dtype) if is_legacy else original_type(tensor, dtype, *args, **kwargs)

    ORIGINAL_NAMES[original_type] = "torch.Tensor.type"
    torch.Tensor.type = cast_to_type  # type: ignore[method-assign, assignment]
    from_numpy = torch.from_numpy
    torch.from_numpy = lambda array: array.from_numpy() if isinstance(array, Placeholder) else from_numpy(array)  # type: ignore[assignment]


class _CustomOp:
    """A stub for a function of torch_npu that may be a custom op. ``name`` is its full name.

    A call is reported to the watcher as an op if it takes a tensor or a placeholder, or if the last part of the name
    contains "npu_". Any other call does nothing. Under ``torch.ops``, an attribute is an overload of the op.
    """

    def __init__(self, watcher: Watcher, name: str) -> None:
        self._watcher, self._name = watcher, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        takes_tensors = bool(leaves([args, kwargs], (torch.Tensor, Placeholder)))
        is_op = takes_tensors or "npu_" in self._name.rpartition(".")[2]
        return self._watcher.call_custom(self._name, *args, **kwargs) if is_op else Placeholder()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        is_overload = self._name.startswith("torch.ops.") and not name.startswith("_")
        return _CustomOp(self._watcher, f"{self._name}.{name}") if is_overload else getattr(Placeholder(), name)


def _stub_for_name(watcher: Watcher, namespace: str, name: str) -> Any:
    """Return the stub for ``namespace.name``: a ``_CustomOp`` if it is named like a function, else a placeholder."""
    is_function = name.lstrip("_")[:1].islower() and not name.startswith(("float", "_inductor"))
    return _CustomOp(watcher, f"{namespace}.{name}") if is_function else Placeholder()


def _format_of(tensor: Any) -> Any:
    """Imitate ``torch_npu.get_npu_format``: return the format's number, or a placeholder if the format is not known."""
    with internals.function_modes_disabled():
        name = memory_of(tensor).format if isinstance(tensor, torch.Tensor) else None
    return FORMATS[name] if name else Placeholder()


def _format_cast(watcher: Watcher, tensor: Any, acl_format: Any, *args: Any, **kwargs: Any) -> Any:
    """Imitate ``torch_npu.npu_format_cast``: return a contiguous NPU copy of ``tensor``, marked with the format.

    ``acl_format`` is a format's number, or a tensor whose format to use. The cast of a custom op's result, and a cast
    with further arguments, are treated as custom ops.
    """
    if isinstance(tensor, Placeholder) and not tensor.result:
        return tensor
    if isinstance(acl_format, torch.Tensor):
        acl_format = _format_of(acl_format)
    if isinstance(tensor, Placeholder) or any(option is not None for option in (*args, *kwargs.values())):
        # A case's input tensor cannot describe this cast. So the cast becomes a call in the program of the case that
        # uses its result.
        return watcher.call_custom("torch_npu.npu_format_cast", tensor, int(acl_format), *args, **kwargs)
    format_name = None if isinstance(acl_format, Placeholder) else parse_format(int(acl_format))
    if not watcher.switches.has_internal_formats and format_name not in BASE_FORMATS:
        format_name = None  # with internal formats off, torch_npu does not cast to one
    copy = tensor.to(NPU).to(copy=True, memory_format=torch.contiguous_format)
    watcher.candidate_log.drop_producer_of(copy)
    with internals.function_modes_disabled():
        mark_on_device(copy, format_name)
    return copy


def _format_cast_in_place(watcher: Watcher, tensor: Any, acl_format: Any) -> Any:
    """Imitate ``torch_npu.npu_format_cast_``. Raises ``Unrecordable`` unless it gets a tensor and a format."""
    if not isinstance(tensor, torch.Tensor) or isinstance(acl_format, torch.Tensor):
        raise Unrecordable("needs the NPU's result", "it casts into a tensor whose format only an NPU knows")
    tensor.data = _format_cast(watcher, tensor.detach(), acl_format)
    return tensor


def _dtype_cast(watcher: Watcher, tensor: Any, dtype: Any, *args: Any, **kwargs: Any) -> Any:
    """Imitate ``torch_npu.npu_dtype_cast``. A plain cast to a torch dtype runs, and any other is a custom op."""
    if isinstance(dtype, torch.dtype) and not args and not kwargs:
        return tensor.to(dtype)
    return watcher.call_custom("torch_npu.npu_dtype_cast", tensor, dtype, *args, **kwargs)


def install_compile(watcher: Watcher) -> None:
    """Replace ``torch.compile`` and dynamo's ``optimize`` with stubs that compile nothing.

    The "compiled" function runs eagerly through the watcher, which makes one program from its calls.
    """
    device_stub.replace_compile(watcher.call_compiled)
