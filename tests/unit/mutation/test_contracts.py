"""Contracts: their syntax, the check of a case, and the calls that are made from them."""

import re
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import tomli

from goldens.errors import GoldensError
from goldens.mutation.contracts import resizing, safety, variations
from goldens.mutation.contracts.check import check_case
from goldens.mutation.contracts.sizes import SizeChooser
from goldens.mutation.contracts.validity import rejection_of
from goldens.mutation.mutable_call import mutable_call_of
from goldens.mutation.operand import Recipe
from goldens.mutation.roles import with_data_dtype, with_roles
from goldens.mutation.shrink import extents, named_sizes
from goldens.mutation.validator import serialize_call
from goldens.suites import evaluated
from goldens.suites.calls import parse_case
from goldens.suites.toml_suite import render_case


def data(*shape, dtype="float32"):
    return {"shape": list(shape), "dtype": dtype, "normal": [0, 1]}


def ints(values):
    return {"values": values, "dtype": "int32"}


def case_of(fields, **changes):
    return parse_case("s", "c", {"op": "s:f", **fields, **changes}, function_names=True)


def call_of(fields, **changes):
    return with_roles(mutable_call_of(case_of(fields, **changes), None))


def arrays_of(call):
    """The arguments that a kernel would get, with each tensor as an array."""
    stored = {}
    case = parse_case("s", "c", call.to_case_dict(stored), function_names=True)
    built = mutable_call_of(case, lambda digest: stored[digest].view(np.uint8))
    return [getattr(value, "fill", value) for value in built.arguments.values()]


TABLE = [[7, 2, 9, 4], [0, 11, 5, 3], [10, 1, 8, 6]]
CALL = {"args": [data(3, 4, 64), data(12, 16, 2, 64), data(12, 16, 2, 64), ints(TABLE), ints([64, 19, 5]), 0.125]}
PAGED = CALL | {
    "takes": [
        "B H D",
        "N S K D",
        "N S K D",
        {"shape": "B M", "integers": [0, "N"], "distinct": True},
        {"shape": "B", "integers": [1, "M*S+1"]},
    ],
    "dims": {"D": [64, 128], "S": [16, 128], "H": "K*G", "B": "1:257"},
}
OFFSETS = {
    "args": [data(10, 8), ints([0, 3, 4, 10]), 6],
    "takes": [
        "T _",
        {"shape": "B + 1", "integers": [1, "L+1"], "sum": "T", "cumulative": True, "leading_zero": True},
        "L",
    ],
}
GROUPS = {
    "args": [data(10, 32), data(3, 32, 5)],
    "kwargs": {"group_list": [4, 4, 10]},
    "takes": {"0": "T 16*K", "1": "E 16*K N", "group_list": {"shape": "E", "sum": "T", "cumulative": True}},
    "dims": {"E": "2:9"},
}
SLOTS = {
    "args": [data(4, 8), data(2, 16, 8), ints([31, -1, 0, -1])],
    "takes": ["T D", "N S D", {"shape": "T", "integers": [0, "N*S"], "distinct": True, "padding": -1}],
    "dims": {"S": "16:129:16"},
}
EXPERTS = {
    "args": [data(2, 8), ints([[0, 3], [1, 3]]), 4],
    "takes": ["T D", {"shape": "T k", "integers": [0, "E"], "distinct": "rows", "sorted": True}, "E"],
    "dims": {"k": "1:E+1"},
}


def is_paged(query, keys, values, table, lengths, scale):
    (batch, heads, width), (blocks, slots, key_heads, _) = query.shape, keys.shape
    return (
        keys.shape == values.shape
        and (width, slots) in [(64, 16), (64, 128), (128, 16), (128, 128)]
        and (keys.shape[3], heads % key_heads, scale) == (width, 0, 0.125)
        and len(table) == len(lengths) == batch < 257
        and len(set(table.flat) & set(range(blocks))) == table.size
        and 1 <= lengths.min() <= lengths.max() <= table.shape[1] * slots
    )


def is_offsets(x, offsets, longest):
    steps = np.diff(offsets)
    return (x.shape[1], offsets[0], offsets[-1]) == (8, 0, len(x)) and 1 <= steps.min() <= steps.max() <= longest


def is_groups(x, weight, ends):
    fits = x.shape[1] == weight.shape[1] and not x.shape[1] % 16 and 2 <= len(ends) == len(weight) < 9
    return fits and type(ends) is list and ends == sorted(ends) and ends[0] >= 0 and ends[-1] == len(x)


