"""CPU kernels for some of vllm-ascend's ops, which tools/accuracy/adopt_upstream.py loads.

Each kernel computes in float32 and rounds once. It writes the arguments that the real op writes. If WRONG_KERNELS is
set, each has one bug of its own, which is in the branch on ``IS_WRONG``.
"""

import os

import torch

IS_WRONG = bool(os.environ.get("WRONG_KERNELS"))
KERNELS = {}  # the name of the function for each op
EXTENSION, TRITON = "torch.ops._C_ascend", "vllm_ascend.ops.triton"


def kernel(namespace):
    """Return a decorator that registers a function in ``KERNELS``, as the op of the same name in ``namespace``."""

    def register(function):
        KERNELS[f"{namespace}.{function.__name__}"] = function.__name__
        return function

    return register


@kernel(EXTENSION)
def bgmv_expand(x, weights, indices, y, offset, size):
    part = y[:, offset : offset + size]
    part.copy_((weights[indices].float() * x[:, None].float()).sum(-1) + (0 if IS_WRONG else part.float()))
    return y


@kernel(EXTENSION)
def bgmv_shrink(x, weights, indices, y, scale):
    products = weights[indices].float() * x[:, None].float()
    y += scale * (products[..., :-1] if IS_WRONG else products).sum(-1)


@kernel(EXTENSION)
def batch_matmul_transpose(a, b, out):
    out.copy_(torch.einsum("bmk,mkn->bmn", a.float(), (b.flip(0) if IS_WRONG else b).float()))


@kernel(EXTENSION)
def npu_recurrent_gated_delta_rule(
    query, key, value, g, beta, state, scale, actual_seq_lengths, ssm_state_indices, num_accepted_tokens=None
):
    q, k = (tensor.float().repeat_interleave(value.shape[1] // key.shape[1], 1) for tensor in (query, key))
    out, bounds = torch.empty_like(value), actual_seq_lengths.cumsum(0).tolist()
    for request, (start, end) in enumerate(zip(bounds, bounds[1:])):
        accepted = 1 if num_accepted_tokens is None else int(num_accepted_tokens[request])
        memory = state[ssm_state_indices[start + accepted - 1]].float()
        for token in range(start, end):
            memory = memory * g[token].exp()[:, None, None]
            update = (value[token].float() - (memory @ k[token, :, :, None])[..., 0]) * beta[token, :, None].float()
            memory = memory + update[:, :, None] * k[token, :, None]
            out[token] = (memory @ q[token, :, :, None])[..., 0] * scale
            if not IS_WRONG:
                state[ssm_state_indices[token]] = memory.to(state.dtype)
    return out


@kernel(f"{TRITON}.muls_add")
def muls_add_triton(x, y, scale):
    return torch.add(y.float() * (scale if IS_WRONG else 1), x.float(), alpha=scale).to(x.dtype)


@kernel(f"{TRITON}.fla.l2norm")
def l2norm_fwd(x):
    squares = x.float().square()
    return (x * (squares[..., :-1] if IS_WRONG else squares).sum(-1, keepdim=True).rsqrt()).to(x.dtype)


@kernel(f"{TRITON}.activation.swiglustep")
def swiglustep_forward_triton(x, limit=7.0):
    gate, up = x.float().chunk(2, -1)
    gate = gate * (gate * (1.702 if IS_WRONG else 1)).sigmoid()
    return (gate.clamp(max=limit) * up.clamp(-limit, limit)).to(x.dtype)


@kernel(f"{TRITON}.batch_invariant.rmsnorm")
def rms_norm(x, weight, eps):
    mean_square = x.float().square().sum(-1, keepdim=True) / (x.shape[-1] - IS_WRONG)
    return (x.float() / (mean_square + eps).sqrt() * weight.float()).to(x.dtype)


@kernel(f"{TRITON}.fla.utils")
def clear_ssm_states(states, has_initial_state):
    rows = (~has_initial_state).nonzero()[:, 0]
    states.index_fill_(0, rows[:-1] if IS_WRONG else rows, 0)


@kernel("vllm_ascend.worker.v2.sample.gumbel")
def apply_temperature(logits, requests, temperatures):
    divisors = temperatures[requests.long()]
    logits *= 1 / torch.where(divisors == 0, 1e-6 if IS_WRONG else 1, divisors)[:, None]
