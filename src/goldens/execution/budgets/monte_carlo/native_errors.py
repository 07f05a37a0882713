"""Estimating the error that comes from rounding to half precision on the way to a result, before the last step.

The main estimate of the ``calibrated`` rule (calibration.py) assumes that a kernel works in float32 and rounds once at
the end. A chain of eager half-precision ops rounds after every op, and some kernels round inside. For such results,
rules/calibrated.py adds 8t to the error budget. Terms and symbols:

- A step is one ATen op in the call's trace. A native run is one in the call's own dtypes. A float32 run has float32 in
  place of half precision. The reference is the result of a float64 run.
- A ``Calibration`` holds the trace, the tensors to judge (by names such as "output"), their references, and a source of
  random errors. Its ``roundings`` are, for each tensor, the steps and casts whose rounding errors are in it.
- t: the native error, which is the root mean square (RMS) error that those roundings cause in each element.
- s: the RMS error that float32 rounding causes, from calibration.py. The budget allows k·s, with k = 16
  (SAFETY_FACTOR).
- u: the unit roundoff of float32. An ulp is a unit in the last place.
- eps: a machine epsilon. It is that of the least precise dtype on the way to a tensor, unless another one is named.
- A flip is a jump in a result that happens when a small error crosses a discontinuity. It is not counted as an error.
"""

from functools import partial
from typing import Any

import numpy as np
import torch

from goldens.arrays.content import Array
from goldens.compare.rules.calibrated import SAFETY_FACTOR
from goldens.compare.rules.formats import FORMATS, as_double, chunks
from goldens.execution.base.tensors import dtype_name, from_array, is_inexact, to_array
from goldens.execution.budgets.monte_carlo import half_steps, weight_products
from goldens.execution.budgets.monte_carlo.calibration import RUNS, Calibration, Results, gives_half_precision
from goldens.execution.budgets.monte_carlo.distances import RmsDistance
from goldens.execution.budgets.monte_carlo.flip_errors import flip_errors
from goldens.execution.budgets.monte_carlo.kinks import Kinks
from goldens.execution.budgets.monte_carlo.noise import Noise, relative, slabs
from goldens.execution.budgets.monte_carlo.ulps import allowed_ulps
from goldens.execution.tracing import aten
from goldens.execution.tracing.rerun import (
    Arguments,
    Hook,
    Precision,
    Rerun,
    at_least_float32,
    native_dtype,
    run_step,
    with_changed_inputs,
)
from goldens.execution.tracing.trace import Ref, Step, Trace, float_bits, is_half, upstream_of

_TOWARD_ZERO_EVERY = 4  # one run in this many moves inputs only toward zero, which usually stays in an op's domain
_MOVE_EPS = 2  # an input moves by about this many eps of its own dtype, so that each run rounds different values
_FLIP_EPS = 16  # a distance above this many eps of (|reference| + its median) is a flip. Tuned.
_CANCELLED_EPS = 1 / 8  # so that 8t is one eps of the terms that cancel
# If a kernel rounds only once, far fewer than this share of its elements differ from the rounded float32 result. Tuned.
_SHARE_THAT_REVEALS_ROUNDING = 0.05


def native_errors(calibration: Calibration, rounding_errors: dict[str, Array]) -> dict[str, Array]:
    """Return t, rounded up for storing, for each tensor of ``calibration`` that has such an error.

    ``rounding_errors`` holds s for each tensor. The parts of t add in quadrature. They are the roundings that the
    CPU's own call makes, those that only other correct kernels make (half_steps.py), and the flips that quantisers and
    routers pass on (flip_errors.py).
    """
    errors = _errors_of_native_runs(calibration, _names_with_early_rounding(calibration, rounding_errors))
    for name in errors:
        _allow_inexact_cancelling(calibration, name, errors[name], from_array(rounding_errors[name]))
    modelled = _errors_of_rounded_operands(calibration)
    for name in [name for name in modelled if name in errors and not is_half(calibration.refs[name].dtype)]:
        # For a wider tensor, half_steps.py models the CPU's own roundings too. They must not count twice.
        errors[name] = errors[name].maximum(modelled.pop(name))
    for part in (modelled, *flip_errors(calibration)):
        for name, error in part.items():
            errors[name] = errors[name].hypot_(error) if name in errors else error
    return {name: calibration.to_stored(name, errors.pop(name)) for name in list(errors)}


