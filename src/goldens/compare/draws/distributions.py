"""The distributions of torch's random ops: which values a draw may have, and how likely each is.

Each distribution turns its draws into numbers that are independent and uniform between 0 and 1 if the kernel is
correct. This is the probability integral transform. A whole number gets a random place within its own step of the
distribution function, and draws without replacement are conditioned on the earlier ones (Rosenblatt, "Remarks on a
Multivariate Transformation", 1952). So one set of tests serves every distribution.

A correct kernel rounds, and has a limited number of random bits. ``slack`` is how far that may move the distribution
function. ``draws`` has one row for each call, and a parameter is a number or has one value for each column.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from goldens.arrays.content import Array
from goldens.compare.draws import special
from goldens.compare.rules.formats import FORMATS, SINGLE, chunks

_MIN_SLACK = 2.0**-16  # 16 random bits for a draw are enough. In half precision, the bits of the dtype are.
_ROUNDINGS = 1.5  # in eps: a draw may be rounded three times
_MAX_SIGMAS, _MAX_EXPONENTIAL = 15, 104  # what the smallest float32 gives as a uniform number
_BINS = 1 << 14  # continuous draws count as equal if their uniform numbers share one of these bins


class Transformed(NamedTuple):
    """Draws in the form that the tests need. Each array has the shape of the draws."""

    uniform: Array
    symbols: Array  # int64: equal for draws that count as equal
    chance: Array  # the probability of that symbol, before the slack


class Distribution:
    """The base class. A subclass sets the attributes in ``prepare``, each as a number or as one value for each draw.

    Attributes:
        low: The smallest correct value.
        high: The largest correct value.
        slack: How far a correct kernel's distribution function may be from the true one.
        peak: The probability of the most likely value.
        density: The largest probability density, or 0 for whole numbers.
        typical: A magnitude that most draws stay below.
    """

    low: Any
    high: Any
    peak: Any = 0.0
    density: Any = 0.0
    typical: Any = 1.0
    problem = "are outside the range of the distribution"  # completes "N of M elements ..."

    def __init__(self, first: Any, second: Any, dtype: str, coarsest: str, shape: tuple[int, ...]) -> None:
        """Describe draws of ``shape`` and ``dtype``. ``coarsest`` is the least precise dtype that the op works with."""
        self.first, self.second, self.dtype, self.shape = first, second, dtype, shape
        self.format = FORMATS.get(coarsest, SINGLE)
        self.eps = max(self.format.eps, SINGLE.eps)  # a compiler may draw float64 values in float32
        self.tiny = smallest_kept(coarsest)
        self.slack: Any = max(_MIN_SLACK, self.eps / 2)
        with np.errstate(all="ignore"):
            self.prepare()

    def prepare(self) -> None:
        """Set the attributes from the parameters ``first`` and ``second``."""
        raise NotImplementedError

    def impossible(self, draws: Array) -> Array:
        """Return a mask of the ``draws`` that no correct kernel makes."""
        return ~((draws >= self.low) & (draws <= self.high))

    def transform(self, draws: Array, noise: np.random.Generator) -> Transformed:
        """Return the uniform numbers of ``draws``, none of which is impossible. ``noise`` places whole numbers."""
        raise NotImplementedError

    def other_transforms(self, draws: Array, noise: np.random.Generator) -> Iterator[tuple[str, Array]]:
        """Yield uniform numbers that show a fault which those of ``transform`` hide, each after that fault's name."""
        yield from ()

    def orders(self) -> dict[str, Array]:
        """Return the order of the draws by each parameter that varies. Errors for small and large ones may cancel."""
        parameters = {"first": self.first, "second": self.second}
        return {name: np.argsort(values, kind="stable") for name, values in parameters.items() if np.ndim(values)}

    def _allow_for_rounding(self, spread: Any) -> None:
        """Widen the range for rounding and overflow, and add the slack of an error of ``spread`` times eps."""
        low = self.low - 2 * _ROUNDINGS * self.eps * np.abs(self.low) - self.tiny * (self.low != 0)
        high = self.high + 2 * _ROUNDINGS * self.eps * np.abs(self.high) + self.tiny * (self.high != 0)
        self.low = np.where(low < -self.format.largest, -np.inf, low)
        self.high = np.where(high > self.format.largest, np.inf, high)
        self.slack = self.slack + _ROUNDINGS * self.eps * spread


