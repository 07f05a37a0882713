"""Verdicts near the limits of the budgets. Most come from one replay of support/budget_pairs.py."""

from collections import Counter

import pytest
from budget_pairs import SUITE
from pairs import STATUSES
from workspace import SCALAR_KERNELS, TESTS, Workspace

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("budgets"))
    workspace.recorded("pairs.py", SUITE)
    return workspace.replay(code=2)  # some goldens are uninformative


@pytest.mark.parametrize("kind", ["ok", "bad", "blind"])
def test_verdicts(done, kind):
    results = [result for result in done.results if result["case"].startswith(f"pairs/{kind}_")]
    unexpected = {result["case"]: result.get("message") for result in results if result["status"] != STATUSES[kind]}
    assert results and unexpected == {}


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("cancelled", "cancel less"), ("edges", "away from ties and edges"), ("cast", "keep casts in range")],
)
def test_an_uninformative_golden_says_what_would_make_it_better(done, name, remedy):
    assert remedy in done.of(f"blind_{name}")["message"]


def test_the_summary_counts_the_uninformative_goldens(done):
    assert "skipped as uninformative: 5;" in done.out


def test_a_run_of_only_uninformative_goldens_exits_2(empty):
    case = 'name = "c"\nop = "torch.sum"\nargs = [{ dtype = "float32", values = [1e8, 3, -1e8] }]'
    assert "the golden is uninformative" in empty.recorded("s.toml", f"[[case]]\n{case}").out
    assert "the golden is uninformative" in empty.run("show", "s/c").out
    assert empty.replay(code=2).statuses() == {"c": "skip"}


def test_torchs_other_kernels_pass_at_a_models_sizes(empty):
    assert "note:" not in empty.recorded("s.toml", (TESTS / "inputs/foreign/realistic.toml").read_text()).out
    assert Counter(empty.replay(env=SCALAR_KERNELS).statuses().values()) == {"pass": 539}


def test_a_numpy_reference_passes_the_fused_op_and_catches_a_wrong_scale(empty):
    suite = """
        import numpy as np, torch
        from goldens import Case, normal

        def attention(q, k, v, scale=32**-0.5):
            q, k, v = (it.numpy().astype(float) for it in (q, k, v))
            weights = np.exp(q @ k.swapaxes(-1, -2) * scale)
            return torch.from_numpy(weights / weights.sum(-1, keepdims=True) @ v).half()

        def other(*args):
            return attention(*args, 0.2)

        OP, ARGS = "torch.nn.functional.scaled_dot_product_attention", [normal((1, 2, 64, 32), "float16")] * 3
        CASES = [Case("same", OP, ARGS, reference=attention), Case("other", OP, ARGS, reference=other)]
    """
    empty.recorded("s.py", suite)
    assert empty.replay(code=1).statuses() == {"same": "pass", "other": "fail"}


RARE_FORMS = """
[[case]]
name = "log_softmax_into_out"
op = "torch.log_softmax"
args = [{ shape = [700, 5], dtype = "float64", uniform = [-8.5, 8.5] }, -1]
kwargs = { out = { shape = [700, 5], dtype = "float64", constant = 50 } }

[[case]]
name = "groups_of_two"
op = "F.instance_norm"
args = [{ shape = [2, 20000, 2], dtype = "float32", uniform = [-8.5, 8.5] }]
kwargs = { weight = { shape = [20000], dtype = "float32", uniform = [3, 4.5] } }

[[case]]
name = "groups_of_one"
op = "torch.batch_norm"
args = [
  { shape = [1, 70001, 1], dtype = "float32", uniform = [0, 8] },
  { shape = [70001], dtype = "float32", uniform = [-8, -2] },
  { shape = [70001], dtype = "float32", uniform = [-8, 3.5] },
  { none = true }, { none = true }, true, 0.5, 2.0, false,
]

[[case]]
name = "narrow_bins"
op = "torch.histogramdd"
args = [{ shape = [96, 2], dtype = "float32", uniform = [-1, 1] }, [1, 1025]]
kwargs = { density = true }

[[case]]
name = "high_degree"
op = "torch.special.hermite_polynomial_h"
args = [5.106744766235352, { shape = [400], dtype = "float64", uniform = [100, 250] }]

[[case]]
name = "wider_out"
op = "torch.exp"
matrix = { dtype = ["float32", "int32"] }
args = [{ shape = [200], dtype = "$dtype", uniform = [-8, 8] }]
kwargs = { out = { shape = [200], dtype = "float64", constant = 50 } }
"""


def test_rare_forms_pass_other_kernels_and_still_catch_small_errors(empty):
    empty.recorded("s.toml", RARE_FORMS)
    assert Counter(empty.replay(env=SCALAR_KERNELS).statuses().values()) == {"pass": 7}
    exp = "def kernel(x, out):\n    return out.copy_({})"
    next_float = exp.format("x.exp().nextafter(x.exp() * 2)")
    assert set(empty.replay("s/wider_out*", empty.impl("torch.exp", next_float)).statuses().values()) == {"pass"}
    wrong = empty.impl("torch.exp", exp.format("x.exp() * 1.0001"))
    assert set(empty.replay("s/wider_out*", wrong, code=1).statuses().values()) == {"fail"}


SUM_IN_HALF = """
[[case]]
name = "c"
op = "torch.sum"
args = [{ shape = [5000, 3], dtype = "float32", uniform = [-8, 6] }, 1]
kwargs = { dtype = { dtype = "float16" } }
"""


def test_a_sum_may_skip_the_cast_of_its_input_but_not_truncate_its_result(empty):
    empty.recorded("s.toml", SUM_IN_HALF)
    kernel = "def kernel(x, dim, dtype):\n    return {}.to(dtype)"
    assert empty.replay(empty.impl("torch.sum", kernel.format("x.sum(dim)"))).statuses() == {"c": "pass"}
    truncated = kernel.format("(x.sum(dim).view(torch.int32) & -8192).view(torch.float32)")
    assert empty.replay(empty.impl("torch.sum", truncated), code=1).statuses() == {"c": "fail"}
