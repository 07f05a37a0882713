"""The real torch_npu wheel over a fake driver, whose kernels compute nothing."""

import subprocess
import sys

import pytest
from workspace import ROOT, TESTS, Workspace

BUILD = ROOT / "build" / "fake_npu"
SUITE = """
[[case]]
name = "sum"
op = "torch.sum"
matrix = { format = [0, 2, 3] }
args = [{ shape = [2, 16, 4, 8], dtype = "float32", uniform = [1, 2] }, 1]
npu = { format = "$format", soc = "Ascend910B" }

[[case]]
name = "jit"
op = "torch.sum"
args = [{ shape = [6, 9], dtype = "float16", uniform = [1, 2], slice = ["1:", "::2"], permute = [1, 0] }, 1]
npu = { jit_compile = true, hf32 = true, soc = "Ascend910B" }

[[case]]
name = "fill"
op = "torch.fill_"
matrix = { twin = [1, 2] }
args = [{ shape = [64], dtype = "float32", uniform = [1, 2] }, { values = 0.8, dtype = "float32", host = true }]
npu = { soc = "Ascend910B" }
"""
# Only copies work, so a right kernel fetches the whole base and computes on the host.
RIGHT = """
import os, torch_npu

def on_host(x):
    count = x.untyped_storage().nbytes() // x.element_size()
    return x.cpu() if x.is_contiguous() else x.as_strided((count,), (1,), 0).cpu().as_strided(x.shape, x.stride(), x.storage_offset())

def total(x, dim):
    assert x.device.type == "npu"
    with open("seen.txt", "a") as log:
        print(int(torch_npu.get_npu_format(x)), not torch.npu.is_jit_compile_false(), torch.npu.matmul.allow_hf32, file=log)
    return on_host(x).sum(dim).to(x.device)

def fill(x, value):
    assert value.device.type == "cpu"
    return x.copy_(torch.full(x.shape, value.item()))

calls = []
def first_only(x, dim):
    calls.append(x.shape)
    return total(x, dim) if len(calls) == 1 else torch.empty(2, 4, 8, device=x.device)

def launch_fails(x, dim):
    if x.dtype == torch.float16:
        os.environ["FAKE_OP_ERR"] = "507015"
        x.abs()
        torch.npu.synchronize()
    assert "FAKE_OP_ERR" not in os.environ, "the worker was not replaced"
    return total(x, dim)

def falls_back(x, dim):
    torch.ops.aten.special_airy_ai(x)
    return total(x, dim)
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    ready, sources = BUILD / "ready", (TESTS / "fake_driver").iterdir()
    if not ready.exists() or any(source.stat().st_mtime > ready.stat().st_mtime for source in sources):
        subprocess.run([TESTS / "fake_driver/build.sh", sys.executable, BUILD], check=True)
    without_cann = Workspace(tmp_path_factory.mktemp("npu"), BUILD / "venv/bin/python")
    without_cann.recorded("s.toml", SUITE)
    return without_cann.store


@pytest.fixture
def node(store, tmp_path):
    return Workspace(tmp_path, BUILD / "venv/bin/python", {"LD_LIBRARY_PATH": str(BUILD / "lib")}).copy_store(store)


def right_kernels(node):
    return node.impl("torch.sum", RIGHT, "total"), node.impl("torch.fill_", RIGHT, "fill")


def test_the_cpu_works_and_the_npu_says_why_not_without_cann(node):
    node.env = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
    node.replay()
    assert "set_env.sh" in node.replay(device="npu", code=2).text
    report = node.run("doctor", code=2).out
    assert "record: yes" in report and "replay eager on npu:0: no" in report and "libhccl" in report


def test_kernels_that_compute_nothing_never_pass(node):
    done = node.replay("s/sum[format=2]", "s/fill", device="npu", code=1)
    assert len(done.results) == 3 and set(done.statuses().values()) <= {"fail", "error"}
    assert "replay eager on npu:0: no" in node.run("doctor", code=2).out


def test_right_kernels_pass_in_their_formats_and_switches_are_restored(node):
    done = node.replay(*right_kernels(node), device="npu")
    assert list(done.statuses().values()) == ["pass"] * 6
    seen = (node.path / "seen.txt").read_text().splitlines()
    assert seen == ["2 True True", "0 False False", "2 False False", "3 False False"]
    assert [done.of(name)["switches"]["jit_compile"] for name in ("jit", "sum[format=0]")] == ["on", "off"]
    environment = done.lines[0]["environment"]
    assert (environment["chip"], environment["torch_npu"][:6]) == ("Ascend910B3", "2.13.0")
    assert {"cann", "driver", "torch", "TASK_QUEUE_ENABLE"} <= set(environment) and "stand_in" not in environment


def test_an_earlier_cases_memory_is_no_answer(node):
    done = node.replay("s/sum", node.impl("torch.sum", RIGHT, "first_only"), device="npu", code=1)
    assert list(done.statuses().values()) == ["pass", "fail", "fail"]
    assert "never written" in done.out


@pytest.mark.parametrize("queue", ["0", "1"])
def test_a_launch_failure_costs_one_case(node, queue):
    kernel = node.impl("torch.sum", RIGHT, "launch_fails")
    done = node.replay("s/jit", "s/sum", kernel, device="npu", env={"TASK_QUEUE_ENABLE": queue}, code=1)
    assert list(done.statuses().values()) == ["error", "pass", "pass", "pass"]


def test_a_cpu_fallback_is_an_error_each_time(node):
    done = node.replay(
        "s/sum[format=0]", "s/sum[format=2]", node.impl("torch.sum", RIGHT, "falls_back"), device="npu", code=1
    )
    assert [(it["status"], "fall back to the CPU" in it["message"]) for it in done.results] == [("error", True)] * 2


def test_two_cards_share_the_work(node):
    done = node.replay(*right_kernels(node), device="npu:0,1", env={"FAKE_COUNT": "2"})
    assert {result["device"] for result in done.results} == {"npu:0", "npu:1"}
    assert "npu:1 is not available" in node.replay(device="npu:0,1", code=2).text


def test_on_another_chip_everything_is_skipped(node):
    chip = {"FAKE_SOC": "Ascend910_9391"}
    done = node.replay(device="npu", env=chip, code=2)
    assert set(done.statuses().values()) == {"skip"} and "Ascend910_9391" in done.of("jit")["message"]
    node.replay(*right_kernels(node), "--any-soc", device="npu", env=chip)


def test_a_missing_compiler_is_named(node):
    done = node.replay("s/sum[format=2]", device="npu", mode="compiled", code=1)
    assert done.of("sum[format=2]")["status"] == "error" and "triton-ascend" in done.out
