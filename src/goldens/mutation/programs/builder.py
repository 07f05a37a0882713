"""``Builder``: a program that grows one call at a time, and is valid after each call.

The builder has no rules for shapes or dtypes. It runs each new call on the CPU, which either refuses the call or gives
the dtype and shape of its results. The CPU does not refuse every write whose result is undefined, so the builder keeps
track of shared memory itself.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import numpy as np

from goldens.arrays import dtypes
from goldens.model import dataflow, rejections
from goldens.model.ops import short_name
from goldens.model.program import ARG, RESULT, Program, Statement, links, links_of
from goldens.model.values import Json, encode_number
from goldens.mutation.layout import Layout, Shape
from goldens.mutation.mutable_call import MutableCall, Symbol
from goldens.mutation.operand import Operand, Recipe
from goldens.mutation.validator import Validator

MAX_ELEMENTS = 8192  # in one tensor
DEVICE = Symbol("device", "target")
_SHORT_SIZES = (1, 2, 2, 3, 3, 4, 4, 5, 6, 8)
_LONG_SIZES = (9, 12, 16, 17, 24, 33, 40, 67)  # a compiler unrolls shorter reductions, and does not vectorise them
# Whether these ops copy depends on the strides. A device may choose the strides of a tensor that it computes.
_COPY_OR_VIEW = ("reshape", "flatten", "contiguous")
_OVERLAPPING_VIEWS = ("expand", "unfold", "as_strided")


class Unfit(Exception):
    """A step cannot be added here. If the CPU refused one of its calls, the message says why."""


def require(condition: object) -> None:
    """Raise ``Unfit`` unless ``condition`` is true."""
    if not condition:
        raise Unfit


def as_dtype(name: str) -> Symbol:
    """Return the dtype ``name`` as an argument of a call."""
    return Symbol("dtype", name)


@dataclass(frozen=True)
class Value:
    """A tensor in a program: an argument of the case, or a result of a call."""

    link: dataflow.Link
    dtype: str
    shape: Shape
    owner: dataflow.Link  # the tensor whose memory this one may view, or else its own link
    may_overlap: bool = False  # several of its elements may be at one address

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        """Whether the dtype is floating-point or complex."""
        return dtypes.is_inexact(self.dtype)


class Builder:
    """One program under construction, with its arguments and its random generator.

    Attributes:
        random: The source of every random choice for this program.
        dtypes: The dtypes that data may have. A dtype that is listed twice is twice as likely.
        wanted_ops: Steps with these ops are preferred, until the program has one of them.
        statements: The calls so far.
        crashes: The rejection reason and the message for each call that crashed the worker, or took too long.
    """

    def __init__(self, validator: Validator, random: Random, dtypes: Sequence[str], wanted_ops: frozenset[str]) -> None:
        self._validator, self.random, self.dtypes, self.wanted_ops = validator, random, dtypes, wanted_ops
        self.statements: list[Statement] = []
        self.crashes: list[tuple[str, str]] = []
        self._operands: list[Operand] = []
        self._kept: list[Value] = []
        self._read_only: list[dataflow.Link] = []  # owners of memory that no later call may write

    @property
    def lacks_wanted_op(self) -> bool:
        """Whether there are wanted ops, and the program has none of them yet."""
        return bool(self.wanted_ops) and all(statement.op not in self.wanted_ops for statement in self.statements)

    def chance(self, probability: float) -> bool:
        """Return True with this ``probability``."""
        return self.random.random() < probability

    def pick(self, *options: Any) -> Any:
        """Return one of the ``options``. Raise ``Unfit`` if there is none."""
        require(options)
        return self.random.choice(options)

    def axis(self, x: Value, min_size: int = 2) -> int:
        """Return an axis of ``x``, counted from either end. It has at least ``min_size`` elements, if any axis does."""
        long_axes = [axis for axis, size in enumerate(x.shape) if size >= min_size]
        return int(self.pick(*long_axes or range(x.rank))) - x.rank * self.chance(0.3)

    def shape(self, *ranks: int) -> Shape:
        """Return a small shape with one of the ``ranks``. Equal sizes are common, since they hide mixed-up axes."""
        sizes = [self.pick(*_SHORT_SIZES) for _ in range(self.pick(*ranks or (1, 2, 2, 2, 3, 3, 4)))]
        if self.chance(0.5) or math.prod(sizes) < 4:
            sizes[self.random.randrange(len(sizes))] = self.pick(*_LONG_SIZES)
        if len(sizes) > 1 and self.chance(0.35):
            first, second = self.random.sample(range(len(sizes)), 2)
            sizes[first] = sizes[second] = max(sizes[first], sizes[second])
        return tuple(sizes) if math.prod(sizes) <= MAX_ELEMENTS // 4 else self.shape(*ranks)

    def float_dtype(self) -> str:
        """Return one of the allowed floating-point dtypes. Raise ``Unfit`` if there is none."""
        return str(self.pick(*filter(dtypes.is_inexact, self.dtypes)))

    def number(self, dtype: str) -> bool | int | float:
        """Return a small literal that ``dtype`` can hold, if need be after rounding."""
        if dtype == "bool":
            return self.chance(0.5)
        if dtypes.is_inexact(dtype) and self.chance(0.6):
            return float(self.pick(-2.5, -1.0, -0.5, 0.0, 0.1, 0.5, 1.0, 1.5, 3.0))
        whole = int(self.pick(-7, -3, -2, -1, 0, 1, 2, 2, 3, 3, 4, 5))
        return abs(whole) if dtype.startswith("uint") else whole

    def argument(self, operand: Operand) -> Value:
        """Add ``operand`` to the case's arguments, and return it as a value."""
        link = (ARG, len(self._operands))
        self._operands.append(operand)
        return Value(link, operand.dtype, operand.shape, link)

    def input(self, shape: Sequence[int] | None = None, dtype: str = "") -> Value:
        """Add an argument with random values. Some are permuted or padded in memory, or hold a NaN or an infinity."""
        shape, dtype = tuple(self.shape() if shape is None else shape), dtype or self.pick(*self.dtypes)
        layout = Layout.plain(len(shape))
        if shape and self.chance(0.15):
            layout = replace(layout, order=tuple(self.random.sample(layout.order, len(shape))))
        elif shape and self.chance(0.08):
            layout = replace(layout.with_gap(self.random.randrange(len(shape)), 1), offset=self.pick(0, 3))
        if not dtypes.is_inexact(dtype):
            recipe = Recipe("integers", (0, 2) if dtype == "bool" else (0, 12) if "uint" in dtype else (-9, 10))
        elif math.prod(shape) > 8 and self.chance(0.06):
            special = self.pick(math.nan, math.inf, -math.inf)
            recipe = Recipe("uniform", (-4, 4), ((self.random.randrange(math.prod(shape)), special),))
        else:
            recipe = Recipe("uniform", self.pick((-4, 4), (-4, 4), (1, 9), (-9, -1)))
        return self.argument(Operand(dtype, shape, layout, recipe))

    def literal(self, values: Any, dtype: str) -> Value:
        """Add an argument with exactly these ``values``, for use as an index or a mask."""
        array = np.asarray(values, dtype)
        return self.argument(Operand(dtype, array.shape, Layout.plain(array.ndim), array, is_index=True))

    def call(self, op: str, *args: Any, **kwargs: Any) -> Value:
        """Add a call that writes nothing, and return its first result. See ``results``."""
        return self.results(op, *args, **kwargs)[0]

    def results(self, op: str, *args: Any, **kwargs: Any) -> list[Value]:
        """Add a call, and return its tensors. Raise ``Unfit`` if it fails, or if one of them is empty or large."""
        number, found = len(self.statements), self._add(op, args, kwargs)
        require(found and all(0 < math.prod(shape) <= MAX_ELEMENTS for _, shape in found))
        viewed = args[0] if dataflow.may_return_view(self.statements[-1]) else None
        if viewed and viewed.owner[0] == RESULT and short_name(op) in _COPY_OR_VIEW:
            self.forbid_writes(viewed)
        may_overlap = bool(viewed) and (args[0].may_overlap or short_name(op) in _OVERLAPPING_VIEWS)
        paths = [(RESULT, number)] if len(found) == 1 else [(RESULT, number, index) for index in range(len(found))]
        return [
            Value(link, dtype, shape, viewed.owner if viewed else link, may_overlap)
            for link, (dtype, shape) in zip(paths, found)
        ]

    def write(self, op: str, target: Value | list[Value], *args: Any, **kwargs: Any) -> None:
        """Add a call that writes ``target``, its first argument. Raise ``Unfit`` if the result would be undefined.

        Another argument that may share memory with the target is cloned first.
        """
        targets = target if isinstance(target, list) else [target]
        require(all(map(self.can_write, targets)))
        owners = {value.owner for value in targets}
        require(len(owners) == len(targets))

        def separate(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(separate, value))
            return self.call("torch.clone", value) if isinstance(value, Value) and value.owner in owners else value

        self._add(op, (target, *separate(args)), kwargs)

    def can_write(self, x: Value) -> bool:
        """Return whether a write to ``x`` has the same effect on every correct device."""
        return not x.may_overlap and x.owner not in self._read_only

    def forbid_writes(self, x: Value) -> None:
        """Let no later call write the memory of ``x``."""
        self._read_only.append(x.owner)

    def keep(self, *values: Value) -> None:
        """Make the program return ``values``. An argument is left out, since replay checks every argument anyway."""
        for value in values:
            # A device may give two such values the same memory where the CPU does not.
            shares = value.owner in self._read_only and any(kept.owner == value.owner for kept in self._kept)
            if value.link[0] == RESULT and value not in self._kept and not shares:
                self._kept.append(value)

    @contextmanager
    def undone_if_unfit(self) -> Iterator[None]:
        """Remove whatever a ``with`` block added, if it raises ``Unfit``. The exception propagates."""
        parts: list[list[Any]] = [self.statements, self._operands, self._kept, self._read_only]
        lengths = list(map(len, parts))
        try:
            yield
        except Unfit:
            for part, length in zip(parts, lengths):
                del part[length:]
            raise

    def finish(self) -> MutableCall:
        """Return the program as a call. It returns the kept values, or its first argument if there is none.

        Raise ``Unfit`` unless it has several calls, and uses every argument.
        """
        kept = [_encoded(value) for value in self._kept] or [{ARG: [0]}]
        returns = kept[0] if len(kept) == 1 else kept
        used = {path[0] for statement in self.statements for kind, path in links_of(statement) if kind == ARG}
        used |= {path[0] for kind, path in links(returns) if kind == ARG}
        require(len(self.statements) > 1 and len(used) == len(self._operands) > 0)
        return self._as_call(self.statements, returns)

    def _add(self, op: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[tuple[str, Shape]]:
        """Add a call, and return the dtype and shape of each result. Raise ``Unfit`` if the CPU refuses it."""
        statement = Statement(op, _encoded(list(args)), {key: _encoded(value) for key, value in kwargs.items()})
        outcome = self._validator.dry_run(
            self._as_call([*self.statements, statement], {RESULT: [len(self.statements)]})
        )
        if outcome.kind:
            if outcome.kind in rejections.NEED_WORKER_RESTART:
                self.crashes.append((outcome.kind, outcome.reason))
            raise Unfit(outcome.reason)
        self.statements.append(statement)
        return [(dtype, tuple(shape)) for dtype, shape in outcome.results]

    def _as_call(self, statements: list[Statement], returns: Json) -> MutableCall:
        program = Program(list(statements), returns)
        return MutableCall(program.name(), dict(enumerate(self._operands)), program)


def _encoded(value: Any) -> Json:
    """Return an argument of a call in the JSON form that a program holds."""
    match value:
        case Value(link=(kind, *path)):
            return {kind: path}
        case Symbol(kind="range"):
            return {"slice": [int(bound) if bound else None for bound in value.body.split(":")]}
        case Symbol():
            return {value.kind: value.body}
        case slice():
            return {"slice": [value.start, value.stop, value.step]}
        case list():
            return list(map(_encoded, value))
        case tuple():
            return {"tuple": list(map(_encoded, value))}
        case float() | complex():
            return encode_number(value)
    return value