def _allow_inexact_cancelling(
    calibration: Calibration, name: str, error: torch.Tensor, rounding_error: torch.Tensor
) -> None:
    """Increase t in ``error``, in place, where the terms of the tensor ``name`` cancel exactly on this CPU.

    Two terms that this CPU rounds in the same way cancel in every run, so the runs show no error. Another kernel may
    leave an ulp of those terms. Such an element is recognised by a |reference| below s (``rounding_error``), and a t
    below k·s. The terms' size is about s/u, so t becomes eps/8 times that. A tensor with fewer than two roundings has
    no earlier rounded terms to cancel, and is left alone.
    """
    if len(calibration.roundings[name]) < 2:
        return
    scale = _CANCELLED_EPS * _coarsest_eps(calibration, name) / calibration.unit(name)
    for slab in slabs(error.shape):
        float32_error = rounding_error[slab].to(error.dtype)
        cancels = (calibration.references[name][slab].abs() < float32_error) & (
            error[slab] < SAFETY_FACTOR * float32_error
        )
        error[slab] = torch.where(cancels, float32_error * scale, error[slab])


def _coarsest_eps(calibration: Calibration, name: str) -> float:
    """Return the largest machine epsilon of any dtype that values are rounded to on the way to the tensor ``name``."""
    return max(torch.finfo(dtype).eps for dtype in calibration.rounded_dtypes(name))


def _new_distances(calibration: Calibration, names: list[str], min_eps: float = 0.0) -> dict[str, RmsDistance]:
    """Return an empty accumulator of RMS distances, which leaves out flips, for each of the tensors ``names``.

    ``min_eps`` is the eps of any rounding that the runs add, and that the trace does not have.
    """
    thresholds = {
        name: calibration.flip_threshold(name, _FLIP_EPS * max(_coarsest_eps(calibration, name), min_eps))
        for name in names
    }
    return {name: RmsDistance(calibration.references[name], thresholds[name]) for name in names}


def _errors_of_native_runs(calibration: Calibration, names: list[str]) -> dict[str, torch.Tensor]:
    """Return the RMS error of the tensors ``names``, over the CPU's own call and 16 native runs on perturbed inputs.

    The CPU's own call is compared with the reference. Each other run is compared with a float32 run on the same inputs.
    """
    if not names:
        return {}
    distances = _new_distances(calibration, names)
    product_noise = Noise(calibration.context.seed + RUNS + 1)  # the runs have the seeds before it
    products = weight_products.PairedProducts(calibration.products, product_noise, _MOVE_EPS)
    for name in names:
        distances[name].add(from_array(calibration.context.native_results[name]), calibration.references[name])
    kinks = _kinks_behind(calibration, names)
    averages = _products_with_softmax(calibration.trace) - calibration.products.keys()
    for run_number in range(1, RUNS + 1):
        calibration.noise.is_toward_zero = run_number % _TOWARD_ZERO_EVERY == 0
        _add_native_run(calibration, distances, calibration.context.seed + run_number, products, kinks, averages)
    calibration.noise.is_toward_zero = False
    return {name: distance.root_mean_square() for name, distance in distances.items()}


def _kinks_behind(calibration: Calibration, names: list[str]) -> Kinks:
    """Return the kinks on the way to the tensors ``names``. If there are any, make their reference run in float32."""
    kinks = Kinks(calibration.trace, calibration.trace.steps_behind(calibration.refs[name] for name in names))
    if kinks.arguments:
        hook = partial(kinks.run_reference, partial(weight_products.run_if_changed, calibration.products, ()))
        calibration.try_run(Rerun(calibration.trace, at_least_float32, hook, unconverted=calibration.weights), names)
    return kinks


