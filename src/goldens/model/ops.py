"""Parse and classify the names of ops, without importing torch.

The op of a case is one of three things: an operator such as "torch.sum", a user's function in a Python suite, or a
program. A program is a list of operator calls that is stored as data (see program.py).
"""

import re

from goldens.errors import GoldensError

# The op that replaces a case of a Python suite if the case cannot be stored as data. Its one argument is the reason.
# Such a case never has a golden.
UNUSABLE_OP = "goldens.unusable"
PROGRAM_PREFIX = "program."
GIVEN = "given"  # the reference of a case that supplies its own expected results
REFERENCES = ("float64", "float32", "native")  # the precisions in which the recorded output can be computed

_SHORT_PREFIXES = {
    "Tensor.": "torch.Tensor.",
    "F.": "torch.nn.functional.",
    "aten.": "torch.ops.aten.",
    "aten::": "torch.ops.aten.",
}

# Ops that do not round, so that their default reference is "native". The reference is part of the case hash, so this
# list must never change. Verdicts do not depend on it: the recorder traces a call to find out whether it is exact.
_NATIVE_BY_DEFAULT = frozenset(
    """amax amin aminmax argmax argmin argsort cat clone contiguous copy cummax cummin expand fill flatten flip
    gather index_select kthvalue masked_fill masked_select max maximum median min minimum mode msort nonzero permute
    reshape roll sort stack topk transpose tril triu unique view where zero""".split()  # noqa: SIM905
)


def canonical_op(op: object) -> str:
    """Return the full name of the operator ``op``, with a short prefix such as "F." or "aten::" expanded.

    Raise ``GoldensError`` if it is not a dotted name. This does not check that the operator exists.
    """
    if not isinstance(op, str):
        raise GoldensError(f"op must be a name such as 'torch.sum', not {op!r}")
    name = op.strip()
    for short, full in _SHORT_PREFIXES.items():
        if name.startswith(short):
            name = full + name.removeprefix(short)
    if not re.fullmatch(r"\w+(\.\w+)+", name):
        hint = f"did you mean 'torch.{name}'?" if name.isidentifier() else "write a dotted name such as 'torch.sum'"
        raise GoldensError(f"'{op}' is not an operator's name; {hint}")
    return name


def is_function(name: str) -> bool:
    """Return whether ``name`` is a function of a Python suite: "suite:function". "aten::neg" is an operator."""
    return ":" in name and "::" not in name


def is_program(name: str) -> bool:
    """Return whether ``name`` is a program: "program." followed by a digest of its calls."""
    return name.startswith(PROGRAM_PREFIX) and not is_function(name)


def is_function_or_program(name: str) -> bool:
    """Return whether ``name`` is a user's function or a program, and so not a single operator."""
    return is_function(name) or is_program(name)


def is_extension_op(name: str) -> bool:
    """Return whether ``name`` is an op under ``torch.ops`` in a namespace that is not torch's or torch_npu's own."""
    return name.startswith("torch.ops.") and name.split(".")[2] not in ("aten", "prims", "npu", "atb")


def is_plugin_op(name: str) -> bool:
    """Return whether the operator ``name`` is an extension's op, or a function of a package other than torch's two."""
    return is_extension_op(name) or not name.startswith(("torch.", "torch_npu."))


def short_name(op: str) -> str:
    """Return the op's name without its namespace and overload.

    It is "sum" for torch.sum, torch.Tensor.sum and torch.ops.aten.sum.dim_IntList.
    """
    parts = re.split(r"[.:]", op)
    return parts[3] if op.startswith("torch.ops.") and len(parts) > 3 else parts[-1]


def default_reference(op: str, has_inexact_input: bool) -> str:
    """Return the reference for a case that names none.

    It is "float64" if an input is floating-point or complex, unless ``op`` is known not to round. Otherwise it is
    "native".
    """
    exact = not is_function(op) and short_name(op).rstrip("_") in _NATIVE_BY_DEFAULT
    return "float64" if has_inexact_input and not exact else "native"
