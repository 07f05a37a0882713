"""Try a generated call on the CPU, to learn whether it runs and whether it would make a sound case.

Commands such as ``generate`` and ``shrink`` produce calls that no person has checked. A call is a *sound* case if
PyTorch defines its result, the CPU computes that result correctly, and its golden can tell a wrong result from a
correct one. Each check here raises ``Unrecordable`` with a kind of rejection from model/rejections.py, and the two
public functions return that as a ``DryRunResult``. No golden is stored.
"""

import math
import resource
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
import torch

from goldens.arrays import dtypes
from goldens.arrays.content import Array, fast_digest
from goldens.compare import blindness
from goldens.compare.call import Golden, Observed, judge_tensors, normalize_bool_bytes, owner_of
from goldens.compare.rules import ComparisonOptions
from goldens.compare.sensitivity import max_missed_error
from goldens.errors import GoldensError, Unrecordable, describe_exception
from goldens.execution.base import host_memory, operators
from goldens.execution.base.tensors import contiguous_copy, dtype_name, to_array
from goldens.execution.calling import calls
from goldens.execution.devices.cpu import Cpu
from goldens.execution.record import overflows, overreads, plain_kernels, recorder
from goldens.execution.record.native_run import NativeRun
from goldens.execution.tracing import aten
from goldens.execution.tracing.remembered import remembering_products
from goldens.execution.tracing.trace import Step, Trace
from goldens.model import rejections
from goldens.model.case import Call
from goldens.model.golden import OWN_RESULT_FAILS, Expectation, GoldenMeta
from goldens.model.inputs import Input, InputCache
from goldens.model.tasks import CheckTask, DryRunResult, DryRunTask, PlainRunTask, RecordTask
from goldens.model.values import TensorSpec
from goldens.store.golden_file import dataset_name, read_input

_INPUTS = InputCache(max_bytes=32 << 20)  # a variation leaves most inputs of a call as they were
# The memory allowed for each element of the size limit. A result that is far too large then fails when it is allocated,
# before any time is spent filling it.
_BYTES_PER_ELEMENT = 256
_MIN_ELEMENTS, _MAX_CALL_BYTES = 2**21, 2 << 30  # whatever the size limit is
_MAX_DIGESTED_ELEMENTS = 2**14
_RANDOM_COST, _ORDINARY_RESULTS = 4.0, 4
_MAX_RESULTS = 256  # each result tensor takes milliseconds to record


class _ComputedGolden(Golden):
    """A golden that was just computed, with its arrays in memory under the names that they would have in a file."""

    def __init__(self, meta: GoldenMeta, arrays: Mapping[str, Array]) -> None:
        self.meta, self._arrays = meta, arrays

    def array(self, tensor: Expectation, fact: str | None = None) -> Array:
        return self._arrays[dataset_name(self.meta.tensors.index(tensor), fact)]


def try_call(task: DryRunTask) -> DryRunResult:
    """Run the task's call on the CPU. Return the dtype and shape of each result, or why the call is rejected.

    A call is rejected if it raises unexpectedly, or if it is too large for the task's limit. If the task asks for it,
    or if the call must raise, the golden is also computed and the call must be a sound case. A call whose expected
    values are supplied by its case is accepted without running.

    Raises:
        UnknownOperator: If an op does not exist, which is not a fault of this one call.
    """
    call = task.case.call
    if call.given:
        return DryRunResult()  # the case supplies its expected values, so there is no reference to run
    under_test = recorder.reference_of(call, task.code)
    try:
        inputs = _inputs_of(task)
        with _memory_limit(min(_BYTES_PER_ELEMENT * max(task.max_elements, _MIN_ELEMENTS), _MAX_CALL_BYTES)):
            results, digest = ([], "") if call.raises else _run_once(under_test, call, inputs)
        _check_size((math.prod(shape) for _, shape in results), task.max_elements)
        if len(results) > _MAX_RESULTS:
            raise Unrecordable(rejections.TOO_LARGE, f"it returns {len(results):,} tensors")
        if task.checks_golden and not call.raises:
            # This check comes first, because the others give arbitrary answers for a call that reads past its input.
            overreads.reject_if_overreads(under_test, call, inputs)
        cost = _cost_of(_sound_golden(under_test, task, inputs)) if task.checks_golden or call.raises else 1.0
    except operators.UnknownOperator:
        raise
    except Unrecordable as error:
        return DryRunResult(error.kind, str(error))
    except GoldensError as error:
        return DryRunResult(rejections.RAISES_ON_CPU, str(error))
    except MemoryError:
        return DryRunResult(rejections.TOO_LARGE, "it does not fit the memory")
    return DryRunResult(results=results, digest=digest, cost=cost)


