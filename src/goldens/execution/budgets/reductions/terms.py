"""The terms that one sum or one matrix product adds up, summarised for the ``sum`` rule (rules/sum.py).

The rounding error of a sum depends on its terms, and not only on its result. For each element of the result:

- n is the number of terms, and Q is the sum of their squared magnitudes.
- P, for a matrix product, is what a kernel may round to the output's dtype before it adds the bias. That is the scaled
  product, or the scaled bias if beta is not 1 and that is larger.

A step is one ATen op in a call's trace. The ``args`` here are a step's arguments in a float64 rerun of that trace.
A NaN or an infinity among the summed values or the factors counts as zero in Q and P; see ``zero_if_not_finite``.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import torch

from goldens.execution.tracing.rerun import Arguments, Rerun, as_float64, input_cast
from goldens.execution.tracing.trace import Step, Trace, flat, is_half

# summing.py adds up a sample of the sums in several orders. These limits on the number of sums, of elements of a
# product, and of terms in all, bound the time that this takes.
_MAX_SAMPLED_SUMS, _MAX_SAMPLED_PRODUCTS, _MAX_SAMPLED_TERMS = 1024, 256, 1 << 24
_SAFE_TO_SQUARE = 1e100  # in float64, a magnitude between this and its inverse can be squared and summed


@dataclass
class Terms:
    """A summary of one step's terms. Every tensor but ``sampled_rows`` broadcasts to the shape of the step's output."""

    count: int  # n. In a cumulative sum, it is the length of the whole axis.
    norm: torch.Tensor  # √Q
    sampled_rows: torch.Tensor  # the terms of a few output elements, with one element's terms in each row
    count_so_far: torch.Tensor | None = None  # each element's own n, in a cumulative sum
    partial_result: torch.Tensor | None = None  # |P|, for a product that has a bias or an alpha, and no ``addend``
    addend: torch.Tensor | None = None  # the bias, which a half-precision kernel may add after rounding the product
    rounds_operand: bool = False  # a correct kernel may round alpha·operand to the output's dtype
    alternatives: list[torch.Tensor] = field(default_factory=list)  # other results that are correct too


def of_sum(step: Step, args: Arguments, trace: Trace) -> Terms:
    """Return the terms of a ``step`` whose op is a sum, a mean, a cumulative sum, or the sum of a diagonal.

    The terms of a mean are the elements divided by n. ``trace`` is used only if the step's ``dtype=`` rounds the input
    first. The result without that rounding is then an alternative.
    """
    shape = step.results[0].shape
    values = zero_if_not_finite(args["self"].to(as_float64(step.results[0].dtype)))
    values = torch.atleast_1d(values.diagonal() if step.name == "trace" else values)
    dim = step.arg("dim")
    axes = list(range(values.ndim)) if dim in (None, []) else sorted({axis % values.ndim for axis in flat(dim)})
    summed_axes_last = values.movedim(axes, list(range(-len(axes), 0)))
    count = math.prod(values.shape[axis] for axis in axes)
    rows = summed_axes_last.reshape(math.prod(summed_axes_last.shape[: -len(axes)]), count)
    if step.name == "mean":
        rows = rows / max(count, 1)

    def added_up(addends: torch.Tensor) -> torch.Tensor:
        """Add up each row of ``addends`` as the step does, and return the sums in the shape of the step's output."""
        if step.name == "cumsum":
            return addends.cumsum(1).reshape(summed_axes_last.shape).movedim(-1, axes[0]).reshape(shape)
        return addends.sum(1).reshape(shape)

    squares, scale = _squares(rows)
    terms = Terms(count, added_up(squares).sqrt() * scale, rows[evenly_spaced(len(rows), _MAX_SAMPLED_SUMS, count)])
    if step.name == "cumsum":
        terms.count_so_far = added_up(torch.ones_like(squares))
    if input_cast(step):
        terms.alternatives = [_without_input_cast(step, args, trace)]
    return terms


def _without_input_cast(step: Step, args: Arguments, trace: Trace) -> torch.Tensor:
    """Return the step's float64 result without the cast that its ``dtype=`` applies to the input first.

    A compiler may remove that cast when it fuses ops. Its result is then nearer to the true sum, and is correct too.
    The input in ``args`` is rounded already, so the earlier steps are run again to get it.
    """
    uncast = Rerun(trace, as_float64).run(trace.steps_in_mask(step.upstream)).view(step.args["self"])
    others = {name: value for name, value in args.items() if name not in step.destinations}
    return getattr(torch.ops.aten, step.name)(**{**others, "self": uncast})


