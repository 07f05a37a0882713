"""Compute the golden of one case on the CPU.

The steps are: run and trace the call (native_run.py), choose a rule for each resulting tensor (budgets/), and write the
golden. These terms are used below:

- The *reference* is the code that computes the expected result: the case's op, or a function or program that the case
  names in its place.
- A *record* (``Expected``) holds one tensor's recorded values, and all that its rule needs in order to judge a result.
- A *score* is the share of its error budget that a result uses. A score above 1 fails.
- An *opaque* step of a trace is one whose inner ops cannot be seen, such as a custom op or NumPy code.
"""

import dataclasses
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from goldens.arrays.content import Array, fast_digest
from goldens.arrays.dtypes import name_of
from goldens.compare import blindness
from goldens.compare import call as judging
from goldens.compare.rule_table import rule_of
from goldens.compare.rules import ComparisonOptions, Expected, judge
from goldens.compare.rules.budget import Budgeted
from goldens.compare.rules.given import Given
from goldens.compare.rules.random import Random
from goldens.compare.sensitivity import COARSE, is_too_coarse, sensitivity_of
from goldens.errors import GoldensError, Unrecordable, describe_exception
from goldens.execution.base.tensors import HOST
from goldens.execution.budgets.rules.choose import choose_rules, may_lack_unique_result
from goldens.execution.budgets.rules.random_ops import cannot_judge
from goldens.execution.calling import calls, programs, seeding, user_code
from goldens.execution.calling.standard_form import load_compare
from goldens.execution.devices.base import host_environment
from goldens.execution.devices.cpu import Cpu
from goldens.execution.record.escapes import takes_result_out_of_torch
from goldens.execution.record.native_run import NativeRun, judged_tensors, run_and_describe, run_natively
from goldens.execution.record.raw_results import describe_raw_call
from goldens.execution.tracing.trace import Ref, Trace
from goldens.model.case import Call
from goldens.model.golden import GOLDEN_FORMAT, OWN_RESULT_FAILS, Expectation, GoldenMeta, InputState, Returned
from goldens.model.inputs import Input, InputCache, given_results
from goldens.model.ops import UNUSABLE_OP, is_function, is_function_or_program, is_program
from goldens.model.tasks import Recorded, RecordTask, Source
from goldens.store.golden_file import dataset_name, read_input, write_golden

_MAX_SCORE_TO_AGREE = 0.5  # this leaves half of the budget for a kernel that follows the reference
_MAX_STORED_SCORE = 1e38  # JSON has no infinity


class _InMemoryGolden(judging.Golden):
    """A golden that reads its arrays from the records themselves, so that it can judge before it is written."""

    def __init__(self, meta: GoldenMeta, expected: list[Expected]) -> None:
        self.meta, self._expected = meta, {record.name: record for record in expected}

    def array(self, tensor: Expectation, fact: str | None = None) -> Array:
        expected = self._expected[tensor.name]
        return expected.facts()[fact] if fact else expected.values


class Recorder:
    """Records cases one after another, and caches the inputs that they share."""

    def __init__(self) -> None:
        self._inputs = InputCache()
        self._environment = host_environment()

    def record(self, task: RecordTask) -> Recorded:
        """Compute the golden of the task's case. Return the bytes of its file with a summary; nothing is saved here.

        Raises:
            GoldensError: If the case cannot be recorded. This is ``Unrecordable`` if the call itself is the reason.
        """
        call = task.case.call
        if call.op == UNUSABLE_OP:
            raise GoldensError(call.args[0])  # the only argument of this op says why the case is unusable

        def read_stored(digest: str) -> Array:
            return read_input(task.inputs[digest], digest)

        under_test = None if call.given else reference_of(call, task.code)
        inputs = self._inputs.build(call, call.tensors(), read_stored)
        if under_test:
            meta, arrays = compute_golden(under_test, call, task.case.hash, inputs)
        else:
            meta, arrays = _golden_from_supplied_values(call, task.case.hash, inputs, given_results(call, read_stored))
        meta.environment = self._environment
        why_uninformative = next(filter(None, map(blindness.recorded_reason, meta.tensors)), "")
        file = write_golden(meta, arrays)
        return Recorded(file, meta.outputs_digest(), meta.rules(), meta.environment, meta.notes, why_uninformative)


