"""A case's fields as a file spells them, made canonical. TOML and Python suites both come through here."""

import re
from collections.abc import Mapping
from typing import Any

from goldens import limits
from goldens.arrays import dtypes
from goldens.errors import GoldensError, check_keys, suggest
from goldens.model import ops
from goldens.model.case import NO_NPU_OPTIONS, Call, CaseData, make_case
from goldens.model.npu import parse_options
from goldens.model.values import Json, encode_number, keyword_position, tensor_nodes
from goldens.suites.tensors import TENSOR_KEYS, parse_tensor, whole_number

CASE_KEYS = ("name", "op", "args", "kwargs", "reference", "raises", "grad", "seed", "tags", "npu")

SYMBOLS = {
    "layout": ("strided",),
    "memory_format": ("contiguous_format", "channels_last", "channels_last_3d", "preserve_format"),
    "device": ("target",),
}
_WRAPPERS = ("none", "string", "complex", "tuple", "dict", "range", "ellipsis", *SYMBOLS)


def parse_case(suite: str, name: str, fields: Mapping[str, Any], function_names: bool = False) -> CaseData:
    """With `function_names`, op and reference may be `suite:function`."""
    if "op" not in fields:
        raise GoldensError("it has no op; add one, such as op = 'torch.sum'")
    op = fields["op"]
    if not (function_names and isinstance(op, str) and ops.is_function(op)):
        op = ops.canonical_op(op)
    given_args, given_kwargs = fields.get("args", []), fields.get("kwargs", {})
    if not isinstance(given_args, list) or not isinstance(given_kwargs, Mapping):
        raise GoldensError("args must be a list, and kwargs a table")
    depth = limits.NESTING.value
    args = [_located(f"args[{index}]", value, depth) for index, value in enumerate(given_args)]
    kwargs = {key: _located(key, _by_keyword(key, value), depth) for key, value in given_kwargs.items()}
    tensors = dict(tensor_nodes(args, kwargs))
    _check_sharing(tensors)
    if names := next((node["names"] for node in tensors.values() if "names" in node), None):
        args = _resolve_dimensions(args, names)
        kwargs = {key: _resolve_dimensions(value, names) for key, value in kwargs.items()}
    call = Call(
        op,
        args,
        kwargs,
        reference=_reference(fields.get("reference"), op, tensors, function_names),
        raises=_raises(fields.get("raises")),
        grad=_grad(fields.get("grad", False), tensors),
        seed=whole_number(fields.get("seed", 0), "seed"),
    )
    npu = parse_options(fields["npu"]) if "npu" in fields else NO_NPU_OPTIONS
    return make_case(f"{suite}/{name}", call, _tags(fields.get("tags", [])), npu)


def check_case_name(name: object) -> str:
    if (
        not isinstance(name, str)
        or not name.strip()
        or re.search("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", name)
    ):
        raise GoldensError(f"a case needs a name, as one line of text; found {name!r}")
    return name


def _located(position: str, value: Any, depth: int) -> Json:
    try:
        return _argument(value, depth)
    except GoldensError as error:
        raise GoldensError(f"{position}: {error}") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise GoldensError(f"{position}: a value has the wrong type or size ({error}); see docs/cases.md") from None


def _by_keyword(key: str, value: Any) -> Any:
    """Under these keywords, a bare string names a torch object."""
    if not isinstance(key, str):
        raise GoldensError(f"the keyword {key!r} is not a string")
    if isinstance(value, str) and (key.endswith("dtype") or key in SYMBOLS):
        return {"dtype" if key.endswith("dtype") else key: value}
    return value


def _argument(value: Any, depth: int) -> Json:
    if depth < 0:
        limits.NESTING.check(limits.NESTING.value + 1, "the depth of nesting")
    if isinstance(value, str):
        is_dtype = value.startswith("torch.") or (value[-1:].isdigit() and dtypes.find(value))
        return {"dtype": dtypes.canonical(value)} if is_dtype else value
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise GoldensError(f"{value} does not fit 64 bits")
    if isinstance(value, (int, float)):
        return encode_number(value)
    if isinstance(value, list):
        return [_argument(item, depth - 1) for item in value]
    if not isinstance(value, Mapping):
        raise GoldensError(f"a {type(value).__name__} cannot be an argument; use a tensor, number, string or list")
    if len(value) != 1:
        return parse_tensor(value).encode()
    ((kind, body),) = value.items()
    if kind == "dtype":
        return {kind: dtypes.canonical(body)}
    check_keys(value, (*_WRAPPERS, *TENSOR_KEYS))
    return _wrapped(kind, body, depth) if kind in _WRAPPERS else parse_tensor(value).encode()


