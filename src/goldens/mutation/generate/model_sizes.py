"""Variations that give a call the sizes of a real model: several axes are large at once.

sizes.py makes one axis long and keeps the others short. A kernel's fast paths often need more, such as a real head
width together with a long sequence. An *axis group* is a set of axes that must be resized together. The *work* of a
call is estimated as the product of its groups' sizes, which is exact for a matrix product.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import permutations

from goldens.mutation import axes
from goldens.mutation.axes import AxisGroup
from goldens.mutation.generate.sizes import largest_numel
from goldens.mutation.generate.variation import Context, Variation
from goldens.mutation.mutable_call import MutableCall

# The most elements in one tensor, for a model's usual sizes, for the longest axes, and for its logits.
MAX_MODEL_ELEMENTS, MAX_LARGE_ELEMENTS, MAX_LOGITS_ELEMENTS = 300_000, 2**21 + 2**10, 2**25 + 2**20
_MAX_MODEL_WORK, _MAX_LARGE_WORK = 2**26, 2**27

_HEAD_WIDTHS = (64, 64, 64, 128, 128, 128, 32, 80, 96, 256)  # a repeated value is chosen more often
_HIDDEN_WIDTHS = (768, 1024, 1536, 2048, 2560, 3072, 4096, 5120, 7168, 8192, 11008, 12288, 14336, 16384)
_SEQUENCE_LENGTHS = (512, 1024, 1025, 1100, 1500, 2048, 2049, 4100)
_TOKENS = (1, 2, 4, 7, 8, 16, 17, 32)  # as in decoding
_TILES = (16, 28, 32, 56, 64, 100, 128, 130, 256)  # channels, and the sides of images and of tiles
_LONG_PAIRS = ((1031, 2033), (2048, 1024), (4100, 509), (8200, 255), (16400, 127), (33001, 63), (70001, 29))
_LARGE_COUNT = 2**25 + 2**19 + 1
_PROBE = (11, 13)  # sizes by which a dry run shows where an axis goes
_VAST = 2**20 + 3
_LOGITS = (1031, 33001)  # tokens, and the words of a vocabulary
_MAX_LOGITS_INPUT = 2**19  # elements
_SEQUENCE_AXIS_WEIGHT, _OTHER_AXIS_WEIGHT = 4.0, 0.5


def model_size_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield variations with a long sequence beside a head's width, with a hidden width, and with every axis a tile."""
    random, groups = context.random, context.seed.groups
    widths = [group for group in groups if _distance_from_last(call, group) == 0]
    resize = partial(_resized_within, call, context, MAX_MODEL_ELEMENTS, _MAX_MODEL_WORK)
    for group in groups:
        label = axes.label_of(call, group)
        if others := [other for other in widths if other != group]:
            width, length = random.choice(_HEAD_WIDTHS), random.choice(_SEQUENCE_LENGTHS)
            resized = resize({**dict.fromkeys(others, width), group: length})
            is_sequence_axis = _distance_from_last(call, group) == 1
            weight = _SEQUENCE_AXIS_WEIGHT if is_sequence_axis else _OTHER_AXIS_WEIGHT
            yield from _variation("long beside a head", f"{length}x{width}", label, resized, weight)
        if group in widths:
            width, rows = random.choice(_HIDDEN_WIDTHS), random.choice(groups)
            resized = resize({group: width}, {rows: random.choice(_TOKENS)} if rows != group else {})
            yield from _variation("hidden width", str(width), label, resized)
    tiles = {group: random.choice(_TILES) for group in random.sample(groups, len(groups))}
    if len(tiles) > 1:
        yield from _variation("tiles", "model", "axes", resize({}, tiles), len(tiles) / 3)


def two_long_axes_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield a variation for each two axis groups, which makes both long."""
    resize = partial(_resized_within, call, context, MAX_LARGE_ELEMENTS, _MAX_LARGE_WORK)
    for pair in permutations(context.seed.groups, 2):
        sizes = context.random.choice(_LONG_PAIRS)
        label = "+".join(axes.label_of(call, group) for group in pair)
        weight = math.prod(1.0 if _distance_from_last(call, group) < 2 else _OTHER_AXIS_WEIGHT for group in pair)
        yield from _variation("two long axes", "x".join(map(str, sizes)), label, resize(dict(zip(pair, sizes))), weight)


def vast_axis_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield variations that give one of the last two axes over a million elements, as a batch of tokens may have.

    Earlier axes are left out, because the CPU often loops over them slowly, one matrix at a time.
    """
    resize = partial(_resized_within, call, context, MAX_LARGE_ELEMENTS, _MAX_LARGE_WORK)
    for group in context.seed.groups:
        if (distance := _distance_from_last(call, group)) < 2:
            weight = _SEQUENCE_AXIS_WEIGHT if distance and group[0].place == (0,) else 1.0
            yield from _variation("vast", str(_VAST), axes.label_of(call, group), resize({group: _VAST}), weight)