def smallest_kept(dtype: str) -> float:
    """Return the magnitude below which a kernel may give zero in ``dtype``. Only float16 must keep its subnormals."""
    form = FORMATS.get(dtype, SINGLE)
    return 2.0**form.min_exponent * (form.eps if dtype == "float16" else 1)


class _Continuous(Distribution):
    """A distribution with a density."""

    def cdf(self, x: Array, first: Any, second: Any) -> Array:
        """Return the distribution function at ``x`` for these parameters."""
        raise NotImplementedError

    def transform(self, draws: Array, noise: np.random.Generator) -> Transformed:
        uniform = np.empty(draws.shape, np.float32)
        for part in chunks(draws.shape[1]):
            first, second = (value[part] if np.ndim(value) else value for value in (self.first, self.second))
            uniform[:, part] = self.cdf(draws[:, part], first, second)
        uniform[np.isnan(uniform)] = 0.5  # a draw with a scale of zero, which is not tested
        return Transformed(uniform, (uniform * _BINS).astype(np.int64), np.full((1, 1), 1 / _BINS))

    def _allow_for_rounding(self, spread: Any) -> None:
        """Also add the slack for the values that underflow or overflow."""
        super()._allow_for_rounding(spread)
        limits = np.array([[-self.format.largest], [-self.tiny], [self.tiny], [self.format.largest]])
        below = self.cdf(limits, self.first, self.second)
        self.slack = np.nan_to_num(self.slack + below[0] + (below[2] - below[1]) + (1 - below[3]), nan=np.inf)


class _ClosedUniform(_Continuous):
    """Uniform from ``first`` to ``second``, both of which rounding may reach."""

    def prepare(self) -> None:
        first, second = self.first, self.second
        self.typical, self.density, self.peak = max(abs(first), abs(second)), 1 / (second - first), first == second
        self.low, self.high = first, second
        self._allow_for_rounding(self.typical * self.density)
        self.low, self.high = min(first, self.format.round(first)), max(second, self.format.round(second))

    def cdf(self, x: Array, first: Any, second: Any) -> Array:
        return np.clip((x - first) / (second - first), 0, 1)


class _Uniform(_ClosedUniform):
    """Uniform from ``first`` up to ``second``, which is excluded.

    In half precision that is exact, since a kernel that merely rounds gives ``second`` often. In float32, it does so
    once in 2²⁵ draws, and that is allowed.
    """

    def prepare(self) -> None:
        super().prepare()
        if self.format.is_half:
            self.high = max(np.nextafter(self.second, -np.inf), self.format.round(self.first))


class _Normal(_Continuous):
    """Normal with the mean ``first`` and the standard deviation ``second``."""

    def prepare(self) -> None:
        mean, deviation = self.first, self.second
        self.low, self.high = mean - _MAX_SIGMAS * deviation, mean + _MAX_SIGMAS * deviation
        self.typical, self.density, self.peak = np.abs(mean) + 2 * deviation, 0.4 / deviation, deviation == 0
        self._allow_for_rounding(np.abs(mean) * self.density + 0.25)

    def cdf(self, x: Array, first: Any, second: Any) -> Array:
        return special.normal_cdf((x - first) / second)


class _LogNormal(_Continuous):
    """The exponential of a normal draw with the mean ``first`` and the standard deviation ``second``."""

    def prepare(self) -> None:
        mean, deviation = self.first, self.second
        self.low, self.high = 0.0, np.exp(mean + _MAX_SIGMAS * deviation + self.eps * (abs(mean) + 1))
        self._allow_for_rounding(0.4 * (abs(mean) + 1) / deviation + 0.25)

    def cdf(self, x: Array, first: Any, second: Any) -> Array:
        return special.normal_cdf((np.log(np.maximum(x, 0)) - first) / second)


class _Exponential(_Continuous):
    """Exponential with the rate ``first``."""

    def prepare(self) -> None:
        self.low, self.high, self.typical, self.density = 0.0, _MAX_EXPONENTIAL / self.first, 1 / self.first, self.first
        self._allow_for_rounding(0.4)

    def cdf(self, x: Array, first: Any, second: Any) -> Array:
        return -np.expm1(-first * np.maximum(x, 0))


