"""Judge everything that a call did: the structure of its results, their values, its inputs and its use of memory.

A replay passes ``judge_call`` a golden and what it observed on the device. The recorder and ``diff`` use
``judge_tensors``, which judges only values.

Terms:
    position: the name of an input tensor, such as "args[0]" or "out".
    base: the contiguous buffer that an input is a view of. Several inputs may share a base.
    owner: the position of the input that defines a base.
    ``specs``: each input's dtype and layout as the case gives them, by position.
    ``inputs``: the values of each base before the call, and their digest, by owner.
    reference: the code that ran on the CPU when the golden was recorded. Usually it is the case's own op.
    rule: one way to judge a tensor's values, such as "exact" or "sum".
    ``Expectation``: the golden's description of one tensor: its name, dtype, shape, digest and rule.
    record (``rules.Expected``): that tensor's recorded values and its rule's data, loaded and ready to judge.
    precision profile: a less accurate kernel design that the user's policy may allow. It relaxes the rule.
    tolerance: a fixed ``rtol`` and ``atol`` that the policy may use in place of the rule.
    score: the fraction of its error budget that a tensor uses. Above 1 fails.
    uninformative ("blind" in stored names): a golden whose bounds are so wide that wrong results would pass.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from goldens.arrays.content import Array, fast_digest, strided
from goldens.compare import blindness, failures, profiles, rules, structure
from goldens.compare.draws.judging import Results, judge_draws
from goldens.compare.rule_table import find_rule, record_class_of
from goldens.compare.rules import tie_orders
from goldens.compare.rules.random import Random
from goldens.compare.sensitivity import CATCHES_ANY_ERROR, sensitivity_of
from goldens.errors import Stale
from goldens.model.golden import Expectation, GoldenMeta, MemoryFault, Returned, Sensitivity
from goldens.model.inputs import Input
from goldens.model.ops import is_function, is_program, short_name
from goldens.model.results import Checked, Failure
from goldens.model.values import TensorSpec, is_out_argument

MOVED = "moved"  # the kind of ``MemoryFault`` for an input whose strides, offset or storage changed
# These ops exist to change the layout of an input. Goldens from release 1.0 do not record that the reference did so.
_LAYOUT_CHANGING_OPS = ("set_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_", "resize_", "resize_as_")
_MAX_REPORTED_SCORE = 1e38  # scores are float32, so this is close to infinity
_ONE_RANDOM_CALL = "one result cannot show that a random op's draws change and follow the seed; replay it on a device"


class Layout(NamedTuple):
    """How a tensor views its base. The strides and the offset are counted in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass
class Observed:
    """What a call did, copied to the host."""

    returned: list[Returned]  # each value that the call returned, and each gradient
    arrays: dict[str, Array]  # by name: the returned values, and every input after the call
    bases: dict[str, Array]  # each base after the call, by owner
    layouts: dict[str, Layout | None]  # each input's layout after the call; None if it is no longer in its base
    memory_faults: list[MemoryFault] = field(default_factory=list)
    side_effects: dict[str, str] = field(default_factory=dict)  # a message for each side effect, by name


@dataclass
class Verdict:
    """The judgement of one call. The call passes if ``failures`` and ``uninformative_reason`` are both empty."""

    failures: list[Failure] = field(default_factory=list)
    outputs: dict[str, Checked] = field(default_factory=dict)  # the digest and score of each judged tensor
    wrong: dict[str, Array] = field(default_factory=dict)  # the values of each tensor that failed
    profile: str = ""  # for a failed call: a precision profile under which it would have passed, if any
    uninformative_reason: str = ""  # why the golden is uninformative, if it is

    def include(self, other: "Verdict") -> None:
        """Add ``other``, the verdict on other tensors of the same case."""
        self.failures += other.failures
        self.outputs |= other.outputs
        self.wrong |= other.wrong
        self.profile = "" if other.failures else self.profile
        self.uninformative_reason = self.uninformative_reason or other.uninformative_reason


