"""Loads a recorded call's data, makes the call, and checks all that it did. Needs only torch and NumPy.

`goldens repro` copies this file beside its script, as harness.py. It is never imported where it lies.
"""

import ctypes
import importlib
import json
import os
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
os.environ.setdefault("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")

import judge  # type: ignore[import-not-found]
import numpy as np
import torch

HERE = Path(__file__).parent
Tensors = dict[str, torch.Tensor]
_POISON, _M_PERTURB = 0x7B, -6
_graph_runs: list[int] = []  # holds a count once something is compiled


def open_device(name: str) -> torch.device:
    torch.set_num_threads(1)
    if name.startswith("npu"):
        importlib.import_module("torch_npu")
    device = torch.device(name)
    if device.index:
        getattr(torch, device.type).set_device(device.index)
    return device


def load_extension(name: str) -> None:
    sys.path += [os.getcwd(), os.path.dirname(name)]
    importlib.import_module(Path(name).stem if name.endswith(".py") else name)


def user_function(name: str) -> Any:
    sys.modules["goldens"] = mock.MagicMock()  # a case file lists its cases with that package
    for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed(0)
    function = getattr(importlib.import_module("user_code"), name)
    torch.set_default_dtype(torch.float32)
    return function


def compiled(op: Callable[..., Any], backend: str, dynamic: bool) -> Any:
    def counting(graph: Any, inputs: Any) -> Any:
        inner = torch._dynamo.lookup_backend(backend)(graph, inputs)

        def run(*args: Any) -> Any:
            _graph_runs[0] += 1
            return inner(*args)

        return run

    _graph_runs[:] = [0]
    torch._dynamo.config.cache_size_limit = 1 << 16
    return torch.compile(lambda *args, **kwargs: op(*args, **kwargs), backend=counting, fullgraph=True, dynamic=dynamic)


class Call:
    """One call's data, and its inputs on the device."""

    def __init__(self, file: str, device: torch.device) -> None:
        self.data = np.load(HERE / file)
        self.about = json.loads(str(self.data["description"]))
        self.device, self.golden = device, self.about["golden"]
        self._set_switches(self.about["npu"], self.about["leniency"]["profiles"])
        specs = self.about["inputs"]
        self.bases = {name: self._upload(name, spec) for name, spec in specs.items() if spec["source"] == name}
        self.inputs = {name: _view(self.bases[spec["source"]], spec) for name, spec in specs.items()}

    def _set_switches(self, npu: dict[str, Any], profiles: list[str]) -> None:
        if self.device.type == "cuda":
            matmul = torch.backends.cuda.matmul
            matmul.allow_fp16_reduced_precision_reduction = matmul.allow_bf16_reduced_precision_reduction = False
            torch.backends.cudnn.allow_tf32 = "tf32" in profiles
        elif self.device.type == "npu":
            api = vars(torch)["npu"]
            if npu["jit_compile"] is not None:
                api.set_compile_mode(jit_compile=npu["jit_compile"])
            if npu["hf32"] is not None or "hf32" not in profiles:
                api.matmul.allow_hf32 = api.conv.allow_hf32 = bool(npu["hf32"])
            if npu["format"] not in (None, 0, 1, 2, 30):
                api.config.allow_internal_format = True

    def _upload(self, name: str, spec: dict[str, Any]) -> torch.Tensor:
        raw, dtype = torch.from_numpy(self.data[f"base {name}"]), getattr(torch, spec["dtype"])
        base = raw.view(dtype).reshape(spec["base"]) if raw.numel() else torch.empty(spec["base"], dtype=dtype)
        base = base if spec["host"] else base.to(self.device)
        if base.device.type == "npu" and base.ndim and self.about["npu"]["format"] is not None:
            return sys.modules["torch_npu"].npu_format_cast(base, self.about["npu"]["format"])
        return base

    def run(self, call: Callable[[Tensors], Any]) -> dict[str, Any]:
        """What the call returned, and the gradients, by name. Fresh memory holds a pattern, not an old answer."""
        inputs = self.inputs | {name: self.inputs[name].detach().requires_grad_() for name in self.about["grad"]}
        getattr(ctypes.CDLL(None), "mallopt", max)(_M_PERTURB, _POISON ^ 0xFF)
        if all(spec["host"] for spec in self.about["inputs"].values()) and self.device.type != "cpu":
            torch.set_default_device(self.device)
        leaves = dict(_flatten(call(inputs), "output"))
        torch.set_default_device(None)
        if self.about["grad"]:
            pairs = [
                (it, self.data[f"upstream {i}"])
                for i, it in enumerate(leaves.values())
                if getattr(it, "requires_grad", 0)
            ]
            upstream = [torch.from_numpy(values).to(it.dtype).to(it.device) for it, values in pairs]
            wanted = [inputs[name] for name in self.about["grad"]]
            grads = torch.autograd.grad(
                [it for it, _ in pairs], wanted, upstream, allow_unused=True, materialize_grads=True
            )
            leaves |= {f"grad({name})": grad for name, grad in zip(self.about["grad"], grads)}
        if self.device.type != "cpu":
            getattr(torch, self.device.type).synchronize()
        return leaves


