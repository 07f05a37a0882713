from goldens.engine.sharding import take_shard
from goldens.model.case import NO_NPU_OPTIONS, CaseData
from goldens.workers.batching import batches_of


def case(name, large_input="", size=1, suite="suite", uses_code=False, tags=()):
    return CaseData(f"{suite}/{name}", "", "torch.neg", tags, NO_NPU_OPTIONS, b"", size, large_input, (), uses_code)


def batches(cases, *limits):
    return ["".join(member.name.partition("/")[2] for member in batch) for batch in batches_of(cases, *limits)]


def test_small_cases_make_about_four_batches_for_each_worker():
    cases = list(map(case, "abcdefghij"))
    assert batches(cases, 1) == ["abc", "def", "ghi", "j"]
    assert batches(cases, 2) == ["ab", "cd", "ef", "gh", "ij"]
    assert batches([], 2) == []


def test_no_batch_exceeds_the_limit():
    assert [len(batch) for batch in batches_of([case("a")] * 300, 1)] == [64, 64, 64, 64, 44]
    assert batches([case(name, "x") for name in "abcde"], 1, 2) == ["ab", "cd", "e"]


def test_cases_with_the_same_large_input_stay_together_and_the_largest_batch_is_first():
    cases = [case("s"), case("a", "x", 10), case("b", "y", 30), case("c", "x", 10), case("d", "y", 30)]
    assert batches(cases, 1) == ["bd", "ac", "s"]


def test_a_shared_input_is_split_only_when_it_is_well_above_one_workers_share():
    assert batches([case(name, "x") for name in "abc"] + [case(name, "y") for name in "de"], 2) == ["abc", "de"]
    assert batches([case(name, "x") for name in "abcd"] + [case("e", "y")], 2) == ["ab", "cd", "e"]


def test_cases_without_code_come_first_and_python_suites_are_never_mixed():
    cases = [
        case("a", "x", suite="second", uses_code=True),
        case("b", "x", suite="first", uses_code=True),
        case("c", "x", suite="second"),
        case("d", "x", suite="first"),
    ]
    assert batches(cases, 1) == ["cd", "b", "a"]


def test_neighbours_stay_behind_their_case_in_batches_and_in_shards():
    cases = [case(name, "x" * (name == "D"), tags=("neighbour",) * name.isupper()) for name in "abCDefG"]
    assert batches(cases, 4) == ["a", "bCD", "e", "fG"]
    shards = ["".join(member.name[-1] for member in take_shard(cases, ["eager"], (index, 3))) for index in (1, 2, 3)]
    assert sorted(shards) == ["ae", "bCD", "fG"]
