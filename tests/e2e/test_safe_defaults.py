"""Under default settings nothing leaks, nothing is lost, and nothing exits 0 unchecked. Every secret here is made up."""

import base64
import json
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest
from workspace import DROPS_LAST, SMALL, STAND_IN

pytestmark = pytest.mark.slow

SECRET = "made-up-secret-4711"
CASE = "small/sum[rows=4]"
NEG = "[[case]]\nname = 'neg'\nop = 'torch.neg'\nargs = [{ shape = [64], dtype = 'float32', uniform = [1, 2] }]\n"
REPORTS = ["--html=r.html", "--junit=r.xml", "--markdown=r.md", "--csv=r.csv"]
SUITE = "import json, pathlib, torch\nfrom goldens import Case, uniform\nHERE = pathlib.Path(__file__).parent\n"


def files_containing(text, *paths):
    """Return the names of the files at or under ``paths`` that contain ``text``, also inside a ZIP member."""

    def contents(file):
        yield file.read_bytes()
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                yield from map(archive.read, archive.namelist())

    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
    return [file.name for file in files if any(text.encode() in content for content in contents(file))]


def script(folder):
    done = subprocess.run([sys.executable, folder / "repro.py"], capture_output=True, text=True, cwd="/")
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode


# Leaks


def test_a_repro_has_only_the_files_that_its_kernel_used(small):
    small.write("mine/__init__.py", "from . import tiles\n")
    small.write(
        "mine/tiles.py",
        "import json, pathlib\nEND = json.loads(pathlib.Path(__file__).with_name('t.json').read_text())",
    )
    small.write("mine/t.json", "-1")
    small.write("mine/late.py", "START = 0")
    for name in ("mine/.env", "mine/best.pt", "mine/unused.py", "training.py", "theirs.json"):
        small.write(name, f"'{SECRET}'")
    kernel = """
        import importlib, mine
        def kernel(x, dim):
            return x[:, importlib.import_module("mine." + "late").START : mine.tiles.END].sum(dim)
        def train():
            import training
    """
    other = small.impl("torch.cummin", f"# {SECRET}\nopen('theirs.json').read()\nkernel = torch.cummin")
    small.replay(small.impl("torch.sum", kernel), other, code=1)
    assert "mine/t.json" in small.run("repro", CASE, "--run", "run.jsonl", "-o", "bug").out
    assert files_containing(SECRET, small.path / "bug") == [] and script(small.path / "bug") == 1


def test_a_repro_follows_links_to_code_and_takes_no_hidden_link_nor_another_suites_data(small):
    small.write("customer.txt", SECRET), small.write("config/production", SECRET)
    small.write("common/tiles.py", "END = -1")
    (small.path / ".env").symlink_to("config/production"), (small.path / "helper.py").symlink_to("common/tiles.py")
    suite = """
        from goldens import Case, uniform
        def scaled(x):
            return x * len(open("customer.txt").read())
        CASES = [Case("scaled", scaled, [uniform(4, "float32", 1, 2)])]
    """
    small.recorded("other.py", suite)
    kernel = "import helper\nopen('.env').read()\ndef kernel(x, dim): return x[:, : helper.END].sum(dim)"
    small.replay(small.impl("torch.sum", kernel), code=1)
    small.run("repro", CASE, "--run", "run.jsonl", "-o", "bug")
    assert (
        files_containing(SECRET, small.path / "bug") == [] and (small.path / "bug/helper.py").read_text() == "END = -1"
    )


def test_a_users_file_never_replaces_one_of_the_repros_own(small):
    small.write("data.npz", "theirs")
    small.replay(small.impl("torch.sum", "open('data.npz').read()\nkernel = torch.mean"), code=1)
    assert "rename that file" in small.run("repro", CASE, "--run", "run.jsonl", "-o", "bug", code=2).text


