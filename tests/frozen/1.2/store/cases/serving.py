import torch

from goldens import Case, integers, normal


def quantise(x, dtype, largest):
    scale = x.float().abs().amax(-1, keepdim=True) / largest
    scaled = x.float() / scale
    return (scaled.round() if dtype == torch.int8 else scaled).clamp(-largest, largest).to(dtype), scale


def top_mask(x):
    return torch.zeros_like(x).scatter(-1, x.topk(3).indices, 1.0)


def permute(x, experts):
    source = experts.argsort()
    return x[source], source


def by_token(result, x, experts):
    rows, source = result
    order = source.argsort()
    return rows[order], source[order], experts[source]


rows = normal((4, 64), "bfloat16")
CASES = [
    Case("int8", quantise, [rows, torch.int8, 127], batch={"args": [0], "results": [0, 1]}),
    Case("float8", quantise, [rows, torch.float8_e4m3fn, 448]),
    Case("mask", top_mask, [integers((4, 8), "float32", 0, 4)]),
    Case("permute", permute, [normal((12, 4), "float16"), integers(12, "int64", 0, 4)], compare=by_token),
]
