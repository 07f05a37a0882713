"""The commands that write a new suite of cases."""

from __future__ import annotations

import shlex
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from goldens.cli.commands.common import open_store, pick_arguments, print_lines
from goldens.cli.progress import show_progress
from goldens.engine.options import parse_impl
from goldens.errors import GoldensError, counted
from goldens.runs.reading import Run
from goldens.store.store import Store

if TYPE_CHECKING:
    from goldens.engine.collecting import Collection


def _show_collected(collection: Collection, lines_of: Callable[[str], list[str]]) -> int:
    """Print what `capture` or `opinfo` wrote and left out, and return the exit status.

    ``lines_of`` takes a kind of reason, and returns the lines that list the calls left out for it. Raises
    ``GoldensError`` if no case was written.
    """
    for kind, items in sorted(collection.left_out.items(), key=lambda item: -len(item[1])):
        print_lines([f"left out, {kind}: {len(items):,}"])
        print_lines(f"  {line}" for line in lines_of(kind))
    print_lines(f"note: {note}" for note in collection.notes)
    print_lines((f"error: {problem}" for problem in collection.problems), errors=True)
    if not collection.cases:
        raise GoldensError("no case came of it, so no suite was written; widen --op or --dtype, or fix what is above")
    written = f"{counted(collection.cases, 'case')} of {counted(len(collection.ops), 'op')}"
    print_lines([f"wrote {written} to {collection.file}; run `goldens record`"])
    return collection.exit_code


def capture(args: Namespace) -> int:
    """Make cases from the op or module calls of your own script.

    Runs the script on the CPU, and writes a suite. With --dump, reads an msprobe dump instead. Run `goldens record`
    next.
    """
    from goldens.workflows.capture import capture

    if args.dump is not None:
        return _capture_dump(args)
    script = args.script[1:] if args.script[:1] == ["--"] else args.script
    flags = pick_arguments(args, "suite force level modules limit max_stored max_size")
    with show_progress() as progress:
        collection = capture(open_store(args), script=script, ops=args.op, progress=progress, **flags)
    return _show_collected(collection, collection.left_out_by_reason)


def _capture_dump(args: Namespace) -> int:
    """Do `capture --dump`."""
    from goldens.engine.dumps.capturing import capture_dump, left_out_lines

    if args.script or args.modules or args.level != "op":
        raise GoldensError("--dump gives the op calls in a dump, so it takes no script, --module or --level; drop one")
    flags = pick_arguments(args, "suite force limit max_stored max_size")
    with show_progress() as progress:
        collection = capture_dump(open_store(args), path=Path(args.dump), ops=args.op, progress=progress, **flags)
    return _show_collected(collection, lambda kind: left_out_lines(collection, kind))


def opinfo(args: Namespace) -> int:
    """Make cases from PyTorch's own test samples (OpInfo).

    Writes a suite. Run `goldens record` next.
    """
    from goldens.workflows.opinfo import opinfo

    flags = pick_arguments(args, "suite force grad limit jobs")
    with show_progress() as progress:
        collection = opinfo(open_store(args), ops=args.op, dtype_names=args.dtype, progress=progress, **flags)
    return _show_collected(collection, collection.left_out_one_by_one if args.all else collection.left_out_by_op)


def adopt(args: Namespace) -> int:
    """Make cases from the test files of torch_npu, or of a plugin.

    Runs the tests on the CPU, and writes a suite of the calls that they would send to the NPU. Run `goldens record`
    next.
    """
    from goldens.report import adoption
    from goldens.workflows.adopt import adopt

    with show_progress() as progress:
        collection, tests = adopt(
            open_store(args), progress=progress, **pick_arguments(args, "suite force paths jobs timeout limit")
        )
    if args.json:
        sys.stdout.buffer.writelines(msgspec.json.encode(adoption.as_json(test)) + b"\n" for test in tests)
    print_lines(adoption.summary_lines(tests, args.all), errors=args.json)
    if not collection.cases:
        raise GoldensError("no case came of it, so no suite was written; fix what is above")
    print_lines(
        [f"wrote {counted(collection.cases, 'case')} to {collection.file}; run `goldens record`"], errors=args.json
    )
    return 0


def generate(args: Namespace) -> int:
    """Make edge cases for an op: shapes, layouts, dtypes and values.

    Starts from valid calls of the op, varies what a kernel may branch on, and writes a suite. Run `goldens record`
    next.
    """
    from goldens.mutation.generate.covered import summary_lines
    from goldens.workflows.generate import generate, generate_programs

    if args.programs is not None:
        flags = pick_arguments(args, "suite force selects seed imports timeout jobs")
        with show_progress() as progress:
            programs = generate_programs(
                open_store(args), args.dtype, count=args.programs, ops=args.op, progress=progress, **flags
            )
        print_lines(programs.lines(args.all))
        return 0
    flags = pick_arguments(args, "suite force selects without limit seed imports timeout jobs")
    with show_progress() as progress:
        generated = generate(open_store(args), ops=args.op, dtype_names=args.dtype, progress=progress, **flags)
    print_lines(summary_lines(generated.covered, args.all))
    if not generated.cases:
        raise GoldensError("no case came of it, so no suite was written; widen --op or --dtype, or fix what is above")
    op_count = sum(coverage.cases > 0 for coverage in generated.covered)
    written = f"{counted(generated.cases, 'case')} of {counted(op_count, 'op')}"
    print_lines([f"wrote {written} to {generated.file}; run `goldens record`"])
    return 0


def shrink(args: Namespace) -> int:
    """Reduce a failing case to a small one that fails in the same way.

    Writes the small case as a new suite, and records it. This command computes references on the CPU as well as running
    on the device.
    """
    from goldens.workflows.shrink import shrink

    flags = pick_arguments(args, "device backend imports allow_code any_soc timeout compile_cache repeat")
    flags |= {"modes": ",".join(args.mode), "impl": parse_impl(args.impl)}
    store, run = open_store(args), Run(args.run_file) if args.run_file else None
    into = Store(args.into) if args.into else store
    with show_progress() as progress:
        shrunk = shrink(store, into, args.case, args.suite, args.force, run, flags, args.time_limit, progress)
    print_lines(shrunk.lines())
    if shrunk.problems:
        raise GoldensError(shrunk.problems[0])
    store_flags = f" --store={shlex.quote(str(into.path))}" * bool(args.into or args.store)
    store_flags += f" --baseline={into.baseline}" * bool(args.baseline and not args.into)
    print_lines(
        [
            f"\nrecorded it as {shrunk.name}; for a script that shows it, run",
            f"    {shrunk.repro_command()}{store_flags}",
        ]
    )
    return 0
