"""Guessing valid calls from an op's schema, for an op that has no sample: a foreach op, or an extension's op.

Each guess gives every parameter a likely value for its type and its name, and the CPU says whether the call runs. An op
may run on a tensor that is too large, and never read the rest of it. Such a call is not valid, so it is not kept.
"""

import re
from dataclasses import replace
from itertools import cycle, islice
from random import Random
from typing import Any

import numpy as np

from goldens.errors import Unrecordable
from goldens.model import rejections
from goldens.model.signatures import Parameter, Signature
from goldens.mutation.layout import Layout, Shape
from goldens.mutation.mutable_call import Key, MutableCall, Symbol
from goldens.mutation.operand import Operand, Recipe
from goldens.mutation.parameters import common_values, is_axis_parameter, parameters_of
from goldens.mutation.validator import Validator

_MAX_GUESSES, _ENOUGH_CALLS, _MAX_CRASHES = 600, 20, 5
_PLAIN_GUESSES = (
    120  # in these first ones, all tensors are float32 and have one shape, unless their names say otherwise
)
# The shape of the first tensor. All sizes differ, so two axes are equal only where that is meant.
_SHAPES = ((6, 8), (6, 8), (3, 6, 8), (2, 3, 6, 8), (8,))
_DTYPES = ("float32",) * 4 + ("float16", "bfloat16", "int32", "int8")  # of the data, once the plain guesses have failed
_SECOND_ITEM_SHAPE = (7,)  # a list has two tensors
_INDICES = re.compile(r"(\w+_)?(index|indices|idx|ids?|target|labels?|positions?)")
# Tensors that hold one number, which an optimizer keeps in float32 whatever its data is, and their usual values.
_SINGLE_NUMBERS = {r"(\w+_)?steps?": (1, 3, 1000), "found_inf": (0,), "(grad|inv)_scale": (4,), "lr": (0.01,)}
_NOT_NEGATIVE = re.compile(r"(\w+_)?(sqs?|sums?|var|variance|std|rstd|invstd)")
_CHANCE_OF_OPTIONAL, _CHANCE_OF_EMPTY_LIST = 0.35, 0.12


def guess_calls(op: str, validator: Validator) -> list[MutableCall]:
    """Return calls of ``op`` that the CPU accepts. Raise ``Unrecordable`` if no guess is valid."""
    signature, random = validator.signature(op), Random(op)
    overloads = [overload for overload in signature.overloads if not any(map(_is_destination, overload))]
    calls: list[MutableCall] = []
    reason, crashes = "it has no schema", 0
    for number, overload in enumerate(islice(cycle(overloads), _MAX_GUESSES)):
        call = _Guess(random, signature, is_plain=number < _PLAIN_GUESSES).call(op, overload)
        outcome = validator.dry_run(call)
        if not outcome.kind and _reads_all_inputs(call, validator):
            calls.append(call)
        reason = outcome.reason if number == 0 and outcome.kind else reason
        crashes += outcome.kind in rejections.NEED_WORKER_RESTART
        if len(calls) == _ENOUGH_CALLS or crashes == _MAX_CRASHES or (calls and number == _PLAIN_GUESSES - 1):
            break
    if not calls:
        raise Unrecordable(
            rejections.RAISES_ON_CPU,
            f"no call that was guessed from its schema runs on the CPU ({reason.partition(chr(10))[0]}); "
            "write one case of it, with a reference if the CPU lacks the op, and generate --from that",
        )
    return calls


def with_roles_from_names(call: MutableCall, signature: Signature) -> MutableCall:
    """Return ``call`` with the tensors marked whose values an op may rely on, judging by their parameters' names.

    A single number, such as a count of steps, keeps its value and its dtype. A sum of squares stays in its range.
    """
    parameters, changes = parameters_of(call, signature), {}
    for place, operand in call.inputs.items():
        name = parameters[place[0]].name
        if operand.numel == 1 and any(re.fullmatch(pattern, name) for pattern in _SINGLE_NUMBERS):
            changes[place] = replace(operand, is_index=True, is_fixed=True)
        elif _NOT_NEGATIVE.fullmatch(name):
            changes[place] = replace(operand, is_unchecked=True)
    return call.with_changes(changes)


def _is_destination(parameter: Parameter) -> bool:
    return parameter.is_written and parameter.is_keyword_only


def _reads_all_inputs(call: MutableCall, validator: Validator) -> bool:
    """Return False if the results depend on the first half of some input, and not on its second half.

    A call with indices may read only a part on purpose, so it is not tested.
    """
    if any(operand.is_index for operand in call.inputs.values()):
        return True
    digest = validator.dry_run(call).digest
    for place, operand in call.inputs.items():
        if operand.numel > 1 and not operand.is_fixed:
            first, second = (
                validator.dry_run(call.with_changes({place: _with_half_changed(operand, half)})).digest
                for half in (0, 1)
            )
            if first != digest and second == digest:
                return False
    return True


