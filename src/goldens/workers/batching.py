"""Splitting cases into batches for the workers of ``record`` and ``replay``.

Small cases share a batch, which saves messages. Cases with the same large input share a batch, so that the worker
builds that input only once. A case shares a batch with its neighbours, which must run straight after it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from goldens.model.case import CaseData
from goldens.model.traits import with_neighbours

_MAX_CASES = 64  # in one batch


def batches_of(cases: Sequence[CaseData], jobs: int, most: int = _MAX_CASES) -> Iterator[list[CaseData]]:
    """Yield ``cases`` in batches of at most ``most`` and their neighbours, sized to keep ``jobs`` workers busy.

    Cases that use no Python code come first. Those that use a Python suite's functions follow, one suite at a time,
    because each suite needs its own workers.
    """
    by_code: dict[str, list[CaseData]] = defaultdict(list)
    for case in cases:
        by_code[case.suite if case.uses_code else ""].append(case)
    for suite in sorted(by_code):
        yield from _batches_by_input(by_code[suite], jobs, most)


def _batches_by_input(cases: Sequence[CaseData], jobs: int, max_cases: int) -> Iterator[list[CaseData]]:
    """Yield the batches that share a large input, and then the small cases in about four batches for each worker.

    The batches with the most input bytes come first, so that no worker is left with a long batch at the end.
    """
    by_input: dict[str, list[CaseData]] = defaultdict(list)
    for chain in with_neighbours(cases):
        by_input[chain[0].largest_input] += chain
    small = by_input.pop("", [])  # the cases with no large input
    bytes_per_worker = sum(case.input_bytes for group in by_input.values() for case in group) / jobs
    large: list[list[CaseData]] = []
    for group in by_input.values():
        # Split a group only if it exceeds one worker's share by more than a quarter.
        parts = math.ceil(sum(case.input_bytes for case in group) / bytes_per_worker - 0.25) or 1
        large += _split(group, min(max_cases, math.ceil(len(group) / parts)))
    yield from sorted(large, key=lambda group: -sum(case.input_bytes for case in group))
    yield from _split(small, min(max_cases, math.ceil(len(small) / (4 * jobs)) or 1))


def _split(cases: list[CaseData], size: int) -> Iterator[list[CaseData]]:
    """Yield ``cases`` in batches of ``size``. A batch is longer if it would otherwise end before a neighbour."""
    batch: list[CaseData] = []
    for chain in with_neighbours(cases):
        batch += chain
        if len(batch) >= size:
            yield batch
            batch = []
    yield from filter(None, [batch])
