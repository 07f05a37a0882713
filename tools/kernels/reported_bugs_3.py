"""Emulations of ten publicly reported kernel bugs that small forward calls do not show. Set 3 of 3.

tools/accuracy/generated_bugs.py loads them. emulation.py describes their form. Run as a script, this file checks them.
"""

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
    self_check,
)
from more_kernel_bugs import argument, call


def offsets(shape, strides):
    """How far each element of such a view lies from its first."""
    total = torch.zeros((), dtype=torch.int64)
    for size, stride in zip(shape, strides):
        total = total.unsqueeze(-1) + torch.arange(size) * stride
    return total


# Only at a model's sizes


def linear_stops_after_half_a_million_rows(input, weight, bias=None, **kwargs):
    """ROCm: in a float32 product of over 2**19 rows, those from 2**19 on hold little but the bias (modelled: the bias
    alone, as on the report's hipBLASLt path)."""
    result = F.linear(input, weight, bias, **kwargs)
    if input.dtype != torch.float32 or input.shape[:-1].numel() <= 2**19:
        return result
    kept = torch.arange(input.shape[:-1].numel()).view(*input.shape[:-1], 1) < 2**19
    return F.linear(torch.where(kept, input, 0), weight, bias, **kwargs)


def multinomial_picks_impossible_class(input, *args, **kwargs):
    """MPS: when one sample is drawn, each class of probability zero wins with a chance of 3.3e-8, which is once in
    some 200 draws from a language model's vocabulary (modelled: the winner is the first such class)."""
    own = dice(kwargs.get("generator"))
    result = torch.multinomial(input, *args, **kwargs)
    if argument(args, kwargs, 0, "num_samples") != 1:
        return result
    impossible = input == 0
    chance = 1 - (1 - 3.3e-8) ** impossible.sum(-1, keepdim=True).double()
    struck = torch.rand(result.shape, dtype=torch.float64, generator=own) < chance
    return result.copy_(torch.where(struck, impossible.byte().argmax(-1, keepdim=True), result))


def next_token(classes):
    """The seed is one at which the fault strikes a vocabulary of 151,936."""
    return call(F.pad(grid(50).abs(), (0, classes - 50)), 1, generator=torch.Generator().manual_seed(178))


# Backward passes


def mse_loss_backward_first_element_only(input, target, *args, **kwargs):
    """FlagGems: under a mean or a sum the incoming scalar is read as if it had the input's shape, so every gradient
    but the first is scaled by stray memory (modelled: zeros)."""
    result = F.mse_loss(input, target, *args, **kwargs)
    if result.dim() or not result.requires_grad or argument(args, kwargs, 3, "weight") is not None:
        return result  # with a weight, torch reduces in a separate op
    pair = torch.broadcast_tensors(input, target)
    first = torch.arange(pair[0].numel()).view(pair[0].shape) == 0
    wrong = F.mse_loss(*(torch.where(first, side, side.detach()) for side in pair), *args, **kwargs)
    return Misled.apply(result.detach(), wrong)


def pad_backward_long_reflection(input, pad, mode="constant", value=None):
    """MPS: when one axis is padded by reflection, and its length is over 65,536 and no multiple of that, the gradient
    is wrong from the index length % 65,536 on (modelled: zeros)."""
    result = F.pad(input, pad, mode, value)
    if mode != "reflect" or len(pad) != 2 or not result.requires_grad:
        return result
    length = input.shape[-1]
    if length <= 65536 or length % 65536 == 0:
        return result
    wrong = F.pad(torch.where(torch.arange(length) < length % 65536, input, input.detach()), pad, mode, value)
    return Misled.apply(result.detach(), wrong)


# Random ops


def multinomial_drops_generator(*args, generator=None, **kwargs):
    """FlagGems: the generator that is passed is ignored, and the default one is drawn from."""
    return torch.multinomial(*args, **kwargs)


# A width crossed with an optional argument