def reference_of(call: Call, code: Source | None = None) -> calls.OpUnderTest:
    """Return what must be called to get the expected result of ``call``.

    That is the case's reference function or program if it has one, and otherwise its op. It applies the case's
    ``compare`` too. ``code`` is the Python suite that defines any such function.
    """
    name = call.reference if is_function_or_program(call.reference) else call.op
    if is_program(name):
        reference = programs.as_op_under_test(call.programs[name], HOST, {})
    elif code and is_function(name):
        reference = user_code.load_function(code, name.partition(":")[2])
    else:
        reference = user_code.load_operator(name)
    return _with_compare(reference, load_compare(call, code))


def _with_compare(reference: calls.OpUnderTest, compare: calls.OpUnderTest | None) -> calls.OpUnderTest:
    """Return ``reference`` followed by ``compare``, if there is one. It is user code if either of them is."""
    is_user_code = reference.is_user_code or bool(compare and compare.is_user_code)
    return dataclasses.replace(reference, compare=compare, is_user_code=is_user_code)


def compute_golden(
    under_test: calls.OpUnderTest,
    call: Call,
    case_hash: str,
    inputs: Mapping[str, Input],
    check_trace: Callable[[Trace], None] = lambda trace: None,
    is_rough: bool = False,
) -> tuple[GoldenMeta, dict[str, Array]]:
    """Run the reference, and return the golden's metadata and its arrays by dataset name.

    If the CPU's own result fails the new golden, the metadata gets a note that says so.

    Args:
        under_test: The reference, from ``reference_of``.
        call: The call to record.
        case_hash: The hash of the case. It also seeds the random runs that estimate the budgets.
        inputs: The values of the buffers behind the input tensors, by argument position.
        check_trace: Called with the trace before the costly choice of rules. It may raise to refuse the call.
        is_rough: Estimate the budgets quickly and widely. Such a golden must not be stored.

    Raises:
        Unrecordable: If the call has no single correct result, or does not raise as the case says.
    """
    states = [InputState(position, base_input.digest) for position, base_input in inputs.items()]
    meta = GoldenMeta(GOLDEN_FORMAT, case_hash, call, {}, states)
    if not (observed := (_run_with_compare if under_test.compare else run_and_describe)(under_test, inputs, meta)):
        return meta, {}  # the call raised, as the case expects
    trace, refs, judged = observed
    check_trace(trace)
    expected, notes = choose_rules(trace, refs, judged, call, case_hash, is_rough)
    meta.notes += notes

    is_random = any(step.draws for step in trace.steps)
    if is_function_or_program(call.reference) and any(step.is_opaque for step in trace.steps) and not is_random:
        expected = _records_from_torch_op(expected, meta, inputs, under_test.compare) or expected

    arrays = _add_records(meta, expected)
    golden = _InMemoryGolden(meta, expected)
    verdict = judging.judge_tensors(golden, judged, ComparisonOptions(), {}, random_results=[])
    if is_random:
        verdict.include(judging.judge_random(golden, _random_results(under_test, meta, inputs, judged)))
    meta.notes += [f"{OWN_RESULT_FAILS}: {failure.tensor}: {failure.message}" for failure in verdict.failures]
    return meta, arrays


