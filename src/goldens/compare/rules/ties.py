"""Results that depend on which of several equal keys an op picks: sort, topk, median and their kin."""

from collections.abc import Mapping

import numpy as np

from .base import Array, Expected, Finding, Leniency, as_scores, is_inexact, widen
from .exact import judge_exact, same


def judge_ties(expected: Expected, found: Mapping[str, Array], leniency: Leniency) -> Finding:
    if expected.param("promised") and "any_tie" not in leniency.profiles:
        return judge_exact(expected, found, leniency)
    if expected.param("role") == "values":
        return _judge_values(expected, found)
    return _judge_indices(expected, found[expected.name])


def _along_axis(expected: Expected, values: Array) -> Array:
    """With the reduced axis put back."""
    return values.reshape(expected.param("shape"))


def _pick(expected: Expected, indices: Array) -> tuple[Array, Array]:
    """The keys that indices point at, and which indices point outside the axis."""
    keys, axis = expected.fact("keys"), expected.param("axis")
    outside = (indices < 0) | (indices >= keys.shape[axis])
    picked = np.take_along_axis(keys, np.where(outside, 0, indices), axis)
    return widen(picked) if is_inexact(keys.dtype.name) else picked, outside


def _differ(expected: Expected, wanted: Array, got: Array) -> Array:
    if expected.param("unordered"):
        wanted, got = np.sort(wanted, expected.param("axis")), np.sort(got, expected.param("axis"))
    return ~same(wanted, got, wanted.dtype.kind == "f", any_zero=True)


def _too_far(expected: Expected, *picks: tuple[Array, Array]) -> Array:
    """For keys that were computed, each of which rounding may have moved by its slack."""
    axis, sides = expected.param("axis"), []
    for keys, indices in picks:
        slack = widen(np.take_along_axis(expected.fact("slack"), indices, axis))
        order = np.argsort(keys, axis)
        sides.append(
            [np.take_along_axis(it, order, axis) if expected.param("unordered") else it for it in (keys, slack)]
        )
    (wanted, its_slack), (got, other_slack) = sides
    return ~(same(wanted, got, inexact=True, any_zero=True) | (np.abs(got - wanted) <= its_slack + other_slack))


def _judge_indices(expected: Expected, found: Array) -> Finding:
    indices, axis = _along_axis(expected, found), expected.param("axis")
    got, outside = _pick(expected, indices)
    recorded = _along_axis(expected, expected.values)
    wanted = _pick(expected, recorded)[0]
    if "slack" in expected.facts:
        wrong = outside | _too_far(expected, (wanted, recorded), (got, np.where(outside, 0, indices)))
    else:
        wrong = outside | _differ(expected, wanted, got)
    if expected.param("scan"):
        steps = np.arange(indices.shape[axis]).reshape(-1, *[1] * (indices.ndim - axis - 1))
        wrong |= indices > steps
    else:
        order = np.argsort(indices, axis, kind="stable")
        repeated = np.zeros(indices.shape, bool)
        later = np.delete(order, 0, axis)
        np.put_along_axis(repeated, later, np.diff(np.take_along_axis(indices, order, axis), axis=axis) == 0, axis)
        wrong |= repeated
    return Finding(as_scores(wrong), lambda index: "any index of an equal key, each once")


def _judge_values(expected: Expected, found: Mapping[str, Array]) -> Finding:
    inexact = is_inexact(expected.dtype)
    wanted, got = (_along_axis(expected, values) for values in (expected.values, found[expected.name]))
    if inexact:
        wanted, got = widen(wanted), widen(got)
    wrong = _differ(expected, wanted, got)
    problem = ""
    if not wrong.any() and (partner := expected.params.get("indices")):
        picked, outside = _pick(expected, _along_axis(expected, found[partner]))
        wrong = ~outside & ~same(picked, got, inexact, any_zero=True)
        problem = f"are not the keys that {partner} points at"
    return Finding(as_scores(wrong), problem=problem)
