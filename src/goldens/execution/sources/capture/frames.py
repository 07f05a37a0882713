"""The state that ``capture --level module`` keeps for one call of a module, while that call runs.

Three other kinds of code get the same state: a method of a module that the script calls directly, a loss that the
script computes outside any module, and the ``backward`` of an ``autograd.Function``.

This module also detects a *stack*: a module that contains repeated blocks with weights, as a whole transformer does.
A large stack is not kept as one case, because recording and replaying it would need all its weights in memory at once.

A graph (``CallGraph``) records torch calls. Its *arguments* are the tensors that came from outside it: inputs, weights
and buffers.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any, Literal, TypeAlias

import torch

from goldens.errors import Unrecordable
from goldens.execution.base import internals
from goldens.execution.sources.capture.coverage import CallRecord, mark_autograd_nodes
from goldens.execution.sources.capture.module_graph import CallGraph
from goldens.execution.sources.capture.paths import ModuleAddress
from goldens.execution.sources.capture.snapshots import StorageHandle, StorageTracker

# How deep ``tensors_in`` looks. It must reach through a result, its cache, the cache's layers, one layer and its keys.
_MAX_DEPTH = 6

_MAX_STACK_BYTES = 32 << 20  # a stack whose arguments take more is large
_MIN_MEMBER_BYTES = 1 << 18  # a child whose arguments take less does not count as a member of a stack
# How many similar children make a stack. Children that call no module of their own must be more in number, because one
# ordinary block may have conv1 to conv3.
_MIN_BLOCKS, _MIN_CHILDLESS = 2, 4

FrameKind: TypeAlias = Literal["module", "forward", "method", "loss", "backward"]


class Frame:
    """One call of a module, with the graphs of calls from which its cases are made.

    Attributes:
        address: Where the module is in its model.
        class_name: The module's class.
        began: When the call began, by the clock of ``FrameCases``.
        whole: Every torch call that the module makes, with those of its children.
        between: Only the calls that the module's own code makes. Its children's results are arguments of this graph.
        fused: For each of its own calls that a device would fuse, such as attention: a graph of that call, and the
            call's result.
        has_children: Whether it has called another module.
        contains_stack: Whether it is a stack, or any module that it called is.
        kind: What is running: a "module" or its "forward" method, another "method", a "loss", or a custom "backward".
            Only the first two record ``whole``.
        detail: What the names of its cases say about the kind, such as "method=generate".
        autograd_node: The number of the autograd node that was running when it began, if any.
        method: The frame on Python's call stack of a method that the script called directly.
        new_model: The method's module, if its model got its addresses only for this frame.
        sets_weights: Whether that method has written a weight. It then only sets the model up.
        custom_functions: How many calls of an ``autograd.Function`` are running in its own code.
        gives_all_gradients: False if it contains such a call. A program cannot hold a custom ``backward``.
        results: The results of its own calls and of its children, unless it is a "module". Capture does not see what
            the other kinds return, so their results are kept alive until the cases are made.
        records: The records of its own calls.
        inner_records: The records of its children's calls, which its ``whole`` may yet cover.
    """

    def __init__(
        self,
        address: ModuleAddress,
        class_name: str,
        storages: StorageTracker,
        began: int,
        kind: FrameKind = "module",
        detail: str = "",
    ) -> None:
        self.address, self.class_name, self.began, self.kind, self.detail = address, class_name, began, kind, detail
        self.whole = CallGraph(storages)
        if not self.is_module_call:
            self.whole.reject(Unrecordable("not a module's call", "only its own code is a case"))
        self.between = CallGraph(storages)
        self.autograd_node = internals.running_autograd_node_number()
        self.method: FrameType | None = None
        self.new_model: torch.nn.Module | None = None
        self.sets_weights, self.custom_functions, self.gives_all_gradients = False, 0, True
        self.results: list[torch.Tensor] = []
        self.records: list[CallRecord] = []
        self.inner_records: list[CallRecord] = []
        self.fused: list[tuple[CallGraph, Any]] = []
        self.has_children = self.contains_stack = False
        # The paths of similar children, by their class and their path without digits.
        self._members: dict[tuple[str, str], set[str]] = defaultdict(set)

    @property
    def is_module_call(self) -> bool:
        """Whether it is a call of a module, or of its ``forward``."""
        return self.kind in ("module", "forward")

    def note_written(self, written: set[StorageHandle]) -> bool:
        """Note that the frame's own code has written the storages ``written``, and return ``sets_weights``."""
        arguments = self.between.arguments.values() if written else ()
        self.sets_weights |= any(argument.is_weight and argument.handle in written for argument in arguments)
        return self.sets_weights

    def keep_results(self, result: Any) -> None:
        """Keep the tensors in ``result`` alive, if the frame's kind needs that."""
        if self.kind != "module":
            self.results += tensors_in(result)

    @property
    def argument_bytes(self) -> int:
        """The total size of the storages of the arguments of ``whole`` so far. A shared storage counts once."""
        snapshots = {argument.contents for argument in self.whole.arguments.values()}
        return sum(snapshot.storage.nbytes() for snapshot in snapshots)

    @property
    def is_large_stack(self) -> bool:
        """Whether the module is or contains a stack, and its arguments are too large for one case."""
        return self.contains_stack and self.argument_bytes > _MAX_STACK_BYTES

    def note_child(self, child: "Frame") -> None:
        """Note that this module has called the module of ``child``, and update ``contains_stack``.

        Children are members of one stack if their arguments take at least 256 KiB and include a weight, they have the
        same class, and their paths in the model differ only in digits, as "layers.0" and "layers.1" do. Two members
        make a stack, or four if they call no module themselves.
        """
        self.has_children = True
        arguments = child.whole.arguments.values()
        if child.argument_bytes >= _MIN_MEMBER_BYTES and any(argument.is_weight for argument in arguments):
            members = self._members[child.class_name, re.sub(r"\d+", "", child.address.path)]
            members.add(child.address.path)
            self.contains_stack |= len(members) >= (_MIN_BLOCKS if child.has_children else _MIN_CHILDLESS)
        self.contains_stack |= child.contains_stack


