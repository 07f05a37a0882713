"""`goldens repro`: writes a folder that reproduces one case with only torch and NumPy, for a bug report.

The folder holds repro.py, the case's data (data.npz), a copy of the code that replays and judges (harness.py and
judge/), and the user's own files that the call needs. The package repro/ writes each part. This module decides what
goes in. The folder is meant to be sent to other people, so it should hold no more of the user's code than it needs.

A *kernel* here is a user's function from `--impl`, and an *extension* is a module from `--import`.
"""

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from goldens.compare.options import batch_for, comparison_options_for, repeats_for
from goldens.engine.as_run import given_flags, replay_settings_of
from goldens.engine.loading import open_case
from goldens.engine.options import Target, make_target
from goldens.engine.planning import SelectedSuite, select_one_case, select_suites
from goldens.errors import GoldensError
from goldens.model.aliases import find_replacement, kernel_for_whole_case, kernels_that_run
from goldens.model.case import CaseData
from goldens.model.ops import canonical_op, is_function, is_program
from goldens.model.policy import Policy
from goldens.repro import script, users_code
from goldens.repro.data import compare_module, hide_values_outside_views, write_data
from goldens.repro.folder import check_replaceable, put_in_place
from goldens.repro.judge import copy_judge
from goldens.runs.reading import Run
from goldens.store.store import Store
from goldens.suites.imports import used_helpers
from goldens.suites.policy_file import load_policy
from goldens.suites.selection import Selection

_WORKER_DEATH_STATUSES = ("crash", "timeout")


def repro(store: Store, term: str, run: Run | None, flags: Mapping[str, Any], folder: Path | None) -> Path:
    """Write the repro folder for the one case that ``term`` selects, and return its path.

    Args:
        store: The store or bundle that has the case.
        term: The case's name, or a prefix of its hash.
        run: A run whose device, mode, kernels and imports to use. Without a run, the default mode is eager.
        flags: Keyword arguments for ``make_target``. Each that is not empty replaces the run's setting.
        folder: Where to write, or None for repro-HASH in the current folder.

    Raises:
        GoldensError: The flags are invalid, the case or the user's code has changed since ``run``, or ``folder`` holds
            anything but an unedited earlier repro.
    """
    selected, case = select_one_case(store, term)
    overrides = given_flags(flags)
    target = make_target(**(replay_settings_of(run, selected, case) if run else {"modes": "eager"}) | overrides)
    if len(target.modes) != 1 or len(target.cards) != 1:
        raise GoldensError("a repro has one mode and one card; name one of each")
    for op in target.kernels.keys() - kernels_that_run(case.ops, target.kernels):
        raise GoldensError(f"--impl {op} would not run, since the op of {case.name} is {case.op}")
    if run and not overrides.keys() & {"impl", "imports"}:
        # The files of the run's kernels for other ops may have changed, since this case does not use them.
        other_kernel_files = {
            location.rpartition(":")[0] for op, location in run.header.impl.items() if op not in target.kernels
        }
        other_kernel_files -= {kernel.source.path for kernel in target.kernels.values()}
        users_code.check_unchanged((code for code in run.code if code.path not in other_kernel_files), target.kernels)
    folder = folder or Path(f"repro-{case.hash[:12]}")
    check_replaceable(folder)
    with tempfile.TemporaryDirectory(prefix="goldens-") as staging:  # so that an error leaves no partial folder
        _write_script_and_data(store, selected, case, target, run, Path(staging))
        _copy_users_files(case, target, run, not overrides.keys() & {"impl", "imports", "modes"}, Path(staging))
        put_in_place(Path(staging), folder)
    return folder


def list_user_files(folder: Path) -> list[str]:
    """Return the files in a repro ``folder`` that hold the user's own code or data, to check before sending it."""
    names = (path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file())
    return [name for name in names if not re.fullmatch(r"judge/.*|harness\.py|repro\.py|contents\.json", name)]


