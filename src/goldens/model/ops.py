"""Operator names, as far as they can be handled without torch."""

import re

from goldens.errors import GoldensError

# The op of a Python case that cannot be kept as data. Its argument says why, and it never has a golden.
UNUSABLE_OP = "goldens.unusable"
PROGRAM_PREFIX = "program."
GIVEN = "given"  # the reference of a case that holds its own results
REFERENCES = ("float64", "float32", "native")

_SHORT_PREFIXES = {
    "Tensor.": "torch.Tensor.",
    "F.": "torch.nn.functional.",
    "aten.": "torch.ops.aten.",
    "aten::": "torch.ops.aten.",
}

# Case hashes hold the resolved reference, so this list is frozen. Verdicts do not depend on it: they find out
# whether a call is exact by tracing it.
_NATIVE_BY_DEFAULT = frozenset(
    """amax amin aminmax argmax argmin argsort cat clone contiguous copy cummax cummin expand fill flatten flip
    gather index_select kthvalue masked_fill masked_select max maximum median min minimum mode msort nonzero permute
    reshape roll sort stack topk transpose tril triu unique view where zero""".split()  # noqa: SIM905
)


def canonical_op(spelling: object) -> str:
    if not isinstance(spelling, str):
        raise GoldensError(f"op must be a name such as 'torch.sum', not {spelling!r}")
    name = spelling.strip()
    for short, full in _SHORT_PREFIXES.items():
        if name.startswith(short):
            name = full + name.removeprefix(short)
    if not re.fullmatch(r"\w+(\.\w+)+", name):
        hint = f"did you mean 'torch.{name}'?" if name.isidentifier() else "write a dotted name such as 'torch.sum'"
        raise GoldensError(f"'{spelling}' is not an operator's name; {hint}")
    return name


def is_function(name: str) -> bool:
    """A function of a Python suite is named `suite:function`. `aten::neg` is an operator."""
    return ":" in name and "::" not in name


def is_program(name: str) -> bool:
    """A program is named `program.` and a digest of its calls."""
    return name.startswith(PROGRAM_PREFIX) and not is_function(name)


def is_composed(name: str) -> bool:
    """A function or a program, and so no single operator."""
    return is_function(name) or is_program(name)


def is_extension_op(name: str) -> bool:
    """Tell whether an op is registered in another namespace than torch's and torch_npu's own."""
    return name.startswith("torch.ops.") and name.split(".")[2] not in ("aten", "prims", "npu", "atb")


def short_name(op: str) -> str:
    """`sum` for torch.sum, torch.Tensor.sum and torch.ops.aten.sum.dim_IntList alike."""
    parts = re.split(r"[.:]", op)
    return parts[3] if op.startswith("torch.ops.") and len(parts) > 3 else parts[-1]


def default_reference(op: str, has_inexact_input: bool) -> str:
    exact = not is_function(op) and short_name(op).rstrip("_") in _NATIVE_BY_DEFAULT
    return "float64" if has_inexact_input and not exact else "native"
