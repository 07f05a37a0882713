"""Putting a repro's folder in place, over an earlier one at most."""

import hashlib
import json
import shutil
from contextlib import suppress
from pathlib import Path

from goldens.errors import GoldensError

CONTENTS_FILE = "contents.json"  # the SHA-256 of each other file


def _contents(folder: Path) -> dict[str, str]:
    files = (it for it in sorted(folder.rglob("*")) if not it.is_dir() and it.parent.name != "__pycache__")
    names = (it.relative_to(folder).as_posix() for it in files)
    return {it: hashlib.sha256((folder / it).read_bytes()).hexdigest() for it in names if it != CONTENTS_FILE}


def check_replaceable(folder: Path) -> None:
    """Raise unless the folder is absent, empty, or a repro in which nothing was added or edited."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    written = {}
    with suppress(OSError, ValueError, TypeError):
        written = dict(json.loads((folder / CONTENTS_FILE).read_bytes()))
    if "repro.py" not in written:
        raise GoldensError(f"{folder} exists and is not a repro that can be replaced; name another folder with -o")
    for name, digest in _contents(folder).items():
        if written.get(name) != digest:
            raise GoldensError(f"{folder / name} was added or edited, and would be lost; name another folder with -o")


def put_in_place(staging: Path, folder: Path) -> None:
    """Make `folder` hold the files of `staging`, and nothing of an earlier repro."""
    (staging / CONTENTS_FILE).write_text(json.dumps(_contents(staging), indent=0))
    check_replaceable(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for path in staging.iterdir():
        shutil.move(path, folder / path.name)
