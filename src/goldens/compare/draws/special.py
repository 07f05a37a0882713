"""The distribution functions that NumPy lacks, for whole arrays. SciPy need not be installed where goldens replays.

"A&S" is Abramowitz and Stegun, "Handbook of Mathematical Functions", 1964.
"""

import math

import numpy as np

from goldens.arrays.content import Array

# From this shape parameter or variance on, a normal approximation replaces a series.
LARGE = 100
GAMMA_ERROR, BINOMIAL_ERROR = 1e-4, 1e-3  # the largest absolute errors of those approximations


def normal_cdf(z: Array) -> Array:
    """Return the standard normal distribution function, with an absolute error below 1e-7 (A&S 26.2.17)."""
    t = 1 / (1 + 0.2316419 * np.abs(z))
    series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return 0.5 + np.copysign(0.5 - series * np.exp(-0.5 * z * z) / math.sqrt(2 * math.pi), z)


def _log_factorial(x: Array) -> Array:
    """Return ln Γ(x + 1) for x ≥ 0, by Stirling's series at x + 6 (A&S 6.1.41)."""
    y = x + 6
    stirling = (y - 0.5) * np.log(y) - y + math.log(2 * math.pi) / 2 + 1 / (12 * y) - 1 / (360 * y**3)
    return stirling - np.log((x + 1) * (x + 2) * (x + 3) * (x + 4) * (x + 5))


def gamma_cdf(shape: Array, x: Array) -> Array:
    """Return the regularised incomplete gamma function P(shape, x), for shape ≥ 0 and x ≥ 0.

    This sums the power series (A&S 6.5.29). A large shape uses the approximation of Wilson and Hilferty (A&S 26.4.14).
    """
    shape, x = np.broadcast_arrays(shape, x)
    result = np.empty(x.shape)
    is_large = shape >= LARGE
    a = shape[is_large]
    result[is_large] = normal_cdf((np.cbrt(x[is_large] / a) - 1 + 1 / (9 * a)) * np.sqrt(9 * a))
    a = shape[~is_large]
    x = np.minimum(x[~is_large], a + 7 * np.sqrt(a) + 20)  # P is within 1e-9 of 1 from here on
    term = np.where(a > 0, np.exp(a * np.log(x) - x - _log_factorial(a)), np.exp(-x))
    total, steps = term.copy(), 0
    while term.size and (steps % 4 or (x > a + steps).any() or term.max() > 1e-9):
        steps += 1
        term *= x / (a + steps)
        total += term
    result[~is_large] = np.minimum(total, 1)
    return result


def binomial_cdf(k: Array, count: Array, p: Array) -> Array:
    """Return the probability of at most ``k`` successes in ``count`` trials, each with the probability ``p``.

    This sums the probabilities from the nearer end. A large variance uses the approximation of Camp and Paulson (Camp,
    "Approximation to the Point Binomial", 1951).
    """
    k, count, p = np.broadcast_arrays(k, count, p)
    is_mirrored = p > 0.5
    k, p = np.where(is_mirrored, count - k - 1, k), np.where(is_mirrored, 1 - p, p)
    result = (k >= count).astype(np.float64)
    is_inside, is_large = (k >= 0) & (k < count), count * p * (1 - p) >= LARGE

    j, n, q = (array[is_inside & is_large] for array in (k, count, p))
    a, b, root = 1 / (9 * (n - j)), 1 / (9 * (j + 1)), np.cbrt((j + 1) * (1 - q) / ((n - j) * q))
    result[is_inside & is_large] = normal_cdf(((1 - b) * root - 1 + a) / np.sqrt(b * root**2 + a))

    j, n, q = (array[is_inside & ~is_large] for array in (k, count, p))
    term, odds = np.exp(n * np.log1p(-q)), q / (1 - q)
    total = term.copy()
    for successes in range(1, int(min(j.max(initial=0), 4 * LARGE)) + 1):  # the mean is at most 2 * LARGE
        term *= odds * (n - successes + 1) / successes * (successes <= j)
        total += term
    result[is_inside & ~is_large] = np.minimum(total, 1)
    return np.where(is_mirrored, 1 - result, result)