def test_a_repro_and_a_bundle_have_no_unused_helper_and_a_repro_no_values_around_a_view(empty):
    empty.suite("_scales.py", "SCALE = 2")
    empty.suite("_next_model.py", f"DESIGN = '{SECRET}'")
    records = f"torch.tensor({[*b'8 public', *SECRET.encode()]}, dtype=torch.uint8)"
    cases = f"""
from _scales import SCALE
def scaled(x): return x * SCALE
CASES = [Case("scaled", scaled, [torch.ones(2)]), Case("view", "torch.flip", [{records}[:8], [0]])]
CASES += [Case("reaches", "torch.as_strided", [torch.arange(9.0)[:2], [5], [1]])]
"""
    empty.recorded("s.py", SUITE + cases)
    empty.run("pack", "-o", "b.goldens")
    empty.replay("--store=b.goldens", "--allow-code")
    for name in ("scaled", "view", "reaches"):
        empty.run("repro", f"s/{name}", "--device=cpu", "-o", name)
        assert script(empty.path / name) == 0
    assert files_containing(SECRET, *(empty.path / name for name in ("b.goldens", "scaled", "view"))) == []
    encoded = base64.b64encode(f"8 public{SECRET}".encode()).decode()
    assert encoded not in str(np.load(empty.path / "view/data.npz")["description"])


def test_a_run_and_its_reports_have_no_secret_and_no_home_folder(small):
    small.env = {"HOME": str(small.path), "ASCEND_MIRROR": f"https://u:{SECRET}@h.invalid", "HUB_TOKEN": SECRET[::-1]}
    kernel = """
        import os
        def kernel(x, dim):
            print(os.environ["HUB_TOKEN"])
            raise RuntimeError(f"{__file__} cannot reach {os.environ['ASCEND_MIRROR']}")
    """
    small.replay("--store", small.store, small.impl("torch.sum", kernel), *REPORTS, code=1)
    small.run("history", "run.jsonl", "--html=history.html")
    small.run("repro", CASE, "--run", "run.jsonl", "-o", "bug")
    sent = [small.path / name for name in ("run.jsonl", "r.html", "r.xml", "r.md", "r.csv", "history.html", "bug")]
    assert [files_containing(text, *sent) for text in (SECRET, SECRET[::-1], small.path.name)] == [[]] * 3


# Unchecked


def test_a_declined_kernel_exits_2_unless_the_stock_call_is_declined_or_the_policy_says_so(small):
    stepped = "out = { shape = [8], dtype = 'float32', constant = 0, slice = ['::2'] }"
    case = f"[[case]]\nname = 'out'\nop = 'torch.sum'\nargs = [{{ shape = [4, 3], dtype = 'float32', constant = 1 }}, 1]\nkwargs = {{ {stepped} }}"
    small.recorded("s.toml", case)
    kernel = """
        def kernel(x, dim, **kwargs):
            return torch.sum(x[:, :-1] if len(x) == 40 and x.max() > 0 else x, dim, **kwargs)
    """
    flags = small.impl("torch.sum", kernel), "--backend=eager"
    done = small.replay(*flags, "--junit=r.xml", mode="compiled", code=2)
    assert [(result["case"], result.get("unchecked")) for result in done.results if result["status"] == "skip"] == [
        ("s/out", None),
        ("small/sum[rows=40]", True),
    ]
    assert "make it traceable" in done.out and '<error type="skip"' in (small.path / "r.xml").read_text()
    small.policy("[[skip]]\ncases = 'small/sum[rows=40]'\nreason = 'it branches on data'")
    small.replay(*flags, mode="compiled")


def test_an_uninformative_case_exits_2_unless_a_command_collected_it(small):
    case = "[[case]]\nname = 'cancels'\nop = 'torch.sum'\nargs = [{ dtype = 'float32', values = [1e8, -1e8, 1.0] }]"
    assert "replay exits 2" in small.recorded("s.toml", case).out
    assert "s/cancels: not checked" in small.replay(code=2).out
    small.write("program.py", "import torch\ntorch.tensor([1e8, -1e8, 2.0]).sum()")
    small.run("capture", "--suite=s", "--force", "--", "program.py")
    assert "1 uninformative cases are set aside" in small.run("record", "-j1").out
    assert small.replay().of("sum.000")["blind"]
    assert [backup.read_text() for backup in small.store.glob("cases/s.toml.*.bak")] == [case]


