"""Parsing the keys ``takes`` and ``dims`` of a case. docs/contracts.md describes them, and ``calls.py`` calls this.

This checks the syntax, and that each entry suits the kind of its argument. ``record`` checks the sizes and the values.
Every function raises ``GoldensError`` for a wrong entry. A *position* names an argument, such as ``args[0]``.
"""

import re
from collections.abc import Iterator, Mapping
from graphlib import CycleError
from typing import Any

from goldens.arrays import dtypes
from goldens.errors import GoldensError, check_keys
from goldens.model.contract import UNNAMED, ArgumentRule, Contract, SizeRule
from goldens.model.expressions import Expression, names_in
from goldens.model.values import Json, keyword_position
from goldens.suites.tensors import parse_flag, parse_integer

_INTEGER_KEYS = ("integers", "distinct", "sorted", "sum", "cumulative", "leading_zero", "padding")
_CONFLICTS = (("sum", "distinct"), ("sum", "padding"), ("cumulative", "padding"), ("sorted", "padding"))


def parse_contract(fields: Mapping[str, Any], args: list[Json], kwargs: dict[str, Json]) -> Contract:
    """Return the contract in a case's ``fields``. ``args`` and ``kwargs`` are the case's canonical arguments."""
    if "takes" not in fields:
        raise GoldensError('dims needs takes, which says whose sizes they are; add one such as takes = ["B D"]')
    arguments = arguments_by_position(args, kwargs)
    rules: dict[str, ArgumentRule] = {}
    for position, entry in _entries(fields["takes"]):
        try:
            check_keys([position], arguments, "argument")
            if position in rules:
                raise GoldensError("it has two entries; keep one")
            if rule := _parse_entry(position, entry, arguments[position]):
                rules[position] = rule
        except GoldensError as error:
            raise GoldensError(f"takes: {position}: {error}") from None
    if not rules:
        raise GoldensError('takes names nothing; give an argument its sizes, as in takes = ["B D"], or remove takes')
    dims = fields.get("dims", {})
    if not isinstance(dims, Mapping):
        raise GoldensError(f'dims must be a table such as {{ D = [64, 128], B = "1:257" }}, not {dims!r}')
    contract = Contract(tuple(rules.values()), tuple(_parse_dim(name, values) for name, values in dims.items()))
    _check_names(contract)
    return contract


def arguments_by_position(args: list[Json], kwargs: dict[str, Json]) -> dict[str, Json]:
    """Return every argument, and every item of a list, tuple or dict in it, by position. A tuple becomes a list."""

    def walk(position: str, value: Json) -> Iterator[tuple[str, Json]]:
        value = value.get("tuple", value) if isinstance(value, dict) else value
        yield position, value
        table = value.get("dict", {}) if isinstance(value, dict) else {}
        for key, item in enumerate(value) if isinstance(value, list) else table.items():
            yield from walk(f"{position}[{key}]", item)

    named = {f"args[{index}]": value for index, value in enumerate(args)}
    named |= {keyword_position(key): value for key, value in kwargs.items()}
    return dict(pair for position, value in named.items() for pair in walk(position, value))


