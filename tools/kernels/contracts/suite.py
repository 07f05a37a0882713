"""Serving ops whose inputs must agree, each with a contract. kernels.py has right and wrong kernels for them."""

import torch

from goldens import Case, normal


def pool_sequences(x, offsets):
    """The mean of each sequence's tokens. The sequences are packed, and `offsets` says where each starts."""
    starts = offsets.tolist()
    return torch.stack([x[start:stop].float().mean(0) for start, stop in zip(starts, starts[1:])]).to(x.dtype)


def grouped_matmul(x, weights, group_list):
    """Each expert's rows times its weights. `group_list` says where each expert's rows end."""
    parts = [x[start:stop] @ weight for start, stop, weight in zip([0, *group_list], group_list, weights)]
    return torch.cat(parts)


def store_in_cache(keys, cache, slots):
    """Writes each token's key into its slot of a paged cache. A slot of -1 is padding."""
    is_real = slots >= 0
    cache.view(-1, cache.shape[-1])[slots[is_real]] = keys[is_real]


CASES = [
    Case(
        "pool_sequences.float16",
        pool_sequences,
        [normal((24, 64), "float16"), torch.tensor([0, 8, 12, 24], dtype=torch.int32)],
        takes=["T D", {"shape": "B+1", "integers": [1, "T+1"], "sum": "T", "cumulative": True, "leading_zero": True}],
        dims={"D": [64, 128]},
    ),
    Case(
        "grouped_matmul.bfloat16",
        grouped_matmul,
        [normal((24, 32), "bfloat16"), normal((3, 32, 16), "bfloat16"), [8, 12, 24]],
        takes=["T K", "E K N", {"shape": "E", "sum": "T", "cumulative": True}],
        dims={"K": "16:513:16", "N": "16:513:16", "E": "1:129"},
    ),
    Case(
        "store_in_cache.float16",
        store_in_cache,
        [normal((4, 64), "float16"), normal((3, 16, 64), "float16"), torch.tensor([40, 3, 17, 18])],
        takes=["T D", "N S D", {"shape": "T", "integers": [0, "N*S"], "distinct": True, "padding": -1}],
        dims={"D": [64, 128], "S": [16, 128]},
    ),
]
