"""Calls that must raise, made by breaking one rule in a valid call.

That the CPU raises does not show that every device should, since the CPU has limits of its own, such as a missing
dtype. So only the rules that torch documents for all devices are broken: the range of an axis, of an index or of a
number, and the agreement of shapes. The CPU's message must also say that such a rule was broken.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from goldens.arrays import dtypes
from goldens.model import rejections
from goldens.model.ops import is_extension_op, is_function_or_program
from goldens.model.tasks import DryRunResult
from goldens.mutation import axes, constraints
from goldens.mutation.generate.variation import Context, Variation
from goldens.mutation.mutable_call import MutableCall, Place, position_of
from goldens.mutation.operand import Operand
from goldens.mutation.parameters import is_axis_parameter

_BROKEN_RULE = re.compile(
    r"out of (range|bound)|must|should|expect|has "
    r"to|require|mismatch|match|invalid|cannot|can't|negative|too (large|small)"
    r"|larger than|greater than|exceed|unsupported operation|multiple times|inconsistent",
    re.IGNORECASE,
)
_LIMIT_OF_THE_CPU = re.compile(
    r"^(TypeError|NotImplemented|AttributeError)|\bcpu\b|_cpu|implement|support(ed|s)?\b(?! operation)|mkl|dnn|lapack"
    r"|internal assert|alloc|overflow",
    re.IGNORECASE,
)
_FAR_PAST = 1000  # elements past the end: for a kernel that rounds its bounds up, and still near mapped memory
_INDEX_WEIGHT = 2.0  # this check is in each device's own kernel, where the others are mostly in shared code


def may_be_broken(call: MutableCall) -> bool:
    """Return whether ``call`` is of one of torch's own ops. Nothing says what another op must refuse."""
    is_users = is_function_or_program(call.op) or is_extension_op(call.op)
    return not is_users and not constraints.has_own_reference(call) and not call.compare


def is_documented_refusal(outcome: DryRunResult) -> bool:
    """Return whether a dry run raised because a rule of the op was broken, and not because of a limit of the CPU."""
    return (
        outcome.kind == rejections.RAISES_ON_CPU
        and bool(_BROKEN_RULE.search(outcome.reason))
        and not _LIMIT_OF_THE_CPU.search(outcome.reason)
    )


def as_raising(call: MutableCall) -> MutableCall:
    """Return ``call`` as one that must raise. Any class of exception will do."""
    return replace(call, raises=rejections.ANY_EXCEPTION, grad=())


def breaking_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield changes that may make the valid ``call`` invalid. The caller must check that the CPU refuses the result."""
    if not may_be_broken(call):
        return
    sizes = sorted({size for operand in call.inputs.values() if not operand.is_index for size in operand.shape})
    rank = max((len(operand.shape) for operand in call.inputs.values()), default=0)
    for place, leaf in call.leaves.items():
        parameter = context.seed.parameters.get(place[0])
        if not parameter or type(leaf) not in (int, float):
            continue
        if is_axis_parameter(parameter):
            wrong = {"axis too high": max(rank, 1) + 1, "axis too low": -max(rank, 1) - 2}
        else:
            wrong = {"negative": type(leaf)(-2), "zero": type(leaf)(0), "too large": type(leaf)(max([1, *sizes]) + 1)}
        for family, value in wrong.items():
            yield Variation("error", family, str(value), parameter.name, partial(call.with_changes, {place: value}))
    for group in axes.intact_groups(call, context.seed.groups):
        size, label = axes.size_of(call, group), axes.label_of(call, group)
        if len(group) > 1 and size > 1:
            member = context.random.choice(group)
            yield Variation("error", "sizes differ", label, "shapes", partial(axes.resized, call, (member,), size + 1))
        yield Variation("error", "empty axis", label, "shapes", partial(axes.resized, call, group, 0), 0.5)
    counts = [leaf for leaf in call.leaves.values() if type(leaf) is int and leaf > 1]
    for place, operand in call.inputs.items():
        if operand.numel and not operand.is_unchecked and not operand.is_fixed and operand.dtype != "bool":
            yield from _value_variations(call, place, sorted({*sizes, *counts}))


def _value_variations(call: MutableCall, place: Place, sizes: list[int]) -> Iterator[Variation]:
    """Yield changes of the last element of the input at ``place``. ``sizes`` are the bounds that an index may have."""
    operand = call.inputs[place]
    if dtypes.is_inexact(operand.dtype):
        wrong: list[tuple[str, float]] = [("value out of range", value) for value in (-1.0, 2.0)]  # for a probability
    else:
        above_the_values = [size for size in sizes if size > operand.value_range[1]]
        wrong = [("index just too high", size) for size in above_the_values[:1]]
        wrong += [("index too high", size + step) for size in sizes[-1:] for step in (0, _FAR_PAST)]
        wrong += [("index too low", value) for value in (-1, -max([0, *sizes]) - 1)]
        wrong = [(family, value) for family, value in wrong if value in dtypes.integer_range(operand.dtype)]
    for family, value in wrong:
        apply = partial(_with_last_element, call, place, operand, value)
        weight = 0.5 if dtypes.is_inexact(operand.dtype) else _INDEX_WEIGHT
        yield Variation("error", family, str(value), position_of(place), apply, weight)


def _with_last_element(call: MutableCall, place: Place, operand: Operand, value: float) -> MutableCall:
    values = np.array(operand.values(position_of(place)))
    values.reshape(-1)[-1] = value
    return call.with_changes({place: replace(operand, fill=values, structure="")})
