"""The types of a trace: the list of ATen ops that one call ran, and the storages that those ops read and wrote.

tracer.py makes a trace, rerun.py runs it again, and the modules in budgets/ read it to choose a comparison rule. Terms:

- A step is one ATen op in the trace. View ops are not steps, since a ``Ref`` describes a view by itself.
- A step is behind a tensor if the tensor's values depend on that step. Dependence is tracked for whole storages.
- A mask is a set of steps, held as an integer. Bit i is set if the step with index i is in the set.
- An inexact dtype is a floating-point or complex one.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import or_
from typing import Any, NamedTuple

import torch

from goldens.execution.base.tensors import is_inexact
from goldens.execution.tracing import aten

WHOLE_CALL = "call"  # the name of the only step of a call that could not be traced op by op
NARROWER_THAN_DOUBLE = {torch.float64: torch.float32, torch.complex128: torch.complex64}


class Ref(NamedTuple):
    """A tensor in a trace, described as a view of a numbered storage. It holds no values."""

    storage: int  # a key of ``Trace.storages``
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    conj: bool = False  # as ``Tensor.is_conj()``: the view conjugates the stored values
    neg: bool = False  # as ``Tensor.is_neg()``: the view negates them

    def is_same_elements(self, other: "Ref | None") -> bool:
        """Return whether ``other`` views the same stored elements in the same shape.

        Axes of size 1 are ignored, and so are ``conj`` and ``neg``.
        """

        def layout(ref: Ref) -> tuple[Any, ...]:
            return ref.storage, ref.dtype, ref.offset, [axis for axis in zip(ref.shape, ref.strides) if axis[0] != 1]

        return other is not None and layout(self) == layout(other)


def map_arguments(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply ``function`` to ``value``, or to each item in its nested lists and tuples, which all become lists.

    A ``Ref`` is one item, although it is a tuple.
    """
    if isinstance(value, (list, tuple)) and not isinstance(value, Ref):
        return [map_arguments(function, item) for item in value]
    return function(value)


def flat(value: Any) -> Iterator[Any]:
    """Yield ``value`` itself, or each item in its nested lists and tuples. A ``Ref`` is one item."""
    if isinstance(value, (list, tuple)) and not isinstance(value, Ref):
        for item in value:
            yield from flat(item)
    else:
        yield value


def refs_in(values: Iterable[Any]) -> list[Ref]:
    """Return each ``Ref`` among ``values``, including those in nested lists and tuples."""
    return [item for item in flat(list(values)) if isinstance(item, Ref)]


def float_bits(dtype: torch.dtype) -> int:
    """Return the width of an inexact ``dtype`` in bits. For a complex dtype, it is the width of the real part."""
    return torch.finfo(dtype).bits


def is_half(dtype: torch.dtype) -> bool:
    """Return whether an inexact ``dtype`` is narrower than float32. That includes float8."""
    return float_bits(dtype) < 32


