"""Finding the suites of a store and loading their cases. The commands get their suites from here.

A TOML suite is parsed each time. A Python suite is never run here. Its cases come from its *evaluated file*, which
``record`` wrote when it last ran the suite (see ``evaluated.py``). The suite is *stale* if its code, or a file that it
read, has changed since then. A *helper module* is a file ``cases/_*.py``, which Python suites can import.
"""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from goldens.errors import GoldensError
from goldens.model.case import CaseData
from goldens.model.ops import is_function
from goldens.model.redaction import without_home
from goldens.model.tasks import Source
from goldens.store import fingerprints
from goldens.store.store import Store, check_name
from goldens.suites import evaluated, text
from goldens.suites.file_tensors import FileTensors
from goldens.suites.toml_suite import read_toml_suite

_LIKELY_SUFFIXES = (".toml", ".py", ".tml", ".txt", ".yaml", ".yml", "")
# Finds "[[case]]" or "CASES =" at the start of a line, or after a byte order mark.
_CASES_MARKER = re.compile(rb"(^|[\r\n\xbf\xfe\xff])(\[\[ *case *\]\]|CASES\b[^=\n]*=[^=])")


@dataclass
class Suite:
    """A loaded suite. The fields from ``source`` to ``has_missing_reads`` are only for Python suites and bundles."""

    name: str
    label: str  # names the suite's file in messages
    cases: list[CaseData]
    source: Source | None = None  # the code of a Python suite, with the helper modules
    source_digest: str = ""  # the digest of `source`
    digest: str = ""  # changes when `source` changes, or a file in `reads`
    reads: dict[str, str] = field(default_factory=dict)  # the digest of each other file that it used, by absolute path
    changed: str = ""  # names a file that has changed since `cases` were evaluated; empty if none has
    has_missing_reads: bool = False  # some files in `reads` are not on this machine, so they may have changed
    file_tensors: FileTensors | None = None  # the tensors that a TOML suite takes from files

    @property
    def stale(self) -> bool:
        """Whether ``cases`` may be out of date, because a file has changed or the suite was never evaluated."""
        return bool(self.changed)

    def evaluated_text(self, store: Store) -> bytes:
        """Return the content of the suite's evaluated file: its cases, and the digests of what they were made from."""
        reads = {_portable_path(store, path): digest for path, digest in self.reads.items()}
        revision = "" if self.digest == self.source_digest else self.digest
        return evaluated.render(self.source_digest, self.cases, reads, revision)


def _portable_path(store: Store, path: str) -> str:
    """Return ``path`` in a form that is also valid on other machines.

    A path under the store's parent folder becomes relative to the store, so that it is valid in every clone of the
    repository. In any other path, the user's home folder becomes ``~``.
    """
    store_folder = os.path.realpath(store.path)
    return (
        os.path.relpath(path, store_folder)
        if Path(path).is_relative_to(Path(store_folder).parent)
        else without_home(path)
    )


def suite_files(store: Store) -> dict[str, str]:
    """Return the path of each suite's file, relative to the store, by the suite's name.

    Files whose names start with an underscore are not suites. Raises ``GoldensError`` if a name is not valid, or if two
    names are equal when upper and lower case are ignored.
    """
    if store.is_bundle:
        return {name.removesuffix(".jsonl"): f"evaluated/{name}" for name in store.files.names("evaluated")}
    files: dict[str, str] = {}
    by_folded_name: dict[str, str] = {}
    for file in store.files.names("cases"):
        name, _, extension = file.rpartition(".")
        if extension.lower() not in ("toml", "py") or name.startswith("_"):
            continue
        try:
            check_name(name, "suite")
            if (other := by_folded_name.setdefault(name.casefold(), file)) != file:
                raise GoldensError(f"{other} has the same suite name, apart from case at most; rename one")
        except GoldensError as error:
            raise GoldensError(f"{store.label(f'cases/{file}')}: {error}") from None
        files[name] = f"cases/{file}"
    return files


