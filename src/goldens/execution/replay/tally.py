"""Combine the verdicts on all the judged calls of one case into one result.

call_sequence.py may judge several calls for a case: because of ``--repeat`` or the policy, because the case is
compiled, or because the kernel keeps its result's memory. A *verdict* is the judgement of what one call returned.
"""

import math
from dataclasses import dataclass, field

from goldens.compare.call import Verdict
from goldens.model.excuses import merge_mismatches, mismatch_of_message, mismatches_of_failures
from goldens.model.results import Mismatch, Repeats, Result, Status


@dataclass
class Tally:
    """A running summary of the judged calls of one case."""

    repeats: Repeats  # how many calls were asked for, and whether their bits must be equal
    calls: int = 0  # the number of judged calls
    wrong_calls: list[int] = field(default_factory=list)  # their numbers among all the case's calls, counted from 1
    first_call_passed: bool = False  # the first judged call had no failure
    worst: Verdict | None = None  # the worst verdict so far, or None if no call has had a verdict
    mismatches: tuple[Mismatch, ...] = ()  # from all calls, so that an expected failure in one cannot hide another
    # The first message for each status, from the calls without a verdict.
    _messages: dict[Status, str] = field(default_factory=dict)
    _digests: set[tuple[str, ...]] = field(default_factory=set)  # one tuple of output digests for each distinct result

    def add(self, verdict: Verdict, number: int) -> None:
        """Count ``verdict``, which is on the call with the given ``number``."""
        self.first_call_passed |= not self.calls and not verdict.failures
        self.calls += 1
        self.wrong_calls += [number] * bool(verdict.failures)
        self._digests.add(tuple(output.digest for output in verdict.outputs.values()))
        if verdict.failures:
            self.mismatches = merge_mismatches(
                [*self.mismatches, *mismatches_of_failures(verdict.failures, verdict.outputs)]
            )
            # These arrays are views of the call's results, which must be freed before the next call.
            verdict.wrong = {name: array.copy() for name, array in verdict.wrong.items()}
        self.worst = max(self.worst or verdict, verdict, key=_severity)

    def add_joint(self, verdict: Verdict) -> None:
        """Add the ``verdict`` on the random tensors, which is on all the calls together."""
        self.mismatches = merge_mismatches(
            [*self.mismatches, *mismatches_of_failures(verdict.failures, verdict.outputs)]
        )
        self.worst = self.worst or Verdict()
        self.worst.include(verdict)

    def add_without_verdict(self, status: Status, message: str, number: int) -> None:
        """Count a repeated call that has only a ``status`` and a ``message``, for example because it raised."""
        self.calls += 1
        if status != "pass":
            self.wrong_calls.append(number)
            self.mismatches = merge_mismatches([*self.mismatches, mismatch_of_message(message)])
            self._messages.setdefault(status, message)

    def summarize_into(self, result: Result) -> None:
        """Add the summary of all the calls to ``result``, which must already hold the worst verdict.

        Without repeats, this only adds a note and the mismatches. With repeats, it also adds the counts, and any wrong
        call makes the result a failure or an error. Correct calls with different bits get a note, or fail if the policy
        says so.
        """
        if self.repeats.calls == 1:
            if self.wrong_calls and self.first_call_passed:
                result.notes.append(f"this was call {self.wrong_calls[0]}; an earlier call with these values was right")
            if len(self.wrong_calls) > 1:
                result.flaws = self.mismatches
            return
        result.calls, result.wrong_calls, result.flaws = self.calls, len(self.wrong_calls), self.mismatches
        if self.wrong_calls:
            count = f"{len(self.wrong_calls)} of {self.calls} calls were wrong, first call {self.wrong_calls[0]}"
            judged = [result.message] if result.failures else []
            result.message = "\n".join([*self._messages.values(), *judged, count])
            result.status = "error" if "error" in self._messages else "fail"
        elif len(self._digests) > 1:
            result.variants = len(self._digests)
            finding = f"every call was right, but not the same bits: {result.variants} results in {self.calls} calls"
            if self.repeats.need_same_bits:
                result.status, result.message = "fail", f"the calls differ, which the policy forbids\n{finding}"
            else:
                result.notes.append(finding)


def _severity(verdict: Verdict) -> tuple[int, bool, float, int]:
    """Return a key that is larger for a worse verdict.

    It compares the number of failures, then whether the golden is uninformative, then the highest score (the share of
    the error budget used), and then the number of wrong elements.
    """
    score = max(
        (math.inf if output.score is None else output.score for output in verdict.outputs.values()), default=math.inf
    )
    return (
        len(verdict.failures),
        bool(verdict.uninformative_reason),
        score,
        sum(failure.count for failure in verdict.failures),
    )
