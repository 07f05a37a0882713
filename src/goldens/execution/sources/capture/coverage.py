"""Counts the op calls of a script, and keeps track of the cases that cover them (see model/coverage.py).

Each call that the script makes gets a ``CallRecord``. The cases that are offered for it add themselves to the record,
and then ``Coverage.settle`` counts it. The autograd nodes that the call created point to the record too. So the ops of
a backward pass are counted with the call that they differentiate, and they make its cases ask for gradients.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import torch

from goldens.execution.base import internals
from goldens.execution.sources.capture.paths import ModuleAddress
from goldens.model.coverage import WORK_FILE, Phase, Work

# Reasons why work is not covered. A graph's problem, such as "random", is a reason too.
NOT_KEPT = "no such case was kept (see the lines above)"
NOT_SELECTED = "not selected by --op or --module"
OUTSIDE = "outside the modules (capture it with --level op)"
IN_OPTIMIZER = "in an optimizer (capture it with --level op)"
IN_HOOK = "in a backward hook (capture it with --level op)"
BY_AUTOGRAD = "autograd's own work, such as adding up gradients (capture it with --level op)"
NO_GRADIENT = "gradients that no case asks for, such as those of a second order (capture them with --level op)"
_NOT_RETURNED = "results that the module does not pass on"
_SUBSTITUTED = "fused ops that ran as plain torch ops (their own kernels need `goldens adopt`, or a dump)"

_RECORD = "goldens"  # the key of a record in the metadata of an autograd node


@dataclass(eq=False)
class LikeCalls:
    """The cases that were kept for the calls of one op or module that have the same signature."""

    names: list[str] = field(default_factory=list)
    names_with_gradients: set[str] = field(default_factory=set)
    add_gradients: Callable[[], None] | None = None  # makes the latest of the cases ask for gradients
    is_differentiated: bool = False  # a backward pass has come through one of the calls


@dataclass(eq=False)
class CallRecord:
    """One call of a torch function or an ATen op, with the cases that cover it and its gradients."""

    phase: Phase
    name: str
    place: str
    reason: str  # why it may not be covered, if that is known already
    is_substitute: bool  # it is part of a formula that ran in place of a fused op, so no case covers that op
    module: tuple[ModuleAddress, str] | None = None  # the address and the class of the module that made it
    op_count: int = 0  # the ATen ops that it ran
    backward_op_count: int = 0  # the ATen ops that have computed its gradients, and are not counted yet
    cases: list[LikeCalls] = field(default_factory=list)  # that judge its results
    gradient_cases: list[LikeCalls] = field(default_factory=list)  # that can judge its gradients
    is_settled: bool = False


class _Substitution(threading.local):
    op = ""  # the fused op whose formula this thread is running


class Coverage:
    """The counts of one capture. Except for ``substituting``, call its methods inside ``Capture.own_work``."""

    def __init__(self) -> None:
        self._like_calls: dict[Hashable, LikeCalls] = defaultdict(LikeCalls)
        # The op calls by phase, name, place, reason and cases, and by whether those cases must ask for gradients.
        self._counts: Counter[tuple[Phase, str, str, str, tuple[LikeCalls, ...], bool]] = Counter()
        self._substitution = _Substitution()

    @contextmanager
    def substituting(self, op: str) -> Iterator[None]:
        """Count the calls in the block as work of the fused ``op``, which no case covers."""
        self._substitution.op = op
        try:
            yield
        finally:
            self._substitution.op = ""

    def like_calls(self, group: str, signature: Hashable) -> LikeCalls:
        """Return the cases of the calls in ``group`` that have this ``signature``. Add each new such case to them."""
        return self._like_calls[group, signature]

    def new_record(self, phase: Phase, name: str, place: str = "", reason: str = "") -> CallRecord:
        """Return a record for a call of the function ``name``, by the module or optimizer ``place``."""
        fused_op = self._substitution.op
        return CallRecord(phase, fused_op or name, place, _SUBSTITUTED if fused_op else reason, bool(fused_op))

    def settle(self, record: CallRecord) -> None:
        """Count the work of ``record``, once it has the cases of every graph that holds its call."""
        record.is_settled = True
        cases = () if record.is_substitute else tuple(record.cases)
        reason = record.reason or (NOT_KEPT if cases else _NOT_RETURNED)
        self._counts[record.phase, record.name, record.place, reason, cases, False] += record.op_count
        self._settle_backward(record)

    def count_backward(self, record: CallRecord, op_count: int) -> None:
        """Count ops that compute the gradients of the call of ``record``, and make its cases ask for gradients."""
        record.backward_op_count += op_count
        if record.is_settled:
            self._settle_backward(record)

    def _settle_backward(self, record: CallRecord) -> None:
        """Count the backward ops of ``record`` so far, and make the latest case of each like call ask for gradients."""
        if not record.backward_op_count:
            return
        for like_calls in record.gradient_cases:
            like_calls.is_differentiated = True
            if like_calls.add_gradients:
                like_calls.add_gradients()
        cases = () if record.is_substitute else tuple(record.gradient_cases)
        reason = record.reason or (NOT_KEPT if cases else NO_GRADIENT)
        self._counts["backward", f"{record.name} backward", record.place, reason, cases, True] += (
            record.backward_op_count
        )
        record.backward_op_count = 0

    def write(self, folder: str) -> None:
        """Write the counts into ``folder``, for the parent process."""
        counts: Counter[tuple[Phase, str, str, tuple[str, ...], str]] = Counter()
        for (phase, name, place, reason, cases, needs_gradients), count in self._counts.items():
            names = (case for like in cases for case in (like.names_with_gradients if needs_gradients else like.names))
            counts[phase, name, place, tuple(names), reason] += count
        work = [Work(*key, count) for key, count in counts.items() if count]
        Path(folder, WORK_FILE).write_bytes(msgspec.json.encode(work))


def mark_autograd_nodes(record: CallRecord, tensors: Iterable[torch.Tensor], first_number: int) -> None:
    """Make the autograd nodes that the call of ``record`` created point to ``record``.

    ``tensors`` are those that the call returned or wrote. Its nodes have sequence numbers from ``first_number``.
    """
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    while waiting:
        node = waiting.pop()
        if node and internals.is_autograd_node_since(node, first_number) and _RECORD not in node.metadata:
            node.metadata[_RECORD] = record
            waiting += (following for following, _ in node.next_functions)


def record_of(node: Any) -> CallRecord | None:
    """Return the record of the call that created the autograd ``node``, if it has one."""
    return node.metadata.get(_RECORD)
