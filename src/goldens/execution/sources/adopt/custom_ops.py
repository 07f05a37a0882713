"""Makes a candidate case from a custom op's call and its reference matches. ``watcher.py`` calls this.

A *match* is one assertion of the test: an expression for the op's result, and the values that the test expects (see
``reference_matches.py``). The case does to the result exactly what the test did before it compared, so the case claims
no more than the test does. Its reference is one of two things:

- A program of the torch calls that computed the expected values from the op's arguments, if those calls can be found.
  The case then gets an ordinary error budget.
- Otherwise the expected values themselves, which are judged with the test's own tolerance.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from goldens.arrays.content import fast_digest
from goldens.errors import GoldensError, Unrecordable
from goldens.execution.base.tensors import HOST, dtype_name, to_array
from goldens.execution.calling import programs
from goldens.execution.sources.adopt.candidate_log import CUSTOM, Candidate, CandidateLog
from goldens.execution.sources.adopt.custom_op_under_test import CustomOpUnderTest
from goldens.execution.sources.adopt.draws import Draws
from goldens.execution.sources.adopt.expressions import (
    CAST,
    MISSING,
    CustomCall,
    ResultItem,
    chain_of,
    value_if_unwritten,
)
from goldens.execution.sources.adopt.inputs import InputSerializer, serialize
from goldens.execution.sources.adopt.placeholder import MAX_PARTS
from goldens.execution.sources.adopt.placement import TensorCopier, memory_of
from goldens.execution.sources.adopt.reference_matches import ReferenceMatch, ReferenceMatcher
from goldens.execution.sources.adopt.references import Dependencies, dependencies_of, write_program
from goldens.execution.sources.adopt.result_dtype import dtype_for_budget, result_in_dtype
from goldens.execution.sources.adopt.tape import Fingerprint, TensorUse, fingerprint
from goldens.execution.sources.common.trees import leaves
from goldens.model.collection import Weakness
from goldens.model.ops import GIVEN
from goldens.model.values import CaseDict
from goldens.suites.programs import parse_program

_NO_REFERENCE = "no sure reference"  # the kind of reason under which such calls are left out
_MAX_ELEMENTS = 1 << 29  # that a reference's calls may read in total, since recording runs them dozens of times
_MAX_OUTLIERS = 0.01  # assertRtolEqual also uses its precision as the share of outliers, however large that is


def finish_custom_call(call: CustomCall, matcher: ReferenceMatcher, candidate_log: CandidateLog, draws: Draws) -> None:
    """Add a candidate case for ``call`` to ``candidate_log``, or note there why the call is left out.

    A call that has no match needs neither if it is already part of another call's case. The candidate lists its
    weaknesses, such as results that the test never compared. Afterwards the call takes no more matches, and its
    expected values are freed. ``draws`` are the test's random tensors, which the case may write as recipes.
    """
    call.is_finished = True
    try:
        candidate_log.check_call_limits()
        if len(call.reference_matches) >= MAX_PARTS:
            raise Unrecordable(_NO_REFERENCE, f"the test compares {MAX_PARTS:,} or more parts of its result one by one")
        matches = [
            _in_result_dtype(match, call) if call.test_uses_result_dtype else match
            for match in _distinct(call.reference_matches)
        ]
        if not matches and call.is_in_a_case:
            return
        if not matches:
            raise Unrecordable(_NO_REFERENCE, "the test does not plainly compare its result with known values")
        if MISSING.is_unreliable:
            raise Unrecordable(_NO_REFERENCE, "the test relies on a value from a missing package or from the NPU")
        with_program = _case_with_program(call, matches, matcher, candidate_log, draws)
        under_test, candidate = with_program or _case_with_values(call, matches, candidate_log)
        candidate.fields["npu"] = call.npu
        if call.is_differentiated and not candidate.is_differentiated:
            candidate_log.leave_out(call.op, Unrecordable("gradients", "its gradients have no sure reference"))
        compared_results = {
            inner.index
            for match in matches
            for inner in chain_of(match.expression)
            if isinstance(inner, ResultItem) and inner.of is call
        }
        if len(compared_results) < (call.result_count or 0):
            candidate.weaknesses.append(Weakness("some results are never compared", call.op))
        if call.has_other_checks or call.is_unreliable:
            candidate.weaknesses.append(
                Weakness("the case checks less than the test", f"its other checks on {call.op}")
            )
        candidate_log.keep(candidate)
        for included in under_test.calls:
            included.is_in_a_case = True
    except GoldensError as error:
        candidate_log.leave_out(call.op, error)
    finally:
        call.reference_matches, call.held_bytes = [], 0


def _distinct(matches: Sequence[ReferenceMatch]) -> list[ReferenceMatch]:
    """Return one match for each expression, with the tightest of its tolerances.

    A match that only says that an argument is unchanged is dropped. If all the matches are items of the result, they
    are sorted by index. Raises ``Unrecordable`` if one expression has two different sets of expected values.
    """
    kept: list[ReferenceMatch] = []
    for match in matches:
        earlier = next((other for other in kept if other.expression == match.expression), None)
        if earlier and not _are_identical(earlier.expected, match.expected):
            raise Unrecordable(_NO_REFERENCE, "the test compares one result with two different values")
        if earlier and _looseness(match) < _looseness(earlier):
            earlier.comparison = match.comparison
        if not earlier and not _only_says_unchanged(match):
            kept.append(match)
    are_items = all(isinstance(match.expression, ResultItem) for match in kept)
    return sorted(kept, key=lambda match: getattr(match.expression, "index", 0)) if are_items else kept


def _in_result_dtype(match: ReferenceMatch, call: CustomCall) -> ReferenceMatch:
    """Return ``match`` with its expected values cast to the inferred dtype of the op's result.

    This is for a test that writes ``expected.to(result.dtype)``. That cast did nothing here, since the dtype was not
    known. Raises ``Unrecordable`` if the dtype cannot be inferred.
    """
    match = replace(match, comparison=match.comparison._replace(checks_dtype=False))
    dtype = dtype_for_budget(match, call)
    if not dtype:
        raise Unrecordable(_NO_REFERENCE, "the test casts its expected values to a dtype that only the NPU knows")
    return replace(match, expected=match.expected.to(dtype))


def _only_says_unchanged(match: ReferenceMatch) -> bool:
    """Return whether ``match`` only asserts that an argument of the op has the values that it had before the call.

    A kernel that did nothing would pass such an assertion.
    """
    before = value_if_unwritten(match.expression)
    return before is not None and _are_identical(before.to(match.expected.dtype), match.expected)


def _looseness(match: ReferenceMatch) -> float:
    """Return a number that orders tolerances from tight to loose: the sum of rtol, atol and the share of outliers."""
    return sum(match.comparison.tolerance(match.expected.dtype))


def _are_identical(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Return whether two tensors have the same shape, the same dtype and the same bits."""
    summaries = {(tensor.shape, tensor.dtype, fast_digest(to_array(tensor))) for tensor in (left, right)}
    return len(summaries) == 1


