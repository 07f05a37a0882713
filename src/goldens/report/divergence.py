"""Finds the *first divergence* of a captured model: the first and innermost module that fails, with its likely cause.

`goldens capture --level module` makes cases from the module calls of a model. Each case replays alone, on the inputs
that it had on the CPU. Its ``ModuleCall`` says where it came from:

* ``place`` is the model's name, followed by the parts of the module's path.
* ``began`` and ``ended`` are counters that give the order in which modules were entered and left.
* ``extent`` says what the case covers. "whole" is a module's whole call, "between" is only its own code between its
  children, and "call" is one fused op that the module calls itself.
* ``ops`` are the ops in the module's own code, without those of its children.

table.py adds the lines from this module to a run's summary.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from goldens.errors import first_and_more
from goldens.model.modules import ModuleCall
from goldens.model.ops import is_program, short_name
from goldens.model.results import Result

_FAILED = ("fail", "error", "crash", "timeout")
_PASSED = ("pass", "xpass")
_MAX_OPS = 8  # a longer list of suspected ops is not printed


class ModuleResult(NamedTuple):
    """The parts of one module case's result that are needed here."""

    case: str
    module: ModuleCall
    status: str
    ops: tuple[str, ...]  # all the ops that the case calls
    is_backward: bool  # only its gradients are wrong

    @property
    def execution_order(self) -> tuple[bool, int]:
        """A sort key for the time at which this case's wrong values would first exist in the model.

        Forward results are ordered by when the module ends. Wrong gradients come after all of those, and in the reverse
        of the order in which the modules began, as in the backward pass.
        """
        return self.is_backward, -self.module.began if self.is_backward else self.module.ended


class Divergence(NamedTuple):
    """The first divergence of one suite in one mode: its case, and the lines that describe it."""

    case: str
    mode: str
    lines: list[str]


def first_divergences(results: Iterable[Result]) -> list[Divergence]:
    """Return one ``Divergence`` for each suite and mode in which a module case fails, with eager mode first.

    Results that are not of module cases are ignored.
    """
    groups: dict[tuple[str, str], list[ModuleResult]] = defaultdict(list)
    for result in results:
        if result.module:
            is_backward = bool(result.failures) and all(
                failure.tensor.startswith("grad(") for failure in result.failures
            )
            ops = result.inner_ops if is_program(result.op) else (result.op,)
            module_result = ModuleResult(result.case, result.module, result.status, ops, is_backward)
            groups[result.case.partition("/")[0], result.mode].append(module_result)
    divergences = []
    for (suite, mode), group in sorted(groups.items(), key=lambda item: (item[0][1] != "eager", item[0])):
        if failed := sorted(
            (other for other in group if other.status in _FAILED), key=lambda other: other.execution_order
        ):
            first = _innermost(failed[0], failed)
            passes_eagerly = any(
                eager.case == first.case and eager.status in _PASSED for eager in groups.get((suite, "eager"), [])
            )
            headline = f"first divergence ({mode}): {first.module}{_cause(first, group, mode, passes_eagerly)}"
            divergences.append(Divergence(first.case, mode, [headline, *_further_lines(first, failed, group)]))
    return divergences


def _innermost(outer: ModuleResult, failed: list[ModuleResult]) -> ModuleResult:
    """Return the innermost failure inside ``outer``, or ``outer`` itself. At each level the earliest is taken.

    ``failed`` is in order of execution. The earliest failure need not be the innermost, because a child's case may come
    from a later call than its parent's case.
    """
    inner = next((result for result in failed if result.module.is_inside(outer.module)), None)
    return _innermost(inner, failed) if inner else outer


def _cause(first: ModuleResult, group: list[ModuleResult], mode: str, passes_eagerly: bool) -> str:
    """Return the end of the headline: what the other results in ``group`` suggest about why ``first`` fails.

    ``group`` has all the module results of the same suite and mode.
    """
    clauses = [", in its gradients" * first.is_backward + _suspected_ops(first, group)]
    children = [
        result
        for result in group
        if result.module.is_inside(first.module) and result.module.place != first.module.place
    ]
    if children and all(child.status in _PASSED for child in children):
        suspects = "the code between them" if mode == "eager" else "fusion, or at the code between them"
        clauses.append(f"it fails while its children pass, which points at {suspects}")
    elif children:
        clauses.append("some of its children were not judged, so the fault may be in one of them")
    elif first.module.extent == "between":
        clauses.append("the fault is in the code between its children")
    if passes_eagerly:
        clauses.append("it passes eagerly, so the fault comes with compiling")
    return "; ".join(clauses)


def _suspected_ops(first: ModuleResult, group: list[ModuleResult]) -> str:
    """Return a phrase that names the op to suspect in the module's own code, or "" if there are none or too many.

    An op that also occurs in a passing case of ``group`` is less likely to be at fault.
    """
    own_ops = first.module.ops
    if len(own_ops) == 1:
        return f", at {own_ops[0]}"
    passing_ops = {op for result in group if result.status in _PASSED for op in result.ops}
    suspects = [op for op in own_ops if op not in passing_ops]
    if len(suspects) == 1:
        return f", probably at {suspects[0]}, the only one of its ops that is in no passing case"
    names = list(dict.fromkeys(map(short_name, suspects or own_ops)))
    return f", among its own ops {', '.join(names)}" if 0 < len(names) <= _MAX_OPS else ""


def _further_lines(first: ModuleResult, failed: list[ModuleResult], group: list[ModuleResult]) -> Iterator[str]:
    """Yield the lines below the headline.

    They name the case of ``first``, any earlier modules that were not judged, and any other failing modules that have
    no failing module inside them.
    """
    yield f"  its case is {first.case}; run `goldens repro` on it to get a script that shows the failure"
    earlier = sorted(
        (result for result in group if result.execution_order < first.execution_order),
        key=lambda result: result.execution_order,
    )
    if unjudged := _paths(result for result in earlier if result.status not in (*_PASSED, *_FAILED)):
        yield f"  not judged, and run before it: {first_and_more(unjudged)}"
    enclosing = {result.module.place[:length] for result in failed for length in range(len(result.module.place))}
    explained = enclosing | {first.module.place}
    if others := _paths(result for result in failed if result.module.place not in explained):
        yield f"  other failing modules (innermost only): {first_and_more(others)}"


def _paths(results: Iterable[ModuleResult]) -> list[str]:
    """Return the module path of each result, without repeats. The outermost module is shown by the model's name."""
    return list(dict.fromkeys(result.module.path or result.module.model for result in results))
