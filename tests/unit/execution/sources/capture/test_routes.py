"""The ways in which a training script runs its work. Each is in a case, or is named in the account of coverage."""

import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from goldens.execution.base import internals
from goldens.execution.calling import calls
from goldens.execution.devices.cpu import Cpu
from goldens.execution.record.recorder import reference_of
from goldens.execution.sources.capture import coverage
from goldens.model.coverage import Work
from goldens.model.inputs import InputCache
from goldens.report.coverage import describe_coverage
from goldens.suites.calls import parse_case


class Net(nn.Module):
    """Two layers, around which `function(self, x)` is the module's own code."""

    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.mlp = function, nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.GELU())

    def forward(self, x):
        return self.function(self, x)

    def encode(self, x):
        return self.first(x).tanh()

    def start_again(self):
        with torch.no_grad():
            self.first.weight.mul_(2)


class OpNames(internals.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


def ops_of(*cases):
    """Run the cases as a replay does, and return the ATen ops that they call, with those of their gradients."""
    with OpNames() as seen:
        for fields in cases:
            call = parse_case("s", "c", fields).call
            placed = calls.place(call.tensors(), InputCache().build(call, call.tensors(), None), Cpu(0))
            calls.invoke(reference_of(call, None), call, placed)
    return seen.names


def step(function, x=None):
    """Return a script that runs one forward and backward pass of a `Net`."""
    return lambda: Net(function)(torch.randn(2, 4) if x is None else x).sum().backward()


def gaps(captured):
    """Return the functions that no case covers, apart from the final sum and autograd's own work."""
    rest = {name: reason for name, reason in captured.uncovered.items() if reason != coverage.BY_AUTOGRAD}
    return {name: reason for name, reason in rest.items() if not name.startswith("sum")}


class Snake(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x + x.sin()

    @staticmethod
    def backward(ctx, incoming):
        return incoming * (1 + ctx.saved_tensors[0].cos())


class SnakeWithSetup(Snake):
    @staticmethod
    def forward(x):
        return x + x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, incoming):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            torch.autograd.backward(ctx.function(x), incoming)
        return None, x.grad


def reentrant(function, x):
    return checkpoint(function, x, use_reentrant=True)


def non_reentrant(function, x):
    return checkpoint(function, x, use_reentrant=False)


@pytest.mark.parametrize(
    "run",
    [
        reentrant,
        non_reentrant,
        lambda function, x: reentrant(lambda y: non_reentrant(function, y), x),
        lambda function, x: non_reentrant(lambda y: reentrant(function, y), x),
        lambda function, x: checkpoint_sequential([function, torch.clone], 2, x, use_reentrant=True).view_as(x),
    ],
)
def test_a_checkpoint_gives_the_cases_of_the_plain_script(capture, run):
    def cases(run):
        torch.manual_seed(0)
        captured = capture("module", step(lambda self, x: run(lambda y: self.mlp(y).tanh(), self.first(x))))
        assert gaps(captured) == {}
        return captured.cases

    plain, checkpointed = cases(lambda function, x: function(x)), cases(run)
    assert {"gelu_backward", "tanh_backward"} <= ops_of(*checkpointed.values())
    assert plain.keys() == checkpointed.keys() and plain["mlp[call=0]"] == checkpointed["mlp[call=0]"]


def test_a_reentrant_checkpoint_with_no_input_that_needs_a_gradient_still_gives_none(capture):
    def script():
        with pytest.warns(UserWarning, match="None of the inputs"):
            assert not reentrant(nn.Linear(2, 2), torch.ones(2)).requires_grad

    assert "grad" not in capture("module", script).cases["Linear[call=0]"]


def test_a_checkpoint_of_the_scripts_own_making_gets_gradients_from_its_second_run(capture):
    captured = capture("module", step(lambda self, x: OwnCheckpoint.apply(lambda y: self.mlp(y).tanh(), self.first(x))))
    first, again = captured.cases["mlp.1[call=0]"], captured.cases["mlp.1[call=1]"]
    assert "gelu_backward" in ops_of(again) and again["module"]["began"] == first["module"]["began"]
    assert "tanh_backward" in ops_of(captured.cases["Net[call=0,backward=OwnCheckpoint]"])
    assert gaps(captured) == {}


@pytest.mark.parametrize("function", [Snake, SnakeWithSetup])
def test_a_custom_function_has_a_case_for_its_backward_and_its_neighbours_keep_their_gradients(capture, function):
    captured = capture("module", step(lambda self, x: function.apply(self.first(x).tanh()).sigmoid()))
    backward = captured.cases[f"Net[call=0,backward={function.__name__}]"]
    assert "cos" in ops_of(backward) and "backward" in backward["tags"]
    assert {"sin", "tanh_backward", "sigmoid_backward"} <= ops_of(captured.cases["Net[call=0,between]"])
    assert "grad" not in captured.cases["Net[call=0]"] and gaps(captured) == {}


def test_a_custom_function_outside_any_module_is_part_of_the_loss(capture):
    captured = capture("module", lambda: Snake.apply(torch.randn(3, requires_grad=True)).sum().backward())
    assert {"sin", "cos"} <= ops_of(*captured.cases.values())


def test_a_model_with_integer_inputs_has_the_gradients_of_its_own_code(capture):
    def script():
        net = Net(lambda self, tokens: self.table(tokens).tanh())
        net.table = nn.Embedding(5, 4)
        net(torch.tensor([1, 3])).sum().backward()

    captured = capture("module", script)
    assert "tanh_backward" in ops_of(captured.cases["Net[call=0,between]"]) and gaps(captured) == {}


def test_a_direct_forward_is_the_same_case_as_a_call(capture):
    def case(call):
        torch.manual_seed(0)
        captured = capture(
            "module", lambda: call(Net(Net.encode))(torch.randn(2, 4, requires_grad=True)).sum().backward()
        )
        assert gaps(captured) == {}
        return captured.cases["Net[call=0]"]

    assert case(lambda net: net.forward) == case(lambda net: net)


def test_each_call_of_another_method_is_a_case_of_its_own_code(capture, lines_of):
    def script():
        net = Net(None)
        with torch.inference_mode():
            for rows in (1, 2):
                net.encode(torch.randn(rows, 4)).numpy()

    cases = capture("module", script).cases
    assert [lines_of(cases[f"Net[call={number},method=encode]"]) for number in (0, 1)] == [
        ["torch.Tensor.tanh(float32[1, 4])"],
        ["torch.Tensor.tanh(float32[2, 4])"],
    ]


def test_a_method_that_sets_weights_is_no_case_and_does_not_name_the_model(capture):
    def script():
        (net := Net(Net.encode)).start_again()
        with torch.no_grad():
            nn.Sequential(net)(torch.randn(4))

    assert set(capture("module", script).cases) == {"0.first[call=0]", "0[call=0]", "Sequential[call=0]"}


def test_a_loss_is_a_case_and_an_optimizer_is_named(capture):
    def script():
        layer = nn.Linear(4, 3)
        F.cross_entropy(layer(torch.randn(2, 4)), torch.tensor([0, 2])).backward()
        torch.optim.SGD(layer.parameters(), lr=0.1).step()

    captured = capture("module", script)
    assert "nll_loss_backward" in ops_of(captured.cases["script[call=0,outside]"]) and captured.uncovered == {}
    assert [work for work in captured.work if work.phase == "optimizer"] == [
        Work("optimizer", "add_", "SGD", (), coverage.IN_OPTIMIZER, 2)
    ]


@pytest.mark.parametrize("level", ["module", "op"])
@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("scaled_dot_product_attention", lambda x: F.scaled_dot_product_attention(x, x * 2, x * 3, dropout_p=0.5)),
        ("scaled_dot_product_attention", lambda x: F.scaled_dot_product_attention(x, x * 2, x * 3, None, 0.5)),
        ("multi_head_attention_forward", lambda x: nn.MultiheadAttention(4, 2, 0.5)(x, x * 2, x * 3)[0]),
    ],
)
def test_attention_with_dropout_is_a_case_without_it_and_the_script_keeps_its_dropout(capture, level, op, function):
    losses = []

    def script():
        torch.manual_seed(0)
        losses.append(Net(lambda self, x: function(self.first(x)))(torch.randn(3, 4)).sum())
        losses[-1].backward()

    script()
    (case,) = [case for name, case in capture(level, script).cases.items() if op in name]
    ops = ops_of(case)
    assert "_softmax_backward_data" in ops and not [name for name in ops if "bernoulli" in name or "dropout" in name]
    assert losses[0] == losses[1]


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_only_the_random_call_of_a_modules_own_code_is_left_out(capture, generator):
    captured = capture("module", step(lambda self, x: self.first(x).tanh() * torch.randn(4, generator=generator)))
    assert "tanh_backward" in ops_of(captured.cases["Net[call=0,between]"]) and gaps(captured) == {"randn": "random"}


