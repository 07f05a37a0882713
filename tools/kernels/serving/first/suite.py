"""The operators of a language-model server, as plain torch references. kernels.py has right and wrong kernels for each.

A case is named OP.VARIANT.DTYPE, where DTYPE is that of its activations.
"""

import torch

from goldens import Case, integers, normal, uniform

E4M3, E4M3_MAX = torch.float8_e4m3fn, 448.0


def int8_per_token(x):
    """Symmetric int8, with one scale for each row."""
    x = x.float()
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round().clamp(-127, 127).to(torch.int8), scale


def fp8_per_tensor(x, scale):
    """Float8 under one calibrated scale. What lies beyond its range saturates."""
    return (x.float() / scale).clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)


def fp8_per_block(x, block):
    """Float8, with one scale for each run of `block` channels."""
    blocks = x.float().unflatten(-1, (-1, block))
    scale = blocks.abs().amax(-1, keepdim=True) / E4M3_MAX
    return (blocks / scale).clamp(-E4M3_MAX, E4M3_MAX).to(E4M3).flatten(-2), scale.squeeze(-1)


def mxfp8(x):
    """Microscaled float8: 32 channels share a power of two, which puts their largest in the top binade."""
    blocks = x.float().unflatten(-1, (-1, 32))
    exponent = torch.frexp(blocks.abs().amax(-1, keepdim=True)).exponent - 9
    scale = torch.exp2(exponent.float())
    values = (blocks / scale).clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)
    return values.flatten(-2), scale.squeeze(-1).to(torch.float8_e8m0fnu)


def rms_norm_int8(x, weight, eps):
    """RMSNorm and int8 for each token, written as a fused kernel computes it: in float32 throughout."""
    x = x.float()
    return int8_per_token(x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float())


def swiglu_fp8(x):
    """SwiGLU and float8 for each token, written as an unfused model computes it: SwiGLU in the input's dtype."""
    gate, up = x.chunk(2, -1)
    y = (torch.nn.functional.silu(gate) * up).float()
    scale = y.abs().amax(-1, keepdim=True) / E4M3_MAX
    return (y / scale).clamp(-E4M3_MAX, E4M3_MAX).to(E4M3), scale


def w8a8_matmul(x, weight, weight_scale, bias):
    """A linear layer on int8 weights, which quantises each token to int8 as it goes."""
    values, scale = int8_per_token(x)
    return (values.float() @ weight.float().T * scale * weight_scale + bias.float()).to(x.dtype)


def int4_matmul(x, packed, scales, zeros):
    """A linear layer on 4-bit weights, two to a byte and the low half first, with a scale and a zero for each group."""
    weight = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).float().unflatten(-1, (scales.shape[1], -1))
    weight = (weight - zeros.float()[..., None]) * scales.float()[..., None]
    return (x.float() @ weight.flatten(-2).T).to(x.dtype)


def topk_gating(logits, k):
    """Each token's k likeliest experts, best first, with weights that add up to 1. Any of tied experts may win."""
    weights, experts = logits.float().softmax(-1).topk(k)
    return weights / weights.sum(-1, keepdim=True), experts.int()


