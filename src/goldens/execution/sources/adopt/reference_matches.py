"""Records a test's calls of custom ops, and pairs each result with the values that the test compares it with.

A custom op has no CPU kernel, so its only possible reference is what the test expects. A ``ReferenceMatch`` is one such
pair: an *expression* for the op's result (see ``expressions.py``), and the expected values. ``watcher.py`` tells the
``ReferenceMatcher`` of each custom call and each assertion. ``custom_ops.py`` later makes cases from the matches.

A tensor is *stale* if its values depend on a custom op that may have written it. The op did not run here, so those are
not the values that the tensor would have on an NPU.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from goldens.arrays import dtypes
from goldens.execution.base.tensors import contiguous_copy, from_array
from goldens.execution.sources.adopt.call_kinds import reads_no_values
from goldens.execution.sources.adopt.candidate_log import CandidateLog
from goldens.execution.sources.adopt.expressions import (
    EXPRESSION_TYPES,
    ArgumentAfterCall,
    CustomCall,
    Expression,
    call_of,
    extend_expression,
)
from goldens.execution.sources.adopt.inputs import FILL_BYTE, only_byte_of
from goldens.execution.sources.adopt.placeholder import Placeholder, note_other_check
from goldens.execution.sources.adopt.placement import TensorCopier, memory_of
from goldens.execution.sources.adopt.source import is_failure_caught, is_result_discarded
from goldens.execution.sources.adopt.tape import Tape, TensorUse, sample_of
from goldens.execution.sources.common.graph import Node
from goldens.execution.sources.common.trees import leaves, map_leaves
from goldens.model.ops import is_plugin_op

# The names of the custom ops that write their arguments. No schema is available, so only the name can show this.
# The ops of ATB (Ascend Transformer Boost) start with ``_npu_``, and take their outputs as arguments.
_WRITING = re.compile(
    r"_$|atb\.|\._npu_|cache|inplace|\.npu_(mla_prolog|apply_|batch_gather_matmul|advance_step|view_copy"
    r"|add_rms_norm_v2|recurrent_gated|fused_causal_conv1d)"
)
_MAX_EARLIER_CALLS = 32  # in one case, only because they may write the arguments of its op
_RECENT_NODES = 2000  # how far back on the tape to look for the tensor that a NumPy array came from


class Tolerance(NamedTuple):
    """The error that an assertion allows: ``atol + rtol * abs(expected)`` in each element."""

    rtol: float = 0.0
    atol: float = 0.0
    outliers: float = 0.0  # the share of the elements that may have a larger error


class Comparison(NamedTuple):
    """How an assertion compares two tensors."""

    tolerance: Callable[[torch.dtype], Tolerance]  # for tensors of a given dtype
    checks_dtype: bool  # the assertion also requires equal dtypes


@dataclass
class ReferenceMatch:
    """One assertion that ``expression``, which is built on a custom op's call, agrees with ``expected``."""

    expression: Expression
    expected: torch.Tensor  # a contiguous copy
    comparison: Comparison
    source: TensorUse | None  # the test's tensor that held the expected values; None if NumPy computed them
    nodes: list[Node]  # the tape's own list, which goes on growing
    tape_length: int  # the length of ``nodes`` at the time of the assertion


def _is_named_as_writing(call: CustomCall) -> bool:
    """Return whether the name of an op of torch_npu, or an ``out`` keyword, shows that it writes its arguments."""
    return not is_plugin_op(call.op) and (bool(_WRITING.search(call.op)) or "out" in call.kwargs)


def may_write_arguments(call: CustomCall) -> bool:
    """Return whether ``call`` may write its arguments. Any op of a plugin may, since its name follows no convention."""
    return is_plugin_op(call.op) or call.is_discarded or _is_named_as_writing(call)


