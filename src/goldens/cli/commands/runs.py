"""The commands that replay cases on a device, and those that read the runs."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import msgspec

from goldens import api
from goldens.cli.commands.common import open_store, pick_arguments, print_lines, truncated
from goldens.cli.progress import show_progress
from goldens.engine.options import make_target, parse_impl
from goldens.errors import GoldensError, first_and_more
from goldens.report import files, table, terminal
from goldens.runs.reading import Run
from goldens.store.store import POLICY_FILE


def _lock_reports(args: Namespace) -> AbstractContextManager[Callable[[table.Table], None]]:
    """Lock the report files that flags such as `--html` name. The context gives a function that writes them."""
    return files.lock_reports({name: getattr(args, name) for name in files.FORMATS})


def _show_run(args: Namespace, run: Run, write_reports: Callable[[table.Table], None]) -> int:
    """Print the summary of ``run``, write its report files, and return its exit status."""
    run_table = table.of_run(run)
    print_lines(terminal.run_lines(run, run_table, args.all))
    write_reports(run_table)
    return run.exit_code


def doctor(args: Namespace) -> int:
    """Check that this machine can record and replay.

    Records one small case, and replays it on the device in eager and compiled mode. Exits 2 if any step fails.
    """
    from goldens.workflows.doctor import diagnose

    environment: dict[str, str] = {}
    all_work = True
    for diagnosis in diagnose(make_target(args.device, "compiled", args.backend, imports=args.imports)):
        print_lines([f"{diagnosis.ability}: " + (f"no\n    {diagnosis.problem}" if diagnosis.problem else "yes")])
        environment |= diagnosis.environment
        all_work &= not diagnosis.problem
    print_lines(["", *(f"{key}: {value}" for key, value in environment.items() if key != "device")])
    return 0 if all_work else 2


def replay(args: Namespace) -> int:
    """Run cases on a device, and check each against its golden.

    Writes the results to a run file, and prints a summary. Exits 0 if all is right, 1 if a result is wrong, and 2 if
    something could not be checked.
    """
    flags = pick_arguments(args, "store baseline device backend out imports allow_code any_soc timeout")
    flags |= pick_arguments(args, "jobs shard resume compile_cache keep_outputs ray repeat time dump")
    flags |= {"tags": args.tag, "modes": ",".join(args.mode or ["eager,compiled"]), "impl": parse_impl(args.impl)}
    with _lock_reports(args) as write_reports:
        with show_progress() as progress:
            run = api.replay(args.select, progress=progress, **flags)
        print_lines([f"run file: {run.paths[0]}\n"])
        return _show_run(args, run, write_reports)


def report(args: Namespace) -> int:
    """Group a run's failures by cause, and write reports such as HTML.

    Prints the same summary as the replay did. The exit status is that of the replay. It is 2 if a shard of the run is
    absent.
    """
    from goldens.workflows.report import read_whole_run

    with _lock_reports(args) as write_reports:
        run = read_whole_run(args.runs)
        if not args.json:
            return _show_run(args, run, write_reports)
        run_table = table.of_run(run)
        lines = (line for cause in run_table.causes for line in cause.as_json())
        sys.stdout.buffer.writelines(msgspec.json.encode(line) + b"\n" for line in lines)
        print_lines(run_table.problems, errors=True)
        write_reports(run_table)
        return run.exit_code


def diff(args: Namespace) -> int:
    """Show what changed between two runs, or between two baselines.

    For runs, exits 1 if a case regressed, was removed, or is new and fails. For baselines, exits 1 if a golden was
    added, removed or redefined, or changed by more than its error budget. Exits 2 if the new run could not check
    something.
    """
    from goldens.workflows.diff import split_sides

    with _lock_reports(args) as write_reports:
        result = api.diff(*split_sides(args.sides), **pick_arguments(args, "store baseline fail_slower"))
        if args.json:
            sys.stdout.buffer.writelines(msgspec.json.encode(change) + b"\n" for change in result.changes)
            print_lines(result.incidents + result.unchecked_reasons, errors=True)
        else:
            print_lines(terminal.diff_lines(result, args.all))
        write_reports(table.of_diff(result))
    return result.exit_code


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
    print_lines(run_history.notes if args.json else history_text.lines(run_history, args.all), errors=args.json)
    return 0


def excuse(args: Namespace) -> int:
    """Mark a run's failures as expected, so that they stop failing CI.

    Adds one [[xfail]] rule for each failure to the store's policy.toml, or with --cause for each failure of that cause.
    Also lists the rules that no longer apply.
    """
    from goldens.workflows.excuse import excuse

    if not (args.reason.strip() if args.reason is not None else args.prune or args.dry_run):
        raise GoldensError("say why the team accepts these failures with --reason, or give --prune alone")
    store = open_store(args)
    outcome = excuse(store, Run(args.runs), **pick_arguments(args, "reason prune dry_run causes"))
    print_lines(
        truncated([f"{xfail['status']}: {xfail['case']} ({xfail['mode']})" for xfail in outcome.added], args.all)
    )
    obsolete = [f"no longer applies: {rule.label}, for {rule.case}: {why}" for rule, why in outcome.obsolete.items()]
    print_lines(truncated(obsolete, args.all))
    print_lines(
        truncated(
            [f"kept: {rule.label}, for {rule.case}: {why}" for rule, why in outcome.unconfirmed.items()], args.all
        )
    )
    for rule, names in outcome.too_wide.items():
        print_lines(
            [f"no longer applies: {rule.label}, to {first_and_more(names)}: it passes; narrow that rule by hand"]
        )
    print_lines((f"note: {problem}" for problem in outcome.problems), errors=True)
    added, removed = ("would add", "would remove") if args.dry_run else ("added", "removed")
    pruning = (
        f"; {removed} {len(obsolete):,}" if args.prune else f"; --prune removes {len(obsolete):,}" * bool(obsolete)
    )
    print_lines([f"{added} {len(outcome.added):,} known failures to {store.label(POLICY_FILE)}{pruning}"])
    return 2 if outcome.is_for_another_store else 0


def repro(args: Namespace) -> int:
    """Write a stand-alone script that reproduces one case's failure.

    The script and its data go into a folder. The script needs only torch and NumPy, so you can attach it to a bug
    report.
    """
    from goldens.workflows.repro import list_user_files, repro

    flags = pick_arguments(args, "device backend imports allow_code repeat") | {
        "modes": args.mode,
        "impl": parse_impl(args.impl),
    }
    run = Run(args.run_file) if args.run_file else None
    folder = repro(open_store(args), args.case, run, flags, Path(args.out) if args.out else None)
    print_lines([f"your own code and data in it: {', '.join(list_user_files(folder))}"])
    print_lines([f"wrote {folder}; run `python {folder / 'repro.py'}`"])
    return 0
