"""Tracks which module or optimizer an op's call belongs to, for ``capture --level op``.

The answer gives the case its tags, and decides whether ``--module`` selects the call. In the forward pass it is the
innermost module that is running. In the backward pass it is the module that created the running autograd node.
Autograd numbers its nodes in the order of their creation, so a module owns those given out while it was innermost.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from goldens.execution.base import internals
from goldens.model.coverage import Phase

_MAX_AUTOGRAD_NODES = 1 << 20  # with more than this, all are forgotten, to limit memory


class Scope(NamedTuple):
    """Where in the script a call is made."""

    phase: Phase
    name: str = ""  # the module's name, or the optimizer's class; empty outside both
    class_name: str = ""  # the module's class, in the forward pass
    is_selected: bool = False  # by --module. It is read only if that option is given.

    @property
    def tags(self) -> list[str]:
        """The tags for a case in this scope: the phase, the name and the class, without repeats or empty ones."""
        return list(dict.fromkeys(filter(None, [self.phase, self.name, self.class_name])))


class Scopes(threading.local):
    """The open scopes of each thread. ``stack`` has the innermost last."""

    def __init__(self) -> None:
        self.stack: list[Scope] = []
        self._by_node: dict[int, Scope] = {}  # by the autograd node's sequence number
        self._first_unassigned = 0  # a sequence number

    @property
    def current(self) -> Scope:
        """The scope of a call that is made now.

        While an autograd node runs, it is the scope that created the node, with the phase "backward" and no class. The
        name is empty if that scope is unknown. Otherwise it is the innermost open scope, or else a nameless "forward".
        """
        if (node := internals.running_autograd_node_number()) is not None:
            return self._by_node.get(node, Scope("backward"))._replace(phase="backward", class_name="")
        return self.stack[-1] if self.stack else Scope("forward")

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        """Make ``scope`` the innermost scope during the block.

        It owns the autograd nodes that are created in the block, except in a nested ``inside``.
        """
        depth = len(self.stack)
        self._assign_new_nodes()
        self.stack.append(scope)
        try:
            yield
        finally:
            self._assign_new_nodes()
            del self.stack[depth:]

    def _assign_new_nodes(self) -> None:
        """Assign the autograd nodes that were created since the last call to the innermost open scope, if any."""
        next_number = internals.next_autograd_node_number()
        if len(self._by_node) > _MAX_AUTOGRAD_NODES:
            self._by_node.clear()
        if self.stack:
            self._by_node |= dict.fromkeys(range(self._first_unassigned, next_number), self.stack[-1])
        self._first_unassigned = next_number