class _Cauchy(_Continuous):
    """Cauchy with the median ``first`` and the scale ``second``."""

    def prepare(self) -> None:
        # The tangent of the float64 nearest to π/2 is 1.6e16.
        self.low, self.high = self.first - 2e16 * self.second, self.first + 2e16 * self.second
        self._allow_for_rounding(abs(self.first) / (math.pi * self.second) + 0.5)

    def cdf(self, x: Array, first: Any, second: Any) -> Array:
        return 0.5 + np.arctan((x - first) / second) / math.pi


class _Gamma(_Continuous):
    """Gamma with the shape ``first`` and the scale 1."""

    def prepare(self) -> None:
        self.low, self.high = 0.0, self.first + _MAX_SIGMAS * np.sqrt(self.first) + _MAX_EXPONENTIAL
        self.slack += special.GAMMA_ERROR
        self._allow_for_rounding(0.4 * np.sqrt(self.first) + 0.4)

    def cdf(self, x: Array, first: Any, second: Any) -> Array:
        return special.gamma_cdf(first, np.maximum(x, 0))


class _Discrete(Distribution):
    """A distribution of whole numbers."""

    problem = "are not among the whole numbers that the distribution has"

    def steps(self, draws: Array) -> tuple[Array, Array]:
        """Return for each draw the probability of a smaller value, and that of its own value."""
        raise NotImplementedError

    def impossible(self, draws: Array) -> Array:
        outside = super().impossible(draws)
        return outside | (draws != np.floor(draws)) if draws.dtype.kind == "f" else outside

    def transform(self, draws: Array, noise: np.random.Generator) -> Transformed:
        below, chance = self.steps(draws)
        uniform = np.nan_to_num(below + chance * noise.random(draws.shape, np.float32), copy=False)
        return Transformed(uniform.astype(np.float32), draws.astype(np.int64), chance)

    def _allow_for_rounding(self, spread: Any) -> None:
        """Allow only where the range has whole numbers that the dtype cannot hold."""
        is_rounded = (self.dtype in FORMATS) & (self.high > 2 / self.format.eps)
        low, high = self.low, self.high
        super()._allow_for_rounding(spread * is_rounded)
        self.low, self.high = np.where(is_rounded, self.low, low), np.where(is_rounded, self.high, high)


class _Bernoulli(_Discrete):
    """1 with the probability ``first``, and otherwise 0."""

    def prepare(self) -> None:
        self.low, self.high = 1.0 * (self.first >= 1), 1.0 * (self.first > 0)
        self.peak = np.maximum(self.first, 1 - self.first)

    def steps(self, draws: Array) -> tuple[Array, Array]:
        return draws * (1 - self.first), np.where(draws, self.first, 1 - self.first)


class _Integers(_Discrete):
    """Each whole number from ``first`` to ``second``, both included, is equally likely."""

    def prepare(self) -> None:
        self.low, self.high, self._count = self.first, self.second, self.second - self.first + 1
        self.peak, largest = 1 / self._count, float(max(abs(self.first), abs(self.second)))
        # torch takes a random word modulo the count, which favours the smaller values a little.
        words = 2**32 if self._count < 2**28 else 2**64
        self.slack += words % self._count * (-words % self._count) / (self._count * words)
        self._is_rounded = self.dtype in FORMATS and largest > 2 / self.format.eps
        if self._is_rounded:
            low, high = self.format.round(np.array([self.low, self.high], np.float64))
            self.low, self.high = min(low, self.low), max(high, self.high)
            self.slack += 2 * self.format.eps * largest / self._count

    def steps(self, draws: Array) -> tuple[Array, Array]:
        above_first = draws - float(self.first) if self._is_rounded else self._above_first(draws)
        return above_first / float(self._count), np.full((1, 1), self.peak)

    def other_transforms(self, draws: Array, noise: np.random.Generator) -> Iterator[tuple[str, Array]]:
        if self._count >= 2**24 and not self._is_rounded:
            lowest_byte = self._above_first(draws) & np.uint64(255)
            yield "the lowest 8 bits are not random", (lowest_byte + noise.random(draws.shape)) / 256

    def _above_first(self, draws: Array) -> Array:
        return (draws.astype(np.int64) - np.int64(self.first)).view(np.uint64)  # the difference may wrap around


