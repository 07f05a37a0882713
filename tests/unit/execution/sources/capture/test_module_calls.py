import base64

import pytest
import torch
import torch.nn.functional as F


class Net(torch.nn.Module):
    """A module whose code is `function(self, *args)`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args):
        return self.function(self, *args)


def values_of(tensor_fields):
    return torch.frombuffer(bytearray(base64.b64decode(tensor_fields["data"])), dtype=torch.float32).tolist()


@pytest.fixture
def whole(capture):
    """A function that captures one call of a module without children, and returns its case."""
    return lambda function, *args: capture("module", lambda: Net(function)(*args)).cases["Net[call=0]"]


def test_a_program_refers_to_arguments_and_to_parts_of_results(whole, lines_of):
    def gate(self, x, y):
        left, right = x.chunk(2, dim=-1)
        return left * right.sigmoid() + y, left

    case = whole(gate, torch.randn(2, 4), torch.randn(2))
    assert lines_of(case) == [
        "r0 = torch.Tensor.chunk(a0, 2, dim=-1)",
        "r1 = torch.Tensor.sigmoid(r0[1])",
        "r2 = torch.Tensor.mul(r0[0], r1)",
        "r3 = torch.Tensor.add(r2, a1)",
        "return [r3, r0[0]]",
    ]
    assert case["program"][1] == {"op": "torch.Tensor.sigmoid", "args": [{"result": [0, 1]}]}
    assert [tensor["shape"] for tensor in case["args"]] == [[2, 4], [2]]


def test_a_module_with_one_call_is_a_plain_case(capture, lines_of):
    def script():
        torch.nn.Linear(3, 2)(torch.randn(1, 3)).sum().backward()

    case = capture("module", script).cases["Linear[call=0]"]
    assert lines_of(case) == ["torch.nn.functional.linear(float32[1, 3], float32[2, 3], float32[2])"]
    assert (case["grad"], case["tags"]) == ([1, 2], ["forward", "Linear", "backward", "skip-if-blind"])


@pytest.mark.parametrize(
    ("function", "program"),
    [
        (lambda self, x: x * x, ["r0 = torch.Tensor.mul(a0, a0)", "return r0"]),
        (lambda self, x: torch.cat([x]), ["r0 = torch.cat([a0])", "return r0"]),
        (lambda self, x: x.sort()[0], ["r0 = torch.Tensor.sort(a0)", "return r0[0]"]),
    ],
)
def test_one_call_needs_a_program_for_a_repeated_or_nested_tensor_or_a_part_of_its_result(
    whole, lines_of, function, program
):
    assert lines_of(whole(function, torch.randn(3))) == program


def test_an_argument_that_no_call_uses_is_dropped(whole, lines_of):
    case = whole(lambda self, x, y: (x.float(), y.exp().neg())[1], torch.randn(2), torch.randn(3))
    assert lines_of(case) == ["r0 = torch.Tensor.exp(a0)", "r1 = torch.Tensor.neg(r0)", "return r1"]
    assert [tensor["shape"] for tensor in case["args"]] == [[3]]


def test_an_argument_keeps_the_values_that_it_had_before_a_write(whole, lines_of):
    case = whole(lambda self, x: x.add_(1).exp(), torch.tensor([1.0, 2.0]))
    assert lines_of(case) == ["r0 = torch.Tensor.add_(a0, 1)", "r1 = torch.Tensor.exp(a0)", "return [r1, a0]"]
    assert values_of(case["args"][0]) == [1, 2]


def test_contiguous_is_kept_for_a_result_but_not_for_an_argument(whole, lines_of):
    case = whole(lambda self, x: x.contiguous().exp().contiguous(), torch.randn(3))
    assert lines_of(case) == ["r0 = torch.Tensor.exp(a0)", "r1 = torch.Tensor.contiguous(r0)", "return r1"]


def test_a_factory_makes_its_tensor_on_the_target_device(whole, lines_of):
    case = whole(lambda self, x: x + torch.ones(3), torch.randn(3))
    assert lines_of(case) == ["r0 = torch.ones(3, device=target)", "r1 = torch.Tensor.add(a0, r0)", "return r1"]


def test_no_grad_becomes_detach_only_in_a_case_with_gradients(capture, lines_of):
    def forward(self, x, index):
        hidden = x.exp()
        with torch.no_grad():
            scale = hidden[index]
        return hidden * scale

    def script():
        net, x, index = Net(forward), torch.randn(2, requires_grad=True), torch.tensor([1, 0])
        net(x, index)
        net(x * 2, index).sum().backward()

    cases = capture("module", script).cases
    without, with_gradients = cases["Net[call=0]"], cases["Net[call=1]"]
    assert (without.get("grad"), with_gradients["grad"]) == (None, [0])
    assert lines_of(without) == [
        "r0 = torch.Tensor.exp(a0)",
        "r1 = torch.Tensor.__getitem__(r0, a1)",
        "r2 = torch.Tensor.mul(r0, r1)",
        "return r2",
    ]
    assert lines_of(with_gradients) == [
        "r0 = torch.Tensor.exp(a0)",
        "r1 = torch.Tensor.detach(r0)",
        "r2 = torch.Tensor.__getitem__(r1, a1)",
        "r3 = torch.Tensor.mul(r0, r2)",
        "return r3",
    ]


def test_a_written_argument_with_a_gradient_is_cloned(capture, lines_of):
    def script():
        torch.nn.ReLU(inplace=True)(torch.randn(3, requires_grad=True) * 2).sum().backward()

    assert lines_of(capture("module", script).cases["ReLU[call=0]"]) == [
        "r0 = torch.clone(a0)",
        "r1 = torch.nn.functional.relu(r0, inplace=True)",
        "return r0",
    ]


def test_autocast_becomes_casts_after_any_detach(capture, lines_of):
    def forward(self, x):
        hidden = x.exp()
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            product = torch.mm(x, hidden)
        return hidden * product

    def script():
        Net(forward)(torch.randn(2, 2, requires_grad=True)).sum().backward()

    assert lines_of(capture("module", script).cases["Net[call=0]"]) == [
        "r0 = torch.Tensor.exp(a0)",
        "r1 = torch.Tensor.detach(a0)",
        "r2 = torch.Tensor.to(r1, bfloat16)",
        "r3 = torch.Tensor.detach(r0)",
        "r4 = torch.Tensor.to(r3, bfloat16)",
        "r5 = torch.mm(r2, r4)",
        "r6 = torch.Tensor.mul(r0, r5)",
        "return r6",
    ]


def test_autocast_casts_a_float32_weight_beside_a_half_precision_input(capture, lines_of):
    def forward(self, x, weight, bias):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.conv_tbc(x, weight, bias).neg()

    def script():
        Net(forward)(torch.randn(2, 2, 2).bfloat16(), torch.randn(2, 2, 2), torch.randn(2))

    assert lines_of(capture("module", script).cases["Net[call=0]"])[:4] == [
        "r0 = torch.Tensor.to(a0, bfloat16)",
        "r1 = torch.Tensor.to(a1, bfloat16)",
        "r2 = torch.Tensor.to(a2, bfloat16)",
        "r3 = torch.conv_tbc(r0, r1, r2)",
    ]


def test_a_number_that_python_reads_is_returned_and_becomes_a_constant(whole, lines_of):
    case = whole(lambda self, x: x * x.max().item(), torch.tensor([1.0, 3.0]))
    assert lines_of(case) == ["r0 = torch.Tensor.max(a0)", "r1 = torch.Tensor.mul(a0, 3.0)", "return [r0, r1]"]


def test_children_and_fused_calls_are_cases_of_their_own(capture, lines_of):
    def script():
        Net(lambda self, x: F.layer_norm(self.child(x), [3]).neg(), child=torch.nn.Tanh())(torch.randn(3))

    cases = capture("module", script).cases
    assert list(cases) == ["child[call=0]", "Net[call=0,op=layer_norm]", "Net[call=0]"]
    assert [case["module"].get("extent") for case in cases.values()] == [None, "call", None]
    assert lines_of(cases["Net[call=0]"]) == [
        "r0 = torch.tanh(a0)",
        "r1 = torch.nn.functional.layer_norm(r0, [3], weight=None, bias=None, eps=1e-05)",
        "r2 = torch.Tensor.neg(r1)",
        "return r2",
    ]


def test_a_random_child_leaves_only_the_calls_around_it(capture, lines_of):
    def script():
        Net(lambda self, x: self.child(x.exp()).neg(), child=torch.nn.Dropout())(torch.randn(3))

    cases, left_out = capture("module", script)
    assert left_out == [("child", "random"), ("Net", "random")]
    assert {name: lines_of(case) for name, case in cases.items()} == {
        "Net[call=0,between]": ["r0 = torch.Tensor.exp(a0)", "r1 = torch.Tensor.neg(a1)", "return [r0, r1]"]
    }


def test_a_tensor_that_a_child_writes_is_a_new_argument_of_the_calls_around_it(capture, lines_of):
    def forward(self, x):
        hidden = x.exp()
        self.child(hidden)
        return hidden.neg()

    def script():
        Net(forward, child=torch.nn.Dropout(inplace=True))(torch.randn(3))

    case = capture("module", script).cases["Net[call=0,between]"]
    assert lines_of(case) == ["r0 = torch.Tensor.exp(a0)", "r1 = torch.Tensor.neg(a1)", "return [r0, r1]"]


def test_a_module_that_computes_with_numpy_keeps_only_the_calls_around_that(capture, lines_of):
    def script():
        Net(lambda self, x: torch.from_numpy(x.exp().numpy() * 2).neg())(torch.randn(3))

    cases, left_out = capture("module", script)
    assert left_out == [("Net", "leaves torch")]
    assert {name: lines_of(case) for name, case in cases.items()} == {
        "Net[call=0,between]": ["r0 = torch.Tensor.exp(a0)", "r1 = torch.Tensor.neg(a1)", "return [r0, r1]"]
    }


def test_single_calls_with_other_constants_are_other_cases(capture):
    def script():
        net, x = Net(lambda self, x, dim: x.softmax(dim)), torch.ones(2, 2)
        for dim in (0, 0, 1):
            net(x, dim)

    assert list(capture("module", script).cases) == ["Net[call=0]", "Net[call=2]"]


def test_a_tensor_that_is_first_used_without_gradients_still_gets_its_gradient(capture):
    class Scaled(torch.nn.Module):
        def forward(self, x):
            with torch.no_grad():
                peak = x.abs().amax()
            return x / peak

    x = torch.randn(4, requires_grad=True)
    (case,) = capture("module", lambda: Scaled()(x).sum().backward()).cases.values()
    assert case["grad"] == [0]
