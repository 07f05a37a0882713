"""Steps that compute: elementwise ops, casts, reductions, and arithmetic on ranges and constants.

- ``ELEMENTWISE`` keep the shape. So do ``CASTS``, which change the dtype or mix two dtypes.
- ``REDUCTIONS`` combine the elements along some axes. They include scans, sorts and pools.
- ``SEARCHES`` are the reductions that give a position. Their result shows if a compiler reorders the loops.
- ``CONSTANTS`` give a tensor that broadcasts with ``x``, and whose values the compiler knows.
- ``FOLDABLE`` apply a literal to such a tensor. A compiler may do that arithmetic itself, with its own rules for
  division, signs and overflow.
"""

import math

from goldens.arrays import dtypes
from goldens.model.ops import short_name
from goldens.model.program import ARG
from goldens.mutation.programs.builder import DEVICE, Builder, Value, as_dtype, require
from goldens.mutation.programs.moves import MIRRORS, some_axes
from goldens.mutation.programs.steps import Steps

ELEMENTWISE, CASTS, REDUCTIONS, SEARCHES, CONSTANTS, FOLDABLE = Steps(), Steps(), Steps(), Steps(), Steps(), Steps()


def partner(builder: Builder, x: Value, dtype: str = "") -> Value:
    """Add an argument that broadcasts to the shape of ``x``. It has the dtype of ``x``, unless ``dtype`` is given."""
    shape = x.shape
    if builder.chance(0.4):
        shape = tuple(builder.pick(size, size, 1) for size in shape[builder.random.randint(0, x.rank) :])
    return builder.input(shape, dtype or x.dtype)


def mask_for(builder: Builder, x: Value) -> Value:
    """Return a bool tensor with the shape of ``x``: a comparison of ``x`` with a literal, or a new argument."""
    if builder.chance(0.5):
        return builder.input(x.shape, "bool")
    return builder.call(builder.pick("torch.gt", "torch.le"), x, builder.number(x.dtype))


def _other_dtype(builder: Builder, x: Value) -> str:
    return str(builder.pick(*sorted(set(builder.dtypes) - {x.dtype})))


@ELEMENTWISE.add("neg abs relu square sign floor ceil trunc round bitwise_not logical_not", weight=2)
@FOLDABLE.add("neg abs square sign", weight=2)
def _exact_function(builder: Builder, op: str, x: Value) -> Value:
    return builder.call(op, x)


@ELEMENTWISE.add("tanh sigmoid sin cos exp erf nn.functional.gelu nn.functional.silu nn.functional.softplus")
def _rounded_function(builder: Builder, op: str, x: Value) -> Value:
    require(x.is_float)
    return builder.call(op, x)


@ELEMENTWISE.add("add sub mul rsub", weight=3)
@FOLDABLE.add("add sub mul rsub", weight=3)
def _with_literal(builder: Builder, op: str, x: Value) -> Value:
    return builder.call(op, x, builder.number(x.dtype))


@FOLDABLE.add("mul add")
def _with_large_literal(builder: Builder, op: str, x: Value) -> Value:
    """Take the values past the range of a narrower integer dtype."""
    require(x.dtype in ("int32", "int64"))
    return builder.call(op, x, builder.pick(50, 1000, *[10**9, 2**31] * (x.dtype == "int64")))


@ELEMENTWISE.add("floor_divide remainder fmod div")
@FOLDABLE.add("floor_divide remainder fmod div", weight=5)
def _divide(builder: Builder, op: str, x: Value) -> Value:
    divisor = builder.number(x.dtype) or 3
    mode = {"rounding_mode": builder.pick("floor", "trunc", None)} if op == "torch.div" else {}
    return builder.call(op, x, divisor, **mode)


@ELEMENTWISE.add("clamp")
@FOLDABLE.add("clamp")
def _clamp(builder: Builder, op: str, x: Value) -> Value:
    low, high = sorted(builder.number(x.dtype) for _ in range(2))
    return builder.call(op, x, **builder.pick({"min": low}, {"max": high}, {"min": low, "max": high + 2}))


