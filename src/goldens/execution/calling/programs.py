"""Turn a program into a Python function that can be called or compiled.

A program is a list of op calls that is stored as data. Each call takes the case's arguments, constants and the results
of earlier calls. No text is executed as code: a loop makes the calls, and dynamo unrolls that loop into one graph.

The arguments of each call are prepared once as a *template*, which is filled in each time that the program runs.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from goldens.errors import GoldensError
from goldens.execution.base import operators
from goldens.execution.calling import calls, plugin_inputs, user_code
from goldens.execution.calling.calls import OpUnderTest
from goldens.model.aliases import find_replacement
from goldens.model.program import ARG, INPUTS_KEYWORD, RESULT, Program, links, links_of
from goldens.model.values import Json

_CONSTANT = "constant"
# A template is a pair (kind, body). The body is a constant, a path to an argument or result, or more templates.
# Numbers are kept as text. In dynamic mode, dynamo makes a symbol of any number that a function reads from outside, but
# a number that the function parses from text stays a literal.
Template = tuple[str, Any]


class _PreparedCall(NamedTuple):
    """One call of a program, with its function looked up and its arguments as templates."""

    function: Callable[..., Any]
    args: Template
    kwargs: Template
    result: str  # the number of this call as text, under which its result is kept
    to_free: tuple[str, ...]  # the numbers of the results that nothing needs after this call


def as_op_under_test(program: Program, device: torch.device, kernels: Mapping[str, OpUnderTest]) -> OpUnderTest:
    """Return an op under test that takes a case's arguments and runs ``program`` on them.

    ``kernels`` holds the user's replacements for ops, by op name. ``device`` is the value of any device argument in the
    program. Every op is looked up here, before any of them runs, and ``GoldensError`` is raised for an unknown one.
    """
    replacements = {op: kernels[name] for op in program.ops() if (name := find_replacement(op, kernels))}
    to_free = _results_to_free(program)
    prepared = []
    for number, statement in enumerate(program.statements):
        try:
            replacement = replacements.get(statement.op)
            function = replacement.function if replacement else _operator(statement.op)
            if INPUTS_KEYWORD in statement.kwargs:
                function = plugin_inputs.sparing_meant_writes(statement.op, function)
            args, kwargs = _make_template(statement.args, device), _make_template({"dict": statement.kwargs}, device)
        except GoldensError as error:
            raise GoldensError(f"call {number} of the program: {error}") from None
        prepared.append(_PreparedCall(function, args, kwargs, str(number), tuple(map(str, to_free[number]))))
    returns = _make_template(program.returns, device)

    def run(*args: Any, **kwargs: Any) -> Any:
        results: dict[str, Any] = {}
        for call in prepared:
            given = args, kwargs, results
            results[call.result] = call.function(
                *_fill_template(call.args, *given), **_fill_template(call.kwargs, *given)
            )
            for number in call.to_free:
                results[number] = None
        return _fill_template(returns, args, kwargs, results)

    return user_code.with_kernels(run, list(replacements.values()))


def _operator(op: str) -> Callable[..., Any]:
    """Return the function for the op named ``op``, in a form that dynamo can trace."""
    function = operators.resolve(op)
    owner, _, name = op.rpartition(".")
    if owner == "torch.Tensor" and inspect.isfunction(getattr(torch.Tensor, name)):
        # Call it as a method, as a model would. Dynamo cannot trace ``unflatten`` as a plain function.
        return lambda tensor, *args, **kwargs: getattr(tensor, name)(*args, **kwargs)
    return function


def _results_to_free(program: Program) -> list[tuple[int, ...]]:
    """Return, for each call of ``program``, the numbers of the results that are not needed after that call."""
    last_use = {number: number for number in range(len(program.statements))}
    for number, statement in enumerate(program.statements):
        last_use |= {path[0]: number for kind, path in links_of(statement) if kind == RESULT}
    returned = {path[0] for kind, path in links(program.returns) if kind == RESULT}
    to_free: list[list[int]] = [[] for _ in program.statements]
    for result in last_use.keys() - returned:
        to_free[last_use[result]].append(result)
    return list(map(tuple, to_free))


def _make_template(value: Json, device: torch.device) -> Template:
    """Return the template for the serialized argument ``value``."""
    if isinstance(value, list):
        return "list", tuple(_make_template(item, device) for item in value)
    kind, body = next(iter(value.items())) if isinstance(value, dict) else (_CONSTANT, value)
    if kind in (ARG, RESULT):
        return kind, (str(body[0]) if kind == RESULT else body[0], *body[1:])
    if kind == "tuple":
        return kind, tuple(_make_template(item, device) for item in body)
    if kind == "dict":
        return kind, tuple((key, _make_template(item, device)) for key, item in body.items())
    return _constant_template(calls.build_constant(value, device))


def _constant_template(value: Any) -> Template:
    """Return the template for a Python constant. Ints and floats become text, including those inside a slice."""
    if isinstance(value, slice):
        return "slice", tuple(map(_constant_template, (value.start, value.stop, value.step)))
    if type(value) is float:
        return "float", "-" * (math.copysign(1, value) < 0) + repr(abs(value))  # a NaN has a sign too
    return ("int", str(value)) if type(value) is int else (_CONSTANT, value)


def _fill_template(template: Template, args: tuple[Any, ...], kwargs: dict[str, Any], results: dict[str, Any]) -> Any:
    """Return the value of ``template``, given the program's arguments and the ``results`` of its earlier calls."""
    kind, body = template
    if kind == _CONSTANT:
        return body
    if kind in ("int", "float"):
        return int(body) if kind == "int" else float(body)
    if kind == "slice":
        return slice(*[_fill_template(item, args, kwargs, results) for item in body])
    if kind == "dict":
        return {key: _fill_template(item, args, kwargs, results) for key, item in body}
    if kind in ("list", "tuple"):
        items = [_fill_template(item, args, kwargs, results) for item in body]
        return items if kind == "list" else tuple(items)
    # The body is a path. Its first key selects a result, a keyword argument or a positional argument.
    value: Any = results if kind == RESULT else kwargs if isinstance(body[0], str) else args
    for key in body:
        value = value[key]
    return value
