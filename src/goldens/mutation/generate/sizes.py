"""Variations of the shapes of a call's inputs: the size of each axis, the rank, and broadcasting.

A *variation* is one change that ``composer`` may apply to a call. Its *family* groups the sizes that probably take the
same branch in a kernel. An *axis group* is a set of axes that must be resized together. The *seed* is the valid call
that the case started from. A *place* is the path to a tensor in the arguments.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

from goldens.mutation import axes, constraints, ranks
from goldens.mutation.axes import AxisGroup
from goldens.mutation.generate.variation import Context, Variation
from goldens.mutation.layout import Shape
from goldens.mutation.mutable_call import Key, MutableCall, Place, is_sequence, position_of
from goldens.mutation.validator import Validator


def _around(*sizes: int) -> tuple[int, ...]:
    """Return each of ``sizes`` with the sizes one below and one above it."""
    return tuple(size + step for size in sizes for step in (-1, 0, 1))


# For each family: its sizes, and its weight, which says how often it is chosen.
_SIZES = {
    "empty": ((0,), 0.7),
    "one": ((1,), 1.0),
    "vector": ((2, 3, 4, 5, *_around(8, 16, 32, 64)), 1.0),  # registers, warps and 32-byte blocks
    "tile": (_around(128, 256, 512), 1.0),  # tiles, and counters of 8 bits
    "block": (_around(1024, 2048), 0.8),  # threads in a block, and whole numbers in float16
    # A library may have a kernel for each power of two. These sizes give each such kernel a partial last block.
    "between": ((12, 21, 45, 50, 77, 96, 100, 197, 200, 321, 384, 577, 768, 777, 901, 1000, 1501, 3001), 1.0),
    "long": ((*_around(4096), 5003, 8193, 16385), 0.8),  # around the capacity of a core's local memory
    "short counter": ((32767, 32769, 65535, 65536), 0.25),  # the limits of 16-bit counters, signed or not
    "grid": ((65537, 66000, 70001, 100003), 0.7),  # above the limit of a launch grid's axis
}
_MASKING = {"empty": 0.9, "one": 0.5}  # by family: the chance that it hides a bug of another variation
_NAMED_AXIS_LABEL = ".shape[dim]"  # for an axis that an argument such as `dim` names
_LIKELY_AXIS_FACTOR = 3  # for a named axis, and for the batch axis, which a launch grid most often covers
_MAX_CHEAP_SQUARE_SIDE = 321  # linear algebra on a larger matrix takes seconds
_LARGE_SQUARE_FACTOR = 0.02  # so larger square matrices are rarely chosen
_SIZES_FOR_SEVERAL_AXES = (8, 16, 17, 32, 33, 64, 65, 129)
_MODERATE_SIZES = range(19, 68)  # enough elements to show a pattern of values, and more than one vector
_ENOUGH_ELEMENTS = 64
_CHEAP_ELEMENTS = 8192  # each input should stay below this, as far as the case's long axis allows
_LOW_RANKS, _HIGH_RANKS = (1, 2, 3), (2, 3, 4, 5, 6, 8)
_SAMPLE_SIZES = range(2, 11)  # usual in sample calls, so an axis of another size has probably been varied


def smallest_sizes(call: MutableCall, groups: list[AxisGroup], validator: Validator) -> dict[AxisGroup, list[int]]:
    """Return, for each axis group, the small sizes that the CPU accepts, in descending order.

    The groups are reduced in three rounds: to 3 or 4, then to 2, then to 1. The first round alternates between 3 and 4,
    so that a kernel that confuses two axes gives a wrong result.
    """
    accepted: dict[AxisGroup, list[int]] = {group: [] for group in groups}
    for step in range(3):
        for index, group in enumerate(groups):
            size = (3 + index % 2, 2, 1)[step]
            if size < axes.size_of(call, group) and validator.accepts(smaller := axes.resized(call, group, size)):
                call = smaller
                accepted[group].append(size)
    return accepted


def size_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield a variation with a random size for each family and axis group, and one that resizes several groups.

    A size is left out if an earlier timeout showed that it would be too slow.
    """
    groups, named = context.seed.groups, ranks.named_axes(call, context.seed.parameters)
    labels = {group: _label(call, group, named) for group in groups}
    for family, (sizes, weight) in _SIZES.items():
        for group in groups:
            size = context.random.choice(sizes)
            if size >= context.size_limits.get(labels[group], math.inf):
                continue
            factor = _weight_factor(group, labels[group], family, size)
            apply = partial(_resize_one_group, call, group, size, context)
            yield Variation("size", family, str(size), labels[group], apply, weight * factor, _MASKING.get(family, 0))
    if len(groups) > 1:
        size = context.random.choice(_SIZES_FOR_SEVERAL_AXES)
        yield Variation("size", "several axes", str(size), "axes", partial(_resize_several_groups, call, size, context))


