"""Turning one entry of a dump into a case. `capture --dump` and `replay --dump` both do this, and get the same hash.

A dump loses some facts about a call, which are inferred here: a dtype or a device that was passed by position, the
default dtype, the casts of autocast, and whether an index was a tuple. Each saved tensor is a contiguous copy, so a
case has no strides and no shared storage.
"""

import math
import operator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from goldens.arrays import dtypes
from goldens.arrays.content import Array
from goldens.engine.dumps import backward
from goldens.engine.dumps.autocast import autocast_dtype, is_castable
from goldens.engine.dumps.names import check_function, op_of_call
from goldens.engine.dumps.reading import API_NAME, Dump, Node, dtype_of, has_values, is_tensor, leaves, tensor_nodes
from goldens.engine.dumps.recipes import recipe_for
from goldens.errors import Corrupt, GoldensError, Unrecordable, describe_exception
from goldens.model.case import CaseData
from goldens.model.traits import SKIP_IF_UNINFORMATIVE_TAG
from goldens.model.values import CaseDict, Json
from goldens.suites.calls import parse_case
from goldens.suites.file_tensors import literal_table

DUMP_TAG = "dump"
_PYTHON_DTYPES = {"<class 'float'>": "float64", "<class 'int'>": "int64", "<class 'bool'>": "bool"}
_NONE, _TARGET_DEVICE = {"none": True}, {"device": "target"}


@dataclass
class DumpedCall:
    """The case for one entry of a dump."""

    case: CaseData
    fields: CaseDict  # the same case as a case file writes it
    stored: dict[str, Array]  # the values of its inputs that are too large to be inline, by digest
    results: list[Json] | None  # what the dump says of each value that the case returns; None if it has no output
    result_bytes: int


def dumped_call(suite: str, dump: Dump, name: str, max_stored_bytes: float = math.inf) -> DumpedCall:
    """Return the case of ``suite`` for the API call ``name`` of ``dump``.

    A tensor gets a recipe if the dump lacks its values, or if it is floating-point and above ``max_stored_bytes``.

    Raises:
        Unrecordable: If such a call cannot be a case.
        GoldensError: If the entry, or the file of one of its inputs, is missing or damaged.
    """
    match = API_NAME.fullmatch(name)
    assert match
    check_function(match["prefix"], match["function"])
    arguments = _Arguments(dump, max_stored_bytes)
    try:
        if match["phase"] == "forward":
            entry = dump.calls[name]
            fields = arguments.of_forward(match["function"], entry)
            fields = {"op": op_of_call(name, entry), **fields}
            results = list(leaves(entry["output"])) if "output" in entry else None
        else:
            fields, results = _backward_fields(match["function"], name, arguments)
        result_bytes = sum(map(_bytes_of, tensor_nodes(results)))
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        cause = describe_exception(error, 100)
        raise Corrupt(f"the entry {name} of {dump.folder} is damaged ({cause}); copy the dump again") from None
    tags = [DUMP_TAG, match["phase"], "recipes" if arguments.has_recipes else "values"]
    tags += ["autocast"] * arguments.has_autocast + [SKIP_IF_UNINFORMATIVE_TAG]
    fields = {"name": dump.case_name(name), **{key: value for key, value in fields.items() if value}, "tags": tags}
    try:
        return DumpedCall(parse_case(suite, fields["name"], fields), fields, arguments.stored, results, result_bytes)
    except GoldensError as error:
        raise Unrecordable("not plain data", str(error)) from None


def _bytes_of(node: Node) -> int:
    """Return the size of a tensor. Raise ``TypeError`` if its shape is not a list of integers."""
    return math.prod(map(operator.index, node["shape"])) * dtypes.ITEM_SIZES[dtype_of(node)]


def _backward_fields(function: str, name: str, arguments: "_Arguments") -> tuple[CaseDict, list[Json]]:
    """Return the fields of the case for the backward entry ``name``, and the nodes of the gradients that it gave."""
    entry, forward = arguments.dump.calls[name], arguments.dump.calls.get(name.removesuffix("backward") + "forward")
    if function not in backward.FUNCTIONS:
        raise backward.not_whole()
    if not forward or not entry.get("input") or not entry["input"][0] or "output" not in entry:
        raise Unrecordable("no inputs", "the dump lacks its forward call or one of its gradients")
    gradient = entry["input"][0]
    # A softmax with ``dtype`` casts its input in a node of its own.
    fields = arguments.of_forward(function, forward, gradient["dtype"] if "softmax" in function else None)
    outgoing = [node and {"shape": node["shape"], "dtype": dtype_of(node)} for node in entry["output"]]
    fields = backward.backward_fields(function, fields, arguments.tensor(gradient), outgoing)
    return fields, list(tensor_nodes(entry["output"]))


