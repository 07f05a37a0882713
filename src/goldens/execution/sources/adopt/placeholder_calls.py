"""Deciding what a call returns when one of its arguments is a placeholder.

A *placeholder* replaces a value that only an NPU could compute (see ``placeholder.py``). It usually comes from a
*custom op*, an op of torch_npu that ``goldens adopt`` cannot run on the CPU. A call that takes a placeholder cannot run
either, so the watcher and the placeholder's own methods send it here.
"""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch

from goldens.execution.base import internals
from goldens.execution.sources.adopt.comparisons import COMPARISON_FUNCTIONS, ComparedValues, fixed_tolerance
from goldens.execution.sources.adopt.expressions import extend_expression
from goldens.execution.sources.adopt.placeholder import DeferredComparison, Difference, Placeholder, origins_of
from goldens.execution.sources.adopt.placement import memory_of
from goldens.execution.sources.common.trees import leaves

_SUBTRACTIONS = ("sub", "rsub", "__rsub__", "subtract", "numpy.subtract")
_UPPER_BOUNDS = ("lt", "le", "numpy.less", "numpy.less_equal")
_NOT_WRITING = ("requires_grad_", "detach_")  # named like in-place ops, but they change no values


def placeholder_call(
    make_claim: Callable[[ComparedValues], DeferredComparison], name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Return the result of a call that takes a placeholder, and record what the call means for the custom ops.

    A backward pass marks the custom ops as differentiated. A call that writes to an argument marks it as written.

    Args:
        make_claim: Makes the ``DeferredComparison`` for a comparison, which counts if the test then asserts it.
        name: The last part of the function's name, such as "reshape". A NumPy function has "numpy." in front.
        args: The call's positional arguments. For a method, the first is the object.
        kwargs: The call's keyword arguments.

    Returns:
        - For a comparison, such as ``allclose`` or ``abs(a - b) <= bound``: a ``DeferredComparison``, which is its
          unknown answer.
        - For a subtraction: a ``Difference``, which the test may go on to compare with a bound.
        - For ``tensor.to(result.dtype)``: the tensor, unchanged.
        - For any other call: a ``Placeholder``. It keeps track of the custom op's result (it has an *expression*) only
          if the call just moves, indexes, reshapes or casts that result.
    """
    first, origins = args[0] if args else None, origins_of([args, kwargs])
    if name in COMPARISON_FUNCTIONS:
        return make_claim(COMPARISON_FUNCTIONS[name](*args, **kwargs))
    if name in ("backward", "grad"):
        for call in origins_of(first):
            call.is_differentiated = True
    if (
        name == "to"
        and isinstance(first, torch.Tensor)
        and isinstance(args[-1], Placeholder)
        and args[-1].note_dtype_use()
    ):
        return first
    if isinstance(first, Difference):
        if name in _UPPER_BOUNDS and first.is_absolute and isinstance(args[-1], Real):
            return make_claim((first.sides[0], first.sides[1], fixed_tolerance(0.0, float(args[-1]))))
        return first.after_call(name.removeprefix("numpy."), has_no_arguments=len(args) == 1 and not kwargs)
    if name in _SUBTRACTIONS and len(args) == 2 and not kwargs:
        return Difference(args, origins)
    with internals.function_modes_disabled():
        _note_written([first if _is_in_place(name) else None, kwargs.get("out")])
        if not isinstance(first, Placeholder) or not first.result:
            return Placeholder(origins=origins)
        expression = extend_expression(first.result, name.removeprefix("numpy."), args[1:], kwargs, first.is_numpy)
    return Placeholder(expression, name == "numpy" or (first.is_numpy and name != "from_numpy"), origins)


def _is_in_place(name: str) -> bool:
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__") and name not in _NOT_WRITING)


def _note_written(targets: list[Any]) -> None:
    """Record that a call which did not run would have written to ``targets``, so their values are now unknown."""
    for placeholder in leaves(targets, Placeholder):
        placeholder.note_written()
    for tensor in leaves(targets, torch.Tensor):
        memory_of(tensor).is_stale = True
