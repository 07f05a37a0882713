"""Do one replay task in a worker: prepare the case, run it with ``CaseRunner``, and build the answer.

The executor calls this module. It handles what surrounds the calls themselves: reading the golden and the inputs,
applying the policy, choosing between the op and a user's kernel (``--impl``), and checking the worker's output.

A *fallback* is an op that the device leaves to the CPU. Dynamo *declines* a call when it cannot trace it as one graph.
A skip is marked ``unchecked`` if nobody asked for it, and the run then does not exit 0.
"""

import time

from goldens.compare.call import check_rules_known
from goldens.compare.options import batch_for, comparison_options_for, repeats_for
from goldens.errors import GoldensError, UnusableGolden, describe_exception
from goldens.execution.base.operators import UnknownOperator
from goldens.execution.calling import programs, user_code
from goldens.execution.calling.calls import OpUnderTest
from goldens.execution.calling.standard_form import load_compare
from goldens.execution.devices.base import Device
from goldens.execution.replay.attempt import Attempt, CaseEnded
from goldens.execution.replay.case_runner import CPU_FALLBACK_MESSAGE, CaseRunner
from goldens.execution.replay.output_log import OutputLog
from goldens.model.aliases import find_replacement, kernel_for_whole_case
from goldens.model.case import Call, CaseData
from goldens.model.excuses import mismatch_of_message, mismatches_of
from goldens.model.inputs import InputCache, check_inputs_match_golden
from goldens.model.npu import is_chip_name
from goldens.model.ops import is_extension_op, is_function, is_program
from goldens.model.policy import Policy
from goldens.model.results import OK_STATUSES, Result
from goldens.model.tasks import Replayed, ReplayTask, Setup
from goldens.model.traits import EAGER_ONLY_TAG, NEIGHBOUR_TAG, SKIP_IF_UNINFORMATIVE_TAG, new_result
from goldens.model.value_facts import add_value_facts
from goldens.model.values import TensorSpec
from goldens.store.golden_file import GoldenFile, read_input, write_outputs

_LOG_TAIL_BYTES = 2000
_REMEDY_FOR_DECLINED = "so your code went unchecked; make it traceable, use --mode eager, or skip it in policy.toml"

_NEIGHBOUR_NOTE = (
    "the case before it is the same call but for one thing; if this case passes alone, look for a cache whose key "
    "leaves that thing out"
)


