"""Reading a golden store, whether it is a folder or a bundle. ``writer.py`` changes a store.

A store holds case files, goldens, stored inputs and baselines (see docs/formats.md). A baseline has one manifest for
each suite, which lists the golden of each case. Here a file's ``name`` is its path relative to the store.
"""

import os
import re
from pathlib import Path

import msgspec

from goldens.errors import Corrupt, GoldensError, check_format, suggestion_for
from goldens.model.case import CaseData
from goldens.model.tasks import Blob
from goldens.store import manifest
from goldens.store.bundle import Bundle
from goldens.store.manifest import Entry, Merged

STORE_FORMAT = 1
FORMAT_FILE = "format.json"
FORMAT_CONTENT = b'{"format": %d}\n' % STORE_FORMAT
POLICY_FILE = "policy.toml"
DEFAULT_BASELINE = "main"

PathLike = str | os.PathLike[str]


class Folder:
    """The files of a store that is a folder on disk. ``Bundle`` has the same methods for a bundle."""

    baseline = DEFAULT_BASELINE  # used when the caller names no baseline

    def __init__(self, path: Path) -> None:
        self._absolute = str(path.absolute())

    def names(self, folder: str) -> list[str]:
        """Return the sorted names in ``folder``, without hidden ones. The list is empty if there is no such folder."""
        try:
            return sorted(name for name in os.listdir(f"{self._absolute}/{folder}") if not name.startswith("."))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def read(self, name: str) -> bytes | None:
        """Return the content of a file, or None if it does not exist."""
        try:
            return Path(self._absolute, name).read_bytes()
        except FileNotFoundError:
            return None

    def blob(self, name: str, sha256: str = "") -> Blob:
        """Return a ``Blob``, a handle that reads the file later and then checks ``sha256``, if that is given."""
        return Blob(name, sha256, f"{self._absolute}/{name}")


def store_path(path: PathLike | None) -> Path:
    """Return the store's location: ``path`` if it is given, else ``$GOLDENS_STORE``, else ``golden_store``."""
    return Path(path or os.environ.get("GOLDENS_STORE") or "golden_store")


def check_name(name: str, what: str) -> str:
    """Return ``name`` if it is safe as a file name, and raise ``GoldensError`` otherwise.

    The names of suites and baselines become file names. ``what`` says which of the two this is, for the message.
    """
    if not re.fullmatch(r"[^\W_][\w.+-]{0,99}", name):
        raise GoldensError(f"'{name}' cannot name a {what}; start with a letter or digit, then use those and . + - _")
    return name


def input_file(digest: str) -> str:
    """Return the name of the file that holds the stored input tensor with this ``digest``."""
    return f"inputs/{digest}.h5"


def manifest_file(baseline: str, suite: str) -> str:
    """Return the name of the manifest of ``suite`` in ``baseline``."""
    return f"baselines/{baseline}/{suite}.jsonl"


class Store:
    """A read-only view of a store, with one baseline selected.

    Attributes:
        path: The store's folder or bundle file.
        files: Reads the store's files by name.
        baseline: The name of the selected baseline, which need not have been recorded yet.
    """

    def __init__(self, path: PathLike | None = None, baseline: str | None = None) -> None:
        """Open the store at ``path`` (see ``store_path``). The default baseline is ``main``, or a bundle's own.

        Raises ``GoldensError`` if there is no store, if its format is too new, or if the baseline's name is not valid.
        """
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
        """Whether the store is a bundle file, and so is read-only."""
        return isinstance(self.files, Bundle)

    def label(self, name: str) -> str:
        """Return the text that names the store's file ``name`` in messages."""
        return f"{name} in {self.path}" if self.is_bundle else str(self.path / name)

    def baselines(self) -> list[str]:
        """Return the sorted names of the baselines that have at least one manifest."""
        return [name for name in self.files.names("baselines") if self.recorded_suites(name)]

    def require_baseline(self) -> None:
        """Raise ``GoldensError`` if the selected baseline does not exist, which catches a misspelt ``--baseline``.

        The default baseline is always accepted. If it has not been recorded, each of its goldens is simply missing.
        """
        if self.baseline != self.files.baseline and self.baseline not in self.baselines():
            raise GoldensError(
                f"{self.path} has no baseline '{self.baseline}'; {suggestion_for(self.baseline, self.baselines())}"
            )

    def recorded_suites(self, baseline: str | None = None) -> list[str]:
        """Return the names of the suites that have a manifest in ``baseline`` (by default the selected one)."""
        names = self.files.names(f"baselines/{baseline or self.baseline}")
        return [name.removesuffix(".jsonl") for name in names if name.endswith(".jsonl")]

    def manifest(self, suite: str, baseline: str | None = None) -> dict[str, Entry]:
        """Return the entries of a suite's manifest, by case name. The result is empty if there is no manifest.

        ``baseline`` is by default the selected one.
        """
        name = manifest_file(baseline or self.baseline, suite)
        return manifest.parse(self.files.read(name) or b"", self.label(name))

    def merged_manifest(self, suite: str) -> Merged:
        """Return the manifest of ``suite`` in the selected baseline, which may be as a merge in git left it."""
        name = manifest_file(self.baseline, suite)
        return manifest.parse_merged(self.files.read(name) or b"", self.label(name))

    def golden(self, entry: Entry) -> Blob:
        """Return a handle to the golden file that a manifest ``entry`` describes. The file is not read yet."""
        return self.files.blob(entry.file, entry.sha256)

    def inputs(self, case: CaseData) -> dict[str, Blob]:
        """Return a handle to the file of each stored input of ``case``, by the input's digest."""
        return {digest: self.files.blob(input_file(digest)) for digest in case.stored_inputs}
