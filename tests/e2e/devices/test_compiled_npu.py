"""torch_npu's own inductor and graph backends, over the fake driver. docs/ascend.md says what is real here."""

import subprocess

import pytest
from workspace import FAKE_NPU, ROOT, SHIPPED, STAND_IN, Workspace, build_fake_npu

pytestmark = pytest.mark.slow

CORE_SUMS = ("--store", SHIPPED, "sum", "--tag", "core")
GRAPH_BACKENDS = ["npugraphs", "npugraph_ex"]
JIT_THEN_PLAIN = """
[[case]]
name = "a_jit"
op = "torch.sum"
args = [{ shape = [8, 32], dtype = "float32", uniform = [1, 2] }, 1]
npu = { jit_compile = true }

[[case]]
name = "b_plain"
op = "torch.sum"
args = [{ shape = [8, 9], dtype = "float32", uniform = [1, 2] }, 1]
"""
ROTATED_BOXES = """
import torch
from goldens.execution.devices import open_device

device = open_device("npu")
for op in (torch.ops.npu.npu_rotated_box_encode, torch.ops.npu.npu_rotated_box_decode):
    inputs = [torch.rand(shape).to(device.handle) for shape in ((2, 5, 8), (2, 5, 8), (5,))]
    with device.watched() as seen:
        op(*inputs)
    assert seen.launched and not seen.on_host, seen
"""


@pytest.fixture
def node(tmp_path):
    build_fake_npu()
    return Workspace(tmp_path, FAKE_NPU / "python")


def compiled(node, *arguments, **options):
    return node.replay(*arguments, device="npu", mode="compiled", **options)


def test_the_core_sums_pass_with_torch_npus_own_triton_kernels(node):
    done = compiled(node, *CORE_SUMS)
    assert [(result["status"], result["kernels"]) for result in done.results] == [("pass", "generated")] * 5
    assert all(
        result["launched"] and all(name.startswith("triton_") for name in result["launched"]) for result in done.results
    )


def test_a_second_run_reuses_the_binaries_and_autotunes_again(node):
    def binaries():
        compiled(node, "--store", SHIPPED, "sum/axes[dim=0]", "--compile-cache=cache")
        return {path: path.stat().st_mtime_ns for path in node.path.glob("cache/**/*.npubin")}

    first = binaries()
    assert len(first) > 1 and binaries() == first
    assert not list(node.path.glob("cache/**/*.best_config"))


def test_a_declined_compile_and_a_refusal_keep_the_worker(node):
    refusal = "[[case]]\nname = 'a'\nop = 'torch.cummin'\nargs = [{ values = [1], dtype = 'int32' }, 2]\nraises = 'IndexError'"
    node.recorded("s.toml", refusal + JIT_THEN_PLAIN.replace("npu = { jit_compile = true }", ""))
    kernel = """
        print(file=open("loads.log", "a"), flush=True)
        def kernel(x, dim):
            torch._dynamo.graph_break()
            return x.sum(dim)
    """
    done = compiled(node, node.impl("torch.sum", kernel), "--backend=aot_eager", code=2)
    assert list(done.statuses().values()) == ["pass", "skip", "skip"]
    assert (node.path / "loads.log").read_text() == "\n"


def test_a_lost_tail_fails(node):
    done = compiled(node, "--store", SHIPPED, "sum/axes[dim=0]", env={"FAKE_TRITON_FAULT": "tail"}, code=1)
    assert done.of("axes[dim=0]")["status"] == "fail" and "never written" in done.out


@pytest.mark.parametrize("backend", GRAPH_BACKENDS)
def test_the_core_sums_pass_as_graphs(node, backend):
    done = compiled(node, *CORE_SUMS, "--backend", backend, env={"FAKE_GRAPH_LOG": str(node.path / "graphs.log")})
    assert [result["status"] for result in done.results] == ["pass"] * 5
    assert (node.path / "graphs.log").read_text().count("replay") >= 10


