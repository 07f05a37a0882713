"""The selected cases, and whether each has its golden."""

from collections.abc import Iterator
from typing import NamedTuple

from goldens.engine.planning import pick
from goldens.errors import UnusableGolden
from goldens.model.case import CaseData
from goldens.store.store import Store
from goldens.suites.selection import Selection


class Listed(NamedTuple):
    case: CaseData
    file: str | None
    state: str  # recorded, missing or stale


def listed(store: Store, selection: Selection) -> Iterator[Listed]:
    for picked in pick(store, selection):
        for case in picked.cases:
            try:
                yield Listed(case, picked.entry(case).file, "recorded")
            except UnusableGolden as error:
                yield Listed(case, None, error.status)
