"""Names the op of a case for a reader. A program's own name is a digest, which says nothing about what it computes."""

from collections.abc import Sequence

from goldens.model.modules import ModuleCall
from goldens.model.ops import is_program, short_name

_MAX_OPS = 6  # of a program


def op_title(op: str, inner_ops: Sequence[str], module: ModuleCall | None) -> str:
    """Return the name under which a report lists the cases of ``op``. An operator or a function keeps its own name.

    A program is named by the ``inner_ops`` that it calls. If it was captured from a ``module``, it is named by that
    module's class and its own ops, as in "Gate: sigmoid, exp, mul".
    """
    if not is_program(op):
        return op
    names = list(dict.fromkeys(short_name(inner).strip("_") for inner in (module.ops if module else inner_ops)))
    listed = ", ".join(names[:_MAX_OPS]) + f" and {len(names) - _MAX_OPS} more" * (len(names) > _MAX_OPS)
    return ": ".join(filter(None, [module.kind if module else op, listed]))


def origin_notes(op: str, inner_ops: Sequence[str], module: ModuleCall | None) -> list[str]:
    """Return a note with the path and class of a case's ``module``, or else with the ops of its program, or no note."""
    if module:
        return [f"module {module}"]
    return [op_title(op, inner_ops, None)] if is_program(op) and inner_ops else []