def test_an_update_keeps_the_suites_that_were_not_selected(small):
    small.run("pack", "-o", "monday.goldens")
    small.recorded("new.toml", NEG)
    small.run("pack", "new", "--since=monday.goldens", "-o", "tuesday.goldens")
    assert len(small.listed("--store=tuesday.goldens")) == 5
    small.recorded("small.toml", SMALL.rpartition("[[case]]")[0])
    assert "small/fill: no longer" in small.run("pack", "--since=tuesday.goldens", "-o", "wednesday.goldens").out
    assert "tuesday.goldens builds on" in small.run("pack", "-o", "monday.goldens", code=2).text


@pytest.mark.parametrize("name", ["cases/more/neg.toml", "cases/neg.toml.txt", "neg.toml"])
def test_a_case_file_that_is_never_read_exits_2(small, name):
    for harmless in ("cases/_old/neg.toml", "cases/small.toml~", "cases/small.toml.orig"):
        small.write(f"golden_store/{harmless}", NEG)
    small.write("golden_store/cases/data/sizes.toml", "sizes = [1]")
    small.run("record")
    small.write(f"golden_store/{name}", NEG.encode("utf-16"))
    for done in (small.run("record", code=2), small.run("pack", "-o", "b", code=2), small.replay(code=2)):
        assert f"{name} holds cases that are never read" in done.text


def test_a_demanding_rule_that_matches_no_case_exits_2(small):
    small.policy("[[repeatable]]\ncases = ['small/fill', 'small/smu']\nreason = 'training'")
    assert "'small/smu' in repeatable #1" in small.replay("small/fill", code=2).out
    small.policy("[[tolerance]]\nop = 'torch.smu'\nrtol = 0\nreason = 'the same bits'")
    assert "'torch.smu' in tolerance #1" in small.run("pack", "-o", "b.goldens", code=2).text
    small.policy("[[tolerance]]\nop = 'torch.smu'\nrtol = 1e-7\nreason = 'close'")
    assert "note: policy.toml: 'torch.smu' in tolerance #1" in small.replay("small/fill").out
    small.policy("[[repeatable]]\ncases = 'small/sum'\nreason = 'training'\n[[skip]]\ncases = 'gone'\nreason = 'old'")
    small.run("pack", "small/fill", "-o", "b.goldens")
    small.replay("--store=b.goldens")


def test_a_chip_that_does_not_exist_is_no_reason_to_skip(small):
    small.recorded("s.toml", NEG + "matrix = { soc = ['Ascend310P', 'ascend910b'] }\nnpu = { soc = '$soc' }")
    done = small.replay(device="npu", env=STAND_IN, code=2)
    assert [result["case"] for result in done.results if result.get("unchecked")] == ["s/neg[soc=ascend910b]"]


def test_a_fallback_that_is_announced_while_a_kernel_loads_exits_2(small):
    kernel = small.impl("torch.sum", "print('aten::sum will fall back to run on the CPU')\nkernel = torch.sum")
    assert "while your code was loading" in small.replay(kernel, device="npu", env=STAND_IN, code=2).text


def test_a_kernel_for_a_function_runs_on_its_generated_cases(empty):
    empty.recorded(
        "s.py", SUITE + "def twice(x): return x * 2\nCASES = [Case('a', twice, [uniform((4, 8), 'float32')])]"
    )
    empty.run("generate", "--suite=hard", "--from=s", "--limit=2", "-j1")
    empty.run("record", "-j1")
    empty.run("pack", "-o", "b.goldens")
    done = empty.replay("--store=b.goldens", empty.impl("s:twice", "def kernel(x): raise ValueError"), code=1)
    assert list(done.statuses().values()) == ["error"] * 3


def test_triton_interpret_reaches_only_eager_calls_on_the_cpu(small):
    kernel = small.impl("torch.sum", "import os\nON = os.environ['TRITON_INTERPRET']\nkernel = torch.sum")
    small.replay(CASE, kernel, env={"TRITON_INTERPRET": "1"})
    assert "KeyError" in small.replay(CASE, kernel, device="npu", env=STAND_IN | {"TRITON_INTERPRET": "1"}, code=2).text


