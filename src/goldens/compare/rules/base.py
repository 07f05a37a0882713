"""What every rule takes and gives, and the arithmetic of floating-point formats."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


class AbsentFact(Exception):
    """The golden lacks something that the rule needs."""


@dataclass
class Expected:
    name: str
    dtype: str
    values: Array
    rule: str
    params: Mapping[str, Any]
    facts: Mapping[str, Array]

    def fact(self, name: str) -> Array:
        if name not in self.facts:
            raise AbsentFact(name)
        return self.facts[name]

    def param(self, name: str) -> Any:
        if name not in self.params:
            raise AbsentFact(name)
        return self.params[name]


@dataclass(frozen=True)
class Leniency:
    """What a policy has opted into."""

    profiles: frozenset[str] = frozenset()
    tolerance: str = ""  # "allclose" or "assertRtolEqual", in place of the golden's rule
    rtol: float | None = None
    atol: float | None = None


@dataclass
class Finding:
    """Each element's share of its budget, flat. Above 1 is wrong."""

    scores: Array
    allowed: Callable[[int], str] = lambda index: "no difference"
    bias: float = 0.0  # signed; its size is a share of what is allowed, too
    problem: str = ""  # what is wrong, where "differs from the recording" would mislead

    @property
    def score(self) -> float:
        """Wrong elements come first, as they do in the failure's message."""
        worst = float(self.scores.max(initial=0.0))
        return worst if worst > 1 else max(worst, abs(self.bias))


class Format(NamedTuple):
    fraction_bits: int
    min_exponent: int
    largest: float

    @property
    def eps(self) -> float:
        return 2.0**-self.fraction_bits

    def ulp(self, magnitude: Array) -> Array:
        exponent = np.frexp(np.clip(magnitude, 2.0**self.min_exponent, self.largest))[1]
        return np.ldexp(1.0, exponent - 1 - self.fraction_bits)

    def round(self, values: Array) -> Array:
        spacing = self.ulp(np.abs(values))
        return np.rint(values / spacing) * spacing


_SINGLE = Format(23, -126, float(np.finfo(np.float32).max))
_DOUBLE = Format(52, -1022, float(np.finfo(np.float64).max))
FORMATS = {
    "float8_e4m3fn": Format(3, -6, 448.0),
    "float8_e4m3fnuz": Format(3, -7, 240.0),
    "float8_e5m2": Format(2, -14, 57344.0),
    "float8_e5m2fnuz": Format(2, -15, 57344.0),
    "float16": Format(10, -14, 65504.0),
    "bfloat16": Format(7, -126, 2.0**127 * (2 - 2**-7)),
    "float32": _SINGLE,
    "complex64": _SINGLE,
    "float64": _DOUBLE,
    "complex128": _DOUBLE,
}


def is_inexact(dtype: str) -> bool:
    return dtype in FORMATS


def widen(values: Array) -> Array:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64, copy=False)


def chunks(count: int, size: int = 1 << 16) -> Iterator[slice]:
    """Slices that keep float64 temporaries in the cache."""
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def as_scores(wrong: Array) -> Array:
    return np.where(wrong, np.float32(np.inf), np.float32(0)).reshape(-1)


def sides(expected: Expected, part: slice) -> tuple[Array, Array, Array] | None:
    """Near a discontinuity: the lowest and highest right value, and whether those between are right too."""
    if "low" not in expected.facts:
        return None
    low, high, between = (expected.fact(name).reshape(-1)[part] for name in ("low", "high", "between"))
    return low, high, between
