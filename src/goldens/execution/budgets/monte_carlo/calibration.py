"""Estimating, by Monte Carlo arithmetic, how far float32 rounding moves each element of a call's results.

Monte Carlo arithmetic runs a computation several times with random errors in place of its rounding errors, and takes
the scatter of the results as the error (D. S. Parker, "Monte Carlo Arithmetic: Exploiting Randomness in Floating-Point
Arithmetic", 1997). The original perturbs each arithmetic operation. Here each step is perturbed, and a step is one
whole ATen op in the call's trace. rules/calibrated.py makes the ``calibrated`` rule's budget from the estimate.
Symbols, as in docs/verdicts.md:

- r: the reference, from a rerun of the trace in float64, or in the widest precision that works.
- u: the unit roundoff, 2⁻²⁴ in float32 and 2⁻⁵³ in float64. The runs with random errors use float32 in place of half
  precision, and keep float64. So for a float64 call, the estimate is of float64 rounding.
- k = 16 (SAFETY_FACTOR): each random error is k times a rounding error, so that the CPU's own rounding does not hide
  it.
- s: the estimate, called the RMS (root mean square) rounding error. Goldens store it as `spread`.

A tensor has a name such as "output". A step is behind a tensor if the tensor's values depend on it.

A flip is a jump in a result that happens when a small error crosses a discontinuity, such as a comparison. It is not a
rounding error, so it is left out here. ambiguity/sides.py allows for flips.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from goldens.arrays.content import Array
from goldens.compare.rules.calibrated import SAFETY_FACTOR
from goldens.compare.rules.formats import DOUBLE_UNIT, SINGLE_UNIT
from goldens.execution.base.tensors import dtype_name, from_array, is_inexact
from goldens.execution.budgets import reference, storage
from goldens.execution.budgets.ambiguity.uncertainty import can_flip
from goldens.execution.budgets.context import DerivationContext
from goldens.execution.budgets.monte_carlo import weight_products
from goldens.execution.budgets.monte_carlo.distances import FlipThreshold, RmsDistance, distance_between
from goldens.execution.budgets.monte_carlo.noise import Noise, slabs
from goldens.execution.budgets.monte_carlo.step_errors import StepErrors, inexact_results
from goldens.execution.budgets.storage import median_magnitude
from goldens.execution.tracing import aten
from goldens.execution.tracing.rerun import RERUN_ERRORS, Arguments, Rerun, at_least_float32, run_step
from goldens.execution.tracing.trace import Ref, Step, float_bits, inexact_steps, is_half, upstream_of

Results = Mapping[str, torch.Tensor]  # the results of one run, by tensor name

RUNS = 16  # the RMS of this many runs is within about a fifth of the true RMS
_RUNS_OF_ONE_FUNCTION = 8  # each element has few errors, so they seldom cancel
_RUNS_BESIDE_HALF_PRECISION = 4  # for a costly call whose half-precision roundings are hundreds of times as large
STORED_BITS = 4  # significant bits of a stored error estimate. Any further bits would be sampling noise.
_ROUGH_RUNS, _ROUGH_MARGIN = 3, 2  # for a rough estimate, which should not be below the real one
# The CPU's own float32 kernel is a correct one. Where its error is above 4u·|r|, another kernel's may be too. So k·s is
# at least 4 times the excess. Tuned.
_NORMAL_ERROR_UNITS, _MARGIN_OVER_CPU = 4, 4
# A float64 result below this times the inputs' size is a true zero plus rounding error. The margin is wide.
_CANCELLED_RATIO = 2.0**-40
_SAMPLED_INPUTS = 1024


class Calibration:
    """The Monte Carlo runs for the result tensors ``names`` of one call.

    Making an instance does the reference run, which raises one of ``RERUN_ERRORS`` if the trace does not run in
    ``context.precision``. All the tensors share the same runs. Every run draws from one random generator, so the order
    of the runs affects the recorded values.

    Attributes:
        refs: Where each tensor is in the trace.
        roundings: For each tensor, the steps and narrowing casts whose rounding errors are in its values.
        errors: For each step that rounds among those ``roundings``, the sizes of its random errors.
        stored_references: For each tensor, its reference and output as the golden stores them.
        references: For each tensor, r as it is stored. That is usually single precision, unless the tensor is double.
        medians: For each tensor, the median of the finite, nonzero |r|, or 0 if there are none.
        weights: The storages of the call's large weights; see weight_products.py.
        products: For each product with such a weight, its left factor and its result in the reference run.
    """

    def __init__(self, context: DerivationContext, names: list[str]) -> None:
        self.context, self.trace = context, context.trace
        self.refs = {name: context.refs[name] for name in names}
        self.roundings = {name: self.trace.roundings_in(ref) for name, ref in self.refs.items()}
        self.noise = Noise(context.seed)
        steps = {step for roundings in self.roundings.values() for step in roundings if step.rounds}
        feeding_a_rounding = upstream_of(steps)
        self.errors = {
            step: StepErrors(self.trace, step, feeds_a_rounding=step.is_in(feeding_a_rounding)) for step in steps
        }
        self._weight_products = weight_products.find_weight_products(self.trace)
        self.weights = {weight.storage for weight in self._weight_products.values()}
        self.products: dict[Step, tuple[torch.Tensor, torch.Tensor]] = {}
        widest = Rerun(self.trace, context.precision, self._run_and_measure).arrays(self.refs)
        self.stored_references = {name: reference.stored_reference(context, name, widest.pop(name)) for name in names}
        self.references = {name: from_array(stored.reference) for name, stored in self.stored_references.items()}
        self.medians = {name: median_magnitude(values) for name, values in self.references.items()}

    def unit(self, name: str) -> float:
        """Return u for the tensor ``name``: float64's if all its rounding is in float64, and otherwise float32's."""
        return DOUBLE_UNIT if min(map(float_bits, self.rounded_dtypes(name))) == 64 else SINGLE_UNIT

    def rounded_dtypes(self, name: str) -> list[torch.dtype]:
        """Return each dtype that values are rounded to on the way to the tensor ``name``, including its own dtype.

        A dtype may be there several times. Float32 is listed for a step that rounds to float32 or less before it casts
        to its ``out=``.
        """
        steps = list(inexact_steps(self.context.steps_behind(name)))
        results = (ref.dtype for step in steps for ref in step.results)
        before_out_cast = (torch.float32 for step in steps if _rounds_before_out_cast(step))
        return [self.refs[name].dtype, *filter(is_inexact, results), *before_out_cast]

    def rounds_after_half_precision(self, name: str) -> bool:
        """Return whether a half-precision result feeds a rounding step or cast on the way to the tensor ``name``."""
        roundings = self.roundings[name]
        feeding_a_rounding = upstream_of(roundings)
        return any(step.is_in(feeding_a_rounding) and gives_half_precision(step) for step in roundings)

    def flip_threshold(self, name: str, factor: float) -> FlipThreshold | None:
        """Return the test that tells a flip from a rounding error in the tensor ``name``, or None if nothing flips.

        A distance above ``factor``·(|r| + the median |r|) is a flip. Callers pass a factor far above a rounding error.
        ``RmsDistance`` leaves such a distance out for that element only, and counts the tensor's median distance in its
        place if that is larger. The result is None if rounding cannot make any step behind the tensor cross a
        discontinuity. It is also None if the tensor cancels to zero: its median is below 2⁻⁴⁰ times the largest median
        magnitude of any input or constant.
        """
        has_discontinuity = any(can_flip(self.trace, step) for step in self.context.steps_behind(name))
        if not has_discontinuity:
            return None
        # Beside a result that cancels to zero, every rounding error would look like a flip.
        input_sizes = (median_magnitude(sample.to(at_least_float32(sample.dtype))) for sample in self._sampled_inputs())
        is_zero = self.medians[name] < _CANCELLED_RATIO * max(input_sizes, default=0.0)
        return None if is_zero else FlipThreshold(factor, self.medians[name])

    def _sampled_inputs(self) -> list[torch.Tensor]:
        """Return about 1,024 elements of each floating-point or complex input or constant of the call."""
        return [
            storage.sample(values, _SAMPLED_INPUTS)
            for values in self.trace.initial_values.values()
            if is_inexact(values.dtype)
        ]

    def try_run(self, rerun: Rerun, names: list[str] | None = None) -> Results | None:
        """Run ``rerun``, and return the tensors ``names`` (by default, all of them).

        Return None if the run fails, as it does when perturbed inputs leave an op's domain or change a shape.
        """
        try:
            return rerun.tensors({name: self.refs[name] for name in names or self.refs})
        except RERUN_ERRORS:
            return None

    def float32_results(self) -> Results:
        """Return the results of a run with no random errors, and with float32 in place of half precision.

        If that run fails, return the results of the ordinary CPU call. Those may be in half precision.

        They are also returned, with no run, if the call has no half precision. The exception is ``context.is_lowered``:
        the case's reference uses float64 only inside, so its trace was changed to float32 and must be rerun.
        """
        is_native = all(at_least_float32(dtype) == dtype for dtype, _ in self.trace.storages.values())
        run = None if is_native and not self.context.is_lowered else self.try_run(Rerun(self.trace, at_least_float32))
        return run or {name: from_array(self.context.native_results[name]) for name in self.refs}

    def to_stored(self, name: str, magnitudes: torch.Tensor) -> Array:
        """Return the error ``magnitudes`` of the tensor ``name`` as a NumPy array for the golden to store.

        They are rounded up to 4 significant bits, and NaN and infinity become 0. The dtype is bfloat16, or float64 for
        a double-precision tensor or for very large values.
        """
        return storage.rounded_up(magnitudes.numpy(), dtype_name(self.refs[name].dtype), STORED_BITS)

    def rounding_errors(self) -> dict[str, Array]:
        """Estimate how far float32 rounding moves each element of each tensor (s).

        The trace is rerun up to 16 times, with random errors of k times a rounding error at each step that rounds. The
        estimate is the root mean square distance from r, divided by k. It is increased where the CPU's own float32
        kernel is further off. The random seed comes from the case hash.

        Returns:
            For each tensor name, an array of that tensor's shape, rounded up to 4 significant bits.
        """
        thresholds = {name: self.flip_threshold(name, SAFETY_FACTOR * math.sqrt(self.unit(name))) for name in self.refs}
        distances = {name: RmsDistance(values, thresholds[name]) for name, values in self.references.items()}
        runs = min(self._runs_needed(), _ROUGH_RUNS if self.context.is_rough else RUNS)
        self.noise.is_constant = runs == 1
        for _ in range(runs):
            self._add_perturbed_run(distances)
        self.noise.is_constant = False
        float32 = self.float32_results()
        return {
            name: self.to_stored(name, self._rounding_error(name, distances.pop(name), float32[name], thresholds[name]))
            for name in self.refs
        }

    def _rounding_error(
        self, name: str, distances: RmsDistance, float32: torch.Tensor, threshold: FlipThreshold | None
    ) -> torch.Tensor:
        """Return s for the tensor ``name``, from the runs' ``distances`` and the CPU's own ``float32`` result.

        s = max(RMS distance, 4·(|float32 − r| − 4u·|r|)) / k. The second term is left out where |float32 − r| is not
        finite, or is a flip by ``threshold``.
        """
        estimate, expected = distances.root_mean_square(), self.references[name]
        if self.context.is_rough:
            estimate *= _ROUGH_MARGIN
        for slab in slabs(estimate.shape):  # block by block, to keep the temporaries small
            cpu_error = distance_between(float32[slab], expected[slab], threshold)
            excess = cpu_error - expected[slab].abs() * (_NORMAL_ERROR_UNITS * self.unit(name))
            estimate[slab] = estimate[slab].fmax(_MARGIN_OVER_CPU * excess) / SAFETY_FACTOR
        return estimate

    def _runs_needed(self) -> int:
        """Return how many perturbed runs to make: 16 in general, and 0 if no step rounds.

        If only one step rounds, 1 run is enough where its inputs get no random errors. Otherwise 8 are enough for an
        elementwise function of one tensor. And 4 are enough for a call with large weights, if each of its results is
        rounded to half precision more than once. The error of those roundings then makes up nearly all of the budget.
        """
        if self.weights and all(
            is_half(ref.dtype) and self.rounds_after_half_precision(name) for name, ref in self.refs.items()
        ):
            return _RUNS_BESIDE_HALF_PRECISION
        if len(self.errors) != 1:
            return RUNS if self.errors else 0
        (errors,) = self.errors.values()
        if not errors.perturbs_inputs and not self.trace.roundings_before(errors.step, errors.step.inputs):
            return 1  # each element has only one error, whose size is known, so one run with no randomness measures it
        return _RUNS_OF_ONE_FUNCTION if errors.step.is_elementwise and len(errors.step.inputs) == 1 else RUNS

    def _add_perturbed_run(self, distances: Mapping[str, RmsDistance]) -> None:
        """Make one run with random errors, and add each tensor's result to its ``distances``.

        If the run fails, try once more with every error pointing toward zero, which usually keeps the inputs in an op's
        domain. If that fails too, add nothing.
        """
        new_rerun = partial(Rerun, self.trace, at_least_float32, self._run_with_errors, unconverted=self.weights)
        run = self.try_run(new_rerun())
        if run is None:
            self.noise.is_toward_zero = True
            run = self.try_run(new_rerun())
            self.noise.is_toward_zero = False
        for name, result in (run or {}).items():
            distances[name].add(result, self.references[name])

    def _run_and_measure(self, step: Step, args: Arguments) -> Any:
        """Run one step of the reference run. A step that rounds is also measured, for the sizes of its errors."""
        result = self.errors[step].measure(args) if step in self.errors else run_step(step, args)
        if step in self._weight_products:
            self.products[step] = weight_products.left_and_result(step, args, result)
        return result

    def _run_with_errors(self, step: Step, args: Arguments) -> Any:
        """Run one step, with random errors added to its inputs and results, and return what it returns.

        Only a step that rounds (one in ``self.errors``) gets errors, so that an exact comparison keeps its answer. The
        entries of ``args`` are replaced by the perturbed inputs.
        """
        weight = self._weight_products.get(step)
        if step not in self.errors:
            return weight_products.run_with_changed_weight(step, args, None) if weight else run_step(step, args)
        errors = self.errors[step]
        for name in args:  # replace one at a time, so that each original can be freed
            if not weight or name != weight_products.WEIGHT:
                args[name] = self._perturbed_argument(errors, name, step.args.get(name), args[name])
        # The result's error size is computed from the inputs, which an in-place op overwrites.
        args_before = args | {name: args[name].clone() for name in step.written if torch.is_tensor(args[name])}
        if weight:
            perturb = partial(self._perturbed_argument, errors, weight_products.WEIGHT, weight)
            returned = weight_products.run_with_changed_weight(step, args, perturb)
        else:
            returned = run_step(step, args)
        for result in inexact_results(step, args, returned):
            if sizes := errors.result_error(args_before, result):
                self.noise.add(result, sizes, _error_scale(result), out=result)
        return returned

    def _perturbed_argument(self, errors: StepErrors, name: str, ref: Any, value: Any) -> Any:
        """Return the argument ``name`` with its random error added.

        ``value`` is the argument in this run, and ``ref`` is the same argument as the trace holds it. Each tensor in a
        list is perturbed. An argument that the step writes is changed in place. Anything that is not a floating-point
        or complex input is returned unchanged, and so is an input that the step's error model gives no error.
        """
        if isinstance(value, list):
            return [self._perturbed_argument(errors, name, *pair) for pair in zip(ref, value)]
        if not isinstance(ref, Ref) or not is_inexact(ref.dtype) or name in errors.step.destinations:
            return value
        if not value.numel() or not (sizes := errors.input_error(name, ref, value)):
            return value
        perturbed = self.noise.perturbed(value, sizes, _error_scale(value))
        return value.copy_(perturbed) if name in errors.step.written else perturbed


def gives_half_precision(step: Step) -> bool:
    """Return whether some result of ``step`` is floating-point and narrower than float32."""
    return any(is_inexact(ref.dtype) and is_half(ref.dtype) for ref in step.results)


def _rounds_before_out_cast(step: Step) -> bool:
    """Return whether ``step`` is an elementwise op with ``out=`` that rounds to float32 or less before it writes.

    Such an op computes in its inputs' dtype, and only then casts to the dtype of ``out``, which may be float64.
    """
    if not step.destinations or not step.rounds or not step.is_elementwise:
        return False
    widths = [float_bits(ref.dtype) for ref in step.inputs if is_inexact(ref.dtype)]
    # Integer inputs are promoted to float32, except by ops such as add and mul, which stay in integers.
    return max(widths) < 64 if widths else step.name not in aten.CORRECTLY_ROUNDED


def _error_scale(tensor: torch.Tensor) -> float:
    """Return k·u for the dtype of ``tensor``. An error size times this is the random error that is added."""
    return SAFETY_FACTOR * torch.finfo(tensor.dtype).eps / 2
