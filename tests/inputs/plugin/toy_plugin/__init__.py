"""A made-up plugin that can be imported, but whose kernel cannot run without an NPU."""

import torch_npu  # noqa: F401


def core_count():
    raise RuntimeError("there is no driver")


def square(x):
    return x.new_empty(core_count())


def square_reference(x):
    return x * x