class Golden:
    """A golden's metadata, and access to its arrays. A subclass reads the arrays from a file or from memory."""

    meta: GoldenMeta

    def array(self, tensor: Expectation, fact: str | None = None) -> Array:
        """Return the recorded values of ``tensor``, or its stored array with the key ``fact`` if that is given."""
        raise NotImplementedError

    def expected(self, tensor: Expectation) -> rules.Expected:
        """Load the record that judges ``tensor``. Raise ``Stale`` if its rule is unknown or its data is incomplete."""
        stored_arrays = {name: self.array(tensor, name) for name in tensor.facts}
        with _stale_if_incomplete():
            return _record_type(tensor).from_disk(
                tensor.name, tensor.dtype, self.array(tensor), tensor.params, stored_arrays
            )


def _record_type(tensor: Expectation) -> type[rules.Expected]:
    """Return the record class of the rule that judges ``tensor``."""
    return record_class_of(find_rule(tensor.rule, tensor.version))


@contextmanager
def _stale_if_incomplete() -> Iterator[None]:
    """Raise ``Stale``, with a remedy, if a rule finds that the golden lacks something that it needs."""
    try:
        yield
    except rules.MissingStoredData as missing_key:
        raise Stale(f"the golden lacks the fact '{missing_key}' that its rule needs; run `goldens record`") from None


def check_rules_known(meta: GoldenMeta) -> None:
    """Raise ``Stale`` if the golden uses a rule, or a version of a rule, that this release does not have."""
    for tensor in meta.tensors:
        find_rule(tensor.rule, tensor.version)


def owner_of(position: str, spec: TensorSpec) -> str:
    """Return the position of the input that owns the base of the input at ``position``. It may be the same input."""
    return spec.source.get("shares", position)


def base_name(position: str) -> str:
    """Return the name under which a golden stores the whole base that the input at ``position`` owns.

    A golden stores a base only if the reference wrote to it outside every input's view.
    """
    return f"base({position})"


def judge_call(
    golden: Golden,
    observed: Observed,
    specs: Mapping[str, TensorSpec],
    inputs: Mapping[str, Input],
    comparison_options: rules.ComparisonOptions,
    random_results: list[dict[str, Array]] | None = None,
) -> Verdict:
    """Return the verdict on everything that a call did. ``random_results`` is as for ``judge_tensors``.

    The failures come in this order: structure, values, then inputs, memory and other side effects. Values are judged
    even if the structure is wrong, so that an expected failure of the structure cannot hide wrong values. A precision
    profile is suggested only if nothing but values failed.
    """
    meta = golden.meta
    arrays = observed.arrays | {base_name(position): base for position, base in observed.bases.items()}
    before = _inputs_before_call(specs, inputs)
    wrong_structure, arrays = structure.check_and_conform(meta, observed.returned, arrays, before)
    verdict = judge_tensors(golden, normalize_bool_bytes(arrays, inputs), comparison_options, before, random_results)
    side_effects = [*_check_inputs(meta, observed, specs, inputs), *_check_memory(meta, observed)]
    side_effects += judge_side_effects(meta, observed.side_effects)
    if wrong_structure or side_effects:
        verdict.failures, verdict.profile = wrong_structure + verdict.failures + side_effects, ""
    return verdict


def judge_side_effects(meta: GoldenMeta, found: Mapping[str, str]) -> list[Failure]:
    """Return a failure for each side effect in ``found`` that the reference did not have.

    ``found`` has a message for each side effect, by name. The name is that of a changed setting, or is such as
    "requires_grad(args[0])". For a call that raised, it may also be the position of an input that the call changed.
    """
    allowed = _assumed_side_effects(meta, found) if meta.side_effects is None else meta.side_effects
    # Any name that starts with "out" is allowed. A device may fill `out=` before it rejects arguments that the CPU
    # rejects first.
    return [Failure(name, text) for name, text in found.items() if name not in allowed and not is_out_argument(name)]


