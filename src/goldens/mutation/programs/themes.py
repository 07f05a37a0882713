"""The themes of generated programs. Each adds a few steps that start from the tensor ``x``, and returns a result.

A theme's name is a tag of the case, such as ``program:writes``.
"""

from collections.abc import Callable
from typing import NamedTuple

from goldens.mutation.programs.arithmetic import (
    CASTS,
    CONSTANTS,
    ELEMENTWISE,
    FOLDABLE,
    REDUCTIONS,
    SEARCHES,
    reinterpret,
)
from goldens.mutation.programs.builder import Builder, Value, as_dtype, require
from goldens.mutation.programs.indexing import GATHERS, SCATTERS
from goldens.mutation.programs.moves import COPIES, MIRRORS, MOVES, TRANSPOSES, VIEWS
from goldens.mutation.programs.patterns import PATTERNS
from goldens.mutation.programs.steps import Steps
from goldens.mutation.programs.writes import WRITES

_READS = ELEMENTWISE | MOVES | GATHERS | SCATTERS | REDUCTIONS
ALL_STEPS = _READS | COPIES | CASTS | CONSTANTS | FOLDABLE | WRITES | PATTERNS
_SECOND_THEME_BELOW = 7  # calls. A longer program costs more to shrink, and one error hides all its other bugs.


def _write_through_view(builder: Builder, x: Value) -> None:
    WRITES.apply(builder, VIEWS.apply(builder, x, builder.pick(0, 0, 0, 1, 1, 2)))


def _writable(builder: Builder, x: Value) -> Value:
    return x if builder.can_write(x) else builder.call("torch.clone", x)


def _writes(builder: Builder, x: Value) -> Value:
    """Write one tensor several times, directly or through views."""
    x = _writable(builder, ELEMENTWISE.apply(builder, x) if builder.chance(0.2) else x)
    for _ in range(builder.pick(1, 2, 2, 2, 3)):
        _write_through_view(builder, x)
    builder.keep(x)
    return _READS.apply(builder, x) if builder.chance(0.3) else x


def _aliases(builder: Builder, x: Value) -> Value:
    """Make a copy, a view or a function of a tensor. Then write one of the two, or both, and return both."""
    x = _writable(builder, x)
    if builder.chance(0.25):
        _write_through_view(builder, x)
    earlier = builder.pick(COPIES, COPIES, SCATTERS, SCATTERS, VIEWS, ELEMENTWISE, _READS).apply(builder, x)
    for target in builder.pick([x], [x], [earlier], [earlier, x]):
        require(builder.can_write(target))
        _write_through_view(builder, target)
    builder.keep(x)
    return VIEWS.apply(builder, earlier) if earlier.rank and builder.chance(0.2) else earlier


def _reinterpreted(builder: Builder, x: Value) -> Value:
    """Read an argument through a view with another dtype, and write the argument, that view or the result."""
    bits = reinterpret(builder, "torch.Tensor.view", x)
    earlier = builder.pick(ELEMENTWISE, ELEMENTWISE, COPIES).apply(builder, bits)
    # Arithmetic on the bits of a float can give any value, so only integers are written or viewed back that way.
    for target in builder.pick([x], [earlier, x], [earlier, x], *[[bits]] * (not x.is_float)):
        _write_through_view(builder, target)
    can_view_back = not x.is_float and earlier.dtype == bits.dtype
    return builder.call("torch.Tensor.view", earlier, as_dtype(x.dtype)) if can_view_back else earlier


def _moves(builder: Builder, x: Value) -> Value:
    """Rearrange a tensor several times, so that the compiler must simplify a nested index formula."""
    x = MOVES.apply(builder, ELEMENTWISE.apply(builder, x, builder.pick(0, 1)), builder.pick(2, 2, 3, 4))
    return builder.pick(MIRRORS, MIRRORS, ELEMENTWISE, REDUCTIONS).apply(builder, x)


def _indices(builder: Builder, x: Value) -> Value:
    """Read or replace elements by index, between two other steps."""
    x = (MOVES | ELEMENTWISE).apply(builder, x, builder.pick(0, 1))
    return _READS.apply(builder, builder.pick(GATHERS, SCATTERS).apply(builder, x))


