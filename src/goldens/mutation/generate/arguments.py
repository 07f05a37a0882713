"""Variations of a call's arguments: boundary values, and values that let a kernel skip work.

Optional arguments that the call omits are added too. A *variation* is one change that ``composer`` may apply to a call.
Its *family* groups the values that probably take the same branch in a kernel. The values here are only proposals: the
CPU later rejects those that are invalid.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import chain, combinations
from typing import Any

from goldens.model.signatures import Kind, Parameter
from goldens.mutation import constraints
from goldens.mutation.generate.dtypes import DTYPE_WEIGHTS
from goldens.mutation.generate.sizes import size_argument_of
from goldens.mutation.generate.variation import Context, Variation
from goldens.mutation.layout import Layout
from goldens.mutation.mutable_call import OUT, Key, MutableCall, Symbol, describe_value, is_sequence
from goldens.mutation.operand import Operand, Recipe
from goldens.mutation.parameters import common_values, is_axis_parameter, is_in_documented_range, parameters_of
from goldens.mutation.roles import main_dtype

Choice = tuple[str, Any]  # a family, and one value in that family

# Parameters whose names start like this are not varied. They say where or how a result is stored, or promise
# something about the values. They do not choose a computation.
_IGNORED_PREFIXES = ("device", "layout", "pin_memory", "requires_grad", "generator", "non_blocking", "assume", "_")
_NUMBERS: dict[str, tuple[Any, ...]] = {
    "zero": (0, 0.0, -0.0),
    "unit": (1, -1, 1.0, True),
    "whole": (2, 3, -2, 2.0),
    "fraction": (0.5, -0.5, 2.5, -1.75, 0.1, 0.75),
    "tiny": (1e-7, 1e-12),
    "large": (300, -70000.0, 2**24 + 1, 2**31 + 5, 2**53 + 1, 1e20),
    "not finite": (math.inf, -math.inf, math.nan),
}
_COMPLEX = (1j, 1.5 - 2j)
_INTEGERS = {"zero": (0,), "unit": (1,), "small": (2, 3, 4, 5), "negative": (-1, -2, -3), "large": (17, 33, 130, 1025)}
# By family: how often it is chosen (default 1), and the chance that it hides a bug of another variation (default 0).
_WEIGHTS = {
    "zero": 2.0,
    "longest": 4.0,
    "common": 2.0,
    "tiny": 0.3,
    "large": 0.5,
    "not finite": 0.4,
    "as a tensor": 0.5,
}
_MASKING = {"zero": 0.5, "tiny": 0.3, "large": 0.3, "not finite": 0.8}
# Lowers the weight of a `dtype=`, and of a number in place of a tensor, since most cases must reach the usual kernel.
_OTHER_KERNEL_FACTOR = 0.4
_MEMORY_FORMATS = ("contiguous_format", "channels_last", "channels_last_3d", "preserve_format")
_MAX_AXES_LISTED = 5  # lists of axes are made from this many last axes


def argument_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield a variation for each other value to try for each parameter that may change."""
    for key, parameter in parameters_of(call, context.signature).items():
        if not may_vary(call, key, parameter):
            continue
        is_passed, old = key in call.arguments, call.arguments.get(key)
        if key == size_argument_of(call, context):  # sizes.py varies it, as it does the shape of an input
            continue
        factor = _OTHER_KERNEL_FACTOR if _kind_of(old, parameter) in ("dtype", "tensor") else 1.0
        for family, value in _choices(call, key, parameter, context):
            is_new = not is_passed or isinstance(value, Operand) or repr(value) != repr(old)
            if is_new and is_in_documented_range(parameter, value):
                weight = factor * DTYPE_WEIGHTS.get(family, _WEIGHTS.get(family, 1.0))
                apply = partial(call.with_changes, {(key,): value})
                name, masking = parameter.name, _MASKING.get(family, 0)
                yield Variation("argument", f"{name} {family}", describe_value(value), name, apply, weight, masking)


def may_vary(call: MutableCall, key: Key, parameter: Parameter) -> bool:
    """Return whether the argument ``key``, which ``call`` may omit, can be given another value."""
    if parameter.name.startswith(_IGNORED_PREFIXES) or parameter.name == OUT or not constraints.may_change(call, key):
        return False
    if key not in call.arguments:
        return not constraints.has_own_reference(call) and not (parameter.is_list and parameter.kind != "ints")
    return not (isinstance(old := call.arguments[key], Operand) and old.is_fixed)


def _kind_of(value: Any, parameter: Parameter) -> Kind:
    """Return the kind of values to try for ``parameter``, from its present ``value`` or else from the signature."""
    if isinstance(value, Symbol) and value.kind in ("dtype", "memory_format"):
        return "dtype" if value.kind == "dtype" else "memory_format"
    if is_sequence(value):
        return "ints" if parameter.kind != "number" and all(type(item) is int for item in value) else "other"
    if type(value) in (int, bool) and parameter.kind in ("number", "tensor"):
        return "number"
    by_type: dict[type, Kind] = {Operand: "tensor", bool: "bool", int: "int", float: "number", str: "string"}
    return by_type.get(type(value), parameter.kind)


