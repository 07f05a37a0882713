import ast
import subprocess
import sys

from workspace import ROOT, SMALL

PACKAGE = ROOT / "src" / "goldens"
# A module may import its own layer and those after it.
LAYERS = [
    {"__init__", "__main__", "cli", "pytest_plugin", "pytest_items"},
    {"api"},
    {"workflows"},
    {"repro", "report"},
    {"workers"},
    {"execution"},
    {"suites", "runs"},
    {"store"},
    {"compare"},
    {"model"},
    {"arrays"},
    {"errors", "limits", "version"},
]


def imports():
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, (ast.Import, ast.ImportFrom)) else []
            for name in names:
                if isinstance(node, ast.ImportFrom):
                    name = f"{'.' * node.level}{node.module}.{name}"
                yield path.relative_to(PACKAGE).as_posix(), name


def layer(name):
    return next(number for number, names in enumerate(LAYERS) if name.removesuffix(".py") in names)


def test_imports_point_down():
    ours = [(file, name.split(".")[1]) for file, name in imports() if name.startswith("goldens.")]
    assert [(file, name) for file, name in ours if layer(name) < layer(file.split("/")[0])] == []
    assert {file for file, name in ours if name == "execution" and not file.startswith("execution/")} == {
        "workers/main.py"
    }


def test_each_heavy_library_has_one_home():
    def users(library):
        return {file for file, name in imports() if f"{name}.".startswith(f"{library}.")}

    assert {file.split("/")[0] for file in users("torch")} == {"execution"}
    assert users("torch.testing") == {"execution/harvest/opinfo.py"}
    assert users("ray") == {"workers/cluster.py"}
    assert users("h5py") == {"store/hdf5.py"}
    assert users("pickle") == set()
    assert not [name for file, name in imports() if file.startswith("compare/rules/") and name.startswith("goldens")]


def test_the_api_does_the_main_job_and_its_process_never_imports_torch(empty):
    empty.suite("small.toml", SMALL)
    program = """if True:
        import sys, goldens
        assert goldens.record("small", jobs=1).counts == {"recorded": 4}
        run = goldens.replay(device="cpu", modes="eager", jobs=1)
        assert run.exit_code == 0 and [it.status for it in run.results()] == ["pass"] * 4
        assert goldens.diff(run.paths, run.paths).counts == {"unchanged": 4}
        tensors = goldens.load("small/fill")
        assert tensors["args[0]"].min() >= 5 and (tensors["output"] == tensors["after(args[0])"][0]).all()
        try:
            goldens.load("small/absent")
        except goldens.GoldensError:
            print(sorted({"torch", "ray"} & set(sys.modules)))
    """
    assert subprocess.check_output([sys.executable, "-c", program], cwd=empty.path, text=True) == "[]\n"
