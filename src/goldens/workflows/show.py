"""`goldens show`: describes one case in text: the call, where its golden came from, and a summary of each tensor.

With `--index`, it describes one element instead: its recorded value, and the results that pass there. The symbols in
those lines are the ones in docs/verdicts.md. The numbers come from the rule's own record, so they match a replay's.
"""

import base64
import re
from collections.abc import Iterator, Sequence

import numpy as np

from goldens.arrays.content import Array, strided
from goldens.arrays.dtypes import PACKED_FLOAT4, name_of, to_numpy
from goldens.arrays.microscaling import unpack_float4
from goldens.compare import blindness, rules, sensitivity
from goldens.compare.call import sensitivity_and_reason
from goldens.compare.draws import judging
from goldens.compare.failures import show_element
from goldens.compare.rules.base import TwoSided
from goldens.compare.rules.budget import Budgeted, flat_slice
from goldens.compare.rules.calibrated import Calibrated
from goldens.compare.rules.exact import Exact
from goldens.compare.rules.factors import Factors
from goldens.compare.rules.formats import DOUBLE, as_double
from goldens.compare.rules.measured import Measured
from goldens.compare.rules.random import Random
from goldens.compare.rules.ties import Ties
from goldens.engine.planning import SelectedSuite
from goldens.errors import GoldensError
from goldens.model.call_text import call_text, program_lines
from goldens.model.case import CaseData
from goldens.model.ops import is_function
from goldens.model.values import RECIPE_KINDS, TensorSpec, decode_number
from goldens.store.golden_file import GoldenFile
from goldens.store.store import Store
from goldens.suites.toml_suite import inline

_SAMPLED_ELEMENTS = 1 << 18  # the statistics of a large tensor come from a sample of about this many elements
_MAX_LISTED_WRITES = 8
_RANDOM_CHECKS = "checks the range, the distribution, the independence of the draws, and that they follow the seed"
_OLD_RULES_NOTE = f"the golden has an older version of the rules; {blindness.UPGRADE_ADVICE}"