def _entries(takes: Any) -> Iterator[tuple[str, Any]]:
    """Yield the position and the entry of each argument in ``takes``, which is a list or a table."""

    def walk(position: str, entry: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(entry, (list, tuple)):
            for index, item in enumerate(entry):
                yield from walk(f"{position}[{index}]", item)
        else:
            yield position, entry

    if isinstance(takes, (list, tuple)):
        yield from walk("args", takes)
    elif isinstance(takes, Mapping):
        for key, entry in takes.items():
            yield from walk(f"args[{key}]" if str(key).isdigit() else keyword_position(str(key)), entry)
    else:
        raise GoldensError(f'takes must be a list with an entry for each argument, such as ["B D", "D"], not {takes!r}')


def _parse_entry(position: str, entry: Any, argument: Json) -> ArgumentRule | None:
    """Return the rule that ``entry`` gives for ``argument``. Return None if it is empty, or that is None."""
    if argument is None or entry in (None, UNNAMED, {}):
        return None
    if type(argument) is int and type(entry) in (str, int):
        return ArgumentRule(position, equals=str(_parse_expression(entry)))
    table = {"shape": entry} if isinstance(entry, str) else entry
    if not isinstance(table, Mapping):
        raise GoldensError(f'an entry is a shape such as "B D", a table, or "_" for no rule; found {entry!r}')
    check_keys(table, ("shape", *_INTEGER_KEYS, "vary"))
    rank, holds_integers = _rank_and_kind(argument)
    if rank is None and table.keys() - {"vary"}:
        raise GoldensError('it is not a tensor, an integer or a list of integers; write "_", or only vary')
    if table.keys() & _INTEGER_KEYS and not holds_integers:
        raise GoldensError("it holds no integers; give it only a shape")
    if isinstance(argument, list) and "shape" in table and not table.keys() & {"integers", "sum"}:
        raise GoldensError('a list needs integers beside its shape; or name each of its items, as in ["H", "D"]')
    return ArgumentRule(
        position,
        _parse_shape(table["shape"], rank or 0) if "shape" in table else None,
        vary=_parse_vary(table),
        **_parse_integer_keys(table, rank or 0),
    )


def _rank_and_kind(argument: Json) -> tuple[int | None, bool]:
    """Return the number of axes of ``argument``, or None if it can have no shape, and whether it holds integers."""
    if isinstance(argument, dict) and "tensor" in argument:
        dtype = argument["tensor"]["dtype"]
        return len(argument["tensor"]["shape"]), "int" in dtype and not dtypes.is_inexact(dtype)
    if isinstance(argument, list) and all(type(item) is int for item in argument):
        return 1, True
    return (0, True) if type(argument) is int else (None, False)


def _parse_shape(text: Any, rank: int) -> tuple[str, ...]:
    """Return an expression or ``UNNAMED`` for each of the ``rank`` axes. One "..." stands for any number of axes."""
    if not isinstance(text, str):
        raise GoldensError(f'shape must be a string such as "B H D", not {text!r}')
    axes = re.sub(r"\s*(//|[-+*,])\s*", r"\1", text).split()
    if "..." in axes:
        start = axes.index("...")
        axes[start : start + 1] = [UNNAMED] * (rank - len(axes) + 1)
    names_in(*(size for size in axes if size != UNNAMED))
    if len(axes) != rank:
        raise GoldensError(f"'{text}' has {len(axes)} axes, but the argument has {rank}; write a size or _ for each")
    return tuple(axes)


def _parse_vary(table: Mapping[str, Any]) -> tuple[str, ...]:
    vary = table.get("vary", ())
    vary = tuple(map(str, vary)) if isinstance(vary, (list, tuple)) else (str(vary),)
    check_keys(vary, ("layout", "values"), "thing to vary")
    if "values" in vary and table.keys() & _INTEGER_KEYS:
        raise GoldensError('its integers are varied within their rule already; remove "values" from vary')
    return vary


def _parse_integer_keys(table: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """Return the fields of an ``ArgumentRule`` that describe integers, for an argument with ``rank`` axes."""
    used = [key for key in _INTEGER_KEYS if table.get(key, False) is not False]
    if not used:
        return {}
    if not rank and (others := [key for key in used if key not in ("integers", "padding")]):
        raise GoldensError(f"{others[0]} needs an axis, and this is a single number; remove it")
    for first, second in _CONFLICTS:
        if first in used and second in used:
            raise GoldensError(f"{first} cannot go with {second}; remove one")
    if "leading_zero" in used and "cumulative" not in used:
        raise GoldensError("leading_zero is for running totals; add cumulative = true")
    total = _parse_expression(table["sum"]) if "sum" in used else None
    bounds = table.get("integers", None if total is None else [0, f"({total})+1"])
    if not isinstance(bounds, (list, tuple)) or len(bounds) != 2:
        raise GoldensError(f'it needs integers = [low, high], with high excluded, such as [0, "N"]; found {bounds!r}')
    distinct = table.get("distinct", False)
    if type(distinct) is not bool and distinct != "rows":
        raise GoldensError(f'distinct must be true, false or "rows", not {distinct!r}')
    return {
        "integers": tuple(map(_parse_expression, bounds)),
        "distinct": distinct,
        "sum": total,
        "padding": parse_integer(table["padding"], "padding") if "padding" in used else None,
        **{key: parse_flag(table, key) for key in ("sorted", "cumulative", "leading_zero")},
    }


def _parse_expression(value: Any) -> Expression:
    if not isinstance(value, str):
        return parse_integer(value, "a size or a bound that is not a string")
    names_in(value)
    return value.strip()


def _parse_dim(name: Any, values: Any) -> SizeRule:
    """Return the rule for one entry of ``dims``: a list of choices, a range such as "1:257", or one expression."""
    try:
        if not isinstance(name, str) or names_in(name) != [name]:
            raise GoldensError("a key must be one name, such as B")
        is_range = isinstance(values, str) and ":" in values
        items = values.split(":") if is_range else values if isinstance(values, (list, tuple)) else [values]
        has_bad_step = is_range and len(items) > 2 and not re.fullmatch(r" *[1-9]\d{0,9} *", ":".join(items[2:]))
        if not items or has_bad_step or "" in items:
            raise GoldensError(
                f'write choices such as [64, 128], a range such as "1:257" or "16:257:16", or "K*G"; found {values!r}'
            )
        return SizeRule(name, tuple(map(_parse_expression, items)), is_range)
    except GoldensError as error:
        raise GoldensError(f"dims: {name}: {error}") from None


def _check_names(contract: Contract) -> None:
    """Raise if ``dims`` has a name that nothing uses, or names that depend on each other."""
    used = contract.names_in_takes() + names_in(*(value for rule in contract.dims for value in rule.values))
    check_keys([rule.name for rule in contract.dims], used, "name in dims")
    try:
        contract.names()
    except CycleError as error:
        raise GoldensError(f"dims: {' needs '.join(error.args[1][::-1])}; remove one of these entries") from None
