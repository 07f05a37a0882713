"""A worker's own output. Its parent points both streams at a file, where native libraries' notices land too."""

import os

_STDERR = 2
_MOST_BYTES = 1 << 20


class OutputLog:
    def __init__(self) -> None:
        self._start = 0

    def mark(self) -> None:
        self._start = os.lseek(_STDERR, 0, os.SEEK_END)

    def since_mark(self) -> str:
        size = os.lseek(_STDERR, 0, os.SEEK_END) - self._start
        return os.pread(_STDERR, min(size, _MOST_BYTES), self._start).decode(errors="replace") if size else ""