class _Geometric(_Discrete):
    """The number of trials up to the first success, which has the probability ``first``."""

    def prepare(self) -> None:
        self._rate = -np.log1p(-self.first)
        self.low, self.high, self.peak = 1.0, np.ceil(_MAX_EXPONENTIAL / self._rate) + 1, self.first
        self._allow_for_rounding(0.4)
        largest = self.format.largest if self.dtype in FORMATS else np.iinfo(self.dtype).max
        overflows = np.exp(-self._rate * float(largest))
        self.slack = self.slack + overflows
        if self.dtype not in FORMATS and overflows > 1e-18:  # an integer that overflows may become anything
            self.low = -np.inf

    def steps(self, draws: Array) -> tuple[Array, Array]:
        not_yet = np.exp(-self._rate * np.maximum(draws - 1.0, 0))
        return 1 - not_yet, not_yet * self.first


class _Poisson(_Discrete):
    """Poisson with the rate ``first``."""

    def prepare(self) -> None:
        rate, deviation = self.first, np.sqrt(self.first)
        self.low = np.maximum(np.floor(rate - _MAX_SIGMAS * deviation), 0)
        self.high, self.peak = (rate > 0) * np.ceil(rate + _MAX_SIGMAS * deviation + 40), np.exp(-rate)
        # For a large rate, kernels use normal approximations, whose error is about 0.07 / deviation.
        self.slack += special.GAMMA_ERROR + np.where(rate > 64, np.minimum(0.1 / deviation, 2e-3), 0)
        self._allow_for_rounding(0.4 * deviation + 1)

    def steps(self, draws: Array) -> tuple[Array, Array]:
        counts = np.minimum(draws, 1e300)
        below, up_to = (1 - special.gamma_cdf(counts + extra, self.first) for extra in (0, 1))
        return below, up_to - below


class _Binomial(_Discrete):
    """The number of successes in ``first`` trials, each of which has the probability ``second``."""

    def prepare(self) -> None:
        count, p = self.first, self.second
        self.low, self.high, self.peak = count * (p >= 1), count * (p > 0), np.maximum(p, 1 - p) ** count
        variance = count * p * (1 - p)
        # torch's rejection sampler adds float32 terms that are as large as the count.
        self.slack += special.BINOMIAL_ERROR * (variance >= special.LARGE) + 2 * SINGLE.eps * count
        self._allow_for_rounding(0.4 * count * p / np.sqrt(variance + 1))

    def steps(self, draws: Array) -> tuple[Array, Array]:
        below, up_to = (special.binomial_cdf(draws - less, self.first, self.second) for less in (1, 0))
        return below, up_to - below


class _Permutation(_Discrete):
    """The whole numbers from 0, one for each draw, in any order."""

    problem = "are out of range or repeat an earlier element, so the result is no permutation"

    def prepare(self) -> None:
        self.low, self.high, self.peak = 0, self.shape[0] - 1, 1 / self.shape[0]

    def impossible(self, draws: Array) -> Array:
        return super().impossible(draws) | _repeats_in_row(draws)

    def transform(self, draws: Array, noise: np.random.Generator) -> Transformed:
        """Put sorted uniform numbers into the order of the draws. That makes them independent again."""
        ranks = draws.astype(np.int64)
        uniform = np.take_along_axis(np.sort(noise.random(draws.shape, np.float32)), ranks, 1)
        return Transformed(uniform, ranks, 1 / np.arange(self.shape[0], 0, -1)[None])


class _Categorical(_Discrete):
    """Indices into each row of the weights ``first``, drawn with replacement. The last axis of the draws is a row."""

    problem = "are out of range, or choose a category whose probability is zero"

    def prepare(self) -> None:
        weights = self.first.reshape(math.prod(self.shape[:-1]), -1)
        weights = weights / weights.max(1, keepdims=True)
        self._weights = weights / weights.sum(1, keepdims=True)
        self._rows = np.arange(len(weights)).repeat(self.shape[-1])  # the row of each draw
        self.low, self.high, self.peak = 0, weights.shape[1] - 1, self._weights.max(1)[self._rows]
        self.slack = 2 * self.slack + SINGLE.eps * weights.shape[1] / 4  # a kernel may sum the weights in float32

    def impossible(self, draws: Array) -> Array:
        return super().impossible(draws) | (self._weights[self._rows, np.clip(draws, 0, self.high)] == 0)

    def steps(self, draws: Array) -> tuple[Array, Array]:
        return self._steps_in(self._weights, draws)

    def other_transforms(self, draws: Array, noise: np.random.Generator) -> Iterator[tuple[str, Array]]:
        """Number the categories of each row by rising weight."""
        order = np.argsort(self._weights, kind="stable")
        ranks = np.empty_like(order)
        np.put_along_axis(ranks, order, np.arange(order.shape[1]), 1)
        below, chance = self._steps_in(np.take_along_axis(self._weights, order, 1), ranks[self._rows, draws])
        yield "the draws do not follow the weights", below + chance * noise.random(draws.shape)

    def orders(self) -> dict[str, Array]:
        return {}

    def _steps_in(self, weights: Array, draws: Array) -> tuple[Array, Array]:
        chance = weights[self._rows, draws]
        return weights.cumsum(1)[self._rows, draws] - chance, chance


