"""Files that people edit, however their editors saved them."""

import codecs
import hashlib
import importlib.util
import json
import re
from collections.abc import Iterator
from typing import Any

import tomli

from goldens.errors import GoldensError

_TABLES_AT_ONCE = 2000


def decode(content: bytes, label: str) -> str:
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeError as error:
        raise GoldensError(f"{label} is not valid UTF-8 or UTF-16 ({error}); save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode_python(content: bytes, label: str) -> str:
    """As Python reads it, with any coding line. UTF-16, which Python would refuse, is taken too."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return decode(content, label)
    try:
        return importlib.util.decode_source(content)
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise GoldensError(
            f"{label} is not valid UTF-8, nor in an encoding that it declares ({error}); save it as UTF-8"
        ) from None


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def parse_toml(text: str, label: str) -> dict[str, Any]:
    try:
        return tomli.loads(text)
    except ValueError as error:
        raise GoldensError(f"{label} is not valid TOML: {error}; mend it, or restore it if it was cut off") from None
    except RecursionError:
        raise GoldensError(f"{label} nests too deeply to parse, far past GOLDENS_MAX_NESTING; flatten it") from None


def parse_toml_in_parts(text: str, label: str) -> Iterator[dict[str, Any]]:
    """Parsed TOML is twenty times the size of its text, so a long list of cases is parsed a part at a time."""
    multiline_strings = '"""' in text or "'''" in text
    starts = [] if multiline_strings else [match.start() for match in re.finditer(r"^\[\[case\]\]", text, re.MULTILINE)]
    cuts = [0, *starts[_TABLES_AT_ONCE::_TABLES_AT_ONCE], len(text)]
    for start, end in zip(cuts, cuts[1:]):
        yield parse_toml("\n" * text.count("\n", 0, start) + text[start:end], label)  # keeps the line numbers
