"""What a run file says about the arguments of a call, and about where a kernel raised."""

import math
from types import SimpleNamespace

import msgspec
import pytest

from goldens.arrays.dtypes import ITEM_SIZES, PACKED_FLOAT4, SCALE_FLOAT8
from goldens.model import redaction
from goldens.model.facts import OTHER_TENSORS
from goldens.model.frames import frames_of, own_frames
from goldens.model.inputs import InputCache
from goldens.model.results import Result
from goldens.model.traits import new_result
from goldens.model.value_facts import add_value_facts
from goldens.suites.calls import parse_case

NAN, INF = math.nan, math.inf


def result_of(*args, **kwargs):
    """Return a result with all the facts about a call, as it is after a trip through a run file."""
    case = parse_case("s", "c", {"op": "torch.add", "args": list(args), "kwargs": kwargs})
    result, specs = new_result(case, "eager", "pass"), case.call.tensors()
    add_value_facts(result, specs, InputCache().build(case.call, specs, None), SimpleNamespace(tensors=[]))
    return msgspec.json.decode(msgspec.json.encode(result), type=Result)


def facts_of(**tensor):
    return result_of(tensor).tensors["args[0]"]


@pytest.mark.parametrize("dtype", ITEM_SIZES)
@pytest.mark.parametrize("shape", [[], [0], [3, 70000]])
def test_every_dtype_and_size_has_facts(dtype, shape):
    facts = facts_of(shape=shape, dtype=dtype, constant=1)
    kinds = {"+", "0"} if "complex" in dtype else {"+"}  # the imaginary part is zero
    expected = set() if shape == [0] else kinds | ({"ties"} if shape else set())
    assert (facts.dtype, facts.shape, set(facts.values.split())) == (dtype, tuple(shape), expected)
    assert facts.exponent == (None if shape == [0] else 0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "float8_e5m2"])
@pytest.mark.parametrize(
    ("values", "kinds", "exponent"),
    [
        ([1.0, -5.0], "+ -", 2),
        ([-0.0, 0.25], "+ 0", -2),
        ([NAN, -2.0], "- nan", 1),
        ([INF, 1.0, 1.0], "+ +inf ties", 0),
        ([-INF], "-inf", None),
    ],
)
def test_the_kinds_of_value(dtype, values, kinds, exponent):
    facts = facts_of(dtype=dtype, values=values)
    assert (facts.values, facts.exponent) == (kinds, exponent)


@pytest.mark.parametrize(
    ("tensor", "kinds", "exponent"),
    [
        ({"dtype": "float16", "values": [1e-6]}, "+ subnormal", -20),
        ({"dtype": "int8", "values": [-128, 0]}, "- 0", 7),
        ({"dtype": "uint64", "values": [2**64 - 1]}, "+", 64),  # rounded to a float
        ({"dtype": SCALE_FLOAT8, "values": [4.0, NAN]}, "+ nan", 2),
        ({"dtype": PACKED_FLOAT4, "values": [0]}, "0", None),
        ({"dtype": "float32", "values": [NAN, 1.0, -9.0], "slice": ["1:2"]}, "+", 0),
        ({"dtype": "float32", "values": [3.0], "expand": [10**6, 1]}, "+ ties", 1),
    ],
)
def test_only_the_values_of_the_view_count(tensor, kinds, exponent):
    facts = facts_of(**tensor)
    assert (facts.values, facts.exponent) == (kinds, exponent)


@pytest.mark.parametrize(
    ("view", "layout"),
    [
        ({}, ""),
        ({"slice": ["1:"]}, "offset"),
        ({"slice": [":", ":", ":", "1:"]}, "strided offset unaligned"),
        ({"slice": [":", ":", ":", "::2"]}, "strided inner-stride"),
        ({"permute": [0, 3, 1, 2]}, "permuted inner-stride channels-last"),
        ({"expand": [5, 2, 4, 6, 8]}, "expanded"),
        ({"slice": [":", ":2"], "far_stride": 2**31}, "strided far"),
    ],
)
def test_the_layout(view, layout):
    assert facts_of(shape=[2, 4, 6, 8], dtype="float32", constant=1, **view).layout == layout


def test_a_long_list_of_tensors_stays_small():
    tensors = [{"shape": [5], "dtype": "float32", "constant": NAN if number == 90 else 1} for number in range(100)]
    result = result_of(tensors)
    assert len(result.tensors) == 9 and result.tensors[OTHER_TENSORS].shape == (460,)
    assert "nan" in result.tensors[OTHER_TENSORS].values


def test_only_short_arguments_are_kept_and_no_secret_is(monkeypatch):
    monkeypatch.setattr(redaction, "_secrets", lambda: ["made-up-4711"])
    result = result_of(-1, INF, [1, 2], list(range(9)), "made-up-4711", "some long text", mode="floor", flag=True)
    assert list(result.arguments.values()) == [-1, "inf", (1, 2), "a list", "a string", "a string", "'floor'", True]


def test_only_the_users_frames_are_kept_and_the_home_folder_is_hidden(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    stack = [
        ("/env/lib/python3.11/site-packages/torch/_ops.py", 1, "__call__"),
        ("/env/lib/python3.11/site-packages/my_ops/launch.py", 2, "launch"),
        ("/usr/lib/python3.11/contextlib.py", 3, "inner"),
        ("<string>", 4, "<module>"),
        ("/home/me/tiles.py", 5, "kernel"),
        ("/env/lib/python3.11/site-packages/goldens/execution/calling/calls.py", 6, "invoke"),
    ]
    assert own_frames(stack) == (
        "/env/lib/python3.11/site-packages/my_ops/launch.py:2 in launch",
        "~/tiles.py:5 in kernel",
    )


@pytest.mark.parametrize("heading", ["Current thread", "Thread"])
def test_the_place_of_a_crash_comes_from_its_log(heading):
    log = (
        'Thread 0x1 (most recent call first):\n  File "/k/other.py", line 1 in wait\n\n'
        f'{heading} 0x2 (most recent call first):\n  File "/k/tiles.py", line 43 in launch\n'
        '  File "/src/goldens/execution/calling/calls.py", line 6 in invoke\n'
    )
    assert frames_of(Result("s/c", "a", "eager", "crash", log=log)) == ("/k/tiles.py:43 in launch",)