def test_hooks_lose_no_gradient_and_a_backward_hook_is_named(capture):
    def script():
        net, seen = Net(lambda self, x: self.mlp(self.first(x))), []
        net.mlp[1].register_full_backward_hook(lambda module, incoming, outgoing: (incoming[0].clamp(-1, 1),))
        net.mlp.register_forward_hook(lambda module, args, result: seen.append(result.detach().std()))
        net.first.register_forward_hook(lambda module, args, result: seen.append(result.tolist()))
        net(torch.randn(2, 4)).sum().backward()

    captured = capture("module", script)
    assert "gelu_backward" in ops_of(captured.cases["mlp.1[call=0]"]) and "std" in ops_of(captured.cases["mlp[call=0]"])
    assert "grad" in captured.cases["first[call=0,between]"] and gaps(captured) == {"clamp": coverage.IN_HOOK}


def test_a_result_that_is_a_view_and_is_then_written_keeps_its_gradient(capture):
    def script():
        nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))(torch.randn(2, 3, 4)).sum().backward()

    assert capture("module", script).cases["0[call=0]"]["grad"] == [1, 2]


def test_earlier_calls_without_a_backward_pass_do_not_cost_the_gradients(capture):
    def script():
        layer, x = nn.Tanh(), torch.ones(3, requires_grad=True)
        with torch.no_grad():
            for size in range(4, 9):
                layer(torch.randn(size))
        layer(x)
        for _ in range(2):
            layer(x).sum().backward()

    captured = capture("module", script)
    assert "tanh_backward" in ops_of(captured.cases["Tanh[call=5]"]) and "tanh backward" not in captured.uncovered


