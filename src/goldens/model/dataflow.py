"""Find from a program's text what its tensors depend on, which of them share memory, and which are written.

compare/options.py uses this so that a policy rule for one op inside a program relaxes only the tensors that the op can
affect. ``generate`` and ``shrink`` use it to avoid writes with an undefined result. Nothing is run, so the answers are
conservative: they may list an op that has no real effect, or take a copy for a view.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from goldens.model.ops import is_plugin_op, short_name
from goldens.model.program import ARG, RESULT, Program, Statement, links, links_of
from goldens.model.values import Json, TensorSpec, keyword_position

# An op with one of these in its name may write an argument, although its name does not end in an underscore.
_OPS_WITH_HIDDEN_WRITES = ("batch_norm", "instance_norm", "npu_")
# These ops may return their first argument, or a view of it.
_VIEW_OPS = frozenset(
    """__getitem__ alias as_strided broadcast_to chunk contiguous detach diagonal dropout expand expand_as flatten mT
    movedim narrow permute reshape reshape_as select slice split split_with_sizes squeeze swapaxes T t tensor_split to
    transpose type_as unbind unflatten unfold unsqueeze view view_as""".split()  # noqa: SIM905
)

Link = tuple[Any, ...]  # the kind of a link ("arg" or "result"), followed by the items of its path


@dataclass
class _Dependencies:
    """What one argument of the program, or the result of one of its calls, depends on."""

    ops: set[str] = field(default_factory=set)  # the ops that can affect it
    # The arguments (by name) and results (by call number) that it is made from, including itself.
    sources: set[str | int] = field(default_factory=set)


def ops_behind_tensors(program: Program, specs: Mapping[str, TensorSpec], grad: Iterable[str]) -> dict[str, set[str]]:
    """Return the ops that can affect each tensor of a program, by the name that a golden gives the tensor.

    ``specs`` describes the input tensors by position, and ``grad`` lists the positions whose gradients are checked.

    Any result may be a view of its arguments. So a write is assumed to affect every value that has a source in common
    with the written one. A gradient depends on the ops of every output that its input contributes to.
    """
    values: dict[str | int, _Dependencies] = {}
    for position, spec in specs.items():
        owner = spec.source.get("shares", position)  # the input whose buffer this one views
        values.setdefault(_top_level_argument(position), _Dependencies()).sources |= {
            _top_level_argument(position),
            _top_level_argument(owner),
        }
    for number, statement in enumerate(program.statements):
        values[number] = result = _merge_dependencies(values, links_of(statement))
        result.ops.add(statement.op)
        result.sources.add(number)
        written = _merge_dependencies(values, links(_written_arguments(statement))).sources
        for value in values.values() if written else ():
            if value.sources & written:
                value.ops |= result.ops
                value.sources |= result.sources
    outputs = {name: _merge_dependencies(values, links(value)) for name, value in _leaves(program.returns, "output")}
    ops_by_tensor = {name: output.ops for name, output in outputs.items()}
    ops_by_tensor |= {position: values[_top_level_argument(position)].ops for position in specs}
    for position in grad:
        reached = (output.ops for output in outputs.values() if _top_level_argument(position) in output.sources)
        ops_by_tensor[f"grad({position})"] = set().union(*reached)
    return ops_by_tensor


def may_return_view(statement: Statement) -> bool:
    """Return whether the result of ``statement`` may share memory with its first argument."""
    first = statement.args[0] if statement.args else None
    has_tensor_first = isinstance(first, dict) and not first.keys().isdisjoint((ARG, RESULT))
    is_view_op = short_name(statement.op) in _VIEW_OPS and not statement.kwargs.get("copy")
    return has_tensor_first and (is_view_op or bool(written_links(statement)))


def written_links(statement: Statement) -> list[Link]:
    """Return the links to the tensors that ``statement`` may write."""
    return [(kind, *path) for kind, path in links(_written_arguments(statement))]


def memory_owner(program: Program, link: Link) -> Link:
    """Return the argument or the result whose memory ``link`` may view. That is ``link`` itself if it is no view."""
    while link[0] == RESULT and may_return_view(statement := program.statements[link[1]]):
        kind, path = next(links_of(statement))
        link = (kind, *path)
    return link


def count_overlapping_writes(program: Program) -> int:
    """Return how many calls may write memory that they also read through another view.

    The result of such a call depends on the order of its reads and writes. PyTorch refuses only some of them.
    """
    count = 0
    for statement in program.statements:
        written = written_links(statement)
        owners = {memory_owner(program, link) for link in written}
        read = [(kind, *path) for kind, path in links_of(statement)] if written else []
        for link in written:
            read.remove(link)
        count += any(memory_owner(program, link) in owners for link in read)
    return count


def _top_level_argument(position: str) -> str:
    """Return the argument that contains the tensor at ``position``, such as "args[1]" for "args[1][0]"."""
    return position[: position.index("]") + 1] if position.startswith("args[") else position.partition("[")[0]


def _merge_dependencies(
    values: Mapping[str | int, _Dependencies], references: Iterable[tuple[str, list[Json]]]
) -> _Dependencies:
    """Return the union of the dependencies of the arguments and results that ``references`` name.

    Each reference is a kind and a path, as ``links`` yields them.
    """
    merged = _Dependencies()
    for kind, (first, *_) in references:
        key = first  # the number of a call, or the index or keyword of an argument
        if kind == ARG:
            key = keyword_position(first) if isinstance(first, str) else f"args[{first}]"
        if key in values:
            merged.ops |= values[key].ops
            merged.sources |= values[key].sources
    return merged


def _written_arguments(statement: Statement) -> list[Json]:
    """Return the arguments that ``statement`` may write, judged by the op's name, ``inplace=`` and ``out=``."""
    name, everything = short_name(statement.op), [statement.args, list(statement.kwargs.values())]
    if any(word in name for word in _OPS_WITH_HIDDEN_WRITES) or is_plugin_op(statement.op):
        return everything
    is_in_place = name.endswith("_") and (not name.endswith("__") or name.startswith(("__i", "__set")))
    writes_first_argument = is_in_place or statement.kwargs.get("inplace") is True
    return [statement.args[:1] if writes_first_argument else [], statement.kwargs.get("out")]


def _leaves(value: Json, name: str) -> Iterator[tuple[str, Json]]:
    """Yield each item inside the nested lists, tuples and dicts of ``value``, with a name such as "output[0]"."""
    items = value.get("tuple", value.get("dict")) if isinstance(value, dict) else value
    if isinstance(items, (list, dict)):
        for key, item in items.items() if isinstance(items, dict) else enumerate(items):
            yield from _leaves(item, f"{name}[{key}]")
    else:
        yield name, value
