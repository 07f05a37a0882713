"""How long a call takes, and when two such times differ by more than noise."""

import msgspec

_LEAST_RATIO = 1.3  # two runs of one kernel may differ by this much, though each is steady
_SPREADS = 1.0


class Timing(msgspec.Struct, frozen=True, gc=False):
    """In seconds."""

    median: float
    spread: float  # between the quartiles
    calls: int
    yardstick: float  # the median of fixed work that the host did between the calls

    def __str__(self) -> str:
        return f"{in_units(self.median)} (spread {in_units(self.spread)})"


def in_units(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"


def is_slower(one: Timing, other: Timing) -> bool:
    """By more than a busier host, the spread of both, and what runs differ by anyway can explain."""
    busier = max(1.0, one.yardstick / other.yardstick) if other.yardstick else 1.0
    expected = other.median * busier
    noise = _SPREADS * (one.spread + other.spread) / 2
    return one.median > _LEAST_RATIO * expected and one.median > expected + noise
