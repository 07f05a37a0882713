"""Whether two goldens of one case hold a device to about the same standard."""

import numpy as np

from goldens.compare.call import Golden
from goldens.compare.rules import Expected
from goldens.compare.rules.budget import allowance, centre_of


def is_as_strict(old: Golden, new: Golden) -> bool:
    """A function can be rewritten to give the same result by steps that round far more, or far less."""
    if old.meta.memory_faults != new.meta.memory_faults:
        return False
    return all(_alike(old.expected(a), new.expected(b)) for a, b in zip(old.meta.tensors, new.meta.tensors))


def _alike(old: Expected, new: Expected) -> bool:
    if ("low" in old.facts) != ("low" in new.facts):
        return False
    if not {old.rule, new.rule} <= {"sum", "calibrated"}:
        return (old.rule, old.params, old.facts.keys()) == (new.rule, new.params, new.facts.keys())
    everything = slice(None)
    with np.errstate(all="ignore"):
        before, now = (np.add(*allowance(it, centre_of(it, everything), everything, frozenset())) for it in (old, new))
        low, high = np.quantile(before / now, [0.1, 0.9])
    return bool(low >= 1 / 8 and high <= 2)
