"""Making the values of an argument whose rule in a contract has ``integers``: tables, lengths, offsets and counts.

A *pattern* proposes values, such as "all highest". ``fitted`` then moves any values as little as it can to meet the
rule. A *row* is the last axis. For a cumulative rule, the *steps* are the values whose running totals are passed.
"""

import math
from collections.abc import Iterable
from itertools import count
from random import Random

import numpy as np

from goldens.arrays import recipes
from goldens.arrays.content import Array
from goldens.model.contract import ArgumentRule
from goldens.model.expressions import Sizes, names_in, value_of
from goldens.mutation.layout import Shape

RANDOM, LOWEST, PADDED = "anywhere", "all lowest", "some padding"
_TILES = (16, 64, 128)  # the sizes of a tile, whose multiples are tried if the rule's bounds name no smaller size


def without_totals(rule: ArgumentRule, values: Array) -> Array:
    """Return the int64 values that the rule's range applies to: ``values``, or their steps if it is cumulative."""
    values = values.astype(np.int64)
    return np.diff(values, prepend=0)[..., int(rule.leading_zero) :] if rule.cumulative else values


def steps_shape(rule: ArgumentRule, shape: Shape) -> Shape:
    """Return the shape of ``without_totals`` for an argument of ``shape``."""
    return (*shape[:-1], shape[-1] - 1) if rule.leading_zero else shape


def can_fill(rule: ArgumentRule, shape: Shape, sizes: Sizes) -> bool:
    """Return whether any values of this ``shape`` meet ``rule`` at these ``sizes``."""
    shape, allowed = steps_shape(rule, shape), rule.range_at(sizes)
    row = shape[-1] if shape else 1
    needed = row if rule.distinct == "rows" else math.prod(shape) if rule.distinct else 1
    if row < 0 or allowed.stop - allowed.start < needed:
        return False
    return rule.sum is None or row * allowed.start <= value_of(rule.sum, sizes) <= row * (allowed.stop - 1)


def patterns_for(rule: ArgumentRule) -> list[str]:
    """Return the patterns that ``drawn`` has for ``rule``, other than ``RANDOM``."""
    if rule.sum is not None:
        return ["even", "all in one", "half lowest", "near multiples"]
    shared = [LOWEST, "all highest", *[PADDED] * (rule.padding is not None)]
    return shared if rule.distinct else [*shared, "both ends", "near multiples", "all the same"]


def drawn(rule: ArgumentRule, shape: Shape, sizes: Sizes, pattern: str, random: Random) -> Array:
    """Return int64 values of ``shape`` in this ``pattern`` that meet ``rule``. ``can_fill`` must be true."""
    shape, allowed = steps_shape(rule, shape), rule.range_at(sizes)
    low, high = allowed.start, allowed.stop - 1

    def anywhere(start: int, stop: int) -> Array:
        key = str(random.random())
        return recipes.generate("integers", (start, stop), math.prod(shape), "int64", key).reshape(shape)

    values = anywhere(low, high + 1)
    if rule.sum is not None and values.size:
        values = low + _shares(value_of(rule.sum, sizes) - low * shape[-1], anywhere(1, 1000), pattern)
    if pattern == "near multiples":  # of a block's size, where a kernel's last block is full, or has one element
        named = [sizes[name] for name in names_in(*rule.bounds) if 1 < sizes[name] < high]
        unit = random.choice(named or [tile for tile in _TILES if tile < high] or [2])
        values = ((values + unit // 2) // unit * unit + anywhere(-1, 2)).clip(low, high)
    elif pattern == "both ends":
        values = np.where(anywhere(0, 2), low, high)
    elif pattern in (LOWEST, "all highest", "all the same"):
        values = np.full(shape, {LOWEST: low, "all highest": high}.get(pattern, random.randint(low, high)))
    elif pattern == PADDED:
        values = np.where(anywhere(0, 3), values, rule.padding or 0)
    return fitted(rule, np.asarray(values), sizes)


def _shares(total: int, weights: Array, pattern: str) -> Array:
    """Return rows that each add up to about ``total``, shared out by the random ``weights`` as ``pattern`` says."""
    if pattern == "even":
        weights = np.ones_like(weights)
    elif pattern == "all in one":
        weights = weights == weights.max(-1, keepdims=True)
    elif pattern == "half lowest":
        weights = weights * (weights >= np.median(weights, -1, keepdims=True))
    return np.asarray(total * weights // weights.sum(-1, keepdims=True))


def fitted(rule: ArgumentRule, steps: Array, sizes: Sizes, wrap: bool = False) -> Array:
    """Return int64 values for the argument that meet ``rule``, and are near ``steps``. ``can_fill`` must be true.

    ``steps`` is in the form of ``without_totals``. A value outside the range moves to the nearest end. With ``wrap``,
    it wraps around instead, which keeps its remainder by the size of a block.
    """
    allowed = rule.range_at(sizes)
    low, high = allowed.start, allowed.stop - 1
    values = np.array(low + (steps - low) % (high - low + 1) if wrap else steps.clip(low, high))
    if rule.padding is not None:
        values[steps == rule.padding] = rule.padding
    if values.size and (rule.distinct or rule.sum is not None):
        rows = values.reshape(-1, values.size if rule.distinct is True else values.shape[-1]).tolist()
        if rule.sum is None:
            rows = [_made_distinct(row, allowed, rule.padding) for row in rows]
        else:
            rows = [_with_sum(row, allowed, value_of(rule.sum, sizes)) for row in rows]
        values = np.array(rows, np.int64).reshape(values.shape)
    if rule.sorted:
        values = np.sort(values)
    if rule.leading_zero:
        values = np.concatenate([np.zeros((*values.shape[:-1], 1), np.int64), values], -1)
    return values.cumsum(-1) if rule.cumulative else values


def _made_distinct(row: list[int], allowed: range, padding: int | None) -> list[int]:
    """Return ``row`` with each repeated value replaced by an unused one, from the end that the first is nearer to."""
    present, seen = set(row), set()
    is_high = row[0] - allowed.start > allowed.stop - 1 - row[0]
    candidates: Iterable[int] = count(allowed.stop - 1, -1) if is_high else count(allowed.start)
    unused = (value for value in candidates if value not in present)
    result = []
    for value in row:
        result.append(next(unused) if value in seen and value != padding else value)
        seen.add(value)
    return result


def _with_sum(row: list[int], allowed: range, total: int) -> list[int]:
    """Return ``row`` changed within ``allowed`` to add up to ``total``. The largest values change first."""
    lacking = total - sum(row)
    for index in sorted(range(len(row)), key=lambda index: -row[index]):
        moved = min(max(row[index] + lacking, allowed.start), allowed.stop - 1)
        lacking, row[index] = lacking - (moved - row[index]), moved
    return row