def _sound_golden(
    under_test: calls.OpUnderTest, task: DryRunTask, inputs: Mapping[str, Input], is_rough: bool = True
) -> GoldenMeta:
    """Compute and return the golden of the task's call, and reject the call unless it is a sound case.

    If ``is_rough``, the budgets are estimated from few runs. The real ones, which ``record`` will store, are computed
    only where they could change the answer: if the golden is nearly uninformative, or if a result fails it.
    """
    call = task.case.call
    traces: list[Trace] = []
    check_trace = partial(_check_trace, inputs, task.max_elements, traces)
    golden = _ComputedGolden(*recorder.compute_golden(under_test, call, task.case.hash, inputs, check_trace, is_rough))
    if is_rough and any(map(_is_nearly_uninformative, golden.meta.tensors)):
        return _sound_golden(under_test, task, inputs, is_rough=False)
    try:
        _check_golden(golden.meta)
        _check_gradients_are_finite(golden)
        for trace in traces:
            overflows.reject_if_overflow_matters(golden, trace, inputs)
        if task.plain_results is not None:
            plain_kernels.reject_if_they_disagree(golden, task.plain_results, inputs)
        _check_layout_changes_nothing(under_test, golden, inputs)
    except Unrecordable as error:
        if is_rough and error.kind in (rejections.CPU_FAILS, rejections.KERNELS_DIFFER, rejections.DEPENDS_ON_LAYOUT):
            return _sound_golden(under_test, task, inputs, is_rough=False)
        raise
    _check_bool_bytes_change_nothing(under_test, call, inputs)
    return golden.meta


def _is_nearly_uninformative(tensor: Expectation) -> bool:
    """Return whether the budget of ``tensor`` is informative, but passes half the error that it must catch."""
    if not tensor.sight or not tensor.sight.catches or tensor.sight.is_blind or not dtypes.is_inexact(tensor.dtype):
        return False
    return tensor.sight.catches > max_missed_error(tensor.dtype) / 2


def _cost_of(golden: GoldenMeta) -> float:
    """Return as how many ordinary cases a case counts. It is more if it has many results, or needs many calls."""
    return _RANDOM_COST if golden.random_parameters() else max((len(golden.tensors) - _ORDINARY_RESULTS) / 2, 1.0)


def run_plainly(task: PlainRunTask) -> DryRunResult:
    """Make the task's call with the plain kernels, and return its arrays, or a rejection if the call raises.

    An input gets its ``far_stride`` here, as in a replay.
    """
    call = task.case.call
    under_test = recorder.reference_of(call, task.code)
    placed = calls.place(call.tensors(), _inputs_of(task), Cpu(0), far=True)
    try:
        with plain_kernels.in_use():
            leaves = calls.invoke(under_test, call, placed)
    except Exception as error:
        return DryRunResult(rejections.RAISES_ON_CPU, describe_exception(error, 200))
    return DryRunResult(arrays=plain_kernels.as_message(calls.observe(call, placed, leaves)))


def check_can_record(task: CheckTask) -> DryRunResult:
    """Return why ``record`` would refuse the task's case, or an empty result if it would accept the case."""
    try:
        with remembering_products():
            recorder.check_case(task.case.call, _inputs_of(task))
    except Unrecordable as error:
        return DryRunResult(error.kind, str(error))
    return DryRunResult()


def _inputs_of(task: RecordTask) -> dict[str, Input]:
    """Return the values of the buffers behind the task's input tensors, by argument position."""
    call = task.case.call
    return _INPUTS.build(call, call.tensors(), lambda digest: read_input(task.inputs[digest], digest))


