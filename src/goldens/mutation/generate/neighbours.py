"""Neighbours: calls that differ in one argument or one stride, and that run one after the other.

A library often caches a compiled kernel, a plan or a graph under a key that describes the call. If the key leaves
something out, the second of two such calls gets the first one's kernel. Each neighbour differs in one thing from the
call before it. That exposes a cache that keeps every key, and also one that keeps only the last.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from goldens.mutation import axes
from goldens.mutation.generate import arguments, dtypes, layouts
from goldens.mutation.generate.variation import Context, Variation
from goldens.mutation.mutable_call import MutableCall
from goldens.mutation.parameters import is_in_documented_range, parameters_of

# Values of these families would hide a wrong result, or take another kernel in any case.
_UNUSED_FAMILIES = (
    "not finite",
    "large",
    "as a tensor",
    "complex",
    "lazy",
    "lazily negated",
    "broadcast",
    "passed twice",
)
_FIRST_SIZES = (6, 30)
_ARGUMENT_WEIGHT, _NEARBY_WEIGHT, _STRIDE_WEIGHT, _OTHER_WEIGHT = 3.0, 1.5, 1.5, 0.4


def unused_size_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield variations that give one axis a random short size, so that a chain starts from a new call."""
    for group in context.seed.groups:
        size = context.random.randrange(*_FIRST_SIZES)
        yield Variation(
            "size", "short", str(size), axes.label_of(call, group), partial(axes.resized, call, group, size)
        )


def neighbour_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield the changes of one thing in ``call``: an argument, an input's strides or offset, one size, or the dtype.

    All the changes of one target are one family, so that the chains of an op soon change every target.
    """
    for variation in arguments.argument_variations(call, context):
        if not variation.family.endswith(_UNUSED_FAMILIES):
            yield _as_neighbour(variation, "argument", _ARGUMENT_WEIGHT)
    for key, parameter in parameters_of(call, context.signature).items():
        number = call.arguments.get(key)
        is_number = type(number) is float or (type(number) is int and parameter.kind in ("number", "tensor"))
        for family, nearby in _nearby_numbers(number).items() if is_number else ():
            if arguments.may_vary(call, key, parameter) and is_in_documented_range(parameter, nearby):
                apply = partial(call.with_changes, {(key,): nearby})
                yield Variation("neighbour", family, str(nearby), parameter.name, apply, _NEARBY_WEIGHT)
    for variation in layouts.layout_variations(call, context):
        if variation.target != "inputs" and variation.family not in _UNUSED_FAMILIES:
            yield _as_neighbour(variation, "offset" if "offset" in variation.family else "strides", _STRIDE_WEIGHT)
    for group in axes.intact_groups(call, context.seed.groups):
        size = axes.size_of(call, group) + 1
        apply = partial(axes.resized, call, group, size)
        yield Variation("neighbour", "size", str(size), axes.label_of(call, group), apply, _OTHER_WEIGHT / 2)
    for variation in dtypes.dtype_variations(call, context):
        if variation.family in dtypes.MODEL_DTYPES:
            yield _as_neighbour(variation._replace(target="dtype"), "dtype", _OTHER_WEIGHT)


def _nearby_numbers(number: Any) -> dict[str, float]:
    """Return, by family, numbers that a key may not tell from ``number`` if it rounds them or prints them."""
    return {"nearby number": number * (1 + 2.0**-7), "next float32": number + max(abs(number), 1) * 2.0**-23}


def _as_neighbour(variation: Variation, family: str, weight: float) -> Variation:
    return variation._replace(kind="neighbour", family=family, weight=weight, masking=0.0)
