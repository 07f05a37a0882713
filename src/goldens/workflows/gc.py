"""`goldens gc`: deletes the files of a store that nothing refers to. No other command deletes goldens.

It looks at four kinds of file: goldens (objects/), stored input tensors (inputs/), the case lists of Python suites
(evaluated/), and half-written files (.work/). A golden's file name is its case hash, then the start of its SHA-256.
"""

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


def collect_garbage(store: Store, dry_run: bool, progress: Progress) -> dict[Path, int]:
    """Delete the unused files of ``store``, and return the size of each in bytes. ``dry_run`` only lists them.

    Before deleting, waits for any other command that is writing to the store. Raises ``GoldensError``, and deletes
    nothing, if a manifest, suite or golden that it needs cannot be read.
    """
    with Writer(store) as writer:
        if not dry_run:
            writer.lock_exclusive(progress.say)
        try:
            garbage = {path: path.stat().st_size for path in _unused_files(store)}
        except GoldensError as error:
            raise GoldensError(f"{error}\ngc deletes nothing until it can tell what every file names") from None
        for path in () if dry_run else garbage:
            path.unlink()
    return garbage


def _unused_files(store: Store) -> list[Path]:
    """Return the files of ``store`` that no baseline, case file or remaining golden refers to."""
    # What the baselines refer to.
    listed_files, listed_hashes = set(), set()
    for baseline in store.baselines():
        for suite in store.recorded_suites(baseline):
            for entry in store.manifest(suite, baseline).values():
                listed_files.add(entry.file.rpartition("/")[2])
                listed_hashes.add(entry.hash)
    # What the case files refer to.
    case_hashes: set[str] = set()
    inputs: set[str] = set()
    suites = suite_files(store)
    for name, file in suites.items():
        for case in load_suite(store, name, file).cases:
            case_hashes.add(case.hash)
            inputs.update(case.stored_inputs)
    # A stored input cannot be computed again. So keep the inputs of disabled, misplaced and backup case files too.
    suite_paths = {store.path / file for file in suites.values()}
    other_files = [path for path in store.path.glob("cases/**/*") if path.is_file() and path not in suite_paths]
    disabled_suites = {path.name.lstrip("_.").partition(".py")[0] for path in other_files if ".py" in path.name}
    case_lists = sorted(store.path.glob("evaluated/*.jsonl"))
    disabled_lists = [path for path in case_lists if path.stem in disabled_suites]
    # The list of a suite's tensors from files is needed while any case file, also a disabled one, has the suite's name.
    file_lists = sorted(store.path.glob("evaluated/*.files"))
    case_files = [path.name for path in (*suite_paths, *other_files, *store.path.glob("*.toml*"))]
    used_file_lists = [path for path in file_lists if any(f"{path.stem}." in name for name in case_files)]
    for path in [*other_files, *store.path.glob("*.toml*"), *disabled_lists, *used_file_lists]:
        inputs.update(_digests_in(path))
    # Keep the goldens of a case that no baseline lists. `record` may have been killed before it wrote the manifest,
    # or the user may be about to restore the manifest.
    case_hashes -= listed_hashes
    goldens = [path for path in sorted(store.path.glob("objects/*/*.h5")) if _GOLDEN_NAME.fullmatch(path.name)]
    garbage = [path for path in goldens if path.name not in listed_files and path.name[:64] not in case_hashes]
    spare_inputs = [
        path
        for path in sorted(store.path.glob("inputs/*.h5"))
        if _INPUT_NAME.fullmatch(path.name) and path.stem not in inputs
    ]
    if spare_inputs:  # a golden that stays may still need one of these inputs
        golden_inputs = {digest for path in set(goldens) - set(garbage) for digest in _inputs_of(path)}
        garbage += [path for path in spare_inputs if path.stem not in golden_inputs]
    garbage += [path for path in case_lists if path.stem not in suites and path.stem not in disabled_suites]
    garbage += [path for path in file_lists if path not in used_file_lists]
    return garbage + sorted(store.path.glob(f"{WORK_FOLDER}/.*.partial"))


def _digests_in(path: Path) -> set[str]:
    """Return each SHA-256 in the text of a file. Zero bytes are dropped first, so that this works for UTF-16 too."""
    return {digest.decode() for digest in re.findall(rb"[0-9a-f]{64}", path.read_bytes().replace(b"\0", b""))}


def _inputs_of(path: Path) -> tuple[str, ...]:
    """Return the digests of the stored inputs that the golden at ``path`` needs. Raise if the file is damaged."""
    from goldens.store.golden_file import read_meta

    content = Blob(str(path), path=str(path)).read()
    if not hashlib.sha256(content).hexdigest().startswith(path.stem.partition("-")[2]):
        raise GoldensError(f"{path} is damaged; restore it from a good copy, or run `goldens record`")
    return stored_inputs(read_meta(Blob(str(path), data=content)).call)
