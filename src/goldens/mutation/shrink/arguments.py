"""Shrinking passes that remove options and arguments, and simplify numbers. ``shrinker`` runs them.

Each pass offers simpler versions of ``search.best``, the smallest failing call so far. ``search.attempt`` keeps a
version if it still fails in the same way. If it passes, the search notes a *finding*: a sentence for the user that
says what the failure needs.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec

from goldens.mutation import constraints
from goldens.mutation.mutable_call import Key, describe_value
from goldens.mutation.shrink.search import Search


def drop_options(search: Search) -> None:
    """Try the call without its batch, without its gradients or their layout, and without each NPU option."""
    if search.best.batch:
        search.attempt(replace(search.best, batch=None), "batch", "it needs the comparison with other batches")
    if search.best.grad:
        search.attempt(replace(search.best, grad=()), "grad", "it needs the gradients")
    if search.best.grad and (layout := search.best.grad_layout):
        search.attempt(replace(search.best, grad_layout=None), "grad_layout", f"the incoming gradient is {layout}")
    for key in ("format", "jit_compile", "hf32"):
        if (value := getattr(search.best.npu, key)) is not None:
            npu = msgspec.structs.replace(search.best.npu, **{key: None})
            search.attempt(replace(search.best, npu=npu), key, f"it needs {key} = {value} on the NPU")


def drop_arguments(search: Search) -> None:
    """Try the call without each keyword argument and each trailing positional argument, from the last to the first.

    This is skipped for a program and for an op with its own reference, since the CPU cannot tell which of their
    arguments are optional. It is also skipped for a call with ``compare``, which takes the same arguments.
    """
    if search.best.program or search.best.compare or constraints.has_own_reference(search.best):
        return
    for key in reversed(list(search.best.arguments)):
        if isinstance(key, str) or key + 1 not in search.best.arguments:
            search.attempt(search.best.without_argument(key), *_topic_and_finding(search, key))


def _topic_and_finding(search: Search, key: Key) -> tuple[str, str]:
    """Return the name of the argument ``key``, and the finding that the failure needs its present value."""
    name = search.parameters()[key].name
    return name, f"it needs {name} = {describe_value(search.best.arguments[key])}"


def simplify_numbers(search: Search) -> None:
    """Replace each number and bool in the arguments by simpler values, for as long as the call still fails."""
    for place in search.best.leaves:
        while constraints.may_change(search.best, place[0]):
            candidates = (
                search.best.with_changes({place: number}) for number in _simpler_numbers(search.best.value_at(place))
            )
            if not any(search.attempt(candidate, *_topic_and_finding(search, place[0])) for candidate in candidates):
                break


def _simpler_numbers(value: Any) -> Iterator[Any]:
    """Yield simpler values of the same type as ``value``, or nothing if it is zero or not a number.

    Each is a whole number, and is nearer to zero if ``value`` is whole already. So repeated simplification ends.
    """
    if type(value) not in (bool, int, float) or not value:
        return
    is_whole = math.isfinite(value) and value == int(value)
    candidates = [0, 1, -1, *([int(value), int(value / 2)] if math.isfinite(value) else [])]
    for candidate in dict.fromkeys(candidates):
        if not is_whole or abs(candidate) < abs(value):
            yield type(value)(candidate)
