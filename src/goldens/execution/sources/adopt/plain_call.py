"""Handles one ordinary torch call of a test: a call on real tensors, and not of a custom op.

``watcher.py`` makes a ``PlainCall`` for each such call. The call runs on the CPU, and is added to the tape. If it would
have run on the NPU, it also becomes a *candidate*: a call that may become a case when the test ends.

No tensor is really on an NPU. Each storage has a ``Memory`` record (see ``placement.py``), which says whether it would
be on the device, and where its values came from. This module keeps those records up to date.

*Plumbing* is a call that only prepares or moves data, such as a transfer, a cast, a view or a factory. It becomes a
case only if the test does nothing else. A *draw* is a call that makes random values, such as ``torch.randn``.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from goldens.errors import GoldensError, Unrecordable
from goldens.execution.base import internals
from goldens.execution.sources.adopt import call_kinds
from goldens.execution.sources.adopt.candidate_log import Candidate, CandidateLog, current_call_site
from goldens.execution.sources.adopt.compiled import CompiledCall
from goldens.execution.sources.adopt.draws import TORCH_DRAWS, Draws
from goldens.execution.sources.adopt.expressions import CAST
from goldens.execution.sources.adopt.inputs import serialize
from goldens.execution.sources.adopt.named_dims import copy_names
from goldens.execution.sources.adopt.placeholder import Placeholder
from goldens.execution.sources.adopt.placement import NPU, mark_on_device, memory_of
from goldens.execution.sources.adopt.reference_matches import ReferenceMatcher
from goldens.execution.sources.adopt.relocation import check_factory_size, check_size, relocate_to_cpu
from goldens.execution.sources.adopt.tape import Tape, TensorUse
from goldens.execution.sources.common.case_writer import refuse_if_uninitialised
from goldens.execution.sources.common.function_names import is_operator
from goldens.execution.sources.common.graph import Node
from goldens.execution.sources.common.trees import leaves
from goldens.model.ops import short_name

_PACK_SEQUENCE = "_pack_padded_sequence"  # its second result, the batch sizes, stays on the host
_DRAW = "a draw"  # a draw's op on the tape; it is no operator, so no program will repeat the call


@dataclass
class AdoptContext:
    """The state that the calls of one test share."""

    draws: Draws
    candidate_log: CandidateLog
    tape: Tape
    matcher: ReferenceMatcher
    compiled: CompiledCall | None = None  # the call of a compiled function that is running now

    def reject_compiled(self, problem: Exception) -> None:
        """Mark the running compiled function, if there is one, as unable to be a program. The first problem is kept."""
        if self.compiled:
            self.compiled.problem = self.compiled.problem or problem


class PlainCall:
    """One call of ``function``, a torch function or tensor method. Create it, and then call ``run``.

    Creating it replaces any NPU device in the arguments by the CPU, and decides where the result would be.
    """

    def __init__(
        self, context: AdoptContext, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self._context, self._candidate_log, self._function = context, context.candidate_log, function
        self._name = call_kinds.original_name(function)
        self._short_name = short_name(self._name)
        # The list in ``torch.tensor([...])`` may be very long, so it is not searched for tensors.
        self._tensors = (
            [] if call_kinds.is_tensor_literal(self._short_name, args) else leaves([args, kwargs], torch.Tensor)
        )
        self._memories = list(map(memory_of, self._tensors))
        self._args, self._kwargs, destination = relocate_to_cpu(function, self._short_name, args, kwargs)
        # ``_from_device``: some argument is on the NPU. ``_to_device``: the result would be on the NPU.
        self._from_device = any(memory.on_device for memory in self._memories)
        stays_on_device = self._from_device and self._short_name not in call_kinds.TO_PYTHON_CALLS
        self._to_device = stays_on_device if destination is None else destination

    def run(self) -> Any:
        """Make the call on the CPU, record it, and return its result.

        If a call for the NPU raises, it is noted as left out, and a ``Placeholder`` is returned. An NPU might accept
        the call, and the test's later calls are still useful. The error is raised only for a call whose result is on
        the host, or inside ``assertRaises``.
        """
        if self._from_device and not self._to_device:
            self._candidate_log.note_inspected(self._tensors)
            self._context.reject_compiled(
                Unrecordable("not one graph", "the compiled function fetches values from the NPU")
            )
        try:
            return self._run()
        except Exception as error:
            self._context.reject_compiled(error)
            if not self._to_device or self._candidate_log.expected_exceptions:
                raise
            self._candidate_log.leave_out(self._name, error)
            self._candidate_log.has_computation = True
            return Placeholder()

    def _run(self) -> Any:
        """Make the call, add it to the tape, and keep it as a candidate or as part of the running compiled function."""
        context, tensors, is_draw = self._context, self._tensors, self._short_name in TORCH_DRAWS
        if self._to_device:
            self._check_sizes()
        npu_computes = self._to_device and not is_draw and not self._is_upload()
        taped_args = () if call_kinds.is_tensor_literal(self._short_name, self._args) else self._args
        node = context.tape.begin(_DRAW if is_draw else self._name, taped_args, self._kwargs)
        if npu_computes and context.compiled:
            context.compiled.before_call(tensors)
        candidate = self._make_candidate() if npu_computes and not context.compiled else None
        write_counts = list(map(internals.write_count, tensors))
        try:
            with context.draws.watching_torch() if is_draw else nullcontext():
                result = self._function(*self._args, **self._kwargs)
        except Exception as error:
            self._keep_if_error_is_expected(candidate, error)
            raise
        if self._short_name in call_kinds.TRANSFERS and isinstance(result, torch.Tensor):
            result = self._finish_transfer(node, result)
        if isinstance(result, np.ndarray) and self._from_device:
            result = result.copy()  # an array that is fetched from an NPU shares no memory with the tensor
        written = [tensor for tensor, count in zip(tensors, write_counts) if internals.write_count(tensor) != count]
        new_tensors = [
            tensor
            for tensor in leaves(result, torch.Tensor)
            if not any(memory_of(tensor) is old for old in self._memories)
        ]
        self._mark_results(node, new_tensors[:1] if self._short_name == _PACK_SEQUENCE else new_tensors, written)
        context.tape.finish(node, result)
        context.matcher.note_plain_call(self._short_name, self._args, self._kwargs, result, written)
        self._candidate_log.has_drawn |= is_draw and self._to_device
        if npu_computes and context.compiled:
            context.compiled.after_call(node)
        did_nothing = not written and bool(tensors) and result is tensors[0]
        if candidate and not (candidate.is_auxiliary and did_nothing):
            node.candidate = candidate
            candidate.watch_gradients(result)
            self._keep(candidate)
            self._candidate_log.note_outputs(
                candidate, {memory_of(tensor).number for tensor in (*new_tensors, *written)}
            )
        return result

    def _is_upload(self) -> bool:
        """Return whether a call whose result is on the NPU only copies data there from the host."""
        if (
            self._short_name == "copy_"
        ):  # it writes a tensor, so in a compiled function it must be a call of the program
            return not self._memories[-1].on_device and not self._context.compiled
        return self._short_name in call_kinds.TRANSFERS and not (self._memories and self._memories[0].on_device)

    def _check_sizes(self) -> None:
        """Raise ``Unrecordable`` if a transfer or a factory would put a tensor on the NPU that is above the limit."""
        if self._short_name in call_kinds.TRANSFERS:
            check_size(self._args[0] if self._args else None)
        elif "device" in self._kwargs:
            check_factory_size(self._function, self._args, self._kwargs)

    def _finish_transfer(self, node: Node, result: torch.Tensor) -> torch.Tensor:
        """Return the result of a call such as ``to`` or ``cpu``, cloned if it must not share memory with its source.

        A move between the host and the NPU copies, but on the CPU the call may have returned its input. This also
        rewrites ``node`` as ``Tensor.to(dtype)``, so that every move or cast is the same call on the tape. A call with
        a ``memory_format`` is left as it is.
        """
        if not self._tensors:
            return result.clone() if self._to_device else result  # the result may share a NumPy array's memory
        source, use = self._memories[0], node.operands(TensorUse)[0]
        if memory_of(result) is source and source.on_device != self._to_device:
            result = result.clone()
        if "memory_format" not in node.kwargs:
            is_copy = memory_of(result) is not source and result.dtype == use.dtype
            node.op, node.args, node.kwargs = CAST, [use, result.dtype], {"copy": True} if is_copy else {}
        return result

    def _mark_results(self, node: Node, new_tensors: list[torch.Tensor], written: list[torch.Tensor]) -> None:
        """Update the ``Memory`` records of the call's results, and set ``node.writes`` and ``node.escapes``.

        ``new_tensors`` are the results that have storage of their own, and ``written`` are the arguments that the call
        changed. New tensors are marked as on the NPU if the call's result is. A copy also keeps its source's NPU format
        and dimension names, and a copy of a draw is still a draw. Both groups inherit three marks from the arguments:

        - ``is_stale``: the values depend on a custom op that did not run.
        - ``is_from_data``: the values depend on a floating-point tensor that is not constant.
        - ``is_mixed``: the values depend on two or more such tensors.
        """
        is_copy = self._short_name in call_kinds.COPIES and bool(self._tensors)
        for tensor in new_tensors:
            if self._to_device:
                check_size(tensor)
                mark_on_device(tensor, self._memories[0].format if is_copy else None)
            if is_copy:
                copy_names(self._tensors[0], tensor)
                self._context.draws.add_reordered(self._tensors[0], tensor)
        # The storages of the arguments that hold, or depend on, floating-point values that are not constant.
        data = {use.memory for use in node.operands(TensorUse) if use.dtype.is_floating_point and use.constant is None}
        data |= {memory.number for memory in self._memories if memory.is_from_data}
        is_from_data = bool(data)
        is_mixed = any(memory.is_mixed for memory in self._memories) or len(data) > 1
        is_stale = any(memory.is_stale for memory in self._memories)
        is_stale &= not call_kinds.reads_no_values(self._short_name)
        for memory in map(memory_of, (*new_tensors, *written)):
            memory.is_stale |= is_stale
            memory.is_from_data |= is_from_data
            memory.is_mixed |= is_mixed
        node.writes = {memory_of(tensor).number for tensor in written}
        node.escapes = is_from_data and (
            self._short_name in call_kinds.TO_PYTHON_CALLS or self._short_name in call_kinds.DATA_DEPENDENT_CALLS
        )

    def _make_candidate(self) -> Candidate | None:
        """Return a candidate case for this call, or None if the call should not be a case.

        This must run before the call, which may write its arguments. If the call cannot be a case, for example because
        of a limit, it is noted as left out. Plumbing is dropped without a note.
        """
        candidate_log, site = self._candidate_log, current_call_site(self._name)
        name = CAST if self._name == "torch.Tensor.type" else self._name
        is_plumbing = call_kinds.is_auxiliary(self._short_name, self._args, self._tensors)
        # ``has_computation``: the test has made a call that is not plumbing. ``expected``: an ``assertRaises`` is open.
        if is_plumbing and candidate_log.has_computation and not candidate_log.expected_exceptions:
            return None
        if candidate_log.has_plugin_op:
            return None
        if any(memory.is_stale for memory in self._memories):
            return None  # its inputs are not the real ones; the test only uses it to compare a custom op's result
        if not is_operator(name) and (is_plumbing or name.startswith("torch.nn.init")):
            return None
        candidate_log.has_computation |= not is_plumbing
        try:
            candidate_log.check_call_limits(site)
            refuse_if_uninitialised(name)
            if torch.is_autocast_enabled(NPU):
                raise Unrecordable("autocast", "it runs under autocast, whose casts only torch_npu knows")
            serialized, serializer = serialize(self._context.draws, self._args, self._kwargs)
        except GoldensError as error:
            if not is_plumbing:
                candidate_log.leave_out(name, error)
            return None
        candidate = candidate_log.new_candidate(name, {"op": name, **serialized}, serializer)
        candidate.sites, candidate.is_auxiliary = {site}, is_plumbing
        if not is_plumbing:
            candidate_log.note_inputs(candidate, serializer)
        return candidate

    def _keep_if_error_is_expected(self, candidate: Candidate | None, error: Exception) -> None:
        """Keep ``candidate`` as a case that must raise, if an open ``assertRaises`` expects ``error``."""
        expected = next((kind for kind in self._candidate_log.expected_exceptions if isinstance(error, kind)), None)
        if candidate and expected:
            candidate.fields["raises"], candidate.is_auxiliary = expected.__name__, False
            self._candidate_log.has_computation = True
            self._keep(candidate)

    def _keep(self, candidate: Candidate) -> None:
        """Add ``candidate`` to the log, or note it as left out if the test has stored too many values."""
        try:
            self._candidate_log.keep(candidate)
        except GoldensError as error:
            self._candidate_log.leave_out(candidate.op, error)
