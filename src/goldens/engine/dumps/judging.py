"""`goldens replay --dump`: judges the results in msprobe's dumps against the goldens of their cases. No op runs.

A case finds its call by name. The call is then made into a case again, from the dump's own inputs. Its result is judged
only if that case has the same hash, so a verdict is always about the very inputs of its golden.

A dump shows only what a call returned. So aliasing, strides, and writes to other arguments are not judged.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from goldens.arrays import dtypes
from goldens.arrays.content import Array, fast_digest, raw_bytes
from goldens.compare import structure
from goldens.compare.call import Golden, Verdict, check_rules_known, judge_tensors, normalize_bool_bytes
from goldens.compare.options import batch_for, comparison_options_for, repeats_for
from goldens.compare.rule_table import is_outdated
from goldens.engine.dumps.calls import DumpedCall, dumped_call
from goldens.engine.dumps.reading import Dump, has_values, is_tensor, tensor_nodes
from goldens.engine.session import JudgedCase, Session
from goldens.errors import GoldensError, Missing, Stale, Unrecordable, UnusableGolden, first_and_more
from goldens.model.case import CaseData
from goldens.model.golden import Expectation, Returned
from goldens.model.inputs import Input, InputCache, check_inputs_match_golden
from goldens.model.policy import Policy
from goldens.model.redaction import redact, without_home
from goldens.model.results import UNCHECKED_STATUSES, Failure, Result, describe_profile
from goldens.model.tasks import Ready
from goldens.model.traits import SKIP_IF_UNINFORMATIVE_TAG, new_result
from goldens.model.value_facts import add_value_facts
from goldens.model.values import RECIPE_KINDS, Json
from goldens.store.golden_file import GoldenFile, write_outputs

MODE = "eager"  # msprobe watches calls of the Python API
_NEEDS_VALUES = "dump with the task 'tensor' and capture that dump, or replay the case on a device"


class DumpJudge:
    """Judges the ``cases`` that ``session`` has planned, by the results in ``dumps``.

    Attributes:
        source: Stands for a worker in the run file. Its environment has only the device that the results were on.
        cases: The cases in the order of their calls, so that the first failure in a run is the earliest.
    """

    def __init__(self, session: Session, cases: Sequence[CaseData], dumps: Sequence[Dump]) -> None:
        self._session, self._dumps = session, dumps
        self._device = next((device for device in map(Dump.device, dumps) if device != "cpu"), "cpu")
        self.source = Ready({"device": self._device, "source": "msprobe dump"}, "")
        self._policy = Policy(session.rules, self.source.environment, "", set())
        self._calls: dict[str, list[tuple[int, Dump]]] = defaultdict(list)  # by name: its number, and its dump
        numbers = itertools.count()
        for dump in dumps:
            for name in dump.calls:
                self._calls[name].append((next(numbers), dump))
        self.cases = sorted(cases, key=lambda case: min((number for number, _ in self._find(case)), default=math.inf))

    def _find(self, case: CaseData) -> list[tuple[int, Dump]]:
        """Return the number and the dump of each call that has the name of ``case``."""
        place, _, name = case.name.partition("/")[2].rpartition("/")
        return [(number, dump) for number, dump in self._calls.get(name, ()) if dump.is_at(place)]

    def notes(self) -> list[str]:
        """Return the run's notes: where its results are from, any damage, and which calls no case stands for."""
        folders = first_and_more([str(dump.folder) for dump in self._dumps])
        notes = [f"no op ran; the results are those in {folders}"]
        notes += [message for dump in self._dumps for message in (dump.damage, *dump.notes()) if message]
        found = {number for case in self.cases for number, _ in self._find(case)}
        for phase in ("forward", "backward"):
            others = sorted(
                (number, dump.case_name(name))
                for name, calls in self._calls.items()
                for number, dump in calls
                if name.endswith(phase) and number not in found
            )
            if others:
                names = first_and_more([name for _, name in others])
                notes.append(f"not judged, since no selected case stands for them: the {phase} calls {names}")
        return list(map(without_home, notes))

    def results(self) -> Iterator[JudgedCase]:
        """Yield the result of each case. If several dumps have a call with its very inputs, the worst one counts."""
        for case in self.cases:
            attempts = [self._judge(case, dump) for _, dump in self._find(case)] or [self._judge(case, None)]
            result, wrong = max(attempts, key=lambda attempt: _rank(attempt[0]))
            self._policy.apply_expected_failures(case, result)
            result.message = redact(result.message)
            size = sum(array.nbytes for array in wrong.values())
            is_kept = result.status == "fail" and 0 < size <= self._session.pool.setup.keep_bytes
            yield JudgedCase(result, self.source, write_outputs(case.name, MODE, wrong) if is_kept else None)

    def _judge(self, case: CaseData, dump: Dump | None) -> tuple[Result, dict[str, Array]]:
        """Return the result of ``case`` by its call in ``dump``, and the values of the tensors that failed."""
        result = new_result(case, MODE, "skip")
        try:
            task = self._session.task(case, MODE)
            golden = GoldenFile(task.golden, case.hash, task.outputs_digest)
            check_rules_known(golden.meta)
            result.golden, result.notes = task.outputs_digest, list(golden.meta.notes)
            for rule in self._policy.matching("skip", case, MODE):
                result.policy, result.message = [str(rule)], rule.reason
                return result, {}
            if dump is None:
                raise Missing("the dump has no call of this name; name the whole dump that it was captured from")
            call = _same_call(case, dump)
            inputs = InputCache().build(case.call, case.call.tensors(), lambda key: raw_bytes(call.stored[key]))
            check_inputs_match_golden(inputs, golden.meta.inputs)
            add_value_facts(result, case.call.tensors(), inputs, golden.meta)
            verdict = self._verdict(case, golden, inputs, _read_results(dump, call, result), result)
            return result, verdict.wrong
        except UnusableGolden as error:
            result.status, result.message = error.status, str(error)
        except Unrecordable as error:
            result.unchecked, result.message = True, str(error)
        except GoldensError as error:
            result.status, result.message = "corrupt", str(error)
        return result, {}

    def _verdict(
        self, case: CaseData, golden: Golden, inputs: dict[str, Input], values: list[tuple[str, Array]], result: Result
    ) -> Verdict:
        """Judge the kind and the ``values`` of each result of a call. Fill in ``result``, and return the verdict."""
        meta, before = golden.meta, {position: base.values for position, base in inputs.items()}
        comparison_options, result.policy = comparison_options_for(self._policy, case, MODE, self._device)
        if len(values) != len(meta.returned):
            verdict = Verdict([Failure("output", f"expected {len(meta.returned)} results, found {len(values)}")])
        else:
            golden = _WithReturnedInputs(golden, before)
            names = [leaf.same_as if leaf.same_as in golden.written else leaf.name for leaf in meta.returned]
            arrays = {name or "": array for name, (kind, array) in zip(names, values) if kind != "None"}
            found = [Returned(leaf.name, kind) for leaf, (kind, _) in zip(meta.returned, values)]
            failures, arrays = structure.check_and_conform(golden.meta, found, arrays, before)
            verdict = judge_tensors(golden, normalize_bool_bytes(arrays, inputs), comparison_options, before)
            if failures:
                verdict.failures, verdict.profile = failures + verdict.failures, ""
        result.outputs, result.failures, result.profile = verdict.outputs, verdict.failures, verdict.profile
        result.outdated = any(is_outdated(*rule) for rule in meta.rules().items())
        result.notes += [describe_profile(verdict.profile)] if verdict.profile else []
        if verdict.failures:
            result.status = "fail"
            result.message = "\n".join(f"{failure.tensor}: {failure.message}" for failure in verdict.failures)
        elif verdict.uninformative_reason:
            result.blind, result.message = True, verdict.uninformative_reason
            result.unchecked = SKIP_IF_UNINFORMATIVE_TAG not in case.tags
        elif not verdict.outputs:
            result.message = "the call returns nothing, and msprobe does not save what it writes; replay it on a device"
        elif rules := repeats_for(self._policy, case, MODE, 1)[1] + batch_for(self._policy, case, MODE)[1]:
            result.unchecked, result.policy = True, result.policy + rules
            result.message = "its result is right, but the policy asks for further calls; replay it on a device"
        else:
            result.status = "pass"
            if unseen := [tensor.name for tensor in meta.tensors if tensor.name not in verdict.outputs]:
                result.notes.append(f"not judged, since a dump has only what a call returns: {', '.join(unseen)}")
        return verdict


