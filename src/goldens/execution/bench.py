"""Running one case on a device and judging it. No reference is computed here. Repro scripts carry this very code."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import torch

from goldens.arrays.content import Array
from goldens.arrays.dtypes import ITEM_SIZES, is_inexact
from goldens.compare import raising
from goldens.compare.call import Golden, Observed, Verdict, judge_call
from goldens.compare.rule_table import is_outdated
from goldens.compare.rules import Leniency
from goldens.errors import GoldensError, UnusableGolden, describe
from goldens.execution import calls, host_memory, memory_faults, saved_statistics, timing, variables
from goldens.execution.calls import Subject
from goldens.execution.device import Device
from goldens.execution.tally import Tally
from goldens.execution.tracing import process_state
from goldens.execution.tracing.activity import Activity
from goldens.model.case import Call
from goldens.model.inputs import Input
from goldens.model.npu import NpuOptions
from goldens.model.ops import short_name
from goldens.model.results import UNCHECKED, Flaw, Repeats, Result, Status, describe_profile
from goldens.model.values import TensorSpec

if TYPE_CHECKING:
    from goldens.execution.tracing.compiling import Compiled

ON_HOST = "the op would fall back to the CPU, so the NPU did not compute it"
_OWN_DOWNLOAD = "the kernel itself fetched a tensor"
_RETURN_HOST_TENSORS = ("_pack_padded_sequence",)
_TRANSFERS = ("to", "_to_copy", "copy", "copy_", "type_as")
_MORE_CALLS_OF_A_KEEPER = 4  # enough to come round in a kernel that takes turns among three buffers


class Outcome(Exception):
    """Ends a case early with a status."""

    def __init__(self, status: Status, message: str = "") -> None:
        self.status, self.message = status, message


@dataclass
class Attempt:
    """One case in one mode. The bench fills in its result."""

    call: Call
    specs: dict[str, TensorSpec]
    options: NpuOptions
    golden: Golden
    inputs: dict[str, Input]
    leniency: Leniency
    result: Result
    upstream: dict[int, Array] = field(default_factory=dict)  # incoming gradients, by output
    repeats: Repeats = Repeats()
    is_timed: bool = False
    wrong: dict[str, Array] = field(default_factory=dict)  # the tensors that failed


class _Finished(NamedTuple):
    observed: Observed
    own_results: memory_faults.Tensors
    is_kept: Callable[[], bool]


class Bench:
    def __init__(
        self,
        device: Device,
        backend: str,
        scratch: str,
        preparing: Callable[[bool], None],
        flawed: Callable[[tuple[Flaw, ...]], None],
    ) -> None:
        """`preparing` brackets one-off work, which no case's deadline should pay for.

        `flawed` hears what repeated calls did wrong before the next is made, since that may end the process.
        """
        self._device, self._backend, self._scratch = device, backend, scratch
        self._preparing, self._flawed = preparing, flawed
        process_state.add_settings(device.switches())
        self._earlier = memory_faults.EarlierResults()
        self._has_resizable_memory = torch.empty(1, device=device.handle).untyped_storage().resizable()
        self._shared: Compiled | None = None
        self.compiler_problem: str | None = None  # None until the compiler has been tried
        self.is_broken = False  # the device may not be used again in this process

    def start_unit(self) -> None:
        """Dynamic mode reuses one compiled function until this is called again."""
        self._shared = None

    def check(self, subject: Subject, attempt: Attempt) -> None:
        result, device = attempt.result, self._device
        # The device's switches are first set as the subject's file left them, so that the case has the last word.
        switches = {name: value for name, value in subject.settings.items() if name in device.switches()}
        subject = replace(subject, settings={name: it for name, it in subject.settings.items() if name not in switches})
        try:
            with (
                process_state.contained(switches) if switches else nullcontext(),
                device.configured(attempt.options, attempt.leniency.profiles) as result.switches,
            ):
                self._device.confirm_switches(attempt.options, result.switches)
                if result.mode == "eager":
                    self._check_eager(subject, attempt)
                else:
                    self._check_compiled(subject, attempt)
        except (Exception, SystemExit) as error:
            outcome = self._as_outcome(error)
            result.status, result.message = outcome.status, outcome.message
        result.blind &= result.status == "skip"  # a later call may have gone wrong

    def _as_outcome(self, error: BaseException) -> Outcome:
        if isinstance(error, Outcome):
            return error
        if isinstance(error, GoldensError):
            return Outcome(error.status if isinstance(error, UnusableGolden) else "error", str(error))
        self.is_broken |= not self._device.is_usable_after(error)
        return Outcome("error", describe(error))

    def _renew_deadline(self) -> None:
        self._preparing(True)

    def _check_eager(self, subject: Subject, attempt: Attempt) -> None:
        named = self._passes_names(attempt, calls.HAS_NAMED_TENSORS and not subject.spelling)

        def call(number: int) -> _Finished:
            done = self._run(subject, attempt, named)
            if isinstance(done, BaseException):
                raise self._judge_exception(done, attempt)
            return done

        self._judge_calls(call, attempt, fewest=1, may_reuse=False)
        self._time(subject, attempt, named)

    def _check_compiled(self, subject: Subject, attempt: Attempt) -> None:
        """The first call autotunes, and runs every candidate kernel. Users get the second."""
        self._passes_names(attempt, supported=False)
        self._require_compiler()
        from goldens.execution.tracing.compiling import REUSING_BACKENDS

        compiled = self._compiled(subject, attempt.result.mode == "dynamic")
        # Compilers leave files where they run. Only users' own code can need the current folder.
        folder = {} if subject.is_users else {process_state.FOLDER: self._scratch}
        compiled_subject = replace(subject, function=compiled.function, settings={**folder, **subject.settings})

        def call(number: int) -> _Finished:
            variables.drop_substitutions()
            runs_before = compiled.graph_runs
            # While it compiles, a compiler may do what it likes on the host.
            done = self._run(compiled_subject, attempt, watch=number > 1)
            if isinstance(done, BaseException):
                raise self._judge_compiled_exception(done, subject, attempt)
            if compiled.graph_runs == runs_before and not attempt.golden.meta.raised:
                self.compiler_problem = None  # a kernel's file may have turned the compiler off since it was tried
                self._require_compiler()
                raise Outcome("skip", "dynamo found no tensor operation in the call, so nothing was compiled")
            attempt.result.kernels = compiled.kernels
            return done

        self._judge_calls(call, attempt, fewest=2, may_reuse=self._backend in REUSING_BACKENDS)
        self._time(compiled_subject, attempt)

    def _judge_calls(self, call: Callable[[int], _Finished], attempt: Attempt, fewest: int, may_reuse: bool) -> None:
        """A kernel that keeps hold of its result's memory is called again, to see whether it overwrites that."""
        tally, repeats = Tally(attempt.repeats), attempt.repeats
        needed, is_keeper = max(fewest, repeats.calls), False
        while tally.calls < needed and not (tally.wrong_calls and repeats.calls == 1):
            if tally.calls and repeats.calls > 1:
                self._renew_deadline()
            if tally.flaws:
                self._flawed(tally.flaws)
            try:
                done = call(tally.calls + 1)
                if not may_reuse:
                    done.observed.memory_faults += self._earlier.reused_by(done.own_results)
                tally.add(_judge(done.observed, attempt))
            except Exception as error:
                ending = self._as_outcome(error)
                if repeats.calls == 1 or ending.status in UNCHECKED or (ending.status == "skip" and not tally.flaws):
                    attempt.result.notes += [f"this was call {tally.calls + 1}"] * bool(tally.calls)
                    raise
                if ending.status != "skip":
                    tally.add_ending(ending.status, ending.message)
                if ending.status == "skip" or self.is_broken:
                    break
                continue
            if is_keeper:
                self._earlier.hold(done.own_results)
            is_kept = done.is_kept
            del done
            if not is_keeper and not may_reuse and is_kept():
                needed, is_keeper = max(needed, tally.calls + _MORE_CALLS_OF_A_KEEPER), True
        _report(tally.worst or Verdict(), attempt)
        tally.add_to(attempt.result)

    def _time(self, subject: Subject, attempt: Attempt, named: bool = False) -> None:
        meta, device = attempt.golden.meta, self._device
        if not attempt.is_timed or attempt.result.status != "pass" or meta.raised:
            return
        changes_inputs = any(it.written for it in meta.inputs) or any(it.name in attempt.specs for it in meta.tensors)
        placed = None

        def call(stopwatch: timing.Stopwatch) -> None:
            nonlocal placed
            if placed is None or changes_inputs:
                placed = calls.place(attempt.specs, attempt.inputs, device, attempt.options, named)
            calls.invoke(subject, attempt.call, placed, attempt.upstream, stopwatch.run)

        may_burst = not changes_inputs and not attempt.call.grad
        attempt.result.time = timing.measure(call, device.synchronize, self._renew_deadline, may_burst)

    def _run(
        self, subject: Subject, attempt: Attempt, named: bool = False, watch: bool = True
    ) -> _Finished | BaseException:
        """What the call did, or what it raised. A fault in placing or reading is never taken for the call's own."""
        device = self._device
        placed = calls.place(attempt.specs, attempt.inputs, device, attempt.options, named)
        outputs = (it for it in attempt.golden.meta.tensors if it.name not in placed.tensors)
        device.poison_free_memory([math.prod(it.shape) * ITEM_SIZES[it.dtype] for it in outputs])
        watching: AbstractContextManager[Activity] = device.watched() if watch else nullcontext(Activity())
        raised = None
        with host_memory.poisoned():
            with watching as activity:
                try:
                    leaves = calls.invoke(subject, attempt.call, placed, attempt.upstream)
                    device.synchronize()
                except (Exception, SystemExit) as error:
                    self.is_broken |= not device.is_usable_after(error)
                    raised = error
            _take_activity(activity, subject, attempt)
            if raised is not None:
                return raised
            own_results = calls.own_results(placed, leaves)
            is_kept = memory_faults.watch_keeping(own_results, self._has_resizable_memory)
            observed = calls.observe(attempt.call, placed, leaves)
        self._require_on_device(attempt, leaves)
        return _Finished(observed, own_results, is_kept)

    def _require_on_device(self, attempt: Attempt, leaves: calls.Leaves) -> None:
        if self._device.handle.type == "cpu" or short_name(attempt.call.op) in _RETURN_HOST_TENSORS:
            return
        host_gradients = {f"grad({position})" for position, spec in attempt.specs.items() if spec.host}
        for name, leaf in leaves.items():
            if (
                memory_faults.has_memory(leaf)
                and leaf.device.type != self._device.handle.type
                and name not in host_gradients
            ):
                raise Outcome("error", f"{name} is on {leaf.device}, so {self._device.name} did not compute it")

    def _passes_names(self, attempt: Attempt, supported: bool) -> bool:
        if not any(spec.names for spec in attempt.specs.values()):
            return False
        how = "name" if supported else "index, since named tensors are not available here"
        attempt.result.notes.append(f"the dimension was passed by {how}")
        return supported

    def _judge_exception(self, error: BaseException, attempt: Attempt) -> Outcome:
        device = self._device
        if notice := device.cpu_fallback(str(error)):
            return Outcome("error", f"{ON_HOST}: {notice}")
        if any(map(device.is_fault, raising.causes(error))):
            return Outcome("error", describe(error))
        status, message = raising.judge_exception(error, attempt.golden.meta.raised, device.has_own_exceptions)
        if status == "pass":
            device.synchronize()  # a launch before the refusal may yet fault
        return Outcome(status, message)

    def _judge_compiled_exception(self, error: BaseException, subject: Subject, attempt: Attempt) -> Outcome:
        from goldens.execution.tracing import compiling

        raised = attempt.golden.meta.raised
        if not compiling.is_wrapped(error):
            return self._judge_exception(error, attempt)
        causes = compiling.underlying(error)
        own = raised is not None and (
            compiling.saw_exception(error) or any(type(cause).__name__ == raised.type for cause in causes)
        )
        if not own and not compiling.is_declined(error):
            return Outcome("error", describe(error))
        # Only the eager call can tell whether the function raises by itself, and what.
        eager = self._run(subject, attempt)
        if isinstance(eager, BaseException) and (own or not raised):
            return self._judge_exception(eager, attempt)
        if compiling.is_declined(error):
            return Outcome("skip", f"dynamo declines to trace the call: {compiling.reason(error)}")
        return Outcome("error", describe(error))

    def _require_compiler(self) -> None:
        if self.compiler_problem is None:
            self._preparing(False)
            with process_state.contained({process_state.FOLDER: self._scratch}):
                from goldens.execution.tracing.compiling import compiler_problem

                self.compiler_problem = compiler_problem(self._device, self._backend, self._scratch)
            self._shared = None
            self._preparing(True)
        if self.compiler_problem:
            raise Outcome("error", self.compiler_problem)

    def _compiled(self, subject: Subject, dynamic: bool) -> "Compiled":
        from goldens.execution.tracing.compiling import Compiled

        compiled = (dynamic and self._shared) or Compiled(subject.function, self._backend, dynamic)
        self._shared = compiled if dynamic else None
        return compiled


