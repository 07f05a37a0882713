"""Loading one test file and running its tests, in the process that ``main.py`` forks for that file.

Each test runs under the ``Watcher``, which collects *candidates*: the calls that the test would have sent to the NPU.
After each test, the candidates are checked and written as cases. The tests come from ``discovery.py`` or from pytest.

``source.py`` recognizes this file by its name, as the outer end of a test's call stack.
"""

import os
import random
import signal
import sys
import types
import unittest
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import numpy as np
import pytest
import torch

from goldens.errors import GoldensError, describe_exception
from goldens.execution.base import host_memory, process_state
from goldens.execution.sources.adopt.checking import CandidateChecker
from goldens.execution.sources.adopt.discovery import FoundTest, style_of, unittest_tests
from goldens.execution.sources.adopt.frameworks import CHIPS_ATTRIBUTE, HIDDEN_ATTRIBUTE, PUT_OFF_ATTRIBUTE, Loaded
from goldens.execution.sources.adopt.inputs import FILL_BYTE
from goldens.execution.sources.adopt.plugin_imports import PluginImports
from goldens.execution.sources.adopt.pytest_session import PytestSession
from goldens.execution.sources.adopt.watcher import Watcher
from goldens.execution.sources.common.case_writer import CaseWriter
from goldens.model.collection import AdoptRequest, Collected, Ended, LeftOut, Running, Weakness

_TOP_LEVEL = "top level"  # used as a test's name for the code that runs while the file loads
_PUT_OFF_TAG = "put-off"  # the tag for a test that upstream (Ascend's own repository) skips for now
_MAX_REASON_LENGTH = 240


class _TimeIsUp(BaseException):
    """Raised in a test that passes the timeout. It is not an ``Exception``, so ``except Exception`` cannot catch it."""


