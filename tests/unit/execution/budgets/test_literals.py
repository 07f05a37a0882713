"""A literal may be rounded to its tensor's dtype, or be kept as a compiler keeps it. No other value passes."""

import pytest
import torch
from in_process import Recorded, tensor
from torch.nn import functional as F

X, HALF = tensor([16, 32], normal=[0, 1]), tensor([16, 32], "float16", normal=[0, 1])


def rounded(number, dtype=torch.float16):
    return torch.tensor(number, dtype=dtype).item()


def full(like, number):
    return torch.full(like.shape, number, dtype=like.dtype)


@pytest.mark.parametrize(
    ("function", "number"),
    [
        (lambda x, half, number: full(half, number) * x, 0.1),
        (lambda x, half, number: full(half, number) * x, 2049),
        (lambda x, half, number: full(half, number).float(), 0.1),
        (lambda x, half, number: x @ full(half, number).float().T, 0.1),
        (lambda x, half, number: half.masked_fill(x > 0, number) * x, 0.3),
        (lambda x, half, number: torch.where(x > 0, number, half) + x, 0.3),
        (lambda x, half, number: half.clamp(max=number) * x, 0.1),
        (lambda x, half, number: F.pad(half[:, 1:], (1, 0), value=number) * x, 0.1),
    ],
)
def test_a_half_precision_literal_passes_rounded_or_not_and_fails_in_between(function, number):
    recorded = Recorded(lambda x, half: function(x, half, number), X, HALF)
    assert recorded.passes(lambda x, half: function(x, half, number))
    assert recorded.passes(lambda x, half: function(x, half.float(), number))
    for wrong in ((number + rounded(number)) / 2, 2 * number - rounded(number), 2 * rounded(number) - number):
        assert not recorded.passes(lambda x, half, wrong=wrong: function(x, half.float(), wrong))


def test_each_of_two_literals_may_be_rounded_or_not():
    recorded = Recorded(lambda x, half: full(half, 0.1) * x + full(half, 0.3) * x.square(), X, HALF)
    for first in (0.1, rounded(0.1)):
        assert recorded.passes(lambda x, half, first=first: first * x + 0.3 * x.square())
        assert recorded.passes(lambda x, half, first=first: first * x + rounded(0.3) * x.square())
    assert not recorded.passes(lambda x, half: 0.1001 * x + 0.3 * x.square())


def test_a_float32_literal_may_be_kept_in_float64():
    recorded = Recorded(lambda x: full(x, 0.1) * x.double(), X)
    assert recorded.passes(lambda x: 0.1 * x.double())
    assert recorded.passes(lambda x: rounded(0.1, torch.float32) * x.double())
    assert not recorded.passes(lambda x: 0.1000000005 * x.double())


def test_an_unrounded_literal_in_a_half_precision_product_is_no_systematic_error():
    recorded = Recorded(lambda half: full(half, 0.1) * half, tensor([64, 64], "float16", normal=[0, 1]))
    assert recorded.passes(lambda half: (0.1 * half.float()).half())
    assert not recorded.passes(lambda half: (0.1002 * half.float()).half())


def test_an_op_alone_must_round_its_literal():
    recorded = Recorded(lambda half: half.masked_fill(half > 0, 0.1).T.contiguous(), HALF)
    assert recorded.golden.expected(recorded.golden.meta.tensors[0]).low is None
