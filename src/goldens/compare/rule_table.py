"""The table of rules, which says where the code of each rule is. docs/verdicts.md gives their formulas.

A rule is one way to judge the values of a tensor. It has two parts:

- Its record is a dataclass with the data that a golden stores for a tensor. Its method ``judge`` scores a result.
- Its deriving module has a function ``derive``, which builds that record at recording.

The table names both parts, and imports them only on demand. Code that only lists goldens needs just the versions, and a
machine that replays never loads the deriving code.

execution/budgets/rules/choose.py calls the deriving modules. compare/call.py calls the judges, with the precision
profiles (the less accurate kernel designs that the user allows) that compare/options.py takes from the policy. A
device's ``wanted_switches`` gets the same profiles.
"""

import importlib
from typing import TYPE_CHECKING, Any, NamedTuple

from goldens.errors import Stale

if TYPE_CHECKING:
    from goldens.compare.rules.base import Expected


class Rule(NamedTuple):
    """One version of one rule. Goldens store its ``name`` and ``version``."""

    name: str
    version: int
    record: str  # the dotted path of the record's class, relative to the package `goldens`
    # The dotted path of the deriving module. It is None for an older version, which is only replayed, and for a rule
    # whose record does not come from a trace of the call (the list of ATen ops that it ran).
    derived_in: str | None


# At recording, each tensor goes to the first rule that accepts it. `calibrated` accepts all that are left.
RULES = (
    Rule("random", 1, record="compare.rules.random.Random", derived_in="execution.budgets.rules.random"),
    Rule("ties", 3, record="compare.rules.ties.Ties", derived_in="execution.budgets.rules.ties"),
    Rule("quantised", 1, record="compare.rules.quantised.Quantised", derived_in="execution.budgets.rules.quantised"),
    Rule("exact", 2, record="compare.rules.exact.Exact", derived_in="execution.budgets.rules.exact"),
    Rule("factors", 2, record="compare.rules.factors.Factors", derived_in="execution.budgets.rules.factors"),
    Rule("sum", 2, record="compare.rules.sum.Sum", derived_in="execution.budgets.rules.sum"),
    Rule(
        "calibrated", 3, record="compare.rules.calibrated.Calibrated", derived_in="execution.budgets.rules.calibrated"
    ),
    Rule("given", 1, record="compare.rules.given.Given", derived_in=None),  # the case supplies the data
    # Older versions. If two versions share a record class, they differ only in how the record is derived.
    Rule("ties", 2, record="compare.rules.ties.Ties", derived_in=None),
    Rule("calibrated", 2, record="compare.rules.calibrated.Calibrated", derived_in=None),
    Rule("ties", 1, record="compare.rules.ties.Ties", derived_in=None),
    Rule("exact", 1, record="compare.rules.exact.Exact", derived_in=None),
    Rule("factors", 1, record="compare.rules.factors_v1.FactorsV1", derived_in=None),
    Rule("sum", 1, record="compare.rules.sum.Sum", derived_in=None),
    Rule("calibrated", 1, record="compare.rules.calibrated_v1.CalibratedV1", derived_in=None),
)

_PACKAGE = __name__.partition(".")[0]  # the copy in a repro folder has another package name


def find_rule(name: str, version: int) -> Rule:
    """Return the rule with this ``name`` and ``version``. Raise ``Stale`` if this release does not have it."""
    for rule in RULES:
        if (rule.name, rule.version) == (name, version):
            return rule
    raise Stale(f"the golden needs rule {name} version {version}; upgrade goldens")


def is_outdated(name: str, version: int) -> bool:
    """Return whether the rule has a newer version than ``version``. If so, ``goldens record`` upgrades the golden."""
    return any(rule.name == name and rule.version > version for rule in RULES)


def rule_of(expected: "Expected") -> Rule:
    """Return the newest rule whose record class is exactly the class of the record ``expected``."""
    return next(rule for rule in RULES if record_class_of(rule) is type(expected))


def record_class_of(rule: Rule) -> "type[Expected]":
    """Import and return the record class of ``rule``."""
    module, _, name = rule.record.rpartition(".")
    return getattr(importlib.import_module(f"{_PACKAGE}.{module}"), name)


def derive_functions() -> list[Any]:
    """Import and return the ``derive`` function of each rule that has one, in the order in which to try them."""
    return [importlib.import_module(f"{_PACKAGE}.{rule.derived_in}").derive for rule in RULES if rule.derived_in]
