"""Keeping the error of an element that is near a kink, such as that of ``relu`` at zero, in the runs that measure t.

t is the error from rounding to half precision (native_errors.py). It is the root mean square of a few runs. Near a
kink, many of those runs land on the flat side, and show no error. By chance nearly all of them may. A kernel can still
land on the other side, with the whole error of the step's input. So there, a run passes that error on.

A step is one ATen op in the call's trace. The reference input of a step is its input in a run with no random errors.
"""

from collections.abc import Iterable
from typing import Any

import torch

from goldens.execution.base.tensors import is_real_float
from goldens.execution.tracing import aten
from goldens.execution.tracing.rerun import Arguments, Hook, at_least_float32, run_step
from goldens.execution.tracing.trace import Ref, Step, Trace

# An element is near a kink if its reference input is within this many times the run's own error there. A correct
# kernel's error is seldom more than 4 times the root mean square.
_REACH = 4


def kinked_argument(trace: Trace, step: Step) -> str | None:
    """Return the name of the only argument of ``step`` with rounding errors, if the step has a kink, or else None."""
    if step.name not in aten.KINKED or step.destinations:
        return None
    names = [name for name, ref in step.args.items() if isinstance(ref, Ref) and trace.roundings_before(step, [ref])]
    is_usable = len(names) == 1 and step.written <= {*names} and is_real_float(step.args[names[0]].dtype)
    return names[0] if is_usable else None


class Kinks:
    """The hooks for the runs of those ``steps`` of ``trace`` that have a kink. Each takes the hook that it wraps first.

    Make one run with ``run_reference`` first. Then each run with ``run_with_errors`` is compared with that run, or with
    a run with ``run_baseline`` directly before it.
    """

    def __init__(self, trace: Trace, steps: Iterable[Step]) -> None:
        self.arguments = {step: name for step in steps if (name := kinked_argument(trace, step))}
        # A step that compares such a result, as the backward of ``relu`` does, must not jump with the added error.
        self._compared = {
            reader: step
            for reader in trace.steps
            if reader.is_discontinuous and reader.name not in aten.SELECTIONS and not reader.written
            for step in self.arguments
            if reader.args.get("self") == step.results[0]
            and reader.error_sources[step.results[0].storage].bit_length() == step.index + 1
        }
        self._references: dict[Step, torch.Tensor] = {}
        self._baselines: dict[Step, torch.Tensor] = {}
        self._plain_results: dict[Step, torch.Tensor] = {}

    def run_reference(self, run: Hook, step: Step, args: Arguments) -> Any:
        """Run ``step``, and keep its reference input."""
        if step in self.arguments:
            self._references[step] = self._input_of(step, args)
        return run(step, args)

    def run_baseline(self, run: Hook, step: Step, args: Arguments) -> Any:
        """Run ``step``, and keep its input for the next run to measure its error from."""
        if step in self.arguments:
            self._baselines[step] = self._input_of(step, args)
        return run(step, args)

    def run_with_errors(self, run: Hook, step: Step, args: Arguments) -> Any:
        """Run ``step``. Where its kink has removed most of an error that a kernel may show, put that error back."""
        if (kinked := self._compared.get(step)) in self._plain_results:
            return run(step, args | {"self": self._plain_results[kinked]})
        if step not in self._references:
            return run(step, args)

        def function(values: torch.Tensor) -> torch.Tensor:
            return run_step(step, args | {self.arguments[step]: values.clone() if step.written else values})

        reference = self._references[step]
        baseline = self._baselines.pop(step, reference)
        error = (self._input_of(step, args) - baseline).abs_()
        low, high, start = (
            function(reference - _REACH * error),
            function(reference + _REACH * error),
            function(baseline),
        )
        possible = error.minimum((high - low).abs() / 2)
        result = run(step, args)
        if step in self._compared.values():
            self._plain_results[step] = result.clone()
        is_removed = (result - start).abs() < possible / 2
        restored = start + possible.copysign(low + high - 2 * start)  # toward the side on which it is not flat
        return result.copy_(torch.where(is_removed, restored, result))

    def _input_of(self, step: Step, args: Arguments) -> torch.Tensor:
        """Return a copy of the argument of ``step`` that has rounding errors, in float32 or wider."""
        values = args[self.arguments[step]]
        return values.to(at_least_float32(values.dtype), copy=True)
