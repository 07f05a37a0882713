"""Finds the parts of a store that appear to check something, but have no effect. `replay` and `pack` report them.

There are two kinds: a case file in a place that is never read, and a rule of policy.toml that matches no case.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from goldens.engine.planning import SelectedSuite
from goldens.errors import GoldensError
from goldens.model.case import CaseData
from goldens.model.npu import is_chip_name
from goldens.model.policy import PolicyRule, RuleIndex
from goldens.store.store import POLICY_FILE, Store
from goldens.suites.catalog import load_suite, misplaced_suites, suite_files
from goldens.suites.selection import Selection

# Only these kinds of policy rule can be stricter than the default. If a rule of another kind matches nothing, the run
# is stricter than the user intended, which is safe.
_STRICT_ACTIONS = ("repeatable", "batch_invariant", "tolerance")


class UnusedParts(NamedTuple):
    """Messages about case files that are never read, and about strict policy rules that match no case."""

    problems: list[str]  # a check was requested and not made, so the command exits 2
    notes: list[str]  # a tolerance matches nothing, so the cases that it was meant for were judged as usual


def find_unused_parts(
    store: Store, selection: Selection, rules: Sequence[PolicyRule], loaded: Mapping[str, SelectedSuite]
) -> UnusedParts:
    """Return messages about the misplaced case files of ``store``, and its policy ``rules`` that match nothing.

    Case files are checked only if ``selection`` names no suite or case. An unmatched rule that demands identical bits
    is a problem, and any other unmatched tolerance is a note. ``loaded`` has the suites that are already read, by name.

    A bundle gives no messages, because it may hold only a part of its store. `pack` has made this check for it.
    """
    unused = UnusedParts([] if selection.terms or store.is_bundle else misplaced_suites(store), [])
    if not store.is_bundle and (strict_rules := [rule for rule in rules if rule.action in _STRICT_ACTIONS]):
        for rule, message in _unmatched_rules(store, strict_rules, loaded):
            asks_for_same_bits = rule.action != "tolerance" or (rule.rtol == 0 and not rule.atol)
            (unused.problems if asks_for_same_bits else unused.notes).append(message)
    return unused


def _unmatched_rules(
    store: Store, rules: list[PolicyRule], loaded: Mapping[str, SelectedSuite]
) -> Iterator[tuple[PolicyRule, str]]:
    """Yield each rule that matches no case of ``store``, or has a pattern that matches nothing, with a message.

    A name that starts like an Ascend chip's, but is no known chip, counts as such a pattern. A ``[[batch_invariant]]``
    rule matches only the cases that have a batch. A suite that cannot be read matches nothing, and the message says so.
    """
    cases: list[CaseData] = []
    unreadable: list[str] = []
    for name, file in suite_files(store).items():
        try:
            cases += (loaded[name].suite if name in loaded else load_suite(store, name, file)).cases
        except GoldensError as error:
            unreadable.append(str(error))
    for action in dict.fromkeys(rule.action for rule in rules):
        action_rules = [rule for rule in rules if rule.action == action]
        index = RuleIndex(action_rules)
        used_rules: set[str] = set()
        used_patterns: set[str] = set()
        for case in filter(action_rules[0].can_apply_to, cases):
            used_rules.update(rule.label for rule in index.matching(case))
            used_patterns.update(*index.patterns_matching(case))
        for rule in action_rules:
            unmatched = [pattern for pattern in (*rule.cases, *rule.op) if pattern not in used_patterns]
            unmatched += [
                chip for chip in rule.soc if chip.lower().startswith(("ascend", "9", "3")) and not is_chip_name(chip)
            ]
            if unmatched or rule.label not in used_rules:
                yield rule, _describe_unmatched(rule, unmatched, unreadable)


def _describe_unmatched(rule: PolicyRule, patterns: list[str], unreadable: list[str]) -> str:
    """Return the message for a ``rule`` that matches no case, or whose ``patterns`` match nothing.

    ``unreadable`` has the error of each suite that could not be read.
    """
    what = f"'{patterns[0]}' in {rule.label} matches nothing" if patterns else f"{rule.label} matches no case"
    remedy = "fix it by `goldens list`, or remove it"
    if rule.action == "batch_invariant" and not set(patterns[:1]) & set(rule.soc):
        what += " that has a batch of two rows or more"
        remedy = f"give its cases a key such as batch = {{ args = [0], results = [0] }}, {remedy}"
    if unreadable:
        remedy = f"it may be for a suite that cannot be read, so fix that first: {unreadable[0]}"
    return f"{POLICY_FILE}: {what}, so that was not checked; {remedy}"