def _weight_factor(group: AxisGroup, label: str, family: str, size: int) -> float:
    """Return the factor on a family's weight when ``group`` gets ``size``.

    It is low for a large square matrix, and high for the axes on which a kernel most likely branches.
    """
    is_square = len({ref.place for ref in group}) < len(group)
    if is_square and size > _MAX_CHEAP_SQUARE_SIDE:
        return _LARGE_SQUARE_FACTOR
    is_batch = family == "grid" and group[0] == axes.SizeRef((0,), 0)
    return _LIKELY_AXIS_FACTOR if label.endswith(_NAMED_AXIS_LABEL) or is_batch else 1


def unit_axis_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield variations that set an axis group that has not been varied to size 1.

    A single row or column often has its own kernel, whose other axis may be long.
    """
    for group in context.seed.groups:
        if axes.size_of(call, group) in _SAMPLE_SIZES:
            apply = partial(axes.resized, call, group, 1)
            yield Variation("size", "one", "1", axes.label_of(call, group), apply, masking=_MASKING["one"])


def _label(call: MutableCall, group: AxisGroup, named: list[int]) -> str:
    """Return the name under which the sizes of ``group`` are counted, such as ``args[0].shape[-1]``.

    ``named`` lists the axes in arguments such as ``dim``. The kernel works along those, so they share one label
    whatever their number.
    """
    place, axis = group[0]
    rank = 1 if axis is None else len(call.operands[place].shape)
    return (
        position_of(place) + _NAMED_AXIS_LABEL
        if axis in [number % rank for number in named]
        else axes.label_of(call, group)
    )


def _resize_one_group(call: MutableCall, group: AxisGroup, size: int, context: Context) -> MutableCall:
    """Return the call with ``group`` at ``size``, and with the other axes shortened if the inputs become large."""
    return _with_few_elements(axes.resized(call, group, size), context, keeping=group)


def _with_few_elements(call: MutableCall, context: Context, keeping: AxisGroup = ()) -> MutableCall:
    """Return the call with axis groups other than ``keeping`` shortened, in random order, while an input is large.

    Each round goes down to the next of the seed's small sizes. Later rounds tolerate larger inputs.
    """
    others = [group for group in context.seed.groups if group != keeping]
    context.random.shuffle(others)
    for step in range(3):
        for group in others:
            sizes = context.seed.small_sizes[group][step : step + 1]
            if sizes and largest_numel(call, context) > _CHEAP_ELEMENTS * (1, 2, 8)[step]:
                call = axes.resized(call, group, sizes[0])
    return call


def largest_numel(call: MutableCall, context: Context) -> int:
    """Estimate the elements of the call's largest tensor: those of its largest input, times each of its counts."""
    counts = (axes.size_of(call, group) for group in context.seed.groups if group[0].axis is None)
    return max((operand.numel for operand in call.inputs.values()), default=1) * math.prod(counts)


def _resize_several_groups(call: MutableCall, size: int, context: Context) -> MutableCall:
    """Set as many axis groups to ``size`` as the element limit allows, in random order.

    A tiled kernel takes its main path only when every axis of the tile is long.
    """
    for group in context.random.sample(context.seed.groups, len(context.seed.groups)):
        if largest_numel(larger := axes.resized(call, group, size), context) <= 4 * _CHEAP_ELEMENTS:
            call = larger
    return call


