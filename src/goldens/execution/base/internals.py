"""Thin wrappers around torch's private APIs, under plain names.

Code outside this package calls these wrappers, so that there is one place to fix when a torch release changes a private
API.
"""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any

import torch
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["OpOverload", "StorageWeakRef", "TorchDispatchMode", "tree_leaves", "tree_map_only"]


def is_lazy_zeros(tensor: torch.Tensor) -> bool:
    """Return whether ``tensor`` is one of autograd's ZeroTensors, which are all zeros and have no memory."""
    return tensor._is_zerotensor()


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    """Return a lazily negated view of ``tensor``: it shares the memory, and has torch's negative bit flipped."""
    return torch._neg_view(tensor)


def storage_id(tensor: torch.Tensor) -> int:
    """Return a number that identifies the storage of ``tensor`` for as long as that storage is alive.

    All views of one storage give the same number. Unlike the data pointer, this also works for an empty storage.
    """
    return tensor.untyped_storage()._cdata


def registered_op_names() -> list[str]:
    """Return the name of every op overload in torch's dispatcher, such as ``aten::sum.dim_IntList``."""
    return torch._C._dispatch_get_all_op_names()


def is_registered_op(function: object) -> bool:
    """Return whether ``function`` is an op from ``torch.ops``, or one overload of such an op."""
    return isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))


def schema_arguments(op: OpOverload) -> list[torch.Argument]:
    """Return the arguments that the schema of ``op`` declares."""
    return op._schema.arguments


def running_autograd_node_number() -> int | None:
    """Return the sequence number of the backward node that is running now, or None if none is running."""
    node = torch._C._current_autograd_node()
    return node._sequence_nr() if node else None


def next_autograd_node_number() -> int:
    """Return the sequence number that autograd will give to the next backward node that it creates."""
    return torch._C._autograd._get_sequence_nr()


def running_autograd_node() -> Any:
    """Return the backward node that is running now, or None if none is running."""
    return torch._C._current_autograd_node()


def is_autograd_node_since(node: Any, number: int) -> bool:
    """Return whether ``node`` has the sequence number ``number`` or a later one. A leaf's accumulator has none."""
    return number <= node._sequence_nr() < 1 << 63


def surround_backward_passes(context: Callable[[], AbstractContextManager[Any]]) -> None:
    """Run each later backward pass, from ``backward`` or from ``autograd.grad``, inside ``context()``."""
    run_backward = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def run_inside_context(*args: Any, **kwargs: Any) -> Any:
        with context():
            return run_backward(*args, **kwargs)

    torch.autograd._engine_run_backward = run_inside_context  # type: ignore[attr-defined]


def replace_non_reentrant_checkpoint(generator: Callable[..., Any]) -> None:
    """Make ``checkpoint(use_reentrant=False)`` use ``generator``, which must yield once while the function runs."""
    vars(importlib.import_module("torch.utils.checkpoint"))["_checkpoint_without_reentrant_generator"] = generator


def is_in_function_transform() -> bool:
    """Return whether a transform of ``torch.func``, such as ``vmap``, is running. Its tensors have no storage."""
    return torch._C._are_functorch_transforms_active()


