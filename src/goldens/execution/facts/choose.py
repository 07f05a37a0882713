"""Choosing each tensor's rule from the ops behind it, and gathering that rule's facts."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from goldens.arrays.content import Array, fast_digest
from goldens.arrays.dtypes import name_of
from goldens.compare.rules import Expected, Leniency, judge
from goldens.compare.rules.base import is_inexact, widen
from goldens.compare.rules.budget import allowance
from goldens.errors import Unrecordable
from goldens.execution.calls import is_gradient
from goldens.execution.facts import aten, factors, flips, overwrites, storing, sums, ties
from goldens.execution.facts.calibration import RERUN_ERRORS, Calibration
from goldens.execution.facts.rerun import Precision, Rerun, native, wide, working
from goldens.execution.facts.trace import Ref, Trace, inexact_steps
from goldens.execution.facts.tracing import Traced
from goldens.model.case import Call
from goldens.model.ops import is_function

_FALLBACK_CENTRES = {"float64": wide, "float32": working, "native": native}
_LARGEST_OPEN_TIE = 4  # shuffling finds every result of a tie this small


def choose_rules(
    traced: Traced, natives: Mapping[str, Array], call: Call, case_hash: str
) -> tuple[list[Expected], list[str]]:
    """An expectation for each of the native call's tensors, and notes on anything that a user should know."""
    refs = {name: traced.refs[name] for name in natives if name in traced.refs}
    tensors = [ref.dtype for ref in traced.refs.values()]
    # A reference that widens to double says what the result is, not how precisely the device must work.
    widens = is_function(call.reference) and not {torch.float64, torch.complex128}.intersection(tensors)
    trace = traced.trace.in_single_precision() if widens else traced.trace
    chooser = _Chooser(trace, refs, natives, call, int(case_hash[:15], 16))
    return chooser.choose(), chooser.notes


def may_be_refused(trace: Trace) -> bool:
    """Whether choosing rules could find that the call has no unique result."""
    return factors.decomposes(trace) or any(map(ties.leaves_choice_open, trace.steps))