class FileRun:
    """Runs the tests of file ``number`` of a request, and writes their cases and reports into that file's folder."""

    def __init__(self, request: AdoptRequest, number: int, watcher: Watcher) -> None:
        self._path, self._label = request.files[number]
        self._timeout, self._watcher = request.timeout, watcher
        self._limit, self._users_folder = request.limit, request.users_folder
        self._case_writer = CaseWriter(os.path.join(request.folder, str(number)))
        self._checker = CandidateChecker(
            request.suite, self._case_writer, lambda: self._case_writer.add(Running(self._test_name))
        )
        self._test_name = ""  # the name of the current test
        self._loading = ExitStack()  # watches the file while it loads

    def run(self) -> None:
        """Load the file and run each of its tests. An error in the file or in a test is reported, and not raised."""
        PluginImports(self._path, self._watcher, self._case_writer.add).install()
        try:
            with self._loading:
                self._loading.enter_context(self._watching(_TOP_LEVEL))
                style = style_of(self._path)
                if style.needs_pytest:
                    load = self._load_as_script if style.is_script else None
                    PytestSession(self._path, self._limit, self._run_tests, load).run(self._users_folder)
                else:
                    module = self._load_as_script()
                    getattr(module, "setUpModule", lambda: None)()
                    self._run_tests(list(unittest_tests(module)))
        except BaseException as error:
            kind, reason = self._explain(error)
            self._case_writer.add(Ended("cannot be loaded" if kind == "stops early" else kind, reason))

    def _load_as_script(self) -> types.ModuleType:
        """Execute the file as ``python FILE`` would, up to the call that would run its tests, and return its module.

        So the settings that the file makes just before ``run_tests()`` take effect.
        """
        module = types.ModuleType("__main__")
        module.__file__, sys.argv, sys.modules["__main__"] = self._path, [self._path], module
        sys.path.insert(0, os.path.dirname(self._path))
        with open(self._path, "rb") as file:
            code = compile(file.read(), self._path, "exec")
        with suppress(Loaded):
            exec(code, vars(module))
        return module

    def _run_tests(self, tests: Sequence[FoundTest]) -> None:
        """Run the ``tests`` of the file, which has loaded. If it has none, the calls that it made become its cases."""
        self._loading.close()
        is_script = self._watcher.candidate_log.has_computation and not tests
        self._case_writer.add(Collected([_TOP_LEVEL] if is_script else [test.name for test in tests]))
        if is_script:
            self._write_cases(_TOP_LEVEL, [])
        for test in tests:
            self._run_test(test)
        self._case_writer.add(Ended())

    @contextmanager
    def _watching(self, name: str) -> Iterator[None]:
        """Run the block as the test ``name``: under the watcher, with a timeout, and with seeds made from ``name``.

        Process-wide settings that the block changes are restored afterwards.
        """

        def time_is_up(*_: Any) -> NoReturn:
            raise _TimeIsUp

        self._test_name = name
        self._case_writer.add(Running(name))
        seed = zlib.crc32(name.encode())
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        self._watcher.begin()
        signal.signal(signal.SIGALRM, time_is_up)
        signal.setitimer(signal.ITIMER_REAL, self._timeout)
        try:
            with process_state.isolated_settings({}), host_memory.poisoned(FILL_BYTE), self._watcher:
                yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _run_test(self, test: FoundTest) -> None:
        """Run one test, and write its cases and weaknesses.

        If the test raises, the calls that it made before that are kept, unless it was skipped or too slow.
        """
        self._watcher.switches.soc = getattr(test.owner, CHIPS_ATTRIBUTE, ())
        try:
            with self._watching(test.name):
                if test.omitted:
                    self._case_writer.add(LeftOut("too many parameter sets", "", "", test.omitted))
                test.call()
        except BaseException as error:
            kind, reason = self._explain(error)
            self._case_writer.add(LeftOut(kind, "", "", reason))
            self._watcher.candidate_log.has_stopped_early = True
            if kind in ("too slow", "skipped"):
                return  # the cases of a slow test would differ from run to run
        marked = (getattr(marked, PUT_OFF_ATTRIBUTE, "") for marked in (test.function, test.owner))
        put_off_reason = next(filter(None, marked), test.put_off_reason)
        if self._write_cases(test.name, [_PUT_OFF_TAG] if put_off_reason else []):
            if vars(test.owner or object).get(HIDDEN_ATTRIBUTE):
                self._case_writer.add(Weakness("upstream never collects it", "SupportedDevices on its class hides it"))
            if put_off_reason:
                self._case_writer.add(Weakness("upstream skips it for now", put_off_reason))

    def _write_cases(self, name: str, tags: list[str]) -> int:
        """End the test ``name``, and write its cases with these ``tags``. Return how many cases were written."""
        self._case_writer.add(Running(name))
        candidate_log = self._watcher.end()
        for left_out in candidate_log.left_out:
            self._case_writer.add(left_out)
        count = self._checker.write_cases(candidate_log, f"{self._label}::{name}", tags)
        if candidate_log.has_drawn and not candidate_log.has_computation and not count:
            self._case_writer.add(LeftOut("random", "", "", "it only draws random numbers on the NPU"))
        return count

    def _explain(self, error: BaseException) -> tuple[str, str]:
        """Return why ``error`` ended a test: a short kind, by which the summary groups tests, and a one-line reason."""
        if isinstance(error, _TimeIsUp):
            return "too slow", f"it ran for over {self._timeout:g} s; raise --timeout"
        if isinstance(error, (unittest.SkipTest, pytest.skip.Exception, pytest.xfail.Exception)):
            return "skipped", f"the file skips it: {error}"
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            return "too large", "it asks for more memory than its share; lower -j"
        places = [(entry.tb_frame.f_code.co_filename, entry.tb_lineno) for entry in _traceback_entries(error)]
        locations = [f"{file}, line {line}: " for file, line in places if os.path.basename(file) == "conftest.py"]
        locations += [f"line {line}: " for file, line in places if file == self._path]
        text = str(error) if isinstance(error, GoldensError) else describe_exception(error, _MAX_REASON_LENGTH)
        remedy = "; install it" * isinstance(error, ModuleNotFoundError)
        location = locations[-1] if locations else ""
        return getattr(error, "kind", "stops early"), location + " ".join(text.split()) + remedy


def _traceback_entries(error: BaseException) -> Iterator[types.TracebackType]:
    """Yield the entries of the traceback of ``error``, from the outermost to the innermost."""
    entry = error.__traceback__
    while entry:
        yield entry
        entry = entry.tb_next
