"""From a model to the first module that goes wrong."""

import shutil

import pytest
from workspace import SCALAR_KERNELS, TESTS, Workspace

pytestmark = pytest.mark.slow

MODULES = ("capture", "--suite=model", "--level=module")
DECODER = TESTS / "inputs/tiny_decoder.py"
PLANTING = """
import torch

library = torch.library.Library("aten", "IMPL")
kernel = torch.library.get_kernel("aten::{op}", "CPU")

def faulty(keys, *args, **kwargs):
    right = lambda *args: kernel.call_boxed(keys, *args, **kwargs)
    return {result}

library.impl("{op}", faulty, "CPU", with_keyset=True)
"""
SATURATED = "right(args[0].clamp(max=32))"  # only the second block has larger values
FUSED_WRONGLY = """
import torch, torch._inductor.config

def drop_the_residual(graph):
    for add in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
        if add.args[0].op == "placeholder":
            add.replace_input_with(add.args[0], add.args[1])

torch._inductor.config.post_grad_custom_post_pass = drop_the_residual
"""


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("decoder"), env={"PYTHONPATH": "."})
    workspace.run("init", "--empty")
    shutil.copy(DECODER, workspace.path)
    workspace.run(*MODULES, "--", DECODER.name)
    (workspace.path / DECODER.name).unlink()
    workspace.run("record", "-j1")
    return workspace


def divergence(workspace, fault, *arguments, **options):
    workspace.write("fault.py", fault)
    done = workspace.replay("--import=fault", *arguments, code=1, **options)
    (line,) = [line for line in done.out.splitlines() if line.startswith("first divergence")]
    return line


def test_every_module_replays_from_a_bundle_without_its_code(decoder):
    decoder.run("pack", "--out", "model.goldens")
    results = decoder.replay("--store", "model.goldens", env=SCALAR_KERNELS).results
    assert {result["status"] for result in results} == {"pass"}
    inner = ["", ".norm", ".attention", ".attention.qkv", ".attention.out", ".mlp", ".mlp.0", ".mlp.1", ".mlp.2"]
    blocks = {f"blocks.{number}{path}" for number in range(2) for path in inner}
    assert {result["module"]["path"] for result in results} == {"", "embedding", "head"} | blocks


@pytest.mark.parametrize(
    ("op", "result", "expected_text"),
    [
        ("gelu", SATURATED, "blocks.1.mlp.1 (GELU in Decoder), at torch.nn.functional.gelu"),
        (
            "_scaled_dot_product_flash_attention_for_cpu",
            "right(*args[:3])",
            "blocks.0.attention (Attention in Decoder), at torch.nn.functional.scaled_dot_product_attention",
        ),
    ],
    ids=["late values", "mask"],
)
def test_the_first_and_innermost_module_is_named(decoder, op, result, expected_text):
    assert expected_text in divergence(decoder, PLANTING.format(op=op, result=result))


def test_the_report_opens_its_tree_at_the_first_divergence(decoder, page):
    divergence(decoder, PLANTING.format(op="gelu", result=SATURATED), "--html=tree.html")
    page.goto((decoder.path / "tree.html").as_uri())
    shown = page.locator("#tree button:visible").all_inner_texts()
    assert shown == [
        "model/Decoder",
        "embedding",
        "blocks",
        "0",
        "1",
        "norm",
        "attention",
        "mlp",
        "0",
        "1",
        "2",
        "head",
    ]
    assert "GELU" in page.locator("#tree .heading", has=page.locator(".first")).inner_text()
    page.locator("#grid tr", has_text="Block: add").locator("button").click()
    assert page.locator("#rows tr.row td:nth-child(2)").first.inner_text().startswith("model/blocks.1[")


def test_a_block_that_fails_only_compiled_points_at_fusion(decoder):
    cases = ["model/blocks.0[call=0]", "model/blocks.0.norm[call=0]"]
    line = divergence(decoder, FUSED_WRONGLY, *cases, "--mode=compiled")
    assert "(compiled): blocks.0 (Block in Decoder)" in line
    assert "its children pass, which points at fusion" in line and "it passes eagerly" in line


def test_a_training_step_has_gradients_and_a_random_module_is_listed(empty):
    empty.run("init", "--empty")
    done = empty.run(*MODULES, "--limit=1", "--", TESTS / "inputs/train_convnet.py")
    assert "left out, random" in done.out
    empty.run("record", "-j1")
    empty.env = {"PYTHONPATH": "."}
    line = divergence(empty, PLANTING.format(op="gelu_backward", result="right(*args) * 1.01"))
    assert "5 (GELU in Sequential), in its gradients" in line


def test_a_filter_narrows_and_a_capture_past_its_size_writes_nothing(empty):
    empty.run("init", "--empty")
    done = empty.run(*MODULES, "--max-size=0.1", "--", DECODER, code=2)
    assert "would take 0." in done.text and "--module PATH" in done.text
    assert not list(empty.store.glob("cases/*")) and not list(empty.store.glob("inputs/*"))
    done = empty.run(*MODULES, "--module=blocks.1.mlp", "--limit=1", "--", DECODER)
    (over_limit,) = [line for line in done.out.splitlines() if "raise --limit" in line]
    assert "blocks.1.mlp.0" in over_limit and "blocks.1.mlp.2" in over_limit
    assert {name.partition("[")[0] for name in empty.listed()} == {
        f"model/blocks.1.mlp{path}" for path in ("", ".0", ".1", ".2")
    }
