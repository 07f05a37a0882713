"""Errors that mean "could not check". Each message names a cause and a remedy."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Literal


class GoldensError(Exception):
    """Bad usage, a bad file or no device. Commands exit 2 on it."""


class UnusableGolden(GoldensError):
    """A golden or stored input that no verdict may rest on. `status` is what a replay reports."""

    status: Literal["missing", "stale", "corrupt"]


class Missing(UnusableGolden):
    status = "missing"


class Stale(UnusableGolden):
    status = "stale"


class Corrupt(UnusableGolden):
    status = "corrupt"


class Unrecordable(GoldensError):
    """A call with no single right result. `kind` groups such refusals in summaries."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def suggest(word: str, valid: Iterable[str]) -> str:
    """The end of a message about a word that is not among `valid`."""
    choices = sorted(valid)
    if nearest := get_close_matches(word, choices, n=1, cutoff=0.6):
        return f"did you mean '{nearest[0]}'?"
    if not choices:
        return "there are none"
    return "choose from " + ", ".join(choices[:24]) + (", ..." if len(choices) > 24 else "")


def first_and_more(names: Sequence[str]) -> str:
    return names[0] + f" and {len(names) - 1:,} more" * (len(names) > 1)


def check_keys(table: Iterable[str], valid: Iterable[str], what: str = "key") -> None:
    for key in table:
        if key not in valid:
            raise GoldensError(f"unknown {what} '{key}'; {suggest(str(key), valid)}")


def check_format(found: object, supported: int, what: str) -> None:
    if type(found) is not int or found < 1:
        raise Corrupt(f"{what} has no valid format version; restore it from a good copy")
    if found > supported:
        raise Stale(f"{what} has format version {found}, and this goldens reads up to {supported}; upgrade goldens")


def describe(error: BaseException, limit: int = 1500) -> str:
    text = f"{type(error).__name__}: {error}".strip()
    return text if len(text) <= limit else text[:limit] + " ..."