def _with_half_changed(operand: Operand, half: int) -> Operand:
    values = operand.values("").copy()
    np.array_split(values.reshape(-1), 2)[half][...] += 3
    return replace(operand, fill=values)


class _Guess:
    """Makes one call, with values from ``random``. If ``is_plain``, its tensors have one shape and dtype."""

    def __init__(self, random: Random, signature: Signature, is_plain: bool) -> None:
        self._random, self._words, self._is_plain = random, signature.words, is_plain
        self._shape = random.choice(_SHAPES)
        self._dtype = "float32" if is_plain else random.choice(_DTYPES)
        self._tensors_made = 0

    def call(self, op: str, overload: list[Parameter]) -> MutableCall:
        """Return a call of ``op`` with a value for each required parameter of ``overload``, and for some others."""
        arguments: dict[Key, Any] = {}
        for index, parameter in enumerate(overload):
            if not parameter.has_default:
                arguments[parameter.name if parameter.is_keyword_only else index] = self._value(parameter)
            elif parameter.kind == "tensor" and self._random.random() < _CHANCE_OF_OPTIONAL:
                arguments[parameter.name] = self._tensors(parameter)
        return MutableCall(op, arguments)

    def _value(self, parameter: Parameter) -> Any:
        random = self._random
        if parameter.takes_none and (parameter.kind == "other" or random.random() > _CHANCE_OF_OPTIONAL):
            return None
        if parameter.kind == "tensor":
            return self._tensors(parameter)
        if parameter.kind == "ints":
            filled = [self._number(parameter)] * (parameter.length or random.choice((1, 2)))
            return random.choice(
                [filled, filled, list(self._shape), list(self._shape[-1:])][: 2 + 2 * (not self._is_plain)]
            )
        if parameter.is_list:
            return [self._number(parameter) for _ in range(parameter.length or 2)]
        return self._number(parameter)

    def _number(self, parameter: Parameter) -> Any:
        """Return one value for a ``parameter`` that is not a tensor, or for an item of its list."""
        choices: dict[str, tuple[Any, ...]] = {
            "bool": (False, False, True),
            "number": common_values(parameter) or (0.5, 0.25, 2.0, 1.5),
            "string": tuple(self._words),
            "dtype": (Symbol("dtype", "float32"),),
            "memory_format": (Symbol("memory_format", "contiguous_format"),),
        }
        integers = (0, -1, 1) if is_axis_parameter(parameter) else (1, 1, 2, 0, *self._shape[-2:])
        return self._random.choice(
            integers if parameter.kind in ("int", "ints") else choices.get(parameter.kind) or (None,)
        )

    def _tensors(self, parameter: Parameter) -> Any:
        """Return a tensor for ``parameter``, or a list of tensors, which is sometimes empty."""
        shape: Shape = self._shape
        self._tensors_made += 1
        if self._tensors_made > 1 and parameter.is_list and self._random.random() < _CHANCE_OF_EMPTY_LIST:
            return []
        if parameter.is_list:
            return [self._tensor(parameter, item_shape) for item_shape in (shape, _SECOND_ITEM_SHAPE)]
        if self._tensors_made > 1 and (not self._is_plain or _INDICES.fullmatch(parameter.name)):
            related: tuple[Shape, ...] = (
                shape,
                shape[-1:],
                shape[:1],
                shape[1:2],
                shape[:-1],
                (*shape[:-1], 1),
                (),
                (shape[-1], 5),
            )
            shape = self._random.choice((*related, (5, shape[-1]), shape, shape[-1:]))
        return self._tensor(parameter, shape)

    def _tensor(self, parameter: Parameter, shape: Shape) -> Operand:
        """Return one tensor of ``shape``, with the dtype and the values that the name of ``parameter`` suggests."""
        name, layout = parameter.name, Layout.plain(len(shape))
        for pattern, numbers in _SINGLE_NUMBERS.items():
            if re.fullmatch(pattern, name):
                return Operand("float32", (), Layout.plain(0), Recipe("constant", (self._random.choice(numbers),)))
        if _INDICES.fullmatch(name):
            operand = Operand("int64", shape, layout, value_range=(0, 1), is_index=True)
        elif name.endswith("mask"):
            operand = Operand("bool", shape, layout, value_range=(0, 1), is_index=True)
        elif _NOT_NEGATIVE.fullmatch(name):
            operand = Operand("float32", shape, layout, value_range=(0.25, 2.0))
        else:
            operand = Operand(self._dtype, shape, layout, value_range=(-2.0, 2.0))
        return replace(operand, fill=operand.values(name))
