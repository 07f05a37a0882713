"""Checking that a call's arguments meet a contract, and finding the size that each name of the contract has in them.

A *position* names an argument, such as "args[0]". Here an integer argument counts as an array with no axis, and a list
of integers as an array with one.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np

from goldens.arrays.content import Array, strided
from goldens.compare.call import owner_of
from goldens.errors import GoldensError
from goldens.model.case import CaseData
from goldens.model.contract import ArgumentRule, Contract
from goldens.model.expressions import Expression, Sizes, names_in, value_of
from goldens.model.inputs import InputCache, ReadStored
from goldens.mutation.contracts.integers import without_totals
from goldens.mutation.layout import Shape
from goldens.suites.contract import arguments_by_position

_MAX_GUESSES = 4096  # of the values of names that no argument shows


class Argument(NamedTuple):
    """What the check needs of one argument. It needs ``values`` only if the rule has ``integers`` or ``equals``."""

    shape: Shape
    values: Array | None = None


class _Equation(NamedTuple):
    expression: Expression
    value: int
    subject: str  # what has that value, for messages


def check_case(case: CaseData, read_stored: ReadStored) -> None:
    """Raise ``GoldensError`` if ``case`` has a contract and does not meet it. Only its integer inputs are built."""
    if not case.contract:
        return
    call = case.call
    specs, encoded = call.tensors(), arguments_by_position(call.args, call.kwargs)
    arguments = {}
    for rule in case.contract.takes:
        if spec := specs.get(rule.position):
            owner = owner_of(rule.position, spec)
            bases = InputCache().build(call, {owner: specs[owner]} if rule.integers else {}, read_stored)
            values = strided(bases[owner].values, spec.shape, spec.strides, spec.offset) if bases else None
            arguments[rule.position] = Argument(spec.shape, values)
        elif rule.integers or rule.equals:
            values = np.array(encoded[rule.position])
            arguments[rule.position] = Argument(values.shape, values)
    try:
        sizes_in(case.contract, arguments)
    except GoldensError as error:
        raise GoldensError(f"it does not meet its contract: {error}") from None


def sizes_in(contract: Contract, arguments: Mapping[str, Argument]) -> dict[str, int]:
    """Return the size of each name of ``contract`` in ``arguments``, which are given by position.

    Raise ``GoldensError`` with the cause and the remedy if they do not meet the contract.
    """
    equations = list(_equations(contract, arguments))
    problems = []
    try:
        for sizes in islice(_solutions(contract, equations, {}), _MAX_GUESSES):
            if not (problem := next(_problems(contract, arguments, equations, sizes), "")):
                return sizes
            problems.append(problem)
    except ZeroDivisionError:
        problems.append("an expression divides by zero; change the case, or the expression")
    raise GoldensError(problems[0] if problems else "dims leaves a name with no value; widen its range")


def _equations(contract: Contract, arguments: Mapping[str, Argument]) -> Iterator[_Equation]:
    """Yield what the arguments show of the names: each named axis, each named integer, and the sum of each row."""
    for rule in contract.takes:
        shape, values = arguments.get(rule.position, Argument(()))
        for axis, size in rule.named_axes:
            yield _Equation(size, shape[axis], f"axis {axis} of {rule.position}")
        if rule.equals and values is not None:
            yield _Equation(rule.equals, int(values), rule.position)
    for rule in contract.takes:
        if rule.sum is not None and (values := arguments[rule.position].values) is not None:
            subject = f"the {'last total' if rule.cumulative else 'sum'} of {rule.position}"
            totals = (values[..., -1:] if rule.cumulative else values).sum(-1)
            for total in np.unique(totals).tolist():
                yield _Equation(rule.sum, total, subject)


def _solutions(contract: Contract, equations: list[_Equation], known: Sizes) -> Iterator[dict[str, int]]:
    """Yield sizes for all names that extend ``known``. They may still break an equation or a rule.

    An equation with one unknown name gives that name. If none is left, each value that ``dims`` allows is tried.
    """
    sizes = dict(known)
    definitions = [rule for rule in contract.dims if len(rule.values) == 1]
    differences = [(f"({equation.expression})", equation.value) for equation in equations]
    differences += [(f"({rule.values[0]})-{rule.name}", 0) for rule in definitions]
    while found := next(filter(None, (_solved(expression, value, sizes) for expression, value in differences)), None):
        sizes |= found
    unknown = [name for name in contract.names() if name not in sizes]
    if not unknown:
        yield sizes
        return
    for rule in contract.dims:
        if rule.name in unknown and not set(names_in(*rule.values)) & set(unknown):
            for value in rule.values_at(sizes)[:_MAX_GUESSES]:
                yield from _solutions(contract, equations, sizes | {rule.name: value})
            return
    raise GoldensError(
        f"no argument shows the size of {unknown[0]}; check its spelling, or give its values in dims, "
        f"such as {unknown[0]} = [8, 16]"
    )


def _solved(expression: str, value: int, sizes: Sizes) -> dict[str, int]:
    """Return the one unknown name of ``expression``, with the size that gives ``value``. Return {} if it has no such.

    The expression is taken to be linear in that name. If no whole size fits, the nearest below is returned, so that
    the check can name the equation that fails.
    """
    unknown = [name for name in names_in(expression) if name not in sizes]
    if len(unknown) != 1 or "//" in expression or "," in expression:
        return {}
    at_one, at_two = (value_of(expression, {**sizes, unknown[0]: size}) for size in (1, 2))
    return {} if at_one == at_two else {unknown[0]: 1 + (value - at_one) // (at_two - at_one)}


def _problems(
    contract: Contract, arguments: Mapping[str, Argument], equations: list[_Equation], sizes: Sizes
) -> Iterator[str]:
    """Yield a message for each part of ``contract`` that the arguments break at these ``sizes``."""
    for expression, value, subject in equations:
        if value_of(expression, sizes) != value:
            source = next(other.subject for other in equations if other.expression == expression)
            elsewhere = f", as in {source}" * (source != subject)
            yield f"{subject} is {value:,}, but takes says {_shown(expression, sizes)}{elsewhere}; correct one of them"
    for dim in contract.dims:
        if sizes[dim.name] not in dim.values_at(sizes):
            others = "".join(f", {name} is {sizes[name]:,}" for name in names_in(*dim.values))
            yield (
                f"{dim.name} is {sizes[dim.name]:,}{others}, but dims says {dim.name} = {dim.as_written}"
                f"{', whose end is excluded' * dim.is_range}; change the case, or allow it in dims"
            )
    for rule in contract.takes:
        if rule.integers and (values := arguments[rule.position].values) is not None:
            yield from (f"{rule.position} {problem}" for problem in _integer_problems(rule, values, sizes))


def _integer_problems(rule: ArgumentRule, values: Array, sizes: Sizes) -> Iterator[str]:
    """Yield a message for each way in which ``values`` break ``rule``, apart from their shape and their sum."""
    assert rule.integers
    if rule.leading_zero and (not values.shape[-1] or values[..., 0].any()):
        yield "does not start with 0; put a 0 before the totals, or remove leading_zero"
    values, allowed = without_totals(rule, values), rule.range_at(sizes)
    noun = "a step of" if rule.cumulative else "the value"
    real = values.ravel() if rule.padding is None else values[values != rule.padding]
    for value in (int(real.min()), int(real.max())) if real.size else ():
        if value not in allowed:
            low, high = (_shown(bound, sizes) for bound in rule.integers)
            yield f"has {noun} {value:,}, but must be at least {low} and below {high}; correct it, or widen integers"
    if rule.sorted and (np.diff(values) < 0).any():
        yield "is not in ascending order; sort it, or remove sorted"
    if rule.distinct and values.size:
        ordered = np.sort(values if rule.distinct == "rows" else real)
        for value in ordered[..., 1:][np.diff(ordered) == 0].tolist():
            if value != rule.padding:
                where = " in a row" * (rule.distinct == "rows")
                yield f"has {noun} {value:,} twice{where}; make the values differ, or remove distinct"


def _shown(expression: Expression, sizes: Sizes) -> str:
    """Return ``expression`` for a message, with its value if it has names."""
    return f"{expression} = {value_of(expression, sizes):,}" if names_in(expression) else str(expression)
