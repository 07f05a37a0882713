"""Variations of the memory layout of a call's inputs: permuted, strided, offset, expanded and so on.

A *variation* is one change that ``composer`` may apply to a call. Its *family* groups the layouts that probably take
the same branch in a kernel. A *gap* is the number of elements by which an axis's stride exceeds its dense stride. A
*slab* is the part of a tensor at one index of its outermost axis. A *place* is the path to a tensor in the arguments.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from goldens.model import rejections
from goldens.model.npu import BASE_FORMATS
from goldens.mutation.generate.variation import Context, Variation
from goldens.mutation.layout import Layout, Shape
from goldens.mutation.mutable_call import MutableCall, Place, position_of
from goldens.mutation.operand import Operand
from goldens.mutation.validator import Validator

Arrange = Callable[[Shape], Layout]  # makes a layout for a given shape
_SHARING_FAMILIES = ("expanded", "overlapping")  # elements share memory, so they cannot hold arbitrary values
_ALIGNED = 64  # elements: a whole number of vectors in any dtype


def _plain(shape: Shape) -> Layout:
    return Layout.plain(len(shape))


def _ordered(order: Callable[[list[int]], list[int]]) -> Arrange:
    """Return a layout maker that stores the axes in the order ``order(axes)``, from outermost to innermost."""
    return lambda shape: replace(_plain(shape), order=tuple(order(list(range(len(shape))))))


def _expanded(select: Callable[[list[int]], list[int]]) -> Arrange:
    """Return a layout maker that gives stride 0 to the axes ``select(axes)``."""
    return lambda shape: replace(_plain(shape), expanded=frozenset(select(list(range(len(shape))))))


def _gapped(axis: int, gap: Callable[[Shape], int], base: Arrange = _plain) -> Arrange:
    """Return a layout maker like ``base``, with a gap of ``gap(shape)`` on ``axis``."""
    return lambda shape: base(shape).with_gap(axis, gap(shape))


def _shifted(offset: int, base: Arrange = _plain) -> Arrange:
    """Return a layout maker like ``base``, with this storage ``offset``."""
    return lambda shape: replace(base(shape), offset=offset)


def _without_first_slab(base: Arrange) -> Arrange:
    """Return a layout maker like ``base``, which starts one slab into its storage, as ``x[1:]`` does."""
    return lambda shape: replace(base(shape), offset=max(base(shape).strides(shape)))


def _first_stride(shape: Shape) -> int:
    return _plain(shape).strides(shape)[0]


_TRANSPOSED = _ordered(lambda axes: [*axes[:-2], axes[-1], axes[-2]])
_REVERSED = _ordered(lambda axes: axes[::-1])
_CHANNELS_LAST = _ordered(lambda axes: [0, *axes[2:], 1])
# By family and name: the least rank that the layout needs, and the function that makes it.
_LAYOUTS: dict[tuple[str, str], tuple[int, Arrange]] = {
    ("permuted", "transposed"): (2, _TRANSPOSED),
    ("permuted", "reversed"): (3, _REVERSED),
    ("permuted", "first two swapped"): (3, _ordered(lambda axes: [1, 0, *axes[2:]])),
    ("channels last", "channels last"): (3, _CHANNELS_LAST),
    ("strided", "every second"): (1, _gapped(-1, lambda shape: 1)),
    ("strided", "every third"): (1, _shifted(1, _gapped(-1, lambda shape: 2))),
    ("strided", "permuted with gaps"): (2, _shifted(3, _gapped(0, lambda _: 1, _gapped(-1, lambda _: 1, _REVERSED)))),
    ("padded", "part of each row"): (2, _shifted(1, _gapped(-2, lambda shape: 3))),
    ("padded", "half of each row"): (2, _gapped(-2, lambda shape: shape[-1])),
    ("padded", "every second slab"): (3, _gapped(0, _first_stride)),
    # A kernel that recognises an order of axes may wrongly assume that the tensor fills its storage.
    ("part of permuted", "part of each column"): (2, _gapped(-1, lambda shape: 3, _TRANSPOSED)),
    ("part of permuted", "later columns"): (2, _without_first_slab(_TRANSPOSED)),
    ("part of channels last", "some channels"): (3, _gapped(-1, lambda shape: 3, _CHANNELS_LAST)),
    ("part of channels last", "later samples"): (3, _without_first_slab(_CHANNELS_LAST)),
    ("offset", "by one element"): (0, _shifted(1)),
    ("offset", "by three elements"): (1, _shifted(3)),
    ("aligned offset", "by a row"): (2, _without_first_slab(_plain)),
    ("aligned offset", "by whole vectors"): (1, _shifted(_ALIGNED)),
    ("expanded", "first axis"): (2, _expanded(lambda axes: axes[:1])),
    ("expanded", "second axis"): (3, _expanded(lambda axes: axes[1:2])),  # as keys that several heads share
    ("expanded", "last axis"): (1, _expanded(lambda axes: axes[-1:])),
    ("expanded", "all but the last axis"): (3, _expanded(lambda axes: axes[:-1])),
    ("expanded", "every axis"): (2, _expanded(lambda axes: axes)),
    ("overlapping", "sliding windows"): (2, _gapped(-2, lambda shape: -(shape[-1] // 2))),
}
# The family of a layout that only changes strides of axes of size 1. The tensor is contiguous, but may not look so.
_ODD_STRIDES = "odd strides"
_WEIGHTS = {
    "offset": 1.3,
    **dict.fromkeys(("part of permuted", "part of channels last"), 0.5),
    **dict.fromkeys(("aligned offset", _ODD_STRIDES), 0.3),
    "overlapping": 0.1,
}
_ALL_INPUTS_FACTOR = 0.4  # multiplies the weight of a layout that is applied to several inputs at once
_MAX_BROADCAST_ELEMENTS = 4096  # if the op does not broadcast at all, its work grows with the square of this
_MASKING = {"expanded": 0.5}  # by family: the chance that it hides a bug of another variation
_PARTS_OF_COMPLEX = ("float32", "float64")  # these can have the lazy negation flag, as `z.conj().imag` has
_NEGATED_WEIGHT = 0.05


def ignores_strides(seed: MutableCall, validator: Validator) -> bool:
    """Return whether the result of the valid call ``seed`` changes if its first input has gaps, as a fused op's may."""
    places = [place for place, operand in seed.inputs.items() if operand.numel > 1][:1]
    strided = _arranged(seed, places, _LAYOUTS["strided", "every second"][1])
    return validator.validate(strided)[0].kind in (rejections.DEPENDS_ON_LAYOUT, rejections.KERNELS_DIFFER)


