"""Matching a call's arguments to its op's signature, to learn the name and the kind of each parameter.

``generate`` and ``shrink`` use this to see which arguments are axes, and which optional arguments could be added. A
*key* is the index of a positional argument, or a keyword.
"""

import re
from typing import Any

from goldens.model.signatures import Parameter, Signature
from goldens.mutation.mutable_call import Key, MutableCall, is_sequence
from goldens.mutation.operand import Operand

_AXIS_PARAMETER_NAME = re.compile(r"(\w+_)?(dims?|axis|axes)\d?|source|destination|dimension")

_UNDECLARED_KEYWORDS = ("out", "requires_grad")  # torch's Python functions take these, whatever the schema says
# The values that torch documents for parameters of these names, although kernels seldom check them. Each entry has the
# lowest and the highest valid value, and some values that are common in models.
_DOCUMENTED_RANGES: dict[str, tuple[float, float, tuple[float, ...]]] = {
    "dropout|dropout_p": (0, 1, ()),
    "label_smoothing": (0, 1, (0.1, 0.2)),
    "momentum|dampening": (0, 1, (0.9, 0.1)),
    "beta1|beta2": (0, 0.9999, (0.9, 0.999, 0.95)),
    "scale": (1e-12, 1e12, (0.125,)),
    "eps|epsilon": (0, 10, (1e-5, 1e-6, 1e-8, 1e-3)),
    "lr|lr_decay|weight_decay": (0, 10, (0.01, 0.1, 0.001)),
}


def _fits(parameter: Parameter, value: Any) -> bool:
    """Return whether ``value`` could be passed for ``parameter``. This only tells tensors, ints and bools apart."""
    is_tensor = isinstance(value, Operand) or (is_sequence(value) and any(isinstance(item, Operand) for item in value))
    if is_tensor:
        return parameter.kind in ("tensor", "other")
    return parameter.kind != "bool" if type(value) is int else parameter.kind != "int" or not isinstance(value, bool)


def _overloads_for(call: MutableCall, signature: Signature) -> list[dict[Key, Parameter]]:
    """Return the parameters of each overload that could accept the call's arguments.

    A parameter's key is its index if the call passes it by position, and otherwise its name.
    """
    matching = []
    for overload in signature.overloads:
        by_key: dict[Key, Parameter] = {
            index if index in call.arguments and not parameter.is_keyword_only else parameter.name: parameter
            for index, parameter in enumerate(overload)
        }
        passed = {key: value for key, value in call.arguments.items() if key not in _UNDECLARED_KEYWORDS}
        if all(key in by_key and _fits(by_key[key], value) for key, value in passed.items()):
            matching.append(by_key)
    return matching


def parameters_of(call: MutableCall, signature: Signature) -> dict[Key, Parameter]:
    """Return the parameter for each argument of ``call``, and for each keyword that could be added to it.

    Where matching overloads disagree, the first is used. An argument that no overload explains has the kind "other".
    """
    known: dict[Key, Parameter] = {}
    for overload in _overloads_for(call, signature):
        known = overload | known
    unknown = {key: Parameter(key if isinstance(key, str) else f"args[{key}]", "other") for key in call.arguments}
    return unknown | known


def is_axis_parameter(parameter: Parameter) -> bool:
    """Return whether the parameter's name, such as ``dim`` or ``start_dim``, shows that it takes axis numbers."""
    return bool(_AXIS_PARAMETER_NAME.fullmatch(parameter.name))


def _documented_range(parameter: Parameter) -> tuple[float, float, tuple[float, ...]] | None:
    return next((entry for names, entry in _DOCUMENTED_RANGES.items() if parameter.name in names.split("|")), None)


def is_in_documented_range(parameter: Parameter, value: Any) -> bool:
    """Return False if ``value`` is a number that torch rules out for ``parameter``, such as a probability above 1."""
    documented = _documented_range(parameter)
    if not documented or not isinstance(value, (int, float, complex)):
        return True
    return not isinstance(value, complex) and documented[0] <= value <= documented[1]


def common_values(parameter: Parameter) -> tuple[float, ...]:
    """Return the values that models commonly pass for ``parameter``, such as 1e-5 for ``eps``. There may be none."""
    documented = _documented_range(parameter)
    return documented[2] if documented else ()