@contextmanager
def _memory_limit(extra_bytes: int) -> Iterator[None]:
    """Let the process allocate at most ``extra_bytes`` more memory during a ``with`` block."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    current_limit = sys.maxsize if before[0] == resource.RLIM_INFINITY else before[0]
    host_memory.limit_memory(min(psutil.Process().memory_info().data + extra_bytes, current_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def _run_once(
    under_test: calls.OpUnderTest, call: Call, inputs: Mapping[str, Input]
) -> tuple[list[tuple[str, tuple[int, ...]]], str]:
    """Make the call on the CPU, and reject it if it raises.

    Returns:
        The dtype and shape of each returned tensor, and a digest of those tensors and of the inputs that the call
        wrote, as far as they are small. These are the results before the case's ``compare``, which must not raise on
        them either.
    """
    placed = calls.place(call.tensors(), inputs, Cpu(0))
    generator_state = torch.default_generator.manual_seed(0).get_state()
    try:
        with plain_kernels.checked_attention():
            leaves = calls.invoke(replace(under_test, compare=None), call, placed)
        if under_test.compare:
            calls.invoke(under_test, call, calls.place(call.tensors(), inputs, Cpu(0)))
    except Exception as error:
        # A call that draws before it raises cannot be one that must raise, since a replay would see a side effect.
        kind = rejections.RAISES_ON_CPU if generator_state.equal(torch.get_rng_state()) else "random"
        raise Unrecordable(kind, describe_exception(error, 200)) from None
    tensors = [leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor) and not calls.is_gradient(name)]
    results = [(dtype_name(tensor.dtype), tuple(tensor.shape)) for tensor in tensors]
    digests = [fast_digest(to_array(tensor)) for tensor in tensors if _is_small(tensor)]
    after = {position: fast_digest(to_array(base)) for position, base in placed.bases.items() if _is_small(base)}
    digests += [digest for position, digest in after.items() if digest != inputs[position].digest]
    return results, "".join(digests)


def _is_small(tensor: torch.Tensor) -> bool:
    """Return whether ``tensor`` is dense, and has so few elements that its digest costs next to nothing."""
    return tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() <= _MAX_DIGESTED_ELEMENTS


def _check_size(element_counts: Iterable[int], max_elements: int) -> None:
    """Reject the call if any of its tensors, given by their ``element_counts``, has more than ``max_elements``."""
    if max(element_counts, default=0) > max_elements:
        raise Unrecordable(rejections.TOO_LARGE, f"it makes a tensor of over {max_elements:,} elements")


def _check_trace(inputs: Mapping[str, Input], max_elements: int, accepted: list[Trace], trace: Trace) -> None:
    """Reject a call whose ``trace`` (its list of ATen ops) is too large, uninitialised or undefined.

    Otherwise append the trace to ``accepted``, for later checks. This runs before the costly part of recording.
    """
    _check_size((length for _, length in trace.storages.values()), max_elements)
    for step in trace.steps:
        # Any kernel would pass a random op that draws nothing, as for an empty result or a permutation of one element.
        may_not_draw = any(word in step.name for word in aten.CONDITIONALLY_RANDOM)
        if step.is_tagged_random and not step.draws and not may_not_draw:
            raise Unrecordable(rejections.UNINFORMATIVE, f"{step.name} is a random op, and draws nothing here")
        if step.name in aten.UNINITIALISED and len(trace.steps) == 1:
            raise Unrecordable("uninitialised", f"the result of {step.name} is uninitialised memory")
    needs_finite = any(step.name in aten.NEED_FINITE_INPUTS for step in trace.steps)
    if needs_finite and not all(_is_finite(base_input.values) for base_input in inputs.values()):
        raise Unrecordable(rejections.UNDEFINED, "PyTorch promises nothing of linear algebra on NaN or infinity")
    if any(step.name == "gelu" for step in trace.steps) and any(map(_has_infinity, inputs.values())):
        raise Unrecordable(
            rejections.KERNELS_DIFFER, "oneDNN's gelu of infinity is infinity or NaN, by the kind of CPU"
        )
    if any(_pads_with_non_finite_weights(step, trace) for step in trace.steps):
        raise Unrecordable(rejections.UNDEFINED, "a kernel may skip the padding, or multiply it by NaN or infinity")
    accepted.append(trace)


def _pads_with_non_finite_weights(step: Step, trace: Trace) -> bool:
    """Return whether ``step`` is a convolution that may multiply padding zeros by NaN or infinite weights.

    A transposed convolution always counts as padded, since it may be computed with zeros around and between its inputs.
    """
    if step.name != "convolution" or not (any(step.args["padding"]) or step.args["transposed"]):
        return False
    weights = trace.initial_values.get(step.args["weight"].storage)
    return weights is not None and not bool(weights.isfinite().all())


def _is_finite(values: Array) -> bool:
    return not dtypes.is_inexact(dtypes.name_of(values.dtype)) or bool(np.isfinite(values).all())


def _has_infinity(base_input: Input) -> bool:
    return not _is_finite(base_input.values) and bool(np.isinf(base_input.values).any())


def _check_gradients_are_finite(golden: Golden) -> None:
    """Reject a call with gradients if a result or a gradient is NaN or infinite.

    Where such values spread in a backward pass depends on how its formula is written, as with 0 times infinity.
    """
    for tensor in golden.meta.tensors if golden.meta.call.grad else ():
        if not _is_finite(golden.array(tensor)):
            raise Unrecordable(rejections.UNDEFINED, f"{tensor.name} is not finite, so the gradients are not defined")


def _check_golden(golden: GoldenMeta) -> None:
    """Reject a call whose ``golden`` shows that it is not a sound case.

    That is so if the call writes overlapping memory, if PyTorch leaves some elements undefined, if the golden is
    uninformative (a wrong result would pass), or if the CPU's own result fails the golden.
    """
    _check_writes(golden)
    for tensor in golden.tensors:
        # These stored arrays mark elements that may hold any value, or any of several values written to them.
        if tensor.facts.keys() & {"open", "contested"}:
            raise Unrecordable(rejections.UNDEFINED, f"PyTorch leaves some of {tensor.name} undefined")
        if reason := blindness.recorded_reason(tensor):
            raise Unrecordable(rejections.UNINFORMATIVE, reason)
    for note in golden.notes:
        if note.startswith(OWN_RESULT_FAILS):
            raise Unrecordable(rejections.CPU_FAILS, note)


def _check_writes(golden: GoldenMeta) -> None:
    """Reject a call that writes to a buffer that several inputs share, or to an input whose elements may overlap.

    The result of such a call depends on the order of the kernel's reads and writes.
    """
    specs = golden.call.tensors()
    for state in golden.inputs:
        views = [spec for position, spec in specs.items() if owner_of(position, spec) == state.position]
        if state.written and (len(views) > 1 or _may_overlap_itself(views[0].shape, views[0].strides)):
            raise Unrecordable(rejections.OVERLAPS, f"it writes {state.position}, whose elements share memory")


def _may_overlap_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Return whether two elements of a view may share memory. Some interleaved views count although they do not."""
    reach = 0  # the largest offset that the dimensions with smaller strides reach
    for stride, size in sorted(zip(strides, shape)):
        if size > 1 and stride <= reach:
            return 0 not in shape
        reach += stride * (size - 1)
    return False