def logits_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield the variation that gives the first result the shape of a language model's logits, if the inputs stay small.

    Only an op whose result is far larger than its inputs, such as a matrix product, gets one. With inputs of that
    size too, the case would take minutes to record.
    """
    for first, second in permutations(context.seed.groups, 2) if call.inputs else ():
        small = _with_shortest_axes(call, context, keeping=(first, second), first_keeps_two=True)
        probe = axes.resized(axes.resized(small, first, _PROBE[0]), second, _PROBE[1])
        results = context.validator.dry_run(probe).results
        if results and results[0][1][-2:] == _PROBE:
            large = axes.resized(axes.resized(small, first, _LOGITS[0]), second, _LOGITS[1])
            if all(operand.numel <= _MAX_LOGITS_INPUT for operand in large.inputs.values()):
                yield from _variation("logits", "x".join(map(str, _LOGITS)), "result", large)
            return


def large_count_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield a variation that reduces so many elements that a float32 cannot count half of them, if the op reduces.

    Only an axis that no result has gets this size, and only if no input must be stored.
    """
    for group in context.seed.groups:
        small = _with_shortest_axes(call, context, keeping=(group,), first_keeps_two=False)
        results = context.validator.dry_run(axes.resized(small, group, _PROBE[0])).results
        if results and all(math.prod(shape) < _PROBE[0] for _, shape in results):
            large = axes.resized(small, group, _LARGE_COUNT)
            if all(operand.numel <= MAX_LOGITS_ELEMENTS and not operand.structure for operand in large.inputs.values()):
                yield from _variation("large count", str(_LARGE_COUNT), axes.label_of(call, group), large)


def _variation(
    family: str, detail: str, target: str, resized: MutableCall | None, weight: float = 1.0
) -> Iterator[Variation]:
    """Yield the variation that gives the call ``resized``, or nothing if that is None."""
    if resized:
        yield Variation("size", family, detail, target, partial(resized.with_changes, {}), weight)


def _distance_from_last(call: MutableCall, group: AxisGroup) -> int:
    """Return 0 if the group's first member is the last axis of its tensor or list, 1 for the axis before, and so on."""
    place, axis = group[0]
    if axis is not None:
        return len(call.operands[place].shape) - 1 - axis
    return len(call.value_at(place[:-1])) - 1 - int(place[-1]) if len(place) > 1 else 0


def _with_shortest_axes(
    call: MutableCall, context: Context, keeping: tuple[AxisGroup, ...], first_keeps_two: bool
) -> MutableCall:
    """Return the call with each group other than ``keeping`` as short as the CPU accepts.

    With ``first_keeps_two``, the last axis of the first input keeps two elements, so that a product has a sum.
    """
    for group in context.seed.groups:
        sizes = context.seed.small_sizes[group]
        if first_keeps_two and group[0].place == (0,) and _distance_from_last(call, group) == 0:
            sizes = [size for size in sizes if size > 1]
        if sizes and group not in keeping:
            call = axes.resized(call, group, sizes[-1])
    return call


def _resized_within(
    call: MutableCall,
    context: Context,
    max_elements: int,
    max_work: int,
    required: Mapping[AxisGroup, int],
    optional: Mapping[AxisGroup, int] | None = None,
) -> MutableCall | None:
    """Return the call with the ``required`` sizes, and with each of the ``optional`` ones that fits the limits.

    The other groups are shortened to about two elements, or to one if that is needed. Return None if the call does
    not fit even then.
    """

    def fits(changed: MutableCall) -> bool:
        return largest_numel(changed, context) <= max_elements and _work(changed, context) <= max_work

    others = [group for group in context.seed.groups if group not in required]
    for group in others:
        for size in [size for size in context.seed.small_sizes[group] if size > 1][-1:]:
            call = axes.resized(call, group, size)
    for group, size in required.items():
        call = axes.resized(call, group, size)
    for group in context.random.sample(others, len(others)):
        for size in () if fits(call) else context.seed.small_sizes[group][-1:]:
            call = axes.resized(call, group, size)
    for group, size in (optional or {}).items():
        call = larger if fits(larger := axes.resized(call, group, size)) else call
    return call if fits(call) else None


def _work(call: MutableCall, context: Context) -> int:
    """Estimate the number of multiplications in the call. Equal widths count once, and a square matrix is cubed."""
    widths, work = set(), 1
    for group in context.seed.groups:
        size, is_square = axes.size_of(call, group), len({ref.place for ref in group}) < len(group)
        if _distance_from_last(call, group) == 0 and not is_square:
            widths.add(size)
        else:
            work *= size ** (3 if is_square else 1)
    return work * math.prod(widths)