def _copy_users_files(case: CaseData, target: Target, run: Run | None, is_as_run: bool, folder: Path) -> None:
    """Copy into ``folder`` the user's files that the kernels and extensions need. Installed packages are not copied.

    The files are found by following import statements. With a ``run``, that list is corrected by what the run really
    loaded. ``is_as_run`` says that the user has not replaced the run's kernels, imports or mode.
    """
    # Each item is Python text to follow imports from, and the folder in which to look for those imports.
    texts = [(kernel.source.text, Path(kernel.source.path).parent) for kernel in target.kernels.values()]
    texts += [(f"import {name}", root) for root, name in map(_locate_extension, target.imports)]
    files_by_root: dict[Path, set[Path]] = defaultdict(set)
    for text, root in texts:
        files_by_root[root.resolve()] |= users_code.imported_files(text, root.resolve())
    for root, files in files_by_root.items():
        if run:
            # A worker that died did not report what it had loaded for the case, so the run's list may lack files.
            has_died = any(
                result.case == case.name and (result.excused or result.status) in _WORKER_DEATH_STATUSES
                for result in run.results()
            )
            is_complete = is_as_run and bool(run.code) and not has_died and not run.incidents
            loaded = users_code.files_to_copy(files, run.code, root, is_complete)
            files = loaded - _files_of_other_code(run, case, target, loaded - files, files)
        kernel_files = {Path(kernel.source.path).resolve() for kernel in target.kernels.values()}
        users_code.copy_files(files - kernel_files, root, folder)


def _files_of_other_code(run: Run, case: CaseData, target: Target, loaded: set[Path], ours: set[Path]) -> set[Path]:
    """Return the files in ``loaded`` that belong to the run's other kernels or suites, and not to this case.

    ``ours`` has the files that this case's code imports, and ``loaded`` the further files that the run loaded. A file
    belongs elsewhere if it is another kernel's file, or is imported by one. It also does if this case's code never
    mentions its name, while another kernel's code does or the function of another suite loaded it.
    """
    own_texts = [kernel.source.text for kernel in target.kernels.values()]
    other_kernel_files = {Path(location.rpartition(":")[0]).resolve() for location in run.header.impl.values()}
    other_kernel_files -= {Path(kernel.source.path).resolve() for kernel in target.kernels.values()}
    theirs = other_kernel_files.union(
        *(users_code.imported_files(_text_of([path]), path.parent) for path in other_kernel_files)
    )
    their_text, our_text = _text_of(theirs), _text_of(ours) + "".join(own_texts)
    own_suite = case.name.partition("/")[0] if case.uses_code else None
    other_suite_results = (
        result for result in run.results() if is_function(result.op) and result.case.partition("/")[0] != own_suite
    )
    loaded_by_other_suites = {Path(code.path) for result in other_suite_results for code in result.code}
    not_mentioned = {path for path in loaded if path.stem not in our_text}
    return (loaded & theirs) | {
        path for path in not_mentioned if path.stem in their_text or path in loaded_by_other_suites
    }


def _text_of(files: Iterable[Path]) -> str:
    """Return the joined text of the Python files among ``files``."""
    return "\n".join(file.read_text(errors="replace") for file in files if file.suffix == ".py" and file.is_file())


