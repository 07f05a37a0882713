"""One call's data file: its inputs, its golden and the policy's leniency."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
import numpy as np

from goldens.arrays import dtypes, foreign
from goldens.arrays.content import Array
from goldens.compare.call import Golden
from goldens.compare.rules import Leniency
from goldens.model.case import CaseData
from goldens.model.inputs import Input, upstream_gradient
from goldens.model.results import Repeats


def write_data(
    file: Path,
    case: CaseData,
    golden: Golden,
    inputs: Mapping[str, Input],
    leniency: Leniency,
    repeats: Repeats,
    environment: Mapping[str, str],
    status: str,
) -> None:
    """`environment` and `status` are those of the run that the script is made from, if any."""
    arrays = {f"base {position}": given.values for position, given in inputs.items()}
    for tensor in golden.meta.tensors:
        expected = golden.expected(tensor)
        arrays |= {
            f"{fact} {tensor.name}": it for fact, it in {"expected": expected.values, **expected.facts()}.items()
        }
    arrays |= dict(_upstream(case, golden))
    names = {key: dtypes.name_of(array.dtype) for key, array in arrays.items()}
    description = {
        "case": case.name,
        "golden": msgspec.structs.replace(golden.meta, call=case.call),
        "npu": case.npu,
        "leniency": leniency,
        "repeats": repeats,
        "environment": environment,
        "status": status,
        "dtypes": names,
    }
    plain = {key: foreign.to_bits(it) if dtypes.is_foreign(names[key]) else it for key, it in arrays.items()}
    np.savez_compressed(file, description=np.array(json.dumps(msgspec.to_builtins(description))), **plain)  # type: ignore[arg-type]


def _upstream(case: CaseData, golden: Golden) -> Iterator[tuple[str, Array]]:
    call = case.call
    outlines = {position: (spec.shape, spec.dtype) for position, spec in call.tensors().items()}
    outlines |= {tensor.name: (tensor.shape, tensor.dtype) for tensor in golden.meta.tensors}
    for index, leaf in enumerate(golden.meta.returned if call.grad else ()):
        shape, dtype = outlines.get(leaf.same_as or leaf.name, ((), "bool"))
        if leaf.name.startswith("output") and dtypes.is_inexact(dtype):
            yield f"upstream {index}", upstream_gradient(shape, dtype, index, call.seed)