def is_slots(x, cache, slots):
    used = slots[slots != -1]
    in_cache = set(used) & set(range(cache.shape[0] * cache.shape[1]))
    return (len(slots), cache.shape[2], cache.shape[1] % 16) == (*x.shape, 0) and len(in_cache) == len(used)


def is_experts(x, ids, experts):
    return len(ids) == len(x) and (np.diff(ids) > 0).all() and 0 <= ids.min() <= ids.max() < experts


CONTRACTS = pytest.mark.parametrize(
    ("fields", "is_valid"),
    [(PAGED, is_paged), (OFFSETS, is_offsets), (GROUPS, is_groups), (SLOTS, is_slots), (EXPERTS, is_experts)],
    ids=lambda value: getattr(value, "__name__", ""),
)


def size_variations(fields):
    context = SimpleNamespace(random=Random(0), size_limits={})
    return context, list(variations.size_variations(variations.seed_versions([call_of(fields)])[0], context))


@CONTRACTS
def test_a_contract_is_outside_the_hash_and_survives_every_file(fields, is_valid):
    case = case_of(fields)
    check_case(case, None)
    assert case.hash == case_of({key: fields[key] for key in fields.keys() - {"takes", "dims"}}).hash
    assert evaluated.parse(evaluated.render("", [case]), "file")[1][0].contract == case.contract
    (table,) = tomli.loads(render_case(serialize_call(call_of(fields)).fields))["case"]
    assert case_of(table).contract == case.contract


@CONTRACTS
def test_every_variation_is_a_valid_call(fields, is_valid):
    context, sized = size_variations(fields)
    assert {variation.target for variation in sized} == set(SizeChooser(call_of(fields)).names)
    patterns = set()
    for variation in sized:
        call = variation.apply()
        other = context.random.choice(list(variations.integer_variations(call, context)))
        patterns.add(other.family)
        assert resizing.sizes_of(call)[variation.target] == int(variation.detail)
        assert rejection_of(call) is None and rejection_of(changed := other.apply()) is None
        assert is_valid(*arrays_of(changed)), (variation.tags, other.tags)
    assert len(patterns) >= 2


def test_a_model_size_is_a_long_sequence_beside_few_queries():
    (variation,) = (variation for variation in size_variations(PAGED)[1] if variation.family == "model size")
    sizes = resizing.sizes_of(variation.apply())
    assert sizes["M"] * sizes["S"] >= 1024 and sizes["B"] <= 2


def with_argument(fields, index, value):
    return fields | {"args": [value if number == index else old for number, old in enumerate(fields["args"])]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (with_argument(PAGED, 4, ints([65, 1, 1])), "args[4] has the value 65, but must be at least 1 and below M*S+1"),
        (with_argument(PAGED, 4, ints([1, 0, 1])), "args[4] has the value 0"),
        (
            with_argument(PAGED, 4, ints([1, 1])),
            "axis 0 of args[4] is 2, but takes says B = 3, as in axis 0 of args[0]",
        ),
        (with_argument(PAGED, 3, ints([[0, 1, 2, 3]] * 3)), "args[3] has the value 0 twice"),
        (with_argument(PAGED, 0, data(3, 5, 64)), "dims says H = K*G"),
        (PAGED | {"dims": {"B": "1:3"}}, "B is 3, but dims says B = 1:3, whose end is excluded"),
        (with_argument(OFFSETS, 1, ints([0, 3, 4, 9])), "the last total of args[1] is 9, but takes says T = 10"),
        (with_argument(OFFSETS, 1, ints([1, 3, 4, 10])), "does not start with 0"),
        (with_argument(OFFSETS, 2, 5), "a step of 6"),
        (GROUPS | {"kwargs": {"group_list": [5, 4, 10]}}, "group_list has a step of -1"),
        (with_argument(SLOTS, 2, ints([3, -1, 3, -1])), "the value 3 twice"),
        (with_argument(EXPERTS, 1, ints([[0, 3], [1, 1]])), "twice in a row"),
        (with_argument(EXPERTS, 1, ints([[0, 3], [2, 1]])), "not in ascending order"),
        (EXPERTS | {"takes": EXPERTS["takes"][:2]}, "no argument shows the size of E"),
        (CALL | {"takes": ["B B//(B-3) D"]}, "divides by zero"),
    ],
)
def test_a_case_that_breaks_its_contract_is_told_why(fields, words):
    with pytest.raises(GoldensError, match=re.escape(words)):
        check_case(case_of(fields), None)


