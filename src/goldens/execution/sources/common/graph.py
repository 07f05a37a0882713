"""The graph of torch calls that ``adopt`` and ``capture`` both record, and the writer that makes a program from it.

A graph is a list of nodes, in the order in which the calls ran. A ``Node`` is one call, and a ``Value`` is a tensor
that a call takes. There are two recorders. ``adopt/tape.py`` records a whole test, and ``capture/module_graph.py``
records one call of a module.

A *program* is the same list of calls as plain data in a case file (see "Programs" in docs/cases.md). Where a call takes
a tensor, the program has a *link*: ``{"arg": [0]}`` is the case's first argument, and ``{"result": [2, 1]}`` is item 1
of the result of call 2. A link is held in a ``Recipe``, because a serializer writes a recipe's table unchanged.
A ``Serializer`` turns Python arguments into the plain data of a case file.

A program's text is part of its case hash. So any change to what ``ProgramWriter`` writes changes the hashes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from goldens.execution.base.tensors import is_real_float
from goldens.execution.sources.common.function_names import DETACH
from goldens.execution.sources.common.serialize import Serializer
from goldens.execution.sources.common.trees import leaves, map_leaves
from goldens.model.values import CaseDict
from goldens.suites.authoring import Recipe

_T = TypeVar("_T")


@dataclass(frozen=True)
class Value:
    """A tensor in a graph. It holds none of the tensor's elements, and does not keep the tensor alive."""

    id: int  # identifies the tensor within one graph
    dtype: torch.dtype


@dataclass(eq=False)
class Node:
    """One call of a torch function or an ATen op.

    ``args`` and ``kwargs`` may nest lists, tuples and dicts. In a graph, each tensor in them is replaced by a
    ``Value``. A node that describes a call which is about to run holds the tensors themselves.
    """

    op: str  # the full name, such as "torch.Tensor.add"
    args: Any
    kwargs: Any
    # For each new tensor that the call returned: the indices that lead to it within the result, and its value id.
    results: list[tuple[tuple[Any, ...], int]] = field(default_factory=list)
    hides_gradient: bool = False  # no_grad applied to it, so a program may detach its floating-point operands

    # Only capture sets these.
    cast: torch.dtype | None = None  # the dtype to which autocast cast its floating-point operands
    computes: bool = False  # it ran an op that is more than a view or bookkeeping
    record: Any = None  # the ``CallRecord`` that counts its work
    grad_operands: frozenset[int] = frozenset()  # the ids of the operands that required a gradient in the script
    changed: frozenset[int] = frozenset()  # the ids of the operands that it wrote, and of the tensors that they view

    # Only adopt sets these.
    writes: set[int] = field(default_factory=set)  # the numbers of the storages that it wrote
    # It may have told Python something that depends on floating-point values that are not constant, as ``item()`` does.
    escapes: bool = False
    candidate: Any = None  # the candidate case that was made from this call, if any

    def operands(self, kind: type[_T]) -> list[_T]:
        """Return the objects of type ``kind`` in ``args`` and then ``kwargs``, at any depth."""
        return leaves([self.args, self.kwargs], kind)


class ProgramWriter:
    """Builds a program, one statement (one call) at a time.

    Put the link of each input tensor into ``links``, add the calls in order, and then call ``program``.
    ``new_serializer`` is called for each statement, to get the serializer that writes its constants.
    """

    def __init__(self, new_serializer: Callable[[], Serializer]) -> None:
        self._new_serializer = new_serializer
        self._statements: list[CaseDict] = []
        self.links: dict[int, Recipe] = {}  # by value id

    def add(self, op: str, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Recipe:
        """Append a call of ``op``, whose arguments are links and constants, and return the link to its result.

        Raises ``Unrecordable`` if a constant is of a type that a case cannot hold.
        """
        serialized = self._new_serializer().call(*map_leaves([args, kwargs or {}], slice, _with_int_bounds))
        self._statements.append({"op": op, **{key: value for key, value in serialized.items() if value}})
        return Recipe({"result": [len(self._statements) - 1]})

    def add_node(self, node: Node, may_detach: bool = True) -> None:
        """Append the call ``node``, and put the links to its results into ``links``.

        Each value that the node takes must be in ``links`` already. A program has no ``no_grad`` and no autocast. So
        each floating-point operand may first get statements of its own: ``detach`` if the node hides gradients and
        ``may_detach`` is true, and then a cast if autocast made one.
        """

        def link_to(value: Value) -> Recipe:
            link = self.links[value.id]
            if is_real_float(value.dtype):
                if node.hides_gradient and may_detach:
                    link = self.add(DETACH, [link])
                if node.cast:
                    link = self.add("torch.Tensor.to", [link, node.cast])
            return link

        result = self.add(node.op, *map_leaves([node.args, node.kwargs], Value, link_to))
        self.links |= {value_id: part_of(result, *path) for path, value_id in node.results}

    def program(self, returned: Sequence[Recipe]) -> CaseDict:
        """Return the ``program`` and ``returns`` fields of a case, for a program that returns the links ``returned``.

        The program returns one tensor if there is one link, a list if there are several, and None if there are none.
        """
        returns = returned[0] if len(returned) == 1 else list(returned) or None
        return {"program": self._statements, "returns": self._new_serializer().call([returns], {})["args"][0]}


def _with_int_bounds(index: slice) -> slice:
    """Return the slice with Python ints as its bounds, which may have been tensors or NumPy integers."""
    return slice(*(None if bound is None else int(bound) for bound in (index.start, index.stop, index.step)))


def argument(*path: Any) -> Recipe:
    """Return the link to an argument of the case. ``path`` is its position or keyword, then any indices into it."""
    return Recipe({"arg": list(path)})


def part_of(link: Recipe, *path: Any) -> Recipe:
    """Return the link to the item that the indices ``path`` select within the target of ``link``.

    For example, ``{"result": [2]}`` with the path 1 gives ``{"result": [2, 1]}``.
    """
    return Recipe({kind: [*prefix, *path] for kind, prefix in link.table.items()})
