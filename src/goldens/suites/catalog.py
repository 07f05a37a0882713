"""The suites of a store."""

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
from goldens.suites.toml_suite import read_toml_suite

_LIKELY_SUFFIXES = (".toml", ".py", ".tml", ".txt", ".yaml", ".yml", "")
_CASES = re.compile(rb"(^|[\r\n\xbf\xfe\xff])(\[\[ *case *\]\]|CASES\b[^=\n]*=[^=])")


@dataclass
class Suite:
    name: str
    label: str  # its file, for messages
    cases: list[CaseData]
    source: Source | None = None  # of a Python suite
    source_digest: str = ""
    digest: str = ""  # changes when the source does, or a file in `reads`
    reads: dict[str, str] = field(default_factory=dict)  # a digest of each other file that it used, by absolute path
    changed: str = ""  # the file that has changed since `cases` were evaluated, if one has
    lacks_reads: bool = False  # some of those files are not on this machine, so they may have changed

    @property
    def stale(self) -> bool:
        return bool(self.changed)

    def evaluated_text(self, store: Store) -> bytes:
        """Return its cases as data, with what they were made from."""
        reads = {_portable(store, path): digest for path, digest in self.reads.items()}
        revision = "" if self.digest == self.source_digest else self.digest
        return evaluated.render(self.source_digest, self.cases, reads, revision)


def _portable(store: Store, path: str) -> str:
    """A path beside the store is kept relative to it, so that it holds in every clone."""
    home = os.path.realpath(store.path)
    return os.path.relpath(path, home) if Path(path).is_relative_to(Path(home).parent) else without_home(path)


def suite_files(store: Store) -> dict[str, str]:
    """Each suite's file by the suite's name. Files that start with an underscore are not suites."""
    if store.is_bundle:
        return {name.removesuffix(".jsonl"): f"evaluated/{name}" for name in store.files.names("evaluated")}
    files: dict[str, str] = {}
    folded: dict[str, str] = {}
    for file in store.files.names("cases"):
        name, _, extension = file.rpartition(".")
        if extension.lower() not in ("toml", "py") or name.startswith("_"):
            continue
        try:
            check_name(name, "suite")
            if (other := folded.setdefault(name.casefold(), file)) != file:
                raise GoldensError(f"{other} has the same suite name, apart from case at most; rename one")
        except GoldensError as error:
            raise GoldensError(f"{store.label(f'cases/{file}')}: {error}") from None
        files[name] = f"cases/{file}"
    return files


def misplaced_suites(store: Store) -> list[str]:
    """Return a message for each file that holds cases, but whose folder or ending keeps it from being read.

    A name that starts with an underscore or a dot, or ends as a backup's does, is set aside on purpose.
    """
    messages = []
    for path in sorted([*store.path.glob("cases/**/*"), *store.path.glob("*.toml"), *store.path.glob("*.py")]):
        name, suffix = path.relative_to(store.path), path.suffix.lower()
        is_read = name.parent == Path("cases") and suffix in (".toml", ".py")
        if is_read or suffix not in _LIKELY_SUFFIXES or any(part[0] in "_." for part in name.parts):
            continue
        if path.is_file() and _CASES.search(path.read_bytes().replace(b"\0", b"")):
            messages.append(
                f"{store.label(str(name))} holds cases that are never read; move it to cases/SUITE.toml or "
                "cases/SUITE.py, or start its name with an underscore to set it aside"
            )
    return messages


def load_suite(store: Store, name: str, file: str) -> Suite:
    label = store.label(file)
    if file.lower().endswith(".toml"):
        return Suite(name, label, read_toml_suite(name, text.decode(store.files.read(file) or b"", label), label))
    suite = python_source(store, name, f"cases/{name}.py" if store.is_bundle else file)
    content = store.files.read(evaluated.evaluated_file(name))
    if content is None:
        return suite
    preamble, cases = evaluated.parse(content, store.label(evaluated.evaluated_file(name)))
    suite.cases = _with_earlier_names(cases, suite.source)
    if store.is_bundle:
        suite.label, suite.digest, suite.changed = label, preamble.source, ""
    elif preamble.source == suite.source_digest:
        suite.digest, home = preamble.revision or preamble.source, os.path.realpath(store.path)
        suite.reads = {os.path.normpath(Path(home, os.path.expanduser(at))): it for at, it in preamble.reads.items()}
        now = {path: fingerprints.of_dependency(path) for path in suite.reads}
        edited = (path for path, it in now.items() if it not in (suite.reads[path], fingerprints.GONE))
        suite.changed = next((f"{path}, which {suite.label} reads," for path in edited), "")
        suite.lacks_reads = fingerprints.GONE in now.values()
    return suite


def _with_earlier_names(cases: list[CaseData], source: Source | None) -> list[CaseData]:
    """`generate` and `shrink` copy a function into their own suite. Its kernels and policy rules still apply there."""
    earlier: dict[str, set[str]] = defaultdict(set)
    if source and "cases_from_toml" in source.text:
        for op, function in re.findall(r'^op = "([^":]+:(\w+))"$', source.text, re.MULTILINE):
            earlier[function].add(op)
    names = (earlier[case.op.partition(":")[2]] - {case.op} if is_function(case.op) else () for case in cases)
    return [replace(case, inner_ops=tuple(sorted(its))) if its else case for case, its in zip(cases, names)]


def python_source(store: Store, name: str, file: str) -> Suite:
    """A Python suite before its cases are known."""
    suite = Suite(name, store.label(file), [], changed=store.label(file))
    if (content := store.files.read(file)) is not None:
        names = [it for it in store.files.names("cases") if it.startswith("_") and it.endswith(".py")]
        decode = text.decode if store.is_bundle else text.decode_python  # a bundle holds UTF-8, whatever is declared
        helpers = tuple((it[:-3], decode(store.files.read(f"cases/{it}") or b"", it)) for it in names)
        suite.source = Source(str((store.path / file).absolute()), decode(content, suite.label), helpers)
        suite.source_digest = text.digest(suite.source.text + "".join(f"\0{name}\0{code}" for name, code in helpers))
        suite.digest = suite.source_digest
    return suite
