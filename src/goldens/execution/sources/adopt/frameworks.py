"""Stubs and patches for the test frameworks: unittest, pytest, torch's test utilities and ``torch_npu.testing``.

``goldens adopt`` starts the tests itself (see ``running.py``). So here a call that would start a test runner raises
``Loaded``, and most decorators only set an attribute on the test, which ``running.py`` reads. *Upstream* means Ascend's
repositories, from which the tests and the real ``torch_npu.testing`` come.

Tests may pass arguments by keyword, so the stubs keep the parameter names of the functions that they imitate.
"""

import inspect
import itertools
import re
import sys
import unittest
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial, partialmethod, wraps
from typing import Any, NoReturn

import numpy as np
import torch

from goldens.execution.base import internals
from goldens.execution.sources.adopt import comparisons
from goldens.execution.sources.adopt.assertions import (
    make_comparison_assertion,
    make_raises_assertion,
    replace_assertions,
)
from goldens.execution.sources.adopt.placement import NPU
from goldens.execution.sources.adopt.stubs import StubFinder
from goldens.execution.sources.adopt.watcher import Watcher
from goldens.execution.sources.common.device_stub import patch_module

# The names of the attributes that the decorators set on a test or its class.
CHIPS_ATTRIBUTE = "goldens_chips"  # the chips that SupportedDevices names on a class
HIDDEN_ATTRIBUTE = "goldens_is_hidden"  # True on a class whose tests upstream never collects
PUT_OFF_ATTRIBUTE = "goldens_is_put_off"  # the reason of a skip that is only temporary
# Words that show that a skip is only temporary. The last is Chinese for "version".
_TEMPORARY_SKIP = re.compile(r"\b(cann|ci|now|until|temporar\w+)\b|版本", re.IGNORECASE)
# Test files import these packages but can run without them. A stub is used for each that is not installed.
_OPTIONAL_PACKAGES = ("expecttest", "hypothesis")
_DEVICE = f"{NPU}:0"


class Loaded(BaseException):
    """Raised when a test file reaches the call that would run its tests, such as ``run_tests()``. Not an error."""


def _run_tests(*_: Any, **__: Any) -> NoReturn:
    """Replace a test runner: stop loading the file."""
    raise Loaded


def _set_attribute(key: str, value: Any) -> Callable[[Any], Any]:
    """Return a decorator that sets the attribute ``key`` of a test or class to ``value``."""

    def decorate(test: Any) -> Any:
        setattr(test, key, value)
        return test

    return decorate


def _supported_devices(watcher: Watcher, supported_devices: str | Sequence[str]) -> Callable[[Any], Any]:
    """Imitate the decorator ``SupportedDevices``. The test always runs, and its cases are limited to those chips."""
    chips = (supported_devices,) if isinstance(supported_devices, str) else tuple(supported_devices)

    def decorate(test: Any) -> Any:
        if inspect.isclass(test):  # upstream's decorator turns the class into a function, which unittest ignores
            return _set_attribute(HIDDEN_ATTRIBUTE, True)(_set_attribute(CHIPS_ATTRIBUTE, chips)(test))

        @wraps(test)
        def on_those_chips(*args: Any, **kwargs: Any) -> Any:
            watcher.switches.soc = chips
            return test(*args, **kwargs)

        return on_those_chips

    return decorate


def is_temporary_skip(reason: Any) -> bool:
    """Return whether the ``reason`` for skipping a test shows that the skip is only temporary."""
    return isinstance(reason, str) and bool(_TEMPORARY_SKIP.search(reason))


def _skip(skip: Callable[[str], Any], reason: Any) -> Any:
    """Replace ``unittest.skip``, which is passed as ``skip``, so that a test that is skipped only for now still runs.

    Such a test waits for something, such as a newer version of CANN (Ascend's software stack), which the user's machine
    may already have. The test is marked with the ``reason``. Any other test is skipped as usual.
    """
    return _set_attribute(PUT_OFF_ATTRIBUTE, reason) if is_temporary_skip(reason) else skip(reason)


