"""Describes a captured call of a torch function so that a case can repeat it on another device.

The script runs on the CPU, but its cases are replayed on a target device. Three things need care: arguments that name
a device, the casts that autocast makes, and functions that the CPU splits into several ATen ops.
"""

from dataclasses import replace
from typing import Any

import torch

from goldens.execution.base import internals
from goldens.execution.base.tensors import HOST, is_real_float
from goldens.execution.sources.capture.watching import Args, Function, Kwargs
from goldens.execution.sources.common.function_names import name_of_function
from goldens.execution.sources.common.graph import Node
from goldens.execution.sources.common.trees import leaves
from goldens.model.autocast_ops import TO_HALF
from goldens.model.ops import short_name

# The CPU splits these functions into other ops, but a device has a fused kernel for each. So a call of one of them is
# also kept as a case of its own.
FUSED = frozenset(
    """scaled_dot_product_attention multi_head_attention_forward linear layer_norm rms_norm group_norm batch_norm
    instance_norm""".split()  # noqa: SIM905
)
# These functions apply dropout inside one kernel. Its probability is their first float argument, or "dropout_p".
_WITH_DROPOUT = ("scaled_dot_product_attention", "multi_head_attention_forward", "lstm", "gru", "rnn_tanh", "rnn_relu")


def portable_call(function: Function, args: Args, kwargs: Kwargs) -> Node:
    """Return a ``Node`` with this call's name and live arguments, in which each choice of device is a ``torch.device``.

    A case writes any ``torch.device`` as "the target device". So a ``device`` keyword and a string passed to ``to``
    are replaced by one (``HOST``, the CPU). A factory such as ``torch.ones``, which uses the CPU by default, gains a
    ``device`` keyword. The call is not made here.
    """
    op = name_of_function(function)
    if internals.is_factory(function) or kwargs.get("device") is not None:
        kwargs = kwargs | {"device": HOST}
    if short_name(op) == "to":
        args = tuple(HOST if isinstance(arg, str) else arg for arg in args)
    return Node(op, args, kwargs, hides_gradient=not torch.is_grad_enabled())


def without_dropout(call: Node) -> Node | None:
    """Return ``call`` with its dropout turned off, if it is attention or a recurrent layer. Otherwise return None."""
    if short_name(call.op) not in _WITH_DROPOUT:
        return None
    for index, arg in enumerate(call.args):
        if isinstance(arg, float):
            return replace(call, args=(*call.args[:index], 0.0, *call.args[index + 1 :]))
    return replace(call, kwargs=call.kwargs | {"dropout_p": 0.0}) if "dropout_p" in call.kwargs else None


def autocast_dtype(call: Node, result: Any) -> torch.dtype | None:
    """Return the dtype to which autocast cast the floating-point operands of ``call``, or None if it cast nothing.

    A case has no autocast, so its program (its list of calls) makes those casts itself. They are not observed, but are
    inferred from the first tensor in ``result``. If CPU autocast is on and that tensor is floating-point, its dtype is
    the answer if no operand had that dtype, or if the function is in ``TO_HALF``. Autocast casts all the
    operands of those, even if some are in half precision already.
    """
    first = next(iter(leaves(result, torch.Tensor)), None)
    if not torch.is_autocast_enabled("cpu") or first is None or not is_real_float(first.dtype):
        return None
    is_new_dtype = all(operand.dtype != first.dtype for operand in call.operands(torch.Tensor))
    return first.dtype if is_new_dtype or short_name(call.op) in TO_HALF else None