def moe_permute(x, experts):
    """A row for each choice of an expert, grouped by expert, and the choice that each came from.
    The order within one expert's rows is free."""
    source = experts.flatten().argsort()
    return x[source // experts.shape[1]], source.int()


def moe_unpermute(rows, places, weights):
    """Each token's rows, weighted and added. A place of -1 is a choice that was dropped."""
    picked = rows.float()[places.clamp(min=0)]
    return (picked * (weights * (places >= 0))[..., None]).sum(1).to(rows.dtype)


def top_p_mask(logits, p):
    """The logits, with -inf outside the fewest likeliest tokens that together reach p. Any of tied tokens may win."""
    ordered, order = logits.float().sort(-1, descending=True)
    chances = ordered.softmax(-1)
    is_out = chances.cumsum(-1) - chances >= p[:, None]
    return logits.masked_fill(torch.zeros_like(is_out).scatter(-1, order, is_out), -torch.inf)


def paged_attention(query, key_cache, value_cache, block_table, lengths):
    """One decoding step. The query is [sequences, heads, width], and a cache [blocks, slots, key heads, width]."""
    group = query.shape[1] // key_cache.shape[2]
    keys = key_cache[block_table].flatten(1, 2).repeat_interleave(group, 2).transpose(1, 2).float()
    values = value_cache[block_table].flatten(1, 2).repeat_interleave(group, 2).transpose(1, 2).float()
    scores = query.float()[:, :, None] @ keys.mT * query.shape[-1] ** -0.5
    is_past_end = torch.arange(keys.shape[2], device=query.device) >= lengths[:, None, None, None]
    return (scores.masked_fill(is_past_end, -torch.inf).softmax(-1) @ values).squeeze(2).to(query.dtype)


def _with_outliers(shape, dtype):
    """Activations with one channel that is far larger than the others, in every second token."""
    rows, width = shape
    spikes = [[row * width + 37, (-1) ** (row // 2) * (11.3 + 1.7 * row)] for row in range(0, rows, 2)]
    return normal(shape, dtype, put=spikes)


def _scattered(count, total, step):
    """Distinct numbers below `total` in no plain order. `step` shares no factor with it."""
    return (torch.arange(count) * step + 3) % total


def _routes(tokens, experts, k):
    """k different experts for each token."""
    first = torch.arange(tokens).square() % 13
    return ((first[:, None] + 3 * torch.arange(k)) % experts).int()


def _calls(dtype):
    for variant, x in {"plain": normal((16, 512), dtype), "outliers": _with_outliers((16, 512), dtype)}.items():
        yield int8_per_token, variant, [x]
        yield fp8_per_tensor, variant, [x, torch.tensor(0.0113)]
        yield fp8_per_block, variant, [x, 128]
        yield mxfp8, variant, [x]
        yield rms_norm_int8, variant, [x, normal(512, dtype, 1, 0.2), 1e-6]
        yield swiglu_fp8, variant, [x]
        layer = [integers((64, 512), "int8", -127, 128), uniform(64, "float32", 2e-4, 1e-3), normal(64, dtype)]
        yield w8a8_matmul, variant, [x, *layer]
        groups = [uniform((64, 4), dtype, 0.004, 0.02), integers((64, 4), "uint8", 6, 10)]
        yield int4_matmul, variant, [x, integers((64, 256), "uint8", 0, 256), *groups]
    yield rms_norm_int8, "quiet", [normal((16, 512), dtype, 0, 2e-3), normal(512, dtype, 1, 0.2), 1e-6]

    yield topk_gating, "plain", [normal((64, 60), dtype), 4]
    yield topk_gating, "close", [normal((64, 128), dtype, 4, 0.25), 8]
    yield topk_gating, "tied", [integers((32, 60), dtype, -40, 8), 4]

    yield moe_permute, "decode", [normal((6, 64), dtype), _routes(6, 8, 2)]
    yield moe_permute, "prefill", [normal((48, 64), dtype), _routes(48, 8, 2)]
    places = _scattered(96, 96, 29).reshape(24, 4)
    rows, weights = normal((96, 64), dtype), uniform((24, 4), "float32", 0.05, 0.5)
    yield moe_unpermute, "plain", [rows, places, weights]
    yield moe_unpermute, "dropped", [rows, places.masked_fill(places % 7 == 0, -1), weights]

    p = torch.tensor([0.5, 0.8, 0.9, 0.95])
    yield top_p_mask, "peaked", [normal((4, 256), dtype, 0, 3), p]
    yield top_p_mask, "flat", [normal((4, 2048), dtype), p]
    yield top_p_mask, "tied", [integers((4, 256), dtype, -70, 10), p]

    cache = normal((32, 16, 2, 64), dtype)
    table = _scattered(32, 32, 11).reshape(4, 8).int()
    for variant, lengths, size in ("short", [1, 15, 16, 17], 1), ("long", [128, 97, 65, 40], 2):
        query = normal((4, 8, 64), dtype, 0, size)
        yield paged_attention, variant, [query, cache, cache, table, torch.tensor(lengths).int()]


_PAGED_CONTRACT = {
    "takes": [
        "B H D",
        "N S K D",
        "N S K D",
        {"shape": "B M", "integers": [0, "N"], "distinct": True},
        {"shape": "B", "integers": [1, "M*S+1"]},
    ],
    "dims": {"D": [64, 128], "S": [16, 128], "H": "K*G", "B": "1:257"},
}
CASES = [
    Case(f"{op.__name__}.{variant}.{dtype}", op, args, **(_PAGED_CONTRACT if op is paged_attention else {}))
    for dtype in ("float16", "bfloat16", "float32")
    for op, variant, args in _calls(dtype)
]