def _check_layout_changes_nothing(under_test: calls.OpUnderTest, golden: Golden, inputs: Mapping[str, Input]) -> None:
    """Reject the call if its results on contiguous copies of its inputs do not pass ``golden``.

    The CPU has layout bugs too, and a golden that recorded such a bug would fail every correct kernel. This is a
    metamorphic test (Chen, Cheung and Yiu, "Metamorphic Testing: A New Approach for Generating Next Test Cases", 1998):
    it needs no known answer, only the rule that a change of layout must not change the values.
    """
    call = golden.meta.call
    specs = call.tensors()
    if call.raises or all(spec.is_whole_base for spec in specs.values()):
        return
    placed = calls.place(specs, inputs, Cpu(0))
    placed.tensors = {position: contiguous_copy(tensor) for position, tensor in placed.tensors.items()}
    try:
        tensors = calls.invoke(under_test, call, placed) | placed.tensors
    except Exception as error:
        raise Unrecordable(
            rejections.DEPENDS_ON_LAYOUT, f"on contiguous copies it raises {describe_exception(error, 200)}"
        ) from None
    stored = {id(tensor): _as_stored(tensor, specs[position]) for position, tensor in placed.tensors.items()}
    arrays = {}
    for wanted in golden.meta.tensors:
        found = tensors.get(wanted.name)
        found = stored.get(id(found), found)
        arrays[wanted.name] = to_array(found) if isinstance(found, torch.Tensor) else np.asarray(found)
        if found is None or arrays[wanted.name].shape != wanted.shape:
            raise Unrecordable(rejections.DEPENDS_ON_LAYOUT, f"on contiguous copies it gives no such {wanted.name}")
    for failure in judge_tensors(golden, normalize_bool_bytes(arrays, inputs), ComparisonOptions(), {}).failures:
        raise Unrecordable(rejections.DEPENDS_ON_LAYOUT, f"on contiguous copies, {failure.tensor}: {failure.message}")


def _as_stored(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    """Undo the conjugation and negation that ``spec`` applies lazily, since a golden holds an input's stored values."""
    tensor = tensor.conj() if spec.conj else tensor
    return -tensor if spec.neg else tensor


def _check_bool_bytes_change_nothing(under_test: calls.OpUnderTest, call: Call, inputs: Mapping[str, Input]) -> None:
    """Reject the call if its result changes when each true byte of its bool inputs is replaced by 1.

    A bool's byte may be above 1. If the CPU treats such a byte as more than just true, the call has no defined result.
    """
    normalized = {position: _normalize_bools(base_input.values) for position, base_input in inputs.items()}
    if all(fast_digest(normalized[position]) == base_input.digest for position, base_input in inputs.items()):
        return
    normalized_inputs = {position: Input(values, fast_digest(values)) for position, values in normalized.items()}
    original_results = _normalized_digests(NativeRun(under_test, call, inputs, may_draw=True).observed)
    normalized_results = _normalized_digests(NativeRun(under_test, call, normalized_inputs, may_draw=True).observed)
    if original_results != normalized_results:
        raise Unrecordable(rejections.UNDEFINED, "the CPU's result depends on which byte stands for true")


def _normalize_bools(values: Array) -> Array:
    """Return a bool array with each nonzero byte replaced by 1. Return an array of any other dtype unchanged."""
    return np.asarray(values.view(np.uint8) != 0) if values.dtype == bool else values


def _normalized_digests(observed: Observed) -> dict[str, str]:
    return {name: fast_digest(_normalize_bools(array)) for name, array in observed.arrays.items()}
