"""The suites of a store."""

from dataclasses import dataclass

from goldens.errors import GoldensError
from goldens.model.case import CaseData
from goldens.model.tasks import Source
from goldens.store.store import Store, check_name
from goldens.suites import evaluated, text
from goldens.suites.toml_suite import read_toml_suite


@dataclass
class Suite:
    name: str
    label: str  # its file, for messages
    cases: list[CaseData]
    source: Source | None = None  # of a Python suite
    digest: str = ""  # of that source
    stale: bool = False  # the source has changed since `cases` were evaluated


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


def load_suite(store: Store, name: str, file: str) -> Suite:
    label = store.label(file)
    if file.lower().endswith(".toml"):
        return Suite(name, label, read_toml_suite(name, text.decode(store.files.read(file) or b"", label), label))
    suite = python_source(store, name, f"cases/{name}.py" if store.is_bundle else file)
    content = store.files.read(evaluated.evaluated_file(name))
    recorded_digest = None
    if content is not None:
        recorded_digest, suite.cases = evaluated.parse(content, store.label(evaluated.evaluated_file(name)))
    if store.is_bundle:
        suite.label, suite.digest = label, recorded_digest or ""
    suite.stale = recorded_digest != suite.digest
    return suite


def python_source(store: Store, name: str, file: str) -> Suite:
    """A Python suite before its cases are known."""
    suite = Suite(name, store.label(file), [], stale=True)
    if (content := store.files.read(file)) is not None:
        names = [it for it in store.files.names("cases") if it.startswith("_") and it.endswith(".py")]
        decode = text.decode if store.is_bundle else text.decode_python  # a bundle holds UTF-8, whatever is declared
        helpers = tuple((it[:-3], decode(store.files.read(f"cases/{it}") or b"", it)) for it in names)
        suite.source = Source(str((store.path / file).absolute()), decode(content, suite.label), helpers)
        suite.digest = text.digest(suite.source.text + "".join(f"\0{name}\0{code}" for name, code in helpers))
    return suite
