from collections import Counter

import pytest
from workspace import SCALAR_KERNELS, TESTS, Workspace

import goldens

pytestmark = pytest.mark.slow

BUGS = TESTS / "inputs/kernel_bugs.py"
EXTENSION = """
import os, torch

@torch.library.custom_op("mine::halve", mutates_args=())
def halve(x: torch.Tensor, scale: float = 0.5) -> torch.Tensor:
    if x.dtype != torch.float32:
        raise TypeError("only float32")
    if x.dim() and x.shape[-1] == 0:
        os.abort()
    return x * scale
"""
FUNCTIONS = """
import torch
from goldens import Case, uniform

def gelu_on_cpu(x):
    return x * torch.sigmoid(1.702 * x)

CASES = [Case("custom", "torch_npu.npu_fast_gelu", [uniform((4, 64), "float16", -4, 4)], reference=gelu_on_cpu)]
"""
REFERENCES = """
[[case]]
name = "scaled"
op = "torch_npu.npu_scaled"
args = [{ shape = [6, 4096, 5], dtype = "float32", normal = [0, 1] }, 3.0]
reference = { program = [{ op = "torch.mul", args = [{ arg = 0 }, 3.0] }], returns = { result = 0 } }

[[case]]
name = "given"
op = "torch_npu.npu_doubled"
args = [{ values = [[1, 2, 3], [4, 5, 6]], dtype = "int32" }]
reference = { given = [{ values = [[2, 4, 6], [8, 10, 12]], dtype = "int32" }] }
"""


def hashes(workspace, suite):
    return [line["hash"] for line in workspace.listed(suite).values()]


def tags(workspace, *select):
    return Counter(tag for line in workspace.listed(*select).values() for tag in line["tags"])


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("generated"))
    workspace.run("init", "--empty")
    ops = "--op=addmm", "--op=torch.fill_", "--op=searchsorted", "--op=empty"
    workspace.summary = workspace.run("generate", "--suite=g", *ops, "--limit=250", "-j2").out
    workspace.run("record", "-j1")
    return workspace


def test_generate_varies_everything_and_a_correct_kernel_passes_all(generated):
    kinds = {tag.partition(":")[0] for tag in tags(generated, "g/addmm.*")}
    assert {"dtype", "size", "shape", "argument", "values", "layout", "form", "gradient", "error", "neighbour"} <= kinds
    ops = Counter(line["op"] for line in generated.listed("g/addmm.*", "g/fill_.*").values())
    assert ops["torch.fill_"] == ops["torch.addmm"] + ops["torch.Tensor.addmm_"] == 250 and ops["torch.Tensor.addmm_"]
    assert (
        generated.summary.split()[:4] == ["op", "cases", "dtypes", "sizes"] and "left out, raises" in generated.summary
    )
    assert "no case of empty: its result is uninitialised" in generated.summary
    assert set(generated.replay(env=SCALAR_KERNELS).statuses().values()) == {"pass"}


def test_its_cases_catch_reported_bugs_and_the_summary_names_the_trigger(generated):
    kernels = f"--impl=torch.fill_={BUGS}:fill_unaligned_bytes", f"--impl=torch.addmm={BUGS}:addmm_expanded_bias"
    done = generated.replay("g/fill_.*", "g/addmm.*", *kernels, code=1)
    assert {result["op"] for result in done.results if result["status"] == "fail"} == {"torch.fill_", "torch.addmm"}
    assert "1. `torch.fill_` is wrong where `input` has 1-byte elements and `input` is not aligned" in done.out


def test_calls_that_must_raise_are_a_known_skip_in_compiled_mode(generated):
    raising = list(generated.listed("g/addmm.*", "--tag=eager-only"))
    done = generated.replay(*raising, "g/searchsorted.000", "--backend=aot_eager", mode="eager,compiled")
    assert set(done.statuses("eager").values()) == {"pass"} and raising
    assert Counter(done.statuses("compiled").values()) == {"skip": len(raising), "pass": 1}


def test_an_extensions_op_needs_only_its_name_however_slowly_opinfo_loads(empty):
    slow = """
import sys, time

class Slow:
    def find_spec(self, name, path=None, target=None):
        time.sleep(5 * (name == "torch.testing._internal.common_methods_invocations"))

sys.modules.pop("torch.testing._internal.common_methods_invocations", None)
sys.meta_path.insert(0, Slow())
"""
    empty.write("extension.py", EXTENSION.replace("os.abort()", "pass") + slow)
    empty.run("init", "--empty")
    done = empty.run("generate", "--suite=g", "--op=mine::halve", "--import=extension.py", "--limit=8", "--timeout=4")
    assert "wrote 8 cases" in done.out


def test_a_sequence_that_every_sample_has_sorted_stays_sorted(generated):
    checked = 0
    names = list(generated.listed("g/searchsorted.*"))[:120]
    generated.run("pack", *names, "-o", "sorted.goldens")  # a bundle's suite is much quicker to open
    for name in names:
        tensors = goldens.load(name, store=generated.path / "sorted.goldens")
        if "sorter" not in tensors and tensors["args[0]"].size > 1:
            sequence = tensors["args[0]"].astype("float64")
            assert not (sequence[..., 1:] < sequence[..., :-1]).any(), name
            checked += 1
    assert checked > 20