def _case_with_program(
    call: CustomCall,
    matches: Sequence[ReferenceMatch],
    matcher: ReferenceMatcher,
    candidate_log: CandidateLog,
    draws: Draws,
) -> tuple[CustomOpUnderTest, Candidate] | None:
    """Return the op under test and a candidate whose reference is a program, or None if no program can be found.

    A program needs, for every match, the test's tensor that held the expected values, and a dtype for the budget.
    In either event, the calls that computed the expected values are marked as plumbing, so they are not cases.
    """
    sources = [match.source for match in matches if match.source]
    dtypes = [dtype for match in matches if (dtype := dtype_for_budget(match, call))]
    arguments = CustomOpUnderTest(call, [match.expression for match in matches]).arguments()
    latest = max(matches, key=lambda match: match.tape_length)
    tape = latest.nodes[: latest.tape_length]  # up to the last assertion about the call
    for node in dependencies_of(sources, tape, arguments).nodes():
        if node.candidate:  # the test computed its reference on the NPU
            node.candidate.is_auxiliary = True
    if not len(sources) == len(dtypes) == len(matches):
        return None
    under_test = CustomOpUnderTest(call, [result_in_dtype(match, dtype, call) for match, dtype in zip(matches, dtypes)])
    dependencies = dependencies_of(sources, tape, under_test.arguments())
    try:
        reference, used = _checked_program(under_test, dependencies, matches, dtypes)
    except Exception:  # the program was only a guess, and the caller can still use the expected values
        return None
    # If Python read values from a tensor, the test may have branched on them. The program then holds only for these
    # inputs, so random inputs must be stored, and not drawn again. Look at the calls since the last match before the
    # reference began. Ignore ``numpy()`` after the reference, since that only fetches values to compare them.
    start = max((position for position in matcher.match_positions if position <= dependencies.first), default=0)
    later = [node for node in tape[dependencies.last :] if node.op != "torch.Tensor.numpy"]
    may_have_branched = any(node.escapes for node in (*tape[start : dependencies.last], *later))
    serialized, serializer = serialize(
        None if may_have_branched else draws, under_test.args, under_test.kwargs, keeps_integers=True
    )
    if not _may_be_redrawn(serializer, used):
        serialized, serializer = serialize(None, under_test.args, under_test.kwargs)
    candidate = candidate_log.new_candidate(
        call.op, {**under_test.fields, **serialized, "reference": reference}, serializer, CUSTOM
    )
    # Gradients are judged only for a single result, since a kernel need not differentiate its other results, such as a
    # norm's statistics. And the program's gradients are what the test expects only if the test also used autograd.
    is_simple = (
        len(matches) == 1 and not may_have_branched and not any(node.hides_gradient for node in dependencies.nodes())
    )
    candidate.is_differentiated = call.is_differentiated and is_simple and candidate_log.has_run_autograd
    return under_test, candidate


