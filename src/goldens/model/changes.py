"""The result of ``goldens diff``: what differs between two baselines, or between two runs.

workflows/diff.py fills these in for baselines, and runs/diffing.py for runs. docs/upgrading.md explains each kind of
change.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from goldens.model.causes import Cause
from goldens.model.modules import ModuleCall

# The kinds of change between two baselines, and between two runs. The worst comes first.
GOLDEN_CHANGES = ("changed", "redefined", "removed", "added", "within_budget", "identical")
RUN_CHANGES = (
    "regressed",
    "removed",
    "added",
    "slower",
    "skipped",
    "reference_moved",
    "drifted",
    "rerouted",
    "faster",
    "passes_elsewhere",
    "fixed",
    "unchanged",
)
QUIET_CHANGES = ("identical", "unchanged")  # reports count these, but do not list them


class Change(msgspec.Struct, omit_defaults=True, gc=False):
    """How one case differs between two baselines, or one case in one mode between two runs.

    The field names are the keys of ``diff --json``.
    """

    case: str
    change: str  # one of GOLDEN_CHANGES or RUN_CHANGES
    mode: str = ""
    op: str = ""
    dtype: str = ""
    fails: bool = False  # whether it makes the diff exit with status 1
    detail: str = ""
    versions: str = ""  # how the two recording environments differ
    # For baselines:
    moved: int = 0  # the number of elements that differ, out of `total`
    total: int = 0
    ulps: float | None = 0.0  # the largest difference; None if it has no size, as from a number to NaN
    # For runs:
    before: str = ""  # the status in the old run
    after: str = ""  # the status in the new run
    score_before: float | None = 0.0  # the fraction of the budget used; None if beyond any budget
    score_after: float | None = 0.0
    time_before: float = 0.0  # the median time of a call in seconds, if the two times can be compared
    time_after: float = 0.0
    cause: str = ""  # for a new failure: the sentence about its likely cause
    # For both, if they are known:
    inner_ops: tuple[str, ...] = ()  # the ops that the case's program calls
    module: ModuleCall | None = None  # where in a model the case was captured


@dataclass
class Diff:
    """All the differences between two baselines or two runs. ``old`` and ``new`` say which were compared."""

    old: str
    new: str
    order: tuple[str, ...]  # GOLDEN_CHANGES or RUN_CHANGES
    changes: list[Change] = field(default_factory=list)
    versions: list[str] = field(default_factory=list)  # descriptions of how the environments or the code differ
    incidents: list[str] = field(default_factory=list)  # new crashes that cannot be blamed on one case
    unchecked_reasons: list[str] = field(default_factory=list)  # a message for each thing that could not be checked
    notes: list[str] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)  # of the failures that are new, between two runs

    @property
    def counts(self) -> dict[str, int]:
        """The number of changes of each kind that occurs, worst first."""
        counts = Counter(entry.change for entry in self.changes)
        return {change: counts[change] for change in self.order if counts[change]}

    @property
    def exit_code(self) -> int:
        """2 if something could not be checked, 1 if a change fails or there is a new crash, and 0 otherwise."""
        if self.unchecked_reasons:
            return 2
        return 1 if self.incidents or any(entry.fails for entry in self.changes) else 0


def describe_versions(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """Return the entries that differ between two environments, as in "torch 2.7 -> 2.8". Return "" if none do."""
    keys = (key for key in {**old, **new} if old.get(key) != new.get(key))
    return ", ".join(f"{key} {old.get(key, 'unset')} -> {new.get(key, 'unset')}" for key in keys)
