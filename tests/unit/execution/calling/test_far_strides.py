import psutil
import pytest
import torch
from in_process import case_of, judged, tensor

from goldens.errors import GoldensError
from goldens.execution.calling import far_strides

STRIDE = 2**30 + 64


def far(dtype="float32", **keys):
    return tensor([3, 8], dtype) | {"slice": [":", "1:5"], "far_stride": STRIDE} | keys


def test_the_kernel_gets_the_far_stride_without_its_memory():
    seen = []

    def kernel(x):
        seen.append((x.stride(), psutil.Process().memory_info().rss))
        return torch.neg(x)

    before = psutil.Process().memory_info().rss
    assert judged(case_of("torch.neg", far()), kernel).status == "pass"
    assert {stride for stride, _ in seen} == {(STRIDE, 1)} and max(memory for _, memory in seen) < before + 2**28


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
def test_a_write_is_judged_in_every_row(dtype):
    case = case_of("torch.Tensor.fill_", far(dtype), 0)

    def wraps(x, value):
        x[: 2**31 // x.stride(0) + 1].fill_(value)
        return x

    assert judged(case, torch.Tensor.fill_).status == "pass"
    assert "4 of 12 elements" in judged(case, wraps).message


def test_a_write_beside_a_far_row_fails():
    def kernel(x):
        x.as_strided((1,), (1,), x.storage_offset() + 2 * STRIDE + 4).zero_()
        return torch.neg(x)

    assert "of its buffer changed" in judged(case_of("torch.neg", far()), kernel).message


def test_a_view_of_a_far_input_is_judged_as_a_view():
    case = case_of("torch.t", far())
    assert judged(case, torch.t).status == "pass"
    assert judged(case, lambda x: torch.t(x).clone()).status == "fail"


def test_a_device_without_the_memory_leaves_the_case_unchecked(monkeypatch):
    def refuse(*args):
        raise OSError("Cannot allocate memory")

    monkeypatch.setattr(far_strides.mmap, "mmap", refuse)
    result = judged(case_of("torch.neg", far()), torch.neg)
    assert (result.status, result.unchecked) == ("skip", True) and "needs 8.0 GiB" in result.message


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([far(slice=[":"])], "a gap after each row"),
        ([far(far_stride=4)], "at least the view's own stride"),
        ([far(far_stride="far")], "whole number"),
        ([far(far_stride=2**40)], "GOLDENS_MAX_TENSOR_BYTES"),
        ([far(slice=["0:1", "0:1"])], "at least two elements"),
        ([far(), {"shape": [3, 8], "dtype": "float32", "shares": "args[0]"}], "neither can have far_stride"),
    ],
)
def test_a_far_stride_that_cannot_work_is_refused(args, words):
    with pytest.raises(GoldensError, match=words):
        case_of("torch.add", *args)