def misplaced_suites(store: Store) -> list[str]:
    """Return a message for each file that holds cases but is never read, because of its folder or its extension.

    A file is not reported if the user has set it aside on purpose: a part of its path starts with an underscore or a
    dot, or it has an unlikely extension, such as that of a backup.
    """
    messages = []
    for path in sorted([*store.path.glob("cases/**/*"), *store.path.glob("*.toml"), *store.path.glob("*.py")]):
        name, suffix = path.relative_to(store.path), path.suffix.lower()
        is_read = name.parent == Path("cases") and suffix in (".toml", ".py")
        if is_read or suffix not in _LIKELY_SUFFIXES or any(part[0] in "_." for part in name.parts):
            continue
        if path.is_file() and _CASES_MARKER.search(path.read_bytes().replace(b"\0", b"")):
            messages.append(
                f"{store.label(str(name))} holds cases that are never read; move it to cases/SUITE.toml or "
                "cases/SUITE.py, or start its name with an underscore to set it aside"
            )
    return messages


def load_suite(store: Store, name: str, file: str) -> Suite:
    """Load the suite ``name`` from ``file``, which is its path from ``suite_files``. No Python code is run.

    A Python suite gets the cases in its evaluated file, and is marked stale if they may be out of date. If it has no
    evaluated file, it is stale and has no cases. A suite in a bundle is never stale. Raises ``GoldensError`` if a file
    is damaged or a case is wrong.
    """
    label = store.label(file)
    if file.lower().endswith(".toml"):
        toml, tensors = text.decode(store.files.read(file) or b"", label), FileTensors(store, name)
        cases = read_toml_suite(name, toml, label, tensors.resolve if "file" in toml else dict)
        return Suite(name, label, cases, file_tensors=tensors)
    suite = python_source(store, name, f"cases/{name}.py" if store.is_bundle else file)
    content = store.files.read(evaluated.evaluated_file(name))
    if content is None:
        return suite
    preamble, cases = evaluated.parse(content, store.label(evaluated.evaluated_file(name)))
    suite.cases = _with_earlier_names(cases, suite.source)
    if store.is_bundle:
        suite.label, suite.digest, suite.changed = label, preamble.source, ""
    elif preamble.source == suite.source_digest:
        suite.digest, store_folder = preamble.revision or preamble.source, os.path.realpath(store.path)
        suite.reads = {
            os.path.normpath(Path(store_folder, os.path.expanduser(path))): digest
            for path, digest in preamble.reads.items()
        }
        current_digests = {path: fingerprints.of_dependency(path) for path in suite.reads}
        edited = (
            path
            for path, digest in current_digests.items()
            if digest not in (suite.reads[path], fingerprints.UNREADABLE)
        )
        suite.changed = next((f"{path}, which {suite.label} reads," for path in edited), "")
        suite.has_missing_reads = fingerprints.UNREADABLE in current_digests.values()
    return suite


def _with_earlier_names(cases: list[CaseData], source: Source | None) -> list[CaseData]:
    """Return ``cases``, with the earlier names of each copied function in ``inner_ops``.

    ``generate`` and ``shrink`` copy a function from another suite into the suite that they write, which changes its
    name ``SUITE:FUNCTION``. Kernels and policy rules that use the earlier name must still apply. The earlier name is
    found in the TOML text that the new suite passes to ``cases_from_toml``.
    """
    names_by_function: dict[str, set[str]] = defaultdict(set)
    if source and "cases_from_toml" in source.text:
        for op, function in re.findall(r'^op = "([^":]+:(\w+))"$', source.text, re.MULTILINE):
            names_by_function[function].add(op)
    names = (names_by_function[case.op.partition(":")[2]] - {case.op} if is_function(case.op) else () for case in cases)
    return [
        replace(case, inner_ops=tuple(sorted(case_names))) if case_names else case
        for case, case_names in zip(cases, names)
    ]


def python_source(store: Store, name: str, file: str) -> Suite:
    """Return a Python suite with its code and digests, but with no cases yet, and marked stale.

    Its ``source`` is None if the store has no such ``file``, as in a bundle that needs none of the suite's code.
    """
    suite = Suite(name, store.label(file), [], changed=store.label(file))
    if (content := store.files.read(file)) is not None:
        helper_files = [
            entry for entry in store.files.names("cases") if entry.startswith("_") and entry.endswith(".py")
        ]
        # A bundle holds its Python files as UTF-8, whatever encoding they declare.
        decode = text.decode if store.is_bundle else text.decode_python
        helpers = tuple(
            (helper[:-3], decode(store.files.read(f"cases/{helper}") or b"", helper)) for helper in helper_files
        )
        suite.source = Source(str((store.path / file).absolute()), decode(content, suite.label), helpers)
        suite.source_digest = text.digest(suite.source.text + "".join(f"\0{name}\0{code}" for name, code in helpers))
        suite.digest = suite.source_digest
    return suite
