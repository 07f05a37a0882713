"""The contract of a case: which calls of its op are valid. docs/contracts.md describes the keys ``takes`` and ``dims``.

``generate`` and ``shrink`` make only calls that meet it. It is not part of the case hash. A *name* stands for a size,
such as ``B``. A *position* names an argument or a part of one, such as "args[0]". The field names of the structs are
stored in evaluated files.
"""

from collections.abc import Sequence
from graphlib import TopologicalSorter
from typing import Any, Literal

import msgspec

from goldens.model.expressions import Expression, Sizes, names_in, value_of
from goldens.model.values import CaseDict

UNNAMED = "_"  # an axis or an argument that stays as it is in the case


class ArgumentRule(msgspec.Struct, frozen=True, omit_defaults=True):
    """One entry of ``takes``. It describes a tensor, an integer, or a list of integers. A row is the last axis."""

    position: str
    shape: tuple[str, ...] | None = None  # an expression or UNNAMED for each axis; None if the whole shape stays
    equals: str | None = None  # the value of an integer argument
    integers: tuple[Expression, Expression] | None = None  # the range of the values, with the second excluded
    distinct: bool | Literal["rows"] = False
    sorted: bool = False  # no row falls
    sum: Expression | None = None  # of each row
    cumulative: bool = False  # the argument holds the running totals of the values that the fields above describe
    leading_zero: bool = False  # a 0 comes before those totals
    padding: int | None = None  # a value that may stand anywhere and any number of times
    vary: tuple[str, ...] = ()  # "layout" and "values", if they may differ from the case's in any way

    @property
    def named_axes(self) -> list[tuple[int, str]]:
        """The number and the expression of each axis that has one."""
        return [(axis, size) for axis, size in enumerate(self.shape or ()) if size != UNNAMED]

    @property
    def bounds(self) -> list[Expression]:
        """The expressions that limit the values."""
        return [*(self.integers or ()), *([] if self.sum is None else [self.sum])]

    def shape_at(self, sizes: Sizes, old: Sequence[int]) -> tuple[int, ...]:
        """Return the argument's shape at these ``sizes``. Unnamed axes are as in ``old``."""
        named = {axis: value_of(size, sizes) for axis, size in self.named_axes}
        return tuple(named.get(axis, size) for axis, size in enumerate(old))

    def range_at(self, sizes: Sizes) -> range:
        """Return the integers that the argument may hold at these ``sizes``. The rule must have ``integers``."""
        assert self.integers
        return range(value_of(self.integers[0], sizes), value_of(self.integers[1], sizes))


class SizeRule(msgspec.Struct, frozen=True, omit_defaults=True):
    """One entry of ``dims``: the values that a name may have."""

    name: str
    values: tuple[Expression, ...]  # the choices; or with `is_range`, the start, the excluded stop and perhaps a step
    is_range: bool = False

    def values_at(self, sizes: Sizes) -> Sequence[int]:
        """Return the allowed values in ascending order. ``sizes`` must have the names that the rule uses."""
        numbers = [value_of(value, sizes) for value in self.values]
        return range(*numbers) if self.is_range else sorted(set(numbers))

    @property
    def as_written(self) -> Any:
        """The entry in the form that a case file has."""
        if self.is_range:
            return ":".join(map(str, self.values))
        return self.values[0] if len(self.values) == 1 else list(self.values)


class Contract(msgspec.Struct, frozen=True):
    """The keys ``takes`` and ``dims`` of a case."""

    takes: tuple[ArgumentRule, ...]
    dims: tuple[SizeRule, ...] = ()

    def argument(self, position: str) -> ArgumentRule | None:
        """Return the rule for the argument at ``position``, if it has one."""
        return next((rule for rule in self.takes if rule.position == position), None)

    def dim(self, name: str) -> SizeRule | None:
        """Return the rule for ``name``, if it has one."""
        return next((rule for rule in self.dims if rule.name == name), None)

    def names_in_takes(self) -> list[str]:
        """Return the names that ``takes`` uses, in order."""
        return names_in(
            *(size for rule in self.takes for _, size in rule.named_axes),
            *(rule.equals for rule in self.takes if rule.equals),
            *(bound for rule in self.takes for bound in rule.bounds),
        )

    def names(self) -> list[str]:
        """Return every name, each after those that its entry of ``dims`` uses. Raise ``CycleError`` if none can be."""
        uses: dict[str, list[str]] = {name: [] for name in self.names_in_takes()}
        return list(TopologicalSorter(uses | {rule.name: names_in(*rule.values) for rule in self.dims}).static_order())

    def as_written(self) -> CaseDict:
        """Return ``takes`` and ``dims`` as a case file has them. ``takes`` is a list if its positions allow that."""
        entries = {rule.position: _entry_of(rule) for rule in self.takes}
        listed = [f"args[{index}]" for index in range(len(entries))]
        takes = [entries[position] for position in listed] if entries.keys() == set(listed) else entries
        return {"takes": takes, "dims": {rule.name: rule.as_written for rule in self.dims}}


def _entry_of(rule: ArgumentRule) -> Any:
    """Return the entry of ``takes`` for ``rule``: a string if that is enough, or else a table."""
    table = {key: value for key, value in msgspec.to_builtins(rule).items() if key != "position"}
    if rule.shape is not None:
        table["shape"] = " ".join(rule.shape)
    return rule.equals or (table["shape"] if list(table) == ["shape"] else table)
