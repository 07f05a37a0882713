"""Steps that move elements and compute nothing. A compiler turns a chain of them into one index formula.

- ``VIEWS`` give a view that can be written. ``TRANSPOSES`` are those that only reorder the axes.
- ``MIRRORS`` keep the shape, and put the elements in other places.
- ``COPIES`` keep the shape and the values, so a compiler may remove them.
- ``MOVES`` has the views, the mirrors, and steps that repeat, pad and join.
"""

from goldens.mutation.programs.builder import Builder, Value, as_dtype, require
from goldens.mutation.programs.steps import Steps

VIEWS, TRANSPOSES, MIRRORS, COPIES, _RESHAPES = Steps(), Steps(), Steps(), Steps(), Steps()


def subscript(x: Value, axis: int, item: object) -> tuple[object, ...]:
    """Return the subscript that applies ``item`` to one ``axis`` of ``x``, as in ``x[:, item]``."""
    return (*[slice(None)] * (axis % x.rank), item)


def resized(x: Value, axis: int, size: int) -> list[int]:
    """Return the shape of ``x`` with this ``size`` on one ``axis``."""
    return [size if other == axis % x.rank else old_size for other, old_size in enumerate(x.shape)]


def two_axes(builder: Builder, x: Value) -> list[int]:
    """Return two different axes of ``x``."""
    require(x.rank > 1)
    return builder.random.sample(range(x.rank), 2)


def some_axes(builder: Builder, x: Value) -> list[int]:
    """Return a list of one or two axes of ``x``."""
    return two_axes(builder, x) if x.rank > 1 and builder.chance(0.3) else [builder.axis(x)]


def random_slice(builder: Builder, size: int) -> slice:
    """Return a slice that takes at least one of ``size`` elements. Its bounds may be negative, or past the end."""
    start = builder.pick(0, 1, builder.random.randrange(size)) % size
    stop = builder.random.randint(start + 1, size)
    stop = builder.pick(None, stop, stop - size or size + 2)
    return slice(builder.pick(start, start, start - size), stop, builder.pick(None, None, 2, 3))


@VIEWS.add("transpose", weight=2)
@TRANSPOSES.add("transpose")
def _transpose(builder: Builder, op: str, x: Value) -> Value:
    return builder.call(op, x, *two_axes(builder, x))


@VIEWS.add("permute")
@TRANSPOSES.add("permute")
def _permute(builder: Builder, op: str, x: Value) -> Value:
    require(x.rank > 2)
    return builder.call(op, x, builder.random.sample(range(x.rank), x.rank))


@VIEWS.add("Tensor.__getitem__", weight=2)
def _slice(builder: Builder, op: str, x: Value) -> Value:
    axis = builder.axis(x)
    return builder.call(op, x, subscript(x, axis, random_slice(builder, x.shape[axis])))


@VIEWS.add("narrow")
def _narrow(builder: Builder, op: str, x: Value) -> Value:
    axis = builder.axis(x)
    length = builder.random.randint(1, x.shape[axis])
    return builder.call(op, x, axis, builder.random.randint(0, x.shape[axis] - length), length)


@VIEWS.add("select")
def _select(builder: Builder, op: str, x: Value) -> Value:
    require(x.rank > 1)
    axis = builder.axis(x)
    return builder.call(op, x, axis, builder.random.randrange(-x.shape[axis], x.shape[axis]))


@VIEWS.add("diagonal")
def _diagonal(builder: Builder, op: str, x: Value) -> Value:
    return builder.call(op, x, builder.pick(0, 0, 1, -1), *two_axes(builder, x))


