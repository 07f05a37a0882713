"""Judge the random tensors of several calls together: their range and structure exactly, and then their statistics.

A *source* is one random op of the call, with the records of all the tensors that depend on it. Dropout's output and its
gradient have one source, and so must show the same mask. ``results`` holds, for each call, its random tensors by name.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from goldens.arrays.content import Array
from goldens.compare import failures
from goldens.compare.draws import significance
from goldens.compare.draws.distributions import DISTRIBUTIONS
from goldens.compare.rules.random import Random
from goldens.model.results import Failure

Results = Sequence[Mapping[str, Array]]

# These count draws by what they can show: a continuous draw is 1, and a fair coin is 3/4.
_WANTED_DRAWS, _USUAL_CALLS = 1 << 15, 16
_FEW_DRAWS, _MAX_CALLS = 1 << 9, 64
_MIN_DRAWS = 1 << 8  # with fewer, the tests would miss an error of 50% in a scale
_MIN_CALLS = 3  # two in a row, and one with another seed
_SMALL_SLACK, _MAX_SLACK = 2.0**-8, 2.0**-4
_MAX_MASK_ERROR = 1 / 4


class Judgement(NamedTuple):
    """The outcome for the random tensors of a case."""

    failures: list[Failure]
    scores: dict[str, float]  # by tensor: the largest surprise as a share of its limit, or infinity for a wrong element
    wrong: dict[str, Array]  # the values of each tensor that failed, in one call


class _WrongElements(Exception):
    """Some elements of the tensor of ``record`` are wrong whatever the draws were. ``mask`` has a row for each call."""

    def __init__(self, record: Random, mask: Array, problem: str) -> None:
        self.record, self.mask, self.problem = record, mask, problem


class Source:
    """One random op of a call, and the ``records`` of the tensors that depend on it.

    Attributes:
        distribution: The distribution of its draws.
        is_tested: For each draw, whether some element shows it precisely enough for the statistical tests.
        is_seen: For each draw, whether some element shows it at all.
    """

    def __init__(self, records: Sequence[Random]) -> None:
        self.records, record = records, records[0]
        self.shape, self.size = tuple(record.draws_shape), math.prod(record.draws_shape)
        first, second = (
            array if array is not None else number if isinstance(number, int) else np.float64(number)
            for number, array in zip(record.parameters, (record.first, record.second))
        )
        self.distribution = DISTRIBUTIONS[record.distribution](
            first, second, record.draws_dtype, record.coarsest_dtype, self.shape
        )
        self._is_mask = record.distribution == "Bernoulli"
        with np.errstate(all="ignore"):
            error = self._reading_error()
            self.is_seen = error < (_MAX_MASK_ERROR if self._is_mask else np.inf)
            slack = self.distribution.slack + np.where(error > 0, error * self.distribution.density, 0)
            slack = np.where(self.is_seen & (self.distribution.peak < 1), slack, np.inf)
        # One imprecise draw must not weaken the tests of all the others.
        self.is_tested = slack <= min(_MAX_SLACK, max(_SMALL_SLACK, 4 * slack.min()))
        self._slack = float(slack[self.is_tested].max(initial=0))

    def useful_draws(self) -> float:
        """Return how much the draws of one call can show, counted in continuous draws."""
        peak = np.broadcast_to(self.distribution.peak, self.size)[self.is_tested] + 2 * self._slack
        return float(np.maximum(1 - peak**2, 0).sum())

    def is_certain(self) -> bool:
        """Return whether every draw has only one correct value, as with a probability of 0."""
        return bool(np.all(self.distribution.peak >= 1))

    def sample(self, draws: Array, noise: np.random.Generator) -> significance.Sample:
        """Return ``draws``, from ``read``, in the form that the statistical tests take."""
        uniform, symbols, chance = self.distribution.transform(draws, noise)
        surprise = -np.log(np.clip(np.nan_to_num(chance, nan=1) + 2 * self._slack, 1e-30, 1)).astype(np.float32)
        symbols *= self.is_tested
        surprise = np.broadcast_to(surprise * self.is_tested, draws.shape)
        orders = self.distribution.orders()
        return significance.Sample(self.shape, uniform, symbols, surprise, self.is_tested, self._slack, orders)

    def read(self, results: Results) -> Array:
        """Return the draws that explain ``results``, with a row for each call. Raise ``_WrongElements`` if none do."""
        distribution, record = self.distribution, self.records[0]
        if len(self.records) == 1 and record.slope is None and record.draw_index is None:
            draws = _rows_of(results, record.name)
            _require_none(record, distribution.impossible(draws), distribution.problem)
            return draws
        # Each element confines its draw to an interval. All the intervals of a draw must have a value in common.
        bounds = distribution.low, distribution.high
        lowest, highest = (np.full((len(results), self.size), bound, np.float64) for bound in bounds)
        for record in self.records:
            low, high, index = self._intervals(record, _rows_of(results, record.name).astype(np.float64, copy=False))
            _fold(np.maximum, lowest, index, low)
            _fold(np.minimum, highest, index, high)
            if (is_torn := lowest > highest).any():
                first = self.records[0]
                problem = "share a draw, but disagree" if record is first else f"do not have the draws of {first.name}"
                _require_none(record, is_torn if index is None else is_torn[:, index] & (index >= 0), problem)
        draws = np.where(self.is_seen & (lowest < highest), lowest / 2 + highest / 2, lowest)
        if all(record.slope is None for record in self.records) or self._is_mask:
            draws = draws if record.draws_dtype.startswith(("float", "bfloat", "complex")) else draws.astype(np.int64)
            wrong = distribution.impossible(draws) & self.is_seen
            for record in self.records if wrong.any() else ():
                _require_none(record, wrong[:, self._index_of(record)], distribution.problem)
        return draws

    def _index_of(self, record: Random) -> Array:
        return np.arange(self.size) if record.draw_index is None else record.draw_index

    def _intervals(self, record: Random, values: Array) -> tuple[Array, Array, Array | None]:
        """Return the lowest and the highest draw that explain each of the ``values`` of one tensor, and its draw index.

        Raise ``_WrongElements`` if no possible draw explains an element.
        """
        index, is_fixed = record.draw_index, np.zeros(1, bool)
        low = high = values
        problem = self.distribution.problem
        if record.slope is not None:
            assert record.offset is not None and record.absolute_error is not None and record.relative_error is not None
            is_fixed, moved = record.slope == 0, values - record.offset
            is_off = is_fixed & ~(np.abs(moved) <= record.absolute_error)
            is_off &= True if record.is_open is None else ~record.is_open
            _require_none(record, is_off, "are wrong, although no draw changes them")
            draws = moved / record.slope
            error = record.absolute_error / np.abs(record.slope) + record.relative_error * np.abs(draws)
            low, high = np.where(is_fixed, -np.inf, draws - error), np.where(is_fixed, np.inf, draws + error)
            problem = "have a value that no draw gives" + ", as after a wrong scale" * self._is_mask
        if self._is_mask:
            low, high = np.ceil(low), np.floor(high)
        smallest, largest = (for_elements(bound, record) for bound in (self.distribution.low, self.distribution.high))
        _require_none(record, ~((low <= high) & (low <= largest) & (high >= smallest)), problem)
        return low, high, index

    def _reading_error(self) -> Array:
        """Return for each draw how precisely its best element shows it. It is infinite if none does."""
        best = np.full((1, self.size), np.inf)
        for record in self.records:
            error = np.zeros(record.values.size * (1 + (record.values.dtype.kind == "c")))
            if record.slope is not None:
                error += np.nan_to_num(record.absolute_error / np.abs(record.slope), nan=np.inf, posinf=np.inf)
                error += record.relative_error * for_elements(self.distribution.typical, record)
            _fold(np.minimum, best, record.draw_index, error[None])
        return best[0]


def for_elements(values: Any, record: Random) -> Any:
    """Return ``values``, which is a number or has one for each draw, for each element of the tensor of ``record``."""
    return values[record.draw_index] if np.size(values) > 1 and record.draw_index is not None else values


def _fold(combine: np.ufunc, by_draw: Array, index: Array | None, by_element: Array) -> None:
    """Combine each column of ``by_element`` into the column ``index`` of ``by_draw``. -1 is no column."""
    if index is None:
        combine(by_draw, by_element, out=by_draw)
    else:
        for target, row in zip(by_draw, by_element):
            combine.at(target, index[index >= 0], row[index >= 0])


def _rows_of(results: Results, name: str) -> Array:
    """Return the tensor ``name`` of each call as a row of float64 or int64. A bool is its byte."""
    rows = np.stack([result[name].reshape(-1) for result in results])
    if rows.dtype.kind in "biu":
        return (rows.view(np.uint8) if rows.dtype == bool else rows).astype(np.int64, copy=False)
    return (rows.view(rows.real.dtype) if rows.dtype.kind == "c" else rows).astype(np.float64, copy=False)


def _require_none(record: Random, wrong: Array, problem: str) -> None:
    if wrong.any():
        raise _WrongElements(record, wrong, problem)


def sources_of(records: Iterable[Random]) -> list[Source]:
    """Group the ``records`` of a golden by their random op."""
    groups: dict[int, list[Random]] = {}
    for record in records:
        groups.setdefault(record.source, []).append(record)
    return [Source(group) for group in groups.values()]


def plan_calls(sources: Sequence[Source]) -> None:
    """Set in each record how many calls a replay makes, and whether those still have too few draws."""
    useful = {source: source.useful_draws() for source in sources if not source.is_certain()}
    fewest = min(filter(None, useful.values()), default=math.inf)
    wanted = min(_WANTED_DRAWS / fewest, _USUAL_CALLS), min(_FEW_DRAWS / fewest, _MAX_CALLS)
    calls = math.ceil(max(_MIN_CALLS, *wanted))
    for source in sources:
        for record in source.records:
            record.calls, record.is_too_small = calls, calls * useful.get(source, math.inf) < _MIN_DRAWS


def judge_draws(records: Sequence[Random], results: Results) -> Judgement:
    """Judge the ``results`` of calls whose draws must be independent of each other, by all the random ``records``."""
    judgement, sources = Judgement([], {record.name: 0.0 for record in records}, {}), sources_of(records)
    draws: dict[Source, Array] = {}
    with np.errstate(all="ignore"):
        for source in sources:
            try:
                draws[source] = source.read(results)
            except _WrongElements as error:
                name, call = error.record.name, int(error.mask.any(1).argmax())
                found = judgement.wrong[name] = results[call][name]
                mask = error.mask[call].reshape(found.size, -1).any(1).reshape(found.shape)
                allowed = describe_element(error.record, int(mask.argmax()))
                judgement.failures.append(failures.draw_failure(name, error.problem, found, mask, allowed))
                judgement.scores[name] = math.inf
        findings = list(_findings(draws))
    worst: dict[str, significance.Finding] = {}
    for name, finding in findings:
        score = finding.surprise / significance.limit_of(finding, len(findings))
        judgement.scores[name] = max(judgement.scores[name], score)
        if score > 1:
            worst.setdefault(name, finding)
    for name, finding in worst.items():
        judgement.wrong[name] = results[0][name]
        judgement.failures.append(failures.statistical_failure(name, finding.describe(), results[0][name].size))
    return judgement


def _findings(draws: Mapping[Source, Array]) -> Iterator[tuple[str, significance.Finding]]:
    """Yield the result of every statistical test, with the name of the tensor to which it is attributed."""
    noise = np.random.Generator(np.random.PCG64(0x60_1DE5_D1CE))  # no kernel is likely to use the same stream
    samples = {source: source.sample(values, noise) for source, values in draws.items() if source.is_tested.any()}
    if not samples:
        return
    last_name = list(samples)[-1].records[0].name
    yield last_name, significance.find_repeats(list(samples.values()))
    for source, sample in samples.items():
        name = source.records[0].name
        yield from ((name, finding) for finding in significance.find_in(sample))
        for problem, uniform in source.distribution.other_transforms(draws[source], noise):
            yield name, significance.uneven_intervals(uniform, sample, problem)
    yield from ((last_name, finding) for finding in significance.find_correlations(list(samples.values())))


def describe_record(record: Random) -> str:
    """Return a phrase that says what ``record`` demands, for ``goldens show``."""
    form = "" if record.slope is None else "each element is offset + slope × draw, for "
    draws = f"{math.prod(record.draws_shape):,} draws of {_describe_distribution(record, None)}"
    return f"{form}{draws}; {record.calls} calls are judged together"


def describe_element(record: Random, flat_index: int) -> str:
    """Return a phrase that says which values pass in one element of the tensor of ``record``."""
    if record.values.dtype.kind == "c":
        return f"two draws of {_describe_distribution(record, None)}"

    def at(array: Array | None) -> float:
        assert array is not None
        return float(array[flat_index % array.size])

    if record.is_open is not None and at(record.is_open):
        return "any value, since it may not be finite"
    draw = flat_index if record.draw_index is None else int(record.draw_index[flat_index])
    if record.slope is None:
        return f"a draw of {_describe_distribution(record, draw)}"
    offset, slope = at(record.offset), at(record.slope)
    if not slope:
        return f"{offset:.9g}"
    if record.distribution == "Bernoulli":
        return f"{offset:.9g} or {offset + slope:.9g}, by a draw of {_describe_distribution(record, draw)}"
    return f"{offset:.9g} + {slope:.9g} × a draw of {_describe_distribution(record, draw)}"


def _describe_distribution(record: Random, draw: int | None) -> str:
    """Return the name and the parameters of the distribution: for one ``draw``, or for all if that is None."""
    if record.distribution.startswith(("categorical", "permutation")):
        return record.distribution
    numbers = [
        number if array is None else None if draw is None else array[draw]
        for number, array in zip(record.parameters, (record.first, record.second))
    ]
    if record.distribution in ("exponential", "gamma", "Bernoulli", "geometric", "Poisson"):
        del numbers[1]
    texts = ["a tensor" if value is None else format(value, "" if type(value) is int else ".6g") for value in numbers]
    return f"{record.distribution}({', '.join(texts)})"
