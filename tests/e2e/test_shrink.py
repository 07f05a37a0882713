import re
import subprocess
import sys

import numpy as np
import pytest
from workspace import Workspace, snapshot

import goldens

pytestmark = pytest.mark.slow

CASES = """
[[case]]
name = "long"
op = "torch.sum"
args = [{ shape = [16, 24, 4100], dtype = "float32", normal = [0, 1] }]
kwargs = { dim = -1, keepdim = true }

[[case]]
name = "odd"
op = "torch.sum"
args = [{ shape = [7, 40, 9], dtype = "float16", normal = [0, 1], put = [[1234, nan]], permute = [2, 0, 1] }, 1]

[[case]]
name = "product"
op = "torch.matmul"
args = [{ shape = [20, 30], dtype = "float32", normal = [0, 1] }, { shape = [30, 9], dtype = "float32", normal = [0, 1] }]
kwargs = { out = { shape = [20, 18], dtype = "float32", constant = 50, slice = [":", "::2"] } }

[[case]]
name = "picked"
op = "torch.index_select"
args = [{ shape = [90, 12], dtype = "float32", normal = [0, 1] }, 0, { shape = [50], dtype = "int64", integers = [0, 90] }]

[[case]]
name = "overlapping"
op = "torch.add"
args = [
  { shape = [60], dtype = "int32", integers = [0, 99], slice = ["0:40"] },
  { shape = [60], dtype = "int32", shares = "args[0]", slice = ["20:60"] },
]

[[case]]
name = "short"
op = "torch.sum"
args = [{ values = [1, nan, 3], dtype = "float32" }]

[[case]]
name = "chain"
args = [{ shape = [], dtype = "float32", constant = 1 }]
program = [
  { op = "F.silu", args = [{ arg = 0 }] },
  { op = "torch.exp", args = [{ result = 0 }] },
  { op = "torch.tanh", args = [{ result = 1 }] },
]
returns = { result = 2 }

[[case]]
name = "block"
args = [{ shape = [4, 32], dtype = "float32", normal = [0, 1] }, { shape = [32, 32], dtype = "float32", normal = [0, 1] }]
program = [
  { op = "F.linear", args = [{ arg = 0 }, { arg = 1 }] },
  { op = "Tensor.chunk", args = [{ result = 0 }, 2], kwargs = { dim = -1 } },
  { op = "F.silu", args = [{ result = [1, 0] }] },
  { op = "torch.mul", args = [{ result = 2 }, { result = [1, 1] }] },
  { op = "torch.tanh", args = [{ result = 3 }] },
]
returns = { result = 4 }
"""
SUM = "def kernel(x, dim=-1, keepdim=False):\n    {}\n    return torch.sum(x, dim, keepdim)"
LOSES_TAIL = SUM.format("x = x.narrow(dim, 0, min(x.shape[dim], 1024))")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("shrinking"))
    workspace.recorded("big.toml", CASES)
    return workspace.store


@pytest.fixture
def big(empty, store):
    return empty.copy_store(store)


def shrunk(workspace, name, *flags):
    """Shrink a case. Return what the command printed, and the inputs of the case that it recorded."""
    output = workspace.run("shrink", f"big/{name}", "--suite=small", "--device=cpu", "--mode=eager", *flags).out
    tensors = goldens.load(f"small/{name}", store=workspace.store)
    return output, {
        position: values for position, values in tensors.items() if not position.startswith(("output", "after"))
    }


def test_a_lost_tail_shrinks_to_its_first_length_and_gives_a_repro(big):
    big.replay("big/long", big.impl("torch.sum", LOSES_TAIL), code=1)
    output = big.run("shrink", "big/long", "--suite=small", "--run=run.jsonl").out
    assert goldens.load("small/long", store=big.store)["args[0]"].shape == (1025,)
    assert "fails from length 1,025" in output and "keepdim" not in output
    big.run(*output.splitlines()[-1].split()[1:], "-o", "bug")
    assert subprocess.run([sys.executable, "bug/repro.py"], cwd=big.path, capture_output=True).returncode == 1


def test_a_failure_that_needs_repeats_keeps_them_in_its_repro(big):
    every_seventh = "calls = []\ndef kernel(x, *args, **kwargs):\n    calls.append(1)\n    return x.sum(*args, **kwargs) * (1 + (len(calls) % 7 == 0))"
    output, _ = shrunk(big, "long", big.impl("torch.sum", every_seventh), "--repeat=20")
    big.run(*output.splitlines()[-1].split()[1:], "-o", "bug")
    assert subprocess.run([sys.executable, "bug/repro.py"], cwd=big.path, capture_output=True).returncode == 1


def test_another_failure_is_no_sign_of_what_this_one_needs(big):
    needs_dim = "def kernel(x, dim, keepdim=False):\n    return torch.sum(x, dim, keepdim) + 1"
    output, _ = shrunk(big, "long", big.impl("torch.sum", needs_dim))
    assert "dim=0" in output and "it needs dim" not in output


