"""Divides the failures of one mode into groups that probably have one cause each.

A *family* is an op under all its names. The steps are:

1. Calls that gave no result are grouped by their message and by where they were raised.
2. Wrong results that show a faulty final cast are grouped by the dtype, across all ops.
3. The other wrong results of each family are grouped by the rules that set them apart from its passing cases. A
   group is split if a further condition separates two patterns of errors in it.
4. The same is tried on what is left of all the families together.
5. What is still left is unexplained, and is grouped by its family and its symptom.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from goldens.runs.causes.conditions import features_of
from goldens.runs.causes.features import Feature
from goldens.runs.causes.nesting import outer_failures
from goldens.runs.causes.outcomes import GRADIENTS, PROFILE, PROGRAMS, VALUES, Outcome, Symptom
from goldens.runs.causes.patterns import Cast, faulty_casts, signatures
from goldens.runs.causes.rules import MAX_TERMS, Rule, find_rules

_Key = TypeVar("_Key", bound=Hashable)
_MARGIN = 2.0  # nats that a rule must save, in a run with one failing family
_MIN_GROUP = 3  # fewer failures than this show no pattern
_MIN_FAMILIES = 3  # that must fail alike before they are taken to share a cause
_MIN_JOINED_FAMILIES = 4  # for groups that have conditions; a few kernels may well make the same mistake separately
_MAX_FAMILIES_BY_ARGUMENT = 3  # among more families, the arguments of the same name have little in common
_MAX_CALLERS = 8  # if more callers reach one place that raises, the cause is in that place
_MAX_SMALL_GROUPS = 5  # more unexplained groups of one or two failures are joined
_MIN_COVERAGE = 0.8  # the share of a group that a condition must cover, to describe it
_MIN_PRECISION = 0.9  # the share of its cases that must fail, for a condition to join the callers of one place
_MIN_PART = 6  # failures with one pattern of errors, to become a group of their own; also a tenth of their group
_MIN_PURITY = 0.8  # how well a condition must agree with a pattern of errors, to split a group by that pattern
# Patterns of errors that point at one cause, in whichever op they appear.
_TELLING_PATTERNS = ("unwritten", "swapped_ties", "large_values", "half_precision")


@dataclass
class Group:
    """Failures that probably have one cause.

    Attributes:
        members: The failures. Those that are typical of the group come first, and among those the smallest.
        condition: What sets them apart, or "" if nothing is known.
        cast: If a faulty final cast is the cause, its dtype and the direction in which it rounds.
        inside, outside: The numbers of failing and of passing cases that meet the condition, and that do not. These are
            cases of the members' ops. Failures with another known cause are not counted.
        total: The number of all the passing and failing cases of those ops.
        outer: The failing modules of a model that contain a member. They are in none of the counts.
    """

    members: list[Outcome]
    condition: str = ""
    cast: Cast | None = None
    inside: tuple[int, int] = (0, 0)
    outside: tuple[int, int] = (0, 0)
    total: int = 0
    outer: list[Outcome] = field(default_factory=list)


@dataclass
class _Population:
    """The cases of some ops, which failures are compared with. Its features are computed when first needed."""

    outcomes: list[Outcome]
    by_argument: bool  # as for `features_of`
    total: int  # as in Group
    _features: list[Feature] | None = None
    _indices: dict[Outcome, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.passing = [outcome for outcome in self.outcomes if outcome.result.status == "pass"]

    def indices(self, outcomes: Iterable[Outcome]) -> "np.ndarray[tuple[int], np.dtype[np.intp]]":
        self._indices = self._indices or {outcome: index for index, outcome in enumerate(self.outcomes)}
        return np.fromiter(map(self._indices.__getitem__, outcomes), np.intp)

    def rules(self, failing: Sequence[Outcome], margin: float, others: Sequence[Outcome] = ()) -> list[Rule]:
        """Return the rules that set ``failing`` apart from ``others``, which by default are the passing cases."""
        failing, passing = _distinct(failing), _distinct(others or self.passing)
        if len(failing) < _MIN_GROUP or not passing:
            return []
        if self._features is None:
            self._features = features_of(self.outcomes, self.by_argument)
        symptoms = [outcome.symptom for outcome in failing if outcome.symptom and not others]
        return find_rules(self._features, self.indices(failing), self.indices(passing), symptoms, margin)

    def group(self, members: list[Outcome], rule: Rule | None = None, others: Sequence[Outcome] = ()) -> Group:
        """Return ``members`` as a group with its counts. ``others`` are unexplained failures that it does not cover."""
        if not rule:
            return Group(members, outside=(len(members), len(self.passing)), total=self.total)
        holds = rule.holds[self.indices(members)].tolist()
        failures, passes = sum(holds), int(rule.holds[self.indices(self.passing)].sum())
        outside = len(members) - failures + len(others), len(self.passing) - passes
        members = [member for is_met in (True, False) for member, met in zip(members, holds) if met == is_met]
        return Group(members, rule.text, None, (failures, passes), outside, self.total)


def _distinct(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Return one of ``outcomes`` for each call. The same call under several names is only one piece of evidence."""
    return list({(item.result.hash, item.result.traits.get("format")): item for item in outcomes}.values())


