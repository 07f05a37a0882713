"""`goldens excuse`: adds a run's failures to the policy as expected failures, and finds the obsolete ones.

An expected failure is an ``[[xfail]]`` rule in the store's policy.toml. There are two kinds:

* A *generated* rule was written by this command. It names one case, and its field ``seen`` records what was wrong. It
  covers only that failure. If its ``share_of_calls`` is below 1, the failure occurred in only some repeated calls.
* A *hand-written* rule has no ``seen``. This command never removes such a rule.
"""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from goldens.errors import GoldensError, first_and_more, suggestion_for
from goldens.model.aliases import kernels_that_run
from goldens.model.case import CaseData
from goldens.model.excuses import mismatches_of, share_of_calls
from goldens.model.policy import EXCUSABLE, Policy, PolicyRule
from goldens.model.results import (
    UNCHECKED_STATUSES,
    Header,
    KernelUse,
    Result,
    describe_unchecked,
    describe_unchecked_mode,
    kernel_coverage,
)
from goldens.runs.causes.finding import find_causes
from goldens.runs.reading import Run
from goldens.store.store import POLICY_FILE, Store
from goldens.store.writer import atomic_write, lock_output
from goldens.suites.catalog import load_suite, suite_files
from goldens.suites.policy_editing import edit_xfails
from goldens.suites.policy_file import load_policy

_HASH_DIGITS = 12


@dataclass
class ExcuseOutcome:
    """What `excuse` found, and what it changed or would change in the policy."""

    added: list[dict[str, Any]] = field(default_factory=list)  # the new rules, as TOML tables
    obsolete: dict[PolicyRule, str] = field(default_factory=dict)  # generated rules that no longer apply, and why
    unconfirmed: dict[PolicyRule, str] = field(default_factory=dict)  # kept, since they may apply again; and why
    too_wide: dict[PolicyRule, list[str]] = field(default_factory=dict)  # hand-written rules, with cases that pass
    problems: list[str] = field(default_factory=list)  # why the same run would still not exit 0
    is_for_another_store: bool = False  # some failures are of cases that this store lacks, or has in another form


def excuse(
    store: Store, run: Run, reason: str | None, prune: bool, dry_run: bool, causes: Sequence[str] = ()
) -> ExcuseOutcome:
    """Add a rule to the policy of ``store`` for each failure in ``run`` that no rule covers yet.

    ``reason`` is written into each new rule. Without it, no rule is added. ``prune`` also removes the obsolete
    generated rules. ``dry_run`` writes nothing; unless ``prune`` is set, it lists the new rules even without a
    ``reason``. The policy file is replaced atomically, and the rest of its text is kept. If ``causes`` has the ids of
    some of the run's likely causes, only their failures get rules.

    Raises ``GoldensError`` if the store is a bundle, if the run is incomplete or has no such cause, or if a Python
    suite is stale.
    """
    if store.is_bundle:
        raise GoldensError(f"{store.path} is a bundle, which is read-only; name the store that it came from")
    if run.gaps:
        raise GoldensError("\n".join(run.gaps))
    chosen = _failures_of(run, causes) if causes else None
    file = Path(os.path.realpath(store.path / POLICY_FILE))
    with lock_output(file):
        content, rules = store.files.read(POLICY_FILE) or b"", load_policy(store)
        outcome = _examine(store, run, rules, reason or ("to be given" if dry_run and not prune else None), chosen)
        xfails = [rule for rule in rules if rule.action == "xfail"]
        dropped = {number for number, rule in enumerate(xfails, 1) if prune and rule in outcome.obsolete}
        edited = edit_xfails(content, store.label(POLICY_FILE), outcome.added, dropped)
        if (outcome.added or dropped) and not dry_run:
            with atomic_write(file) as new:
                new.write(edited)
                if file.exists():
                    shutil.copymode(file, new.name)
    return outcome


def _failures_of(run: Run, ids: Sequence[str]) -> set[tuple[str, str]]:
    """Return the case and mode of each failure of the causes with these ``ids``. Raise if ``run`` lacks one."""
    causes = {cause.id: cause for cause in find_causes(run)}
    for unknown in (name for name in ids if name not in causes):
        raise GoldensError(
            f"this run has no cause '{unknown}'; {suggestion_for(unknown, causes)} "
            "(`goldens report` shows the id of each cause, if you give it the same run files)"
        )
    return {result for name in ids for result in causes[name].results}


