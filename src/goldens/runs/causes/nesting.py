"""Finds the failing modules of a captured model that contain another failing module, and so share its cause."""

from collections import defaultdict
from collections.abc import Sequence

from goldens.runs.causes.outcomes import Outcome


def outer_failures(failures: Sequence[Outcome]) -> dict[Outcome, Outcome]:
    """Return, for each of ``failures`` that has others inside it, the innermost of those.

    The failures must be of one mode. Only those with the same suite and the same status are paired.
    """
    calls = [(failure, failure.result.module) for failure in failures if failure.result.module]
    calls.sort(key=lambda call: (-len(call[1].place), call[1].extent != "call", call[1].ended))  # innermost first
    below: dict[tuple[object, ...], list[Outcome]] = defaultdict(list)  # the innermost failures at or under a place
    outer = {}
    for failure, module in calls:
        kind = failure.result.case.partition("/")[0], failure.result.status
        inside = below[kind, module.place]
        if inner := next(
            (item for item in inside if item.result.module and item.result.module.is_inside(module)), None
        ):
            outer[failure] = inner
        else:
            for depth in range(len(module.place)):
                below[kind, module.place[: depth + 1]].append(failure)
    return outer