@dataclass(eq=False)
class Step:
    """One call of an ATen op in a trace. Steps compare and hash by identity."""

    index: int  # its position in ``Trace.steps``
    name: str  # such as "add", which is also the name of the in-place, foreach and view-copy variants
    op: Callable[..., Any]
    args: dict[str, Any]  # the arguments that the call gave, by name, with a ``Ref`` for each tensor
    defaults: Mapping[str, Any]  # the default arguments in the op's schema
    outputs: list[Ref | None]  # what the op returned, flattened, with None for each value that is not a tensor
    written: frozenset[str]  # the names of the given tensor arguments that the op changes
    destinations: frozenset[str]  # the names of the written arguments that it does not read, such as ``out``
    upstream: int  # the mask of the steps that its arguments depend on
    # For each storage among its arguments, the mask of the earlier steps whose rounding errors, if they make any, are
    # still in the values.
    error_sources: dict[int, int]
    is_tagged_pointwise: bool = False  # the op has ``torch.Tag.pointwise``
    is_tagged_random: bool = False  # the op has ``torch.Tag.nondeterministic_seeded``
    draws: bool = False  # the op advanced torch's default generator
    # For a step that ``decides``, copies from the traced run: of its last result, and of a selection's input.
    decision: torch.Tensor | None = None
    keys: torch.Tensor | None = None

    def arg(self, name: str) -> Any:
        """Return the argument ``name``, or its default if it was not given, or None if there is no such argument."""
        return self.args.get(name, self.defaults.get(name))

    def is_in(self, mask: int) -> bool:
        """Return whether this step is in the set of steps ``mask``."""
        return bool(mask >> self.index & 1)

    def feeds(self, other: "Step") -> bool:
        """Return whether the arguments of ``other`` depend on this step, directly or through other steps."""
        return self.is_in(other.upstream)

    @cached_property
    def inputs(self) -> list[Ref]:
        """The tensors that the step reads, in the order of its arguments."""
        return refs_in(value for name, value in self.args.items() if name not in self.destinations)

    @cached_property
    def results(self) -> list[Ref]:
        """The tensors that the step returns, and then the arguments that it writes. A tensor may be there twice."""
        return refs_in([self.outputs, [self.args[name] for name in self.written]])

    @cached_property
    def rounds(self) -> bool:
        """Whether the step does floating-point arithmetic that rounds, so that correct kernels may differ.

        A step with an inexact input or result is assumed to round, unless its op is in ``aten.EXACT``. Such an exact op
        rounds too if it accumulates or reduces (as ``index_put`` and ``scatter`` may), rounds to decimals, or takes a
        complex modulus. A cast does not count; see ``narrows``.
        """
        if not any(is_inexact(ref.dtype) for ref in self.inputs + self.results):
            return False
        has_arithmetic_option = self.arg("accumulate") or self.arg("reduce") or self.arg("decimals")
        takes_modulus = self.name in aten.EXACT_UNLESS_COMPLEX and self.inputs[0].dtype.is_complex
        return self.name not in aten.EXACT or bool(has_arithmetic_option) or takes_modulus

    @cached_property
    def narrows(self) -> bool:
        """Whether the step is a cast that rounds: from one inexact dtype to another that is no wider.

        Float16 to bfloat16 counts. Such a cast has one correct result by itself, but a compiler may remove it when it
        fuses ops. No compiler may remove a cast to float8, so that one does not count; see ``casts_to_float8``.
        """
        return self._is_rounding_cast and not self.casts_to_float8

    @cached_property
    def rounded_literals(self) -> dict[str, float]:
        """The Python numbers that the step puts into a 16-bit or 32-bit float, if that changes them, by name.

        The values are the rounded ones. An example is the 0.1 of ``full`` or ``masked_fill``.
        """
        dtype = self.results[0].dtype if self.results else None
        if dtype not in (torch.float16, torch.bfloat16, torch.float32) or self.rounds or "backward" in self.name:
            return {}
        numbers = {name: self.args.get(name) for name in aten.LITERAL_ARGUMENTS}
        exact = {name: float(number) for name, number in numbers.items() if isinstance(number, (int, float))}
        rounded = {name: torch.tensor(number, dtype=torch.float64).to(dtype).item() for name, number in exact.items()}
        return {name: number for name, number in rounded.items() if math.isfinite(number) and number != exact[name]}

    @cached_property
    def casts_to_float8(self) -> bool:
        """Whether the step rounds floating-point values to the grid of a float8 dtype. Every rerun rounds there too."""
        is_foreach = isinstance(self.args.get("self"), list)  # reruns treat that as any other narrowing cast
        return self._is_rounding_cast and float_bits(self.results[0].dtype) == 8 and not is_foreach

    @property
    def _is_rounding_cast(self) -> bool:
        if self.name not in aten.CASTS or not self.results or not is_inexact(self.results[0].dtype):
            return False
        source, target = self.inputs[-1].dtype, self.results[0].dtype  # ``copy`` has its source last
        return is_inexact(source) and source != target and float_bits(target) <= float_bits(source)

    @property
    def gives_indices(self) -> bool:
        """Whether the step is a selection that returns indices, as ``topk`` does. ``max`` without ``dim`` does not."""
        is_selection = self.name in aten.INDEXED_SELECTIONS and isinstance(self.args.get("self"), Ref)  # not foreach
        return is_selection and (self.name.startswith("arg") or len(self.outputs) == 2)

    @property
    def decides(self) -> bool:
        """Whether the step's last result can decide what later steps compute: it is indices, or a comparison's mask."""
        is_mask = self.name in aten.COMPARISONS and [ref and ref.dtype for ref in self.outputs] == [torch.bool]
        return self.gives_indices or is_mask

    @property
    def is_opaque(self) -> bool:
        """Whether the step's inside is unknown: it is a whole call that could not be traced, or a non-ATen op."""
        return self.name == WHOLE_CALL or "::" in self.name

    @property
    def is_elementwise(self) -> bool:
        """Whether the op works element by element. Casts do."""
        return self.is_tagged_pointwise or self.name in aten.UNTAGGED_ELEMENTWISE or self.name in aten.CASTS

    @property
    def scales_exactly(self) -> bool:
        """Whether the step multiplies or divides by a Python number of ±2ⁿ, which adds no rounding error."""
        factor = self.args.get("other")
        return self.name in ("mul", "div") and isinstance(factor, (int, float)) and abs(math.frexp(factor)[0]) == 1 / 2

    @property
    def gives_whole_numbers(self) -> bool:
        """Whether the op gives whole numbers, as a comparison, ``floor`` or a ``div`` with a ``rounding_mode`` does.

        An earlier rounding error then either makes one jump, or vanishes. The answer follows from the op and its
        options, and not from the dtype.
        """
        if self.name == "div":
            return self.arg("rounding_mode") is not None
        return self.name in aten.WHOLE_NUMBERS and not self.arg("decimals")

    @cached_property
    def is_discontinuous(self) -> bool:
        """Whether a tiny change of an input can make the result jump, as in a cast to integers or to float8."""
        if self.is_opaque:
            return self.rounds  # it may hide a discontinuity
        if self.name.startswith("grid_sampler") and not self.name.endswith("backward"):
            return self.arg("interpolation_mode") == aten.NEAREST  # the other modes interpolate continuously
        if self.name in aten.CASTS:
            return self.casts_to_float8 or (is_inexact(self.inputs[-1].dtype) and not is_inexact(self.results[0].dtype))
        return self.name in aten.DISCONTINUOUS and (self.name != "div" or self.arg("rounding_mode") is not None)