def test_one_nan_is_all_that_is_left(big):
    output, inputs = shrunk(big, "odd", big.impl("torch.sum", SUM.format("x = x.nan_to_num()")))
    assert inputs["args[0]"].size == 1 and np.isnan(inputs["args[0]"]).all() and inputs["args[0]"].dtype == "float32"
    assert "must hold a NaN" in output and "permuted" not in output


def test_a_permuted_input_is_all_that_is_left(big):
    dense = SUM.format("x = x.as_strided(x.shape, x.contiguous().stride())")
    output, inputs = shrunk(big, "odd", big.impl("torch.sum", dense))
    assert inputs["args[0]"].shape == (2, 2) and "is permuted" in output and "NaN" not in output


def test_axes_that_must_agree_shrink_together_and_out_follows(big):
    skips = "def kernel(a, b, out):\n    return torch.matmul(a, b, out=out) if out.is_contiguous() else out"
    output, inputs = shrunk(big, "product", big.impl("torch.matmul", skips))
    assert inputs["out"].size == 2 and inputs["args[0]"].size + inputs["args[1]"].size == 3
    assert "out is not dense" in output and "FAIL (eager)" in output


def test_indices_follow_the_axis_that_they_point_into(big):
    narrow = "def kernel(x, dim, index):\n    return torch.index_select(x, dim, index % 16)"
    _, inputs = shrunk(big, "picked", big.impl("torch.index_select", narrow))
    assert inputs["args[0]"].shape == (17,) and inputs["args[2]"].reshape(-1).tolist() == [16]


def test_views_of_one_storage_stay_so_if_that_matters(big):
    same = "a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()"
    output, inputs = shrunk(
        big, "overlapping", big.impl("torch.add", f"def kernel(a, b):\n    return a + b + ({same})")
    )
    assert "shares its memory with args[0]" in output and inputs["args[0]"].size == 1


def test_an_error_shrinks_to_that_error_and_not_to_another(big):
    raises = SUM.format("assert x.shape[-1] > 40, 'short'\n    if x.shape[-1] > 20: raise ValueError(f'{x.shape}')")
    output, inputs = shrunk(big, "long", big.impl("torch.sum", raises))
    assert inputs["args[0]"].shape == (41,) and "ValueError" in output


def test_a_crash_shrinks(big):
    aborts = SUM.format("x.isnan().any() and __import__('os').abort()")
    output, inputs = shrunk(big, "short", big.impl("torch.sum", aborts))
    assert inputs["args[0]"].size == 1 and "CRASH (eager)" in output


def test_a_program_shrinks_to_the_call_that_is_wrong(big):
    _, inputs = shrunk(big, "block", big.impl("F.silu", "def kernel(x):\n    return x * torch.sigmoid(1.1 * x)"))
    assert big.listed("small")["small/block"]["op"] == "torch.nn.functional.silu" and [
        values.size for values in inputs.values()
    ] == [1]


def test_a_fault_of_a_compiler_keeps_the_calls_that_it_needs(big):
    backend = """
        import torch
        @torch._dynamo.register_backend
        def fuses_badly(graph, inputs):
            names = {getattr(node.target, "__name__", "") for node in graph.graph.nodes}
            return (lambda *args: [it + 1 for it in graph(*args)]) if {"silu", "tanh"} <= names else graph
    """
    big.write("backend.py", backend)
    flags = "--backend=fuses_badly", "--import=backend.py"
    output = big.run("shrink", "big/chain", "--suite=small", "--device=cpu", *flags).out
    assert "(compiled)" in output
    assert "calls together: torch.nn.functional.silu, torch.tanh\n" in output


def test_when_the_time_is_up_it_keeps_the_smallest_so_far(big):
    flags = "--device=cpu", "--mode=eager", big.impl("torch.sum", LOSES_TAIL), "--time-limit=0.01"
    output = big.run("shrink", "big/long", "--suite=small", *flags).out
    assert "the time ran out" in output and re.search(r"from 1,574,400 elements to 1,574,400", output)
    assert big.listed("small")["small/long"]["state"] == "recorded"


def test_from_a_bundle_it_writes_into_a_store(big):
    big.run("pack", "big/odd", "-o", "big.goldens")
    flags = (
        "--store=big.goldens",
        "--suite=small",
        "--device=cpu",
        big.impl("torch.sum", SUM.format("x = x.nan_to_num()")),
    )
    assert "--into" in big.run("shrink", "big/odd", *flags, code=2).text
    big.run("init", "--empty", "--store=mine")
    big.run("shrink", "big/odd", *flags, "--into=mine")
    assert list(big.listed("--store=mine")) == ["small/odd"]


def test_a_case_that_does_not_fail_exits_2_and_nothing_is_lost(big):
    before = snapshot(big.store)
    flags = "--device=cpu", "--mode=eager"
    assert "does not fail" in big.run("shrink", "big/odd", "--suite=small", *flags, code=2).text
    assert "would be lost" in big.run("shrink", "big/odd", "--suite=big", "--force", *flags, code=2).text
    assert snapshot(big.store) == before
