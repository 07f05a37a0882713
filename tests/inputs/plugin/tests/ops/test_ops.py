"""Written as a plugin's tests are, for `adopt` to read. The ops are made up, in kernels.py."""

import unittest

import pytest
import torch
from absent_plugin import PAD, Layer, fill_reference, is_old_chip, triton
from absent_plugin.kernels import scale_in_place, scale_kernel
from torch.testing import assert_close
from toy_plugin import square, square_reference

torch.ops.load_library("absent.so")
ops = torch.ops._C_toy
torch.library.define("toy_declared::cube", "(Tensor x) -> Tensor")


class TestLinked:
    def test_fixture(self, x):
        assert_close(ops.cube(x.npu()).cpu(), x**3)

    def test_default_device(self):
        torch.set_default_device("npu")
        x = torch.randn(64, 32).cumsum(1)
        assert_close(ops.cube(x), x**3)
        torch.set_default_device(None)

    def test_declared(self, x):
        assert_close(torch.ops.toy_declared.cube(x.npu()).cpu(), x**3)

    @torch.inference_mode()
    def test_buffer(self, x):
        x = x.npu()
        out = torch.empty_like(x)
        ops.cube_into(out, x)
        expected = torch.zeros_like(out).add_(x**3)
        assert not out.isnan().any()
        assert (out - expected).abs().max() < 1e-4

    def test_buffer_is_also_the_input(self, x):
        on_npu = x.npu()
        ops.cube_into(on_npu, on_npu)
        assert_close(on_npu.cpu(), x**3)

    def test_buffer_feeds_another_op(self, x):
        out = torch.empty_like(x).npu()
        ops.cube_into(out, x.npu())
        assert_close(ops.cube(out).cpu(), (x**3) ** 3)

    def test_returns_what_it_wrote(self, x):
        assert_close(scale_in_place(x.npu(), 3).cpu(), x * 3)

    def test_state_between_calls(self, x):
        state = x.npu()
        _ = scale_in_place(state, 3)
        assert_close(scale_in_place(state, 5).cpu(), x * 3 * 5)

    def test_strided(self, x):
        view = x.npu()[:, ::2]
        assert_close(ops.cube_of_every_second(view).cpu(), x[:, ::2] ** 3)

    def test_launch(self, x):
        out = torch.zeros_like(x).npu()
        scale_kernel[triton.cdiv(x.numel(), 48),](out, x.npu(), BLOCK=48)
        assert_close(out.cpu(), x * 2)

    def test_function_that_needs_a_driver(self, x):
        assert_close(square(x.npu()), square_reference(x.npu()))

    def test_known_dtype(self, x):
        found = ops.cube(x.half().npu())
        assert found.dtype == torch.float16
        tolerance = {torch.float16: 1e-2}[found.dtype]
        assert_close(found.float(), x.half().float() ** 3, rtol=tolerance, atol=tolerance)

    def test_results_in_a_loop(self, x):
        cubes, squares = (result.cpu() for result in ops.powers(x.npu()))
        assert_close([cubes, squares], [x**3, x * x])

    def test_branch_that_only_prints(self, x):
        found = ops.cube(x.npu()).cpu()
        if not torch.allclose(found, x**3):
            print("they differ")
        assert_close(found, x**3)

    @pytest.mark.skipif(is_old_chip(), reason="it needs a newer chip")
    def test_asks_about_the_chip(self, x):
        if is_old_chip():
            pytest.skip("it needs a newer chip")
        assert_close(ops.cube(x.npu()).cpu(), x**3)

    @pytest.mark.skip(reason="off until the next CANN")
    def test_put_off(self, x):
        assert_close(ops.cube(x.npu()).cpu(), x**3)


class TestUnsure:
    def test_reference_is_missing(self, x):
        expected = torch.ones_like(x)
        fill_reference(expected, x)
        assert_close(ops.cube(x.npu()).cpu(), expected)

    def test_reference_is_another_kernel(self, x):
        expected = torch.ones_like(x).npu()
        fill_reference(expected, x.npu())
        assert_close(ops.cube(x.npu()), expected * 1)

    def test_branch_on_a_missing_value(self, x):
        expected = x**3
        if x.shape[0] == PAD:
            expected = -expected
        assert_close(ops.cube(x.npu()).cpu(), expected)

    def test_result_is_the_argument(self, x):
        x = x.npu()
        assert_close(scale_in_place(x, 3), x)

    def test_input_comes_from_a_written_tensor(self, x):
        on_npu = x.npu()
        scale_in_place(on_npu, 3)
        assert_close(ops.cube(on_npu + 1).cpu(), (x * 3 + 1) ** 3)

    def test_state_behind_a_view(self, x):
        state = x.npu()
        _ = scale_in_place(state.view(-1), 3)
        assert_close(scale_in_place(state.view(-1), 5).cpu(), x.view(-1) * 3 * 5)

    def test_reference_reads_a_buffer(self, x):
        scale = torch.zeros(1).npu()
        ops.cube_into(scale, torch.ones(1).npu())
        assert_close(ops.cube(x.npu()).cpu(), x**3 * float(scale), rtol=1e-3, atol=1e-3)

    def test_object(self, x):
        assert_close(Layer(32)(x.npu()).cpu(), x**3)

    @pytest.mark.xfail(reason="the kernel is wrong")
    def test_expected_failure(self, x):
        assert_close(ops.cube(x.npu()).cpu(), x)

    def test_unknown_fixture(self, x, mocker):
        assert_close(ops.cube(x.npu()).cpu(), x**3)


class Bounds(unittest.TestCase):
    def setUp(self):
        x = torch.rand(64)
        self.found, self.expected = ops.cube(x.npu()).cpu(), x**3
        self.error = (self.found - self.expected).abs().max()

    def test_upper_bound_first(self):
        self.assertGreater(1e-4, self.error)

    def test_lower_bound_first(self):
        self.assertLess(1e-4, self.error)

    def test_lower_bound_on_the_result(self):
        assert_close(self.found, self.expected)
        self.assertLess(0, self.found.min())


@pytest.fixture(params=[torch.float32, torch.float16])
def dtype(request):
    return request.param


@pytest.mark.parametrize("rows", [1, 2, 3])
@pytest.mark.parametrize("columns", [8, 16, 24])
def test_grid(rows, columns, dtype):
    x = torch.randn(rows, columns).to(dtype)
    assert_close(ops.cube(x.npu()).cpu(), (x.float() ** 3).to(dtype))


def test_stops_before_its_op(x):
    x.npu().exp()
    raise KeyError("a slip")
