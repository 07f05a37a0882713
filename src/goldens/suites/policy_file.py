"""Reading policy.toml."""

import math
from typing import Any

import msgspec

from goldens.errors import GoldensError, check_format, check_keys
from goldens.model.device_names import check_device
from goldens.model.ops import canonical_op, is_function
from goldens.model.policy import CAPABILITIES, EXCUSABLE, PROFILES, VERSIONED, PolicyRule
from goldens.model.results import MODES
from goldens.store.store import POLICY_FILE, Store
from goldens.suites import text

POLICY_FORMAT = 1

_CONDITIONS = ("cases", "case", "hash", "op", "device", "soc", "capability", "mode", "backend", "impl", *VERSIONED)
_ACTIONS = {
    "skip": (),
    "xfail": ("status", "message", "seen", "share_of_calls"),
    "tolerance": ("rule", "rtol", "atol"),
    "profile": ("allow",),
    "repeatable": (),
}
_LISTS = ("cases", "op", "device", "soc", "capability", "mode", "backend", "status", "allow")
_CHOICES = {"capability": CAPABILITIES, "mode": MODES, "status": EXCUSABLE, "allow": PROFILES}


def load_policy(store: Store) -> list[PolicyRule]:
    label = store.label(POLICY_FILE)
    document = text.parse_toml(text.decode(store.files.read(POLICY_FILE) or b"", label), label)
    check_format(document.pop("format", POLICY_FORMAT), POLICY_FORMAT, label)
    rules, place = [], label
    try:
        check_keys(document, _ACTIONS, "section")
        for action, tables in document.items():
            if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
                raise GoldensError(f"start each rule with [[{action}]], in double brackets")
            for number, table in enumerate(tables, 1):
                place = f"{label}: {action} #{number}"
                rules.append(_rule(action, f"{action} #{number}", table))
    except (GoldensError, msgspec.ValidationError) as error:
        raise GoldensError(f"{place}: {error}") from None
    return rules


def _rule(action: str, label: str, table: dict[str, Any]) -> PolicyRule:
    check_keys(table, ("reason", *_CONDITIONS, *_ACTIONS[action]))
    if not str(table.get("reason", "")).strip():
        raise GoldensError("it has no reason; say why the team accepts this, with reason = '...'")
    fields = {key: [value] if key in _LISTS and isinstance(value, str) else value for key, value in table.items()}
    for key in (*_LISTS, "seen", "case", "hash"):
        if fields.get(key) in ([], ""):
            raise GoldensError(f"{key} is empty; leave it out to match everything, or delete the rule")
    rule = msgspec.convert({**fields, "action": action, "label": label}, PolicyRule)
    # torch prints it in capitals, and reads it in small letters.
    rule = msgspec.structs.replace(rule, capability=tuple(map(str.lower, rule.capability)))
    for device in rule.device:
        check_device(device)
    for key, choices in _CHOICES.items():
        check_keys(getattr(rule, key), choices, key if key != "allow" else "profile")
    if not 0 < rule.share_of_calls <= 1:
        raise GoldensError("share_of_calls must be above 0, and at most 1")
    if action == "profile" and not rule.allow:
        raise GoldensError(f"it allows nothing; set allow to some of {', '.join(PROFILES)}")
    return msgspec.structs.replace(
        rule,
        op=tuple(op if "*" in op or is_function(op) else canonical_op(op) for op in rule.op),
        rule=_tolerance_rule(rule) if action == "tolerance" else "",
        **{name: _specifier(name, getattr(rule, name)) for name in VERSIONED},
    )


def _tolerance_rule(rule: PolicyRule) -> str:
    name = rule.rule or "allclose"
    check_keys([name], ("allclose", "assertRtolEqual"), "rule")
    given = [value for value in (rule.rtol, rule.atol) if value is not None]
    if not all(0 <= value < math.inf for value in given):
        raise GoldensError("rtol and atol must be finite and not negative")
    if name == "allclose" and not given:
        raise GoldensError("it needs rtol or atol, or rule = 'assertRtolEqual'")
    if name == "assertRtolEqual" and rule.atol is not None:
        raise GoldensError("assertRtolEqual has one precision; give it as rtol, and remove atol")
    return name


def _specifier(name: str, given: str) -> str:
    if not given:
        return given
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        bare = given[0].isdigit()
        return str(SpecifierSet(f"=={given}" + ".*" * given.replace(".", "").isdecimal() if bare else given))
    except InvalidSpecifier:
        raise GoldensError(f"{name} = '{given}' is not a version or a range such as '>=2.7,<2.10'") from None
