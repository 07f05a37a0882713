"""The formulas for torch_npu's fused ops, against other ways to compute the same."""

import pytest
import torch
import torch.nn.functional as F

from goldens.execution.sources.capture.device import formulas

QUERIES, KEYS = 3, 5
ROWS, COLUMNS = torch.arange(QUERIES)[:, None], torch.arange(KEYS)
PATTERN = torch.ones(8, 8, dtype=torch.bool).triu(1)
LAYOUTS = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
    "TND": lambda x: x.transpose(1, 2).flatten(0, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("options", "hidden"),
    [
        ({}, COLUMNS < 0),
        ({"atten_mask": ROWS == COLUMNS}, ROWS == COLUMNS),
        ({"atten_mask": PATTERN, "sparse_mode": 2}, COLUMNS > ROWS),
        ({"atten_mask": PATTERN, "sparse_mode": 3}, COLUMNS > ROWS + 2),
        (
            {"atten_mask": PATTERN, "sparse_mode": 4, "pre_tockens": 1, "next_tockens": 0},
            (COLUMNS > ROWS + 2) | (COLUMNS < ROWS + 1),
        ),
    ],
)
def test_attention_in_each_layout_with_two_heads_for_each_key(layout, options, hidden):
    query, key, value = torch.randn(2, 4, QUERIES, 6), *torch.randn(2, 2, 2, KEYS, 6)
    scores = (0.3 * query @ key[:, [0, 0, 1, 1]].mT).masked_fill(hidden, -torch.inf)
    lengths = {"actual_seq_qlen": (QUERIES, 2 * QUERIES), "actual_seq_kvlen": (KEYS, 2 * KEYS)}
    arranged = map(LAYOUTS[layout], (query, key, value))
    result = formulas.npu_fusion_attention(*arranged, 4, layout, scale=0.3, **lengths, **options)[0]
    torch.testing.assert_close(result, LAYOUTS[layout](scores.softmax(-1) @ value[:, [0, 0, 1, 1]]))


def test_rms_norm_is_over_the_axes_of_its_weight():
    first, second, gamma = *torch.randn(2, 2, 3, 4), torch.randn(3, 4)
    result, scale, total = formulas.npu_add_rms_norm(first, second, gamma, 0.1)
    torch.testing.assert_close(result, F.rms_norm(first + second, (3, 4), gamma, 0.1))
    torch.testing.assert_close(result, total * scale * gamma)


def test_rotary_multiplies_pairs_as_complex_numbers():
    x, angles = torch.randn(3, 4), torch.randn(3, 2)
    turn = torch.polar(torch.ones(3, 2), angles)
    halves, twice = torch.complex(x[:, :2], x[:, 2:]) * turn, angles.repeat(1, 2)
    expected = torch.cat([halves.real, halves.imag], 1)
    torch.testing.assert_close(formulas.npu_rotary_mul(x, twice.cos(), twice.sin()), expected)
    pairs, twice = torch.view_as_complex(x.view(3, 2, 2)) * turn, angles.repeat_interleave(2, 1)
    expected = torch.view_as_real(pairs).flatten(1)
    torch.testing.assert_close(formulas.npu_rotary_mul(x, twice.cos(), twice.sin(), "interleave"), expected)