def _choices(call: MutableCall, key: Key, parameter: Parameter, context: Context) -> Iterator[Choice]:
    """Yield the values to try for the argument ``key``, each with its family.

    Besides the fixed lists for its kind, these are the values from the op's samples, None, and a number as a 0-d
    tensor.
    """
    old = call.arguments.get(key)
    kind = _kind_of(old, parameter)
    # If the CPU runs the op itself, it can reject other types of value, so these are safe to propose.
    cpu_runs_op = not constraints.has_own_reference(call)
    if kind in ("int", "ints") and is_axis_parameter(parameter):
        yield from _axis_choices(call, may_list=cpu_runs_op or kind == "ints")
    elif kind == "int":
        yield from _integer_choices(call)
    elif kind == "ints" and old:
        yield from _list_choices(old, call, context)
    elif is_sequence(old) and old and parameter.kind in ("number", "bool"):
        yield from _item_choices(old, context)
    elif kind == "number" or (kind == "tensor" and key != 0 and cpu_runs_op and not _is_index_or_structured(old)):
        yield from ((family, value) for family, values in _NUMBERS.items() for value in values)
        yield from (("common", value) for value in common_values(parameter))
        yield from (("complex", value) for value in _COMPLEX if "complex" in main_dtype(call))
    elif kind == "bool":
        yield from (("true", True), ("false", False))
    elif kind == "string":
        yield from ((word, word) for word in context.signature.words)
    elif kind == "dtype" and cpu_runs_op:
        yield from ((name, Symbol("dtype", name)) for name in context.dtypes)
    elif kind == "memory_format":
        yield from ((name, Symbol("memory_format", name)) for name in _MEMORY_FORMATS)
    if cpu_runs_op:
        yield from (
            (value if isinstance(value, str) else "as sampled", value)
            for value in context.sample_values.get(parameter.name, ())
        )
        if key in call.arguments and key != 0:
            yield "none", None
        # Pass a number as a tensor only if an overload takes one. Otherwise torch reads the tensor's value on the
        # host, and runs the same kernel.
        takes_tensor = any(
            other.name == parameter.name and other.kind == "tensor" for other in chain(*context.signature.overloads)
        )
        if kind == "number" and takes_tensor and old is not None and (tensor := _as_tensor(old, main_dtype(call))):
            yield "as a tensor", tensor


def _is_index_or_structured(value: Any) -> bool:
    return isinstance(value, Operand) and (value.is_index or bool(value.structure))


def _as_tensor(number: Any, dtype: str) -> Operand | None:
    """Return a 0-d tensor that holds ``number``, or None if ``dtype`` is empty."""
    return Operand(dtype, (), Layout.plain(0), Recipe("constant", (number,))) if dtype else None


def _first_shape(call: MutableCall) -> tuple[int, ...]:
    """Return the shape of the call's first input tensor, or () if it has none."""
    return next((operand.shape for operand in call.inputs.values()), ())


def _axis_choices(call: MutableCall, may_list: bool) -> Iterator[Choice]:
    """Yield each axis of the first input, as a positive and a negative number. If ``may_list``, also lists of axes."""
    shape = _first_shape(call) or (1,)
    rank, longest = len(shape), shape.index(max(shape))
    yield from (("longest", axis) for axis in (longest, longest - rank))
    for axis in range(rank):
        which = "last" if axis == rank - 1 else "inner" if axis else "first"
        yield which, axis
        yield f"negative {which}", axis - rank
    if not may_list:
        return
    yield "empty list", []
    for count in range(1, rank + 1):
        for axes in combinations(range(max(rank - _MAX_AXES_LISTED, 0), rank), count):
            is_adjacent = axes[-1] - axes[0] < count
            yield "list" if is_adjacent else "list with a gap", list(axes)
            yield "list backward", [axis - rank * (number % 2 == 0) for number, axis in enumerate(reversed(axes))]


def _integer_choices(call: MutableCall) -> Iterator[Choice]:
    """Yield values for an integer argument: fixed numbers, and numbers near the axis sizes of the first input."""
    yield from ((family, value) for family, values in _INTEGERS.items() for value in values)
    for size in sorted(set(_first_shape(call))):
        yield "an axis's size", size
        yield from (("beside an axis's size", value) for value in (size - 1, size + 1, -size, -size - 1))
        yield "half an axis", size // 2


def _list_choices(old: Any, call: MutableCall, context: Context) -> Iterator[Choice]:
    """Yield values for the list of integers ``old``, such as a window size, its strides or a padding.

    Each integer choice is put in all items, and in one random item. The reversed list comes last.
    """
    for family, value in _integer_choices(call):
        changed_index = context.random.randrange(len(old))
        yield f"all {family}", type(old)([value] * len(old))
        if len(old) > 1:
            yield (
                f"one {family}",
                type(old)(value if index == changed_index else item for index, item in enumerate(old)),
            )
    yield "reversed", old[::-1]


def _item_choices(old: Any, context: Context) -> Iterator[Choice]:
    """Yield the list of flags or numbers ``old`` with one random item changed, as for the scalars of a foreach op."""
    changed_index = context.random.randrange(len(old))
    is_flag = isinstance(old[changed_index], bool)
    for family, values in ({"flipped": (not old[changed_index],)} if is_flag else _NUMBERS).items():
        value = context.random.choice(values)
        yield family, type(old)(value if index == changed_index else item for index, item in enumerate(old))
