"""Steps that add a chain of calls which compilers replace as a whole, or a near miss of such a chain.

A pattern may match a chain without checking every axis, constant, dtype and user. So each step varies those. The chains
follow the passes in ``torch/_inductor/fx_passes``. A step adds the same chain for each op that it lists.
"""

import math

from goldens.mutation.programs.arithmetic import partner
from goldens.mutation.programs.builder import DEVICE, Builder, Value, as_dtype, require
from goldens.mutation.programs.moves import resized
from goldens.mutation.programs.steps import Steps

PATTERNS = Steps()


def _scaled(builder: Builder, x: Value) -> Value:
    """Return ``x`` times or divided by a literal, which may be negative."""
    return builder.call(builder.pick("torch.div", "torch.mul"), x, builder.pick(3.0, 8.0, 0.25, 2, -2.0))


@PATTERNS.add("matmul softmax", weight=5)
def _attention(builder: Builder, op: str, x: Value) -> Value:
    """Add attention on the queries ``x``, with at most two of its parts changed."""
    require(x.is_float and x.rank > 1 and x.numel < 1500)
    changed = builder.random.sample(["axis", "axis", "keys", "weights", "shared", "heads", "scale"], builder.pick(1, 2))
    while x.rank < 4:
        x = builder.call("torch.unflatten", x, 0, [1, -1]) if x.rank == 2 else builder.call("torch.unsqueeze", x, 0)
    length = x.shape[-1] if "keys" in changed else builder.pick(x.shape[-2], 6)
    shape = [x.shape[0], 1 if "shared" in changed else x.shape[1], length, x.shape[-1]]
    if "heads" in changed:
        x = builder.call("torch.permute", x, [0, 2, 1, 3])
        keys, values = (
            builder.call("torch.permute", builder.input([shape[0], length, x.shape[1], shape[3]], x.dtype), order)
            for order in ([0, 2, 1, 3], [0, 2, 1, 3])
        )
    else:
        keys, values = builder.input(shape, x.dtype), builder.input(shape, x.dtype)
    keys = builder.call("torch.permute", keys, [0, 1, 2, 3] if "keys" in changed else [0, 1, 3, 2])
    scores = builder.call("torch.matmul", x, keys)
    if "scale" in changed:
        scores = builder.call("torch.mul", scores, builder.input(builder.pick([], [length]), x.dtype))
    else:
        scores = _scaled(builder, scores)
    if builder.chance(0.4):
        mask = partner(builder, scores, builder.pick(x.dtype, x.dtype, "bool"))
        scores = builder.call("torch.add", scores, mask, **builder.pick({}, {}, {"alpha": 2}))
    weights = builder.call("torch.softmax", scores, builder.pick(1, 2, -2) if "axis" in changed else -1)
    if "weights" in changed:
        builder.keep(weights)
    return builder.call("torch.matmul", weights, values)


@PATTERNS.add("matmul add", weight=3)
def _product_and_bias(builder: Builder, op: str, x: Value) -> Value:
    require(x.rank > 1)
    columns = builder.pick(1, 4, x.shape[-2], 17)
    product = builder.call("torch.matmul", x, builder.input([x.shape[-1], columns], x.dtype))
    bias = partner(builder, product, builder.pick(x.dtype, x.dtype, *builder.dtypes[:1]))
    scale = builder.pick({}, {"alpha": builder.number(x.dtype)})
    return builder.call("torch.add", *builder.pick((product, bias), (bias, product)), **scale)


@PATTERNS.add("addmm baddbmm", weight=2)
def _scaled_product(builder: Builder, op: str, x: Value) -> Value:
    """Add a product with ``alpha`` and ``beta``. One with a side of length 1 may become a sum of products."""
    require(x.rank == (2 if op == "torch.addmm" else 3))
    columns = builder.pick(1, 1, 5)
    right = builder.input([*x.shape[:-2], x.shape[-1], columns], x.dtype)
    bias = builder.input(builder.pick([columns], resized(x, -1, columns)), x.dtype)
    return builder.call(op, bias, x, right, beta=builder.number(x.dtype), alpha=builder.number(x.dtype))


@PATTERNS.add("amax sub", weight=2)
def _subtract_maximum(builder: Builder, op: str, x: Value) -> Value:
    """Add the start of a softmax of scaled values, which a compiler reorders."""
    dtype = builder.pick(x.dtype, x.dtype, *builder.dtypes)
    scaled = _scaled(builder, x) if builder.chance(0.5) else builder.call("torch.mul", x, partner(builder, x, dtype))
    largest = builder.call("torch.amax", scaled, [builder.axis(x)], builder.chance(0.6))
    return builder.call("torch.sub", scaled, largest, **builder.pick({}, {}, {"alpha": 2}))


