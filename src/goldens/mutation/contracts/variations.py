"""What ``generate`` needs for a call whose validity the CPU cannot tell: its seeds, and its own variations.

A *seed* is the valid call that a case starts from, and a *variation* is one change to it. The functions that list
variations yield nothing for any other call.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from random import Random
from typing import Any

from goldens.model.contract import ArgumentRule
from goldens.model.expressions import names_in
from goldens.mutation.contracts import integers, resizing, safety, validity
from goldens.mutation.contracts.sizes import MODEL_ELEMENTS, USUAL_ELEMENTS, SizeChooser
from goldens.mutation.generate.variation import Context, Variation
from goldens.mutation.mutable_call import MutableCall, Place, position_of, tables_of
from goldens.mutation.operand import Operand
from goldens.mutation.roles import with_roles

# For each family: the sizes to choose from, for a name that has a range or no rule.
_SIZES = {
    "small": (2, 3, 4, 5, 6, 7),
    "vector": tuple(size + step for size in (8, 16, 32, 64) for step in (-1, 0, 1)),
    "tile": (100, 200, *(size + step for size in (128, 256, 512) for step in (-1, 0, 1))),
}
# By family: how often it is chosen. The default is 1.
_WEIGHTS = {"model size": 2.0, "large": 0.5, "tile": 0.5, integers.LOWEST: 0.3}
_IN_ORDER_WEIGHT = 0.3  # the patterns of distinct integers are in order, which hides a kernel that ignores them
_MASKING = {integers.LOWEST: 0.8, "one": 0.5, "empty": 0.9}  # by family: the chance that it hides another bug


def seed_versions(candidates: Sequence[MutableCall]) -> Sequence[MutableCall]:
    """Return the versions of one case's call to try as a seed, in order. ``candidates`` are the usual versions.

    With a contract, the seed is the case's own call, at small sizes if it is large. Without one, its tables are fixed.
    """
    if not (original := candidates[0].original):
        return candidates
    as_in_case = with_roles(replace(candidates[0], arguments=original.arguments))
    if not as_in_case.contract:
        fixed = {
            place: replace(as_in_case.operands[place], is_index=True, is_fixed=True) for place in tables_of(original)
        }
        outs = {(key,): value for key, value in original.arguments.items() if key not in candidates[0].arguments}
        return [candidate.with_changes(outs | fixed) for candidate in candidates]
    seed = as_in_case.with_changes({place: _with_role(as_in_case, place) for place in as_in_case.operands})
    if validity.rejection_of(seed):
        return [seed]
    chooser = _chooser_for(original)
    sizes = chooser.small() if chooser.largest_tensor(chooser.present) > USUAL_ELEMENTS else None
    return [resizing.redrawn(seed, sizes, Random(0)), seed] if sizes else [seed]


@lru_cache(maxsize=64)
def _chooser_for(original: MutableCall) -> SizeChooser:
    return SizeChooser(original)


def _with_role(call: MutableCall, place: Place) -> Operand:
    """Return the tensor at ``place``, unshared, and marked so that other variations leave it to the contract."""
    assert call.contract
    operand, rule = call.operands[place], call.contract.argument(position_of(place))
    operand = replace(operand, same_as="" if rule else operand.same_as, shares_with="")
    is_data = operand.dtype == validity.data_dtype(call)
    if rule and "values" in rule.vary:
        return operand
    return replace(operand, is_index=not is_data, is_fixed=not is_data, is_unchecked=True)


def size_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield variations that give one name of the contract a size of each family, and the other names sizes that fit.

    Each also fills the named arguments with new values. "model size" makes a length as long as the size limit allows.
    """
    if not (call.contract and call.original):
        return
    chooser, random = _chooser_for(call.original), context.random

    def with_size(name: str, size: int) -> MutableCall:
        return resizing.redrawn(call, chooser.around(name, size, random), random)

    def long_variations(family: str, names: list[str], count: int) -> Iterator[Variation]:
        for name in random.sample(names, min(len(names), count)):
            if (sizes := chooser.with_long(name, random)) and sizes[name] < context.size_limits.get(name, math.inf):
                apply = partial(resizing.redrawn, call, sizes, random)
                yield Variation("size", family, str(sizes[name]), name, apply, _WEIGHTS[family])

    listed = [rule.name for rule in call.contract.dims if not rule.is_range]
    for name in chooser.names:
        values = chooser.values_of(name, chooser.present)
        for family, size in _listed_sizes(values) if name in listed else _usual_sizes(values, random):
            if size < context.size_limits.get(name, math.inf) and chooser.can_have(name, size):
                weight, masking = _WEIGHTS.get(family, 1.0), _MASKING.get(family, 0)
                yield Variation("size", family, str(size), name, partial(with_size, name, size), weight, masking)
    open_names = [name for name in chooser.names if name not in listed]
    limits = names_in(*(bound for rule in call.contract.takes if not rule.distinct for bound in rule.bounds))
    lengths = [name for name in open_names if name in limits] or open_names
    yield from long_variations("model size", lengths, 2)
    yield from long_variations("large", [name for name in open_names if name not in lengths], 1)


def _listed_sizes(values: Sequence[int]) -> Iterator[tuple[str, int]]:
    """Yield each choice of a name as a family of its own, since a kernel often has code for each."""
    return ((f"listed {value}", value) for value in values)


def _usual_sizes(values: Sequence[int], random: Random) -> Iterator[tuple[str, int]]:
    """Yield a family and a size among ``values`` for each family that has one, and for both ends of the range."""
    for value in values[:1]:
        yield {0: "empty", 1: "one"}.get(value, "lowest"), value
    if 1 in values[1:2]:
        yield "one", 1
    for family, sizes in _SIZES.items():
        if allowed := [size for size in sizes if size in values]:
            yield family, random.choice(allowed)
    if len(values) > 2 and values[-1] <= USUAL_ELEMENTS:
        yield "highest", values[-1]
        yield "between", random.choice(values)


def integer_variations(call: MutableCall, context: Context) -> Iterator[Variation]:
    """Yield each pattern of values for each argument whose integers the contract names.

    Without a contract, yield lower values for the one table where that is safe, if there is one.
    """
    if call.contract:
        for place, rule, old in resizing.ruled_arguments(call):
            for pattern in integers.patterns_for(rule) if rule.integers else ():
                apply = partial(_with_pattern, call, place, rule, old, pattern, context.random)
                is_in_order = rule.distinct and pattern != integers.PADDED
                weight = _IN_ORDER_WEIGHT if is_in_order else _WEIGHTS.get(pattern, 1.0)
                if pattern != integers.LOWEST or call.input_numel < MODEL_ELEMENTS // 2:  # or most is never read
                    yield Variation("values", pattern, pattern, rule.position, apply, weight, _MASKING.get(pattern, 0))
    elif call.original and (found := safety.lowered(call.original, context.random)):
        place, values = found
        apply = partial(call.with_changes, {place: resizing.with_integers(call.operands[place], values)})
        yield Variation("values", "lower integers", "lower", position_of(place), apply)


def _with_pattern(
    call: MutableCall, place: Place, rule: ArgumentRule, old: Any, pattern: str, random: Random
) -> MutableCall:
    sizes, shape = resizing.sizes_of(call), resizing.shape_of(old)
    if not integers.can_fill(rule, shape, sizes):  # its case has more padding than distinct values
        return call
    return call.with_changes({place: resizing.with_integers(old, integers.drawn(rule, shape, sizes, pattern, random))})
