"""A call written as Python."""

import keyword
from collections.abc import Callable

from goldens.model.case import Call
from goldens.model.placing import on_target
from goldens.model.program import Program, Statement
from goldens.model.values import Json, keyword_position

Naming = Callable[[str], str]


def call_text(call: Call) -> str:
    return f"{call.op}({arguments_text(call, str)})"


def program_lines(program: Program, name: str, operator: Naming = str) -> list[str]:
    """A function of that name. `operator` gives the expression for an op."""
    calls = (f"{operator(it.op)}({arguments_text(it, str)})" for it in program.statements)
    body = [f"    r{number} = {call}" for number, call in enumerate(calls)]
    return [f"def {name}(*args, **kwargs):", *body, f"    return {_text(program.returns, '', str)}"]


def arguments_text(call: Call | Statement, tensor: Naming) -> str:
    """`tensor` gives the expression for the tensor at a position."""
    args, kwargs = on_target(call.op, call.args, call.kwargs) if isinstance(call, Call) else (call.args, call.kwargs)
    parts = [_text(value, f"args[{index}]", tensor) for index, value in enumerate(args)]
    for key, value in kwargs.items():
        text = _text(value, keyword_position(key), tensor)
        parts.append(f"{key}={text}" if key.isidentifier() and not keyword.iskeyword(key) else f"**{{{key!r}: {text}}}")
    return ", ".join(parts)


def _text(value: Json, position: str, tensor: Naming) -> str:
    if isinstance(value, list):
        return "[" + ", ".join(_text(item, f"{position}[{index}]", tensor) for index, item in enumerate(value)) + "]"
    if not isinstance(value, dict):
        return repr(value)
    ((kind, body),) = value.items()
    match kind:
        case "tensor":
            return tensor(position)
        case "arg":
            return ("kwargs" if isinstance(body[0], str) else "args") + "".join(f"[{key!r}]" for key in body)
        case "result":
            return f"r{body[0]}" + "".join(f"[{key!r}]" for key in body[1:])
        case "float":
            return f"float({body!r})"
        case "complex":
            return f"complex({_text(body, position, tensor)[1:-1]})"
        case "tuple":
            return f"({_text(body, position, tensor)[1:-1]}{',' * (len(body) == 1)})"
        case "dict":
            return (
                "{" + ", ".join(f"{key!r}: {_text(it, f'{position}[{key}]', tensor)}" for key, it in body.items()) + "}"
            )
        case "slice":
            return f"slice{tuple(body)!r}"
        case "dimension":
            return repr(body["index"])
        case "device":
            return "DEVICE"
        case "ellipsis":
            return "..."
    return f"torch.{body}" if str(body).isidentifier() else repr(body)
