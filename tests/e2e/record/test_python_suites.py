import numpy as np
import pytest
from workspace import STAND_IN

import goldens

pytestmark = pytest.mark.slow

DESIGN = """
import os
import torch
from goldens import Case, uniform

def scaled_sum(x, k):
    return (x * k).sum(-1)

def gelu_on_cpu(x):
    assert "REPLAYING" not in os.environ
    return x * torch.sigmoid(1.702 * x)

CASES = [
    Case("fused", scaled_sum, [uniform((4, 8), "float32", -1, 1), 2.0]),
    Case("given", "torch.cummin", [torch.tensor([3.0, 1.0, 1.0])], {"dim": 0}),
    Case("large", torch.sum, [torch.arange(9000.0).view(90, 100).T[1::2], 0]),
    Case("custom", "torch_npu.npu_fast_gelu", [uniform((64,), "float16", -4, 4)], reference=gelu_on_cpu),
    Case("bad_dim", "torch.sum", [torch.ones(2)], {"dim": 3}, raises="IndexError"),
]
"""


def test_a_device_only_op_replays_without_its_reference(empty):
    empty.recorded("mine.py", DESIGN)
    done = empty.replay(device="npu", env={**STAND_IN, "REPLAYING": "1"})
    assert list(done.statuses().values()) == ["pass"] * 5
    assert "--device npu" in empty.replay("mine/custom", code=1).of("custom")["message"]
    tensors = goldens.load("mine/large", store=empty.store)
    assert tensors["args[0]"].strides == (8, 400)
    np.testing.assert_array_equal(tensors["output"], np.arange(9000).reshape(90, 100).T[1::2].sum(0))


def test_an_edit_is_noticed_and_a_changed_result_needs_accept(empty):
    empty.recorded("mine.py", DESIGN)
    empty.suite("mine.py", DESIGN.replace("\n", "\r\n").encode())
    empty.run("record", "--check")
    empty.suite("mine.py", DESIGN + "# a comment\n")
    assert set(empty.replay(code=2).statuses().values()) == {"stale"}
    assert "2 identical" in empty.run("record").out
    before = empty.golden("mine/fused")
    assert "1 changed" in empty.recorded("mine.py", DESIGN.replace("x * k", "x * k + 1"), code=1).out
    assert empty.replay("mine/fused", "mine/given", code=2).statuses() == {"fused": "stale", "given": "pass"}
    empty.run("record", "--accept")
    assert empty.golden("mine/fused") != before and before.exists()


def test_a_bundles_python_runs_only_when_allowed(empty):
    empty.recorded("mine.py", DESIGN + "open('was_run', 'w')\n")
    (empty.path / "was_run").unlink()
    empty.run("pack", "-o", "b.goldens")
    bundle = ("--store", "b.goldens")
    assert "--allow-code" in empty.replay(*bundle, code=2).text
    empty.replay(*bundle, "mine/given", "mine/large")
    for command in (["list"], ["verify"], ["show", "mine/fused"]):
        empty.run(*command, *bundle)
    assert not (empty.path / "was_run").exists()
    empty.replay(*bundle, "mine/fused", "--allow-code")


