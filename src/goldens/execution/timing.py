"""Timing a call that has passed."""

import time
from collections.abc import Callable

import numpy as np

from goldens.model.timing import Timing

_WARM_UP_CALLS, _WARM_UP_SECONDS = 2, 0.005
_FEWEST_CALLS, _LEAST_SECONDS = 15, 0.1
_FEWEST_SLOW_CALLS, _MOST_SECONDS = 5, 2.0
_YARDSTICK = np.linspace(1, 2, 4096)


class Stopwatch:
    """Adds up the time inside it, with the device idle at each start and stop."""

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self._synchronize = synchronize
        self.seconds = 0.0

    def __enter__(self) -> None:
        self._synchronize()
        self._started = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self._synchronize()
        self.seconds += time.perf_counter() - self._started


def measure(call: Callable[[Stopwatch], object], synchronize: Callable[[], None]) -> Timing:
    """`call` makes one call, and runs the stopwatch while the kernel works."""

    def timed() -> float:
        stopwatch = Stopwatch(synchronize)
        call(stopwatch)
        return stopwatch.seconds

    started, warm_calls = time.perf_counter(), 0
    while warm_calls < _WARM_UP_CALLS or time.perf_counter() - started < _WARM_UP_SECONDS:
        timed()
        warm_calls += 1
    times: list[float] = []
    paces: list[float] = []
    started = time.perf_counter()
    while not _are_enough(len(times), time.perf_counter() - started):
        times.append(timed())
        paces.append(_time_yardstick())
    low, median, high = np.quantile(times, [0.25, 0.5, 0.75])
    return Timing(_rounded(median), _rounded(high - low), len(times), _rounded(np.median(paces)))


def _are_enough(calls: int, seconds: float) -> bool:
    if seconds >= _MOST_SECONDS:
        return calls >= _FEWEST_SLOW_CALLS
    return calls >= _FEWEST_CALLS and seconds >= _LEAST_SECONDS


def _time_yardstick() -> float:
    """Fixed work between the calls, which shows how fast the host is just now. The first pass warms its caches."""
    for _ in range(2):
        started = time.perf_counter()
        for _ in range(8):
            _YARDSTICK.sum()
    return time.perf_counter() - started


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.4g}")
