"""What changed between two baselines, or two runs."""

import os
from collections.abc import Sequence
from pathlib import Path

from goldens.engine.golden_changes import compare_entries, described
from goldens.errors import GoldensError, UnusableGolden, suggest
from goldens.model.changes import GOLDEN_CHANGES, Change, Diff
from goldens.model.results import Header
from goldens.runs import reading
from goldens.runs.diffing import diff_runs
from goldens.store.manifest import Entry
from goldens.store.store import FORMAT_FILE, PathLike, Store, store_path


def diff(
    old: reading.Paths,
    new: reading.Paths,
    store: PathLike | None = None,
    baseline: str | None = None,
    fail_slower: bool = False,
) -> Diff:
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
    """More than two arguments are the old run's shards, then the new run's."""
    if len(arguments) == 2:
        return arguments[0], arguments[1]
    headers = [line for path in arguments if isinstance(line := next(reading.read_lines(Path(path))), Header)]
    for count in range(2, len(headers) + 1):
        if not reading.are_shards_of_one_run(headers[:count]):
            return arguments[: count - 1], arguments[count - 1 :]
    raise GoldensError("diff needs two sides: two stores, or the old run's files and then the new run's")


def _open_store(side: reading.Paths, default: PathLike | None, baseline: str | None) -> Store | None:
    """None for what can only be run files."""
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
    if not any(map(Path.exists, reading.expand(path))):
        raise GoldensError(f"{path} does not exist; give a store, STORE@BASELINE, a bundle or a run file")
    return None


def diff_stores(old: Store, new: Store) -> Diff:
    for store in (old, new):
        if not store.recorded_suites():
            hint = suggest(store.baseline, store.baselines())
            raise GoldensError(f"{store.path} has nothing recorded in a baseline '{store.baseline}'; {hint}")
    result = Diff(f"{old.path}@{old.baseline}", f"{new.path}@{new.baseline}", GOLDEN_CHANGES)
    versions: dict[str, str] = {}
    for suite in sorted({*old.recorded_suites(), *new.recorded_suites()}):
        before, after = old.manifest(suite), new.manifest(suite)
        for name in sorted(before.keys() | after.keys()):
            change = _compare(name, old, before.get(name), new, after.get(name))
            change.versions = versions.setdefault(change.versions, change.versions)
            result.changes.append(change)
    result.versions = list(filter(None, versions))
    return result


def _compare(name: str, old: Store, before: Entry | None, new: Store, after: Entry | None) -> Change:
    try:
        if before and after and before.hash == after.hash:
            return compare_entries(before, old.golden(before), after, new.golden(after))
        kind = "redefined" if before and after else "added" if after else "removed"
        store, entry = (new, after) if after else (old, before)
        assert entry
        return described(Change(name, kind, fails=True), entry, store.golden(entry))
    except UnusableGolden as error:
        raise GoldensError(f"{name}, between {old.path} and {new.path}: {error}") from None
