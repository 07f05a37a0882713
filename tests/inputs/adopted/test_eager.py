"""Written as torch_npu's operator tests are, for `adopt` to read."""

import copy
import unittest

import numpy as np
import torch
import torch_npu
from torch_npu.testing.common_utils import SkipIfNotGteCANNVersion, SupportedDevices, create_common_tensor
from torch_npu.testing.decorator import Dtypes, Formats, instantiate_tests
from torch_npu.testing.testcase import TestCase, run_tests

torch.npu.config.allow_internal_format = True


@instantiate_tests
class Inputs(TestCase):
    @Dtypes(torch.float16, torch.float32)
    @Formats(0, 29)
    def test_matrix(self, device, dtype, npu_format):
        x = torch_npu.npu_format_cast(torch.rand(8, 16).to(dtype).to(device), npu_format)
        self.assertRtolEqual(x.exp().cpu().numpy(), x.cpu().exp().numpy())

    def test_draws(self):
        for values in (
            np.random.uniform(-3, 7, (300, 300)).astype(np.float16),
            np.random.rand(300, 300).astype(np.float32) * 4 - 1,
            np.random.default_rng().normal(5, 0.25, 90_000),
            np.random.RandomState(1).randint(-9, 9, 90_000).astype(np.int8),
            torch.randn(90_000, device="npu") * 2000,
            torch.empty(90_000, dtype=torch.bfloat16).uniform_(2, 3),
            torch.randint(9, (90_000,)) - 4,
            torch.rand(100, 900).t().contiguous(),
            torch.rand(90_000, dtype=torch.complex64),
        ):
            torch.neg(torch.as_tensor(values).npu())

    def test_computed(self):
        planted = np.random.rand(5000).astype(np.float32)
        planted[4321] = np.nan
        torch.isnan(torch.from_numpy(planted).npu())
        torch.index_select(torch.randn(700, 3).npu(), 0, torch.randperm(700).npu())
        torch.diff(torch.randn(900).sort().values.npu())
        torch.ceil(torch.Tensor(40, 40).npu())

    def test_normalised(self):
        weights, more = torch.rand(16), np.random.rand(16)
        torch.cumsum((weights / weights.sum()).half().npu(), 0)
        torch.cumsum(torch.from_numpy(more / more.sum()).npu(), 0)

    def test_checked_on_the_npu(self):
        x = torch.rand(16).type(torch.npu.HalfTensor)
        self.assertTrue(torch.all(x.fill_(3) == 3))

    def test_twins(self):
        x = torch.randn(64)
        torch.eq(x.npu(), x.npu())

    def test_layouts(self):
        _, weight = create_common_tensor([np.float16, 29, (32, 16)], -1, 1)
        _, bias = create_common_tensor([np.float16, 2, (32,)], -1, 1)
        torch.addmm(bias, torch.randn(4, 32).half().npu()[:, ::2], weight.t())

    def test_writes(self):
        x = torch.randn(6, 5, device="npu")
        x.clamp_(-0.5, 0.5)
        torch.mul(x, torch.tensor(3.0), out=torch.empty(6, 5).npu())

    def test_resized(self):
        torch.negative(torch.randn(60, 5).npu(), out=torch.randn(7).npu())

    def test_gradients(self):
        layer = torch.nn.Conv1d(4, 4, 3, bias=False)
        on_npu = copy.deepcopy(layer).npu()
        on_npu(torch.randn(2, 4, 9).to("npu:0")).sum().backward()
        self.assertTrue(on_npu.weight.grad.is_npu)
        self.assertRtolEqual(on_npu.weight.grad.cpu(), layer.weight)

    def test_exceptions(self):
        x = torch.randn(3, 4).npu()
        with self.assertRaisesRegex(IndexError, "in the NPU's words"):
            torch.sum(x, 5)
        self.assertRaises(RuntimeError, torch.sin, x)
        torch.mm(x, x.t().double())
        torch.cos(x)

    def test_names(self):
        x = torch.rand(3, 4)
        x.names = ["N", "C"]
        self.assertRtolEqual(torch.cummax(x, "C")[0], torch.cummax(x.npu(), "C")[0].cpu())

    def test_only_a_view(self):
        torch.randn(3, 4).npu().transpose(0, 1).cpu()

    def test_default_device(self):
        with torch.device("npu"):
            torch.tanh(torch.rand(12))

    def test_host_only(self):
        self.assertEqual(torch.ones(2).npu().cpu() + 1, 2)

    def test_random(self):
        torch.nn.functional.dropout(torch.ones(64).npu())

    def test_stops(self):
        torch.abs(torch.randn(9).npu())
        raise KeyError("a slip")

    def test_too_large(self):
        torch.sum(torch.randn(1 << 20, 1 << 20, device="npu"))

    @unittest.skip("the kernel is wrong")
    def test_skipped(self):
        torch.sign(torch.randn(9).npu())

    @unittest.skip("until CANN has the op")
    @SkipIfNotGteCANNVersion("9.0.0")
    def test_put_off(self):
        torch.sign(torch.randn(9).npu())


@SupportedDevices(["Ascend910B", "Ascend950"])
class Weak(TestCase):
    def test_no_tie(self):
        torch.argsort(torch.randn(4, 9).npu(), dim=1, stable=True)

    def test_ties(self):
        torch.argsort(torch.randint(3, (4, 9)).npu(), dim=1, stable=True)

    def test_zeros(self):
        torch.cummin(create_common_tensor([np.int32, -1, (3, 3)], -1, 1)[1], 1)


class WithJit(TestCase):
    @SupportedDevices(["Ascend310P"])
    def test_a_sets_it(self):
        torch.npu.set_compile_mode(jit_compile=True)
        torch.relu(torch.randn(9).npu())

    def test_b_inherits_it(self):
        torch.relu(torch.randn(9).npu())


if __name__ == "__main__":
    run_tests()
