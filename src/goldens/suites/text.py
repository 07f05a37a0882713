"""Decoding and parsing the files that people edit (suites and the policy), whatever encoding their editor used.

In each function, ``label`` names the file in the ``GoldensError`` that is raised if the file cannot be read.
"""

import codecs
import hashlib
import importlib.util
import json
import re
from collections.abc import Iterator
from typing import Any

import tomli

from goldens.errors import GoldensError

_TABLES_PER_PART = 2000


def decode(content: bytes, label: str) -> str:
    """Return the text of a UTF-8 or UTF-16 file, without any byte order mark, and with LF for every line end."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeError as error:
        raise GoldensError(f"{label} is not valid UTF-8 or UTF-16 ({error}); save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode_python(content: bytes, label: str) -> str:
    """Return the text of a Python file, decoded as Python does it, which follows a ``coding`` comment.

    UTF-16 with a byte order mark is accepted too, although Python would refuse it.
    """
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return decode(content, label)
    try:
        return importlib.util.decode_source(content)
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise GoldensError(
            f"{label} is not valid UTF-8, nor in an encoding that it declares ({error}); save it as UTF-8"
        ) from None


def digest(text: str) -> str:
    """Return the first 32 hexadecimal digits of the SHA-256 of ``text``."""
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def parse_toml(text: str, label: str) -> dict[str, Any]:
    """Return the TOML document in ``text`` as a dictionary."""
    try:
        return tomli.loads(text)
    except ValueError as error:
        raise GoldensError(f"{label} is not valid TOML: {error}; fix it, or restore it if it was cut off") from None
    except RecursionError:
        raise GoldensError(f"{label} nests too deeply to parse, far past GOLDENS_MAX_NESTING; flatten it") from None


def parse_toml_in_parts(text: str, label: str) -> Iterator[dict[str, Any]]:
    """Yield a TOML suite as several documents, each with a part of its ``[[case]]`` tables.

    This saves memory, because parsed TOML is twenty times as large as its text. A text with a multi-line string is
    parsed whole, because such a string could hold a line that only looks like ``[[case]]``.
    """
    multiline_strings = '"""' in text or "'''" in text
    starts = [] if multiline_strings else [match.start() for match in re.finditer(r"^\[\[case\]\]", text, re.MULTILINE)]
    cuts = [0, *starts[_TABLES_PER_PART::_TABLES_PER_PART], len(text)]
    for start, end in zip(cuts, cuts[1:]):
        # The blank lines in front keep the line numbers in error messages correct.
        yield parse_toml("\n" * text.count("\n", 0, start) + text[start:end], label)
