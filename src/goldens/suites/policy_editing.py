"""Adding rules to policy.toml and taking them out, as text, so that people's comments and order survive."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from goldens.errors import GoldensError
from goldens.suites import text
from goldens.suites.toml_suite import inline

_HEADING = re.compile(r"\s*\[\[\s*(\w+)\s*\]\]\s*(#.*)?")


def with_xfails(content: bytes, label: str, added: Sequence[Mapping[str, Any]], dropped: Collection[int]) -> bytes:
    """In the file's own encoding and line ends. `dropped` are numbers of [[xfail]] rules, from 1."""
    encoding = json.detect_encoding(content)
    old = content.decode(encoding)
    newline = "\r\n" if "\r\n" in old else "\n"
    new = _without(old, dropped)
    if added and new and not new.endswith(("\n", "\r")):
        new += newline
    for table in added:
        lines = ["", "[[xfail]]", *(f"{key} = {inline(value)}" for key, value in table.items())]
        new += "".join(line + newline for line in lines)
    edited = new.encode(encoding, "replace")
    _check(content, edited, label, added, dropped)
    return edited


def _without(old: str, dropped: Collection[int]) -> str:
    kept: list[str] = []
    number, is_dropping = 0, False
    for line in re.findall(r"[^\r\n]*(?:\r\n|\r|\n|$)", old):
        if heading := _HEADING.fullmatch(line.rstrip()):
            number += heading[1] == "xfail"
            is_dropping = heading[1] == "xfail" and number in dropped
            if is_dropping and kept and not kept[-1].strip():
                kept.pop()  # the blank line that came with the rule
        if not is_dropping or not line.strip() or line.lstrip().startswith("#"):
            kept.append(line)
    return "".join(kept)


def _check(old: bytes, new: bytes, label: str, added: Sequence[Mapping[str, Any]], dropped: Collection[int]) -> None:
    """TOML has other ways to write a rule than those above. So the result is read back before anything is replaced."""
    wanted = text.parse_toml(text.decode(old, label), label)
    kept = [table for number, table in enumerate(wanted.pop("xfail", []), 1) if number not in dropped]
    try:
        found = text.parse_toml(text.decode(new, label), label)
    except GoldensError:
        found = {}
    if found.pop("xfail", []) != [*kept, *added] or found != wanted:
        raise GoldensError(
            f"cannot edit {label} safely, so it is unchanged; start each known failure with its own [[xfail]] line, "
            "and give --reason as plain text"
        )
