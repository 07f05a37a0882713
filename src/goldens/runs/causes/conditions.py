"""Lists the conditions that may set failing cases apart from passing ones, such as "`input` holds a NaN".

A *feature* is one property of a case, such as the rank of one tensor. Each feature offers many conditions. Every
condition has a weight, which says how often real kernels branch on such a thing. rules.py asks for more evidence
before it believes a condition of low weight. The weights are estimates.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from operator import gt, lt, ne
from typing import Any, NamedTuple

import numpy as np

from goldens.arrays.content import Array
from goldens.arrays.dtypes import ITEM_SIZES, is_inexact
from goldens.model.facts import AXIS_NAMES, MAX_TENSORS, OTHER_TENSORS, OUTPUT
from goldens.model.results import TensorFacts
from goldens.model.value_facts import TIES_AMONG
from goldens.model.values import is_out_argument
from goldens.runs.causes.outcomes import Outcome

_MAX_NAMES = 24  # of arguments, and of the values of one feature, that are looked at; the most common come first
_MAX_LABELS = 150  # tags, or ops inside programs
_POWERS_OF_TWO = 2.0 ** np.arange(34)
_TILES = 2.0 ** np.arange(1, 13)
_ODD_FACTORS = np.array([3.0, 5.0, 7.0])
_SIZES = "sizes"
_HALVES = ("float16", "bfloat16")
# Each of these tables has a phrase, its negation, a weight, and a test or the words of which one must be present.
_DTYPE_CLASSES: list[tuple[str, str, float, Callable[[str], bool]]] = [
    ("is float16 or bfloat16", "is not float16 or bfloat16", 1, lambda dtype: dtype in _HALVES),
    ("is floating-point", "is not floating-point", 0.9, lambda dtype: is_inexact(dtype) and "complex" not in dtype),
    ("is floating-point or complex", "is an integer or bool", 0.8, is_inexact),
    ("has an integer dtype", "has no integer dtype", 0.9, lambda dtype: "int" in dtype),
    ("has a signed integer dtype", "has no signed integer dtype", 0.3, lambda dtype: dtype.startswith("int")),
    ("is complex", "is not complex", 0.9, lambda dtype: "complex" in dtype),
    ("is int8 or uint8", "is not int8 or uint8", 0.5, lambda dtype: dtype in ("int8", "uint8")),
    ("is int32 or int64", "is not int32 or int64", 0.3, lambda dtype: dtype in ("int32", "int64")),
    ("is float32 or float64", "is not float32 or float64", 0.3, lambda dtype: dtype in ("float32", "float64")),
    ("is an integer of at most 16 bits", "is no integer of at most 16 bits", 0.3, lambda dtype: _is_short(dtype)),
]
_LAYOUTS = [
    ("is not contiguous", "is contiguous", 3, "expanded strided permuted"),
    ("is expanded", "is not expanded", 1, "expanded"),
    ("has gaps or overlaps", "has no gaps or overlaps", 1, "strided"),
    ("is permuted", "is not permuted", 1, "permuted"),
    ("is not dense", "is dense", 0.5, "expanded strided"),
    ("has a last stride other than 1", "has a last stride of 1", 1, "inner-stride"),
    ("is channels-last", "is not channels-last", 0.5, "channels-last"),
    ("has a storage offset", "has no storage offset", 1.1, "offset"),
    ("is not aligned to 32 bytes", "is aligned to 32 bytes", 0.7, "unaligned"),
    ("is not contiguous or has an offset", "is contiguous with no offset", 0.4, "expanded strided permuted offset"),
    ("has offsets beyond 32 bits", "has no offsets beyond 32 bits", 1, "far"),
    ("shares another input's memory", "shares no other input's memory", 0.5, "shared"),
    ("is lazily conjugated or negated", "is not lazily conjugated or negated", 0.5, "conj neg"),
    ("is on the host", "is on the device", 0.3, "host"),
    ("requires a gradient", "requires no gradient", 1.5, "grad"),
]
_VALUES = [
    ("holds a NaN", "holds no NaN", 3, "nan"),
    ("holds an infinity", "holds no infinity", 2, "+inf -inf"),
    ("holds a NaN or an infinity", "is finite", 1, "nan +inf -inf"),
    ("holds +inf", "holds no +inf", 0.5, "+inf"),
    ("holds -inf", "holds no -inf", 0.7, "-inf"),
    ("holds a negative value", "holds no negative value", 1, "- -inf"),
    ("holds a positive value", "holds no positive value", 0.5, "+ +inf"),
    ("holds a zero", "holds no zero", 1, "0"),
    ("holds a value other than zero", "holds only zeros", 0.5, "+ - +inf -inf nan"),
    ("holds a subnormal", "holds no subnormal", 0.5, "subnormal"),
    (f"has ties in its first {TIES_AMONG:,} elements", f"has no ties in its first {TIES_AMONG:,} elements", 1, "ties"),
]


class Feature(NamedTuple):
    """The conditions on one property of the cases."""

    codes: Array  # for each case, the index of its value among the distinct values
    table: Array  # [condition, distinct value]: whether the condition holds
    weights: Array  # of the conditions
    text: Callable[[int], str]  # of a condition, by its index


_Test = tuple[str, float, list[bool]]  # a condition's text, its weight, and whether it holds for each distinct value


def features_of(outcomes: Sequence[Outcome], by_argument: bool) -> list[Feature]:
    """Return the features that vary among ``outcomes``.

    ``by_argument`` adds the features of single arguments, which only calls of similar ops have in common. A feature is
    left out if it is unknown for some of the cases, because a count of such cases would be wrong.
    """
    features = list(_general_features(outcomes))
    if any(outcome.result.tensors or outcome.result.arguments for outcome in outcomes) and not any(
        "dtype" in outcome.result.traits and not outcome.result.tensors for outcome in outcomes
    ):
        has_values = all(outcome.has_values for outcome in outcomes)
        features += _features_of_all_inputs(outcomes, has_values)
        features += _argument_features(outcomes, has_values) if by_argument else ()
    else:  # releases 1.0 and 1.1 wrote only traits
        layouts = [outcome.result.traits.get("layout") for outcome in outcomes]
        features.append(_choice("the layout", layouts, 3))
    return [feature for feature in features if feature]


def _general_features(outcomes: Sequence[Outcome]) -> Iterator[Feature | None]:
    """Yield the features that every run file has: the op, the traits, and where and how the case ran."""
    results = [outcome.result for outcome in outcomes]
    yield _dtype("the first input", [result.traits.get("dtype") for result in results], 3)
    yield _choice("the format", [result.traits.get("format") for result in results], 2)
    yield _choice("the module", [result.module.kind if result.module else None for result in results], 2)
    if len({outcome.family for outcome in outcomes}) == 1 and not any(result.inner_ops for result in results):
        yield _choice("the op", [f"`{result.op}`" for result in results], 1)
    if all(result.device for result in results):  # a crash has none of these
        yield _choice("the device", [result.device for result in results], 1)
        for switch in sorted({name for result in results for name in result.switches})[:_MAX_NAMES]:
            yield _choice(f"the setting {switch}", [result.switches.get(switch) for result in results], 0.5)
    yield _choice("the node", [result.node or None for result in results], 1)
    yield _labels("it calls `{}`", "it does not call `{}`", [result.inner_ops for result in results], 12)
    tags = [tuple(name for name, value in result.traits.items() if not value) for result in results]
    yield _labels("the case has the tag {}", "", tags, 0.05 if any(result.tensors for result in results) else 6)


def _features_of_all_inputs(outcomes: Sequence[Outcome], has_values: bool) -> Iterator[Feature | None]:
    """Yield the features of a call's inputs together. ``has_values`` says that their kinds of value are known."""
    inputs = [outcome.inputs for outcome in outcomes]
    yield _words("an input", [" ".join([tensor.layout for tensor in group]) for group in inputs], _LAYOUTS, 1.5, True)
    if has_values:
        values = [" ".join([tensor.values or "" for tensor in group]) for group in inputs]
        yield _words("an input", values, _VALUES, 1.5, True)
        yield _magnitude("an input", [max(map(_exponent, group), default=math.nan) for group in inputs], 0.5)
        yield _dtype("the result", [_dtype_of(outcome.tensors.get(OUTPUT)) for outcome in outcomes], 1.5)
    yield _flag("`out` is given", "`out` is not given", list(map(_has_out, outcomes)), 0.7)
    yield _number("the rank of the first input", [len(group[0].shape) if group else None for group in inputs], 0.5)
    if all(len(group) <= MAX_TENSORS for group in inputs):
        largest = [max([math.prod(tensor.shape) for tensor in group], default=None) for group in inputs]
        yield _number("the number of elements of the largest input", largest, 0.5, _SIZES)
    first_inputs = [group[:MAX_TENSORS] for group in inputs]
    which = f"the first {MAX_TENSORS} inputs" if first_inputs != inputs else "the inputs"
    is_empty = [any(0 in tensor.shape for tensor in group) for group in first_inputs]
    yield _flag(f"one of {which} is empty", f"none of {which} is empty", is_empty, 0.7)
    for noun, part in (("dtypes", lambda tensor: tensor.dtype), ("shapes", lambda tensor: tensor.shape)):
        differ = [len(set(map(part, group))) > 1 for group in first_inputs]
        yield _flag(f"{which} have different {noun}", f"{which} have equal {noun}", differ, 1)
    counts = [len(group) for group in inputs]
    if max(counts) > MAX_TENSORS:
        is_long = [count > MAX_TENSORS for count in counts]
        yield _flag(f"there are over {MAX_TENSORS} inputs", f"there are at most {MAX_TENSORS} inputs", is_long, 1)
    else:
        yield _number("the number of input tensors", counts, 0.5)