# Lost data


def test_no_command_writes_over_a_users_file(small):
    small.replay(small.impl("torch.sum", DROPS_LAST), *REPORTS, code=1)
    small.run("report", "run.jsonl", *REPORTS, code=1)
    small.run("diff", "run.jsonl", "run.jsonl", *REPORTS)
    for _ in range(2):
        small.run("history", "run.jsonl", "--html=h.html")
        small.run("pack", "-o", "b.goldens")
        small.run("repro", CASE, "--run=run.jsonl", "-o", "bug")
    with zipfile.ZipFile(small.path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", "a month of training")
    texts = {"README.md": "# goldens replay notes", "index.html": "<!doctype html>", "mine/harness.py": "# ours"}
    texts |= {"bug/notes.txt": "for the vendor", "run.outputs/mine.h5": "a dump", "t.csv": "case,time"}
    for name, text in texts.items():
        small.write(name, text)
    for arguments in [
        ("report", "run.jsonl", "--markdown=README.md"),
        ("report", "run.jsonl", "--csv=t.csv"),
        ("report", "run.jsonl", "--junit=r.html"),
        ("history", "run.jsonl", "--html=index.html"),
        ("pack", "-o", "model.pt"),
        ("repro", CASE, "-o", "mine"),
        ("repro", CASE, "-o", "bug"),
    ]:
        assert "name another" in small.run(*arguments, code=2).text
    small.replay()
    assert {name: (small.path / name).read_text() for name in texts} == texts
    assert [path.name for path in (small.path / "run.outputs").iterdir()] == ["mine.h5"]


def test_a_repro_keeps_nothing_of_the_one_that_it_replaces(small):
    small.run("repro", CASE, small.impl("torch.sum", f"# {SECRET}\n{DROPS_LAST}"), "-o", "bug")
    assert files_containing(SECRET, small.path / "bug")
    small.run("repro", "small/fill", "-o", "bug")
    assert not files_containing(SECRET, small.path / "bug")


def test_adopt_force_keeps_a_suite_that_would_lose_cases(small):
    test = "import torch\n{}\ndef test_op():\n    {}\n    torch.ones(4).npu().exp()\n"
    for name in ("a", "b"):
        small.write(f"tests/test_{name}.py", test.format("", ""))
    adopt = "adopt", "tests", "--suite=adopted", "--force", "-j1"
    small.run(*adopt)
    before = (small.store / "cases/adopted.toml").read_bytes()
    for parts in [("import absent_module", ""), ("", "import absent_module")]:
        small.write("tests/test_b.py", test.format(*parts))
        assert "absent_module" in small.run(*adopt, code=2).text
        assert (small.store / "cases/adopted.toml").read_bytes() == before
    for _ in range(2):  # a suite that was made with a stub can be made again with it
        small.run("adopt", "tests", "--suite=stubbed", "--force", "-j1")


def test_prune_keeps_an_expected_failure_whose_bug_may_still_be_there(small):
    small.recorded("s.toml", NEG)
    small.replay(small.impl("torch.sum", DROPS_LAST), code=1)
    small.run("excuse", "run.jsonl", "--reason=reported")
    before = (small.store / "policy.toml").read_bytes()
    small.replay(small.impl("torch.sum", "def kernel(x, dim): raise OSError('no libsum.so')"), code=1)
    assert "kept: xfail #1" in small.run("excuse", "run.jsonl", "--prune").out
    (small.store / "cases/small.toml").rename(small.store / "cases/_small.toml")
    assert "its suite is absent" in small.run("excuse", "run.jsonl", "--prune", code=2).out
    assert (small.store / "policy.toml").read_bytes() == before


@pytest.mark.parametrize(("suite", "aside"), [("a.toml", "_a.toml"), ("a.toml", "old/a.toml"), ("s.py", "_s.py")])
def test_gc_keeps_the_inputs_of_a_suite_that_is_set_aside(small, suite, aside):
    small.recorded("s.py", SUITE + "CASES = [Case('big', 'torch.neg', [torch.arange(999.0)])]")
    (stored,) = small.store.glob("inputs/*")
    if suite == "a.toml":
        small.recorded(suite, NEG.replace("[64]", "[999]").replace("uniform = [1, 2]", f"stored = '{stored.stem}'"))
        (small.store / "cases/s.py").unlink()
    (small.store / "cases/old").mkdir()
    file = (small.store / "cases" / suite).rename(small.store / "cases" / aside)
    small.run("record", code=2 * ("old" in aside))
    small.run("gc")
    assert stored.exists()
    file.unlink()
    small.run("record")
    small.run("gc")
    assert not stored.exists()


# Files that a suite or a kernel depends on


def test_an_edit_to_any_file_that_a_suite_uses_is_noticed(empty):
    suite = """
import sys, h5py, numpy
sys.path.append(str(HERE / "../../lib"))
import early
def scaled(x):
    import late
    return x * early.FACTOR * late.FACTOR * json.loads((HERE / "scale.json").read_text())
CASES = [Case("scaled", scaled, [torch.ones(2)]), Case("h5", "torch.neg", [torch.tensor(h5py.File("x.h5")["x"][()])])]
CASES += [Case(it.stem, "torch.neg", [torch.from_numpy(numpy.load(it))]) for it in sorted(HERE.glob("dumps/*.npy"))]
"""

    def write_h5(value):
        with h5py.File(empty.path / "x.h5", "w") as file:
            file["x"] = [value]

    edits = [
        lambda value: empty.write("lib/early.py", f"FACTOR = {value}"),
        lambda value: empty.write("lib/late.py", f"FACTOR = {value}"),
        lambda value: empty.suite("scale.json", str(value)),
        lambda value: np.save(empty.store / "cases/dumps/first.npy", [value]),
        lambda value: np.save(empty.store / f"cases/dumps/{value}.npy", [value]),
        write_h5,
    ]
    empty.env = {"PYTHONDONTWRITEBYTECODE": "1"}
    empty.suite("dumps/notes.txt", "")
    for edit in edits:
        edit(1)
    empty.recorded("s.py", SUITE + suite)
    empty.run("record", "--check", "-j1")
    for number, edit in enumerate(edits):
        edit(22)
        assert {line["state"] for line in empty.listed().values()} == {"stale"}, number
        assert ("1 accepted" in empty.run("record", "--accept", "-j1").out) == (number < 3)
    assert len(empty.replay().results) == 5
    # A clone elsewhere, which lacks some of the files, still replays.
    clone = empty.path / "clone/golden_store"
    clone.parent.mkdir()
    assert {line["state"] for line in empty.listed("--store", empty.store.rename(clone)).values()} == {"recorded"}


def test_record_notices_an_edit_to_an_extensions_op(empty):
    extension = "import torch\nL = torch.library.Library('mine', 'DEF')\nL.define('neg(Tensor x) -> Tensor')\n"
    empty.write("ext.py", extension + "L.impl('neg', torch.neg, 'CompositeImplicitAutograd')")
    empty.recorded("s.toml", NEG.replace("torch.neg", "torch.ops.mine.neg"), "--import=ext")
    empty.run("record", "--check", "--import=ext")
    empty.write("ext.py", extension + "L.impl('neg', torch.sigmoid, 'CompositeImplicitAutograd')")
    assert "1 changed" in empty.run("record", "--check", "--import=ext", code=1).out


def test_a_kernel_in_a_folder_with_a_librarys_name_is_the_users_code(small):
    source = "END = int(open('end.txt').read())\ndef kernel(x, dim): return x[:, :END].sum(dim)"
    small.write("triton/torch/k.py", source), small.write("end.txt", "64")
    flags = "small/sum", "--impl=torch.sum=triton/torch/k.py:kernel"
    small.replay(*flags)
    small.write("end.txt", "32")
    assert "end.txt has changed" in small.replay(*flags, "--resume", code=2).text


def test_resume_refuses_after_a_data_file_changed_but_not_after_a_cache_did(small):
    kernel = """
        import pathlib
        END, CACHE = int(open("end.txt").read()), pathlib.Path("cache.txt")
        def kernel(x, dim):
            CACHE.write_text(CACHE.read_text() + "tuned")
            return x[:, :END].sum(dim)
    """
    small.write("end.txt", "64"), small.write("cache.txt", "")
    flags = "small/sum", small.impl("torch.sum", kernel)
    lines = small.replay(*flags).lines
    small.write("run.jsonl", "".join(json.dumps(line) + "\n" for line in lines[:2]))
    small.replay(*flags, "--resume")
    small.write("end.txt", "32")
    assert "end.txt has changed" in small.replay(*flags, "--resume", code=2).text


# What diff and history call fixed


def test_a_pass_fixes_only_the_failures_of_its_own_chip_and_backend(small):
    wrong = small.replay(CASE, small.impl("torch.sum", DROPS_LAST), code=1).lines
    correct = small.replay(CASE, small.impl("torch.sum", "kernel = torch.sum")).lines

    def run(lines, chip, backend="inductor"):
        header, result, footer = json.loads(json.dumps(lines))
        header["environment"] |= {"device": "npu", "chip": chip} if chip else {}
        header |= {"backend": backend, "planned": {"compiled": [CASE]}}
        text = "".join(json.dumps(line) + "\n" for line in (header, result | {"mode": "compiled"}, footer))
        return small.write(f"{result['status']}-{chip}-{backend}.jsonl", text)

    failed = run(wrong, "Ascend310P3")
    later = {run(correct, "Ascend310P3"): True, run(correct, "Ascend910B3"): False, run(correct, ""): False}
    for passed, is_fixed in (later | {run(correct, "Ascend310P3", "npugraphs"): False}).items():
        assert small.changes(failed, passed, 0) == {"sum[rows=4]": "fixed" if is_fixed else "passes_elsewhere"}
        assert small.run("history", failed, passed, "--json").json[0]["trend"] == ("fixed" if is_fixed else "failing")
    runs = failed, run(wrong, "Ascend910B3"), run(correct, "Ascend910B3")
    assert small.run("history", *runs, "--json").json[0]["trend"] == "failing"


def test_diff_exits_1_when_a_failure_spreads(small):
    kernel = "def kernel(x, dim):\n    y = x.sum(dim)\n    y[:{}] *= 2\n    return y"
    for count in (1, 40):
        small.replay("small/sum[rows=40]", small.impl("torch.sum", kernel.format(count)), out=f"{count}.jsonl", code=1)
    assert small.changes("1.jsonl", "40.jsonl", 1) == {"sum[rows=40]": "regressed"}
    assert small.changes("40.jsonl", "1.jsonl", 0) == {"sum[rows=40]": "drifted"}


# Names, and ops that no case can check


def test_a_higher_limit_keeps_the_names_of_cases(empty):
    given = "reference = { given = [{ dtype = 'float32', values = [-1.0, -2.0] }] }"
    empty.suite("s.toml", NEG.replace("shape = [64], ", "").replace("uniform", "values") + given)
    empty.write("program.py", "import torch\nfor n in (1, 2, 3, 4):\n    torch.full([n], 1e9 if n == 4 else 1.0).neg()")

    def names(command, limit, *rest):
        empty.run(command, f"--suite={command}", "--force", f"--limit={limit}", *rest)
        return {(line["hash"], name) for name, line in empty.listed(command).items()}

    assert names("generate", 2, "--from=s", "-j1") < names("generate", 2000, "--from=s", "-j1")
    assert names("capture", 2, "--op=*neg*", "--", "program.py") < names("capture", 9, "--op=*neg*", "--", "program.py")


def test_generate_refuses_an_op_whose_result_is_uninitialised(small):
    done = small.run("generate", "--suite=g", "--op=empty", "--limit=5", "-j1", code=2)
    assert "uninitialised" in done.text and not (small.store / "cases/g.toml").exists()
