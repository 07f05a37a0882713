"""Collecting the files that nothing names."""

import hashlib
import re
from pathlib import Path

from goldens.engine.progress import Progress
from goldens.errors import GoldensError
from goldens.model.case import stored_inputs
from goldens.model.tasks import Blob
from goldens.store.store import Store
from goldens.store.writer import WORK_FOLDER, Writer
from goldens.suites.catalog import load_suite, suite_files

_GOLDEN_NAME = re.compile(r"[0-9a-f]{64}-[0-9a-f]{12}\.h5")
_INPUT_NAME = re.compile(r"[0-9a-f]{64}\.h5")


def collect(store: Store, dry_run: bool, progress: Progress) -> dict[Path, int]:
    """The files that were, or would be, deleted, and their sizes."""
    with Writer(store) as writer:
        if not dry_run:
            writer.hold_alone(progress.say)
        try:
            garbage = {path: path.stat().st_size for path in _unnamed(store)}
        except GoldensError as error:
            raise GoldensError(f"{error}\ngc deletes nothing until it can tell what every file names") from None
        for path in () if dry_run else garbage:
            path.unlink()
    return garbage


def _unnamed(store: Store) -> list[Path]:
    files, listed = set(), set()
    for baseline in store.baselines():
        for suite in store.recorded_suites(baseline):
            for entry in store.manifest(suite, baseline).values():
                files.add(entry.file.rpartition("/")[2])
                listed.add(entry.hash)
    hashes: set[str] = set()
    inputs: set[str] = set()
    suites = suite_files(store)
    for name, file in suites.items():
        for case in load_suite(store, name, file).cases:
            hashes.add(case.hash)
            inputs.update(case.stored_inputs)
    # A stored input cannot be made again. So a file that is set aside, misplaced or a backup still keeps its inputs.
    suite_paths = {store.path / file for file in suites.values()}
    others = [it for it in store.path.glob("cases/**/*") if it.is_file() and it not in suite_paths]
    set_aside = {path.name.lstrip("_.").partition(".py")[0] for path in others if ".py" in path.name}
    lists = sorted(store.path.glob("evaluated/*.jsonl"))
    for path in [*others, *store.path.glob("*.toml*"), *(it for it in lists if it.stem in set_aside)]:
        inputs.update(_digests_in(path))
    # A golden that a case names and no baseline lists may be a killed recorder's, or wait for a manifest's return.
    hashes -= listed
    goldens = [path for path in sorted(store.path.glob("objects/*/*.h5")) if _GOLDEN_NAME.fullmatch(path.name)]
    garbage = [path for path in goldens if path.name not in files and path.name[:64] not in hashes]
    spare = [
        it for it in sorted(store.path.glob("inputs/*.h5")) if _INPUT_NAME.fullmatch(it.name) and it.stem not in inputs
    ]
    if spare:
        inputs = {digest for path in set(goldens) - set(garbage) for digest in _inputs_of(path)}
        garbage += [path for path in spare if path.stem not in inputs]
    garbage += [path for path in lists if path.stem not in suites and path.stem not in set_aside]
    return garbage + sorted(store.path.glob(f"{WORK_FOLDER}/.*.partial"))


def _digests_in(path: Path) -> set[str]:
    """Return each SHA-256 that a file's text holds. UTF-16 has a zero byte beside each digit."""
    return {it.decode() for it in re.findall(rb"[0-9a-f]{64}", path.read_bytes().replace(b"\0", b""))}


def _inputs_of(path: Path) -> tuple[str, ...]:
    from goldens.store.golden_file import read_meta

    content = Blob(str(path), path=str(path)).read()
    if not hashlib.sha256(content).hexdigest().startswith(path.stem.partition("-")[2]):
        raise GoldensError(f"{path} is damaged; restore it from a good copy, or run `goldens record`")
    return stored_inputs(read_meta(Blob(str(path), data=content)).call)
