"""Which of a program's ops each of its results, written inputs and gradients can depend on."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from goldens.model.ops import is_extension_op, short_name
from goldens.model.program import ARG, Program, Statement, links, links_of
from goldens.model.values import Json, TensorSpec, keyword_position

# They write an argument, though their names do not say so.
_WRITING = ("batch_norm", "instance_norm", "npu_")


@dataclass
class _Value:
    ops: set[str] = field(default_factory=set)
    sources: set[str | int] = field(default_factory=set)  # the arguments and results that it is made from, itself too


def ops_behind_tensors(program: Program, specs: Mapping[str, TensorSpec], grad: Iterable[str]) -> dict[str, set[str]]:
    """Return the ops behind each tensor, by the name that a golden gives it. `grad` has the positions with gradients.

    Any result may be a view of its arguments, so a write is taken to reach all that shares a source with its target.
    """
    values: dict[str | int, _Value] = {}
    for position, spec in specs.items():
        values.setdefault(_whole(position), _Value()).sources |= {
            _whole(it) for it in (position, spec.source.get("shares", position))
        }
    for number, statement in enumerate(program.statements):
        values[number] = result = _joined(values, links_of(statement))
        result.ops.add(statement.op)
        result.sources.add(number)
        written = _joined(values, links(_targets(statement))).sources
        for value in values.values() if written else ():
            if value.sources & written:
                value.ops |= result.ops
                value.sources |= result.sources
    outputs = {name: _joined(values, links(value)) for name, value in _leaves(program.returns, "output")}
    behind = {name: it.ops for name, it in outputs.items()}
    behind |= {position: values[_whole(position)].ops for position in specs}
    for position in grad:
        reached = (it.ops for it in outputs.values() if _whole(position) in it.sources)
        behind[f"grad({position})"] = set().union(*reached)
    return behind


def _whole(position: str) -> str:
    """Name the argument that a tensor is in: `args[1]` for `args[1][0]`."""
    return position[: position.index("]") + 1] if position.startswith("args[") else position.partition("[")[0]


def _joined(values: Mapping[str | int, _Value], linked: Iterable[tuple[str, list[Json]]]) -> _Value:
    joined = _Value()
    for kind, (first, *_) in linked:
        key = first if kind != ARG else keyword_position(first) if isinstance(first, str) else f"args[{first}]"
        if key in values:
            joined.ops |= values[key].ops
            joined.sources |= values[key].sources
    return joined


def _targets(statement: Statement) -> list[Json]:
    """Return the arguments that a call may write."""
    name, everything = short_name(statement.op), [statement.args, list(statement.kwargs.values())]
    if any(word in name for word in _WRITING) or is_extension_op(statement.op):
        return everything
    is_in_place = name.endswith("_") and (not name.endswith("__") or name.startswith(("__i", "__set")))
    return [statement.args[: is_in_place or statement.kwargs.get("inplace") is True], statement.kwargs.get("out")]


def _leaves(value: Json, name: str) -> Iterator[tuple[str, Json]]:
    items = value.get("tuple", value.get("dict")) if isinstance(value, dict) else value
    if isinstance(items, (list, dict)):
        for key, item in items.items() if isinstance(items, dict) else enumerate(items):
            yield from _leaves(item, f"{name}[{key}]")
    else:
        yield name, value