def _cpu_and_npu_tensors(values: Any, npu_format: int, device: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the NumPy array ``values`` as a CPU tensor and as an NPU tensor. ``npu_format`` -1 means no cast."""
    uploaded = torch.from_numpy(values).to(device or _DEVICE)
    cast = sys.modules["torch_npu"].npu_format_cast
    return torch.from_numpy(values), uploaded if npu_format == -1 else cast(uploaded, npu_format)


def _create_common_tensor(item: Sequence[Any], minValue: Any, maxValue: Any, device: Any = None) -> Any:
    """Imitate ``create_common_tensor``: return the same uniform random values as a CPU tensor and an NPU tensor.

    ``item`` is ``[NumPy dtype, NPU format, shape]``.
    """
    return _cpu_and_npu_tensors(np.random.uniform(minValue, maxValue, item[2]).astype(item[0]), item[1], device)


def _create_dtype_tensor(
    shape: Any,
    dtype: torch.dtype,
    npu_format: int = -1,
    min_value: int = -5,
    max_value: int = 5,
    no_zero: bool = False,
    device: Any = None,
) -> Any:
    """Imitate ``create_dtype_tensor``: return the same random values as a CPU tensor and an NPU tensor.

    Any ``dtype`` other than float16, float32 and bool gives int32. ``no_zero`` replaces each 0 with 1.
    """
    floats = {torch.float16: np.float16, torch.float32: np.float32}
    if dtype in floats:
        values = np.random.uniform(min_value, max_value, shape).astype(floats[dtype])
    elif dtype == torch.bool:
        values = np.random.randint(2, size=shape).astype(bool)
    else:
        values = np.random.randint(min_value, max_value + 1, shape).astype(np.int32)
    if no_zero:
        values[values == 0] = 1
    return _cpu_and_npu_tensors(values, npu_format if dtype in floats else -1, device)


def _test_2args_broadcast(function: Callable[..., Any]) -> list[list[Any]]:
    """Imitate ``test_2args_broadcast``: call ``function`` on two pairs of shapes that need broadcasting.

    Returns ``[CPU result, NPU result]`` for each pair, as NumPy arrays.
    """
    pairs = []
    for shape in ((1, 1, 1), (4, 5)):
        left, right = (
            _cpu_and_npu_tensors(np.random.rand(*size).astype(np.float32), -1, None) for size in ((2, 3, 4, 5), shape)
        )
        pairs.append([function(*operands).cpu().numpy() for operands in zip(left, right)])
    return pairs


def _instantiate_tests(test_case: Any) -> Any:
    """Imitate the class decorator ``instantiate_tests``, and return the class.

    Each method that has the decorator ``Dtypes`` or ``Formats`` is replaced by one test for each combination of their
    values. A value is passed to the first parameter whose name contains "dtype" or "format".
    """
    for name, method in vars(test_case).copy().items():
        axes = {key: getattr(method, f"{key}s") for key in ("dtype", "format") if hasattr(method, f"{key}s")}
        if not axes:
            continue
        parameters = list(inspect.signature(method).parameters)
        for values in itertools.product(*axes.values()):
            arguments = {
                next(parameter for parameter in parameters if key in parameter): value
                for key, value in zip(axes, values)
            }
            arguments |= {"device": NPU} if "device" in parameters else {}
            suffix = "".join(f"_{str(value).removeprefix('torch.')}" for value in values)
            setattr(test_case, name + suffix, partialmethod(method, **arguments))
        delattr(test_case, name)
    return test_case


def _inference_mode(mode: Any = True) -> Any:
    """Replace ``torch.inference_mode`` by ``no_grad``. The watcher could not see a write to an inference tensor."""
    return torch.no_grad()(mode) if callable(mode) else torch.no_grad() if mode else torch.enable_grad()


def install_frameworks(watcher: Watcher) -> None:
    """Patch or stub unittest, pytest, expecttest, hypothesis and torch's test utilities, for the whole process."""
    sys.meta_path.append(StubFinder(_OPTIONAL_PACKAGES))
    patch_module(
        "expecttest", TestCase=type("TestCase", (unittest.TestCase,), {"assertExpectedInline": lambda *_, **__: None})
    )
    patch_module("pytest", raises=make_raises_assertion(watcher, 0), main=_run_tests)
    patch_module("torch", inference_mode=_inference_mode)
    vars(unittest).update(main=_run_tests, skip=partial(_skip, unittest.skip))
    unittest.TestCase.subTest = lambda *_, **__: nullcontext()  # type: ignore[method-assign]
    unittest.TextTestRunner.run = _run_tests  # type: ignore[method-assign]
    torch_utilities = internals.torch_test_utilities()
    replace_assertions(watcher, torch_utilities.TestCase)
    torch_utilities.TestCase.assertEqual, torch_utilities.run_tests = (
        make_comparison_assertion(watcher, comparisons.torch_assert_close),
        _run_tests,
    )
    torch_utilities.TestCase.setUp = torch_utilities.TestCase.tearDown = lambda test: None


def install_torch_npu_testing(watcher: Watcher) -> None:
    """Define the stub modules under ``torch_npu.testing``.

    Call this after ``install_frameworks`` and ``install_torch_npu``, because it uses their stubs.
    """
    members = {
        "assertRtolEqual": make_comparison_assertion(watcher, comparisons.rtol_equal),
        "assertEqual": make_comparison_assertion(watcher, comparisons.ascend_assert_equal, leading_args=0),
        "assertTensorsSlowEqual": make_comparison_assertion(watcher, comparisons.ascend_assert_equal, leading_args=0),
        "npu_device": _DEVICE,
        "precision": 1e-5,
    }
    test_case = type("TestCase", (sys.modules["expecttest"].TestCase,), members)
    patch_module("torch_npu.testing.testcase", TestCase=test_case, run_tests=_run_tests)
    patch_module(
        "torch_npu.testing.common_utils",
        **dict.fromkeys(("get_npu_device", "set_npu_device"), lambda: _DEVICE),
        SupportedDevices=partial(_supported_devices, watcher),
        SkipIfNotGteCANNVersion=lambda *_, **__: lambda test: test,
        create_common_tensor=_create_common_tensor,
        create_dtype_tensor=_create_dtype_tensor,
        test_2args_broadcast=_test_2args_broadcast,
    )
    patch_module(
        "torch_npu.testing.decorator",
        Dtypes=lambda *dtypes: _set_attribute("dtypes", dtypes),
        Formats=lambda *formats: _set_attribute("formats", formats),
        instantiate_tests=_instantiate_tests,
    )
    patch_module("torch_npu.testing.common_distributed", skipIfUnsupportMultiNPU=_skip_if_multi_npu)


def _skip_if_multi_npu(count: int) -> Callable[[Any], Any]:
    """Imitate ``skipIfUnsupportMultiNPU``: skip a test that needs more than one NPU."""
    return unittest.skipIf(count > 1, "it needs several NPUs")
