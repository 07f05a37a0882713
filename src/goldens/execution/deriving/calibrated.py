"""Deriving the `calibrated` rule, which takes every tensor that is left. calibration.py makes the runs."""

from contextlib import suppress

import numpy as np

from goldens.compare.rules import Leniency, judge
from goldens.compare.rules.calibrated import Calibrated, spread_factor
from goldens.errors import Unrecordable
from goldens.execution.deriving import centring, factors, selections, sides, storing
from goldens.execution.deriving.calibration import Calibration
from goldens.execution.deriving.evidence import Evidence
from goldens.execution.tensors import dtype_name, is_inexact
from goldens.execution.tracing import aten
from goldens.execution.tracing.rerun import RERUN_ERRORS, native, working
from goldens.execution.tracing.trace import Step, bits, inexact_steps, is_half

# If the CPU's own result scores more in the sharper bias gate, other right ones may fail it. Tuned.
_MOST_OWN_GATE_SCORE = 0.3


def derive(evidence: Evidence, names: list[str]) -> list[Calibrated]:
    if not names:
        return []
    calibration = _in_widest_precision(evidence, names)
    records = [_record(evidence, calibration, name) for name in names]
    _check_signs_cancel(evidence, records)
    evidence.may_flip.update(names)
    return records


def _in_widest_precision(evidence: Evidence, names: list[str]) -> Calibration:
    with suppress(*RERUN_ERRORS):
        return Calibration(evidence, names)
    try:
        evidence.precision, label = working, "float32"
        calibration = Calibration(evidence, names)
    except RERUN_ERRORS:
        evidence.precision, label = native, "native"
        calibration = Calibration(evidence, names)
    evidence.notes.append(f"the call does not run in float64, so its budget centres on a {label} run")
    return calibration


def _record(evidence: Evidence, calibration: Calibration, name: str) -> Calibrated:
    ref, dtype, centre = evidence.refs[name], evidence.dtype_of(name), calibration.centres[name]
    computed_in = dtype_name(ref.dtype)  # a Python float is a float64, but only as precise as its tensors
    inexact = inexact_steps(evidence.steps_behind(name))
    products = [step for step in inexact if step.name in aten.USES_MATRIX_UNIT]
    operands = [it.dtype for step in products for it in step.inputs if is_inexact(it.dtype)]

    terms = max((calibration.lengths.terms.get(step, 1) for step in inexact), default=1)
    spread = calibration.spreads[name]
    if name in calibration.drifts:  # the budget multiplies s by k, and a drift is a bound already
        spread = np.maximum(spread, calibration.drifts[name] / spread_factor(terms))
    native_error = calibration.native_errors.get(name)
    has_native_error = native_error is not None
    is_elementwise = terms == 1 and all(step.results[0].shape == ref.shape for step in inexact)
    values, stored_centre = centring.centred(evidence, name, centre)
    record = Calibrated(
        name=name,
        dtype=dtype,
        values=values,
        centre=stored_centre,
        unit=calibration.unit(name),
        terms=terms,
        spread=storing.rounded_up(spread, computed_in),
        median_size=0.0 if _is_relatively_accurate(inexact) else _to_three_digits(calibration.medians[name]),
        native_error=None if native_error is None else storing.rounded_up(native_error, computed_in),
        square_to_variance=_to_three_digits(calibration.lengths.square_to_variance),
        distinct=centring.distinct_values(centre),
        is_product=bool(products),
        is_single_product=32 in map(bits, operands),
        has_native_error=has_native_error,
        is_rounded_once=terms > 1 and len(inexact) == 1 and is_half(ref.dtype) and not has_native_error,
        is_elementwise_chain=has_native_error and is_elementwise,
        adds_partial_ulp=False,
    )
    _allow_for_late_bias(record, calibration, in_half=is_half(ref.dtype))
    _allow_for_any_order(record, evidence)
    if record.is_elementwise_chain and abs(judge(record, evidence.natives, Leniency()).lean) > _MOST_OWN_GATE_SCORE:
        record.is_elementwise_chain = False
    return record


def _is_relatively_accurate(inexact: list[Step]) -> bool:
    return all(step.name in aten.RELATIVELY_ACCURATE or step.narrows for step in inexact)


def _to_three_digits(number: float) -> float:
    """So that the last bits of one machine's run do not reach the golden."""
    return float(f"{number:.3g}")


def _allow_for_late_bias(record: Calibrated, calibration: Calibration, in_half: bool) -> None:
    """A right kernel may round P to the output's dtype before it adds the bias."""
    partial_result = calibration.without_bias(record.name)
    if partial_result is None:
        return
    with np.errstate(all="ignore"):
        if in_half:
            bias = np.nan_to_num(calibration.centres[record.name] - partial_result, posinf=0, neginf=0)
            record.addend = storing.round_to(bias, record.dtype)
        # For a product the second centre says it all. A normalisation may round at its weight as well.
        if not (in_half and record.is_product):
            record.adds_partial_ulp = True
            record.partial_result = storing.rounded_up(np.abs(partial_result), record.dtype)


def _allow_for_any_order(record: Calibrated, evidence: Evidence) -> None:
    ref = evidence.refs[record.name]
    step, role = selections.selected_by(evidence.trace, ref) or (None, "")
    if step and role == "values" and step.arg("sorted") is False:
        record.axis, record.shape, record.is_unordered = selections.key_axis(step, ref)


def _check_signs_cancel(evidence: Evidence, records: list[Calibrated]) -> None:
    refs = {record.name: evidence.refs[record.name] for record in records}
    for run in factors.resigned_runs(evidence.trace, refs, evidence.precision):
        for record in records:
            if sides.is_outside(record, run[record.name]).any():
                raise Unrecordable(
                    "no unique result",
                    f"{record.name} depends on the arbitrary signs of a decomposition's vectors; "
                    "return all its factors, or something that the signs cancel in",
                )
