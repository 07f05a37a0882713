"""`goldens diff`: finds what changed between two baselines, or between two runs.

Each of the two things to compare is a *side*. This module decides what kind each side is, and compares baselines (named
sets of goldens). runs/diffing.py compares runs.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from goldens.engine.golden_changes import compare_entries, with_op_and_dtype
from goldens.errors import GoldensError, UnusableGolden, suggestion_for
from goldens.model.changes import GOLDEN_CHANGES, Change, Diff
from goldens.model.modules import ModuleCall
from goldens.model.ops import is_program
from goldens.model.results import Header
from goldens.runs import reading
from goldens.runs.diffing import diff_runs
from goldens.store.manifest import Entry
from goldens.store.store import FORMAT_FILE, PathLike, Store, store_path
from goldens.suites.catalog import load_suite, suite_files


def diff(
    old: reading.Paths,
    new: reading.Paths,
    store: PathLike | None = None,
    baseline: str | None = None,
    fail_slower: bool = False,
) -> Diff:
    """Return the changes from the side ``old`` to the side ``new``.

    A side is a store, "STORE@BASELINE", a bundle, or the files of a run. ``store`` is used for a side that is only
    "@BASELINE", and ``baseline`` for a store with no "@". ``fail_slower`` makes a slower call in a timed run a failure.

    Raises ``GoldensError`` if the sides are of different kinds, or if a side cannot be read.
    """
    stores = [_open_store(side, store, baseline) for side in (old, new)]
    if stores[0] and stores[1]:
        if fail_slower:
            raise GoldensError("--fail-slower compares two timed runs, and these are stores; drop it")
        return diff_stores(stores[0], stores[1])
    runs = [reading.Run(side) for side, opened in zip((old, new), stores) if not opened]
    if len(runs) == 1:
        raise GoldensError("one side is a store and the other a run; give two stores or bundles, or two runs")
    return diff_runs(runs[0], runs[1], fail_slower)


def split_sides(arguments: Sequence[str]) -> tuple[reading.Paths, reading.Paths]:
    """Split the command's positional ``arguments`` into the old side and the new side.

    Two arguments are the two sides. More than two are the old run's shards, then the new run's. The new side starts at
    the first file that is not another shard of the first run. Raises ``GoldensError`` if there is no such file.
    """
    if len(arguments) == 2:
        return arguments[0], arguments[1]
    headers = [line for path in arguments if isinstance(line := next(reading.read_lines(Path(path))), Header)]
    for count in range(2, len(headers) + 1):
        if not reading.are_shards_of_one_run(headers[:count]):
            return arguments[: count - 1], arguments[count - 1 :]
    raise GoldensError("diff needs two sides: two stores, or the old run's files and then the new run's")


def _open_store(side: reading.Paths, default: PathLike | None, baseline: str | None) -> Store | None:
    """Open ``side`` as a store or bundle, or return None if it names run files. Raise if it does not exist.

    ``default`` is the store to use if ``side`` is only "@BASELINE".
    """
    if not isinstance(side, (str, os.PathLike)):
        return None
    path = os.fspath(side)
    if "@" in path and not os.path.exists(path):
        path, _, baseline = path.rpartition("@")
        return Store(store_path(path or default), baseline)
    if os.path.isdir(path):
        holds_runs = not os.path.exists(os.path.join(path, FORMAT_FILE)) and any(Path(path).glob("*.jsonl"))
        return None if holds_runs else Store(path, baseline)
    if os.path.isfile(path):
        return None if path.endswith(".jsonl") or reading.is_run_file(Path(path)) else Store(path, baseline)
    if not any(map(Path.exists, reading.expand_paths(path))):
        raise GoldensError(f"{path} does not exist; give a store, STORE@BASELINE, a bundle or a run file")
    return None


def diff_stores(old: Store, new: Store) -> Diff:
    """Return one change for each case name in the baseline of ``old`` or of ``new``.

    Raises ``GoldensError`` if a baseline is empty, or if a golden is missing or damaged.
    """
    for store in (old, new):
        if not store.recorded_suites():
            hint = suggestion_for(store.baseline, store.baselines())
            raise GoldensError(f"{store.path} has nothing recorded in a baseline '{store.baseline}'; {hint}")
    result = Diff(f"{old.path}@{old.baseline}", f"{new.path}@{new.baseline}", GOLDEN_CHANGES)
    versions: dict[str, str] = {}  # each distinct text about version changes, so that equal strings are shared
    for suite in sorted({*old.recorded_suites(), *new.recorded_suites()}):
        before, after = old.manifest(suite), new.manifest(suite)
        first = len(result.changes)
        for name in sorted(before.keys() | after.keys()):
            change = _compare(name, old, before.get(name), new, after.get(name))
            change.versions = versions.setdefault(change.versions, change.versions)
            result.changes.append(change)
        if programs := [change for change in result.changes[first:] if is_program(change.op)]:
            _add_modules(programs, suite, [old, new])
    result.versions = list(filter(None, versions))
    return result


def _add_modules(changes: list[Change], suite: str, stores: list[Store]) -> None:
    """Set the module of each of ``changes`` from the case files of ``suite``. The last of ``stores`` to have it wins.

    A golden does not say where it was captured. A diff needs no case file, so one that cannot be read is passed over.
    """
    modules: dict[str, ModuleCall | None] = {}
    for store in stores:
        with suppress(GoldensError):
            if file := suite_files(store).get(suite):
                modules |= {case.name: case.module for case in load_suite(store, suite, file).cases}
    for change in changes:
        change.module = modules.get(change.case)


def _compare(name: str, old: Store, before: Entry | None, new: Store, after: Entry | None) -> Change:
    """Return the change of the case ``name``, from its manifest entries ``before`` and ``after`` (None if absent).

    The case is "redefined" if the name now belongs to a different call.
    """
    try:
        if before and after and before.hash == after.hash:
            return compare_entries(before, old.golden(before), after, new.golden(after))
        kind = "redefined" if before and after else "added" if after else "removed"
        store, entry = (new, after) if after else (old, before)
        assert entry
        return with_op_and_dtype(Change(name, kind, fails=True), entry, store.golden(entry))
    except UnusableGolden as error:
        raise GoldensError(f"{name}, between {old.path} and {new.path}: {error}") from None
