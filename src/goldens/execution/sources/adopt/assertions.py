"""Replacements for the assertions of unittest, NumPy and torch, for the tests that ``goldens adopt`` runs.

They never fail, because the CPU has computed both sides. They tell the ``Watcher`` what the test compares, which is how
it finds the reference of a *custom op* (an op of torch_npu that the CPU cannot run).

A ``Placeholder`` replaces such an op's result. A ``DeferredComparison`` is the unknown answer of a comparison with a
placeholder, and a ``Difference`` is the result of a subtraction with a placeholder. All three are in
``placeholder.py``.
"""

import unittest
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from goldens.errors import Unrecordable
from goldens.execution.sources.adopt import comparisons
from goldens.execution.sources.adopt.placeholder import DeferredComparison, Difference, Placeholder, note_other_check
from goldens.execution.sources.adopt.watcher import Watcher


def make_comparison_assertion(
    watcher: Watcher, parse_arguments: Callable[..., comparisons.ComparedValues], leading_args: int = 1
) -> Callable[..., None]:
    """Return a replacement for an assertion that compares two values, such as ``assertEqual``.

    ``parse_arguments`` takes the assertion's arguments, and returns the two values and how they are compared. It does
    not get the first ``leading_args`` arguments: 1 leaves out the ``self`` of a method.
    """

    def assertion(*args: Any, **kwargs: Any) -> None:
        compared = parse_arguments(*args[leading_args:], **kwargs)
        if (
            isinstance(compared[0], DeferredComparison) and compared[1] is True
        ):  # as in assertEqual(torch.equal(a, b), True)
            compared[0].confirm()
        else:
            watcher.compare(compared)

    return assertion


@contextmanager
def _expect_exception(watcher: Watcher, kinds: Any) -> Iterator[Any]:
    """Imitate the block of ``assertRaises``. ``kinds`` is the expected exception class, or a tuple of them.

    A call that raises such an exception becomes a case with ``raises``. The other calls in the block give no case,
    because any of them might be the one that raises on an NPU. If no call raises on the CPU, that is reported. Every
    ``Exception`` from the block is suppressed, even one of another class.
    """
    candidate_log, caught = watcher.candidate_log, SimpleNamespace(exception=Placeholder(), value=Placeholder())
    outer_expected, candidates_before, left_out_before = (
        candidate_log.expected_exceptions,
        len(candidate_log.candidates),
        len(candidate_log.left_out),
    )
    candidate_log.expected_exceptions = kinds if isinstance(kinds, tuple) else (kinds,)
    try:
        yield caught
    except Exception as error:
        caught.exception = caught.value = error
    finally:
        candidate_log.expected_exceptions = outer_expected
    new_candidates = candidate_log.candidates[candidates_before:]
    candidate_log.candidates[candidates_before:] = [
        candidate for candidate in new_candidates if "raises" in candidate.fields
    ]
    if len(candidate_log.candidates) == candidates_before and len(candidate_log.left_out) == left_out_before:
        candidate_log.has_computation = True
        reason = "the test expects an exception that no call raises on the CPU"
        candidate_log.leave_out(
            new_candidates[-1].op if new_candidates else "assertRaises", Unrecordable("does not raise", reason)
        )


def make_raises_assertion(watcher: Watcher, leading_args: int, pattern_args: int = 0) -> Callable[..., Any]:
    """Return a replacement for ``assertRaises``, ``assertRaisesRegex`` or ``pytest.raises``.

    Its arguments are, in order: ``leading_args`` to ignore (the ``self`` of a method), the exception class,
    ``pattern_args`` to ignore (the regular expression), and optionally a function with its arguments. It calls that
    function, or returns a context manager if there is none.
    """

    def assertion(*args: Any, **kwargs: Any) -> Any:
        block, function_and_args = (
            _expect_exception(watcher, args[leading_args]),
            args[leading_args + 1 + pattern_args :],
        )
        if not function_and_args:
            return block
        with block:
            function_and_args[0](*function_and_args[1:], **kwargs)

    return assertion


def _assert_true(test: Any, expr: Any, *_: Any, **__: Any) -> None:
    """Replace ``assertTrue``. It confirms a ``DeferredComparison``.

    Any other assertion on a placeholder is noted as not covered.
    """
    if isinstance(expr, DeferredComparison):
        expr.confirm()
    else:
        note_other_check(expr)


def _assert_at_most(test: Any, a: Any, b: Any, *_: Any, **__: Any) -> None:
    """Replace ``assertLess`` and ``assertLessEqual``, so that an upper bound on ``abs(x - y)`` counts as a comparison.

    Any other order that involves a placeholder, such as a lower bound, is noted as not covered.
    """
    if isinstance(a, Difference):
        _assert_true(test, a <= b)
    else:
        note_other_check([a, b])


def _assert_at_least(test: Any, a: Any, b: Any, *_: Any, **__: Any) -> None:
    """Replace ``assertGreater`` and ``assertGreaterEqual``, which take an upper bound first."""
    _assert_at_most(test, b, a)


def _ignore_assertion(*args: Any, **kwargs: Any) -> Any:
    """Replace any other assertion. If it is about a placeholder, that is noted as a check that no case covers.

    It returns a placeholder, because some assertions are used as context managers. A function that is passed to the
    assertion is not called.
    """
    note_other_check([args, kwargs])
    return Placeholder()


def replace_assertions(watcher: Watcher, test_case: type) -> None:
    """Replace each ``assert...`` method that the class ``test_case`` itself defines with one that never fails.

    ``assertTrue``, the four assertions of an order, ``assertRaises`` and ``assertRaisesRegex`` are always set, to
    versions that report to ``watcher``.
    """
    for name in vars(test_case).copy():
        if name.startswith("assert") and callable(getattr(test_case, name)):
            setattr(test_case, name, _ignore_assertion)
    replacements = {
        "assertTrue": _assert_true,
        "assertLess": _assert_at_most,
        "assertLessEqual": _assert_at_most,
        "assertGreater": _assert_at_least,
        "assertGreaterEqual": _assert_at_least,
        "assertRaises": make_raises_assertion(watcher, 1),
        "assertRaisesRegex": make_raises_assertion(watcher, 1, pattern_args=1),
    }
    for name, replacement in replacements.items():
        setattr(test_case, name, replacement)


def install_assertions(watcher: Watcher) -> None:
    """Replace the assertions of ``unittest.TestCase``, and the comparisons of ``np.testing`` and ``torch.testing``."""
    replace_assertions(watcher, unittest.TestCase)
    for name, parse_arguments in comparisons.NUMPY_ASSERTIONS.items():
        setattr(np.testing, name, make_comparison_assertion(watcher, parse_arguments, leading_args=0))
    for name in ("assert_close", "assert_allclose"):
        setattr(torch.testing, name, make_comparison_assertion(watcher, comparisons.torch_assert_close, leading_args=0))
