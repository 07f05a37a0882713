"""Deriving the `exact` rule: integers, and whatever only moves or selects values."""

from collections.abc import Iterator

from goldens.compare.rules.exact import Exact
from goldens.compare.rules.formats import is_inexact
from goldens.execution.calls import is_gradient
from goldens.execution.deriving.evidence import Evidence
from goldens.execution.tracing import aten
from goldens.execution.tracing.trace import inexact_steps


def derive(evidence: Evidence, names: list[str]) -> Iterator[Exact]:
    for name in names:
        if not is_inexact(evidence.dtype_of(name)) or not inexact_steps(evidence.steps_behind(name)):
            evidence.may_flip.add(name)  # a mask or an index may come from rounded values
            yield as_recorded(evidence, name)


def as_recorded(evidence: Evidence, name: str) -> Exact:
    dtype, values = evidence.dtype_of(name), evidence.natives[name]
    return Exact(name=name, dtype=dtype, values=values, any_zero=takes_any_zero(evidence, name))


def takes_any_zero(evidence: Evidence, name: str) -> bool:
    chooses_among_zeros = any(step.name in aten.EITHER_ZERO for step in evidence.steps_behind(name))
    return is_inexact(evidence.dtype_of(name)) and (is_gradient(name) or chooses_among_zeros)
