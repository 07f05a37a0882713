"""The selected cases of a store, each with its line in the baseline."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from goldens.errors import GoldensError, Missing, Stale
from goldens.model.case import CaseData
from goldens.store.manifest import Entry
from goldens.store.store import Store
from goldens.suites.catalog import Suite, load_suite, suite_files
from goldens.suites.selection import Selection


@dataclass
class Picked:
    suite: Suite
    cases: list[CaseData]
    entries: dict[str, Entry]

    def entry(self, case: CaseData) -> Entry:
        """The case's manifest line, if it describes the case as it is now."""
        entry = self.entries.get(case.name)
        if self.suite.stale:
            raise Stale(f"{self.suite.label} has changed since it was recorded; run `goldens record`")
        if entry is None:
            raise Missing("it has no golden in this baseline; run `goldens record`")
        if entry.hash != case.hash:
            raise Stale("the case was edited since it was recorded; run `goldens record`")
        if case.uses_code and entry.code != self.suite.digest:
            raise Stale(
                f"its golden is from an earlier {self.suite.label}; run `goldens record`, and --accept any change"
            )
        return entry

    def orphans(self) -> list[str]:
        """Recorded names that the case file no longer has."""
        return sorted(self.entries.keys() - {case.name for case in self.suite.cases})


def pick(store: Store, selection: Selection, warn: Callable[[str], None] | None = None) -> Iterator[Picked]:
    """Suite by suite. A Python suite that has changed may hold other cases now, so it always comes too."""
    store.require_baseline()
    lost = [f"suite {name}" for name in lost_suites(store, selection)] if warn else []
    for name, file in suite_files(store).items():
        if not selection.may_touch(name):
            continue
        suite = load_suite(store, name, file)
        cases = selection.pick(suite.cases)
        if suite.stale and not cases:
            raise GoldensError(
                f"{suite.label} is new or has changed, so its cases are not known; run `goldens record {name}`"
            )
        if cases:
            picked = Picked(suite, cases, store.manifest(name))
            lost += picked.orphans() if warn and selection.takes_whole(name) else []
            yield picked
    selection.check()
    if warn and lost:  # a case file that was cut off or deleted must not shrink a run in silence
        names = lost[0] + f" and {len(lost) - 1} more" * (len(lost) > 1)
        warn(f"warning: {names}: recorded, but in no case file; restore it, or run `goldens record` to forget them")


def lost_suites(store: Store, selection: Selection) -> list[str]:
    """Recorded suites whose case file is gone."""
    files = suite_files(store)
    return [name for name in store.recorded_suites() if name not in files and selection.takes_whole(name)]


def pick_one(store: Store, term: str) -> tuple[Picked, CaseData]:
    found = [(picked, case) for picked in pick(store, Selection([term])) for case in picked.cases]
    exact = [pair for pair in found if pair[1].name == term]
    if not exact and len({case.hash for _, case in found}) > 1:
        names = "".join(f"\n  {case.name}" for _, case in found[:10]) + "\n  ..." * (len(found) > 10)
        raise GoldensError(f"'{term}' selects {len(found)} cases; name one of them:{names}")
    return (exact or found)[0]
