"""The types that the parts of ``goldens generate`` share: a variation, a seed, and the context of one case.

A *seed* is a valid call of an op, and a *variation* is one change to a call. A generated case is a seed with a few
variations. An *axis group* is a set of axes that must be resized together.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from goldens.model.signatures import Parameter, Signature
from goldens.mutation.axes import AxisGroup
from goldens.mutation.generate.agreements import AxisPair
from goldens.mutation.mutable_call import Key, MutableCall, Place
from goldens.mutation.validator import Validator


class Variation(NamedTuple):
    """One change that could be applied to a particular call."""

    # dtype, size, shape, argument, values, layout, form, gradient, list, error or neighbour; or "seed" for the choice
    # of the seed
    kind: str
    family: str  # the variations of one family take the same branch in most kernels
    detail: str  # which member of the family this is, such as the exact size
    target: str  # the operand, axis or argument that is changed; empty for the whole call
    apply: Callable[[], MutableCall]  # returns the changed call
    weight: float = 1.0  # how often to choose it; below 1 if it is expensive, or if few kernels branch on it
    masking: float = 0.0  # the chance that it hides a bug that the case's other variations would expose

    @property
    def tags(self) -> list[str]:
        """The tags for a case with this variation: ``kind:family``, and ``target:detail`` if it has a target.

        Spaces become hyphens.
        """
        tags = [f"{self.kind}:{self.family}", *[f"{self.target}:{self.detail}"] * bool(self.target)]
        return [re.sub(r"\s+", "-", tag.replace(", ", ",")) for tag in tags]


ListVariations = Callable[[MutableCall, "Context"], Iterator[Variation]]


@dataclass
class Seed:
    """A valid call to start from, and what dry runs on the CPU have shown about it."""

    call: MutableCall
    parameters: Mapping[Key, Parameter]
    groups: list[AxisGroup]
    small_sizes: dict[AxisGroup, list[int]]  # the sizes that each group can be reduced to, in descending order
    divisors: list[Place]  # the inputs in which the CPU rejects an integer zero
    unchecked_equalities: list[AxisPair]  # axes that must stay equal, although the CPU does not check it
    differentiable: list[Place]  # the inputs whose gradients may be checked
    needs_dense_inputs: bool  # the op ignores strides, so its tensors must have no gaps, and all the same order


@dataclass
class Context:
    """Everything that the functions that list variations need to know while one case is made."""

    seed: Seed
    signature: Signature
    validator: Validator
    dtypes: Sequence[str]  # the dtypes to generate cases in
    sample_values: Mapping[str, list[Any]]  # the strings and floats that the seeds pass, by parameter name
    random: Random
    size_limits: Mapping[str, int]  # by axis label: the least size that would be too slow