def describe_case(store: Store, selected: SelectedSuite, case: CaseData) -> Iterator[tuple[str, str]]:
    """Yield the lines of the description as (label, text) pairs. An empty label continues the line before.

    ``selected`` is the case's suite. The lines about the case itself come first, so that they appear even if its golden
    is missing, stale or damaged. In that event ``UnusableGolden`` is raised after them.
    """
    call, specs = case.call, case.call.tensors()
    yield from {"case": case.name, "hash": case.hash, "from": selected.suite.label, "call": call_text(call)}.items()
    for label, name in {"program": call.op, "reference": call.reference, "compare": call.compare or ""}.items():
        lines = program_lines(call.programs[name], label) if name in call.programs else []
        yield from (("" if number else label, line) for number, line in enumerate(lines))
    npu_options = {key: getattr(case.npu, key) for key in case.npu.__struct_fields__ if key != "formats"}
    npu_options |= {f"format of {position}": name or "default" for position, name in case.npu.formats}
    optional = {
        "reference": "" if call.reference in call.programs else call.reference,
        "compare": "" if call.compare in call.programs else call.compare,
        "batch": case.batch
        and f"axis 0 of {', '.join(case.batch.args)}, and of the results {list(case.batch.results)}",
        **({key: inline(value) for key, value in case.contract.as_written().items() if value} if case.contract else {}),
        "raises": call.raises,
        "gradients": ", ".join(call.grad) + f"; the incoming gradient is {call.grad_layout}" * bool(call.grad_layout),
        "seed": call.seed,
        "tags": ", ".join(case.tags),
        "npu": ", ".join(
            f"{key}={'/'.join(value) if key == 'soc' else value}"
            for key, value in npu_options.items()
            if value not in (None, ())
        ),
    }
    yield from ((label, str(value)) for label, value in optional.items() if value)
    yield from ((position, _describe_input(spec)) for position, spec in specs.items())
    for result in call.given:  # expected values that the case supplies, in place of a computed reference
        tolerance = f"rtol {result.rtol:g}, atol {result.atol:g}, outliers {result.outliers:g}"
        yield "given", f"{_describe_input(result.tensor)}; {tolerance}"
    entry = selected.entry(case)
    golden = GoldenFile(store.golden(entry), entry.hash, entry.outputs)
    yield "golden", f"{entry.file} (baseline {store.baseline})"
    yield "recorded", ", ".join(f"{key} {value}" for key, value in entry.environment.items())
    if raised := golden.meta.raised:
        yield "raised", f"{raised.type}: {raised.message}"
    for leaf in golden.meta.returned:
        if leaf.alias or leaf.kind not in ("tensor", "number"):
            yield (
                leaf.name,
                f"is {leaf.same_as or leaf.kind}" if leaf.same_as or not leaf.alias else f"views {leaf.alias}",
            )
    for tensor in golden.meta.tensors:
        label = f"{tensor.name} after" if tensor.name in specs else tensor.name
        tensor_sensitivity, why_uninformative = sensitivity_and_reason(golden, tensor)
        if tensor.rule == "random" and isinstance(record := golden.expected(tensor), Random):
            summary, catches = judging.describe_record(record), _RANDOM_CHECKS
        else:
            summary, catches = _summary(golden.array(tensor)), sensitivity.describe_sensitivity(tensor_sensitivity)
        yield label, f"{tensor.dtype}{list(tensor.shape)}, rule {tensor.rule}: {summary}"
        yield "", why_uninformative or catches
        if "open" in tensor.facts:  # a stored mask of the elements that are undefined, and so are not judged
            yield "", f"leaves {np.count_nonzero(golden.array(tensor, 'open')):,} undefined elements open"
    if entry.has_old_rules:
        yield "note", _OLD_RULES_NOTE
    if golden.meta.side_effects is None and is_function(call.op):
        yield "note", "the golden is too old to check a function's side effects; `goldens record --refresh` upgrades it"
    yield from (("note", note) for note in golden.meta.notes)


def parse_index(text: str) -> tuple[int, ...]:
    """Return the index that ``text`` gives, such as "2,40", or "[2, 40]:" as copied from a failure message.

    "[]" is the index of a 0-d tensor. Raise ``GoldensError`` if ``text`` is not an index.
    """
    numbers = text.strip("[](): ").replace(",", " ").split()
    if not all(re.fullmatch("[0-9]{1,19}", number) for number in numbers):
        raise GoldensError(
            f"'{text}' is not an index; give one whole number from 0 up for each axis, such as --index 2,40"
        )
    return tuple(map(int, numbers))