def _smallest_first(outcome: Outcome) -> tuple[int, str]:
    return outcome.size, outcome.result.case


def _frequent(texts: Iterable[str]) -> list[str]:
    """Return the signatures that enough of ``texts`` have to make a group, the most common first."""
    counts = Counter(texts)
    return [text for text, count in counts.most_common() if text and count >= max(_MIN_PART, counts.total() / 10)]


def _by(outcomes: Iterable[Outcome], key: Callable[[Outcome], _Key]) -> dict[_Key, list[Outcome]]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[key(outcome)].append(outcome)
    return groups


def _op(outcome: Outcome) -> str:
    """Return the op of a case. All programs count as one op."""
    return PROGRAMS if outcome.family == PROGRAMS else outcome.result.op


def _symptom(outcome: Outcome) -> Symptom:
    assert outcome.symptom
    return outcome.symptom


class Grouping:
    """Groups failures of one mode. ``outcomes`` has all its passes and failures, at least of the failing families."""

    def __init__(self, outcomes: Iterable[Outcome]) -> None:
        # A call that must raise says nothing about the valid calls if it passes.
        counted = (item for item in outcomes if item.result.status != "pass" or "raises" not in item.result.traits)
        self._by_op = _by(sorted(counted, key=lambda outcome: outcome.result.case), _op)
        self._populations: dict[tuple[tuple[str, ...], bool], _Population] = {}
        self._margin = _MARGIN

    def groups(self, failures: Iterable[Outcome]) -> list[Group]:
        """Return groups that hold each of ``failures`` exactly once. Any other failures are left out of the counts."""
        failures = sorted(failures, key=_smallest_first)
        outer = outer_failures(failures)
        groups = self._groups([failure for failure in failures if failure not in outer])
        group_of = {member: group for group in groups for member in group.members}
        for failure in filter(outer.__contains__, failures):
            group_of[outer[failure]].outer.append(failure)
        return groups

    def _groups(self, failures: list[Outcome]) -> list[Group]:
        """Return the groups of ``failures``, by the steps at the top of this file."""
        self._margin = _MARGIN + math.log(len({outcome.family for outcome in failures}) or 1)
        groups = list(self._by_ending([outcome for outcome in failures if outcome.ending]))
        casts, wrong = faulty_casts([outcome for outcome in failures if outcome.symptom])
        for cast, members in casts.items():
            groups.append(group := self._described(members))
            group.cast = cast
        ruled, left = [], []
        for members in _by(wrong, lambda outcome: outcome.family).values():
            found, rest = self._by_rules(members)
            ruled += [part for group in found for part in self._split(group, rest)]
            left += rest
        return groups + self._joined_across_families(ruled) + self._what_is_left(left)

    def _population(self, members: Sequence[Outcome]) -> _Population:
        """Return the cases of the ops of ``members``. Crashes have fewer facts, so they are included only if needed."""
        ops, has_values = tuple(sorted(set(map(_op, members)))), all(member.has_values for member in members)
        if (ops, has_values) not in self._populations:
            by_argument = len({self._by_op[op][0].family for op in ops}) <= _MAX_FAMILIES_BY_ARGUMENT
            outcomes = [outcome for op in ops for outcome in self._by_op[op]]
            compared = [outcome for outcome in outcomes if outcome.has_values or not has_values]
            self._populations[ops, has_values] = _Population(compared, by_argument, len(outcomes))
        return self._populations[ops, has_values]

    def _described(self, members: list[Outcome]) -> Group:
        """Return ``members`` as one group, with the condition that covers them if there is one."""
        population = self._population(members)
        rules = population.rules(members, self._margin)[:2]
        rules = rules[: 1 if sum(rule.terms for rule in rules) > MAX_TERMS else 2]  # a longer text would be a guess
        indices = population.indices(members)
        for count in range(1, len(rules) + 1):
            holds = np.any([rule.holds for rule in rules[:count]], axis=0)
            if holds[indices].mean() >= _MIN_COVERAGE and (count == len(rules) or holds[indices].all()):
                return population.group(members, Rule(", or ".join(rule.text for rule in rules[:count]), holds, count))
        return population.group(members)

    def _by_ending(self, failures: list[Outcome]) -> Iterator[Group]:
        """Yield the groups of the ``failures`` that gave no result to compare.

        A helper may raise one message for several faults. So if a few callers reach a place, and no single condition
        explains all of them, each caller gets a group. Where no place is known for a crash, the op is the caller.
        """

        def place(outcome: Outcome) -> Hashable:
            assert outcome.ending
            return outcome.ending._replace(frames=outcome.ending.frames[:1])

        def caller(outcome: Outcome) -> Hashable:
            assert outcome.ending
            return outcome.ending.frames or (outcome.ending.kind not in ("error", "xpass") and outcome.family)

        for members in _by(failures, place).values():
            if members[0].result.status == "xpass" or (members[0].ending and members[0].ending.kind == "accepted"):
                yield Group(members)  # the passing cases are of another kind, so nothing is compared
                continue
            whole, parts = self._described(members), _by(members, caller)
            is_one = whole.inside[0] >= _MIN_PRECISION * max(sum(whole.inside), len(members))
            if (is_one and ", or " not in whole.condition) or not 1 < len(parts) <= _MAX_CALLERS:
                yield whole
            else:
                yield from map(self._described, parts.values())

    def _by_rules(self, failures: list[Outcome]) -> tuple[list[Group], list[Outcome]]:
        """Return a group for each rule that sets some wrong results apart, and the ``failures`` that meet no rule.

        A failure that meets several rules goes to the one whose other failures look most like it.
        """
        population = self._population(failures)
        if not (rules := population.rules(failures, self._margin)):
            return [], failures
        holds = np.array([rule.holds[population.indices(failures)] for rule in rules]).T
        met = [np.flatnonzero(row).tolist() for row in holds]
        members: list[list[Outcome]] = [[] for _ in rules]
        for failure, indices in zip(failures, met):
            if len(indices) == 1:
                members[indices[0]].append(failure)
        seen = [Counter(item for member in group for item in enumerate(_symptom(member))) for group in members]
        sizes = list(map(len, members))
        for failure, indices in zip(failures, met):
            if len(indices) > 1:  # these come last, so that a group's first case has no other fault
                items = list(enumerate(_symptom(failure)))
                likeness = [math.prod((seen[i][item] + 0.5) / (sizes[i] + 2) for item in items) for i in indices]
                members[indices[likeness.index(max(likeness))]].append(failure)
        left = [failure for failure, indices in zip(failures, met) if not indices]
        return [population.group(group, rule, left) for group, rule in zip(members, rules) if group], left

    def _split(self, group: Group, unexplained: list[Outcome]) -> list[Group]:
        """Return ``group`` in parts, if conditions separate its patterns of errors. Otherwise return it whole.

        One rule may cover several faults, since their conditions may be next to each other or inside each other.
        ``unexplained`` has the failures of the same family that no rule covers.
        """
        population, members, parts = self._population([*group.members, *unexplained]), group.members, []
        signature_of = dict(zip(members, signatures(members)))
        for signature in _frequent(signature_of.values()):
            alike = [item for item in members if signature_of[item] == signature]
            others = [item for item in members if signature_of[item] != signature]
            for rule in population.rules(alike, self._margin, others)[:1] if len(others) >= _MIN_PART else ():
                holds = dict(zip(members, rule.holds[population.indices(members)].tolist()))
                agreeing, covered = sum(holds[item] for item in alike), sum(holds.values())
                if agreeing >= _MIN_PURITY * max(len(alike), covered) and len(members) - covered >= _MIN_PART:
                    parts.append([item for item in members if holds[item]])
                    members = [item for item in members if not holds[item]]
        if not parts:
            return [group]
        groups = [self._described(sorted(part, key=_smallest_first)) for part in [*parts, members]]
        return groups if len({part.condition for part in groups}) == len(groups) else [group]

    def _joined_across_families(self, groups: list[Group]) -> list[Group]:
        """Return ``groups``, with those joined that many families have with the same symptom and condition.

        They stay apart unless one condition, or one precision profile, also describes them together.
        """
        alike: dict[tuple[str, str, str], list[Group]] = defaultdict(list)
        for group in groups:
            (problem, pattern), _ = Counter(_symptom(member)[:2] for member in group.members).most_common(1)[0]
            condition = "" if pattern.startswith(PROFILE) else re.sub("`[^`]*`|the first input", "", group.condition)
            alike[problem, pattern, condition].append(group)
        joined = []
        for (_, pattern, _), similar in alike.items():
            if len({group.members[0].family for group in similar}) >= _MIN_JOINED_FAMILIES:
                members = (member for group in similar for member in group.members)
                whole = self._described(sorted(members, key=_smallest_first))
                if whole.condition or pattern.startswith(PROFILE):
                    similar = [whole]
            joined += similar
        return joined

    def _what_is_left(self, failures: list[Outcome]) -> list[Group]:
        """Return groups for the wrong results that no rule of their own family covers."""
        groups, few = [], []
        for members in _by(failures, lambda outcome: outcome.family).values():
            if len(members) >= _MIN_GROUP and not self._population(members).passing:  # the whole op is wrong
                groups += self._split(self._population(members).group(members), [])
            else:
                few += members
        if len({outcome.family for outcome in few}) > _MAX_FAMILIES_BY_ARGUMENT:
            found, few = self._by_rules(few)
            for group in found:
                families = {member.family for member in group.members}
                if group.inside[0] >= group.inside[1] and len(families) >= _MIN_FAMILIES:
                    groups.append(self._described(group.members))
                else:  # the rule may only have recognised an op
                    few += group.members
        return groups + [self._population(members).group(members) for members in _unexplained(few)]


