"""``MutableCall``: a call as a tree of Python values and operands, with conversions from and to a case.

``generate`` and ``shrink`` turn a case into a ``MutableCall``, change it, and serialize it as a new case. Terms:
- *operand*: a tensor argument (``Operand``).
- *key*: the index of a positional argument, or the name of a keyword argument.
- *place*: the path to a value inside the arguments. ``(0, 1)`` is item 1 of the first argument.
- *position*: the same path as text, such as ``args[0][1]``. Case files use this form.
- *case dict*: a case, or a part of a case, in the form that case files use.
- *program*: a list of torch calls, stored as data. It can be a case's op, its reference or its ``compare``.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

from goldens.arrays import dtypes
from goldens.arrays.content import Array, strided
from goldens.compare.call import owner_of
from goldens.model.batch import BatchAxes
from goldens.model.case import Call, CaseData
from goldens.model.contract import Contract
from goldens.model.inputs import InputCache, ReadStored
from goldens.model.npu import NpuOptions
from goldens.model.ops import GIVEN, default_reference, is_extension_op, is_function, is_program
from goldens.model.program import Program
from goldens.model.values import CaseDict, Json, TensorSpec, decode_number, keyword_position
from goldens.mutation.layout import Layout
from goldens.mutation.operand import Operand

Key = int | str  # the index of a positional argument, or a keyword
Place = tuple[Key, ...]  # an argument's key, followed by indices or dict keys into that argument
OUT = "out"
_TABLE_DTYPES = ("int16", "int32", "int64", "uint16", "uint32", "uint64")  # bytes are quantised data


class Symbol(NamedTuple):
    """An argument that is not a number, string or tensor, such as a dtype, a slice, or a link in a program.

    A case file writes it as ``{kind: body}``.
    """

    kind: str
    body: Any


@dataclass(frozen=True, eq=False)
class MutableCall:
    """An op and its arguments, in a form that is easy to change.

    Despite the name, an instance never changes: each method returns a changed copy. Instances compare by identity.
    """

    op: str
    arguments: Mapping[Key, Any]  # the positional arguments come first, in order
    program: Program | None = None  # set if the op under test is a program
    reference: str | Program | CaseDict | None = None  # a name, a program or supplied values; None for the default
    raises: str | None = None  # the error that the call must raise
    grad: tuple[str, ...] = ()  # the positions of the inputs whose gradients are checked
    npu: NpuOptions = field(default_factory=NpuOptions)
    given: Mapping[str, Array] = field(default_factory=dict)  # the stored arrays of supplied values, by digest
    compare: str | Program | None = None  # the name of a function, or a program, that gives the form that is judged
    batch: BatchAxes | None = None
    grad_layout: str | None = None  # the layout of the incoming gradients
    contract: Contract | None = None
    # The call as its case has it, if the CPU cannot tell whether a change is valid. contracts/validity.py then decides.
    original: "MutableCall | None" = None

    @cached_property
    def leaves(self) -> dict[Place, Any]:
        """Every value in the arguments that is not a list, tuple or dict, by place."""
        return {place: leaf for key, value in self.arguments.items() for place, leaf in _leaves((key,), value)}

    @cached_property
    def operands(self) -> dict[Place, Operand]:
        """Every tensor in the arguments, by place."""
        return {place: leaf for place, leaf in self.leaves.items() if isinstance(leaf, Operand)}

    @cached_property
    def inputs(self) -> dict[Place, Operand]:
        """Every tensor in the arguments except those under ``out``, by place."""
        return {place: operand for place, operand in self.operands.items() if place[0] != OUT}

    @property
    def input_numel(self) -> int:
        """The total number of elements in the inputs."""
        return sum(operand.numel for operand in self.inputs.values())

    def value_at(self, place: Place) -> Any:
        """Return the argument, or the part of an argument, at ``place``."""
        value: Any = self.arguments
        for key in place:
            value = value[key]
        return value

    def with_changes(self, changes: Mapping[Place, Any]) -> "MutableCall":
        """Return a copy with a new value at each place in ``changes``. A place of one key may add a new argument."""
        arguments = self.arguments
        for place, value in changes.items():
            arguments = _with_item(arguments, place, value)
        return replace(self, arguments=arguments)

    def without_argument(self, key: Key) -> "MutableCall":
        """Return a copy without the argument ``key``. The other arguments keep their keys."""
        return replace(self, arguments={other: value for other, value in self.arguments.items() if other != key})

    def to_case_dict(self, stored: dict[str, Array]) -> CaseDict:
        """Return the call as a case dict, without a name and without empty fields.

        Arrays that are too large to be written inline are added to ``stored``, under their digest.
        """
        by_position = _with_storage_for_views({position_of(place): operand for place, operand in self.operands.items()})

        def serialize_operand(operand: Operand, place: Place) -> CaseDict:
            if owner := by_position.get(operand.same_as):
                return owner.serialized_as_view_of(owner, operand.same_as)
            if owner := by_position.get(operand.shares_with):
                return operand.serialized_as_view_of(owner, operand.shares_with)
            return by_position[position_of(place)].serialized(position_of(place), stored)

        serialized = {key: _serialize(value, (key,), serialize_operand) for key, value in self.arguments.items()}
        stored |= self.given
        npu, grad = self.npu, [position for position in self.grad if position in by_position]
        fields = {
            **(serialize_program(self.program) if self.program else {"op": self.op}),
            "args": [value for key, value in serialized.items() if isinstance(key, int)],
            "kwargs": {key: value for key, value in serialized.items() if isinstance(key, str)},
            "reference": serialize_program(self.reference) if isinstance(self.reference, Program) else self.reference,
            "compare": serialize_program(self.compare) if isinstance(self.compare, Program) else self.compare,
            "batch": self.batch and {"args": list(self.batch.args), "results": list(self.batch.results)},
            **(self.contract.as_written() if self.contract else {}),
            "raises": self.raises,
            "grad": grad,
            "grad_layout": grad and self.grad_layout,
            "npu": {
                key: option
                for key in ("format", "jit_compile", "hf32", "soc")
                if (option := getattr(npu, key)) not in (None, ())
            },
        }
        return {key: value for key, value in fields.items() if value}


def _with_storage_for_views(operands: dict[str, Operand]) -> dict[str, Operand]:
    """Lengthen the storage of each operand until all the views that share it fit. Update and return ``operands``."""
    for view in list(operands.values()):
        if owner := operands.get(view.shares_with):
            without_tail = replace(owner.layout, tail=0)
            lacking = view.layout.storage_length(view.shape) - without_tail.storage_length(owner.shape)
            if lacking > 0:
                tail = max(owner.layout.tail, without_tail.offset + lacking)
                operands[view.shares_with] = replace(owner, layout=replace(without_tail, tail=tail))
    return operands


def position_of(place: Place) -> str:
    """Return a place as text: ``(0, 1)`` gives ``args[0][1]``."""
    first = f"args[{place[0]}]" if isinstance(place[0], int) else keyword_position(place[0])
    return first + "".join(f"[{key}]" for key in place[1:])


def describe_value(value: Any) -> str:
    """Return a short description of an argument, for tags and messages."""
    if isinstance(value, Operand):
        return "a tensor"
    if is_sequence(value):
        return "[" + ", ".join(map(describe_value, value)) + "]"
    return str(value.body) if isinstance(value, Symbol) else str(value)


def is_sequence(value: Any) -> bool:
    """Return whether ``value`` is exactly a list or a tuple. A named tuple, such as a ``Symbol``, is not."""
    return type(value) in (list, tuple)


def _leaves(place: Place, value: Any) -> Iterator[tuple[Place, Any]]:
    """Yield the place and the value of each leaf under ``value``, which is at ``place``."""
    if is_sequence(value) or isinstance(value, dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves((*place, key), item)
    else:
        yield place, value


def _with_item(tree: Any, place: Place, value: Any) -> Any:
    """Return a copy of the nested lists, tuples and dicts in ``tree``, with ``value`` at ``place``."""
    key, rest = place[0], place[1:]
    item = _with_item(tree[key], rest, value) if rest else value
    if is_sequence(tree):
        return type(tree)(item if index == key else old for index, old in enumerate(tree))
    return {**tree, key: item}


def _serialize(value: Any, place: Place, serialize_operand: Callable[[Operand, Place], CaseDict]) -> Any:
    """Return the ``value`` at ``place`` in case-file form. ``serialize_operand`` does that for each tensor in it."""
    match value:
        case Operand():
            return serialize_operand(value, place)
        case Symbol():
            return {value.kind: value.body}
        case list() | tuple():
            items = [_serialize(item, (*place, index), serialize_operand) for index, item in enumerate(value)]
            return {"tuple": items} if isinstance(value, tuple) else items
        case dict():
            return {"dict": {key: _serialize(item, (*place, key), serialize_operand) for key, item in value.items()}}
        case None:
            return {"none": True}
        case str():
            return {"string": value}
        case complex():
            return {"complex": [value.real, value.imag]}
    return value


def serialize_program(program: Program) -> CaseDict:
    """Return the ``program`` and ``returns`` keys of a case dict for ``program``."""

    def serialized(value: Json) -> Any:
        return _serialize(decode(value), (0,), lambda operand, place: {})

    calls = (
        {
            "op": statement.op,
            "args": serialized(statement.args),
            "kwargs": {key: serialized(value) for key, value in statement.kwargs.items()},
        }
        for statement in program.statements
    )
    return {
        "program": [{key: value for key, value in call.items() if value} for call in calls],
        "returns": serialized(program.returns),
    }


def decode(value: Json, place: Place = (0,), operands: Mapping[str, Operand] = MappingProxyType({})) -> Any:
    """Convert the JSON of a case's argument at ``place`` to the Python value that a ``MutableCall`` holds.

    A tensor is looked up in ``operands`` by its position. ``{"value": x}`` wraps a value that is already converted, and
    gives ``x``.
    """
    if isinstance(value, list):
        return [decode(item, (*place, index), operands) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    ((kind, body),) = value.items()
    match kind:
        case "tensor":
            return operands[position_of(place)]
        case "value":
            return body
        case "float" | "complex":
            return decode_number(value)
        case "tuple":
            return tuple(decode(body, place, operands))
        case "dict":
            return {key: decode(item, (*place, key), operands) for key, item in body.items()}
        case "dimension":
            return body["index"]
        case "slice":
            return Symbol("range", ":".join("" if bound is None else str(bound) for bound in body))
    return Symbol(kind, body)


def mutable_call_of(case: CaseData, read_stored: ReadStored) -> MutableCall:
    """Return ``case`` as a ``MutableCall``, whose operands have exactly the case's values and layouts.

    ``read_stored`` takes a digest, and returns that stored input.
    """
    call = case.call
    specs = call.tensors()
    bases = InputCache().build(call, specs, read_stored)
    formats = dict(case.npu.formats)
    operands = {}
    for position, spec in specs.items():
        owner = owner_of(position, spec)
        is_same_view = owner != position and _view_of(spec) == _view_of(specs[owner])
        options: CaseDict = {
            key: value for key in ("host", "conj", "neg", "far_stride") if (value := getattr(spec, key))
        }
        operands[position] = Operand(
            spec.dtype,
            spec.shape,
            Layout.from_strides(spec.shape, spec.strides, spec.offset, math.prod(spec.base)),
            fill=strided(bases[owner].values, spec.shape, spec.strides, spec.offset),
            same_as=owner if is_same_view else "",
            shares_with="" if is_same_view or owner == position else owner,
            options=options | ({"format": formats[position] or -1} if position in formats else {}),
        )
    encoded: dict[Key, Json] = {**dict(enumerate(call.args)), **call.kwargs}  # type: ignore[dict-item]
    arguments = {key: decode(value, (key,), operands) for key, value in encoded.items()}
    stored_results = {
        digest: read_stored(digest) for result in call.given if (digest := result.tensor.source.get("stored"))
    }
    program, reference = call.programs.get(call.op), _reference_of(call)
    compare = call.programs.get(call.compare or "", call.compare)
    result = MutableCall(
        call.op, arguments, program, reference, call.raises, call.grad, case.npu, stored_results, compare, case.batch
    )
    result = replace(result, grad_layout=call.grad_layout, contract=case.contract)
    return replace(result, original=result) if case.contract or _has_unchecked_tables(result) else result


def tables_of(call: MutableCall) -> dict[Place, Operand]:
    """Return the integer inputs that may be tables, lengths or offsets, by place."""
    return {place: operand for place, operand in call.inputs.items() if operand.dtype in _TABLE_DTYPES}


def listed_tables_of(call: MutableCall) -> dict[Key, list[int]]:
    """Return the lists of integers that may be lengths, offsets or counts, by key.

    Such a list has different values, and none is negative. It has an item for each row of a tensor, or one more. Or
    else it ends at the number of rows, or adds up to it.
    """
    rows = {operand.shape[0] for operand in call.inputs.values() if operand.shape}
    return {
        key: list(value)
        for key, value in call.arguments.items()
        if is_sequence(value) and all(type(item) is int and item >= 0 for item in value) and len(set(value)) > 1
        if rows & {len(value), len(value) - 1, value[-1], sum(value)}
    }


def _has_unchecked_tables(call: MutableCall) -> bool:
    """Return whether ``call`` passes such integers to a function or a custom op, whose rules torch does not know."""
    has_reference_code = isinstance(call.reference, Program) or is_function(str(call.reference))
    is_custom = is_function(call.op) or is_extension_op(call.op) or has_reference_code
    return is_custom and not isinstance(call.reference, dict) and bool(tables_of(call) or listed_tables_of(call))


def _view_of(spec: TensorSpec) -> tuple[Any, ...]:
    """Return the fields that must be equal for two views of one storage to be the same view."""
    return spec.shape, spec.strides, spec.offset, spec.conj, spec.neg


def _reference_of(call: Call) -> str | Program | CaseDict | None:
    """Return the value for ``MutableCall.reference``, which is None if ``call`` has its op's default reference."""
    if is_program(call.reference):
        return call.programs[call.reference]
    if call.given:
        return {
            GIVEN: [
                _given_tensor_fields(result.tensor)
                | {"rtol": result.rtol, "atol": result.atol, "outliers": result.outliers}
                for result in call.given
            ]
        }
    is_inexact = any(dtypes.is_inexact(spec.dtype) for spec in call.tensors().values())
    return None if call.reference == default_reference(call.op, is_inexact) else call.reference


def _given_tensor_fields(spec: TensorSpec) -> CaseDict:
    """Return the case dict of a tensor that holds supplied values: a result that was computed elsewhere."""
    source = spec.source
    if "constant" in source:
        source = {"constant": _serialize(decode_number(source["constant"][0]), (0,), lambda operand, place: {})}
    return {"shape": list(spec.shape), "dtype": spec.dtype, **source}
