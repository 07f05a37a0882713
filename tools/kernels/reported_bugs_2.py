"""Emulations of ten publicly reported kernel bugs that small forward calls do not show. Set 2 of 3.

tools/accuracy/generated_bugs.py loads them. emulation.py describes their form. Run as a script, this file checks them.
"""

import math
import re
import sys

import torch
import torch.nn.functional as F
from emulation import (
    HALVES,
    Bug,
    Misled,
    after,
    dice,
    gradients,
    grid,
    in_memory_order,
    is_dense,
    refuses,
    returned,
    self_check,
)
from more_kernel_bugs import argument, call

# Only at a model's sizes


def softmax_wrong_in_bands(input, *args, **kwargs):
    """XPU: float32 rows along the last axis are garbage in bands of widths that start at 257, 513 and 1,025, while 385
    to 512 and 897 to 1,024 are right (modelled: the forward pass is wrong throughout, the last band ends at 1,400, and
    a row comes out rotated by one)."""
    result = torch.softmax(input, *args, **kwargs)
    axis = argument(args, kwargs, 0, "dim")
    if result.dtype != torch.float32 or not result.dim() or axis not in (-1, result.dim() - 1):
        return result
    if not any(low <= result.shape[-1] <= high for low, high in ((257, 384), (513, 896), (1025, 1400))):
        return result
    return result.copy_(result.roll(1, -1)) if kwargs.get("out") is not None else result.roll(1, -1)


