"""Turns one value for each case into conditions on that value, such as "is above 1,024" or "is float16".

A *feature* is one property of the cases with all the conditions that it offers. The conditions share the feature's
weight. A function here returns None if none of its conditions varies among the cases.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from goldens.arrays.content import Array
from goldens.arrays.dtypes import ITEM_SIZES, is_inexact

MAX_NAMES = 24  # of arguments, and of the values of one feature, that are looked at; the most common come first
_MAX_LABELS = 150  # tags, or ops inside programs
_POWERS_OF_TWO = 2.0 ** np.arange(34)
_TILES = 2.0 ** np.arange(1, 13)
_ODD_FACTORS = np.array([3.0, 5.0, 7.0])
SIZES = "sizes"
_HALVES = ("float16", "bfloat16")
# Each row has a phrase, its negation, a weight, and a test.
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


class Feature(NamedTuple):
    """The conditions on one property of the cases."""

    codes: Array  # for each case, the index of its value among the distinct values
    table: Array  # [condition, distinct value]: whether the condition holds
    weights: Array  # of the conditions
    text: Callable[[int], str]  # of a condition, by its index


_Test = tuple[str, float, list[bool]]  # a condition's text, its weight, and whether it holds for each distinct value


def encode(values: Sequence[Hashable]) -> tuple[Array, list[Any]]:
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
    codes, distinct = encode(values)
    if len(distinct) < 2 or not (tests := [test for test in tests_of(distinct) if test[0]]):
        return None
    texts, weights, table = zip(*tests)
    return _feature(codes, np.array(table, bool), np.array(weights), texts.__getitem__, weight)


def flag_feature(text: str, negation: str, values: Sequence[Any], weight: float) -> Feature | None:
    """Return a feature that is True, False, or None where it does not apply. An empty ``negation`` is not offered."""

    def tests(distinct: list[Any]) -> Iterator[_Test]:
        yield text, 1, [value is True for value in distinct]
        yield negation, 0.5, [value is False for value in distinct]

    return _tested(values, tests, weight)


def choice_feature(subject: str, values: Sequence[str | None], weight: float) -> Feature | None:
    """Return a feature whose conditions say that ``subject`` is, or is not, one of its common ``values``."""

    def tests(distinct: list[str | None]) -> Iterator[_Test]:
        for choice, _ in Counter(filter(None, values)).most_common(MAX_NAMES):
            yield f"{subject} is {choice}", 1, [value == choice for value in distinct]
            yield f"{subject} is not {choice}", 0.3, [value != choice for value in distinct]

    return _tested(values, tests, weight)


def label_feature(text: str, negation: str, labels: Sequence[tuple[str, ...]], weight: float) -> Feature | None:
    """Return a feature whose conditions say that a case has a label. Each text has "{}" in place of the label."""

    def tests(distinct: list[tuple[str, ...]]) -> Iterator[_Test]:
        sets = list(map(set, distinct))
        for label, count in Counter(label for group in labels for label in group).most_common(_MAX_LABELS):
            if count > 1:
                yield text.format(label), 1, (is_present := [label in group for group in sets])
                if negation:
                    yield negation.format(label), 0.02, [not value for value in is_present]

    return _tested(labels, tests, weight)


def dtype_feature(subject: str, dtypes: Sequence[str | None], weight: float) -> Feature | None:
    """Return the feature of one tensor's ``dtypes``: single dtypes, pairs of them, classes, and element sizes."""

    def tests(distinct: list[str | None]) -> Iterator[_Test]:
        present = sorted(filter(None, distinct))[:MAX_NAMES]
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


def word_feature(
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


def magnitude_feature(subject: str, exponents: Sequence[float], weight: float) -> Feature | None:
    """Return the feature of the largest magnitude in a tensor. ``exponents`` are its floor(log2), or NaN."""
    distinct, codes = np.unique(np.array(exponents, np.float64), return_inverse=True)
    limits = distinct[np.isfinite(distinct)]

    def text(index: int) -> str:
        exponent = int(limits[index % len(limits)])
        limit = f"{2**exponent:,}" if 0 <= exponent < 20 else f"2^{exponent}"
        return f"{subject} holds {'a' if index < len(limits) else 'no'} magnitude of {limit} or more"

    table = np.concatenate([distinct >= limits[:, None], distinct < limits[:, None]])
    return _feature(codes, table, np.repeat([1, 0.3], len(limits)), text, weight)


def number_feature(subject: str, numbers: Sequence[Any], weight: float, kind: str = "") -> Feature | None:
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
    if kind == SIZES:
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


def _is_short(dtype: str) -> bool:
    return "int" in dtype and ITEM_SIZES.get(dtype, 8) <= 2