def _checked_program(
    under_test: CustomOpUnderTest,
    dependencies: Dependencies,
    matches: Sequence[ReferenceMatch],
    dtypes: Sequence[torch.dtype],
) -> tuple[CaseDict, set[Fingerprint]]:
    """Write the reference program, and run it on the op's arguments to check it.

    The program makes the calls in ``dependencies``, and returns a tensor for each match, in its dtype from ``dtypes``.

    Returns:
        The case's ``reference`` field, and the fingerprints of the arguments that the program uses.

    Raises:
        LookupError: If the program would cost too much, cannot be written, or does not give the expected values bit
            for bit. Running the program may also raise any other error.
    """
    if sum(math.prod(use.shape) for node in dependencies.nodes() for use in node.operands(TensorUse)) > _MAX_ELEMENTS:
        raise LookupError
    if not (written := write_program(dependencies, under_test.arguments())):
        raise LookupError
    writer, used = written
    results = []
    for match, dtype in zip(matches, dtypes):
        assert match.source
        result = writer.links[match.source.id]
        if match.source.shape != match.expected.shape:
            result = writer.add("torch.reshape", [result, list(match.expected.shape)])
        if dtype != match.expected.dtype != match.source.dtype:  # repeat a cast that is not on the tape
            result = writer.add(CAST, [result, match.expected.dtype])
        results.append(writer.add(CAST, [result, dtype], {"copy": True, "memory_format": torch.contiguous_format}))
    reference = writer.program(results)
    args, kwargs = TensorCopier().copies([under_test.args, under_test.kwargs])
    with torch.no_grad():
        outputs = leaves(
            programs.as_op_under_test(parse_program(reference), HOST, {}).function(*args, **kwargs), torch.Tensor
        )
    if not all(_are_identical(output, match.expected.to(output.dtype)) for output, match in zip(outputs, matches)):
        raise LookupError
    return reference, used


def _may_be_redrawn(serializer: InputSerializer, used: set[Fingerprint]) -> bool:
    """Return whether the inputs that ``serializer`` wrote as random recipes may get other values than the test's.

    New values must not break a relation between the inputs, or between an input and the reference. So each random
    input must be among those that the reference ``used``. No other floating-point input may have been computed from
    it. And no two inputs may be copies of the same random tensor.
    """
    recipes = serializer.matches  # by position
    others = {position: tensor for position, tensor in serializer.tensors.items() if position not in recipes}
    has_computed_floats = any(
        position in serializer.literals or tensor.numel() == 1 or memory_of(tensor).is_from_data
        for position, tensor in others.items()
        if tensor.is_floating_point()
    )
    are_all_used = all(fingerprint(serializer.tensors[position]) in used for position in recipes)
    return not recipes or (are_all_used and not has_computed_floats and not serializer.has_repeated_draw())


def _case_with_values(
    call: CustomCall, matches: Sequence[ReferenceMatch], candidate_log: CandidateLog
) -> tuple[CustomOpUnderTest, Candidate]:
    """Return the op under test and a candidate whose reference is the expected values, with the test's tolerances.

    Those values are right only for the test's own inputs. So every input keeps its values, and none is drawn again.
    """
    under_test = CustomOpUnderTest(call, [result_in_dtype(match, match.expected.dtype, call) for match in matches])
    serialized, serializer = serialize(None, under_test.args, under_test.kwargs)
    supplied = []
    for match in matches:
        values = match.expected
        source = serializer.value_fields_of(values.reshape(-1), GIVEN)
        rtol, atol, outliers = map(float, match.comparison.tolerance(values.dtype))
        tolerance = {"rtol": rtol, "atol": atol, "outliers": min(outliers, _MAX_OUTLIERS)}
        supplied.append({"shape": list(values.shape), "dtype": dtype_name(values.dtype), **source, **tolerance})
    return under_test, candidate_log.new_candidate(
        call.op, {**under_test.fields, **serialized, "reference": {GIVEN: supplied}}, serializer, CUSTOM
    )
