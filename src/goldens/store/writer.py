"""Writing files so that a killed process, a full disk or a second writer loses no data.

``Writer`` changes a store folder. The functions also serve the commands that write reports, run files and bundles. Each
file is written in full under a temporary name, and then renamed into place.
"""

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

WORK_FOLDER = ".work"  # in the store; it holds lock files and partly written files


@contextmanager
def atomic_write(target: Path, staging: Path | None = None) -> Iterator[BinaryIO]:
    """Yield an open temporary file, which atomically replaces ``target`` when the block ends without an error.

    The file is flushed to the disk before it is renamed. It is created in the folder ``staging``, which must be on the
    same file system as ``target``, or by default beside ``target``. An ``OSError``, from the block too, is raised as a
    ``GoldensError``.
    """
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
            f"cannot write {target} ({error.strerror or error}); free some space or fix the path, then run this again"
        ) from None
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def lock_output(target: Path) -> Iterator[None]:
    """Hold a lock during the block, so that no other command writes ``target`` at the same time.

    The lock is on a separate file beside ``target``, because ``target`` itself gets replaced. Does not wait: raises
    ``GoldensError`` if the lock is already held, or cannot be created.
    """
    real_path = Path(os.path.realpath(target))
    lock_path = real_path.parent / f".{real_path.name[:200]}.lock"
    with ExitStack() as stack:
        try:
            lock_path.parent.mkdir(parents=True, exist_ok=True)
            while True:
                file = stack.enter_context(lock_path.open("a"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # With no links, the previous holder has just deleted the lock file, so try again with a new file.
                if os.fstat(file.fileno()).st_nlink:
                    break
        except BlockingIOError:
            raise GoldensError(
                f"{target} is named twice, or another command is writing it; give each output a file of its own"
            ) from None
        except OSError as error:
            raise GoldensError(f"cannot write {target} ({error.strerror}); fix the path, then run this again") from None
        stack.callback(lock_path.unlink, missing_ok=True)
        yield


def check_replaceable(target: Path, is_same_kind: Callable[[Path], bool], kind_name: str) -> None:
    """Raise ``GoldensError`` unless ``target`` is absent, empty, or an earlier output of the same kind.

    ``is_same_kind`` recognizes such an output. ``kind_name`` describes it in the message, for example "a bundle".
    """
    if target.is_file() and (not target.stat().st_size or is_same_kind(target)):
        return
    if target.exists():
        raise GoldensError(f"{target} exists and is not {kind_name}; name another file, or delete that one first")


class Writer(ExitStack):
    """Changes the files of a store folder. Use it as a context manager, which releases its locks on exit.

    The store is locked only at the first write, so that a command with nothing to do changes nothing on disk.
    """

    def __init__(self, store: Store) -> None:
        """Prepare to write to ``store``. Raises ``GoldensError`` if it is a bundle, which is read-only."""
        super().__init__()
        if store.is_bundle:
            raise GoldensError(f"{store.path} is a bundle, which is read-only; change the store that it came from")
        self.store = store
        self.staging = store.path / WORK_FOLDER
        self._is_locked = False

    def lock_shared(self) -> None:
        """Take a shared lock on the store, so that ``gc`` cannot delete files until this writer closes.

        Any number of writers may hold the shared lock. Does nothing if this writer already has a lock.
        """
        if not self._is_locked:
            self.enter_context(self._lock("store", fcntl.LOCK_SH))
            self._is_locked = True

    def lock_exclusive(self, say: Callable[[str], None]) -> None:
        """Take an exclusive lock on the store. If other writers hold it, tell the user through ``say`` and wait."""
        try:
            self.enter_context(self._lock("store", fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            say("waiting for a running recorder to finish")
            self.enter_context(self._lock("store", fcntl.LOCK_EX))
        self._is_locked = True

    def write(self, name: str, content: bytes) -> None:
        """Write a file atomically. ``name`` is its path relative to the store."""
        self.lock_shared()
        with atomic_write(self.store.path / name, self.staging) as file:
            file.write(content)

    def add_inputs(self, files: Mapping[str, bytes]) -> None:
        """Write stored inputs. ``files`` maps the digest of each tensor to the bytes of its HDF5 file."""
        for digest, content in files.items():
            self.write(input_file(digest), content)

    def update_manifest(self, suite: str, changes: Mapping[str, Entry | None]) -> None:
        """Apply ``changes`` to the manifest of ``suite`` in the store's baseline.

        ``changes`` maps a case's name to its new entry, or to None to remove its line. The manifest is read again under
        a lock, because another recorder may have changed it. A manifest with no lines left is deleted. Conflict markers
        are dropped, but a case with several lines keeps them all unless ``changes`` names it.
        """
        self.lock_shared()
        name = manifest_file(self.store.baseline, suite)
        with self._lock("manifests", fcntl.LOCK_EX):
            current = self.store.merged_manifest(suite)
            undecided = [entry for case, rivals in current.rivals.items() if case not in changes for entry in rivals]
            if kept := [*filter(None, {**current.entries, **changes}.values()), *undecided]:
                self.write(name, manifest.render(kept))
            else:
                (self.store.path / name).unlink(missing_ok=True)

    @contextmanager
    def _lock(self, name: str, operation: int) -> Iterator[None]:
        """Hold the lock file called ``name`` during the block. ``operation`` is passed to ``fcntl.flock``."""
        self.staging.mkdir(exist_ok=True)
        gitignore = self.staging / ".gitignore"
        if not gitignore.exists() or not gitignore.stat().st_size:
            gitignore.write_text("*\n")
        with (self.staging / f"{name}.lock").open("a+") as file:
            fcntl.flock(file, operation)
            yield
