import numpy as np
import pytest
from records import scoring, wrong

from goldens.compare.rules.factors import Factors

MATRIX = np.array([[4.0, 1, 0], [1, 3, 1], [0, 1, 2]])
BUDGET = 16 * 2.0**-23 * 4
SIGNS = np.array([1, -1, 1])
U, S, VH = np.linalg.svd(MATRIX)
VALUES, VECTORS = np.linalg.eigh(MATRIX)
Q, R = np.linalg.qr(MATRIX)


def score(kind, *factors):
    names = [f"factor{index}" for index in range(len(factors))]
    judged = next(index for index, factor in enumerate(factors) if factor.ndim == 2)
    record = Factors(
        name=names[judged], dtype="float32", values=factors[judged], kind=kind, factor_names=names, matrix=MATRIX
    )
    return scoring(record, factors[judged], **dict(zip(names, factors))).score


def test_other_signs_pass():
    assert score("svd", U * SIGNS, S, VH * SIGNS[:, None]) < 1e-6
    assert score("svd_with_v", U * SIGNS, S, VH.T * SIGNS) < 1e-6
    assert score("eigh", VALUES, VECTORS * SIGNS) < 1e-6
    assert score("eig", VALUES, VECTORS * SIGNS) < 1e-6
    assert score("qr", Q * SIGNS, R * SIGNS[:, None]) < 1e-6


def test_the_residual_is_relative_to_the_matrix():
    assert score("svd", U, S * (1 + 1e-4), VH) == pytest.approx(4e-4 / np.linalg.norm(MATRIX) / BUDGET, rel=1e-4)


@pytest.mark.parametrize(
    "factors",
    [
        ("svd", U * SIGNS, S, VH),
        ("svd", U * 2, S / 2, VH),
        ("svd", U, S / 2, VH * 2),
        ("eig", VALUES[::-1], VECTORS),
        ("eig", VALUES, VECTORS * 2),
        ("eigh", VALUES[[0, 0, 2]], VECTORS[:, [0, 0, 2]]),
        ("qr", Q[:, ::-1], R[::-1]),
        ("qr", Q * 2, R / 2),
        ("qr", Q, R * np.nan),
    ],
)
def test_factors_that_do_not_rebuild_or_are_not_normalised_fail(factors):
    assert score(*factors) > 1000


def test_eigenvalues_come_in_any_order_each_once():
    record = Factors(
        name="output", dtype="float32", values=VALUES, kind="spectrum", matrix=MATRIX, condition=np.array(3.0)
    )
    reach = BUDGET * np.linalg.norm(MATRIX) * 3
    assert wrong(record, VALUES[::-1] + reach * np.array([0, 0.99, 1.01])) == [2]
    assert wrong(record, VALUES[[0, 0, 2]]) == [1]