def _judge(observed: Observed, attempt: Attempt) -> Verdict:
    if raised := attempt.golden.meta.raised:
        raise Outcome("fail", f"the call must raise {raised.type} ({raised.message}), but returned a value")
    observed.arrays |= saved_statistics.in_recorded_form(attempt.golden.meta, observed.arrays)
    return judge_call(attempt.golden, observed, attempt.specs, attempt.inputs, attempt.leniency)


def _take_activity(activity: Activity, subject: Subject, attempt: Attempt) -> None:
    result = attempt.result
    result.launched = result.launched or activity.launched
    if activity.on_host:
        raise Outcome("error", f"{ON_HOST}: {activity.on_host[0]} did its work on the host")
    if activity.downloads and subject.is_users:
        result.notes += [_OWN_DOWNLOAD] * (_OWN_DOWNLOAD not in result.notes)
    elif activity.downloads and short_name(attempt.call.op) not in _TRANSFERS:
        # As inside torch's own ops, one that works on floats may fetch lengths, counts or a mask.
        works_on_floats = any(is_inexact(spec.dtype) for spec in attempt.specs.values())
        if activity.downloads_floats or not works_on_floats:
            raise Outcome("error", f"{ON_HOST}: the call fetched its data to the host")


def _report(verdict: Verdict, attempt: Attempt) -> None:
    result = attempt.result
    result.status = "fail" if verdict.failures else "pass"
    result.outputs, result.failures = verdict.outputs, verdict.failures
    result.message = "\n".join(f"{failure.tensor}: {failure.message}" for failure in verdict.failures)
    result.outdated = any(is_outdated(*rule) for rule in attempt.golden.meta.rules().items())
    result.blind = bool(verdict.blindness and not verdict.failures)
    if result.blind:
        result.status, result.message = "skip", verdict.blindness
    if verdict.profile:
        result.profile = verdict.profile
        result.notes.append(describe_profile(verdict.profile))
    attempt.wrong = verdict.wrong
