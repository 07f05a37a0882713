"""A repro script fails and passes as replay does, with torch and NumPy alone."""

import subprocess

import pytest
from pairs import NAMES, SUITE
from workspace import DROPS_LAST, SMALL, TESTS, bare_venv

from goldens.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    python = bare_venv(tmp_path_factory.mktemp("bare"))
    assert subprocess.run([python, "-c", "import goldens"], capture_output=True).returncode == 1
    return python


def script(python, folder):
    return subprocess.run([python, folder / "repro.py"], capture_output=True, text=True, cwd="/")


def test_a_faulty_kernel_from_a_run_and_then_a_correct_one(small, python):
    small.replay(small.impl("torch.sum", DROPS_LAST), code=1)
    small.run("repro", "small/sum[rows=4]", "--run", "run.jsonl", "-o", "bug")
    done = script(python, small.path / "bug")
    assert done.returncode == 1 and "4 of 4 elements are wrong" in done.stdout
    assert "note:" not in done.stdout  # the script's settings are those of the run
    assert len((small.path / "bug/repro.py").read_text().splitlines()) < 25
    small.run("repro", "small/sum[rows=4]", "--device", "cpu", "-o", "bug")
    assert script(python, small.path / "bug").returncode == 0
    assert "name one of them" in small.run("repro", "small/sum", code=2).text
    assert "is not a repro" in small.run("repro", "small/fill", "-o", "golden_store", code=2).text
    assert "--repeat must be at least 1" in small.run("repro", "small/fill", "--repeat=0", code=2).text


@pytest.mark.parametrize(
    ("statement", "place"),
    [("raise ValueError", "user_code.py:3 in kernel"), ("__import__('os').abort()", 'user_code.py", line 3 in kernel')],
)
def test_the_script_says_where_a_kernel_raises_or_crashes(small, python, statement, place):
    kernel = small.impl("torch.sum", f"def kernel(*args, **kwargs):\n    {statement}\n")
    small.run("repro", "small/sum[rows=4]", "--device=cpu", kernel, "-o", "bug")
    done = script(python, small.path / "bug")
    assert done.returncode and place in done.stdout + done.stderr


def test_every_kind_of_verdict(empty, python):
    empty.recorded("pairs.py", SUITE)
    for name in NAMES:
        assert (
            main(["repro", f"pairs/{name}", "--device=cpu", f"--store={empty.store}", f"--out={empty.path / name}"])
            == 0
        )
    # One import of torch, and a fork for each script.
    driver = """if True:
        import os, runpy, sys, unittest.mock, numpy, torch, torch.fx.experimental.symbolic_shapes
        from importlib.machinery import SourceFileLoader
        from pathlib import Path

        # Every folder has the same copy of the judge, so each of its files is compiled only once.
        compiled = {file.read_bytes(): compile(file.read_bytes(), file, "exec") for file in Path(sys.argv[1], "judge").rglob("*.py")}
        to_code = SourceFileLoader.source_to_code
        SourceFileLoader.source_to_code = lambda loader, source, path: compiled.get(source) or to_code(loader, source, path)
        for name in sys.argv[1:]:
            if not os.fork():
                sys.path.insert(0, name)
                sys.argv = [name]
                try:
                    runpy.run_path(f"{name}/repro.py")
                except BaseException as ending:
                    sys.stdout.flush()
                    os._exit(getattr(ending, "code", 1))  # unloading torch takes a second
            print("exit", name, os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    """
    done = subprocess.run([python, "-c", driver, *NAMES], cwd=empty.path, capture_output=True, text=True)
    exits = [line for line in done.stdout.splitlines() if line.startswith("exit")]
    assert exits == [f"exit {name} {int(not name.startswith('ok'))}" for name in NAMES], done.stdout + done.stderr
    assert done.stdout.count("FAIL pairs/") == sum(not name.startswith("ok") for name in NAMES)


def test_a_bug_that_needs_earlier_calls(empty, python):
    empty.recorded("bugs.py", (TESTS / "inputs/compiler_bugs.py").read_bytes(), "bugs/reuse_*")
    for mode, code in (("dynamic", 1), ("compiled", 0)):
        empty.run("repro", "bugs/reuse_3", "--device", "cpu", "--mode", mode, "-o", mode)
        done = script(python, empty.path / mode)
        assert done.returncode == code and ("FAIL" if code else "PASS") in done.stdout, done.stderr


def test_a_runs_imports_and_helpers_come_along_unless_they_changed(empty, python):
    extension = """
        import torch
        from sign import SIGN
        LIBRARY = torch.library.Library("mine", "DEF")
        LIBRARY.define("neg(Tensor x) -> Tensor")
        LIBRARY.impl("neg", lambda x: x * SIGN, "CompositeImplicitAutograd")
    """
    empty.write("extension.py", extension)
    empty.write("sign.py", "SIGN = -1")
    case = "[[case]]\nname = 'neg'\nop = 'torch.ops.mine.neg'\nargs = [{ values = [1.0, 2.0], dtype = 'float32' }]"
    empty.recorded("s.toml", case, "--import", "extension")
    empty.replay("--import", "extension")
    empty.run("repro", "s/neg", "--run", "run.jsonl", "-o", "bug")
    empty.write("sign.py", "SIGN = -1.5")
    assert script(python, empty.path / "bug").returncode == 0
    assert "sign changed since that run" in empty.run("repro", "s/neg", "--run", "run.jsonl", "-o", "new", code=2).text
    assert not (empty.path / "new").exists()
    empty.run("repro", "s/neg", "--run", "run.jsonl", "--import", "extension", "-o", "new")
    assert script(python, empty.path / "new").returncode == 1
    (empty.path / "new/sign.py").unlink()
    assert script(python, empty.path / "new").returncode == 2


def test_an_edited_kernel_or_case_is_not_taken_for_the_runs(small):
    flag = small.impl("torch.Tensor.sum", DROPS_LAST)
    small.replay(flag, code=1)
    small.write(flag.split("=")[2].partition(":")[0], "def kernel(x, dim): return x.sum(dim)")
    assert "changed since that run" in small.run("repro", "small/sum[rows=4]", "--run", "run.jsonl", code=2).text
    small.run("repro", "small/fill", "--run", "run.jsonl")
    small.recorded("small.toml", SMALL.replace("0.8", "0.9"))
    assert "changed since that run" in small.run("repro", "small/fill", "--run", "run.jsonl", code=2).text
