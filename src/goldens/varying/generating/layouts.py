"""Where each operand's elements lie."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from goldens.model.npu import BASE_FORMATS
from goldens.varying.draft import Draft, Place, position_of
from goldens.varying.generating.variation import Context, Variation
from goldens.varying.layout import Arrangement, Shape
from goldens.varying.operand import Operand

Arrange = Callable[[Shape], Arrangement]
_SHARING_FAMILIES = ("expanded", "overlapping")  # several elements in one place, so not any values can be kept
_ALIGNED = 64  # elements: a whole number of vectors in any dtype


def _ordered(order: Callable[[list[int]], list[int]]) -> Arrange:
    return lambda shape: replace(Arrangement.plain(len(shape)), order=tuple(order(list(range(len(shape))))))


def _gapped(axis: int, gap: Callable[[Shape], int], offset: int = 0) -> Arrange:
    return lambda shape: replace(Arrangement.plain(len(shape)), offset=offset).with_gap(axis, gap(shape))


def _shifted(offset: Callable[[Shape], int]) -> Arrange:
    return lambda shape: replace(Arrangement.plain(len(shape)), offset=offset(shape))


def _expanded(axes: Callable[[list[int]], list[int]]) -> Arrange:
    return lambda shape: replace(Arrangement.plain(len(shape)), expanded=frozenset(axes(list(range(len(shape))))))


def _first_stride(shape: Shape) -> int:
    return Arrangement.plain(len(shape)).strides(shape)[0]


def _everything(shape: Shape) -> Arrangement:
    return replace(_ordered(lambda axes: axes[::-1])(shape), offset=3).with_gap(0, 1).with_gap(-1, 1)


# By family and name: the least rank that it needs, and how it is made.
_LAYOUTS: dict[tuple[str, str], tuple[int, Arrange]] = {
    ("permuted", "transposed"): (2, _ordered(lambda axes: [*axes[:-2], axes[-1], axes[-2]])),
    ("permuted", "reversed"): (3, _ordered(lambda axes: axes[::-1])),
    ("permuted", "first two swapped"): (3, _ordered(lambda axes: [1, 0, *axes[2:]])),
    ("channels last", "channels last"): (3, _ordered(lambda axes: [0, *axes[2:], 1])),
    ("strided", "every second"): (1, _gapped(-1, lambda shape: 1)),
    ("strided", "every third"): (1, _gapped(-1, lambda shape: 2, offset=1)),
    ("strided", "permuted with gaps"): (2, _everything),
    ("padded", "part of each row"): (2, _gapped(-2, lambda shape: 3, offset=1)),
    ("padded", "half of each row"): (2, _gapped(-2, lambda shape: shape[-1])),
    ("padded", "every second slab"): (3, _gapped(0, _first_stride)),
    ("offset", "by one element"): (0, _shifted(lambda shape: 1)),
    ("offset", "by three elements"): (1, _shifted(lambda shape: 3)),
    ("offset", "by a row"): (2, _shifted(_first_stride)),
    ("offset", "aligned"): (1, _shifted(lambda shape: _ALIGNED)),
    ("expanded", "first axis"): (2, _expanded(lambda axes: axes[:1])),
    ("expanded", "last axis"): (1, _expanded(lambda axes: axes[-1:])),
    ("expanded", "all but the last axis"): (3, _expanded(lambda axes: axes[:-1])),
    ("expanded", "every axis"): (2, _expanded(lambda axes: axes)),
    ("overlapping", "sliding windows"): (2, _gapped(-2, lambda shape: -(shape[-1] // 2))),
}
_AMBIGUOUS = "odd strides"  # of axes of size 1: the tensor is contiguous, and may look otherwise
_WEIGHTS = {"overlapping": 0.2, _AMBIGUOUS: 0.4}
_HIDES = {"expanded": 0.5}


def of_inputs(draft: Draft, scene: Context) -> Iterator[Variation]:
    free = {place: it for place, it in draft.inputs.items() if it.layout.is_plain and _takes_views(draft, it)}
    result = next((shape for _, shape in scene.referee.outline(draft).results), ())
    for place, operand in free.items():
        for family, name, arrange in choices(operand):
            apply = partial(_arranged, draft, [place], arrange)
            weight, hides = _WEIGHTS.get(family, 1.0), _HIDES.get(family, 0)
            yield Variation("layout", family, name, position_of(place), apply, weight, hides)
        if broadcast := _broadcast_beforehand(operand, result):
            apply = partial(draft.changed, {place: broadcast})
            yield Variation("layout", "broadcast", "to the result", position_of(place), apply)
        if "complex" in operand.dtype and not operand.is_fixed:
            yield Variation("layout", "lazy", "conjugate", position_of(place), partial(_conjugate, draft, place))
    if len(free) > 1:
        yield from _of_all(draft, free)


def choices(operand: Operand) -> Iterator[tuple[str, str, Arrange]]:
    keeps_values = operand.is_fixed or operand.structure
    for (family, name), (rank, arrange) in _LAYOUTS.items():
        if len(operand.shape) >= rank and not (keeps_values and family in _SHARING_FAMILIES):
            yield family if _moves_elements(operand.shape, arrange) else _AMBIGUOUS, name, arrange


def _broadcast_beforehand(operand: Operand, result: Shape) -> Operand | None:
    """Most strides of zero come from a caller that expands a small operand. One of the result's shape becomes a row."""
    shape = (1, *result[1:]) if operand.shape == result else (1,) * (len(result) - len(operand.shape)) + operand.shape
    fits = len(shape) == len(result) and all(size in (1, whole) for size, whole in zip(shape, result))
    if not fits or shape == result or 0 in result or operand.is_fixed or operand.structure:
        return None
    expanded = frozenset(axis for axis, size in enumerate(shape) if size != result[axis])
    return replace(operand.reshaped(result), layout=replace(Arrangement.plain(len(result)), expanded=expanded))