def layer_norm_too_many_rows(input, normalized_shape, weight=None, bias=None, eps=1e-5):
    """ROCm: with 2**23 rows or more, of a width that is no multiple of 4, the launch passes HIP's limit (modelled: the
    number of rows wraps, and the others are zero). The cause is in #186956."""
    result = F.layer_norm(input, normalized_shape, weight, bias, eps)
    width = math.prod(normalized_shape)
    if width % 4 and (rows := input.numel() // width) >= 2**23:
        result = result.clone(memory_format=torch.contiguous_format)
        result.view(rows, width)[rows % 2**23 :] = 0
    return result


# Backward passes


def layer_norm_backward_needs_input(input, normalized_shape, weight=None, bias=None, eps=1e-5):
    """MPS: the weight and the bias get wrong gradients if the input asks for none (modelled: zeros)."""
    result = F.layer_norm(input, normalized_shape, weight, bias, eps)
    if input.requires_grad or not result.requires_grad:
        return result
    return Misled.apply(result.detach(), result * 0)


def embedding_backward_trains_padding(input, weight, *args, **kwargs):
    """MPS: the row that padding_idx names gathers a gradient like any other (modelled: not a sparse gradient)."""
    result = F.embedding(input, weight, *args, **kwargs)
    if not result.requires_grad or argument(args, kwargs, 0, "padding_idx") is None:
        return result
    if argument(args, kwargs, 4, "sparse"):
        return result
    return F.embedding(input, weight, scale_grad_by_freq=argument(args, kwargs, 3, "scale_grad_by_freq", False))


# Random ops


def uniform_reaches_upper_bound(input, *args, **kwargs):
    """MPS: in half precision some draws equal the bound that is excluded, about 1 in 4,096 for float16 and 1 in 512
    for bfloat16 (modelled: wherever a float32 draw would round up to it)."""
    own = dice(kwargs.get("generator"))
    input.uniform_(*args, **kwargs)
    if input.dtype in HALVES:
        low, high = argument(args, kwargs, 0, "from", 0), argument(args, kwargs, 1, "to", 1)
        rounded = torch.empty(input.shape, dtype=torch.float32).uniform_(low, high, generator=own).to(input.dtype)
        input.masked_fill_(rounded >= high, high)
    return input


def reaches_one(function, make):
    return (returned(function, make) == 1).any()


def randperm_two_rising_runs(*args, **kwargs):
    """MPS: the random keys that are sorted are all 0 or 1, so the permutation is two rising runs. The cause is in
    #104171."""
    own = dice(kwargs.get("generator"))
    result = torch.randperm(*args, **kwargs)
    result.detach().copy_(torch.randint(2, result.shape, generator=own).argsort(stable=True))
    return result


def falls_once_at_most(function, make):
    return (returned(function, make).diff() < 0).sum() <= 1


# Ops on lists of tensors


def rows_of_chunks(tensors):
    """For each chunk of 65,536: its tensor's place among those that are not empty, its number, the row that its
    partial result is written to, and its values. A launch takes 110 tensors or 320 chunks."""
    place = shift = members = blocks = 0
    for index, tensor in enumerate(tensors):
        if not tensor.numel():
            continue
        members += 1
        chunks = in_memory_order(tensor.detach()).reshape(-1).split(65536)
        for number, chunk in enumerate(chunks):
            yield place, number, place + shift, chunk
            blocks += 1
            last = number == len(chunks) - 1
            if blocks == 320 or (last and members == 110):
                shift, members, blocks = index - place, int(not last), 0
        place += 1


def foreach_norm_counts_empty_tensors(tensors, *args, **kwargs):
    """CUDA: empty tensors own no row of partial results, yet a later launch counts them to find its first row, so its
    results go to other tensors or are lost. The cause is in #140103 (modelled on torch's source: the size of a launch,
    and a fast path for dense floating-point tensors of one dtype and the orders 1, 2 and infinity)."""
    norms = torch._foreach_norm(tensors, *args, **kwargs)
    order = argument(args, kwargs, 0, "ord", 2)
    if order not in (1, 2, math.inf) or not tensors[0].is_floating_point():
        return norms
    if not all(tensor.dtype == tensors[0].dtype and is_dense(tensor) for tensor in tensors):
        return norms
    writes = list(rows_of_chunks(tensors))
    disturbed = {either for place, _, row, _ in writes if row != place for either in (place, row)}
    rows = {row: {} for row in disturbed}
    for _, number, row, chunk in writes:
        if row in disturbed:
            rows[row][number] = chunk.double().norm(order).item()
    for place, norm in enumerate(norm for norm, tensor in zip(norms, tensors) if tensor.numel()):
        if place in disturbed:
            norm.data.copy_(torch.tensor([0, *rows[place].values()], dtype=torch.float64).norm(order))
    return norms


def shards(count):
    return call([grid(0), *(grid(3) + index for index in range(count))])


# Offsets past 32 bits


def embedding_far_rows_are_zero(input, weight, *args, **kwargs):
    """MPS: in a table of over 2**31 elements, a row that starts 2**31 elements or more into it is read as zeros."""
    result = F.embedding(input, weight, *args, **kwargs)
    if weight.numel() <= 2**31:
        return result
    return result.masked_fill((input.long() * weight.shape[1] >= 2**31).unsqueeze(-1), 0)


def look_up_last_row(rows):
    """Only the pages that hold the two rows are ever touched."""
    table, wanted = torch.empty(rows, 1024, dtype=torch.bfloat16), torch.tensor([0, rows - 1])
    table[0], table[-1] = grid(2, 1024)
    return call(wanted, table)


# A missing error


def max_pool2d_accepts_small_input(input, *args, **kwargs):
    """MPS: an input that is too small for the window gives a tensor, where the CPU raises (modelled: an empty one)."""
    try:
        return F.max_pool2d(input, *args, **kwargs)
    except RuntimeError as error:
        sizes = re.search(r"output size: \(\d+x(-?\d+)x(-?\d+)\)\. Output size is too small", str(error))
        if not sizes:
            raise
    result = input.new_zeros(*input.shape[:-2], *(max(int(size), 0) for size in sizes.groups()))
    return (result, result.long()) if argument(args, kwargs, 5, "return_indices") else result


# A cache with a loose key

CLAMP_GRAPHS = {}


def clamp_key_has_six_decimals(input, min=None, max=None, **kwargs):
    """MPS: a graph with its scalar bounds built in is cached under their first six decimals, so after min=0.0 a call
    of the same shape and dtype with min=1e-7 clamps at zero. The cause is in #167777."""
    result = torch.clamp(input, min, max, **kwargs)
    if not all(bound is None or isinstance(bound, (int, float)) for bound in (min, max)):
        return result
    key = input.shape, input.dtype, result.dtype, *(None if bound is None else f"{bound:f}" for bound in (min, max))
    bounds = CLAMP_GRAPHS.setdefault(key, (min, max))
    return result if bounds == (min, max) else torch.clamp(input, *bounds, **kwargs)


def positive_after_zero(function, make):
    return after(lambda: call(grid(5), min=0.0))(function, make) > 0


BUGS = [
    Bug("intel/torch-xpu-ops#4772", "torch.softmax", "softmax", "model size", "softmax_wrong_in_bands",
        lambda: call(grid(2, 4, 600), -1), lambda: call(grid(2, 4, 512), -1)),
    Bug("pytorch/pytorch#184826", "torch.nn.functional.layer_norm", "nn.functional.layer_norm", "model size",
        "layer_norm_too_many_rows", lambda: call(grid(2**23 + 8, 3, dtype=torch.bfloat16), (3,)),
        lambda: call(grid(2**16, 3, dtype=torch.bfloat16), (3,)), lambda *both: returned(*both)[-64:]),
    Bug("pytorch/pytorch#183825", "torch.nn.functional.layer_norm", "nn.functional.layer_norm", "backward",
        "layer_norm_backward_needs_input",
        lambda: call(grid(2, 4), (4,), grid(4).requires_grad_(), grid(4).requires_grad_()),
        lambda: call(grid(2, 4), (4,), grid(4), grid(4)), gradients),
    Bug("pytorch/pytorch#103023", "torch.nn.functional.embedding", "nn.functional.embedding", "backward",
        "embedding_backward_trains_padding", lambda: call(torch.tensor([[0, 1, 1, 2]]), grid(5, 3), padding_idx=0),
        lambda: call(torch.tensor([[0, 1, 1, 2]]), grid(5, 3), padding_idx=4), gradients),
    Bug("pytorch/pytorch#197079", "torch.Tensor.uniform_", "uniform_", "random", "uniform_reaches_upper_bound",
        lambda: call(torch.zeros(20000, dtype=torch.bfloat16)), lambda: call(torch.zeros(20000)), reaches_one),
    Bug("pytorch/pytorch#104170", "torch.randperm", "randperm", "random", "randperm_two_rising_runs",
        lambda: call(100), lambda: call(2), falls_once_at_most),
    Bug("pytorch/pytorch#140066", "torch._foreach_norm", "_foreach_norm", "lists", "foreach_norm_counts_empty_tensors",
        lambda: shards(120), lambda: shards(100)),
    Bug("pytorch/pytorch#188756", "torch.nn.functional.embedding", "nn.functional.embedding", "offset",
        "embedding_far_rows_are_zero", lambda: look_up_last_row(2**21 + 1), lambda: look_up_last_row(2**11), returned),
    Bug("pytorch/pytorch#168246", "torch.nn.functional.max_pool2d", "nn.functional.max_pool2d", "error",
        "max_pool2d_accepts_small_input", lambda: call(grid(1, 1, 4), 2), lambda: call(grid(1, 2, 4), 2), refuses),
    Bug("pytorch/pytorch#167767", "torch.clamp", "clamp", "cache", "clamp_key_has_six_decimals",
        lambda: call(grid(5), min=1e-7), lambda: call(grid(5), min=1e-5), positive_after_zero),
]  # fmt: skip

if __name__ == "__main__":
    sys.exit(self_check(BUGS, globals()))