def test_hashes_follow_the_seed_alone_and_a_small_limit_gives_the_first(generated, empty):
    empty.run("init", "--empty")
    other_machine = {**SCALAR_KERNELS, "PYTHONHASHSEED": "7"}
    empty.run("generate", "--suite=a", "--op=torch.addmm", "--limit=40", env=other_machine)
    assert hashes(empty, "a") == hashes(generated, "g/addmm.*")[:40]
    assert len([tag for tag in tags(empty, "a") if tag.startswith(("dtype:", "size:", "layout:"))]) >= 15
    assert "exists" in empty.run("generate", "--suite=a", "--op=addmm", code=2).text
    empty.run("generate", "--suite=a", "--force", "--op=addmm", "--limit=40", "--seed=1", "--dtype=half")
    assert not set(hashes(empty, "a")) & set(hashes(generated, "g"))
    assert [tag for tag in tags(empty, "a") if tag.startswith("dtype:")] == ["dtype:float16"]


def test_a_variation_that_kills_the_kernel_costs_only_itself(empty):
    empty.write("extension.py", EXTENSION)
    case = "[[case]]\nname='c'\nop='torch.ops.mine.halve'\nargs=[{shape=[3, 7], dtype='float32', normal=[0, 1]}]"
    empty.suite("mine.toml", case)
    done = empty.run("generate", "--suite=g", "--from=mine", "--import=extension.py", "--limit=60", "--dtype=float32")
    assert "left out, kills the CPU kernel" in done.out and "wrote 60 cases" in done.out
    assert any(tag.startswith("scale:") for tag in tags(empty, "g"))


def test_a_custom_op_keeps_its_reference_function(empty):
    empty.recorded("fused.py", FUNCTIONS)
    empty.run("generate", "--suite=g", "--from=fused", "--limit=40")
    empty.run("record", "-j1")
    correct = "def kernel(x):\n    return (x.float() * torch.sigmoid(1.702 * x.float())).to(x.dtype)"
    done = empty.replay("g", empty.impl("torch_npu.npu_fast_gelu", correct))
    assert Counter(done.statuses().values()) == {"pass": 40}
    assert {result["traits"]["dtype"] for result in done.results} == {"float16"}