@PATTERNS.add("cat split", weight=2)
def _split_and_join(builder: Builder, op: str, x: Value) -> Value:
    axis = builder.axis(x)
    require(x.shape[axis] > 1)
    first = builder.pick(x.shape[axis] // 2, 1)
    pieces = builder.results("torch.split", x, [first, x.shape[axis] - first], axis)
    pieces = builder.pick(pieces, pieces, pieces[::-1], [*pieces, pieces[0]])
    return builder.call("torch.cat", pieces, builder.pick(axis, axis, builder.axis(x)))


@PATTERNS.add("cat split", weight=2)
def _join_and_split(builder: Builder, op: str, x: Value) -> Value:
    axis = builder.axis(x, min_size=1)
    other = builder.input(resized(x, axis, builder.pick(1, 3)), builder.pick(x.dtype, *builder.dtypes))
    sizes = [x.shape[axis], other.shape[axis]]
    joined = builder.call("torch.cat", [x, other], axis)
    first, second = builder.results("torch.split", joined, builder.pick(sizes, sizes, sizes[::-1]), axis)
    builder.keep(builder.call("torch.mul", second, 2))
    return first


@PATTERNS.add("cat")
def _join_with_own_slice(builder: Builder, op: str, x: Value) -> Value:
    require(x.rank > 1)
    other = builder.input(resized(x, 1, builder.pick(1, 3)), builder.pick(x.dtype, *builder.dtypes))
    joined = builder.call("torch.cat", [x, other], 1)
    stop = builder.pick(1, x.shape[1], x.shape[1] + 1, -1)
    part = builder.call("torch.Tensor.__getitem__", joined, (slice(None), slice(0, stop, builder.pick(None, None, 2))))
    return builder.call("torch.cat", [joined, part], 1)


@PATTERNS.add("relu tanh")
def _activate_joined(builder: Builder, op: str, x: Value) -> Value:
    other = builder.input(x.shape, builder.pick(x.dtype, *builder.dtypes))
    return builder.call(op, builder.call("torch.cat", [x, other], builder.axis(x, min_size=1)))


def _filled(builder: Builder, x: Value) -> Value:
    """Return a tensor with the shape of ``x`` and one literal value, which its dtype may have to round."""
    dtype = builder.pick(x.dtype, *builder.dtypes)
    value = builder.pick(1, 2, 0.5, 2.5, 0.3, True)
    return builder.call("torch.full", list(x.shape), value, dtype=as_dtype(dtype), device=DEVICE)


@PATTERNS.add("cumsum full", weight=2)
def _scan_of_constant(builder: Builder, op: str, x: Value) -> Value:
    dtype = builder.pick({}, {"dtype": as_dtype(builder.pick(*builder.dtypes))})
    return builder.call("torch.add", builder.call("torch.cumsum", _filled(builder, x), builder.axis(x), **dtype), x)


@PATTERNS.add("scatter full")
def _one_hot(builder: Builder, op: str, x: Value) -> Value:
    axis = builder.axis(x)
    shape = resized(x, axis, 1)
    labels = builder.literal([builder.random.randrange(x.shape[axis]) for _ in range(math.prod(shape))], "int64")
    index = builder.call("torch.reshape", labels, shape)
    marked = builder.call("torch.scatter", _filled(builder, x), axis, index, builder.pick(3, 0.75, 0))
    return builder.call("torch.mul", marked, x)


@PATTERNS.add("Tensor.to", weight=2)
def _cast_and_cast_back(builder: Builder, op: str, x: Value) -> Value:
    dtype = builder.pick(*(dtype for dtype in builder.dtypes if dtype != x.dtype))
    return builder.call(op, builder.call(op, x, as_dtype(dtype)), as_dtype(builder.pick(x.dtype, *builder.dtypes)))


@PATTERNS.add("permute")
def _permute_twice(builder: Builder, op: str, x: Value) -> Value:
    require(x.rank > 1)
    order = builder.random.sample(range(x.rank), x.rank)
    inverse = [order.index(axis) for axis in range(x.rank)]
    second = [axis - x.rank * builder.chance(0.3) for axis in builder.pick(order, inverse)]
    return builder.call(op, builder.call(op, x, order), second)


@PATTERNS.add("amax amin")
def _partial_and_full_extreme(builder: Builder, op: str, x: Value) -> Value:
    """Reduce a large tensor along one axis and as a whole. A compiler computes the second from the first."""
    large = builder.call("torch.Tensor.repeat", x, [-(-4096 // x.numel), *[1] * x.rank])
    builder.keep(builder.call(op, large, [builder.axis(large)], builder.chance(0.5)))
    return builder.call(builder.pick(op, "torch.max", "torch.min"), large)


@PATTERNS.add("nn.functional.layer_norm nn.functional.rms_norm nn.functional.group_norm")
def _normalise(builder: Builder, op: str, x: Value) -> Value:
    require(x.is_float and x.rank > 1 and x.shape[-1] > 2)
    if "group" in op:
        return builder.call(op, x, builder.pick(1, 2), builder.input(x.shape[1:2], x.dtype))
    shape = list(x.shape[-builder.pick(1, 2) :])
    return builder.call(op, x, shape, builder.input(shape, x.dtype))


@PATTERNS.add("nn.functional.conv2d")
def _convolve(builder: Builder, op: str, x: Value) -> Value:
    """Add a convolution. A compiler may change the layout of its result, which the next steps then read."""
    require(x.is_float and x.rank in (3, 4))
    size = builder.pick(1, 3)
    weight = builder.input([builder.pick(2, 8), x.shape[-3], size, size], x.dtype)
    return builder.call(op, x, weight, stride=builder.pick(1, 2), padding=size // 2)