def _argument_features(outcomes: Sequence[Outcome], has_values: bool) -> Iterator[Feature | None]:
    """Yield the features of each tensor and of each other argument, and of the axes that the calls work along."""
    counts = Counter(name for outcome in outcomes for name in outcome.tensors)
    names = [name for name, _ in counts.most_common(MAX_TENSORS) if name != OTHER_TENSORS]
    for name in names:
        tensors = [outcome.tensors.get(name) for outcome in outcomes]
        if name != OUTPUT:
            is_first = all(outcome.inputs[:1] in ([], [tensor]) for outcome, tensor in zip(outcomes[:50], tensors))
            weight = 0.15 if is_out_argument(name) else 1 if is_first else 0.5
            yield from _tensor_features(f"`{name}`", tensors, weight, has_values)
        elif has_values:
            yield from _shape_features("the result", [tensor and tensor.shape for tensor in tensors], 0.4)
    if has_values:
        for name in [name for name in names if name != OUTPUT and not is_out_argument(name)][:3]:
            pairs = [(outcome.tensors.get(name), outcome.tensors.get(OUTPUT)) for outcome in outcomes]
            differ = [tensor.shape != output.shape if tensor and output else None for tensor, output in pairs]
            yield _flag(f"`{name}` has another shape than the result", f"`{name}` has the result's shape", differ, 0.3)
    for name, _ in Counter(name for outcome in outcomes for name in outcome.arguments).most_common(_MAX_NAMES):
        if name != "out":
            yield from _scalar_features(name, outcomes)
    if any(outcome.axes for outcome in outcomes):
        yield from _axis_features(outcomes)


