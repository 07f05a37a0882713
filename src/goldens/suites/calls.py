"""Checking the fields of one case, as a case file writes them, and converting them to a canonical ``CaseData``.

Every source of cases calls ``parse_case``, including TOML and Python suites, so equal calls get equal hashes.
docs/cases.md describes the fields. Every function raises ``GoldensError`` for a wrong field.

A *position* names a tensor among the arguments, such as ``args[0]``, ``args[1][2]`` or ``out``. A parameter ``tensors``
maps each position to that tensor's canonical JSON object.
"""

import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from goldens.arrays import dtypes
from goldens.errors import GoldensError, check_keys, suggestion_for
from goldens.model import ops
from goldens.model.case import GRAD_LAYOUTS, NO_NPU_OPTIONS, Call, CaseData, make_case
from goldens.model.modules import parse_module
from goldens.model.npu import parse_options
from goldens.model.program import ARG, RESULT, Program
from goldens.model.values import Json, keyword_position, objects_in, tensor_nodes
from goldens.suites.arguments import parse_arguments
from goldens.suites.batch import parse_batch
from goldens.suites.contract import parse_contract
from goldens.suites.given import parse_given
from goldens.suites.programs import PROGRAM_KEYS, parse_program
from goldens.suites.tensors import parse_integer

CASE_KEYS = (
    "name",
    "op",
    "args",
    "kwargs",
    "reference",
    "compare",
    "batch",
    "takes",
    "dims",
    "raises",
    "grad",
    "grad_layout",
    "seed",
    "tags",
    "npu",
    "module",
    *PROGRAM_KEYS,
)


def parse_case(suite: str, name: str, fields: Mapping[str, Any], function_names: bool = False) -> CaseData:
    """Return the case ``<suite>/<name>`` that ``fields`` describe. Any matrix must have been expanded already.

    With ``function_names``, the op, the reference and ``compare`` may also be ``suite:function``, a function of a
    Python suite.
    """
    programs: dict[str, Program] = {}
    op = _parse_op(fields, function_names, programs)
    args, kwargs = parse_arguments(fields)
    if any(kind in (ARG, RESULT) for kind, _ in objects_in([args, list(kwargs.values())])):
        raise GoldensError("arg and result can stand only in a program's calls, and not in the case's own arguments")
    tensors = dict(tensor_nodes(args, kwargs))
    _check_sharing(tensors)
    # A tensor's NPU format must not affect the hash, so it moves from the call to the NPU options.
    formats = tuple((position, node.pop("format")) for position, node in tensors.items() if "format" in node)
    if names := next((node["names"] for node in tensors.values() if "names" in node), None):
        args = _resolve_dimensions(args, names)
        kwargs = {key: _resolve_dimensions(value, names) for key, value in kwargs.items()}
    reference, given = fields.get("reference"), None
    if not isinstance(reference, Mapping):
        reference = _parse_reference(reference, op, tensors, function_names)
    elif ops.GIVEN in reference:
        given, reference = parse_given(reference), ops.GIVEN
    else:
        reference = _add_program(parse_program(reference), programs)
    call = Call(
        op,
        args,
        kwargs,
        reference=reference,
        raises=_parse_raises(fields.get("raises")),
        grad=_parse_grad(fields.get("grad", False), tensors),
        seed=parse_integer(fields.get("seed", 0), "seed"),
        programs=programs,
        given=given or (),
        compare=_parse_compare(fields.get("compare"), function_names, programs),
        grad_layout=fields.get("grad_layout"),
    )
    if call.grad_layout is not None:
        check_keys([str(call.grad_layout)], GRAD_LAYOUTS, "grad_layout")
        if not call.grad:
            raise GoldensError("grad_layout is the layout of the incoming gradients, so it needs grad = true")
    if call.given and (call.raises or call.grad):
        raise GoldensError("given values are all that the call returns, so it can have neither raises nor grad")
    if call.compare:
        _check_can_compare(call)
    batch = parse_batch(fields["batch"], tensors) if "batch" in fields else None
    if batch and call.raises:
        raise GoldensError("a call that raises has no rows to compare; remove batch, or raises")
    if batch and any("far_stride" in tensors[position] for position in batch.args):
        raise GoldensError("the rows of a tensor with far_stride cannot be rearranged; remove batch, or far_stride")
    contract = parse_contract(fields, args, kwargs) if fields.keys() & {"takes", "dims"} else None
    if contract and call.raises:
        raise GoldensError("a contract describes valid calls, and this call must raise; remove takes, or raises")
    if contract and call.given:
        raise GoldensError("given values fit only these inputs; remove takes, or give a function as the reference")
    npu = parse_options(fields["npu"]) if "npu" in fields else NO_NPU_OPTIONS
    npu = replace(npu, formats=formats) if formats else npu
    module = parse_module(fields["module"]) if "module" in fields else None
    return make_case(f"{suite}/{name}", call, _parse_tags(fields.get("tags", [])), npu, module, batch, contract)


def _parse_op(fields: Mapping[str, Any], function_names: bool, programs: dict[str, Program]) -> str:
    """Return the canonical name of the case's op. If the op is a program, also add it to ``programs``."""
    if fields.keys() & PROGRAM_KEYS:
        if "op" in fields:
            raise GoldensError("it has both an op and a program's keys; keep one or the other")
        return _add_program(parse_program({key: fields[key] for key in PROGRAM_KEYS if key in fields}), programs)
    if "op" not in fields:
        raise GoldensError("it has no op; add one, such as op = 'torch.sum'")
    op = fields["op"]
    return op if function_names and isinstance(op, str) and ops.is_function(op) else ops.canonical_op(op)