def test_a_call_with_no_single_result_is_refused_and_the_rest_recorded(empty):
    suite = """
        import os, random
        import torch
        from goldens import Case, uniform

        X = uniform((4, 4), "float32")
        def python_random(x): return x + random.random()
        def half_written(x):
            out = torch.empty(8, 4)
            out[:4] = x
            return out
        def one_vector(x): return torch.linalg.svd(x).U * 2
        def by_ties(x): return x[x.round().argsort(0)].cumsum(0)
        def aborts(x): os.abort()

        CASES = [
            Case("gumbel", "torch.nn.functional.gumbel_softmax", [X]),
            Case("python_random", python_random, [X]),
            Case("empty", "torch.empty_like", [X]),
            Case("half_written", half_written, [X]),
            Case("one_vector", one_vector, [X]),
            Case("by_ties", by_ties, [uniform((40,), "float32")]),
            Case("tied_gradient", "torch.sort", [uniform((40,), "float32", 1, 1)], grad=True),
            Case("aborts", aborts, [X]),
            Case("raises", "torch.sum", [X, 7]),
            Case("does_not_raise", "torch.sum", [X], raises="IndexError"),
            Case("local", lambda x: x, [X]),
            Case("fine", "torch.sum", [X]),
        ]
    """
    done = empty.recorded("s.py", suite, code=2)
    causes = {"gumbel": "random", "python_random": "random", "empty": "uninitialised", "half_written": "uninitialised"}
    causes |= {"one_vector": "signs", "aborts": "SIGABRT", "raises": "IndexError", "does_not_raise": "returns a value"}
    for name, cause in (causes | {"local": "module-level", "by_ties": "leaves open"}).items():
        assert any(f"s.py: case s/{name}:" in line and cause in line for line in done.text.splitlines()), name
    assert "2 recorded" in done.out
    statuses = empty.replay("s/fine", "s/tied_gradient", "s/local", code=2).statuses()
    assert statuses == {"fine": "pass", "tied_gradient": "pass", "local": "missing"}


def test_a_rewritten_function_gets_its_own_budget_though_its_result_is_the_same(empty):
    suite = "from goldens import Case, normal\ndef gate(x): return {}\nCASES = [Case('a', gate, [normal(999, 'fp32')])]"
    coarse = "(x.bfloat16() * x.bfloat16().sigmoid()).float()"
    kernel = empty.impl("s:gate", f"def kernel(x): return {coarse}")
    empty.recorded("s.py", suite.format(coarse))
    empty.replay(kernel)
    empty.recorded("s.py", suite.format("x * x.sigmoid()"))
    empty.replay(kernel, code=1)


def test_a_helper_module_is_part_of_its_suite(empty):
    empty.suite("_scales.py", "SCALE = 2")
    empty.recorded(
        "s.py",
        "import _scales, goldens\ndef f(x): return x * _scales.SCALE\nCASES = [goldens.Case('a', f, [goldens.normal(9, 'fp32')])]",
    )
    empty.run("pack", "-o", "b.goldens")
    empty.suite("_scales.py", "SCALE = 3")
    assert empty.replay(code=2).statuses() == {"a": "stale"}
    assert empty.replay("--store", "b.goldens", "--allow-code").statuses() == {"a": "pass"}


@pytest.mark.parametrize(
    ("source", "words"), [("CASES = [", "SyntaxError"), ("x = 1", "must define CASES"), ("\nimport absent", "line 2")]
)
def test_a_broken_file_is_named(empty, source, words):
    text = empty.recorded("broken.py", source, code=2).text
    assert "broken.py" in text and words in text


def test_an_extension_is_loaded_by_import(empty):
    extension = """
        import torch

        @torch.library.custom_op("mine::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor:
            return x * 2
    """
    empty.write("my_ops.py", extension)
    case = (
        "[[case]]\nname = 'a'\nop = 'torch.ops.mine.twice'\nargs = [{ shape = [4], dtype = 'fp32', normal = [0, 1] }]"
    )
    assert "--import" in empty.recorded("s.toml", case, code=2).text
    empty.run("record", "--import", "my_ops")
    assert empty.replay("--import", "my_ops").statuses() == {"a": "pass"}


def test_a_suite_may_declare_its_encoding(empty):
    suite = "# coding: {}\nimport torch\nfrom goldens import Case\nCASES = [Case('neg', 'torch.neg', [torch.ones(len('µé'))])]"
    empty.suite("modern.py", suite.format("utf-8").encode())
    empty.recorded("legacy.py", suite.format("latin-1").encode("latin-1"))
    assert len({line["hash"] for line in empty.listed().values()}) == 1