def layout_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield the layout variations that the op can take. If it needs dense inputs, few are left."""
    for variation in _all_variations(call, context):
        is_joint_order = variation.target == "inputs" and variation.family in ("permuted", "channels last")
        if not context.seed.needs_dense_inputs or "offset" in variation.family or is_joint_order:
            yield variation


def _all_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield layout variations for each input that is still contiguous, and then for several such inputs together."""
    variable_inputs = {
        place: operand
        for place, operand in call.inputs.items()
        if operand.layout.is_plain and can_be_view(call, operand)
    }
    # A kernel that takes a written tensor for a dense one would write past a buffer whose elements share memory.
    parameters = context.seed.parameters
    written = {place for place in variable_inputs if place[0] in parameters and parameters[place[0]].is_written}
    result_shape = next((shape for _, shape in context.validator.dry_run(call).results), ())
    for place, operand in variable_inputs.items():
        for family, name, arrange in choices(replace(operand, is_fixed=True) if place in written else operand):
            apply = partial(_arranged, call, [place], arrange)
            weight, masking = weight_of(family), _MASKING.get(family, 0)
            yield Variation("layout", family, name, position_of(place), apply, weight, masking)
        if place not in written and (broadcast := _expanded_to_result(operand, result_shape)):
            apply = partial(call.with_changes, {place: broadcast})
            yield Variation("layout", "broadcast", "to the result", position_of(place), apply)
        if "complex" in operand.dtype and not operand.is_fixed:
            yield Variation(
                "layout", "lazy", "conjugate", position_of(place), partial(_with_lazy_flag, call, place, "conj")
            )
        if operand.dtype in _PARTS_OF_COMPLEX and not operand.is_fixed and not operand.structure:
            apply = partial(_with_lazy_flag, call, place, "neg")
            yield Variation("layout", "lazily negated", "negated", position_of(place), apply, _NEGATED_WEIGHT)
    if len(variable_inputs) > 1:
        yield from _joint_variations(call, variable_inputs)