def _tensor_features(
    subject: str, tensors: Sequence[TensorFacts | None], weight: float, has_values: bool
) -> Iterator[Feature | None]:
    """Yield the features of one argument. ``tensors`` has None for each call in which it is not a tensor."""
    yield _flag(f"{subject} is not a tensor", f"{subject} is a tensor", [not tensor for tensor in tensors], weight)
    yield _dtype(subject, list(map(_dtype_of, tensors)), 4 * weight)
    yield _words(subject, [tensor.layout if tensor else None for tensor in tensors], _LAYOUTS, 3 * weight)
    yield from _shape_features(subject, [tensor.shape if tensor else None for tensor in tensors], weight)
    if has_values:
        yield _words(subject, [tensor.values if tensor else None for tensor in tensors], _VALUES, 3 * weight)
        yield _magnitude(subject, [_exponent(tensor) if tensor else math.nan for tensor in tensors], weight)


def _shape_features(subject: str, shapes: Sequence[Any], weight: float) -> Iterator[Feature | None]:
    """Yield the features of one tensor's ``shapes``, in which None stands for a call without it."""
    codes, distinct = _encoded(shapes)
    measures: list[tuple[str, float, Callable[[tuple[int, ...]], int | None]]] = [
        ("the number of elements of {}", 2, math.prod),
        ("the last axis of {}", 2, lambda shape: shape[-1] if shape else None),
        ("the first axis of {}", 0.7, lambda shape: shape[0] if shape else None),
        ("the last axis but one of {}", 0.3, lambda shape: shape[-2] if len(shape) > 1 else None),
        ("axis 1 of {}", 0.2, lambda shape: shape[1] if len(shape) > 1 else None),
        ("the number of rows of {}", 0.3, lambda shape: math.prod(shape[:-1])),
        ("the longest axis of {}", 0.3, lambda shape: max(shape, default=None)),
        ("the shortest axis of {}", 0.4, lambda shape: min(shape, default=None)),
    ]
    for phrase, share, measure in [("the rank of {}", 1.5, len), *measures]:
        numbers = [None if shape is None else measure(shape) for shape in distinct]
        if feature := _number(phrase.format(subject), numbers, share * weight, "" if measure is len else _SIZES):
            yield feature._replace(codes=feature.codes[codes])
    for phrase, compare in (("more rows than columns", gt), ("more columns than rows", lt), ("unequal last axes", ne)):
        holds = [compare(*shape[-2:]) if shape and len(shape) > 1 else None for shape in distinct]
        if feature := _flag(f"{subject} has {phrase}", "", holds, 0.1 * weight):
            yield feature._replace(codes=feature.codes[codes])


