"""Test that numbers are uniform between 0 and 1, and independent. distributions.py turns draws into such numbers.

Each test examines many groups of draws, and reports its least likely one. No test relies on a limit for large samples.
Each bounds the probability of its result, by the inequalities of Chernoff and Hoeffding (Hoeffding, "Probability
Inequalities for Sums of Bounded Random Variables", 1963; Azuma, "Weighted Sums of Certain Dependent Random Variables",
1967). Bonferroni's correction then shares one false-alarm rate among all the tests and groups.

The *surprise* of an event is minus the natural logarithm of its probability. An array of draws has a row for each call.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from goldens.arrays.content import Array

FALSE_ALARM_RATE = 5e-7  # a timed case is judged twice, which makes 1e-6
_TAILS = 2.0 ** -np.arange(6, 17)
_EDGES = np.unique([*np.linspace(0, 1, 33), *_TAILS, *(1 - _TAILS)])
_STARTS, _ENDS = np.triu_indices(len(_EDGES), 1)
_RANGE = math.sqrt(12)  # of a uniform number with the variance 1
_LANES = 64  # positions are also grouped by their remainder, as the lanes of a vector unit are
_LONGEST_TAIL = 4096
_ALL_LAGS_DRAWS = 1 << 16  # correlations at every distance are measured on about this many draws
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Finding(NamedTuple):
    """The least likely thing that one test saw."""

    surprise: float  # a lower bound, for that one group
    groups: float  # how many groups the test examined
    describe: Callable[[], str]


@dataclass
class Sample:
    """The draws of one random op in all the calls."""

    shape: tuple[int, ...]  # of the draws of one call
    uniform: Array
    symbols: Array  # int64: equal for draws that count as equal, and 0 for a draw that is not tested
    surprise: Array  # a lower bound for that symbol, and 0 for a draw that is not tested
    is_tested: Array  # for each column
    slack: float  # how far a correct kernel's distribution function may be from the uniform one
    orders: dict[str, Array]  # the columns in the order of each parameter that varies, by its name

    @cached_property
    def scores(self) -> tuple[Array, Array]:
        """How high each draw is, and how far it is from the median. Both are uniform, with mean 0 and variance 1."""
        centred = self.uniform - np.float32(0.5)
        scale = self.is_tested * np.float32(_RANGE)
        return centred * scale, (2 * np.abs(centred) - np.float32(0.5)) * scale

    def index(self, column: int) -> list[int]:
        """Return the index among the draws of one call that a ``column`` has."""
        return [int(position) for position in np.unravel_index(column, self.shape)]


def limit_of(finding: Finding, tests: int) -> float:
    """Return the surprise above which ``finding`` fails, if it is the result of one of this many ``tests``."""
    return math.log(max(finding.groups, 1) * tests / FALSE_ALARM_RATE)


def find_in(sample: Sample) -> Iterator[Finding]:
    """Yield the result of each test of the draws of one op, the most specific tests first."""
    yield _stuck_positions(sample)
    yield _equal_positions(sample)
    yield uneven_intervals(sample.uniform, sample, "the distribution is wrong")
    yield from _uneven_regions(sample)


def _joined(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=-1)


def find_repeats(samples: Sequence[Sample]) -> Finding:
    """Look for a run of draws that occurs twice, in the draws of all the ops of a call together."""

    def place(flat_index: int) -> str:
        call, column = divmod(flat_index, columns)
        for number, sample in enumerate(samples):
            if column < sample.is_tested.size:
                return f"{sample.index(column)}{f' of random op {number + 1}' * (len(samples) > 1)} in call {call + 1}"
            column -= sample.is_tested.size
        raise AssertionError

    symbols = _joined([sample.symbols for sample in samples])
    surprise, columns = _joined([sample.surprise for sample in samples]), symbols.shape[1]
    return _repeated_runs(symbols.reshape(-1), surprise.reshape(-1), place)


def find_correlations(samples: Sequence[Sample]) -> Iterator[Finding]:
    """Yield the result of each test for correlation, in the draws of all the ops of a call together."""
    strides = {math.prod(sample.shape[axis:]) for sample in samples for axis in range(len(sample.shape) + 1)}
    for kind, name in enumerate(("draws", "the magnitudes of draws")):
        scores, slack = _joined([sample.scores[kind] for sample in samples]), max(sample.slack for sample in samples)
        yield from _correlations(scores, strides | {scores.shape[1]}, (kind + 1) * _RANGE * slack, name)


def uneven_intervals(uniform: Array, sample: Sample, problem: str) -> Finding:
    """Count the numbers in each interval between two ``_EDGES``, as Kuiper's test does, and bound each count's chance.

    ``uniform`` has a number for each draw of ``sample``. ``problem`` starts the message.
    """
    uniform = uniform if sample.is_tested.all() else uniform[:, sample.is_tested]
    total, slack = uniform.size, sample.slack
    below = np.searchsorted(np.sort(uniform, axis=None), _EDGES.astype(uniform.dtype))
    below[0], below[-1] = 0, total
    share, width = (below[_ENDS] - below[_STARTS]) / total, _EDGES[_ENDS] - _EDGES[_STARTS]
    nearest = np.clip(share, width - 2 * slack, width + 2 * slack)
    divergence = np.nan_to_num(share * np.log(share / nearest))
    divergence += np.nan_to_num((1 - share) * np.log((1 - share) / (1 - nearest)))
    worst = int(divergence.argmax())
    return Finding(
        total * float(divergence[worst]),
        2 * len(width),
        lambda: (
            f"{problem}; {share[worst]:.2%} of {total:,} draws are between the quantiles "
            f"{_EDGES[_STARTS[worst]]:.5g} and {_EDGES[_ENDS[worst]]:.5g}, where {width[worst]:.2%} belong"
        ),
    )


def _uneven_regions(sample: Sample) -> Iterator[Finding]:
    """Test the mean of each score in blocks and tails: by position, call, axis, row, lane and parameter."""
    shape, calls = sample.shape, len(sample.uniform)
    # For each position: the sum of each score over the calls, and the number of draws in that sum.
    sums = np.stack([*(score.sum(0, np.float64) for score in sample.scores), sample.is_tested * float(calls)])
    by_call = [*(score.sum(1, np.float64) for score in sample.scores), np.full(calls, sample.is_tested.sum())]
    lines = {"flat positions": sums, "the calls": np.stack(by_call)}
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    for axis in long_axes if len(long_axes) > 1 else ():
        around = sums.reshape(3, math.prod(shape[:axis]), shape[axis], -1)
        lines[f"axis {axis}, indices"] = around.sum((1, 3))
    if len(long_axes) > 1:
        lines["rows"] = sums.reshape(3, -1, shape[long_axes[-1]]).sum(2)
    if lanes := sums.shape[1] // _LANES * _LANES:
        lines[f"flat positions modulo {_LANES}, remainders"] = sums[:, :lanes].reshape(3, -1, _LANES).sum(1)
    lines |= {f"the {name} parameter's ranks": sums[:, order] for name, order in sample.orders.items()}
    return (_uneven_blocks(line, label, sample.slack) for label, line in lines.items())


def _uneven_blocks(line: Array, label: str, slack: float) -> Finding:
    """Test each aligned block of 2ⁿ columns of ``line``, and each tail. Its rows are two sums and a count."""
    length = line.shape[1]
    levels = [line]
    while levels[-1].shape[1] > 1:
        pairs = levels[-1][:, ::2].copy()
        pairs[:, : levels[-1].shape[1] // 2] += levels[-1][:, 1::2]
        levels.append(pairs)
    groups = np.concatenate([*levels, line[:, : -_LONGEST_TAIL - 1 : -1].cumsum(1)], axis=1)
    counts = np.maximum(groups[2], 1)
    excess = np.maximum(np.abs(groups[:2]) - counts * (_RANGE * slack * np.array([[1], [2]])), 0)
    surprise = excess * excess / (2 * counts)
    kind, worst = divmod(int(surprise.argmax()), len(counts))

    def describe() -> str:
        group = worst
        for level, blocks in enumerate(levels):
            if group < blocks.shape[1]:
                start, end = group << level, min(group + 1 << level, length)
                break
            group -= blocks.shape[1]
        else:
            start, end = length - group - 1, length
        fault = (("low", "high"), ("near the median", "far from the median"))[kind][int(groups[kind, worst] > 0)]
        return f"the distribution is wrong; at {label} {start}:{end}, {counts[worst]:,.0f} draws are too {fault}"

    return Finding(float(surprise[kind, worst]), 4 * len(counts), describe)


def _stuck_positions(sample: Sample) -> Finding:
    """Find the least likely run of positions at which every call has the same draws."""
    stuck = np.flatnonzero((sample.symbols[1:] == sample.symbols[0]).all(0))
    if not stuck.size:
        return Finding(0.0, sample.is_tested.size, str)
    starts = np.flatnonzero(np.diff(stuck, prepend=-2) > 1)
    surprise = np.add.reduceat(sample.surprise[1:, stuck].sum(0, np.float64), starts)
    worst = int(surprise.argmax())
    length = np.diff(starts, append=stuck.size)[worst]
    return Finding(
        float(surprise[worst]),
        sample.is_tested.size,
        lambda: (
            f"the draws repeat; {length:,} from index {sample.index(stuck[starts[worst]])} on are the same in all "
            f"{len(sample.symbols)} calls"
        ),
    )


def _equal_positions(sample: Sample) -> Finding:
    """Find two positions whose draws equal each other in every call."""
    keys = np.zeros(sample.is_tested.size, np.uint64)
    for row in sample.symbols:
        keys = _mixed(keys) + row.view(np.uint64)
    pairs = keys.size**2 / 2
    surprise = sample.surprise.sum(0, np.float64)
    for one, other in _equal_keys(keys, surprise > math.log(pairs / FALSE_ALARM_RATE)):
        if (sample.symbols[:, one] == sample.symbols[:, other]).all():
            text = f"the draws repeat; those at {sample.index(one)} and {sample.index(other)} are equal in every call"
            return Finding(float(surprise[other]), pairs, text.format)
    return Finding(0.0, pairs, str)


def _repeated_runs(symbols: Array, surprise: Array, place: Callable[[int], str]) -> Finding:
    """Find a run of flat ``symbols`` that occurs twice, anywhere in any calls. ``place`` describes a flat index.

    The runs are just long enough that most are too unlikely to occur twice by chance.
    """
    pairs = symbols.size**2 / 2 * symbols.size.bit_length()  # for each length that could be chosen
    needed = math.log(100 * pairs / FALSE_ALARM_RATE)
    keys, length, mean = symbols.view(np.uint64), 1, float(surprise.mean())
    while length * mean < 1.2 * needed and 2 * length < symbols.size:
        keys, length = _mixed(keys[:-length]) + keys[length:], 2 * length
        keys *= _MIXER
    running = np.concatenate([[0], surprise.cumsum(dtype=np.float64)])
    of_runs = running[length:] - running[:-length]
    for one, other in _equal_keys(keys, of_runs > needed):
        if (symbols[one : one + length] == symbols[other : other + length]).all():
            text = f"the draws repeat; the {length} from {place(one)} come again from {place(other)}"
            return Finding(float(of_runs[other]), pairs, text.format)
    return Finding(0.0, pairs, str)


def _mixed(keys: Array) -> Array:
    """Return a hash of each of the uint64 ``keys``."""
    mixed = keys * _MIXER
    mixed ^= mixed >> np.uint64(29)
    mixed *= _MIXER
    return mixed


def _equal_keys(keys: Array, is_candidate: Array) -> Iterator[tuple[int, int]]:
    """Yield, in rising order, the first two indices of a few of the ``keys`` that occur twice among the candidates."""
    in_order = keys[is_candidate]
    in_order.sort()
    for key in in_order[1:][in_order[1:] == in_order[:-1]][:4]:
        one, other = np.flatnonzero((keys == key) & is_candidate)[:2]
        yield int(one), int(other)


def _correlations(scores: Array, strides: set[int], bias: float, name: str) -> Iterator[Finding]:
    """Test the serial correlation of ``scores``, with the calls laid end to end.

    All the draws are tested at the distances of 1, 2, 4 ... times each of the ``strides``. The first draws of each call
    are tested at every distance. ``bias`` is the largest mean that the scores of a correct kernel may have.
    """

    def worst_of(lags: Array, sums: Array, draws: Array) -> Finding:
        pairs = np.minimum(draws.size - lags, np.count_nonzero(draws))
        # The variance of a sum is the sum of the squared scores. This bound on it fails with a chance of e⁻⁵⁰.
        variance = pairs * (1 + 4 * bias) + 15 * np.sqrt(pairs) + 1
        excess = np.maximum(np.abs(sums) - pairs * bias**2, 0)
        surprise = excess**2 / (2 * variance * (1 + 2 * bias) ** 2)
        worst = int(surprise.argmax())
        calls, distance = divmod(int(lags[worst]), draws.shape[1])
        apart = " and ".join([f"{calls} calls"] * bool(calls) + [f"{distance:,} flat positions"] * bool(distance))
        text = f"the draws are not independent; {name} {apart} apart have a correlation of "
        return Finding(float(surprise[worst]), 2 * len(lags), lambda: f"{text}{sums[worst] / pairs[worst]:.2g}")

    if scores.size < 2:
        return
    first = scores[:, : _ALL_LAGS_DRAWS // len(scores) + 1]
    if first.size < scores.size:
        flat = scores.reshape(-1)
        doubled = {stride << doublings for stride in strides for doublings in range(flat.size.bit_length())}
        lags = sorted(lag for lag in doubled if lag < flat.size)
        yield worst_of(np.array(lags), np.array([np.dot(flat[lag:], flat[:-lag]) for lag in lags]), scores)
    size = 1 << (2 * first.size - 1).bit_length()
    spectrum = np.fft.rfft(first.reshape(-1), size)
    sums = np.fft.irfft(spectrum.real**2 + spectrum.imag**2, size)[1 : first.size]
    yield worst_of(np.arange(1, first.size), sums, first)
