"""Patches autograd for ``goldens capture``: custom functions, the start of a backward pass, and checkpointing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

import torch
from torch.autograd.function import BackwardCFunction, Function
from torch.utils.checkpoint import CheckpointFunction, check_backward_validity

from goldens.execution.base import internals


class AutogradListener(Protocol):
    """What ``patch_autograd`` reports to. ``Capture`` describes the methods."""

    @property
    def is_in_original_process(self) -> bool: ...

    def on_custom_function(self, name: str, apply: Callable[[], Any], inputs: Any) -> Any: ...

    def on_custom_backward(self, node: Any, backward: Callable[[], Any]) -> Any: ...

    def backward_pass(self) -> AbstractContextManager[None]: ...


def patch_autograd(listener: AutogradListener) -> None:
    """Send each ``autograd.Function``'s two passes, and each backward pass, to ``listener``, and stop checkpointing.

    A checkpointed function then simply runs once, and autograd keeps its activations. That gives the same results and
    gradients for more memory, and the calls inside it are seen together with their gradients.
    """
    apply = vars(Function)["apply"].__func__

    def patched_apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        run = partial(apply, cls, *args, **kwargs)
        if listener.is_in_original_process:
            return listener.on_custom_function(cls.__name__, run, [args, kwargs])
        return run()

    def patched_backward(backward: Callable[..., Any]) -> Callable[..., Any]:
        def run_backward(node: Any, *gradients: Any) -> Any:
            run = partial(backward, node, *gradients)
            return listener.on_custom_backward(node, run) if listener.is_in_original_process else run()

        return run_backward

    Function.apply = classmethod(patched_apply)  # type: ignore[method-assign, assignment]
    for name in {"apply", "apply_boxed"} & vars(BackwardCFunction).keys():
        setattr(BackwardCFunction, name, patched_backward(getattr(BackwardCFunction, name)))
    internals.surround_backward_passes(listener.backward_pass)
    CheckpointFunction.apply = staticmethod(_run_reentrant)  # type: ignore[method-assign]
    internals.replace_non_reentrant_checkpoint(_no_checkpoint)


def _run_reentrant(function: Callable[..., Any], preserves_rng_state: bool, *args: Any) -> Any:
    """Call ``function`` in place of a reentrant checkpoint. As there, it has gradients only if one of ``args`` has."""
    check_backward_validity(args)
    needs_gradients = any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
    with torch.set_grad_enabled(needs_gradients and torch.is_grad_enabled()):
        return function(*args)


def _no_checkpoint(*_: Any, **__: Any) -> Iterator[None]:
    """Do nothing before and after the function of a non-reentrant checkpoint."""
    yield