def _rank(result: Result) -> tuple[bool, bool, bool, float]:
    """Return a key for choosing among the results of one case. A failure is highest, and other inputs are lowest."""
    is_unchecked = result.unchecked or result.status in UNCHECKED_STATUSES
    return result.status == "fail", result.status != "stale", is_unchecked, result.score


def _same_call(case: CaseData, dump: Dump) -> DumpedCall:
    """Return the call of ``dump`` that has the name of ``case``, after checking that it has the same hash.

    Raises ``Stale`` if it has not, and ``Unrecordable`` if either of the two lacks the real values of an input.
    """
    if any(kind in spec.source for spec in case.call.tensors().values() for kind in RECIPE_KINDS):
        raise Unrecordable("recipes", f"the case has random inputs, and not those of the dump; {_NEEDS_VALUES}")
    call = dumped_call(case.suite, dump, case.name.rpartition("/")[2])
    if "recipes" in call.case.tags:
        raise Unrecordable("recipes", f"the dump has only statistics of the call's inputs; {_NEEDS_VALUES}")
    if call.case.hash != case.hash:
        raise Stale(
            "this call in the dump has other inputs than its case, so its result was not judged; "
            "run `goldens capture --dump` and `goldens record` on this dump"
        )
    return call


def _read_results(dump: Dump, call: DumpedCall, result: Result) -> list[tuple[str, Array]]:
    """Return the kind (as in ``Returned``) and the values of each result of ``call``. Note their device in ``result``.

    Raises ``Unrecordable`` if the dump does not have them, and ``GoldensError`` if a file is missing or damaged.
    """
    if call.results is None:
        raise Unrecordable("no result", "the dump has no result: the call never ended, or data_mode left results out")
    if not all(map(has_values, tensor_nodes(call.results))):
        raise Unrecordable("no result", f"the dump has only statistics of the call's results; {_NEEDS_VALUES}")

    def read(value: Json) -> tuple[str, Array]:
        if is_tensor(value):
            saved = dump.tensor(value)
            result.device = result.device or saved.device
            return "tensor", np.asarray(saved.values, order="C")
        if isinstance(value, dict) and isinstance(value.get("value"), (int, float)):
            return "number", np.asarray(value["value"])
        return "None", np.empty(0)

    return list(map(read, call.results))


class _WithReturnedInputs(Golden):
    """A golden that asks for no aliasing, and has a tensor for each result that should be an unchanged input.

    ``dropout`` outside training, for example, returns its input. A replay checks that by the address. A dump has only
    values, which must then equal those of the input in ``before``.

    Attributes:
        written: The names of the original golden's tensors, among which are the inputs that the call writes.
    """

    def __init__(self, golden: Golden, before: dict[str, Array]) -> None:
        self._golden, meta = golden, golden.meta
        self.written = {tensor.name for tensor in meta.tensors}
        unwritten = {position: values for position, values in before.items() if position not in self.written}
        self._inputs = {leaf.name: unwritten[leaf.same_as] for leaf in meta.returned if leaf.same_as in unwritten}
        exact = [
            Expectation(name, dtypes.name_of(values.dtype), values.shape, fast_digest(values), "exact", 2)
            for name, values in self._inputs.items()
        ]
        returned = [Returned(leaf.name, leaf.kind) for leaf in meta.returned]
        self.meta = replace(meta, returned=returned, tensors=[*meta.tensors, *exact])

    def array(self, tensor: Expectation, fact: str | None = None) -> Array:
        return self._inputs[tensor.name] if tensor.name in self._inputs else self._golden.array(tensor, fact)