def _assumed_side_effects(meta: GoldenMeta, names: Iterable[str]) -> list[str]:
    """Return the side effects to allow for a golden from release 1.1 or earlier, which does not list its reference's.

    A user's function, or a call that uses ``requires_grad_``, may have had any of ``names``, the side effects that were
    found. Otherwise the result holds positions of inputs that the call may change before it raises. Those are all the
    inputs for a program (a list of op calls) or an in-place op, and only the keyword arguments for any other op.
    """
    call = meta.call
    inner_ops = (op for program in call.programs.values() for op in program.ops())
    ops = [short_name(op) for op in (call.op, *inner_ops)]
    if is_function(call.op) or "requires_grad_" in ops:
        return list(names)
    may_write_args = is_program(call.op) or ops[0].endswith("_")
    return [state.position for state in meta.inputs if may_write_args or not state.position.startswith("args")]


def normalize_bool_bytes(arrays: dict[str, Array], inputs: Mapping[str, Input]) -> dict[str, Array]:
    """Return ``arrays`` with each byte above 1 in a bool tensor replaced by 1, if a bool input has that byte too.

    A bool input may hold bytes above 1. A correct kernel may copy such a byte, or write 1 for it. Any other byte above
    1 is kept, so that unwritten memory still fails.
    """
    bool_inputs = [buffer.values.view(np.uint8) for buffer in inputs.values() if buffer.values.dtype == bool]
    unusual_bytes = [byte for raw in bool_inputs for byte in np.unique(raw[raw > 1])]
    if not unusual_bytes:
        return arrays
    bools = {name: array.view(np.uint8) for name, array in arrays.items() if array.dtype == bool}
    return arrays | {
        name: np.where(np.isin(raw, unusual_bytes), np.uint8(1), raw).view(bool) for name, raw in bools.items()
    }


def judge_tensors(
    golden: Golden,
    arrays: Mapping[str, Array],
    call_options: rules.ComparisonOptions,
    before: Mapping[str, Array],
    random_results: list[dict[str, Array]] | None = None,
) -> Verdict:
    """Return the verdict on the values of the golden's tensors.

    Args:
        golden: The golden to judge by.
        arrays: The tensors that the kernel produced, by name, in the golden's dtypes and shapes. A missing tensor is
            not judged. If any is missing, neither is a tensor whose rule reads the call's other results, as a sort's
            values are checked against its indices.
        call_options: The comparison options for the whole call.
        before: The inputs as they were before the call. They are used only to explain failures, and may be empty.
        random_results: If given, copies of the random tensors are appended to it, and the caller must pass it to
            ``judge_random`` later. Otherwise they are judged here, where they can fail but cannot pass.
    """
    verdict, random_names = Verdict(), golden.meta.random_parameters().keys()
    if random_names and random_names <= arrays.keys():
        if random_results is None:
            verdict = judge_random(golden, [arrays])
            verdict.uninformative_reason = _ONE_RANDOM_CALL
        else:
            random_results.append({name: arrays[name].copy() for name in random_names})
    tensors = [tensor for tensor in golden.meta.tensors if tensor.name not in random_names]
    if not all(tensor.name in arrays for tensor in tensors):
        tensors = [
            tensor for tensor in tensors if tensor.name in arrays and not _record_type(tensor).READS_OTHER_RESULTS
        ]
    digests = {tensor.name: fast_digest(arrays[tensor.name]) for tensor in tensors}
    identical = {tensor.name for tensor in tensors if digests[tensor.name] == tensor.digest}
    failed = []
    for tensor in tensors:
        options = call_options.for_tensor(tensor.name)
        uses_tolerance = rules.is_replaced_by_tolerance(_record_type(tensor), tensor.dtype, options)
        # The golden's sensitivity is that of its own rule, so it says nothing about a tolerance.
        sensitivity, uninformative_reason = (None, "") if uses_tolerance else sensitivity_and_reason(golden, tensor)
        verdict.uninformative_reason = verdict.uninformative_reason or uninformative_reason
        catches = sensitivity.catches if sensitivity else None
        reads_others = _record_type(tensor).READS_OTHER_RESULTS or "order_from" in tensor.params  # see tie_orders.py
        depends_on_others = len(identical) < len(digests) and reads_others
        # A tensor with the recorded bits has the recorded score, so its arrays need not be loaded. That score is above
        # 1 if the recorded values fail their own rule.
        is_known_to_fit = tensor.name in identical and tensor.score <= 1
        if is_known_to_fit and not depends_on_others:
            verdict.outputs[tensor.name] = Checked(tensor.digest, tensor.score, catches)
            continue
        expected = golden.expected(tensor)
        scores = _judge(expected, arrays, options)
        score = scores.score
        if score > 1:
            failed.append((expected, scores))
            verdict.wrong[tensor.name] = arrays[tensor.name]
            with np.errstate(all="ignore"):
                in_one_order = tie_orders.matched(expected, arrays, options.profiles)
            verdict.failures.append(failures.value_failure(*in_one_order, scores, before))
        elif options.profiles and sensitivity and _judge(expected, arrays, rules.ComparisonOptions()).score > 1:
            # The tensor passes only because of the profiles, so check that they leave the golden informative.
            widened = sensitivity_of(expected, arrays, options)
            catches = widened.catches
            if widened.is_blind and not verdict.uninformative_reason:
                verdict.uninformative_reason = blindness.reason_under_profiles(tensor)
        verdict.outputs[tensor.name] = Checked(digests[tensor.name], _reported_score(score), catches)
    # Suggest a profile, unless a tolerance applies to the first failed tensor. Profiles do not change a tolerance.
    if failed and not (options := call_options.for_tensor(failed[0][0].name)).tolerance:
        for number, (expected, _) in enumerate(failed):
            if call_options.for_tensor(expected.name) != options:
                failed[number] = expected, _judge(expected, arrays, options)
        with _stale_if_incomplete():
            verdict.profile = profiles.best_profile(failed, arrays, options)
    return verdict


