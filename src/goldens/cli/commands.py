"""One function for each command. It calls the command's workflow, prints the result, and returns the exit status.

Each function takes ``args``, the command line as parser.py parsed it. The function's name is the command's name. Its
docstring is the text of `goldens COMMAND --help`, and the first line also appears in `goldens --help`. So write the
docstrings for users, and keep the first line within 66 characters.

The workflows are imported inside the functions, so that the commands that only read files start at once.
"""

from __future__ import annotations

import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from goldens import api
from goldens.cli.progress import show_progress
from goldens.engine.options import make_target, parse_impl
from goldens.engine.planning import select_one_case
from goldens.errors import GoldensError, first_and_more
from goldens.model.changes import GOLDEN_CHANGES
from goldens.report import files, table, terminal
from goldens.runs.reading import Run
from goldens.store.store import POLICY_FILE, Store, store_path
from goldens.suites.selection import Selection

if TYPE_CHECKING:
    from goldens.engine.collecting import Collection

_MAX_LINES = 30


def _print(lines: Iterable[str], errors: bool = False) -> None:
    """Print ``lines`` with control characters escaped: to standard error if ``errors``, else to standard output."""
    for line in lines:
        print(table.printable(line), file=sys.stderr if errors else sys.stdout)
    sys.stdout.flush()


def _truncated(lines: list[str], show_all: bool) -> list[str]:
    """Return the first ``_MAX_LINES`` of ``lines`` and a count of the rest, or all of them if ``show_all``."""
    hidden = 0 if show_all else len(lines) - _MAX_LINES
    return [*lines[:_MAX_LINES], f"... and {hidden:,} more; --all shows each"] if hidden > 0 else lines


def _open_store(args: Namespace) -> Store:
    return Store(args.store, args.baseline)


def _pick_arguments(args: Namespace, names: str) -> dict[str, Any]:
    """Return the arguments with these space-separated ``names``, as keyword arguments for a workflow."""
    return {name: getattr(args, name) for name in names.split()}


def _lock_reports(args: Namespace) -> AbstractContextManager[Callable[[table.Table], None]]:
    """Lock the report files that flags such as `--html` name. The context gives a function that writes them."""
    return files.lock_reports({name: getattr(args, name) for name in files.FORMATS})


def _show_run(args: Namespace, run: Run, write_reports: Callable[[table.Table], None]) -> int:
    """Print the summary of ``run``, write its report files, and return its exit status."""
    run_table = table.of_run(run)
    _print(terminal.run_lines(run, run_table, args.all))
    write_reports(run_table)
    return run.exit_code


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
    _print([f"made {path}, {next_step} `goldens record`"])
    return 0


def record(args: Namespace) -> int:
    """Compute the missing and stale goldens on this machine's CPU.

    Exits 1 if a new result is outside the old golden's error budget and --accept was not given. Exits 2 if a case could
    not be recorded.
    """
    flags = _pick_arguments(args, "store baseline refresh accept check imports timeout jobs ray")
    with show_progress() as progress:
        recording = api.record(args.select, tags=args.tag, progress=progress, **flags)
    _print([*terminal.change_lines(recording.changes, GOLDEN_CHANGES, args.all), *[""] * bool(recording.changes)])
    _print(
        _truncated(recording.pending, args.all) + _truncated([f"note: {note}" for note in recording.notes], args.all)
    )
    _print(_truncated([f"error: {problem}" for problem in recording.problems], args.all), errors=True)
    counts = {label.replace("_", " "): count for label, count in recording.counts.items()}
    _print([table.format_counts(counts) or "nothing recorded"])
    if recording.counts["changed"]:
        accept_flags = "--refresh --accept" if args.refresh else "--accept"
        _print(
            [f"the changed goldens were not replaced; if the new results are right, record again with {accept_flags}"]
        )
    elif recording.pending:
        _print(["run `goldens record` to bring the store up to date"])
    return recording.exit_code


def replay(args: Namespace) -> int:
    """Run cases on a device, and check each against its golden.

    Writes the results to a run file, and prints a summary. Exits 0 if all is right, 1 if a result is wrong, and 2 if
    something could not be checked.
    """
    flags = _pick_arguments(args, "store baseline device backend out imports allow_code any_soc timeout")
    flags |= _pick_arguments(args, "jobs shard resume compile_cache keep_outputs ray repeat time dump")
    flags |= {"tags": args.tag, "modes": ",".join(args.mode or ["eager,compiled"]), "impl": parse_impl(args.impl)}
    with _lock_reports(args) as write_reports:
        with show_progress() as progress:
            run = api.replay(args.select, progress=progress, **flags)
        _print([f"run file: {run.paths[0]}\n"])
        return _show_run(args, run, write_reports)


