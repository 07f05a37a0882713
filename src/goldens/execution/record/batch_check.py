"""Check a case's ``batch`` against its reference, so that ``[[batch_invariant]]`` cannot fail a correct kernel.

The reference is called on single rows, on a prefix and on a shuffle. Its rows must then still pass the case's golden.
Their bits may differ, since the CPU's own kernels are not batch invariant.
"""

from collections.abc import Mapping

from goldens.arrays.content import Array, fast_digest
from goldens.compare.call import Golden, base_name, judge_tensors, normalize_bool_bytes
from goldens.compare.rules import ComparisonOptions
from goldens.errors import GoldensError, describe_exception
from goldens.execution.base import host_memory
from goldens.execution.calling import calls
from goldens.execution.calling.rearranging import NoRows, batched_names, rearranged_results
from goldens.execution.devices.cpu import Cpu
from goldens.execution.record.recorder import reference_of
from goldens.model.batch import arrangements
from goldens.model.inputs import Input, InputCache
from goldens.model.tasks import BatchTask
from goldens.model.values import TensorSpec
from goldens.store.golden_file import GoldenFile, read_input

_REMEDY = "list every argument that has a row for each row of the batch, or remove batch"


def check_batch(task: BatchTask) -> None:
    """Raise ``GoldensError`` unless the batch of the task's case fits its results, and its rows are independent.

    A case that supplies its own results has no reference, so only its axes are checked.
    """
    call, batch = task.case.call, task.case.batch
    assert batch
    golden = GoldenFile(task.golden, task.case.hash, task.outputs_digest)
    if golden.meta.random_parameters():
        raise GoldensError("batch: a random op draws other values for a row in another batch; remove batch")
    names = batched_names(batch, golden.meta)
    if call.given:
        return
    reference, specs = reference_of(call, task.code), call.tensors()
    inputs = InputCache().build(call, specs, lambda digest: read_input(task.inputs[digest], digest))

    def make_call(call_specs: dict[str, TensorSpec], call_inputs: dict[str, Input]) -> dict[str, Array]:
        placed = calls.place(call_specs, call_inputs, Cpu(0))
        with host_memory.poisoned():
            try:
                observed = calls.observe(call, placed, calls.invoke(reference, call, placed))
            except Exception as error:
                raise NoRows(f"it raises {describe_exception(error, 200)}") from None
        bases = {base_name(owner): base for owner, base in observed.bases.items()}
        return normalize_bool_bytes(observed.arrays | bases, call_inputs)

    arrays = make_call(specs, inputs)
    whole, known_failures = {name: arrays[name] for name in names}, _failures(golden, arrays)
    for arrangement in arrangements(batch.size):
        problem = f"batch: the reference does not treat the rows independently: {arrangement.phrase}"
        try:
            results = rearranged_results(arrangement, batch, specs, inputs, whole, make_call)
        except NoRows as error:
            raise GoldensError(f"{problem}, {error}; {_REMEDY}") from None
        moved = [name for name in names if fast_digest(results[name]) != fast_digest(whole[name])]
        failures = _failures(golden, arrays | results) if moved else {}
        for name in moved:
            # A result that the golden does not hold is an input that was returned unchanged.
            is_judged = any(tensor.name == name for tensor in golden.meta.tensors)
            if not is_judged or (name in failures and name not in known_failures):
                raise GoldensError(f"{problem}, {name} changes ({failures.get(name, 'it is an input')}); {_REMEDY}")


def _failures(golden: Golden, arrays: Mapping[str, Array]) -> dict[str, str]:
    """Return the message for each of ``arrays`` that fails ``golden``, by name."""
    verdict = judge_tensors(golden, arrays, ComparisonOptions(), {})
    return {failure.tensor: failure.message for failure in verdict.failures}
