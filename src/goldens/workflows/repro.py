"""A folder that shows one case's failure with torch and NumPy alone, for a bug report."""

import json
import shutil
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from goldens.arrays import dtypes
from goldens.arrays.content import Array, raw_bytes
from goldens.compare import rules
from goldens.compare.leniency import leniency_for
from goldens.errors import GoldensError
from goldens.model.call_text import arguments_text
from goldens.model.case import CaseData
from goldens.model.inputs import upstream_gradient
from goldens.model.npu import FORMATS
from goldens.model.ops import canonical_op, is_function
from goldens.model.policy import Policy
from goldens.model.results import FINE
from goldens.runs.reading import Run
from goldens.store.store import Store
from goldens.suites.policy_file import load_policy
from goldens.workflows.loading import open_case
from goldens.workflows.options import Target
from goldens.workflows.planning import Picked

_HARNESS = Path(__file__).with_name("repro_harness.py")
_PROPERTIES = tuple(f"torch.Tensor.{name}" for name in ("T", "mT", "H", "mH", "real", "imag"))
_SCRIPT = '''\
"""Makes one call and checks it against a result recorded on a CPU. Exits 0 if it is right, and 1 if not.

Usage: python repro.py [DEVICE]
"""

import sys

import harness
import torch
{imports}
CASE = {case!r}
DEVICE = harness.open_device(sys.argv[1] if sys.argv[1:] else {device!r})

op = {op}
{compile}
{calls}'''


def settings_of(run: Run, case: CaseData) -> dict[str, Any]:
    """How a run replayed the case, in the first mode that went wrong."""
    results = [result for result in run.results() if result.case == case.name]
    if not results:
        raise GoldensError(f"{run.paths[0]} has no result for {case.name}; name a case of that run")
    header = run.header
    mode = min(results, key=lambda result: (result.status in FINE, result.mode != "eager")).mode
    impl = {op: kernel for op, kernel in header.impl.items() if op == case.op}
    return {"device": header.device.partition(",")[0], "modes": mode, "backend": header.backend, "impl": impl}


def write_repro(
    store: Store, picked: Picked, case: CaseData, target: Target, folder: Path, environment: dict[str, str]
) -> None:
    if len(target.modes) != 1 or len(target.cards) != 1:
        raise GoldensError("a repro has one mode and one card; name one of each")
    if folder.exists() and (not folder.is_dir() or (any(folder.iterdir()) and not (folder / "harness.py").exists())):
        raise GoldensError(f"{folder} exists and is not a repro; name another folder with -o")
    (mode,) = target.modes
    op, source = _operator(store, picked, case, target)
    policy = Policy(load_policy(store), {**environment, "device": target.device}, target.backend, set(target.kernels))
    # In dynamic mode the earlier cases compile the function that this one then reuses.
    earlier = [it for it in picked.suite.cases if mode == "dynamic" and it.op == case.op and it.name < case.name]
    steps = [*sorted(earlier, key=lambda it: it.name), case]
    data = [_data(store, picked, step, policy, mode, target.device) for step in steps]
    shutil.copytree(
        Path(rules.__file__).parent, folder / "judge", ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True
    )
    shutil.copyfile(_HARNESS, folder / "harness.py")
    if source is not None:
        (folder / "user_code.py").write_text(source, encoding="utf-8")
    for name, code in picked.suite.source.helpers if picked.suite.source and source is not None else ():
        (folder / f"{name}.py").write_text(code, encoding="utf-8")
    calls = []
    for number, (step, arrays) in enumerate(zip(steps, data), 1):
        file = "data.npz" if step is case else f"earlier{number}.npz"
        np.savez_compressed(folder / file, **arrays)  # type: ignore[arg-type]
        call = f"lambda t: op({arguments_text(step.call, lambda position: f't[{position!r}]')})"
        calls.append(
            f"sys.exit(harness.check(CASE, {file!r}, DEVICE, {call}))\n"
            if step is case
            else f"harness.warm_up({file!r}, DEVICE, {call})\n"
        )
    compiled = f"op = harness.compiled(op, backend={target.backend!r}, dynamic={mode == 'dynamic'})\n"
    script = _SCRIPT.format(
        imports="".join(f"\nharness.load_extension({name!r})\n" for name in target.imports),
        case=case.name,
        device=target.device + f":{target.cards[0]}" * bool(target.cards[0]),
        op=op,
        compile=compiled * (mode != "eager"),
        calls="".join(calls),
    )
    (folder / "repro.py").write_text(script, encoding="utf-8")


def _operator(store: Store, picked: Picked, case: CaseData, target: Target) -> tuple[str, str | None]:
    """The expression for the op, and the Python file that defines it, if any."""
    for op in target.kernels.keys() - {case.op}:
        raise GoldensError(f"--impl {op} would not run, since the op of {case.name} is {case.op}")
    if kernel := target.kernels.get(case.op):
        return f"harness.user_function({kernel.function!r})", kernel.source.text
    if is_function(case.op):
        if picked.suite.source is None or (store.is_bundle and not target.allow_code):
            raise GoldensError(
                f"{case.name} runs Python from the bundle; pass --allow-code if you trust where it came from"
            )
        return f"harness.user_function({case.op.partition(':')[2]!r})", picked.suite.source.text
    op = canonical_op(case.op)
    if op in _PROPERTIES:
        return f"lambda tensor: tensor.{op.rpartition('.')[2]}", None
    return ("sys.modules['torch_npu']" + op.removeprefix("torch_npu") if op.startswith("torch_npu.") else op), None


def _plain(array: Array) -> Array:
    """NumPy alone cannot hold bfloat16 or float8, and float32 holds each of their values exactly."""
    return array.astype(np.float32) if dtypes.is_foreign(dtypes.name_of(array.dtype)) else array


def _data(store: Store, picked: Picked, case: CaseData, policy: Policy, mode: str, device: str) -> dict[str, Array]:
    golden, inputs = open_case(store, picked, case)
    meta, call = golden.meta, case.call
    arrays = {f"base {position}": raw_bytes(given.values) for position, given in inputs.items()}
    for tensor in meta.tensors:
        expected = golden.expected(tensor)
        arrays[f"expected {tensor.name}"] = _plain(expected.values)
        arrays |= {f"{fact} {tensor.name}": _plain(values) for fact, values in expected.facts.items()}
    shapes = {position: (spec.shape, spec.dtype) for position, spec in call.tensors().items()}
    shapes |= {tensor.name: (tensor.shape, tensor.dtype) for tensor in meta.tensors}
    for index, leaf in enumerate(meta.returned if call.grad else ()):
        shape, dtype = shapes.get(leaf.same_as or leaf.name, ((), "bool"))
        if leaf.name.startswith("output") and dtypes.is_inexact(dtype):
            arrays[f"upstream {index}"] = _plain(upstream_gradient(shape, dtype, index, call.seed))
    leniency = leniency_for(policy, case, mode, device)[0]
    description = {
        "inputs": {
            position: msgspec.structs.asdict(spec) | {"source": spec.source.get("shares", position)}
            for position, spec in call.tensors().items()
        },
        "golden": {
            key: msgspec.to_builtins(getattr(meta, key))
            for key in ("inputs", "returned", "tensors", "raised", "environment")
        },
        "grad": call.grad,
        "npu": {
            "format": FORMATS.get(case.npu.format or ""),
            "jit_compile": case.npu.jit_compile,
            "hf32": case.npu.hf32,
        },
        "leniency": {**vars(leniency), "profiles": sorted(leniency.profiles)},
    }
    return arrays | {"description": np.array(json.dumps(description))}
