"""Makes a case from a finished graph of calls (see ``module_graph.py``).

The case is a program, which is a list of calls as data. If the graph is one simple call, the case is that plain call
instead. Before a case is kept, its program is run once, to check that it gives what the script computed.

The case is first written without gradients. If a backward pass later comes through the graph's results, the case is
replaced by one that also asks for gradients.

The graph's ``arguments`` are the tensors that came from outside it, weights included. They and its ``outputs`` are
snapshots, which keep the elements that a tensor had at one moment. Within the graph's nodes (its calls), a ``Value``
replaces each tensor. ``leaves`` and ``map_leaves`` list and replace the objects of one type in nested containers.
"""

import math
from collections.abc import Collection, Hashable, Sequence
from functools import partial
from typing import Any

import torch

from goldens.errors import Unrecordable, describe_exception
from goldens.execution.base.tensors import HOST, bytes_if_packed, is_inexact
from goldens.execution.calling import programs
from goldens.execution.sources.capture.coverage import Coverage, LikeCalls
from goldens.execution.sources.capture.extremes import Extremes, extremes_of_snapshot
from goldens.execution.sources.capture.module_graph import CallGraph
from goldens.execution.sources.capture.retained_cases import CallSummary, RetainedCase
from goldens.execution.sources.capture.snapshot_serializer import SnapshotSerializer
from goldens.execution.sources.capture.snapshots import TensorSnapshot
from goldens.execution.sources.capture.watching import Capture
from goldens.execution.sources.common.graph import Node, ProgramWriter, Value, argument
from goldens.execution.sources.common.serialize import Serializer
from goldens.execution.sources.common.trees import leaves, map_leaves
from goldens.execution.tracing.remembered import remembering_products
from goldens.model.values import CaseDict
from goldens.suites.programs import parse_program

# How far the program's output may be from the script's, as a share of the output's largest magnitude. This is loose,
# because the check only looks for work that capture did not see, and the CPU may pick another kernel for the program.
_MAX_DIFFERENCE = 0.02


def _total_bytes(tensors: Collection[TensorSnapshot]) -> int:
    """Return the total size of the elements of ``tensors``, from their shapes and not from their storages."""
    return sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors)