@ELEMENTWISE.add("pow bitwise_and bitwise_xor bitwise_left_shift bitwise_right_shift")
@FOLDABLE.add("pow bitwise_and bitwise_right_shift")
def _with_small_count(builder: Builder, op: str, x: Value) -> Value:
    return builder.call(op, x, builder.pick(1, 2, 3))


@FOLDABLE.add("lt ge eq ne")
@CASTS.add("lt ge eq ne")
def _compare(builder: Builder, op: str, x: Value) -> Value:
    return builder.call(op, x, builder.number(builder.pick(x.dtype, "float32")))


@ELEMENTWISE.add("add sub mul maximum minimum", weight=3)
def _with_tensor(builder: Builder, op: str, x: Value) -> Value:
    other = MIRRORS.apply(builder, x) if builder.chance(0.3) else partner(builder, x)
    scale = {"alpha": builder.number(x.dtype)} if short_name(op) in ("add", "sub") and builder.chance(0.3) else {}
    return builder.call(op, *builder.pick((x, other), (other, x)), **scale)


@ELEMENTWISE.add("where masked_fill")
def _choose(builder: Builder, op: str, x: Value) -> Value:
    mask, number = mask_for(builder, x), builder.number(x.dtype)
    if op == "torch.masked_fill":
        return builder.call(op, x, mask, number)
    return builder.call(op, mask, x, number if builder.chance(0.5) else partner(builder, x))


@CASTS.add("Tensor.to", weight=4)
@FOLDABLE.add("Tensor.to", weight=4)
def _cast(builder: Builder, op: str, x: Value) -> Value:
    dtype = _other_dtype(builder, x)
    if x.is_float and dtype.startswith("uint"):
        x = builder.call("torch.abs", x)  # the cast of a negative float is undefined
    return builder.call(op, x, as_dtype(dtype))


@CASTS.add("add sub mul maximum minimum lt eq", weight=3)
def _with_other_dtype(builder: Builder, op: str, x: Value) -> Value:
    dtype = _other_dtype(builder, x)
    other = builder.input((), dtype) if builder.chance(0.3) else partner(builder, x, dtype)  # 0-d has its own rules
    return builder.call(op, *builder.pick((x, other), (other, x)))


@CASTS.add("add mul div pow")
@FOLDABLE.add("add mul")
def _with_float_literal(builder: Builder, op: str, x: Value) -> Value:
    return builder.call(op, x, 2.0 if op == "torch.pow" else builder.pick(0.5, 1.0, -1.5, 2.0))


