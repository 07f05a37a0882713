"""Variations that move the rows of one small tensor so far apart that their offsets do not fit 32 bits.

The tensor gets the key ``far_stride``, so the case stores no more than its elements. A *row* is the part of a tensor at
one index of the axis that is stretched. An *axis group* is a set of axes that must be resized together.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from goldens.arrays.dtypes import ITEM_SIZES
from goldens.mutation import axes
from goldens.mutation.generate import forms, layouts
from goldens.mutation.generate.variation import Context, Variation
from goldens.mutation.layout import Layout
from goldens.mutation.mutable_call import OUT, MutableCall, Place, position_of

MAX_SPAN_BYTES = 2**33  # an accelerator must have this much free memory, and a little more
_ROWS = (3, 4, 5)  # with two rows, the stride itself would be past 32 bits, which a kernel is more likely to check
_MAX_ROWS = 64
_ALIGNED = 64  # elements
_FIRST_INPUT_WEIGHT, _INNER_AXIS_WEIGHT, _OUT_WEIGHT = 3.0, 0.3, 0.5


def few_rows_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield the variation that gives each axis from three to five elements, where the CPU accepts that."""

    def apply() -> MutableCall:
        changed = call
        for group in context.seed.groups:
            if axes.size_of(changed, group) not in _ROWS:
                resized = axes.resized(changed, group, context.random.choice(_ROWS))
                changed = resized if context.validator.accepts(resized) else changed
        return changed

    yield Variation("size", "few rows", "", "", apply)


def far_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield a variation for each axis of each input, and of an ``out``, that puts its last row past element 2³¹."""
    if context.seed.needs_dense_inputs:
        return
    with_out = next((variation.apply() for variation in forms.out_variations(call, context)), call)
    has_out = OUT in with_out.arguments and context.validator.accepts(with_out)
    for place, operand in (with_out if has_out else call).operands.items():
        if 0 in operand.shape or ITEM_SIZES[operand.dtype] > 4 or not layouts.can_be_view(call, operand):
            continue
        weight = _OUT_WEIGHT if place[0] == OUT else _FIRST_INPUT_WEIGHT if place == next(iter(call.operands)) else 1.0
        for axis, size in enumerate(operand.shape):
            if 1 < size <= _MAX_ROWS:
                apply = partial(_stretched, with_out if place[0] == OUT else call, place, axis)
                family, factor = ("far columns", _INNER_AXIS_WEIGHT) if axis else ("far rows", 1.0)
                yield Variation("layout", family, f"far axis {axis}", position_of(place), apply, weight * factor)


def _stretched(call: MutableCall, place: Place, axis: int) -> MutableCall:
    """Return the call with ``axis`` of the tensor at ``place`` made the outermost one, and given a far stride.

    The last row starts just past element 2³². If the tensor would then span too many bytes, it is 2³¹.
    """
    operand = call.operands[place]
    rank, steps = len(operand.shape), operand.shape[axis] - 1
    last_row = min(2**32, MAX_SPAN_BYTES // ITEM_SIZES[operand.dtype])
    stride = (last_row // steps // _ALIGNED + 1) * _ALIGNED
    order = (axis, *(other for other in range(rank) if other != axis))
    layout = replace(Layout.plain(rank), order=order).with_gap(axis, _ALIGNED)
    return call.with_changes(
        {place: replace(operand, layout=layout, options={**operand.options, "far_stride": stride})}
    )
