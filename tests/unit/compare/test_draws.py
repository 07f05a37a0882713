"""The ``random`` rule: right kernels pass, wrong ones fail, and what it cannot judge is refused."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from in_process import case_of, check_batch_of, golden_of, judged, tensor

from goldens.compare.call import judge_tensors
from goldens.compare.draws import distributions, special
from goldens.compare.rules import ComparisonOptions
from goldens.compare.versions import compare_goldens
from goldens.errors import GoldensError, Unrecordable
from goldens.execution.calling import user_code
from goldens.execution.calling.calls import OpUnderTest
from goldens.execution.record.dry_run import try_call
from goldens.execution.record.recorder import Recorder, check_case, compute_golden
from goldens.model import rejections
from goldens.model.inputs import InputCache
from goldens.model.results import Repeats
from goldens.model.tasks import Blob, DryRunTask, RecordTask
from goldens.store.golden_file import GoldenFile, write_golden
from goldens.suites.calls import parse_case
from tools.accuracy.random_ops import RecordedCase, count_catches
from tools.kernels.random_kernels import LARGE, OPS, WRONG

X = tensor([6, 50], uniform=[-2, 2])
FUNCTION = parse_case("s", "c", {"op": "s:function", "args": [X]}, function_names=True)


def golden_of_function(function):
    call = FUNCTION.call
    inputs = InputCache().build(call, call.tensors(), None)
    meta, arrays = compute_golden(OpUnderTest(function, is_user_code=True), call, FUNCTION.hash, inputs)
    return GoldenFile(Blob("golden", data=write_golden(meta, arrays)), FUNCTION.hash, meta.outputs_digest())


@pytest.mark.parametrize("name", OPS)
def test_right_kernels_pass_with_either_generator(name):
    op = OPS[name]
    for dtype in {op.dtypes[0], "bfloat16"} & set(op.dtypes):
        case = RecordedCase(op.name, op.arguments(dtype), op.grad)
        assert not case.golden.meta.notes and case.replay(op.numpy_kernel, 1).status == "pass"


@pytest.mark.parametrize(
    "wrong", [kernel for kernel in WRONG if kernel.arguments is not LARGE], ids=lambda wrong: wrong.fault
)
def test_wrong_kernels_fail(wrong):
    assert count_catches(wrong, 1)[0] == 1


@pytest.mark.parametrize(
    "case",
    [
        case_of("torch.native_dropout", X, 0.3, True, grad=True),
        case_of("torch.nn.functional.dropout", X | {"permute": [1, 0]}, 0.5, True, True),
        case_of("torch.nn.functional.dropout", tensor([9, 9], choice=[0, 1e-42, np.inf, np.nan, 2, 3e38]), grad=True),
        case_of("torch.normal", X, tensor([50]), grad=True),
        case_of("torch.randint", 5, [6, 50], kwargs={"out": tensor([6, 100], "int16", constant=9, slice=[":", "::2"])}),
        case_of("torch.Tensor.random_", tensor([300], "bool")),
        case_of("torch.Tensor.bernoulli_", X, 1.0),
    ],
    ids=lambda case: case.op,
)
def test_other_forms_pass_and_fail_when_zeroed(case):
    op = user_code.load_operator(case.op).function

    def zeroed(*args, **kwargs):
        result = op(*args, **kwargs)
        (result[0] if isinstance(result, tuple) else result).data.zero_()
        return result

    golden = golden_of(case)
    assert [judged(case, kernel, golden=golden).status for kernel in (op, zeroed)] == ["pass", "fail"]


def test_a_kernel_may_use_pythons_generator_or_seed_its_own_from_torchs():
    def from_python(x):
        return torch.tensor([random.gauss(0, 1) for _ in range(x.numel())]).view(x.shape)

    def seeded_from_torch(x):
        return torch.from_numpy(np.random.default_rng(int(torch.randint(2**62, ()))).standard_normal(x.shape)).float()

    case = case_of("torch.randn_like", X)
    assert judged(case, from_python).status == "pass"
    assert judged(case, seeded_from_torch, repeats=Repeats(30, need_same_bits=True)).status == "pass"


def test_no_tolerance_replaces_the_rule_and_one_result_cannot_pass():
    case, loose = case_of("torch.randn_like", X), ComparisonOptions(tolerance="allclose", rtol=9, atol=9)
    assert judged(case, torch.zeros_like, comparison_options=loose).status == "fail"
    right = np.random.default_rng(0).standard_normal((6, 50)).astype("float32")
    verdict = judge_tensors(golden_of(case), {"output": right}, loose, {})
    assert not verdict.failures and "one result cannot show" in verdict.uninformative_reason
    assert judge_tensors(golden_of(case), {"output": right * 3}, loose, {}).failures


@pytest.mark.parametrize(
    "case", [case_of("torch.randn", [2]), case_of("torch.nn.functional.dropout", tensor([99], constant=0))]
)
def test_a_case_that_shows_too_few_draws_is_blind(case):
    result = judged(case, user_code.load_operator(case.op).function)
    assert result.blind and "too few random draws" in result.message
    assert try_call(DryRunTask(case, {}, None, max_elements=1 << 20, checks_golden=True)).kind == (
        rejections.UNINFORMATIVE
    )


def test_a_generated_call_on_a_view_is_sound_and_bulk_commands_leave_it_out():
    case = case_of("torch.Tensor.uniform_", X | {"slice": [":", "::2"]})
    assert not try_call(DryRunTask(case, {}, None, max_elements=1 << 20, checks_golden=True)).kind
    with pytest.raises(Unrecordable, match="random"):
        check_case(case.call, InputCache().build(case.call, case.call.tensors(), None))


def test_a_golden_has_no_draws_and_is_always_the_same():
    case, files = case_of("torch.nn.functional.dropout", X, grad=True), set()
    for seed in (1, 2):
        torch.manual_seed(seed)
        files.add(Recorder().record(RecordTask(case, {}, None)).file)
    golden = golden_of(case)
    assert len(files) == 1 and not any(golden.array(result).any() for result in golden.meta.tensors)


def test_two_random_ops_must_be_independent_and_other_results_keep_their_rules():
    def function(x, second=torch.randn_like):
        first = torch.randn_like(x)
        return x + first * 0.5, second(first), x.sum()

    golden = golden_of_function(lambda x: (x + torch.randn_like(x) * 0.5, torch.randn_like(x), x.sum()))
    assert [result.rule for result in golden.meta.tensors] == ["random", "random", "sum"]
    assert judged(FUNCTION, function, golden=golden).status == "pass"
    assert judged(FUNCTION, lambda x: function(x, torch.clone), golden=golden).status == "fail"


def test_diff_sees_another_distribution_or_scale():
    old = golden_of_function(lambda x: F.dropout(x, 0.5))
    for function in (lambda x: F.dropout(x, 0.4), lambda x: F.dropout(x, 0.5) * 2):
        difference = compare_goldens(old, golden_of_function(function))
        assert difference.change == "changed" and "distribution" in difference.detail


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (F.gumbel_softmax, "through log"),
        (lambda x: torch.rand_like(x) + torch.rand_like(x), "several draws"),
        (lambda x: F.dropout(x.exp()), "rounding errors of exp"),
        (lambda x: torch.bernoulli(x.sigmoid()), "comes from sigmoid"),
        (lambda x: torch.multinomial(x.relu(), 49), "fewer categories"),
        (lambda x: torch.normal(x.relu().log(), 1.0), "comes from log"),
        (lambda x: torch.randperm(9)[:4], "only a part"),
        (lambda x: (torch.rand_like(x), x[torch.randperm(6).tolist()]), "cannot trace"),
        (lambda x: torch.from_numpy(torch.rand_like(x).numpy() * 2), "cannot trace"),
        (lambda x: x + np.random.random(), "NumPy"),
        (lambda x: torch.rand(9, generator=torch.Generator()), "generator of its own"),
        (lambda x: (torch.manual_seed(0), torch.rand_like(x))[1], "sets a seed"),
    ],
)
def test_what_cannot_be_judged_is_refused(function, reason):
    with pytest.raises(Unrecordable, match=reason):
        golden_of_function(function)


def test_a_random_case_cannot_have_a_batch():
    with pytest.raises(GoldensError, match="remove batch"):
        check_batch_of(case_of("torch.randn_like", X, batch={"args": [0], "results": [0]}))


def test_the_special_functions_are_as_accurate_as_they_claim():
    z = np.linspace(-9, 9, 200)
    assert np.abs(special.normal_cdf(z) - torch.special.ndtr(torch.from_numpy(z)).numpy()).max() < 1e-7
    for shape in (1e-3, 0.5, 7, 99, 100, 1e4):
        x = np.maximum(shape + z * np.sqrt(shape), 1e-9)
        true = torch.special.gammainc(torch.tensor(shape, dtype=torch.float64), torch.from_numpy(x)).numpy()
        assert np.abs(special.gamma_cdf(np.float64(shape), x) - true).max() < special.GAMMA_ERROR
    for count, p in ((1, 0.5), (30, 0.9), (399, 0.5), (400, 0.5), (5000, 0.019), (5000, 0.021), (5000, 0.97)):
        k = torch.arange(count + 1, dtype=torch.float64)
        true = torch.distributions.Binomial(count, torch.tensor(p, dtype=torch.float64)).log_prob(k).exp().cumsum(0)
        found = special.binomial_cdf(k.numpy(), np.float64(count), np.float64(p))
        assert np.abs(found - true.numpy()).max() < special.BINOMIAL_ERROR


def test_a_draw_without_replacement_is_conditioned_on_the_earlier_ones():
    weights, kind = np.array([1.0, 2, 3, 4]), distributions.DISTRIBUTIONS["categorical without replacement"]
    below, chance = kind(weights, 0, "int64", "float32", (3,)).steps(np.array([[2, 3, 1]]))
    assert np.allclose(below, [3 / 10, 3 / 7, 1 / 3]) and np.allclose(chance, [3 / 10, 4 / 7, 2 / 3])
