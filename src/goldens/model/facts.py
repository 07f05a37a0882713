"""Describe the arguments of a call in a few bytes, for its result in a run file.

Reports group failures by these facts, so passing results have them too. This module gives the facts that follow from
the case alone. value_facts.py adds those that need the values of the inputs. A position is the name of an argument,
such as "args[0]" or "out".
"""

import math
import re
from collections.abc import Mapping

from goldens.arrays.dtypes import ITEM_SIZES
from goldens.model.case import Call
from goldens.model.redaction import redact
from goldens.model.results import Argument, TensorFacts
from goldens.model.values import Json, TensorSpec, contiguous_strides, keyword_position, objects_in

OUTPUT = "output"  # the key of the facts about the call's first result
OTHER_TENSORS = "other tensors"  # the key of one entry for all the tensors after the first MAX_TENSORS
MAX_TENSORS = 8
TENSOR_LIST = "a list of tensors"  # the fact about an argument that is one
AXIS_NAMES = ("dim", "dims", "axis", "dimension")  # of parameters that choose axes of the first tensor
_ALIGNMENT = 32  # bytes; the unit in which an Ascend core moves data
_MAX_ARGUMENTS, _MAX_INTEGERS = 16, 8
_OPTION = re.compile(r"[\w,.>-]{0,24}", re.ASCII)  # any other text is not kept


def tensor_facts(call: Call, specs: Mapping[str, TensorSpec]) -> dict[str, TensorFacts]:
    """Return the dtype, shape and layout of each tensor of ``call``, by position. ``specs`` is ``call.tensors()``.

    In a call with many tensors, the later ones share the entry ``OTHER_TENSORS``. It has their total number of
    elements, and every word that describes the layout of one of them.
    """
    facts = [
        (position, TensorFacts(spec.dtype, spec.shape, " ".join(_layout_words(spec, position in call.grad))))
        for position, spec in specs.items()
    ]
    kept, others = dict(facts[:MAX_TENSORS]), [tensor for _, tensor in facts[MAX_TENSORS:]]
    if others:
        layout = " ".join(sorted({word for tensor in others for word in tensor.layout.split()}))
        kept[OTHER_TENSORS] = TensorFacts(others[0].dtype, (sum(math.prod(other.shape) for other in others),), layout)
    return kept


def memory_layout(spec: TensorSpec) -> str:
    """Return why the tensor is not contiguous, or "" if it is.

    The first of these that applies is used: "expanded" (a stride is 0), "strided" (its elements have gaps or overlap),
    and "permuted" (its axes are reordered).
    """
    if spec.is_whole_base or 0 in spec.shape:
        return ""
    axes = [(stride, size) for size, stride in zip(spec.shape, spec.strides) if size > 1]
    if any(stride == 0 for stride, _ in axes):
        return "expanded"
    by_stride = sorted(axes, reverse=True)
    if tuple(stride for stride, _ in by_stride) != contiguous_strides(tuple(size for _, size in by_stride)):
        return "strided"
    return "permuted" if axes != by_stride else ""


def _layout_words(spec: TensorSpec, has_gradient: bool) -> list[str]:
    """Return a word for each way in which the tensor is not a plain one. docs/formats.md lists them."""
    layout = memory_layout(spec)
    applies = {
        layout: bool(layout),
        "inner-stride": bool(layout) and spec.shape[-1] > 1 and spec.strides[-1] != 1,
        "channels-last": layout == "permuted" and _is_channels_last(spec),
        "offset": spec.offset > 0,
        "unaligned": spec.offset * ITEM_SIZES[spec.dtype] % _ALIGNMENT > 0,
        "far": spec.far_stride > 0,
        "shared": "shares" in spec.source,
        "conj": spec.conj,
        "neg": spec.neg,
        "host": spec.host,
        "grad": has_gradient,
    }
    return [word for word, is_true in applies.items() if is_true]


def _is_channels_last(spec: TensorSpec) -> bool:
    """Return whether a dense tensor has 4 or 5 axes, and is stored with axis 1 last."""
    if len(spec.shape) not in (4, 5):
        return False
    strides = [spec.strides[axis] for axis in (0, *range(2, len(spec.shape)), 1) if spec.shape[axis] > 1]
    return strides == sorted(strides, reverse=True)


def argument_facts(call: Call) -> dict[str, Argument]:
    """Return the arguments of ``call`` that are not single tensors, by position."""
    arguments = [(f"args[{index}]", value) for index, value in enumerate(call.args)]
    arguments += [(keyword_position(key), value) for key, value in call.kwargs.items()]
    others = [pair for pair in arguments if not (isinstance(pair[1], dict) and "tensor" in pair[1])]
    return {position: _argument_fact(value) for position, value in others[:_MAX_ARGUMENTS]}


def _argument_fact(value: Json) -> Argument:
    """Return a number, a flag, a short option or a short list of integers as it is, and anything else as its kind."""
    if isinstance(value, str):
        return repr(value) if _OPTION.fullmatch(value) and redact(value) == value else "a string"
    if isinstance(value, int) and abs(value) >= 2**63:
        return "a huge integer"
    if isinstance(value, list):
        if len(value) <= _MAX_INTEGERS and all(type(item) is int and abs(item) < 2**63 for item in value):
            return tuple(value)
        return TENSOR_LIST if any(kind == "tensor" for kind, _ in objects_in(value)) else "a list"
    if not isinstance(value, dict):
        plain: Argument = value
        return plain
    ((kind, body),) = value.items()
    if kind == "tuple":
        return _argument_fact(body)
    if kind == "dimension":
        return _argument_fact(body["index"])
    if kind == "complex":
        return kind
    return str(body) if kind in ("float", "dtype", "layout", "memory_format") else f"a {kind}"