def _reductions(builder: Builder, x: Value) -> Value:
    """Reduce the result of a reduction, which may first be combined with its own input."""
    x = builder.pick(TRANSPOSES, TRANSPOSES, MOVES, ELEMENTWISE).apply(builder, x, builder.pick(0, 1, 1))
    reduced = REDUCTIONS.apply(builder, x)
    if reduced.numel == 1 or (reduced.rank == x.rank and builder.chance(0.5)):
        reduced = builder.call(builder.pick("torch.add", "torch.mul", "torch.maximum"), x, reduced)
    elif builder.chance(0.4):
        reduced = (VIEWS | ELEMENTWISE).apply(builder, reduced)
    if builder.chance(0.2):
        builder.keep(reduced)
    return builder.pick(REDUCTIONS, REDUCTIONS, REDUCTIONS, SEARCHES).apply(builder, reduced)


def _ranges(builder: Builder, x: Value) -> Value:
    """Compute with a range or a constant and with literals, and combine the result with the tensor."""
    known = FOLDABLE.apply(builder, CONSTANTS.apply(builder, x), builder.pick(1, 2, 2, 3))
    if builder.chance(0.25):
        builder.keep(builder.pick(REDUCTIONS, MOVES).apply(builder, known))
    return builder.call(builder.pick("torch.add", "torch.mul", "torch.maximum"), *builder.pick((x, known), (known, x)))


def _dtypes(builder: Builder, x: Value) -> Value:
    """Compute in one dtype, change the dtype, and compute again."""
    x = CASTS.apply(builder, ELEMENTWISE.apply(builder, x, builder.pick(0, 1)), builder.pick(1, 2))
    return builder.pick(ELEMENTWISE, REDUCTIONS, MOVES).apply(builder, x)


def _patterns(builder: Builder, x: Value) -> Value:
    """Add a chain that compilers replace, or nearly such a chain. Then read its result, or write it."""
    result = PATTERNS.apply(builder, x)
    if builder.can_write(result) and result.rank and builder.chance(0.2):
        _write_through_view(builder, result)
        return result
    return _READS.apply(builder, result, builder.pick(0, 0, 1))


class _Theme(NamedTuple):
    function: Callable[[Builder, Value], Value]
    weight: int  # its share of the programs
    ranks: tuple[int, ...] = ()  # for the argument that it starts from; empty for the usual ranks

    @property
    def name(self) -> str:
        return self.function.__name__.lstrip("_")


_THEMES = (
    _Theme(_writes, 4, (1, 2, 2, 2, 3)),
    _Theme(_aliases, 4, (1, 2, 2, 2, 3)),
    _Theme(_reinterpreted, 1, (1, 2, 2)),
    _Theme(_moves, 3),
    _Theme(_indices, 2),
    _Theme(_reductions, 4, (2, 3, 3, 4)),
    _Theme(_ranges, 4),
    _Theme(_dtypes, 2),
    _Theme(_patterns, 5, (2, 2, 3, 4)),
)


def add_themes(builder: Builder) -> list[str]:
    """Add one theme to the program, and a second one if the first is short. Return their names.

    Compiling has a large fixed cost, so a second theme is nearly free. It starts from the first one's result, or from
    an argument of its own. Raise ``Unfit`` if a theme cannot be completed.
    """
    first, second = builder.random.choices(_THEMES, [theme.weight for theme in _THEMES], k=2)
    result = first.function(builder, builder.input(builder.shape(*first.ranks)))
    is_short = len(builder.statements) < _SECOND_THEME_BELOW
    if is_short:
        if result.numel < 4 or builder.chance(0.6):
            builder.keep(result)
            result = builder.input(builder.shape(*second.ranks))
        result = second.function(builder, result)
    builder.keep(result)
    return list(dict.fromkeys(theme.name for theme in (first, second)[: 1 + is_short]))


def add_steps_around(builder: Builder, steps: Steps) -> None:
    """Add one of ``steps``, after a random step and before others. Raise ``Unfit`` if that cannot be done."""
    x = (MOVES | ELEMENTWISE).apply(builder, builder.input(), builder.pick(0, 1))
    continue_from(builder, steps.apply(builder, x))


def continue_from(builder: Builder, x: Value) -> None:
    """End the program with one or two random steps on ``x``. Raise ``Unfit`` if that cannot be done."""
    builder.keep(x, (_READS | CASTS).apply(builder, x, builder.pick(1, 2)))
