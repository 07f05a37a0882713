"""Finding the parameters of an op, so that ``goldens generate`` knows which arguments it can vary.

They come from the op's Python signature if it has a useful one, and otherwise from the schemas in torch's dispatcher. A
parameter's *kind* is a coarse type, such as "tensor", "ints" or "bool". This code runs in a worker process.
"""

import inspect
import re
from contextlib import suppress
from typing import Any

from goldens.errors import GoldensError
from goldens.execution.base import internals, operators
from goldens.model.ops import canonical_op, short_name
from goldens.model.patterns import compile_wildcard
from goldens.model.signatures import Kind, Parameter, Signature

# Regular expressions, tried in order. The first that is found in the text of a type gives the kind.
_KINDS: dict[str, Kind] = {
    "Tensor": "tensor",
    "ScalarType|dtype": "dtype",
    "MemoryFormat|memory_format": "memory_format",
    r"(List|list|Sequence|tuple)\[(int|SymInt)": "ints",
    r"^(Optional\[)?List\[(number|Scalar|float)": "number",
    r"^List\[bool": "bool",
    r"List|list|Sequence|tuple|Callable": "other",
    r"\b(number|Scalar|float)\b": "number",
    r"\b(int|SymInt)\b": "int",
    r"\bbool\b": "bool",
    r"\bstr\b": "string",
}
_QUOTED_WORD = re.compile(r"""['"]([a-z][\w-]{1,24})['"]""")
_PREFIXED_NAMESPACES = ("linalg", "fft", "special")  # for example, torch.linalg.det is aten::linalg_det


def signature_of(op: str) -> Signature:
    """Return the parameters of each overload of ``op``, and the name of its in-place variant.

    The result also lists the words that the op's docstring quotes before its examples, such as "mean". They are likely
    values for its string parameters. Raises ``UnknownOperator`` if there is no such op.
    """
    function = operators.resolve(op)
    words = sorted(set(_QUOTED_WORD.findall((function.__doc__ or "").partition("Example")[0])))
    schemas = [
        list(map(_schema_parameter, schema.arguments)) for schema in internals.overload_schemas(_registered_name(op))
    ]
    return Signature(_python_overloads(function, schemas) or schemas, _in_place_variant(op), words)


def _registered_name(op: str) -> str:
    """Return the dispatcher's name for ``op``, such as ``aten::sum`` for ``torch.sum``."""
    parts = op.split(".")
    if op.startswith("torch.ops."):
        return f"{parts[2]}::{parts[3]}"
    return "aten::" + (f"{parts[1]}_" if parts[1] in _PREFIXED_NAMESPACES else "") + short_name(op)


def _kind_of_type(type_text: str) -> Kind:
    return next((kind for pattern, kind in _KINDS.items() if re.search(pattern, type_text)), "other")


def _schema_parameter(argument: Any) -> Parameter:
    """Convert one argument of a dispatcher schema to a ``Parameter``."""
    type_text = str(argument.real_type)
    return Parameter(
        argument.name,
        _kind_of_type(type_text),
        argument.kwarg_only,
        is_list="List[" in type_text,
        length=argument.N or 0,
        takes_none=type_text.startswith("Optional["),
        has_default=argument.has_default_value(),
        default=_integer_or_none(argument.default_value),
        is_written=bool(argument.alias_info and argument.alias_info.is_write),
    )


def _integer_or_none(default: Any) -> int | None:
    return default if type(default) is int and abs(default) < 2**63 else None


def _python_overloads(function: operators.Operator, schemas: list[list[Parameter]]) -> list[list[Parameter]]:
    """Return the Python signature of ``function`` as a list of one overload.

    The list is empty for a built-in, and for a function with ``*args`` or ``**kwargs``, which only passes its arguments
    on. If a parameter's annotation and default do not show its kind, the parameter of the same name in ``schemas``
    gives the kind.
    """
    if not inspect.isfunction(function):
        return []
    schema_kinds = {declared.name: declared.kind for overload in schemas for declared in overload}
    parameters = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            return []
        kind = _kind_of_type(f"{parameter.annotation} {type(parameter.default).__name__}")
        parameters.append(
            Parameter(
                name,
                schema_kinds.get(name, kind) if kind == "other" else kind,
                parameter.kind == parameter.KEYWORD_ONLY,
                has_default=parameter.default is not parameter.empty,
                default=_integer_or_none(parameter.default),
            )
        )
    return [parameters]


def _in_place_variant(op: str) -> str:
    """Return the name of the in-place variant of ``op``, such as ``torch.Tensor.add_``, or "" if there is none."""
    name = short_name(op)
    candidates = [f"{op}_"]
    if op.startswith("torch.ops."):
        candidates = [op.replace(f".{name}", f".{name}_", 1)]
    if op == f"torch.ops.aten.{name}":  # such as ``exponential``, which users know only as a method
        candidates.insert(0, f"torch.Tensor.{name}_")
    elif op == f"torch.{name}":
        candidates.append(f"torch.Tensor.{name}_")
    for candidate in candidates:
        with suppress(operators.UnknownOperator):
            operators.resolve(candidate)
            return candidate
    return ""


def ops_with_schema(pattern: str) -> list[str]:
    """Return the sorted names of the ops in torch's dispatcher that ``pattern`` matches. ``*`` is a wildcard.

    The pattern may be an op's full name, such as "torch.ops.mine.halve", or "mine.halve" or "mine::halve". Without a
    namespace it matches ATen's ops, or else the op of any namespace that has exactly that name. An ATen op is returned
    under its public name if it has one.
    """
    for name in (pattern, f"torch.{pattern}"):
        with suppress(GoldensError):
            operators.resolve(canonical_op(name))
            return [canonical_op(name)]
    registered = {tuple(name.partition(".")[0].split("::")) for name in internals.registered_op_names()}
    wanted = pattern.removeprefix("torch.").removeprefix("ops.").replace("::", ".")
    matches = compile_wildcard(wanted if "." in wanted else f"aten.{wanted}").fullmatch
    found = [parts for parts in registered if matches(".".join(parts))]
    found = found or [parts for parts in registered if parts[1] == wanted]
    return sorted(filter(None, (_usable_name(namespace, name) for namespace, name in found)))


def _usable_name(namespace: str, name: str) -> str:
    """Return the name under which a case can call the op ``namespace::name``, or "" if it is no tensor operator."""
    public = [f"torch.{name}", f"torch.Tensor.{name}"] if namespace == "aten" else []
    for candidate in (*public, f"torch.ops.{namespace}.{name}"):
        with suppress(operators.UnknownOperator):
            operators.resolve(candidate)
            return candidate
    return ""
