"""Infers the dtype in which a custom op's result is judged, for ``custom_ops.py``.

The error budget depends on the result's dtype. But the op cannot run here, and no schema is available, so the dtype
must be inferred from the test. A *match* is one assertion of the test: an expression for the op's result, with any
casts that the test applied, and the values that the test expects.
"""

import torch

from goldens.execution.base.tensors import is_real_float
from goldens.execution.sources.adopt.expressions import (
    CAST,
    EXPRESSION_TYPES,
    CustomCall,
    Expression,
    MethodCall,
    call_of,
    chain_of,
    value_if_unwritten,
)
from goldens.execution.sources.adopt.reference_matches import ReferenceMatch
from goldens.execution.sources.common.trees import leaves, map_leaves

_INDEX_DTYPES = (torch.bool, torch.int32, torch.int64)  # masks and indices say nothing about a result's precision


def _casts_in(match: ReferenceMatch) -> list[torch.dtype]:
    """Return the dtypes to which the test cast the result, with the last cast first."""
    return [inner.args[0] for inner in chain_of(match.expression) if isinstance(inner, MethodCall) and inner.op == CAST]


def result_in_dtype(match: ReferenceMatch, dtype: torch.dtype, call: CustomCall) -> Expression:
    """Return the expression of ``match``, with a cast to ``dtype`` added unless it is known to have that dtype.

    That is known if the test's last cast was to ``dtype``. Without a cast, the expected values must have ``dtype``, and
    either the assertion checks dtypes, or all the inputs of ``call`` have ``dtype``, apart from masks and indices.
    """
    if casts := _casts_in(match):
        return match.expression if casts[0] == dtype else MethodCall(match.expression, CAST, (dtype,))
    is_known = match.comparison.checks_dtype or set(_input_dtypes(call)) - set(_INDEX_DTYPES) == {dtype}
    if is_known and dtype == match.expected.dtype:
        return match.expression
    return MethodCall(match.expression, CAST, (dtype,))


def _input_dtypes(call: CustomCall) -> list[torch.dtype]:
    """Return the dtypes of the call's tensors and ``dtype`` arguments, and those of the custom calls that feed it."""

    def tensor_if_known(expression: Expression) -> torch.Tensor | Expression:
        return expression if (value := value_if_unwritten(expression)) is None else value

    operands = map_leaves([call.args, call.kwargs], EXPRESSION_TYPES, tensor_if_known)
    earlier = [dtype for inner in leaves(operands, EXPRESSION_TYPES) for dtype in _input_dtypes(call_of(inner))]
    return [tensor.dtype for tensor in leaves(operands, torch.Tensor)] + leaves(operands, torch.dtype) + earlier


def dtype_for_budget(match: ReferenceMatch, call: CustomCall) -> torch.dtype | None:
    """Return the dtype whose precision the result of ``call`` should be held to, or None if it cannot be inferred.

    This is the dtype of the expected values if they are not floating point, or if the assertion checks the dtype of a
    result that was not cast. Otherwise the result's own dtype is hidden. It is then taken to be the least precise among
    the op's inputs, the test's casts and the expected values.
    """
    if not is_real_float(match.expected.dtype) or (match.comparison.checks_dtype and not _casts_in(match)):
        return match.expected.dtype
    inputs = set(_input_dtypes(call)) - set(_INDEX_DTYPES)
    if not inputs or not all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in inputs):
        return None  # a quantised op, whose inputs do not show how precise its result is
    floats = [dtype for dtype in (*inputs, *_casts_in(match), match.expected.dtype) if is_real_float(dtype)]
    least_precise = max(floats, key=lambda dtype: torch.finfo(dtype).eps)
    # Suppose that the expected values, rounded to that dtype, would fail the test's own tolerance. Then the result must
    # be more precise than that dtype. This does not apply if the test itself rounds them to the result's dtype.
    rtol, atol, _ = match.comparison.tolerance(match.expected.dtype)
    rounded, exact = match.expected.to(least_precise).double(), match.expected.double()
    return (
        least_precise
        if call.test_uses_result_dtype or torch.allclose(rounded, exact, rtol, atol, equal_nan=True)
        else None
    )
