"""Describes a group of failures in one sentence: a claim, and the counts that support it."""

import re
from collections import Counter

from goldens.errors import counted
from goldens.model.frames import short_place
from goldens.model.ops import is_program
from goldens.runs.causes.grouping import Group
from goldens.runs.causes.outcomes import GRADIENTS, PROFILE, VALUES, Outcome, first_lines, shortened

_MAX_MESSAGE = 160  # characters
_MIN_PRECISION = 1 / 3  # a condition under which fewer of the cases fail does not explain them
_ENDINGS = {
    "timeout": ("times out", "time out"),
    "xpass": ("passes, though the policy expects a failure", "pass, though the policy expects a failure"),
    "accepted": ("accepts invalid arguments", "accept invalid arguments"),
}
_PATTERNS = {
    "unwritten": "have elements that were never written",
    "swapped_ties": "only break ties in another way",
    "zeros": "have a wrong zero",
    "large_values": "lose the low bits of large values",
    "half_precision": "have only half precision",
    "cast": "show a faulty final cast",
    "factor": "are off by a constant factor",
    "not_finite": "have a wrong NaN or infinity",
    "lost": "lack an expected NaN or infinity",
}


def describe(group: Group) -> tuple[str, str, bool]:
    """Return the claim about ``group``, the evidence for it, and whether that explains the failures."""
    members = group.members
    subject, is_plural = _subject(members)
    evidence = _counts(group)
    is_precise = bool(group.condition) and group.inside[0] >= _MIN_PRECISION * sum(group.inside)
    if group.cast:
        dtype, direction = group.cast
        unclear = sum(member.symptom is not None and member.symptom.pattern != "cast" for member in members)
        evidence = counted(len(members), "case") + f", of which {unclear:,} fit it but cannot show it alone" * bool(
            unclear
        )
        return f"a faulty final cast to {dtype} rounds {direction} in {subject}", evidence, True
    if members[0].ending:
        return f"{subject} {_ending(members, is_plural)}{_where(group)}", evidence, True
    pattern, count = Counter(member.symptom.pattern for member in members if member.symptom).most_common(1)[0]
    profile = pattern.removeprefix(PROFILE) if pattern.startswith(PROFILE) else ""
    phrase = f"would pass under the precision profile `{profile}`" if profile else _PATTERNS.get(pattern)
    if phrase and count > max(1, len(members) / 2):
        evidence += f"; {'all' if count == len(members) else f'{count:,} of the {len(members):,}'} {phrase}"
    claim = f"{subject} {_problem(members, is_plural)}{_where(group)}"
    is_whole = not group.condition and len(members) == group.total
    is_explained = is_precise or is_whole or (count == len(members) > 2 and bool(profile))
    return "unexplained: " * (not is_explained) + claim, evidence, is_explained


def _subject(members: list[Outcome]) -> tuple[str, bool]:
    """Return the ops of ``members`` as the subject of a sentence, the most frequent first, and whether it is plural."""
    counts = Counter(_op_name(member) for member in members)
    names = [name for name, _ in sorted(counts.items(), key=lambda item: (-item[1], item[0]))]
    if len(names) > 3:
        return f"{names[0]}, {names[1]} and {len(names) - 2:,} more ops", True
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]])), len(names) > 1


def _op_name(outcome: Outcome) -> str:
    result = outcome.result
    if is_program(result.op):
        return f"the module `{result.module.kind}`" if result.module else "a program"
    return f"`{result.op}`" if result.op else "an op"


def _where(group: Group) -> str:
    return f" where {group.condition}" if group.condition else ""


def _ending(members: list[Outcome], is_plural: bool) -> str:
    """Return the verb phrase for ``members``, which all ended in the same way."""
    ending = members[0].ending
    assert ending
    if ending.kind in _ENDINGS:
        return _ENDINGS[ending.kind][is_plural]
    place = f" at {short_place(ending.frames[0])}" if ending.frames else ""
    callers = {member.ending.frames[1:2] for member in members if member.ending}
    if len(callers) == 1 and (caller := callers.pop()):
        place += f" (from {short_place(caller[0])})"
    if ending.kind == "crash":
        signal = re.search(r"SIG[A-Z]+", ending.text)
        return "crash" + "es" * (not is_plural) + (f" with {signal[0]}" if signal else "") + place
    text = _common_message(ending.text, set(map(first_lines, {member.result.message for member in members})))
    verb = "raise" if re.match(r"[A-Z]\w*(: |$)", text) else "fail"
    return f'{verb}{"s" * (not is_plural)}{" with" * (verb == "fail")} "{shortened(text, _MAX_MESSAGE)}"{place}'


def _common_message(template: str, messages: set[str]) -> str:
    """Return ``template`` with each "#" filled in where all of ``messages`` agree, as on an error code."""
    first, *parts = template.split("#")
    pattern = re.compile("(.*?)".join(map(re.escape, [first, *parts])), re.DOTALL)
    details = zip(*(match.groups() for match in map(pattern.fullmatch, messages) if match))
    return first + "".join((seen[0] if len(set(seen)) == 1 else "#") + part for seen, part in zip(details, parts))


def _problem(members: list[Outcome], is_plural: bool) -> str:
    """Return the verb phrase for ``members``, which are wrong results."""
    problems = {member.symptom.problem for member in members if member.symptom}
    if problems == {GRADIENTS}:
        return f"{'have' if is_plural else 'has'} wrong gradients"
    verb = f"{'are' if is_plural else 'is'} wrong"
    if len(problems) > 1 or problems == {VALUES}:
        return verb
    messages = {member.result.failures[0].message.partition(";")[0] for member in members}
    text = messages.pop() if len(messages) == 1 else problems.pop()
    return f'{verb} ("{shortened(text, _MAX_MESSAGE)}")'


def _counts(group: Group) -> str:
    """Return how many cases fail, with and without the group's condition."""
    count = len(group.members)
    if not group.condition:
        if group.total <= 1:
            return counted(count, "case")
        return (
            f"all {counted(count, 'case')}" if count == group.total else f"{count:,} of {counted(group.total, 'case')}"
        )
    others = f"{group.outside[0]:,}" if group.outside[0] else "none"
    return f"{group.inside[0]:,} of {sum(group.inside):,} such cases, and {others} of the other {sum(group.outside):,}"
