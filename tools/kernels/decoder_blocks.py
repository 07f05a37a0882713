"""A script for `goldens capture`: Llama-style decoder blocks in bfloat16, and one forward pass of 128 tokens.

Run it as `decoder_blocks.py WIDTH [BLOCKS [HOT]]`. WIDTH is a multiple of 128, and 4096 with 32 blocks is a 7B model
without its embedding and its head. The block with the index HOT gives its activation function far larger values.
"""

import math
import sys

import torch
from torch import nn
from torch.nn import functional as F

TOKENS, HEAD_WIDTH = 128, 128


def projection(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False, dtype=torch.bfloat16)


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale = nn.Parameter(torch.normal(1, 0.1, [width]).bfloat16())

    def forward(self, x):
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).bfloat16() * self.scale


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.query, self.key, self.value, self.out = (projection(width, width) for _ in range(4))

    def forward(self, x, cos, sin):
        def heads(layer):
            return layer(x).view(1, TOKENS, -1, HEAD_WIDTH).transpose(1, 2)

        def rotated(tensor):
            first, second = tensor.chunk(2, -1)
            return tensor * cos + torch.cat([-second, first], -1) * sin

        query, key = rotated(heads(self.query)), rotated(heads(self.key))
        mixed = F.scaled_dot_product_attention(query, key, heads(self.value), is_causal=True)
        return self.out(mixed.transpose(1, 2).reshape(x.shape))


class Mlp(nn.Module):
    def __init__(self, width):
        super().__init__()
        inner = math.ceil(width * 8 / 3 / 256) * 256
        self.gate, self.up, self.down = projection(width, inner), projection(width, inner), projection(inner, width)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.attention, self.norm2, self.mlp = Norm(width), Attention(width), Norm(width), Mlp(width)

    def forward(self, x, cos, sin):
        x = x + self.attention(self.norm1(x), cos, sin)
        return x + self.mlp(self.norm2(x))


def main(width, count=1, hot=None):
    torch.manual_seed(0)
    blocks = nn.ModuleList(Block(width) for _ in range(count)).requires_grad_(False)
    if hot is not None:
        blocks[hot].mlp.gate.weight.mul_(16)
        blocks[hot].mlp.up.weight.div_(16)
    angles = torch.arange(TOKENS)[:, None] * torch.logspace(0, -4, HEAD_WIDTH // 2).repeat(2)
    x, cos, sin = (tensor.bfloat16() for tensor in (torch.randn(1, TOKENS, width), angles.cos(), angles.sin()))
    for block in blocks:
        x = block(x, cos, sin)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