def test_a_name_that_no_axis_shows_comes_from_dims():
    assert resizing.sizes_of(call_of(CALL, takes=["... H*D"], dims={"D": [48, 32]})) == {"H": 2, "D": 32}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"takes": ["B __import__('os') D"]}, "cannot read"),
        ({"takes": ["B 2**H D"]}, "cannot read"),
        ({"takes": ["B H"]}, "takes: args[0]: 'B H' has 2 axes, but the argument has 3"),
        ({"takes": ["_"] * 7}, "unknown argument 'args[6]'"),
        ({"takes": "B H D"}, "takes must be a list"),
        ({"takes": ["_"]}, "names nothing"),
        ({"takes": [{"shape": "B H D", "integers": [0, 4]}]}, "holds no integers"),
        ({"takes": {3: {"distinkt": True}}}, "did you mean 'distinct'"),
        ({"takes": {3: {"distinct": True}}}, "it needs integers"),
        ({"takes": {3: {"sum": 4, "distinct": True}}}, "sum cannot go with distinct"),
        ({"takes": {5: "X"}}, "not a tensor, an integer"),
        ({"dims": {"B": [1]}}, "dims needs takes"),
        ({"takes": ["B H D"], "dims": {"DD": [1]}}, "did you mean 'D'"),
        ({"takes": ["B H D"], "dims": {"D": "1:9:0"}}, "dims: D: write choices"),
        ({"takes": ["B H D"], "dims": {"D": "2*H", "H": "D//2"}}, "remove one of these"),
        ({"takes": ["B H D"], "raises": "ValueError"}, "remove takes, or raises"),
    ],
)
def test_wrong_syntax_is_named(changes, words):
    with pytest.raises(GoldensError, match=re.escape(words)):
        case_of(CALL, **changes)


def changed(call, index, **fields):
    return call.with_changes({(index,): replace(call.arguments[index], **fields)})


def with_ints(call, index, values):
    return call.with_changes({(index,): resizing.with_integers(call.arguments[index], np.array(values))})


def padded(call):
    return changed(call, 0, layout=replace(call.arguments[0].layout, offset=1))


@pytest.mark.parametrize("fields", [PAGED, CALL], ids=["contract", "none"])
@pytest.mark.parametrize(
    "change",
    [
        lambda call: with_ints(call, 4, [64, 19, 0]),
        lambda call: with_ints(call, 4, [65, 19, 5]),
        lambda call: with_ints(call, 3, [[0] * 4] * 3),
        lambda call: changed(call, 3, fill=Recipe("integers", (0, 12))),
        lambda call: changed(call, 3, layout=replace(call.arguments[3].layout, expanded=frozenset([0]))),
        lambda call: changed(call, 2, fill=Recipe("uniform", (0, 1), ((5, np.nan),))),
        lambda call: call.with_changes({(2,): call.arguments[2].resized(0, 24)}),
        lambda call: call.with_changes({(index,): call.arguments[index].resized(0, 11) for index in (1, 2)}),
        lambda call: call.with_changes({(index,): call.arguments[index].resized(1, 8) for index in (1, 2)}),
        lambda call: call.with_changes({(3,): call.arguments[3].cast("int64")}),
        lambda call: call.with_changes({(1,): call.arguments[1].cast("float16")}),
        lambda call: call.with_changes({(3,): None}),
        lambda call: call.with_changes({(5,): None}),
        lambda call: replace(call, raises="IndexError"),
    ],
)
def test_a_change_that_the_reference_might_survive_is_rejected(fields, change):
    call = call_of(fields)
    assert rejection_of(call) is None and rejection_of(with_data_dtype(call, "float16")) is None
    assert rejection_of(change(call)).kind == (
        "outside its contract" if call.contract else "not safe without a contract"
    )


def test_what_a_contract_does_not_name_stays_unless_it_says_vary():
    changes = (
        padded,
        lambda call: call.with_changes({(5,): 2.0}),
        lambda call: changed(call, 0, fill=Recipe("constant", (99,))),
    )
    free = {0: {"shape": "B H D", "vary": ["layout", "values"]}, 5: {"vary": ["values"]}}
    for change in changes:
        assert "takes does not name" in rejection_of(change(call_of(PAGED))).reason
        assert rejection_of(change(call_of(CALL, takes=free))) is None
    assert rejection_of(changed(call_of(CALL, takes=free), 1, fill=None))


def test_a_size_that_a_reference_program_has_as_a_constant_stays():
    program = {"program": [{"op": "torch.mul", "args": [{"arg": 0}, 0.125]}], "returns": {"result": 0}}
    assert "D" not in SizeChooser(call_of(PAGED, op="torch_npu.npu_attend", reference=program)).names


