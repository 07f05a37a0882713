"""The user's own files that a repro needs, and whether they are still those of the run."""

import filecmp
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from goldens.errors import GoldensError
from goldens.model.identity import Code, comparable, describe_code
from goldens.model.tasks import Kernel
from goldens.store import fingerprints
from goldens.suites.imports import mentions_in

_TAKEN = ("harness", "judge", "repro", "user_code", "goldens")


def check_unchanged(loaded: Iterable[Code], kernels: Mapping[str, Kernel]) -> None:
    """A script of another kernel would not show what the run found."""
    texts = {kernel.source.path: kernel.source.text for kernel in kernels.values()}
    changed = set()
    for code in comparable(loaded):
        if code.path in texts:
            changed |= {code.name} if fingerprints.of_text(texts[code.path]) != code.digest else set()
        elif code.own and code.name != "goldens":
            # What is gone may be on the node that made the run. A script that needs it says so.
            is_same = fingerprints.of_code(code.kind, code.path) in (code.digest, fingerprints.GONE)
            changed |= set() if is_same else {code.name}
    if changed:
        raise GoldensError(
            f"{describe_code(sorted(changed))} changed since that run, so the script would try other code; "
            "replay again, or name the kernel as it is now with --impl or --import"
        )


def imported_files(text: str, home: Path) -> set[Path]:
    """Return the files in `home` that a file there with this text imports, directly or not.

    A shared library counts if the code spells its name.
    """
    found: set[Path] = set()
    waiting: list[tuple[str | bytes, Path]] = [(text, home)]
    while waiting:
        code, folder = waiting.pop()
        mentions = mentions_in(code)
        files = [file for name in mentions.modules for file in _files_of_module(name, folder, home)]
        libraries = (it for it in mentions.strings if re.fullmatch(r"[\w./+-]+\.so[.\d]*", it))
        files += (Path(os.path.normpath(place / it)) for it in libraries for place in (folder, home))
        for file in files:
            if file not in found and file.is_relative_to(home) and file.is_file():
                found.add(file)
                waiting += [(file.read_bytes(), file.parent)] if file.suffix == ".py" else []
    return found


def _files_of_module(name: str, folder: Path, home: Path) -> Iterator[Path]:
    """Yield the files that an import from a file in `folder` may run: the module's, and those of its packages."""
    dots = len(name) - len(name.lstrip("."))
    place = Path(os.path.normpath(folder.joinpath(*[".."] * (dots - 1)))) if dots else home
    for part in filter(str.isidentifier, name[dots:].split(".")):
        yield from (place / f"{part}.py", *place.glob(f"{part}.so"), *place.glob(f"{part}.*.so"))
        place = place / part
        yield place / "__init__.py"


def as_loaded(imported: set[Path], loaded: Collection[Code], home: Path, is_complete: bool) -> set[Path]:
    """Correct the files that import lines lead to, by what a run loaded from `home`.

    That adds data files, and code that came by other ways. If the run's list `is_complete`, what it lacks is dropped.
    """
    own = [code for code in loaded if code.own and Path(code.path).is_relative_to(home)]
    files = {Path(code.path) for code in own if code.kind not in ("package", "kernels", "output")}
    # Runs from before 1.2 name a package, and not its files.
    whole = [it.path for it in own if it.kind == "package" and Path(it.path, "__init__.py") not in files]
    real = {Path(code.path) for code in loaded}  # a link was loaded under its target's name
    used = {it for it in imported if it.resolve() in real or any(map(it.is_relative_to, whole))}
    return files | (used if is_complete else imported)


def copy_files(files: Iterable[Path], home: Path, folder: Path) -> None:
    """Copy files to the same places under `folder`. Hidden ones, such as `.env`, stay behind even if they were read."""
    for file in files:
        name = file.relative_to(home)
        is_private = any(part.startswith(".") for part in name.parts)
        if file.is_file() and not is_private and name.parts[0].partition(".")[0] not in _TAKEN:
            if (folder / name).exists() and not filecmp.cmp(file, folder / name, shallow=False):
                raise GoldensError(f"a repro has a {name} of its own, so it cannot hold {file}; rename that file")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder / name)