class ReferenceMatcher:
    """Collects the custom calls of one test, and adds a ``ReferenceMatch`` to a call for each assertion about it.

    Attributes:
        calls: The custom calls, in order.
        match_positions: The length of the tape when each match was made.
    """

    def __init__(self, candidate_log: CandidateLog, tape: Tape) -> None:
        self._candidate_log, self._tape = candidate_log, tape
        self.calls: list[CustomCall] = []
        self.match_positions: list[int] = []
        # The expression, or None, for each tensor that was passed to a custom op, and each copy or view made from it.
        self._expressions = WeakIdKeyDictionary()
        self._array_sources = WeakIdKeyDictionary()  # for each NumPy array, the tensor that it was made from
        self._passed_memories: set[int] = set()  # the numbers of the NPU storages that were passed to custom ops
        self._plugin_memories: set[int] = set()  # and of those that were passed to a plugin's ops
        # By the number of a storage: the calls that probably wrote it, or a storage from which it was computed.
        self._writers: dict[int, frozenset[CustomCall]] = {}

    def record_call(self, op: str, args: Sequence[Any], kwargs: dict[str, Any]) -> CustomCall:
        """Record a call of the custom op ``op``, with copies of its tensors, and return it.

        The op may write any of its tensors, and the test may compare one afterwards. So each gets an expression. A
        tensor on the NPU is also marked as stale if the op is known to write its arguments, or if it looks like an
        output buffer: it is uninitialized, or it holds zeros and the test ignores the op's result.
        """
        copier, tensors = TensorCopier(), leaves([args, kwargs], torch.Tensor)
        operands: dict[int, Any] = {}  # by the ``id`` of the test's tensor

        def operand_for(value: Any) -> Any:
            if isinstance(value, Placeholder):
                return value.result or value
            if id(value) not in operands or not is_plugin_op(op):  # a plugin's op may work in place, as in op(x, x)
                operands[id(value)] = self._operand_for(value, copier)
            return operands[id(value)]

        saved = map_leaves([list(args), kwargs], (torch.Tensor, Placeholder), operand_for)
        call = CustomCall(op, saved[0], saved[1], self._candidate_log.switches.serialized(op), copier.bytes)
        call.is_discarded = is_result_discarded()
        chained = [call_of(operand) for operand in leaves(list(operands.values()), EXPRESSION_TYPES)]
        call.earlier_calls = max((earlier.earlier_calls + 1 for earlier in chained), default=0)
        self._forget_expressions(tensors)
        for tensor in tensors:
            # If two custom calls took this storage, the later one explains what it holds only if it includes the other.
            operand, was_passed_before = operands[id(tensor)], memory_of(tensor).number in self._passed_memories
            is_explained = isinstance(operand, EXPRESSION_TYPES) or not was_passed_before
            self._expressions[tensor] = ArgumentAfterCall(call, operand) if is_explained else None
        blank_bytes = (FILL_BYTE, 0) if call.is_discarded else (FILL_BYTE,)
        for tensor in tensors:
            if (memory := memory_of(tensor)).on_device:
                self._passed_memories.add(memory.number)
                if is_plugin_op(op):
                    self._plugin_memories.add(memory.number)
                is_buffer = (call.is_discarded or is_plugin_op(op)) and only_byte_of(tensor) in blank_bytes
                memory.is_stale |= is_buffer or _is_named_as_writing(call)
                if is_buffer or call.is_discarded:
                    self._writers[memory.number] = self._writers_of(tensor) | {call}
        self.calls.append(call)
        return call

    def _operand_for(self, tensor: torch.Tensor, copier: TensorCopier) -> Any:
        """Return what a custom call should hold for its argument ``tensor``. Usually that is a copy.

        If an earlier call may have written the tensor, it is the tensor's expression, so that the case makes that call
        too. If there is no such expression, or the case would make too many calls, it is a placeholder.
        """
        expression = self._expressions.get(tensor) if memory_of(tensor).on_device else None
        if expression and may_write_arguments(call_of(expression)):
            return expression if call_of(expression).earlier_calls < _MAX_EARLIER_CALLS else Placeholder()
        may_be_written = self._writers_of(tensor) or memory_of(tensor).number in self._plugin_memories
        return Placeholder() if may_be_written else copier.copy(tensor)

    def _writers_of(self, value: Any) -> frozenset[CustomCall]:
        """Return the custom calls whose writes have probably reached the tensors in ``value``, which may be nested."""
        numbers = (memory_of(tensor).number for tensor in leaves(value, torch.Tensor))
        return frozenset(call for number in numbers for call in self._writers.get(number, ()))

    def _forget_expressions(self, written: Sequence[torch.Tensor]) -> None:
        """Drop the expressions of the tensors ``written``, and of all the other views of their storages."""
        numbers = {memory_of(tensor).number for tensor in written}
        for value in list(self._expressions) if numbers else ():
            if isinstance(value, torch.Tensor) and memory_of(value).number in numbers:
                del self._expressions[value]

    def note_plain_call(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any, written: Sequence[torch.Tensor]
    ) -> None:
        """Follow an ordinary torch call, with the short name ``name``, from its first argument to its ``result``.

        If that argument has an expression, because it was passed to a custom op, ``result`` gets the extended
        expression. The tensors that the call has ``written`` lose their expressions. If ``result`` is a NumPy array,
        the tensor that it came from is remembered.
        """
        self._forget_expressions(written)
        if self._writers and not reads_no_values(name) and (writers := self._writers_of([args, kwargs])):
            for tensor in leaves([result, written], torch.Tensor):
                self._writers[memory_of(tensor).number] = self._writers_of(tensor) | writers
        if not args or not isinstance(args[0], torch.Tensor):
            return
        if isinstance(result, np.ndarray):
            self._array_sources[result] = self._tape.use_of(args[0])
        expression = None if written else self._expressions.get(args[0])
        if expression and isinstance(result, (torch.Tensor, np.ndarray)):
            self._expressions[result] = extend_expression(expression, name, args[1:], kwargs, is_numpy=False)

    def plugin_calls_behind(self, value: Any) -> set[CustomCall]:
        """Return the calls of a plugin's ops from whose output buffers ``value`` comes, if it is a stale tensor."""
        is_stale = isinstance(value, torch.Tensor) and memory_of(value).is_stale
        return {call for call in self._writers_of(value) if is_plugin_op(call.op)} if is_stale else set()

    def call_checked_by(self, left: Any, right: Any) -> CustomCall | None:
        """Return the call whose written argument ``left - right`` or ``left == right`` checks, or None.

        The other side must be a known tensor of the same shape. If the argument may just as well be an input, the
        other side must not depend on the call's arguments, or the test may only be computing its reference.
        """
        if not isinstance(left, torch.Tensor) or not isinstance(right, torch.Tensor) or left.shape != right.shape:
            return None
        for found, other in ((left, right), (right, left)):
            if (expression := self.expression_of(found)) and (call := call_of(expression)) in self._writers_of(found):
                is_output = memory_of(found).is_stale or not self._writers_of(other)
                if is_output and self._is_known(other, call, beside_placeholder=False):
                    return call
        return None

    def expression_of(self, value: Any) -> Expression | None:
        """Return the expression for a placeholder, tensor or array that comes from a custom call, or else None."""
        if isinstance(value, Placeholder):
            return value.result
        return self._expressions.get(value) if isinstance(value, (torch.Tensor, np.ndarray)) else None

    def compare(self, left: Any, right: Any, comparison: Comparison) -> None:
        """Handle the test's assertion that ``left`` and ``right`` agree.

        If one side comes from a custom call and the other has known values, a match is added to that call. Lists and
        tuples are compared item by item. Any other assertion about a placeholder, and one whose failure a ``try``
        would catch, is only noted as a check that the case lacks. Inside ``assertRaises``, nothing is done.
        """
        if not self.calls or self._candidate_log.expected_exceptions:
            return
        if is_failure_caught():
            note_other_check([left, right])
            return
        sequences = [side for side in (left, right) if isinstance(side, (list, tuple))]
        if sequences and all(isinstance(side, (list, tuple, Placeholder)) for side in (left, right)):
            if not leaves(sequences, (Placeholder, torch.Tensor, np.ndarray)):
                note_other_check([left, right])
            else:
                for index in range(min(map(len, sequences))):
                    self.compare(left[index], right[index], comparison)
            return
        for found, expected in ((left, right), (right, left)):
            expression = self.expression_of(found)
            if expression and self._is_known(expected, call_of(expression), isinstance(found, Placeholder)):
                self._add_match(expression, expected, comparison)
            else:
                note_other_check(found)

    def _is_known(self, value: Any, call: CustomCall, beside_placeholder: bool) -> bool:
        """Return whether ``value``, which is compared with an output of ``call``, is known to be the same on an NPU.

        It must be a tensor or an array. It must not be stale, or depend on what another custom call wrote. Nor may it
        have been passed to a custom op, since the op may have written it. But if it is compared with a placeholder
        (``beside_placeholder``), an op of torch_npu is taken to have only read it.
        """
        if isinstance(value, np.ndarray):
            source = self._source_of(value)
            is_unknown = dtypes.find_name(value.dtype.name) is None or bool(source and source.is_stale)
            writers = self._writers.get(source.memory, frozenset()) if source else frozenset()
        elif isinstance(value, torch.Tensor):
            is_unknown, writers = memory_of(value).is_stale, self._writers_of(value)
        else:
            return False
        expression = self.expression_of(value)
        is_only_read = not expression or (beside_placeholder and not is_plugin_op(call_of(expression).op))
        return is_only_read and not is_unknown and writers <= {call}

    def _add_match(self, expression: Expression, expected: Any, comparison: Comparison) -> None:
        """Add a match, with a copy of ``expected``, to the call of ``expression``, if that call still takes matches."""
        if isinstance(expected, np.ndarray):
            source, values = self._source_of(expected), from_array(np.array(expected, order="C"))
        else:
            source, values = self._tape.use_of(expected), contiguous_copy(expected.detach())
        call, nodes = call_of(expression), self._tape.nodes
        if not call.is_finished and not call.is_unreliable:
            call.reference_matches.append(ReferenceMatch(expression, values, comparison, source, nodes, len(nodes)))
            call.held_bytes += values.nbytes
            self.match_positions.append(len(nodes))

    def _source_of(self, array: np.ndarray) -> TensorUse | None:
        """Return the tensor that ``array`` was made from, or None if none is found.

        NumPy's own casts, as in ``tensor.numpy().astype(...)``, are not on the tape. So an unknown array is compared
        with each recent tensor of the same size and another dtype on which ``numpy`` was called, by a sample of values.
        """
        if array in self._array_sources or not array.size or array.dtype.kind not in "fiub":
            return self._array_sources.get(array)
        sample = sample_of(torch.from_numpy(np.array(array, order="C")))
        for node in reversed(self._tape.nodes[-_RECENT_NODES:]):
            use = node.args[0] if node.op == "torch.Tensor.numpy" else None
            if (
                use
                and use.fingerprint
                and use.fingerprint[0] == array.size
                and str(use.dtype) != f"torch.{array.dtype}"
            ):
                with np.errstate(all="ignore"):
                    if np.array_equal(use.sample.astype(array.dtype), sample, equal_nan=True):
                        return use
        return None
