"""Building a program around a sample call of an op, for an op that no table of steps has.

The sample is a valid call from OpInfo or from the store. Its tensors keep their shapes and values, so it stays valid.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from goldens.model.ops import is_function_or_program, short_name
from goldens.mutation import constraints
from goldens.mutation.layout import Layout
from goldens.mutation.mutable_call import OUT, MutableCall, is_sequence
from goldens.mutation.operand import Operand, widened
from goldens.mutation.programs.builder import MAX_ELEMENTS, Builder, Value
from goldens.mutation.programs.themes import continue_from
from goldens.mutation.roles import main_dtype, with_data_dtype, with_roles


def usable_samples(calls: Iterable[MutableCall], in_place: bool) -> list[MutableCall]:
    """Return those ``calls`` that can be part of a program: small, plain calls that the CPU computes.

    With ``in_place``, each is changed to its op's in-place method.
    """
    return [
        with_roles(replace(call, op=f"torch.Tensor.{short_name(call.op)}_") if in_place else call)
        for call in calls
        if not (is_function_or_program(call.op) or call.raises or call.compare or constraints.has_own_reference(call))
        and OUT not in call.arguments
        and call.operands
        and all(map(_is_small_and_finite, call.operands.values()))
    ]


def _is_small_and_finite(operand: Operand) -> bool:
    """Return whether ``operand`` suits a program. A NaN would spread, and hide what the later calls do."""
    return 0 < operand.numel <= MAX_ELEMENTS and bool(np.isfinite(widened(operand.values(""))).all())


def add_sample(builder: Builder, sample: MutableCall) -> None:
    """Add the call ``sample`` in one of the builder's dtypes, and steps on its result. Raise ``Unfit`` if it fails."""
    if main_dtype(sample) not in builder.dtypes or builder.chance(0.5):
        sample = with_data_dtype(sample, builder.pick(*builder.dtypes))

    def as_argument(value: Any) -> Any:
        if is_sequence(value):
            return type(value)(map(as_argument, value))
        return _computed(builder, value) if isinstance(value, Operand) else value

    arguments = {key: as_argument(value) for key, value in sample.arguments.items()}
    args = [value for key, value in arguments.items() if isinstance(key, int)]
    kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
    results = builder.results(sample.op, *args, **kwargs)
    builder.keep(*results)
    continue_from(builder, results[0])


def _computed(builder: Builder, operand: Operand) -> Value:
    """Return a tensor with the values of ``operand``. The program may get it by undoing a flip or a transpose."""
    values, rank = operand.values(""), len(operand.shape)

    def stored(array: Any) -> Value:
        options = {"host": True} if operand.options.get("host") else {}
        return builder.argument(Operand(operand.dtype, array.shape, Layout.plain(rank), array.copy(), options=options))

    if operand.is_index or not rank or builder.chance(0.3):
        return stored(values)
    axis = builder.random.randrange(rank)
    if axis and builder.chance(0.6):
        return builder.call("torch.transpose", stored(np.swapaxes(values, 0, axis)), 0, axis)
    return builder.call("torch.flip", stored(np.flip(values, axis)), [axis])
