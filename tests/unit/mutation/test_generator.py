"""The generator's kinds of case, with the dry runs in this process. Each kind must catch a fault of its own."""

from functools import cache
from random import Random

import pytest
import torch
import torch.nn.functional as F
from in_process import case_of, judged, tensor

from goldens.execution.record import dry_run
from goldens.execution.sources import signatures
from goldens.model import rejections
from goldens.model.tasks import DryRunResult, DryRunTask, SignatureTask
from goldens.mutation.generate import guesses, plans, refusals
from goldens.mutation.generate.generator import Generator
from goldens.mutation.generate.origins import Origin
from goldens.mutation.mutable_call import mutable_call_of
from goldens.mutation.validator import Validator


class Client:
    def ask(self, task):
        with torch.random.fork_rng(devices=[]):
            if isinstance(task, SignatureTask):
                return signatures.signature_of(task.op)
            return dry_run.try_call(task) if isinstance(task, DryRunTask) else dry_run.run_plainly(task)


def validator():
    return Validator(Client(), None, plans.ORDINARY.max_elements, Client())


def generated(calls, limit, dtypes=("float32",), without=(), is_guessed=False):
    origin = Origin("op", lambda client: calls, is_guessed=is_guessed)
    return Generator(validator(), origin, dtypes, without, Random(0)).generate(lambda: calls, limit).cases


def of_one_plan(monkeypatch, kind, case, limit, number=0, **options):
    """Return the cases of the plan ``number`` of this ``kind``, which gets every turn."""
    plan = [plan for plan in plans.OCCASIONAL if plan.kind == kind][number]
    monkeypatch.setattr(plans, "OCCASIONAL", (plan._replace(first=0, period=1),))
    return generated([mutable_call_of(case, None)], limit, **options)


def statuses(cases, kernel):
    return {judged(case.serialized.case, kernel).status for case in cases if not case.serialized.files}


def shapes(case):
    return [spec.shape for spec in case.serialized.case.call.tensors().values()]


ATTENTION = case_of("F.scaled_dot_product_attention", tensor([2, 3, 5, 8]), tensor([2, 3, 6, 8]), tensor([2, 3, 6, 8]))
GATHER = case_of("torch.index_select", tensor([5, 6]), 0, tensor([4], "int64", values=[0, 4, 2, 2]))


@cache
def attention_cases():
    return generated([mutable_call_of(ATTENTION, None)], 30, without=[plans.MODEL_SIZES, plans.ERRORS])


def test_attention_cases_are_valid_although_the_fast_kernel_does_not_check():
    for case in attention_cases():
        query, key, value = shapes(case)[:3]
        assert key[-2] == value[-2] and query[-1] == key[-1]
        assert 0 <= case.serialized.case.call.kwargs.get("dropout_p", 0) <= 1


def test_gradients_are_checked_unless_they_are_left_out():
    assert any(case.serialized.case.call.grad for case in attention_cases())
    seed = mutable_call_of(case_of("torch.sin", tensor([4, 5]), grad=True), None)
    assert not any(case.serialized.case.call.grad for case in generated([seed], 12, without=plans.KINDS))


def test_model_sizes_put_few_queries_beside_many_keys(monkeypatch):
    cases = of_one_plan(monkeypatch, plans.MODEL_SIZES, ATTENTION, 5, without=[plans.GRADIENTS])
    assert any(query[-2] <= 8 and key[-2] >= 512 and key[-1] >= 32 for query, key, *_ in map(shapes, cases))


def test_two_axes_are_long_at_once(monkeypatch):
    (case,) = of_one_plan(monkeypatch, plans.MODEL_SIZES, case_of("torch.neg", tensor([4, 5])), 1, number=1)
    assert min(shapes(case)[0]) > 16 and torch.Size(shapes(case)[0]).numel() > 2_000_000


def test_a_count_goes_past_what_float32_holds(monkeypatch):
    seed = case_of("torch.count_nonzero", tensor([9]))
    (case,) = of_one_plan(monkeypatch, plans.MODEL_SIZES, seed, 1, number=4, dtypes=("bool",))
    assert statuses([case], lambda x: torch.count_nonzero(x).clamp(max=2**24)) == {"fail"}


def test_far_offsets_catch_a_product_of_an_index_and_a_stride_in_32_bits(monkeypatch):
    def kernel(x, dim, index):
        is_lost = (index.long() * x.stride(dim)).ge(2**31).any()
        return torch.index_select(x, dim, index) * (0 if is_lost else 1)

    cases = of_one_plan(monkeypatch, plans.FAR_OFFSETS, GATHER, 8)
    cases = [case for case in cases if "out" not in case.serialized.case.call.kwargs]
    assert statuses(cases, torch.index_select) == {"pass"} and "fail" in statuses(cases, kernel)


def test_calls_that_must_raise_catch_a_missing_check_and_accept_any_refusal(monkeypatch):
    def clamps(x, dim, index):
        return torch.index_select(x, dim, index.clamp(0, x.shape[dim] - 1))

    def has_its_own_errors(*args):
        try:
            return torch.index_select(*args)
        except (IndexError, RuntimeError):
            raise ValueError("bad argument") from None

    cases = [case for case in of_one_plan(monkeypatch, plans.ERRORS, GATHER, 6) if case.serialized.case.call.raises]
    assert all("eager-only" in case.tags for case in cases)
    assert statuses(cases, has_its_own_errors) == {"pass"} and "fail" in statuses(cases, clamps)


