"""Deciding how a test file is run, and finding its tests if pytest is not needed for that.

Most of torch_npu's files are scripts that hold ``unittest`` classes. ``running.py`` executes such a file and calls its
tests directly. Any other file goes to pytest (``pytest_session.py``).
"""

import ast
import inspect
import unittest
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple


class FoundTest(NamedTuple):
    """One test: a method or a function, with one set of parameters."""

    name: str  # such as "TestSum::test_rows"
    owner: type | None  # the test's class, or None for a plain function
    function: Any
    call: Callable[[], None]  # runs the test with its set-up, and raises what the test raises
    put_off_reason: str = ""  # the reason of a pytest mark that skips it temporarily
    omitted: str = ""  # says which other parameter sets of its function are not run


class FileStyle(NamedTuple):
    """How a test file must be run."""

    is_script: bool  # it must be executed as ``__main__``, because it starts its own tests or defines none
    needs_pytest: bool


def style_of(path: str) -> FileStyle:
    """Return the style of the file ``path``, judged by its text. Raises ``SyntaxError`` if it is not valid Python."""
    tree = ast.parse(Path(path).read_bytes(), path)
    nodes = list(ast.walk(tree))
    called = [ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)]
    has_runner = any(name.endswith(("run_tests", "TextTestRunner")) for name in called)
    has_unittest_main = "unittest.main" in called
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    defines_tests = any(
        (isinstance(node, ast.FunctionDef) and node.name.startswith("test"))
        or (isinstance(node, ast.ClassDef) and "Test" in ast.unparse(node).partition(":")[0])
        for node in nodes
    )
    has_plain_tests = any(
        (isinstance(node, ast.FunctionDef) and node.name.startswith("test"))
        or (isinstance(node, ast.ClassDef) and node.name.startswith("Test") and not node.bases)
        for node in tree.body
    )
    has_conftest = any((folder / "conftest.py").is_file() for folder in Path(path).parents)
    uses_pytest = has_plain_tests or "pytest" in imported
    # A file below a conftest.py may be a module of a package, which cannot be executed as a script.
    is_script = has_runner or (has_unittest_main and not has_conftest) or not (defines_tests or uses_pytest)
    return FileStyle(is_script, uses_pytest or not is_script)


def skip_if_marked(owner: type | None, function: Any) -> None:
    """Raise ``SkipTest`` if unittest has marked a test or its class as skipped, or as an expected failure."""
    for marked in (owner, function):
        if getattr(marked, "__unittest_skip__", False):
            raise unittest.SkipTest(getattr(marked, "__unittest_skip_why__", ""))
        if getattr(marked, "__unittest_expecting_failure__", False):
            raise unittest.SkipTest("it is expected to fail")


def unittest_tests(module: ModuleType) -> Iterator[FoundTest]:
    """Yield the tests of the ``unittest`` classes in ``module``, sorted by name as in unittest."""
    set_up_classes: set[type] = set()

    def call(owner: type[unittest.TestCase], method: str) -> None:
        skip_if_marked(owner, getattr(owner, method))
        if owner not in set_up_classes:
            owner.setUpClass()
            set_up_classes.add(owner)
        instance = owner(method)
        instance.setUp()
        try:
            getattr(instance, method)()
        finally:
            with suppress(Exception):
                instance.tearDown()
            instance.doCleanups()

    for name, member in sorted(vars(module).items()):
        if inspect.isclass(member) and issubclass(member, unittest.TestCase):
            for method in dir(member):
                if method.startswith("test") and callable(function := getattr(member, method)):
                    yield FoundTest(f"{name}::{method}", member, function, partial(call, member, method))