def _wrapped(kind: str, body: Any, depth: int) -> Json:
    if kind in SYMBOLS:
        name = str(body).removeprefix("torch.")
        check_keys([name], SYMBOLS[kind], kind)
        return {kind: name}
    if kind in ("none", "ellipsis") and body is True:
        return None if kind == "none" else {kind: True}
    if kind == "string" and isinstance(body, str):
        return body
    if kind == "complex":
        return encode_number(complex(*body))
    if kind == "tuple" and isinstance(body, list):
        return {kind: _argument(body, depth)}
    if kind == "dict" and isinstance(body, Mapping) and all(isinstance(key, str) for key in body):
        return {kind: {key: _argument(item, depth - 1) for key, item in body.items()}}
    if kind == "range" and isinstance(body, str) and re.fullmatch(r"(-?\d+)?(:(-?\d+)?){1,2}", body):
        return {"slice": [int(part) if part else None for part in [*body.split(":"), ""][:3]]}
    raise GoldensError(f"{body!r} is not a valid value for {kind}; see docs/cases.md")


def _check_sharing(tensors: Mapping[str, dict[str, Json]]) -> None:
    owners = [position for position, node in tensors.items() if "shares" not in node["source"]]
    for position, node in tensors.items():
        if position in owners:
            continue
        name = node["source"]["shares"]
        if name not in owners:
            raise GoldensError(f"{position} shares the storage of '{name}'; {suggest(str(name), owners)}")
        if any(node.get(key) != tensors[name].get(key) for key in ("base", "dtype", "host")):
            raise GoldensError(f"{position} shares {name}'s storage, so it needs the same shape, dtype and host")


def _resolve_dimensions(value: Json, names: list[str]) -> Json:
    if isinstance(value, list):
        return [_resolve_dimensions(item, names) for item in value]
    if isinstance(value, dict) and "tuple" in value:
        return {"tuple": _resolve_dimensions(value["tuple"], names)}
    if isinstance(value, str) and value in names:
        return {"dimension": {"name": value, "index": names.index(value)}}
    return value


def _reference(given: Any, op: str, tensors: Mapping[str, dict[str, Json]], function_names: bool) -> str:
    if given is None:
        return ops.default_reference(op, any(dtypes.is_inexact(node["dtype"]) for node in tensors.values()))
    if function_names and ops.is_function(str(given)):
        return str(given)
    name = dtypes.find(str(given)) or str(given)
    check_keys([name], ops.REFERENCES, "reference")
    return name


def _raises(given: Any) -> str | None:
    if given is not None and not (isinstance(given, str) and given.isidentifier()):
        raise GoldensError(f"raises must name an exception class, such as 'IndexError', not {given!r}")
    return given


def _grad(given: Any, tensors: Mapping[str, dict[str, Json]]) -> tuple[str, ...]:
    if given is False:
        return ()
    usable = [at for at, node in tensors.items() if dtypes.is_inexact(node["dtype"]) and not re.match(r"out\b", at)]
    if given is not True and not isinstance(given, (list, tuple)):
        raise GoldensError("grad must be true, or a list of argument numbers and keywords")
    if given is True and not usable:
        raise GoldensError("grad is set, but no input is a floating-point tensor")
    wanted = usable if given is True else [f"args[{at}]" if type(at) is int else keyword_position(at) for at in given]
    check_keys(wanted, usable, "floating-point input")
    return tuple(position for position in usable if position in wanted)


def _tags(given: Any) -> tuple[str, ...]:
    tags = [given] if isinstance(given, str) else given
    if not isinstance(tags, (list, tuple)) or not all(isinstance(tag, str) for tag in tags):
        raise GoldensError(f"tags must be a list of strings, not {given!r}")
    return tuple(tags)
