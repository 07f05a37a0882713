"""Grouping the failures of a run by their likely causes, from made-up run files."""

import hashlib
import math
import random
import shlex

import pytest
from workspace import TESTS

from goldens.model.modules import ModuleCall
from goldens.model.results import Failure, TensorFacts
from goldens.runs.causes.finding import find_causes
from goldens.runs.diffing import diff_runs
from goldens.runs.reading import Run

DTYPES = ("float32", "float16", "bfloat16", "int32")
CAST = "the final cast to bfloat16 looks faulty: 9 elements are rounded toward zero, and none the other way"


def wrong(expected="2", found="5", **explanations):
    failure = Failure("output", "wrong", 5, 10, (0,), expected, found, explanations=explanations, histogram=[1])
    return {"status": "fail", "failures": [failure]}


def raised(message, *frames):
    return {"status": "error", "message": message, "frames": frames}


def results_of(op, fault, count=200, mode="eager"):
    """Return ``count`` varied results of ``op``, by name.

    ``fault`` takes the facts of the input and the argument `dim`. It returns the fields of a failure, or a false value.
    """
    draw, results = random.Random(op), {}
    for number in range(count):
        shape = tuple(draw.choice([2, 3, 8, 33, 64, 100]) for _ in range(draw.randint(1, 3)))
        layout, values = draw.choice(["", "", "", "permuted"]), draw.choice(["+ -"] * 9 + ["+ - nan"])
        x, dim, name = (
            TensorFacts(draw.choice(DTYPES), shape, layout, values, 0),
            draw.choice([0, -1]),
            f"s/{op}.{number}",
        )
        results[name] = {
            "status": "pass",
            "op": op,
            "mode": mode,
            "hash": hashlib.sha256(name.encode()).hexdigest(),
            "traits": {"dtype": x.dtype, "layout": layout or "contiguous"},
            "tensors": {"args[0]": x},
            "arguments": {"args[1]": dim},
            "parameters": "input dim",
        } | (fault(x, dim) or {})
    return results


def failing(results):
    return {name for name, fields in results.items() if fields["status"] != "pass"}


@pytest.fixture
def causes(write_run):
    """A function that returns the causes of some results, after checking that each failure has exactly one."""

    def find(results, **header):
        found = find_causes(Run(write_run("run.jsonl", results, **header)))
        assert sorted(case for cause in found for case in cause.cases) == sorted(failing(results))
        assert [len(cause.cases) for cause in found] == sorted((len(cause.cases) for cause in found), reverse=True)
        return found

    return find


def test_the_sentence_has_the_condition_and_both_counts(causes):
    results = results_of("topk", lambda x, dim: "nan" in x.values and wrong())
    (cause,), count = causes(results), len(failing(results))
    counts = f"{count} of {count} such cases, and none of the other {200 - count}"
    assert cause.sentence == f"`topk` is wrong where `input` holds a NaN: {counts}" and cause.is_explained
    sizes = [math.prod(results[case]["tensors"]["args[0]"].shape) for case in cause.cases]
    assert sizes == sorted(sizes)


@pytest.mark.parametrize(
    ("is_wrong", "condition"),
    [
        (lambda x, dim: x.dtype in ("float16", "bfloat16"), "`input` is float16 or bfloat16"),
        (lambda x, dim: x.layout, "`input` is not contiguous"),
        (lambda x, dim: dim < 0, "`dim` is negative"),
        (lambda x, dim: x.shape[dim] > 64, "the length along `dim` is above 64"),
        (lambda x, dim: x.shape[-1] % 8, "the last axis of `input` is not a multiple of"),
        (lambda x, dim: x.dtype == "int32" and len(x.shape) > 2, "`input` is int32 and the rank of `input` is above 2"),
    ],
)
def test_the_condition_is_found(causes, is_wrong, condition):
    (cause,) = causes(results_of("sum", lambda x, dim: is_wrong(x, dim) and wrong()))
    assert cause.claim.startswith(f"`sum` is wrong where {condition}")


