"""The import statement of the test code that ``goldens adopt`` runs. A module that cannot be imported gets a stub.

A plugin's tests import the plugin, and its ``conftest.py`` files import much more. Little of that works on a machine
with no NPU, and little of it is needed to see which op a test calls, and what it expects (see ``plugin_ops.py``).

*Test code* is the test file, a ``conftest.py``, and the helpers near the test file. Only its own import statements get
stubs, and no stub enters ``sys.modules``. So no library is made to believe that a missing package is installed.
"""

import builtins
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from goldens.errors import describe_exception
from goldens.execution.sources.adopt.plugin_ops import MissingValue, PluginFunctions
from goldens.execution.sources.adopt.source import is_caught
from goldens.execution.sources.adopt.watcher import Watcher
from goldens.model.collection import Stubbed

_NEVER_STUBBED = sys.stdlib_module_names | {"goldens", "numpy", "pytest", "_pytest", "torch", "torch_npu", "torchair"}
_TEST_FOLDERS = ("test", "tests")
_MAX_REASON_LENGTH = 160


class PluginImports:
    """Replaces the import statement for the test file ``path``. ``report`` is told of each stub."""

    def __init__(self, path: str, watcher: Watcher, report: Callable[[Stubbed], None]) -> None:
        self._path, self._watcher, self._report = Path(path), watcher, report
        self._test_root = next((folder for folder in self._path.parents if folder.name in _TEST_FOLDERS), None)
        self._functions = PluginFunctions(watcher, self._note_failure)
        self._original_import = builtins.__import__
        self._failures: dict[str, Exception] = {}  # by the name of the module
        self._plugins: set[str] = set()  # the top-level packages that have imported torch_npu or Triton

    def install(self) -> None:
        """Replace the import statement and ``pytest.importorskip``, for the rest of this process."""
        import_or_skip = pytest.importorskip

        def import_or_stub(modname: str, *args: Any, **kwargs: Any) -> Any:
            if modname.partition(".")[0] in _NEVER_STUBBED:
                return import_or_skip(modname, *args, **kwargs)
            return self._import_for_test(modname, ["__name__"], self._path)

        builtins.__import__ = self._import
        pytest.importorskip = import_or_stub

    def _is_test_code(self, file: Path) -> bool:
        is_near = file.parent == self._path.parent or self._test_root in file.parents
        is_library = "site-packages" in file.parts and "site-packages" not in self._path.parts
        return file.name == "conftest.py" or (is_near and not is_library)

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        """Do as ``builtins.__import__``. Treat an import by test code specially, unless it is of torch or the like."""
        importer = globals or {}
        package = str(importer.get("__name__")).partition(".")[0]
        if package not in _NEVER_STUBBED or package == "__main__":
            if name.startswith("torch_npu") or "triton" in name:
                self._plugins.add(package)
            module = importlib.util.resolve_name("." * level + name, importer.get("__package__"))
            file = Path(importer.get("__file__") or "")
            if module.partition(".")[0] not in _NEVER_STUBBED and self._is_test_code(file):
                return self._import_for_test(module, fromlist or (), file)
        return self._original_import(name, globals, locals, fromlist or (), level)

    def _import_for_test(self, name: str, members: Sequence[str], importer: Path) -> Any:
        """Return what ``__import__`` would return for the module ``name``, with a stub for each part that fails.

        ``members`` are the names after ``from name import``. The error is raised if the test code handles it itself.
        """
        parts = name.split(".")
        if not self._try_import(name, importer):
            loaded = next((count for count in range(len(parts)) if ".".join(parts[: count + 1]) not in sys.modules), 0)
            if members or not loaded:
                return MissingValue(self._watcher, name if members else parts[0])
            stub = MissingValue(self._watcher, ".".join(parts[: loaded + 1]))
            setattr(sys.modules[".".join(parts[:loaded])], parts[loaded], stub)
            return sys.modules[parts[0]]
        module = sys.modules[name]
        for member in members:
            is_absent = member != "*" and hasattr(module, "__path__") and not hasattr(module, member)
            if is_absent and not self._try_import(f"{name}.{member}", importer):
                setattr(module, member, MissingValue(self._watcher, f"{name}.{member}"))
        if parts[0] in self._plugins and not self._is_test_code(Path(getattr(module, "__file__", None) or "")):
            for owner in (module, *(getattr(module, member, None) for member in members)):
                if inspect.ismodule(owner) or inspect.isclass(owner):
                    self._functions.wrap_members(owner, parts[0])
            for member in members:
                if type(vars(module).get(member)).__module__.startswith("triton.runtime"):  # a kernel
                    setattr(module, member, MissingValue(self._watcher, f"{name}.{member}"))
        return self._original_import(name, fromlist=members)

    def _try_import(self, name: str, importer: Path) -> bool:
        """Import the module ``name``, and return whether that worked. Raise the error if the test code catches it."""
        if name not in self._failures:
            try:
                self._original_import(name)
                return True
            except Exception as error:
                self._failures[name] = error
        if is_caught(type(self._failures[name]), may_skip=False):
            raise self._failures[name]
        self._note_failure(name, self._failures[name], is_in_test_file=importer == self._path)
        return False

    def _note_failure(self, name: str, error: Exception, is_in_test_file: bool = False) -> None:
        """Report that the module or function ``name`` is replaced by a stub, because it raised ``error``."""
        if isinstance(error, ModuleNotFoundError):
            reason = f"{error}; install it"
        else:
            reason = " ".join(describe_exception(error, _MAX_REASON_LENGTH).split())
        self._report(Stubbed(name, reason, is_in_test_file))
