"""What each of torch's random ATen ops draws: the distribution, and its parameters from the op's arguments.

random.py calls ``describe_draws`` for each step that drew from the generator. compare/draws/distributions.py defines
the distributions, and the meaning of their two parameters.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from goldens.errors import Unrecordable
from goldens.execution.base.tensors import is_inexact
from goldens.execution.tracing.trace import Ref, Step

_INT64 = torch.iinfo(torch.int64)
# The ops whose parameters are just their arguments. Each has its distribution, and the arguments' names or values.
_PLAIN: dict[str, tuple[str, str | float, str | float]] = {
    "rand": ("uniform", 0.0, 1.0),
    "uniform": ("uniform", "from", "to"),
    "rrelu_with_noise": ("closed uniform", "lower", "upper"),
    "randn": ("normal", 0.0, 1.0),
    "normal": ("normal", "mean", "std"),
    "log_normal": ("log-normal", "mean", "std"),
    "exponential": ("exponential", "lambd", 0.0),
    "cauchy": ("Cauchy", "median", "sigma"),
    "_standard_gamma": ("gamma", "self", 0.0),
    "geometric": ("geometric", "p", 0.0),
    "poisson": ("Poisson", "self", 0.0),
    "binomial": ("binomial", "count", "prob"),
}


class Draws(NamedTuple):
    """The draws of one step. A parameter is a number, or a flat float64 array."""

    distribution: str
    first: Any
    second: Any
    shape: tuple[int, ...]  # complex draws have a last axis of 2


def cannot_judge(reason: str) -> Unrecordable:
    """Return the error for a random call that the ``random`` rule cannot judge."""
    remedy = "make the random op a case of its own, or pass the draws as inputs"
    return Unrecordable("random", f"its result is random, and {reason}; {remedy}")


def describe_draws(step: Step, value_of: Callable[[Ref], torch.Tensor]) -> Draws:
    """Return what ``step`` draws. ``value_of`` gives the values of a tensor argument before the step.

    Raises:
        Unrecordable: If the op is unknown, or if PyTorch does not define its draws for these arguments.
    """
    name, result = step.name.removesuffix("_like").removesuffix("_functional"), step.results[0]
    shape = (*result.shape, 2) if result.dtype.is_complex else result.shape

    def parameter(key: str | float) -> Any:
        value = step.arg(key) if isinstance(key, str) else key
        if not isinstance(value, Ref):
            return float(value)
        tensor = value_of(value).broadcast_to(result.shape)
        if result.dtype.is_complex:  # a real mean is added to the real parts, and a deviation scales both parts
            is_scale = key == "std"
            tensor = tensor[..., None] if is_scale else torch.view_as_real(tensor.to(torch.complex128).resolve_conj())
        return tensor.double().broadcast_to(shape).reshape(-1).numpy().copy()

    if name in _PLAIN:
        distribution, first, second = _PLAIN[name]
        draws = Draws(distribution, parameter(first), parameter(second), shape)
        if distribution == "normal" and result.dtype.is_complex:
            draws = draws._replace(second=draws.second / math.sqrt(2))
    elif name == "bernoulli":
        draws = Draws("Bernoulli", parameter("self" if step.arg("p") is None else "p"), 0.0, shape)
    elif name == "native_dropout" and not result.dtype.is_complex:
        draws = Draws("Bernoulli", 1 - parameter("p"), 0.0, shape)
    elif name in ("randint", "random"):
        draws = Draws("integers", *_integer_bounds(step, value_of), shape)
    elif name == "randperm":
        if is_inexact(result.dtype) and shape[0] > 2 / torch.finfo(result.dtype).eps:
            raise cannot_judge(f"{result.dtype} cannot hold every number of the permutation")
        draws = Draws("permutation", 0.0, 0.0, shape)
    elif name == "multinomial":
        weights, is_replaced = value_of(step.args["self"]).double(), step.arg("replacement") or shape[-1] == 1
        if not is_replaced and int((weights > 0).sum(-1).min()) < shape[-1]:
            raise cannot_judge("a row has fewer categories with a positive weight than there are samples")
        distribution = "categorical" if is_replaced else "categorical without replacement"
        draws = Draws(distribution, weights.reshape(-1).numpy().copy(), 0.0, shape)
    else:
        raise cannot_judge(f"goldens does not know the distribution of {step.name}")
    if not _has_valid_parameters(draws):
        raise cannot_judge(f"a parameter of {step.name} is not finite, or is outside the domain of its distribution")
    return draws


def _integer_bounds(step: Step, value_of: Callable[[Ref], torch.Tensor]) -> tuple[int, int]:
    """Return the smallest and the largest value of a ``randint`` or ``random_`` step."""
    dtype = step.results[0].dtype
    low, end = step.arg("low") or step.arg("from") or 0, step.args.get("high", step.arg("to"))
    if end is not None:
        return low, int(value_of(end) if isinstance(end, Ref) else end) - 1
    if not dtype.is_floating_point:
        return low, 1 if dtype == torch.bool else min(torch.iinfo(dtype).max, _INT64.max)
    return low, _INT64.max if low == _INT64.min else int(2 / torch.finfo(dtype).eps)


def _has_valid_parameters(draws: Draws) -> bool:
    """Return whether the parameters are finite, and are in the domain where the CPU does not check that itself."""
    first, second = np.asarray(draws.first, np.float64), np.asarray(draws.second, np.float64)
    is_valid = np.isfinite(first) & np.isfinite(second)
    if draws.distribution == "binomial":
        is_valid &= (first >= 0) & (first == np.floor(first)) & (second >= 0) & (second <= 1)
    elif draws.distribution == "gamma":
        is_valid &= first > 0
    elif draws.distribution == "closed uniform":
        is_valid &= first <= second
    return bool(is_valid.all())
