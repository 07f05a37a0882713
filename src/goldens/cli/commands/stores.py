"""The commands that create, record, inspect and pack a store."""

from __future__ import annotations

import sys
from argparse import Namespace
from pathlib import Path

import msgspec

from goldens import api
from goldens.cli.commands.common import open_store, pick_arguments, print_lines, truncated
from goldens.cli.progress import show_progress
from goldens.engine.planning import select_one_case
from goldens.errors import counted, first_and_more
from goldens.model.changes import GOLDEN_CHANGES
from goldens.report import table, terminal
from goldens.store.store import store_path
from goldens.suites.selection import Selection


def init(args: Namespace) -> int:
    """Create a store: the folder that holds cases and their goldens.

    The store starts with the suites that come with goldens. Run `goldens record` next.
    """
    from goldens.workflows.init import init

    path = store_path(args.store)
    suites = init(path, args.empty)
    next_step = (
        f"with the suites {', '.join(suites)}; run" if suites else f"empty; add a file to {path / 'cases'}, then run"
    )
    print_lines([f"made {path}, {next_step} `goldens record`"])
    return 0


def record(args: Namespace) -> int:
    """Compute the missing and stale goldens on this machine's CPU.

    Exits 1 if a new result is outside the old golden's error budget and --accept was not given. Exits 2 if a case could
    not be recorded.
    """
    flags = pick_arguments(args, "store baseline refresh accept check imports timeout jobs ray")
    with show_progress() as progress:
        recording = api.record(args.select, tags=args.tag, progress=progress, **flags)
    print_lines([*terminal.change_lines(recording.changes, GOLDEN_CHANGES, args.all), *[""] * bool(recording.changes)])
    print_lines(
        truncated(recording.pending, args.all) + truncated([f"note: {note}" for note in recording.notes], args.all)
    )
    print_lines(truncated([f"error: {problem}" for problem in recording.problems], args.all), errors=True)
    counts = {label.replace("_", " "): count for label, count in recording.counts.items()}
    print_lines([table.format_counts(counts) or "nothing recorded"])
    if recording.counts["changed"]:
        accept_flags = "--refresh --accept" if args.refresh else "--accept"
        print_lines(
            [f"the changed goldens were not replaced; if the new results are right, record again with {accept_flags}"]
        )
    elif recording.pending:
        print_lines(["run `goldens record` to bring the store up to date"])
    return recording.exit_code


def list_cases(args: Namespace) -> int:
    """List the cases, and show whether each has a golden.

    Each line has the case's hash, its state (recorded, missing or stale), its name, its op and its tags.
    """
    from goldens.workflows.list import cases_with_states

    for case, file, state in cases_with_states(open_store(args), Selection(args.select, args.tag)):
        if args.json:
            line = {"case": case.name, "hash": case.hash, "op": case.op, "tags": case.tags, "file": file}
            sys.stdout.buffer.write(msgspec.json.encode(line | {"state": state}) + b"\n")
        else:
            print(table.printable(f"{case.hash[:12]}  {state:8}  {case.name}  {case.op}  {','.join(case.tags)}"))
    return 0


def show(args: Namespace) -> int:
    """Show one case: its call, its inputs and its recorded results.

    With --index, shows one element of each result instead: its recorded value, its error bound and the parts of that
    bound.
    """
    from goldens.workflows.show import describe_case, describe_element, parse_index

    store = open_store(args)
    suite, case = select_one_case(store, args.case)
    if args.index is None:
        lines = describe_case(store, suite, case)
    else:
        lines = describe_element(store, suite, case, parse_index(args.index))
    print_lines(f"{label:14} {text}" for label, text in lines)
    return 0


def verify(args: Namespace) -> int:
    """Check that the files of a store or bundle are not damaged.

    Checks each golden against its SHA-256 and its line in the baseline. Without --baseline, checks every baseline.
    Exits 2 if it finds a problem.
    """
    from goldens.workflows.verify import verify

    store = open_store(args)
    store.require_baseline()
    with show_progress() as progress:
        verification = verify(store, [store.baseline] if args.baseline else store.baselines(), progress)
    print_lines((f"error: {problem}" for problem in verification.problems), errors=True)
    state = f"{len(verification.problems):,} problems" if verification.problems else "all sound"
    checked = f"{counted(verification.goldens, 'golden')} and {counted(len(verification.inputs), 'stored input')}"
    print_lines([f"{checked} checked: {state}"])
    return 2 if verification.problems else 0


def pack(args: Namespace) -> int:
    """Pack cases and goldens into one file, to copy to another machine.

    The file is called a bundle, and holds the policy too. Replay it with `goldens replay --store FILE`.
    """
    from goldens.workflows.pack import pack

    target, since = Path(args.out), None if args.since is None else Path(args.since)
    with show_progress() as progress:
        packed = pack(open_store(args), Selection(args.select, args.tag), target, progress, since)
    if packed.dropped:
        print_lines([f"note: {first_and_more(packed.dropped)}: no longer in the store, so the update removes that too"])
    print_lines([f"packed {counted(packed.cases, 'case')} into {target} ({target.stat().st_size / 1e6:.1f} MB)"])
    print_lines([f"it is an update, and needs {since.name} in its folder"] if since else [])
    return 0


def baselines(args: Namespace) -> int:
    """List the baselines (named sets of goldens), or remove one."""
    from goldens.workflows.baselines import describe_baselines, remove_baseline

    store = open_store(args)
    if args.remove is not None:
        with show_progress() as progress:
            remove_baseline(store, args.remove, progress)
        print_lines([f"removed the baseline {args.remove}; `goldens gc` deletes the goldens that only it named"])
        return 0
    print_lines(describe_baselines(store))
    return 0


def gc(args: Namespace) -> int:
    """Delete the store's files that no baseline or case file uses."""
    from goldens.workflows.gc import collect_garbage

    with show_progress() as progress:
        garbage = collect_garbage(open_store(args), args.dry_run, progress)
    verb = "would delete" if args.dry_run else "deleted"
    print_lines(f"{verb} {path}" for path in garbage)
    print_lines([f"{verb} {counted(len(garbage), 'file')}, {sum(garbage.values()) / 1e6:.1f} MB"])
    return 0