class GraphCase:
    """The case that a finished ``graph`` would become.

    The case's ``arguments`` are those arguments of the graph that some call takes. After a backward pass, the case asks
    for the gradient of each argument that required one and is in ``wants_gradient``.
    """

    def __init__(self, graph: CallGraph, wants_gradient: Collection[TensorSnapshot]) -> None:
        self._graph = graph
        used = graph.used_arguments()
        self._argument_values, self.arguments = list(used), list(used.values())
        self._grad_indices = [
            index for index, snapshot in enumerate(self.arguments) if snapshot.needs_grad and snapshot in wants_gradient
        ]
        ops, layouts = tuple(node.op for node in graph.nodes), (snapshot.signature for snapshot in self.arguments)
        self._signature = hash((ops, *layouts, *self._grad_indices, *self._constants()))
        self._fields_with_gradients: CaseDict | None = None  # set by ``_serialize``, if any output has a gradient

    @property
    def has_gradients(self) -> bool:
        """Whether a backward pass would make the case ask for the gradient of some argument."""
        return bool(self._grad_indices)

    def differentiated_nodes(self) -> list[Node]:
        """Return the calls whose gradients the case would judge after a backward pass."""
        values = [self._argument_values[index] for index in self._grad_indices]
        return self._graph.differentiated_nodes(values) if values else []

    def add_to_records(self, coverage: Coverage, group: str) -> None:
        """Tell the record of each call that this case covers it, or a like case in ``group`` if this is not kept."""
        like_calls = coverage.like_calls(group, self._signature)
        for node in self._graph.judged_nodes():
            node.record.cases.append(like_calls)
        for node in self.differentiated_nodes():
            node.record.gradient_cases.append(like_calls)

    def offer(
        self,
        capture: Capture,
        group: str,
        label: str,
        fields: CaseDict,
        extremes: dict[Hashable, Extremes],
        results: Any,
    ) -> None:
        """Offer the case to ``capture.retained``. If it is kept, arrange for it to gain gradients in a backward pass.

        The case is kept if it is the first with its signature, or has an extreme tensor, and ``--limit`` has room. The
        signature covers the ops, the arguments' dtypes and layouts, the gradients, and a single call's constants.

        Args:
            capture: The running capture.
            group: The op or module whose ``--limit`` the case counts toward.
            label: Names the op or module in messages.
            fields: The case's fields apart from its call: its name, its tags and so on.
            extremes: How extreme the case's tensors are, from ``self.extremes``.
            results: The script's own result tensors, in any nest. Each that has a ``grad_fn`` gets a gradient hook.
        """
        summary = CallSummary(group, label, self._signature, extremes, _total_bytes(self._graph.outputs.values()))
        retained_case = capture.retained.offer(summary, partial(self._serialize, fields))
        if retained_case:
            like_calls = capture.coverage.like_calls(group, self._signature)
            like_calls.names.append(fields["name"])
            self._await_gradients(capture, retained_case, like_calls, results)

    def _await_gradients(
        self, capture: Capture, retained_case: RetainedCase, like_calls: LikeCalls, results: Any
    ) -> None:
        """Arrange for the kept case to ask for gradients once one of ``results`` gets one, or one of a like call."""
        if not (new_fields := self._fields_with_gradients):
            return
        gradient_bytes = _total_bytes([self.arguments[index] for index in self._grad_indices])

        # The function lives as long as the capture. It must hold no tensor, so it must not refer to ``self``.
        def add_gradients(*_: Any) -> None:
            with capture.own_work():
                capture.retained.add_gradients(retained_case, new_fields, gradient_bytes)
                like_calls.names_with_gradients.add(new_fields["name"])

        like_calls.add_gradients = add_gradients
        if like_calls.is_differentiated and not like_calls.names_with_gradients:
            add_gradients()
        for tensor in leaves(results, torch.Tensor):
            if tensor.grad_fn:
                tensor.register_hook(add_gradients)

    def extremes(self, max_tensors: int | None = None) -> dict[Hashable, Extremes]:
        """Return how extreme each input and output is, under a key of ("input" or "output", index, dtype).

        Each value holds measures such as the tensor's largest magnitude, and whether it has a NaN.

        With ``max_tensors``, measure only that many inputs and that many outputs, from the first, and skip weights.
        """
        inputs = [snapshot for snapshot in self.arguments if not (max_tensors and snapshot.is_weight)][:max_tensors]
        outputs = list(self._graph.outputs.values())[:max_tensors]
        return {
            (role, index, snapshot.dtype): extremes_of_snapshot(snapshot)
            for role, snapshots in (("input", inputs), ("output", outputs))
            for index, snapshot in enumerate(snapshots)
        }

    def _constants(self) -> list[str]:
        """Return the text of a single call's arguments, so that a constant such as ``is_causal`` is in the signature.

        For a graph of several calls, return nothing. Its constants may be token positions, which differ at every step.
        """
        return [repr((node.args, node.kwargs)) for node in self._graph.nodes if len(self._graph.nodes) == 1]

    def _serialize(self, fields: CaseDict, serializer: SnapshotSerializer) -> CaseDict:
        """Return ``fields`` with the call and its arguments added, for the case without gradients.

        If an output requires a gradient, the fields of the case with gradients go in ``self._fields_with_gradients``.
        Raises ``Unrecordable`` if the program does not give what the script computed, or cannot be serialized.
        """
        forward, differentiable = self._program([]), self._program(self._grad_indices)
        has_gradients = self._check_program(differentiable)
        grad: list[Any] = list(self._grad_indices)
        # The program with gradients may have further calls, to clone or detach. A plain call could not make those.
        if self._is_plain_call(forward) and (not has_gradients or forward == differentiable):
            (node,) = self._graph.nodes
            args, kwargs = map_leaves([node.args, node.kwargs], Value, self._graph.arguments.__getitem__)
            # In a plain call, ``grad`` names tensors by their positions and keywords in that call.
            with_gradient = [self.arguments[index] for index in grad]
            grad = [
                key
                for key, operand in (*enumerate(args), *kwargs.items())
                if isinstance(operand, TensorSnapshot) and operand in with_gradient
            ]
            forward = differentiable = {"op": node.op}
            serialized = serializer.call(args, kwargs)
        else:
            serialized = serializer.call(self.arguments, {})
        if has_gradients:
            tags = [*fields["tags"], "backward"]
            self._fields_with_gradients = {**fields, **serialized, **differentiable, "grad": grad, "tags": tags}
        return {**fields, **serialized, **forward}

    def _is_plain_call(self, program: CaseDict) -> bool:
        """Return whether ``program`` is a single call that can be a case without a program around it.

        No tensor may be passed twice or inside a list, so that ``grad`` can name each tensor. And no output may be an
        item of the call's result, as one tensor of a returned tuple is. A cast for autocast counts as a second call.
        """
        first = self._graph.nodes[0]
        top_level = [operand for operand in (*first.args, *first.kwargs.values()) if isinstance(operand, Value)]
        is_flat = len(top_level) == len(set(top_level)) == len(first.operands(Value))
        output_ids = {value.id for value in self._graph.outputs}
        returns_a_part = any(path and value_id in output_ids for path, value_id in first.results)
        return len(program["program"]) == 1 and is_flat and not returns_a_part

    def _program(self, grad_indices: Sequence[int]) -> CaseDict:
        """Return the ``program`` and ``returns`` fields, for a case with gradients of the arguments ``grad_indices``.

        Only a program with gradients needs to detach the operands of the calls that ran under ``no_grad``.
        """
        writer = ProgramWriter(partial(Serializer, literal_strings=True))
        for index, value in enumerate(self._argument_values):
            link = argument(index)
            if index in grad_indices and self.arguments[index].handle in self._graph.written:
                link = writer.add("torch.clone", [link])  # autograd forbids writing an input that requires a gradient
            writer.links[value.id] = link
        for node in self._graph.nodes:
            writer.add_node(node, may_detach=bool(grad_indices))
        return writer.program([writer.links[value.id] for value in self._graph.outputs])

    def _check_program(self, program: CaseDict) -> bool:
        """Run ``program`` on the CPU, and return whether any of its outputs requires a gradient.

        Raises ``Unrecordable`` if the program raises, or if an output is not close to the one that the script computed
        (see ``_is_close``).
        """
        under_test = programs.as_op_under_test(parse_program(program), HOST, {})
        # The program must not write to the snapshots, so it gets a copy of each storage that it writes.
        written = {snapshot.contents for snapshot in self.arguments if snapshot.handle in self._graph.written}
        copies = {contents: contents.storage.clone() for contents in written}
        try:
            # The script may be in inference mode or under autocast. Its hooks for saved tensors must not see this run.
            with (
                torch.inference_mode(False),
                torch.autocast("cpu", enabled=False),
                torch.set_grad_enabled(self.has_gradients),
                torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda packed: packed),
            ):
                tensors = [snapshot.tensor(copies.get(snapshot.contents)) for snapshot in self.arguments]
                for index in self._grad_indices:
                    tensors[index].requires_grad_()
                with remembering_products():
                    outputs = leaves(under_test.function(*tensors), torch.Tensor)
        except Exception as error:
            raise Unrecordable(
                "not the same alone", f"its calls alone raise {describe_exception(error, 200)}"
            ) from None
        pairs = zip(outputs, self._graph.outputs.values())
        if not all(_is_close(output.detach(), expected.tensor()) for output, expected in pairs):
            raise Unrecordable(
                "not the same alone", "its torch calls alone give another result, so other code has a part"
            )
        return any(output.requires_grad for output in outputs)


def _is_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Return whether two tensors have the same dtype and shape, and nearly the same values.

    Integers and bools must be equal. Other elements may differ by ``_MAX_DIFFERENCE`` times the largest finite
    magnitude in ``expected``, and NaN equals NaN. They are compared in single precision, whatever their dtype.
    """
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return False
    if not is_inexact(expected.dtype) or not expected.numel():
        return bytes_if_packed(found).equal(bytes_if_packed(expected))
    dtype = torch.complex64 if expected.is_complex() else torch.float32
    found, expected = found.to(dtype), expected.to(dtype)
    largest = float(expected.abs().nan_to_num(0, 0).max())
    return found.allclose(expected, rtol=0, atol=_MAX_DIFFERENCE * largest, equal_nan=True)
