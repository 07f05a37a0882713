"""Summarizes what `goldens adopt` got from each test: how many cases, and why any calls were left out.

`adopt` runs test files that were written for an NPU, and turns their calls into cases. The process that runs a file
writes a log of *collected items* (see model/collection.py). This module reads one such log.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from goldens.model.collection import (
    CaseRole,
    Collected,
    CollectedItem,
    Ended,
    Found,
    LeftOut,
    Running,
    Stubbed,
    Weakness,
)

MISSING_PACKAGE = "missing package"  # the kind of reason for a test that may need a module which is only a stub


@dataclass
class AdoptedTest:
    """What `adopt` got from one test.

    A *weakness* is a warning about the test, such as an input that is all zeros. The test's cases are still kept.
    """

    test: str  # FILE::NAME, or FILE alone if no test was found in the file
    cases: int = 0
    incidental: int = 0  # how many of the cases are only torch calls around the op that the test is about
    custom_ops: Counter[str] = field(default_factory=Counter)  # the number of cases of each custom op
    stubs: dict[str, str] = field(default_factory=dict)  # why each of its file's stubs was needed, by package
    left_out: Counter[tuple[str, str]] = field(default_factory=Counter)  # counts by (kind, reason)
    weaknesses: dict[str, str] = field(default_factory=dict)  # for each kind of weakness, the first detail seen

    def reasons(self) -> list[tuple[str, str]]:
        """Return a (kind, reason) pair for each reason to leave calls out. A repeated reason ends with its count."""
        counted = self.left_out.items()
        return [(kind, reason + f" ({count} calls)" * (count > 1)) for (kind, reason), count in counted]


def summarize_tests(file: str, items: Iterable[CollectedItem]) -> list[AdoptedTest]:
    """Return a summary of each test in one file, from that file's collected ``items`` in the order of writing.

    ``file`` is the file's name as the summaries should show it. A test that never started or made no call gets a reason
    in ``left_out``. If no test was found, the list has one summary, for the whole file.
    """
    whole_file = current = AdoptedTest(file)
    summaries: dict[str, AdoptedTest] = {}
    started = set()
    stubs: dict[str, str] = {}
    missing_here = []  # why the file's own imports failed
    for item in items:
        match item:
            case Collected(names):
                summaries = {test: AdoptedTest(f"{file}::{test}") for test in names}
            case Running(test):
                current = summaries.get(test, whole_file)
                started.add(test)
            case Found():
                current.cases += 1
            case CaseRole(custom_op, is_incidental):
                current.incidental += is_incidental
                current.custom_ops.update(filter(None, [custom_op]))
            case Stubbed(name, reason, is_in_test_file):
                stubs.setdefault(name.partition(".")[0], reason)
                missing_here += [f"{name}: {reason}"] * is_in_test_file
            case LeftOut(kind, op, _, reason):
                current.left_out[kind, f"{op}: {reason}" if op else reason] += 1
            case Weakness(kind, detail):
                current.weaknesses.setdefault(kind, detail)
            case Ended(kind, reason):
                if kind:
                    current.left_out[kind, reason] += 1
                break
    for test, summary in summaries.items():
        if test not in started:
            summary.left_out["not reached", f"the file ended in {current.test.removeprefix(f'{file}::')}"] += 1
        elif not summary.cases and not summary.left_out:
            summary.left_out["nothing for the NPU", "it makes no operator call on the NPU"] += 1
    if not summaries and not whole_file.left_out:
        whole_file.left_out["no tests", "it defines no test"] += 1
    tests = list(summaries.values()) or [whole_file]
    for summary in tests:
        summary.stubs = stubs
        if missing_here and summary.cases == summary.incidental and "skipped" not in dict(summary.reasons()):
            summary.left_out[MISSING_PACKAGE, missing_here[0]] += 1
    return tests
