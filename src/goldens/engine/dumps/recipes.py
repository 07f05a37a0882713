"""Making a recipe for a tensor from its statistics, for a dump that has no values.

A recipe says how to generate values. These keep the tensor's range exactly, so that a variance stays positive and an
index stays valid. Where the statistics allow, they also keep its mean and its standard deviation.
"""

import math

from goldens.arrays import dtypes
from goldens.engine.dumps.reading import Node
from goldens.errors import Unrecordable
from goldens.model.values import CaseDict

_IGNORED_TARGET = -100  # the default ``ignore_index`` of the losses
_NORMAL_CUT_OFF = 4.3  # in standard deviations; see arrays/recipes.py


def recipe_for(node: Node, dtype: str) -> CaseDict:
    """Return the fields that give the values of the tensor ``node``, whose dtype has the standard name ``dtype``.

    Raises ``Unrecordable`` if the dump does not have the tensor's range.
    """
    low, high, count = node.get("Min"), node.get("Max"), math.prod(node["shape"])
    if not isinstance(low, (int, float)) or not isinstance(high, (int, float)):
        raise Unrecordable("no saved values", "the dump has neither the values nor the range of one of its tensors")
    if "complex" in dtype:  # the statistics are those of the absolute values
        low, high = -high / math.sqrt(2), high / math.sqrt(2)
    if low == high or count == 1:
        return {"constant": high}
    if dtype == "bool":  # mostly true, so that a mask seldom hides a whole row
        return {"choice": [True, True, True, False]}
    if not dtypes.is_inexact(dtype):
        start = 0 if low == _IGNORED_TARGET and high >= 0 else int(low)
        return {"integers": [start, min(int(high) + 1, 2**63 - 1024)], "put": [[0, high], [-1, low]]}
    if math.isnan(low) or math.isnan(high):  # one NaN hides the range
        return {"uniform": [0, 1], "put": [[-1, math.nan]]}
    if low <= (-65504 if dtype == "float16" else -1e30):  # an additive mask, or scores with such a mask
        return {"choice": [high, high, high, low]}
    if math.isinf(high):
        return {"uniform": [low, max(low, 0) + 1], "put": [[-1, high]]}
    return _spread(node, low, high, count) | {"put": [[0, high], [-1, low]]}


def _spread(node: Node, low: float, high: float, count: int) -> CaseDict:
    """Return a normal or uniform recipe between ``low`` and ``high``, near the mean and the deviation of ``node``."""
    mean, norm = node.get("Mean"), node.get("Norm")
    if isinstance(mean, float) and isinstance(norm, float) and low < mean < high:
        deviation = math.sqrt(max(norm * norm / count - mean * mean, 0))
        if 0 < deviation * _NORMAL_CUT_OFF <= min(mean - low, high - mean):
            return {"normal": [mean, deviation]}
        if 0 < deviation < math.inf:
            reach = math.sqrt(3) * deviation
            return {"uniform": [max(low, mean - reach), min(high, mean + reach)]}
    return {"uniform": [low, high]}