@pytest.mark.parametrize(
    ("reason", "is_documented"),
    [
        ("IndexError: Dimension out of range (expected to be in range of [-2, 1], but got 3)", True),
        ("RuntimeError: Class values must be smaller than num_classes.", True),
        ("RuntimeError: unsupported operation: more than one element of the written-to tensor refers to", True),
        ("NotImplementedError: \"addmm_impl_cpu_\" not implemented for 'Bool'", False),
        ("RuntimeError: ZeroDivisionError", False),
        ("RuntimeError: could not create a primitive: mkldnn expected a dense tensor", False),
        ("TypeError: sum() received an invalid combination of arguments", False),
    ],
)
def test_a_limit_of_the_cpu_is_not_a_refusal_that_every_device_owes(reason, is_documented):
    assert refusals.is_documented_refusal(DryRunResult(rejections.RAISES_ON_CPU, reason)) == is_documented


def test_neighbours_catch_a_cache_whose_key_lacks_an_argument(monkeypatch):
    slopes = {}

    def kernel(x, negative_slope=0.01, inplace=False):
        return F.leaky_relu(x, slopes.setdefault((x.shape, x.stride(), x.dtype), negative_slope), inplace)

    seed = case_of("F.leaky_relu", tensor([4, 5], uniform=[-2, 2]), 0.2)
    cases = of_one_plan(monkeypatch, plans.NEIGHBOURS, seed, 7)
    assert ["neighbour" in case.tags for case in cases[:3]] == [False, True, True]
    assert statuses(cases, F.leaky_relu) == {"pass"} and "fail" in statuses(cases, kernel)


def test_an_ignored_index_occurs_among_the_targets():
    seed = case_of("F.nll_loss", tensor([9, 4]), tensor([9], "int64", integers=[0, 4]))
    cases = generated([mutable_call_of(seed, None)], 10, without=plans.KINDS)
    assert any("values:marked" in case.tags for case in cases)


def test_a_random_factory_gets_other_sizes_and_ranks():
    cases = generated([mutable_call_of(case_of("torch.randn", [5, 6]), None)], 14, without=plans.KINDS)
    sizes = [case.serialized.case.call.args[0] for case in cases]
    sizes = [size["tuple"] if isinstance(size, dict) else size for size in sizes]
    assert max(map(len, sizes)) > 2 and max(map(max, sizes)) > 100


def test_a_fused_optimizer_gets_valid_lists_from_its_schema():
    calls = guesses.guess_calls("torch._fused_sgd_", validator())[:2]
    lengths = set()
    for case in generated(calls, 10, without=plans.KINDS, is_guessed=True):
        call = case.serialized.case.call
        parameters, gradients = ([(item["tensor"]["shape"]) for item in items] for items in call.args[:2])
        assert parameters == gradients and 0 <= call.kwargs["momentum"] <= 1
        lengths.add(len(parameters))
    assert max(lengths) > 2


def test_a_guess_whose_tensor_is_only_partly_read_is_not_a_seed():
    @torch.library.custom_op("guessed::scale_rows", mutates_args=())
    def scale_rows(x: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        return x * factors.reshape(-1)[: len(x)].view(len(x), *[1] * (x.dim() - 1))

    assert signatures.ops_with_schema("scale_rows") == ["torch.ops.guessed.scale_rows"]
    for call in guesses.guess_calls("torch.ops.guessed.scale_rows", validator()):
        assert call.arguments[1].numel < 2 * call.arguments[0].shape[0]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("_fused_adam_", ["torch._fused_adam_"]),
        ("Tensor.copy_", ["torch.Tensor.copy_"]),
        ("aten::_foreach_log1p?", []),
        ("_foreach_log1p*", ["torch._foreach_log1p", "torch._foreach_log1p_"]),
        ("from_file", []),
    ],
)
def test_ops_are_found_by_their_schemas(pattern, names):
    assert signatures.ops_with_schema(pattern) == names


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        (case_of("F.gelu", tensor([40], uniform=[1, 2], put=[[3, float("inf")]])), rejections.KERNELS_DIFFER),
        (case_of("torch.sqrt", tensor([40], uniform=[1, 2], put=[[3, 0]]), grad=True), rejections.UNDEFINED),
        (case_of("torch.sqrt", tensor([40], uniform=[1, 2], put=[[3, 0]])), ""),
        (case_of(ATTENTION.op, tensor([3, 8]), tensor([6, 8]), tensor([7, 8]), {"none": True}, 0.5), "random"),
    ],
)
def test_a_result_that_right_kernels_need_not_share_is_no_case(case, kind):
    call = mutable_call_of(case, None)
    assert (validator().dry_run(call).kind or validator().validate(call)[0].kind) == kind


def test_a_call_on_which_the_plain_kernels_give_another_result_is_no_case():
    class OtherKernels(Client):
        def ask(self, task):
            answer = super().ask(task)
            answer.arrays["output"].data = answer.arrays["args[0]"].data
            return answer

    outcome, _ = Validator(Client(), None, 1000, OtherKernels()).validate(
        mutable_call_of(case_of("torch.sin", tensor([9])), None)
    )
    assert outcome.kind == rejections.KERNELS_DIFFER