def _unexplained(failures: list[Outcome]) -> list[list[Outcome]]:
    """Split ``failures`` into a few lists by their symptoms and families.

    A telling symptom makes one list if several families show it. So does a precision profile. Within a family, each
    frequent pattern of errors makes a list.
    """

    def telling(outcome: Outcome) -> str:
        problem, pattern = _symptom(outcome)[:2]
        is_telling = pattern in _TELLING_PATTERNS or pattern.startswith(PROFILE)
        return problem if problem not in (VALUES, GRADIENTS) else pattern * is_telling

    lists, rest = [], []
    for symptom, members in _by(failures, telling).items():
        count = len(members) if symptom.startswith(PROFILE) else len({member.family for member in members})
        if symptom and count >= _MIN_FAMILIES:
            lists.append(members)
        else:
            rest += members
    by_family: list[list[Outcome]] = []
    for members in _by(rest, lambda outcome: outcome.family).values():
        texts = signatures(members)
        frequent = _frequent(texts)
        part_of = {member: text if text in frequent else "" for member, text in zip(members, texts)}
        parts = _by(members, part_of.__getitem__)
        if frequent and len(parts[""]) < _MIN_GROUP:
            parts[frequent[0]] += parts.pop("")
        by_family += parts.values()
    small = [group for group in by_family if len(group) < _MIN_GROUP]
    if len(small) > _MAX_SMALL_GROUPS:
        by_family = [group for group in by_family if len(group) >= _MIN_GROUP] + [sum(small, [])]
    return [sorted(group, key=_smallest_first) for group in lists + by_family]
