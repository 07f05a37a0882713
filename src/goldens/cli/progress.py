"""Progress on standard error: a bar on a terminal, and plain lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from goldens.engine.progress import Progress
from goldens.report.table import printable

_LOG_SECONDS = 10.0
_MOST_LINES = 50  # the summary has the rest


class _Lines(Progress):
    def __init__(self) -> None:
        self._label, self._total, self._done, self._said = "", 0, 0, 0
        self._next = time.monotonic() + _LOG_SECONDS

    def begin(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, total, 0

    def advance(self, count: int = 1) -> None:
        self._done += count
        if time.monotonic() >= self._next or self._done == self._total:
            self._next = time.monotonic() + _LOG_SECONDS
            self._write(f"{self._label}: {self._done}/{self._total}")

    def say(self, line: str) -> None:
        self._said += 1
        if self._said <= _MOST_LINES:
            self._write(printable(line))

    def _write(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)


class _Bar(_Lines):
    def __init__(self, bar: Any) -> None:
        super().__init__()
        self._bar, self._task = bar, bar.add_task("starting", total=None)

    def begin(self, label: str, total: int) -> None:
        self._bar.reset(self._task, description=label, total=total)

    def advance(self, count: int = 1) -> None:
        self._bar.advance(self._task, count)

    def _write(self, line: str) -> None:
        self._bar.console.print(line, markup=False, highlight=False, emoji=False)


@contextmanager
def shown() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield _Lines()
        return
    from rich import console, progress

    columns = ("{task.description}", progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
    screen = console.Console(stderr=True)
    with progress.Progress(*columns, console=screen, transient=True, redirect_stdout=False) as bar:
        yield _Bar(bar)
