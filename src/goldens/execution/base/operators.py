"""Convert between the name of an op, such as "torch.sum", and the function that computes it.

Op names come from case files and bundles, which are data. So a name may resolve only to a tensor operator, and never to
a function such as ``torch.load``. In this module, "torch.linalg.svd" has the *namespace* "torch.linalg" and the *short
name* "svd".
"""

import importlib
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from goldens.errors import GoldensError, suggestion_for
from goldens.execution.base import internals

Operator = Callable[..., Any]

# For each namespace, the modules that define its functions. Each public function in them is a tensor operator.
_OPERATOR_MODULES = {
    "torch.nn.functional": ("torch.nn.functional", "torch._C._nn"),
    "torch.linalg": ("torch._C._linalg",),
    "torch.fft": ("torch._C._fft",),
    "torch.special": ("torch._C._special",),
    "torch.masked": ("torch.masked._ops",),
    "torch.signal.windows": ("torch.signal.windows.windows",),
}
# These are registered with the dispatcher, but they use files, the network, the profiler or Python objects.
_REFUSED_OPS = frozenset({"from_file", "_print", "save", "load", "warn", "record_stream", "_test_warn_in_autograd"})
_REFUSED_NAMESPACES = (
    "_dtensor",
    "symm_mem",
    "debugprims",
    "profiler",
    "prim",
    "export",
    "streams",
    "inductor",
    "fsdp",
)
# Methods and properties of Tensor that are allowed even if no ATen op has their name.
_METHODS_WITHOUT_OP = frozenset(
    """bfloat16 bool byte cdouble cfloat char double float half int long short new_tensor numel dim nelement
    ndimension element_size unique norm split stft istft lu T mT H mH real imag""".split()  # noqa: SIM905
)
_ARITHMETIC = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_SPECIAL_METHODS = frozenset(
    {f"__{prefix}{name}__" for name in _ARITHMETIC for prefix in ("", "r", "i")}
    | {
        f"__{name}__"
        for name in ("getitem", "setitem", "neg", "pos", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge")
    }
)


class UnknownOperator(GoldensError):
    """Raised for a name that is not a tensor operator in this process: it is unknown, not loaded, or refused."""


@cache
def resolve(name: str) -> Operator:
    """Return the function for the op ``name``, such as "torch.sum" or "torch.ops.aten.add.Tensor".

    A property, such as "torch.Tensor.T", gives a function that reads it from a tensor.

    Raises:
        UnknownOperator: If there is no such op, or if the name is not that of a tensor operator.
    """
    namespace, _, short_name = name.rpartition(".")
    if name.startswith("torch.ops."):
        return _resolve_torch_ops(name)
    if namespace in ("torch_npu", "torch_npu.atb"):
        return _resolve_torch_npu(namespace, short_name)
    if namespace not in ("torch", "torch.Tensor", *_OPERATOR_MODULES):
        known = ("torch", "torch.Tensor", "torch.ops", "torch_npu", *_OPERATOR_MODULES)
        hint = suggestion_for(namespace, known)
        hint += (
            "" if name.startswith("torch.") else f" (to replay your own function, add --impl {name}=FILE.py:FUNCTION)"
        )
        raise UnknownOperator(f"'{name}' is refused: '{namespace}' holds no tensor operators; {hint}")
    owner = torch.Tensor if namespace == "torch.Tensor" else importlib.import_module(namespace)
    if _is_operator(namespace, owner, short_name):
        attribute = getattr(owner, short_name)
        return attribute if callable(attribute) else lambda tensor: getattr(tensor, short_name)
    if short_name in dir(owner):
        raise UnknownOperator(f"'{name}' is refused: it is not a tensor operator, and a data file can run only those")
    valid = (f"{namespace}.{other}" for other in dir(owner) if _is_operator(namespace, owner, other))
    raise UnknownOperator(f"torch {torch.__version__} has no operator '{name}'; {suggestion_for(name, valid)}")


def name_of(function: object) -> str | None:
    """Return the name for which ``resolve`` returns this same ``function``, or None if there is no such name.

    An op from ``torch.ops`` always gets its name, even if ``resolve`` would refuse it.
    """
    if internals.is_registered_op(function):
        return f"torch.ops.{function}"
    short_name = getattr(function, "__name__", "")
    for namespace in ("torch", "torch.Tensor", *_OPERATOR_MODULES):
        # The ``__name__`` may differ from the public name: that of torch.linalg.svd is "linalg_svd".
        unprefixed = short_name.removeprefix(namespace.rpartition(".")[2] + "_")
        for candidate in dict.fromkeys((unprefixed, short_name, short_name.replace("_", ""))):
            owner = torch.Tensor if namespace == "torch.Tensor" else importlib.import_module(namespace)
            if (
                candidate in dir(owner)
                and getattr(owner, candidate) is function
                and _is_operator(namespace, owner, candidate)
            ):
                return f"{namespace}.{candidate}"
    return None


@cache
def _aten_ops() -> frozenset[str]:
    """Return the short names of the allowed ATen ops. TorchScript's built-ins, such as aten::save, are left out."""
    names = internals.registered_op_names()
    return (
        frozenset(name.removeprefix("aten::").partition(".")[0] for name in names if name.startswith("aten::"))
        - _REFUSED_OPS
    )


def _is_operator(namespace: str, owner: Any, short_name: str) -> bool:
    """Return whether ``short_name`` is a tensor operator of ``owner``, the module or class named ``namespace``."""
    if namespace == "torch.Tensor":
        listed = short_name in _aten_ops() or short_name in _METHODS_WITHOUT_OP or short_name in _SPECIAL_METHODS
        return listed and hasattr(owner, short_name)
    attribute = vars(owner).get(short_name)
    if not callable(attribute) or isinstance(attribute, type):
        return False
    if namespace == "torch":
        return short_name in _aten_ops() or short_name in torch.functional.__all__ or short_name == "numel"
    module = getattr(attribute, "__module__", "")
    # Pooling functions are wrapped by a TorchScript helper, and a few others are torch's own built-ins.
    return not short_name.startswith("_") and (
        module in _OPERATOR_MODULES[namespace] or short_name in _aten_ops() or "_pool" in short_name
    )


def _resolve_torch_ops(name: str) -> Operator:
    """Return the op or overload for a ``name`` that starts with "torch.ops.", or raise ``UnknownOperator``."""
    parts = name.split(".")[2:]
    if len(parts) not in (2, 3):
        raise UnknownOperator(f"'{name}' should read torch.ops.NAMESPACE.OP, or that and an overload")
    namespace, op = parts[:2]
    if op in _REFUSED_OPS or namespace in _REFUSED_NAMESPACES or "c10d" in namespace:
        raise UnknownOperator(f"'{name}' is refused: it is not a tensor operator, and a data file can run only those")
    overloads = [known for known in internals.registered_op_names() if known.startswith(f"{namespace}::")]
    overload_names = {
        "torch.ops." + known.replace("::", ".") + ("" if "." in known else ".default") for known in overloads
    }
    valid = overload_names | {known.rpartition(".")[0] for known in overload_names}
    if name not in valid:
        hint = (
            suggestion_for(name, valid)
            if valid
            else f"load the extension that defines '{namespace}' with --import MODULE"
        )
        raise UnknownOperator(f"torch {torch.__version__} has no operator '{name}'; {hint}")
    packet = getattr(getattr(torch.ops, namespace), op)
    return getattr(packet, parts[2]) if len(parts) == 3 else packet


def _resolve_torch_npu(namespace: str, op: str) -> Operator:
    """Return an op of torch_npu, which must already be imported, or raise ``UnknownOperator``.

    torch_npu registers its ops under ``npu::``, and those of ATB, its library for transformers, under ``atb::``.
    """
    registered = {name.partition(".")[0] for name in internals.registered_op_names()}
    function = getattr(sys.modules.get(namespace), op, None) if {f"npu::{op}", f"atb::{op}"} & registered else None
    if function is None:
        raise UnknownOperator(
            f"'{namespace}.{op}' is not an operator of a loaded torch_npu; replay it with --device npu or --impl, "
            "and give its case a reference to record it"
        )
    return function
