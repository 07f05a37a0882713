import pytest

import goldens

pytestmark = pytest.mark.slow

SUITE = """
import torch
from goldens import Case, normal

def sum_of_prefix(x, lengths):
    return x.masked_fill(torch.arange(x.shape[1]) >= lengths[:, None], 0).sum(1)

CONTRACT = dict(takes=["B S", {"shape": "B", "integers": [1, "S+1"]}], dims={"B": "1:9", "S": "1:65"})
CASES = [
    Case(name, sum_of_prefix, [normal((3, 16), "float32"), torch.tensor(lengths)], **CONTRACT)
    for name, lengths in {"rows": [16, 7, 2], "too_long": [17, 7, 2]}.items()
]
"""
READS_WHOLE_BLOCKS = """
def kernel(x, lengths):
    assert 1 <= lengths.min() and lengths.max() <= x.shape[1]
    return torch.stack([row[: (length + 3) // 4 * 4].sum() for row, length in zip(x, lengths.tolist())])
"""


def test_record_checks_a_contract_and_generate_and_shrink_keep_it(empty):
    refused = empty.recorded("s.py", SUITE, code=2).text
    assert "case s/too_long: it does not meet its contract: args[1] has the value 17" in refused
    assert [line["state"] for line in empty.listed("s").values()] == ["recorded", "missing"]
    empty.run("generate", "--suite=hard", "--from=s/rows", "--limit=6", "-j1")
    empty.run("record", "hard", "-j1")
    done = empty.replay("hard", empty.impl("s:sum_of_prefix", READS_WHOLE_BLOCKS), code=1)
    assert len(done.results) == 6 and set(done.statuses().values()) <= {"pass", "fail"}
    failed = next(result["case"] for result in done.results if result["status"] == "fail")
    output = empty.run("shrink", failed, "--suite=small", "--run=run.jsonl").out
    (small,) = empty.listed("small")
    tensors = goldens.load(small, store=empty.store)
    assert (tensors["args[0]"].shape, tensors["args[1]"].tolist()) == ((1, 2), [1])
    assert "S is 2: it does not fail at 1" in output and 'integers = [1, "S+1"]' in empty.run("show", small).out