def choices(operand: Operand) -> Iterator[tuple[str, str, Arrange]]:
    """Yield the family, the name and the layout maker of each layout that ``operand`` can have.

    An operand with fixed or structured values (such as sorted ones) gets no layout in which elements share memory.
    """
    must_keep_values = operand.is_fixed or operand.structure
    for (family, name), (min_rank, arrange) in _LAYOUTS.items():
        if len(operand.shape) >= min_rank and not (must_keep_values and family in _SHARING_FAMILIES):
            yield family if _moves_elements(operand.shape, arrange) else _ODD_STRIDES, name, arrange


def weight_of(family: str) -> float:
    """Return how often a ``family`` of layouts should be chosen. The usual weight is 1."""
    return _WEIGHTS.get(family, 1.0)


def _expanded_to_result(operand: Operand, result_shape: Shape) -> Operand | None:
    """Return ``operand`` expanded to ``result_shape`` with zero strides, or None if that is not possible or useful.

    Most zero strides in practice come from a caller that expands a small tensor. An operand that has the result's shape
    already is expanded along its first axis.
    """
    shape = (
        (1, *result_shape[1:])
        if operand.shape == result_shape
        else (1,) * (len(result_shape) - len(operand.shape)) + operand.shape
    )
    fits = len(shape) == len(result_shape) and all(
        size in (1, result_size) for size, result_size in zip(shape, result_shape)
    )
    if (
        not fits
        or shape == result_shape
        or not 0 < math.prod(result_shape) <= _MAX_BROADCAST_ELEMENTS
        or operand.is_fixed
        or operand.structure
    ):
        return None
    expanded = frozenset(axis for axis, size in enumerate(shape) if size != result_shape[axis])
    return replace(operand.reshaped(result_shape), layout=replace(Layout.plain(len(result_shape)), expanded=expanded))


def _moves_elements(shape: Shape, arrange: Arrange) -> bool:
    """Return whether ``arrange`` puts any element of ``shape`` elsewhere than the contiguous layout does."""
    layout, plain = arrange(shape), Layout.plain(len(shape))
    axes = zip(shape, layout.strides(shape), plain.strides(shape))
    return layout.offset > 0 or any(size > 1 and stride != dense for size, stride, dense in axes)


def can_be_view(call: MutableCall, operand: Operand) -> bool:
    """Return False if the operand has an NPU private format, since only a whole tensor can have such a format."""
    return operand.options.get("format", call.npu.format) in (None, -1, *BASE_FORMATS)


def _joint_variations(call: MutableCall, variable_inputs: dict[Place, Operand]) -> Iterator[Variation]:
    """Yield variations that give several inputs the same layout, or pass the first input a second time.

    A kernel may have a fast path for inputs that all have the same layout.
    """
    first_place, first_input = next(iter(variable_inputs.items()))
    for family, name, arrange in choices(first_input):
        same_rank = [
            place for place, operand in variable_inputs.items() if len(operand.shape) == len(first_input.shape)
        ]
        if len(same_rank) > 1 and family not in _SHARING_FAMILIES:
            apply = partial(_arranged, call, same_rank, arrange)
            yield Variation("layout", family, name, "inputs", apply, _ALL_INPUTS_FACTOR * weight_of(family))
    for place, operand in variable_inputs.items():
        traits = operand.shape, operand.dtype, operand.options, operand.structure
        is_same = traits == (first_input.shape, first_input.dtype, first_input.options, first_input.structure)
        if place != first_place and is_same and not operand.is_fixed:
            apply = partial(call.with_changes, {place: replace(operand, same_as=position_of(first_place))})
            yield Variation("layout", "passed twice", f"is {position_of(first_place)}", position_of(place), apply, 0.3)


def _arranged(call: MutableCall, places: list[Place], arrange: Arrange) -> MutableCall:
    """Return the call with the layout from ``arrange`` on each input at ``places``."""
    return call.with_changes(
        {place: replace(call.inputs[place], layout=arrange(call.inputs[place].shape)) for place in places}
    )


def _with_lazy_flag(call: MutableCall, place: Place, flag: str) -> MutableCall:
    """Return the call with torch's lazy "conj" or "neg" ``flag`` set on the input at ``place``."""
    operand = call.inputs[place]
    return call.with_changes({place: replace(operand, options={**operand.options, flag: True})})
