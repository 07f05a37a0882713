"""The builder and the steps of `generate --programs`, and how `shrink` removes calls from a program with writes."""

from random import Random

import pytest
import torch
from in_process import case_of, golden_of, judged, tensor

from goldens.errors import GoldensError
from goldens.execution.calling import programs
from goldens.execution.record import dry_run
from goldens.model import dataflow
from goldens.mutation.mutable_call import mutable_call_of
from goldens.mutation.programs import themes
from goldens.mutation.programs.builder import Builder, Unfit
from goldens.mutation.programs.suite import Subject, build_program
from goldens.mutation.shrink.statements import drop_statements
from goldens.mutation.validator import Validator, serialize_call


class ThisProcess:
    def ask(self, task):
        return dry_run.try_call(task)


@pytest.fixture
def validator():
    return Validator(ThisProcess(), None, 2**22)


@pytest.fixture
def builder(validator):
    return Builder(validator, Random(0), ["float32"], frozenset())


def ops_of(program):
    return [statement.op.rpartition(".")[2] for statement in program.statements]


def function_of(program, **kernels):
    return programs.as_op_under_test(program, torch.device("cpu"), kernels).function


def test_programs_are_sound_cases_with_no_overlapping_write(validator):
    writing = 0
    for seed in range(25):
        case = build_program(validator, Random(seed), [], Subject()).serialized.case
        program = case.call.programs[case.op]
        assert len(program.statements) > 1 and dataflow.count_overlapping_writes(program) == 0
        assert judged(case, function_of(program)).status == "pass"
        writing += any(map(dataflow.written_links, program.statements))
    assert writing >= 5


def test_every_op_of_the_tables_can_be_added(validator):
    def can_add(op, seed):
        builder = Builder(validator, Random(seed), ["float32", "int64", "float16", "int32"], frozenset([op]))
        try:
            themes.ALL_STEPS.apply(builder, builder.input())
        except Unfit:
            return False
        return not builder.lacks_wanted_op

    assert [op for op in sorted(themes.ALL_STEPS.ops) if not any(can_add(op, seed) for seed in range(40))] == []


def test_a_program_has_the_wanted_op_and_dtype(validator):
    for seed, op in enumerate(["torch.Tensor.index_add_", "torch.softmax", "torch.arange"]):
        case = build_program(validator, Random(seed), ["float16"], Subject(op, frozenset([op]))).serialized.case
        dtypes = {spec.dtype for spec in case.call.tensors().values()}
        assert op in case.ops and "float16" in dtypes and dtypes <= {"float16", "int64", "bool"}


def test_an_op_that_refuses_the_dtype_is_an_error(validator):
    sample = mutable_call_of(case_of("torch.gcd", *[tensor([4], "int32", integers=[1, 9])] * 2), None)
    with pytest.raises(GoldensError, match=r"no valid program with gcd in float32 \(.*not implemented"):
        build_program(validator, Random(0), ["float32"], Subject("gcd", calls=[sample]))


def test_a_write_reads_a_copy_of_its_own_memory(builder):
    x = builder.input([4, 6])
    builder.write("torch.Tensor.add_", *(builder.call("torch.narrow", x, 1, start, 5) for start in (1, 0)))
    assert ops_of(builder.finish().program) == ["narrow", "narrow", "clone", "add_"]


def test_nothing_is_written_where_devices_may_differ(builder):
    x = builder.input([4, 6])
    computed = builder.call("torch.neg", x)
    windows, flat = builder.call("torch.Tensor.unfold", x, 1, 3, 1), builder.call("torch.flatten", computed)
    targets = (
        x,
        builder.call("torch.flatten", x),
        windows,
        builder.call("torch.transpose", windows, 0, 1),
        computed,
        flat,
    )
    assert list(map(builder.can_write, targets)) == [True, True, False, False, False, False]


class SearchFor:
    """Stands in for ``Search``. A program fails if the CPU runs it and it has all of the ``needed`` ops."""

    def __init__(self, validator, case, needed):
        self.best, self.findings = mutable_call_of(case, None), {}
        self._validator, self._needed = validator, needed

    def attempt(self, call):
        fails = bool(call.program) and self._needed <= set(ops_of(call.program)) and self._validator.accepts(call)
        self.best = call if fails else self.best
        return fails

    def result_of(self, call):
        golden = golden_of(serialize_call(call).case)
        return next((golden.array(found) for found in golden.meta.tensors if found.name == "output"), None)


def program_case(*calls, returns):
    program = [{"op": op, "args": list(args)} for op, *args in calls]
    return case_of(None, tensor([4, 6]), tensor([4, 6]), program=program, returns=returns)


def test_shrink_keeps_the_writes_that_a_failure_needs(validator):
    case = program_case(
        ("torch.neg", {"arg": 1}),
        ("torch.slice_scatter", {"arg": 0}, {"result": 0}),
        ("Tensor.mul_", {"arg": 1}, 2),
        ("torch.flip", {"result": 1}, [0]),
        ("Tensor.zero_", {"arg": 0}),
        ("torch.abs", {"arg": 1}),
        returns=[{"result": 3}, {"result": 5}],
    )
    search = SearchFor(validator, case, {"slice_scatter", "zero_"})
    drop_statements(search)
    assert ops_of(search.best.program) == ["slice_scatter", "zero_"]


def test_shrink_makes_no_write_that_overlaps_its_source(validator):
    case = program_case(
        ("torch.narrow", {"arg": 0}, 1, 0, 5),
        ("torch.clone", {"result": 0}),
        ("Tensor.__getitem__", {"arg": 0}, {"tuple": [{"range": ":"}, {"range": "1:"}]}),
        ("Tensor.copy_", {"result": 2}, {"result": 1}),
        returns={"arg": 0},
    )
    search = SearchFor(validator, case, {"narrow", "__getitem__", "copy_"})
    drop_statements(search)
    assert ops_of(search.best.program) == ["narrow", "clone", "__getitem__", "copy_"]
