"""Splits the cases of a replay into shards of about equal cost, for `goldens replay --shard I/N`.

The split depends only on the cases and the modes, so every machine computes the same split.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from goldens.errors import GoldensError
from goldens.model.case import CaseData
from goldens.model.traits import with_neighbours

# The fixed cost of one eager case, and of one compiled case. Each is the number of input bytes that takes as long.
_CASE_COST = 1 << 20
_COMPILE_COST = 1 << 30


def parse_shard(text: str) -> tuple[int, int]:
    """Return (I, N) for the text "I/N". Raise ``GoldensError`` unless 1 <= I <= N <= 10,000."""
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count) <= 10_000):
        raise GoldensError(f"--shard takes I/N with I from 1 to N, such as 2/3, not '{text}'")
    return int(index), int(count)


def take_shard(cases: Sequence[CaseData], modes: Sequence[str], shard: tuple[int, int]) -> list[CaseData]:
    """Return the cases of one shard, in their original order. ``shard`` is (index, count), with the index from 1.

    This is longest-processing-time-first scheduling (R. L. Graham, "Bounds on Multiprocessing Timing Anomalies", 1969).
    The cases are taken from the most costly to the least, and each goes to the shard with the lowest total so far. The
    cost of a case is its input bytes plus a fixed cost, summed over ``modes``. If one mode is dynamic, all the cases of
    an op stay together, because they share one compilation. A case also stays with its neighbours.

    Raises ``GoldensError`` if the shard would be empty.
    """
    index, count = shard
    if count == 1:
        return list(cases)

    first_of_chain = {case.name: chain[0].name for chain in with_neighbours(cases) for case in chain}

    def group_of(case: CaseData) -> str:
        """Return the key of the group of cases that must stay in one shard with ``case``."""
        return case.op if "dynamic" in modes else first_of_chain[case.name]

    costs: dict[str, int] = defaultdict(int)
    for case in cases:
        costs[group_of(case)] += sum(
            case.input_bytes + (_CASE_COST if mode == "eager" else _COMPILE_COST) for mode in modes
        )
    # `loads` is a heap of (total cost so far, shard number).
    loads, in_this_shard = [(0, number) for number in range(1, count + 1)], set()
    for name in sorted(costs, key=lambda name: (-costs[name], name)):
        load, number = loads[0]
        heapq.heapreplace(loads, (load + costs[name], number))
        if number == index:
            in_this_shard.add(name)
    if not in_this_shard:
        raise GoldensError(f"shard {index}/{count} is empty, since the work splits only {len(costs)} ways; use fewer")
    return [case for case in cases if group_of(case) in in_this_shard]
