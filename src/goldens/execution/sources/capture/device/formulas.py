"""torch_npu's commonest fused ops, written with plain torch ops so that a script can run them on the CPU.

Each function has the name and the parameters of its op, and follows the op's documentation in Ascend/op-plugin. Like a
fused kernel, it computes in float32 and rounds once. The cases hold the plain ops, and do not check that kernel.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_UNLIMITED = 2**31 - 1


def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Return the input normalised over the axes of ``gamma``, and the reciprocal of its root mean square."""
    wide = self.float()
    scale = torch.rsqrt(wide.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon)
    return (wide * scale * gamma.float()).to(self.dtype), scale.detach()


def npu_gemma_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Return the results of ``npu_rms_norm`` for the weight ``1 + gamma``."""
    return npu_rms_norm(self, 1 + gamma.float(), epsilon)


def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor, Tensor]:
    """Return the results of ``npu_rms_norm`` for ``x1 + x2``, and then that sum."""
    total = x1 + x2
    return *npu_rms_norm(total, gamma, epsilon), total


def npu_swiglu(self: Tensor, dim: int = -1) -> Tensor:
    """Return the SiLU of the first half of axis ``dim``, times the second half."""
    gate, value = self.float().chunk(2, dim)
    return (functional.silu(gate) * value).to(self.dtype)


def npu_geglu(self: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False) -> tuple[Tensor, Tensor]:
    """Return one half of axis ``dim`` times the GELU of the other half, and that GELU."""
    left, right = self.float().chunk(2, dim)
    gate, value = (left, right) if activate_left else (right, left)
    gate = functional.gelu(gate, approximate="tanh" if approximate else "none")
    return (value * gate).to(self.dtype), gate.to(self.dtype)


def npu_fast_gelu(self: Tensor) -> Tensor:
    """Return the sigmoid approximation of GELU."""
    wide = self.float()
    return (wide * torch.sigmoid(1.702 * wide)).to(self.dtype)


def npu_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """Return the rotary position embedding of the input, for the cosines ``r1`` and the sines ``r2``."""
    wide = self.float()
    if rotate is not None:
        rotated = wide @ rotate.float()
    elif rotary_mode == "half":
        first, second = wide.chunk(2, -1)
        rotated = torch.cat((-second, first), -1)
    elif rotary_mode == "interleave":
        rotated = torch.stack((-wide[..., 1::2], wide[..., ::2]), -1).flatten(-2)
    else:
        raise NotImplementedError(f"rotary_mode {rotary_mode!r}")
    return (wide * r1.float() + rotated * r2.float()).to(self.dtype)


def npu_scaled_masked_softmax(x: Tensor, mask: Tensor, scale: float = 1.0, fixed_triu_mask: bool = False) -> Tensor:
    """Return the softmax of the last axis of ``x * scale``, without the elements where ``mask`` is true."""
    if fixed_triu_mask:
        raise NotImplementedError("fixed_triu_mask")
    return (x.float() * scale).masked_fill(mask, -10_000.0).softmax(-1).to(x.dtype)


def npu_confusion_transpose(self: Tensor, perm: Sequence[int], shape: Sequence[int], transpose_first: bool) -> Tensor:
    """Return the input permuted and reshaped, in the order that ``transpose_first`` says."""
    return (self.permute(*perm).reshape(shape) if transpose_first else self.reshape(shape).permute(*perm)).contiguous()


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _UNLIMITED,
    next_tockens: int = _UNLIMITED,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
) -> tuple[Tensor, None, None, None, int, int, int]:
    """Return attention's result as the first of seven items. The softmax's statistics, which come next, are None.

    A true element of ``atten_mask`` hides a key. In the sparse modes 2 to 4 that mask is only a pattern: the mode says
    which keys are hidden. The layout "TND" holds several sequences, which end at the two lists of lengths.
    """
    if sparse_mode > 4 or padding_mask is not None or (input_layout == "TND" and pse is not None):
        raise NotImplementedError("a sparse_mode above 4, a padding_mask, or a pse in the layout TND")

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return the result for tensors in the layout "BNSD"."""
        rows, columns = query.shape[2], key.shape[2]
        visible = None
        if atten_mask is not None and sparse_mode < 2:
            visible = atten_mask[..., :rows, :columns].logical_not()
        elif atten_mask is not None:
            diagonal = 0 if sparse_mode == 2 else columns - rows
            before, after = (pre_tockens, next_tockens) if sparse_mode == 4 else (_UNLIMITED, 0)
            visible = torch.ones(rows, columns, dtype=torch.bool)
            visible = visible.tril(min(diagonal + after, columns)).triu(max(diagonal - before, -rows))
        if pse is not None:
            visible = pse * scale if visible is None else torch.where(visible, pse * scale, -torch.inf)
        if (group := head_num // key.shape[1]) > 1:
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        return functional.scaled_dot_product_attention(query, key, value, visible, 1.0 - keep_prob, scale=scale)

    if input_layout == "TND":
        ends = zip(pairwise([0, *(actual_seq_qlen or ())]), pairwise([0, *(actual_seq_kvlen or ())]))
        parts = ((query[slice(*rows)], key[slice(*columns)], value[slice(*columns)]) for rows, columns in ends)
        result = torch.cat([attend(*(x.transpose(0, 1)[None] for x in part))[0].transpose(0, 1) for part in parts])
    else:
        axes, tensors = input_layout.replace("H", "ND"), [query, key, value]
        if "H" in input_layout:
            key_heads = key.shape[-1] * head_num // query.shape[-1]
            tensors = [x.unflatten(-1, (heads, -1)) for x, heads in zip(tensors, (head_num, key_heads, key_heads))]
        result = attend(*(x.permute(*map(axes.index, "BNSD")) for x in tensors))
        result = result.permute(*map("BNSD".index, axes)).contiguous()
        result = result.flatten(-2) if "H" in input_layout else result
    return result, None, None, None, 0, 0, 0


FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: function for name, function in globals().items() if name.startswith("npu_")},
    "fast_gelu": npu_fast_gelu,
    "npu_gelu": lambda self, approximate="none": functional.gelu(self, approximate=approximate),
    "npu_silu": lambda self: functional.silu(self),
    "npu_mish": lambda self: functional.mish(self),
    "npu_linear": lambda input, weight, bias=None: functional.linear(input, weight, bias),
    "npu_dtype_cast": lambda self, dtype: self.to(dtype),
    **dict.fromkeys(("npu_format_cast", "npu_format_cast_"), lambda self, acl_format: self),
}
