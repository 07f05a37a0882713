"""The cases that adopt writes from its tape: plain calls, compiled functions, and custom ops with their references."""

import pytest
import torch
from in_process import judged

from goldens.execution.base import internals
from goldens.execution.calling import programs
from goldens.execution.calling.calls import OpUnderTest
from goldens.execution.sources.adopt import plain_call
from goldens.execution.sources.adopt.placeholder import Placeholder
from goldens.execution.sources.adopt.placement import mark_on_device
from goldens.execution.sources.adopt.reference_matches import Comparison, Tolerance
from goldens.execution.sources.adopt.watcher import Watcher
from goldens.suites.calls import parse_case

CUSTOM = "torch_npu.npu_mine"
EXTENSION, FUNCTION = "torch.ops._C_inputs.gate", "plugin.gate"
FINAL_CAST = "copy=True, memory_format=contiguous_format"


@pytest.fixture
def watcher(isolated):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Placeholder, "on_call", None, raising=False)
        # Only used to ask about autocast. A device named "npu" could not be unregistered after the test.
        patch.setattr(plain_call, "NPU", "cpu")
        yield Watcher()


def npu(tensor):
    """Return a copy of the tensor that adopt takes to be on the NPU."""
    with internals.function_modes_disabled():
        copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        mark_on_device(copy)
    return copy


def assert_equal(watcher, found, expected, checks_dtype=True):
    watcher.compare((found, expected, Comparison(lambda dtype: Tolerance(0.5, 0.25), checks_dtype)))


def outcome(watcher):
    """Return the fields of the test's cases, and the kind of reason for each call that was left out."""
    log = watcher.end()
    return [candidate.fields for candidate in log.select_candidates()], [item.kind for item in log.left_out]


def only_case(watcher):
    (case,), left_out = outcome(watcher)
    assert left_out == []
    return case


def test_a_call_on_the_npu_is_a_case_and_a_view_or_a_call_on_the_host_is_not(watcher, lines_of):
    x = torch.randn(2, 3)
    with watcher:
        x.exp()
        torch.sum(npu(x).view(6), dim=0).cpu()
    assert lines_of(only_case(watcher)) == ["torch.sum(float32[6], dim=0)"]


def test_a_random_draw_becomes_a_recipe(watcher):
    with watcher:
        npu(torch.rand(8) * 2).neg()
    assert only_case(watcher)["args"] == [{"shape": [8], "dtype": "float32", "uniform": [0, 2]}]


def test_a_compiled_function_is_one_program(watcher, lines_of):
    bias = npu(torch.randn(2))

    def gate(x):
        left, right = x.chunk(2, dim=-1)
        return (left * right + bias).half(), right

    x = npu(torch.randn(3, 4))
    with watcher:
        watcher.call_compiled(gate, x)
    case = only_case(watcher)
    assert lines_of(case) == [
        "r0 = torch.Tensor.chunk(a0, 2, dim=-1)",
        "r1 = torch.Tensor.mul(r0[0], r0[1])",
        "r2 = torch.Tensor.add(r1, a1)",
        "r3 = torch.Tensor.half(r2)",
        "return [r3, r0[1]]",
    ]
    assert [tensor["shape"] for tensor in case["args"]] == [[3, 4], [2]]


@pytest.mark.parametrize(
    ("function", "lines"),
    [
        (lambda x: x.sort(0), ["torch.Tensor.sort(float32[3], 0)"]),
        (lambda x: x.sort(0)[1], ["r0 = torch.Tensor.sort(a0, 0)", "return r0[1]"]),
        (lambda x: x.add_(1), ["r0 = torch.Tensor.add_(a0, 1)", "return a0"]),
        (lambda x: x.__setitem__(slice(1), 0), ["r0 = torch.Tensor.__setitem__(a0, :1:, 0)", "return None"]),
    ],
)
def test_one_compiled_call_is_a_plain_case_if_the_function_returns_all_its_results(watcher, lines_of, function, lines):
    x = npu(torch.randn(3))
    with watcher:
        watcher.call_compiled(function, x)
    assert lines_of(only_case(watcher)) == lines


