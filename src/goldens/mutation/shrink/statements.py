"""The shrinking pass that removes calls from a program. ``shrinker`` runs it.

A *program* is a list of torch calls (*statements*) that a case runs as its op. A statement refers to values through
*links*: ``{ARG: path}`` is an argument of the case, and ``{RESULT: path}`` is the result of an earlier statement. A
path starts with the argument's key or the statement's number, and any further items index into that value.

``search.best`` is the smallest failing call so far. ``search.attempt`` keeps a candidate if it fails in the same way.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from goldens.arrays.content import Array
from goldens.arrays.dtypes import name_of
from goldens.model import dataflow
from goldens.model.program import ARG, RESULT, Program, Statement, links, links_of
from goldens.model.values import Json
from goldens.mutation import constraints
from goldens.mutation.layout import Layout
from goldens.mutation.mutable_call import Key, MutableCall, decode, position_of
from goldens.mutation.operand import Operand
from goldens.mutation.roles import with_roles
from goldens.mutation.shrink.search import Search

Relink = Callable[[str, list[Any]], Json]  # takes a link's kind and path, and returns its replacement
_MAX_ENDS_TRIED = 24  # evenly spaced statements that are tried as the program's last


def drop_statements(search: Search) -> None:
    """Remove statements for as long as the program still fails. If several remain, report them as a finding.

    This does nothing if the op is not a program, if it has its own reference, or if it has ``compare`` or
    ``batch``. Those describe the arguments and results of the whole program.
    """
    if constraints.has_own_reference(search.best) or search.best.compare or search.best.batch:
        return
    while search.best.program and any(map(search.attempt, _simpler_calls(search, search.best.program))):
        pass
    program = search.best.program
    if program and len(program.statements) > 1:
        search.findings["calls"] = "it needs these calls together: " + ", ".join(
            statement.op for statement in program.statements
        )


def _simpler_calls(search: Search, program: Program) -> Iterator[MutableCall]:
    """Yield the candidates that are smaller than ``program``, and have no more overlapping writes than it has.

    Without its copy, a write may read the memory that it writes. A correct device could then fail the program too.
    """
    size, overlaps = _size(program), dataflow.count_overlapping_writes(program)
    for call in _candidates(search, program):
        new = call.program
        if not new or (new.statements and _size(new) < size and dataflow.count_overlapping_writes(new) <= overlaps):
            yield call


def _size(program: Program) -> tuple[int, ...]:
    """Return a key by which a simpler program sorts first. Each accepted candidate lowers it, so the search ends."""
    count = len(program.statements)
    uses = sum(kind == RESULT for statement in program.statements for kind, _ in links_of(statement))
    return count, len(list(links(program.returns))), program.returns != {RESULT: [count - 1]}, uses


def _candidates(search: Search, program: Program) -> Iterator[MutableCall]:
    """Yield changed versions of the best call, whose op is ``program``. A single statement becomes a plain call.

    A statement that writes in place matters even if nothing uses its result. It stays unless a candidate removes it.
    """
    call, count = search.best, len(program.statements)
    writes = [number for number, statement in enumerate(program.statements) if dataflow.written_links(statement)]
    if count == 1:
        yield _as_one_call(call, program.statements[0])
    # End earlier: return the result of one statement. First remove all the writes that this result is not made from.
    ends = sorted({int(point) for point in np.linspace(0, count - 1, _MAX_ENDS_TRIED)} | {max(count - 2, 0)})
    returned = list(links(program.returns))
    if len(returned) > 1:  # one of the returned values is the most likely end
        ends = sorted({path[0] for kind, path in returned if kind == RESULT}) + ends
    for number in dict.fromkeys(ends):
        shorter = Program(program.statements, {RESULT: [number]})
        yield _pruned(call, shorter, [])
        yield _pruned(call, shorter, [write for write in writes if write <= number])
    # Return one value less, or make one write less.
    for index in range(len(returned)) if 1 < len(returned) <= _MAX_ENDS_TRIED else ():
        others = [{kind: path} for kind, path in returned[:index] + returned[index + 1 :]]
        yield _pruned(call, Program(program.statements, others if len(others) > 1 else others[0]), writes)
    for removed in [None, *writes]:
        yield _pruned(call, program, [write for write in writes if write != removed])
    # Start later: compute an intermediate result on the CPU, and pass it in as a new argument.
    used_results = {
        tuple(path) for statement in program.statements for kind, path in links_of(statement) if kind == RESULT
    }
    for path in sorted(used_results, reverse=True):
        if (values := _values_of(search, program, list(path), writes)) is not None:
            key = sum(isinstance(other_key, int) for other_key in call.arguments)
            operand = Operand(name_of(values.dtype), values.shape, Layout.plain(values.ndim), values)
            shorter = _with_result_replaced(program, list(path), {ARG: [key]})
            kept = [write for write in writes if write != path[0]]
            yield with_roles(_pruned(call.with_changes({(key,): operand}), shorter, kept))
    # Skip a statement: whatever used its result uses its first input instead.
    for path in sorted(used_results | {tuple(path) for kind, path in returned if kind == RESULT}):
        for kind, first_path in list(links_of(program.statements[path[0]]))[:1]:
            shorter = _with_result_replaced(program, list(path), {kind: first_path})
            yield _pruned(call, shorter, [write for write in writes if write != path[0]])


def _values_of(search: Search, program: Program, path: list[int], writes: list[int]) -> Array | None:
    """Return the CPU's values for the result at ``path``, or None if they cannot be recorded.

    ``writes`` are the numbers of the statements that write in place. The earlier ones are run too.
    """
    start = Program(program.statements, {RESULT: path})
    earlier = [write for write in writes if write < path[0]]
    return search.result_of(replace(_pruned(search.best, start, earlier), grad=()))


def _relinked(value: Json, relink: Relink) -> Json:
    """Return the JSON ``value`` with each link replaced by ``relink(kind, path)``."""
    if isinstance(value, list):
        return [_relinked(item, relink) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, body),) = value.items()
    if kind == "dict":
        return {kind: {key: _relinked(item, relink) for key, item in body.items()}}
    if kind == "tuple":
        return {kind: _relinked(body, relink)}
    return relink(kind, body) if kind in (ARG, RESULT) else value


def _program_relinked(program: Program, relink: Relink) -> Program:
    """Return ``program`` with each link replaced by ``relink(kind, path)``."""
    statements = [
        Statement(
            statement.op,
            _relinked(statement.args, relink),
            {key: _relinked(value, relink) for key, value in statement.kwargs.items()},
        )
        for statement in program.statements
    ]
    return Program(statements, _relinked(program.returns, relink))


def _with_result_replaced(program: Program, result: list[int], link: Json) -> Program:
    """Return ``program`` with each link to the result at the path ``result`` replaced by ``link``."""
    return _program_relinked(program, lambda kind, path: link if (kind, path) == (RESULT, result) else {kind: path})


def _pruned(call: MutableCall, program: Program, kept: Iterable[int]) -> MutableCall:
    """Return ``call`` with ``program`` as its op, without the statements and arguments that the output does not need.

    The statements with the numbers ``kept`` stay in any case. The remaining statements and positional arguments are
    renumbered.
    """
    needed = {(kind, path[0]) for kind, path in links(program.returns)} | {(RESULT, number) for number in kept}
    for number in reversed(range(len(program.statements))):
        if (RESULT, number) in needed:
            needed |= {(kind, path[0]) for kind, path in links_of(program.statements[number])}
    kept_numbers = sorted(key for kind, key in needed if kind == RESULT)
    new_keys: dict[Key, Key] = {
        old: new for new, old in enumerate(sorted(key for kind, key in needed if kind == ARG and isinstance(key, int)))
    }
    new_keys |= {key: key for key in call.arguments if isinstance(key, str) and (ARG, key) in needed}

    def renumbered(kind: str, path: list[Any]) -> Json:
        return {kind: [kept_numbers.index(path[0]) if kind == RESULT else new_keys[path[0]], *path[1:]]}

    shorter = _program_relinked(
        Program([program.statements[number] for number in kept_numbers], program.returns), renumbered
    )
    moved = replace(
        call, op=shorter.name(), program=shorter, arguments={new: call.arguments[old] for old, new in new_keys.items()}
    )
    return _with_positions_moved(call, moved)


def _as_one_call(call: MutableCall, statement: Statement) -> MutableCall:
    """Return a plain call of the statement's op, with each link replaced by that argument of ``call``."""

    def filled(value: Json) -> Any:
        return decode(_relinked(value, lambda kind, path: {"value": _argument_at(call, path)}))

    arguments: dict[Key, Any] = dict(enumerate(map(filled, statement.args)))
    arguments |= {key: filled(value) for key, value in statement.kwargs.items()}
    return _with_positions_moved(call, replace(call, op=statement.op, program=None, arguments=arguments))


def _argument_at(call: MutableCall, path: list[Any]) -> Any:
    """Return the part of the call's arguments that a link's ``path`` names. An index into a tensor selects a row."""
    value: Any = call.arguments
    for key in path:
        value = value.row(key) if isinstance(value, Operand) else value[key]
    return value


def _with_positions_moved(old: MutableCall, new: MutableCall) -> MutableCall:
    """Return ``new`` with its references to tensors updated, after those tensors moved from their places in ``old``.

    ``grad``, ``same_as`` and ``shares_with`` name tensors by position, such as ``args[1]``. A reference to a tensor
    that is gone is dropped.
    """
    new_positions = {id(operand): position_of(place) for place, operand in reversed(new.operands.items())}
    moved = {position_of(place): new_positions.get(id(operand), "") for place, operand in old.operands.items()}
    changes = {
        place: replace(operand, same_as=moved.get(operand.same_as, ""), shares_with=moved.get(operand.shares_with, ""))
        for place, operand in new.operands.items()
        if operand.same_as or operand.shares_with
    }
    return replace(new.with_changes(changes), grad=tuple(filter(None, map(moved.get, old.grad))))
