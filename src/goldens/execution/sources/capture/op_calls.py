"""``capture --level op``: makes a case of each call of an ATen op.

It also makes a case of each call of a function that a device would run as one fused kernel, such as attention, although
the CPU splits it into other ops. Each call is only *offered* as a case: ``RetainedCases`` keeps the first call of each
signature (shapes, strides, dtypes and constants) and the calls with the most extreme values, up to ``--limit``.

A snapshot keeps the values that a tensor had at one moment. A scope is the module or optimizer that a call belongs to,
with its phase: forward, backward or optimizer. ``own_work`` hides capture's own torch calls from capture. ``leaves``
and ``map_leaves`` list and replace the objects of one type in nested lists, tuples and dicts.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from goldens.errors import GoldensError, Unrecordable
from goldens.execution.base import internals, operators
from goldens.execution.sources.capture import coverage, watching
from goldens.execution.sources.capture.extremes import Extremes, extremes_of, extremes_of_snapshot
from goldens.execution.sources.capture.graph_case import GraphCase
from goldens.execution.sources.capture.module_graph import CallGraph, graph_without_dropout
from goldens.execution.sources.capture.paths import is_wrapper
from goldens.execution.sources.capture.portable_calls import FUSED, portable_call
from goldens.execution.sources.capture.retained_cases import CallSummary
from goldens.execution.sources.capture.scopes import Scope, Scopes
from goldens.execution.sources.capture.snapshots import StorageHandle, StorageSnapshot, TensorSnapshot
from goldens.execution.sources.capture.watching import Args, Capture, Function, Kwargs
from goldens.execution.sources.common.case_writer import refuse_if_uninitialised
from goldens.execution.sources.common.function_names import name_of_function
from goldens.execution.sources.common.trees import leaves, map_leaves
from goldens.execution.tracing.tracer import schema_of
from goldens.model.collection import CaptureRequest
from goldens.model.ops import short_name
from goldens.model.values import CaseDict

_OVERWRITING = ("copy", "fill", "zero")  # these ops do not read the values of ``self``


class OpCapture(Capture):
    """Offers each selected call of an ATen op or a fused function as a case, tagged with its phase and its module."""

    def __init__(self, request: CaptureRequest) -> None:
        super().__init__(request)
        scopes = self._scopes = Scopes()
        # Each optimizer step is a scope: one hook pushes it, and the other pops it.
        register_optimizer_step_pre_hook(
            lambda optimizer, *_: scopes.stack.append(Scope("optimizer", type(optimizer).__name__))
        )
        register_optimizer_step_post_hook(lambda *_: scopes.stack.__delitem__(slice(-1, None)))

    def on_module(self, module: torch.nn.Module, call: Function, args: Args, kwargs: Kwargs) -> Any:
        """Run ``module`` in a scope of its own, so that the calls inside it are tagged with its name.

        The name comes from the module's address, which is its place in its model. A temporary module, as in
        ``nn.ReLU()(x)``, has no address. It is named after its class, and ``--module`` selects it if it selects the
        caller.
        """
        if is_wrapper(module):
            return call(module, *args, **kwargs)
        class_name = type(module).__name__
        with self.own_work():
            address = self.paths.address_of(module, bool(self._scopes.stack))
        name, is_selected = (
            (address.name, address.is_selected) if address else (class_name, self._scopes.current.is_selected)
        )
        with self._scopes.inside(Scope("forward", name, class_name, is_selected)):
            return call(module, *args, **kwargs)

    def on_function(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Call a torch function, and offer the call as a case if it is a selected fused function.

        ``on_op`` still sees the ATen ops inside the call. The call is recorded as a graph with one node, so that its
        case can include autocast's casts, and can ask for gradients after a backward pass. Attention with dropout
        becomes a case without it.
        """
        name = name_of_function(function)
        if short_name(name) not in FUSED or not self._is_selected(name) or internals.is_in_function_transform():
            return function(*args, **kwargs)
        call, graph = portable_call(function, args, kwargs), CallGraph(self.storages)
        with self.own_work():
            graph.before_call(call)
        result, effects = self.run_function(function, args, kwargs)
        with self.own_work():
            graph.after_call(call, result, effects)
            graph.add_outputs(leaves(result, torch.Tensor))
            graph = (effects.is_random and graph_without_dropout(self, call)) or graph
            if graph.problem:
                self.retained.leave_out(name, graph.problem)
            elif graph.nodes:
                case = GraphCase(graph, graph.arguments.values())
                case.offer(self, short_name(name), name, self._name_and_tags(name), case.extremes(), result)
        return result

    def on_op(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        """Call an ATen op, and offer the call as a case if the op computes values and is selected.

        Views and bookkeeping compute no values. A call that is random, that returns a sparse tensor, or whose op or
        arguments a case cannot hold, is reported as left out.
        """
        name = f"torch.ops.{op}"
        if not watching.computes(op):
            return self.run_op(op, args, kwargs)[0]
        is_selected = self._is_selected(name)
        with self.own_work():
            saved = self._snapshot_arguments(name, args, kwargs) if is_selected else None
        result, effects = self.run_op(op, args, kwargs)
        with self.own_work():
            scope, results = self._scopes.current, leaves(result, torch.Tensor)
            reason = coverage.NOT_KEPT if is_selected else coverage.NOT_SELECTED
            record = self.coverage.new_record(scope.phase, short_name(name), scope.name, reason)
            if is_selected and effects.is_random:
                self.retained.leave_out(name, Unrecordable("random", "it draws from a generator"))
                record.reason = record.reason if record.is_substitute else "random"
            elif is_selected and any(tensor.layout != torch.strided for tensor in results):
                self.retained.leave_out(name, Unrecordable("not a dense tensor", "it returns a sparse tensor"))
            elif saved:
                record.cases.append(self._offer(op, *saved, results))
            record.op_count = effects.op_count
            self.coverage.settle(record)
        return result

    def _offer(self, op: Any, args: Args, kwargs: Kwargs, results: list[torch.Tensor]) -> coverage.LikeCalls:
        """Offer a call of the ATen ``op`` on snapshots as a case, and return the cases of all calls like it."""
        name = f"torch.ops.{op}"
        signature = f"{name}{_signature([args, sorted(kwargs.items())])}"
        result_bytes = sum(tensor.nbytes for tensor in results)
        summary = CallSummary(short_name(name), name, signature, _extremes(op, args, kwargs, results), result_bytes)
        like_calls = self.coverage.like_calls(summary.group, signature)
        if case := self.retained.offer(
            summary, lambda serializer: {**self._name_and_tags(name), "op": name, **serializer.call(args, kwargs)}
        ):
            like_calls.names.append(case.fields["name"])
        return like_calls

    def _is_selected(self, op: str) -> bool:
        """Return whether both ``--op`` and ``--module`` select a call of ``op`` that is made now."""
        return self.wants_op(op) and (not self.request.modules or self._scopes.current.is_selected)

    def _snapshot_arguments(self, op: str, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        """Return ``args`` and ``kwargs`` with each tensor replaced by a snapshot, which later writes do not change.

        If the op or one of the tensors cannot be in a case, report the call as left out, and return None.
        """
        snapshots: dict[StorageHandle, StorageSnapshot] = {}
        try:
            refuse_if_uninitialised(op)
            operators.resolve(op)
            return map_leaves((args, kwargs), torch.Tensor, lambda tensor: self.storages.snapshot(tensor, snapshots))
        except GoldensError as error:
            self.retained.leave_out(op, error)
            return None

    def _name_and_tags(self, op: str) -> CaseDict:
        """Return the ``name``, such as "addmm.003", and the ``tags`` of the next case of ``op``."""
        name = f"{short_name(op)}.{self.retained.next_number[short_name(op)]:03}"
        return {"name": name, "tags": self._scopes.current.tags}


def _extremes(op: Any, args: Args, kwargs: Kwargs, results: list[torch.Tensor]) -> dict[Hashable, Extremes]:
    """Return how extreme each result of a call is, and each input whose values ``op`` reads.

    The tensors in ``args`` and ``kwargs`` are snapshots. A result's key is (index, dtype), and an input's is (argument
    name, index within that argument, dtype). Each value holds measures such as the tensor's largest magnitude.

    The other inputs, such as ``out`` or the ``self`` of ``fill_``, may hold whatever the allocator left there. Ops such
    as ``new_zeros`` and ``zeros_like`` read only the shape, dtype or device of ``self``.
    """
    schema = schema_of(op)
    unread = set(schema.destinations)
    if schema.name in _OVERWRITING or schema.name.startswith("new_") or schema.name.endswith("_like"):
        unread.add("self")
    extremes: dict[Hashable, Extremes] = {
        (index, tensor.dtype): extremes_of(tensor) for index, tensor in enumerate(results)
    }
    for name, value in (dict(zip(schema.arguments, args)) | kwargs).items():
        for index, snapshot in enumerate([] if name in unread else leaves(value, TensorSnapshot)):
            extremes[name, index, snapshot.dtype] = extremes_of_snapshot(snapshot)
    return extremes


def _signature(value: Any) -> Any:
    """Return an argument, or nested lists and tuples of them, in a form that is equal for calls of the same kind.

    A snapshot becomes its dtype, shape, strides and conjugate bit. Any ``torch.Generator`` becomes the same string,
    because its text holds its address.
    """
    if isinstance(value, (list, tuple)):
        return [_signature(item) for item in value]
    if isinstance(value, TensorSnapshot):
        return value.signature
    return "generator" if isinstance(value, torch.Generator) else value
