"""Measure the time and the memory of a whole command, for the scripts in this folder."""

import contextlib
import os
import subprocess
import sys
import time
from typing import NamedTuple

import psutil

from tools.support import GOLDENS, ROOT


class Cost(NamedTuple):
    """The wall time and the CPU time of a command, and its peak resident memory in MiB."""

    seconds: float
    peak_megabytes: float  # summed over the process and all its descendants, with each shared page counted once
    parent_megabytes: float  # of the first process alone
    cpu_seconds: float  # of the process and all the descendants that it has waited for


def measure(command, allow=(0,)):
    """Run ``command``, and return its ``Cost``. End the script if the exit status is not in ``allow``.

    Memory is sampled every 50 ms, and the list of child processes is updated every 200 ms. After 50 seconds
    both grow with the time so far, so that measuring a long command stays cheap.
    """
    started, before = time.perf_counter(), os.times()
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak = parent = 0
    processes, listed_at = [process], 0.0
    while process.poll() is None:
        interval = min(max(0.05, (time.perf_counter() - started) / 1000), 0.25)
        with contextlib.suppress(psutil.Error):
            if time.perf_counter() - listed_at > 4 * interval:
                processes, listed_at = [process, *process.children(recursive=True)], time.perf_counter()
            peak = max(peak, sum(member.memory_full_info().pss for member in processes))
            parent = max(parent, process.memory_info().rss)
        with contextlib.suppress(psutil.TimeoutExpired):
            process.wait(interval)
    seconds = time.perf_counter() - started
    if process.returncode not in allow:
        sys.exit(f"{' '.join(map(str, command))} exited {process.returncode}")
    after = os.times()
    cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return Cost(seconds, peak / 2**20, parent / 2**20, cpu_seconds)


def command_of_commit(commit, folder):
    """Extract the source of goldens at ``commit`` into ``folder``, and return a command line that runs it."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit, "src"], capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder / "src", ROOT / "src"], check=True)
    return ["env", f"PYTHONPATH={folder / 'src'}", *GOLDENS]