def _write_script_and_data(
    store: Store, selected: SelectedSuite, case: CaseData, target: Target, run: Run | None, folder: Path
) -> None:
    """Write the copy of the judge, the data files and repro.py into ``folder``.

    The data of ``case`` goes into data.npz. In dynamic mode, each earlier call of the op gets a file earlierN.npz.
    """
    (mode,) = target.modes
    copy_judge(folder)
    op_lines = _write_operator(store, selected, case, target, folder)
    extensions = [_locate_extension(name)[1] for name in target.imports]
    environment = {key: value for key, value in run.header.environment.items() if key != "imported_code"} if run else {}
    policy = Policy(load_policy(store), {**environment, "device": target.device}, target.backend, set(target.kernels))
    results = run.results() if run else ()
    status = next((result.status for result in results if (result.case, result.mode) == (case.name, mode)), "")
    earlier = _earlier_calls(store, case, run) if mode == "dynamic" else []
    calls = {f"earlier{number}.npz": call for number, call in enumerate(earlier, 1)} | {"data.npz": (selected, case)}
    for file, (call_suite, call_case) in calls.items():
        comparison_options = comparison_options_for(policy, call_case, mode, target.device)[0]
        repeats = repeats_for(policy, call_case, mode, target.repeat)[0]
        golden, inputs = open_case(store, call_suite, call_case)
        code = call_suite.suite.source.text if call_case.uses_code and call_suite.suite.source else ""
        inputs = hide_values_outside_views(call_case, golden, inputs, code)
        batch = batch_for(policy, call_case, mode)[0]
        write_data(folder / file, call_case, golden, inputs, comparison_options, repeats, batch, environment, status)
        if call_case.has_compare_function:
            _copy_suite(store, call_suite, call_case, target, compare_module(call_case), folder)
    device = target.device + f":{target.cards[0]}" * bool(target.cards[0])
    cases_by_file = {file: call_case for file, (_, call_case) in calls.items()}
    text = script.script_text(device, mode, target.backend, extensions, op_lines, cases_by_file)
    (folder / "repro.py").write_text(text, encoding="utf-8")


def _earlier_calls(store: Store, case: CaseData, run: Run | None) -> list[tuple[SelectedSuite, CaseData]]:
    """Return the cases of the same op that a dynamic replay runs before ``case``, in name order, with their suites.

    They compile the function that ``case`` then reuses. With a ``run``, they are among the cases of that run. Without a
    run, they are from the suite of ``case``.
    """
    names_in_run = {result.case for result in run.results() if result.op == case.op} if run else None
    suites = sorted({name.partition("/")[0] for name in names_in_run or [case.name]})
    calls = [
        (selected, other)
        for selected in select_suites(store, Selection(suites))
        for other in selected.cases
        if other.op == case.op and other.name < case.name and (names_in_run is None or other.name in names_in_run)
    ]
    return sorted(calls, key=lambda call: call[1].name)


def _write_operator(store: Store, selected: SelectedSuite, case: CaseData, target: Target, folder: Path) -> list[str]:
    """Return the lines of repro.py that define ``op``, and write any Python source that they need into ``folder``.

    ``op`` is the user's kernel if one replaces the whole call. Otherwise it is the case's program (a list of calls), a
    torch operator, or a function of the suite. Raises ``GoldensError`` if the kernels come from more than one file.
    """
    sources = {kernel.source for kernel in target.kernels.values()}
    if len(sources) > 1:
        raise GoldensError("a repro holds one file of kernels; give --impl for one op, or put the kernels in one file")
    for source in sources:
        (folder / "user_code.py").write_text(source.text, encoding="utf-8")
    functions = {op: target.kernels[name].function for op in case.ops if (name := find_replacement(op, target.kernels))}
    if replaced_op := kernel_for_whole_case(case.ops, target.kernels):
        return script.function_lines(target.kernels[replaced_op].function)
    if is_program(case.op):
        return script.program_op_lines(case.call.programs[case.op], functions)
    if not is_function(case.op):
        return script.operator_lines(canonical_op(case.op))
    _copy_suite(store, selected, case, target, "user_code", folder)
    return script.function_lines(case.op.partition(":")[2])


def _copy_suite(
    store: Store, selected: SelectedSuite, case: CaseData, target: Target, module: str, folder: Path
) -> None:
    """Copy the source of the Python suite of ``case`` into ``folder`` as ``module``, together with its helpers."""
    source = selected.suite.source
    if source is None or (store.is_bundle and not target.allow_code):
        raise GoldensError(
            f"{case.name} runs Python from the bundle; pass --allow-code if you trust where it came from"
        )
    for name, text in ((module, source.text), *used_helpers(source).items()):
        (folder / f"{name}.py").write_text(text, encoding="utf-8")


def _locate_extension(extension: str) -> tuple[Path, str]:
    """Return the first folder to search for an `--import` value (a module or a .py file), and the module's name."""
    return (Path(extension).parent, Path(extension).stem) if extension.endswith(".py") else (Path(), extension)