def describe_element(
    store: Store, selected: SelectedSuite, case: CaseData, index: tuple[int, ...]
) -> Iterator[tuple[str, str]]:
    """Yield (label, text) pairs about the element at ``index``, in each tensor of the golden that has that index.

    ``selected`` is the case's suite. Raise ``GoldensError`` if no tensor has the index, and ``UnusableGolden`` if the
    golden is missing, stale or damaged.
    """
    entry = selected.entry(case)
    golden = GoldenFile(store.golden(entry), entry.hash, entry.outputs)
    tensors = [tensor for tensor in golden.meta.tensors if _has_index(tensor.shape, index)]
    if not any(0 not in tensor.shape for tensor in golden.meta.tensors):
        raise GoldensError(f"the golden of {case.name} has no elements; leave out --index to see what it has")
    if not tensors:
        shapes = ", ".join(f"{tensor.name} has the shape {list(tensor.shape)}" for tensor in golden.meta.tensors)
        raise GoldensError(
            f"no tensor of {case.name} has the index {list(index)}: {shapes}; "
            "give one number for each axis, from 0 to its size minus 1, or [] for the shape []"
        )
    yield "case", case.name
    yield "index", f"{list(index)}, with no precision profile or tolerance applied"
    for tensor in tensors:
        label = f"{tensor.name} after" if tensor.name in case.call.tensors() else tensor.name
        yield label, f"{tensor.dtype}{list(tensor.shape)}, rule {tensor.rule} version {tensor.version}"
        record = golden.expected(tensor)
        flat_index = int(np.ravel_multi_index(index, tensor.shape)) if index else 0
        if isinstance(record, Random):
            yield "", f"allowed: {judging.describe_element(record, flat_index)}"
            continue
        yield "", f"recorded value: {show_element(record.values, index)}"
        if isinstance(record, Budgeted):
            yield from (("", line) for line in _error_bound_lines(record, flat_index))
        else:  # the rule's judge has the words for what it allows
            needed = golden.meta.tensors if record.READS_OTHER_RESULTS else [tensor]
            scores = rules.judge(
                record, {other.name: golden.array(other) for other in needed}, rules.ComparisonOptions()
            )
            yield "", f"allowed: {scores.allowed(flat_index)}"
        yield from (("", f"also accepted: {text}") for text in _other_accepted_values(record, flat_index))
    if entry.has_old_rules:
        yield "note", _OLD_RULES_NOTE
    yield from (("note", note) for note in golden.meta.notes)


def _has_index(shape: Sequence[int], index: tuple[int, ...]) -> bool:
    return len(index) == len(shape) and all(position < size for position, size in zip(index, shape))


def _error_bound_lines(record: Budgeted, flat_index: int) -> list[str]:
    """Return lines with the float64 reference of one element, its error bound, and the parts of that bound."""
    part = slice(flat_index, flat_index + 1)
    with np.errstate(all="ignore"):
        reference, rounding, budget = record.error_bound(record.reference_at(part), part, frozenset())
    lines = [f"float64 reference: r = {reference[0]:.{17 if record.format is DOUBLE else 9}g}"]
    if not np.isfinite(reference[0]):
        return [*lines, "error bound: none, because r is not finite"]
    ulps = record.final_ulps
    lines += [
        f"error bound: {(rounding + budget)[0]:.3g}",
        f"  final rounding: {rounding[0]:.3g}, from h = {ulps:g} {'ulps' if ulps > 1 else 'ulp'}",
        f"  budget: b = {budget[0]:.3g}",  # this includes the tiny allowance f for subnormals
    ]
    if isinstance(record, Measured):
        lines.append(f"    RMS rounding error: s = {flat_slice(record.spread, part)[0]:.3g}")
        if isinstance(record, Calibrated):  # version 1 of the rule has no g
            lines.append(f"    error growth factor: g = {record.last_gain:.3g}")
            if record.cancellation_error:
                lines.append(f"    cancellation near 1: a = {record.cancellation_error:.3g}")
            if record.divisor_error:
                lines.append(f"    a divisor of n: d = {record.divisor_error:.3g}")
        if record.native_error is not None:
            lines.append(f"    half-precision error: t = {flat_slice(record.native_error, part)[0]:.3g}")
    if record.adds_partial_ulp:
        lines.append(f"    rounding before the bias: ulp(P) = {record.format.ulp(record.partial_size(part))[0]:.3g}")
    return lines


