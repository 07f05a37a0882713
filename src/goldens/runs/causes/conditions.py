"""Lists the properties of a case that may set failing cases apart from passing ones, such as the rank of an input.

Each property has a weight, which says how often real kernels branch on such a thing. rules.py asks for more evidence
before it believes a condition of low weight. The weights are estimates. features.py turns a property into conditions.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from operator import gt, lt, ne
from typing import Any

from goldens.model.facts import AXIS_NAMES, MAX_TENSORS, OTHER_TENSORS, OUTPUT
from goldens.model.results import TensorFacts
from goldens.model.value_facts import TIES_AMONG
from goldens.model.values import is_out_argument
from goldens.runs.causes.features import (
    MAX_NAMES,
    SIZES,
    Feature,
    choice_feature,
    dtype_feature,
    encode,
    flag_feature,
    label_feature,
    magnitude_feature,
    number_feature,
    word_feature,
)
from goldens.runs.causes.outcomes import Outcome

# Each row has a phrase, its negation, a weight, and the words of which one must be present.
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
        features.append(choice_feature("the layout", layouts, 3))
    return [feature for feature in features if feature]


def _general_features(outcomes: Sequence[Outcome]) -> Iterator[Feature | None]:
    """Yield the features that every run file has: the op, the traits, and where and how the case ran."""
    results = [outcome.result for outcome in outcomes]
    yield dtype_feature("the first input", [result.traits.get("dtype") for result in results], 3)
    yield choice_feature("the format", [result.traits.get("format") for result in results], 2)
    yield choice_feature("the module", [result.module.kind if result.module else None for result in results], 2)
    if len({outcome.family for outcome in outcomes}) == 1 and not any(result.inner_ops for result in results):
        yield choice_feature("the op", [f"`{result.op}`" for result in results], 1)
    if all(result.device for result in results):  # a crash has none of these
        yield choice_feature("the device", [result.device for result in results], 1)
        for switch in sorted({name for result in results for name in result.switches})[:MAX_NAMES]:
            yield choice_feature(f"the setting {switch}", [result.switches.get(switch) for result in results], 0.5)
    yield choice_feature("the node", [result.node or None for result in results], 1)
    yield label_feature("it calls `{}`", "it does not call `{}`", [result.inner_ops for result in results], 12)
    tags = [tuple(name for name, value in result.traits.items() if not value) for result in results]
    yield label_feature("the case has the tag {}", "", tags, 0.05 if any(result.tensors for result in results) else 6)


def _features_of_all_inputs(outcomes: Sequence[Outcome], has_values: bool) -> Iterator[Feature | None]:
    """Yield the features of a call's inputs together. ``has_values`` says that their kinds of value are known."""
    inputs = [outcome.inputs for outcome in outcomes]
    yield word_feature(
        "an input", [" ".join([tensor.layout for tensor in group]) for group in inputs], _LAYOUTS, 1.5, True
    )
    if has_values:
        values = [" ".join([tensor.values or "" for tensor in group]) for group in inputs]
        yield word_feature("an input", values, _VALUES, 1.5, True)
        yield magnitude_feature("an input", [max(map(_exponent, group), default=math.nan) for group in inputs], 0.5)
        yield dtype_feature("the result", [_dtype_of(outcome.tensors.get(OUTPUT)) for outcome in outcomes], 1.5)
    yield flag_feature("`out` is given", "`out` is not given", list(map(_has_out, outcomes)), 0.7)
    yield number_feature(
        "the rank of the first input", [len(group[0].shape) if group else None for group in inputs], 0.5
    )
    if all(len(group) <= MAX_TENSORS for group in inputs):
        largest = [max([math.prod(tensor.shape) for tensor in group], default=None) for group in inputs]
        yield number_feature("the number of elements of the largest input", largest, 0.5, SIZES)
    first_inputs = [group[:MAX_TENSORS] for group in inputs]
    which = f"the first {MAX_TENSORS} inputs" if first_inputs != inputs else "the inputs"
    is_empty = [any(0 in tensor.shape for tensor in group) for group in first_inputs]
    yield flag_feature(f"one of {which} is empty", f"none of {which} is empty", is_empty, 0.7)
    for noun, part in (("dtypes", lambda tensor: tensor.dtype), ("shapes", lambda tensor: tensor.shape)):
        differ = [len(set(map(part, group))) > 1 for group in first_inputs]
        yield flag_feature(f"{which} have different {noun}", f"{which} have equal {noun}", differ, 1)
    counts = [len(group) for group in inputs]
    if max(counts) > MAX_TENSORS:
        is_long = [count > MAX_TENSORS for count in counts]
        yield flag_feature(
            f"there are over {MAX_TENSORS} inputs", f"there are at most {MAX_TENSORS} inputs", is_long, 1
        )
    else:
        yield number_feature("the number of input tensors", counts, 0.5)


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
            yield flag_feature(
                f"`{name}` has another shape than the result", f"`{name}` has the result's shape", differ, 0.3
            )
    for name, _ in Counter(name for outcome in outcomes for name in outcome.arguments).most_common(MAX_NAMES):
        if name != "out":
            yield from _scalar_features(name, outcomes)
    if any(outcome.axes for outcome in outcomes):
        yield from _axis_features(outcomes)


