"""A script that was written for an NPU or for CUDA, captured as it is."""

import re

import pytest
from workspace import TESTS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("level", "with_gradients"), [("module", "Block[call=0]"), ("op", "gelu_backward.000")])
def test_a_ported_script_runs_unchanged_and_what_no_case_covers_is_named(empty, level, with_gradients):
    empty.run("init", "--empty")
    out = empty.run("capture", "--suite=model", "--level", level, "--", TESTS / "inputs/ported_script.py").out
    assert "cannot run torch_npu.npu_moe_gating_top_k on the CPU" in out and "another process" not in out
    assert "torch.compile was off" in out and "AdamW ran in place of NpuFusedAdamW" in out
    assert re.search(r"not covered, fused ops .*\n +torch_npu.npu_rms_norm ", out)
    assert ("not covered, in an optimizer" in out) == (level == "module")
    assert "backward" in empty.listed()[f"model/{with_gradients}"]["tags"]
    assert "bfloat16" in (empty.store / "cases/model.toml").read_text()


def test_no_device_is_found_if_none_is_visible_and_a_killed_script_claims_no_coverage(empty):
    empty.run("init", "--empty")
    empty.write("plain.py", "import os, torch\nassert not torch.cuda.is_available()\ntorch.ones(2).exp()\nos._exit(0)")
    out = empty.run("capture", "--suite=model", "--", "plain.py", env={"ASCEND_RT_VISIBLE_DEVICES": ""}).out
    assert "it is not known how much of its work the cases cover" in out
