"""Variations of the values in a call's inputs: special values in patterns, ranges, sorted values, and indices.

A *variation* is one change that ``composer`` may apply to a call. Its *family* groups the changes that probably take
the same branch in a kernel. A *recipe* is a rule that generates a tensor's values. A *refill* is a function that
returns an operand (a tensor argument) with new values. A *place* is the path to a tensor in the arguments.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

import numpy as np

from goldens.arrays import dtypes, recipes
from goldens.mutation.generate import specials
from goldens.mutation.generate.variation import Context, Variation
from goldens.mutation.mutable_call import MutableCall, Place, position_of
from goldens.mutation.operand import Operand, Recipe
from goldens.mutation.parameters import is_axis_parameter, parameters_of

Refill = Callable[[Operand], Operand]
# By family: how often it is chosen. The default is 1.
_WEIGHTS = {"poison": 2.0, "nan": 2.0, "infinity": 1.5, "ties": 1.5, "huge": 1.5, "unit": 0.5, "sparse": 0.5}
_ALL_INPUTS_FACTOR = 0.4  # multiplies the weight of a refill that is applied to several inputs at once
# By family: the chance that it hides a bug of another variation. The default is 0.
_MASKING = {"poison": 0.8, "nan": 0.5, "infinity": 0.5, "extreme": 0.5, "huge": 0.3, "sparse": 0.3}
_CONSTANT_MASKING = 0.8  # the same chance, for a tensor whose elements are all equal
_NOT_FOR_GRADIENTS = ("poison", "nan", "infinity", "extreme", "huge", "tiny")
_ACTIVATION_SIZE = 2.0
_SEVERAL, _MAX_RUN_LENGTH = 6, 70
_MAX_LITERAL_ELEMENTS = 20_000  # the limit for values that no recipe can generate, since those must be stored


def value_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield the variations of the inputs' values. A call with gradients gets only those that keep them finite."""
    for variation in _all_variations(call, context):
        if not call.grad or (variation.family not in _NOT_FOR_GRADIENTS and variation.detail != "every special"):
            yield variation


def activation_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield the variation that narrows inputs of both signs to the size of a model's activations.

    Samples often range from -9 to 9. A softmax of products of those picks one element, and its gradient vanishes.
    """
    narrowed = {
        place: replace(operand, value_range=(-_ACTIVATION_SIZE, _ACTIVATION_SIZE))
        for place, operand in _default_floats(call).items()
        if min(-operand.value_range[0], operand.value_range[1]) > _ACTIVATION_SIZE
    }
    if narrowed:
        yield Variation("values", "activations", "", "", partial(call.with_changes, narrowed))


def gradient_activation_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield ``activation_variations`` if the call checks the gradients of an op with several inputs."""
    if call.grad and len(call.inputs) > 1:
        yield from activation_variations(call, context)


def compressible_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield the variation that fills the inputs with a few whole numbers, so that a huge result compresses well."""
    refill = _refill_from(Recipe("integers", (1, 6)))
    yield Variation("values", "whole numbers", "", "", partial(_refilled, call, list(_default_floats(call)), refill))


def _default_floats(call: MutableCall) -> dict[Place, Operand]:
    """Return the floating-point inputs that still have their default values, and may get others."""
    return {
        place: operand
        for place, operand in call.inputs.items()
        if dtypes.is_inexact(operand.dtype) and operand.fill is None and not (operand.is_fixed or operand.is_unchecked)
    }


def marker_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield variations that put the value of an argument such as ``ignore_index`` into half of an index tensor.

    The argument has no effect otherwise. If the call omits it, its default is used.
    """
    for key, parameter in parameters_of(call, context.signature).items():
        marker = call.arguments.get(key, parameter.default)
        if type(marker) is not int or not parameter.name.endswith(("_index", "_idx")):
            continue
        for place, index in call.inputs.items():
            is_variable = index.is_integer_index and index.numel and not index.is_fixed and not index.is_unchecked
            if is_variable and not index.structure and marker in dtypes.integer_range(index.dtype):
                apply = partial(_refilled, call, [place], partial(_put_in_half, marker, context.random))
                yield Variation("values", "marked", f"half {parameter.name}", position_of(place), apply)


