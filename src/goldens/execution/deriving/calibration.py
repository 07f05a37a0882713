"""The reruns behind the `calibrated` rule: r, and how far rounding moves each element from it (s and t)."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from goldens.arrays.content import Array
from goldens.compare.rules.exact import same
from goldens.compare.rules.formats import DOUBLE_UNIT, FORMATS, SINGLE_UNIT, widen
from goldens.execution.deriving import attention, drift, storing
from goldens.execution.deriving.doubt import can_jump
from goldens.execution.deriving.evidence import Evidence
from goldens.execution.deriving.lengths import Lengths
from goldens.execution.tensors import dtype_name, is_inexact
from goldens.execution.tracing import aten
from goldens.execution.tracing.rerun import (
    RERUN_ERRORS,
    Arguments,
    Rerun,
    native,
    run_step,
    with_changed_inputs,
    working,
)
from goldens.execution.tracing.trace import Ref, Step, bits, inexact_steps, is_half

Results = Mapping[str, Array]  # of one run, by tensor

_RUNS = 16  # a root mean square of this many is within about a fifth of the true one
_INWARD_EVERY = 4  # one native run in this many moves inputs only toward zero, which keeps them in an op's domain
_NARROW_JUMP_EPS = 16  # in half precision, a move of more eps than this is a flip and not a rounding. Tuned.
_SHARE_THAT_REVEALS_ROUNDING = 0.05  # one rounding of a float32 result gives the native one far more often. Tuned.
_CANCELLATION = 2.0**-16  # of the median: how far float32 itself may be off where a result cancels. Tuned.
_NEAREST = 1  # grid_sampler's interpolation_mode


class Calibration:
    """Several tensors of one call share the same runs. Those draw from one generator, so their order matters."""

    def __init__(self, evidence: Evidence, names: list[str]) -> None:
        self._evidence, self._trace = evidence, evidence.trace
        self._refs = {name: evidence.refs[name] for name in names}
        self._steps = {name: evidence.steps_behind(name) for name in names}
        self._generator = torch.Generator().manual_seed(evidence.seed)
        self.lengths = Lengths()
        widest = Rerun(self._trace, evidence.precision, self.lengths.watch).arrays(self._refs)
        self.centres = {name: widen(values) for name, values in widest.items()}  # r
        self.medians = {name: _median_size(centre) for name, centre in self.centres.items()}  # M
        self._single = self._attempt(Rerun(self._trace, working)) or evidence.natives
        self.spreads = self._spreads()  # s
        self.native_errors = self._native_errors()  # t, for the tensors that have one
        self.drifts = self._drifts()

    def unit(self, name: str) -> float:
        """u."""
        return DOUBLE_UNIT if min(map(bits, self._rounded_dtypes(name))) == 64 else SINGLE_UNIT

    def without_bias(self, name: str) -> Array | None:
        """P, if the tensor is the result of a step that ends by adding a bias."""
        steps = self._steps[name]
        last = next((step for step in reversed(steps) if step.rounds), None)
        if last is None or not isinstance(last.args.get("bias"), Ref):
            return None
        later_casts = [step for step in steps if step.index > last.index and step.name in aten.CASTS]
        if (later_casts or [last])[-1].results[0].storage != self._refs[name].storage:
            return None

        def unbiased(step: Step, args: Arguments) -> Any:
            return run_step(step, args | {"bias": torch.zeros_like(args["bias"])} if step is last else args)

        run = self._attempt(Rerun(self._trace, self._evidence.precision, unbiased))
        return widen(run[name]) if run else None

    def _spreads(self) -> Results:
        """s: the distance from r of the plain float32 run, and of those whose inputs were moved by up to an eps."""
        runs = chain([self._single], self._moved_runs())
        return self._root_mean_square(((run, self.centres) for run in runs), lambda name: math.sqrt(self.unit(name)))

    def _moved_runs(self) -> Iterator[Results]:
        """Only ops that round have their inputs moved, so that an exact comparison keeps its answer."""

        def moving(inward: bool, step: Step, args: Arguments) -> Any:
            moved = with_changed_inputs(step, args, partial(self._moved, inward=inward)) if step.rounds else args
            if step.name.startswith("grid_sampler") and step.arg("interpolation_mode") != _NEAREST:
                moved["grid"] = self._moved(args["grid"] + 1) - 1  # a kernel adds 1 to a coordinate, and rounds
            return run_step(step, moved)

        for _ in range(_RUNS):
            run = self._attempt(Rerun(self._trace, working, partial(moving, False)))
            run = run or self._attempt(Rerun(self._trace, working, partial(moving, True)))
            if run:
                yield run

    def _moved(self, tensor: torch.Tensor, inward: bool = False) -> torch.Tensor:
        """Each element moved by up to eps of its size, either way or toward zero. Zeros, infinities and NaNs stay."""
        if tensor.is_complex():
            parts = self._moved(torch.view_as_real(tensor.resolve_conj()), inward)
            return torch.view_as_complex(parts.contiguous())
        values = tensor.to(working(tensor.dtype))
        noise = torch.rand(values.shape, generator=self._generator, dtype=values.dtype)
        noise = noise.neg_() if inward else noise.mul_(2).sub_(1)
        moved = torch.addcmul(values, values, noise, value=torch.finfo(tensor.dtype).eps).to(tensor.dtype)
        return torch.where(moved.to(values.dtype).isfinite(), moved, tensor)

    def _native_errors(self) -> Results:
        """t: the error of half-precision steps on the way, the native call's and those of any fused attention."""
        errors = {}
        if names := [name for name in self._refs if self._rounds_inside(name)]:
            measured = self._root_mean_square(self._native_runs(), self._narrow_jump)
            errors = {name: measured[name] for name in names}
        for name, of_weights in self._attention_errors().items():
            errors[name] = np.hypot(errors[name], of_weights) if name in errors else of_weights
        return errors

    def _native_runs(self) -> Iterator[tuple[Results, Results]]:
        """Runs in the call's own dtypes on moved inputs, each with its own wide result."""
        for number in range(1, _RUNS + 1):
            leaves = {
                storage: self._moved(leaf, inward=number % _INWARD_EVERY == 0) if is_inexact(leaf.dtype) else leaf
                for storage, leaf in self._trace.leaves.items()
            }
            narrow = self._attempt(Rerun(self._trace, native, leaves=leaves))
            if narrow and (truth := self._attempt(Rerun(self._trace, self._evidence.precision, leaves=leaves))):
                yield narrow, truth

    def _attention_errors(self) -> Results:
        attending = [name for name, steps in self._steps.items() if any(map(attention.is_attention, steps))]
        names = [name for name in attending if bits(self._refs[name].dtype) == 16]
        if not names:
            return {}
        hook = partial(attention.with_rounded_weights, self._refs[names[0]].dtype, self._generator)
        runs = filter(None, (self._attempt(Rerun(self._trace, working, hook)) for _ in range(_RUNS)))
        errors = self._root_mean_square(((run, self.centres) for run in runs), self._narrow_jump)
        return {name: errors[name] for name in names}

    def _rounds_inside(self, name: str) -> bool:
        """Whether the native call rounds to half precision before its last step."""
        dtype, inexact = self._refs[name].dtype, inexact_steps(self._steps[name])
        narrow = [step for step in inexact if any(is_inexact(it.dtype) and is_half(it.dtype) for it in step.results)]
        if not narrow:
            return False
        if any(step.feeds(other) for step in narrow for other in inexact):
            return True
        if any(len(step.results) == 1 and step.results[0].dtype != dtype for step in narrow):
            return True
        return is_half(dtype) and self._differs_from_one_rounding(name)

    def _differs_from_one_rounding(self, name: str) -> bool:
        """The trace cannot see inside a step, but the step's result can give its own roundings away."""
        dtype = dtype_name(self._refs[name].dtype)
        single, own = widen(self._single[name]), self._evidence.natives[name]
        differs = ~same(storing.round_to(single, dtype), own, inexact=True, any_zero=True)
        with np.errstate(all="ignore"):
            one_rounding = FORMATS[dtype].ulp(np.abs(single)) + _CANCELLATION * self.medians[name]
            is_far = np.abs(widen(own) - single) > one_rounding
        return bool(differs.mean() > _SHARE_THAT_REVEALS_ROUNDING or is_far.any())

    def _drifts(self) -> Results:
        """How far each element moves when every mean is summed term by term. Empty if no step takes a mean."""
        if not any(drift.takes_a_mean(step) for steps in self._steps.values() for step in steps):
            return {}
        run = self._attempt(Rerun(self._trace, self._evidence.precision, drift.with_drifted_mean)) or {}
        with np.errstate(all="ignore"):
            distances = {name: np.abs(widen(values) - self.centres[name]) for name, values in run.items()}
        return {name: np.nan_to_num(distance, nan=0.0, posinf=0.0) for name, distance in distances.items()}

    def _root_mean_square(self, pairs: Iterable[tuple[Results, Results]], jump: Callable[[str], float]) -> Results:
        """Of each run's distance from its truth. A relative move above `jump` is a flip, which sides.py sees to."""
        norms = {name: np.zeros(centre.shape) for name, centre in self.centres.items()}
        counts = {name: np.zeros(centre.shape, np.uint8) for name, centre in self.centres.items()}
        with np.errstate(all="ignore"):
            for run, truth in pairs:
                for name, centre in self.centres.items():
                    distance = np.abs(widen(run[name]) - widen(truth[name]))
                    counted = np.isfinite(distance)
                    if any(can_jump(self._trace, step) for step in self._steps[name]):
                        counted &= distance <= jump(name) * (np.abs(centre) + self.medians[name])
                    norms[name] = np.hypot(norms[name], np.where(counted, distance, 0))
                    counts[name] += counted
        return {name: norms[name] / np.sqrt(np.maximum(counts[name], 1), dtype=np.float64) for name in norms}

    def _narrow_jump(self, name: str) -> float:
        return _NARROW_JUMP_EPS * max(torch.finfo(dtype).eps for dtype in self._rounded_dtypes(name))

    def _rounded_dtypes(self, name: str) -> list[torch.dtype]:
        results = (ref.dtype for step in inexact_steps(self._steps[name]) for ref in step.results)
        return [self._refs[name].dtype, *filter(is_inexact, results)]

    def _attempt(self, rerun: Rerun) -> Results | None:
        """None if moved inputs left the op's domain, or changed a shape."""
        try:
            return rerun.arrays(self._refs)
        except RERUN_ERRORS:
            return None


def _median_size(centre: Array) -> float:
    sizes = np.abs(centre[np.isfinite(centre) & (centre != 0)])
    return float(np.median(sizes)) if sizes.size else 0.0
