"""Grouping cases so that tiny ones share a message, and large ones share an input."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from goldens.model.case import CaseData

_MOST_CASES = 64


def groups(cases: Sequence[CaseData], jobs: int, most: int = _MOST_CASES) -> Iterator[list[CaseData]]:
    """Cases that are data come first, then each suite's functions, since those need workers of their own."""
    by_code: dict[str, list[CaseData]] = defaultdict(list)
    for case in cases:
        by_code[case.suite if case.uses_code else ""].append(case)
    for suite in sorted(by_code):
        yield from _by_input(by_code[suite], jobs, most)


def _by_input(cases: Sequence[CaseData], jobs: int, most: int) -> Iterator[list[CaseData]]:
    """The costliest first, so that no worker is left alone with a long group at the end."""
    by_input: dict[str, list[CaseData]] = defaultdict(list)
    for case in cases:
        by_input[case.largest_input].append(case)
    small = by_input.pop("", [])
    share = sum(case.input_bytes for group in by_input.values() for case in group) / jobs
    large: list[list[CaseData]] = []
    for group in by_input.values():
        parts = math.ceil(sum(case.input_bytes for case in group) / share - 0.25) or 1
        large += _split(group, min(most, math.ceil(len(group) / parts)))
    yield from sorted(large, key=lambda group: -sum(case.input_bytes for case in group))
    yield from _split(small, min(most, math.ceil(len(small) / (4 * jobs)) or 1))


def _split(cases: list[CaseData], size: int) -> Iterator[list[CaseData]]:
    return (cases[start : start + size] for start in range(0, len(cases), size))
