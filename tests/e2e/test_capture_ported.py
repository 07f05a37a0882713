"""A script that was written for an NPU or for CUDA, captured as it is."""

import pytest
from workspace import TESTS


@pytest.mark.slow
def test_a_ported_script_runs_unchanged_and_what_no_case_covers_is_named(empty):
    empty.run("init", "--empty")
    out = empty.run("capture", "--suite=model", "--level=module", "--", TESTS / "inputs/ported_script.py").out
    assert "cannot run torch_npu.npu_moe_gating_top_k on the CPU" in out and "another process" not in out
    assert "torch.compile was off" in out and "AdamW ran in place of NpuFusedAdamW" in out
    lines = out[out.index("note: the cases cover") :].splitlines()
    not_covered = {
        reason.split()[2] + " " + reason.split()[3]: names for reason, names in zip(lines[1::2], lines[2::2])
    }
    assert "torch_npu.npu_rms_norm backward" in not_covered["fused ops"] and "addcdiv_" in not_covered["in an"]
    cases = empty.listed()
    assert "backward" in cases["model/Block[call=0]"]["tags"] and "model/linear[call=0]" in cases
    assert "bfloat16" in (empty.store / "cases/model.toml").read_text()
