"""A kernel that keeps an earlier call's values fails, and a correct one passes whatever it does with other values."""

import itertools

import numpy as np
import pytest
import torch
from in_process import attempted, case_of, judged, tensor

from goldens.execution.replay.other_values import other_inputs
from goldens.model.inputs import Input
from goldens.model.results import Repeats

CASES = {
    "neg": (case_of("torch.neg", tensor([64])), torch.neg),
    "sum of all": (case_of("torch.sum", tensor([64], "bfloat16")), torch.sum),
    "argsort": (case_of("torch.argsort", tensor([64])), torch.argsort),
    "zeros": (case_of("torch.exp", tensor([8], constant=0)), torch.exp),
    "integers": (case_of("torch.sum", tensor([64], "int32", integers=[0, 99])), torch.sum),
    "bools": (case_of("torch.sum", tensor([63], "bool", integers=[0, 2])), torch.sum),
}
NEG = CASES["neg"][0]


def capturing(function, on_call=1, copies=()):
    """Return a kernel that keeps using the inputs of call number ``on_call``, except at the positions in ``copies``."""
    calls, kept = itertools.count(1), {}

    def kernel(*args):
        if next(calls) >= on_call:
            args = [
                arg if position in copies else kept.setdefault(position, arg.clone())
                for position, arg in enumerate(args)
            ]
        return function(*args)

    return kernel


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_that_keeps_its_first_input_fails(name):
    case, function = CASES[name]
    correct = attempted(case, capturing(function, copies=[0]))
    assert (correct.result.status, correct.rerun_order, correct.result.notes) == ("pass", None, [])
    assert judged(case, capturing(function)).status == "fail"


def test_the_failure_says_that_the_result_is_an_old_one():
    assert "earlier call with other values" in judged(NEG, capturing(torch.neg)).notes[-1]
    assert judged(NEG, torch.zeros_like).notes == judged(NEG, torch.abs).notes == []
    assert judged(NEG, lambda x: torch.full_like(x, torch.nan)).notes == []


@pytest.mark.parametrize("fresh", [0, 1])
def test_keeping_one_input_of_two_fails(fresh):
    case = case_of("torch.take", tensor([64]), {"values": [7, 2, 9], "dtype": "int64"})
    assert judged(case, capturing(torch.take, copies=[fresh])).status == "fail"


def test_keeping_the_indices_of_a_batch_of_one_fails():
    case = case_of("F.embedding", {"values": [[7, 2, 9]], "dtype": "int64"}, tensor([16, 4]))
    assert judged(case, capturing(torch.nn.functional.embedding, copies=[0, 1])).status == "pass"
    assert judged(case, capturing(torch.nn.functional.embedding, copies=[1])).status == "fail"


def test_a_backward_that_keeps_its_first_incoming_gradient_fails():
    kept = {}

    class Neg(torch.autograd.Function):
        forward = staticmethod(lambda context, x: -x)
        backward = staticmethod(lambda context, incoming: -kept.setdefault(0, incoming.clone()))

    (failure,) = judged(case_of("torch.neg", tensor([8]), grad=True), Neg.apply).failures
    assert failure.tensor == "grad(args[0])"


def wrong_on_call(number):
    calls = itertools.count(1)
    return lambda x: -x * (1 + (next(calls) == number))


@pytest.mark.parametrize(
    ("make", "calls"),
    [
        (lambda: wrong_on_call(1), 1),
        (lambda: wrong_on_call(3), 1),
        (lambda: capturing(torch.neg, on_call=2), 1),
        (lambda: capturing(torch.neg, on_call=4), 3),
    ],
)
def test_a_fault_that_only_the_other_values_meet_fails_in_the_second_order(make, calls):
    first = attempted(NEG, make(), repeats=Repeats(calls))
    assert (first.result.status, first.rerun_order) == ("pass", "own_first")
    assert judged(NEG, make(), repeats=Repeats(calls), order="own_first").status == "fail"


def test_other_last_bits_need_no_second_order():
    calls = itertools.count()
    case = case_of("torch.sum", tensor([4, 33]), 1)
    attempt = attempted(case, lambda x, dim: x.sum(dim) * (1 + 2**-23 * (next(calls) == 0)))
    assert (attempt.result.status, attempt.rerun_order) == ("pass", None)


def test_a_kernel_that_refuses_the_other_values_passes_with_a_note():
    def kernel(x):
        assert x.min() >= 1
        return -x

    result = judged(NEG, kernel)
    assert result.status == "pass" and "did not take other values" in result.notes[0]


def test_other_values_stay_valid():
    given = {
        "matrix": np.array([[4.0, 1.0], [1.0, 0.5]]),
        "offsets": np.array([0, 3, 9]),
        "table": np.array([[7, 2, -1], [5, -1, -1]]),
        "length": np.array([19]),
    }
    other = {
        name: changed.values
        for name, changed in other_inputs({position: Input(values, "") for position, values in given.items()}).items()
    }
    assert np.linalg.eigvalsh(other["matrix"]).min() > 0 and (other["matrix"] == other["matrix"].T).all()
    assert other["offsets"].tolist() == [0, 3, 9] and other["length"].tolist() == [10]
    assert other["table"].tolist() == [[5, -1, -1], [7, 2, -1]]
