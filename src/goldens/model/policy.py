"""What a team accepts on a device: skips, known failures, tolerances and precision profiles."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache

import msgspec

from goldens.model.aliases import kernels_that_run
from goldens.model.case import CaseData
from goldens.model.excuses import is_as_seen
from goldens.model.npu import chip_matches
from goldens.model.results import Flaw, Result

PROFILES = (
    "hf32",
    "tf32",
    "truncating_accumulator",
    "one_pass_variance",
    "half_intermediates",
    "absolute_error",
    "any_tie",
)
EXCUSABLE = ("fail", "error", "crash", "timeout")
CAPABILITIES = ("default", "no avx", "avx2", "avx512", "sve128", "sve256", "vsx", "z vector")  # as torch names them
VERSIONED = ("torch", "torch_npu", "cann")


class PolicyRule(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """An entry of policy.toml. An empty condition matches everything."""

    action: str
    label: str
    reason: str
    cases: tuple[str, ...] = ()
    op: tuple[str, ...] = ()
    device: tuple[str, ...] = ()
    soc: tuple[str, ...] = ()
    capability: tuple[str, ...] = ()  # the CPU's vector instructions
    mode: tuple[str, ...] = ()
    backend: tuple[str, ...] = ()
    impl: bool | None = None
    torch: str = ""
    torch_npu: str = ""
    cann: str = ""
    status: tuple[str, ...] = EXCUSABLE
    message: str = ""
    allow: tuple[str, ...] = ()
    rule: str = ""
    rtol: float | None = None
    atol: float | None = None
    case: str = ""  # one name, with no wildcard
    hash: str = ""  # its start
    seen: tuple[Flaw, ...] = ()
    share_of_calls: float = 1.0  # that went wrong when it was seen

    def __str__(self) -> str:
        return f"{self.label}: {self.reason}"

    def excuses(self, result: Result) -> bool:
        is_of_the_kind = result.status in self.status and self.message in result.message
        return is_of_the_kind and (not self.seen or is_as_seen(result, self.seen, self.share_of_calls))


class Policy:
    """The rules that hold in one environment."""

    def __init__(
        self, rules: list[PolicyRule], environment: Mapping[str, str], backend: str, replaced: set[str]
    ) -> None:
        self._rules: dict[tuple[str, str], list[tuple[int, PolicyRule]]] = defaultdict(list)
        for place, rule in enumerate(rules):  # there may be one for every case, so they are found by its name
            if _holds_in(rule, environment):
                self._rules[rule.action, rule.case].append((place, rule))
        self._backend, self._replaced = backend, replaced

    def matching(self, action: str, case: CaseData, mode: str) -> list[PolicyRule]:
        """In the file's order."""
        rules = [*self._rules.get((action, case.name), ()), *self._rules.get((action, ""), ())]
        return [rule for _, rule in sorted(rules) if self._covers(rule, case, mode)]

    def excuse(self, case: CaseData, result: Result) -> None:
        """Apply the known failures to a result."""
        rules = self.matching("xfail", case, result.mode)
        for rule in rules:
            if result.status == "pass" and rule.share_of_calls == 1:
                result.status = "xpass"
                remedy = "`goldens excuse --prune` removes" if rule.seen else "remove or narrow"
                result.message = f"passes, but policy.toml lists it as a known failure; {remedy} {rule.label}"
            elif rule.excuses(result):
                result.status, result.excused = "xfail", result.status
            else:
                continue
            result.policy = [*result.policy, str(rule)]
            return
        if result.status in EXCUSABLE:
            known = [rule for rule in rules if rule.seen]
            result.notes += [f"this is another failure than the known one, or much worse ({rule})" for rule in known]

    def _covers(self, rule: PolicyRule, case: CaseData, mode: str) -> bool:
        return (
            case.hash.startswith(rule.hash)
            and (not rule.cases or any(name_matches(pattern, case.name) for pattern in rule.cases))
            and (not rule.op or any(wildcard(pattern).fullmatch(op) for pattern in rule.op for op in case.ops))
            and (not rule.mode or mode in rule.mode)
            and (not rule.backend or (mode != "eager" and self._backend in rule.backend))
            and rule.impl in (None, bool(kernels_that_run(case.ops, self._replaced)))
        )


@cache
def wildcard(pattern: str) -> re.Pattern[str]:
    """`*` is the only wildcard, since case names hold brackets."""
    return re.compile(".*".join(map(re.escape, re.split(r"\*+", pattern))), re.DOTALL)


def name_matches(pattern: str, name: str) -> bool:
    """A pattern may name a case, its suite, or its matrix (the name without the brackets)."""
    candidates = (name, name.partition("/")[0], name.partition("[")[0])
    if "*" not in pattern:
        return pattern in candidates
    return any(map(wildcard(pattern).fullmatch, candidates))


def _holds_in(rule: PolicyRule, environment: Mapping[str, str]) -> bool:
    return (
        (not rule.device or environment["device"] in rule.device)
        and (not rule.soc or chip_matches(environment.get("chip", ""), rule.soc))
        and (not rule.capability or environment.get("capability", "").lower() in rule.capability)
        and all(_in_range(environment.get(name, ""), getattr(rule, name)) for name in VERSIONED)
    )


def _in_range(version: str, specifier: str) -> bool:
    if not specifier:
        return True
    from packaging.specifiers import SpecifierSet
    from packaging.version import InvalidVersion, Version

    # CANN and vendor builds append labels that are not PEP 440, such as 8.3.RC1.alpha001.
    for candidate in (version, *re.findall(r"^\d+(?:\.\d+)*", version)):
        try:
            return SpecifierSet(specifier).contains(Version(candidate), prereleases=True)
        except InvalidVersion:
            continue
    return False
