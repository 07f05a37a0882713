"""Advice that a run's summary gives once, instead of repeating it for each result. table.py and terminal.py use it.

A *precision profile* is a named, less accurate kernel design that a policy may allow, such as "hf32". A failing result
names the profile under which it would have passed, if there is one. But a small bug can look like such a design, so
the other results of the run are checked before the profile is suggested.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from goldens.errors import first_and_more
from goldens.model.ops import short_name
from goldens.model.results import Result
from goldens.runs.reading import Run

_MIN_FAILURES = 3  # a profile is suggested only if it would pass at least this many failures
_SHORT_OPERANDS = ("hf32", "tf32")
_OPERAND_ERROR = 2.0**-12  # a case that catches this relative error would have shown HF32
_PRODUCT = re.compile(r"conv|linear$|matmul|mm_?$|mv_?$|dot$|einsum|attention|lstm|gru|rnn")  # in an op's short name


class _Evidence:
    """What the results of a run say against the precision profiles that its failures name. Each mode is separate."""

    def __init__(self, run: Run) -> None:
        self._accurate: set[tuple[str, str]] = set()  # (mode, op) in a float32 case that passes with no help
        self._shortened: set[tuple[str, str]] = set()  # (mode, op) that names "hf32" or "tf32" as a case of its own
        self._wrong_in_float32: set[tuple[str, str]] = set()  # (mode, op) that fails in float32 and names no profile
        self._faulty_casts: Counter[tuple[str, str]] = Counter()  # the failures that blame the cast, by (mode, dtype)
        for result in run.results() if run.ops_by_profile else ():
            self._add(result)

    def _add(self, result: Result) -> None:
        dtype, key = result.traits.get("dtype", ""), (result.mode, result.op)
        if result.status == "pass" and dtype == "float32" and not result.policy:
            if 0 < (result.catches or 0) < _OPERAND_ERROR:
                self._accurate.update((result.mode, op) for op in (result.op, *result.inner_ops))
        elif result.status == "fail":
            if result.profile in _SHORT_OPERANDS:
                self._shortened.add(key)
            elif not result.profile and dtype == "float32" and any(failure.histogram for failure in result.failures):
                self._wrong_in_float32.add(key)
            if any("cast" in failure.explanations for failure in result.failures):
                self._faulty_casts[result.mode, dtype] += 1

    def doubt(self, result: Result) -> str:
        """Return why the profile that the failure ``result`` names is probably not its cause, or "" if it may be."""
        if result.profile in _SHORT_OPERANDS:
            products = {(result.mode, op) for op in result.inner_ops if _PRODUCT.search(short_name(op))}
            if products and products <= self._accurate - self._shortened:
                return "the same matrix products pass without it in other cases"
        if result.profile == "half_intermediates":
            if (result.mode, result.op) in self._wrong_in_float32:
                return "the same op fails in float32 too"
            if self._faulty_casts[result.mode, result.traits.get("dtype", "")] >= _MIN_FAILURES:
                return "other cases of that dtype show a faulty final cast"
        return ""


class Suggestions:
    """The failures of a run that name a precision profile, divided by whether the run's other results agree.

    Attributes:
        ops: For each profile that is worth suggesting, the number of failures that it would pass, by op.
        doubted: The names of the failing cases whose profile is probably not the cause, by (profile, reason).
    """

    def __init__(self, run: Run) -> None:
        evidence, self._device = _Evidence(run), run.header.environment.get("device", "")
        ops: dict[str, Counter[str]] = defaultdict(Counter)
        self.doubted: dict[tuple[str, str], list[str]] = defaultdict(list)
        for result in run.results() if run.ops_by_profile else ():
            if result.profile and result.status == "fail":
                if reason := evidence.doubt(result):
                    self.doubted[result.profile, reason].append(result.case)
                else:
                    ops[result.profile][result.op] += 1
        common = common_profiles(run)
        self.ops = {profile: counts for profile, counts in sorted(ops.items()) if profile in common}

    def findings(self) -> Iterator[str]:
        """Yield a line for each profile that is worth suggesting, and for each that is probably not the cause."""
        for profile, ops in self.ops.items():
            count = ops.total()
            yield f"{count:,} failure{'s' * (count > 1)} would pass under the precision profile '{profile}'"
        for (profile, reason), cases in sorted(self.doubted.items()):
            yield (
                f"look for a bug before you allow '{profile}' for {first_and_more(sorted(set(cases)))}: "
                f"it would pass, but {reason}"
            )

    def policy_lines(self) -> str:
        """Return TOML for policy.toml that allows the suggested profiles, or "" if there are none.

        The rules allow no more than is needed: only the ops that failed, and only on this kind of device.
        """
        rules = [
            f"[[profile]]\nop = {_toml(sorted(ops))}\ndevice = {_toml(self._device)}\nallow = {_toml(profile)}\n"
            'reason = "we accept this design"'
            for profile, ops in self.ops.items()
        ]
        heading = "# If you accept those designs, add this to policy.toml, with your reason."
        return "\n\n".join([heading, *rules]) if rules else ""


def common_profiles(run: Run) -> dict[str, int]:
    """Return the profiles that would pass several failures of ``run``, each with its number of failures."""
    counts = {profile: ops.total() for profile, ops in sorted(run.ops_by_profile.items())}
    return {profile: count for profile, count in counts.items() if count >= _MIN_FAILURES}


def findings(run: Run) -> Iterator[str]:
    """Yield a line for each kind of result in ``run`` that needs a remark, with its count.

    The kinds are: skipped because the golden is uninformative, correct but different from call to call,
    timed, and judged by outdated rules.
    """
    if run.blind:
        yield f"skipped as uninformative: {run.blind:,}; such a golden passes wrong results, and each skip has a remedy"
    if run.varying:
        yield f"right in every call, but not the same bits: {run.varying:,}; [[repeatable]] in policy.toml forbids that"
    if run.timed:
        yield f"timed: {run.timed:,}; the reports have each time, and `goldens diff` compares two runs"
    if run.outdated:
        yield (
            f"judged by an older version of the rules: {run.outdated:,}; it misses faults and raises false alarms "
            "that the newer one does not, and `goldens record` on a CPU box upgrades the goldens"
        )


def _toml(value: object) -> str:
    """Return a string, or a list of strings, as TOML. For these types JSON has the same syntax."""
    return json.dumps(value, ensure_ascii=False)
