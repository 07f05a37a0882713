"""Matching names against patterns, in which `*` is the only wildcard, since case names hold brackets."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache

_FEW = 16  # patterns with a wildcard: up to this many are simply tried in turn


@cache
def wildcard(pattern: str) -> re.Pattern[str]:
    """Compile a pattern into a regular expression, for `fullmatch`."""
    return re.compile(".*".join(map(re.escape, re.split(r"\*+", pattern))), re.DOTALL)


def names_of_case(name: str) -> tuple[str, str, str]:
    """Return what a pattern may name: the case, its suite, or its matrix (the name without the brackets)."""
    return name, name.partition("/")[0], name.partition("[")[0]


class PatternIndex:
    """Finds the patterns that match a name, in a time that hardly grows with the number of patterns.

    A pattern with a wildcard is filed under its rarest literal part, and tried only on names that hold that part.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        distinct = set(patterns)
        wild = [it for it in distinct if "*" in it]
        self._plain = distinct.difference(wild)
        self._by_part: dict[str, list[str]] = defaultdict(list)
        uses = Counter(part for pattern in wild for part in set(pattern.split("*")))
        for pattern in wild:
            parts = filter(None, pattern.split("*")) if len(wild) > _FEW else ()
            self._by_part[min(parts, key=lambda part: (uses[part], -len(part)), default="")].append(pattern)
        self._lengths = set(map(len, self._by_part))

    def matching(self, names: Iterable[str]) -> set[str]:
        """Return the patterns that match any of the names."""
        found: set[str] = set()
        for name in names:
            found.update([name] if name in self._plain else ())
            parts = {
                name[at : at + size] for size in self._lengths for at in range(len(name) - size + 1 if size else 1)
            }
            candidates = (pattern for part in parts for pattern in self._by_part.get(part, ()))
            found.update(pattern for pattern in candidates if wildcard(pattern).fullmatch(name))
        return found
