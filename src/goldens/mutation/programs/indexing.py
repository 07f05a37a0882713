"""Steps that read or replace elements by index, and write nothing in place.

- ``GATHERS`` read elements by index.
- ``SCATTERS`` give a copy of ``x`` with some elements replaced. A compiler tries to do that in the memory of ``x``.

writes.py has the in-place forms, and shares the functions that make their arguments.
"""

from typing import Any

import numpy as np

from goldens.model.ops import short_name
from goldens.mutation.programs.builder import DEVICE, Builder, Value, require
from goldens.mutation.programs.moves import random_slice, resized, subscript, two_axes
from goldens.mutation.programs.steps import Steps

GATHERS, SCATTERS = Steps(), Steps()
# The ops for which ``scatter_arguments`` makes arguments.
SCATTER_OPS = "index_put index_put index_add index_copy index_fill scatter scatter_add scatter_reduce"


def positions(builder: Builder, size: int, may_repeat: bool, may_be_negative: bool) -> Value:
    """Return a vector of indices into an axis of this ``size``: an argument, or a range that the program computes."""
    if builder.chance(0.55):
        count = builder.random.randint(1, min(size, 20))
        chosen = builder.random.choices(range(size), k=count + 1) if may_repeat else []
        chosen = chosen or builder.random.sample(range(size), count)
        return builder.literal([index - size * (may_be_negative and builder.chance(0.4)) for index in chosen], "int64")
    bounds = [(0, size, 1), (size - 1, -1, -1), (0, size, 2), *[(-size, 0, 1), (-1, -size - 1, -2)] * may_be_negative]
    if not may_repeat or builder.chance(0.3):
        return builder.call("torch.arange", *builder.pick(*bounds), device=DEVICE)
    start, step = builder.pick(-size, -3, 0, 2), builder.pick(1, 2, 3, -1)
    wide = builder.call("torch.arange", start, start + step * (size + 2), step, device=DEVICE)
    if builder.chance(0.3):
        wide = builder.call("torch.div", wide, builder.pick(2, 3, -2), rounding_mode=builder.pick("floor", "trunc"))
    if builder.chance(0.3):
        return builder.call("torch.clamp", wide, -size * may_be_negative, size - 1)
    return builder.call(builder.pick("torch.remainder", *["torch.fmod"] * may_be_negative), wide, size)


