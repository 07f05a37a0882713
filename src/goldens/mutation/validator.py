"""Checking whether a changed call is valid, by a dry run on the CPU.

``generate`` and ``shrink`` know nothing about any op, so they try each call. The dry run happens in a worker process,
because an invalid call may crash it. It gives a ``DryRunResult``, whose ``kind`` is empty if the call is accepted, and
otherwise a rejection reason from ``goldens.model.rejections``.
"""

import copy
from typing import NamedTuple
from weakref import WeakKeyDictionary

from goldens.arrays.content import Array
from goldens.errors import GoldensError
from goldens.model import rejections
from goldens.model.case import CaseData
from goldens.model.ops import is_function_or_program
from goldens.model.signatures import Signature
from goldens.model.tasks import (
    Answer,
    Blob,
    Died,
    DryRunResult,
    DryRunTask,
    PlainRunTask,
    Refused,
    SignatureTask,
    Source,
)
from goldens.model.values import CaseDict
from goldens.mutation import constraints
from goldens.mutation.contracts.validity import rejection_of
from goldens.mutation.mutable_call import MutableCall
from goldens.store.golden_file import write_input
from goldens.store.store import input_file
from goldens.suites.calls import parse_case
from goldens.workers.clients import WorkerClient

_SUITE = "trial"  # a placeholder: these cases are in no suite yet


class SerializedCase(NamedTuple):
    """A ``MutableCall`` that has been turned into a case, with the input files that it needs."""

    case: CaseData
    fields: CaseDict  # the case as a case file holds it
    files: dict[str, bytes]  # the content of the file of each stored input, by digest

    @property
    def blobs(self) -> dict[str, Blob]:
        """The stored inputs in the form that a worker's task takes, by digest."""
        return {digest: Blob(input_file(digest), data=file) for digest, file in self.files.items()}


def serialize_call(call: MutableCall) -> SerializedCase:
    """Serialize ``call`` as a case, in memory. Raise ``GoldensError`` if it is not a well-formed case."""
    stored: dict[str, Array] = {}
    fields = call.to_case_dict(stored)
    case = parse_case(_SUITE, call.op, fields, function_names=True)
    return SerializedCase(case, fields, {digest: write_input(values) for digest, values in stored.items()})


class Validator:
    """Runs calls on the CPU to see whether they are valid, and caches the answers."""

    def __init__(
        self, client: WorkerClient, code: Source | None, max_elements: int, plain_client: WorkerClient | None = None
    ) -> None:
        """Send the dry runs to the worker of ``client``.

        ``code`` is the Python suite that defines any functions that the calls use. A call that takes or makes a tensor
        of more than ``max_elements`` is rejected. ``plain_client`` is a worker that runs ATen's scalar kernels. If it
        is given, ``validate`` rejects a call on which the two workers disagree.
        """
        self._client, self._code, self._max_elements, self._plain_client = client, code, max_elements, plain_client
        self._signatures: dict[str, Signature] = {}
        self._dry_runs: WeakKeyDictionary[MutableCall, DryRunResult] = WeakKeyDictionary()

    def with_limit(self, max_elements: int) -> "Validator":
        """Return a validator like this one, with another limit on the size of a tensor."""
        other = copy.copy(self)
        other._max_elements, other._dry_runs = max_elements, WeakKeyDictionary()
        return other

    def signature(self, op: str) -> Signature:
        """Return the signature of ``op``. It is empty for a Python function, a program, or an op that the CPU lacks."""
        if op not in self._signatures:
            answer = None if is_function_or_program(op) else self._client.ask(SignatureTask(op))
            self._signatures[op] = answer if isinstance(answer, Signature) else Signature()
        return self._signatures[op]

    def accepts(self, call: MutableCall) -> bool:
        """Return whether ``dry_run`` gives no rejection reason for ``call``."""
        return not self.dry_run(call).kind

    def dry_run(self, call: MutableCall) -> DryRunResult:
        """Run ``call`` once, and return the dtype and shape of each result, or the rejection reason.

        The answer is cached for as long as this call object exists.
        """
        if call not in self._dry_runs:
            self._dry_runs[call] = self._ask_worker(call, full_check=False)[0]
        return self._dry_runs[call]

    def validate(self, call: MutableCall) -> tuple[DryRunResult, SerializedCase | None]:
        """Check fully that ``call`` makes a good case. Return the outcome, and the case or None if it is rejected.

        Unlike ``dry_run``, this computes a golden. So it also rejects a call whose result is undefined or random, for
        example, or whose golden is uninformative.
        """
        return self._ask_worker(call, full_check=True)

    def _ask_worker(self, call: MutableCall, full_check: bool) -> tuple[DryRunResult, SerializedCase | None]:
        """Serialize ``call`` and have the worker try it. Return the outcome, and the case if it is accepted."""
        if any(operand.layout.storage_length(operand.shape) > self._max_elements for operand in call.operands.values()):
            reason = f"it takes a tensor of over {self._max_elements:,} elements"
            return DryRunResult(rejections.TOO_LARGE, reason), None
        if rejection := rejection_of(call):
            return rejection, None
        try:
            serialized = serialize_call(call)
        except GoldensError as error:
            return DryRunResult(rejections.RAISES_ON_CPU, str(error)), None
        code = self._code if serialized.case.uses_code else None
        case, blobs, plain_results = serialized.case, serialized.blobs, None
        if full_check and self._plain_client and not constraints.has_given_results(call):
            plain = _outcome_of(self._plain_client.ask(PlainRunTask(case, blobs, code)))
            if plain.kind != (rejections.RAISES_ON_CPU if call.raises else ""):
                kind = rejections.KERNELS_DIFFER if plain.kind in ("", rejections.RAISES_ON_CPU) else plain.kind
                return DryRunResult(kind, f"with the plain kernels: {plain.reason or 'it does not raise'}"), None
            plain_results = None if call.raises else plain.arrays
        task = DryRunTask(case, blobs, code, full_check, self._max_elements, plain_results)
        outcome = _outcome_of(self._client.ask(task))
        return outcome, None if outcome.kind else serialized


def _outcome_of(answer: Answer) -> DryRunResult:
    """Return a worker's ``answer`` to a dry run. A crash, a timeout and a refusal become rejections."""
    if isinstance(answer, Died):
        return DryRunResult(rejections.CRASHES if answer.status == "crash" else rejections.TOO_SLOW, answer.message)
    if isinstance(answer, Refused):
        return DryRunResult(rejections.UNRECORDABLE, answer.message)
    assert isinstance(answer, DryRunResult)
    return answer