def of_product(step: Step, args: Arguments, dtype: torch.dtype) -> Terms:
    """Return the terms of a ``step`` that computes beta·bias + alpha·(left @ right).

    An op with no bias, such as ``mm``, has alpha = 1 and beta = 0. ``dtype`` is that of the tensor that is judged,
    which may be a cast of the step's result. The sampled rows hold the plain products, without alpha or the bias.
    """
    given_bias, left, right = _operands(step, args)
    alpha, beta = (step.arg("alpha"), step.arg("beta")) if given_bias else (1, 0)
    shape = step.results[0].shape
    bias = given_bias[0] * beta if beta != 0 else torch.zeros((), dtype=left.dtype)
    # With alpha = 0 the bias alone is correct: a zero factor ignores NaN (pytorch/pytorch#196596), even where the
    # float64 run on this CPU lets a NaN through.
    alternatives = [bias] if alpha == 0 else []
    left, right = zero_if_not_finite(left), zero_if_not_finite(right)

    terms = Terms(left.shape[-1], _product_norm(left, right, alpha).reshape(shape), _sampled_terms(left, right))
    terms.alternatives = alternatives
    if beta != 0:  # the bias is one more term
        terms.count += 1
        terms.norm = torch.hypot(terms.norm, zero_if_not_finite(bias).abs())
    # One Ascend implementation rounds the scaled operand, the product and the scaled bias to the output's dtype.
    terms.rounds_operand = alpha != 1
    if alpha == beta == 1 and is_half(dtype):  # the rule accepts round(product) + bias, which is stricter than using P
        terms.addend = zero_if_not_finite(bias)
    elif beta != 0 or alpha != 1:
        scaled_product = (left @ right).abs().reshape(shape) * abs(alpha)
        is_bias_scaled = beta != 1  # an unscaled bias is in the output's dtype already
        terms.partial_result = (
            torch.maximum(scaled_product, zero_if_not_finite(bias).abs()) if is_bias_scaled else scaled_product
        )
    return terms


def sample_product_terms(step: Step, args: Arguments) -> torch.Tensor:
    """Return the terms of a few elements of the matrix product ``step``, with one element's terms in each row."""
    _, left, right = _operands(step, args)
    return _sampled_terms(left, right)


def _operands(step: Step, args: Arguments) -> tuple[list[torch.Tensor], torch.Tensor, torch.Tensor]:
    """Return a list that holds the bias if there is one, and then the two factors as batches of matrices.

    In every such op, the factors are the last two tensor inputs. ``vdot`` conjugates its left factor.
    """
    tensors = (value for name, value in args.items() if torch.is_tensor(value) and name not in step.destinations)
    *bias, left, right = tensors
    return bias, *_as_batches(left.conj() if step.name == "vdot" else left, right)


def _as_batches(left: torch.Tensor, right: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return both factors with three axes. A ``left`` vector becomes a row, and a ``right`` vector a column."""
    if right.ndim == 1:
        right = right[:, None]
    return left[(None,) * (3 - left.ndim)], right[(None,) * (3 - right.ndim)]


def _product_norm(left: torch.Tensor, right: torch.Tensor, alpha: complex) -> torch.Tensor:
    """Return √Q for each element of alpha·(left @ right)."""
    left_squares, left_scale = _squares(left)
    right_squares, right_scale = _squares(right)
    return (left_squares @ right_squares).sqrt() * (left_scale * right_scale * abs(alpha))


def _sampled_terms(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return the terms of up to 256 evenly spaced elements of the batched ``left @ right``, one element in each row."""
    output_shape = (*left.shape[:2], right.shape[2])
    flat_indices = evenly_spaced(math.prod(output_shape), _MAX_SAMPLED_PRODUCTS, left.shape[-1])
    batch, row, column = (
        torch.from_numpy(np.asarray(indices)) for indices in np.unravel_index(flat_indices.numpy(), output_shape)
    )
    return left[batch, row, :] * right[batch, :, column]


def zero_if_not_finite(tensor: torch.Tensor) -> torch.Tensor:
    """Return ``tensor`` with zero in place of each NaN and infinity.

    A sum with such a term needs no error budget, and the term must not affect the budgets of the other sums.
    """
    is_finite = tensor.sum().isfinite() or tensor.isfinite().all()  # the sum is much faster, but may overflow
    return tensor if is_finite else torch.where(tensor.isfinite(), tensor, 0)


def _squares(tensor: torch.Tensor) -> tuple[torch.Tensor, float]:
    """Return (|tensor| / scale)² and the scale.

    The scale is 1, or the largest magnitude if the squares could otherwise overflow or underflow.
    """
    magnitudes = tensor.abs()
    largest = float(magnitudes.amax()) if magnitudes.numel() else 0.0  # ``max`` would copy a transposed matrix
    is_safe = largest == 0 or 1 / _SAFE_TO_SQUARE < largest < _SAFE_TO_SQUARE
    return (magnitudes.square_(), 1.0) if is_safe else (magnitudes.div_(largest).square_(), largest)


def evenly_spaced(count: int, max_sums: int, terms_each: int, max_terms: int = _MAX_SAMPLED_TERMS) -> torch.Tensor:
    """Return evenly spaced indices into ``count`` sums that have ``terms_each`` terms each.

    There are at most ``max_sums`` indices, and fewer if those sums would have over ``max_terms`` terms in all. There is
    at least one index unless ``count`` is 0, even if a single sum has more terms than that.
    """
    affordable = max(1, max_terms // max(terms_each, 1))
    return torch.linspace(0, count - 1, min(count, max_sums, affordable), dtype=torch.float64).long()