# Is called after each step that ``decides``, with its real arguments and its result, and may overwrite that result.
Decide = Callable[[Step, dict[str, Any], Any], None]


@dataclass
class Trace:
    """The steps of one call in the order that they ran, and the storages that they used, by storage number."""

    steps: list[Step] = field(default_factory=list)
    # The first contents, as a flat tensor, of each storage that no step created: the call's inputs and any constants.
    initial_values: dict[int, torch.Tensor] = field(default_factory=dict)
    # The dtype and the final number of elements of every storage.
    storages: dict[int, tuple[torch.dtype, int]] = field(default_factory=dict)
    # For each storage that a step created or wrote, the mask of all the steps behind its final contents.
    writers: dict[int, int] = field(default_factory=dict)
    # For each of those storages, the mask of the steps whose rounding errors, if any, are in its final contents.
    error_sources: dict[int, int] = field(default_factory=dict)
    # The indices of the steps that keep their traced ``decision`` in every rerun. See budgets/ambiguity/routing.py.
    pinned: frozenset[int] = frozenset()
    # If the trace ends with a case's ``compare``: the dtypes of the tensors that the call itself returned.
    raw_dtypes: frozenset[torch.dtype] = frozenset()
    # Runs the call's own code again, and returns the new trace and its results by name. None for an opaque call.
    retrace: "Callable[[Decide], tuple[Trace, dict[str, Ref]]] | None" = None

    def roundings_in(self, ref: Ref) -> list[Step]:
        """Return the steps whose rounding errors are in the final values of ``ref``: those that round, then the casts.

        ``inexact_steps`` says which casts count. An error that went through a step that gives integers or whole
        numbers, such as ``floor``, is no longer there.
        """
        return inexact_steps(self.steps_in_mask(self.error_sources.get(ref.storage, 0)))

    def roundings_before(self, step: Step, refs: Iterable[Ref]) -> list[Step]:
        """Return the earlier steps and casts whose rounding errors are in ``refs``, which are inputs of ``step``.

        They are in the order that they ran, and every narrowing cast counts.
        """
        mask = reduce(or_, (step.error_sources.get(ref.storage, 0) for ref in refs), 0)
        return [earlier for earlier in self.steps_in_mask(mask) if earlier.rounds or earlier.narrows]

    def is_all_of_its_storage(self, ref: Ref) -> bool:
        """Return whether ``ref`` has its storage's dtype and number of elements, and has no stride of 0."""
        dtype, length = self.storages[ref.storage]
        return (ref.dtype, math.prod(ref.shape)) == (dtype, length) and 0 not in ref.strides

    def steps_behind(self, refs: Iterable[Ref]) -> list[Step]:
        """Return the steps that the final values of any of ``refs`` depend on, in the order that they ran."""
        mask = 0
        for ref in refs:
            mask |= self.writers.get(ref.storage, 0)
        return self.steps_in_mask(mask)

    def steps_after(self, step: Step, result: Ref) -> list[Step]:
        """Return the steps that depend on ``result``, one of the results of ``step``, in the order that they ran."""
        later = [other for other in self.steps[step.index + 1 :] if step.feeds(other)]
        readers = sum(1 << other.index for other in later if any(ref.storage == result.storage for ref in other.inputs))
        return [other for other in later if other.is_in(readers) or other.upstream & readers]

    def lowered_to_float32(self, kept: Iterable[Ref]) -> "Trace":
        """Return a copy of the trace with float32 in place of float64, and complex64 in place of complex128.

        The tensors ``kept`` keep such a dtype, and so does each one that steps link to them without a narrower dtype in
        between. The values in ``initial_values`` stay as they are. A rerun converts them when it reads them.
        """

        def doubles(refs: Iterable[Ref]) -> set[int]:
            return {ref.storage for ref in refs if ref.dtype in NARROWER_THAN_DOUBLE}

        def lowered(value: Any) -> Any:
            if isinstance(value, Ref):
                return value._replace(dtype=lowered(value.dtype))
            return NARROWER_THAN_DOUBLE.get(value, value) if isinstance(value, torch.dtype) else value

        used = {step: doubles(step.inputs + step.results) for step in self.steps}
        wide = doubles(kept)
        while linked := set().union(*(numbers for numbers in used.values() if numbers & wide)) - wide:
            wide |= linked
        steps = [
            step
            if used[step] & wide
            else replace(
                step,
                args={name: map_arguments(lowered, value) for name, value in step.args.items()},
                outputs=map_arguments(lowered, step.outputs),
            )
            for step in self.steps
        ]
        storages = {
            number: (dtype if number in wide else lowered(dtype), length)
            for number, (dtype, length) in self.storages.items()
        }
        return replace(self, steps=steps, storages=storages)

    def steps_in_mask(self, mask: int) -> list[Step]:
        """Return the steps in the set ``mask``, in the order that they ran."""
        return [step for step in self.steps[: mask.bit_length()] if step.is_in(mask)]


def upstream_of(steps: Iterable[Step]) -> int:
    """Return the mask of all the steps that any of ``steps`` depends on."""
    return reduce(or_, (step.upstream for step in steps), 0)


def inexact_steps(steps: list[Step]) -> list[Step]:
    """Return those of ``steps`` in whose results correct kernels may differ: the steps that round, then the casts.

    A compiler may remove a narrowing cast. That changes the result only if one of ``steps`` rounds, or if the cast
    feeds another cast or a discontinuous step among them. So a narrowing cast is included only in those cases.
    """
    rounding = [step for step in steps if step.rounds]
    affected_by_casts = [step for step in steps if step.name in aten.CASTS or step.is_discontinuous]
    casts = [step for step in steps if step.narrows]
    return rounding + [cast for cast in casts if rounding or any(map(cast.feeds, affected_by_casts))]
