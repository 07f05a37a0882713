"""Tensors that a TOML case takes from a file."""

import shutil

import ml_dtypes
import numpy as np
import pytest
import torch

import goldens
from goldens.errors import GoldensError
from goldens.store.store import Store
from goldens.suites.catalog import load_suite

VALUES = np.arange(1200, dtype=np.float32).reshape(30, 40)


def case_with(workspace, tensor):
    workspace.suite("s.toml", f"[[case]]\nname = 'c'\nop = 'torch.neg'\nargs = [{tensor}]")
    return load_suite(Store(workspace.store), "s", "cases/s.toml").cases[0]


def test_the_values_enter_the_hash_and_the_store(empty):
    np.save(empty.path / "x.npy", VALUES)
    case_with(empty, "{ file = 'x.npy', permute = [1, 0] }")
    empty.run("record", "--check", code=1)
    empty.run("record", "-j1")
    np.save(empty.path / "x.npy", VALUES + 1)
    assert empty.replay(code=2).statuses() == {"c": "stale"}
    empty.run("record", "--check", code=1)
    empty.run("record", "-j1")
    (empty.path / "x.npy").unlink()
    assert "values in the store" in empty.run("record", "--check").text
    (empty.store / "cases/s.toml").rename(empty.store / "cases/_s.toml")
    shutil.rmtree(empty.store / "baselines")
    empty.run("gc")
    assert len(list(empty.store.glob("inputs/*"))) == 1
    (empty.store / "cases/_s.toml").rename(empty.store / "cases/s.toml")
    empty.run("record", "-j1")
    empty.run("pack", "-o", "s.goldens")
    assert empty.replay("--store=s.goldens").statuses() == {"c": "pass"}
    np.testing.assert_array_equal(goldens.load("s/c", store=empty.store)["output"], -(VALUES + 1).T)


def test_equal_values_have_one_hash_whatever_holds_them(empty):
    values = VALUES[:2, :2]
    literal = case_with(empty, f"[{{ values = {values.tolist()}, dtype = 'bf16' }}]")
    np.savez(empty.store / "cases/x.npz", x=values, y=VALUES)
    np.save(empty.path / "bits.npy", values.astype(ml_dtypes.bfloat16))
    torch.save([torch.tensor(values).bfloat16()], empty.store / "x.pt")
    for tensor in (
        "{ file = 'x.npz', key = 'x', dtype = 'bf16' }",
        f"{{ file = '{empty.path}/bits.npy', dtype = 'bfloat16', shape = [2, 2] }}",
        "{ file = '..\\x.pt', key = 0 }",
    ):
        assert case_with(empty, f"[{tensor}]").hash == literal.hash


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ("{ file = 'y.npy' }", "there is no file y.npy"),
        ("{ file = 'twice.npy' }", "could mean"),
        ("{ file = 'x.npy', shape = [40, 30] }", r"has the shape \[30, 40\]"),
        ("{ file = 'x.npy', dtype = 'int8' }", "do not fit int8"),
        ("{ file = 'x.npy', key = 'x' }", "remove key"),
        ("{ file = 'x.npy', normal = [0, 1] }", "normal cannot go with file"),
        ("{ file = 'text.npy' }", "no dtype of torch"),
        ("{ file = 's.toml' }", "unknown extension"),
        ("{ file = 3 }", "must be a path"),
        ("{ flie = 'x.npy' }", "did you mean 'file'"),
    ],
)
def test_a_wrong_table_names_its_case_and_the_cause(small, tensor, message):
    for name in ("x.npy", "twice.npy", "golden_store/cases/twice.npy"):
        np.save(small.path / name, VALUES)
    np.save(small.path / "text.npy", np.array(["a"]))
    with pytest.raises(GoldensError, match=f"s.toml: case c: .*{message}"):
        case_with(small, tensor)