def moderate_size_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield the one variation for a case that has no other size."""
    yield Variation("size", "moderate", "", "", partial(_with_moderate_sizes, call, context))


def _with_moderate_sizes(call: MutableCall, context: Context) -> MutableCall:
    """Return the call at a moderate size.

    Most samples are too small for their values to matter, so a small call usually gets one longer axis. A large call is
    shortened.
    """
    groups = [group for group in context.seed.groups if axes.size_of(call, group) > 1]
    if groups and largest_numel(call, context) < _ENOUGH_ELEMENTS and context.random.random() < 0.75:
        return axes.resized(call, context.random.choice(groups), context.random.choice(_MODERATE_SIZES))
    return _with_few_elements(call, context)


def shape_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield variations that lower or raise the rank of the highest-rank inputs, or make one input broadcast.

    For an op that takes the shape of its result, such as ``randn``, that argument gets another rank.
    """
    yield from _size_argument_variations(call, context)
    variable_inputs = {place: operand for place, operand in call.inputs.items() if not operand.is_fixed}
    if constraints.has_own_reference(call) or not variable_inputs:
        return
    highest_rank = max(len(operand.shape) for operand in variable_inputs.values())
    places = [place for place, operand in variable_inputs.items() if len(operand.shape) == highest_rank]
    for rank in _LOW_RANKS:
        if rank < highest_rank:
            yield _rank_variation(rank, partial(_with_lower_rank, call, places, rank, context))
    for rank in _HIGH_RANKS:
        if rank > highest_rank:
            batch = _batch_axes(call, rank, highest_rank, context)
            yield _rank_variation(rank, partial(ranks.with_batch, call, places, batch, context.seed.parameters))
    for place, operand in variable_inputs.items() if len(call.inputs) > 1 else ():
        for detail, shape in _broadcastable_shapes(operand.shape).items():
            if shape != operand.shape:
                yield Variation(
                    "shape", "broadcast", detail, position_of(place), partial(_reshaped, call, {place: shape})
                )


def _rank_variation(rank: int, apply: Callable[[], MutableCall]) -> Variation:
    return Variation("shape", "high rank" if rank > 5 else f"rank {rank}", str(rank), "rank", apply)


def _batch_axes(call: MutableCall, rank: int, old_rank: int, context: Context) -> Shape:
    """Return the sizes of the leading axes that raise ``old_rank`` to ``rank``. For a large call, each is 1."""
    sizes = (1,) if largest_numel(call, context) > _CHEAP_ELEMENTS else (1, 2, 2, 3) if rank < 6 else (1, 2)
    return tuple(context.random.choice(sizes) for _ in range(rank - old_rank))


def size_argument_of(call: MutableCall, context: Context) -> Key | None:
    """Return the key of the argument that lists the shape of the result, or None. Each of its items is a count."""
    counts = {group[0].place for group in context.seed.groups if group[0].axis is None}
    for key, value in call.arguments.items():
        is_size = key in context.seed.parameters and context.seed.parameters[key].name == "size"
        if is_size and is_sequence(value) and any(place[0] == key for place in counts):
            return key
    return None


def _size_argument_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield variations that give the argument with the result's shape more leading axes."""
    if (key := size_argument_of(call, context)) is None:
        return
    for rank in _HIGH_RANKS:
        if rank > len(shape := call.arguments[key]):
            longer = (*_batch_axes(call, rank, len(shape), context), *shape)
            yield _rank_variation(rank, partial(call.with_changes, {(key,): longer}))


def _with_lower_rank(call: MutableCall, places: list[Place], rank: int, context: Context) -> MutableCall:
    """Remove axes from the inputs at ``places`` until they have ``rank`` axes.

    Vectors and matrices often have their own kernels.
    """
    while len(shape := call.inputs[places[0]].shape) > rank:
        named = [axis % len(shape) for axis in ranks.named_axes(call, context.seed.parameters)]
        # Remove the smallest axis, preferring one that is neither varied nor named.
        *_, removed = min((size not in _SAMPLE_SIZES, axis in named, size, axis) for axis, size in enumerate(shape))
        group = tuple(axes.SizeRef(place, removed) for place in places)
        call = ranks.without_axis(call, group, context.seed.parameters)
    return call


def _broadcastable_shapes(shape: Shape) -> dict[str, Shape]:
    """Return smaller shapes that broadcast to ``shape``, by name."""
    return {
        "no axes": (),
        "one element": (1,) * len(shape),
        "no first axis": shape[1:],
        "one row": (1, *shape[1:])[: len(shape)],
        "one column": (*shape[:-1], 1)[: len(shape)],
    }


def _reshaped(call: MutableCall, shapes: dict[Place, Shape]) -> MutableCall:
    return call.with_changes({place: call.inputs[place].reshaped(shape) for place, shape in shapes.items()})