class Replayer:
    """Replays the cases that are sent to one worker."""

    def __init__(self, setup: Setup, device: Device, runner: CaseRunner) -> None:
        """Load the kernels and policy of ``setup``. Raise ``GoldensError`` if loading user code caused a fallback."""
        self._setup, self._device, self._runner = setup, device, runner
        self._kernels = {op: user_code.load_kernel(kernel) for op, kernel in setup.kernels.items()}
        self._policy = Policy(setup.policy, device.environment(), setup.backend, set(setup.kernels))
        self._inputs = InputCache()
        self._log = OutputLog()
        self._may_be_corrupted = False
        if setup.kernels or setup.imports:
            self._reject_fallback_during_loading()

    def _reject_fallback_during_loading(self) -> None:
        """Raise ``GoldensError`` if an op fell back to the CPU while user code was loading.

        The notice is printed only once for each op in a process, so the log of a later case would not show it again.
        """
        if notice := self._fallback_notice():
            raise GoldensError(
                f"an op fell back to the CPU while your code was loading ({notice}), and later fallbacks of it would "
                "get no notice; give the device a kernel for it, or do that set-up on CPU tensors"
            )

    def _fallback_notice(self) -> str:
        """Return the first notice of a CPU fallback in the output since the log's mark, or "" if there is none."""
        return next(filter(None, map(self._device.cpu_fallback, self._log.blocks())), "")

    def start_unit(self) -> None:
        """Start a new unit: a group of cases that share one compiled function in dynamic mode."""
        self._runner.start_unit()

    def replay(self, task: ReplayTask, ends_unit: bool) -> Replayed:
        """Replay one case in one mode, and return the answer for the parent process.

        The answer asks for this worker to be replaced (``needs_new_worker``) if the device is broken, or after
        compiled code has gone wrong. In dynamic mode the latter waits for the last task of the unit, which
        ``ends_unit`` marks.
        """
        runner = self._runner
        started = time.perf_counter() - runner.preparing_seconds
        call = task.case.call
        specs = call.tensors()
        result = new_result(task.case, task.mode, "error", specs=specs)
        result.device = str(self._device.handle)
        self._log.mark()
        answer = self._check(task, call, specs, result)
        self._apply_log(result)
        if result.blind and SKIP_IF_UNINFORMATIVE_TAG not in task.case.tags:
            result.unchecked = True
        if result.status == "error" and (name := find_replacement(call.op, self._kernels)) not in (None, call.op):
            result.notes.append(f"the kernel for {name} ran; if {call.op} is called otherwise, give it its own --impl")
        if result.status == "fail" and NEIGHBOUR_TAG in task.case.tags:
            result.notes.append(_NEIGHBOUR_NOTE)
        result.seconds = round(time.perf_counter() - runner.preparing_seconds - started, 4)
        if task.mode != "eager" and result.status in ("fail", "error") and runner.compiler_problem == "":
            from goldens.execution.base.compiling import runs_only_eager_kernels

            # Generated code or a captured graph that went wrong may have written anywhere in this process's memory.
            self._may_be_corrupted |= not runs_only_eager_kernels(self._setup.backend)
        answer.needs_new_worker = runner.is_broken or (self._may_be_corrupted and (ends_unit or task.mode != "dynamic"))
        return answer

    def _check(self, task: ReplayTask, call: Call, specs: dict[str, TensorSpec], result: Result) -> Replayed:
        """Run the case and fill in ``result``. Any exception becomes its status and message.

        The returned answer also has the failing outputs, to be saved beside the run, if they fit the size limit.
        """
        answer = Replayed(result)
        try:
            attempt = self._prepare(task, call, specs, result)
            under_test = self._op_under_test(task)
            self._runner.check(under_test, attempt)
            answer.again = attempt.rerun_order
            if (
                result.status == "skip"
                and attempt.is_declined
                and not self._is_decline_acceptable(task, under_test, attempt)
            ):
                result.unchecked, result.message = True, f"{result.message}, {_REMEDY_FOR_DECLINED}"
            if 0 < sum(array.nbytes for array in attempt.wrong_tensors.values()) <= self._setup.keep_bytes:
                answer.outputs = write_outputs(task.case.name, task.mode, attempt.wrong_tensors)
        except CaseEnded as outcome:
            result.status, result.message = outcome.status, outcome.message
        except UnusableGolden as error:
            result.status, result.message = error.status, str(error)
        except Exception as error:
            result.status, result.message = (
                "error",
                str(error) if isinstance(error, GoldensError) else describe_exception(error),
            )
        return answer

    def _is_decline_acceptable(self, task: ReplayTask, under_test: OpUnderTest, attempt: Attempt) -> bool:
        """Return whether it is acceptable to skip a case that dynamo declined.

        It is if dynamo also declines torch's own op for this call. If it declines only the user's code, that code is
        unchecked.
        """
        case = task.case
        if is_function(case.op) or (self._setup.imports and any(map(is_extension_op, case.ops))):
            return False
        if not under_test.is_user_code:
            return True
        try:
            return self._runner.is_untraceable(self._torch_op_or_program(case, {}), attempt)
        except UnknownOperator:
            return False

    def _prepare(self, task: ReplayTask, call: Call, specs: dict[str, TensorSpec], result: Result) -> Attempt:
        """Read the golden, build the inputs, and return the attempt with the policy applied.

        The order matters. The golden is read before any skip, because no policy may hide an unusable golden. The inputs
        are built after the skips, because they may not fit in memory.

        Raises:
            CaseEnded: With the status "skip", if the policy skips the case or the case is for another chip.
            UnusableGolden: If the golden is missing, stale or corrupt.
        """
        golden = GoldenFile(task.golden, task.case.hash, task.outputs_digest)
        check_rules_known(golden.meta)
        result.golden, result.notes = task.outputs_digest, list(golden.meta.notes)
        for rule in self._policy.matching("skip", task.case, task.mode):
            result.policy = [str(rule)]
            raise CaseEnded("skip", rule.reason)
        if task.mode != "eager" and EAGER_ONLY_TAG in task.case.tags:
            raise CaseEnded("skip", "the case is only for eager mode")
        if not self._setup.any_soc and (reason := self._device.cannot_run(task.case.npu)):
            if not any(map(is_chip_name, task.case.npu.soc)):
                result.unchecked, reason = True, f"{reason}; no chip has that name, so write one such as Ascend910B"
            raise CaseEnded("skip", reason)
        try:
            inputs = self._inputs.build(call, specs, lambda digest: read_input(task.inputs[digest], digest))
        except MemoryError:
            raise GoldensError("its inputs do not fit this machine's memory; lower -j, or skip the case") from None
        check_inputs_match_golden(inputs, golden.meta.inputs)
        add_value_facts(result, specs, inputs, golden.meta)
        comparison_options, result.policy = comparison_options_for(
            self._policy, task.case, task.mode, self._device.name
        )
        repeats, rules = repeats_for(self._policy, task.case, task.mode, self._setup.repeat)
        batch, batch_rules = batch_for(self._policy, task.case, task.mode)
        result.policy += rules + batch_rules
        attempt = Attempt(call, specs, task.case.npu, golden, inputs, comparison_options, result, repeats=repeats)
        attempt.compare, attempt.batch = load_compare(call, task.code), batch
        attempt.is_timed, attempt.order = self._setup.timed, task.order
        return attempt

    def _op_under_test(self, task: ReplayTask) -> OpUnderTest:
        """Return what to call: the user's kernel for the whole case, or else the suite's function, op or program."""
        case = task.case
        if name := kernel_for_whole_case(case.ops, self._kernels):
            return self._kernels[name]
        if is_function(case.op) and task.code:
            return user_code.load_function(task.code, case.op.partition(":")[2])
        return self._torch_op_or_program(case, self._kernels)

    def _torch_op_or_program(self, case: CaseData, kernels: dict[str, OpUnderTest]) -> OpUnderTest:
        """Return the case's operator, or its program with ``kernels`` in place of the ops that they replace."""
        if is_program(case.op):
            return programs.as_op_under_test(case.call.programs[case.op], self._device.handle, kernels)
        return user_code.load_operator(case.op)

    def _apply_log(self, result: Result) -> None:
        """Make ``result`` an error if the case's output has a fallback notice. Attach the log's end to a bad result.

        ``CaseRunner`` detects work on the host with the profiler. A printed notice counts too, wherever it is in the
        output.
        """
        if notice := self._fallback_notice():
            if result.failures:  # keep these, so that an expected failure for the fallback does not hide them
                result.flaws = (*mismatches_of(result), mismatch_of_message(f"{CPU_FALLBACK_MESSAGE}: {notice}"))
            result.status, result.failures, result.message = "error", [], f"{CPU_FALLBACK_MESSAGE}: {notice}"
            result.time = None
            self._runner.is_broken = True  # this process would not print the notice for this op again
        if result.status not in OK_STATUSES:
            result.log = self._log.tail(_LOG_TAIL_BYTES)
