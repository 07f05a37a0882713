"""Lets a plugin's op write the arguments that it is meant to write, and lets a replay see any other write.

``adopt`` does not have the schema of a plugin's op, so it cannot tell every argument that the op is meant to write. In
the program of its case, the op's call has the keyword ``goldens_inputs``. That lists the positions and keywords of the
arguments that the test seems only to read. They are the case's own inputs, so the case fails if they change.

The replay does have the op. It passes a copy of such an argument if the op's schema or the parameter's name says that
the op writes it.
"""

import inspect
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from goldens.execution.base import internals, operators
from goldens.execution.calling import nests
from goldens.model.ops import is_extension_op

Key = int | str  # the position or the keyword of an argument

# Many schemas of real plugins do not declare their writes, and a Python function cannot. So names count too.
_WRITTEN_NAME = re.compile(r"(^|_)(out|output|state|cache|history|residual|workspace|buffer)s?\d*(_|$)")


def sparing_meant_writes(op: str, function: operators.Operator) -> operators.Operator:
    """Return a function that takes ``goldens_inputs``, and calls ``function``, which is the plugin's op named ``op``.

    A Python function may also work in place and return its argument, which only the result shows. So it gets a copy of
    each listed argument, and each copy that it does not return is then written back. That is not done in a compiled
    mode, where the memory of a tensor cannot be examined.
    """
    written, may_return_inputs = _written_parameters(op, function), not is_extension_op(op)

    def call(*args: Any, goldens_inputs: Sequence[Key] = (), **kwargs: Any) -> Any:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        for key in goldens_inputs:
            if key in written or (isinstance(key, str) and _WRITTEN_NAME.search(key)):
                _add_copies(given[key], copies)
        meant_count = len(copies)
        for key in goldens_inputs if may_return_inputs else ():
            _add_copies(given[key], copies)
        result = function(*_replaced(args, copies), **_replaced(kwargs, copies))
        if not torch.compiler.is_compiling():
            _write_back(copies[meant_count:], result)
        return result

    return call


def _written_parameters(op: str, function: operators.Operator) -> list[Key]:
    """Return the position and the name of each parameter that a schema of ``op``, or its name, marks as written.

    If ``op`` has no schema in this process, the names are those in the signature of ``function``.
    """
    schemas = internals.overload_schemas("::".join(op.split(".")[2:4])) if is_extension_op(op) else []
    parameters = [
        (position, argument.name, bool(argument.alias_info and argument.alias_info.is_write))
        for schema in schemas
        for position, argument in enumerate(schema.arguments)
    ]
    if not schemas:
        with suppress(TypeError, ValueError):  # a function in C has no signature
            parameters = [(*numbered, False) for numbered in enumerate(inspect.signature(function).parameters)]
    return [
        key
        for position, name, is_declared in parameters
        if is_declared or _WRITTEN_NAME.search(name)
        for key in (position, name)
    ]


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in nests.flatten(value, "") if isinstance(leaf, torch.Tensor)]


def _add_copies(value: Any, copies: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Add each tensor in ``value`` to ``copies``, paired with a copy that has its strides, unless it is there.

    An expanded tensor gets no copy, since no op can write it.
    """
    for tensor in _tensors_in(value):
        is_expanded = any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride()))
        if not is_expanded and not any(tensor is original for original, _ in copies):
            copy = tensor.clone()  # this keeps an NPU format, but closes gaps
            if copy.stride() != tensor.stride():
                copy = tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
            copies.append((tensor, copy))


def _replaced(value: Any, copies: list[tuple[torch.Tensor, torch.Tensor]]) -> Any:
    """Return ``value``, which may be nested, with the copy in place of each tensor that has one in ``copies``."""
    if isinstance(value, dict):
        return {key: _replaced(item, copies) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)([_replaced(item, copies) for item in value])
    for original, copy in copies:
        if value is original:
            return copy
    return value


def _write_back(copies: list[tuple[torch.Tensor, torch.Tensor]], result: Any) -> None:
    """Write each of ``copies`` into its original, unless a tensor in ``result`` is a view of that copy."""
    returned = set(map(internals.storage_id, _tensors_in(result)))
    for original, copy in copies:
        if internals.storage_id(copy) not in returned:
            original.detach().copy_(copy.detach())
