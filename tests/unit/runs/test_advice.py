"""The summary suggests a precision profile only if the other results of the run do not point at a bug."""

import pytest

from goldens.model.results import Checked, Failure
from goldens.report import advice
from goldens.runs.reading import Run


def failing(op, dtype, profile="", explanations=None, **fields):
    failure = Failure("output", "wrong", histogram=[1], explanations=explanations or {})
    return {"status": "fail", "op": op, "traits": {"dtype": dtype}, "profile": profile, "failures": [failure], **fields}


def passing(op, catches=1e-6):
    outputs = {"output": Checked("digest", 0.1, catches)}
    return {"status": "pass", "op": op, "traits": {"dtype": "float32"}, "outputs": outputs}


BLOCK = failing("block", "float32", "hf32", inner_ops=("torch.conv1d", "torch.sigmoid"))
NORM = failing("norm", "float16", "half_intermediates")
CAST = failing("torch.sum", "float16", explanations={"cast": "faulty"})


@pytest.mark.parametrize(
    ("failure", "others", "reason"),
    [
        (BLOCK, [passing("torch.conv1d")], "the same matrix products pass without it"),
        (BLOCK, [passing("torch.sigmoid"), passing("torch.mm")], ""),
        (BLOCK, [passing("torch.conv1d", catches=1e-3)], ""),
        (BLOCK, [passing("torch.conv1d"), failing("torch.conv1d", "float32", "hf32")], ""),
        (NORM, [failing("norm", "float32")], "the same op fails in float32 too"),
        (NORM, [passing("norm"), failing("other", "float32")], ""),
        (NORM, [CAST] * 3, "a faulty final cast"),
    ],
)
def test_other_results_can_speak_against_a_profile(write_run, failure, others, reason):
    run = Run(write_run("run.jsonl", {f"s/{number}": fields for number, fields in enumerate([failure] * 3 + others)}))
    suggestions = advice.Suggestions(run)
    last = list(suggestions.findings())[-1]
    if reason:
        assert last.startswith(f"look for a bug before you allow '{failure['profile']}' for s/0 and 2 more")
        assert reason in last and not suggestions.policy_lines()
    else:
        assert last.endswith(f"failures would pass under the precision profile '{failure['profile']}'")
        assert f'allow = "{failure["profile"]}"' in suggestions.policy_lines()
