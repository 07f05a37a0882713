"""Each worker is a fork of one clean process, and behaves as a new process would."""

import json

import pytest

pytestmark = pytest.mark.slow

SUMS = """
[[case]]
name = "sum"
op = "torch.sum"
matrix = { rows = [1, 2, 3] }
args = [{ shape = ["$rows", 8], dtype = "float32", uniform = [1, 2] }, 1]
"""
# Each worker that imports this extension logs what it finds, and leaves a mark in torch.
LOGS_STATE = """
    import json, os, random, numpy, torch
    draws = [torch.rand(1).item(), numpy.random.rand(), random.random()]
    found = {"pid": os.getpid(), "parent": os.getppid(), "is_marked": hasattr(torch, "mark"), "draws": draws}
    print(json.dumps(found), file=open("workers.log", "a"), flush=True)
    torch.mark = True
"""
LOGS_IMPORTS = """
    import os, sys, threading, time

    def hook(event, arguments):
        if event == "import" and arguments[0] == "torch":
            print(os.getpid(), file=open("imports.log", "a"), flush=True)
            {}

    sys.addaudithook(hook)
"""


@pytest.fixture
def sums(empty):
    empty.recorded("s.toml", SUMS)
    return empty


def crash_three_times(workspace, on_import):
    """Replay with ``on_import`` as a side effect of importing torch. Return the workers, and who imported torch."""
    workspace.write("site/sitecustomize.py", LOGS_IMPORTS.format(on_import))
    workspace.write("logs_state.py", LOGS_STATE)
    aborts = workspace.impl("torch.sum", "import os\ndef kernel(x, dim): os.abort()")
    done = workspace.replay(aborts, "--import=logs_state", env={"PYTHONPATH": "site"}, code=1)
    assert list(done.statuses().values()) == ["crash"] * 3
    workers = list(map(json.loads, (workspace.path / "workers.log").read_text().splitlines()))
    return workers, set(map(int, (workspace.path / "imports.log").read_text().split()))


def test_torch_is_imported_once_and_no_state_passes_from_one_worker_to_the_next(sums):
    workers, importers = crash_three_times(sums, "pass")
    assert len(workers) >= 3 and len(importers) == 1
    assert {worker["parent"] for worker in workers} == importers
    assert not any(worker["is_marked"] for worker in workers)
    assert len({draw for worker in workers for draw in worker["draws"]}) == 3 * len(workers)


@pytest.mark.parametrize(
    "on_import",
    ["threading.Thread(target=time.sleep, args=[600], daemon=True).start()", "os.open('/dev/zero', os.O_RDONLY)"],
    ids=["thread", "device file"],
)
def test_a_process_that_is_not_safe_to_fork_is_not_forked(sums, on_import):
    workers, importers = crash_three_times(sums, on_import)
    assert len(workers) >= 3 and {worker["pid"] for worker in workers} <= importers


def test_the_death_of_the_server_costs_one_case(sums):
    kernel = """
        import os, time
        def kernel(x, dim):
            if len(x) == 2:
                os.kill(os.getppid(), 9)
                time.sleep(600)
            return x.sum(dim)
    """
    done = sums.replay(sums.impl("torch.sum", kernel), code=1, timeout=300)  # with an option, this is the real command
    assert list(done.statuses().values()) == ["pass", "crash", "pass"]


def test_a_compiler_variable_that_an_extension_sets_has_its_effect(sums):
    extension = """
        import os
        os.environ["TORCHINDUCTOR_SIZE_ASSERTS"] = "0"
        import torch._inductor.config

        @torch._dynamo.register_backend
        def wrong_without_asserts(graph, inputs):
            factor = 1 if torch._inductor.config.size_asserts else 2
            return lambda *args: [result * factor for result in graph(*args)]
    """
    sums.write("extension.py", extension)
    done = sums.replay("--import=extension", "--backend=wrong_without_asserts", mode="compiled", code=1, timeout=300)
    assert list(done.statuses().values()) == ["fail"] * 3


def test_a_decomposition_that_an_extension_registers_is_used(small):
    extension = """
        import torch
        from torch._inductor.decomposition import decompositions
        decompositions[torch.ops.aten.cummin.default] = lambda x, dim: (x + 1, torch.zeros_like(x, dtype=torch.int64))
    """
    small.write("extension.py", extension)
    assert small.replay("small/cummin", "--import=extension", mode="compiled", code=1).of("cummin")["status"] == "fail"


@pytest.mark.parametrize(
    ("body", "backend", "worker_count"),
    [
        ("torch._dynamo.graph_break(); return x.sum(dim)", "inductor", 1),
        ("return x.sum(dim) + 1", "aot_eager", 1),
        ("return x.sum(dim) + 1", "inductor", 3),
    ],
    ids=["declined", "eager kernels", "generated kernels"],
)
def test_only_generated_code_that_went_wrong_costs_a_new_worker(sums, body, backend, worker_count):
    kernel = sums.impl("torch.sum", f"print(file=open('loads.log', 'a'), flush=True)\ndef kernel(x, dim): {body}")
    done = sums.replay(kernel, "--backend", backend, mode="compiled", code=None)
    assert done.code and len(done.results) == 3
    assert len((sums.path / "loads.log").read_text().splitlines()) == worker_count
