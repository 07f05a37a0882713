"""Matrices: one `[[case]]` table that stands for every combination of some values."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from goldens import limits
from goldens.errors import GoldensError, check_keys


def size(table: Mapping[str, Any]) -> int:
    return math.prod(len(options) for options in _axes(table).values())


def expand(table: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """For each combination: the `[key=value,...]` that ends its name, and its fields."""
    axes = _axes(table)
    fields = {key: value for key, value in table.items() if key not in ("name", "matrix")}
    depth = limits.NESTING.value + 4  # the case's own tables are not the user's nesting
    for combination in itertools.product(*axes.values()):
        suffix = ",".join(f"{key}={label}" for key, (label, _) in zip(axes, combination))
        chosen = {key: value for key, (_, value) in zip(axes, combination)}
        yield f"[{suffix}]" if axes else "", _substitute(fields, chosen, depth, itertools.count())


def _axes(table: Mapping[str, Any]) -> dict[str, list[tuple[str, Any]]]:
    matrix = table.get("matrix", {})
    if not isinstance(matrix, dict):
        raise GoldensError("matrix must be a table such as { dtype = ['float32', 'float16'] }")
    axes = {}
    for key, options in matrix.items():
        if not isinstance(options, (list, dict)) or not options:
            raise GoldensError(f"matrix.{key} must be a list of values, or a table of labelled values, and not empty")
        axes[key] = list(options.items()) if isinstance(options, dict) else [(_label(it), it) for it in options]
    return axes


def _label(value: Any) -> str:
    if isinstance(value, list):
        return "x".join(f"({_label(it)})" if isinstance(it, list) and it else _label(it) for it in value) or "()"
    if isinstance(value, dict):
        return "{" + ";".join(f"{key}:{_label(item)}" for key, item in value.items()) + "}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _substitute(value: Any, chosen: Mapping[str, Any], depth: int, made: Iterator[int], copied: bool = False) -> Any:
    """`made` counts what references copy in, since values that refer to each other multiply."""
    if copied and (count := next(made)) % 1000 == 999:
        limits.MATRIX_CASES.check(count, "the number of values that the matrix puts into one case")
    if depth < 0:
        limits.NESTING.check(limits.NESTING.value + 1, "the depth of nesting")
    if isinstance(value, str):
        if not value.startswith("$"):
            return value
        # A matrix value may refer to the other axes, though not back to its own.
        others = {key: item for key, item in chosen.items() if key != value[1:].partition(".")[0]}
        return _substitute(_look_up(value[1:], chosen), others, depth - 1, made, copied=True)
    if isinstance(value, list):
        return [_substitute(item, chosen, depth - 1, made, copied) for item in value]
    if not isinstance(value, dict) or list(value) == ["string"]:
        return value
    table = {key: _substitute(item, chosen, depth - 1, made, copied) for key, item in value.items()}
    merged = table.pop("use", [])
    for part in merged if isinstance(merged, list) else [merged]:
        if not isinstance(part, dict):
            raise GoldensError(f"use takes a table from the matrix, or a list of them, not {part!r}")
        if repeated := sorted(part.keys() & table.keys()):
            raise GoldensError(f"'{repeated[0]}' is given both directly and through use; keep one")
        table |= part
    return table


def _look_up(path: str, chosen: Mapping[str, Any]) -> Any:
    value: Any = chosen
    for key in path.split("."):
        check_keys([key], value if isinstance(value, Mapping) else (), "matrix key")
        value = value[key]
    return value
