"""Facts for the `calibrated` rule: how far rounding moves each element of any floating-point function."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from goldens.arrays.content import Array
from goldens.compare.rules.base import FORMATS, widen
from goldens.compare.rules.budget import spread_factor
from goldens.compare.rules.exact import same
from goldens.execution.facts import aten, attention, drift, storing
from goldens.execution.facts.rerun import Arguments, Precision, Rerun, native, run_step, with_changed_inputs, working
from goldens.execution.facts.trace import Ref, Step, Trace, bits, flat, inexact_steps
from goldens.execution.tensors import dtype_name, is_inexact

_RUNS = 16
_NEAREST = 1
_SHARE_THAT_REVEALS_ROUNDING = 0.05
RERUN_ERRORS = (RuntimeError, ValueError, TypeError, IndexError, ArithmeticError, AssertionError)


@dataclass
class Calibrated:
    centre: Array
    params: dict[str, Any]
    facts: dict[str, Array] = field(default_factory=dict)


class Calibration:
    """Calibrates several tensors of one call from the same runs."""

    def __init__(
        self, trace: Trace, refs: Mapping[str, Ref], natives: Mapping[str, Array], seed: int, precision: Precision
    ) -> None:
        self._trace, self._refs, self._natives, self._precision = trace, refs, natives, precision
        self._generator = torch.Generator().manual_seed(seed)
        self._steps = {name: trace.behind([ref]) for name, ref in refs.items()}
        self._mean_to_variance = 0.0
        self._terms: dict[Step, int] = {}
        self._centres = {name: widen(it) for name, it in Rerun(trace, precision, self._watch).arrays(refs).items()}
        self._medians = {name: _median_size(centre) for name, centre in self._centres.items()}

    def results(self) -> dict[str, Calibrated]:
        plain = self._attempt(Rerun(self._trace, working)) or dict(self._natives)
        pairs = ((run, self._centres) for run in (plain, *self._perturbed_runs()))
        spreads = self._root_mean_square(pairs, jump=lambda name: math.sqrt(self._unit(name)))
        rounding = [name for name in self._refs if self._rounds_inside(name, plain[name])]
        roundings = self._root_mean_square(self._narrow_runs(), self._narrow_jump) if rounding else {}
        for name, extra in self._attention_roundings().items():
            roundings[name] = np.hypot(roundings[name], extra) if name in rounding else extra
            rounding.append(name)
        takes_means = any(drift.takes_a_mean(step) for steps in self._steps.values() for step in steps)
        drifted = takes_means and self._attempt(Rerun(self._trace, self._precision, drift.with_drifted_mean))
        results = {}
        for name, ref in self._refs.items():
            dtype, centre, params = dtype_name(ref.dtype), self._centres[name], self._params(name, name in rounding)
            sizes = {"spread": spreads[name], **({"rounding": roundings[name]} if name in rounding else {})}
            facts = {}
            with np.errstate(all="ignore"):
                if drifted:
                    moved = np.nan_to_num(np.abs(widen(drifted[name]) - centre), nan=0.0, posinf=0.0)
                    sizes["spread"] = np.maximum(sizes["spread"], moved / spread_factor(params["terms"]))
                if (unbiased := self._without_bias(name)) is not None:
                    if bits(ref.dtype) < 32:
                        facts["addend"] = storing.round_to(np.nan_to_num(centre - unbiased, posinf=0, neginf=0), dtype)
                    if not (facts and params["product"]):  # a normalisation may round at its weight as well
                        sizes["partial"] = np.abs(unbiased)
            facts |= {fact: storing.rounded_up(values, dtype) for fact, values in sizes.items()}
            results[name] = Calibrated(centre, params | {"rounds_product": "partial" in facts}, facts)
        return results

    def _params(self, name: str, rounds_inside: bool) -> dict[str, Any]:
        ref, inexact = self._refs[name], inexact_steps(self._steps[name])
        multiplying = [step for step in inexact if step.name in aten.USES_MATRIX_UNIT]
        operands = [it.dtype for step in multiplying for it in step.inputs if is_inexact(it.dtype)]
        relative = all(step.name in aten.RELATIVELY_ACCURATE or step.narrows for step in inexact)
        terms = max((self._terms.get(step, 1) for step in inexact), default=1)
        return {
            "unit": self._unit(name),
            "terms": terms,
            "floor": 0.0 if relative else float(f"{self._medians[name]:.3g}"),
            "rounds_inside": rounds_inside,
            "rounds_once": terms > 1 and len(inexact) == 1 and bits(ref.dtype) < 32 and not rounds_inside,
            "rounds_alone": rounds_inside and terms == 1 and all(it.results[0].shape == ref.shape for it in inexact),
            "product": bool(multiplying),
            "single_product": 32 in map(bits, operands),
            "mean_to_variance": float(f"{self._mean_to_variance:.3g}"),
        }

    def _attempt(self, rerun: Rerun) -> dict[str, Array] | None:
        """None if moved inputs left the op's domain, or changed a shape."""
        try:
            return rerun.arrays(self._refs)
        except RERUN_ERRORS:
            return None

    def _moved(self, tensor: torch.Tensor, inward: bool = False) -> torch.Tensor:
        """Each element moved by up to about one ulp. Zeros, infinities and NaNs stay."""
        if tensor.is_complex():
            parts = self._moved(torch.view_as_real(tensor.resolve_conj()), inward)
            return torch.view_as_complex(parts.contiguous())
        values = tensor.to(working(tensor.dtype))
        noise = torch.rand(values.shape, generator=self._generator, dtype=values.dtype)
        noise = noise.neg_() if inward else noise.mul_(2).sub_(1)
        moved = torch.addcmul(values, values, noise, value=torch.finfo(tensor.dtype).eps).to(tensor.dtype)
        return torch.where(moved.to(values.dtype).isfinite(), moved, tensor)

    def _perturbed_runs(self) -> Iterator[dict[str, Array]]:
        """Only ops that round have their inputs moved, so that an exact comparison keeps its answer."""

        def perturbing(inward: bool, step: Step, args: Arguments) -> Any:
            moved = with_changed_inputs(step, args, partial(self._moved, inward=inward)) if step.rounds else args
            if step.name.startswith("grid_sampler") and step.arg("interpolation_mode") != _NEAREST:
                moved["grid"] = self._moved(args["grid"] + 1) - 1  # a kernel adds 1 to a coordinate, and rounds
            return run_step(step, moved)

        for _ in range(_RUNS):
            attempts = (self._attempt(Rerun(self._trace, working, partial(perturbing, it))) for it in (False, True))
            if run := next(filter(None, attempts), None):
                yield run

    def _narrow_runs(self) -> Iterator[tuple[Mapping[str, Array], Mapping[str, Array]]]:
        """Native runs on moved inputs, each with its own wide result."""
        for run in range(_RUNS):
            leaves = {
                number: self._moved(leaf, inward=run % 4 == 3) if is_inexact(leaf.dtype) else leaf
                for number, leaf in self._trace.leaves.items()
            }
            narrow = self._attempt(Rerun(self._trace, native, leaves=leaves))
            if narrow and (truth := self._attempt(Rerun(self._trace, self._precision, leaves=leaves))):
                yield narrow, truth

    def _attention_roundings(self) -> dict[str, Array]:
        attending = [name for name, steps in self._steps.items() if any(map(attention.is_attention, steps))]
        names = [name for name in attending if bits(self._refs[name].dtype) == 16]
        if not names:
            return {}
        hook = partial(attention.with_rounded_weights, self._refs[names[0]].dtype, self._generator)
        runs = filter(None, (self._attempt(Rerun(self._trace, working, hook)) for _ in range(_RUNS)))
        errors = self._root_mean_square(((run, self._centres) for run in runs), self._narrow_jump)
        return {name: errors[name] for name in names}

    def _root_mean_square(self, pairs: Any, jump: Any) -> dict[str, Array]:
        """Of each run's distance from its truth. Jumps across a discontinuity are left to `flips`."""
        norms = {name: np.zeros(centre.shape) for name, centre in self._centres.items()}
        counts = {name: np.zeros(centre.shape, np.uint8) for name, centre in self._centres.items()}
        with np.errstate(all="ignore"):
            for run, truth in pairs:
                for name, centre in self._centres.items():
                    distance = np.abs(widen(run[name]) - widen(truth[name]))
                    usable = np.isfinite(distance)
                    if any(can_jump(self._trace, step) for step in self._steps[name]):
                        usable &= distance <= jump(name) * (np.abs(centre) + self._medians[name])
                    norms[name] = np.hypot(norms[name], np.where(usable, distance, 0))
                    counts[name] += usable
        return {name: norms[name] / np.sqrt(np.maximum(counts[name], 1), dtype=np.float64) for name in norms}

    def _rounded_dtypes(self, name: str) -> list[torch.dtype]:
        results = (ref.dtype for step in inexact_steps(self._steps[name]) for ref in step.results)
        return [self._refs[name].dtype, *filter(is_inexact, results)]

    def _unit(self, name: str) -> float:
        return 2.0**-53 if min(map(bits, self._rounded_dtypes(name))) == 64 else 2.0**-24

    def _narrow_jump(self, name: str) -> float:
        return 16 * max(torch.finfo(dtype).eps for dtype in self._rounded_dtypes(name))

    def _rounds_inside(self, name: str, plain: Array) -> bool:
        """Whether the native call rounds to a narrow dtype before its last step."""
        ref, inexact = self._refs[name], inexact_steps(self._steps[name])
        narrow = [step for step in inexact if any(is_inexact(it.dtype) and bits(it.dtype) < 32 for it in step.results)]
        if not narrow:
            return False
        feeds_another = any(other.upstream >> step.index & 1 for step in narrow for other in inexact)
        if feeds_another or any(step.results[0].dtype != ref.dtype and len(step.results) == 1 for step in narrow):
            return True
        rounded = storing.round_to(widen(plain), dtype_name(ref.dtype))
        differ = ~same(rounded, self._natives[name], inexact=True, any_zero=True)
        with np.errstate(all="ignore"):
            error, size = np.abs(widen(self._natives[name]) - widen(plain)), np.abs(widen(plain))
            # Rounding once is never a whole ulp off, though cancellation in float32 can be.
            far = error > FORMATS[dtype_name(ref.dtype)].ulp(size) + 2.0**-16 * self._medians[name]
        return bits(ref.dtype) < 32 and bool(differ.mean() > _SHARE_THAT_REVEALS_ROUNDING or far.any())

    def _without_bias(self, name: str) -> Array | None:
        """A right kernel may round this to the output's dtype before it adds the bias."""
        last = next((step for step in reversed(self._steps[name]) if step.rounds), None)
        if last is None or not isinstance(last.args.get("bias"), Ref):
            return None
        casts = [step for step in self._steps[name] if step.index > last.index and step.name in aten.CASTS]
        if (casts or [last])[-1].results[0].storage != self._refs[name].storage:
            return None

        def unbiased(step: Step, args: Arguments) -> Any:
            return run_step(step, args | {"bias": torch.zeros_like(args["bias"])} if step is last else args)

        run = self._attempt(Rerun(self._trace, self._precision, unbiased))
        return run and widen(run[name])  # type: ignore[return-value]

    def _watch(self, step: Step, args: Arguments) -> Any:
        if step.rounds and (length := reduction_length(step)) > 1:
            # Errors on equal terms grow with their number, not with its root.
            alike = length * drift.repetition(args, length) / 20 if length > 400 else 0
            self._terms[step] = max(length, round(alike**2))
        return self._watch_variance(step, args)

    def _watch_variance(self, step: Step, args: Arguments) -> Any:
        """E[x²] over the variance is what a one-pass variance loses."""
        result = run_step(step, args)
        if step.name in aten.NORMALISATIONS:
            ratio = (result[1] * result[2]) ** 2
        elif step.name in aten.VARIANCES and args["self"].numel():
            variance, mean = torch.var_mean(args["self"], step.arg("dim") or None, correction=0)
            ratio = mean.abs() ** 2 / variance
        else:
            return result
        if ratio.numel():
            self._mean_to_variance = max(self._mean_to_variance, 1 + float(ratio.nan_to_num(0, 1e30).max()))
        return result


