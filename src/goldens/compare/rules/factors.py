"""Matrix decompositions. Their vectors have arbitrary signs, so they are judged by what they must satisfy."""

from collections.abc import Mapping

import numpy as np

from .base import FORMATS, Array, Expected, Finding, Leniency, as_scores, widen


def _adjoint(matrix: Array) -> Array:
    return matrix.conj().swapaxes(-1, -2)


def _largest(matrices: Array) -> Array:
    return np.abs(matrices).max(axis=(-1, -2), initial=0.0)


def _off_orthonormal(columns: Array) -> Array:
    return _largest(_adjoint(columns) @ columns - np.eye(columns.shape[-1]))


def _svd(matrix: Array, scale: Array, u: Array, s: Array, vh: Array) -> Array:
    rank = s.shape[-1]
    residual = _largest((u[..., :rank] * s[..., None, :]) @ vh[..., :rank, :] - matrix) / scale
    return np.maximum(residual, np.maximum(_off_orthonormal(u), _off_orthonormal(_adjoint(vh))))


def _svd_with_v(matrix: Array, scale: Array, u: Array, s: Array, v: Array) -> Array:
    return _svd(matrix, scale, u, s, _adjoint(v))


def _eig(matrix: Array, scale: Array, values: Array, vectors: Array) -> Array:
    residual = _largest(matrix @ vectors - vectors * values[..., None, :]) / scale
    return np.maximum(residual, np.abs(np.linalg.norm(vectors, axis=-2) - 1).max(axis=-1, initial=0.0))


def _eigh(matrix: Array, scale: Array, values: Array, vectors: Array) -> Array:
    return np.maximum(_eig(matrix, scale, values, vectors), _off_orthonormal(vectors))


def _qr(matrix: Array, scale: Array, q: Array, r: Array) -> Array:
    residual = np.maximum(_largest(q @ r - matrix), _largest(np.tril(r, -1))) / scale
    return np.maximum(residual, _off_orthonormal(q))


_RESIDUALS = {"svd": _svd, "svd_with_v": _svd_with_v, "eig": _eig, "eigh": _eigh, "qr": _qr}


def _unmatched(wanted: Array, got: Array, allowed: Array) -> Array:
    """Eigenvalues come in any order: pair each with the nearest recorded one that is still free."""
    count = wanted.shape[-1]
    wrong = np.zeros((wanted.size // count, count), bool)
    for row, (left, right) in enumerate(zip(wanted.reshape(-1, count), got.reshape(-1, count))):
        distances = np.nan_to_num(np.abs(right[:, None] - left[None, :]), nan=np.inf)
        for index in range(count):
            nearest = distances[index].argmin()
            wrong[row, index] = not distances[index, nearest] <= allowed.reshape(-1)[row]
            distances[:, nearest] = np.inf
    return wrong


def judge_factors(expected: Expected, found: Mapping[str, Array], leniency: Leniency) -> Finding:
    matrix, got = widen(expected.fact("matrix")), widen(found[expected.name])
    scale = np.maximum(np.linalg.norm(matrix, axis=(-2, -1)), 2.0**-1000)
    budget = 16 * FORMATS[expected.dtype].eps * max(*matrix.shape[-2:], 4)
    if expected.param("kind") == "spectrum":
        wrong = _unmatched(widen(expected.values), got, budget * scale * expected.fact("condition"))
        return Finding(as_scores(wrong), lambda index: "the recorded eigenvalues, in any order")
    factors = [widen(found[name]) for name in expected.param("factors")]
    residual = _RESIDUALS[expected.param("kind")](matrix, scale, *factors)  # type: ignore[operator]
    scores = np.broadcast_to(np.nan_to_num(residual / budget, nan=np.inf)[..., None, None], got.shape)
    return Finding(
        scores.astype(np.float32).reshape(-1),
        lambda index: f"any signs, and a relative residual of {budget:.3g}",
        problem="belong to factors that do not rebuild the matrix, or are not normalised",
    )
