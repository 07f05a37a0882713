"""Calls with large weights get cheaper runs. Their budgets must be those that the ordinary runs give."""

import numpy as np
import pytest
import torch
from in_process import Recorded, tensor
from torch.nn import functional as F

from goldens.execution.budgets.monte_carlo import weight_products
from goldens.execution.tracing import remembered


def normal(shape, dtype, std=1):
    return tensor(shape, dtype, normal=[0, std])


def gated(x, gate, up, down, bias, linear=F.linear):
    return linear(F.silu(linear(x, gate)) * linear(x, up), down, bias)


def with_late_bias(x, gate, up, down, bias, linear=F.linear):
    return linear(linear(x, gate, bias).relu(), down).relu() + linear(x, up)


def tied(x, gate, up, down, bias, linear=F.linear):
    return linear(linear(x + gate[0], gate).tanh(), down, bias)  # `gate` is more than a factor


def in_float64(x, weight, bias=None):
    return F.linear(x.double(), weight.double(), None if bias is None else bias.double()).to(x.dtype)


def without_last_terms(x, weight, bias=None):
    return F.linear(x[:, :-4], weight[:, :-4], bias)


def budgets(recorded):
    records = map(recorded.golden.expected, recorded.golden.meta.tensors)
    return [record.error_bound(record.reference_at(slice(None)), slice(None), frozenset()).budget for record in records]


@pytest.mark.parametrize(
    ("function", "dtype", "grad"),
    [
        (gated, "bfloat16", [0, 3]),
        (gated, "float32", False),
        (with_late_bias, "float16", False),
        (tied, "bfloat16", False),
    ],
)
def test_budgets_are_those_of_the_ordinary_runs(monkeypatch, function, dtype, grad):
    arguments = normal([48, 64], dtype), *[normal([64, 64], dtype, 1 / 8)] * 3, normal([64], dtype)
    ordinary = Recorded(function, *arguments, grad=grad)
    for limit in ("_MIN_WEIGHT_ELEMENTS", "_MIN_WIDENED_TERMS"):
        monkeypatch.setattr(weight_products, limit, 64 * 64)
    monkeypatch.setattr(weight_products, "_BLOCK_ELEMENTS", 0)
    monkeypatch.setattr(weight_products, "_MIN_BLOCK_COLUMNS", 24)
    cheap = Recorded(function, *arguments, grad=grad)
    for before, after in zip(budgets(ordinary), budgets(cheap), strict=True):
        low, median, high = np.quantile(after / before, [0.05, 0.5, 0.95])
        assert 0.6 < low < 0.9 and 0.95 < median < 1.05 and 1.1 < high < 1.7  # two samples of the same errors
    assert cheap.passes(function) and cheap.passes(lambda *args: function(*args, linear=in_float64))
    assert not cheap.passes(lambda *args: function(*args, linear=without_last_terms))


def test_a_remembered_product_is_used_only_for_the_same_operands(monkeypatch):
    monkeypatch.setattr(remembered, "_MIN_WEIGHT_ELEMENTS", 0)
    monkeypatch.setattr(remembered, "_results", {})
    x, weight = torch.randn(16, 8), torch.randn(8, 8)
    expected = x @ weight, x @ weight.T, x @ (weight * 2)
    with remembered.remembering_products():
        (x @ weight).zero_()  # changing a result must not change what is remembered
        (x @ weight).zero_()
        again = x.clone() @ weight.clone()
        assert len(remembered._results) == 1
        found = again, x @ weight.T, x @ weight.mul_(2)
    assert all(map(torch.equal, found, expected))
