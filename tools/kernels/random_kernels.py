"""Right and wrong kernels for torch's random ops, with the cases on which tools/accuracy/random_ops.py runs them.

``OPS`` has a right kernel for each op, which draws from NumPy's global generator in float64 and rounds once. ``WRONG``
has the planted faults. Where a fault is modelled on a public report, the report is named.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

FLOATS = ("float32", "float16", "bfloat16", "float64")
WIDE = ("float32", "float64")
SHAPE = [6, 50]
SELU_SATURATION = 1.7580993408473766


def tensor(dtype="float32", low=1, high=2, shape=SHAPE, **layout):
    return {"shape": shape, "dtype": dtype, "uniform": [low, high], **layout}


def like(input, values):
    return torch.from_numpy(np.asarray(values)).to(input.dtype)


def wide(input):
    return input.detach().double().numpy()


def fill(sampler):
    """Return an in-place kernel that fills its input with ``sampler(*parameters, shape)``."""
    return lambda input, *parameters: input.copy_(like(input, sampler(*parameters, tuple(input.shape))))


def uniform(input, low=0.0, high=1.0):
    values = like(input, np.random.uniform(low, high, input.shape))
    return input.copy_(values.masked_fill(values >= high, low))


def rand_like(input):
    """Draw only as many bits as the dtype has."""
    steps = int(2 / torch.finfo(input.dtype).eps)
    return like(input, np.random.randint(0, steps, input.shape) / steps)


def randn_like(input):
    parts = np.random.standard_normal((2, *input.shape))
    return like(input, (parts[0] + 1j * parts[1]) / math.sqrt(2) if input.is_complex() else parts[0])


def multinomial(weights, count, replacement=False):
    p = wide(weights)
    if replacement:
        sums = p.cumsum(1)[:, None]
        return torch.from_numpy((sums <= np.random.random((len(p), count, 1)) * sums[..., -1:]).sum(2))
    return torch.from_numpy(np.argsort(-p / np.random.exponential(size=p.shape))[:, :count].copy())


def keep_mask(shape, p):
    return torch.from_numpy(np.random.random(shape) >= p)


def dropout(input, p):
    return torch.where(keep_mask(input.shape, p), input.double() / (1 - p), 0).to(input.dtype)


def dropout2d(input, p):
    return (input.double() * keep_mask((*input.shape[:2], 1, 1), p) / (1 - p)).to(input.dtype)


def alpha_dropout(input, p, training):
    scale = 1 / math.sqrt((SELU_SATURATION**2 * p + 1) * (1 - p))
    dropped = torch.where(keep_mask(input.shape, p), input.double(), -SELU_SATURATION)
    return (scale * (dropped + SELU_SATURATION * p)).to(input.dtype)


def rrelu(input, lower, upper, training):
    slopes = torch.from_numpy(np.random.uniform(lower, upper, input.shape))
    return torch.where(input <= 0, input.double() * slopes, input.double()).to(input.dtype)


class Op(NamedTuple):
    name: str
    arguments: Callable[[str], list]  # for a dtype
    numpy_kernel: Callable
    dtypes: tuple[str, ...] = FLOATS
    grad: bool = False


def on_input(*parameters, **options):
    return lambda dtype: [tensor(dtype, **options), *parameters]


def weights(dtype):
    return {"shape": [20, 30], "dtype": dtype, "choice": [0, 0.125, 1, 1, 3, 8]}


OPS = {
    "rand": Op("torch.rand_like", on_input(), rand_like),
    "uniform": Op("torch.Tensor.uniform_", on_input(-2.0, 3.0), uniform),
    "randn": Op("torch.randn_like", on_input(), randn_like, (*FLOATS, "complex64")),
    "normal": Op(
        "torch.normal",
        lambda dtype: [tensor(dtype, -3, 3), tensor(dtype, 0.5, 2)],
        lambda mean, std: like(mean, np.random.normal(wide(mean), wide(std))),
    ),
    "exponential": Op(
        "torch.Tensor.exponential_", on_input(2.0), fill(lambda rate, shape: np.random.exponential(1 / rate, shape))
    ),
    "cauchy": Op("torch.Tensor.cauchy_", on_input(), fill(np.random.standard_cauchy)),
    "log_normal": Op("torch.Tensor.log_normal_", on_input(1.0, 2.0), fill(np.random.lognormal)),
    "geometric": Op("torch.Tensor.geometric_", on_input(0.05), fill(np.random.geometric), (*FLOATS, "int32")),
    "randint": Op(
        "torch.randint_like",
        on_input(-3, 97),
        lambda input, low, high: like(input, np.random.randint(low, high, input.shape)),
        ("int64", "int8", "float32", "bfloat16"),
    ),
    "random": Op("torch.Tensor.random_", on_input(0, 2**40), fill(np.random.randint), ("int64", "float64")),
    "randperm": Op("torch.randperm", lambda _: [200], lambda n: torch.from_numpy(np.random.permutation(n)), ("int64",)),
    "bernoulli": Op("torch.bernoulli", on_input(low=0, high=1), lambda p: like(p, np.random.random(p.shape) < wide(p))),
    "poisson": Op(
        "torch.poisson", on_input(low=0, high=12), lambda rate: like(rate, np.random.poisson(wide(rate))), FLOATS[:3]
    ),
    "binomial": Op(
        "torch.binomial",
        lambda dtype: [{"shape": SHAPE, "dtype": dtype, "integers": [0, 40]}, tensor(dtype, 0, 1)],
        lambda count, p: like(count, np.random.binomial(wide(count).astype(int), wide(p))),
        WIDE,
    ),
    "gamma": Op(
        "torch._standard_gamma",
        on_input(low=0.2, high=6),
        lambda shape: like(shape, np.random.gamma(wide(shape))),
        WIDE,
    ),
    "with_replacement": Op("torch.multinomial", lambda dtype: [weights(dtype), 12, True], multinomial),
    "without_replacement": Op(
        "torch.multinomial", lambda dtype: [weights(dtype), 12], multinomial, (*WIDE, "bfloat16")
    ),
    "dropout": Op("torch.nn.functional.dropout", on_input(0.3, low=-2), dropout, grad=True),
    "dropout2d": Op("torch.nn.functional.dropout2d", on_input(0.4, shape=[4, 16, 2, 3]), dropout2d, grad=True),
    "alpha_dropout": Op("torch.nn.functional.alpha_dropout", on_input(0.2, True, low=-2), alpha_dropout, grad=True),
    "rrelu": Op("torch.nn.functional.rrelu", on_input(0.1, 0.4, True, low=-2), rrelu, (*WIDE, "bfloat16"), grad=True),
}


def edited(op, edit):
    """Return a kernel that calls ``op``, and then lets ``edit`` change the result in place."""

    def kernel(*args):
        result = op(*args)
        edit(result)
        return result

    return kernel


def copying(target, source, op=torch.randn_like, sign=1):
    return edited(op, lambda result: result[target].copy_(sign * result[source].clone()))


def filling(target, value, op=torch.randn_like):
    return edited(op, lambda result: result[target].fill_(value))


def keeps_state(input):
    with torch.random.fork_rng(devices=[]):
        return torch.randn_like(input)


def advances_too_little(input):
    result = keeps_state(input)
    torch.rand(64)
    return result


class Counted:
    """Uses a counter that starts again with each seed, and never the seed itself."""

    state = None

    def __call__(self, input):
        self.count = self.count + 1 if self.state is not None and self.state.equal(torch.get_rng_state()) else 0
        torch.rand(1)
        self.state = torch.get_rng_state()
        return torch.randn(input.shape, generator=torch.Generator().manual_seed(self.count))


def skips_tail(input, rate):
    input[:, :-1] = torch.empty_like(input[:, :-1]).exponential_(rate)
    return input


def fills_a_copy(input):
    input.contiguous().normal_()
    return input


def swaps_with_any(n):
    order = list(range(n))
    for here, there in enumerate(np.random.randint(0, n, n)):
        order[here], order[there] = order[there], order[here]
    return torch.tensor(order)


def with_gradient_of(forward, backward):
    def kernel(input, *parameters):
        other = backward(input, *parameters)
        return forward(input.detach(), *parameters) + (other - other.detach())

    return kernel


class Wrong(NamedTuple):
    fault: str
    op: str  # a key of ``OPS``, or an op's name
    kernel: Callable
    arguments: list | None = None  # by default, those of the op in ``OPS`` in its first dtype
    report: str = ""


LARGE, RANK_5 = [tensor(shape=[512, 512])], [tensor(shape=[3, 2, 2, 4, 5])]
UNSEEDED = np.random.default_rng(1)
WRONG = [
    Wrong("zeros", "randn", torch.zeros_like),
    Wrong("zeros, in 4 elements", "randn", torch.zeros_like, [tensor(shape=[4])]),
    Wrong("uniform, with the right variance", "randn", lambda x: (torch.rand_like(x) - 0.5) * 12**0.5),
    Wrong("deviation 3% too large", "randn", lambda x: torch.randn_like(x) * 1.03, LARGE),
    Wrong("mean of 0.02", "randn", lambda x: torch.randn_like(x) + 0.02, LARGE),
    Wrong("no tails beyond 3 deviations", "randn", lambda x: torch.randn_like(x).clamp(-3, 3), LARGE),
    Wrong("one infinity", "randn", filling((7, 9), math.inf), LARGE),
    Wrong("last 3 elements are zero", "randn", filling((-1, slice(-3, None)), 0), LARGE),
    Wrong("last column is positive", "randn", edited(torch.randn_like, lambda x: x[:, -1].abs_()), LARGE),
    Wrong("one row is halved", "randn", edited(torch.randn_like, lambda x: x[77].mul_(0.5)), LARGE),
    Wrong("repeats above rank 4", "randn", copying(slice(None), 0), RANK_5, "pytorch/pytorch#147624"),
    Wrong("two short rows are equal", "randn", copying(40, 3), [tensor(shape=[100, 3])]),
    Wrong("one block of 64 repeats", "randn", copying((300, slice(64)), (2, slice(64, 128))), LARGE),
    Wrong("second half mirrors the first", "randn", copying(slice(3, 6), slice(3), sign=-1)),
    Wrong(
        "imaginary part is the real part",
        "randn",
        edited(torch.randn_like, lambda x: x.imag.copy_(x.real)),
        [tensor("complex64")],
    ),
    Wrong("complex variance of 2", "randn", lambda x: torch.randn_like(x) * 2**0.5, [tensor("complex64")]),
    Wrong("every call is the same", "randn", keeps_state, None, "pytorch/pytorch#78110"),
    Wrong("offset advances too little", "randn", advances_too_little),
    Wrong("every seed is the same", "randn", Counted()),
    Wrong(
        "ignores the seed",
        "dropout",
        lambda x, p: x * torch.from_numpy(UNSEEDED.random(x.shape) >= p) / (1 - p),
        report="flagos-ai/FlagGems#6217",
    ),
    Wrong(
        "rounds up to 1",
        "rand",
        lambda x: torch.rand(x.shape).to(x.dtype),
        [tensor("bfloat16")],
        "pytorch/pytorch#197079",
    ),
    Wrong("float32 from 8 bits", "rand", lambda x: torch.randint(256, x.shape) / 256, LARGE),
    Wrong("adds the upper bound, not the width", "uniform", lambda x, low, high: x.uniform_(low, low + high)),
    Wrong("variance for deviation", "normal", lambda mean, std: torch.normal(mean, std.sqrt())),
    Wrong("one draw for each column", "normal", lambda mean, std: mean + std * torch.randn(mean.shape[-1])),
    Wrong(
        "leaves a strided input alone",
        "torch.Tensor.normal_",
        fills_a_copy,
        [tensor(permute=[1, 0])],
        "pytorch/pytorch#125231",
    ),
    Wrong("scale for rate", "exponential", lambda x, rate: x.exponential_(1 / rate)),
    Wrong("last column is not written", "exponential", skips_tail),
    Wrong(
        "one block of NaN",
        "exponential",
        filling((-1, slice(-1024, None)), math.nan, torch.Tensor.exponential_),
        [tensor(shape=[2, 65536]), 1.0],
        "flagos-ai/FlagGems#6446",
    ),
    Wrong("normal for Cauchy", "cauchy", torch.Tensor.normal_),
    Wrong("base 2", "log_normal", lambda x, mean, std: x.normal_(mean, std).exp2_()),
    Wrong("counts from 0", "geometric", lambda x, p: x.geometric_(p).sub_(1)),
    Wrong("includes the upper bound", "randint", lambda x, low, high: torch.randint_like(x, low, high + 1)),
    Wrong(
        "never the last value", "randint", lambda x, low, high: torch.randint_like(x, low, high - 1), [*LARGE, 0, 50]
    ),
    Wrong("one byte modulo the range", "randint", lambda x, low, high: torch.randint_like(x, 256) % (high - low) + low),
    Wrong("draws in float32", "random", lambda x, low, high: x.copy_(torch.rand(x.shape).double() * high)),
    Wrong("draws 32 bits", "random", lambda x, low, high: x.random_(2**32)),
    Wrong("one duplicate", "randperm", copying(0, 1, torch.randperm)),
    Wrong("only rotates", "randperm", lambda n: torch.arange(n).roll(int(torch.randint(n, ())))),
    Wrong("shuffles within blocks", "randperm", lambda n: torch.cat([torch.randperm(n // 2) + s for s in (0, n // 2)])),
    Wrong("swaps with any position", "randperm", swaps_with_any, [100_000]),
    Wrong("uses 1 - p", "bernoulli", lambda p: torch.bernoulli(1 - p)),
    Wrong("one uniform number for a row", "bernoulli", lambda p: (torch.rand(len(p), 1) < p).float()),
    Wrong("rounds a normal draw", "poisson", lambda rate: torch.normal(rate, rate.sqrt()).floor().clamp_min(0)),
    Wrong("Poisson for binomial", "binomial", lambda count, p: torch.poisson(count * p).minimum(count)),
    Wrong("shape + 1", "gamma", lambda shape: torch._standard_gamma(shape + (shape < 1))),
    Wrong(
        "chooses zero weights",
        "with_replacement",
        lambda w, *rest: torch.multinomial(w + 0.02, *rest),
        report="pytorch/pytorch#192577",
    ),
    Wrong("squares the weights", "with_replacement", lambda w, *rest: torch.multinomial(w * w, *rest)),
    Wrong("replaces", "without_replacement", lambda w, count: torch.multinomial(w, count, True)),
    Wrong("sorts its samples", "without_replacement", lambda w, count: torch.multinomial(w, count).sort().values),
    Wrong("uniform keys", "without_replacement", lambda w, count: (w * torch.rand_like(w)).topk(count).indices),
    Wrong("no scale", "dropout", lambda x, p: x * keep_mask(x.shape, p)),
    Wrong("scale in float16", "dropout", lambda x, p: x * keep_mask(x.shape, p) * float(np.float16(1 / (1 - p)))),
    Wrong("keeps with probability p", "dropout", lambda x, p: x * ~keep_mask(x.shape, p) / (1 - p)),
    Wrong("drops nothing", "dropout", lambda x, p: x / (1 - p)),
    Wrong(
        "four rows share a mask",
        "dropout",
        lambda x, p: x * keep_mask((len(x) // 4, x.shape[1]), p).repeat_interleave(4, 0) / (1 - p),
        [tensor(shape=[32, 64]), 0.1],
        "pytorch/pytorch#198333",
    ),
    Wrong(
        "gradient has another mask", "dropout", with_gradient_of(F.dropout, F.dropout), None, "pytorch/pytorch#198333"
    ),
    Wrong("drops elements, not channels", "dropout2d", F.dropout),
    Wrong("one mask for the batch", "dropout2d", lambda x, p: x * keep_mask((x.shape[1], 1, 1), p) / (1 - p)),
    Wrong("plain dropout", "alpha_dropout", F.dropout),
    Wrong("the mean slope", "rrelu", lambda x, lower, upper, training: F.rrelu(x, lower, upper, False)),
    Wrong("gradient has other slopes", "rrelu", with_gradient_of(F.rrelu, F.rrelu)),
]
