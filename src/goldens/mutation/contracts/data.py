"""New values for a tensor whose contract gives only its shape. They stay like the values that it has in the case.

Other values could make the call invalid: a scale must not be zero, and a reference may read a NaN that a kernel skips.
"""

from functools import lru_cache

import numpy as np

from goldens.arrays import dtypes
from goldens.arrays.content import Array
from goldens.mutation.operand import Operand, Recipe, widened
from goldens.mutation.roles import value_range_of

_QUANTILES = 32
_MAX_NORMAL_MAGNITUDE = 1e4  # the tails of a wider normal distribution could overflow float16
_SLACK = 2**-7  # a cast to another dtype may round a value past the end of the range


@lru_cache(maxsize=256)
def recipe_like(original: Operand) -> Recipe:
    """Return a recipe for values like those of ``original``, at any shape.

    Floats of both signs get a normal distribution with the same mean and deviation. Other floats and integers are
    uniform in the same range. Few different values, or unusual ones, are chosen from the tensor's own quantiles.
    """
    values = np.sort(widened(original.values("")), axis=None)
    if not values.size:
        return original.recipe
    is_float = dtypes.is_inexact(original.dtype)
    is_unusual = values.dtype.kind == "c" or not np.isfinite(values).all() or "float8" in original.dtype
    if is_unusual or np.count_nonzero(values[1:] != values[:-1]) < min(_QUANTILES // 2, values.size // 2):
        picks = np.linspace(0, values.size - 1, min(_QUANTILES, values.size)).astype(int)
        return Recipe("choice", tuple(values[picks].tolist()))
    low, high = values[0].item(), values[-1].item()
    if not is_float:
        return Recipe("integers", (low, high + 1))
    if low < 0 < high and high - low < _MAX_NORMAL_MAGNITUDE:
        return Recipe("normal", tuple(float(f"{moment:.2g}") for moment in (values.mean(), values.std())))
    return Recipe("uniform", (low, high))


def is_like(operand: Operand, original: Operand) -> bool:
    """Return whether ``operand`` has the recipe of ``recipe_like``, or else only values in the original's range."""
    if operand.fill is original.fill or operand.fill is recipe_like(original):
        return True
    allowed, found = _range_of(original), _range_of(operand)
    if not is_finite(operand) and is_finite(original):
        return False
    if not (allowed and found):
        return not found
    low, high = allowed
    return low - abs(low) * _SLACK <= found[0] and found[1] <= high + abs(high) * _SLACK


def is_finite(operand: Operand) -> bool:
    """Return whether ``operand`` can hold no NaN and no infinity."""
    return bool(np.isfinite(_possible_values(operand)).all())


def _range_of(operand: Operand) -> tuple[float, float] | None:
    return value_range_of(_possible_values(operand))


def _possible_values(operand: Operand) -> Array:
    """Return the literal values of ``operand``, or numbers that span what its recipe can give."""
    if isinstance(operand.fill, np.ndarray):
        return widened(operand.fill)
    recipe = operand.recipe
    numbers = list(recipe.parameters)
    if recipe.kind == "normal":
        numbers = [numbers[0] - 5 * numbers[1], numbers[0] + 5 * numbers[1]]
    elif recipe.kind == "integers":
        numbers[1] -= 1
    return np.array([*numbers, *(value for _, value in recipe.planted)], np.complex128)
