"""What the files reported_bugs_*.py share: the form of a bug, ways to observe one, and the self-check.

Each kernel there runs on the CPU, takes any call of its op, and gives torch's answer except under the report's trigger.
What a report does not give is marked "modelled". Some reports are the pull requests that describe a bug and fix it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

HALVES = (torch.float16, torch.bfloat16)


def returned(function, make):
    """What a call returns."""
    args, kwargs = make()
    return function(*args, **kwargs)


def results(function, make):
    """What a call returns, and its arguments afterwards."""
    args, kwargs = make()
    return function(*args, **kwargs), [arg for arg in args if isinstance(arg, (torch.Tensor, list))]


def gradients(function, make):
    """Under a scrambled incoming gradient, those of the arguments that ask for one, or else of all that can."""
    args, kwargs = make()
    floats = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.is_floating_point()]
    leaves = [arg for arg in floats if arg.requires_grad] or [arg.requires_grad_() for arg in floats]
    result = function(*args, **kwargs)
    return torch.autograd.grad(result, leaves, grid(*result.shape))


def refuses(function, make):
    try:
        returned(function, make)
    except (RuntimeError, IndexError):
        return True
    return False


def after(earlier):
    """Observes a call that follows the one that `earlier` makes."""

    def observe(function, make):
        returned(function, earlier)
        return returned(function, make)

    return observe


class Bug(NamedTuple):
    report: str
    op: str  # as `goldens list` prints it
    opinfo: str  # for `goldens generate --op`
    kind: str  # model size, backward, random, lists, option, offset, error or cache
    kernel: str
    witness: Callable[[], tuple[tuple, dict]]
    plain: Callable[[], tuple[tuple, dict]]  # a nearby call that the kernel gets right
    observe: Callable = results  # what shows the fault


def grid(*shape, dtype=torch.float32):
    """Scrambled values, distinct up to 101 of them: 1 to 101 as integers, else within 4 of zero."""
    count = math.prod(shape)
    whole = (torch.arange(101) * 37 + 11) % 101 + 1
    period = ((whole - 50.5) / 13 if dtype.is_floating_point else whole).to(dtype)
    return period.repeat(count // 101 + 1)[:count].reshape(shape).clone()


def dice(generator=None):
    """A generator that the state of the given one decides, so that a fault's own draws leave torch's stream alone."""
    copy = torch.Generator()
    copy.set_state((generator or torch.default_generator).get_state())
    return copy.manual_seed(int(torch.randint(2**31, (), generator=copy)))


def in_memory_order(tensor):
    """The tensor with its axes in order of falling stride, which is contiguous if the tensor is dense."""
    return tensor.permute(sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis)))


def is_dense(tensor):
    return tensor.layout == torch.strided and in_memory_order(tensor).is_contiguous()


class Misled(torch.autograd.Function):
    """Has the values of `right`, and hands the incoming gradient to `wrong`."""

    @staticmethod
    def forward(ctx, right, wrong):
        return right.clone()

    @staticmethod
    def backward(ctx, incoming):
        return None, incoming


def agrees(bug, kernel, make):
    op = torch
    for name in bug.op.split(".")[1:]:
        op = getattr(op, name)
    seen = []
    for function in (kernel, op):
        torch.manual_seed(0)
        seen.append(bug.observe(function, make))
    try:
        torch.testing.assert_close(*seen, equal_nan=True)
    except AssertionError:
        return False
    return True


def self_check(bugs, kernels):
    """Checks that each kernel differs from torch on its witness and agrees on a plain call. Returns an exit status."""
    faults = []
    for bug in bugs:
        if agrees(bug, kernels[bug.kernel], bug.witness):
            faults.append(f"{bug.kernel}: right on its witness")
        if not agrees(bug, kernels[bug.kernel], bug.plain):
            faults.append(f"{bug.kernel}: wrong on a plain call")
    print("\n".join(faults) or f"{len(bugs)} kernels are wrong on their witnesses and right on plain calls")
    return int(bool(faults))
