"""Letting pytest collect and run the tests of one file, with its fixtures, parameters, marks and ``conftest.py`` files.

``running.py`` starts the session. It gets each test as a function to call, so that it can watch the test.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
from pytest import main as run_pytest  # taken now, because ``frameworks.py`` replaces ``pytest.main``

from goldens.errors import GoldensError
from goldens.execution.sources.adopt.discovery import FoundTest, skip_if_marked
from goldens.execution.sources.adopt.expressions import NpuOnlyValue
from goldens.execution.sources.adopt.frameworks import is_temporary_skip
from goldens.execution.sources.adopt.parameter_sets import choose_parameter_sets

# A project's own options may start other processes, write files, or need plugins. So they are replaced.
_SETTINGS = "addopts= required_plugins= log_file= strict=false strict_config=false strict_markers=false"
_OPTIONS = [
    *(f"--override-ini={setting}" for setting in _SETTINGS.split()),
    *(f"-pno:{plugin}" for plugin in ("cacheprovider", "faulthandler", "stepwise", "warnings")),
    *("--assert=plain", "--capture=no", "--tb=no", "--quiet"),
]


class PytestSession:
    """A pytest plugin that passes the tests of the file ``path`` to ``run_tests``, in place of running them.

    At most ``limit`` parameter sets of each test are passed. ``load`` returns the file's module, if pytest should not
    import the file itself.
    """

    def __init__(
        self,
        path: str,
        limit: int,
        run_tests: Callable[[list[FoundTest]], None],
        load: Callable[[], ModuleType] | None,
    ) -> None:
        self._path, self._limit, self._run_tests, self._load = path, limit, run_tests, load
        self._scratch = os.getcwd()
        self._errors: list[BaseException] = []  # of the collection, and later of the current test
        self._has_run = False

    def run(self, users_folder: str) -> None:
        """Run the session. Raise what stopped the collection, if something did.

        pytest looks for its settings and for ``conftest.py`` files as if it had been started in ``users_folder``.
        """
        os.environ.update(PYTEST_ADDOPTS="", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
        os.chdir(users_folder)
        status = run_pytest([self._path, *_OPTIONS, f"--basetemp={self._scratch}/pytest"], [self])
        if not self._has_run:
            raise self._errors[0] if self._errors else GoldensError(f"pytest ended with status {int(status)}")

    def _note(self, error: BaseException) -> None:
        """Remember ``error``, or the exception that it stands for if it is one of pytest's wrappers."""
        if isinstance(error, pytest.FixtureLookupError):
            error = GoldensError(f"there is no fixture '{error.argname}'; name its pytest plugin in PYTEST_PLUGINS")
        elif type(error).__module__.startswith("_pytest") and isinstance(error, Exception):
            error = error.__cause__ or error
        self._errors.append(error)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_parse(self) -> Generator[None, Any, None]:
        if failure := (yield).excinfo:
            self._note(failure[1])

    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, Any, None]:
        """Return to the empty folder before any of the user's code runs, and make the project's packages importable."""
        os.chdir(self._scratch)
        sys.path.append(str(early_config.rootpath))
        if failure := (yield).excinfo:
            self._note(failure[1])

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._note(excinfo.value)

    def pytest_exception_interact(self, call: pytest.CallInfo[Any]) -> None:
        if call.when == "collect" and call.excinfo:
            self._note(call.excinfo.value)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped and isinstance(report.longrepr, tuple):
            self._note(pytest.skip.Exception(report.longrepr[2].removeprefix("Skipped: ")))

    def pytest_pycollect_makemodule(self, module_path: Path, parent: pytest.Collector) -> pytest.Module | None:
        if not self._load or not module_path.samefile(self._path):
            return None
        collector = pytest.Module.from_parent(parent, path=module_path)
        collector.obj = self._load()
        return collector

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if not self._errors:
            self._has_run = True
            self._run_tests(list(self._tests_of(session)))
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Function) -> None:
        skip_if_marked(item.cls, item.function)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        yield
        if call.excinfo and call.when != "teardown":
            self._note(call.excinfo.value)

    def _tests_of(self, session: pytest.Session) -> Iterator[FoundTest]:
        """Yield the tests to run. The first parameter set of a test says how many of its sets are left out."""
        by_name: dict[str, list[pytest.Function]] = defaultdict(list)
        for item in session.items:
            # A file may import a helper of the stub torch_npu that is named like a test.
            if isinstance(item, pytest.Function) and not str(item.function.__module__).startswith("goldens."):
                classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
                by_name["::".join([*classes, item.originalname])].append(item)
        chosen: list[tuple[str, pytest.Function, str]] = []
        for name in sorted(by_name) if self._load else by_name:  # a script's own runner sorts its tests
            items = by_name[name]
            if not hasattr(items[0], "callspec"):
                chosen.append((name, items[0], ""))
                continue
            sets = choose_parameter_sets(items, self._limit)
            omitted = f"{len(items) - len(sets):,} of the {len(items):,} parameter sets of {name}; raise --limit"
            for position, (number, item) in enumerate(sets.items()):
                chosen.append((f"{name}[{number}]", item, omitted * (position == 0 and len(sets) < len(items))))
        put_off_reasons = [_put_off_reason(item) for _, item, _ in chosen]
        for node in {node for _, item, _ in chosen for node in item.listchain()}:
            node.own_markers = list(filter(None, map(_mark_to_apply, node.own_markers)))
        following = [*(item for _, item, _ in chosen[1:]), None]
        for (name, item, omitted), next_item, reason in zip(chosen, following, put_off_reasons):
            yield FoundTest(name, item.cls, item.function, partial(self._call, item, next_item), reason, omitted)

    def _call(self, item: pytest.Item, next_item: pytest.Item | None) -> None:
        """Run ``item`` with its fixtures, and raise what ended it. The fixtures that ``next_item`` shares are kept."""
        self._errors.clear()
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=next_item)
        if self._errors:
            raise self._errors[0]


def _reason_of(skip: pytest.Mark) -> Any:
    return skip.kwargs.get("reason", skip.args[0] if skip.args else "")


def _put_off_reason(item: pytest.Item) -> str:
    """Return the reason of a temporary ``skip`` mark on ``item``, or an empty string if it has none."""
    return next(filter(is_temporary_skip, map(_reason_of, item.iter_markers("skip"))), "")


def _mark_to_apply(mark: pytest.Mark) -> pytest.Mark | None:
    """Return the mark that pytest should see in place of ``mark``, or None if the mark should have no effect.

    A temporary skip has no effect. Nor has a condition that only an NPU could answer. An expected failure is a skip,
    because its comparison is known not to hold.
    """
    if mark.name == "skip" and is_temporary_skip(_reason_of(mark)):
        return None
    if mark.name not in ("skipif", "xfail"):
        return mark
    conditions = [mark.kwargs["condition"]] if "condition" in mark.kwargs else mark.args
    if any(isinstance(condition, NpuOnlyValue) for condition in conditions):
        return None
    return mark if mark.name == "skipif" else pytest.mark.skipif(*conditions, reason="it is expected to fail").mark
