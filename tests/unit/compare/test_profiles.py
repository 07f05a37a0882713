"""A failure names a precision profile only if the call has such a step, and the errors look like that design's."""

import sys

import pytest
import torch
import torch.nn.functional as F
from in_process import case_of, golden_of, judged, tensor
from workspace import TESTS

from goldens.compare import rules
from goldens.compare.rules import ComparisonOptions

sys.path.insert(0, str(TESTS / "inputs"))
import fast_math
import kernels


def normal(shape, dtype="float32", mean=0, std=1):
    return tensor(shape, dtype, normal=[mean, std])


def program(steps, *args):
    """Return a case of ``steps``, each of which is an op and its arguments. The last step gives the result."""
    statements = [{"op": op, "args": list(arguments)} for op, *arguments in steps]
    return case_of(None, *args, program=statements, returns={"result": len(steps) - 1})


def allowing(profile):
    return {"comparison_options": ComparisonOptions(frozenset({profile}))}


def hints(result):
    """Return the profile that the failure ``result`` names, and the kinds of its explanations."""
    assert result.status == "fail"
    return result.profile, [kind for failure in result.failures for kind in failure.explanations]


def only_odd_rounds_up(values):
    """Cast to bfloat16 by adding half of the last bit kept, and truncating."""
    bits = values.view(torch.int32)
    return ((bits + ((bits & 0x10000) >> 1)) & ~0xFFFF).view(torch.float32).bfloat16()


def truncating(values):
    return (values.view(torch.int32) & ~0xFFFF).view(torch.float32).bfloat16()


@pytest.mark.parametrize("cast", [only_odd_rounds_up, truncating])
@pytest.mark.parametrize(
    ("op", "function", "args"),
    [
        ("torch.sum", torch.sum, [normal([64, 99], "bfloat16"), 1]),
        ("torch.var", torch.var, [normal([64, 99], "bfloat16", 10), 1]),
        ("torch.softmax", torch.softmax, [normal([16, 99], "bfloat16"), 1]),
        ("F.conv1d", F.conv1d, [normal([2, 4, 30], "bfloat16"), normal([4, 4, 3], "bfloat16")]),
    ],
)
def test_a_faulty_final_cast_is_named_and_no_profile_is(op, function, args, cast):
    result = judged(
        case_of(op, *args),
        lambda *args: cast(function(*(x if x is args[-1] and isinstance(x, int) else x.float() for x in args))),
    )
    assert hints(result) == ("", ["cast"])
    assert "rounded toward zero" in result.failures[0].explanations["cast"]


def test_a_cast_that_is_the_whole_call_is_named_too():
    assert hints(judged(case_of("Tensor.bfloat16", normal([99])), truncating)) == ("", ["cast"])


@pytest.mark.parametrize(
    ("op", "args", "kernel"),
    [
        ("torch.mm", [normal([9, 99]), normal([99, 9])], lambda a, b: a @ b * 1.0002),
        (
            "torch.mm",
            [normal([19, 99]), normal([99, 19])],
            lambda a, b: a @ b + 1e-3 * (torch.arange(361) == 7).view(19, 19),
        ),
        ("torch.softmax", [normal([8, 99], "float16"), 1], lambda x, dim: (x.float().softmax(dim) * 1.0008).half()),
        (
            "F.rms_norm",
            [normal([4, 96], "float16", 0, 0.03), [96], normal([96], "float16"), 1e-5],
            lambda x, shape, weight, eps: (x / (x.float().square().mean(1, True).sqrt() + eps) * weight).half(),
        ),
    ],
    ids=["a factor", "one element", "a factor in half precision", "a factor for each row"],
)
def test_a_bug_that_a_profile_would_hide_names_none(op, args, kernel):
    case = case_of(op, *args)
    golden, profile = golden_of(case), "hf32" if op == "torch.mm" else "half_intermediates"
    assert judged(case, kernel, golden=golden, **allowing(profile)).status == "pass"
    profile, explanations = hints(judged(case, kernel, golden=golden))
    assert not profile and "cast" not in explanations


@pytest.mark.parametrize("shift", [0.3, 0.4])
def test_an_error_of_less_than_half_an_ulp_before_a_correct_cast_does_not_blame_the_cast(shift):
    case = case_of("torch.mean", tensor([512, 100], "bfloat16", uniform=[1, 2]), 1)
    result = judged(case, lambda x, dim: (x.float().mean(dim) - shift * 2.0**-7).bfloat16())
    assert result.status == "fail" and "cast" not in hints(result)[1]


def test_terms_that_are_stored_in_half_precision_name_half_intermediates():
    steps = [
        ("Tensor.float", {"arg": 0}),
        ("torch.mul", {"result": 0}, {"arg": 1}),
        ("torch.sum", {"result": 1}, 1),
        ("Tensor.half", {"result": 2}),
    ]
    case = program(steps, normal([32, 4, 64], "float16"), tensor([32, 4, 1], uniform=[0, 1]))
    result = judged(case, lambda rows, weights: (rows * weights).half().float().sum(1).half())
    assert hints(result) == ("half_intermediates", [])