def _scalar_features(name: str, outcomes: Sequence[Outcome]) -> Iterator[Feature | None]:
    """Yield the features of the argument ``name``, which is not a tensor."""
    values = [outcome.arguments.get(name) for outcome in outcomes]
    is_given = [value is not None or name in outcome.tensors for value, outcome in zip(values, outcomes)]
    yield _flag(f"`{name}` is given", f"`{name}` is absent or None", is_given, 1)
    texts = [None if value is None else str(list(value) if isinstance(value, tuple) else value) for value in values]
    yield _choice(f"`{name}`", texts, 1.5 if any(isinstance(value, bool | str) for value in values) else 0.5)
    numbers = [value if isinstance(value, int | float) and not isinstance(value, bool) else None for value in values]
    yield _number(f"`{name}`", numbers, 2, "scalars")
    is_special = [value in ("nan", "-nan", "inf", "-inf") for value in values]
    yield _flag(f"`{name}` is NaN or infinite", f"`{name}` is not NaN or infinite", is_special, 0.3)
    is_not_one = [value is not None and value != 1 for value in values]
    if any(number is not None for number in numbers):
        yield _flag(f"`{name}` is given and is not 1", "", is_not_one, 0.5)
    lists = [value if isinstance(value, tuple) else None for value in values]
    if any(items is not None for items in lists):
        yield _flag(f"`{name}` is a list", f"`{name}` is not a list", [items is not None for items in lists], 0.3)
        yield _number(f"the length of `{name}`", [None if items is None else len(items) for items in lists], 1)
        least = [min(items) if items else number for items, number in zip(lists, numbers)]
        yield _number(f"the smallest value of `{name}`", least, 0.7, "scalars")
    if name not in AXIS_NAMES and any(outcome.axes for outcome in outcomes):
        pairs = [(number, _length(outcome)) for number, outcome in zip(numbers, outcomes)]
        is_whole = [number is not None and number == length for number, length in pairs]
        yield _flag(f"`{name}` equals the length along `dim`", "", is_whole, 0.3)