class _Chooser:
    def __init__(self, trace: Trace, refs: dict[str, Ref], natives: Mapping[str, Array], call: Call, seed: int) -> None:
        self._trace, self._refs, self._natives, self._call, self._seed = trace, refs, natives, call, seed
        self._chosen = {name: Expected(name, name_of(it.dtype), it, "exact", {}, {}) for name, it in natives.items()}
        self._precision: Precision = wide
        self.notes: list[str] = []

    def choose(self) -> list[Expected]:
        calibrated, may_flip = {}, {}
        for name, ref in self._refs.items():
            expected, steps = self._chosen[name], self._trace.behind([ref])
            if expected.values.size == 0:
                continue
            if is_inexact(expected.dtype) and (is_gradient(name) or any(it.name in aten.EITHER_ZERO for it in steps)):
                expected.params = {"any_zero": True}
            if (tied := ties.tie_facts(self._trace, name, self._refs, flips.doubt)) is not None:
                if tied[0]:
                    expected.rule, expected.params, expected.facts = "ties", {**expected.params, **tied[0]}, tied[1]
            elif not is_inexact(expected.dtype) or not inexact_steps(steps):
                may_flip[name] = ref
            elif decomposed := factors.factor_facts(self._trace, name, self._refs):
                expected.rule, (expected.params, expected.facts) = "factors", decomposed
            elif derived := sums.derive(self._trace, ref):
                self._centre(name, "sum", derived.centre, derived.params, derived.facts)
                self._add_sides(name, derived.alternatives)
            else:
                calibrated[name] = may_flip[name] = ref
        if calibrated:
            self._calibrate(calibrated)
        if may_flip:
            self._check_open_ties(may_flip)
            runs = list(flips.flipped_runs(self._trace, may_flip, self._precision, self._seed))
            for name in may_flip:
                self._add_sides(name, [run[name] for run in runs])
        for name, expected in self._chosen.items():
            if expected.rule in ("sum", "calibrated"):
                self._note_if_vacuous(name)
        if overwrites.has_contested_writes(self._trace, list(self._refs.values())):
            self.notes.append(
                "an index repeats, and PyTorch leaves open which write wins; "
                "the golden holds the CPU's choice, so a right kernel may fail it"
            )
        return list(self._chosen.values())

    def _check_open_ties(self, refs: Mapping[str, Ref]) -> None:
        """A few elements may each take a tie's other result. Beyond that no rule could tell right from wrong."""
        run, largest = flips.retied_run(self._trace, refs, self._precision) or ({}, 1)
        for name, values in run.items():
            expected = self._chosen[name]
            moved = self._is_outside(
                name, values.astype(expected.values.dtype) if expected.rule == "exact" else values
            ).sum()
            if moved and (largest > _LARGEST_OPEN_TIE or moved > np.count_nonzero(expected.values) / 4):
                raise Unrecordable(
                    "no unique result",
                    f"{name} depends on an order that PyTorch leaves open, of ties or under sorted=False; "
                    "pass stable=True, use keys without ties, or return the selection's own values and indices",
                )

    def _calibrate(self, refs: Mapping[str, Ref]) -> None:
        for label, self._precision in _FALLBACK_CENTRES.items():
            try:
                results = Calibration(self._trace, refs, self._natives, self._seed, self._precision).results()
                break
            except RERUN_ERRORS:
                if label == "native":
                    raise
        if label != "float64":
            self.notes.append(f"the call does not run in float64, so its budget centres on a {label} run")
        for name, result in results.items():
            step, role = ties.selected_by(self._trace, refs[name]) or (None, "")
            if step and role == "values" and step.arg("sorted") is False:
                result.params |= ties.layout(step, refs[name])
            self._centre(name, "calibrated", result.centre, result.params, result.facts)
            if result.params["rounds_alone"] and abs(judge(self._chosen[name], self._natives, Leniency()).bias) > 0.3:
                self._chosen[name].params = {**self._chosen[name].params, "rounds_alone": False}  # right ones lean too
        for run in factors.resigned_runs(self._trace, refs, self._precision):
            for name in refs:
                if self._is_outside(name, run[name]).any():
                    raise Unrecordable(
                        "no unique result",
                        f"{name} depends on the arbitrary signs of a decomposition's vectors; "
                        "return all its factors, or something that the signs cancel in",
                    )

    def _centre(self, name: str, rule: str, centre: Array, params: dict[str, Any], facts: dict[str, Array]) -> None:
        expected = self._chosen[name]
        expected.rule, expected.params = rule, {"distinct": storing.distinct_values(centre), **params}
        if self._call.reference == "float32":
            single = Rerun(self._trace, working).arrays({name: self._refs[name]})[name]
            expected.values = storing.round_to(single, expected.dtype)
        elif self._call.reference != "native":
            expected.values = storing.round_to(centre, expected.dtype)
        stored = storing.as_centre(centre, expected.dtype)
        is_output = stored.dtype == expected.values.dtype and fast_digest(stored) == fast_digest(expected.values)
        expected.facts = facts if is_output else {"centre": stored, **facts}

    def _is_outside(self, name: str, values: Array) -> Array:
        return (judge(self._chosen[name], {name: values}, Leniency()).scores > 1).reshape(values.shape)

    def _add_sides(self, name: str, alternatives: Iterable[Array]) -> None:
        """Keep, for each element, the lowest and highest alternative that its budget does not already cover."""
        expected = self._chosen[name]
        own = self._natives[name]
        if expected.rule == "exact":
            centre, alternatives = expected.values, [it.astype(own.dtype) for it in alternatives]
        else:
            centre = widen(expected.facts.get("centre", expected.values))
            # An intermediate that overflows natively gives no number where the wide run gives one. Both are right.
            own = widen(own)
            overflowed = (
                np.where(np.isfinite(own) == np.isfinite(centre), centre, own)
                if expected.rule == "calibrated"
                else centre
            )
            alternatives = [*map(widen, alternatives), overflowed]
        outside = [(it, mask) for it in alternatives if (mask := self._is_outside(name, it)).any()]
        if not outside:
            return
        low, high = np.array(centre), np.array(centre)
        with np.errstate(all="ignore"):
            for values, mask in outside:
                np.copyto(low, values, where=mask & (values.real < low.real))
                np.copyto(high, values, where=mask & ~(values.real < centre.real) & ~(values.real < high.real))
        between = np.zeros(centre.shape, bool)
        expected.facts = {**expected.facts, "low": low, "high": high, "between": between}
        # Where several flips add up, there are more right answers than two sides.
        between |= np.any([self._is_outside(name, values) for values, _ in outside], axis=0)

    def _note_if_vacuous(self, name: str) -> None:
        expected = self._chosen[name]
        centre = widen(expected.facts.get("centre", expected.values)).reshape(-1)
        with np.errstate(all="ignore"):
            budget = allowance(expected, centre, slice(None), frozenset())[1]
        largest = np.abs(centre[np.isfinite(centre)]).max(initial=0.0)
        if largest and np.median(budget) > largest / 2:
            self.notes.append(f"{name} is mostly rounding noise, so a pass says little about its values")
