"""Inferring the casts that autocast made inside a dumped call.

A dump has each argument as it was before autocast cast it, and does not say whether autocast was on. Only the dtype of
the result shows that. It is believed only for the functions that autocast handles, so that any other function with a
result of the wrong dtype still fails.
"""

from contextlib import suppress
from functools import lru_cache

from goldens.engine.dumps.reading import Dump, tensor_nodes
from goldens.model.autocast_ops import TO_FLOAT32, TO_HALF
from goldens.model.values import Json

_HALF = ("torch.float16", "torch.bfloat16")
_CASTABLE = (*_HALF, "torch.float32")
_ATTENTION = "scaled_dot_product_attention"


def autocast_dtype(dump: Dump, function: str, entry: Json) -> str | None:
    """Return the dtype, such as "torch.bfloat16", to which autocast cast the operands of a forward call, or None.

    ``entry`` is the call in ``dump``, and ``function`` its name without a namespace, such as "linear".
    """
    operands = [node["dtype"] for node in tensor_nodes([entry["input_args"], entry["input_kwargs"]])]
    result = next((node["dtype"] for node in tensor_nodes(entry.get("output"))), None)
    if all(dtype == result for dtype in operands if is_castable(dtype)):
        return None
    if function == _ATTENTION and operands[:3] == [result] * 3:  # without autocast, too, the mask may be float32
        return result if _has_cast_to_half(dump) else None
    if result in _HALF and function in TO_HALF:
        return result
    names_dtype = (entry["input_kwargs"].get("dtype") or {}).get("value", "None") != "None" or {} in entry["input_args"]
    is_float32_op = function in TO_FLOAT32 or function.endswith("_loss")
    return result if result == "torch.float32" and is_float32_op and not names_dtype else None


def is_castable(dtype: str) -> bool:
    """Return whether autocast casts an operand of this ``dtype``, as a dump names it. It leaves float64 alone."""
    return dtype in _CASTABLE


@lru_cache(maxsize=1)
def _has_cast_to_half(dump: Dump) -> bool:
    """Return whether any call of ``dump``, other than attention, shows a cast to half precision."""
    for name, entry in dump.calls.items():
        function = name.split(".")[1]
        with suppress(AttributeError, KeyError, TypeError):
            if function != _ATTENTION and function in TO_HALF and autocast_dtype(dump, function, entry) in _HALF:
                return True
    return False