def active_function_modes() -> list[Any]:
    """Return the ``TorchFunctionMode`` objects that would see a call made now."""
    return torch.overrides._get_current_function_mode_stack()


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor of which ``tensor`` is a view, or None if it is no view."""
    return tensor._base


def redirect_default_device(replace: Callable[[Any], Any]) -> None:
    """Make ``with torch.device(device)`` and ``set_default_device(device)`` use ``replace(device)`` from now on."""
    start = _device.DeviceContext.__init__
    _device.DeviceContext.__init__ = lambda self, device: start(self, replace(device))  # type: ignore[method-assign]


def lookup_compile_backend(backend: str) -> Callable[..., Any]:
    """Return the function that implements the ``torch.compile`` backend named ``backend``."""
    from torch._dynamo.backends import registry

    return registry.lookup_backend(backend)


def function_modes_disabled() -> AbstractContextManager[Any]:
    """Return a context manager that hides calls from every ``TorchFunctionMode`` and ``__torch_function__``."""
    return torch._C.DisableTorchFunction()


def dispatch_modes_disabled() -> AbstractContextManager[Any]:
    """Return a context manager that hides calls from every ``TorchDispatchMode``."""
    return torch._C._DisableTorchDispatch()


@contextmanager
def only_dispatch_mode(mode: TorchDispatchMode) -> Iterator[None]:
    """Send the ATen ops of a ``with`` block to ``mode`` and to no other, even inside ``dispatch_modes_disabled``."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    others = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    try:
        with exclude(keys.Python, False), exclude(keys.PythonTLSSnapshot, False), mode:
            yield
    finally:
        for other in reversed(others):
            _push_mode(other)


def is_parameter_or_view(tensor: torch.Tensor) -> bool:
    """Return whether ``tensor`` is a ``torch.nn.Parameter``, or a view of one."""
    return any(isinstance(candidate, torch.nn.Parameter) for candidate in (tensor, tensor._base))


def is_factory(function: Callable[..., Any]) -> bool:
    """Return whether ``function`` is a tensor factory that uses the default device, such as ``torch.zeros``."""
    return function in _device._device_constructors()


def write_count(tensor: torch.Tensor) -> int:
    """Return the version counter of ``tensor``, which grows with each write to the tensor or to a view of it.

    Inference tensors have no counter, and always give 0.
    """
    return 0 if tensor.is_inference() else tensor._version


def arguments_by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return all arguments of a call to the overload ``op`` by their names in its schema, with defaults filled in."""
    declared = op._schema.arguments
    defaults = {parameter.name: parameter.default_value for parameter in declared}
    positional = {parameter.name: arg for parameter, arg in zip(declared, args)}
    return defaults | positional | {**kwargs}


def default_device_for(function: Callable[..., Any]) -> torch.device | None:
    """Return the device on which ``with torch.device(...)`` or ``set_default_device`` puts the result of ``function``.

    Return None if no default device is set, or if ``function`` is not a tensor factory.
    """
    return _device.CURRENT_DEVICE if is_factory(function) else None


def register_device(name: str, module: ModuleType) -> None:
    """Name torch's spare device type (PrivateUse1) ``name``, and install ``module`` as ``torch.<name>``."""
    torch.utils.backend_registration.rename_privateuse1_backend(name)
    torch._register_device_module(name, module)


def hide_accelerator() -> None:
    """Make torch's own Python code find no accelerator, although a device without a driver has been registered."""
    torch._C._get_accelerator = lambda *_: torch.device("cpu")


def torch_test_utilities() -> Any:
    """Import and return ``torch.testing._internal.common_utils``, the helper module of torch's own tests."""
    from torch.testing._internal import common_utils

    return common_utils


def dynamo() -> Any:
    """Import and return the module ``torch._dynamo``."""
    return importlib.import_module("torch._dynamo")


def opinfo_entries() -> list[Any]:
    """Return the entries of OpInfo, torch's own database of operators and their sample inputs."""
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def overload_schemas(name: str) -> list[Any]:
    """Return the schema of each overload of the op ``name``, such as ``aten::sum``, sorted by the schema's text."""
    schemas = (schema for schema in torch._C._jit_get_schemas_for_operator(name) if _is_dispatched(schema))
    return sorted(schemas, key=str)


def _is_dispatched(schema: Any) -> bool:
    """Return whether ``schema`` is a dispatcher op. TorchScript has ops of the same names for numbers and lists."""
    return torch._C._dispatch_has_kernel(schema.name + f".{schema.overload_name}" * bool(schema.overload_name))


def set_onednn_enabled(is_enabled: bool) -> None:
    """Turn oneDNN's kernels on or off. torch's public flag cannot be set once its test utilities are imported."""
    torch._C._set_mkldnn_enabled(is_enabled)