def _axis_features(outcomes: Sequence[Outcome]) -> Iterator[Feature | None]:
    """Yield the features of the axes that the calls work along, such as the reduced ones."""
    yield _number("the length along `dim`", list(map(_length, outcomes)), 4, _SIZES)
    calls = [(outcome.axes, outcome.inputs[0].shape) if outcome.axes else None for outcome in outcomes]
    is_last = [call and len(call[1]) - 1 in call[0] for call in calls]
    yield _flag("the call works along the last axis", "the call does not work along the last axis", is_last, 1.5)
    is_first = [call and 0 in call[0] for call in calls]
    yield _flag("the call works along the first axis", "the call does not work along the first axis", is_first, 0.7)
    others = [call and math.prod(size for axis, size in enumerate(call[1]) if axis not in call[0]) for call in calls]
    yield _number("the number of slices along `dim`", others, 0.5, _SIZES)
    after = [call and math.prod(call[1][max(call[0]) + 1 :]) for call in calls]
    yield _number("the number of elements after `dim`", after, 0.3, _SIZES)


def _length(outcome: Outcome) -> int | None:
    """Return the number of elements in one slice along the call's axes, or None if it has no axes."""
    return None if outcome.axes is None else math.prod(outcome.inputs[0].shape[axis] for axis in outcome.axes)


def _has_out(outcome: Outcome) -> bool:
    return "out" in outcome.tensors or outcome.arguments.get("out") is not None


def _is_short(dtype: str) -> bool:
    return "int" in dtype and ITEM_SIZES.get(dtype, 8) <= 2


def _dtype_of(tensor: TensorFacts | None) -> str | None:
    return tensor.dtype if tensor else None


def _exponent(tensor: TensorFacts) -> float:
    """Return floor(log2(m)) for the tensor's largest magnitude m, which may be infinite."""
    return math.inf if "inf" in (tensor.values or "") else -math.inf if tensor.exponent is None else tensor.exponent


def _encoded(values: Sequence[Hashable]) -> tuple[Array, list[Any]]:
    """Return the index of each of ``values`` among the distinct ones, and the distinct ones."""
    indices = {value: index for index, value in enumerate(dict.fromkeys(values))}
    return np.fromiter(map(indices.__getitem__, values), np.int32, len(values)), list(indices)


def _feature(codes: Array, table: Array, weights: Array, text: Callable[[int], str], weight: float) -> Feature | None:
    """Return a feature of the given ``weight``, with those conditions of ``table`` that vary, or None if none does."""
    kept = np.flatnonzero(table.any(axis=1) & ~table.all(axis=1))
    if not kept.size:
        return None
    return Feature(codes, table[kept], weight * weights[kept] / weights.sum(), lambda index: text(kept[index]))


def _tested(
    values: Sequence[Hashable], tests_of: Callable[[list[Any]], Iterator[_Test]], weight: float
) -> Feature | None:
    """Return the feature with these ``values``. ``tests_of`` takes the distinct values, and yields the conditions."""
    codes, distinct = _encoded(values)
    if len(distinct) < 2 or not (tests := [test for test in tests_of(distinct) if test[0]]):
        return None
    texts, weights, table = zip(*tests)
    return _feature(codes, np.array(table, bool), np.array(weights), texts.__getitem__, weight)


