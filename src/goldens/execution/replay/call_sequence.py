"""Decide which calls one case gets, make them in order, and judge them.

One call is not enough to find a kernel that keeps state between calls. So a case can get two kinds of call:

- *Own* calls have the case's own input values. They are judged against the golden.
- Calls with *other values* come before and after the own calls. They have no golden. They expose a kernel or a captured
  graph that keeps using the values of an earlier call. other_values.py explains the possible orders.

A random case gets many own calls, under seeds from its hash. Their random tensors are judged together.

If the policy demands batch invariance, the calls of batch_invariance.py come last.

case_runner.py creates a ``CallSequence``, and supplies the functions that use the device. A *graph backend* is a
``torch.compile`` backend that captures kernel launches and replays them into the same buffers.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from goldens.arrays.content import Array, fast_digest
from goldens.compare.call import Observed, Verdict, judge_random
from goldens.compare.explain import POISON_BYTE
from goldens.execution.calling import memory_faults, seeding
from goldens.execution.calling.far_strides import DoesNotFit
from goldens.execution.replay import batch_invariance
from goldens.execution.replay.attempt import Attempt, CaseEnded, RunAgain
from goldens.execution.replay.other_values import OtherValuesResponse, other_inputs
from goldens.execution.replay.tally import Tally
from goldens.model.excuses import merge_mismatches, mismatch_of_message, mismatches_of, mismatches_of_failures
from goldens.model.results import UNCHECKED_STATUSES, Failure, Repeats, describe_profile
from goldens.model.tasks import Calling

_EXTRA_CALLS_IF_MEMORY_RETAINED = 4  # enough to see a buffer again if a kernel rotates among three buffers
_CALLS_TO_REACH_A_REPLAY = 3  # a graph backend warms up, then captures, and only then copies new inputs in
_STALE_NOTE = (
    "this is the result of an earlier call with other values: the kernel or graph does not read its new inputs"
)
_NO_OTHER_VALUES_NOTE = (
    "it did not take other values than the case's, so keeping an earlier call's inputs would go unseen"
)


class ReturnedCall(NamedTuple):
    """A call that returned normally."""

    observed: Observed
    own_results: memory_faults.Tensors  # the result tensors that share no storage with an input
    is_memory_retained: Callable[[], bool]  # whether the kernel still holds their memory; drop this tuple before asking
    problem: str  # why the result does not count as computed by the device, or "" if it does


class RaisedCall(NamedTuple):
    """A call that raised an exception."""

    error: BaseException
    side_effects: Callable[[], dict[str, str]]  # a function, because it reads from the device, which may be broken


@dataclass
class CallSequence:
    """Makes and judges all the calls of one attempt (one case in one mode).

    Attributes:
        attempt: The case. Its result is filled in.
        make_call: Makes one call with the inputs of the given attempt. The int is the call's number, counted from 1.
        judge_exception: Returns the status for an own call that raised. It is "pass" if the case expects that.
        as_outcome: Converts any exception to a status and a message.
        is_fault: Returns whether an exception means that the device failed, and not that the arguments were rejected.
        is_broken: Returns whether the device can no longer be used in this process.
        notify_parent: Tells the parent process what it must know if the next call kills this process.
        earlier: The results of earlier calls, which are kept alive to detect reuse of their memory.
        seed_generators: Seeds every random generator that the kernel may use.
        min_calls: The minimum number of own calls. It is also the number of calls with other values before them.
        may_keep_values: Whether the kernel or backend could keep values between calls. If not, only own calls are made.
        replays_graphs: Whether a graph backend is in use. It is allowed to reuse the memory of its results.
    """

    attempt: Attempt
    make_call: Callable[[Attempt, int], ReturnedCall | RaisedCall]
    judge_exception: Callable[[RaisedCall], CaseEnded]
    as_outcome: Callable[[BaseException], CaseEnded]
    is_fault: Callable[[BaseException], bool]
    is_broken: Callable[[], bool]
    notify_parent: Callable[[Calling], None]
    earlier: memory_faults.EarlierResults
    seed_generators: Callable[[int], None]
    min_calls: int
    may_keep_values: bool
    replays_graphs: bool = False
    _calls_made: int = 0
    _responses: list[OtherValuesResponse] = field(default_factory=list)  # what the calls with other values did
    _random_results: list[dict[str, Array]] = field(default_factory=list)  # the random tensors of each own call

    def run(self) -> None:
        """Make the calls in the attempt's order, and fill in its result.

        Raises:
            CaseEnded: If one call decides the case without a verdict on its values, for example by raising.
            RunAgain: If the first call with other values made the device fail.
        """
        attempt = self.attempt
        if not self.may_keep_values or attempt.golden.meta.raised or not attempt.inputs:
            self._judge_own_calls()
        elif attempt.order == "own_only":
            attempt.result.notes.append(_NO_OTHER_VALUES_NOTE)
            self._judge_own_calls()
        elif attempt.order == "own_first":
            self._with_own_values_first(self._attempt_with_other_values())
        else:
            self._with_other_values_first(self._attempt_with_other_values())
        # Wrong values do not stop this check, so that an expected failure for them cannot hide its outcome.
        has_verdict = attempt.result.outputs or attempt.result.status == "pass"
        # A second run replaces the result of this one, so the check is left to that run.
        if attempt.batch and has_verdict and not attempt.rerun_order and not self.is_broken():
            self._check_batch_invariance()

    def _check_batch_invariance(self) -> None:
        """Call the kernel on other arrangements of the batch, and add any failures to the result."""
        result = self.attempt.result
        earlier = mismatches_of(result) if result.status in ("fail", "error") else ()
        failures: list[Failure] = []
        warm_shapes = {self.attempt.shapes}

        def make_call(current: Attempt) -> Observed:
            """Return what the kernel does once it is warm. New shapes are first autotuned, or captured in a graph."""
            calls_to_warm = _CALLS_TO_REACH_A_REPLAY if self.replays_graphs else self.min_calls
            for _ in range(1 if current.shapes in warm_shapes else calls_to_warm):
                self.notify_parent(Calling((*earlier, *mismatches_of_failures(failures, {}))))
                observed = self._call_with_other_rows(current)
            warm_shapes.add(current.shapes)
            return observed

        for failure in batch_invariance.find_failures(self.attempt, make_call, self.is_broken):
            failures.append(failure)  # one by one, since ``make_call`` reads them
        if failures:
            messages = [f"{failure.tensor}: {failure.message}" for failure in failures]
            result.message = "\n".join([result.message] * bool(earlier) + messages)
            result.flaws = (*earlier, *mismatches_of_failures(failures, {})) if earlier else ()
            result.failures = [*result.failures, *failures]
            result.status = "error" if result.status == "error" else "fail"
            result.notes = [note for note in result.notes if note != describe_profile(result.profile)]
            result.profile = ""  # no profile passes this

    def _call_with_other_rows(self, current: Attempt) -> Observed:
        """Make one call on the inputs of ``current``, and return what it did. Raise ``CaseEnded`` if it went wrong."""
        self._calls_made += 1
        try:
            completed = self.make_call(current, self._calls_made)
        except Exception as error:
            raise self.as_outcome(error) from None
        if isinstance(completed, RaisedCall):
            raise self.judge_exception(completed)
        if completed.problem:
            raise CaseEnded("error", completed.problem)
        observed = copy.deepcopy(completed.observed) if self.replays_graphs else completed.observed
        self._poison_graph_results(completed.own_results)
        return observed

    def _attempt_with_other_values(self) -> Attempt:
        """Return a copy of the attempt that has other input values and other incoming gradients."""
        call = copy.copy(self.attempt.call)
        call.seed += 1  # the incoming gradients are generated from this seed
        return replace(self.attempt, call=call, inputs=other_inputs(self.attempt.inputs), upstream={})

    def _with_other_values_first(self, other: Attempt) -> None:
        """Call with the ``other`` values, judge the own calls, and if they pass, call with the other values again.

        If the calls with other values disagree, one of them was wrong, but there is no golden to say which. The attempt
        is then marked to run again in the order "own_first". The results of a random op cannot be compared in this way.
        """
        attempt, responses = self.attempt, self._responses
        responses.append(self._call_with_other_values(other, may_be_invalid=True))
        while len(responses) < self.min_calls and responses[-1].arrays:  # a call that raised has no arrays
            responses.append(self._call_with_other_values(other))
        self._judge_own_calls()
        attempt.result.notes += [_STALE_NOTE] * self._is_stale()
        if attempt.result.status == "pass" and not attempt.golden.meta.random_parameters():
            last = self._call_with_other_values(other)
            if not all(response.agrees_with(last, attempt.golden.meta) for response in responses):
                attempt.rerun_order = "own_first"
            elif not last.arrays:
                attempt.result.notes.append(_NO_OTHER_VALUES_NOTE)

    def _with_own_values_first(self, other: Attempt) -> None:
        """Repeat the order "other_first" with the two kinds of call swapped: own calls, ``other`` values, one own call.

        Each call that had other values in the first order now has the case's values, and is therefore judged.
        """
        other_calls = max(self.min_calls, self.attempt.repeats.calls)

        def before_call(judged_calls: int) -> None:
            for _ in range(other_calls if judged_calls == self.min_calls else 0):
                self._responses.append(self._call_with_other_values(other))

        self.attempt.repeats, self.attempt.is_timed = Repeats(), False
        self._judge_own_calls(self.min_calls + 1, before_call)
        self.attempt.result.notes += [_STALE_NOTE] * self._is_stale()

    def _is_stale(self) -> bool:
        """Return whether the tensors that failed are bit-for-bit the results of an earlier call with other values.

        Tensors that are constant apart from NaNs, such as all zeros, are ignored, because they could match by chance.
        """
        tensors = self.attempt.wrong_tensors
        numbers = {name: array[array == array] for name, array in tensors.items()}
        wrong = {name: fast_digest(tensors[name]) for name, array in numbers.items() if (array != array[:1]).any()}
        earlier = (
            {name: fast_digest(response.arrays[name]) for name in wrong.keys() & response.arrays}
            for response in self._responses
        )
        return bool(wrong) and wrong in earlier

    def _call_with_other_values(self, other: Attempt, may_be_invalid: bool = False) -> OtherValuesResponse:
        """Make one call with the inputs of ``other``, and return what it did. Nothing is judged.

        ``may_be_invalid`` says that no call has accepted these values yet. If the device then fails, the values may be
        the cause, so ``RunAgain`` is raised to run the case without them. A later device failure ends the case as an
        error.
        """
        self._calls_made += 1
        self.notify_parent(Calling(may_be_invalid=may_be_invalid))
        try:
            completed = self.make_call(other, self._calls_made)
        except CaseEnded as outcome:
            return OtherValuesResponse(events=[outcome.status])
        finally:
            self.notify_parent(Calling())
        if isinstance(completed, RaisedCall):
            if self.is_fault(completed.error):
                raise RunAgain("own_only") if may_be_invalid else self.as_outcome(completed.error)
            return OtherValuesResponse(events=[type(completed.error).__name__])
        observed, failures = other.in_standard_form(completed.observed)
        response = OtherValuesResponse.of(observed)
        response.events += filter(None, [completed.problem, *(failure.tensor for failure in failures)])
        self._poison_graph_results(completed.own_results)
        return response

    def _judge_own_calls(
        self, min_calls: int = 0, before_call: Callable[[int], None] = lambda judged_calls: None
    ) -> None:
        """Make and judge the own calls, and write the worst verdict and a summary into the result.

        At least ``min_calls`` calls are made, and more if the sequence, the backend or the case's repeats need them.
        Unless repeats were asked for, a wrong call ends the loop once that minimum is reached. A kernel that keeps a
        reference to its result's memory gets extra calls, to see whether it overwrites an earlier result.

        ``before_call`` runs before each call, and receives the number of calls judged so far.
        """
        attempt, repeats = self.attempt, self.attempt.repeats
        has_captured = any(response.arrays for response in self._responses)
        must_capture = self.replays_graphs and not has_captured
        min_calls = max(min_calls, _CALLS_TO_REACH_A_REPLAY if must_capture else self.min_calls)
        seeds = self._plan_seeds(min_calls)
        tally, needed, retains_memory = Tally(repeats), max(min_calls, repeats.calls, max(seeds, default=0) + 1), False
        while tally.calls < needed and not (tally.wrong_calls and repeats.calls == 1 and tally.calls >= min_calls):
            before_call(tally.calls)
            if tally.calls in seeds:
                self.seed_generators(seeds[tally.calls])
            if tally.mismatches or (tally.calls and repeats.calls > 1):
                self.notify_parent(Calling(tally.mismatches))
            self._calls_made += 1
            try:
                completed = self._judge_own_call(tally)
            except Exception as error:
                if isinstance(error, DoesNotFit) and not tally.calls:
                    raise
                if self._handle_call_without_verdict(error, tally):
                    break
                continue
            if retains_memory:
                self.earlier.hold(completed.own_results)
            self._poison_graph_results(completed.own_results)
            is_memory_retained = completed.is_memory_retained
            del completed  # drop our references to the results, so that only the kernel's remain
            if not retains_memory and not self.replays_graphs and is_memory_retained():
                needed, retains_memory = max(needed, tally.calls + _EXTRA_CALLS_IF_MEMORY_RETAINED), True
        if seeds and (results := self._random_results):
            _, second, last = seeds
            # If a call has no results, it has failed already. The others can still show wrong values.
            is_complete = len(results) == tally.calls > last
            repeated = [results[second], results[last]] if is_complete else []
            tally.add_joint(judge_random(attempt.golden, results[:last] if is_complete else results[:1], repeated))
        attempt.report(tally.worst or Verdict())
        tally.summarize_into(attempt.result)

    def _plan_seeds(self, warm_up_calls: int) -> dict[int, int]:
        """Return the seeds to set in a random case, each by the number of own calls before it.

        The first calls, in which a compiler may tune or capture, follow one seed. The others follow the next seed. One
        last call follows that seed again, and must repeat the first result that it gave.
        """
        meta = self.attempt.golden.meta
        if not (parameters := meta.random_parameters()):
            return {}
        needed = max(params["calls"] for params in parameters.values())
        calls = max(needed, warm_up_calls + 2, self.attempt.repeats.calls - 1)
        seed = seeding.seed_of(meta.hash)
        return {0: seed, warm_up_calls: seed + 1, calls: seed + 1}

    def _judge_own_call(self, tally: Tally) -> ReturnedCall:
        """Make one own call, add its verdict to ``tally``, and return the call.

        Raise ``CaseEnded`` instead if the call raised, should have raised, or was not computed by the device.
        """
        completed = self.make_call(self.attempt, self._calls_made)
        if isinstance(completed, RaisedCall):
            raise self.judge_exception(completed)
        if not self.replays_graphs:
            completed.observed.memory_faults += self.earlier.find_reuse(completed.own_results)
        if completed.problem and self.attempt.golden.meta.raised:
            raise CaseEnded("error", completed.problem)
        verdict = self.attempt.judge(completed.observed, self._random_results)
        if completed.problem:
            raise CaseEnded("error", completed.problem, mismatches_of_failures(verdict.failures, verdict.outputs))
        tally.add(verdict, self._calls_made)
        return completed

    def _handle_call_without_verdict(self, error: Exception, tally: Tally) -> bool:
        """Handle an own call that ended with ``error`` and has no verdict. Return whether to stop making calls.

        Without repeats, or if the golden is unusable, this one call decides the case, and its ``CaseEnded`` is raised.
        The same holds for a skip when nothing was wrong before. But a skip or an expected exception never hides an
        earlier wrong call: the calls just stop. With repeats, any other call is counted in ``tally``, and the calls go
        on unless the device is broken.
        """
        ending, result = self.as_outcome(error), self.attempt.result
        tally.mismatches = merge_mismatches([*tally.mismatches, *ending.mismatches])
        decides_case = self.attempt.repeats.calls == 1 or ending.status in UNCHECKED_STATUSES
        if ending.status in ("skip", "pass") and tally.wrong_calls and decides_case:
            return True
        if decides_case or (ending.status == "skip" and not tally.mismatches):
            result.notes += [f"this was call {self._calls_made}"] * bool(tally.calls)
            result.flaws = (*tally.mismatches, mismatch_of_message(ending.message)) if tally.mismatches else ()
            raise ending
        if ending.status != "skip":
            tally.add_without_verdict(ending.status, ending.message, self._calls_made)
        return ending.status == "skip" or self.is_broken()

    def _poison_graph_results(self, results: memory_faults.Tensors) -> None:
        """Under a graph backend, overwrite ``results`` with a known byte after they have been read.

        A graph's output buffers are never freed, so the filling of free memory does not reach them. Without this, a
        replay that did nothing would leave the previous, correct values there.
        """
        for tensor in results.values() if self.replays_graphs else ():
            if 0 not in tensor.stride():  # an expanded tensor cannot be written to
                pattern = torch.full((tensor.nbytes,), POISON_BYTE, dtype=torch.uint8)
                tensor.detach().copy_(pattern.view(tensor.dtype).view(tensor.shape))