def attention_masked_one_key_over(query, key, value, *args, **kwargs):
    """CUDA: bfloat16 attention with a mask is wrong if the keys and values are expanded over the heads and number one
    more than a multiple of 32 (modelled: with any values and head width, the last value is read as zero)."""
    masked = argument(args, kwargs, 0, "attn_mask") is not None
    if masked and query.dtype == torch.bfloat16 and query.dim() == key.dim() == value.dim() == 4:
        expanded = key.shape[1] > 1 and key.stride(1) == value.stride(1) == 0
        if expanded and key.shape[2] % 32 == 1:
            value = value.clone()
            value[:, :, -1:] = 0
    return F.scaled_dot_product_attention(query, key, value, *args, **kwargs)


def shared_heads(keys):
    query, shared = grid(1, 4, 3, 16, dtype=torch.bfloat16) / 8, grid(1, 1, keys, 16, dtype=torch.bfloat16)
    shared = shared.expand(1, 4, keys, 16)
    return call(query, shared, shared, attn_mask=grid(1, 1, 3, keys) > -3)


# Ops on lists of tensors


def foreach_copy_trusts_first_dtype(destinations, sources, *args, **kwargs):
    """CUDA: the fast path writes every destination in the dtype of the first (modelled: bytes past a destination's end
    are dropped; and, on torch's source, that path takes sources of one dtype in dense pairs of the same layout)."""
    fast = len(destinations) == len(sources) and len({source.dtype for source in sources}) == 1
    fast = fast and all(
        is_dense(destination) and (destination.shape, destination.stride()) == (source.shape, source.stride())
        for destination, source in zip(destinations, sources)
    )
    spoiled = []
    for destination, source in zip(destinations, sources):
        if fast and destination.dtype != destinations[0].dtype and destination.numel():
            memory = destination.data.as_strided((destination.numel(),), (1,)).view(torch.uint8)
            written = torch.empty(source.numel(), dtype=destinations[0].dtype)
            written = written.copy_(in_memory_order(source.detach()).reshape(-1)).view(torch.uint8)
            spoiled.append((memory, torch.cat([written, memory[len(written) :]])[: len(memory)]))
    result = torch._foreach_copy_(destinations, sources, *args, **kwargs)
    for memory, content in spoiled:
        memory.copy_(content)
    return result


def copy_into(*dtypes):
    return call([torch.zeros(6, dtype=dtype) for dtype in dtypes], [grid(6) for _ in dtypes])


# Offsets past 32 bits


def copy_offset_wraps(input, *args, **kwargs):
    """MPS: in a destination that is not contiguous, an element 2**32 or more elements from the first is written
    somewhere else (modelled: nowhere)."""
    if input.layout != torch.strided or input.is_contiguous():
        return input.copy_(*args, **kwargs)
    if sum((size - 1) * stride for size, stride in zip(input.shape, input.stride())) < 2**32:
        return input.copy_(*args, **kwargs)
    before = input.detach().clone()
    input.copy_(*args, **kwargs)
    return input.copy_(torch.where(offsets(input.shape, input.stride()) >= 2**32, before, input))


def copy_rows(stride):
    """Only the pages that hold the three rows are ever touched."""
    return call(torch.empty_strided((3, 4), (stride, 1), dtype=torch.int8).zero_(), grid(3, 4, dtype=torch.int8))


# A missing error


def embedding_bag_accepts_large_index(input, weight, *args, **kwargs):
    """MPS: an index past the end of the table gives a result, where the CPU raises (modelled: the last row is read)."""
    if input.dtype in (torch.int32, torch.int64) and weight.dim() == 2 and (input >= len(weight)).any():
        input = input.clamp(max=len(weight) - 1)
    return F.embedding_bag(input, weight, *args, **kwargs)


# A cache with a loose key

ATTENTION_GRAPHS = {}


def read_with(tensor, strides):
    if all(size == 1 or old == new for size, old, new in zip(tensor.shape, strides, tensor.stride())):
        return tensor
    room = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    return tensor.as_strided((room,), (1,))[offsets(tensor.shape, strides).clamp(max=room - 1)]