def _examine(
    store: Store, run: Run, rules: list[PolicyRule], reason: str | None, chosen: set[tuple[str, str]] | None
) -> ExcuseOutcome:
    """Compare each result of ``run`` with the policy's ``rules``, and return the rules to add, remove or narrow.

    Nothing is written. If ``reason`` is None, no new rules are listed. ``chosen`` limits the new rules to the
    results with these cases and modes.
    """
    outcome, header, cases = ExcuseOutcome(), run.header, _cases_of(store)
    policies = {
        environment_id: Policy(rules, environment, header.backend, set(header.impl))
        for environment_id, environment in run.environments.items()
    }
    unknown_cases, in_use = [], set()
    for reported in run.results():
        if not (result := _before_policy(reported)):
            continue
        case, is_chosen = cases.get(result.case), chosen is None or (result.case, result.mode) in chosen
        if case is None or case.hash != result.hash:
            unknown_cases += [result.case] * (result.status != "pass" and is_chosen)
            continue
        environment_id = result.environment if result.environment in policies else header.environment_id
        matching = policies[environment_id].matching("xfail", case, result.mode)
        covering = [rule for rule in matching if rule.expects_failure(result)]
        in_use.update(covering)
        for rule in matching:
            if rule.seen and result.status != "pass":
                outcome.unconfirmed[rule] = "it failed in another way, which does not show that the known fault is gone"
            elif rule.seen and rule.share_of_calls == 1 and reported.status == "xpass":
                # One pass does not show that an intermittent failure is gone. And a status of "pass" instead of
                # "xpass" means that the run is older than the rule.
                outcome.obsolete[rule] = "it passes"
            elif result.status == "pass" and not rule.seen:
                outcome.too_wide.setdefault(rule, []).append(result.case)
        if reason and is_chosen and result.status != "pass" and not covering:
            outcome.added.append(_xfail_table(result, case, header, run.environments[environment_id], reason))
    outcome.obsolete = {rule: why for rule, why in outcome.obsolete.items() if rule not in in_use}
    outcome.unconfirmed = {rule: why for rule, why in outcome.unconfirmed.items() if rule not in in_use}
    _classify_rules_without_case(store, rules, cases, outcome)
    outcome.added.sort(key=lambda table: (table["case"], table["mode"]))
    outcome.problems += _remaining_problems(run, unknown_cases)
    if chosen is not None and (others := len(run.failures) - len(chosen)):
        outcome.problems.append(f"{others:,} failures have other causes, and were not excused")
    outcome.is_for_another_store = bool(unknown_cases)
    return outcome


def _cases_of(store: Store) -> dict[str, CaseData]:
    """Return all the cases of ``store`` by name. Raise ``GoldensError`` if a Python suite is stale."""
    cases: dict[str, CaseData] = {}
    for name, file in suite_files(store).items():
        suite = load_suite(store, name, file)
        if suite.stale:
            raise GoldensError(f"{suite.label} is new or has changed, so its cases are not known; run `goldens record`")
        cases |= {case.name: case for case in suite.cases}
    return cases


def _before_policy(result: Result) -> Result | None:
    """Return ``result`` with the status that it had before any expected failure was applied.

    Returns None if that status says nothing about the kernel, as for a skip or a missing golden.
    """
    status = "pass" if result.status == "xpass" else result.excused or result.status
    return msgspec.structs.replace(result, status=status) if status in ("pass", *EXCUSABLE) else None


def _xfail_table(
    result: Result, case: CaseData, header: Header, environment: Mapping[str, str], reason: str
) -> dict[str, Any]:
    """Return the TOML table of a rule that covers exactly this failure: its case, mode, device and mismatches."""
    table: dict[str, Any] = {"case": case.name, "hash": case.hash[:_HASH_DIGITS], "mode": result.mode}
    if result.mode != "eager":
        table["backend"] = header.backend
    table["device"] = environment["device"]
    if "chip" in environment:
        table["soc"] = environment["chip"]
    table["impl"] = bool(kernels_that_run(case.ops, header.impl))
    table["status"] = result.status
    table["seen"] = msgspec.json.decode(msgspec.json.encode(mismatches_of(result)))
    if (share := share_of_calls(result)) < 1:
        table["share_of_calls"] = share
    return table | {"reason": reason}


def _classify_rules_without_case(
    store: Store, rules: list[PolicyRule], cases: Mapping[str, CaseData], outcome: ExcuseOutcome
) -> None:
    """Add to ``outcome`` the generated rules whose case is no longer in the store.

    A rule is obsolete if its case was edited, or removed from its suite. If the whole suite is absent, the rule is only
    unconfirmed, because the suite may have been moved away for a short time.
    """
    suites = suite_files(store)
    for rule in (candidate for candidate in rules if candidate.seen and candidate.case):
        if rule.case.partition("/")[0] not in suites:
            outcome.unconfirmed[rule] = "its suite is absent; remove the rule by hand if that is for good"
        elif rule.case not in cases or not cases[rule.case].hash.startswith(rule.hash):
            outcome.obsolete[rule] = "its case is gone, or has been edited"


def _remaining_problems(run: Run, unknown_cases: list[str]) -> Iterator[str]:
    """Yield the reasons why a replay like ``run`` would not exit 0, even with all its failures marked as expected.

    ``unknown_cases`` names the failing cases that the store does not have in the form that was replayed.
    """
    if unknown_cases:
        names = first_and_more(unknown_cases)
        yield f"{names}: not in this store as it was replayed; name the run's store with --store"
    if run.incidents:
        yield f"{len(run.incidents):,} crashes belong to no one case, and cannot be excused; skip the cases they blame"
    if any(count[status] for count in run.counts.values() for status in UNCHECKED_STATUSES):
        yield "a missing, stale or damaged golden is never excused; run `goldens record`"
    idle_modes = [mode for mode, count in run.counts.items() if not count["pass"] and not count["xpass"]]
    if unchecked := sorted({result.case for result in run.results() if result.unchecked}):
        yield describe_unchecked(unchecked)
    kernel_use = KernelUse(run.header.impl)
    for result in run.results():
        as_excused = msgspec.structs.replace(result, status="xfail") if result.status in EXCUSABLE else result
        kernel_use.add([result.op, *result.inner_ops], result.mode, kernel_coverage(as_excused))
    for problem in [*map(describe_unchecked_mode, idle_modes), *kernel_use.problems()]:
        yield f"once they are excused, a replay of these cases exits 2, since {problem}"
