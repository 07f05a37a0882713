"""Run one case on a device, eagerly or compiled, and judge it. No reference is computed here.

replayer.py uses this module, and each repro folder has a copy of it, so both give the same verdict. This module handles
the device, the compiler and each single call. call_sequence.py decides which calls to make. These terms are used below:

- An *attempt* is one case in one mode, with its golden, its inputs and the result to fill in.
- A *switch* is a process-wide setting of the device, such as TF32 or HF32.
- To *poison* memory is to fill it with a known byte, so that an output that was never written cannot look correct.
- Dynamo *declines* a call when it cannot trace the call as one whole graph.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

from goldens.arrays.dtypes import ITEM_SIZES, is_inexact
from goldens.compare import raising
from goldens.compare.call import judge_side_effects
from goldens.errors import GoldensError, Unrecordable, UnusableGolden, describe_exception
from goldens.execution.base import environment, host_memory, process_state
from goldens.execution.base.operators import Operator
from goldens.execution.base.profiler import Activity
from goldens.execution.base.tensors import torch_dtype
from goldens.execution.calling import calls, memory_faults, seeding
from goldens.execution.calling.calls import OpUnderTest
from goldens.execution.calling.far_strides import DoesNotFit
from goldens.execution.calling.side_effects import GeneratorWatch
from goldens.execution.devices.base import Device
from goldens.execution.replay import timing
from goldens.execution.replay.attempt import Attempt, CaseEnded, RunAgain
from goldens.execution.replay.call_sequence import CallSequence, RaisedCall, ReturnedCall
from goldens.model.golden import GoldenMeta
from goldens.model.ops import short_name
from goldens.model.tasks import Calling, CallOrder

if TYPE_CHECKING:
    from goldens.execution.base.compiling import Compiled

CPU_FALLBACK_MESSAGE = "the op would fall back to the CPU, so the NPU did not compute it"
_DOWNLOAD_NOTE = "the kernel itself fetched a tensor"
_OPS_RETURNING_HOST_TENSORS = ("_pack_padded_sequence",)
_TRANSFER_OPS = ("to", "_to_copy", "copy", "copy_", "type_as")  # copying to the host is a proper use of these ops


class CaseRunner:
    """Runs attempts on one device, and keeps the state that must last from one case to the next.

    Attributes:
        has_extensions: Set this if ``--import`` has loaded code, since any op may then run user code.
        before_compiling: Called with the case's call order before the compiler is tested. It may raise ``RunAgain``.
        compiler_problem: Why ``torch.compile`` does not work here, "" if it does, or None if it has not been tried.
        is_compiler_tested: Set this if the fork server has tested the compiler, so that the first case need not.
        is_broken: Whether the device must not be used again in this process.
        preparing_seconds: The time spent so far on loading and testing the compiler, which belongs to no case.
    """

    def __init__(
        self,
        device: Device,
        backend: str,
        scratch: str,
        on_preparing: Callable[[bool], None],
        before_call: Callable[[Calling], None],
    ) -> None:
        """Prepare to run cases on ``device``.

        Args:
            device: The device under test.
            backend: The name of the ``torch.compile`` backend for the compiled modes.
            scratch: A temporary folder for the compiler's files.
            on_preparing: Called with False before one-off work that no case's timeout should include, and with True
                after it. A call with True restarts the timeout.
            before_call: Sends the parent process what it must know if the next call kills this process. It also
                restarts the timeout.
        """
        self._device, self._backend, self._scratch = device, backend, scratch
        self._on_preparing, self._before_call = on_preparing, before_call
        process_state.add_settings(device.switches())
        self._default_switches = {name: read() for name, (read, _) in device.switches().items()}
        # The values of the switches that the compiler reads only once in a process. None before the first compiled
        # case.
        self._switches_read_by_compiler: dict[str, str] | None = None
        self._earlier = memory_faults.EarlierResults()
        self._has_resizable_memory = torch.empty(1, device=device.handle).untyped_storage().resizable()
        self._shared_compiled: Compiled | None = (
            None  # the compiled function that the cases of a unit share in dynamic mode
        )
        self._generator_watch: GeneratorWatch | None = None
        self.has_extensions = False
        self.before_compiling: Callable[[CallOrder], None] = lambda order: None
        self.compiler_problem: str | None = None
        self.is_compiler_tested = self.is_broken = False
        self.preparing_seconds = 0.0

    def start_unit(self) -> None:
        """Start a new unit: a group of cases that share one compiled function in dynamic mode."""
        self._shared_compiled = None

    def check(self, under_test: OpUnderTest, attempt: Attempt) -> None:
        """Make and judge the attempt's calls to ``under_test``, and fill in ``attempt.result``.

        An exception from the calls does not propagate, but becomes the result's status and message. If the case must
        run in a new process, ``attempt.rerun_order`` is set.
        """
        result, device = attempt.result, self._device
        # Apply the switches that the user's file set before the case's own switches, so that the case's take
        # precedence.
        switches = {name: value for name, value in under_test.settings.items() if name in device.switches()}
        under_test = replace(
            under_test, settings={name: value for name, value in under_test.settings.items() if name not in switches}
        )
        is_watched = self._may_run_user_code(under_test) and not attempt.golden.meta.random_parameters()
        self._generator_watch = GeneratorWatch(device) if is_watched else None
        try:
            _require_dtypes(attempt)
            with (
                process_state.isolated_settings(switches) if switches else nullcontext(),
                device.configured(attempt.options, attempt.comparison_options.profiles) as result.switches,
            ):
                self._device.confirm_switches(attempt.options, result.switches)
                if result.mode == "eager":
                    self._check_eager(under_test, attempt)
                else:
                    self._check_compiled(under_test, attempt)
        except RunAgain as again:
            attempt.rerun_order, result.status = again.order, "error"
        except DoesNotFit as error:
            result.status, result.unchecked, result.message = "skip", True, f"{error}, or skip the case in policy.toml"
        except (Exception, SystemExit) as error:
            outcome = self._as_outcome(error)
            result.status, result.message, result.time = outcome.status, outcome.message, None
        result.blind &= result.status == "skip"  # a later call may have replaced an uninformative skip with an error
        result.frames = () if result.status == "pass" else result.frames

    def is_untraceable(self, under_test: OpUnderTest, attempt: Attempt) -> bool:
        """Return whether dynamo would compile nothing if ``under_test`` were called with the attempt's arguments."""
        from goldens.execution.base import compiling

        def make_call(function: Operator) -> None:
            placed = calls.place(attempt.specs, attempt.inputs, self._device, far=True)
            calls.invoke(replace(under_test, function=function), attempt.call, placed)

        return compiling.is_untraceable(under_test.function, make_call, attempt.result.mode == "dynamic")

    def _may_run_user_code(self, under_test: OpUnderTest) -> bool:
        """Return whether a call may run user code: the op is the user's, or an extension is loaded."""
        return under_test.is_user_code or self.has_extensions

    def _as_outcome(self, error: BaseException) -> CaseEnded:
        """Return the status and message for ``error``. An unexpected exception may also mark the device as broken."""
        if isinstance(error, CaseEnded):
            return error
        if isinstance(error, GoldensError):
            return CaseEnded(error.status if isinstance(error, UnusableGolden) else "error", str(error))
        self.is_broken |= not self._device.is_usable_after(error)
        return CaseEnded("error", describe_exception(error))

    def _make_sequence(self, attempt: Attempt, **mode_fields: Any) -> CallSequence:
        """Return the call sequence for ``attempt``. ``mode_fields`` are the fields that depend on the mode."""
        return CallSequence(
            attempt,
            as_outcome=self._as_outcome,
            is_fault=lambda error: any(map(self._device.is_fault, raising.exception_chain(error))),
            is_broken=lambda: self.is_broken,
            notify_parent=self._before_call,
            earlier=self._earlier,
            seed_generators=partial(seeding.seed_generators, device=self._device),
            **mode_fields,
        )

    def _check_eager(self, under_test: OpUnderTest, attempt: Attempt) -> None:
        """Make and judge the eager calls, and then time the op if that was asked for."""
        environment.restore_for_eager_calls()
        named = self._use_named_tensors(attempt, calls.HAS_NAMED_TENSORS and not under_test.script_call)
        self._make_sequence(
            attempt,
            make_call=lambda current, number: self._call_once(under_test, current, named),
            judge_exception=lambda raised_call: self._judge_exception(raised_call, attempt),
            min_calls=1,
            may_keep_values=self._may_run_user_code(under_test),
        ).run()
        self._time(under_test, attempt, named)

    def _check_compiled(self, under_test: OpUnderTest, attempt: Attempt) -> None:
        """Compile the op, make and judge the calls, and then time the op if that was asked for.

        At least two calls are judged. The first one autotunes, which runs every candidate kernel. The second one runs
        only the chosen kernel, which is what users get. The case is skipped if a call runs no compiled graph.
        """
        self._use_named_tensors(attempt, supported=False)
        self._require_compiler(attempt)
        from goldens.execution.base import compiling

        compiled = self._get_compiled(under_test, attempt.result.mode == "dynamic")
        # Compilers leave files in the current folder, so run in the scratch folder. Only user code can need the real
        # one.
        folder = {} if under_test.is_user_code else {process_state.CURRENT_FOLDER: self._scratch}
        compiled_op = replace(under_test, function=compiled.function, settings={**folder, **under_test.settings})
        compiled_shapes: set[tuple[tuple[int, ...], ...]] = set()  # a batch with other rows is compiled again

        def call(current: Attempt, number: int) -> ReturnedCall | RaisedCall:
            environment.disable_kernel_substitution()
            runs_before = compiled.graph_runs
            completed = self._call_once(compiled_op, current, is_compiling=current.shapes not in compiled_shapes)
            if isinstance(completed, RaisedCall):
                return completed
            if compiled.graph_runs == runs_before and not attempt.golden.meta.raised:
                # Test the compiler again, because a kernel's file may have turned it off since the last test.
                self.compiler_problem = None
                self._require_compiler(attempt)
                attempt.is_declined = True
                raise CaseEnded("skip", "dynamo found no tensor operation in the call, so nothing was compiled")
            attempt.result.kernels = compiled.kernel_origin
            compiled_shapes.add(current.shapes)
            return completed

        self._make_sequence(
            attempt,
            make_call=call,
            judge_exception=lambda raised_call: self._judge_compiled_exception(raised_call, under_test, attempt),
            min_calls=2,
            may_keep_values=self._may_run_user_code(under_test) or compiling.may_keep_values(self._backend),
            replays_graphs=compiling.replays_graphs(self._backend),
        ).run()
        self._time(compiled_op, attempt)

    def _time(self, under_test: OpUnderTest, attempt: Attempt, named: bool = False) -> None:
        """Time the op, if the attempt asks for timing and has passed.

        One more call is then judged, on the same input tensors that the timed calls used (or new ones if the op writes
        its inputs). This finds a kernel that goes wrong once it is warm. The time is kept only if that call is correct.
        """
        meta, device, result = attempt.golden.meta, self._device, attempt.result
        if not attempt.is_timed or result.status != "pass" or meta.raised:
            return
        changes_inputs = any(state.written for state in meta.inputs) or any(
            tensor.name in attempt.specs for tensor in meta.tensors
        )
        placed = None

        def call(stopwatch: timing.Stopwatch) -> None:
            nonlocal placed
            if placed is None or changes_inputs:
                placed = calls.place(attempt.specs, attempt.inputs, device, attempt.options, named, far=True)
            calls.invoke(under_test, attempt.call, placed, attempt.upstream, stopwatch.run)

        may_burst = not changes_inputs and not attempt.call.grad
        time = timing.measure(call, device.synchronize, lambda: self._on_preparing(True), may_burst)
        completed = self._call_once(under_test, attempt, named, placed=None if changes_inputs else placed)
        if isinstance(completed, RaisedCall):
            raise self._judge_exception(completed, attempt)
        if completed.problem:
            raise CaseEnded("error", completed.problem)
        if (verdict := attempt.judge(completed.observed)).failures:
            attempt.report(verdict)
            result.notes.append("this was found after the timed calls; the calls before those were right")
        else:
            result.time = time

    def _call_once(
        self,
        under_test: OpUnderTest,
        attempt: Attempt,
        named: bool = False,
        is_compiling: bool = False,
        placed: calls.PlacedInputs | None = None,
    ) -> ReturnedCall | RaisedCall:
        """Make one call with poisoned memory, while watching for side effects and for work on the host.

        Only an exception from the call itself is returned as a ``RaisedCall``. An error while placing the inputs or
        reading the results propagates, so that it cannot pass a case that must raise.

        Args:
            under_test: The function to call.
            attempt: The case, with the input values to use.
            named: Whether to use named tensors.
            is_compiling: Whether this call triggers compilation. A compiler may use the host and change process-wide
                settings, so neither is checked in such a call.
            placed: Inputs that are already on the device. By default, new copies are uploaded.

        Raises:
            CaseEnded: If the call both raised and did work on the host.
        """
        device = self._device
        placed = placed or calls.place(attempt.specs, attempt.inputs, device, attempt.options, named, far=True)
        device.poison_free_memory(_output_sizes(attempt.golden.meta, placed))
        watching: AbstractContextManager[Activity] = nullcontext(Activity()) if is_compiling else device.watched()
        generators = self._generator_watch.watching(placed.changed_settings) if self._generator_watch else nullcontext()
        raised = None
        with host_memory.poisoned():
            with generators, watching as activity:
                try:
                    leaves = calls.invoke(under_test, attempt.call, placed, attempt.upstream)
                    device.synchronize()
                except (Exception, SystemExit) as error:
                    self.is_broken |= not device.is_usable_after(error)
                    raised = error
            if is_compiling:
                placed.changed_settings.clear()
            problem = _apply_activity(activity, under_test, attempt)
            if raised is not None:
                if problem:
                    raise CaseEnded("error", problem)
                return RaisedCall(raised, partial(calls.side_effects_after_exception, placed, attempt.inputs))
            own_results = calls.own_results(placed, leaves)
            is_memory_retained = memory_faults.make_retention_check(own_results, self._has_resizable_memory)
            observed = calls.observe(attempt.call, placed, leaves)
        return ReturnedCall(
            observed, own_results, is_memory_retained, problem or self._find_result_on_host(attempt, leaves)
        )

    def _find_result_on_host(self, attempt: Attempt, leaves: calls.Leaves) -> str:
        """Return a message about the first result that should be on the device but is not, or "" if there is none."""
        if self._device.handle.type == "cpu" or short_name(attempt.call.op) in _OPS_RETURNING_HOST_TENSORS:
            return ""
        host_gradients = {f"grad({position})" for position, spec in attempt.specs.items() if spec.host}
        for name, leaf in leaves.items():
            if (
                memory_faults.has_memory(leaf)
                and leaf.device.type != self._device.handle.type
                and name not in host_gradients
            ):
                return f"{name} is on {leaf.device}, so {self._device.name} did not compute it"
        return ""

    def _use_named_tensors(self, attempt: Attempt, supported: bool) -> bool:
        """Return whether to call with named tensors: the case names its dimensions, and that is ``supported``.

        For a case that names its dimensions, also add a note to the result that says how they were passed.
        """
        if not any(spec.names for spec in attempt.specs.values()):
            return False
        how = "name" if supported else "index, since named tensors are not available here"
        attempt.result.notes.append(f"the dimension was passed by {how}")
        return supported

    def _judge_exception(self, raised_call: RaisedCall, attempt: Attempt) -> CaseEnded:
        """Return the status and message for a call that raised.

        It is "pass" only if the case must raise, the exception is a proper rejection of the arguments, and the call has
        no side effect that the reference lacks. A CPU fallback or a device fault is always an "error".
        """
        device, error = self._device, raised_call.error
        attempt.result.frames = raising.user_frames(error)
        if notice := device.cpu_fallback(str(error)):
            return CaseEnded("error", f"{CPU_FALLBACK_MESSAGE}: {notice}")
        if any(map(device.is_fault, raising.exception_chain(error))):
            return CaseEnded("error", describe_exception(error))
        status, message = raising.judge_exception(error, attempt.golden.meta.raised, device.has_own_exceptions)
        if status == "pass":
            device.synchronize()  # a kernel that was launched before the exception may still fail
            if failures := judge_side_effects(attempt.golden.meta, raised_call.side_effects()):
                return CaseEnded("fail", "; ".join(f"{failure.tensor}: {failure.message}" for failure in failures))
        return CaseEnded(status, message)

    def _judge_compiled_exception(
        self, raised_call: RaisedCall, under_test: OpUnderTest, attempt: Attempt
    ) -> CaseEnded:
        """Return the status and message for a compiled call that raised. ``under_test`` is the uncompiled op.

        An exception from the compiler has three possible meanings. The op itself raised, and its eager exception is
        then judged. Or dynamo declined the call, which is a "skip". Or the compiler failed, which is an "error".
        """
        from goldens.execution.base import compiling

        expected, error = attempt.golden.meta.raised, raised_call.error
        attempt.result.frames = raising.user_frames(error)
        if not compiling.is_compiler_error(error):
            return self._judge_exception(raised_call, attempt)
        causes = compiling.non_compiler_causes(error)
        is_from_op = expected is not None and (
            compiling.call_raised_during_tracing(error)
            or any(type(cause).__name__ == expected.type for cause in causes)
        )
        if not is_from_op and not compiling.is_declined(error):
            return CaseEnded("error", describe_exception(error))
        # Only an eager call can tell whether the function itself raises, and which exception.
        eager = self._call_once(under_test, attempt)
        if isinstance(eager, RaisedCall) and (is_from_op or not expected):
            return self._judge_exception(eager, attempt)
        if compiling.is_declined(error):
            attempt.is_declined = True
            return CaseEnded("skip", f"dynamo declines to trace the call: {compiling.first_line(error)}")
        return CaseEnded("error", describe_exception(error))

    def _require_compiler(self, attempt: Attempt) -> None:
        """Make sure that the compiler can be used for ``attempt``.

        The compiler is tested once, under the device's default switches, so that one case's switches cannot make the
        test fail for all cases. Only the switches that the compiler reads once in a process keep the case's values.

        Raises:
            RunAgain: If the compiler has already read other values for those switches.
            CaseEnded: With the status "error", if the compiler does not work.
        """
        in_force = attempt.result.switches
        read_once = {
            name: in_force[name] for name in self._device.switches_read_once(self._backend) if name in in_force
        }
        if self._switches_read_by_compiler not in (None, read_once):
            raise RunAgain(attempt.order)
        self._switches_read_by_compiler = read_once
        if self.compiler_problem is None:
            started = perf_counter()
            self._on_preparing(False)
            self.before_compiling(attempt.order)
            switches = {name: value for name, value in self._default_switches.items() if name not in read_once}
            with process_state.isolated_settings({process_state.CURRENT_FOLDER: self._scratch, **switches}):
                from goldens.execution.replay.compiler_check import compiler_problem

                self.compiler_problem = compiler_problem(
                    self._device, self._backend, self._scratch, self.is_compiler_tested
                )
            self._shared_compiled, self.is_compiler_tested = None, False
            self.preparing_seconds += perf_counter() - started
            self._on_preparing(True)
        if self.compiler_problem:
            raise CaseEnded("error", self.compiler_problem)

    def _get_compiled(self, under_test: OpUnderTest, dynamic: bool) -> "Compiled":
        """Return ``under_test`` compiled: anew for static shapes, or the unit's shared function if ``dynamic``."""
        from goldens.execution.base.compiling import Compiled

        compiled = (dynamic and self._shared_compiled) or Compiled(under_test.function, self._backend, dynamic)
        self._shared_compiled = compiled if dynamic else None
        return compiled