@VIEWS.add("chunk split unbind")
def _piece(builder: Builder, op: str, x: Value) -> Value:
    axis = builder.axis(x)
    size = x.shape[axis]
    require(size > 1 and (op != "torch.unbind" or size < 5))
    how = {"torch.chunk": [builder.pick(2, 3)], "torch.split": [size // 2 + size % 2], "torch.unbind": []}[op]
    piece: Value = builder.pick(*builder.results(op, x, *how, axis))
    return piece


@VIEWS.add("flatten")
@_RESHAPES.add("flatten", weight=2)
def _flatten(builder: Builder, op: str, x: Value) -> Value:
    return builder.call(op, x, *builder.pick([], sorted(two_axes(builder, x))))


@VIEWS.add("unflatten")
def _unflatten(builder: Builder, op: str, x: Value) -> Value:
    axis = builder.axis(x, min_size=4)
    require(x.rank < 5)
    factor = builder.pick(*(factor for factor in range(2, x.shape[axis]) if x.shape[axis] % factor == 0))
    return builder.call(op, x, axis, builder.pick([factor, -1], [-1, factor]))


@MIRRORS.add("flip", weight=3)
def _flip(builder: Builder, op: str, x: Value) -> Value:
    return builder.call(op, x, some_axes(builder, x))


@MIRRORS.add("roll")
def _roll(builder: Builder, op: str, x: Value) -> Value:
    axes = some_axes(builder, x)
    shifts = [builder.pick(1, -1, 2, -3, x.shape[axis] + 1) for axis in axes]
    return builder.call(op, x, shifts[0]) if builder.chance(0.2) else builder.call(op, x, shifts, axes)


@MIRRORS.add("transpose", weight=2)
def _transpose_square(builder: Builder, op: str, x: Value) -> Value:
    pairs = [(first, second) for second in range(x.rank) for first in range(second)]
    return builder.call(op, x, *builder.pick(*(pair for pair in pairs if x.shape[pair[0]] == x.shape[pair[1]] > 1)))


@COPIES.add("clone", weight=3)
def _clone(builder: Builder, op: str, x: Value) -> Value:
    return builder.call(op, x)


@COPIES.add("add sub mul div pow")
def _neutral_arithmetic(builder: Builder, op: str, x: Value) -> Value:
    is_zero = op in ("torch.add", "torch.sub")
    if builder.chance(0.7):
        return builder.call(op, x, builder.pick(int, float)(not is_zero) if x.is_float else int(not is_zero))
    return builder.call(op, x, builder.call("torch.zeros_like" if is_zero else "torch.ones_like", x))


@COPIES.add("cat Tensor.repeat nn.functional.pad roll Tensor.to")
def _neutral_move(builder: Builder, op: str, x: Value) -> Value:
    if op == "torch.cat":
        return builder.call(op, [x], builder.axis(x))
    if op == "torch.Tensor.to":
        return builder.call(op, x, as_dtype(x.dtype), copy=True)
    if op == "torch.roll":
        return builder.call(op, x, 0, -1)
    return builder.call(op, x, [1] * x.rank if op == "torch.Tensor.repeat" else [0, 0])


@_RESHAPES.add("reshape", weight=2)
def _reshape(builder: Builder, op: str, x: Value) -> Value:
    factor = builder.pick(*(factor for factor in range(2, 17) if x.numel % factor == 0))
    return builder.call(op, x, builder.pick([factor, -1], [-1, factor], [-1, 1, factor]))


@_RESHAPES.add("Tensor.repeat")
def _repeat(builder: Builder, op: str, x: Value) -> Value:
    return builder.call(op, x, [builder.pick(1, 2, 3) for _ in range(x.rank + builder.chance(0.2))])


@_RESHAPES.add("repeat_interleave", weight=2)
def _repeat_interleave(builder: Builder, op: str, x: Value) -> Value:
    return builder.call(op, x, builder.pick(2, 3), *builder.pick([], [builder.axis(x)]))


@_RESHAPES.add("Tensor.expand")
def _expand(builder: Builder, op: str, x: Value) -> Value:
    require(x.rank < 4)
    axis = builder.random.randint(0, x.rank)
    sizes = [builder.pick(2, 3, 8) if other == axis else -1 for other in range(x.rank + 1)]
    return builder.call(op, builder.call("torch.unsqueeze", x, axis) if axis else x, sizes)


@_RESHAPES.add("Tensor.unfold")
def _unfold(builder: Builder, op: str, x: Value) -> Value:
    require(x.rank < 4)
    return builder.call(op, x, builder.axis(x, min_size=4), builder.pick(2, 3), builder.pick(1, 2, 3))


@_RESHAPES.add("nn.functional.pad", weight=2)
def _pad(builder: Builder, op: str, x: Value) -> Value:
    if x.rank in (2, 3) and builder.chance(0.3):
        widths = [builder.pick(0, 1, 2), builder.pick(1, 2)]
        return builder.call(op, x, widths, mode=builder.pick("reflect", "replicate", "circular"))
    widths = [builder.pick(-1, 0, 0, 1, 2, 7) for _ in range(2 * builder.random.randint(1, max(x.rank, 1)))]
    return builder.call(op, x, widths, value=builder.number(x.dtype))


@_RESHAPES.add("cat stack", weight=2)
def _join(builder: Builder, op: str, x: Value) -> Value:
    axis = builder.axis(x, min_size=1)
    shape = x.shape if op == "torch.stack" else resized(x, axis, builder.pick(1, 2, 5))
    dtype = x.dtype if builder.chance(0.8) else ""
    other = builder.input(shape, dtype) if builder.chance(0.5) else MIRRORS.apply(builder, x)
    return builder.call(op, builder.pick([x, other], [other, x], [x, other, x]), axis)


@_RESHAPES.add("tril triu diag_embed rot90")
def _matrix_move(builder: Builder, op: str, x: Value) -> Value:
    return builder.call(op, x, builder.pick(-2, -1, 0, 1, 3))


MOVES = VIEWS | MIRRORS | _RESHAPES
