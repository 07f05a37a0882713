"""What a run's summary says once, in place of a note on each result."""

import json
from collections.abc import Iterator

from goldens.runs.reading import Run

_MANY = 3  # failures


def common_profiles(run: Run) -> dict[str, int]:
    counts = {profile: ops.total() for profile, ops in sorted(run.ops_by_profile.items())}
    return {profile: count for profile, count in counts.items() if count >= _MANY}


def findings(run: Run) -> Iterator[str]:
    if run.blind:
        yield f"skipped as blind: {run.blind:,}; such a golden passes plain wrong answers, and each skip has a remedy"
    if run.varying:
        yield f"right in every call, but not the same bits: {run.varying:,}; [[repeatable]] in policy.toml forbids that"
    if run.timed:
        yield f"timed: {run.timed:,}; the reports have each time, and `goldens diff` compares two runs"
    if run.outdated:
        yield (
            f"judged by an older version of the rules: {run.outdated:,}; it misses faults and raises false alarms "
            "that the newer one does not, and `goldens record` on a CPU box upgrades the goldens"
        )
    for profile, count in common_profiles(run).items():
        yield f"{count:,} failures would pass under the precision profile '{profile}'"


def policy_lines(run: Run) -> str:
    """They allow no more than what failed: these ops, on this kind of device."""
    rules = [
        f"[[profile]]\nop = {_toml(sorted(run.ops_by_profile[profile]))}\n"
        f"device = {_toml(run.header.environment['device'])}\nallow = {_toml(profile)}\n"
        'reason = "we accept this design"'
        for profile in common_profiles(run)
    ]
    return (
        "\n\n".join(["# If you accept those designs, add this to policy.toml, with your reason.", *rules])
        if rules
        else ""
    )


def _toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
