"""The folders of the compile cache: where they are, who may use them, and when they are deleted.

The cache holds code that workers load and run. So each folder belongs to one user, and nobody else can write in it.
execution/compile_cache.py decides which folder a worker uses.
"""

import fcntl
import os
import re
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from goldens.errors import GoldensError

OFF = "off"  # the value of --compile-cache that keeps nothing
_DEFAULT_MEGABYTES = 4096
_MIN_FREE_BYTES = 1 << 30  # a default location with less free space is not used
_LOCK = "lock"  # a file in each folder. Its users hold a shared lock on it, and its time is that of the last use.
_SPLITS_A_COMMAND = re.compile(r"""[\s'"\\]""")  # inductor puts paths into command lines without quotes


def choose_root(given: str, scratch: str) -> str:
    """Return the folder that holds the cache on this machine, and create it.

    ``given`` is the user's choice: a folder, ``OFF``, or "" for the default. The default is in the user's cache folder,
    or else in the temporary folder. If the cache is off, or neither default works, it is in the run's own ``scratch``.

    Raises:
        GoldensError: If the folder that the user gave cannot be used.
    """
    if given and given != OFF:
        if problem := _problem_with(given):
            raise GoldensError(f"the compile cache cannot be in {given}: {problem}; name another with --compile-cache")
        return given
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for root in () if given else (f"{home}/goldens", f"{tempfile.gettempdir()}/goldens-cache-{os.getuid()}"):
        is_usable = os.path.isabs(root) and not _problem_with(root) and os.stat(root).st_uid == os.getuid()
        if is_usable and shutil.disk_usage(root).free >= _MIN_FREE_BYTES:
            return root
    return scratch


def _problem_with(root: str) -> str:
    """Create the folder ``root``, and return why a compiler cannot work in it, or "" if it can."""
    if _SPLITS_A_COMMAND.search(root):
        return "inductor fails on a path with spaces, quotes or backslashes"
    try:
        os.makedirs(root, exist_ok=True)
        with tempfile.TemporaryFile(dir=root) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
    except OSError as error:
        return str(error.strerror).lower()
    return "it is mounted with noexec" if os.statvfs(root).f_flag & os.ST_NOEXEC else ""


def claim(root: str, key: str) -> str:
    """Return this user's folder for ``key`` in ``root``, and keep ``trim`` from deleting it until this process ends.

    Raises:
        GoldensError: If the folder exists, and another user could have put code in it.
    """
    folder = os.path.join(root, f"goldens-{os.getuid()}-{key}")
    while True:
        with suppress(FileNotFoundError):  # `trim` deleted the folder meanwhile, so make it again
            os.makedirs(folder, mode=0o700, exist_ok=True)
            status = os.lstat(folder)
            if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                raise GoldensError(
                    f"another user can write in {folder}, so its compiled code cannot be trusted; "
                    f"delete that folder, or use --compile-cache with another folder or with '{OFF}'"
                )
            lock = os.open(os.path.join(folder, _LOCK), os.O_RDWR | os.O_CREAT)
            fcntl.flock(lock, fcntl.LOCK_SH)
            os.utime(lock)
            if os.path.samestat(os.fstat(lock), os.stat(os.path.join(folder, _LOCK))):
                return folder


def max_bytes() -> int:
    """Return the limit of the cache's size. Raise ``GoldensError`` if ``$GOLDENS_COMPILE_CACHE_MB`` is no number."""
    text = os.environ.get("GOLDENS_COMPILE_CACHE_MB", "").strip() or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise GoldensError(f"GOLDENS_COMPILE_CACHE_MB must be a whole number of megabytes, such as 4096, not '{text}'")
    return int(text) << 20


def trim(root: str, limit: int) -> None:
    """Delete this user's least recently used folders in ``root``, until the others have at most ``limit`` bytes.

    A folder that is in use is kept. So is everything in ``root`` that ``claim`` did not make.
    """
    name = re.compile(rf"goldens-{os.getuid()}-[0-9a-f]{{24}}(-deleted-\d+)?")
    folders = [folder for folder in Path(root).glob("goldens-*") if name.fullmatch(folder.name)]
    kept = 0
    for folder in sorted(folders, key=_last_use, reverse=True):
        size = _size_of(folder)
        if kept + size <= limit or not _delete_if_unused(folder):
            kept += size


def _last_use(folder: Path) -> float:
    try:
        return (folder / _LOCK).stat().st_mtime
    except OSError:
        return 0.0


def _size_of(folder: Path) -> int:
    """Return the bytes that the files under ``folder`` take on disk. Other runs may change them meanwhile."""
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                size += os.lstat(os.path.join(parent, name)).st_blocks * 512
    return size


def _delete_if_unused(folder: Path) -> bool:
    """Delete ``folder`` unless a process has claimed it, and return whether it was deleted."""
    try:
        with open(folder / _LOCK, "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Rename it first, so that no run ever finds half of it.
            moved = folder.rename(folder.with_name(f"{folder.name.partition('-deleted')[0]}-deleted-{os.getpid()}"))
    except OSError:
        return False
    shutil.rmtree(moved, ignore_errors=True)
    return True