def list_cases(args: Namespace) -> int:
    """List the cases, and show whether each has a golden.

    Each line has the case's hash, its state (recorded, missing or stale), its name, its op and its tags.
    """
    from goldens.workflows.list import cases_with_states

    for case, file, state in cases_with_states(_open_store(args), Selection(args.select, args.tag)):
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

    store = _open_store(args)
    suite, case = select_one_case(store, args.case)
    if args.index is None:
        lines = describe_case(store, suite, case)
    else:
        lines = describe_element(store, suite, case, parse_index(args.index))
    _print(f"{label:14} {text}" for label, text in lines)
    return 0


def verify(args: Namespace) -> int:
    """Check that the files of a store or bundle are not damaged.

    Checks each golden against its SHA-256 and its line in the baseline. Without --baseline, checks every baseline.
    Exits 2 if it finds a problem.
    """
    from goldens.workflows.verify import verify

    store = _open_store(args)
    store.require_baseline()
    with show_progress() as progress:
        verification = verify(store, [store.baseline] if args.baseline else store.baselines(), progress)
    _print((f"error: {problem}" for problem in verification.problems), errors=True)
    state = f"{len(verification.problems):,} problems" if verification.problems else "all sound"
    _print([f"{verification.goldens:,} goldens and {len(verification.inputs):,} stored inputs checked: {state}"])
    return 2 if verification.problems else 0


def diff(args: Namespace) -> int:
    """Show what changed between two runs, or between two baselines.

    For runs, exits 1 if a case regressed, was removed, or is new and fails. For baselines, exits 1 if a golden was
    added, removed or redefined, or changed by more than its error budget. Exits 2 if the new run could not check
    something.
    """
    from goldens.workflows.diff import split_sides

    result = api.diff(*split_sides(args.sides), **_pick_arguments(args, "store baseline fail_slower"))
    if args.json:
        sys.stdout.buffer.writelines(msgspec.json.encode(change) + b"\n" for change in result.changes)
        _print(result.incidents + result.unchecked_reasons, errors=True)
    else:
        _print(terminal.diff_lines(result, args.all))
    with _lock_reports(args) as write_reports:
        write_reports(table.of_diff(result))
    return result.exit_code


def report(args: Namespace) -> int:
    """Print a run's summary again, and write reports such as HTML.

    The exit status is that of the replay. It is 2 if a shard of the run is absent.
    """
    from goldens.workflows.report import read_whole_run

    with _lock_reports(args) as write_reports:
        return _show_run(args, read_whole_run(args.runs), write_reports)


def history(args: Namespace) -> int:
    """Show which cases regressed, were fixed or are flaky over time.

    Reads many runs, and gives the trend of each case, with the run in which that trend began.
    """
    from goldens.report import history_page, history_text
    from goldens.workflows.history import history

    report_lock = files.lock_report(Path(args.html), files.PAGE_BEGINNING) if args.html else nullcontext()
    with report_lock, show_progress() as progress:
        run_history = history(args.runs, progress)
        if args.html:
            files.write_text(Path(args.html), history_page.html(run_history))
    if args.json:
        sys.stdout.buffer.writelines(
            msgspec.json.encode(case_history) + b"\n" for case_history in run_history.case_histories
        )
    _print(run_history.notes if args.json else history_text.lines(run_history, args.all), errors=args.json)
    return 0


def excuse(args: Namespace) -> int:
    """Mark a run's failures as expected, so that they stop failing CI.

    Adds one [[xfail]] rule for each failure to the store's policy.toml. Also lists the rules that no longer apply.
    """
    from goldens.workflows.excuse import excuse

    if not (args.reason.strip() if args.reason is not None else args.prune or args.dry_run):
        raise GoldensError("say why the team accepts these failures with --reason, or give --prune alone")
    store = _open_store(args)
    outcome = excuse(store, Run(args.runs), **_pick_arguments(args, "reason prune dry_run"))
    _print(_truncated([f"{xfail['status']}: {xfail['case']} ({xfail['mode']})" for xfail in outcome.added], args.all))
    obsolete = [f"no longer applies: {rule.label}, for {rule.case}: {why}" for rule, why in outcome.obsolete.items()]
    _print(_truncated(obsolete, args.all))
    _print(
        _truncated(
            [f"kept: {rule.label}, for {rule.case}: {why}" for rule, why in outcome.unconfirmed.items()], args.all
        )
    )
    for rule, names in outcome.too_wide.items():
        _print([f"no longer applies: {rule.label}, to {first_and_more(names)}: it passes; narrow that rule by hand"])
    _print((f"note: {problem}" for problem in outcome.problems), errors=True)
    added, removed = ("would add", "would remove") if args.dry_run else ("added", "removed")
    pruning = (
        f"; {removed} {len(obsolete):,}" if args.prune else f"; --prune removes {len(obsolete):,}" * bool(obsolete)
    )
    _print([f"{added} {len(outcome.added):,} known failures to {store.label(POLICY_FILE)}{pruning}"])
    return 2 if outcome.is_for_another_store else 0