def test_errors_and_two_faults_of_one_op_are_kept_apart(causes):
    def fault(x, dim):
        if x.dtype == "int32":
            return raised(
                f"RuntimeError: no tiling for {list(x.shape)} at 0x{x.shape[0]:x}f0", "/k/tiles.py:43 in launch"
            )
        return wrong(found="nan") if "nan" in x.values else x.layout and wrong(found="0")

    assert [cause.claim for cause in causes(results_of("sum", fault))] == [
        '`sum` raises "RuntimeError: no tiling for # at #" at tiles.py:43 where `input` is int32',
        "`sum` is wrong where `input` is not contiguous",
        "`sum` is wrong where `input` holds a NaN",
    ]


def test_one_message_from_two_places_is_two_causes(causes):
    def fault(x, dim):
        line = 7 if x.dtype == "int32" else 9 * bool(x.layout)
        return line and raised("AssertionError", f"/k/tiles.py:{line} in launch")

    assert sorted(cause.claim.partition(" where")[0][-10:] for cause in causes(results_of("sum", fault))) == [
        "tiles.py:7",
        "tiles.py:9",
    ]


@pytest.mark.parametrize("seed", range(10))
def test_failures_at_random_are_unexplained(causes, seed):
    draw = random.Random(seed)
    (cause,) = causes(results_of("sum", lambda x, dim: draw.random() < 0.15 and wrong()))
    assert cause.claim == "unexplained: `sum` is wrong" and not cause.is_explained


def test_a_faulty_cast_is_one_cause_in_all_ops_and_takes_the_small_results_that_fit(causes):
    def fault(x, dim):
        return x.dtype == "bfloat16" and (wrong(cast=CAST) if len(x.shape) > 1 else wrong("1.0078125", "1"))

    results = results_of("sum", fault, 30) | results_of("mm", fault, 30)
    results |= results_of("exp", lambda x, dim: x.dtype == "bfloat16" and wrong("1", "1.0078125"), 30)
    cast, other = causes(results)
    assert cast.claim.startswith("a faulty final cast to bfloat16 rounds toward zero in")
    assert {results[case]["op"] for case in cast.cases} == {"sum", "mm"} and other.claim.startswith("`exp` is wrong")


def test_one_condition_in_many_ops_is_one_cause(causes):
    results = {}
    for op in ("sum", "mm", "exp", "sort"):
        results |= results_of(op, lambda x, dim: x.layout and wrong(), 60)
    (cause,) = causes(results)
    assert "and 2 more ops are wrong where an input is not contiguous" in cause.claim


def test_a_case_is_in_one_group_for_each_mode(write_run):
    eager = results_of("sum", lambda x, dim: x.layout and wrong())
    compiled = results_of("sum", lambda x, dim: (x.layout or x.dtype == "int32") and wrong(), mode="compiled")
    both = eager | {f"{name} again": fields | {"case": name} for name, fields in compiled.items()}
    found = find_causes(Run(write_run("run.jsonl", both, planned={"eager": list(eager), "compiled": list(eager)})))
    lines = [line for cause in found for line in cause.as_json()]
    assert [(line["mode"], set(line["cases"])) for line in lines] == [
        ("eager", failing(eager)),
        ("compiled", failing(eager)),
        ("compiled", failing(compiled) - failing(eager)),
    ]
    assert found[1].repro.endswith("--store /store") and found[1].claim.endswith("where `input` is int32")


def test_a_second_bug_of_the_compiler_takes_its_cases_from_the_first(write_run):
    eager = results_of("sum", lambda x, dim: x.layout and wrong())
    compiled = results_of(
        "sum", lambda x, dim: wrong(found="0") if x.dtype == "int32" else x.layout and wrong(), mode="compiled"
    )
    both = eager | {f"{name} again": fields | {"case": name} for name, fields in compiled.items()}
    found = find_causes(Run(write_run("run.jsonl", both, planned={"eager": list(eager), "compiled": list(eager)})))
    integers = {name for name, fields in eager.items() if fields["traits"]["dtype"] == "int32"}
    assert integers & failing(eager)
    assert [(line["mode"], set(line["cases"])) for cause in found for line in cause.as_json()] == [
        ("eager", failing(eager)),
        ("compiled", failing(eager) - integers),
        ("compiled", integers),
    ]


