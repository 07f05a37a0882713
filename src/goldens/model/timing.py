"""How long a call takes, and when two such times differ by more than noise."""

import math

import msgspec

# Two runs of one kernel may differ by this much, though each is steady.
_LEAST_RATIO, _LEAST_MEAN_RATIO = 1.2, 1.4


class Timing(msgspec.Struct, frozen=True, gc=False):
    """In seconds."""

    median: float
    spread: float  # between the quartiles
    samples: int
    yardstick: float  # the median of fixed work that the host did between the samples

    def __str__(self) -> str:
        return f"{in_units(self.median)} (spread {in_units(self.spread)})"


def in_units(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"


def is_slower(one: Timing, other: Timing) -> bool:
    """Nothing says how much a kernel suffers from a busy host. So it must be slower whether fully or not at all."""
    if min(other.median, other.yardstick, one.yardstick) <= 0:
        return False
    plain = one.median / other.median
    at_one_pace = plain * other.yardstick / one.yardstick
    return (
        min(plain, at_one_pace) > _LEAST_RATIO
        and math.sqrt(plain * at_one_pace) > _LEAST_MEAN_RATIO
        and one.median - other.median > (one.spread + other.spread) / 2
    )
