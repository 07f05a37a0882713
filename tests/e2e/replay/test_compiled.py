import pytest
from workspace import STAND_IN, TESTS

pytestmark = pytest.mark.slow


def test_real_compiler_bugs_are_caught(empty):
    empty.recorded("bugs.py", (TESTS / "inputs/compiler_bugs.py").read_bytes())
    assert set(empty.replay().statuses().values()) == {"pass"}
    compiled = empty.replay("bugs/bug_*", "bugs/fine_*", mode="eager,compiled", jobs=2, code=1)
    statuses = compiled.statuses("compiled")
    assert {name for name, status in statuses.items() if status in ("fail", "error", "crash")} == {
        name for name in statuses if name.startswith("bug_")
    }
    assert [status for name, status in statuses.items() if name.startswith("fine_")] == ["pass"] * 5
    assert "eager passes and compiled fails" in compiled.out
    reused = empty.replay("bugs/reuse_*", mode="compiled,dynamic", jobs=2, code=1)
    assert set(reused.statuses("compiled").values()) == {"pass"}
    assert reused.statuses("dynamic")["reuse_0"] == "pass" and "fail" in reused.statuses("dynamic").values()


def test_a_programs_literals_stay_literals_so_that_dynamic_mode_meets_real_bugs(empty):
    empty.recorded("bugs.toml", (TESTS / "inputs/compiler_bugs_2.toml").read_bytes())
    done = empty.replay(mode="eager,dynamic", jobs=2, code=1)
    assert set(done.statuses("eager").values()) == {"pass"} and set(done.statuses("dynamic").values()) == {"fail"}


def test_what_dynamo_declines_is_a_skip_and_skips_alone_do_not_pass(small):
    declined = small.impl("torch.sum", "def kernel(x, dim):\n    torch._dynamo.graph_break()\n    return x.sum(dim)")
    done = small.replay("small/sum", declined, mode="eager,compiled", code=2)
    assert set(done.statuses("compiled").values()) == {"skip"}
    assert "nothing passed in compiled mode" in done.out


def test_a_kernel_that_raises_is_an_error_and_no_skip(small):
    raising = small.impl("torch.sum", "def kernel(x, dim):\n    raise ValueError('no such tiling')")
    result = small.replay("small/sum[rows=4]", raising, mode="compiled", code=1).of("sum[rows=4]")
    assert (result["status"], result["message"]) == ("error", "ValueError: no such tiling")


def test_another_backend_and_gradients_and_errors_when_compiled(empty):
    suite = """
        import torch
        from goldens import Case, normal

        def gate(x, y):
            return torch.sigmoid(x) * y

        CASES = [
            Case("grad", gate, [normal((4, 9), "float32"), normal((9,), "float32")], grad=True),
            Case("raises", "torch.sum", [torch.ones(2)], {"dim": 3}, raises="IndexError"),
        ]
    """
    empty.recorded("s.py", suite)
    done = empty.replay(mode="compiled,dynamic")
    assert set(done.of("grad", "dynamic")["outputs"]) == {"output", "grad(args[0])", "grad(args[1])"}
    assert done.of("raises", "compiled")["status"] == "pass"
    assert empty.replay("--backend", "aot_eager", mode="compiled").of("grad")["kernels"] == "eager"


def test_a_kernel_that_was_never_judged_exits_2(small):
    small.recorded(
        "more.toml",
        "[[case]]\nname = 'dim'\nop = 'torch.sum'\nargs = [{ values = [1.0], dtype = 'float32' }, 5]\nraises = 'IndexError'",
    )
    declined = small.impl(
        "torch.sum", "def kernel(x, dim):\n    total = x.sum(dim)\n    return total if x.max() < 0 else x"
    )
    done = small.replay(declined, "--backend=eager", mode="compiled", code=2)
    assert (
        done.statuses()["cummin"] == done.statuses()["dim"] == "pass"
        and "torch.sum was never judged in compiled mode" in done.out
    )
    small.policy("[[skip]]\nop = 'torch.sum'\nreason = 'slow'")
    assert "never judged in eager mode" in small.replay(declined, code=2).out


def test_the_call_after_autotuning_is_judged_and_no_variable_hides_it(small):
    backend = """
        import os, torch
        os.environ["TRITON_INTERPRET"] = "1"

        @torch._dynamo.register_backend
        def tuning(graph, inputs):
            calls = []
            def run(*args):
                calls.append(args)
                is_eager = len(calls) == 1 or {"INDUCTOR_ASCEND_CHECK_ACCURACY", "TRITON_INTERPRET"} & set(os.environ)
                return [it if is_eager else it * 2 for it in graph(*args)]
            return run
    """
    small.write("tuning.py", backend)
    flags = ("small/sum[rows=4]", "--import=tuning", "--backend=tuning")
    done = small.replay(*flags, mode="compiled,dynamic", env={"INDUCTOR_ASCEND_CHECK_ACCURACY": "1"}, code=1)
    assert [result["status"] for result in done.results] == ["fail"] * 2


def test_a_compiler_that_traces_leaves_nothing_in_the_current_folder(small):
    small.write("tracing.py", "import torch._inductor.config\ntorch._inductor.config.trace.enabled = True")
    before = {path.name for path in small.path.iterdir()}
    small.replay("small/sum[rows=4]", "--import=tracing", device="npu", mode="compiled", env=STAND_IN)
    assert {path.name for path in small.path.iterdir()} == before | {"run.jsonl"}