def repro(args: Namespace) -> int:
    """Write a stand-alone script that reproduces one case's failure.

    The script and its data go into a folder. The script needs only torch and NumPy, so you can attach it to a bug
    report.
    """
    from goldens.workflows.repro import list_user_files, repro

    flags = _pick_arguments(args, "device backend imports allow_code") | {
        "modes": args.mode,
        "impl": parse_impl(args.impl),
    }
    run = Run(args.run_file) if args.run_file else None
    folder = repro(_open_store(args), args.case, run, flags, Path(args.out) if args.out else None)
    _print([f"your own code and data in it: {', '.join(list_user_files(folder))}"])
    _print([f"wrote {folder}; run `python {folder / 'repro.py'}`"])
    return 0


def pack(args: Namespace) -> int:
    """Pack cases and goldens into one file, to copy to another machine.

    The file is called a bundle, and holds the policy too. Replay it with `goldens replay --store FILE`.
    """
    from goldens.workflows.pack import pack

    target, since = Path(args.out), None if args.since is None else Path(args.since)
    with show_progress() as progress:
        packed = pack(_open_store(args), Selection(args.select, args.tag), target, progress, since)
    if packed.dropped:
        _print([f"note: {first_and_more(packed.dropped)}: no longer in the store, so the update removes that too"])
    _print([f"packed {packed.cases:,} cases into {target} ({target.stat().st_size / 1e6:.1f} MB)"])
    _print([f"it is an update, and needs {since.name} in its folder"] if since else [])
    return 0


def doctor(args: Namespace) -> int:
    """Check that this machine can record and replay.

    Records one small case, and replays it on the device in eager and compiled mode. Exits 2 if any step fails.
    """
    from goldens.workflows.doctor import diagnose

    environment: dict[str, str] = {}
    all_work = True
    for diagnosis in diagnose(make_target(args.device, "compiled", args.backend, imports=args.imports)):
        _print([f"{diagnosis.ability}: " + (f"no\n    {diagnosis.problem}" if diagnosis.problem else "yes")])
        environment |= diagnosis.environment
        all_work &= not diagnosis.problem
    _print(["", *(f"{key}: {value}" for key, value in environment.items() if key != "device")])
    return 0 if all_work else 2


def baselines(args: Namespace) -> int:
    """List the baselines (named sets of goldens), or remove one."""
    from goldens.workflows.baselines import describe_baselines, remove_baseline

    store = _open_store(args)
    if args.remove is not None:
        with show_progress() as progress:
            remove_baseline(store, args.remove, progress)
        _print([f"removed the baseline {args.remove}; `goldens gc` deletes the goldens that only it named"])
        return 0
    _print(describe_baselines(store))
    return 0


def gc(args: Namespace) -> int:
    """Delete the store's files that no baseline or case file uses."""
    from goldens.workflows.gc import collect_garbage

    with show_progress() as progress:
        garbage = collect_garbage(_open_store(args), args.dry_run, progress)
    verb = "would delete" if args.dry_run else "deleted"
    _print(f"{verb} {path}" for path in garbage)
    _print([f"{verb} {len(garbage):,} files, {sum(garbage.values()) / 1e6:.1f} MB"])
    return 0


def _show_collected(collection: Collection, lines_of: Callable[[str], list[str]]) -> int:
    """Print what `capture` or `opinfo` wrote and left out, and return the exit status.

    ``lines_of`` takes a kind of reason, and returns the lines that list the calls left out for it. Raises
    ``GoldensError`` if no case was written.
    """
    for kind, items in sorted(collection.left_out.items(), key=lambda item: -len(item[1])):
        _print([f"left out, {kind}: {len(items):,}"])
        _print(f"  {line}" for line in lines_of(kind))
    _print(f"note: {note}" for note in collection.notes)
    _print((f"error: {problem}" for problem in collection.problems), errors=True)
    if not collection.cases:
        raise GoldensError("no case came of it, so no suite was written; widen --op or --dtype, or mend what is above")
    _print(
        [f"wrote {collection.cases:,} cases of {len(collection.ops):,} ops to {collection.file}; run `goldens record`"]
    )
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
    flags = _pick_arguments(args, "suite force level modules limit max_stored max_size")
    with show_progress() as progress:
        collection = capture(_open_store(args), script=script, ops=args.op, progress=progress, **flags)
    return _show_collected(collection, collection.left_out_by_reason)


