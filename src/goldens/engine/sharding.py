"""Splitting a run by cost. It depends on the cases alone, so every machine splits alike."""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from goldens.errors import GoldensError
from goldens.model.case import CaseData

# In bytes of input that take as long to replay.
_CASE_COST = 1 << 20
_COMPILE_COST = 1 << 30


def parse_shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count) <= 10_000):
        raise GoldensError(f"--shard takes I/N with I from 1 to N, such as 2/3, not '{text}'")
    return int(index), int(count)


def take_shard(cases: Sequence[CaseData], modes: Sequence[str], shard: tuple[int, int]) -> list[CaseData]:
    index, count = shard
    if count == 1:
        return list(cases)

    def unit(case: CaseData) -> str:
        return case.op if "dynamic" in modes else case.name

    costs: dict[str, int] = defaultdict(int)
    for case in cases:
        costs[unit(case)] += sum(
            case.input_bytes + (_CASE_COST if mode == "eager" else _COMPILE_COST) for mode in modes
        )
    loads, mine = [(0, number) for number in range(1, count + 1)], set()
    for name in sorted(costs, key=lambda name: (-costs[name], name)):
        load, number = loads[0]
        heapq.heapreplace(loads, (load + costs[name], number))
        if number == index:
            mine.add(name)
    if not mine:
        raise GoldensError(f"shard {index}/{count} is empty, since the work splits only {len(costs)} ways; use fewer")
    return [case for case in cases if unit(case) in mine]
