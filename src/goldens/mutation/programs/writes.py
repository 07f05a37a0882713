"""Steps that write a tensor in place. Each returns the tensor that it wrote.

A compiler first turns each write into a copy, and later removes the copies that it believes are not needed. That goes
wrong most easily when the new values come from other elements of the same tensor.
"""

from goldens.mutation.programs.arithmetic import mask_for, partner
from goldens.mutation.programs.builder import Builder, Value, require
from goldens.mutation.programs.indexing import SCATTER_OPS, positions, scatter_arguments
from goldens.mutation.programs.moves import MIRRORS, random_slice, subscript
from goldens.mutation.programs.steps import Steps

WRITES = Steps()


def _new_values(builder: Builder, x: Value) -> Value:
    """Return a tensor that broadcasts to ``x``. Most are made from other elements of ``x``."""
    if builder.chance(0.3):
        return partner(builder, x, "" if builder.chance(0.8) else builder.pick(*builder.dtypes))
    if builder.chance(0.2):
        return builder.call(builder.pick("torch.amax", "torch.sum"), x, [builder.axis(x)], True)
    return MIRRORS.apply(builder, x)


@WRITES.add("Tensor.copy_ Tensor.copy_ Tensor.add_ Tensor.sub_ Tensor.mul_", weight=5)
def _update(builder: Builder, op: str, x: Value) -> Value:
    builder.write(op, x, _new_values(builder, x))
    return x


@WRITES.add("Tensor.fill_ Tensor.add_ Tensor.mul_ Tensor.clamp_min_", weight=3)
def _update_with_literal(builder: Builder, op: str, x: Value) -> Value:
    builder.write(op, x, builder.number(x.dtype))
    return x


@WRITES.add("Tensor.zero_ Tensor.neg_ Tensor.abs_ Tensor.relu_ Tensor.tril_")
def _update_alone(builder: Builder, op: str, x: Value) -> Value:
    builder.write(op, x)
    return x


@WRITES.add("Tensor.cumsum_")
def _scan(builder: Builder, op: str, x: Value) -> Value:
    builder.write(op, x, builder.axis(x))
    return x


@WRITES.add("Tensor.masked_fill_")
def _masked_fill(builder: Builder, op: str, x: Value) -> Value:
    builder.write(op, x, mask_for(builder, x), builder.number(x.dtype))
    return x


@WRITES.add(" ".join(f"Tensor.{name}_" for name in SCATTER_OPS.split()), weight=5)
def _scatter(builder: Builder, op: str, x: Value) -> Value:
    arguments, keywords = scatter_arguments(builder, op, x)
    builder.write(op, x, *arguments, **keywords)
    return x


@WRITES.add("Tensor.__setitem__", weight=2)
def _assign(builder: Builder, op: str, x: Value) -> Value:
    axis = builder.axis(x)
    size = x.shape[axis]
    if builder.chance(0.2):
        where: tuple[object, ...] = (mask_for(builder, x),)
    elif builder.chance(0.5):
        where = subscript(x, axis, positions(builder, size, may_repeat=False, may_be_negative=True))
    else:
        where = subscript(x, axis, random_slice(builder, size))
    builder.write(op, x, where, builder.number(x.dtype))
    return x


@WRITES.add("Tensor.copy_ Tensor.add_", weight=2)
def _shift(builder: Builder, op: str, x: Value) -> Value:
    """Update one part of ``x`` from another part, which may overlap it."""
    axis = builder.axis(x)
    require(x.shape[axis] > 1)
    length = builder.pick(x.shape[axis] - 1, builder.random.randrange(1, x.shape[axis]))
    starts = builder.random.sample(range(x.shape[axis] - length + 1), 2)
    source, target = (builder.call("torch.narrow", x, axis, start, length) for start in starts)
    builder.write(op, target, source)
    return x


@WRITES.add("_foreach_add_ _foreach_mul_ _foreach_sub_ _foreach_copy_", weight=2)
def _update_list(builder: Builder, op: str, x: Value) -> Value:
    if builder.chance(0.5):
        builder.write(op, [x], [MIRRORS.apply(builder, x)])
    else:
        other = builder.input(x.shape, x.dtype)
        builder.write(op, [x, other], [other, x])
    return x


@WRITES.add("Tensor.copy_")
def _save_and_replace(builder: Builder, op: str, x: Value) -> Value:
    """Copy ``x`` into another argument and then overwrite ``x``, or swap the two. The order of the copies matters."""
    other = builder.input(x.shape, x.dtype)
    replacement = builder.call(builder.pick("torch.clone", "torch.neg"), other)
    builder.write(op, other, x)
    builder.write(op, x, replacement)
    return x
