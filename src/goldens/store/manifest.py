"""Reading and writing manifests. A manifest lists the goldens of one suite in one baseline.

It has one JSON line for each case, sorted by the case's name. ``Store`` reads manifests, and ``Writer`` changes them.
After git has merged two branches, it may hold conflict markers, or two lines for one case. Only `record` accepts that.
"""

import io
from collections.abc import Iterable, Iterator
from typing import Annotated, NamedTuple

import msgspec

from goldens.compare.rule_table import is_outdated
from goldens.errors import Corrupt, first_and_more

Sha256 = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]


class Entry(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """One line of a manifest: a case, and the golden that it is judged against."""

    case: str  # the case's full name
    hash: Sha256  # the case hash, which identifies the call
    sha256: Sha256  # of the golden's file
    outputs: str  # a digest of the results alone, which does not depend on the machine that wrote the file
    rules: dict[str, int]  # the version of each comparison rule that the golden uses
    environment: dict[str, str]  # where it was recorded: the CPU, and the versions of torch, NumPy and Python
    code: str = ""  # for a case that calls a Python function: a digest of its suite's code and the files that it reads

    @property
    def file(self) -> str:
        """The golden's path relative to the store.

        It is computed and not stored, so that a manifest cannot name a path outside the store.
        """
        return f"objects/{self.hash[:2]}/{self.hash}-{self.sha256[:12]}.h5"

    @property
    def has_old_rules(self) -> bool:
        """Whether the golden was recorded with an outdated version of any comparison rule."""
        return any(is_outdated(rule, version) for rule, version in self.rules.items())


class Merged(NamedTuple):
    """A manifest that git may have merged."""

    entries: dict[str, Entry]  # of the cases that have one line, by name
    rivals: dict[str, list[Entry]]  # of the cases that have several different lines
    is_untidy: bool  # it has conflict markers, or a line twice


_decoder = msgspec.json.Decoder(Entry)
_CONFLICT_MARKERS = (b"<<<<<<<", b"|||||||", b"=======", b">>>>>>>")


def parse(content: bytes, name: str) -> dict[str, Entry]:
    """Return the entries in a manifest's ``content``, by case name.

    ``name`` names the file in messages. Raises ``Corrupt`` if a line is damaged, or if a merge has left conflict
    markers or a case that is listed twice.
    """
    merged = parse_merged(content, name)
    if merged.rivals:
        raise Corrupt(
            f"{name} repeats {first_and_more(sorted(merged.rivals))}, as after a merge of two branches; "
            "run `goldens record` with this baseline"
        )
    if merged.is_untidy:
        raise Corrupt(
            f"{name} has an unresolved merge conflict, or repeats a line; run `goldens record` with this baseline"
        )
    return merged.entries


def parse_merged(content: bytes, name: str) -> Merged:
    """Do as ``parse``, but accept what a merge leaves. The lines of both sides of each conflict are kept."""
    entries: dict[str, Entry] = {}
    rivals: dict[str, list[Entry]] = {}
    is_untidy = False
    for entry in _read_lines(content, name):
        if entry is None:
            is_untidy = True
        elif (first := entries.setdefault(entry.case, entry)) is not entry:
            if entry in rivals.get(entry.case, [first]):
                is_untidy = True
            else:
                rivals.setdefault(entry.case, [first]).append(entry)
    for case in rivals:
        del entries[case]
    return Merged(entries, rivals, is_untidy)


def _read_lines(content: bytes, name: str) -> Iterator[Entry | None]:
    """Yield the entry of each line, or None for a conflict marker. A conflict's common ancestor is left out."""
    previous, is_in_ancestor = None, False
    for number, line in enumerate(io.BytesIO(content.removeprefix(b"\xef\xbb\xbf")), 1):
        if line.startswith(_CONFLICT_MARKERS):
            is_in_ancestor = line.startswith(b"|")
            yield None
        elif line.strip() and not is_in_ancestor:
            try:
                entry = _decoder.decode(line)
            except (msgspec.DecodeError, UnicodeError) as error:
                raise Corrupt(
                    f"{name}, line {number}, is damaged ({error}); restore the file from a good copy"
                ) from None
            # Equal dictionaries are shared to save memory, since a manifest can have 100,000 lines.
            if previous and previous.environment == entry.environment:
                entry.environment = previous.environment
            if previous and previous.rules == entry.rules:
                entry.rules = previous.rules
            yield (previous := entry)


def render(entries: Iterable[Entry]) -> bytes:
    """Return the content of a manifest that lists ``entries``, sorted by case name."""
    return msgspec.json.Encoder().encode_lines(sorted(entries, key=lambda entry: entry.case))