class _WithoutReplacement(_Categorical):
    """As ``_Categorical``, but each draw is from the categories that its row has not drawn yet."""

    problem = "are out of range, repeat an index of their row, or choose a category whose probability is zero"

    def prepare(self) -> None:
        super().prepare()
        # torch sorts keys in the dtype of the weights. The later a draw is, the more often its key ties with another.
        self.slack = self.slack + self.eps * (np.arange(self._rows.size) % self.shape[-1])
        if self.shape[-1] > 1:
            self.peak = np.minimum(self.peak, 1 - 2.0**-52)  # only the first draw can be certain

    def impossible(self, draws: Array) -> Array:
        return super().impossible(draws) | _repeats_in_row(draws.reshape(-1, self.shape[-1])).reshape(draws.shape)

    def _steps_in(self, weights: Array, draws: Array) -> tuple[Array, Array]:
        indices = draws.reshape(-1, self.shape[-1])
        never_drawn = np.tile(weights, (len(draws), 1))
        drawn = np.take_along_axis(never_drawn, indices, 1)
        np.put_along_axis(never_drawn, indices, 0, 1)
        sums = never_drawn.cumsum(1)
        below = np.take_along_axis(sums, indices, 1) + _later_and_smaller(indices, drawn)
        left = sums[:, -1:] + drawn[:, ::-1].cumsum(1)[:, ::-1]
        return (below / left).reshape(draws.shape), (drawn / left).reshape(draws.shape)


def _repeats_in_row(rows: Array) -> Array:
    """Return a mask of the elements that equal an earlier element of their row."""
    mask, in_order = np.zeros(rows.shape, bool), np.sort(rows)
    if (is_repeat := in_order[:, 1:] == in_order[:, :-1]).any():
        np.put_along_axis(mask, np.argsort(rows, kind="stable")[:, 1:], is_repeat, 1)
    return mask


def _later_and_smaller(indices: Array, weights: Array) -> Array:
    """Return for each element the sum of the ``weights`` of the later elements of its row that have smaller indices.

    As in counting inversions by merge sort, each pass adds the second half of a block to the first half.
    """
    length = indices.shape[1]
    padding = (0, 0), (0, (1 << (length - 1).bit_length()) - length)
    indices, weights = np.pad(indices, padding), np.pad(weights, padding)
    sums, half = np.zeros(weights.shape), 1
    while half < length:
        order = np.argsort(indices.reshape(-1, 2 * half))
        is_later = order >= half
        running = (np.take_along_axis(weights.reshape(order.shape), order, 1) * is_later).cumsum(1)
        added = np.empty(order.shape)
        np.put_along_axis(added, order, running * ~is_later, 1)
        sums += added.reshape(sums.shape)
        half *= 2
    return sums[:, :length]


# By the names that goldens store.
DISTRIBUTIONS: dict[str, type[Distribution]] = {
    "uniform": _Uniform,
    "closed uniform": _ClosedUniform,
    "normal": _Normal,
    "log-normal": _LogNormal,
    "exponential": _Exponential,
    "Cauchy": _Cauchy,
    "gamma": _Gamma,
    "Bernoulli": _Bernoulli,
    "integers": _Integers,
    "geometric": _Geometric,
    "Poisson": _Poisson,
    "binomial": _Binomial,
    "permutation": _Permutation,
    "categorical": _Categorical,
    "categorical without replacement": _WithoutReplacement,
}
