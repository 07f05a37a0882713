"""How many workers this machine's cores, cards and memory allow."""

import math
import os
from pathlib import Path

from goldens.model.tasks import Setup

_WORKER_BYTES = 600 << 20
_COMPILER_BYTES = 900 << 20
_ALONE_ON_A_CARD_BYTES = 2 << 30


def _cgroup(name: str) -> list[str]:
    try:
        return Path("/sys/fs/cgroup", name).read_text().split()
    except OSError:
        return []


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _cgroup("cpu.max") or _cgroup("cpu/cpu.cfs_quota_us") + _cgroup("cpu/cpu.cfs_period_us")
    if len(quota) == 2 and quota[0].isdecimal():
        count = min(count, math.ceil(int(quota[0]) / int(quota[1])))
    return count


def free_memory() -> int:
    import psutil

    limit = _cgroup("memory.max") or _cgroup("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *(int(text) for text in limit if text.isdecimal())])


def default_jobs(setup: Setup, cards: int, case_bytes: int) -> int:
    each = _WORKER_BYTES + _COMPILER_BYTES * bool(setup.backend) + case_bytes
    jobs = min(cores(), free_memory() // each)
    if setup.device != "cpu":
        # A second worker prepares and judges while the first computes. Compiling is nearly all host work.
        per_card = 1 if case_bytes > _ALONE_ON_A_CARD_BYTES else 4 if setup.backend else 2
        jobs = min(jobs, per_card * cards)
    return max(jobs, cards)
