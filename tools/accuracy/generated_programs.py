"""Run the programs of `goldens generate --programs`: count false alarms, and find inductor's bugs.

First it replays the programs eagerly with torch's scalar kernels. At most 0.5% of them may fail to pass. Then it
replays them under inductor until --cpu-minutes are used, counting the time for generating and recording.

Each program that fails under inductor is run again with plain torch: as Python source, eagerly and compiled, with a
wide tolerance and no golden. The script exits 1 if the scalar kernels fail too often, or if plain torch confirms fewer
than five programs with a silently wrong result. Several programs may show one bug, so shrink them to tell bugs apart.

Run it as `python -m tools.accuracy.generated_programs`.
"""

import argparse
import math
import multiprocessing
import resource
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch

from goldens.execution.calling import calls
from goldens.execution.devices.cpu import Cpu
from goldens.model.call_text import program_lines
from goldens.model.inputs import InputCache
from goldens.repro.script import FIX_INPUT_ORDER
from goldens.store.golden_file import read_input
from goldens.store.store import Store, input_file
from goldens.suites.catalog import load_suite, suite_files
from tools.support import SCALAR_KERNELS, goldens, print_alarms, replay

SUITE = "programs"
MAX_ALARM_SHARE = 0.005
MIN_SILENT = 5
SECONDS_PER_PROGRAM = 5  # a high estimate. The CPU time is checked between replays, so it sets the size of each.


def children_cpu_seconds():
    """Return the CPU time of all finished child processes, with their own children."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def as_python(store, call):
    """Return the program of ``call`` as a Python function, and a function that makes new copies of its arguments."""
    names = {"torch": torch, "DEVICE": "cpu", "inf": math.inf, "nan": math.nan}
    specs = call.tensors()
    heading, *body = program_lines(call.programs[call.op], "program")
    exec("\n".join([heading, *FIX_INPUT_ORDER, *body]), names)
    inputs = InputCache().build(call, specs, lambda digest: read_input(store.files.blob(input_file(digest)), digest))
    return names["program"], lambda: list(calls.place(specs, inputs, Cpu(0)).tensors.values())


def observe(function, arguments):
    """Call ``function``, and return its results and its arguments afterwards, and which of them share memory."""
    returned = function(*arguments)
    tensors = [*(returned if isinstance(returned, list) else [returned]), *arguments]
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return tensors, [addresses.index(address) for address in addresses]


def difference(function, make_arguments, dynamic):
    """Return how ``function`` differs when it is compiled: "error", "values" or "aliasing", and a message.

    Return "none" if it does not. Values count only if they differ by far more than rounding.
    """
    expected, expected_sharing = observe(function, make_arguments())
    try:
        found, sharing = observe(torch.compile(function, fullgraph=True, dynamic=dynamic), make_arguments())
    except Exception as error:
        return "error", f"{type(error).__name__}: {error}"
    has_half = any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in expected)
    for wanted, got in zip(expected, found, strict=True):
        tolerance = (0.05 if has_half else 1e-3) * wanted.is_floating_point()
        try:
            torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
        except AssertionError as error:
            return "values", str(error)
    return ("none", "") if sharing == expected_sharing else ("aliasing", "other tensors share memory")


def in_child(function, *arguments):
    """Return ``function(*arguments)`` from a forked process, because wrong generated code can corrupt memory."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(function(*arguments)))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return "error", "the process died"
    finally:
        child.join()


def confirm(store_path, failed, dynamic):
    """Print what plain torch says about each of the ``failed`` results. Return the count of each kind of difference."""
    store = Store(store_path)
    cases = {case.name: case for case in load_suite(store, SUITE, suite_files(store)[SUITE]).cases}
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    torch.compile(lambda tensor: tensor + 1)(torch.ones(8))  # load the compiler once, before the forks
    kinds = Counter()
    for result in failed:
        kind, message = in_child(difference, *as_python(store, cases[result["case"]].call), dynamic)
        kinds[kind] += 1
        print(f"  {result['status']} {result['case']}: {result['message'].splitlines()[0][:160]}")
        print(f"      plain torch: {kind}. {' '.join(message.split())[:160]}", flush=True)
    return kinds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mode", choices=("compiled", "dynamic"), default="compiled")
    parser.add_argument("--cpu-minutes", type=float, default=30)
    parser.add_argument("--jobs", type=int, default=1, help="the number of workers that compile")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the store and the runs in this new folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        store, flags = folder / "store", (f"--programs={options.programs}", f"--seed={options.seed}")
        goldens("init", "--empty", "--store", store)
        print(goldens("generate", "--store", store, f"--suite={SUITE}", "--all", "-j1", *flags), flush=True)
        goldens("record", "--store", store, "-j1")
        preparing = children_cpu_seconds()

        found = replay(store, folder / "scalar.jsonl", "--device=cpu", "--mode=eager", "-j1", env=SCALAR_KERNELS)
        print(f"scalar kernels: {dict(Counter(result['status'] for result in found))}")
        alarms = print_alarms(found)

        names, compiled = sorted(result["case"] for result in found), []
        start = children_cpu_seconds() - preparing
        flags = "--device=cpu", f"--mode={options.mode}", f"-j{options.jobs}", f"--compile-cache={folder / 'cache'}"
        deadline = start + 60 * options.cpu_minutes
        while batch := names[len(compiled) :][: max(0, int(deadline - children_cpu_seconds()) // SECONDS_PER_PROGRAM)]:
            compiled += replay(store, folder / f"inductor.{len(compiled):04}.jsonl", *flags, *batch)
        minutes = (children_cpu_seconds() - start) / 60
        print(f"inductor, in {minutes:.1f} CPU-minutes: {dict(Counter(result['status'] for result in compiled))}")
        kinds = confirm(store, [result for result in compiled if result["status"] != "pass"], options.mode == "dynamic")
        print(f"differences with plain torch: {dict(kinds)}")
    return int(alarms > MAX_ALARM_SHARE * len(found) or kinds["values"] + kinds["aliasing"] < MIN_SILENT)


if __name__ == "__main__":
    sys.exit(main())
