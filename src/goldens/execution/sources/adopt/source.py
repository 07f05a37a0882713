"""Reading a running test's source code, to learn what the current statement does with a value.

Only an NPU could compute the result of a custom op, so a comparison with that result has no known answer. When the test
asks for the answer, ``placeholder.py`` needs to know what the test expects. ``assert torch.equal(a, b)`` says that
``b`` is the correct result. ``if torch.equal(a, b):`` may say nothing. This module tells such statements apart.
"""

import ast
import dis
import inspect
import linecache
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Literal

import pytest
import torch

_SKIPPED_FOLDERS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)
# pytest's own code, and that of the library through which it calls hooks.
_PYTEST_FOLDERS = tuple(
    os.path.dirname(inspect.getfile(part)) + os.sep for part in (pytest.Function, type(pytest.hookimpl))
)
_LIBRARY_FOLDERS = (*_SKIPPED_FOLDERS, *_PYTEST_FOLDERS, f"{Path(__file__).parents[3]}{os.sep}")
_RUNNER = os.path.join(os.path.dirname(__file__), "running.py")  # the file that calls the tests
_OUTPUT_CALLS = ("print", "debug", "info", "warning", "error", "warn")

AssertedTruth = Literal["true", "false", "unknown"]


def is_library_file(file: str) -> bool:
    """Return whether ``file`` belongs to torch, pytest or goldens, and so not to the user's code."""
    return file.startswith(_LIBRARY_FOLDERS)


def frames_of_test() -> Iterator[FrameType]:
    """Yield the stack frames of the running test, from the innermost outward, up to the code that called the test.

    Frames in torch and in this folder are skipped.
    """
    frame = inspect.currentframe()
    while frame and (file := frame.f_code.co_filename) != _RUNNER and not file.startswith(_PYTEST_FOLDERS):
        if not file.startswith(_SKIPPED_FOLDERS):
            yield frame
        frame = frame.f_back


def _current_statements() -> list[ast.stmt]:
    """Return the statements that the test's innermost frame is in, with the innermost last."""
    frame = next(frames_of_test(), None)
    return _statements_at(frame.f_code.co_filename, frame.f_lineno) if frame else []


def is_in_conftest() -> bool:
    """Return whether the current statement is in a ``conftest.py``."""
    frame = next(frames_of_test(), None)
    return frame is not None and os.path.basename(frame.f_code.co_filename) == "conftest.py"


def is_result_discarded() -> bool:
    """Return whether the test ignores the result of the call that it is making."""
    if not (frame := next(frames_of_test(), None)):
        return False
    later = (instruction for instruction in dis.get_instructions(frame.f_code) if instruction.offset > frame.f_lasti)
    return getattr(next(later, None), "opname", "") == "POP_TOP"


def unpacked_count() -> int | None:
    """Return the number of names in ``a, b = (f(x) for x in items)``, if the test is starting that loop.

    The loop may also be a list comprehension, and a function may return it first.
    """
    for depth, frame in enumerate(frames_of_test()):
        statement = next(reversed(_statements_at(frame.f_code.co_filename, frame.f_lineno)), None)
        if not isinstance(statement, (ast.Assign, ast.Return)) or (depth == 0 and not _maps_items(statement.value)):
            return None
        if depth > 0 and not isinstance(statement.value, ast.Call):
            return None
        if isinstance(statement, ast.Assign):
            names = getattr(statement.targets[0], "elts", [])
            return None if any(isinstance(name, ast.Starred) for name in names) else len(names) or None
    return None


def _maps_items(value: ast.expr | None) -> bool:
    """Return whether ``value`` is a comprehension that gives one item for each item of one sequence."""
    match value:
        case ast.Call(ast.Name("tuple" | "list"), [inner]):
            return _maps_items(inner)
        case ast.ListComp(_, [loop]) | ast.GeneratorExp(_, [loop]):
            return not loop.ifs
    return False


def asserted_truth(may_skip: bool = True) -> AssertedTruth:
    """Return what the test's current statement asserts about each truth value that it evaluates.

    - "true" for ``assert x``, ``self.assertTrue(x)`` and ``if not x: raise ...``;
    - "false" for ``assert not x``, ``self.assertTrue(not x)`` and ``if x: raise ...``;
    - "unknown" for any other statement, such as an ordinary branch, and if ``x`` has a negation or an alternative.

    Without ``may_skip``, skipping the test counts as failing it.
    """
    match next(reversed(_current_statements()), None):
        case ast.Assert(test) | ast.Expr(ast.Call(ast.Attribute(attr="assertTrue"), [test, *_])):
            return _asserted_truth_of(test)
        case ast.If(test, body, []) if _ends_in_failure(body, may_skip):
            return _asserted_truth_of(_negated(test))
    return "unknown"