def test_without_a_contract_lengths_only_fall_and_a_cache_may_grow():
    call = call_of(CALL)
    drawn = [safety.lowered(call.original, Random(seed)) for seed in range(20)]
    assert all(place == (4,) and 64 >= new[0] > new[1] > new[2] == 5 and new[1] <= 19 for place, new in drawn)
    assert not any(rejection_of(with_ints(call, 4, new)) for _, new in drawn)
    assert len({tuple(new) for _, new in drawn}) > 10
    assert not rejection_of(call.with_changes({(index,): call.arguments[index].resized(1, 40) for index in (1, 2)}))
    assert not rejection_of(padded(call))
    assert "args[3], args[4]" in safety.advice(call) and not safety.advice(call_of(PAGED))


@pytest.mark.parametrize("values", [[0, 3, 4, 10], [5, 2, 3]], ids=["offsets", "counts"])
def test_without_a_contract_offsets_and_counts_stay_with_their_total(values):
    call = call_of({"args": [data(10, 8), ints(values)]})
    assert safety.lowered(call.original, Random(0)) is None
    assert rejection_of(call.with_changes({(0,): call.arguments[0].resized(0, 20)}))
    assert rejection_of(with_ints(call, 1, values[:-1]))
    assert not rejection_of(call.with_changes({(0,): call.arguments[0].resized(1, 20)}))


def test_without_a_contract_a_list_of_counts_stays_with_its_total():
    call = call_of({"args": [data(10, 8), [5, 2, 3]]})
    assert rejection_of(call.with_changes({(1,): [5, 2, 4]})) and "args[1]" in safety.advice(call)
    assert rejection_of(call.with_changes({(0,): call.arguments[0].resized(0, 20)}))
    assert not rejection_of(call.with_changes({(0,): call.arguments[0].resized(1, 20)}))


def test_an_unnamed_argument_that_is_an_earlier_tensor_changes_with_it():
    again = {"shape": [4], "dtype": "int32", "shares": "args[1]"}
    call = size_variations(OFFSETS | {"args": [*OFFSETS["args"], again]})[1][-1].apply()
    _, offsets, _, same = arrays_of(call)
    assert rejection_of(call) is None and same.tolist() == offsets.tolist() != [0, 3, 4, 10]
    assert rejection_of(changed(call, 3, same_as=""))


def test_another_dtype_for_the_data_leaves_a_scale_in_its_own():
    fields = {"args": [data(4, 8, dtype="float16"), data(4)], "takes": ["T D", "T"]}
    (seed,) = variations.seed_versions([call_of(fields)])
    cast = with_data_dtype(seed, "bfloat16")
    assert [operand.dtype for operand in cast.inputs.values()] == ["bfloat16", "float32"] and not rejection_of(cast)
    assert not seed.arguments[1].is_integer_index


def test_the_ops_of_torch_are_left_to_the_cpu():
    assert call_of({"args": [data(10, 8), 0, ints([1, 2])]}, op="torch.index_select").original is None


class SearchInProcess:
    """Keeps each valid call for which ``fails`` is true, as ``Search`` does for a kernel."""

    def __init__(self, call, fails):
        self.best, self._fails = call, fails

    def parameters(self):
        return {key: SimpleNamespace(name="x") for key in self.best.arguments}

    def attempt(self, call, topic="", finding=""):
        is_kept = not rejection_of(call) and self._fails(*arrays_of(call))
        self.best = call if is_kept else self.best
        return is_kept


def shrunk(fields, fails):
    search, before = SearchInProcess(call_of(fields), fails), None
    while search.best is not before:
        before = search.best
        for simplify in (extents.shorten_axes, named_sizes.lower_sizes, named_sizes.lower_integers):
            simplify(search)
    return search.best


@CONTRACTS
def test_every_call_that_shrink_tries_is_valid(fields, is_valid):
    verdicts = []
    small = shrunk(fields, lambda *args: not verdicts.append(is_valid(*args)))
    assert verdicts and all(verdicts) and small.input_numel < call_of(fields).input_numel / 2


def test_shrink_finds_the_least_sizes_and_length_that_fail():
    small = shrunk(PAGED, lambda query, keys, values, table, lengths, scale: lengths.max() > 16 and keys.shape[2] > 1)
    assert resizing.sizes_of(small) == {"B": 1, "K": 2, "G": 1, "H": 2, "D": 64, "S": 16, "M": 2, "N": 2}
    assert arrays_of(small)[4].tolist() == [17]


def test_without_a_contract_shrink_drops_whole_rows():
    *_, table, lengths, _ = arrays_of(shrunk(CALL, lambda *args: 19 in args[4]))
    assert (table.tolist(), lengths.tolist()) == ([TABLE[1]], [19])