def test_only_what_a_reference_follows_is_varied(empty):
    empty.suite("custom.toml", REFERENCES)
    empty.run("generate", "--suite=g", "--from=custom", "--limit=40")
    empty.run("record", "g", "-j1")
    kernels = empty.write("kernels.py", "def scaled(x, k):\n    return x * k\ndef doubled(x):\n    return x + x")
    flags = [f"--impl=torch_npu.npu_{name}={kernels}:{name}" for name in ("scaled", "doubled")]
    assert set(empty.replay("g", *flags).statuses().values()) == {"pass"}
    assert {"size", "values", "layout"} <= {tag.partition(":")[0] for tag in tags(empty, "g/*scaled*")}
    marks = {"generated", "skip-if-blind", "neighbour", "size:moderate", "size:few-rows"}
    varied = {tag.partition(":")[0] for tag in tags(empty, "g/*doubled*").keys() - marks}
    assert varied - {"neighbour"} == {"dtype", "layout", "args[0]"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--op=adddmm"], "did you mean 'addmm'"),
        (["--from=absent"], "nothing is selected"),
        (["--from=small", "--op=addmm"], "no case that --from selects has the op"),
        (["--op=sum", "--limit=0"], "at least 1"),
        (["--op=sum", "--without=gradient"], "did you mean 'gradients'"),
        (["--op=sum", "--dtype=flaot32"], "did you mean 'float32'"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(small, flags, words):
    assert words in small.run("generate", "--suite=g", *flags, code=2).text
    assert not list(small.store.glob("cases/g.*"))


def test_a_layout_that_the_cpu_itself_gets_wrong_is_no_case(empty):
    source = """
        import torch
        from goldens import Case, normal

        def negated(x):
            return -x.as_strided(x.shape, x.stride(), 0)

        CASES = [Case("c", negated, [normal((4, 9), "float32")])]
    """
    empty.recorded("mine.py", source)
    done = empty.run("generate", "--suite=g", "--from=mine", "--limit=60", "--dtype=float32")
    assert "left out, the CPU's result depends on the layout" in done.out
    empty.run("record", "-j1")
    correct = empty.impl("g:negated", "def kernel(x):\n    return -x")
    assert Counter(empty.replay("g", correct).statuses().values()) == {"pass": 60}


GROUP_NORM = """
[[case]]
name = "norm"
op = "torch.native_group_norm"
args = [
  { shape = [4, 6, 3], dtype = "float32", uniform = [-9, 9] },
  { shape = [6], dtype = "float32", uniform = [1, 2] },
  { shape = [6], dtype = "float32", uniform = [1, 2] },
  4, 6, 3, 2, 0.001,
]
"""


def test_a_call_that_the_cpu_reads_past_is_no_case(empty):
    """This kernel takes an expanded weight for a contiguous one."""
    empty.suite("s.toml", GROUP_NORM)
    done = empty.run("generate", "--suite=g", "--from=s", "--limit=30", "--dtype=float32", "--all", "-j1")
    assert "left out, the CPU reads past its input" in done.out
    empty.run("record", "g", "-j1")
    assert Counter(empty.replay("g").statuses().values()) == {"pass": 30}


POOL_OP = "torch.ops.aten.max_pool2d_with_indices_backward.default"
POOL_BACKWARD = f"""
[[case]]
name = "pool"
op = "{POOL_OP}"
args = [
  {{ shape = [2, 1, 3, 4], dtype = "float32", uniform = [1, 2] }},
  {{ shape = [2, 1, 9, 12], dtype = "float32", uniform = [1, 2] }},
  3, 3, 0, 1, false,
  {{ shape = [2, 1, 3, 4], dtype = "int64", integers = [0, 108] }},
]
"""


def test_an_index_that_the_cpu_trusts_stays_inside_its_tensor(empty):
    """This kernel writes wherever an index into the plane points."""
    empty.suite("s.toml", POOL_BACKWARD)
    done = empty.run("generate", "--suite=g", "--from=s", "--limit=60", "--dtype=float32", "--all", "-j1")
    assert "kills the CPU kernel" not in done.out
    empty.run("record", "g", "-j1")
    checking = f"""
        def kernel(grad, x, *args, **kwargs):
            assert ((args[-1] >= 0) & (args[-1] < x.shape[-2] * x.shape[-1])).all()
            return {POOL_OP}(grad, x, *args, **kwargs)
        """
    assert Counter(empty.replay("g", empty.impl(POOL_OP, checking)).statuses().values()) == {"pass": 60}


def test_it_does_not_replace_the_suite_that_it_starts_from(small):
    assert "would be lost" in small.run("generate", "--suite=small", "--force", "--from=small", code=2).text
    assert len(small.listed("small")) == 4


UNCHECKED = """
[[case]]
name = "remainder"
op = "torch.remainder"
args = [{ shape = [300], dtype = "float32", uniform = [-9, 9] }, { shape = [300], dtype = "float32", uniform = [-9, 9] }]

[[case]]
name = "unbind"
op = "torch.unbind"
args = [{ shape = [3], dtype = "float32", uniform = [-9, 9] }]

[[case]]
name = "channels"
op = "torch.native_batch_norm"
matrix = { size = [2, 3, 4] }
args = [
  { shape = [9, "$size"], dtype = "float32", uniform = [-9, 9] },
  { shape = ["$size"], dtype = "float32", uniform = [1, 2] },
  { none = true }, { none = true }, { none = true }, true, 0.1, 0.001,
]

[[case]]
name = "norm"
op = "F.group_norm"
args = [{ shape = [9, 6, 3], dtype = "float32", uniform = [-9, 9] }, 2, { shape = [6], dtype = "float32", uniform = [1, 2] }]

[[case]]
name = "conv"
op = "F.conv1d"
args = [
  { shape = [2, 3, 9], dtype = "float32", uniform = [-1, 1] },
  { shape = [4, 3, 3], dtype = "float32", uniform = [-1, 1] },
  { shape = [4], dtype = "float32", uniform = [-1, 1] },
]
"""


def test_generate_avoids_calls_that_depend_on_one_cpu_kernel(empty):
    empty.suite("s.toml", UNCHECKED)
    empty.run("generate", "--suite=a", "--from=s/remainder", "--from=s/unbind", "--dtype=int32", "--limit=25", "-j1")
    assert tags(empty, "a/remainder.*")["size:grid"] and not tags(empty, "a/unbind.*")["size:grid"]
    flags = (
        "--from=s/norm",
        "--from=s/conv",
        "--from=s/channels*",
        "--dtype=bfloat16,float32",
        "--limit=120",
        "--all",
        "-j2",
    )
    assert "depends on where a kernel's values overflow" in empty.run("generate", "--suite=b", *flags).out
    axes = {tag.partition(":")[0] for tag in tags(empty, "b/native_batch_norm.*") if ".shape[" in tag.partition(":")[0]}
    assert axes == {"args[0].shape[0]", "args[0].shape[-1]"}
    assert not tags(empty, "b/*conv1d.*")["dtype:mixed-with-float"]


PADDED = """
[[case]]
name = "conv"
op = "F.conv1d"
args = [{ shape = [2, 3, 9], dtype = "float32", uniform = [-1, 1] }, { shape = [4, 3, 3], dtype = "float32", uniform = [-1, 1] }]
kwargs = { padding = 2 }
"""


def test_no_weight_that_is_not_finite_meets_a_convolutions_padding(empty):
    empty.suite("s.toml", PADDED)
    done = empty.run("generate", "--suite=a", "--from=s", "--dtype=float32", "--limit=60", "--all", "-j1")
    assert "a kernel may skip the padding" in done.out