def answer_that_avoids_checks() -> bool | None:
    """Return the truth value with which the current ``if`` is not taken, if its body only checks and prints.

    The body may also set variables that nothing outside it reads. Return None for any other statement.
    """
    statements = _current_statements()
    if len(statements) < 2 or not isinstance(branch := statements[-1], ast.If) or branch.orelse:
        return None
    scope = next((outer for outer in reversed(statements) if isinstance(outer, ast.FunctionDef)), None)
    inside = {node for statement in branch.body for node in ast.walk(statement)}
    if not scope or (avoiding := _asserted_truth_of(_negated(branch.test))) == "unknown":
        return None
    names_outside = {node.id for node in ast.walk(scope) if isinstance(node, ast.Name) and node not in inside}

    def has_no_effect(statement: ast.stmt) -> bool:
        match statement:
            case ast.Assign([ast.Name(name)]):
                return name not in names_outside
            case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(attr=name))):
                return name.startswith("assert") or name in _OUTPUT_CALLS
        return isinstance(statement, ast.Assert)

    writes_in_place = any(isinstance(node, ast.Attribute) and node.attr.endswith("_") for node in inside)
    return avoiding == "true" if all(map(has_no_effect, branch.body)) and not writes_in_place else None


def is_failure_caught() -> bool:
    """Return whether a ``try`` statement would let the test continue if the current assertion failed."""
    return is_caught(AssertionError)


def is_caught(kind: type[BaseException], may_skip: bool = True) -> bool:
    """Return whether a ``try`` statement would let the test continue after an exception of the class ``kind``.

    That is so if the current statement is in the body of a ``try``, in any frame of the test, and a handler catches
    the class without failing the test. A handler is judged by the names in its text. ``may_skip`` is as for
    ``asserted_truth``.
    """
    names = [base.__name__ for base in kind.__mro__] + ["failureException"] * (kind is AssertionError)
    for frame in frames_of_test():
        for statement in _statements_at(frame.f_code.co_filename, frame.f_lineno):
            if isinstance(statement, ast.Try) and frame.f_lineno <= (statement.body[-1].end_lineno or 0):
                for handler in statement.handlers:
                    catches = not handler.type or any(name in ast.unparse(handler.type) for name in names)
                    if catches and not _ends_in_failure(handler.body, may_skip):
                        return True
    return False


def _negated(condition: ast.expr) -> ast.expr:
    return condition.operand if _is_negation(condition) else ast.UnaryOp(ast.Not(), condition)  # type: ignore[attr-defined]


def _asserted_truth_of(condition: ast.expr) -> AssertedTruth:
    """Return what asserting ``condition`` says about the truth values inside it."""
    if _is_conjunction(condition):
        return "true"
    return "false" if _is_negation(condition) and _is_conjunction(condition.operand) else "unknown"  # type: ignore[attr-defined]


def _is_negation(condition: ast.expr) -> bool:
    return isinstance(condition, ast.UnaryOp) and isinstance(condition.op, ast.Not)


def _is_conjunction(condition: ast.expr) -> bool:
    """Return whether ``condition`` can be true only if every truth value inside it is true.

    So it has no ``not``, ``or``, ``!=``, ``is not``, conditional expression, ``any(...)`` or comparison with False.
    """

    def negates_or_branches(node: ast.AST) -> bool:
        """Return whether ``node`` negates a truth value or allows an alternative."""
        compares_with_false = isinstance(node, ast.Compare) and any(
            getattr(operand, "value", 1) is False for operand in node.comparators
        )
        return compares_with_false or isinstance(node, (ast.Not, ast.Or, ast.IfExp, ast.NotEq, ast.IsNot))

    names = {getattr(node, "id", "") for node in ast.walk(condition)}
    return "any" not in names and not any(map(negates_or_branches, ast.walk(condition)))


def _ends_in_failure(body: list[ast.stmt], may_skip: bool) -> bool:
    """Return whether a block of statements ends by failing the test, with ``raise`` or a call of ``.fail()``.

    Without ``may_skip``, a block that skips the test counts too.
    """
    match body[-1]:
        case ast.Raise() | ast.Expr(ast.Call(ast.Attribute(attr="fail"))):
            return True
        case ast.Expr(ast.Call(ast.Attribute(attr="skip" | "skipTest"))):
            return not may_skip
    return False


@cache
def _statements_at(file: str, line: int) -> list[ast.stmt]:
    """Return the statements of ``file`` that contain ``line``, with the innermost last."""
    return [statement for statement in _statements_of(file) if statement.lineno <= line <= (statement.end_lineno or 0)]


@cache
def _statements_of(file: str) -> list[ast.stmt]:
    """Return all the statements of ``file``. A statement comes before those that are nested in it."""
    return [node for node in ast.walk(ast.parse("".join(linecache.getlines(file)))) if isinstance(node, ast.stmt)]