def _random_results(
    under_test: calls.OpUnderTest, meta: GoldenMeta, inputs: Mapping[str, Input], first: Mapping[str, Array]
) -> list[dict[str, Array]]:
    """Make the calls that an eager replay of a random case makes, and return the random tensors of each.

    Raise ``Unrecordable`` if any other tensor differs from the ``first`` results. It then depends on the draws in a way
    that the trace does not show.
    """
    call, specs, parameters, cpu = meta.call, meta.call.tensors(), meta.random_parameters(), Cpu(0)
    digests = {name: fast_digest(values) for name, values in first.items() if name not in parameters}
    results: list[dict[str, Array]] = []
    upstream: dict[int, Array] = {}
    for number in range(max(params["calls"] for params in parameters.values())):
        if number < 2:
            seeding.seed_generators(seeding.seed_of(meta.hash) + number, cpu)
        placed = calls.place(specs, inputs, cpu)
        observed = calls.observe(call, placed, calls.invoke(under_test, call, placed, upstream))
        bases = {judging.base_name(owner): base for owner, base in observed.bases.items()}
        arrays = judging.normalize_bool_bytes(observed.arrays | bases, inputs)
        for name, values in first.items():
            is_alike = name in arrays and arrays[name].shape == values.shape
            if not is_alike or (name in digests and fast_digest(arrays[name]) != digests[name]):
                raise cannot_judge(f"{name} depends on the draws in a way that goldens cannot trace")
        results.append({name: arrays[name].copy() for name in parameters})
    return results


def _run_with_compare(
    under_test: calls.OpUnderTest, inputs: Mapping[str, Input], meta: GoldenMeta
) -> tuple[Trace, dict[str, Ref], dict[str, Array]] | None:
    """Do as ``run_and_describe`` for a reference with ``compare``, after describing the call without it.

    If ``compare`` removes an order of ties outside torch, no trace shows that. The two then count as one opaque step.
    """
    compare, native = under_test.compare, run_natively(dataclasses.replace(under_test, compare=None), inputs, meta)
    assert compare and native  # a case with ``compare`` expects no exception
    raw = describe_raw_call(native, compare, meta)
    observed = run_and_describe(under_test, inputs, meta)
    if observed and may_lack_unique_result(observed[0]) and takes_result_out_of_torch(native, compare, raw):
        meta.notes.append("compare reads values outside torch, so the call is one opaque step; torch ops are stricter")
        return run_and_describe(dataclasses.replace(under_test, is_opaque=True), inputs, meta)
    return observed


def _golden_from_supplied_values(
    call: Call, case_hash: str, inputs: Mapping[str, Input], results: list[Array]
) -> tuple[GoldenMeta, dict[str, Array]]:
    """Return the metadata and arrays of a golden for a case that supplies its own expected ``results``.

    Nothing is run. The golden requires the call to return those values in new memory, and to leave its inputs
    unchanged.
    """
    names = ["output"] if len(results) == 1 else [f"output[{index}]" for index in range(len(results))]
    states = [InputState(position, base_input.digest) for position, base_input in inputs.items()]
    returned = [Returned(name, "tensor") for name in names]
    meta = GoldenMeta(GOLDEN_FORMAT, case_hash, call, {}, states, returned, memory_faults=[], side_effects=[])
    records: list[Expected] = [
        Given(
            name=name,
            dtype=supplied.tensor.dtype,
            values=values,
            rtol=supplied.rtol,
            atol=supplied.atol,
            outliers=supplied.outliers,
        )
        for name, supplied, values in zip(names, call.given, results)
    ]
    return meta, _add_records(meta, records)


def _add_records(meta: GoldenMeta, expected: list[Expected]) -> dict[str, Array]:
    """Append a description of each record in ``expected`` to ``meta``, and return their arrays by dataset name."""
    arrays = {}
    values = {record.name: record.values for record in expected}
    for index, record in enumerate(expected):
        meta.tensors.append(_describe_record(record, values, meta.call.reference))
        arrays[dataset_name(index)] = record.values
        arrays |= {dataset_name(index, array_name): array for array_name, array in record.facts().items()}
    return arrays


