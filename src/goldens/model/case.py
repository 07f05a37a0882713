"""A case as plain data, and its hash."""

import base64
import hashlib
import json
import math
from typing import Any

import msgspec

from goldens.arrays.dtypes import ITEM_SIZES
from goldens.errors import GoldensError
from goldens.model.modules import ModuleCall
from goldens.model.npu import NpuOptions
from goldens.model.ops import is_composed, is_function, is_program, short_name
from goldens.model.placing import host_positions
from goldens.model.program import Program, check_program
from goldens.model.values import Json, TensorSpec, tensor_nodes

NO_NPU_OPTIONS = NpuOptions()


class GivenResult(msgspec.Struct, forbid_unknown_fields=True):
    """A result that was computed elsewhere, and the tolerance that it came with."""

    tensor: TensorSpec
    rtol: float
    atol: float
    outliers: float


class Call(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """The computation. Fields at their defaults are omitted, so that a new field changes no hash."""

    op: str
    args: list[Json]
    kwargs: dict[str, Json]
    reference: str
    raises: str | None = None
    grad: tuple[str, ...] = ()
    seed: int = 0
    programs: dict[str, Program] = {}  # those that `op` and `reference` name
    given: tuple[GivenResult, ...] = ()  # all that the call returns, if its reference is `given`

    def tensors(self) -> dict[str, TensorSpec]:
        on_host = host_positions(self.op)
        return {
            position: msgspec.convert(node | {"host": True} if position in on_host else node, TensorSpec)
            for position, node in tensor_nodes(self.args, self.kwargs)
        }


class CaseData(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """A named call, with what planning needs kept beside its compact JSON."""

    name: str
    hash: str
    op: str
    tags: tuple[str, ...]
    npu: NpuOptions
    call_json: bytes
    input_bytes: int
    largest_input: str
    stored_inputs: tuple[str, ...]
    uses_code: bool
    inner_ops: tuple[str, ...] = ()  # those that its program calls, or the earlier names of a copied function
    module: ModuleCall | None = None

    @property
    def suite(self) -> str:
        return self.name.partition("/")[0]

    @property
    def ops(self) -> tuple[str, ...]:
        """Each name by which a kernel or a policy rule can apply to it."""
        return self.op, *self.inner_ops

    @property
    def call(self) -> Call:
        return msgspec.json.decode(self.call_json, type=Call)


_canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False).encode
_WORTH_SHARING_BYTES = 1 << 20


def make_case(
    name: str,
    call: Call,
    tags: tuple[str, ...] = (),
    npu: NpuOptions = NO_NPU_OPTIONS,
    module: ModuleCall | None = None,
) -> CaseData:
    _check_programs(call)
    sizes = []
    for position, node in tensor_nodes(call.args, call.kwargs):
        sizes.append((math.prod(node["base"]) * ITEM_SIZES[node["dtype"]], position, node))
    largest = ""
    if sizes and (top := max(sizes, key=lambda entry: entry[0]))[0] >= _WORTH_SHARING_BYTES:
        largest = _canonical_json([top[2]["source"], top[2]["base"], top[2]["dtype"], top[1], call.seed])
    return CaseData(
        name=name,
        hash=case_hash(call),
        op=call.op,
        tags=tags,
        npu=npu,
        call_json=msgspec.json.encode(call),
        input_bytes=sum(entry[0] for entry in sizes),
        largest_input=largest,
        stored_inputs=stored_inputs(call),
        uses_code=is_function(call.op) or is_function(call.reference),
        inner_ops=call.programs[call.op].ops() if is_program(call.op) else (),
        module=module,
    )


def _check_programs(call: Call) -> None:
    for program in call.programs.values():
        check_program(program, call.args, call.kwargs)
    named = set(filter(is_program, (call.op, call.reference)))
    if named != call.programs.keys() or any(name != program.name() for name, program in call.programs.items()):
        raise GoldensError("it names a program that it does not hold; write the calls under `program`, with no op")


def stored_inputs(call: Call) -> tuple[str, ...]:
    sources = [node["source"] for _, node in tensor_nodes(call.args, call.kwargs)]
    sources += [result.tensor.source for result in call.given]
    return tuple(sorted({source["stored"] for source in sources if "stored" in source}))


def case_hash(call: Call) -> str:
    # Operators take a tuple and a list alike. Indexing and users' functions may not.
    keep_tuples = is_composed(call.op) or short_name(call.op) in ("__getitem__", "__setitem__")
    fields: dict[str, Any] = msgspec.to_builtins(call)
    fields["args"] = _hashed(call.args, keep_tuples)
    fields["kwargs"] = {key: _hashed(value, keep_tuples) for key, value in call.kwargs.items()}
    for result in fields.get("given", ()):
        result["tensor"]["source"] = _hashed_source(result["tensor"]["source"])
    return hashlib.sha256(_canonical_json(fields).encode()).hexdigest()


def _hashed(value: Json, keep_tuples: bool) -> Json:
    if isinstance(value, list):
        return [_hashed(item, keep_tuples) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, body),) = value.items()
    if kind == "tensor":
        fields = {key: field for key, field in body.items() if key != "names"}
        return {kind: fields | {"source": _hashed_source(body["source"])}}
    if kind == "dimension":
        return body["index"]
    if kind == "tuple":
        items = _hashed(body, keep_tuples)
        return {kind: items} if keep_tuples else items
    if kind == "dict":
        return {kind: {key: _hashed(item, keep_tuples) for key, item in body.items()}}
    return value


def _hashed_source(source: dict[str, Json]) -> dict[str, Json]:
    """Literal content hashes alike whether it is inline or stored."""
    if "data" in source:
        return {"content": hashlib.sha256(base64.b64decode(source["data"])).hexdigest()}
    return {"content": source["stored"]} if "stored" in source else source
