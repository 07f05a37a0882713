"""The verdicts on each call of one case, added up to its result."""

import math
from dataclasses import dataclass, field

from goldens.compare.call import Verdict
from goldens.model.results import Repeats, Result


@dataclass
class Tally:
    repeats: Repeats
    calls: int = 0
    wrong_calls: list[int] = field(default_factory=list)  # by number, from 1
    worst: Verdict | None = None  # None if every call raised, or was meant to
    wrong_refusal: str = ""  # what the first call did that did not raise as it must
    _digests: set[tuple[str, ...]] = field(default_factory=set)

    def add(self, verdict: Verdict) -> None:
        self.calls += 1
        self.wrong_calls += [self.calls] * bool(verdict.failures)
        self._digests.add(tuple(it.digest for it in verdict.outputs.values()))
        if self.repeats.calls > 1:  # they are views of the call's results, which must be let go before the next
            verdict.wrong = {name: array.copy() for name, array in verdict.wrong.items()}
        self.worst = max(self.worst or verdict, verdict, key=_badness)

    def add_refusal(self, problem: str) -> None:
        """Of a call that must raise. There is no `problem` if it did."""
        self.calls += 1
        self.wrong_calls += [self.calls] * bool(problem)
        self.wrong_refusal = self.wrong_refusal or problem

    def add_to(self, result: Result) -> None:
        """`result` already has the worst verdict."""
        if self.repeats.calls == 1:
            is_late = bool(self.wrong_calls) and self.calls > 1
            result.notes += [f"this was call {self.calls}; the calls before it were right"] * is_late
            return
        result.calls, result.wrong_calls = self.calls, len(self.wrong_calls)
        if self.wrong_calls:
            count = f"{len(self.wrong_calls)} of {self.calls} calls were wrong, first call {self.wrong_calls[0]}"
            result.status, result.message = "fail", f"{self.wrong_refusal or result.message}\n{count}"
        elif len(self._digests) > 1:
            result.variants = len(self._digests)
            finding = f"every call was right, but not the same bits: {result.variants} results in {self.calls} calls"
            if self.repeats.need_same_bits:
                result.status, result.message = "fail", f"{finding}, which the policy forbids"
            else:
                result.notes.append(finding)


def _badness(verdict: Verdict) -> tuple[bool, bool, float]:
    scores = [math.inf if it.score is None else it.score for it in verdict.outputs.values()]
    return bool(verdict.failures), bool(verdict.blindness), max(scores, default=math.inf)
