"""Name the positional arguments of a replayed call, so that a report can say "`dim` is negative".

The names also tell a report that ``f(x, -1)`` and ``f(x, dim=-1)`` have the same argument.
"""

from functools import cache

from goldens.errors import GoldensError
from goldens.execution.sources.signatures import signature_of
from goldens.model.facts import AXIS_NAMES, OTHER_TENSORS, OUTPUT, TENSOR_LIST
from goldens.model.ops import is_function_or_program
from goldens.model.results import Result
from goldens.model.signatures import Parameter
from goldens.model.values import is_out_argument

# The kinds of parameter that take an argument, by the type of its fact.
_KINDS = {bool: ("bool", "number"), int: ("int", "ints", "number"), float: ("number",), tuple: ("ints",)}


def parameter_names(result: Result) -> str:
    """Return the value for ``result.parameters``, from the overload that fits the result's arguments best.

    It is "" for a user's function, for a program, and for an op whose signature is not known.
    """
    if is_function_or_program(result.op):
        return ""
    given: dict[str, tuple[str, ...]] = dict.fromkeys(result.tensors, ("tensor",))
    for position, fact in result.arguments.items():
        given[position] = ("tensor",) if fact == TENSOR_LIST else _KINDS.get(type(fact), ())
    return _names(result.op, tuple(item for item in given.items() if _is_argument(item[0])))


def _is_argument(position: str) -> bool:
    """Return whether ``position`` is a whole argument other than ``out``, and not an item of a list."""
    is_item = position.count("[") > position.startswith("args[")
    return not (is_item or is_out_argument(position) or position in (OUTPUT, OTHER_TENSORS))


@cache
def _names(op: str, given: tuple[tuple[str, tuple[str, ...]], ...]) -> str:
    """Return the parameters of ``op`` as text. ``given`` has each argument's position, and the kinds that take it."""

    def misfit(overload: list[Parameter]) -> tuple[int, int]:
        """Return the number of unknown and missing arguments, and the number of arguments of another kind."""
        by_position = {f"args[{index}]": item for index, item in enumerate(overload) if not item.is_keyword_only}
        by_position |= {parameter.name: parameter for parameter in overload}
        bound = [(by_position[position], kinds) for position, kinds in given if position in by_position]
        required = {parameter.name for parameter in overload if not parameter.has_default}
        missing = required - {parameter.name for parameter, _ in bound}
        wrong_kinds = sum(bool(kinds) and parameter.kind not in kinds for parameter, kinds in bound)
        return len(given) - len(bound) + len(missing), wrong_kinds

    best = min(_overloads(op), key=misfit, default=[])
    return " ".join(
        ("input" if parameter.name == "self" else parameter.name)
        + f"={parameter.default}" * (parameter.name in AXIS_NAMES and parameter.default is not None)
        for parameter in best
        if not parameter.is_keyword_only
    )


@cache
def _overloads(op: str) -> list[list[Parameter]]:
    """Return the parameters of each overload of ``op``. There are none if only a user's kernel provides the op."""
    try:
        return signature_of(op).overloads
    except (GoldensError, RuntimeError, ValueError):
        return []