def _other_accepted_values(record: rules.Expected, flat_index: int) -> Iterator[str]:
    """Yield a phrase for each kind of result that passes at one element, apart from those near its recorded value."""
    part = slice(flat_index, flat_index + 1)
    if isinstance(record, (TwoSided, Factors)) and record.is_open is not None and record.is_open.flat[flat_index]:
        yield "any value, because PyTorch does not define this element, or a near tie routes it"
        return
    if isinstance(record, (Exact, Ties)) and record.any_zero and record.values.flat[flat_index] == 0:
        yield "a zero of either sign"
    if isinstance(record, (Measured, Ties)) and record.is_unordered:
        yield f"the results in any order along axis {record.axis}"
    if isinstance(record, Budgeted) and record.addend is not None and not record.adds_partial_ulp:
        bias = show_element(record.addend.reshape(-1), (flat_index,))
        yield f"a result that is rounded to {record.dtype} before the bias {bias} is added"
    if not isinstance(record, TwoSided):
        return
    if record.tie_groups is not None or record.variants is not None or record.is_count:
        yield (
            "a value from another order of ties, if that order gives the whole result"
            + " (`any_tie`)" * record.needs_any_tie
        )
    if sides := record.sides(part):
        low, high, between = show_element(sides[0], (0,)), show_element(sides[1], (0,)), sides[2][0]
        if low != high:
            values = f"any value from {low} to {high}" if between else f"{low} or {high}"
            yield f"{values}, the two sides of a discontinuity"
    if record.contested is not None and record.contenders is not None:
        positions = np.flatnonzero(record.contested == flat_index).tolist()
        if writes := list(dict.fromkeys(show_element(record.contenders, (position,)) for position in positions)):
            listed = ", ".join(writes[:_MAX_LISTED_WRITES]) + ", ..." * (len(writes) > _MAX_LISTED_WRITES)
            yield f"{listed}, because the call writes this element several times"


def _describe_input(spec: TensorSpec) -> str:
    """Return one line about a tensor: its dtype and shape, its layout if it is a view, and the source of its data."""
    parts = [f"{spec.dtype}{list(spec.shape)}"]
    if not spec.is_whole_base:
        parts.append(f"strides {list(spec.strides)} and offset {spec.offset} in a base of {list(spec.base)}")
    if spec.far_stride:
        parts.append(f"a replay uses the stride {spec.far_stride:,} for axis {spec.outermost_axis}")
    if kind := next((kind for kind in RECIPE_KINDS if kind in spec.source), None):
        parts.append(f"{kind} {[decode_number(number) for number in spec.source[kind]]}")
        parts += [f"{decode_number(value)} at {index}" for index, value in spec.source.get("put", ())]
    elif "data" in spec.source:
        base = np.frombuffer(base64.b64decode(spec.source["data"]), to_numpy(spec.dtype))
        parts.append(_summary(strided(base, spec.shape, spec.strides, spec.offset)))
    else:
        parts += [f"{key} {value}" for key, value in spec.source.items()]
    flags = {"on the host": spec.host, "conjugated": spec.conj, "negated": spec.neg, f"named {spec.names}": spec.names}
    return ", ".join(parts + [text for text, is_set in flags.items() if is_set])


def _summary(values: Array) -> str:
    """Return the first six of ``values`` as text. If there are more, add statistics and counts of NaN and infinity.

    The statistics are the minimum, mean and maximum of the finite values, or of their magnitudes if they are complex.
    """
    flat = values.reshape(-1)
    first = "[" + ", ".join(show_element(flat, (index,)) for index in range(min(6, flat.size)))
    if flat.size <= 6:
        return first + "]"
    sample = flat[:: flat.size // _SAMPLED_ELEMENTS | 1]  # `| 1` makes the step odd, and so never zero
    with np.errstate(all="ignore"):
        numbers = np.abs(as_double(sample)) if sample.dtype.kind == "c" else as_double(sample)
        numbers = unpack_float4(sample) if name_of(sample.dtype) == PACKED_FLOAT4 else numbers
        finite = numbers[np.isfinite(numbers)]
        statistics = (
            [f"min {finite.min():.6g}, mean {finite.mean():.6g}, max {finite.max():.6g}"] if finite.size else []
        )
    statistics += [
        f"{count:,} {name}"
        for name, test in (("NaN", np.isnan), ("infinite", np.isinf))
        if (count := test(numbers).sum())
    ]
    return f"{first}, ...], {', '.join(statistics)}" + f" in a sample of {sample.size:,}" * (sample.size < flat.size)
