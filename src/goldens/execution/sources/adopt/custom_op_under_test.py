"""Decides what a replay runs for a custom op: the op alone, or a program that also treats its result as the test did.

``custom_ops.py`` uses this for each case of a custom op. An *expression* (see ``expressions.py``) says how the test
indexed, reshaped or cast the op's result before it compared that result. In a program, a *link* refers to an argument
of the case or to an earlier call's result.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from goldens.errors import Unrecordable
from goldens.execution.sources.adopt.expressions import (
    EXPRESSION_TYPES,
    ArgumentAfterCall,
    CustomCall,
    Expression,
    MethodCall,
    ResultItem,
    call_of,
    chain_of,
)
from goldens.execution.sources.adopt.inputs import InputSerializer, has_one_value
from goldens.execution.sources.adopt.placeholder import Placeholder
from goldens.execution.sources.adopt.placement import has_storage, memory_of
from goldens.execution.sources.adopt.reference_matches import may_write_arguments
from goldens.execution.sources.adopt.references import Arguments
from goldens.execution.sources.adopt.tape import fingerprint
from goldens.execution.sources.common.graph import ProgramWriter, argument, part_of
from goldens.execution.sources.common.trees import leaves, leaves_with_paths, map_leaves
from goldens.model.ops import is_plugin_op
from goldens.model.program import INPUTS_KEYWORD
from goldens.model.values import CaseDict
from goldens.suites.authoring import Recipe


def _is_expanded(tensor: torch.Tensor) -> bool:
    """Return whether ``tensor`` repeats its elements along an axis."""
    return has_storage(tensor) and any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride()))


def _has_gaps(tensor: torch.Tensor) -> bool:
    """Return whether there is unused memory between the elements of ``tensor``."""
    if not has_storage(tensor) or not tensor.numel():
        return False
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())) >= tensor.numel()


def _arguments_read_afterwards(expressions: Sequence[Expression]) -> Iterator[ArgumentAfterCall]:
    """Yield each argument of a custom call whose values after that call are needed for ``expressions``."""
    waiting, seen = list(expressions), set()
    while waiting:
        expression = waiting.pop()
        yield from (inner for inner in chain_of(expression) if isinstance(inner, ArgumentAfterCall))
        if (call := call_of(expression)) not in seen:
            seen.add(call)
            waiting += leaves([call.args, call.kwargs], EXPRESSION_TYPES)


class CustomOpUnderTest:
    """The op under test for a case that must return ``expressions``, which are built on the custom call ``call``.

    It is the custom op itself if the expressions are just the op's results, the op writes no argument, and no argument
    comes from another custom op. Otherwise it is a program. Raises ``Unrecordable`` if an argument has values that only
    an NPU could compute.

    Attributes:
        fields: The case's ``op`` field, or its ``program`` and ``returns`` fields.
        args: The case's positional arguments, with live tensors.
        kwargs: The case's keyword arguments, likewise.
        calls: Every custom call that the case makes: ``call``, and any whose results it takes.
    """

    def __init__(self, call: CustomCall, expressions: Sequence[Expression]) -> None:
        all_results = [ResultItem(call, index) for index in range(call.result_count)] if call.result_count else [call]
        returns_all_results = list(expressions) == all_results
        self.calls: list[CustomCall] = []
        self._writer = ProgramWriter(InputSerializer)
        self._links: dict[int, Recipe] = {}  # to the result of each custom call, by its ``id``
        self._operand_links: dict[tuple[int, int], Recipe] = {}  # by the ``id`` of a call and of one of its operands
        self._tensors: list[torch.Tensor] = []  # the program's arguments
        self._compares_an_argument = any(
            isinstance(inner, ArgumentAfterCall) for expression in expressions for inner in chain_of(expression)
        )
        self._read_afterwards = {id(after.operand) for after in _arguments_read_afterwards(expressions)}
        self.fields: CaseDict
        if (
            returns_all_results
            and not may_write_arguments(call)
            and not leaves([call.args, call.kwargs], EXPRESSION_TYPES)
        ):
            self._include(call)
            self.fields, self.args, self.kwargs = {"op": call.op}, call.args, call.kwargs
        else:
            results = list(map(self._write_expression, expressions))
            self.fields = self._writer.program(results)
            self.args, self.kwargs = self._tensors, {}

    def arguments(self) -> Arguments:
        """Return the link to each tensor argument of the case, and that tensor, by the fingerprint of its values.

        Of several tensors with the same fingerprint, the first is used. A tensor without one is omitted.
        """
        tensors = [*leaves_with_paths(self.args, torch.Tensor), *leaves_with_paths(self.kwargs, torch.Tensor)]
        return {key: (argument(*path), tensor) for path, tensor in reversed(tensors) if (key := fingerprint(tensor))}

    def _include(self, call: CustomCall) -> None:
        """Add ``call`` to ``calls``, or raise ``Unrecordable`` if the values of one of its arguments are not known."""
        operands = [call.args, call.kwargs]
        if leaves(operands, Placeholder) or any(
            memory_of(tensor).is_stale for tensor in leaves(operands, torch.Tensor)
        ):
            raise Unrecordable("needs the NPU's result", "an argument holds values that only an NPU has")
        self.calls.append(call)

    def _write_expression(self, expression: Expression) -> Recipe:
        """Add the calls that compute ``expression`` to the program, and return the link to its value."""
        match expression:
            case ResultItem(of):
                path = [inner.index for inner in chain_of(expression) if isinstance(inner, ResultItem)]
                return self._clone_if_op_writes(part_of(self._write_call(call_of(of)), *reversed(path)), call_of(of))
            case MethodCall(of, op, args):
                return self._writer.add(op, [self._write_expression(of), *args])
            case ArgumentAfterCall(call, operand):
                self._write_call(call)
                return self._clone_if_op_writes(self._operand_links[id(call), id(operand)], call)
        return self._clone_if_op_writes(self._write_call(expression), expression)

    def _clone_if_op_writes(self, link: Recipe, call: CustomCall) -> Recipe:
        """Return a link to a clone of ``link`` if ``call`` may write its arguments, and otherwise ``link`` itself.

        No schema says which arguments such an op writes, or which of its results are those arguments again. With
        clones on both sides of the op, the case's inputs stay unchanged, and no two results share memory.
        """
        may_write = self._compares_an_argument or may_write_arguments(call)
        return self._writer.add("torch.clone", [link]) if may_write else link

    def _seeming_inputs(self, call: CustomCall) -> dict[int | str, list[torch.Tensor]]:
        """Return the tensors of each argument that a plugin's op seems only to read, by its position or keyword.

        The op may be meant to write a tensor that the case reads afterwards, or that has one value throughout, as an
        output buffer does. The result is empty for an op of torch_npu.
        """

        def seems_read_only(operand: Any) -> bool:
            if not isinstance(operand, torch.Tensor) or not memory_of(operand).on_device or _is_expanded(operand):
                return False
            return id(operand) not in self._read_afterwards and not has_one_value(operand)

        values: dict[Any, Any] = {**dict(enumerate(call.args)), **call.kwargs} if is_plugin_op(call.op) else {}
        kinds = (torch.Tensor, *EXPRESSION_TYPES)
        operands: dict[int | str, list[Any]] = {key: leaves(value, kinds) for key, value in values.items()}
        return {key: tensors for key, tensors in operands.items() if tensors and all(map(seems_read_only, tensors))}

    def _write_argument(self, tensor: torch.Tensor, call: CustomCall, is_input: bool) -> Recipe:
        """Make ``tensor`` an argument of the case, and return the link that ``call`` should take for it.

        With ``is_input``, that is the argument itself, so that a replay sees a write to it. Otherwise it may be a copy.
        ``torch.clone`` would close the gaps of a strided view. So a plugin's op gets a copy with the same strides. It
        gets an expanded tensor as it is, since no op can write that.
        """
        self._tensors.append(tensor)
        link = argument(len(self._tensors) - 1)
        if is_input or not memory_of(tensor).on_device or (is_plugin_op(call.op) and _is_expanded(tensor)):
            return link
        if is_plugin_op(call.op) and _has_gaps(tensor):
            copy = self._writer.add("torch.Tensor.new_empty_strided", [link, list(tensor.shape), list(tensor.stride())])
            return self._writer.add("torch.Tensor.copy_", [copy, link])
        return self._clone_if_op_writes(link, call)

    def _write_call(self, call: CustomCall) -> Recipe:
        """Add ``call`` to the program, unless it is there already, and return the link to its result.

        Each of its tensors becomes an argument of the case. Any custom call whose result it takes is added first.
        calling/plugin_inputs.py explains the keyword that the call of a plugin's op may get.
        """
        if id(call) in self._links:
            return self._links[id(call)]
        self._include(call)
        inputs = self._seeming_inputs(call)
        input_ids = {id(tensor) for tensors in inputs.values() for tensor in tensors}

        def link_to(operand: Any) -> Recipe:
            key = id(call), id(operand)
            if not isinstance(operand, torch.Tensor):
                if key not in self._operand_links or not is_plugin_op(call.op):
                    self._operand_links[key] = self._write_expression(operand)
            elif key not in self._operand_links:
                self._operand_links[key] = self._write_argument(operand, call, id(operand) in input_ids)
            return self._operand_links[key]

        args, kwargs = map_leaves([call.args, call.kwargs], (torch.Tensor, *EXPRESSION_TYPES), link_to)
        kwargs |= {INPUTS_KEYWORD: list(inputs)} if inputs else {}
        self._links[id(call)] = self._writer.add(call.op, args, kwargs)
        return self._links[id(call)]
