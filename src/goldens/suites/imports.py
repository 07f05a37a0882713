"""What a Python file imports and names, read from its text without running it."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from goldens.model.tasks import Source

_NEVER_RUN = ("__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING")


class Mentions(NamedTuple):
    modules: set[str]  # dotted names that may be modules; a relative one starts with its dots
    strings: set[str]
    computes_imports: bool  # it imports a module whose name is known only when it runs


def mentions_in(text: str | bytes) -> Mentions:
    """Read a file's imports and strings. One that does not parse has none."""
    try:
        nodes = list(_nodes(ast.parse(text)))
    except (SyntaxError, ValueError):
        nodes = []
    modules, computes_imports = set[str](), False
    for node in nodes:
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = "." * node.level + (f"{node.module}." if node.module else "")
            modules.update(package + alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            name = getattr(node.args[0], "value", None) if node.args else None
            modules.update([name] if isinstance(name, str) else [])
            computes_imports |= not isinstance(name, str)
    strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return Mentions(modules, strings, computes_imports)


def _nodes(tree: ast.AST) -> Iterator[ast.AST]:
    waiting = [tree]
    while waiting:
        yield (node := waiting.pop())
        is_never_run = isinstance(node, ast.If) and ast.unparse(node.test) in _NEVER_RUN
        waiting += getattr(node, "orelse", []) if is_never_run else ast.iter_child_nodes(node)


def used_helpers(source: Source) -> dict[str, str]:
    """Return the text of each helper module that a suite imports, directly or not, by name."""
    unused, used, waiting = dict(source.helpers), {}, [source.text]
    while waiting:
        found = mentions_in(waiting.pop())
        names = set(unused) if found.computes_imports else {it.partition(".")[0] for it in found.modules}
        for name in sorted(names & unused.keys()):
            used[name] = unused.pop(name)
            waiting.append(used[name])
    return dict(sorted(used.items()))