def _view(base: torch.Tensor, spec: dict[str, Any]) -> torch.Tensor:
    view = base.as_strided(spec["shape"], spec["strides"], spec["offset"])
    view = view.conj() if spec["conj"] else view
    return torch._neg_view(view) if spec["neg"] else view


def _flatten(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (list, tuple, dict)):
        for key in sorted(value, key=str) if isinstance(value, dict) else range(len(value)):
            yield from _flatten(value[key], f"{name}[{key}]")
    else:
        yield name, value


def _array(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    host = value.detach().cpu().resolve_conj().resolve_neg()
    return (host.float() if host.dtype == torch.bfloat16 or "float8" in str(host.dtype) else host).numpy()


def _structure(call: Call, leaves: dict[str, Any], found: dict[str, Any]) -> Iterator[str]:
    for leaf in call.golden["returned"]:
        name, value = leaf["name"], leaves[leaf["name"]]
        kind = (
            "tensor"
            if isinstance(value, torch.Tensor)
            else "number"
            if np.isscalar(value) and not isinstance(value, str)
            else repr(value)
        )
        if kind != leaf["kind"]:
            yield f"{name}: expected {leaf['kind']}, found {kind}"
        elif kind == "tensor" and value.numel() and name.startswith("output"):
            address = value.untyped_storage().data_ptr()
            sharing = (at for at, it in call.inputs.items() if it.untyped_storage().data_ptr() == address)
            alias = next((call.about["inputs"][at]["source"] for at in sharing), None)
            if alias != leaf.get("alias"):
                yield f"{name}: aliases {alias or 'no input'}, but should alias {leaf.get('alias', 'no input')}"
            elif "same_as" in leaf and (
                value.shape != call.inputs[leaf["same_as"]].shape
                or _array(value).tobytes() != _array(call.inputs[leaf["same_as"]]).tobytes()
            ):
                yield f"{name}: should be {leaf['same_as']} itself"
            elif value.device.type != call.device.type:
                yield f"{name}: is on {value.device}"
    for tensor in call.golden["tensors"]:
        value = found[tensor["name"]]
        value = value if isinstance(value, torch.Tensor) else np.asarray(value)
        outline = str(value.dtype).removeprefix("torch."), list(value.shape)
        if outline != (tensor["dtype"], tensor["shape"]):
            yield f"{tensor['name']}: expected {tensor['dtype']}{tensor['shape']}, found {outline[0]}{outline[1]}"


def _values(call: Call, found: dict[str, Any]) -> Iterator[str]:
    arrays = {tensor["name"]: _array(found[tensor["name"]]) for tensor in call.golden["tensors"]}
    leniency = judge.Leniency(**call.about["leniency"] | {"profiles": frozenset(call.about["leniency"]["profiles"])})
    for tensor in call.golden["tensors"]:
        name, wanted = tensor["name"], call.data[f"expected {tensor['name']}"]
        if wanted.tobytes() == arrays[name].tobytes() and tensor["rule"] not in ("ties", "factors"):
            continue
        facts = {fact: call.data[f"{fact} {name}"] for fact in tensor.get("facts", ())}
        expected = judge.Expected(name, tensor["dtype"], wanted, tensor["rule"], tensor.get("params", {}), facts)
        if (finding := judge.judge(expected, arrays, leniency)).score > 1:
            worst = int(finding.scores.argmax())
            index, wrong = np.unravel_index(worst, wanted.shape), int((finding.scores > 1).sum())
            yield (
                f"{name}: {f'{wrong} of {wanted.size} elements are wrong' if wrong else 'the errors lean one way'}; "
                f"worst at index {list(map(int, index))}: expected {wanted[index]}, found {arrays[name][index]}, "
                f"allowed {finding.allowed(worst)}"
            )


def _side_effects(call: Call) -> Iterator[str]:
    judged = {tensor["name"] for tensor in call.golden["tensors"]}
    for name, spec in call.about["inputs"].items():
        if name not in judged and (list(call.inputs[name].shape), list(call.inputs[name].stride())) != (
            spec["shape"],
            spec["strides"],
        ):
            yield f"{name}: its shape or strides changed"
    for state in call.golden["inputs"]:
        name, base = state["position"], call.bases[state["position"]]
        if f"base({name})" in judged or not base.numel():
            continue
        after = base.cpu().reshape(-1).view(torch.uint8).numpy()
        changed = torch.from_numpy((after != call.data[f"base {name}"]).reshape(base.numel(), -1).any(1))
        for view in (
            call.inputs[at] for at, it in call.about["inputs"].items() if it["source"] == name and at in judged
        ):
            within = view.untyped_storage().nbytes() == changed.numel() * base.element_size()
            (changed.as_strided(view.shape, view.stride(), view.storage_offset()) if within else changed).fill_(False)
        if changed.any():
            yield f"{name}: {int(changed.sum())} elements of its buffer changed that the call must not write"


def _problems(call: Call, function: Callable[[Tensors], Any]) -> list[str]:
    raised, runs = call.golden["raised"], list(_graph_runs)
    try:
        leaves = call.run(function)
    except Exception as error:
        kinds = [kind.__name__ for kind in type(error).__mro__]
        if raised and (
            raised["type"] in kinds or "TorchRuntimeError" in kinds or (runs and raised["type"] in str(error))
        ):
            return []
        raise
    if raised:
        return [f"the call must raise {raised['type']} ({raised['message']}), but returned a value"]
    if runs and runs == _graph_runs:
        return ["nothing was compiled"]
    names = [leaf["name"] for leaf in call.golden["returned"]]
    leaves = dict(zip(names, leaves.values())) if len(names) == len(leaves) == 1 else leaves
    if names != list(leaves):
        return [f"expected {names}, found {list(leaves)}"]
    found = leaves | call.inputs | {f"base({name})": base for name, base in call.bases.items()}
    return list(_structure(call, leaves, found)) or [*_values(call, found), *_side_effects(call)]


def warm_up(file: str, device: torch.device, function: Callable[[Tensors], Any]) -> None:
    """An earlier call, made only for what it leaves compiled."""
    try:
        Call(file, device).run(function)
    except Exception as error:
        print(f"{file} raised {type(error).__name__}")


def check(case: str, file: str, device: torch.device, function: Callable[[Tensors], Any]) -> int:
    call = Call(file, device)
    print(f"torch {torch.__version__} on {device}; recorded with torch {call.golden['environment']['torch']} on a CPU")
    problems = _problems(call, function)
    print(*problems, f"{'FAIL' if problems else 'PASS'} {case}", sep="\n")
    return int(bool(problems))
