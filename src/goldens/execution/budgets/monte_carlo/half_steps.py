"""Roundings to half precision that a correct kernel makes on the way to a result, but that the CPU's call may not make.

An accelerator's matrix unit takes its operands in half precision. So every fused attention kernel rounds the attention
weights before the second product. Also, PyTorch's own scalar (not vectorised) kernels round the term that ``alpha``
scales before they add it. A kernel that fuses a quantiser may round the activation before it scales that.

native_errors.py finds these roundings with ``possible_roundings``. It then reruns the call's trace with
``run_with_roundings``, which models each rounding as a random error. A step is one ATen op in that trace, and a ``Ref``
is a tensor in it. eps is the machine epsilon of the half-precision dtype.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from goldens.execution.base.tensors import is_inexact
from goldens.execution.budgets.ambiguity import quantisers
from goldens.execution.budgets.monte_carlo.noise import ErrorSize, Noise, absolute
from goldens.execution.budgets.monte_carlo.step_errors import inexact_results
from goldens.execution.tracing import aten
from goldens.execution.tracing.rerun import Arguments, Hook, run_step, with_changed_inputs
from goldens.execution.tracing.trace import Ref, Step, Trace, float_bits

_FUSED_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_SOFTMAX_BACKWARD = "_softmax_backward_data"
_ROW_SUMS = "its row sums"  # used in place of an argument's name; see ``_with_rounded_row_sums``
_RESULT = "its result"  # likewise
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_BIASES = ("bias", "self")  # the names of the bias in a product that has three inputs
_SCALED_TERMS = {"add": "other", "sub": "other", "rsub": "self"}  # for each op, the argument that ``alpha`` scales
_ROUNDING_EPS = 0.3  # in eps: the root mean square of an error that is uniform within ±eps/2
# Less for a result, since 8t is still 1.6 eps then. Two roundings of one element are off by at most one eps together.
_RESULT_EPS = 0.2


class Rounding(NamedTuple):
    """What a correct kernel may round in one step."""

    dtype: torch.dtype  # float16 or bfloat16
    arguments: list[str]  # the names of the rounded arguments. ``_ROW_SUMS`` and ``_RESULT`` may be there too.


def possible_roundings(trace: Trace, ref: Ref) -> dict[Step, Rounding]:
    """Return the roundings to half precision that a kernel may make, for each step behind the floating-point ``ref``.

    A step that computes in half precision, as under autocast, may round to its own dtype. If ``ref`` is wider, that
    includes the step's result. A step that computes in a wider dtype may round only if ``ref`` is in half precision,
    and some input or constant of the call is too. The activation that a quantiser scales may always be rounded to the
    dtype of the inputs. Steps that round nothing are left out.

    If a case's ``compare`` has widened a half-precision result, all that was allowed for that result still is.
    """
    roundings = trace.roundings_in(ref)
    has_half_inputs = any(trace.storages[storage][0] == ref.dtype for storage in trace.initial_values)
    call_dtype = ref.dtype if float_bits(ref.dtype) == 16 and has_half_inputs else None
    found: dict[Step, Rounding] = {}
    for result in _widened_results(trace, ref, roundings):
        found |= possible_roundings(trace, result)
    for step in roundings:
        own_dtype = _own_half_dtype(step)
        if not (dtype := own_dtype or call_dtype):
            continue
        if step.name in aten.USES_MATRIX_UNIT or step.name == _SOFTMAX_BACKWARD:
            found[step] = Rounding(dtype, list(_rounded_by(trace, step, roundings)))
        elif _scales_a_term(step):
            found[step] = Rounding(dtype, [_SCALED_TERMS[step.name]])
        elif not own_dtype and step is [rounding for rounding in roundings if rounding.rounds][-1]:
            found[step] = Rounding(dtype, _product_before_bias(trace, step))
    for step in roundings if float_bits(ref.dtype) > 16 else ():
        # A wider result has no ulp of half precision in its bound, and the CPU may round some element well by chance.
        if (dtype := _own_half_dtype(step)) and (step.rounds or trace.roundings_before(step, step.inputs)):
            found.setdefault(step, Rounding(dtype, [])).arguments.append(_RESULT)
    steps = trace.steps_behind([ref])
    for quantiser in quantisers.quantisers_among(trace, trace.steps):
        # The rounded activation reaches a scale or a product. A kernel that also returns it rounds it only once.
        activation = quantisers.rounded_activation(trace, quantiser)
        if activation and any(activation.step.feeds(step) and not step.is_elementwise for step in steps):
            found[activation.step] = Rounding(activation.dtype, [_RESULT])
    return {step: rounding for step, rounding in found.items() if rounding.arguments}


def _widened_results(trace: Trace, ref: Ref, roundings: list[Step]) -> list[Ref]:
    """Return the half-precision results of the call from which its ``compare`` computes the wider tensor ``ref``.

    They come from the last of the ``roundings`` in ``ref`` that give a half-precision dtype which the call returns.
    """
    steps = [step for step in roundings if float_bits(ref.dtype) > 16 and _own_half_dtype(step) in trace.raw_dtypes]
    return [step.results[0] for step in steps if not any(map(step.feeds, steps))]


def _own_half_dtype(step: Step) -> torch.dtype | None:
    """Return the dtype of the first result of ``step`` if that is float16 or bfloat16, or else None."""
    return step.results[0].dtype if step.results and step.results[0].dtype in _HALF_DTYPES else None


def _product_before_bias(trace: Trace, step: Step) -> list[str]:
    """Return the name of the argument that holds a scaled matrix product, if ``step`` adds a bias to that, or else [].

    A kernel may round the product to the output's dtype, and leave the bias to a second kernel.
    """
    if step.name != "add" or len(step.inputs) != 2:
        return []
    computed = [name for name in ("self", "other") if trace.roundings_before(step, [step.args[name]])]
    follows_a_product = any(earlier.name in aten.USES_MATRIX_UNIT for earlier in trace.steps_in_mask(step.upstream))
    return computed if len(computed) == 1 and follows_a_product else []


def _scales_a_term(step: Step) -> bool:
    """Return whether ``step`` is an add, sub or rsub in half precision, with an ``alpha`` whose product is rounded.

    ``step`` must be one that rounds, so its results are not integers. An ``alpha`` of zero or ±2ⁿ, such as the default
    of 1, scales exactly. A complex ``alpha`` is left out: it needs complex tensors, and a golden holds none in half
    precision.
    """
    alpha = step.arg("alpha")
    if step.name not in _SCALED_TERMS or not isinstance(alpha, (int, float)):
        return False
    return abs(math.frexp(alpha)[0]) not in (0, 1 / 2) and all(float_bits(ref.dtype) == 16 for ref in step.results)


def _rounded_by(trace: Trace, step: Step, roundings: list[Step]) -> Iterator[str]:
    """Yield the names of the arguments that a kernel may round in ``step``.

    ``step`` is a softmax backward, or an op that uses the matrix unit: a matrix product, a convolution or fused
    attention. ``roundings`` are all the steps whose rounding errors are in the tensor that is judged. Outside fused
    attention, a factor is left out if it is in half precision already, or holds no earlier step's rounding error.
    """
    if step.name.startswith(_FUSED_ATTENTION):
        # The attention weights are inside the op. An error in what they multiply has the same effect on each term.
        yield from ("value", "grad_out", "key", "query") if step.name.endswith("backward") else ("value",)
        return
    if step.name == _SOFTMAX_BACKWARD:
        earlier = trace.roundings_before(step, [step.args["grad_output"]])
        if earlier and earlier[-1].name in aten.PRODUCTS:  # as in the backward of attention
            yield _ROW_SUMS
        return
    is_followed = any(step.feeds(later) and later.rounds for later in roundings)
    for name, ref in step.args.items():
        if not isinstance(ref, Ref) or not is_inexact(ref.dtype) or name in step.destinations:
            continue
        if name in _BIASES and len(step.inputs) == 3:
            # A kernel may round the product before it adds the bias, and an error in the bias models that. For the
            # last step, the rule allows for this rounding by itself (see rules/calibrated.py).
            if is_followed:
                yield name
        elif float_bits(ref.dtype) > 16 and not all(map(_only_scales, trace.roundings_before(step, [ref]))):
            yield name  # an operand that earlier steps computed in a wider dtype


def _only_scales(step: Step) -> bool:
    """Return whether ``step`` is a narrowing cast, or multiplies or divides one tensor by a Python number.

    A kernel can apply such a factor after the product, so it need not round a new operand.
    """
    return step.narrows or (step.name in ("mul", "div") and len(step.inputs) == 1)


def run_with_roundings(roundings: dict[Step, Rounding], noise: Noise, run: Hook, step: Step, args: Arguments) -> Any:
    """Call ``run`` on ``step`` and ``args``, with a random error in place of each of its ``roundings``.

    ``roundings`` comes from ``possible_roundings``, and a step that is not in it runs unchanged. The error of an
    element x is about 0.3·eps·|x|. With the first three arguments bound, this is the function that runs each step of a
    ``Rerun``.
    """
    if step not in roundings:
        return run(step, args)
    info, rounded = torch.finfo(roundings[step].dtype), roundings[step].arguments
    relative_error = _ROUNDING_EPS * info.eps

    def perturbed(tensor: torch.Tensor, relative_error: float = relative_error) -> torch.Tensor:
        # A subnormal has the same absolute error as the smallest normal number, but at most its own value.
        size = ErrorSize(lambda x: x.abs().clamp(min=info.tiny).minimum(x.abs() / relative_error), (tensor,))
        return noise.perturbed(tensor, [size], relative_error)

    if _ROW_SUMS in rounded:
        return _with_rounded_row_sums(step, args, noise, relative_error)
    result = run(step, with_changed_inputs(step, args, perturbed, lambda name, ref: name in rounded))
    for tensor in inexact_results(step, args, result) if _RESULT in rounded else ():
        tensor.copy_(perturbed(tensor, _RESULT_EPS * info.eps))
    return result


def _with_rounded_row_sums(step: Step, args: Arguments, noise: Noise, relative_error: float) -> torch.Tensor:
    """Run a softmax backward, with a random error in each row's sum Σ weight·gradient.

    The weights are the softmax's output. A fused attention backward computes that sum from the attention's output,
    which was rounded to half precision. ``relative_error`` is the size of that rounding. A row's error is about
    ``relative_error``·(the root mean square of its gradients)·√(Σ weight²), and reaches each element of the result
    multiplied by its weight.
    """
    weights, axis = args["output"], step.arg("dim")
    typical_gradient = args["grad_output"].square().mean(axis, keepdim=True).sqrt()
    size = typical_gradient * weights.square().sum(axis, keepdim=True).sqrt()
    result = run_step(step, args)
    row_sum_errors = noise.perturbed(torch.zeros_like(size), [absolute(size)], relative_error)
    return result.add_(weights * row_sum_errors)
