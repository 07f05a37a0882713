"""``Search``: the state of ``goldens shrink``, and the test of whether a simpler call still fails.

The shrinking passes offer candidate calls to ``Search.attempt``. A candidate has no golden yet. So it is first recorded
on the CPU, and then replayed on the device under test. A *place* is the path to a tensor in the arguments.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from goldens.arrays.content import Array
from goldens.errors import GoldensError
from goldens.model.case import CaseData
from goldens.model.golden import OWN_RESULT_FAILS
from goldens.model.ops import is_function, is_function_or_program
from goldens.model.signatures import Parameter
from goldens.model.tasks import BatchTask, Blob, DryRunResult, Recorded, RecordTask, ReplayTask, Source
from goldens.mutation.contracts.validity import rejection_of
from goldens.mutation.mutable_call import OUT, Key, MutableCall, Place
from goldens.mutation.operand import Operand
from goldens.mutation.parameters import parameters_of
from goldens.mutation.shrink.failure_signature import FailureSignature, failure_signature_of
from goldens.mutation.validator import SerializedCase, Validator, serialize_call
from goldens.store.golden_file import GoldenFile
from goldens.workers.clients import WorkerClient

_NO_SIZE_LIMIT = 2**62


class OutOfTime(Exception):
    """The search has passed its deadline."""


@dataclass
class ShrinkSetup:
    """The case to shrink, with a CPU worker that records candidates and a device worker that replays them."""

    cpu: WorkerClient
    device: WorkerClient
    case: CaseData
    mode: str  # the replay mode in which the case fails
    code: Source | None  # the Python suite that defines the case's functions, if it uses any


class Search:
    """The smallest failing call found so far, and the means to try other calls.

    The methods that use a worker raise ``OutOfTime`` after the deadline.

    Attributes:
        best: The smallest call so far that fails like the original case.
        failure_signature: How ``best`` fails.
        findings: Sentences for the user about what ``best`` needs in order to fail, by topic.
    """

    def __init__(
        self,
        setup: ShrinkSetup,
        call: MutableCall,
        failure_signature: FailureSignature,
        deadline: float,
        on_progress: Callable[[MutableCall], None],
    ) -> None:
        """Start from ``call``, which fails as ``failure_signature`` says.

        ``deadline`` is a value of ``time.monotonic()``. ``on_progress`` is called with each new best call.
        """
        self._setup, self._original_failure = setup, failure_signature
        self._deadline, self._on_progress = deadline, on_progress
        self._validator = Validator(setup.cpu, setup.code, _NO_SIZE_LIMIT)
        self._outcomes: dict[tuple[object, ...], FailureSignature | None] = {}  # by hash, NPU options and batch
        self.best, self.failure_signature = call, failure_signature
        self.findings: dict[str, str] = {}
        self._tracked_outs = self._outs_to_track(call)

    @property
    def cases_tried(self) -> int:
        """The number of different cases that have been tried."""
        return len(self._outcomes)

    def confirm_failure(self) -> bool:
        """Return whether the starting call fails like the original case against a new golden. Ignore the deadline."""
        deadline, self._deadline = self._deadline, math.inf
        fails = self.attempt(self.best)
        self._deadline = deadline
        return fails

    def attempt(self, call: MutableCall, topic: str = "", finding: str = "") -> bool:
        """Try ``call``, and return whether it fails like the original case.

        If it does, it becomes ``best``, and the findings so far are cleared. If it passes, ``finding`` is kept under
        ``topic``, unless that topic has a finding already. Another failure says nothing, since it may hide this one.
        """
        call = self._with_outs_updated(call)
        failure_signature = self._failure_signature_of(call)
        if failure_signature and failure_signature.matches(self._original_failure):
            self.best, self.failure_signature, self.findings = call, failure_signature, {}
            self._on_progress(call)
            return True
        if finding and failure_signature and failure_signature.status == "pass":
            self.findings.setdefault(topic, finding)
        return False

    def parameters(self) -> dict[Key, Parameter]:
        """Return the op's parameter for each argument of the best call, and for each keyword that could be added."""
        return parameters_of(self.best, self._validator.signature(self.best.op))

    def accepts(self, call: MutableCall) -> bool:
        """Return whether the CPU accepts ``call``. Its ``out`` is ignored if ``attempt`` would reshape that."""
        self._check_time()
        return self._validator.accepts(call.without_argument(OUT) if self._tracked_outs else call)

    def result_of(self, call: MutableCall) -> Array | None:
        """Record ``call`` on the CPU, and return its result. Return None unless that is a single new tensor."""
        serialized = self._serialize(call)
        recorded = serialized and self._record(serialized)
        if not (serialized and recorded):
            return None
        golden = GoldenFile(Blob("a trial's golden", data=recorded.file), serialized.case.hash, recorded.outputs_digest)
        is_tensor = [returned.kind for returned in golden.meta.returned] == ["tensor"]
        return next(
            (golden.array(tensor) for tensor in golden.meta.tensors if tensor.name == "output" and is_tensor), None
        )

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTime

    def _serialize(self, call: MutableCall) -> SerializedCase | None:
        """Return ``call`` as a case, or None if it is not well-formed, or may be invalid although the CPU takes it.

        The case has the original name and tags, so that the same precision profiles of the policy apply. A copied
        function keeps its earlier names, so that the same kernel replaces it.
        """
        if rejection_of(call):
            return None
        try:
            serialized = serialize_call(call)
        except GoldensError:
            return None
        original = self._setup.case
        inner_ops = original.inner_ops if is_function(call.op) else serialized.case.inner_ops
        return serialized._replace(
            case=msgspec.structs.replace(serialized.case, name=original.name, tags=original.tags, inner_ops=inner_ops)
        )

    def _record(self, serialized: SerializedCase) -> Recorded | None:
        """Record a golden on the CPU. Return None if the worker refuses the case or its ``batch``, or dies."""
        self._check_time()
        case, cpu = serialized.case, self._setup.cpu
        code = self._setup.code if case.uses_code else None
        answer = cpu.ask(RecordTask(case, serialized.blobs, code))
        if not isinstance(answer, Recorded):
            return None
        task = BatchTask(
            case, serialized.blobs, code, Blob("a trial's golden", data=answer.file), answer.outputs_digest
        )
        return answer if not case.batch or isinstance(cpu.ask(task), DryRunResult) else None

    def _failure_signature_of(self, call: MutableCall) -> FailureSignature | None:
        """Record and replay ``call``, and return the outcome, or None if it has no usable golden. This is cached."""
        if not (serialized := self._serialize(call)):
            return None
        case, setup = serialized.case, self._setup
        if (key := (case.hash, case.npu, case.batch)) not in self._outcomes:
            recorded = self._record(serialized)
            self._outcomes[key] = None
            # If the CPU fails its own golden, a correct kernel may fail it too. That would be a different failure.
            if recorded and (call is self.best or not _cpu_fails_its_golden(recorded)):
                golden = Blob("a trial's golden", data=recorded.file)
                code = setup.code if is_function(case.op) or case.has_compare_function else None
                task = ReplayTask(case, setup.mode, golden, recorded.outputs_digest, serialized.blobs, code)
                self._outcomes[key] = failure_signature_of(setup.device.ask(task))
        return self._outcomes[key]

    def _outs_to_track(self, call: MutableCall) -> dict[Place, bool]:
        """Find the ``out`` tensors that have their result's shape. For each, return whether the dtype matches too.

        What matches in the starting call is kept matching while the inputs shrink.
        """
        outs = _outs_of(call)
        results = self._validator.dry_run(call.without_argument(OUT)).results if outs else []
        return {
            place: out.dtype == dtype
            for (place, out), (dtype, shape) in zip(outs.items(), results)
            if out.shape == shape
        }

    def _with_outs_updated(self, call: MutableCall) -> MutableCall:
        """Return ``call`` with each tracked ``out`` in its result's shape, and dtype if that matched at first."""
        outs = _outs_of(call) if self._tracked_outs else {}
        results = self._validator.dry_run(call.without_argument(OUT)).results if outs else []
        fitted = {
            place: _reshaped_out(out, shape).cast(dtype if self._tracked_outs[place] else out.dtype)
            for (place, out), (dtype, shape) in zip(outs.items(), results)
            if place in self._tracked_outs and (out.shape != shape or out.dtype != dtype)
        }
        return call.with_changes(fitted) if fitted else call


def _cpu_fails_its_golden(recorded: Recorded) -> bool:
    return any(note.startswith(OWN_RESULT_FAILS) for note in recorded.notes)


def _outs_of(call: MutableCall) -> dict[Place, Operand]:
    """Return the tensors in the ``out`` argument, by place. A function or a program is taken to have none."""
    return (
        {}
        if is_function_or_program(call.op)
        else {place: operand for place, operand in call.operands.items() if place[0] == OUT}
    )


def _reshaped_out(out: Operand, shape: tuple[int, ...]) -> Operand:
    """Return ``out`` with the new ``shape``. If the rank only falls by axes of size 1, the layout is kept."""
    while len(out.shape) > len(shape) and 1 in out.shape:
        out = out.without_axis(out.shape.index(1))
    return out.reshaped(shape)
