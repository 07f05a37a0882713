"""Variations that make a case check gradients: which inputs get one, and the layout of the incoming gradient.

A *variation* is one change that ``composer`` may apply to a call. A *place* is the path to a tensor in the arguments.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from goldens.arrays.dtypes import is_inexact
from goldens.model.case import GRAD_LAYOUTS
from goldens.model.ops import is_function_or_program
from goldens.mutation import constraints
from goldens.mutation.generate.variation import Context, Variation
from goldens.mutation.mutable_call import MutableCall, Place, position_of
from goldens.mutation.validator import Validator

_SUBSET_WEIGHT = 0.2  # a backward kernel has a branch for each gradient that it may leave out, but most calls want all


def differentiable_inputs(seed: MutableCall, validator: Validator) -> list[Place]:
    """Return the places of the inputs of the valid call ``seed`` whose gradients the CPU computes.

    A user's function, a program or an op with its own reference may stand for a kernel that has no backward pass. So
    for those, only the inputs whose gradients the seed checks already are returned.
    """
    if is_function_or_program(seed.op) or constraints.has_own_reference(seed) or seed.compare:
        return [place for place in seed.inputs if position_of(place) in seed.grad]
    return [
        place
        for place, operand in seed.inputs.items()
        if is_inexact(operand.dtype) and validator.accepts(_with_gradients(seed, [place]))
    ]


def gradient_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield variations that check the gradients of all inputs, of each single input, and of all but the first."""
    places = [
        place for place in context.seed.differentiable if place in call.inputs and is_inexact(call.inputs[place].dtype)
    ]
    subsets = {f"only {position_of(place)}": [place] for place in places if len(places) > 1}
    subsets |= {"all but the first": places[1:]} if len(places) > 2 else {}
    if places:
        yield Variation("gradient", "all inputs", "", "", partial(_with_gradients, call, places))
    for family, subset in subsets.items():
        yield Variation("gradient", family, "", "", partial(_with_gradients, call, subset), _SUBSET_WEIGHT)


def incoming_layout_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield a variation for each layout of the incoming gradient, if the call checks gradients."""
    for layout in GRAD_LAYOUTS if call.grad else ():
        yield Variation("layout", layout, layout, "incoming gradient", partial(replace, call, grad_layout=layout))


def _with_gradients(call: MutableCall, places: list[Place]) -> MutableCall:
    return replace(call, grad=tuple(map(position_of, places)))