def _flag(text: str, negation: str, values: Sequence[Any], weight: float) -> Feature | None:
    """Return a feature that is True, False, or None where it does not apply. An empty ``negation`` is not offered."""

    def tests(distinct: list[Any]) -> Iterator[_Test]:
        yield text, 1, [value is True for value in distinct]
        yield negation, 0.5, [value is False for value in distinct]

    return _tested(values, tests, weight)


def _choice(subject: str, values: Sequence[str | None], weight: float) -> Feature | None:
    """Return a feature whose conditions say that ``subject`` is, or is not, one of its common ``values``."""

    def tests(distinct: list[str | None]) -> Iterator[_Test]:
        for choice, _ in Counter(filter(None, values)).most_common(_MAX_NAMES):
            yield f"{subject} is {choice}", 1, [value == choice for value in distinct]
            yield f"{subject} is not {choice}", 0.3, [value != choice for value in distinct]

    return _tested(values, tests, weight)


def _labels(text: str, negation: str, labels: Sequence[tuple[str, ...]], weight: float) -> Feature | None:
    """Return a feature whose conditions say that a case has a label. Each text has "{}" in place of the label."""

    def tests(distinct: list[tuple[str, ...]]) -> Iterator[_Test]:
        sets = list(map(set, distinct))
        for label, count in Counter(label for group in labels for label in group).most_common(_MAX_LABELS):
            if count > 1:
                yield text.format(label), 1, (is_present := [label in group for group in sets])
                if negation:
                    yield negation.format(label), 0.02, [not value for value in is_present]

    return _tested(labels, tests, weight)


def _dtype(subject: str, dtypes: Sequence[str | None], weight: float) -> Feature | None:
    """Return the feature of one tensor's ``dtypes``: single dtypes, pairs of them, classes, and element sizes."""

    def tests(distinct: list[str | None]) -> Iterator[_Test]:
        present = sorted(filter(None, distinct))[:_MAX_NAMES]
        classes = [(f"is {name}", f"is not {name}", 1.5, name.__eq__) for name in present] + _DTYPE_CLASSES
        for size in (1, 2, 4, 8):
            phrase = f"has {size}-byte elements"
            classes.append((phrase, "", 0.4, {name for name in present if ITEM_SIZES.get(name) == size}.__contains__))
        for index, one in enumerate(present):
            classes += [(f"is {one} or {other}", "", 0.02, (one, other).__contains__) for other in present[index + 1 :]]
        for phrase, negation, share, test in classes:
            yield f"{subject} {phrase}", share, [bool(dtype and test(dtype)) for dtype in distinct]
            if negation:
                yield f"{subject} {negation}", share / 4, [bool(dtype and not test(dtype)) for dtype in distinct]

    return _tested(dtypes, tests, weight)


def _words(
    subject: str,
    texts: Sequence[str | None],
    kinds: Sequence[tuple[str, str, float, str]],
    weight: float,
    is_any: bool = False,
) -> Feature | None:
    """Return a feature whose conditions say that one of some words is in a case's text. ``kinds`` is their table.

    ``is_any`` says that the words are those of all the inputs, so that a negation applies to every input.
    """

    def tests(distinct: list[str | None]) -> Iterator[_Test]:
        sets = [None if text is None else _word_set(text) for text in distinct]
        for phrase, negation, share, words in kinds:
            is_absent = [None if found is None else found.isdisjoint(_word_set(words)) for found in sets]
            yield f"{subject} {phrase}", share, [value is False for value in is_absent]
            yield f"{'every input' if is_any else subject} {negation}", share / 5, list(map(bool, is_absent))

    return _tested(texts, tests, weight)