def test_no_grad_becomes_detach_only_in_a_call_on_a_tensor_that_requires_a_gradient(watcher, lines_of):
    def function(x, index):
        with torch.no_grad():
            scale = x[index].exp()
        return x * scale

    x, index = npu(torch.randn(2, requires_grad=True)), npu(torch.tensor([1, 0]))
    with watcher:
        watcher.call_compiled(function, x, index)
    assert lines_of(only_case(watcher)) == [
        "r0 = torch.Tensor.detach(a0)",
        "r1 = torch.Tensor.__getitem__(r0, a1)",
        "r2 = torch.Tensor.exp(r1)",
        "r3 = torch.Tensor.mul(a0, r2)",
        "return r3",
    ]


def test_a_compiled_function_that_fetches_a_value_is_left_out(watcher):
    x = npu(torch.randn(3))
    with watcher:
        watcher.call_compiled(lambda x: x * x.max().item(), x)
    assert outcome(watcher) == ([], ["not one graph"])


def test_the_calls_behind_the_expected_values_are_a_custom_ops_reference(watcher, lines_of):
    x, y = torch.randn(4), torch.randn(4)
    with watcher:
        x.tanh()
        expected = (x.sigmoid() * y).clamp(-100, 100)
        assert_equal(watcher, watcher.call_custom(CUSTOM, npu(x), gate=npu(y)).cpu(), expected)
    case = only_case(watcher)
    assert lines_of(case) == [f"{CUSTOM}(float32[4], gate=float32[4])"]
    assert lines_of(case["reference"]) == [
        "r0 = torch.Tensor.sigmoid(a0)",
        "r1 = torch.Tensor.mul(r0, gate)",
        "r2 = torch.Tensor.clamp(r1, -100, 100)",
        f"r3 = torch.Tensor.to(r2, float32, {FINAL_CAST})",
        "return r3",
    ]


def test_a_reference_casts_reshapes_and_clones_arguments_and_fills_constants(watcher, lines_of):
    x = torch.randn(4).half()
    wide, offset = x.float().reshape(2, 2), torch.full([2], 3.0)
    with watcher:
        wide.add_(offset)
        assert_equal(watcher, watcher.call_custom(CUSTOM, npu(x)), wide.detach().half())
    assert lines_of(only_case(watcher)["reference"]) == [
        "r0 = torch.full([2], 3.0, dtype=float32)",
        "r1 = torch.Tensor.to(a0, float32)",
        "r2 = torch.reshape(r1, [2, 2])",
        "r3 = torch.clone(r2)",
        "r4 = torch.Tensor.add_(r3, r0)",
        "r5 = torch.Tensor.half(r3)",
        f"r6 = torch.Tensor.to(r5, float16, {FINAL_CAST})",
        "return r6",
    ]


def test_the_case_does_to_the_results_what_the_test_did(watcher, lines_of):
    x = torch.randn(2, 2)
    with watcher:
        first, second = watcher.call_custom(CUSTOM, watcher.call_custom("torch_npu.npu_inner", npu(x)))
        assert_equal(watcher, first.view(4), x.exp().view(4))
        assert_equal(watcher, second.cpu(), x.neg())
    case = only_case(watcher)
    assert lines_of(case) == [
        "r0 = torch_npu.npu_inner(a0)",
        f"r1 = {CUSTOM}(r0)",
        "r2 = torch.Tensor.reshape(r1[0], 4)",
        "return [r2, r1[1]]",
    ]
    assert lines_of(case["reference"]) == [
        "r0 = torch.Tensor.exp(a0)",
        "r1 = torch.Tensor.view(r0, 4)",
        "r2 = torch.Tensor.neg(a0)",
        f"r3 = torch.Tensor.to(r1, float32, {FINAL_CAST})",
        f"r4 = torch.Tensor.to(r2, float32, {FINAL_CAST})",
        "return [r3, r4]",
    ]


def test_a_custom_op_that_writes_gets_a_copy_of_its_argument(watcher, lines_of):
    x = torch.randn(4)
    with watcher:
        watcher.call_custom(CUSTOM + "_", written := npu(x))
        assert_equal(watcher, written.cpu(), x.exp())
    assert lines_of(only_case(watcher)) == [
        "r0 = torch.clone(a0)",
        f"r1 = {CUSTOM}_(r0)",
        "r2 = torch.clone(r0)",
        "return r2",
    ]