def can_jump(trace: Trace, step: Step) -> bool:
    """Whether rounding, its own or an earlier step's, can change which side of a discontinuity a step lands on."""
    own = step.rounds and step.name in aten.SELF_ROUNDING
    return step.is_discontinuous and (own or any(it.rounds or it.narrows for it in trace.in_mask(step.upstream)))


def _median_size(centre: Array) -> float:
    sizes = np.abs(centre[np.isfinite(centre) & (centre != 0)])
    return float(np.median(sizes)) if sizes.size else 0.0


def reduction_length(step: Step) -> int:
    """About how many terms go into one output element."""
    if step.pointwise or step.narrows or not step.inputs or not step.results:
        return 1
    largest = max(step.inputs, key=lambda ref: math.prod(ref.shape))
    if "convolution" in step.name and isinstance(weight := step.args.get("weight"), Ref):
        positions = math.prod(step.inputs[0].shape) // max(step.inputs[0].shape[1], 1) if "backward" in step.name else 1
        return max(
            math.prod(weight.shape)
            // max(min(weight.shape[:2]) if step.arg("transposed") or "backward" in step.name else weight.shape[0], 1),
            positions,
        )
    if step.name in aten.PRODUCTS:
        return max(step.inputs[-2].shape[-1], 1)
    smallest = min((size for ref in step.results if (size := math.prod(ref.shape))), default=1)
    axes = [axis for axis in flat(step.arg("dim")) if isinstance(axis, int)]
    if axes and largest.shape and all(-len(largest.shape) <= axis < len(largest.shape) for axis in axes):
        along = math.prod(largest.shape[axis] for axis in axes)
    else:
        along = 1 if step.name in aten.NORMALISATIONS else max(largest.shape, default=1)
    return max(along, math.prod(largest.shape) // smallest, 1)
