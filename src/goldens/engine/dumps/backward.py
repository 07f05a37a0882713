"""The cases for the backward entries of a dump.

A backward entry has the gradients that enter and leave only the last autograd node of its call. For ``linear`` or
attention that node is often a reshape, and for a matrix product it differs between devices. So cases are made only for
the functions here, which are one node on every device. Each case is a program: its first argument is the incoming
gradient, and the others are the inputs of the forward call. It never uses the device's forward result.
"""

from typing import Any

from goldens.errors import Unrecordable
from goldens.model.values import CaseDict

_NONE = {"none": True}
_GRADIENT, _INPUT = {"arg": 0}, {"arg": 1}
# The parameters of each function. The softmax of torch and of Tensor has ``dtype`` third, which is not used either.
_PARAMETERS = {
    **dict.fromkeys(("relu", "silu"), ("input", "inplace")),
    **dict.fromkeys(("tanh", "sigmoid"), ("input",)),
    **dict.fromkeys(("softmax", "log_softmax"), ("input", "dim")),
    "gelu": ("input", "approximate"),
    "layer_norm": ("input", "normalized_shape", "weight", "bias", "eps"),
}
FUNCTIONS = frozenset(_PARAMETERS)


def not_whole() -> Unrecordable:
    """Return the error for a backward entry that cannot be a case."""
    return Unrecordable("not a whole backward pass", "msprobe saves only the last autograd node of a call")


def backward_fields(function: str, forward: CaseDict, gradient: CaseDict, outgoing: list[CaseDict | None]) -> CaseDict:
    """Return the ``args``, ``program`` and ``returns`` of the case for a backward entry.

    Args:
        function: One of ``FUNCTIONS``.
        forward: The ``args`` and ``kwargs`` of the forward call, as a case file writes them.
        gradient: The incoming gradient, written in the same way.
        outgoing: The shape and dtype of each gradient that left the node, or None for one that was not needed.

    Raises:
        Unrecordable: If ``outgoing`` does not fit the function's inputs, so that the node was another one.
    """
    given = dict(zip(_PARAMETERS[function], forward["args"])) | forward["kwargs"]
    inputs = [given.get(name, _NONE) for name in ("input", "weight", "bias")[: 3 if function == "layer_norm" else 1]]
    # The node of an in-place call on a view is that of the view.
    if given.get("inplace") is True or len(outgoing) != len(inputs) or not any(outgoing):
        raise not_whole()
    for tensor, found in zip([inputs[0], *inputs], [gradient, *outgoing]):
        if found and any(tensor.get(key) != found[key] for key in ("shape", "dtype")):
            raise not_whole()
    program = _program(function, given, gradient["dtype"], [found is not None for found in outgoing])
    returns: Any = {"result": len(program) - 1}
    if function == "layer_norm":
        returns = [{"result": [1, index]} for index, found in enumerate(outgoing) if found]
    return {"args": [gradient, *inputs], "program": program, "returns": returns}


def _program(function: str, given: CaseDict, dtype: str, is_needed: list[bool]) -> list[CaseDict]:
    """Return the ATen calls that autograd makes for ``function``, after any forward call whose results they need."""

    def call(op: str, *args: Any, **kwargs: Any) -> CaseDict:
        return {"op": f"torch.ops.aten.{op}", "args": list(args)} | ({"kwargs": kwargs} if kwargs else {})

    match function:
        case "relu":
            return [call("threshold_backward", _GRADIENT, _INPUT, 0)]
        case "silu":
            return [call("silu_backward", _GRADIENT, _INPUT)]
        case "gelu":
            return [call("gelu_backward", _GRADIENT, _INPUT, approximate=given.get("approximate", {"string": "none"}))]
        case "tanh" | "sigmoid":
            return [call(function, _INPUT), call(f"{function}_backward", _GRADIENT, {"result": 0})]
        case "layer_norm":
            shape, affine = given["normalized_shape"], ({"arg": 2}, {"arg": 3})
            statistics = {"result": [0, 1]}, {"result": [0, 2]}
            return [
                call("native_layer_norm", _INPUT, shape, *affine, given.get("eps", 1e-5)),
                call("native_layer_norm_backward", _GRADIENT, _INPUT, shape, *statistics, *affine, is_needed),
            ]
    if type(dim := given.get("dim")) is not int:
        raise not_whole()
    return [
        call(f"_{function}", _INPUT, dim, False),
        call(f"_{function}_backward_data", _GRADIENT, {"result": 0}, dim, {"dtype": dtype}),
    ]
