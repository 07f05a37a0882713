"""Reading a call that has a contract, and rebuilding it at other sizes or with other integers.

A *place* is the path to a value in the call's arguments, and a *position* is the same path as text.
"""

from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from goldens.arrays.content import Array
from goldens.model.contract import ArgumentRule
from goldens.model.expressions import Sizes, value_of
from goldens.mutation.contracts import check, data, integers
from goldens.mutation.layout import Layout, Shape
from goldens.mutation.mutable_call import MutableCall, Place, is_sequence, position_of
from goldens.mutation.operand import Operand


def ruled_arguments(call: MutableCall) -> Iterator[tuple[Place, ArgumentRule, Any]]:
    """Yield the place, the rule and the present value of each argument that the call's contract names."""
    assert call.contract
    paths = [(key,) for key in call.arguments] + [leaf[:end] for leaf in call.leaves for end in range(2, len(leaf) + 1)]
    places = {position_of(place): place for place in paths}
    for rule in call.contract.takes:
        yield places[rule.position], rule, call.value_at(places[rule.position])


def shape_of(argument: Any) -> Shape:
    """Return the shape of a tensor or of a list of integers. Any other argument has no axis."""
    return argument.shape if isinstance(argument, Operand) else (len(argument),) if is_sequence(argument) else ()


def integers_of(argument: Any) -> Array:
    """Return the values of an integer tensor, an integer, or a list of integers."""
    return argument.values("") if isinstance(argument, Operand) else np.array(argument, np.int64)


def sizes_of(call: MutableCall) -> dict[str, int]:
    """Return the size of each name of the call's contract. Raise ``GoldensError`` if the call does not meet it."""
    assert call.contract
    arguments = {
        rule.position: check.Argument(shape_of(value), integers_of(value) if rule.integers or rule.equals else None)
        for _, rule, value in ruled_arguments(call)
    }
    return check.sizes_in(call.contract, arguments)


def may_overlap(layout: Layout) -> bool:
    """Return whether elements may share memory in ``layout``, so that they cannot hold any values that are wanted."""
    return bool(layout.expanded) or min(layout.gaps, default=0) < 0


def with_integers(argument: Any, values: Array) -> Any:
    """Return the tensor, integer or list ``argument`` with the shape and the elements of ``values``."""
    if not isinstance(argument, Operand):
        return type(argument)(values.tolist())
    layout = Layout.plain(values.ndim) if may_overlap(argument.layout) else argument.layout
    fill = np.asarray(values).astype(argument.dtype)
    return replace(argument, shape=values.shape, layout=layout, fill=fill, structure="", same_as="", shares_with="")


def redrawn(call: MutableCall, sizes: Sizes, random: Random) -> MutableCall:
    """Return ``call`` at these ``sizes``, with new random values in the arguments that its contract names."""
    assert call.original
    changes: dict[Place, Any] = {}
    for place, rule, old in ruled_arguments(call):
        shape = rule.shape_at(sizes, shape_of(old))
        if rule.equals:
            changes[place] = value_of(rule.equals, sizes)
        elif rule.integers:
            changes[place] = with_integers(old, integers.drawn(rule, shape, sizes, integers.RANDOM, random))
        elif isinstance(old, Operand) and rule.shape is not None:
            fill = None if "values" in rule.vary else data.recipe_like(call.original.operands[place])
            changes[place] = replace(old, shape=shape, fill=fill, same_as="", shares_with="")
    return call.with_changes(changes)


def cut(call: MutableCall, sizes: Sizes, from_end: bool, wrap: bool) -> MutableCall:
    """Return ``call`` at these ``sizes``, with as many of its present values as fit.

    A shorter axis keeps its first elements, or with ``from_end`` its last. ``wrap`` is as for ``integers.fitted``.
    """

    def kept(old: int, new: int) -> Array:
        return (np.arange(new) + (old - new) * from_end) % max(old, 1)

    changes: dict[Place, Any] = {}
    for place, rule, old in ruled_arguments(call):
        shape = rule.shape_at(sizes, shape_of(old))
        if rule.equals:
            changes[place] = value_of(rule.equals, sizes)
        elif rule.integers:
            steps, shape = integers.without_totals(rule, integers_of(old)), integers.steps_shape(rule, shape)
            for axis, size in enumerate(shape):
                steps = steps.take(kept(steps.shape[axis], size), axis) if steps.size else np.zeros(shape, np.int64)
            changes[place] = with_integers(old, integers.fitted(rule, steps, sizes, wrap))
        elif isinstance(old, Operand) and shape != old.shape:
            changes[place] = replace(old, same_as="", shares_with="")
            for axis, size in enumerate(shape):
                changes[place] = changes[place].resized(axis, size, kept(old.shape[axis], size))
    return call.with_changes(changes)