def test_autograd_grad_gives_gradients_and_those_of_a_second_order_are_named(capture):
    def script():
        x = torch.randn(3, requires_grad=True)
        (slope,) = torch.autograd.grad(nn.Tanh()(x).sum(), x, create_graph=True)
        slope.sum().backward()

    captured = capture("module", script)
    assert "tanh_backward" in ops_of(captured.cases["Tanh[call=0]"]) and gaps(captured)["mul"] == coverage.NO_GRADIENT


def test_a_backward_pass_inside_a_module_is_part_of_its_case(capture):
    def penalty(self, x):
        return torch.autograd.grad(self.mlp(x).sum(), x, create_graph=True)[0].square()

    captured = capture("module", step(penalty, torch.randn(2, 4, requires_grad=True)))
    assert "gelu_backward" in ops_of(captured.cases["Net[call=0]"]) and gaps(captured) == {}


def test_a_forward_pass_in_another_thread_gets_its_gradients(capture):
    def script():
        results = []
        thread = threading.Thread(target=lambda: results.append(Net(None).encode(torch.randn(4))))
        thread.start()
        thread.join()
        results[0].sum().backward()

    captured = capture("module", script)
    assert "tanh_backward" in ops_of(captured.cases["Net[call=0,method=encode]"]) and gaps(captured) == {}


def test_an_op_that_the_script_registers_is_named_and_the_calls_around_it_are_kept(capture):
    def script():
        with torch.library._scoped_library("goldens_routes", "DEF") as library:
            library.define("twice(Tensor x) -> Tensor")
            library.impl("twice", lambda x: x * 2, "CPU")
            Net(lambda self, x: torch.ops.goldens_routes.twice.default(x.exp()).neg())(torch.randn(3))

    captured = capture("module", script)
    assert {"exp", "neg"} <= ops_of(captured.cases["Net[call=0,between]"])
    assert gaps(captured) == {"twice": "an extension's op"}


def test_torchscript_and_vmap_inside_a_module_are_recorded_as_aten_ops(capture):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scripted = torch.jit.CompilationUnit("def f(x):\n    return x.tanh()\n").f
    captured = capture("module", step(lambda self, x: torch.vmap(torch.sigmoid)(scripted(self.first(x)))))
    assert {"tanh_backward", "sigmoid_backward"} <= ops_of(*captured.cases.values()) and gaps(captured) == {}


def test_a_lazy_module_is_a_case_without_the_making_of_its_weights(capture):
    captured = capture("module", lambda: nn.LazyLinear(3)(torch.randn(2, 4)).sum().backward())
    assert {"addmm", "mm"} <= ops_of(*captured.cases.values()) and "linear backward" not in captured.uncovered


def test_printing_a_tensor_adds_nothing_to_a_case(capture, lines_of):
    def forward(self, x):
        print(hidden := x.exp())
        return hidden.neg_()

    assert lines_of(capture("module", lambda: Net(forward)(torch.randn(3))).cases["Net[call=0]"]) == [
        "r0 = torch.Tensor.exp(a0)",
        "r1 = torch.Tensor.neg_(r0)",
        "return r0",
    ]


def test_hooks_for_saved_tensors_see_only_the_scripts_tensors(capture):
    counts = []

    def script():
        packed = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(x) or x, lambda x: x):
            step(Net.encode)()
        counts.append(len(packed))

    script()
    capture("module", script)
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("level", ["module", "op"])
def test_work_that_the_options_keep_out_is_named(capture, level):
    def script():
        for size in (1, 2, 3):
            nn.Sequential(tanh, exp)(torch.full((size,), 0.5))

    tanh, exp = nn.Tanh(), Net(lambda self, x: x.exp())
    uncovered = capture(level, script, ops=["exp"], limit=1).uncovered
    assert (uncovered["exp"], uncovered["tanh"]) == (coverage.NOT_KEPT, coverage.NOT_SELECTED)


def test_the_account_counts_a_case_only_if_the_suite_has_it():
    work = [
        Work("forward", "linear", "fc", ("gone", "kept"), "unused", 297),
        Work("forward", "dropout", "drop1", (), "random", 1),
        Work("backward", "dropout backward", "drop2", ("gone",), "random", 2),
    ]
    assert describe_coverage(work, {"kept"}).splitlines() == [
        "the cases cover 297 of the script's 300 op calls (99%): forward 297 of 298, backward 0 of 2",
        "  not covered, random:",
        "    dropout backward (2), dropout (1); in drop1 and 1 more",
    ]