@dataclass
class _Arguments:
    """Writes the arguments of one call as a case file does, and collects the values that must be stored."""

    dump: Dump
    max_stored_bytes: float
    stored: dict[str, Array] = field(default_factory=dict)
    has_recipes: bool = False
    has_autocast: bool = False

    def of_forward(self, function: str, entry: Json, cast: str | None = None) -> CaseDict:
        """Return the ``args`` and ``kwargs`` of a forward ``entry``, after any casts that autocast made.

        ``cast`` is the dtype that the floating-point tensors get if autocast made no cast.
        """
        if "input_args" not in entry and "output" in entry:
            raise Unrecordable("no inputs", "the dump has only its results, so dump with data_mode all")
        if autocast := autocast_dtype(self.dump, function, entry):
            self.has_autocast, cast = True, autocast
        result = next(tensor_nodes(entry.get("output")), None)
        given, keywords = entry["input_args"], entry["input_kwargs"]
        args = [
            _unnamed_argument(function, entry, index, result) if value == {} else self._value(value, cast)
            for index, value in enumerate(given)
        ]
        kwargs = {key: self._value(value, cast) for key, value in keywords.items()}
        if function == "to" and len(given) > 1 and (given[1] or {}).get("type") in ("str", "int"):
            args[1] = _TARGET_DEVICE
        if function == "__setitem__" and isinstance(args[1], list):
            args[1] = {"tuple": args[1]}
        is_factory = not any(tensor_nodes([given, keywords]))
        if is_factory and result and dtype_of(result) != "float32" and kwargs.get("dtype", _NONE) == _NONE:
            # The script may have changed the default dtype.
            kwargs |= {"dtype": {"dtype": dtype_of(result)}} if "float" in dtype_of(result) else {}
        return {"args": args, "kwargs": kwargs}

    def _value(self, value: Json, cast: str | None) -> Any:
        """Return one argument, or a part of one. ``cast`` is as for ``tensor``."""
        if is_tensor(value):
            return self.tensor(value, cast)
        match value:
            case None:
                return _NONE
            case list():
                return [self._value(item, cast) for item in value]
            case {"type": "torch.device"}:
                return _TARGET_DEVICE if "value" in value else _NONE
            case {"type": "torch.dtype", "value": name}:
                return _NONE if name == "None" else {"dtype": _PYTHON_DTYPES.get(name, name)}
            case {"type": "torch.memory_format", "format": name}:
                return {"memory_format": name}
            case {"type": "ellipsis"}:
                return {"ellipsis": True}
            case {"type": "slice", "value": bounds}:
                return {"range": ":".join("" if bound is None else str(bound) for bound in bounds)}
            case {"type": "torch.Size", "value": list(sizes)}:
                return sizes
            case {"type": str(), "value": str(text)}:
                return {"string": text}
            case {"type": str(), "value": bool() | int() | float() as number}:
                return number
            case dict():
                raise Unrecordable("not plain data", f"an argument is a {value.get('type', 'table')}")
        raise TypeError("a value has no type")

    def tensor(self, node: Node, cast: str | None = None) -> CaseDict:
        """Return the table of the tensor ``node``. If autocast could cast it, it gets the dtype ``cast``, if any."""
        if node["type"] != "torch.Tensor":
            raise Unrecordable("not a dense tensor", f"an argument is a {node['type']}")
        own_dtype = dtype_of(node)
        dtype = dtypes.canonical(cast) if cast and is_castable(node["dtype"]) else own_dtype
        if not has_values(node) or (_bytes_of(node) > self.max_stored_bytes and dtypes.is_inexact(dtype)):
            self.has_recipes = True
            return {"shape": node["shape"], "dtype": dtype, **recipe_for(node, own_dtype)}
        values = self.dump.tensor(node).values
        if dtype != own_dtype:
            with np.errstate(all="ignore"):
                values = values.astype(np.float32).astype(dtypes.to_numpy(dtype))
        table = literal_table(values)
        if "stored" in table:
            self.stored[table["stored"]] = values
        return table


def _unnamed_argument(function: str, entry: Json, index: int, result: Node | None) -> CaseDict:
    """Return the positional argument ``index``, which the dump writes as ``{}``. It is a device or a dtype.

    Only ``to`` takes a device by position, and the dtype then comes next. A dtype is that of the call's ``result``.
    """
    is_before_dtype = entry["input_args"][index + 1 : index + 2] in ([{}], [None]) or "dtype" in entry["input_kwargs"]
    if function == "to" and index == 1 and is_before_dtype:
        return _TARGET_DEVICE
    if result is None:
        raise Unrecordable("not plain data", "the dump does not say which dtype it was given")
    return {"dtype": dtype_of(result)}
