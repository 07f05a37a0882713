"""The user's own files that a repro needs, and whether they are still those of the run."""

import ast
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from goldens.errors import GoldensError
from goldens.model.identity import Code, describe_code
from goldens.model.tasks import Kernel
from goldens.store import fingerprints

_TAKEN = ("harness", "judge", "repro", "user_code", "goldens")


def check_unchanged(loaded: Iterable[Code], kernels: Mapping[str, Kernel]) -> None:
    """A script of another kernel would not show what the run found."""
    texts = {kernel.source.path: kernel.source.text for kernel in kernels.values()}
    changed = set()
    for code in loaded:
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


def copy_imported(text: str | bytes, home: Path, folder: Path) -> None:
    """The modules and packages in `home` that the text imports, and those that they import."""
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):  # the script will say so
        return
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    for name in {name.partition(".")[0] for name in names}:
        copy_module(name, home, folder)


def copy_module(name: str, home: Path, folder: Path) -> None:
    found = [home / f"{name}.py", *home.glob(f"{name}.so"), *home.glob(f"{name}.*.so"), *(home / name).rglob("*.py")]
    found += (home / name).rglob("*.so")
    for file in found if name not in _TAKEN else ():
        if _copy(file, home, folder) and file.suffix == ".py":
            copy_imported(file.read_bytes(), home, folder)


def copy_loaded(loaded: Iterable[Code], home: Path, folder: Path) -> None:
    """What a run loaded from `home` by other ways than an import line."""
    for code in loaded:
        path = Path(code.path)
        if code.own and path.is_relative_to(home.resolve()) and code.name.partition(".")[0] not in _TAKEN:
            for file in path.rglob("*") if path.is_dir() else [path]:
                _copy(file, home.resolve(), folder)


def _copy(file: Path, home: Path, folder: Path) -> bool:
    target = folder / file.relative_to(home)
    if not file.is_file() or target.exists() or "__pycache__" in file.parts:
        return False
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(file, target)
    return True