@pytest.mark.parametrize("scale", [1, 0.3], ids=["sum", "calibrated"])
@pytest.mark.parametrize(("dtype", "profile"), [("int8", ""), ("float16", ""), ("float32", "hf32")])
def test_hf32_is_only_for_operands_that_it_would_round(dtype, profile, scale):
    steps = [("Tensor.float", {"arg": 0}), ("Tensor.float", {"arg": 1}), ("torch.mm", {"result": 0}, {"result": 1})]
    steps += [("torch.mul", {"result": 2}, scale)] * (scale != 1)
    case = program(steps, tensor([9, 64], dtype, uniform=[-99, 99]), tensor([64, 9], "int8", uniform=[-99, 99]))

    def kernel(a, b):
        return kernels._hf32(a.float() * 1.1) @ b.float() * (scale / 1.1)

    golden = golden_of(case)
    assert hints(judged(case, kernel, golden=golden))[0] == profile
    assert judged(case, kernel, golden=golden, **allowing("tf32")).status == ("pass" if profile else "fail")


@pytest.mark.parametrize("name", fast_math.KERNELS)
def test_functions_that_are_built_on_a_fast_exp_or_log_name_fast_math(name):
    values = tensor([16, 256], uniform=[0.01, 9]) if name in ("log", "log1p", "pow") else normal([16, 256], std=2)
    options = {"pow": [2.5], "softmax": [1], "log_softmax": [1], "logsumexp": [1]}.get(name, [])
    case = case_of(f"F.{name}" if hasattr(F, name) else f"torch.{name}", values, *options)
    # Every error has the same sign here, which the test for systematic error must allow.
    kernel = fast_math.built_on(
        lambda x: fast_math.exp(x) * (1 + 9e-6 * (x > -2)), lambda x: fast_math.log(x) * (1 + 6e-6)
    )[name]
    golden = golden_of(case)
    assert judged(case, kernel, golden=golden).profile == "fast_math"
    assert judged(case, kernel, golden=golden, **allowing("fast_math")).status == "pass"
    coarse = fast_math.built_on(lambda x: x.exp().bfloat16().float(), lambda x: x.log().bfloat16().float())[name]
    assert judged(case, coarse, golden=golden, **allowing("fast_math")).status == "fail"


@pytest.mark.parametrize(("op", "options"), [("pow", [2]), ("sin", []), ("rsqrt", []), ("var", [1])])
def test_fast_math_does_not_widen_a_call_with_no_exp_or_log(op, options):
    def kernel(*args):
        return getattr(torch, op)(*args) * (1 + 1e-5)

    assert (
        judged(
            case_of(f"torch.{op}", tensor([64, 8], uniform=[0.01, 2]), *options), kernel, **allowing("fast_math")
        ).status
        == "fail"
    )


@pytest.mark.parametrize(
    ("dtype", "std", "outcome"),
    [("bfloat16", 0.02, ("pass", "")), ("bfloat16", 1e-6, ("fail", "")), ("float32", 0.02, ("fail", "absolute_error"))],
)
def test_exp_minus_one_passes_only_where_half_precision_hides_its_error(dtype, std, outcome):
    case = case_of("torch.expm1", tensor([999], dtype, normal=[0, std], put=[[0, 5e-8]]))
    result = judged(case, lambda x: (x.float().exp() - 1).to(x.dtype))
    assert (result.status, result.profile) == outcome


@pytest.mark.parametrize(
    ("op", "dtype", "length", "status"),
    [
        ("var", "float16", 4096, "pass"),
        ("std", "float16", 4096, "pass"),
        ("var", "float16", 2048, "fail"),
        ("var", "float32", 4096, "fail"),
    ],
)
def test_a_variance_may_divide_by_n_only_where_float16_cannot_tell(op, dtype, length, status):
    case = case_of(f"torch.{op}", normal([24, length], dtype), 1)
    result = judged(case, lambda x, dim: getattr(x.float(), op)(dim, correction=0).to(x.dtype))
    assert (result.status, result.profile) == (status, "")


@pytest.mark.parametrize(
    ("kernel", "profile", "count"),
    [
        (lambda x: x.exp().index_fill(0, torch.tensor([7]), 0), "", 1),
        (lambda x: x.exp() * (1 + 0.1 * (x * 1e3).sin()), "", 1),
        (lambda x: x.exp() * (1 + 1e-5 * (x * 1e3).sin()), "fast_math", 2),
    ],
)
def test_a_large_failure_is_judged_again_only_under_a_profile_that_may_pass_it(monkeypatch, kernel, profile, count):
    case = case_of("torch.exp", normal([1 << 17]))
    golden, sizes, judge = golden_of(case), [], rules.judge

    def counting(expected, *others):
        sizes.append(expected.values.size)
        return judge(expected, *others)

    monkeypatch.setattr(rules, "judge", counting)
    result = judged(case, kernel, golden=golden)
    assert (result.status, result.profile, sizes.count(1 << 17)) == ("fail", profile, count)
