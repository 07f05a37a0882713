"""Packing the selected cases, and only what they need, into one file."""

from collections.abc import Iterator
from pathlib import Path

from goldens import limits
from goldens.engine.planning import Picked, pick
from goldens.engine.progress import Progress
from goldens.errors import GoldensError, UnusableGolden
from goldens.model.ops import is_function
from goldens.model.results import describe_lost
from goldens.store import manifest
from goldens.store.bundle import Bundle, write_bundle, write_update
from goldens.store.golden_file import read_input
from goldens.store.store import FORMAT_CONTENT, FORMAT_FILE, POLICY_FILE, Store, input_file, manifest_file
from goldens.store.writer import check_replaceable, replacing
from goldens.suites import evaluated, text
from goldens.suites.policy_file import load_policy
from goldens.suites.selection import Selection


def pack(store: Store, selection: Selection, target: Path, progress: Progress, since: Path | None = None) -> int:
    """Gives the number of cases. A case with no sound golden stops it here, not on the node."""
    check_replaceable(target, (b"PK",), "a bundle")
    needed = store.files.chain[:-1] if isinstance(store.files, Bundle) and target.exists() else []
    if any(archive.path.samefile(target) for archive in needed):
        raise GoldensError(f"{store.path} builds on {target}, which would be lost; give -o another name")
    base = _open_base(since, target) if since else None
    load_policy(store)
    count = 0

    def members() -> Iterator[tuple[str, bytes]]:
        nonlocal count
        yield FORMAT_FILE, FORMAT_CONTENT
        yield POLICY_FILE, text.decode(store.files.read(POLICY_FILE) or b"", POLICY_FILE).encode()
        packed: set[str] = set()
        lost: list[str] = []
        for picked in pick(store, selection, lost):
            progress.begin(f"packing {picked.suite.name}", len(picked.cases))
            yield from _suite_members(store, picked, packed, progress)
            count += len(picked.cases)
        if lost:
            raise GoldensError(f"cannot pack {describe_lost(lost)}")

    with replacing(target) as file:
        if base:
            write_update(file, store.baseline, members(), base)
        else:
            write_bundle(file, store.baseline, members())
    return count


def _open_base(since: Path, target: Path) -> Bundle:
    if not since.is_file():
        raise GoldensError(f"--since {since} is no file; name the last bundle or update that the node has")
    base = Bundle(since)
    limits.UPDATES.check(len(base.chain), f"the number of updates behind {target}")
    if target.name in (archive.path.name for archive in base.chain):
        raise GoldensError(f"the update needs {target.name} beside it, so it cannot have that name; give -o another")
    return base


def _suite_members(store: Store, picked: Picked, packed: set[str], progress: Progress) -> Iterator[tuple[str, bytes]]:
    suite = picked.suite
    for case in picked.cases:
        try:
            entry = picked.entry(case)
            if entry.file not in packed:
                packed.add(entry.file)
                yield entry.file, store.golden(entry).read()
            for digest, blob in store.inputs(case).items():
                if digest not in packed:
                    packed.add(digest)
                    read_input(blob, digest)
                    yield input_file(digest), blob.read()
        except UnusableGolden as error:
            raise GoldensError(f"cannot pack {case.name}: {error}") from None
        progress.advance()
    yield manifest_file(store.baseline, suite.name), manifest.render(picked.entries[it.name] for it in picked.cases)
    yield evaluated.evaluated_file(suite.name), evaluated.render(suite.digest, picked.cases)
    if suite.source and any(is_function(case.op) for case in picked.cases):
        yield f"cases/{suite.name}.py", suite.source.text.encode()
        yield from ((f"cases/{name}.py", code.encode()) for name, code in suite.source.helpers if name not in packed)
        packed.update(name for name, _ in suite.source.helpers)
