"""``Attempt``, which holds the state of one case while it is replayed, and the exceptions that end it early.

replayer.py or a repro script creates an attempt, and case_runner.py runs it. A *verdict* is the judgement of one call.
A *result* is the final report on the case in one mode (eager, compiled or dynamic), which may cover several calls.
"""

from dataclasses import dataclass, field, replace

from goldens.arrays.content import Array
from goldens.compare.call import Golden, Observed, Verdict, judge_call
from goldens.compare.rule_table import is_outdated
from goldens.compare.rules import ComparisonOptions
from goldens.execution.calling import standard_form
from goldens.execution.calling.calls import OpUnderTest
from goldens.execution.replay import saved_statistics
from goldens.model.batch import BatchAxes
from goldens.model.case import Call
from goldens.model.inputs import Input
from goldens.model.npu import NpuOptions
from goldens.model.results import Failure, Mismatch, Repeats, Result, Status, describe_profile
from goldens.model.tasks import CallOrder
from goldens.model.values import TensorSpec


class CaseEnded(Exception):
    """Ends a case early, with a ``status`` such as "error" or "skip" and a ``message`` for the user.

    ``mismatches`` lists anything else that was wrong, so that an expected failure for this status cannot hide it.
    """

    def __init__(self, status: Status, message: str = "", mismatches: tuple[Mismatch, ...] = ()) -> None:
        self.status, self.message, self.mismatches = status, message, mismatches


class RunAgain(Exception):
    """Ends a case that cannot be judged in this process. It must run in a new process, with its calls in ``order``."""

    def __init__(self, order: CallOrder) -> None:
        self.order = order


@dataclass
class Attempt:
    """One case in one mode. ``CaseRunner.check`` fills in ``result`` and the fields after ``order``."""

    call: Call
    specs: dict[str, TensorSpec]  # the dtype and layout of each input tensor, by argument position
    options: NpuOptions
    golden: Golden
    inputs: dict[str, Input]  # the values of the buffers behind those tensors
    comparison_options: ComparisonOptions  # the tolerances and precision profiles that the policy allows
    result: Result
    upstream: dict[int, Array] = field(default_factory=dict)  # incoming gradients, by the index of the output
    repeats: Repeats = Repeats()  # how many calls to judge, and whether their bits must be equal
    compare: OpUnderTest | None = None  # the case's function that puts a result into a standard form
    batch: BatchAxes | None = None  # set if the policy demands the same bits for a row in any batch
    is_timed: bool = False
    order: CallOrder = "other_first"  # which input values come first; other_values.py explains the orders
    wrong_tensors: dict[str, Array] = field(default_factory=dict)  # the values of the tensors that failed, by name
    is_declined: bool = False  # dynamo refused to trace the call, or found nothing to compile
    rerun_order: CallOrder | None = (
        None  # if set, the case must also run in a new process, with its calls in this order
    )

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shape of each input."""
        return tuple(spec.shape for spec in self.specs.values())

    def in_standard_form(self, observed: Observed) -> tuple[Observed, list[Failure]]:
        """Return what a call on this attempt's inputs did, after the case's ``compare`` if it has one.

        The failures say why ``compare`` could not be applied. If there are any, the call has no returned values.
        """
        if not (raw := self.golden.meta.raw):
            return observed, []
        assert self.compare
        statistics = saved_statistics.in_recorded_form(self.golden.meta, observed.arrays)
        observed = replace(observed, arrays=observed.arrays | statistics)
        return standard_form.in_standard_form(self.compare, self.call, self.specs, self.inputs, raw, observed)

    def judge(self, observed: Observed, random_results: list[dict[str, Array]] | None = None) -> Verdict:
        """Return the verdict on one call that had the case's own input values and returned normally.

        The statistics that a normalisation op returns are first converted, in ``observed``, to the form that the CPU
        gives. If the case has ``compare``, its outputs are judged in place of the returned values. If
        ``random_results`` is given, the random tensors are appended to it, to be judged with those of other calls.

        Raises:
            CaseEnded: With the status "fail", if the golden says that the call must raise.
        """
        meta = self.golden.meta
        if meta.raised:
            expectation = f"the call must raise {meta.raised.type} ({meta.raised.message})"
            raise CaseEnded("fail", f"{expectation}, but returned a value")
        if not meta.raw:  # otherwise ``in_standard_form`` converts them
            observed.arrays |= saved_statistics.in_recorded_form(meta, observed.arrays)
        observed, failures = self.in_standard_form(observed)
        verdict = judge_call(self.golden, observed, self.specs, self.inputs, self.comparison_options, random_results)
        if failures:  # they replace the first failure, which says only that the outputs of ``compare`` are missing
            verdict.failures[:1] = failures
        return verdict

    def report(self, verdict: Verdict) -> None:
        """Write ``verdict`` into the result, and keep the tensors that failed.

        A verdict without failures is a "skip", not a "pass", if the golden is uninformative (a wrong result would pass
        too).
        """
        result = self.result
        result.status = "fail" if verdict.failures else "pass"
        result.outputs, result.failures = verdict.outputs, verdict.failures
        result.message = "\n".join(f"{failure.tensor}: {failure.message}" for failure in verdict.failures)
        result.outdated = any(is_outdated(*rule) for rule in self.golden.meta.rules().items())
        result.blind = bool(verdict.uninformative_reason and not verdict.failures)
        if result.blind:
            result.status, result.message = "skip", verdict.uninformative_reason
        if verdict.profile:
            result.profile = verdict.profile
            result.notes.append(describe_profile(verdict.profile))
        self.wrong_tensors = verdict.wrong
