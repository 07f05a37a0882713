"""Records a sequence of torch calls as a graph, with snapshots of the tensors that enter and leave it.

``module_calls.py`` records the calls that a module makes, and both levels of capture record a single fused call, such
as attention. ``graph_case.py`` then makes a case from the graph. ``common/graph.py`` defines ``Node`` (a call) and
``Value`` (a tensor in the graph).

A snapshot keeps the elements that a tensor had at one moment. A ``StorageHandle`` identifies one storage. The case
holds the graph as a *program*, which is its list of calls as data.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from goldens.errors import GoldensError, Unrecordable
from goldens.execution.base import internals, operators
from goldens.execution.base.tensors import is_inexact
from goldens.execution.sources.capture.portable_calls import autocast_dtype, without_dropout
from goldens.execution.sources.capture.snapshots import StorageHandle, StorageSnapshot, StorageTracker, TensorSnapshot
from goldens.execution.sources.capture.watching import Capture, Effects
from goldens.execution.sources.common.graph import Node, Value
from goldens.execution.sources.common.trees import leaves, leaves_with_paths, map_leaves
from goldens.execution.tracing import aten
from goldens.model.ops import short_name


class CallGraph:
    """A graph that is being recorded. Call ``before_call`` and ``after_call`` around each call, then ``add_outputs``.

    Attributes:
        arguments: Each tensor that came from outside the graph, such as an input or a weight, as it was at its first
            use. They are in the order of first use.
        nodes: The calls, in order.
        outputs: Each tensor that the program must return, with the values that the script computed for it.
        written: The storages that the calls wrote.
        problem: Why the graph cannot be a case, if it cannot. Once this is set, nothing more is recorded.
    """

    def __init__(self, storages: StorageTracker) -> None:
        self._storages = storages
        self._values = WeakIdKeyDictionary()  # the value of each living tensor that the graph has seen
        self._ids = count()
        self._snapshots: dict[StorageHandle, StorageSnapshot] = {}  # the arguments' storages
        self._grad_operands: frozenset[int] = frozenset()  # of the call that is running
        self.arguments: dict[Value, TensorSnapshot] = {}
        self.nodes: list[Node] = []
        self.outputs: dict[Value, TensorSnapshot] = {}
        self.written: set[StorageHandle] = set()
        self.problem: GoldensError | None = None

    @property
    def computing_ops(self) -> list[str]:
        """The op of each call that computes values, in order. Views and bookkeeping are omitted."""
        return [node.op for node in self.nodes if node.computes]

    def before_call(self, call: Node) -> None:
        """Make an argument of each tensor in ``call`` that the graph has not seen.

        This must be done before the call runs, because the call may write its tensors.
        """
        tensors = [] if self.problem else call.operands(torch.Tensor)
        with_gradients = set()
        for tensor in tensors:
            needs_grad = tensor.requires_grad and not call.hides_gradient
            if tensor not in self._values and (snapshot := self._snapshot(tensor, self._snapshots)):
                self.arguments[self._new_value(tensor)] = snapshot
                snapshot.needs_grad = needs_grad
            elif argument := self.arguments.get(self._values.get(tensor)):
                # Its first use may have been under ``no_grad``. A tensor that got its gradient function from a write in
                # this graph is no input of the backward pass.
                argument.needs_grad |= needs_grad and argument.handle not in self.written
            if needs_grad and not self.problem:
                with_gradients.add(self._values[tensor].id)
        self._grad_operands = frozenset(with_gradients)

    def after_call(self, call: Node, result: Any, effects: Effects) -> None:
        """Add a node for ``call``, which holds live tensors, and has just returned ``result``.

        ``effects`` says which storages the call wrote, and whether it computed values or drew random numbers. A call
        that neither returned a new tensor nor wrote one is omitted. A random call rejects the whole graph.
        """
        if effects.is_random:
            self.reject(Unrecordable("random", f"it calls {call.op}, which draws from a generator"))
        if self.problem:
            return
        new = [(path, tensor) for path, tensor in leaves_with_paths(result, torch.Tensor) if self._is_new(call, tensor)]
        if new or effects.written:
            args, kwargs = map_leaves([call.args, call.kwargs], torch.Tensor, self._values.__getitem__)
            node = replace(call, args=args, kwargs=kwargs, cast=autocast_dtype(call, result), computes=effects.computes)
            node.grad_operands, node.changed = self._grad_operands, self._changed_by(call, effects)
            node.results = [(path, self._new_value(tensor).id) for path, tensor in new]
            self.nodes.append(node)
            self.written |= effects.written

    def leave_out_call(self, inputs: Iterable[torch.Tensor], written: set[StorageHandle]) -> None:
        """Leave out a call that has just taken ``inputs``, and has written the storages ``written``.

        Its inputs become outputs of the graph, unless it has changed them. Its results will become arguments.
        """
        self.forget(written)
        self.add_outputs(inputs)

    def add_outputs(self, tensors: Iterable[torch.Tensor]) -> None:
        """Make an output of each of ``tensors`` that the graph's calls returned or wrote, and ignore the others.

        An argument of the graph counts only if its storage was written. An existing output keeps its first snapshot.
        """
        for tensor in [] if self.problem else tensors:
            value = self._values.get(tensor)
            is_computed_here = value and (value not in self.arguments or self.arguments[value].handle in self.written)
            if is_computed_here and value not in self.outputs and (snapshot := self._snapshot(tensor, {})):
                self.outputs[value] = snapshot

    def add_leftover_results(self) -> None:
        """Make outputs of the results that no output depends on, but that still exist, so that they are judged too.

        The script may have put such a tensor anywhere, as it does with an auxiliary loss in a global list.
        """
        judged = set(self.judged_nodes())
        leftover: set[int] = set()
        taken: set[int] = set()
        for node in [] if self.problem else (node for node in self.nodes if node not in judged):
            operands = {value.id for value in node.operands(Value)}
            if (node.computes and short_name(node.op) not in aten.UNINITIALISED) or operands & leftover:
                leftover.update(value_id for _, value_id in node.results)
                taken |= operands
        if last := leftover - taken:
            living = {value.id: tensor for tensor, value in self._values.items() if value.id in last}
            self.add_outputs(living[value_id] for value_id in sorted(living))

    def judged_nodes(self) -> list[Node]:
        """Return the calls that an output depends on, and those that write, from the last to the first."""
        needed, judged = {value.id for value in self.outputs}, []
        for node in reversed(self.nodes):
            if node.changed or any(value_id in needed for _, value_id in node.results):
                needed.update(value.id for value in node.operands(Value))
                judged.append(node)
        return judged

    def differentiated_nodes(self, arguments: Collection[Value]) -> list[Node]:
        """Return the calls whose gradients a case computes as the script does, if it asks for those of ``arguments``.

        A gradient must come to such a call from an output. And it must go on to one of ``arguments`` from each operand
        that required a gradient in the script.
        """
        from_arguments = {value.id for value in arguments}
        complete = set()
        for node in self.nodes:
            if node.grad_operands & from_arguments:
                if node.grad_operands <= from_arguments:
                    complete.add(node)
                from_arguments.update(node.changed, (value_id for _, value_id in node.results))
        to_outputs, found = {value.id for value in self.outputs if is_inexact(value.dtype)}, []
        for node in reversed(self.nodes):
            if node.changed & to_outputs or any(value_id in to_outputs for _, value_id in node.results):
                to_outputs |= node.grad_operands
                found += [node] if node in complete else []
        return found

    def forget(self, written: set[StorageHandle]) -> None:
        """Forget the tensors in the storages ``written``, because a call outside this graph has changed them.

        The next use of such a tensor makes it a new argument, with its new values.
        """
        if not written:
            return
        for tensor in [known for known in self._values if self._storages.handle_of(known) in written]:
            del self._values[tensor]
        self._snapshots = {handle: snapshot for handle, snapshot in self._snapshots.items() if handle not in written}

    def reject(self, problem: GoldensError) -> None:
        """Mark the graph as unable to be a case. Only the first ``problem`` is kept."""
        self.problem = self.problem or problem

    def used_arguments(self) -> dict[Value, TensorSnapshot]:
        """Return the arguments that some node takes. The others were taken only by calls that were omitted."""
        used = {value for node in self.nodes for value in node.operands(Value)}
        return {value: snapshot for value, snapshot in self.arguments.items() if value in used}

    def _changed_by(self, call: Node, effects: Effects) -> frozenset[int]:
        """Return the ids of the operands that ``call`` wrote, and of the tensors that those are views of."""
        operands = call.operands(torch.Tensor) if effects.written else []
        written = [tensor for tensor in operands if self._storages.handle_of(tensor) in effects.written]
        bases = [base for base in map(internals.base_of, written) if base is not None and base in self._values]
        return frozenset(self._values[tensor].id for tensor in written + bases)

    def _new_value(self, tensor: torch.Tensor) -> Value:
        """Give ``tensor`` a new value, which later calls will use in place of any earlier one, and return it."""
        value = self._values[tensor] = Value(next(self._ids), tensor.dtype)
        return value

    def _is_new(self, call: Node, result: torch.Tensor) -> bool:
        """Return whether ``result``, a tensor that ``call`` returned, needs a new value in the graph.

        Usually that is so only if the graph has not seen the tensor. But ``contiguous`` is kept even if it returned its
        own input, since a tensor that is contiguous on the CPU may not be on a device. That does not apply to an
        argument of the graph, whose layout the case fixes.
        """
        value = self._values.get(result)
        return value is None or (short_name(call.op) == "contiguous" and value not in self.arguments)

    def _snapshot(self, tensor: torch.Tensor, earlier: dict[StorageHandle, StorageSnapshot]) -> TensorSnapshot | None:
        """Return a snapshot of ``tensor``. If a case cannot hold the tensor, reject the graph and return None.

        ``earlier`` has storage snapshots to use again, so that tensors which share a storage still do. It is updated.
        """
        try:
            return self._storages.snapshot(tensor, earlier)
        except GoldensError as error:
            self.reject(error)
            return None


def graph_without_dropout(capture: Capture, call: Node) -> CallGraph | None:
    """Make the random ``call`` again with its dropout off, and return a graph of that call. The user is told.

    Return None unless it is attention or a recurrent layer. The script keeps the result of its own call.
    """
    if not (call_again := without_dropout(call)):
        return None
    capture.note(f"the cases of {short_name(call.op)} have its dropout turned off, so they do not check the dropout")
    graph = CallGraph(capture.storages)
    graph.before_call(call_again)
    with torch.no_grad():
        result = operators.resolve(call.op)(*call_again.args, **call_again.kwargs)
    graph.after_call(call_again, result, Effects(computes=True))
    graph.add_outputs(leaves(result, torch.Tensor))
    return graph