def _add_native_run(
    calibration: Calibration,
    distances: dict[str, RmsDistance],
    seed: int,
    products: weight_products.PairedProducts,
    kinks: Kinks,
    averages: set[Step],
) -> None:
    """Perturb the call's inputs and constants, and add the distance of a native run from a float32 run on them.

    Each floating-point or complex value gets a random relative error of about twice the eps of its own dtype. The
    caller sets the direction, in ``calibration.noise``. A float8 value stays, because it is exact by design. A large
    weight stays too, because ``products`` moves the results that it is a factor of.

    A float32 input moves too little to change how it rounds to half precision, as it does under autocast. So the input
    of each such cast is perturbed as well, by errors that follow from ``seed``. So is the result of each product in
    ``averages``. Both runs get the same errors, so they differ only by the roundings to half precision, which
    ``kinks`` passes on. Nothing is added to ``distances`` if either run fails.
    """
    trace, names = calibration.trace, list(distances)

    def perturbed(values: torch.Tensor) -> torch.Tensor:
        return calibration.noise.perturbed(values, [relative(values)], _MOVE_EPS * torch.finfo(values.dtype).eps)

    initial_values = trace.initial_values | {
        storage: perturbed(values)
        for storage, values in trace.initial_values.items()
        if is_inexact(values.dtype) and float_bits(values.dtype) > 8 and storage not in calibration.weights
    }
    casts = _casts_of_wide_values(trace)

    def run(precision: Precision, hook: Hook) -> Results | None:
        noise = Noise(seed)
        noise.is_toward_zero = calibration.noise.is_toward_zero
        moving_casts = partial(
            _run_with_moved_cast, casts, noise, partial(_run_with_moved_result, averages, noise, hook)
        )
        return calibration.try_run(Rerun(trace, precision, moving_casts, initial_values, calibration.weights), names)

    float32_run = run(at_least_float32, partial(kinks.run_baseline, products.run_in_float32))
    if float32_run and (native_run := run(native_dtype, partial(kinks.run_with_errors, products.run_natively))):
        for name in names:
            distances[name].add(native_run[name], float32_run[name])


def _casts_of_wide_values(trace: Trace) -> set[Step]:
    """Return the casts to half precision whose input depends on nothing in half precision."""
    after_half = sum(1 << step.index for step in trace.steps if any(map(_is_half_precision, step.inputs)))
    return {
        step
        for step in trace.steps
        if step.narrows and gives_half_precision(step) and not _is_half_precision(step.inputs[-1])
        if not step.upstream & after_half
    }


def _run_with_moved_cast(casts: set[Step], noise: Noise, run: Hook, step: Step, args: Arguments) -> Any:
    """Call ``run`` on ``step``. If it is one of ``casts``, first move its input by about two eps of its result."""
    if step not in casts:
        return run(step, args)
    source = "src" if step.name == "copy" else "self"
    scale = _MOVE_EPS * torch.finfo(step.results[0].dtype).eps

    def moved(values: torch.Tensor) -> torch.Tensor:
        return noise.perturbed(values, [relative(values)], scale)

    return run(step, with_changed_inputs(step, args, moved, lambda name, ref: name == source))


def _products_with_softmax(trace: Trace) -> set[Step]:
    """Return the half-precision matrix products that have the weights of a softmax as a factor, and feed a rounding.

    If the softmax is sharp, the result is nearly one row of the other factor, which needs no rounding. So every run
    would round it in the same way, while a kernel with slightly other weights may round it to the next value.
    """
    feeding_a_rounding = upstream_of(step for step in trace.steps if step.rounds)
    products = [step for step in trace.steps if step.name in aten.PRODUCTS]
    return {
        step
        for step in products
        if gives_half_precision(step) and step.is_in(feeding_a_rounding) and not step.written
        for behind_products in [upstream_of(other for other in products if other.feeds(step))]
        if any(
            earlier.name in aten.SOFTMAXES and not earlier.is_in(behind_products)
            for earlier in trace.steps_in_mask(step.upstream)
        )
    }


def _run_with_moved_result(products: set[Step], noise: Noise, run: Hook, step: Step, args: Arguments) -> Any:
    """Call ``run`` on ``step``. Compute one of ``products`` in float32, move it by about two eps, and then round it."""
    if step not in products:
        return run(step, args)
    result = run_step(step, with_changed_inputs(step, args, torch.Tensor.float))
    moved = noise.perturbed(result, [relative(result)], _MOVE_EPS * torch.finfo(step.results[0].dtype).eps)
    return moved.to(args["self"].dtype)


def _errors_of_rounded_operands(calibration: Calibration) -> dict[str, torch.Tensor]:
    """Return the RMS error from the roundings that half_steps.py finds, for each tensor that has any.

    Those are roundings that a correct kernel may make, such as that of a matrix product's computed operand. They are
    added as random errors to 16 float32 runs, which are compared with the reference. All the tensors share those runs.
    """
    by_tensor = {name: half_steps.possible_roundings(calibration.trace, ref) for name, ref in calibration.refs.items()}
    names = [name for name, roundings in by_tensor.items() if roundings]
    if not names:
        return {}
    roundings = {step: rounding for name in names for step, rounding in by_tensor[name].items()}
    run_changed = partial(weight_products.run_if_changed, calibration.products, roundings.keys())
    hook = partial(half_steps.run_with_roundings, roundings, calibration.noise, run_changed)
    hook = partial(_kinks_behind(calibration, names).run_with_errors, hook)
    distances = _new_distances(calibration, names, max(torch.finfo(dtype).eps for dtype, _ in roundings.values()))
    for _ in range(RUNS):
        rerun = Rerun(calibration.trace, at_least_float32, hook, unconverted=calibration.weights)
        for name, result in (calibration.try_run(rerun, names) or {}).items():
            distances[name].add(result, calibration.references[name])
    return {name: distance.root_mean_square() for name, distance in distances.items()}