def _add_program(program: Program, programs: dict[str, Program]) -> str:
    """Add ``program`` to ``programs`` under its name, which comes from its digest, and return that name."""
    programs[name := program.name()] = program
    return name


def check_case_name(name: object) -> str:
    """Return ``name`` if it is one line of text that is not blank and has no control characters. Raise otherwise."""
    if (
        not isinstance(name, str)
        or not name.strip()
        or re.search("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", name)
    ):
        raise GoldensError(f"a case needs a name, as one line of text; found {name!r}")
    return name


def _check_sharing(tensors: Mapping[str, dict[str, Json]]) -> None:
    """Raise unless each tensor with ``shares`` names a tensor that has its own storage, of the same kind.

    The two must agree in the shape of the base, in dtype, and in ``host`` and ``format``.
    """
    owners = [position for position, node in tensors.items() if "shares" not in node["source"]]
    for position, node in tensors.items():
        if position in owners:
            continue
        owner = node["source"]["shares"]
        if owner not in owners:
            raise GoldensError(f"{position} shares the storage of '{owner}'; {suggestion_for(str(owner), owners)}")
        if "far_stride" in node or "far_stride" in tensors[owner]:
            raise GoldensError(f"{position} shares {owner}'s storage, so neither can have far_stride")
        if any(node.get(key) != tensors[owner].get(key) for key in ("base", "dtype", "host", "format")):
            raise GoldensError(
                f"{position} shares {owner}'s storage, so it needs the same shape, dtype, host and format"
            )


def _resolve_dimensions(value: Json, names: list[str]) -> Json:
    """Return ``value`` with each string that is one of the axis ``names`` replaced by a ``dimension`` object."""
    if isinstance(value, list):
        return [_resolve_dimensions(item, names) for item in value]
    if isinstance(value, dict) and "tuple" in value:
        return {"tuple": _resolve_dimensions(value["tuple"], names)}
    if isinstance(value, str) and value in names:
        return {"dimension": {"name": value, "index": names.index(value)}}
    return value


def _parse_reference(raw: Any, op: str, tensors: Mapping[str, dict[str, Json]], function_names: bool) -> str:
    """Return the canonical name of the reference, or the default for this op and these inputs if ``raw`` is None."""
    if raw is None:
        return ops.default_reference(op, any(dtypes.is_inexact(node["dtype"]) for node in tensors.values()))
    if function_names and ops.is_function(str(raw)):
        return str(raw)
    name = dtypes.find_name(str(raw)) or str(raw)
    check_keys([name], ops.REFERENCES, "reference")
    return name


def _parse_compare(raw: Any, function_names: bool, programs: dict[str, Program]) -> str | None:
    """Return the name of the ``compare`` field's function or program, or None. Add a program to ``programs``."""
    if raw is None or (function_names and isinstance(raw, str) and ops.is_function(raw)):
        return raw
    if not isinstance(raw, Mapping):
        raise GoldensError(
            "compare must be a function of a Python suite, or a program such as "
            "{ program = [{ op = 'torch.msort', args = [{ arg = 0 }] }], returns = { result = 0 } }; "
            f"found {raw!r}"
        )
    try:
        return _add_program(parse_program(raw), programs)
    except GoldensError as error:
        raise GoldensError(f"compare: {error}") from None


def _check_can_compare(call: Call) -> None:
    """Raise if ``call`` has a key that has no meaning together with ``compare``."""
    if call.raises:
        raise GoldensError("a call that raises has no result to compare; remove compare, or raises")
    if call.grad:
        raise GoldensError(
            "grad cannot go with compare, since a gradient depends on the order and the padding that compare removes; "
            "for gradients, write another case whose op includes the steps of compare"
        )
    if call.given:
        raise GoldensError(
            "given values cannot go with compare, since their tolerances do not hold for its outputs; "
            "give a program or a function as the reference"
        )


def _parse_raises(raw: Any) -> str | None:
    """Return the ``raises`` field, which must be None or the name of an exception class."""
    if raw is not None and not (isinstance(raw, str) and raw.isidentifier()):
        raise GoldensError(f"raises must name an exception class, such as 'IndexError', not {raw!r}")
    return raw


def _parse_grad(raw: Any, tensors: Mapping[str, dict[str, Json]]) -> tuple[str, ...]:
    """Return the positions of the inputs whose gradients are recorded, in the order of ``tensors``.

    ``raw`` is False, True (every floating-point or complex input except ``out``), or a list of argument numbers and
    keywords.
    """
    if raw is False:
        return ()
    usable = [
        position
        for position, node in tensors.items()
        if dtypes.is_inexact(node["dtype"]) and not re.match(r"out\b", position)
    ]
    if raw is not True and not isinstance(raw, (list, tuple)):
        raise GoldensError("grad must be true, or a list of argument numbers and keywords")
    if raw is True and not usable:
        raise GoldensError("grad is set, but no input is a floating-point tensor")
    wanted = usable if raw is True else [f"args[{key}]" if type(key) is int else keyword_position(key) for key in raw]
    check_keys(wanted, usable, "floating-point input")
    return tuple(position for position in usable if position in wanted)


def _parse_tags(raw: Any) -> tuple[str, ...]:
    """Return the ``tags`` field, which is one string or a list of strings, as a tuple."""
    tags = [raw] if isinstance(raw, str) else raw
    if not isinstance(tags, (list, tuple)) or not all(isinstance(tag, str) for tag in tags):
        raise GoldensError(f"tags must be a list of strings, not {raw!r}")
    return tuple(tags)
