"""Bugs that a device's kernels could have, for mixed_precision.py and ported_trainer.py in tools/accuracy/.

Importing this module plants in torch the bug that the variable PLANTED_MIXED_FAULT names. Each bug is a function that
takes torch's own kernel, ``correct``, and then the arguments of the op.
"""

import os

import torch
from model_faults import ATTENTION, aten, plant


def scale_of_wider_head(correct, query, key, value, *args, **rest):
    """The scores are scaled as for a head that is padded to 80 channels."""
    return correct(query, key, value, *args, **rest | {"scale": 80**-0.5})


def early_saturation(correct, gradient, result):
    """The gradient of tanh is taken for zero where its result is beyond 0.9."""
    return correct(gradient * (result.abs() <= 0.9), result)


def larger_silu_gradient(correct, gradient, x):
    """The gradient of SiLU is 5% too large."""
    return correct(gradient, x) * 1.05


def coarse_keys(correct, scores, *args, **rest):
    """The router compares only four fraction bits of each score, so it may prefer an expert that is 6% less likely."""
    keys = (scores.float().view(torch.int32) & -(1 << 19)).view(torch.float32)
    experts = correct(keys, *args, **rest)[1]
    return scores.gather(-1, experts), experts


def lost_last_row(correct, total, dim, tokens, rows, **rest):
    """When an expert has an odd number of tokens, the last one is not added to the result."""
    count = len(tokens) // 2 * 2
    return correct(total, dim, tokens[:count], rows.narrow(dim, 0, count), **rest)


def sum_misses_last_expert(correct, gradient, result, dim, dtype):
    """In the gradient of a softmax, the sum over a row leaves out the last column."""
    return result * (gradient - (gradient * result).narrow(dim, 0, result.shape[dim] - 1).sum(dim, keepdim=True))


OPS = {
    scale_of_wider_head: ATTENTION,
    early_saturation: aten.tanh_backward.default,
    larger_silu_gradient: aten.silu_backward.default,
    coarse_keys: aten.topk.default,
    lost_last_row: aten.index_add_.default,
    sum_misses_last_expert: aten._softmax_backward_data.default,
}

if name := os.environ.get("PLANTED_MIXED_FAULT"):
    plant(*{fault.__name__: (op, fault) for fault, op in OPS.items()}[name])
