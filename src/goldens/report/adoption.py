"""Formats the output of `goldens adopt`: which tests gave cases, what was left out, and which tests are weak.

A *weak* test has a warning, such as an input that is all zeros. Its cases are still kept.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from goldens.engine.adopted_tests import AdoptedTest
from goldens.errors import counted
from goldens.model.ops import is_extension_op, is_plugin_op

_MAX_EXAMPLES = 5  # entries shown under each heading


def as_json(adopted: AdoptedTest) -> dict[str, Any]:
    """Return the object that `adopt --json` prints for one test. Keys with nothing to report are left out."""
    line: dict[str, Any] = {"test": adopted.test, "cases": adopted.cases}
    if adopted.custom_ops:
        line["custom_ops"] = dict(adopted.custom_ops)
    if adopted.incidental:
        line["incidental"] = adopted.incidental
    if reasons := adopted.reasons():
        line["reason"] = "; ".join(f"{kind}: {reason}" for kind, reason in reasons)
        line["kinds"] = list(dict.fromkeys(kind for kind, _ in reasons))
    if adopted.weaknesses:
        line["weak"] = [f"{kind}: {detail}" for kind, detail in adopted.weaknesses.items()]
    return line


def _group(heading: str, noun: str, entries: Mapping[str, str], show_all: bool) -> Iterator[str]:
    """Yield ``heading`` with the number of ``entries``, and then a line for each, or for only the first few."""
    yield f"{heading}: {counted(len(entries), noun)}"
    shown = list(entries.items())[: None if show_all else _MAX_EXAMPLES]
    yield from (f"  {name}: {text}" for name, text in shown)
    if len(shown) < len(entries):
        yield f"  ... and {len(entries) - len(shown):,} more; --all shows each"


def summary_lines(adopted_tests: Sequence[AdoptedTest], show_all: bool) -> Iterator[str]:
    """Yield the summary: the tests grouped by why calls were left out, then by weakness, and then the totals.

    The totals name the stubs and the custom ops, and count the cases of the ops that the tests are about.

    In each of the two parts the largest group comes first. A group lists only a few tests, unless ``show_all`` is set.
    """
    groups: dict[str, dict[str, str]] = defaultdict(dict)  # by heading and test
    for adopted in adopted_tests:
        for kind, reason in adopted.reasons():
            groups[f"left out, {kind}"].setdefault(adopted.test, reason)
        for kind, detail in adopted.weaknesses.items():
            groups[f"weak, {kind}"][adopted.test] = detail
    for heading, tests in sorted(groups.items(), key=lambda item: (item[0].startswith("weak"), -len(item[1]))):
        yield from _group(heading, "test", tests, show_all)
    if stubs := {name: reason for adopted in adopted_tests for name, reason in adopted.stubs.items()}:
        yield from _group("replaced by a stub", "package", dict(sorted(stubs.items())), show_all)
    if custom_ops := sum((adopted.custom_ops for adopted in adopted_tests), Counter()):
        counts = {op: counted(count, "case") for op, count in custom_ops.most_common()}
        yield from _group("custom ops with cases", "op", counts, show_all)
    if functions := [op for op in custom_ops if is_plugin_op(op) and not is_extension_op(op)]:
        yield f"to replay a Python function, name its code, as in --impl {functions[0]}=FILE.py:FUNCTION"
    cases, incidental = (sum(getattr(adopted, key) for adopted in adopted_tests) for key in ("cases", "incidental"))
    others = f"; the other {incidental:,} are torch calls around them" * bool(incidental)
    verb = "is" if cases == 1 else "are"
    yield f"{cases - incidental:,} of {counted(cases, 'case')} {verb} of the ops that the tests are about{others}"
    files = {adopted.test.partition("::")[0] for adopted in adopted_tests}
    tests_with_cases = [adopted.test for adopted in adopted_tests if adopted.cases]
    files_with_cases = {test.partition("::")[0] for test in tests_with_cases}
    of_files = f"{len(files_with_cases):,} of {counted(len(files), 'file')}"
    yield f"cases came from {len(tests_with_cases):,} of {counted(len(adopted_tests), 'test')}, in {of_files}"
