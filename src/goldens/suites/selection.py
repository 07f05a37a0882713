"""Choosing cases by suite, name, hash prefix and tag."""

import re
from collections.abc import Iterable, Sequence

from goldens.errors import GoldensError, suggest
from goldens.model.case import CaseData
from goldens.model.policy import name_matches, wildcard

OPT_IN_TAG = "huge"


class Selection:
    """Remembers what matched, since a misspelt term must not quietly shrink a run."""

    def __init__(self, terms: str | Sequence[str] = (), tags: str | Sequence[str] = ()) -> None:
        self.terms = [terms] if isinstance(terms, str) else list(terms)
        self.tags = [tags] if isinstance(tags, str) else list(tags)
        self._unmatched_terms, self._unmatched_tags = set(self.terms), set(self.tags)
        self._names_seen: set[str] = set()
        self._tags_seen: set[str] = set()
        self._count = 0

    def may_touch(self, suite: str) -> bool:
        self._names_seen.add(suite)
        return not self.terms or any(_may_name(term, suite) for term in self.terms)

    def takes_whole(self, suite: str) -> bool:
        return not self.tags and (not self.terms or suite in self.terms)

    def may_take(self, name: str, case_hash: str) -> bool:
        """For a case whose tags are not known."""
        return not self.terms or any(name_matches(term, name) or _is_prefix(term, case_hash) for term in self.terms)

    def pick(self, cases: Iterable[CaseData]) -> list[CaseData]:
        """The selected cases, in name order."""
        picked = []
        for case in cases:
            terms = [term for term in self.terms if name_matches(term, case.name) or _is_prefix(term, case.hash)]
            if self.terms and not terms:
                if len(self._names_seen) < 2000:
                    self._names_seen.add(case.name.partition("[")[0])
                continue
            self._tags_seen.update(case.tags)
            tags = set(self.tags).intersection(case.tags)
            asked_for = OPT_IN_TAG in tags or case.name in terms
            if (self.tags and not tags) or (OPT_IN_TAG in case.tags and not asked_for):
                continue
            self._unmatched_terms.difference_update(terms)
            self._unmatched_tags -= tags
            picked.append(case)
        self._count += len(picked)
        return sorted(picked, key=lambda case: case.name)

    def check(self) -> None:
        """Call once every suite has been offered to `pick`."""
        if self._unmatched_tags and self._tags_seen:
            tag = min(self._unmatched_tags)
            raise GoldensError(f"no selected case has the tag '{tag}'; {suggest(tag, self._tags_seen)}")
        if self._unmatched_terms:
            term = min(self._unmatched_terms)
            narrowed = " with those tags" if self.tags else ""
            hint = suggest(term, self._names_seen - {term})
            raise GoldensError(f"nothing is selected by '{term}'{narrowed}; {hint} (`goldens list` shows every case)")
        if not self._count:
            raise GoldensError(
                "nothing is selected; see `goldens list`, or add a case file to the store's cases/ folder"
            )


def _is_prefix(term: str, case_hash: str) -> bool:
    return len(term) >= 4 and case_hash.startswith(term)


def _may_name(term: str, suite: str) -> bool:
    first = term.partition("/")[0]
    if "*" in first:
        return bool(wildcard(first.partition("*")[0] + "*").fullmatch(suite))
    return first == suite or bool(re.fullmatch("[0-9a-f]{4,64}", term))
