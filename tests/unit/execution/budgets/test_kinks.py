"""The half-precision error t must not vanish near the kink of relu, or after a sharp softmax."""

import numpy as np
import pytest
import torch
from in_process import Recorded, tensor


def normal(shape, dtype, std=1):
    return tensor(shape, dtype, normal=[0, std])


def bounds(recorded, index=0):
    record = recorded.golden.expected(recorded.golden.meta.tensors[index])
    reference, _, budget = record.error_bound(record.reference_at(slice(None)), slice(None), frozenset())
    return reference, budget


def in_float32(x, values):
    return (x.float().softmax(-1) @ values.float()).to(x.dtype)


def eager(x, values):
    return x.softmax(-1) @ values


@pytest.mark.parametrize("attention", [in_float32, eager])
def test_an_element_near_the_kink_keeps_the_budget_of_the_input_of_relu(attention):
    args = normal([1024, 16], "bfloat16", 3), normal([16, 128], "bfloat16")
    before, budget_before = bounds(Recorded(attention, *args))
    recorded = Recorded(lambda *args: attention(*args).relu(), *args)
    _, budget = bounds(recorded)
    is_near = np.abs(before) < budget_before / 4  # within two RMS errors, on either side
    assert is_near.sum() > 100 and (budget > budget_before / 4)[is_near].all()
    assert (budget < 1e-30)[before < -20 * budget_before].mean() > 0.999  # far from the kink, only zero passes
    assert recorded.passes(lambda *args: eager(*args).relu())
    assert not recorded.passes(lambda *args: eager(*args).clamp(min=1e-4))
    assert not recorded.passes(lambda *args: torch.threshold(eager(*args), 0.02, 0))


def test_a_product_with_a_sharp_softmax_may_round_either_way():
    def online(x, values, weight, scale=0.7):
        """Round the weights before they are normalised, as a fused kernel does."""
        scaled = x.float() * scale
        weights = (scaled - scaled.amax(-1, keepdim=True)).exp()
        return (((weights.half().float() @ values.float()) / weights.sum(-1, keepdim=True)).half() @ weight).relu()

    args = normal([2048, 16], "float16", 12), normal([16, 16], "float16"), normal([16, 128], "float16")
    recorded = Recorded(lambda x, values, weight: (eager(x * 0.7, values) @ weight).relu(), *args)
    assert recorded.passes(online)
    assert not recorded.passes(lambda *args: online(*args, scale=0.71))
    assert not recorded.passes(lambda *args: online(*args) * 1.01)
