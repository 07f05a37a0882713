"""Reading a golden store, whether it is a folder or a bundle."""

import os
import re
from pathlib import Path

import msgspec

from goldens.errors import Corrupt, GoldensError, check_format, suggest
from goldens.model.case import CaseData
from goldens.model.tasks import Blob
from goldens.store import manifest
from goldens.store.bundle import Bundle
from goldens.store.manifest import Entry

STORE_FORMAT = 1
FORMAT_FILE = "format.json"
FORMAT_CONTENT = b'{"format": %d}\n' % STORE_FORMAT
POLICY_FILE = "policy.toml"
DEFAULT_BASELINE = "main"

PathLike = str | os.PathLike[str]


class Folder:
    baseline = DEFAULT_BASELINE

    def __init__(self, path: Path) -> None:
        self._absolute = str(path.absolute())

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(name for name in os.listdir(f"{self._absolute}/{folder}") if not name.startswith("."))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def read(self, name: str) -> bytes | None:
        try:
            return Path(self._absolute, name).read_bytes()
        except FileNotFoundError:
            return None

    def blob(self, name: str, sha256: str = "") -> Blob:
        return Blob(name, sha256, f"{self._absolute}/{name}")


def store_path(path: PathLike | None) -> Path:
    return Path(path or os.environ.get("GOLDENS_STORE") or "golden_store")


def check_name(name: str, what: str) -> str:
    """Suites and baselines become file names."""
    if not re.fullmatch(r"[^\W_][\w.+-]{0,99}", name):
        raise GoldensError(f"'{name}' cannot name a {what}; start with a letter or digit, then use those and . + - _")
    return name


def input_file(digest: str) -> str:
    return f"inputs/{digest}.h5"


def manifest_file(baseline: str, suite: str) -> str:
    return f"baselines/{baseline}/{suite}.jsonl"


class Store:
    """One baseline's view of a store."""

    def __init__(self, path: PathLike | None = None, baseline: str | None = None) -> None:
        self.path = store_path(path)
        self.files = Bundle(self.path) if self.path.is_file() else Folder(self.path)
        content = self.files.read(FORMAT_FILE)
        if content is None:
            raise GoldensError(
                f"{self.path} is not a golden store (it has no {FORMAT_FILE}); "
                "name one with --store or GOLDENS_STORE, or make one with `goldens init`"
            )
        try:
            version = msgspec.json.decode(content.removeprefix(b"\xef\xbb\xbf"), type=dict).get("format")
        except (msgspec.DecodeError, UnicodeError) as error:
            raise Corrupt(f"{self.label(FORMAT_FILE)} is damaged ({error}); restore it from a good copy") from None
        check_format(version, STORE_FORMAT, str(self.path))
        self.baseline = check_name(baseline or self.files.baseline, "baseline")
        for other in self.baselines():
            if other != self.baseline and other.casefold() == self.baseline.casefold():
                raise GoldensError(f"baseline '{self.baseline}' differs from '{other}' only in case; use one spelling")

    @property
    def is_bundle(self) -> bool:
        return isinstance(self.files, Bundle)

    def label(self, name: str) -> str:
        return f"{name} in {self.path}" if self.is_bundle else str(self.path / name)

    def baselines(self) -> list[str]:
        return [name for name in self.files.names("baselines") if self.recorded_suites(name)]

    def require_baseline(self) -> None:
        """Catches a misspelt --baseline. An unrecorded default one just has every golden missing."""
        if self.baseline != self.files.baseline and self.baseline not in self.baselines():
            raise GoldensError(
                f"{self.path} has no baseline '{self.baseline}'; {suggest(self.baseline, self.baselines())}"
            )

    def recorded_suites(self, baseline: str | None = None) -> list[str]:
        names = self.files.names(f"baselines/{baseline or self.baseline}")
        return [name.removesuffix(".jsonl") for name in names if name.endswith(".jsonl")]

    def manifest(self, suite: str, baseline: str | None = None) -> dict[str, Entry]:
        name = manifest_file(baseline or self.baseline, suite)
        return manifest.parse(self.files.read(name) or b"", self.label(name))

    def golden(self, entry: Entry) -> Blob:
        return self.files.blob(entry.file, entry.sha256)

    def inputs(self, case: CaseData) -> dict[str, Blob]:
        return {digest: self.files.blob(input_file(digest)) for digest in case.stored_inputs}
