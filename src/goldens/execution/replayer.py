"""Running one case on a device and judging it. No reference is computed here."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from goldens.arrays.dtypes import ITEM_SIZES
from goldens.compare.call import Observed, check_rules_known, judge_call
from goldens.compare.leniency import leniency_for
from goldens.compare.rules import Leniency
from goldens.errors import GoldensError, UnusableGolden, describe
from goldens.execution import calls, host_memory, operators, user_code
from goldens.execution.devices import Device
from goldens.execution.output_log import OutputLog
from goldens.model.case import Call
from goldens.model.golden import Raised
from goldens.model.inputs import Input, InputCache, check_recorded
from goldens.model.ops import is_function, short_name
from goldens.model.policy import Policy
from goldens.model.results import FINE, Result, Status
from goldens.model.tasks import Replayed, ReplayTask, Setup
from goldens.model.traits import new_result
from goldens.model.values import TensorSpec
from goldens.store.golden_file import GoldenFile, read_input, write_outputs

if TYPE_CHECKING:
    from goldens.execution.compiling import Compiled

_RETURN_HOST_TENSORS = ("_pack_padded_sequence",)


class Outcome(Exception):
    """Ends a case early with a status."""

    def __init__(self, status: Status, message: str = "") -> None:
        self.status, self.message = status, message


@dataclass
class Attempt:
    """One case on its way through the replayer."""

    task: ReplayTask
    call: Call
    specs: dict[str, TensorSpec]
    result: Result
    golden: GoldenFile
    inputs: dict[str, Input]
    leniency: Leniency


class Replayer:
    def __init__(self, setup: Setup, device: Device, preparing: Callable[[bool], None]) -> None:
        self._setup, self._device, self._preparing = setup, device, preparing
        self._kernels = {op: user_code.kernel(kernel) for op, kernel in setup.kernels.items()}
        self._policy = Policy(setup.policy, device.environment(), setup.backend, set(setup.kernels))
        self._inputs = InputCache()
        self._log = OutputLog()
        self._compiler_problem: str | None = None
        self._shared: Compiled | None = None
        self._broken = self._suspect = False

    def start_unit(self) -> None:
        """Dynamic mode reuses one compiled function until this is called again."""
        self._shared = None

    def replay(self, task: ReplayTask, ends_unit: bool) -> Replayed:
        started = time.perf_counter()
        call = task.case.call
        specs = call.tensors()
        result = new_result(task.case, task.mode, "error", specs=specs)
        result.device = str(self._device.handle)
        self._log.mark()
        saved = None
        try:
            saved = self._check(self._prepare(task, call, specs, result))
        except Outcome as outcome:
            result.status, result.message = outcome.status, outcome.message
        except UnusableGolden as error:
            result.status, result.message = error.status, str(error)
        except GoldensError as error:
            result.status, result.message = "error", str(error)
        except (Exception, SystemExit) as error:
            result.status, result.message = "error", describe(error)
            self._broken |= not self._device.is_usable_after(error)
        self._catch_fallback(result)
        result.seconds = round(time.perf_counter() - started, 4)
        # Generated code that went wrong may have written anywhere.
        self._suspect |= task.mode != "eager" and result.status in ("fail", "error") and not self._compiler_problem
        return Replayed(result, saved, retire=self._broken or (self._suspect and (ends_unit or task.mode != "dynamic")))

    def _prepare(self, task: ReplayTask, call: Call, specs: dict[str, TensorSpec], result: Result) -> Attempt:
        """Everything that no policy may excuse comes before the skips."""
        golden = GoldenFile(task.golden, task.case.hash, task.outputs_digest)
        check_rules_known(golden.meta)
        result.golden, result.notes = task.outputs_digest, list(golden.meta.notes)
        try:
            inputs = self._inputs.build(call, specs, lambda digest: read_input(task.inputs[digest], digest))
        except MemoryError:
            raise GoldensError("its inputs do not fit this machine's memory; lower -j, or skip the case") from None
        check_recorded(inputs, golden.meta.inputs)
        for rule in self._policy.matching("skip", task.case, task.mode):
            result.policy = [str(rule)]
            raise Outcome("skip", rule.reason)
        if not self._setup.any_soc and (reason := self._device.cannot_run(task.case.npu)):
            raise Outcome("skip", reason)
        leniency, result.policy = leniency_for(self._policy, task.case, task.mode, self._device.name)
        return Attempt(task, call, specs, result, golden, inputs, leniency)

    def _check(self, attempt: Attempt) -> bytes | None:
        """Set the result's verdict. Gives the failing outputs, to be saved beside the run."""
        task, result = attempt.task, attempt.result
        function = self._function(task)
        with self._device.configured(task.case.npu, attempt.leniency.profiles) as switches:
            result.switches = switches
            self._device.confirm_switches(task.case.npu, switches)
            run = self._run_eager if task.mode == "eager" else self._run_compiled
            observed = run(function, attempt)
        if raised := attempt.golden.meta.raised:
            raise Outcome("fail", f"the call must raise {raised.type} ({raised.message}), but returned a value")
        verdict = judge_call(attempt.golden, observed, attempt.specs, attempt.inputs, attempt.leniency)
        result.status = "fail" if verdict.failures else "pass"
        result.outputs, result.failures = verdict.outputs, verdict.failures
        result.message = "\n".join(f"{failure.tensor}: {failure.message}" for failure in verdict.failures)
        result.notes += filter(None, [verdict.hint])
        if 0 < sum(array.nbytes for array in verdict.wrong.values()) <= self._setup.keep_bytes:
            return write_outputs(task.case.name, task.mode, verdict.wrong)
        return None

    def _function(self, task: ReplayTask) -> operators.Operator:
        op = task.case.op
        if op in self._kernels:
            return self._kernels[op]
        if is_function(op) and task.code:
            return user_code.function(task.code, op.partition(":")[2])
        return operators.resolve(op)

    def _run(self, function: operators.Operator, attempt: Attempt, named: bool = False) -> Observed | BaseException:
        """What the call did, or what it raised. A fault in placing or reading is never taken for the call's own."""
        device = self._device
        placed = calls.place(attempt.specs, attempt.inputs, device, attempt.task.case.npu, named)
        expected = attempt.golden.meta.tensors
        device.poison_free_memory(
            [math.prod(it.shape) * ITEM_SIZES[it.dtype] for it in expected if it.name not in placed.tensors]
        )
        with host_memory.poisoned():
            try:
                leaves = calls.invoke(function, attempt.call, placed)
                device.synchronize()
            except (Exception, SystemExit) as error:
                self._broken |= not device.is_usable_after(error)
                return error
            observed = calls.observe(placed, leaves)
        self._require_on_device(attempt, leaves, observed)
        return observed

    def _require_on_device(self, attempt: Attempt, leaves: calls.Leaves, observed: Observed) -> None:
        if self._device.name == "cpu" or short_name(attempt.call.op) in _RETURN_HOST_TENSORS:
            return
        host_gradients = {f"grad({position})" for position, spec in attempt.specs.items() if spec.host}
        for returned in observed.returned:
            leaf = leaves[returned.name]
            on_host = isinstance(leaf, torch.Tensor) and leaf.device.type != self._device.name
            if on_host and leaf.numel() and returned.name not in host_gradients:
                raise Outcome(
                    "error", f"{returned.name} is on {leaf.device}, so {self._device.name} did not compute it"
                )

    def _run_eager(self, function: operators.Operator, attempt: Attempt) -> Observed:
        done = self._run(function, attempt, self._passes_names(attempt, calls.HAS_NAMED_TENSORS))
        if isinstance(done, BaseException):
            raise self._judge_exception(done, attempt.golden.meta.raised)
        return done

    def _passes_names(self, attempt: Attempt, supported: bool) -> bool:
        if not any(spec.names for spec in attempt.specs.values()):
            return False
        how = "name" if supported else "index, since named tensors are not available here"
        attempt.result.notes.append(f"the dimension was passed by {how}")
        return supported

    def _judge_exception(self, error: BaseException, raised: Raised | None) -> Outcome:
        kinds = [kind.__name__ for kind in type(error).__mro__]
        unimplemented = "NotImplementedError" in kinds and not (raised and raised.type == "NotImplementedError")
        if raised is None or unimplemented or self._device.is_fault(error) or self._device.cpu_fallback(str(error)):
            return Outcome("error", describe(error))
        if raised.type in kinds:
            return Outcome("pass")
        return Outcome("fail", f"the call must raise {raised.type} ({raised.message}), but raised {describe(error)}")

    def _run_compiled(self, function: operators.Operator, attempt: Attempt) -> Observed:
        compiled = self._compiled(function, attempt.task.mode == "dynamic")
        runs_before = compiled.graph_runs
        done = self._run(compiled.function, attempt, self._passes_names(attempt, supported=False))
        if isinstance(done, BaseException):
            raise self._judge_compiled_exception(done, function, attempt)
        if compiled.graph_runs == runs_before and not attempt.golden.meta.raised:
            self._compiler_problem = None  # a kernel's file may have turned the compiler off since it was tried
            self._require_compiler()
            raise Outcome("skip", "dynamo found no tensor operation in the call, so nothing was compiled")
        attempt.result.kernels = compiled.kernels
        return done

    def _require_compiler(self) -> None:
        if self._compiler_problem is None:
            self._preparing(False)
            from goldens.execution.compiling import compiler_problem

            self._compiler_problem = compiler_problem(self._device, self._setup.backend)
            self._shared = None
            self._preparing(True)
        if self._compiler_problem:
            raise Outcome("error", self._compiler_problem)

    def _compiled(self, function: operators.Operator, dynamic: bool) -> "Compiled":
        self._require_compiler()
        from goldens.execution.compiling import Compiled

        compiled = (dynamic and self._shared) or Compiled(function, self._setup.backend, dynamic)
        self._shared = compiled if dynamic else None
        return compiled

    def _judge_compiled_exception(
        self, error: BaseException, function: operators.Operator, attempt: Attempt
    ) -> Outcome:
        from goldens.execution import compiling

        raised = attempt.golden.meta.raised
        if not compiling.is_wrapped(error):
            return self._judge_exception(error, raised)
        causes = compiling.underlying(error)
        own = raised is not None and (
            compiling.saw_exception(error) or any(type(cause).__name__ == raised.type for cause in causes)
        )
        if not own and not compiling.is_declined(error):
            return Outcome("error", describe(error))
        # Only the eager call can tell whether the function raises by itself, and what.
        eager = self._run(function, attempt)
        if isinstance(eager, BaseException) and (own or not raised):
            return self._judge_exception(eager, raised)
        if compiling.is_declined(error):
            return Outcome("skip", f"dynamo declines to trace the call: {compiling.reason(error)}")
        return Outcome("error", describe(error))

    def _catch_fallback(self, result: Result) -> None:
        log = self._log.since_mark()
        if notice := self._device.cpu_fallback(f"{result.message}\n{log}"):
            result.status, result.failures = "error", []
            result.message = f"the op would fall back to the CPU, so the NPU did not compute it: {notice}"
            self._broken = True  # the notice is printed once for each op in a process
        if result.status not in FINE:
            result.log = log[-2000:]
