"""The customary checks against the recorded output, for teams that are migrating."""

from collections.abc import Mapping

import numpy as np

from .base import Array, Expected, Finding, Leniency, as_scores, widen
from .exact import same


def judge_tolerance(expected: Expected, found: Mapping[str, Array], leniency: Leniency) -> Finding:
    wanted, got = widen(expected.values.reshape(-1)), widen(found[expected.name].reshape(-1))
    if leniency.tolerance == "allclose":
        return _allclose(wanted, got, leniency.rtol or 0.0, leniency.atol or 0.0)
    precision = leniency.rtol or (1e-3 if expected.dtype in ("float16", "bfloat16") else 1e-4)
    if expected.dtype == "bfloat16":
        return _allclose(wanted, got, precision, precision)
    return _rtol_equal(wanted, got, precision, 6e-8 if expected.dtype == "float16" else 1e-9)


def _allclose(wanted: Array, got: Array, rtol: float, atol: float) -> Finding:
    allowed = atol + rtol * np.abs(wanted)
    scores = np.nan_to_num(np.abs(got - wanted) / allowed, nan=np.inf, posinf=np.inf)
    scores[same(wanted, got, inexact=True, any_zero=True)] = 0
    return Finding(scores.astype(np.float32), lambda index: f"{allowed[index]:.3g}")


def _rtol_equal(wanted: Array, got: Array, precision: float, tiny: float) -> Finding:
    """Ascend's assertRtolEqual: a share of `precision` of the elements may be off by any amount."""
    error = np.where(same(wanted, got, inexact=True, any_zero=True), 0, np.abs(got - wanted))
    absolute = ~(error <= precision)
    relative = (error != 0) & ~(error / (np.maximum(np.abs(wanted), np.abs(got)) + tiny) <= precision)
    wrong = np.isnan(wanted) != np.isnan(got)
    if min(absolute.sum(), relative.sum()) > wanted.size * precision:
        wrong |= absolute | relative
    return Finding(as_scores(wrong), lambda index: f"{precision:g}, absolute or relative, in all but that share")