def _moves_elements(shape: Shape, arrange: Arrange) -> bool:
    layout, plain = arrange(shape), Arrangement.plain(len(shape))
    axes = zip(shape, layout.strides(shape), plain.strides(shape))
    return layout.offset > 0 or any(size > 1 and stride != dense for size, stride, dense in axes)


def _takes_views(draft: Draft, operand: Operand) -> bool:
    """An NPU's private format belongs to a whole tensor."""
    return operand.options.get("format", draft.npu.format) in (None, -1, *BASE_FORMATS)


def _of_all(draft: Draft, free: dict[Place, Operand]) -> Iterator[Variation]:
    """A kernel may have a fast path for operands that all lie alike."""
    first, leader = next(iter(free.items()))
    for family, name, arrange in choices(leader):
        alike = [place for place, it in free.items() if len(it.shape) == len(leader.shape)]
        if len(alike) > 1 and family not in _SHARING_FAMILIES:
            yield Variation("layout", family, name, "inputs", partial(_arranged, draft, alike, arrange), 0.5)
    for place, it in free.items():
        is_same = (it.shape, it.dtype, it.options, it.structure) == (
            leader.shape,
            leader.dtype,
            leader.options,
            leader.structure,
        )
        if place != first and is_same and not it.is_fixed:
            twinned = partial(draft.changed, {place: replace(it, twin=position_of(first))})
            yield Variation("layout", "passed twice", f"is {position_of(first)}", position_of(place), twinned, 0.3)


def _arranged(draft: Draft, places: list[Place], arrange: Arrange) -> Draft:
    return draft.changed(
        {place: replace(draft.inputs[place], layout=arrange(draft.inputs[place].shape)) for place in places}
    )


def _conjugate(draft: Draft, place: Place) -> Draft:
    operand = draft.inputs[place]
    return draft.changed({place: replace(operand, options={**operand.options, "conj": True})})
