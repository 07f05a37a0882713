"""Emulations of ten publicly reported kernel bugs that small forward calls do not show. Set 1 of 3.

tools/accuracy/generated_bugs.py loads them. emulation.py describes their form. Run as a script, this file checks them.
"""

import math
import sys

import torch
import torch.nn.functional as F
from emulation import HALVES, Bug, Misled, gradients, grid, refuses, results, self_check
from more_kernel_bugs import argument, call

# Only at a model's sizes


def matmul_wide_and_tall(input, other, **kwargs):
    """MPS: in a product of over 32,768 columns and 1,024 rows or more, as a language model's last layer has, only the
    first 1,024 columns are right (modelled: the others are zero). The number of rows is in #116331."""
    result = torch.matmul(input, other, **kwargs)
    if min(input.dim(), other.dim()) >= 2 and result.shape[-2] >= 1024 and result.shape[-1] > 32768:
        result[..., 1024:] = 0
    return result


def attention_long_half_decode(query, key, value, *args, **kwargs):
    """MPS: with a few half-precision queries and 1,024 keys or more, the partial sums overrun their buffer (modelled:
    the later half of the heads is zero). That path's head widths and number of queries are in #169222."""
    result = F.scaled_dot_product_attention(query, key, value, *args, **kwargs)
    if query.dim() != 4 or query.dtype not in HALVES or argument(args, kwargs, 2, "is_causal"):
        return result
    if query.shape[-2] <= 8 and key.shape[-2] >= 1024 and query.shape[-1] in (64, 96, 128):
        result = result.clone()
        result[:, result.shape[1] // 2 :] = 0
    return result


# Backward passes


def layer_norm_backward_as_matrix(input, normalized_shape, weight=None, bias=None, eps=1e-5):
    """FlagGems: the backward takes all axes after the first for one row, which is wrong once there are two batch axes
    (modelled: the gradients of normalising such rows, without the writes past the weight's gradient)."""
    result = F.layer_norm(input, normalized_shape, weight, bias, eps)
    if not result.requires_grad or not input.numel() or input.dim() - len(normalized_shape) < 2:
        return result
    wrong = F.layer_norm(input, input.shape[1:], eps=eps)
    wrong = wrong * (1 if weight is None else weight) + (0 if bias is None else bias)
    return Misled.apply(result.detach(), wrong.to(result.dtype))


def nll_loss_backward_stray_zero(input, target, *args, **kwargs):
    """FlagGems: an ignored row stores a zero at the column that ignore_index names, which may lie in another row and
    race with its gradient (modelled: the zero always wins, and one outside the tensor does no harm)."""
    ignored = argument(args, kwargs, 2, "ignore_index", -100)
    if input.requires_grad and input.dim() == 2 and target.shape == input.shape[:1]:
        places = (target == ignored).nonzero().flatten() * input.shape[1] + ignored
        hit = torch.isin(torch.arange(input.numel()), places).view(input.shape)
        input = torch.where(hit, input.detach(), input)
    return F.nll_loss(input, target, *args, **kwargs)


# Random ops


def exponential_block_of_nan(input, *args, **kwargs):
    """Ascend: once the last axis has 65,536 elements, one block of 1,024 is NaN (modelled: the last)."""
    input.exponential_(*args, **kwargs)
    if input.dim() and input.shape[-1] >= 65536 and input.numel():
        input[(-1,) * (input.dim() - 1)][-1024:] = math.nan
    return input


def randn_repeats_above_rank_4(*args, **kwargs):
    """MPS: only the last four axes get draws of their own, which repeat along the axes before them."""
    result = torch.randn(*args, **kwargs)
    if result.dim() > 4 and result.numel():
        result.detach().copy_(result.detach()[(0,) * (result.dim() - 4)].clone())
    return result


def has_nan(function, make):
    return results(function, make)[0].isnan().any()


def first_two_are_equal(function, make):
    return torch.equal(*results(function, make)[0][:2])


# Ops on lists of tensors


def fused_adam_decays_as_adamw(*args, **kwargs):
    """FlagGems: weight decay shrinks the parameter directly, as AdamW's does, and never reaches the two moments."""
    return (torch._fused_adamw_ if kwargs.get("weight_decay") else torch._fused_adam_)(*args, **kwargs)


def adam_step(weight_decay):
    parameters, gradients, means, squares = [grid(9)], [grid(9).flip(0)], [grid(9) / 4], [grid(9) ** 2]
    options = {"lr": 0.01, "beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "amsgrad": False, "maximize": False}
    return call(parameters, gradients, means, squares, [], [torch.tensor(3.0)], weight_decay=weight_decay, **options)


# A width crossed with an optional argument


def layer_norm_needs_both(input, normalized_shape, weight=None, bias=None, eps=1e-5):
    """CUDA: the fast path applies the weight and the bias together or not at all, so one that comes alone is dropped
    (modelled: that path takes widths that are multiples of 4, in any dtype but float64)."""
    result = F.layer_norm(input, normalized_shape, weight, bias, eps)
    if (weight is None) == (bias is None) or math.prod(normalized_shape) % 4 or input.dtype == torch.float64:
        return result
    return F.layer_norm(input, normalized_shape, eps=eps)


# Offsets past 32 bits


def index_put_offset_wraps(input, indices, *args, **kwargs):
    """FlagGems: an int32 index is multiplied by its stride in 32 bits, so a row that starts 2**31 elements or more into
    the tensor is written somewhere else (modelled: nowhere)."""
    rows = indices[0] if len(indices) else None
    if rows is None or rows.dtype != torch.int32 or not input.dim() or (len(input) - 1) * input.stride(0) < 2**31:
        return input.index_put_(indices, *args, **kwargs)
    far = rows[rows.long() % len(input) * input.stride(0) >= 2**31]
    before = input[far]
    return input.index_put_(indices, *args, **kwargs).index_put_((far,), before)


def put_last_row(stride):
    """Only the pages that hold the three rows are ever touched."""
    rows = torch.empty_strided((3, 4), (stride, 1), dtype=torch.int8).zero_()
    return call(rows, (torch.tensor([2], dtype=torch.int32),), grid(4, dtype=torch.int8))


# A missing error


def one_hot_accepts_any_class(input, num_classes=-1):
    """MPS: a class that is negative or too large gives a row of zeros, where the CPU and CUDA raise."""
    if num_classes < 1 or input.dtype != torch.int64:
        return F.one_hot(input, num_classes)
    valid = (input >= 0) & (input < num_classes)
    return F.one_hot(input * valid, num_classes) * valid.unsqueeze(-1)


def decode(keys):
    return call(*(grid(1, 4, length, 64, dtype=torch.bfloat16) for length in (1, keys, keys)))


BUGS = [
    Bug("pytorch/pytorch#116769", "torch.matmul", "matmul", "model size", "matmul_wide_and_tall",
        lambda: call(grid(1024, 2), grid(2, 32800)), lambda: call(grid(8, 2), grid(2, 32800))),
    Bug("pytorch/pytorch#174861", "torch.nn.functional.scaled_dot_product_attention",
        "nn.functional.scaled_dot_product_attention", "model size", "attention_long_half_decode",
        lambda: decode(1100), lambda: decode(1000)),
    Bug("flagos-ai/FlagGems#5392", "torch.nn.functional.layer_norm", "nn.functional.layer_norm", "backward",
        "layer_norm_backward_as_matrix", lambda: call(grid(2, 3, 6), (6,), grid(6), grid(6)),
        lambda: call(grid(6, 6), (6,), grid(6), grid(6)), gradients),
    Bug("flagos-ai/FlagGems#5025", "torch.nn.functional.nll_loss", "nn.functional.nll_loss", "backward",
        "nll_loss_backward_stray_zero", lambda: call(grid(4, 3), torch.tensor([1, 3, 0, 2]), ignore_index=3),
        lambda: call(grid(4, 3), torch.tensor([1, 2, 0, 2]), ignore_index=2), gradients),
    Bug("flagos-ai/FlagGems#6446", "torch.Tensor.exponential_", "exponential_", "random", "exponential_block_of_nan",
        lambda: call(torch.zeros(2, 70000)), lambda: call(torch.zeros(20, 7000)), has_nan),
    Bug("pytorch/pytorch#147624", "torch.randn", "randn", "random", "randn_repeats_above_rank_4",
        lambda: call((3, 2, 2, 4, 5)), lambda: call((3, 4, 4, 5)), first_two_are_equal),
    Bug("flagos-ai/FlagGems#4988", "torch._fused_adam_", "_fused_adam_", "lists", "fused_adam_decays_as_adamw",
        lambda: adam_step(0.1), lambda: adam_step(0.0)),
    Bug("pytorch/pytorch#69208", "torch.nn.functional.layer_norm", "nn.functional.layer_norm", "option",
        "layer_norm_needs_both", lambda: call(grid(3, 12), (12,), grid(12)), lambda: call(grid(3, 7), (7,), grid(7))),
    Bug("flagos-ai/FlagGems#6411", "torch.Tensor.index_put_", "index_put_", "offset", "index_put_offset_wraps",
        lambda: put_last_row(2**30), lambda: put_last_row(2**20)),
    Bug("pytorch/pytorch#170507", "torch.nn.functional.one_hot", "nn.functional.one_hot", "error",
        "one_hot_accepts_any_class", lambda: call(torch.tensor([1, 5, 0]), 5), lambda: call(torch.tensor([1, 4, 0]), 5),
        refuses),
]  # fmt: skip


if __name__ == "__main__":
    sys.exit(self_check(BUGS, globals()))
