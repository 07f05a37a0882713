"""What differs between two baselines, or between two runs."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

# Worst first.
GOLDEN_CHANGES = ("changed", "redefined", "removed", "added", "within_budget", "identical")
RUN_CHANGES = (
    "regressed",
    "removed",
    "added",
    "slower",
    "reference_moved",
    "drifted",
    "rerouted",
    "faster",
    "passes_elsewhere",
    "fixed",
    "unchanged",
)
QUIET_CHANGES = ("identical", "unchanged")


class Change(msgspec.Struct, omit_defaults=True, gc=False):
    """One case between two baselines, or one case and mode between two runs."""

    case: str
    change: str
    mode: str = ""
    op: str = ""
    dtype: str = ""
    fails: bool = False  # whether it makes the diff exit 1
    detail: str = ""
    versions: str = ""
    moved: int = 0
    total: int = 0
    ulps: float | None = 0.0
    before: str = ""  # statuses
    after: str = ""
    score_before: float | None = 0.0
    score_after: float | None = 0.0
    time_before: float = 0.0  # medians, where they can be compared
    time_after: float = 0.0


@dataclass
class Diff:
    old: str
    new: str
    order: tuple[str, ...]
    changes: list[Change] = field(default_factory=list)
    versions: list[str] = field(default_factory=list)
    incidents: list[str] = field(default_factory=list)  # new crashes that no one case owns
    doubts: list[str] = field(default_factory=list)  # what the new run could not check
    notes: list[str] = field(default_factory=list)

    @property
    def counts(self) -> dict[str, int]:
        counts = Counter(it.change for it in self.changes)
        return {change: counts[change] for change in self.order if counts[change]}

    @property
    def exit_code(self) -> int:
        if self.doubts:
            return 2
        return 1 if self.incidents or any(it.fails for it in self.changes) else 0


def describe_versions(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    keys = (key for key in {**old, **new} if old.get(key) != new.get(key))
    return ", ".join(f"{key} {old.get(key, 'unset')} -> {new.get(key, 'unset')}" for key in keys)
