"""Load the user's Python code, and wrap its functions as ops under test.

There are three kinds of user code. A *suite* is a Python file of cases, which may have helper modules. A *kernel* is a
function that replaces an op (``--impl``). An *extension* is a module that is imported first (``--import``), for example
to register custom ops. Suites and kernels reach a worker as text, in a ``Source``.

Code may change process-wide settings, such as autocast, while it loads. Those changes are undone after loading, and
saved in the ``OpUnderTest``, which applies them again for each call.
"""

import importlib
import importlib.abc
import importlib.util
import itertools
import linecache
import os
import random
import sys
import traceback
import types
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

import numpy as np
import torch

from goldens.errors import GoldensError, describe_exception, suggestion_for
from goldens.execution.base import operators, process_state
from goldens.execution.calling.calls import OpUnderTest
from goldens.model.tasks import Kernel, Source

_name_suffixes = itertools.count(2)  # for extension files whose module name is already in use
_modules: dict[Source, types.ModuleType] = {}
# The settings that a suite or kernel file changed while loading apply to its own calls only. Those that an extension
# changed apply to all calls.
_file_settings: dict[Source, process_state.Changes] = {}
_extension_settings: dict[str, Any] = {}


class _HelperImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook that loads a suite's helper modules from their text. ``sources`` has them by module name."""

    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self.sources else None

    def exec_module(self, module: types.ModuleType) -> None:
        _execute(self.sources[module.__name__], module)


class _AmbiguityGuard(importlib.abc.MetaPathFinder):
    """An import hook that raises ``ImportError`` for a top-level module that exists in more than one given folder.

    A process has one module of each name. So two kernels that each have a utils.py would both get the first of them.
    """

    def __init__(self, folders: set[str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        specs = [] if path else [PathFinder.find_spec(name, [folder]) for folder in self._folders]
        if len(files := sorted(str(spec.origin) for spec in specs if spec and spec.origin)) > 1:
            raise ImportError(f"{' and '.join(files)} are both '{name}'; rename one, or replay their kernels apart")


_helper_importer = _HelperImporter()


def reject_ambiguous_imports(folders: list[str]) -> None:
    """Make it an ``ImportError`` to import a module name that exists in more than one of the user's ``folders``."""
    if len(distinct := set(map(os.path.realpath, folders))) > 1:
        sys.meta_path.insert(0, _AmbiguityGuard(distinct))


def _execute(source: Source, module: types.ModuleType) -> None:
    """Run the text of ``source`` as the body of ``module``, and make that text available to tracebacks."""
    module.__file__ = source.path
    linecache.cache[source.path] = (len(source.text), None, source.text.splitlines(True), source.path)
    exec(compile(source.text, source.path, "exec"), vars(module))


def load_source(source: Source) -> types.ModuleType:
    """Run the text of ``source`` as a new module, and return the module. Each source is run only once.

    The text may come from a bundle or another machine, so its path is only a label and is not read.

    Raises:
        GoldensError: If the code raises or exits. The message names the file and the line.
    """
    if source not in _modules:
        stem = "".join(filter(str.isalnum, Path(source.path).stem))
        module = types.ModuleType(f"goldens_user_{len(_modules)}_{stem}")
        sys.modules[module.__name__] = module
        if source.helpers and _helper_importer not in sys.meta_path:
            sys.meta_path.append(_helper_importer)
        for name, text in source.helpers:
            _helper_importer.sources[name] = Source(str(Path(source.path).with_name(f"{name}.py")), text)
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "loader", None) is _helper_importer:
                # Run it again, so that its random values do not depend on which suite was loaded first.
                del sys.modules[name]
        # Seed the generators, so that a module-level layer or torch.randn is the same wherever the file is loaded.
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        try:
            with process_state.isolated_settings(_extension_settings) as _file_settings[source]:
                _execute(source, module)
        except (Exception, SystemExit) as error:
            lines = [
                frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source.path
            ]
            location = f", line {lines[-1]}" if lines else ""
            raise GoldensError(f"{source.path}{location}: {describe_exception(error)}; fix the file") from None
        _modules[source] = module
    return _modules[source]


def load_operator(name: str) -> OpUnderTest:
    """Return the op under test for the operator ``name``, such as "torch.sum", or raise ``UnknownOperator``."""
    return as_op_under_test(operators.resolve(name))


def as_op_under_test(op: operators.Operator) -> OpUnderTest:
    """Wrap the operator ``op``, which is not user code, so that it runs with the settings that extensions changed."""
    return OpUnderTest(op, _extension_settings)


def with_kernels(program: operators.Operator, kernels: list[OpUnderTest]) -> OpUnderTest:
    """Wrap the function ``program``, which calls the user's ``kernels``, so that it runs with their files' settings."""
    settings = dict(_extension_settings)
    for kernel in kernels:
        settings |= kernel.settings
    return OpUnderTest(program, settings, is_user_code=bool(kernels))


def load_function(source: Source, name: str) -> OpUnderTest:
    """Load ``source``, and return its function ``name`` as an op under test. Raise ``GoldensError`` if it has none."""
    names = vars(load_source(source))
    if not callable(names.get(name)):
        defined = (key for key, value in names.items() if callable(value) and not key.startswith("__"))
        raise GoldensError(f"{source.path} has no function '{name}'; {suggestion_for(name, defined)}")
    return OpUnderTest(names[name], _file_settings[source], is_user_code=True)


def load_kernel(kernel: Kernel) -> OpUnderTest:
    """Load a kernel's file, and return its function as an op under test.

    The file's folder is added to ``sys.path``, so that the file can import the modules beside it, as a script can.
    """
    if (folder := os.path.dirname(kernel.source.path)) not in sys.path:
        sys.path.insert(0, folder)
    return load_function(kernel.source, kernel.function)


def locate_extension(name: str) -> tuple[str, str]:
    """Return the folder to search first and the module name, given a module's name or a Python file's path."""
    return os.path.split(os.path.abspath(name.removesuffix(".py"))) if name.endswith(".py") else (os.getcwd(), name)


def import_extension(extension: str) -> None:
    """Import ``extension``, a module name or the path of a Python file. Raise ``GoldensError`` if that fails.

    The settings that it changes while loading will apply to every op under test.
    """
    folder, name = locate_extension(extension)
    sys.path.insert(0, folder)
    try:
        with process_state.isolated_settings(_extension_settings) as settings:
            _import_module_or_file(name, Path(folder, f"{name}.py"), must_be_file=extension.endswith(".py"))
    except (Exception, SystemExit) as error:
        raise GoldensError(
            f"--import {name} failed: {describe_exception(error)}; install it, or put it on PYTHONPATH"
        ) from None
    _extension_settings.clear()
    # Calls also run in the current folder, because the extension may use relative paths.
    _extension_settings.update({process_state.CURRENT_FOLDER: os.getcwd()} | settings)


def _import_module_or_file(name: str, file: Path, must_be_file: bool) -> None:
    """Run ``file`` as a module, or import ``name`` normally if there is no such file and ``must_be_file`` is false.

    The file runs even if another module already has its name. It then gets the name with a number added.
    """
    if not must_be_file and not file.is_file():
        if importlib.import_module(name).__dict__.get("__file__") is None:
            raise ImportError(f"'{name}' has no code of its own, so name a module in it")
        return
    if (loaded_file := getattr(sys.modules.get(name), "__file__", None)) and file.samefile(loaded_file):
        return
    is_name_free = name not in sys.modules and name not in sys.stdlib_module_names
    spec = importlib.util.spec_from_file_location(name if is_name_free else f"{name}_{next(_name_suffixes)}", file)
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
