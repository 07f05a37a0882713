"""Variations of an op's lists of tensors, as foreach ops, fused optimizers and ``cat`` take them.

A kernel for such an op packs a limited number of tensors into one launch, cuts each tensor into chunks, and may group
the tensors by dtype. Item *i* of each of the call's lists belongs to one *column*, such as a parameter with its
gradient and its moments. A longer list gets copies of the present columns.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from goldens.arrays.dtypes import is_inexact
from goldens.mutation import constraints, ranks
from goldens.mutation.generate.variation import Context, Variation
from goldens.mutation.mutable_call import OUT, Key, MutableCall, Place, is_sequence, position_of
from goldens.mutation.operand import Operand, Recipe

Column = dict[Key, Any]  # one item of each list

# For each family: its lengths, and its weight. Launches commonly hold 24, 30, 36, 48, 64 or 110 tensors.
_LENGTHS = {
    "one tensor": ((1,), 1.0),
    "several tensors": ((3, 4, 5, 7, 9), 3.0),
    "many tensors": ((37, 49, 65, 150, 150), 0.35),
}
_MIXED_SIZES = (1, 1, 2, 3, 5, 8, 17, 33, 64, 100)
_CHUNK_ELEMENTS = 2**16  # kernels commonly cut a tensor into chunks of this size
_MAX_ELEMENTS = 2**17  # in the first tensors of all columns together
_MAX_TENSORS = 400  # in all lists together
_MIXED_DTYPES = ("float32", "float16", "bfloat16", "float64")


def list_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield variations of the length of the call's lists, with equal sizes, mixed sizes or mixed dtypes."""
    columns = _columns_of(call, context)
    if not columns or constraints.has_own_reference(call) or OUT in call.arguments:
        return
    smallest = min(range(len(columns)), key=lambda index: _first_tensor(columns[index]).numel)
    for family, (lengths, weight) in _LENGTHS.items():
        length = context.random.choice([count for count in lengths if count * len(columns[0]) <= _MAX_TENSORS] or [1])
        if (length - len(columns)) * _first_tensor(columns[smallest]).numel > _MAX_ELEMENTS:
            continue
        mixtures = _MIXTURES if length > len(columns) else {"equal": _MIXTURES["equal"]}
        for mixture, (change, factor) in mixtures.items():
            apply = partial(_with_length, call, columns, smallest, length, partial(change, call, context))
            yield Variation("list", f"{family} {mixture}", str(length), "length", apply, weight * factor)


def skipped_step_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield the variation that sets ``found_inf``, with which a fused optimizer must change nothing.

    It must be a case's last variation, because the CPU then checks none of the other arguments.
    """
    if isinstance(flag := call.arguments.get("found_inf"), Operand):
        apply = partial(call.with_changes, {("found_inf",): replace(flag, fill=Recipe("constant", (1,)))})
        yield Variation("argument", "found_inf set", "1", "found_inf", apply, masking=1.0)


def _columns_of(call: MutableCall, context: Context) -> list[Column]:
    """Return the columns of the call's first list of data tensors, and of its other lists of the same length.

    Lists of sizes or axes are no part of a column, and neither are lists of indices.
    """
    lists = {key: value for key, value in call.arguments.items() if is_sequence(value) and value}
    of_tensors = [
        key
        for key, value in lists.items()
        if all(isinstance(item, Operand) and (item.is_fixed or not item.is_index) for item in value)
    ]
    parameters = context.seed.parameters
    of_numbers = [key for key in lists if key in parameters and parameters[key].kind == "number"]
    length = len(lists[of_tensors[0]]) if of_tensors else 0
    keys = [key for key in (*of_tensors, *of_numbers) if len(lists[key]) == length]
    return [{key: lists[key][index] for key in keys} for index in range(length)]


def _first_tensor(column: Column) -> Operand:
    tensor: Operand = next(iter(column.values()))
    return tensor


def _with_length(
    call: MutableCall, columns: list[Column], copied: int, length: int, change: Callable[[Column, int], Column]
) -> MutableCall:
    """Return the call with ``length`` columns. Each new one is ``change`` of a copy of the column ``copied``.

    ``change`` also takes the number of columns that follow the new one. A copy gets a gradient if the original has one.
    """
    template = {
        key: replace(item, same_as="") if isinstance(item, Operand) else item for key, item in columns[copied].items()
    }
    added = range(len(columns), length)
    columns = [*columns[:length], *(change(template, length - 1 - index) for index in added)]
    with_gradients = [key for key in template if position_of((key, copied)) in call.grad]
    grad = (*call.grad, *(position_of((key, index)) for key in with_gradients for index in added))
    changes: dict[Place, Any] = {
        (key,): type(call.arguments[key])(column[key] for column in columns) for key in template
    }
    return replace(call.with_changes(changes), grad=grad)


def _resized(call: MutableCall, context: Context, column: Column, size: Callable[[int], int]) -> Column:
    """Return ``column`` with one axis resized: the one that an argument such as ``dim`` names, or else the first.

    ``size`` takes the number of elements at one index of that axis, and returns its new length. Tensors with another
    shape than the first one, such as a count of steps, stay as they are.
    """
    first = _first_tensor(column)
    if not first.numel or not first.shape:
        return column
    axis = next(iter(ranks.named_axes(call, context.seed.parameters)), 0) % len(first.shape)
    length = size(first.numel // first.shape[axis])
    return {
        key: item.resized(axis, length) if isinstance(item, Operand) and item.shape == first.shape else item
        for key, item in column.items()
    }


def _equal(call: MutableCall, context: Context, column: Column, following: int) -> Column:
    return column


def _mixed_sizes(call: MutableCall, context: Context, column: Column, following: int) -> Column:
    return _resized(call, context, column, lambda row: context.random.choice(_MIXED_SIZES) if row < 64 else 1)


def _some_empty(call: MutableCall, context: Context, column: Column, following: int) -> Column:
    is_empty = following == 1 or context.random.random() < (0.1 if following else 0.5)
    return _resized(call, context, column, lambda row: 0) if is_empty else column


def _one_long(call: MutableCall, context: Context, column: Column, following: int) -> Column:
    return column if following else _resized(call, context, column, lambda row: _CHUNK_ELEMENTS // row + 3)


def _mixed_dtypes(call: MutableCall, context: Context, column: Column, following: int) -> Column:
    present = _first_tensor(column).dtype
    dtype = context.random.choice([name for name in _MIXED_DTYPES if name in context.dtypes] or [present])
    return {
        key: item.cast(dtype) if isinstance(item, Operand) and is_inexact(item.dtype) and not item.is_fixed else item
        for key, item in column.items()
    }


# How the new columns differ from the one that they copy, and how often each way is chosen.
_MIXTURES = {
    "equal": (_equal, 0.5),
    "of mixed sizes": (_mixed_sizes, 1.0),
    "and empty ones": (_some_empty, 0.6),
    "and a long one": (_one_long, 0.15),
    "of mixed dtypes": (_mixed_dtypes, 0.6),
}