def _names_with_early_rounding(calibration: Calibration, rounding_errors: dict[str, Array]) -> list[str]:
    """Return the names of the tensors for which the CPU's own call rounds to half precision before its last rounding.

    The trace shows this in three ways. A step's half-precision result feeds another rounding step or cast. Or it is the
    step's only result, and the tensor has another dtype. Or a step computes in half precision and writes to a wider
    ``out=``.

    Otherwise a half-precision step may still round inside. For a half-precision tensor, a comparison with a float32 run
    shows that. ``rounding_errors`` holds s for each tensor.
    """
    names = []
    float32: Results = {}
    for name, ref in calibration.refs.items():
        roundings = calibration.roundings[name]
        half_precision_steps = list(filter(gives_half_precision, roundings))
        is_widened = any(len(step.results) == 1 and step.results[0].dtype != ref.dtype for step in half_precision_steps)
        # After a floor, the native and float32 runs differ by flips, which say nothing about later roundings.
        has_floor = any(map(_floors, calibration.context.steps_behind(name)))
        if calibration.rounds_after_half_precision(name) or is_widened or any(map(_widens_into_out, roundings)):
            names.append(name)
        elif half_precision_steps and is_half(ref.dtype) and not has_floor:
            float32 = float32 or calibration.float32_results()
            if _differs_from_one_rounding(calibration, name, to_array(float32[name]), rounding_errors[name]):
                names.append(name)
    return names


def _is_half_precision(ref: Ref) -> bool:
    return is_inexact(ref.dtype) and is_half(ref.dtype)


def _widens_into_out(step: Step) -> bool:
    """Return whether ``step`` has an ``out=``, and has half precision in all its inexact inputs but in no result.

    PyTorch computes in the inputs' dtype, and only then casts to the dtype of ``out``. An inexact input is a
    floating-point or complex one, and there must be at least one.
    """
    input_dtypes = [ref.dtype for ref in step.inputs if is_inexact(ref.dtype)]
    return (
        bool(step.destinations and input_dtypes) and all(map(is_half, input_dtypes)) and not gives_half_precision(step)
    )


def _floors(step: Step) -> bool:
    """Return whether ``step`` gives whole numbers in half precision, as ``floor`` does."""
    return step.gives_whole_numbers and gives_half_precision(step)


def _differs_from_one_rounding(calibration: Calibration, name: str, float32: Array, rounding_error: Array) -> bool:
    """Return whether the CPU's result for ``name`` is further from the ``float32`` result than one rounding explains.

    A trace cannot see inside a step, but the step's result can reveal that it rounds inside. Each element's distance,
    less k·s (s is ``rounding_error``), is measured in ulps. Let h be the ulps that the rule allows anyway. The answer
    is yes if some element is off by more than both min(h, 1) and h − 1 ulps. If h is at most 1, it is also yes if over
    5% of the elements are off by more than half an ulp.
    """
    number_format = FORMATS[dtype_name(calibration.refs[name].dtype)]
    cpu_result, float32, rounding_error = (
        array.reshape(-1) for array in (calibration.context.native_results[name], float32, rounding_error)
    )
    # An h above 1 already allows for a few roundings inside a function. Then t is needed only if the CPU comes near h.
    allowed = allowed_ulps(calibration.roundings[name], calibration.refs[name])
    misrounded = 0
    with np.errstate(all="ignore"):
        for part in chunks(cpu_result.size):
            wanted = as_double(float32[part])
            beyond_float32 = np.abs(as_double(cpu_result[part]) - wanted) - SAFETY_FACTOR * as_double(
                rounding_error[part]
            )
            ulps = np.nan_to_num(beyond_float32 / number_format.ulp(np.abs(wanted)), nan=0.0, posinf=0.0)
            if (ulps > max(min(allowed, 1), allowed - 1)).any():
                return True
            misrounded += int((ulps > 1 / 2).sum())
    return allowed <= 1 and misrounded > _SHARE_THAT_REVEALS_ROUNDING * cpu_result.size
