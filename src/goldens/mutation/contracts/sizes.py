"""Choosing sizes for the names of a contract, so that every argument can be filled and the call is not too large."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property
from random import Random

from goldens.model.expressions import Sizes, names_in
from goldens.mutation import constraints
from goldens.mutation.contracts import integers, resizing
from goldens.mutation.mutable_call import MutableCall

USUAL_ELEMENTS = 2**17  # in one tensor of most generated cases
MODEL_ELEMENTS = 2**20  # in one tensor of a case at a model's size
_ANY_SIZE = range(1, 2**31)  # for a name that `dims` does not limit
_FIRST_LONG_SIZE, _LONG_TRIES = 1024, 6
_SMALL_CHOICES = (None, 8, 4, 3, 2)  # for each try, how many of a name's lowest values it chooses from


class SizeChooser:
    """Chooses other sizes for a call that meets its contract.

    Attributes:
        present: The size of each name in the call.
        names: The names that may be given another size. The others are constant, or follow from these.
    """

    def __init__(self, call: MutableCall) -> None:
        assert call.contract
        self._contract, self._order = call.contract, call.contract.names()
        self._dims = {rule.name: rule for rule in call.contract.dims}
        self._arguments = [(rule, resizing.shape_of(value)) for _, rule, value in resizing.ruled_arguments(call)]
        self.present = resizing.sizes_of(call)
        self._held = {name: size for name, size in self.present.items() if constraints.is_built_in(call, size)}
        derived = [rule.name for rule in call.contract.dims if len(rule.values) == 1]
        self.names = [name for name in self._order if name not in derived and name not in self._held]
        self._smallest: dict[tuple[str, int], Sizes | None] = {}  # by a name and its size

    def values_of(self, name: str, sizes: Sizes) -> Sequence[int]:
        """Return the values that ``name`` may have beside the other ``sizes``, in ascending order."""
        return self._dims[name].values_at(sizes) if name in self._dims else _ANY_SIZE

    def completed(self, wanted: Sizes) -> dict[str, int] | None:
        """Return ``wanted`` with each size moved up to an allowed value, or else down. Return None if one has none."""
        sizes: dict[str, int] = {}
        try:
            for name in self._order:
                if not (values := self.values_of(name, sizes)):
                    return None
                is_kept = name not in self._dims and wanted[name] == self.present[name]  # which may be 0
                index = min(bisect_left(values, wanted[name]), len(values) - 1)
                sizes[name] = wanted[name] if is_kept else values[index]
        except ZeroDivisionError:
            return None
        return sizes if self._held.items() <= sizes.items() else None

    def is_possible(self, sizes: Sizes) -> bool:
        """Return whether every argument can be filled at these ``sizes``, which come from ``completed``."""
        return not self._unfillable(sizes)

    def largest_tensor(self, sizes: Sizes) -> int:
        """Return the number of elements in the largest argument that has a named axis."""
        return max(
            (math.prod(rule.shape_at(sizes, old)) for rule, old in self._arguments if rule.named_axes), default=1
        )

    def can_have(self, name: str, size: int) -> bool:
        """Return whether ``name`` can have this ``size`` in a call that is not too large."""
        if (name, size) not in self._smallest:
            sizes = self._repaired(self._with_small_sizes(1, Random(0)), {name: size}, 0)
            self._smallest[name, size] = sizes if sizes and self.largest_tensor(sizes) <= MODEL_ELEMENTS else None
        return bool(self._smallest[name, size])

    def around(self, name: str, size: int, random: Random) -> Sizes:
        """Return possible sizes with ``name`` at this ``size``. ``can_have`` must have returned True for them.

        The other names get the case's sizes or small ones at random. They get smaller until the call is cheap.
        """
        for count in _SMALL_CHOICES:
            sizes = self._repaired(self._with_small_sizes(count, random), {name: size}, random.choice((0, 1, 3)))
            if sizes and self.largest_tensor(sizes) <= USUAL_ELEMENTS:
                return sizes
        return self._smallest[name, size] or self.present

    def small(self) -> Sizes | None:
        """Return possible sizes at which every name is as small as it can be, or None if none are found."""
        return self._repaired(self._with_small_sizes(1, Random(0)), {}, 0)

    def with_long(self, name: str, random: Random) -> Sizes | None:
        """Return possible sizes at which ``name`` is nearly as large as it can be, and the others are small."""
        wanted = self._with_small_sizes(2, random)
        values = self.values_of(name, self.completed(wanted) or self.present)
        size, found = _FIRST_LONG_SIZE, None
        for _ in range(_LONG_TRIES):  # tensors grow about in proportion, so each try predicts the next
            index = max(bisect_left(values, size + 1) - 1, 0)
            sizes = self._repaired(wanted, {name: values[index]}, 0) if values else None
            room = MODEL_ELEMENTS / max(self.largest_tensor(sizes), 1) if sizes else 0.25
            found = sizes if room >= 1 and (not found or values[index] > found[name]) else found
            if found and (room < 1.5 or index == len(values) - 1):
                break
            size = min(int(size * room * random.uniform(0.7, 1)), MODEL_ELEMENTS)
        return found

    def _with_small_sizes(self, count: int | None, random: Random) -> dict[str, int]:
        return self.present | {name: self._small(name, count, random) for name in self.names}

    def _small(self, name: str, count: int | None, random: Random) -> int:
        """Return one of the ``count`` lowest values of ``name`` above 0. With None, it is often the present size."""
        if count is None and random.random() < 0.6:
            return self.present[name]
        values = [value for value in self.values_of(name, self.present)[: (count or 8) + 1] if value][: count or 8]
        return random.choice(values or [self.present[name]])

    def _repaired(self, wanted: Sizes, fixed: Sizes, spare: int) -> dict[str, int] | None:
        """Return possible sizes near ``wanted`` that include ``fixed``, or None.

        While an argument cannot be filled, one name that it depends on is raised until it can, and then by ``spare``.
        For example, a cache gets enough blocks for a table of distinct blocks.
        """
        wanted = {**wanted, **fixed}
        for _ in range(len(self._arguments) + len(self._dims) + 1):
            if not (problems := self._problems(wanted, fixed)):
                return self.completed(wanted)

            def solves_first(raised: Sizes, first: str = problems[0]) -> bool:
                return first not in self._problems(raised, fixed)

            options = (self._raised(wanted, name, solves_first, spare) for name in self.names if name not in fixed)
            if not (raised := min(filter(None, options), key=lambda sizes: sum(sizes.values()), default=None)):
                break
            wanted = raised
        return None

    def _raised(self, wanted: Sizes, name: str, is_enough: Callable[[Sizes], bool], spare: int) -> Sizes | None:
        """Return ``wanted`` with ``name`` raised to the least size that ``is_enough``, plus ``spare``, or None."""
        if name not in self._limiting_names:
            return None
        size = wanted[name]
        while not is_enough({**wanted, name: size}):
            if (size := 2 * size + 1) > 2 * MODEL_ELEMENTS:
                return None
        tried = range(wanted[name], size + 1)
        least = tried[bisect_left(tried, True, key=lambda size: is_enough({**wanted, name: size}))]
        return {**wanted, name: least + spare if is_enough({**wanted, name: least + spare}) else least}

    @cached_property
    def _limiting_names(self) -> list[str]:
        """The names that can decide whether an argument can be filled, or whether a size is allowed."""
        ruled = [rule for rule, _ in self._arguments if rule.integers]
        return names_in(
            *(bound for rule in ruled for bound in rule.bounds),
            *(size for rule in ruled if rule.sum is not None for _, size in rule.named_axes),
            *(value for rule in self._contract.dims for value in rule.values),
        )

    def _problems(self, wanted: Sizes, fixed: Sizes) -> list[str]:
        """Return the ``fixed`` names that ``dims`` does not allow, and then the positions that cannot be filled."""
        if not (sizes := self.completed(wanted)):
            return ["dims"]
        return [name for name, size in fixed.items() if sizes[name] != size] + self._unfillable(sizes)

    def _unfillable(self, sizes: Sizes) -> list[str]:
        """Return the positions of the arguments that no values fit at these ``sizes``."""
        positions = []
        for rule, old in self._arguments:
            try:
                shape = rule.shape_at(sizes, old)
                if min(shape, default=0) < 0 or (rule.integers and not integers.can_fill(rule, shape, sizes)):
                    positions.append(rule.position)
            except ZeroDivisionError:
                positions.append(rule.position)
        return positions
