"""Equality, with the sign of zero. Any NaN matches any other."""

from collections.abc import Mapping

import numpy as np

from .base import Array, Expected, Finding, Leniency, as_scores, chunks, is_inexact, sides, widen


def same(left: Array, right: Array, inexact: bool, any_zero: bool = False) -> Array:
    if not inexact:
        if left.dtype.kind == "b":  # by byte: unwritten memory must not pass as True
            return left.view(np.uint8) == right.view(np.uint8)
        return left == right
    left, right = widen(left), widen(right)
    if left.dtype.kind == "c":
        return same(left.real, right.real, True, any_zero) & same(left.imag, right.imag, True, any_zero)
    equal = left == right
    if not any_zero:
        equal &= np.signbit(left) == np.signbit(right)
    return equal | (np.isnan(left) & np.isnan(right))


def judge_exact(expected: Expected, found: Mapping[str, Array], leniency: Leniency) -> Finding:
    wanted, got = expected.values.reshape(-1), found[expected.name].reshape(-1)
    inexact, any_zero = is_inexact(expected.dtype), expected.params.get("any_zero", False)
    scores = np.zeros(wanted.size, np.float32)
    for part in chunks(wanted.size):
        right = same(wanted[part], got[part], inexact, any_zero)
        if open_choice := sides(expected, part):
            low, high, between = open_choice
            right |= same(low, got[part], inexact, any_zero) | same(high, got[part], inexact, any_zero)
            right |= between & (low <= got[part]) & (got[part] <= high)
        if not right.all():
            scores[part] = as_scores(~right)
    return Finding(scores)