def judge_random(golden: Golden, results: Results, repeated: Results = ()) -> Verdict:
    """Return the verdict on the golden's random tensors.

    Args:
        golden: The golden to judge by.
        results: The random tensors, by name, of each of several calls whose draws must be independent.
        repeated: Those of calls that each came directly after the same seed, and so must be equal.
    """
    tensors = [tensor for tensor in golden.meta.tensors if tensor.rule == "random"]
    found = judge_draws([record for record in map(golden.expected, tensors) if isinstance(record, Random)], results)
    verdict = Verdict(found.failures, wrong=found.wrong)
    for tensor in tensors:
        name = tensor.name
        verdict.outputs[name] = Checked(fast_digest(results[0][name]), _reported_score(found.scores[name]))
        verdict.uninformative_reason = verdict.uninformative_reason or blindness.recorded_reason(tensor)
        if len({fast_digest(result[name]) for result in repeated}) > 1:
            verdict.failures.append(Failure(name, "the same seed gave two different results"))
    return verdict


def sensitivity_and_reason(golden: Golden, tensor: Expectation) -> tuple[Sensitivity, str]:
    """Return which errors the golden catches in ``tensor``, and why it is uninformative, or "" if it is not."""
    if tensor.sight:
        return tensor.sight, blindness.recorded_reason(tensor)
    if not tensor.facts:  # a version-1 rule with no stored arrays compares exactly
        return CATCHES_ANY_ERROR, ""
    # Version 1 of the rules stored no sensitivity. Measuring it now needs only the golden.
    other_results = golden.meta.tensors if _record_type(tensor).READS_OTHER_RESULTS else []
    with _stale_if_incomplete():
        measured = sensitivity_of(golden.expected(tensor), {other.name: golden.array(other) for other in other_results})
    return measured, blindness.reason_if_outdated(tensor, measured)


def _reported_score(score: float) -> float | None:
    """Round ``score`` to 4 significant digits for the run file. Return None if it is infinite, or nearly so."""
    return float(f"{score:.4g}") if score < _MAX_REPORTED_SCORE else None


def _judge(
    expected: rules.Expected, arrays: Mapping[str, Array], comparison_options: rules.ComparisonOptions
) -> rules.Scores:
    """Score one tensor with ``rules.judge``. Raise ``Stale`` if the golden lacks something that the rule needs."""
    with _stale_if_incomplete():
        return rules.judge(expected, arrays, comparison_options)