@cache
def _word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _magnitude(subject: str, exponents: Sequence[float], weight: float) -> Feature | None:
    """Return the feature of the largest magnitude in a tensor. ``exponents`` are from ``_exponent``, or NaN."""
    distinct, codes = np.unique(np.array(exponents, np.float64), return_inverse=True)
    limits = distinct[np.isfinite(distinct)]

    def text(index: int) -> str:
        exponent = int(limits[index % len(limits)])
        limit = f"{2**exponent:,}" if 0 <= exponent < 20 else f"2^{exponent}"
        return f"{subject} holds {'a' if index < len(limits) else 'no'} magnitude of {limit} or more"

    table = np.concatenate([distinct >= limits[:, None], distinct < limits[:, None]])
    return _feature(codes, table, np.repeat([1, 0.3], len(limits)), text, weight)


def _number(subject: str, numbers: Sequence[Any], weight: float, kind: str = "") -> Feature | None:
    """Return a feature whose conditions compare ``numbers`` with limits. None stands for a call without the number.

    Round limits have most of the weight. If ``kind`` is "sizes", there are also conditions on multiples of a tile. If
    it is "scalars", there are also conditions on signs and fractions.
    """
    distinct, codes = np.unique(np.array(numbers, np.float64), return_inverse=True)
    seen = distinct[np.isfinite(distinct)]
    if len(distinct) < 2 or not seen.size:
        return None
    powers, tiles = _POWERS_OF_TWO[seen[-1] >= _POWERS_OF_TWO], _TILES[seen[-1] >= _TILES]
    seen, zero = seen[:: len(seen) // 48 + 1], np.zeros(1)
    families: list[tuple[str, float, Array, Callable[[Array, Array], Array]]] = [
        ("is {}", 1, np.array([0.0, 1.0]), np.equal),
        # Of limits that divide the cases alike, the first is shown. So the one that claims the least comes first.
        ("is above {}", 3, np.append(powers[::-1], zero), np.greater),
        ("is at least {}", 1, powers[::-1], np.greater_equal),
        ("is at most {}", 0.5, powers, np.less_equal),
        ("is below {}", 0.4, powers, np.less),
        ("is above {}", 1, seen, np.greater),
        ("is at most {}", 0.3, seen, np.less_equal),
        ("is {}", 0.3, seen, np.equal),
    ]
    if kind == _SIZES:
        families += [
            ("is not a multiple of {}", 2, tiles, lambda size, tile: size % tile > 0),
            (
                "is above {0} and not a multiple of {0}",
                1.5,
                tiles,
                lambda size, tile: (size > tile) & (size % tile > 0),
            ),
            ("is a multiple of {}", 0.3, tiles, lambda size, tile: size % tile == 0),
            ("is 1 more than a multiple of {}", 0.2, tiles, lambda size, tile: size % tile == 1),
            ("is a multiple of {}", 0.1, _ODD_FACTORS, lambda size, factor: size % factor == 0),
            ("is not a multiple of {}", 0.1, _ODD_FACTORS, lambda size, factor: size % factor > 0),
        ]
    elif kind == "scalars":
        families += [
            ("is negative", 3, zero, np.less),
            ("is not negative", 0.5, zero, np.greater_equal),
            ("is a number other than {}", 0.5, zero, lambda number, other: abs(number - other) > 0),
            ("is not whole", 0.5, zero, lambda number, _: number % 1 + _ > 0),
        ]
    families = [family for family in families if family[2].size]
    with np.errstate(invalid="ignore"):
        table = np.concatenate([test(distinct, limits[:, None]) for _, _, limits, test in families])
    counts = [len(limits) for _, _, limits, _ in families]
    phrases, limits = np.repeat(np.arange(len(families)), counts), np.concatenate([family[2] for family in families])

    def text(index: int) -> str:
        limit = float(limits[index])
        shown = f"{int(limit):,}" if limit.is_integer() and abs(limit) < 1e15 else repr(limit)
        return f"{subject} {families[phrases[index]][0].format(shown)}"

    return _feature(codes, table, np.repeat([family[1] / len(family[2]) for family in families], counts), text, weight)