def _require_dtypes(attempt: Attempt) -> None:
    """End the case as unchecked if the installed torch lacks the dtype of one of its inputs or results."""
    try:
        for spec in attempt.specs.values():
            torch_dtype(spec.dtype)
        for tensor in attempt.golden.meta.tensors:
            torch_dtype(tensor.dtype)
    except Unrecordable as error:
        attempt.result.unchecked = True
        raise CaseEnded("skip", f"{error}, or skip the case in policy.toml") from None


def _output_sizes(meta: GoldenMeta, placed: calls.PlacedInputs) -> list[int]:
    """Return the size in bytes of each tensor that the reference returned, before any ``compare``."""
    outputs = [(tensor.shape, tensor.dtype) for tensor in meta.tensors if tensor.name not in placed.tensors]
    if meta.raw:
        outputs = list(zip(meta.raw.shapes.values(), meta.raw.dtypes.values()))
    return [math.prod(shape) * ITEM_SIZES[dtype] for shape, dtype in outputs]


def _apply_activity(activity: Activity, under_test: OpUnderTest, attempt: Attempt) -> str:
    """Add the launched kernels to the result. Return why the call counts as a CPU fallback, or "" if it does not.

    User code may copy tensors to the host on purpose, so that only adds a note. The ops that it calls may not fall
    back.
    """
    result = attempt.result
    result.launched = result.launched or activity.launched
    if activity.on_host:
        return f"{CPU_FALLBACK_MESSAGE}: {activity.on_host[0]} did its work on the host"
    if activity.downloads and under_test.is_user_code:
        result.notes += [_DOWNLOAD_NOTE] * (_DOWNLOAD_NOTE not in result.notes)
    elif activity.downloads and short_name(attempt.call.op) not in _TRANSFER_OPS:
        # An op on floats may download integers or bools (lengths, counts, a mask), here as inside an ATen op.
        works_on_floats = any(is_inexact(spec.dtype) for spec in attempt.specs.values())
        if activity.downloads_floats or not works_on_floats:
            return f"{CPU_FALLBACK_MESSAGE}: the call fetched its data to the host"
    return ""
