"""The arithmetic in a contract, such as ``M*S+1``.

An expression is parsed into a tree and computed by this module. It is never run as Python.
"""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

from goldens.errors import GoldensError

Sizes = Mapping[str, int]  # the value of each name
Expression = int | str

_MAX_LENGTH = 200
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_FUNCTIONS: dict[str, Callable[[int, int], int]] = {"min": min, "max": max}


class _Parsed(NamedTuple):
    compute: Callable[[Sizes], int]
    names: tuple[str, ...]


def names_in(*expressions: Expression) -> list[str]:
    """Return the different names in ``expressions``, in order. Raise ``GoldensError`` if one cannot be parsed."""
    return list(dict.fromkeys(name for expression in expressions for name in _parse(str(expression)).names))


def value_of(expression: Expression, sizes: Sizes) -> int:
    """Return the value of ``expression``. ``sizes`` must have all its names. It may raise ``ZeroDivisionError``."""
    return expression if isinstance(expression, int) else _parse(expression).compute(sizes)


@lru_cache(maxsize=4096)
def _parse(text: str) -> _Parsed:
    try:
        if len(text) > _MAX_LENGTH or not text.isascii():
            raise ValueError
        return _parse_node(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        raise GoldensError(
            f"cannot read '{text[:_MAX_LENGTH]}'; write whole numbers and names with +, -, *, //, min(a,b) and "
            "max(a,b), such as 'M*S+1'"
        ) from None


def _parse_node(node: ast.expr) -> _Parsed:
    """Return how to compute ``node``, and its names. Raise ``ValueError`` for any syntax that a contract lacks."""
    match node:
        case ast.Constant(value=int(number)) if type(number) is int:
            return _Parsed(lambda sizes: number, ())
        case ast.Name(id=name) if not name.startswith("_"):
            return _Parsed(operator.itemgetter(name), (name,))
        case ast.UnaryOp(op=ast.USub()):
            return _combined(operator.sub, ast.Constant(0), node.operand)
        case ast.BinOp() if type(node.op) in _OPERATORS:
            return _combined(_OPERATORS[type(node.op)], node.left, node.right)
        case ast.Call(func=ast.Name(id=name), args=[first, second], keywords=[]) if name in _FUNCTIONS:
            return _combined(_FUNCTIONS[name], first, second)
    raise ValueError


def _combined(function: Callable[[int, int], int], first: ast.expr, second: ast.expr) -> _Parsed:
    left, right = _parse_node(first), _parse_node(second)
    return _Parsed(lambda sizes: function(left.compute(sizes), right.compute(sizes)), left.names + right.names)