def _index_tensor(builder: Builder, x: Value, axis: int, may_repeat: bool) -> Value:
    """Add an argument with the rank of ``x`` that holds indices into ``axis``, as ``gather`` and ``scatter`` take."""
    size = x.shape[axis]
    count = builder.pick(1, size, builder.random.randint(1, size))
    others = [length for other, length in enumerate(x.shape) if other != axis % x.rank]
    draw = builder.random.choices if may_repeat else builder.random.sample
    rows = [draw(range(size), k=count) for _ in range(x.numel // size)]
    return builder.literal(np.moveaxis(np.reshape(rows, [*others, count]), -1, axis).copy(), "int64")


def scatter_arguments(builder: Builder, op: str, x: Value) -> tuple[list[Any], dict[str, Any]]:
    """Return the arguments after ``x``, and the keyword arguments, for an op of ``SCATTER_OPS`` or its in-place form.

    An index repeats only if the op accumulates, and not in half precision, where the order would matter too much.
    """
    name, axis = short_name(op).rstrip("_"), builder.axis(x)
    accumulates = name.endswith(("add", "reduce")) or (name == "index_put" and builder.chance(0.3))
    may_repeat = accumulates and x.dtype not in ("float16", "bfloat16")
    if name.startswith("scatter"):
        index = _index_tensor(builder, x, axis, may_repeat)
        if name == "scatter" and builder.chance(0.4):
            return [axis, index, builder.number(x.dtype)], {}
        arguments = [axis, index, builder.input(index.shape, x.dtype)]
        if name == "scatter_reduce":
            return [*arguments, builder.pick("sum", "amax", "amin", "mean")], {"include_self": builder.chance(0.5)}
        return arguments, {}
    axis = 0 if name == "index_put" else axis
    index = positions(builder, x.shape[axis], may_repeat, may_be_negative=name in ("index_put", "index_fill"))
    if name == "index_fill":
        return [axis, index, builder.number(x.dtype)], {}
    shape = resized(x, axis, index.numel)
    source = _source(builder, x, shape)
    return ([[index], source], {"accumulate": accumulates}) if name == "index_put" else ([axis, index, source], {})


def _source(builder: Builder, x: Value, shape: list[int]) -> Value:
    """Return values of this ``shape`` to put into ``x``: a new argument, or a part of ``x`` itself."""
    differing = [axis for axis in range(x.rank) if shape[axis] != x.shape[axis]]
    if builder.chance(0.6) or any(shape[axis] > x.shape[axis] for axis in differing):
        return builder.input(shape, x.dtype)
    for axis in differing:
        x = builder.call("torch.narrow", x, axis, builder.random.randint(0, x.shape[axis] - shape[axis]), shape[axis])
    return x if differing else builder.call("torch.flip", x, [builder.axis(x)])


@GATHERS.add("index_select")
def _index_select(builder: Builder, op: str, x: Value) -> Value:
    axis = builder.axis(x)
    return builder.call(op, x, axis, positions(builder, x.shape[axis], may_repeat=True, may_be_negative=False))


@GATHERS.add("Tensor.__getitem__", weight=2)
def _subscript(builder: Builder, op: str, x: Value) -> Value:
    axis = builder.axis(x)
    items = list(subscript(x, axis, positions(builder, x.shape[axis], may_repeat=True, may_be_negative=True)))
    if len(items) > 1 and builder.chance(0.4):  # a second index, which broadcasts with the first
        items[0] = builder.literal([[builder.random.randrange(-x.shape[0], x.shape[0])] for _ in range(2)], "int64")
    return builder.call(op, x, tuple(items))


@GATHERS.add("gather")
def _gather(builder: Builder, op: str, x: Value) -> Value:
    axis = builder.axis(x)
    if builder.chance(0.3):
        return builder.call(op, x, axis, builder.call("torch.argmax", x, axis, True))
    return builder.call(op, x, axis, _index_tensor(builder, x, axis, may_repeat=True))


@GATHERS.add("take")
def _take(builder: Builder, op: str, x: Value) -> Value:
    return builder.call(op, x, positions(builder, x.numel, may_repeat=True, may_be_negative=True))


@SCATTERS.add(SCATTER_OPS, weight=3)
def _scatter(builder: Builder, op: str, x: Value) -> Value:
    arguments, keywords = scatter_arguments(builder, op, x)
    return builder.call(op, x, *arguments, **keywords)


@SCATTERS.add("slice_scatter")
def _slice_scatter(builder: Builder, op: str, x: Value) -> Value:
    axis = builder.axis(x)
    part = random_slice(builder, x.shape[axis])
    source = _source(builder, x, resized(x, axis, len(range(x.shape[axis])[part])))
    return builder.call(op, x, source, axis, part.start, part.stop, part.step or 1)


@SCATTERS.add("select_scatter")
def _select_scatter(builder: Builder, op: str, x: Value) -> Value:
    axis = builder.axis(x) % x.rank
    source = builder.input(x.shape[:axis] + x.shape[axis + 1 :], x.dtype)
    return builder.call(op, x, source, axis, builder.random.randrange(-x.shape[axis], x.shape[axis]))


@SCATTERS.add("diagonal_scatter")
def _diagonal_scatter(builder: Builder, op: str, x: Value) -> Value:
    require(x.rank > 1)
    where = builder.pick(0, 1, -1), *two_axes(builder, x)
    return builder.call(op, x, builder.call("torch.neg", builder.call("torch.diagonal", x, *where)), *where)