class RunningFrames(threading.local):
    """The state of one thread.

    Attributes:
        stack: The frames that are running, with the innermost last.
        op_count: How many ops the thread has run inside frames.
        unmarked: The arguments of ``mark_autograd_nodes`` for the last recorded call, until it is marked. The results
            of an ATen op get their autograd node only after capture has seen the call.
    """

    def __init__(self) -> None:
        self.stack: list[Frame] = []
        self.op_count = 0
        self.unmarked: tuple[CallRecord, list[torch.Tensor], int] | None = None

    def mark_last_op(self) -> None:
        """Make the autograd nodes of the last recorded call point to its record, if that is still to do."""
        if unmarked := self.unmarked:
            self.unmarked = None
            mark_autograd_nodes(*unmarked)


def tensors_in(*values: Any) -> list[torch.Tensor]:
    """Return the tensors in ``values``, looking inside lists, tuples, dicts and the attributes of other objects.

    Attributes matter because a module may pass on a result by storing it in an object, as with a key-value cache.
    The search does not enter ``nn.Module`` objects, classes, Python modules or functions, and goes at most six levels
    deep. A tensor may be returned more than once.
    """
    seen: set[int] = set()

    def walk(value: Any, depth: int) -> Iterator[torch.Tensor]:
        if isinstance(value, torch.Tensor):
            yield value
        elif (
            depth and id(value) not in seen and not isinstance(value, (torch.nn.Module, type, ModuleType, FunctionType))
        ):
            seen.add(id(value))
            items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
            for item in (*items, *getattr(value, "__dict__", {}).values()):
                yield from walk(item, depth - 1)

    return [tensor for value in values for tensor in walk(value, _MAX_DEPTH)]
