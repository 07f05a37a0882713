"""Turning the ops of a plugin into custom ops, for ``goldens adopt``.

A *plugin* is a package that brings kernels of its own, such as vllm-ascend. On a machine with no NPU it is usually not
built, and often cannot be imported. Its kernels reach a test in two forms:

- An op in a namespace of ``torch.ops`` that is neither torch's nor torch_npu's, such as ``torch.ops._C_ascend``.
- A Triton kernel, or a Python function, which usually launches one. Its op is named by its module and its own name.

``plugin_imports.py`` decides which packages are plugins. Like any custom op, these give the test a placeholder.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

import numpy as np
import torch

from goldens.errors import Unrecordable
from goldens.execution.base import internals
from goldens.execution.sources.adopt.expressions import MISSING
from goldens.execution.sources.adopt.placeholder import Placeholder
from goldens.execution.sources.adopt.placement import memory_of
from goldens.execution.sources.adopt.source import is_caught, is_library_file
from goldens.execution.sources.adopt.watcher import Watcher
from goldens.execution.sources.common.trees import leaves
from goldens.model.ops import is_extension_op

# The functions with which a test computes the grid and the block sizes of a Triton kernel.
_TRITON_ARITHMETIC = {
    "cdiv": lambda x, y: (x + y - 1) // y,
    "next_power_of_2": lambda n: n and 1 << (n - 1).bit_length(),
}


def _takes_npu_values(arguments: Any) -> bool:
    """Return whether ``arguments`` hold a tensor on the NPU, or a value that depends on a custom op."""
    with internals.function_modes_disabled():
        has_tensor = any(memory_of(tensor).on_device for tensor in leaves(arguments, torch.Tensor))
    return has_tensor or any(unknown.origins - {MISSING} for unknown in leaves(arguments, Placeholder))


class MissingValue(Placeholder):
    """A placeholder for something that this machine lacks: a module, one of its members, or an op.

    ``path`` is its dotted name. It is empty for a value that has none, such as the result of a call.
    """

    def __init__(self, watcher: Watcher, path: str = "", grid: tuple[Any, ...] = ()) -> None:
        super().__init__(origins=[MISSING])
        self._watcher, self._path, self._launch = watcher, path, {"grid": grid} if grid else {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        if self._path.rpartition(".")[2] == "triton" and name in _TRITON_ARITHMETIC:
            return _TRITON_ARITHMETIC[name]
        return MissingValue(self._watcher, self._path and f"{self._path}.{name}")

    def __getitem__(self, index: Any) -> Any:
        """Take an index that is a tuple as the grid of a Triton kernel. Its op then has the keyword ``grid``."""
        return (
            MissingValue(self._watcher, self._path, index) if isinstance(index, tuple) else MissingValue(self._watcher)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Report the call as a custom op, if this is a named function and it takes values on the NPU.

        A decorator does nothing. Any other call may have written its tensors, so their values become unknown.
        """
        tensors, takes_npu_values = leaves([args, kwargs], torch.Tensor), _takes_npu_values([args, kwargs])
        is_function = self._path.rpartition(".")[2].lstrip("_")[:1].islower()
        if is_extension_op(self._path) or (is_function and takes_npu_values):
            return self._watcher.call_custom(self._path, *args, **kwargs, **self._launch)
        if len(args) == 1 and (inspect.isfunction(args[0]) or inspect.isclass(args[0])):
            return args[0]
        with internals.function_modes_disabled():
            for tensor in tensors:
                memory_of(tensor).is_stale = True
        MISSING.is_unreliable |= bool(leaves([args, kwargs], np.ndarray))  # an array cannot be marked
        if takes_npu_values:
            log = self._watcher.candidate_log
            log.note_plugin_op()
            reason = "the test calls an object from a missing package, and not a function"
            log.leave_out(self._path, Unrecordable("not an operator", reason))
        return MissingValue(self._watcher)


def install_extension_ops(watcher: Watcher) -> None:
    """Give the user's code a ``MissingValue`` for any op of an extension that is not registered, in this process.

    A library of ops that cannot be loaded is ignored.
    """
    namespace_class: Any = type(torch.ops.aten)
    find_op, load_library = namespace_class.__getattr__, torch.ops.load_library

    def op_or_stub(namespace: Any, name: str) -> Any:
        try:
            return find_op(namespace, name)
        except AttributeError:
            op, caller = f"torch.ops.{namespace.name}.{name}", getattr(inspect.currentframe(), "f_back", None)
            is_for_user = caller and not is_library_file(caller.f_code.co_filename)
            if name.endswith("__") or not is_extension_op(op) or not is_for_user:
                raise
            return MissingValue(watcher, op)

    def load_if_possible(path: Any) -> None:
        with suppress(OSError):
            load_library(path)

    namespace_class.__getattr__ = op_or_stub
    vars(torch.ops)["load_library"] = load_if_possible


class PluginFunctions:
    """Wraps the functions of a plugin that could be imported, so that one that fails here becomes a custom op.

    ``note_failure`` is told the name and the error of a function that failed, and is not an op.
    """

    def __init__(self, watcher: Watcher, note_failure: Callable[[str, Exception], None]) -> None:
        self._watcher, self._note_failure = watcher, note_failure
        self._wrappers: set[Any] = set()
        self._is_in_plugin = False

    def wrap_members(self, owner: Any, package: str) -> None:
        """Wrap the functions of ``package`` that the module ``owner`` holds, or the static methods of a class."""
        for name, member in list(vars(owner).items()):
            is_static = isinstance(member, staticmethod)
            function = member.__func__ if is_static else member if inspect.ismodule(owner) else None
            if (
                inspect.isfunction(function)
                and function not in self._wrappers
                and not inspect.isgeneratorfunction(function)
                and not name.startswith("__")
                and str(function.__module__).partition(".")[0] == package
            ):
                self._wrappers.add(wrapper := self._wrapped(function))
                setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)

    def _wrapped(self, function: Any) -> Callable[..., Any]:
        """Return a wrapper for ``function`` that passes on the calls which the plugin makes itself."""

        @wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._is_in_plugin or self._watcher.candidate_log.expected_exceptions:
                return function(*args, **kwargs)
            return self._call(function, args, kwargs)

        return wrapper

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call ``function`` for a test, and return a placeholder if it raises only because there is no NPU.

        That is assumed if it takes values on the NPU, and is then a custom op. It is also assumed if it takes no array
        at all, as a function that asks about the device does. The error is raised if the test would catch it, or if
        the function has already written an argument or called a custom op.
        """
        arrays: list[Any] = leaves([args, kwargs], (torch.Tensor, np.ndarray))

        def effects() -> list[int]:
            with internals.function_modes_disabled():
                return [self._watcher.custom_call_count, *map(internals.write_count, leaves(arrays, torch.Tensor))]

        effects_before, self._is_in_plugin = effects(), True
        try:
            return function(*args, **kwargs)
        except Exception as error:
            name, is_op = f"{function.__module__}.{function.__qualname__}", _takes_npu_values([args, kwargs])
            if effects() != effects_before or (arrays and not is_op) or "<" in name or is_caught(type(error)):
                raise
            if is_op:
                return self._watcher.call_custom(name, *args, **kwargs)
            self._note_failure(name, error)
            return MissingValue(self._watcher)
        finally:
            self._is_in_plugin = False
