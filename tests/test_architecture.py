import ast
import graphlib
import re
import subprocess
import sys
from collections import defaultdict
from functools import cache

import pytest
from workspace import ROOT, SMALL

from goldens.cli.parser import build

PACKAGE = ROOT / "src" / "goldens"
# A module may import its own layer and those after it.
LAYERS = [
    {"__init__", "__main__", "cli", "pytest_plugin", "pytest_items", "devices"},
    {"api"},
    {"workflows"},
    {"engine", "repro", "report", "mutation"},
    {"workers"},
    {"execution"},
    {"suites", "runs"},
    {"store"},
    {"compare"},
    {"model"},
    {"arrays"},
    {"errors", "limits", "version"},
]
EXECUTION_LAYERS = [
    "executor",
    "preloading",
    "compile_cache",
    "sources",
    "replay",
    "record",
    "budgets",
    "tracing",
    "calling",
    "devices",
    "base",
]


@cache
def imports():
    """Each import in the package, as the importing file and the full imported name."""
    return list(find_imports())


def find_imports():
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
        "workers/main.py",
        "devices.py",
    }


def test_imports_point_down_inside_execution():
    upward = [
        (file, name)
        for file, name in imports()
        if file.startswith("execution/") and name.startswith("goldens.execution.")
        if EXECUTION_LAYERS.index(name.split(".")[2]) < EXECUTION_LAYERS.index(file.split("/")[1].removesuffix(".py"))
    ]
    assert upward == []


@pytest.mark.parametrize(
    ("one", "other"), [("adopt", "capture"), ("capture", "adopt"), ("common", "adopt"), ("common", "capture")]
)
def test_adopt_and_capture_share_only_what_is_in_common(one, other):
    names = [name for file, name in imports() if file.startswith(f"execution/sources/{one}/")]
    assert names and not [name for name in names if name.startswith(f"goldens.execution.sources.{other}.")]


def test_replay_cannot_reach_the_code_that_computes_a_reference():
    graph = import_graph()
    waiting = [file for file in graph if file.startswith("execution/replay/")]
    reached = set(waiting)
    while waiting:
        further = graph[waiting.pop()] - reached
        reached |= further
        waiting += further
    assert "compare/call.py" in reached
    assert [file for file in reached if re.match(r"execution/(record|budgets|tracing)/", file)] == []


def test_each_heavy_library_is_imported_in_one_place():
    def users(library):
        return {file for file, name in imports() if f"{name}.".startswith(f"{library}.")}

    assert {file.split("/")[0] for file in users("torch")} == {"execution"}
    assert users("torch.testing") == {"execution/base/internals.py"}
    assert users("ray") == {"workers/cluster.py"}
    assert users("h5py") == {"store/hdf5.py"}
    assert users("pickle") == set()
    assert not [name for file, name in imports() if file.startswith("compare/rules/") and name.startswith("goldens")]


def import_graph():
    """For each of our files, the files of ours that it imports."""

    def file_of(name):
        parts = name.split(".")[1:]
        candidates = (
            "/".join(path_parts) + end for path_parts in (parts, parts[:-1]) for end in (".py", "/__init__.py")
        )
        return next((path for path in candidates if path[0] not in "./" and (PACKAGE / path).is_file()), None)

    graph = defaultdict(set)
    for file, name in imports():
        if name.startswith("goldens.") and file_of(name):
            graph[file].add(file_of(name))
    return graph


def test_no_modules_import_each_other_in_a_circle():
    assert len(list(graphlib.TopologicalSorter(import_graph()).static_order())) > 100


def test_workflows_are_the_commands_and_share_nothing_among_themselves():
    assert {path.stem for path in (PACKAGE / "workflows").glob("[a-z]*.py")} == set(build()[1])
    assert [
        entry for entry in imports() if entry[0].startswith("workflows/") and entry[1].startswith("goldens.workflows")
    ] == []


def test_private_apis_of_torch_are_behind_one_folder():
    def private_uses(path):
        for node in ast.walk(ast.parse(path.read_text())):
            is_private = isinstance(node, ast.Attribute) and re.fullmatch(r"_[^_]\w*", node.attr)
            if is_private and not re.fullmatch(r"self\.\w+|.*\._replace|self\._torch_npu\..*", ast.unparse(node)):
                yield ast.unparse(node)

    outside = [path for path in (PACKAGE / "execution").rglob("*.py") if path.parent.name != "base"]
    assert [use for path in outside for use in private_uses(path)] == []
    assert {file.rpartition("/")[0] for file, name in imports() if re.match(r"torch\b.*\._", name)} == {
        "execution/base"
    }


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
