"""Describes a custom op's call, and what a test did to its result, in a form that a case can repeat.

A *custom op*, such as ``torch_npu.npu_rms_norm``, has no CPU kernel, so ``adopt`` cannot compute its result. The test
gets a ``Placeholder`` instead. If the test then indexes, reshapes or casts that result, an *expression* records it. For
example, ``op(x)[0].float()`` is ``MethodCall(ResultItem(CustomCall(...), 0), CAST, (torch.float32,))``.

A *reference match* (see ``reference_matches.py``) pairs such an expression with the values that the test expects.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch

from goldens.execution.base import operators
from goldens.execution.sources.adopt.call_kinds import CASTS
from goldens.execution.sources.common.trees import leaves
from goldens.model.values import CaseDict

CAST = "torch.Tensor.to"  # the one op with which a program casts
# Calls that change neither the values, the dtype nor the shape. An expression omits them.
VALUE_PRESERVING_CALLS = "cpu npu numpy detach clone copy contiguous data from_numpy requires_grad_".split()  # noqa: SIM905
# Calls that only select or rearrange elements. The first group means the same in NumPy as in torch.
_REARRANGING_IN_BOTH = ("reshape", "flatten", "squeeze", "__getitem__")
_REARRANGING = (*_REARRANGING_IN_BOTH, "view", "unsqueeze", "transpose", "permute", "t", "narrow", "select")


class NpuOnlyValue:
    """The base class of the objects that a test gets in place of a value that only an NPU could compute."""

    origins: "set[CustomCall]"  # the custom calls on which the value depends


@dataclass(eq=False)
class CustomCall:
    """One call of a custom op, and what the test has done with it so far. As an expression, it is the whole result."""

    op: str
    args: list[Any]  # with a copy of each tensor, and an expression for each result of another custom call
    kwargs: dict[str, Any]
    npu: CaseDict  # the NPU's settings at the time of the call, as a case's ``npu`` field
    held_bytes: int  # the size of the tensors that are kept for it: its arguments and its expected values
    is_discarded: bool = False  # the test ignores its result, so it must write an argument
    earlier_calls: int = 0  # the length of the longest chain of custom calls that may have written its arguments
    result_count: int | None = None  # how many results it has, if the test has unpacked them
    is_differentiated: bool = False  # the test has run a backward pass from its result
    test_uses_result_dtype: bool = (
        False  # the test casts its expected values to a result's dtype, which is unknown here
    )
    is_unreliable: bool = False  # the test has written to a result, or branched on one, so no later match is reliable
    has_other_checks: bool = False  # the test asserts something about it that no reference match holds
    is_finished: bool = False  # it has been made a case or left out, and takes no more matches
    is_in_a_case: bool = False  # some case makes this call, perhaps only to compute a later custom op's argument
    reference_matches: list[Any] = field(default_factory=list)  # ``ReferenceMatch`` objects


# The origin of every value that comes from a package which could not be imported. Its ``is_unreliable`` says that the
# current test has gone on with a guess for such a value, or for a number in an output buffer of a plugin's op.
MISSING = CustomCall("a missing package", [], {}, {}, 0)


@dataclass(frozen=True)
class ResultItem:
    """The expression ``of[index]``, such as one of the results of a custom op."""

    of: "Expression"
    index: int


@dataclass(frozen=True)
class MethodCall:
    """The expression ``op(of, *args)``, where ``op`` is the full name of a tensor method."""

    of: "Expression"
    op: str
    args: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class ArgumentAfterCall:
    """The expression for an argument of the call ``of``, as it is after that call, which may have written it."""

    of: CustomCall
    # The argument as the call holds it: a copy with the values from before the call, or an expression if an earlier
    # call may have written it.
    operand: "torch.Tensor | Expression"


Expression: TypeAlias = CustomCall | ResultItem | MethodCall | ArgumentAfterCall
EXPRESSION_TYPES: Any = (CustomCall, ResultItem, MethodCall, ArgumentAfterCall)


def chain_of(expression: Expression) -> Iterator[Expression]:
    """Yield ``expression``, then the expression inside it, and so on. The last one is the custom call."""
    yield expression
    if not isinstance(expression, CustomCall):
        yield from chain_of(expression.of)


def call_of(expression: Expression) -> CustomCall:
    """Return the custom call on which ``expression`` is built."""
    return expression if isinstance(expression, CustomCall) else call_of(expression.of)


def value_if_unwritten(operand: torch.Tensor | Expression) -> torch.Tensor | None:
    """Return the value that ``operand`` has if no custom op writes an argument, or None if it is an op's result."""
    if isinstance(operand, ArgumentAfterCall):
        return value_if_unwritten(operand.operand)
    if isinstance(operand, MethodCall) and (inner := value_if_unwritten(operand.of)) is not None:
        return operators.resolve(operand.op)(inner, *operand.args)
    return operand if isinstance(operand, torch.Tensor) else None


def extend_expression(
    of: Expression, name: str, args: Sequence[Any], kwargs: dict[str, Any], is_numpy: bool
) -> Expression | None:
    """Return the expression for ``of.name(*args, **kwargs)``, or None if a case should not repeat that call.

    Only a call that copies, casts, selects or rearranges values is followed, and only with constant arguments. After
    any other call, such as ``abs`` or ``sum``, a wrong result might pass. ``is_numpy`` says that the test has turned
    ``of`` into a NumPy array, so that the method is NumPy's.
    """
    arguments = [*args, *kwargs.values()]
    if name in VALUE_PRESERVING_CALLS:
        return of
    if leaves(arguments, (NpuOnlyValue, torch.Tensor, np.ndarray)):
        return None
    if name == "astype":
        arguments = [getattr(torch, np.dtype(arguments[0]).name, None)]
    if name in ("to", "type", "astype"):
        if dtypes := [argument for argument in arguments if isinstance(argument, torch.dtype)]:
            return MethodCall(of, CAST, (dtypes[0],))
        return of if name == "to" else None  # without a dtype, ``to`` only moves the tensor
    if name in CASTS:  # such as ``half``
        return MethodCall(of, CAST, (getattr(torch.empty(0), name)().dtype,))
    if name == "__getitem__" and type(args[0]) is int and isinstance(of, (CustomCall, ResultItem)):
        return ResultItem(of, args[0])
    if name in (_REARRANGING_IN_BOTH if is_numpy else _REARRANGING) and not kwargs:
        # Unlike ``view``, ``reshape`` works whatever strides the result has.
        method = "reshape" if name == "view" and not leaves(arguments, torch.dtype) else name
        return MethodCall(of, f"torch.Tensor.{method}", tuple(args))
    return None
