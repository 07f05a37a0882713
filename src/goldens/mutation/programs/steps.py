"""``Steps``: a table of ways to extend a program, from which a theme draws at random."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from goldens.mutation.programs.builder import Builder, Unfit, Value

_TRIES = 6
StepFunction = Callable[[Builder, str, Value], Value]


class Step(NamedTuple):
    """One way to extend a program.

    ``function(builder, op, x)`` adds a call of ``op`` on the tensor ``x``, with any further calls and arguments that it
    needs, and returns the result. It raises ``Unfit`` if it cannot.
    """

    function: StepFunction
    ops: tuple[str, ...]  # the full names of the ops that the function can add


class Steps:
    """A table of steps. ``first | second`` is a table with the steps of both."""

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        self._steps = list(steps)

    def __or__(self, other: "Steps") -> "Steps":
        return Steps(self._steps + other._steps)

    @property
    def ops(self) -> frozenset[str]:
        """The ops of all the steps."""
        return frozenset(op for step in self._steps for op in step.ops)

    def add(self, names: str, weight: int = 1) -> Callable[[StepFunction], StepFunction]:
        """Return a decorator that adds a function as the step for the ops ``names``, which are under ``torch``.

        The step is drawn ``weight`` times as often as a step of weight 1.
        """

        def register(function: StepFunction) -> StepFunction:
            self._steps += [Step(function, tuple(f"torch.{name}" for name in names.split()))] * weight
            return function

        return register

    def apply(self, builder: Builder, x: Value, times: int = 1) -> Value:
        """Add a random step on ``x``, then one on its result, ``times`` in all. Return the last result.

        A step that does not fit is replaced by another. Raise ``Unfit`` if several in a row do not fit.
        """
        for _ in range(times):
            x = self._apply_one(builder, x)
        return x

    def _apply_one(self, builder: Builder, x: Value) -> Value:
        wanted = [(step, op) for step in self._steps for op in step.ops if op in builder.wanted_ops]
        for attempt in range(_TRIES):
            if wanted and builder.lacks_wanted_op and attempt < _TRIES // 2:
                step, op = builder.pick(*wanted)
            else:
                step = builder.pick(*self._steps)
                op = builder.pick(*step.ops)
            try:
                with builder.undone_if_unfit():
                    return step.function(builder, op, x)
            except Unfit as unfit:
                reason = unfit
        raise reason
