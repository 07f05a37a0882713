"""Programs: short sequences of torch calls that are stored as data, and can be the op of a case.

Each call takes the case's arguments, constants and the results of earlier calls. A program has no control flow and
holds no code. execution/calling/programs.py runs it. Values are in the JSON form of values.py. The field names here are
stored, and are part of the case hash.
"""

import hashlib
import json
from collections.abc import Iterator
from keyword import iskeyword
from typing import Any

import msgspec

from goldens.errors import GoldensError
from goldens.limits import PROGRAM_CALLS
from goldens.model.ops import PROGRAM_PREFIX, canonical_op
from goldens.model.values import Json, objects_in

# In a program, a value can also be a link: {"arg": path} refers to an argument of the case, and {"result": path} to the
# result of an earlier call. A path starts with an argument's index or keyword, or with a call's number. Any further
# items are indices or keys into that value.
ARG, RESULT = "arg", "result"
INPUTS_KEYWORD = "goldens_inputs"  # in a call of a plugin's op; see execution/calling/plugin_inputs.py
UNKNOWN_VALUE = object()  # for ``check_program``: an argument whose items are not known until the program runs
_NAME_DIGITS = 12
_CONSTANT_KINDS = ("float", "complex", "dtype", "layout", "memory_format", "device", "slice", "ellipsis")


class Statement(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """One call of a program. Later calls refer to its result by its index in the program, counted from 0."""

    op: str
    args: list[Json] = []
    kwargs: dict[str, Json] = {}


class Program(msgspec.Struct, forbid_unknown_fields=True):
    """A list of calls, and the value that ``returns`` builds from their results."""

    statements: list[Statement]
    returns: Json

    def name(self) -> str:
        """Return the program's name: "program." followed by a digest of the program.

        The case's arguments are not part of it. So cases that differ only in their arguments have the same op.
        """
        text = json.dumps(msgspec.to_builtins(self), sort_keys=True, separators=(",", ":"))
        return PROGRAM_PREFIX + hashlib.sha256(text.encode()).hexdigest()[:_NAME_DIGITS]

    def ops(self) -> tuple[str, ...]:
        """Return the sorted names of the distinct ops that the program calls."""
        return tuple(sorted({statement.op for statement in self.statements}))


def links(value: Json) -> Iterator[tuple[str, list[Any]]]:
    """Yield the kind ("arg" or "result") and the path of each link inside ``value``.

    Raise ``GoldensError`` if ``value`` holds something that a program cannot, such as a tensor.
    """
    for kind, body in objects_in(value):
        if kind in (ARG, RESULT):
            yield kind, body
        elif kind not in _CONSTANT_KINDS:
            raise GoldensError(f"a {kind} cannot stand in a program; pass it in the case's args, and use {{ arg = N }}")


def links_of(statement: Statement) -> Iterator[tuple[str, list[Any]]]:
    """Yield the kind and the path of each link in the arguments of ``statement``."""
    return links([statement.args, list(statement.kwargs.values())])


def check_length(count: int) -> None:
    """Raise ``GoldensError`` if a program of ``count`` calls is empty or too long."""
    PROGRAM_CALLS.check(count, "the number of calls in the program")
    if not count:
        raise GoldensError("the program has no calls; add them, or restore the file if it was cut off")


def check_program(program: Program, args: list[Json], kwargs: dict[str, Json]) -> None:
    """Raise ``GoldensError`` if ``program`` is not valid for a case with these ``args`` and ``kwargs``.

    This checks what can be known without torch: the length, the form of each op's name, and the links. A worker checks
    that each op is a real operator before it runs any of them.
    """
    check_length(len(program.statements))
    for number, statement in enumerate([*program.statements, Statement("returns", [program.returns])]):
        is_call = number < len(program.statements)
        try:
            if is_call and not _is_full_name(statement.op):
                raise GoldensError(f"'{statement.op}' is not an operator's full name")
            for kind, path in links_of(statement):
                _check_link(kind, path, number, args, kwargs)
        except GoldensError as error:
            raise GoldensError(f"{f'call {number} of the program' if is_call else 'returns'}: {error}") from None


def _is_full_name(op: str) -> bool:
    """Return whether ``op`` is a dotted name with no short prefix, and is valid as a Python expression."""
    return canonical_op(op) == op and all(part.isidentifier() and not iskeyword(part) for part in op.split("."))


def _check_link(kind: str, path: Any, result_count: int, args: list[Json], kwargs: dict[str, Json]) -> None:
    """Raise ``GoldensError`` unless ``path`` refers to an existing argument, or to the result of an earlier call.

    ``result_count`` is the number of calls that come before the link.
    """
    if not isinstance(path, list) or not path or not all(type(key) in (int, str) for key in path):
        raise GoldensError(f"{kind} takes a number or a keyword, or a list of those; found {path!r}")
    if kind == RESULT:
        if path[0] not in range(result_count) or not all(type(key) is int for key in path):
            raise GoldensError(
                f"result {path} is not one of the {result_count} that come before; "
                "count calls from 0, or restore the file if it was cut off"
            )
        return
    value: Any = args if type(path[0]) is int else {"dict": kwargs}
    for key in path:
        if value is UNKNOWN_VALUE:
            return
        items: Any = value.get("tuple", value.get("dict", ())) if isinstance(value, dict) else value
        if not (key in items if isinstance(items, dict) else isinstance(items, list) and key in range(len(items))):
            raise GoldensError(f"the case has no argument {path}; count its args from 0, or name one of its kwargs")
        value = items[key]
