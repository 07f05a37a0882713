"""A bundle: a store's layout in one file, or in an update and the files that it builds on."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from goldens import limits
from goldens.errors import GoldensError, check_format
from goldens.model.tasks import Blob
from goldens.store.archive import Archive, Base, Index, writing_archive

BUNDLE_FORMAT = 1
UPDATE_FORMAT = 2  # so that goldens 1.0 refuses an update, and does not take it for the whole
_GOLDENS = "objects/"
_PATCHES = "patches/"


class Bundle:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.chain = _open_chain(path)  # the whole bundle first, and this file last
        self.baseline = self.chain[-1].index.baseline
        self.digests: dict[str, str] = {}  # of every file but the goldens
        self._holders: dict[str, Archive] = {}  # the last that has each member whole
        self._patchers: dict[str, list[Archive]] = {}  # those that patch it after that, in order
        for archive in self.chain:
            self._add(archive)

    def _add(self, archive: Archive) -> None:
        index = archive.index
        self._holders |= dict.fromkeys(archive.members, archive)
        self.digests |= index.files | index.patched
        for name in index.files:
            self._patchers.pop(name, None)
        for name in index.patched:
            self._patchers.setdefault(name, []).append(archive)
        for name in index.removed:
            self.digests.pop(name, None)

    def names(self, folder: str) -> list[str]:
        prefix = f"{folder}/"
        return sorted({name.removeprefix(prefix).split("/")[0] for name in self.digests if name.startswith(prefix)})

    def has_golden(self, name: str) -> bool:
        return name in self._holders

    def read(self, name: str) -> bytes | None:
        return self.blob(name).read() if name in self.digests else None

    def blob(self, name: str, sha256: str = "") -> Blob:
        holder = self._holders.get(name, self.chain[-1])
        if name not in self._patchers:
            return holder.blob(name, sha256 or self.digests.get(name, ""))
        blob = holder.listed(name)
        for archive in self._patchers[name]:
            blob = _patched(blob, archive, name)
        return blob

    def check_seal(self) -> None:
        for archive in self.chain:
            archive.check_seal()


def _patched(old: Blob, archive: Archive, name: str) -> Blob:
    from goldens.store.patches import apply_patch

    label = f"{name} in {archive.path}"
    patch = archive.listed(_PATCHES + name)
    return Blob(label, archive.index.patched[name], data=apply_patch(old.read(), patch.read(), label))


def _open_chain(path: Path) -> list[Archive]:
    chain = [_open(path)]
    while base := chain[-1].index.base:
        limits.UPDATES.check(len(chain), f"the number of updates behind {path}")
        chain.append(_open_base(chain[-1], base))
    return chain[::-1]


def _open(path: Path) -> Archive:
    archive = Archive(path)
    check_format(archive.index.format, UPDATE_FORMAT, str(path))
    return archive


def _open_base(update: Archive, base: Base) -> Archive:
    path = update.path.parent / Path(base.name).name
    need = f"{update.path} is an update, and needs {base.name} (seal {base.seal[:12]}) in its folder"
    if not path.is_file():
        raise GoldensError(f"{need}; copy that file there, or pack a whole bundle")
    archive = _open(path)
    if archive.seal != base.seal:
        raise GoldensError(
            f"{need}, but the one there is another (seal {archive.seal[:12]}); "
            "put the right one back, or pack a whole bundle"
        )
    return archive


def write_bundle(file: BinaryIO, baseline: str, members: Iterable[tuple[str, bytes]]) -> None:
    index = Index(BUNDLE_FORMAT, baseline)
    with writing_archive(file, index) as add:
        for name, content in members:
            add(name, content)
            if not name.startswith(_GOLDENS):
                index.files[name] = _digest(content)


def write_update(file: BinaryIO, baseline: str, members: Iterable[tuple[str, bytes]], base: Bundle) -> None:
    """Together with `base`, it reads as `write_bundle`'s file does."""
    from goldens.store.patches import make_patch

    index = Index(UPDATE_FORMAT, baseline, base=Base(base.path.name, base.chain[-1].seal))
    unseen = set(base.digests)
    with writing_archive(file, index) as add:
        for name, content in members:
            unseen.discard(name)
            if name.startswith(_GOLDENS):
                if not base.has_golden(name):
                    add(name, content)
            elif base.digests.get(name) != _digest(content):
                if old := base.read(name):
                    index.patched[name] = _digest(content)
                    name, content = _PATCHES + name, make_patch(old, content)
                add(name, content)
                index.files[name] = _digest(content)
        index.removed = sorted(name for name in unseen if not name.startswith(_PATCHES))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
