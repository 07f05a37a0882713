import math

import pytest
import torch
from torch import nn

from goldens.execution.sources.capture import like_blocks


class Block(nn.Module):
    """Its `gain` shows only inside it: neither its children nor its result see how large the tanh's input is."""

    def __init__(self, gain=1.0, function=torch.tanh):
        super().__init__()
        self.gain, self.function, self.linear = gain, function, nn.Linear(8, 8)
        nn.init.eye_(self.linear.weight), nn.init.zeros_(self.linear.bias)

    def forward(self, x):
        return x + 0 * self.function(self.linear(x) * self.gain)


def stack_of(count, **gains):
    return nn.Sequential(*(Block(gains.get(f"b{index}", 1.0)) for index in range(count)))


X = torch.linspace(-1, 1, 64).view(8, 8)


@pytest.fixture
def kept(capture, monkeypatch):
    """A function that captures a script with every stack counted as large, and returns the blocks that have cases."""
    monkeypatch.setattr(like_blocks, "_MIN_STACK_BYTES", 0)

    def run(script, **options):
        run.captured = capture("module", script, **options)
        names = (name.partition("[")[0] for name in run.captured.cases)
        return sorted({int(name.split(".")[0]) for name in names if name[0].isdigit()})

    return run


def test_a_small_model_keeps_every_block(capture):
    captured = capture("module", lambda: stack_of(6)(X))
    assert {f"{index}[call=0]" for index in range(6)} <= captured.cases.keys() and not captured.left_out


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ({}, [0, 13]),
        ({"b3": 1.2, "b9": 1.5}, [0, 9, 13]),  # the furthest, even by a little
        ({"b2": 50, "b3": 40, "b11": 5}, [0, 2, 13]),  # one block stands for those that go less far
        ({"b2": 3, "b13": 4}, [0, 13]),
        ({"b4": 1e-3, "b8": 30, "b10": math.nan}, [0, 4, 8, 10, 13]),  # each goes furthest in another way
    ],
)
def test_the_first_the_last_and_the_furthest_blocks_are_kept_and_the_rest_are_named(kept, gains, expected):
    assert kept(lambda: stack_of(14, **gains)(X)) == expected
    assert kept.captured.left_out == [
        (str(index), "like blocks of Sequential") for index in range(14) if index not in expected
    ]


def test_a_block_that_makes_other_calls_is_kept(kept):
    def script():
        model = stack_of(7, b1=9)
        model[4].function = torch.sin
        model(X)

    assert kept(script) == [0, 1, 4, 6]


def test_a_block_is_kept_if_its_values_go_far_only_in_a_later_pass(kept):
    def script():
        model = stack_of(7)
        model(X)
        model[2].gain, model[4].gain = 1.5, 100
        model(X)

    assert kept(script) == [0, 4, 6] and "4[call=1]" in kept.captured.cases


@pytest.mark.parametrize("count", [7, 5])
def test_blocks_that_waited_get_gradients_though_the_script_calls_them_itself(kept, count):
    def script():
        model, x = stack_of(7, b2=9), X
        for block in list(model)[:count]:
            x = block(x)
        x.sum().backward()

    assert kept(script) == [0, 2, count - 1]
    assert all("backward" in fields["tags"] for name, fields in kept.captured.cases.items() if "linear" in name)


def test_a_pass_that_an_exception_ends_keeps_the_block_that_it_reached(kept):
    def script():
        model = stack_of(7)
        model[4].function = None
        with pytest.raises(TypeError):
            model(X)

    assert kept(script) == [0, 4]


def test_a_stack_inside_a_block_is_thinned_too(kept):
    assert kept(lambda: nn.Sequential(stack_of(4), stack_of(4), stack_of(4, b1=9), stack_of(4))(X)) == [0, 2, 3]
    assert [name for name, _ in kept.captured.left_out] == ["1", "0.1", "0.2", "2.2", "3.1", "3.2"]


def test_module_patterns_keep_every_block_that_they_select(kept):
    assert kept(lambda: stack_of(6)(X), modules=["*"]) == list(range(6))
