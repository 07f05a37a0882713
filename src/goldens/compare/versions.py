"""Compare two goldens of one case, such as those from two versions of torch.

engine/golden_changes.py turns the result into a line of ``goldens diff`` or ``goldens record``.
"""

from dataclasses import dataclass

import numpy as np

from goldens.arrays.content import Array
from goldens.compare.call import Golden, check_rules_known, judge_tensors
from goldens.compare.rules import ComparisonOptions
from goldens.compare.rules.exact import equal_elements
from goldens.compare.rules.formats import FORMATS, as_double, chunks


@dataclass
class GoldenDifference:
    """How the recorded outputs of two goldens differ."""

    change: str  # "identical", "within_budget" or "changed"
    moved: int = 0  # the number of elements that differ
    total: int = 0  # the number of elements that were compared
    # The largest change, in ulps (units in the last place), or in units of 1 for integers. It is None if the change has
    # no size, as from a number to NaN, or if the structure changed.
    ulps: float | None = 0.0
    detail: str = ""  # for "changed": what failed, or how the structure changed


def compare_goldens(old: Golden, new: Golden) -> GoldenDifference:
    """Judge the outputs of ``new`` by the rules of ``old``, and return how they differ.

    The change is "within_budget" if ``old`` passes the new outputs. It is "changed" if ``old`` fails them, or if the
    two goldens differ in structure: in their inputs, returned values, aliases, dtypes, shapes or exception class. Raise
    ``Stale`` if values must be judged, and ``old`` needs a rule that this release does not have.
    """
    if old.meta.outputs_digest() == new.meta.outputs_digest():
        return GoldenDifference("identical")
    if old.meta.structure() != new.meta.structure():
        return GoldenDifference("changed", ulps=None, detail=_describe_structural_change(old, new))
    check_rules_known(old.meta)
    arrays = {tensor.name: new.array(tensor) for tensor in new.meta.tensors}
    verdict = judge_tensors(old, arrays, ComparisonOptions(), {})
    changes = [_count_changes(old.array(tensor), arrays[tensor.name], tensor.dtype) for tensor in old.meta.tensors]
    largest = max(ulps for _, ulps in changes)
    return GoldenDifference(
        "changed" if verdict.failures else "within_budget",
        moved=sum(count for count, _ in changes),
        total=sum(array.size for array in arrays.values()),
        ulps=float(f"{largest:.4g}") if np.isfinite(largest) else None,
        detail="; ".join(f"{failure.tensor}: {failure.message}" for failure in verdict.failures),
    )


def _count_changes(old: Array, new: Array, dtype: str) -> tuple[int, float]:
    """Return how many elements differ between ``old`` and ``new``, and the largest difference.

    The difference is in ulps of the old value, or in units of 1 for integers. It is infinite for a change to or from
    NaN or infinity. Two NaNs do not differ. +0 and -0 do, by 0 ulps.
    """
    old, new, form = old.reshape(-1), new.reshape(-1), FORMATS.get(dtype)
    count, largest = 0, 0.0
    with np.errstate(all="ignore"):
        for part in chunks(old.size):
            is_changed = ~equal_elements(old[part], new[part], form is not None)
            before, after = as_double(old[part][is_changed]), as_double(new[part][is_changed])
            distance = np.abs(after - before) / form.ulp(np.abs(before)) if form else np.maximum(abs(after - before), 1)
            count += len(distance)
            largest = max(largest, float(np.where(np.isnan(distance), np.inf, distance).max(initial=0.0)))
    return count, largest


def _describe_structural_change(old: Golden, new: Golden) -> str:
    """Return a phrase that says how two structures differ: in the results, or else in the inputs or their use."""

    def summary(golden: Golden) -> str:
        """Describe the exception, or each tensor's dtype and shape, the aliased buffers, and other results."""
        if golden.meta.raised:
            return f"raises {golden.meta.raised.type}"
        tensors = [f"{tensor.name} {tensor.dtype}{list(tensor.shape)}" for tensor in golden.meta.tensors]
        aliases = [f"{value.name} aliases {value.alias}" for value in golden.meta.returned if value.alias]
        others = [f"{value.name} is {value.kind}" for value in golden.meta.returned if value.kind != "tensor"]
        if raw := golden.meta.raw:
            others += [f"{name} {dtype}{list(raw.shapes[name])} before compare" for name, dtype in raw.dtypes.items()]
        return ", ".join(tensors + aliases + others)

    if summary(old) == summary(new):
        if old.meta.random_parameters() != new.meta.random_parameters():
            return "the distribution of the random results changed, or what the call does with its draws"
        if [state.digest for state in old.meta.inputs] == [state.digest for state in new.meta.inputs]:
            return "the call writes or returns other inputs than before"
        return "the inputs differ, though the case is the same"
    return f"was {summary(old)}; now {summary(new)}"