def _capture_dump(args: Namespace) -> int:
    """Do `capture --dump`."""
    from goldens.engine.dumps.capturing import capture_dump, left_out_lines

    if args.script or args.modules or args.level != "op":
        raise GoldensError("--dump gives the op calls in a dump, so it takes no script, --module or --level; drop one")
    flags = _pick_arguments(args, "suite force limit max_stored max_size")
    with show_progress() as progress:
        collection = capture_dump(_open_store(args), path=Path(args.dump), ops=args.op, progress=progress, **flags)
    return _show_collected(collection, lambda kind: left_out_lines(collection, kind))


def opinfo(args: Namespace) -> int:
    """Make cases from PyTorch's own test samples (OpInfo).

    Writes a suite. Run `goldens record` next.
    """
    from goldens.workflows.opinfo import opinfo

    flags = _pick_arguments(args, "suite force grad limit jobs")
    with show_progress() as progress:
        collection = opinfo(_open_store(args), ops=args.op, dtype_names=args.dtype, progress=progress, **flags)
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
            _open_store(args), progress=progress, **_pick_arguments(args, "suite force paths jobs timeout limit")
        )
    if args.json:
        sys.stdout.buffer.writelines(msgspec.json.encode(adoption.as_json(test)) + b"\n" for test in tests)
    _print(adoption.summary_lines(tests, args.all), errors=args.json)
    if not collection.cases:
        raise GoldensError("no case came of it, so no suite was written; mend what is above")
    _print([f"wrote {collection.cases:,} cases to {collection.file}; run `goldens record`"], errors=args.json)
    return 0


def generate(args: Namespace) -> int:
    """Make edge cases for an op: shapes, layouts, dtypes and values.

    Starts from valid calls of the op, varies what a kernel may branch on, and writes a suite. Run `goldens record`
    next.
    """
    from goldens.mutation.generate.covered import summary_lines
    from goldens.workflows.generate import generate, generate_programs

    if args.programs is not None:
        flags = _pick_arguments(args, "suite force selects seed imports timeout jobs")
        with show_progress() as progress:
            programs = generate_programs(
                _open_store(args), args.dtype, count=args.programs, ops=args.op, progress=progress, **flags
            )
        _print(programs.lines(args.all))
        return 0
    flags = _pick_arguments(args, "suite force selects without limit seed imports timeout jobs")
    with show_progress() as progress:
        generated = generate(_open_store(args), ops=args.op, dtype_names=args.dtype, progress=progress, **flags)
    _print(summary_lines(generated.covered, args.all))
    if not generated.cases:
        raise GoldensError("no case came of it, so no suite was written; widen --op or --dtype, or mend what is above")
    op_count = sum(coverage.cases > 0 for coverage in generated.covered)
    _print([f"wrote {generated.cases:,} cases of {op_count:,} ops to {generated.file}; run `goldens record`"])
    return 0


def shrink(args: Namespace) -> int:
    """Reduce a failing case to a small one that fails in the same way.

    Writes the small case as a new suite, and records it. This command computes references on the CPU as well as running
    on the device.
    """
    from goldens.workflows.shrink import shrink

    flags = _pick_arguments(args, "device backend imports allow_code any_soc timeout compile_cache")
    flags |= {"modes": ",".join(args.mode), "impl": parse_impl(args.impl)}
    store, run = _open_store(args), Run(args.run_file) if args.run_file else None
    into = Store(args.into) if args.into else store
    with show_progress() as progress:
        shrunk = shrink(store, into, args.case, args.suite, args.force, run, flags, args.time_limit, progress)
    _print(shrunk.lines())
    recorded = api.record(
        args.suite, store=into.path, baseline=into.baseline, imports=shrunk.target.imports, accept=True
    )
    if recorded.problems:
        raise GoldensError(recorded.problems[0])
    store_flags = f" --store={shlex.quote(str(into.path))}" * bool(args.into or args.store)
    store_flags += f" --baseline={into.baseline}" * bool(args.baseline and not args.into)
    _print(
        [
            f"\nrecorded it as {shrunk.name}; for a script that shows it, run",
            f"    {shrunk.repro_command()}{store_flags}",
        ]
    )
    return 0
