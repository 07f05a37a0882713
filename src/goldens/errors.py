"""The exceptions that mean "could not check", and helpers for writing their messages.

A wrong kernel is not an exception, but a result with the status "fail". Each message here names a cause and a remedy.
"""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Literal


class GoldensError(Exception):
    """Wrong usage, a bad file or a missing device. A command prints the message and exits with status 2."""


class UnusableGolden(GoldensError):
    """A golden or a stored input cannot be used for a verdict. A replay reports ``status`` for its case."""

    status: Literal["missing", "stale", "corrupt"]


class Missing(UnusableGolden):
    """The golden or the stored input does not exist."""

    status = "missing"


class Stale(UnusableGolden):
    """The golden or its file does not fit the current case, the inputs as built here, or this release."""

    status = "stale"


class Corrupt(UnusableGolden):
    """The file is damaged or cannot be read."""

    status = "corrupt"


class Unrecordable(GoldensError):
    """A call cannot be recorded, for example because it has no single correct result.

    ``kind`` is a short phrase, such as "random", by which summaries group these errors.
    """

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def suggestion_for(word: str, valid: Iterable[str]) -> str:
    """Return a hint for a message about an unknown ``word``: the most similar of ``valid``, or a list of them."""
    choices = sorted(valid)
    if nearest := get_close_matches(word, choices, n=1, cutoff=0.6):
        return f"did you mean '{nearest[0]}'?"
    if not choices:
        return "there are none"
    return "choose from " + ", ".join(choices[:24]) + (", ..." if len(choices) > 24 else "")


def first_and_more(names: Sequence[str]) -> str:
    """Return the first of ``names``, and a count of any others, as in "a and 3 more". There must be at least one."""
    return names[0] + f" and {len(names) - 1:,} more" * (len(names) > 1)


def counted(count: int, noun: str) -> str:
    """Return ``count`` and ``noun``, as in "1 case" and "1,200 cases"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def check_keys(table: Iterable[str], valid: Iterable[str], what: str = "key") -> None:
    """Raise ``GoldensError`` if ``table`` has a key that is not in ``valid``. The message calls a key a ``what``."""
    for key in table:
        if key not in valid:
            raise GoldensError(f"unknown {what} '{key}'; {suggestion_for(str(key), valid)}")


def check_format(found: object, supported: int, what: str) -> None:
    """Raise unless ``found``, the format version of the file that ``what`` names, is one that this release reads.

    Raise ``Corrupt`` if it is not a positive integer, and ``Stale`` if it is above ``supported``.
    """
    if type(found) is not int or found < 1:
        raise Corrupt(f"{what} has no valid format version; restore it from a good copy")
    if found > supported:
        raise Stale(f"{what} has format version {found}, and this goldens reads up to {supported}; upgrade goldens")


def describe_exception(error: BaseException, limit: int = 1500) -> str:
    """Return the class name and the message of ``error``, cut off after ``limit`` characters."""
    text = f"{type(error).__name__}: {error}".strip()
    return text if len(text) <= limit else text[:limit] + " ..."