def _all_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield value variations for each input, and then for all the data inputs with the first one's dtype together.

    Inputs that are empty or fixed, or already have a recipe, are left alone. So are those whose values the CPU does not
    check.
    """
    variable_inputs = {
        place: operand
        for place, operand in call.inputs.items()
        if operand.numel and not operand.is_fixed and not operand.is_unchecked
    }
    data = {
        place: operand
        for place, operand in variable_inputs.items()
        if not operand.is_integer_index and not isinstance(operand.fill, Recipe)
    }
    for place, operand in variable_inputs.items():
        refills = (
            _index_refills(call, operand, context)
            if operand.is_integer_index
            else _data_refills(call, operand, context)
        )
        for family, detail, refill in refills if place in data or operand.is_integer_index else ():
            yield _variation(family, detail, position_of(place), partial(_refilled, call, [place], refill))
    first_data = next(iter(data.values()), None)
    same_dtype = [place for place, operand in data.items() if first_data and operand.dtype == first_data.dtype]
    for family, detail, refill in (
        _data_refills(call, first_data, context) if first_data and len(same_dtype) > 1 else ()
    ):
        yield _variation(family, detail, "inputs", partial(_refilled, call, same_dtype, refill), _ALL_INPUTS_FACTOR)


def _variation(
    family: str, detail: str, target: str, apply: Callable[[], MutableCall], factor: float = 1.0
) -> Variation:
    """Return a variation with its family's masking chance, and its family's weight times ``factor``."""
    masking = _CONSTANT_MASKING if detail.startswith("all ") else _MASKING.get(family, 0)
    return Variation("values", family, detail, target, apply, factor * _WEIGHTS.get(family, 1.0), masking)


def _refilled(call: MutableCall, places: list[Place], refill: Refill) -> MutableCall:
    return call.with_changes({place: refill(call.inputs[place]) for place in places})


def _refill_from(recipe: Recipe) -> Refill:
    return partial(replace, fill=recipe)


def _data_refills(call: MutableCall, operand: Operand, context: Context) -> Iterator[tuple[str, str, Refill]]:
    """Yield the family, the detail and the refill of each way to fill ``operand``, which is not an index tensor.

    Each special value is offered in two patterns, which are chosen at random.
    """
    random, numbers = context.random, _numbers_among_arguments(call, context)
    for family, name, recipe in specials.special_ranges(operand.dtype):
        yield family, name, _refill_from(recipe)
    for family, values in specials.special_values(operand.dtype).items():
        for name, value in values.items():
            for pattern in random.sample(list(_PATTERNS), 2):
                yield family, f"{pattern} {name}", partial(_PATTERNS[pattern], value, random)
    # A zero factor or an empty input lets a kernel skip work. Values that it need not read must not reach the result.
    if 0 in numbers or any(not other.numel for other in call.inputs.values()):
        for family in ("nan", "infinity"):
            for name, value in specials.special_values(operand.dtype).get(family, {}).items():
                yield "poison", f"half {name}", partial(_put_in_half, value, random)
    for number in _representable_in(operand.dtype, numbers):
        yield "ties", "equal to an argument", partial(_put_in_half, number, random)
    if operand.numel > _MAX_LITERAL_ELEMENTS or operand.structure:
        return
    if operand.shape and "complex" not in operand.dtype:
        yield "ordered", "ascending", partial(replace, structure="ascending")
        yield "ordered", "descending", partial(replace, structure="descending")
    if operand.dtype == "bool":  # PyTorch's own tests require that every nonzero byte counts as true
        yield "odd bytes", "0 and 2", partial(_with_bool_bytes, (0, 2))
        yield "odd bytes", "any", partial(_with_bool_bytes, (0, 0, 0, 1, 2, 3, 128, 255))


def _numbers_among_arguments(call: MutableCall, context: Context) -> list[Any]:
    """Return the call's numeric arguments other than axes, such as a factor, a bound, a threshold or a fill value."""
    parameters = parameters_of(call, context.signature)
    return [
        leaf
        for place, leaf in call.leaves.items()
        if type(leaf) in (int, float) and not is_axis_parameter(parameters[place[0]])
    ]


def _representable_in(dtype: str, numbers: list[Any]) -> list[Any]:
    """Return all ``numbers`` as floats for a floating-point or complex ``dtype``, or else the ints in its range."""
    if dtypes.is_inexact(dtype):
        return [float(number) for number in numbers]
    return [number for number in numbers if type(number) is int and number in dtypes.integer_range(dtype)]


def _with_value_at(operand: Operand, value: Any, indices: Any) -> Operand:
    """Return ``operand`` with values from its recipe, except for ``value`` at these row-major ``indices``."""
    return replace(operand, fill=replace(operand.recipe, planted=tuple((index, value) for index in sorted(indices))))


