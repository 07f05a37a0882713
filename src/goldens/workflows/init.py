"""Making a store."""

from pathlib import Path

from goldens.errors import GoldensError
from goldens.store.store import FORMAT_CONTENT, FORMAT_FILE, POLICY_FILE
from goldens.store.writer import replacing

_PACKAGE = Path(__file__).parents[1]
_GIT_ATTRIBUTES = "*.h5 binary\n"
_EMPTY_POLICY = "# What this team accepts on a device: [[skip]], [[xfail]], [[tolerance]] and [[profile]] rules.\n"


def _shipped() -> Path:
    """A wheel carries a copy of the repository's case files. An editable install reads them where they are."""
    checkout = _PACKAGE.parents[1] / "golden_store"
    return _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else checkout


def init(path: Path, empty: bool) -> list[str]:
    """Gives the suites that it added. A file that exists is never replaced."""
    if path.exists() and not path.is_dir():
        raise GoldensError(f"{path} is a file; name a folder with --store")
    if (path / FORMAT_FILE).exists():
        raise GoldensError(f"{path} is a store already; name another folder with --store, or go on to `goldens record`")
    files = {".gitattributes": _GIT_ATTRIBUTES.encode(), POLICY_FILE: _EMPTY_POLICY.encode()}
    suites = [] if empty else sorted((_shipped() / "cases").glob("*.toml"))
    if not empty:
        if not suites:
            raise GoldensError("this installation lacks the shipped suites; reinstall goldens, or use --empty")
        files |= {f"cases/{suite.name}": suite.read_bytes() for suite in suites}
        files[POLICY_FILE] = (_shipped() / POLICY_FILE).read_bytes()
    files[FORMAT_FILE] = FORMAT_CONTENT  # last, since it is what makes a store
    (path / "cases").mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        if not (path / name).exists():
            with replacing(path / name) as file:
                file.write(content)
    return [suite.stem for suite in suites]