def _tensor_features(
    subject: str, tensors: Sequence[TensorFacts | None], weight: float, has_values: bool
) -> Iterator[Feature | None]:
    """Yield the features of one argument. ``tensors`` has None for each call in which it is not a tensor."""
    yield flag_feature(
        f"{subject} is not a tensor", f"{subject} is a tensor", [not tensor for tensor in tensors], weight
    )
    yield dtype_feature(subject, list(map(_dtype_of, tensors)), 4 * weight)
    yield word_feature(subject, [tensor.layout if tensor else None for tensor in tensors], _LAYOUTS, 3 * weight)
    yield from _shape_features(subject, [tensor.shape if tensor else None for tensor in tensors], weight)
    if has_values:
        yield word_feature(subject, [tensor.values if tensor else None for tensor in tensors], _VALUES, 3 * weight)
        yield magnitude_feature(subject, [_exponent(tensor) if tensor else math.nan for tensor in tensors], weight)


def _shape_features(subject: str, shapes: Sequence[Any], weight: float) -> Iterator[Feature | None]:
    """Yield the features of one tensor's ``shapes``, in which None stands for a call without it."""
    codes, distinct = encode(shapes)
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
        if feature := number_feature(phrase.format(subject), numbers, share * weight, "" if measure is len else SIZES):
            yield feature._replace(codes=feature.codes[codes])
    for phrase, compare in (("more rows than columns", gt), ("more columns than rows", lt), ("unequal last axes", ne)):
        holds = [compare(*shape[-2:]) if shape and len(shape) > 1 else None for shape in distinct]
        if feature := flag_feature(f"{subject} has {phrase}", "", holds, 0.1 * weight):
            yield feature._replace(codes=feature.codes[codes])


def _scalar_features(name: str, outcomes: Sequence[Outcome]) -> Iterator[Feature | None]:
    """Yield the features of the argument ``name``, which is not a tensor."""
    values = [outcome.arguments.get(name) for outcome in outcomes]
    is_given = [value is not None or name in outcome.tensors for value, outcome in zip(values, outcomes)]
    yield flag_feature(f"`{name}` is given", f"`{name}` is absent or None", is_given, 1)
    texts = [None if value is None else str(list(value) if isinstance(value, tuple) else value) for value in values]
    yield choice_feature(f"`{name}`", texts, 1.5 if any(isinstance(value, bool | str) for value in values) else 0.5)
    numbers = [value if isinstance(value, int | float) and not isinstance(value, bool) else None for value in values]
    yield number_feature(f"`{name}`", numbers, 2, "scalars")
    is_special = [value in ("nan", "-nan", "inf", "-inf") for value in values]
    yield flag_feature(f"`{name}` is NaN or infinite", f"`{name}` is not NaN or infinite", is_special, 0.3)
    is_not_one = [value is not None and value != 1 for value in values]
    if any(number is not None for number in numbers):
        yield flag_feature(f"`{name}` is given and is not 1", "", is_not_one, 0.5)
    lists = [value if isinstance(value, tuple) else None for value in values]
    if any(items is not None for items in lists):
        yield flag_feature(
            f"`{name}` is a list", f"`{name}` is not a list", [items is not None for items in lists], 0.3
        )
        yield number_feature(f"the length of `{name}`", [None if items is None else len(items) for items in lists], 1)
        least = [min(items) if items else number for items, number in zip(lists, numbers)]
        yield number_feature(f"the smallest value of `{name}`", least, 0.7, "scalars")
    if name not in AXIS_NAMES and any(outcome.axes for outcome in outcomes):
        pairs = [(number, _length(outcome)) for number, outcome in zip(numbers, outcomes)]
        is_whole = [number is not None and number == length for number, length in pairs]
        yield flag_feature(f"`{name}` equals the length along `dim`", "", is_whole, 0.3)


def _axis_features(outcomes: Sequence[Outcome]) -> Iterator[Feature | None]:
    """Yield the features of the axes that the calls work along, such as the reduced ones."""
    yield number_feature("the length along `dim`", list(map(_length, outcomes)), 4, SIZES)
    calls = [(outcome.axes, outcome.inputs[0].shape) if outcome.axes else None for outcome in outcomes]
    is_last = [call and len(call[1]) - 1 in call[0] for call in calls]
    yield flag_feature("the call works along the last axis", "the call does not work along the last axis", is_last, 1.5)
    is_first = [call and 0 in call[0] for call in calls]
    yield flag_feature(
        "the call works along the first axis", "the call does not work along the first axis", is_first, 0.7
    )
    others = [call and math.prod(size for axis, size in enumerate(call[1]) if axis not in call[0]) for call in calls]
    yield number_feature("the number of slices along `dim`", others, 0.5, SIZES)
    after = [call and math.prod(call[1][max(call[0]) + 1 :]) for call in calls]
    yield number_feature("the number of elements after `dim`", after, 0.3, SIZES)


def _length(outcome: Outcome) -> int | None:
    """Return the number of elements in one slice along the call's axes, or None if it has no axes."""
    return None if outcome.axes is None else math.prod(outcome.inputs[0].shape[axis] for axis in outcome.axes)


def _has_out(outcome: Outcome) -> bool:
    return "out" in outcome.tensors or outcome.arguments.get("out") is not None


def _dtype_of(tensor: TensorFacts | None) -> str | None:
    return tensor.dtype if tensor else None


def _exponent(tensor: TensorFacts) -> float:
    """Return floor(log2(m)) for the tensor's largest magnitude m, which may be infinite."""
    return math.inf if "inf" in (tensor.values or "") else -math.inf if tensor.exponent is None else tensor.exponent
