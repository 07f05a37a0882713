"""Reading a suite from TOML text, and writing a case as TOML text.

``catalog.py`` reads suites with this module. The commands that make cases, such as ``adopt`` and ``generate``, write
them with ``render_case``. docs/cases.md describes the format.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from goldens import limits
from goldens.errors import GoldensError, check_format, check_keys
from goldens.model.case import CaseData
from goldens.suites import matrix
from goldens.suites.calls import CASE_KEYS, check_case_name, parse_case
from goldens.suites.text import parse_toml_in_parts

CASE_FILE_FORMAT = 1


def read_toml_suite(
    suite: str, text: str, label: str, read_files: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict
) -> list[CaseData]:
    """Return the cases in ``text`` in the file's order, with each matrix expanded into its combinations.

    ``suite`` is the suite's name, and ``label`` names its file in messages. ``read_files`` puts the values of
    ``{ file = ... }`` tensors into a case's fields. Raises ``GoldensError`` if a case is wrong, if two cases have the
    same name, or if there is no case.
    """
    cases: dict[str, CaseData] = {}
    matrix_cases = 0
    for number, table in enumerate(_case_tables(text, label), 1):
        name = f"number {number}"
        try:
            name = check_case_name(table["name"]) if "name" in table else name
            check_keys(table, (*CASE_KEYS, "matrix"))
            base_name = check_case_name(table.get("name"))
            if "matrix" in table:
                matrix_cases += matrix.size(table)
                limits.MATRIX_CASES.check(matrix_cases, "the number of cases from this file's matrices")
            for suffix, fields in matrix.expand(table):
                name = check_case_name(base_name + suffix)
                if name in cases:
                    raise GoldensError("an earlier case has the same name; rename one")
                cases[name] = parse_case(suite, name, read_files(fields))
        except GoldensError as error:
            raise GoldensError(f"{label}: case {name}: {error}") from None
        except RecursionError:
            raise GoldensError(f"{label}: case {name}: it nests far past GOLDENS_MAX_NESTING; flatten it") from None
    if not cases:
        raise GoldensError(f"{label} holds no [[case]]; add one, restore the file if it was cut off, or delete it")
    return list(cases.values())


def _case_tables(text: str, label: str) -> Iterator[dict[str, Any]]:
    """Yield each ``[[case]]`` table in ``text``, after checking the format version and the top-level keys."""
    for part in parse_toml_in_parts(text, label):
        check_format(part.get("format", CASE_FILE_FORMAT), CASE_FILE_FORMAT, label)
        try:
            check_keys(part, ("case", "format"))
        except GoldensError as error:
            raise GoldensError(f"{label}: {error}") from None
        tables = part.get("case", [])
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise GoldensError(f"{label}: start each case with [[case]], in double brackets")
        yield from tables


def render_case(fields: Mapping[str, Any]) -> str:
    """Return the TOML text of a ``[[case]]`` table with these ``fields``, followed by a blank line.

    Each positional argument, and each call of a program, gets one line. A general TOML writer would use dozens.
    """
    lines = ["[[case]]"]
    for key, value in fields.items():
        if key in ("args", "program") and value:
            lines += [f"{key} = [", *(f"  {inline(item)}," for item in value), "]"]
        else:
            lines.append(f"{key} = {inline(value)}")
    return "\n".join(lines) + "\n\n"


def inline(value: Any) -> str:
    """Return ``value`` as TOML text on one line. It may be a number, bool, string, list, tuple or mapping."""
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(map(inline, value)) + "]"
    if isinstance(value, Mapping):
        pairs = (
            f"{key if re.fullmatch('[A-Za-z_]+', key) else inline(key)} = {inline(item)}" for key, item in value.items()
        )
        return "{ " + ", ".join(pairs) + " }"
    if isinstance(value, float) and not math.isfinite(value):
        return ("-" if math.copysign(1, value) < 0 else "") + str(abs(value))
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
