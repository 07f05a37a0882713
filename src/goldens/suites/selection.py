"""Choosing cases by suite, name, hash prefix and tag."""

import re
from collections.abc import Iterable, Sequence

from goldens.errors import GoldensError, suggest
from goldens.model.case import CaseData
from goldens.model.patterns import PatternIndex, names_of_case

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
        self._terms = set(self.terms)
        self._by_name = PatternIndex(self.terms)
        hashes = [term for term in self.terms if re.fullmatch("[0-9a-f]{4,64}", term)]
        self._by_hash = PatternIndex(f"{term}*" for term in hashes)
        # A wildcard may stand for the slash too, and a hash may be in any suite.
        firsts = (term.partition("/")[0] for term in self.terms)
        self._suites = PatternIndex([*(re.sub(r"\*.*", "*", it) for it in firsts), *["*"] * bool(hashes)])

    def may_touch(self, suite: str) -> bool:
        self._names_seen.add(suite)
        return not self.terms or bool(self._suites.matching([suite]))

    def takes_whole(self, suite: str) -> bool:
        return not self.tags and (not self.terms or suite in self._terms)

    def may_take(self, name: str, case_hash: str) -> bool:
        """For a case whose tags are not known."""
        return not self.terms or bool(self._terms_matching(name, case_hash))

    def _terms_matching(self, name: str, case_hash: str) -> set[str]:
        return self._by_name.matching(names_of_case(name)) | {it[:-1] for it in self._by_hash.matching([case_hash])}

    def pick(self, cases: Iterable[CaseData]) -> list[CaseData]:
        """The selected cases, in name order."""
        picked = []
        for case in cases:
            terms = self._terms_matching(case.name, case.hash) if self.terms else set()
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