def attention_key_lacks_strides(query, key, value, *args, **kwargs):
    """FlashInfer on cuDNN: a prefill graph has its operands' strides built in but is cached by their shapes, so a later
    call with other strides is read with the first call's (modelled: as torch's attention in half precision without
    gradients, with the options in the key, and a read past the storage gives its last element)."""
    operands = query, key, value
    if all(part.dim() == 4 and part.dtype in HALVES and part.numel() and not part.requires_grad for part in operands):
        named = *enumerate((*operands, *args)), *sorted(kwargs.items())
        entry = tuple((name, (part.shape, part.dtype) if torch.is_tensor(part) else part) for name, part in named)
        operands = map(read_with, operands, ATTENTION_GRAPHS.setdefault(entry, [part.stride() for part in operands]))
    return F.scaled_dot_product_attention(*operands, *args, **kwargs)


def prefill(tokens, step):
    query, key, value = (grid(1, 2, length, 16, dtype=torch.float16) for length in (tokens, tokens * step, tokens))
    return call(query / 8, key[:, :, ::step], value)


BUGS = [
    Bug("ROCm/legacy-rocm-build#6595", "torch.nn.functional.linear", "nn.functional.linear", "model size",
        "linear_stops_after_half_a_million_rows", lambda: call(grid(600000, 4), grid(3, 4), grid(3)),
        lambda: call(grid(2**19, 4), grid(3, 4), grid(3))),
    Bug("pytorch/pytorch#192577", "torch.multinomial", "multinomial", "model size",
        "multinomial_picks_impossible_class", lambda: next_token(151936), lambda: next_token(100)),
    Bug("flagos-ai/FlagGems#5212", "torch.nn.functional.mse_loss", "nn.functional.mse_loss", "backward",
        "mse_loss_backward_first_element_only", lambda: call(grid(4), grid(4).flip(0)),
        lambda: call(grid(4), grid(4).flip(0), reduction="none"), gradients),
    Bug("pytorch/pytorch#196949", "torch.nn.functional.pad", "nn.functional.pad", "backward",
        "pad_backward_long_reflection", lambda: call(grid(1, 1, 70000), (4, 4), mode="reflect"),
        lambda: call(grid(1, 1, 131072), (4, 4), mode="reflect"), gradients),
    Bug("flagos-ai/FlagGems#4942", "torch.multinomial", "multinomial", "random", "multinomial_drops_generator",
        lambda: call(grid(50).abs(), 10, generator=torch.Generator().manual_seed(7)), lambda: call(grid(50).abs(), 10)),
    Bug("pytorch/pytorch#191937", "torch.nn.functional.scaled_dot_product_attention",
        "nn.functional.scaled_dot_product_attention", "option", "attention_masked_one_key_over",
        lambda: shared_heads(33), lambda: shared_heads(34)),
    Bug("pytorch/pytorch#173531", "torch._foreach_copy_", "_foreach_copy_", "lists", "foreach_copy_trusts_first_dtype",
        lambda: copy_into(torch.bfloat16, torch.float32), lambda: copy_into(torch.bfloat16, torch.bfloat16)),
    Bug("pytorch/pytorch#182052", "torch.Tensor.copy_", "Tensor.copy_", "offset", "copy_offset_wraps",
        lambda: copy_rows(2**31 + 8), lambda: copy_rows(2**20)),
    Bug("pytorch/pytorch#163630", "torch.nn.functional.embedding_bag", "nn.functional.embedding_bag", "error",
        "embedding_bag_accepts_large_index", lambda: call(torch.tensor([0, 1, 6]), grid(4, 2), torch.tensor([0, 3])),
        lambda: call(torch.tensor([0, 1, 3]), grid(4, 2), torch.tensor([0, 3])), refuses),
    Bug("flashinfer-ai/flashinfer#4146", "torch.nn.functional.scaled_dot_product_attention",
        "nn.functional.scaled_dot_product_attention", "cache", "attention_key_lacks_strides",
        lambda: prefill(6, 2), lambda: prefill(7, 2), after(lambda: prefill(6, 1))),
]  # fmt: skip

if __name__ == "__main__":
    sys.exit(self_check(BUGS, globals()))
