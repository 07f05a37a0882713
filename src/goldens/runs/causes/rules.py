"""Finds the few rules that say which cases fail. A *rule* is a conjunction of up to three conditions.

The rules form a decision list, which is chosen by minimum description length (Quinlan and Rivest 1989, "Inferring
decision trees using the minimum description length principle"). A rule is kept only if it shortens the description of
the outcomes by more than it costs to name its conditions. A condition costs -ln(its share of all the weights), so this
corrects for the number of conditions that are tried. Candidates come from a beam search with sequential covering, as in
CN2 (Clark and Niblett 1989). All lengths are in nats.

A set of cases is either a bool array, or an integer with one bit for each case.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from goldens.arrays.content import Array
from goldens.runs.causes.features import Feature

MAX_TERMS, _MAX_RULES = 3, 8
_BEAM = 6  # rules that are extended, for each of the two scores
_MAX_SAMPLE = 1500  # failing cases, and passing cases, that a search looks at
_PRECISE = 0.97  # the share of its cases that fail, for a rule that the second score favours
_MIN_RULED_OUT = 0.2  # the share of cases that a further condition must rule out, to be shown
_TERM_COST = 1.0  # for each further condition in a rule
# Symptoms vary with dtypes and sizes within one fault too. So each field of a symptom counts this much of a case's
# outcome, and all the symptoms together count no more than this many failures do.
_SYMPTOM_WEIGHT, _SYMPTOM_FAILURES = 0.4, 40
_CONCENTRATION = 2.0  # of the Dirichlet prior on the symptoms within a rule

_Terms: TypeAlias = tuple[int, ...]  # indices of conditions, sorted


class Rule(NamedTuple):
    """A rule as text, whether each case meets it, and its number of conditions."""

    text: str
    holds: Array
    terms: int


def find_rules(
    features: Sequence[Feature],
    failing: Array,
    passing: Array,
    symptoms: Sequence[Sequence[Hashable]] = (),
    margin: float = 2.0,
) -> list[Rule]:
    """Return the rules that set the ``failing`` cases apart from the ``passing`` ones. There may be none.

    Args:
        features: The features of all the cases.
        failing, passing: The indices of the cases to learn from.
        symptoms: For each failing case, the fields of its symptom. Rules are preferred whose failures look alike.
        margin: The nats that a rule must save. Chance alone gives a rule with a probability below exp(-margin).
    """
    if len(failing) < 2 or not len(passing) or not features:
        return []
    step = len(failing) // _MAX_SAMPLE + 1
    failing, symptoms, passing = failing[::step], symptoms[::step], passing[:: len(passing) // _MAX_SAMPLE + 1]
    conditions = _Conditions(features, np.concatenate([failing, passing]))
    if not len(conditions.costs):
        return []
    learner = _Learner(conditions, len(failing), symptoms, margin)
    return [conditions.rule(terms) for terms in learner.learn()]


def _bits(mask: Array) -> int:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


class _Conditions:
    """The distinct conditions on the cases with the indices ``sample``. Equal ones are joined, and add their weights.

    Attributes:
        matrix: [condition, case in the sample]: whether it holds.
        costs: The length of each condition's name.
        blocks: The index of the first condition of each feature, and then the number of conditions.
    """

    def __init__(self, features: Sequence[Feature], sample: Array) -> None:
        matrix = np.concatenate([feature.table[:, feature.codes[sample]] for feature in features])
        weights = np.concatenate([feature.weights for feature in features])
        sizes = [len(feature.weights) for feature in features]
        self._features, self._starts = features, np.cumsum([0, *sizes])
        varying = np.flatnonzero(matrix.any(axis=1) & ~matrix.all(axis=1))
        varying = varying[np.argsort(-weights[varying], kind="stable")]  # the heaviest of equal ones gives the text
        packed = np.ascontiguousarray(np.packbits(matrix[varying], axis=1))
        _, first, inverse = np.unique(
            packed.view(f"V{packed.shape[1]}").ravel(), return_index=True, return_inverse=True
        )
        order = np.argsort(varying[first])
        self._kept = varying[first][order]
        self._owners = np.repeat(np.arange(len(features)), sizes)[self._kept]
        self.matrix = matrix[self._kept]
        self.costs = -np.log(np.bincount(inverse.ravel(), weights[varying])[order] / weights[varying].sum())
        self.blocks = np.append(np.flatnonzero(np.diff(self._owners, prepend=-1)), len(self._kept))

    def cost(self, terms: _Terms) -> float:
        return float(sum(self.costs[term] for term in terms)) + _TERM_COST * (len(terms) - 1)

    def cover(self, terms: _Terms) -> Array:
        """Return whether each case of the sample meets all the ``terms``."""
        return np.asarray(self.matrix[list(terms)].all(axis=0))

    def rule(self, terms: _Terms) -> Rule:
        """Return the rule with these ``terms``, on all the cases.

        A term that rules out only a few cases is left out. It usually marks where the fault has no visible effect, as
        on an empty tensor, and says nothing about the cause.
        """
        for term in sorted(terms, key=lambda term: -self.costs[term]):
            others = tuple(other for other in terms if other != term)
            if others and self.cover(terms).sum() > (1 - _MIN_RULED_OUT) * self.cover(others).sum():
                terms = others
        texts, holds = [], []
        for term in sorted(terms, key=lambda term: self.matrix[term].sum()):
            feature, index = self._features[self._owners[term]], self._kept[term] - self._starts[self._owners[term]]
            texts.append(feature.text(index))
            holds.append(feature.table[index, feature.codes])
        return Rule(" and ".join(texts), np.all(holds, axis=0), len(terms))


class _Learner:
    """Chooses the decision list. The first ``failures`` cases of the sample fail, and have these ``symptoms``."""

    def __init__(
        self, conditions: _Conditions, failures: int, symptoms: Sequence[Sequence[Hashable]], margin: float
    ) -> None:
        self._conditions, self._margin = conditions, margin
        self._columns = np.ascontiguousarray(conditions.matrix.T, np.int16)
        count = len(self._columns)
        self._all, self._failing = (1 << count) - 1, (1 << failures) - 1
        self._x_log_x = np.arange(count + 1) * np.log(np.arange(count + 1).clip(1))
        self._symptom_weight = _SYMPTOM_WEIGHT * min(1, _SYMPTOM_FAILURES / failures)
        # For each field of the symptoms that varies, the cases that have each value.
        self._fields = [
            [_bits(np.array([value == other for other in field])) for value in values]
            for field in zip(*symptoms)
            if len(values := list(dict.fromkeys(field))[:32]) > 1
        ]
        self._pool: dict[_Terms, tuple[int, float, float]] = {}  # each candidate's cases, cost and share of failures
        self._lengths: dict[int, float] = {}
        self._searches: dict[tuple[int, int], tuple[_Terms, _Terms] | None] = {}

    def learn(self) -> list[_Terms]:
        """Return the best list that is found, in the order in which its rules apply."""
        starts = [self._cover_sequentially(score) for score in (0, 1)]
        if not any(starts):
            return []
        passing = self._all & ~self._failing
        for cases in (cases for field in self._fields[:2] for cases in field if cases.bit_count() >= 4):
            self._search(cases, passing)
        best = min(map(self._improved, starts), key=self._length)
        for kept in [best, *([rule for rule in best if rule != other] for other in best)]:
            rest = self._segments(kept)[-1]
            self._search(rest & self._failing, rest & passing)
        return self._significant(self._ordered(self._improved(best)))

    def _cover_sequentially(self, score: int) -> list[_Terms]:
        """Return the rules that are best by that ``score`` of ``_search``, each for the cases that are left."""
        rules: list[_Terms] = []
        rest = self._all
        while len(rules) < _MAX_RULES and (found := self._search(rest & self._failing, rest & ~self._failing)):
            rules.append(found[score])
            rest &= ~self._pool[found[score]][0]
        return rules

    def _search(self, failing: int, passing: int) -> tuple[_Terms, _Terms] | None:
        """Add to the pool some rules that set the cases ``failing`` apart from ``passing``.

        Return the best rule by the likelihood ratio, and the best of those in which nearly every case fails. Return
        None if no rule is worth its cost.
        """
        if (failing, passing) not in self._searches:
            is_hopeless = failing.bit_count() < 2 or not passing
            self._searches[failing, passing] = None if is_hopeless else self._beam_search(failing, passing)
        return self._searches[failing, passing]

    def _beam_search(self, failing: int, passing: int) -> tuple[_Terms, _Terms] | None:
        masks = [self._mask(failing), self._mask(passing)]
        best: list[tuple[float, _Terms]] = [(-math.inf, ()), (-math.inf, ())]
        beam: list[_Terms] = [()]
        for step in range(MAX_TERMS + 1):
            if step == MAX_TERMS:  # one more step tries another condition in place of each one
                beam = [terms[:index] + terms[index + 1 :] for _, terms in best for index in range(len(terms))]
                if not (beam := list(filter(None, beam))):
                    break
            ranked = [list(self._best_extensions(beam, scores)) for scores in self._scores(beam, *masks)]
            best = [max(old, *new[:1], (-math.inf, ())) for old, new in zip(best, ranked)]
            for gain, terms in (pair for found in ranked for pair in found[:3]):
                if gain > 0:
                    self._add_to_pool(terms)
            beam = list(dict.fromkeys(terms for found in ranked for _, terms in found))
            if not beam or (step and best[0][0] <= 0):
                break
        if best[0][0] <= self._margin:
            return None
        return best[0][1], best[1][1] if best[1][0] > self._margin else best[0][1]

    def _mask(self, cases: int) -> Array:
        """Return the set ``cases`` as a bool array."""
        packed = np.frombuffer(cases.to_bytes(len(self._columns) // 8 + 1, "little"), np.uint8)
        return np.unpackbits(packed, count=len(self._columns), bitorder="little").view(bool)

    def _scores(self, beam: Sequence[_Terms], failing: Array, passing: Array) -> tuple[Array, Array]:
        """Return two arrays of the nats saved by each rule of ``beam`` with each condition added, less their cost.

        The first fits the rate of failure inside the rule. The second takes that rate to be ``_PRECISE``.
        """
        covers = [self._conditions.cover(terms) for terms in beam]
        # This is a matrix product, but BLAS's threads would make it many times slower on a busy machine.
        hits, misses = (
            np.array([self._columns[cover & cases].sum(axis=0, dtype=np.int16) for cover in covers], np.intp)
            for cases in (failing, passing)
        )
        all_hits, all_misses = int(failing.sum()), int(passing.sum())
        x_log_x = self._x_log_x

        def length(failures: Array | int, passes: Array | int) -> Array:
            nats: Array = x_log_x[failures + passes] - x_log_x[failures] - x_log_x[passes]
            return nats

        costs = (
            np.array([self._conditions.cost(terms) + _TERM_COST for terms in beam])[:, None] + self._conditions.costs
        )
        saved = length(all_hits, all_misses) - length(all_hits - hits, all_misses - misses) - costs
        saved[(hits < 2) | (hits * all_misses <= misses * all_hits)] = -np.inf
        return saved - length(hits, misses), saved + hits * math.log(_PRECISE) + misses * math.log(1 - _PRECISE)

    def _best_extensions(self, beam: Sequence[_Terms], scores: Array) -> Iterator[tuple[float, _Terms]]:
        """Yield the best few rules in ``scores``, best first. Each feature extends a rule only once, for variety."""
        blocks = self._conditions.blocks
        by_feature = np.maximum.reduceat(scores, blocks[:-1], axis=1)
        for index in np.argsort(-by_feature, axis=None, kind="stable")[:_BEAM].tolist():
            row, block = divmod(index, by_feature.shape[1])
            if np.isfinite(gain := by_feature[row, block]):
                term = int(blocks[block] + scores[row, blocks[block] : blocks[block + 1]].argmax())
                yield float(gain), tuple(sorted({*beam[row], term}))

    def _add_to_pool(self, terms: _Terms) -> None:
        """Make a rule a candidate, and each rule that lacks some of its conditions."""
        if terms and terms not in self._pool:
            cases = _bits(self._conditions.cover(terms))
            share = ((cases & self._failing).bit_count() + 1) / (cases.bit_count() + 2)
            self._pool[terms] = cases, self._conditions.cost(terms) + self._margin, share
            for index in range(len(terms)):
                self._add_to_pool(terms[:index] + terms[index + 1 :])

    def _improved(self, rules: list[_Terms]) -> list[_Terms]:
        """Return ``rules`` after adding, removing and replacing single rules for as long as that shortens them."""
        length = self._length(rules)
        while True:
            fewer = [[rule for rule in rules if rule != other] for other in rules]
            bases = [*fewer, rules] if len(rules) < _MAX_RULES else fewer
            changed = fewer + [[*base, rule] for base in bases for rule in self._pool if rule not in rules]
            best = min(changed, key=self._length, default=rules)
            if self._length(best) >= length - 1e-9:
                return rules
            rules, length = best, self._length(best)

    def _ordered(self, rules: Iterable[_Terms]) -> list[_Terms]:
        """Return ``rules`` in the order in which they apply, the most precise first."""
        return sorted(rules, key=lambda rule: -self._pool[rule][2])

    def _segments(self, rules: Iterable[_Terms]) -> list[int]:
        """Return the cases that each rule is the first to cover, and last the cases that none covers."""
        segments, rest = [], self._all
        for rule in rules:
            segments.append(rest & self._pool[rule][0])
            rest &= ~segments[-1]
        return [*segments, rest]

    def _length(self, rules: list[_Terms]) -> float:
        """Return the description length of ``rules``, and of the outcomes and symptoms given those rules.

        A rule that picks out passing cases can be short too, but names no cause. So it costs a nat for every case.
        """
        segments = self._segments(self._ordered(rules))
        length = sum(self._pool[rule][1] for rule in rules)
        length += len(self._columns) * sum(not self._fails_more(cases, segments[-1]) for cases in segments[:-1])
        for cases in segments:
            if cases not in self._lengths:
                self._lengths[cases] = self._outcome_length(cases) + self._symptom_weight * self._symptom_length(cases)
            length += self._lengths[cases]
        return length

    def _fails_more(self, cases: int, others: int) -> bool:
        """Return whether a larger share of ``cases`` fails than of ``others``. It is False if either set is empty."""
        failures, other_failures = (cases & self._failing).bit_count(), (others & self._failing).bit_count()
        return failures * others.bit_count() > other_failures * cases.bit_count()

    def _outcome_length(self, cases: int) -> float:
        """Return the nats that say which of ``cases`` fail, by the Krichevsky-Trofimov estimator."""
        count, failures = cases.bit_count(), (cases & self._failing).bit_count()
        return (
            math.lgamma(count + 1)
            + math.log(math.pi)
            - math.lgamma(failures + 0.5)
            - math.lgamma(count - failures + 0.5)
        )

    def _symptom_length(self, cases: int) -> float:
        """Return the nats that give the symptoms of the failures among ``cases``, by a Dirichlet-multinomial code."""
        length, scale = 0.0, _CONCENTRATION / self._failing.bit_count()
        for field in self._fields:
            length += math.lgamma((cases & self._failing).bit_count() + _CONCENTRATION) - math.lgamma(_CONCENTRATION)
            for value in field:
                if count := (cases & value).bit_count():
                    prior = scale * value.bit_count()
                    length -= math.lgamma(count + prior) - math.lgamma(prior)
        return length

    def _significant(self, rules: list[_Terms]) -> list[_Terms]:
        """Return the ``rules`` whose cases clearly fail more often than uncovered cases do, whatever the symptoms."""
        *segments, rest = self._segments(rules)

        def is_significant(rule: _Terms, cases: int) -> bool:
            saved = self._outcome_length(cases | rest) - self._outcome_length(cases) - self._outcome_length(rest)
            return saved > self._pool[rule][1] and self._fails_more(cases, rest)

        return [rule for rule, cases in zip(rules, segments) if is_significant(rule, cases)]