def _records_from_torch_op(
    by_reference: list[Expected], meta: GoldenMeta, inputs: Mapping[str, Input], compare: calls.OpUnderTest | None
) -> list[Expected]:
    """Return records with the error budgets of the case's own torch op, or [] if those cannot be used.

    ``by_reference`` are the records from an opaque reference, whose trace does not show what a kernel must round. The
    trace of PyTorch's own op does show that. Its records are used if the op runs on the CPU, gives tensors of the same
    names, dtypes and shapes, and accepts the reference's values with a score of at most ``_MAX_SCORE_TO_AGREE``.
    """
    op = meta.call.op
    if not op.startswith("torch.") or (op.startswith("torch.ops.") and not op.startswith("torch.ops.aten.")):
        return []  # any other op is the code under test, so its own rounding errors must not widen its budget
    call = replace(meta.call, reference="float64")
    try:
        op_meta = GoldenMeta(GOLDEN_FORMAT, meta.hash, call, {}, meta.inputs, raw=meta.raw)
        observed = run_and_describe(_with_compare(user_code.load_operator(op), compare), inputs, op_meta)
        by_op = choose_rules(*observed, call, meta.hash)[0] if observed else []
    except GoldensError:
        return []
    values = {record.name: record.values for record in by_reference}
    signatures = [
        [(record.name, record.dtype, record.values.shape) for record in records] for records in (by_op, by_reference)
    ]
    if signatures[0] != signatures[1] or any(isinstance(record, Random) for record in by_op):
        return []
    if any(judge(record, values, ComparisonOptions()).score > _MAX_SCORE_TO_AGREE for record in by_op):
        return []
    for record in by_op:
        # Keep the reference's values as the recorded ones, and the op's float64 result as the middle of the budget.
        # ``low`` is set only for a record with elements near a discontinuity.
        if isinstance(record, Budgeted) and record.low is None:
            record.centre, record.values = (
                record.values if record.centre is None else record.centre,
                values[record.name],
            )
    return by_op


def _describe_record(expected: Expected, recorded: Mapping[str, Array], reference: str) -> Expectation:
    """Return the entry for one record in the golden's metadata.

    Besides the rule and its parameters, the entry has the score of the recorded values themselves, and the record's
    sensitivity (which wrong results it catches). ``recorded`` has the values of all the golden's tensors, by name.
    """
    rule = rule_of(expected)
    # Recorded values that are the float64 reference, rounded once, use none of the budget.
    uses_budget = expected.HAS_BUDGET and (reference != "float64" or not isinstance(expected, Budgeted))
    own_score = min(judge(expected, recorded, ComparisonOptions()).score, _MAX_STORED_SCORE) if uses_budget else 0.0
    sensitivity = sensitivity_of(expected, recorded)
    if not sensitivity.is_blind and is_too_coarse(expected, recorded, sensitivity):
        sensitivity = replace(sensitivity, misses=(*sensitivity.misses, COARSE), is_blind=True)
    return Expectation(
        name=expected.name,
        dtype=expected.dtype,
        shape=expected.values.shape,
        digest=fast_digest(expected.values),
        rule=rule.name,
        version=rule.version,
        params=expected.params(),
        facts={array_name: name_of(array.dtype) for array_name, array in expected.facts().items()},
        score=round(own_score, 4),
        sight=sensitivity,
    )


def check_recordable(under_test: calls.OpUnderTest, call: Call, inputs: Mapping[str, Input]) -> judging.Observed:
    """Raise the error that recording ``call`` would raise, at a fraction of the cost. Return what the native call did.

    This is for a call that should not raise. Rules are chosen only if the trace has an op for which that step may
    refuse. A random call is refused too: the commands that collect calls in bulk leave those out.
    """
    try:
        native = NativeRun(under_test, call, inputs)
    except GoldensError:
        raise
    except Exception as error:
        raise Unrecordable("raises on the CPU", describe_exception(error, 200)) from None
    traced = native.trace()
    judged, _ = judged_tensors(native, traced.written_inputs)
    if may_lack_unique_result(traced.trace):
        try:
            choose_rules(traced.trace, traced.refs, judged, call, "0")
        except GoldensError:
            raise
        except Exception as error:  # the call itself ran, so do not report that it raises on the CPU
            raise Unrecordable("no rule could be derived", describe_exception(error, 200)) from None
    return native.observed


def check_case(call: Call, inputs: Mapping[str, Input]) -> None:
    """Raise the error that recording ``call`` would raise. Unlike ``check_recordable``, accept a call that must raise.

    The case must be pure data, with no function from a Python suite. One that supplies its own results is not checked.
    """
    if call.raises:
        run_and_describe(reference_of(call), inputs, GoldenMeta(GOLDEN_FORMAT, "", call, {}, []))
    elif not call.given:
        check_recordable(reference_of(call), call, inputs)