@pytest.mark.parametrize("fault", ["idle", "late"])
@pytest.mark.parametrize("backend", GRAPH_BACKENDS)
def test_a_graph_that_is_not_replayed_fails_every_sum(node, backend, fault):
    done = compiled(node, *CORE_SUMS, "--backend", backend, env={"FAKE_GRAPH_FAULT": fault}, code=1)
    assert [result["status"] for result in done.results] == ["fail"] * 5


def test_a_generated_copy_beside_an_eager_sort_is_called_mixed(node):
    result = compiled(node, "--store", SHIPPED, "argsort/out[out=plain]").of("out[out=plain]")
    assert result["kernels"] == "mixed" and "aclnnSort" in result["launched"]


def test_the_shipped_policy_expects_the_compilers_own_bugs(node):
    cases = ["argsort/out[out=resized]", "sum/everything[dtype=float64]", "fill/layout[dtype=int8,layout=expanded]"]
    corners = [f"corners/sum.{number}" for number in ("016", "028", "049", "024")]
    statuses = compiled(node, "--store", SHIPPED, "sum/rows[shape=8x32]", *cases, *corners).statuses()
    assert (statuses.pop("rows[shape=8x32]"), statuses.pop("sum.024")) == ("pass", "skip")
    assert list(statuses.values()) == ["xfail"] * 6


def test_a_broken_jit_mode_affects_only_the_case_that_uses_it(node):
    node.recorded("s.toml", JIT_THEN_PLAIN)
    done = compiled(node, "--backend", "npugraphs", env={"FAKE_OP_ERR": "500002"}, code=1)
    assert list(done.statuses().items()) == [("a_jit", "error"), ("b_plain", "pass")]
    assert "install" not in done.of("a_jit")["message"].lower()


def test_a_triton_that_does_not_match_is_named(node):
    flags = "--store", SHIPPED, "sum/rows[shape=8x32]", "--compile-cache=cache"
    done = compiled(node, *flags, env={"FAKE_TRITON_WITHOUT": "cann"}, code=1)
    assert done.results[0]["status"] == "error" and "the installed triton-ascend 3.2.0 lacks" in done.out
    assert {path.name for path in node.path.iterdir()} <= {"run.jsonl", "cache"}


def test_the_rotated_box_ops_may_fetch_their_weights(node):
    subprocess.run([node.python, "-c", ROTATED_BOXES], check=True)


def test_the_tool_replays_a_bundle_eagerly_and_compiled_and_says_that_it_is_fake(empty):
    cases = ["sum/rows[shape=8x32]", "addmm/extent[dtype=float32,size=1x257x33]", "cummin/double", "argsort/defaults"]
    empty.run("pack", "--store", SHIPPED, *cases, "fill/long", "-o", "cases.goldens")
    line = [ROOT / "tools/fake_npu", "replay", "--store", "cases.goldens", "-j1"]
    done = subprocess.run(line, cwd=empty.path, capture_output=True, text=True, check=True)
    assert "PASSED: 14 pass" in done.stdout and "fake driver" in done.stdout


def test_torchair_gets_a_fresh_worker_for_another_hf32_setting(empty):
    """torchair cannot run here. Like torchair, this stub backend keeps the setting of its first compilation."""
    backend = """
        import torch, torch_npu

        first = []

        @torch._dynamo.register_backend(name="npu")
        def keeps_hf32(graph, inputs):
            first.append(torch.npu.matmul.allow_hf32)
            return graph if first[0] == first[-1] else lambda *args: [it * 2 for it in graph(*args)]
    """
    empty.write("torchair_like.py", backend)
    empty.recorded("s.toml", JIT_THEN_PLAIN.replace("jit_compile", "hf32"))
    done = compiled(empty, "--backend=npu", "--import=torchair_like", env=STAND_IN)
    assert [(result["status"], result["switches"]["matmul_hf32"]) for result in done.results] == [
        ("pass", "on"),
        ("pass", "off"),
    ]