def _inputs_before_call(specs: Mapping[str, TensorSpec], inputs: Mapping[str, Input]) -> dict[str, Array]:
    """Return the values that each input had before the call, by position."""
    return {
        position: strided(inputs[owner_of(position, spec)].values, spec.shape, spec.strides, spec.offset)
        for position, spec in specs.items()
    }


def _check_inputs(
    meta: GoldenMeta, observed: Observed, specs: Mapping[str, TensorSpec], inputs: Mapping[str, Input]
) -> Iterator[Failure]:
    """Yield a failure for each change to an input that the reference did not make.

    There are three kinds: a changed layout of an input that must stay as it is, a write to a base that the reference
    does not write, and a write outside the views of a base that the reference writes only inside them. The inputs and
    bases that the reference writes are among the golden's tensors, so ``judge_tensors`` checks their values.
    """
    judged = {tensor.name for tensor in meta.tensors}
    for position, spec in specs.items():
        if position not in judged and has_layout_changed(spec, observed.layouts[position]):
            yield Failure(position, "the call must leave this input alone, but changed its shape, strides or memory")
    for state in meta.inputs:
        before, after = inputs[state.position].values, observed.bases[state.position]
        if not state.written:
            if fast_digest(after) != state.digest:
                problem = "of its buffer changed, though the call must not write it"
                yield failures.side_effect_failure(
                    state.position, problem, before, after, changed_elements(before, after)
                )
        elif base_name(state.position) not in judged:
            outside = changed_outside_views(state.position, observed, specs, before)
            if outside is not None:
                yield failures.side_effect_failure(
                    state.position, "of its buffer changed outside the view", before, after, outside
                )


def _check_memory(meta: GoldenMeta, observed: Observed) -> Iterator[Failure]:
    """Yield a failure for each memory fault, such as overlapping outputs, that the reference did not have."""
    if meta.memory_faults is None and (is_function(meta.call.op) or short_name(meta.call.op) in _LAYOUT_CHANGING_OPS):
        return  # release 1.0 did not record the reference's faults, and for such a call any of them may be intended
    allowed = {(fault.tensor, fault.kind) for fault in meta.memory_faults or ()}
    judged = {tensor.name for tensor in meta.tensors}
    for fault in observed.memory_faults:
        is_reported_already = fault.kind == MOVED and fault.tensor not in judged  # by _check_inputs
        if (fault.tensor, fault.kind) not in allowed and not is_reported_already:
            yield Failure(fault.tensor, fault.message)


def has_layout_changed(spec: TensorSpec, layout: Layout | None) -> bool:
    """Return whether an input's ``layout`` after the call differs from its ``spec``. None counts as different.

    The strides of axes of size 1 are ignored. So are the strides and the offset of an empty tensor.
    """
    if layout is None or layout.shape != spec.shape:
        return True
    axes = zip(spec.shape, spec.strides, layout.strides)
    has_new_strides = any(size > 1 and old != new for size, old, new in axes)
    return 0 not in spec.shape and (layout.offset != spec.offset or has_new_strides)


def changed_elements(before: Array, after: Array) -> Array:
    """Return a mask of the elements whose bytes differ between ``before`` and ``after``."""
    as_bytes = f"V{before.itemsize}"
    return np.asarray(before.view(as_bytes) != after.view(as_bytes))


def changed_outside_views(
    owner: str, observed: Observed, specs: Mapping[str, TensorSpec], before: Array
) -> Array | None:
    """Return a mask of the elements of a base that changed although no input's view covers them.

    ``owner`` names the base, and ``before`` holds its values before the call. Return None if there are no such
    elements, or if an input is no longer in this base.
    """
    layouts = [observed.layouts[position] for position, spec in specs.items() if owner_of(position, spec) == owner]
    if None in layouts or (
        specs[owner].is_whole_base and not has_layout_changed(specs[owner], observed.layouts[owner])
    ):
        return None
    changed = changed_elements(before, observed.bases[owner])
    for layout in filter(None, layouts):
        strided(changed, *layout)[...] = False
    return changed if changed.any() else None
