"""What a case and a policy have opted into."""

from goldens.compare.rules import Leniency
from goldens.model.case import CaseData
from goldens.model.policy import Policy
from goldens.model.results import Repeats


def leniency_for(policy: Policy, case: CaseData, mode: str, device: str) -> tuple[Leniency, list[str]]:
    """The leniency, and the policy's rules that gave it."""
    opted_in = policy.matching("profile", case, mode)
    tolerances = policy.matching("tolerance", case, mode)[:1]
    profiles = frozenset({"hf32"} if device == "npu" and case.npu.hf32 else ()).union(
        *(rule.allow for rule in opted_in)
    )
    replacement = [(rule.rule, rule.rtol, rule.atol) for rule in tolerances] or [("", None, None)]
    return Leniency(profiles, *replacement[0]), [str(rule) for rule in opted_in + tolerances]


def repeats_for(policy: Policy, case: CaseData, mode: str, calls: int) -> tuple[Repeats, list[str]]:
    """Likewise. One call could never break a rule that asks for the same bits."""
    rules = policy.matching("repeatable", case, mode)[:1]
    return Repeats(max(calls, 2) if rules else calls, need_same_bits=bool(rules)), [str(rule) for rule in rules]
