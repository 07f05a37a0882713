"""A baseline's list of goldens for one suite: a JSON line for each case, sorted by name."""

import io
from collections.abc import Iterable
from typing import Annotated

import msgspec

from goldens.compare.rule_table import is_outdated
from goldens.errors import Corrupt

Sha256 = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]


class Entry(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    case: str
    hash: Sha256
    sha256: Sha256
    outputs: str
    rules: dict[str, int]
    environment: dict[str, str]
    code: str = ""  # for a case that uses a function: the digest of its suite's file

    @property
    def file(self) -> str:
        """Derived rather than stored, so that no manifest can name a path outside the store."""
        return f"objects/{self.hash[:2]}/{self.hash}-{self.sha256[:12]}.h5"

    @property
    def has_old_rules(self) -> bool:
        return any(is_outdated(rule, version) for rule, version in self.rules.items())


_decoder = msgspec.json.Decoder(Entry)


def parse(content: bytes, name: str) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    previous = None
    for number, line in enumerate(io.BytesIO(content.removeprefix(b"\xef\xbb\xbf")), 1):
        if not line.strip():
            continue
        try:
            entry = _decoder.decode(line)
        except (msgspec.DecodeError, UnicodeError) as error:
            cause = "an unresolved merge conflict" if line.startswith(b"<<<<<<<") else error
            raise Corrupt(f"{name}, line {number}, is damaged ({cause}); restore the file from a good copy") from None
        if entry.case in entries:
            raise Corrupt(f"{name}, line {number}, repeats {entry.case}; delete one of the two lines")
        if previous and previous.environment == entry.environment:  # one copy, not one for each of 100,000 lines
            entry.environment = previous.environment
        if previous and previous.rules == entry.rules:
            entry.rules = previous.rules
        entries[entry.case] = previous = entry
    return entries


def render(entries: Iterable[Entry]) -> bytes:
    return msgspec.json.Encoder().encode_lines(sorted(entries, key=lambda entry: entry.case))