def test_expected_values_from_numpy_are_stored_with_the_tests_tolerance(watcher):
    x = torch.tensor([1.0, 2.0])
    with watcher:
        assert_equal(watcher, watcher.call_custom(CUSTOM, npu(x)), x.numpy() * 2)
    values = {"shape": [2], "dtype": "float32", "data": "AAAAQAAAgEA="}
    assert only_case(watcher)["reference"] == {"given": [{**values, "rtol": 0.5, "atol": 0.25, "outliers": 0}]}


def test_a_custom_op_whose_result_is_changed_before_the_comparison_is_left_out(watcher):
    x = torch.randn(4)
    with watcher:
        assert_equal(watcher, watcher.call_custom(CUSTOM, npu(x)).abs(), x.abs())
    assert outcome(watcher) == ([], ["no sure reference"])


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.float4_e2m1fn_x2])
def test_a_microscaling_tensor_is_not_taken_for_a_draw(watcher, dtype):
    with watcher:
        npu((torch.rand(8) * 3 + 126).to(torch.uint8).view(dtype)).clone()
    assert set(only_case(watcher)["args"][0]) == {"shape", "dtype", "data"}


@pytest.fixture
def case_for(watcher):
    def adopt(op, scratch=None, stride=1):
        x, y = torch.randn(16), torch.randn(16)
        extra = [] if scratch is None else [npu(scratch)]
        with watcher:
            found = watcher.call_custom(op, npu(x)[::stride], *extra, y=npu(y)[::stride])
            assert_equal(watcher, found.cpu(), x[::stride] * y[::stride])
        fields = {key: value for key, value in only_case(watcher).items() if value}
        return parse_case("s", "c", fields)

    return adopt


def wrong_tensors(case, op, kernel, compiles=False):
    kernels = {op: OpUnderTest(kernel, is_user_code=True)}
    function = programs.as_op_under_test(case.call.programs[case.op], torch.device("cpu"), kernels).function
    result = judged(case, torch.compile(function, backend="eager", fullgraph=True) if compiles else function)
    assert result.status in ("pass", "fail"), result.message
    return [failure.tensor for failure in result.failures]


def spoils_y(x, y):
    return y.mul_(x).clone()


def in_place(x, y):
    return x.mul_(y)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("op", [EXTENSION, FUNCTION])
def test_only_a_function_may_write_an_input_and_only_if_it_returns_it(case_for, op, stride):
    def right(x, y):
        assert x.stride() == (stride,)
        return x * y

    case = case_for(op, stride=stride)
    assert wrong_tensors(case, op, right) == []
    assert wrong_tensors(case, op, spoils_y) == ["args[1]"]
    assert wrong_tensors(case, op, in_place) == (["args[0]"] if op == EXTENSION else [])


def test_the_schema_says_which_argument_may_be_written(case_for):
    case = case_for(EXTENSION)
    library = torch.library.Library("_C_inputs", "FRAGMENT")
    try:
        library.define("gate(Tensor(a!) x, Tensor y) -> Tensor(a!)")
        library.impl("gate", in_place, "CPU")
        assert wrong_tensors(case, EXTENSION, torch.ops._C_inputs.gate) == []
        assert wrong_tensors(case, EXTENSION, spoils_y) == ["args[1]"]
    finally:
        library._destroy()


@pytest.mark.parametrize("is_blank", [False, True])
def test_a_buffer_may_be_written_if_it_is_blank_or_its_name_says_so(case_for, is_blank):
    def with_state(x, conv_states, y):
        return conv_states.copy_(x) * y

    def with_layout(x, layout, y):
        return layout.copy_(x) * y

    case = case_for(FUNCTION, torch.full([16], -1.0) if is_blank else torch.randn(16))
    assert wrong_tensors(case, FUNCTION, with_state) == []
    assert wrong_tensors(case, FUNCTION, with_layout) == ([] if is_blank else ["args[1]"])


@pytest.mark.slow
def test_the_program_compiles_as_one_graph(case_for):
    assert wrong_tensors(case_for(FUNCTION, stride=2), FUNCTION, in_place, compiles=True) == []