def test_a_diff_groups_only_the_new_failures(write_run):
    old = results_of("sum", lambda x, dim: x.layout and wrong())
    new = results_of("sum", lambda x, dim: (x.layout or x.dtype == "int32") and wrong())
    diff = diff_runs(Run(write_run("old.jsonl", old)), Run(write_run("new.jsonl", new)))
    (cause,) = diff.causes
    assert cause.claim == "`sum` is wrong where `input` is int32" and "new.jsonl" in cause.repro
    assert {change.case for change in diff.changes if change.cause} == failing(new) - failing(old) == set(cause.cases)


def test_results_without_facts_are_grouped_by_their_traits(causes):
    results = results_of("sum", lambda x, dim: x.layout and wrong())
    for fields in results.values():
        del fields["tensors"], fields["arguments"], fields["parameters"]
    (cause,) = causes(results)
    assert cause.claim == "`sum` is wrong where the layout is permuted"


@pytest.mark.parametrize("path", sorted(TESTS.glob("frozen/*/run.jsonl")), ids=lambda path: path.parent.name)
def test_the_run_file_of_each_release_is_grouped(path):
    run = Run(path)
    assert sorted(result for cause in find_causes(run) for result in cause.results) == sorted(run.failures) != []


def test_expected_failures_and_skips_have_no_cause(write_run):
    assert find_causes(Run(write_run("run.jsonl", {"a": "xfail", "b": "skip", "c": "missing", "d": "pass"}))) == []


@pytest.mark.parametrize(
    ("name", "word"), [("s/a[b='c' $d]", "s/a[b='c' $d]"), ("s/\x1b", "a" * 12), ("-s/a", "a" * 12)]
)
def test_the_command_survives_a_shell(causes, name, word):
    (cause,) = causes({name: wrong()}, store="my store", baseline="next")
    assert shlex.split(cause.repro) == [
        *("goldens", "repro", word, "--run", "run.jsonl"),
        *("--store", "my store", "--baseline=next"),
    ]


def test_a_crash_does_not_hide_the_values_of_other_cases(causes):
    def fault(x, dim):
        if x.dtype == "int32":  # a worker that died reports no values
            return {
                "status": "crash",
                "message": "killed by SIGSEGV",
                "tensors": {"args[0]": TensorFacts(x.dtype, x.shape)},
            }
        return "nan" in x.values and wrong()

    assert [cause.claim for cause in causes(results_of("sum", fault))] == [
        "`sum` crashes with SIGSEGV where `input` is int32",
        "`sum` is wrong where `input` holds a NaN",
    ]


def test_a_message_keeps_the_numbers_that_all_its_cases_share(causes):
    results = results_of("sum", lambda x, dim: raised(f"RuntimeError: code 507015 for {x.dtype} of {list(x.shape)}"))
    (cause,) = causes(results)
    assert cause.sentence == '`sum` raises "RuntimeError: code 507015 for # of #": all 200 cases'


def test_like_conditions_of_three_ops_stay_apart(causes):
    results = {}
    for op in ("sum", "mm", "exp"):
        results |= results_of(op, lambda x, dim: x.layout and wrong(), 60)
    assert [cause.claim.partition(" ")[2] for cause in causes(results)] == [
        "is wrong where `input` is not contiguous"
    ] * 3


def test_a_module_has_the_cause_of_the_module_that_fails_inside_it(causes):
    paths = {"": "program", "0": "program", "0.act": "gelu", "1": "program", "1.act": "gelu", "head": "linear"}
    results = {
        f"s/{path}": wrong() | {"op": op, "module": ModuleCall("Net", path, "M", 0, 1)} for path, op in paths.items()
    }
    gelu, linear = causes(results)
    assert gelu.sentence == "`gelu` is wrong: all 2 cases; 3 enclosing modules fail too"
    assert (gelu.cases[0], linear.cases) == ("s/0.act", ["s/head"])


@pytest.mark.parametrize("filler", [".", "1", "(*(", "[", "1 "])
def test_a_message_of_a_megabyte_gives_a_short_sentence(causes, filler):
    (cause,) = causes({"s/a": raised(f"RuntimeError: {filler * 10**6} fell back")})
    assert len(cause.claim) < 200 and cause.claim.endswith('fell back"')