def _put_in_one(value: Any, random: Random, operand: Operand) -> Operand:
    """Put ``value`` in the first, the last or a random element.

    The ends matter, because a kernel starts its accumulator at one end and handles a partial vector at the other.
    """
    return _with_value_at(operand, value, [random.choice([0, operand.numel - 1, random.randrange(operand.numel)])])


def _put_in_several(value: Any, random: Random, operand: Operand) -> Operand:
    """Put ``value`` in a few random elements: about a third of them, and at most ``_SEVERAL``."""
    return _with_value_at(
        operand, value, random.sample(range(operand.numel), min(_SEVERAL, math.ceil(operand.numel / 3)))
    )


def _put_in_run(value: Any, random: Random, operand: Operand) -> Operand:
    """Put ``value`` in a run of consecutive elements: a whole row if rows are short, or half of a single row."""
    row_length = operand.shape[-1] if operand.shape else 1
    length = min(row_length if row_length < operand.numel else math.ceil(row_length / 2), _MAX_RUN_LENGTH)
    start = random.randrange(operand.numel // length) * length
    return _with_value_at(operand, value, range(start, start + length))


def _put_in_half(value: Any, random: Random, operand: Operand) -> Operand:
    """Put ``value`` in about half of the elements. The others get a few values from the operand's recipe."""
    recipe = operand.recipe
    others = recipes.generate(recipe.kind, recipe.parameters, _SEVERAL, operand.dtype, str(random.random()))
    python_type = complex if "complex" in operand.dtype else float if dtypes.is_inexact(operand.dtype) else int
    return replace(operand, fill=Recipe("choice", (*map(python_type, others), *[value] * _SEVERAL)))


def _put_in_all(value: Any, random: Random, operand: Operand) -> Operand:
    """Put ``value`` in every element."""
    return replace(operand, fill=Recipe("constant", (value,)))


_PATTERNS = {
    "one": _put_in_one,
    "several": _put_in_several,
    "a run of": _put_in_run,
    "half": _put_in_half,
    "all": _put_in_all,
}


def _with_bool_bytes(choices: tuple[int, ...], operand: Operand) -> Operand:
    """Return the bool ``operand`` with each element's byte picked from ``choices``, which may be above 1."""
    raw = recipes.generate("choice", choices, operand.numel, "uint8", str(operand.shape))
    return replace(operand, fill=raw.view(bool).reshape(operand.shape))


def _index_refills(call: MutableCall, index: Operand, context: Context) -> Iterator[tuple[str, str, Refill]]:
    """Yield the family, the detail and the refill of each way to fill the index tensor ``index``.

    The axis that it points into is not known. So each axis of the first data input is tried, if it is long enough for
    the present indices. The CPU rejects a wrong guess.
    """
    if isinstance(index.fill, Recipe):
        return
    data = next((operand for operand in call.inputs.values() if not operand.is_index), index)
    dtype_range = dtypes.integer_range(index.dtype)
    if not index.structure:
        yield "repeated indices", "all the same", _refill_from(Recipe("constant", (int(index.value_range[1]),)))
        for number in _representable_in(index.dtype, _numbers_among_arguments(call, context)):  # such as `ignore_index`
            yield "ties", "equal to an argument", partial(_put_in_half, number, context.random)
    for length in sorted(
        {size for size in data.shape if index.value_range[1] < size < dtype_range.stop and not index.structure}
    ):
        yield "indices", "anywhere", _refill_from(Recipe("integers", (0, length)))
        yield "repeated indices", "at both ends", _refill_from(Recipe("choice", (0, length - 1)))
        if dtype_range.start:
            yield "negative indices", "negative", _refill_from(Recipe("integers", (-length, length)))
        if index.numel <= _MAX_LITERAL_ELEMENTS:
            yield "indices", "distinct", partial(_with_distinct_indices, length)


def reaching_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield the variations of the index tensors that make them point all over their axis, up to its last element."""
    for variation in _all_variations(call, context):
        if variation.family in ("indices", "negative indices") or variation.detail == "at both ends":
            yield variation


def _with_distinct_indices(length: int, index: Operand) -> Operand:
    """Fill ``index`` with indices below ``length`` that are distinct along each axis that is no longer than that.

    They start at ``length - 1``, and go down by a step that is coprime to ``length``, wrapping around.
    """
    step = next(candidate for candidate in range(length // 2 + 1, 2 * length + 2) if math.gcd(candidate, length) == 1)
    coordinate_sums = np.indices(index.shape).sum(axis=0)
    return replace(index, fill=np.asarray(length - 1 - coordinate_sums * step % length, index.dtype))
