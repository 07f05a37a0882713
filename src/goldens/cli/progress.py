"""Shows a command's progress on standard error: a bar on a terminal, and plain lines in a log."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from goldens.engine.progress import Progress
from goldens.report.table import printable

_LOG_SECONDS = 10.0
_MAX_MESSAGES = 50  # later messages are dropped, because the command's summary covers them


class _LogProgress(Progress):
    """Progress for a log. It prints the count and the time left at most every ten seconds, and at a stage's end."""

    def __init__(self) -> None:
        self._label, self._total, self._done, self._message_count = "", 0, 0, 0
        self._work = self._work_done = 0
        self._began = self._next_log_time = 0.0

    def begin(self, label: str, total: int, work: int | None = None) -> None:
        self._label, self._total, self._done = label, total, 0
        self._work, self._work_done, self._began = total if work is None else work, 0, time.monotonic()
        self._next_log_time = self._began + _LOG_SECONDS

    def advance(self, count: int = 1, work: int | None = None) -> None:
        self._done += count
        self._work_done += count if work is None else work
        self._show()

    def _show(self) -> None:
        if time.monotonic() >= self._next_log_time or self._done == self._total:
            self._next_log_time = time.monotonic() + _LOG_SECONDS
            self._write(", ".join(filter(None, [f"{self._label}: {self._done}/{self._total}", self._time_left()])))

    def _time_left(self) -> str:
        """Return a phrase such as "about 3 min left", from the stage's pace so far, or "" at its start or end."""
        if not 0 < self._work_done < self._work:
            return ""
        seconds = (time.monotonic() - self._began) * (self._work - self._work_done) / self._work_done
        if seconds < 90:
            return f"about {math.ceil(seconds)} s left"
        return f"about {seconds / 60:.0f} min left" if seconds < 90 * 60 else f"about {seconds / 3600:.1f} h left"

    def say(self, line: str) -> None:
        self._message_count += 1
        if self._message_count <= _MAX_MESSAGES:
            self._write(printable(line))

    def _write(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)


class _BarProgress(_LogProgress):
    """Progress for a terminal, drawn with ``bar``, a ``rich.progress.Progress``. Messages appear above the bar."""

    def __init__(self, bar: Any) -> None:
        super().__init__()
        self._bar, self._task = bar, bar.add_task("starting", total=None, left="")

    def begin(self, label: str, total: int, work: int | None = None) -> None:
        super().begin(label, total, work)
        self._bar.reset(self._task, description=label, total=total, left="")

    def _show(self) -> None:
        self._bar.update(self._task, completed=self._done, left=self._time_left())

    def _write(self, line: str) -> None:
        self._bar.console.print(line, markup=False, highlight=False, emoji=False)


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Give a ``Progress`` for the ``with`` block: a bar if standard error is a terminal, and otherwise plain lines."""
    if not sys.stderr.isatty():
        yield _LogProgress()
        return
    from rich import console, progress

    columns = ("{task.description}", progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
    screen, time_left = console.Console(stderr=True), "{task.fields[left]}"
    with progress.Progress(*columns, time_left, console=screen, transient=True, redirect_stdout=False) as bar:
        yield _BarProgress(bar)
