"""Changing a store folder so that no kill, full disk or second writer loses anything."""

import fcntl
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from goldens.errors import GoldensError
from goldens.store import manifest
from goldens.store.manifest import Entry
from goldens.store.store import Store, input_file, manifest_file

WORK_FOLDER = ".work"


@contextmanager
def replacing(target: Path, staging: Path | None = None) -> Iterator[BinaryIO]:
    """A file that takes `target`'s place only once it is whole and on the disk."""
    temporary = (staging or target.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise GoldensError(
            f"cannot write {target} ({error.strerror or error}); free some space or mend the path, then run this again"
        ) from None
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def claiming(target: Path) -> Iterator[None]:
    """Be the only command that writes `target`. The lock is a file beside it, since `target` itself gets replaced."""
    real = Path(os.path.realpath(target))
    lock = real.parent / f".{real.name[:200]}.lock"
    with ExitStack() as stack:
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            while True:
                file = stack.enter_context(lock.open("a"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(file.fileno()).st_nlink:  # or else its last holder has just deleted it
                    break
        except BlockingIOError:
            raise GoldensError(
                f"{target} is named twice, or another command is writing it; give each output a file of its own"
            ) from None
        except OSError as error:
            raise GoldensError(
                f"cannot write {target} ({error.strerror}); mend the path, then run this again"
            ) from None
        stack.callback(lock.unlink, missing_ok=True)
        yield


def check_replaceable(target: Path, is_of_its_kind: Callable[[Path], bool], what: str) -> None:
    """Raise unless `target` is absent, empty, or an earlier output of the same kind, which `what` names."""
    if target.is_file() and (not target.stat().st_size or is_of_its_kind(target)):
        return
    if target.exists():
        raise GoldensError(f"{target} exists and is not {what}; name another file, or delete that one first")


class Writer(ExitStack):
    """Takes its lock at the first write, so that a command with nothing to do touches nothing."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        if store.is_bundle:
            raise GoldensError(f"{store.path} is a bundle, which is read-only; change the store that it came from")
        self.store = store
        self.staging = store.path / WORK_FOLDER
        self._held = False

    def hold(self) -> None:
        """Keep `gc` away until this writer closes. Any number of writers may hold the store."""
        if not self._held:
            self.enter_context(self._lock("store", fcntl.LOCK_SH))
            self._held = True

    def hold_alone(self, say: Callable[[str], None]) -> None:
        try:
            self.enter_context(self._lock("store", fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            say("waiting for a running recorder to finish")
            self.enter_context(self._lock("store", fcntl.LOCK_EX))
        self._held = True

    def write(self, name: str, content: bytes) -> None:
        self.hold()
        with replacing(self.store.path / name, self.staging) as file:
            file.write(content)

    def add_inputs(self, files: Mapping[str, bytes]) -> None:
        for digest, content in files.items():
            self.write(input_file(digest), content)

    def update_manifest(self, suite: str, changes: Mapping[str, Entry | None]) -> None:
        """Merge into the file as it is now, since another recorder may have changed it. None drops a line."""
        self.hold()
        name = manifest_file(self.store.baseline, suite)
        with self._lock("manifests", fcntl.LOCK_EX):
            merged = {**self.store.manifest(suite), **changes}
            if kept := [entry for entry in merged.values() if entry]:
                self.write(name, manifest.render(kept))
            else:
                (self.store.path / name).unlink(missing_ok=True)

    @contextmanager
    def _lock(self, name: str, kind: int) -> Iterator[None]:
        self.staging.mkdir(exist_ok=True)
        ignore = self.staging / ".gitignore"
        if not ignore.exists() or not ignore.stat().st_size:
            ignore.write_text("*\n")
        with (self.staging / f"{name}.lock").open("a+") as file:
            fcntl.flock(file, kind)
            yield
