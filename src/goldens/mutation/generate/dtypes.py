"""Variations of a call's dtypes: all the data in each dtype, and one input in another dtype, to test promotion.

A *variation* is one change that ``composer`` may apply to a call. A call's *data* is its input tensors other than
indices and masks. A *place* is the path to a tensor in the arguments.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from goldens.arrays.dtypes import is_inexact
from goldens.mutation import constraints
from goldens.mutation.generate.variation import Context, Variation
from goldens.mutation.mutable_call import MutableCall, Place, Symbol, position_of
from goldens.mutation.operand import Recipe
from goldens.mutation.roles import main_dtype, with_data_dtype
from goldens.mutation.validator import Validator

# The dtypes to try, and how often each is chosen. Accelerators have their own kernels for the first dtypes here, and
# often no kernels for the last.
DTYPE_WEIGHTS = {
    **dict.fromkeys(("float32", "float16", "bfloat16"), 1.0),
    **dict.fromkeys(("int32", "int64", "bool"), 0.6),
    **dict.fromkeys(("int8", "uint8"), 0.5),
    **dict.fromkeys(("float64", "complex64"), 0.4),
    "int16": 0.2,
    **dict.fromkeys(("complex128", "uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2"), 0.008),
}
MODEL_DTYPES = ("float32", "float16", "bfloat16")
_WIDEST = "float64"
_DIVISOR_RANGE = (1, 9)  # the lowest and highest value of an integer divisor
_INDEX_DTYPES = ("int64", "int32", "uint8", "bool")


def dtype_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield a variation that casts the data to each wanted dtype. If some data is fixed, only its dtype is offered.

    For a call without data, such as ``randn``, the variation sets the argument ``dtype``.
    """
    present_dtype = main_dtype(call)
    has_fixed_data = any(operand.is_fixed and not operand.is_index for operand in call.inputs.values())
    for dtype in context.dtypes:
        weight = DTYPE_WEIGHTS.get(dtype, 1.0)
        if present_dtype and (dtype == present_dtype or not has_fixed_data):
            yield Variation("dtype", dtype, dtype, "", partial(_cast_data, call, dtype, context), weight)
        elif not present_dtype and "dtype" in context.seed.parameters and not constraints.has_own_reference(call):
            apply = partial(call.with_changes, {("dtype",): Symbol("dtype", dtype)})
            yield Variation("dtype", dtype, dtype, "", apply, weight)


def _cast_data(call: MutableCall, dtype: str, context: Context) -> MutableCall:
    """Return the call with its data in ``dtype``. In an integer or bool dtype, divisors get values without zeros."""
    cast = with_data_dtype(call, dtype)
    divisors = [] if is_inexact(dtype) else context.seed.divisors
    return cast.with_changes(
        {place: replace(cast.inputs[place], fill=None, value_range=_DIVISOR_RANGE) for place in divisors}
    )


def divisors_of(seed: MutableCall, validator: Validator) -> list[Place]:
    """Return the places of the inputs of the valid call ``seed`` in which the CPU rejects an integer zero.

    The default integer values include zero, so without this a division would get no integer cases.
    """
    if any(operand.is_fixed for operand in seed.inputs.values()) or constraints.has_own_reference(seed):
        return []
    as_integers = with_data_dtype(seed, "int32")
    data = [place for place, operand in as_integers.inputs.items() if not operand.is_index]

    def with_zeros(zeroed: Place | None) -> MutableCall:
        """Return the int32 call with zeros in the input at ``zeroed``, and ones in the other data."""
        constants = {place: Recipe("constant", (int(place != zeroed),)) for place in data}
        return as_integers.with_changes(
            {place: replace(as_integers.inputs[place], fill=recipe) for place, recipe in constants.items()}
        )

    if not validator.accepts(with_zeros(None)):
        return []
    return [place for place in data if not validator.accepts(with_zeros(place))]


def mixed_dtype_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield variations that cast one input to another dtype, if the call has several inputs."""
    for place, operand in call.inputs.items() if len(call.inputs) > 1 else ():
        if not operand.is_index and _accepts_any_dtype_by_accident(call, place, context.validator):
            continue
        for dtype in _INDEX_DTYPES if operand.is_index else context.dtypes:
            if dtype != operand.dtype and not operand.is_fixed:
                family = "other index type" if operand.is_index else f"mixed with {_category(dtype)}"
                apply = partial(_cast_one_input, call, place, dtype)
                yield Variation("dtype", family, dtype, position_of(place), apply, DTYPE_WEIGHTS.get(dtype, 1.0))


def _accepts_any_dtype_by_accident(call: MutableCall, place: Place, validator: Validator) -> bool:
    """Return whether the input at ``place`` is optional, and can be float64 without changing the results' dtypes.

    One CPU kernel may accept such an input, for example a bias, in any dtype and without promotion. Other kernels raise
    an error, so a mixed dtype there would not be a fair test.
    """
    if not validator.accepts(call.with_changes({place: None})):
        return False
    results = validator.dry_run(_cast_one_input(call, place, _WIDEST)).results
    return bool(results) and results == validator.dry_run(call).results


def _category(dtype: str) -> str:
    """Return "complex", "float", "int" or "bool" for the name of a dtype."""
    return next(category for category in ("complex", "float", "int", "bool") if category in dtype)


def _cast_one_input(call: MutableCall, place: Place, dtype: str) -> MutableCall:
    return call.with_changes({place: call.inputs[place].cast(dtype)})


def index_dtype_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield the variation that makes every int64 index tensor int32, in which a kernel may then compute offsets."""
    indices = {place: operand for place, operand in call.inputs.items() if operand.is_index and not operand.is_fixed}
    if narrowed := {place: operand.cast("int32") for place, operand in indices.items() if operand.dtype == "int64"}:
        yield Variation("dtype", "other index type", "int32", "indices", partial(call.with_changes, narrowed))