@CASTS.add("Tensor.view")
def reinterpret(builder: Builder, op: str, x: Value) -> Value:
    """View the bits of an argument as integers. A computed tensor is unfit, because its bits may differ by device."""
    require(x.link[0] == ARG and x.dtype != "bool")
    size = dtypes.ITEM_SIZES[x.dtype]
    choices = [f"int{8 * bytes_}" for bytes_ in (size, size // 2) if 0 < bytes_ <= 8 and f"int{8 * bytes_}" != x.dtype]
    return builder.call(op, x, as_dtype(builder.pick(*choices)))


def _reduced_axes(builder: Builder, x: Value) -> dict[str, object]:
    require(x.numel > 1)
    return {} if builder.chance(0.12) else {"dim": some_axes(builder, x), "keepdim": builder.chance(0.4)}


@REDUCTIONS.add("sum amax amin", weight=5)
def _reduce(builder: Builder, op: str, x: Value) -> Value:
    dtype = {"dtype": as_dtype(builder.pick(*builder.dtypes))} if op == "torch.sum" and builder.chance(0.15) else {}
    return builder.call(op, x, **_reduced_axes(builder, x), **dtype)


@REDUCTIONS.add("mean var std logsumexp linalg.vector_norm", weight=3)
def _reduce_floats(builder: Builder, op: str, x: Value) -> Value:
    require(x.is_float)
    correction = {"correction": builder.pick(0, 1)} if short_name(op) in ("var", "std") else {}
    return builder.call(op, x, **_reduced_axes(builder, x), **correction)


@REDUCTIONS.add("argmax argmin", weight=2)
@SEARCHES.add("argmax argmin")
def _locate(builder: Builder, op: str, x: Value) -> Value:
    require(x.numel > 1)
    return builder.call(op, x) if builder.chance(0.5) else builder.call(op, x, builder.axis(x), builder.chance(0.3))


@REDUCTIONS.add("any all count_nonzero")
def _count(builder: Builder, op: str, x: Value) -> Value:
    return builder.call(op, x if x.dtype == "bool" else builder.call("torch.gt", x, 1), builder.axis(x))


@REDUCTIONS.add("max min cummax cummin", weight=2)
def _values_or_indices(builder: Builder, op: str, x: Value) -> Value:
    result: Value = builder.pick(*builder.results(op, x, builder.axis(x)))
    return result


@REDUCTIONS.add("cumsum cumsum cumprod prod", weight=2)
def _accumulate(builder: Builder, op: str, x: Value) -> Value:
    axis = builder.axis(x)
    require(op == "torch.cumsum" or x.shape[axis] < 10)  # a long product overflows
    return builder.call(op, x, axis)


@REDUCTIONS.add("softmax log_softmax")
def _softmax(builder: Builder, op: str, x: Value) -> Value:
    return builder.call(op, x, builder.axis(x))


@REDUCTIONS.add("sort topk")
def _order(builder: Builder, op: str, x: Value) -> Value:
    if op == "torch.topk":
        return builder.call(op, x, 2, builder.axis(x), builder.chance(0.5))  # its indices may break ties in any order
    both = builder.results(op, x, dim=builder.axis(x), descending=builder.chance(0.5), stable=True)
    return both[builder.chance(0.5)]


@REDUCTIONS.add("nn.functional.avg_pool2d nn.functional.max_pool2d nn.functional.adaptive_avg_pool2d")
def _pool(builder: Builder, op: str, x: Value) -> Value:
    require(x.is_float and x.rank in (3, 4))
    if "adaptive" in op:
        return builder.call(op, x, [builder.pick(1, 2, 3), builder.pick(1, 2, 5)])
    window = builder.pick(2, 3), builder.pick(1, 2), builder.pick(0, 1)  # its size, stride and padding
    return builder.call(op, x, *window, ceil_mode=builder.chance(0.4))


@CONSTANTS.add("arange", weight=6)
def _range(builder: Builder, op: str, x: Value) -> Value:
    require(x.rank)
    dtype = builder.pick("int64", "int64", x.dtype)
    start, step = builder.pick(0, 0, 1, -3, -x.shape[-1] // 2, 5, 100), builder.pick(1, 1, 1, 2, 3, -1, -2)
    require(dtypes.is_inexact(dtype) or {start, start + step * x.shape[-1]} <= set(_small_integers(dtype)))
    return builder.call(op, start, start + step * x.shape[-1], step, dtype=as_dtype(dtype), device=DEVICE)


def _small_integers(dtype: str) -> range:
    """Return the values of the integer ``dtype`` that are within 1,000 of zero."""
    limits = dtypes.integer_range(dtype)
    return range(max(limits.start, -1000), min(limits.stop, 1000))


@CONSTANTS.add("full", weight=2)
def _full(builder: Builder, op: str, x: Value) -> Value:
    dtype = builder.pick(x.dtype, *builder.dtypes)
    value = builder.number(builder.pick(dtype, "float32"))  # the dtype may have to round it
    value = abs(value) if dtype.startswith("uint") else value
    return builder.call(op, list(x.shape), value, dtype=as_dtype(dtype), device=DEVICE)


@CONSTANTS.add("linspace")
def _linspace(builder: Builder, op: str, x: Value) -> Value:
    require(x.rank and x.is_float)
    ends = builder.pick(-2, 0, 1.5), builder.pick(1, 4, -math.pi)
    return builder.call(op, *ends, x.shape[-1], dtype=as_dtype(x.dtype), device=DEVICE)


@CONSTANTS.add("eye")
def _eye(builder: Builder, op: str, x: Value) -> Value:
    require(x.rank > 1)
    return builder.call(op, *x.shape[-2:], dtype=as_dtype(x.dtype), device=DEVICE)


@CONSTANTS.add("ones_like zeros_like")
def _like(builder: Builder, op: str, x: Value) -> Value:
    return builder.call(op, x, dtype=as_dtype(builder.pick(x.dtype, *builder.dtypes)))
