"""Loading the Python that a user has handed over: suites, kernels and extensions."""

import importlib
import linecache
import os
import sys
import traceback
import types
from pathlib import Path

from goldens.errors import GoldensError, describe, suggest
from goldens.execution.operators import Operator
from goldens.model.tasks import Kernel, Source

_modules: dict[Source, types.ModuleType] = {}


def load(source: Source) -> types.ModuleType:
    """Run a file's text once. It may come from a bundle or another machine, so the path is only a label."""
    if source not in _modules:
        module = types.ModuleType(
            f"goldens_user_{len(_modules)}_{''.join(filter(str.isalnum, Path(source.path).stem))}"
        )
        module.__file__ = source.path
        sys.modules[module.__name__] = module
        linecache.cache[source.path] = (len(source.text), None, source.text.splitlines(True), source.path)
        try:
            exec(compile(source.text, source.path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            lines = [
                frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source.path
            ]
            place = f", line {lines[-1]}" if lines else ""
            raise GoldensError(f"{source.path}{place}: {describe(error)}; mend the file") from None
        _modules[source] = module
    return _modules[source]


def function(source: Source, name: str) -> Operator:
    names = vars(load(source))
    if not callable(names.get(name)):
        defined = (key for key, value in names.items() if callable(value) and not key.startswith("__"))
        raise GoldensError(f"{source.path} has no function '{name}'; {suggest(name, defined)}")
    return names[name]


def kernel(given: Kernel) -> Operator:
    """Like a script, a kernel's file may import its neighbours."""
    if (folder := os.path.dirname(given.source.path)) not in sys.path:
        sys.path.insert(0, folder)
    return function(given.source, given.function)


def import_extension(name: str) -> None:
    """A module on the path or in the current folder, or a Python file."""
    folder = os.getcwd()
    if name.endswith(".py"):
        folder, name = os.path.split(os.path.abspath(name.removesuffix(".py")))
    sys.path.insert(0, folder)
    try:
        importlib.import_module(name)
    except Exception as error:
        raise GoldensError(f"--import {name} failed: {describe(error)}; install it, or put it on PYTHONPATH") from None
