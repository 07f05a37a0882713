"""A case as plain data, and its hash.

A call is an op with its arguments, in the JSON form of values.py. A case is a call with a name. The case hash covers
only the call, and identifies the case's golden in a store. Released hashes must never change. docs/formats.md defines
the hash.
"""

import base64
import hashlib
import json
import math
from typing import Any

import msgspec

from goldens.arrays.dtypes import ITEM_SIZES
from goldens.errors import GoldensError
from goldens.model.batch import BatchAxes
from goldens.model.contract import Contract
from goldens.model.modules import ModuleCall
from goldens.model.npu import NpuOptions
from goldens.model.ops import is_function, is_function_or_program, is_program, short_name
from goldens.model.placing import host_positions
from goldens.model.program import UNKNOWN_VALUE, Program, check_program
from goldens.model.values import Json, TensorSpec, tensor_nodes

NO_NPU_OPTIONS = NpuOptions()
GRAD_LAYOUTS = ("permuted", "padded", "expanded")  # inputs.gradient_in_layout defines them


class GivenResult(msgspec.Struct, forbid_unknown_fields=True):
    """An expected result that the case supplies, because it was computed elsewhere, with its tolerance."""

    tensor: TensorSpec
    rtol: float
    atol: float
    outliers: float  # the fraction of the elements that may exceed the tolerance


class Call(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """The computation of a case: an op, its arguments, and how its recorded output is computed.

    The field names are stored and hashed. Fields at their defaults are omitted, so that adding a field changes no hash.
    """

    op: str  # an operator, a user's function ("suite:function"), or a program's name
    args: list[Json]
    kwargs: dict[str, Json]
    reference: str  # "float64", "float32", "native", "given", or the name of a function or a program
    raises: str | None = None  # the class of the exception, if the call must raise
    grad: tuple[str, ...] = ()  # the positions of the inputs whose gradients are checked
    seed: int = 0  # for the generated inputs
    programs: dict[str, Program] = {}  # the programs that `op`, `reference` and `compare` name
    given: tuple[GivenResult, ...] = ()  # every result of the call, if its reference is "given"
    compare: str | None = None  # the function or program that puts the result into the form in which it is judged
    grad_layout: str | None = None  # one of GRAD_LAYOUTS, for the incoming gradients; None for contiguous

    def uses_code(self) -> bool:
        """Return whether the op, the reference or ``compare`` is a user's function."""
        return any(map(is_function, (self.op, self.reference, self.compare or "")))

    def tensors(self) -> dict[str, TensorSpec]:
        """Return a description of each tensor argument, by its position, such as "args[0]" or "out".

        An argument that PyTorch always reads on the host is marked ``host``, even if the case does not say so.
        """
        on_host = host_positions(self.op)
        return {
            position: msgspec.convert(node | {"host": True} if position in on_host else node, TensorSpec)
            for position, node in tensor_nodes(self.args, self.kwargs)
        }


class CaseData(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """A named call. Build one with ``make_case``.

    The call is kept as compact JSON. The other fields hold what is needed to select and schedule cases without decoding
    it.
    """

    name: str  # "suite/case"
    hash: str
    op: str
    tags: tuple[str, ...]
    npu: NpuOptions
    call_json: bytes
    input_bytes: int  # the total size of the buffers of its tensor arguments
    # A key that is equal for cases with the same largest input, so that one worker can build it once for them all. It
    # is empty if that input is small.
    largest_input: str
    stored_inputs: tuple[str, ...]  # the digests of the tensors that it reads from the store
    uses_code: bool  # its op, its reference or its `compare` is a user's function
    inner_ops: tuple[str, ...] = ()  # the ops that its program calls, or the earlier names of a copied function
    module: ModuleCall | None = None  # where in a model it was captured, if it is a module's call
    batch: BatchAxes | None = None  # the arguments and results whose axis 0 is a batch
    contract: Contract | None = None  # which calls of its op are valid

    @property
    def suite(self) -> str:
        """The name of the case's suite."""
        return self.name.partition("/")[0]

    @property
    def ops(self) -> tuple[str, ...]:
        """Every op name through which a user's kernel or a policy rule can apply to this case. Its own op is first."""
        return self.op, *self.inner_ops

    @property
    def has_compare_function(self) -> bool:
        """Whether its ``compare`` is a function of its suite. Every replay of the case then runs the suite's code."""
        return self.uses_code and is_function(self.call.compare or "")

    @property
    def call(self) -> Call:
        """The call, decoded from ``call_json`` on each access."""
        return msgspec.json.decode(self.call_json, type=Call)


_canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False).encode
_MIN_SHARED_INPUT_BYTES = 1 << 20


def make_case(
    name: str,
    call: Call,
    tags: tuple[str, ...] = (),
    npu: NpuOptions = NO_NPU_OPTIONS,
    module: ModuleCall | None = None,
    batch: BatchAxes | None = None,
    contract: Contract | None = None,
) -> CaseData:
    """Return the case called ``name`` that makes ``call``. Raise ``GoldensError`` if its programs are not valid."""
    _check_programs(call)
    sizes = []
    for position, node in tensor_nodes(call.args, call.kwargs):
        sizes.append((math.prod(node["base"]) * ITEM_SIZES[node["dtype"]], position, node))
    largest = ""
    if sizes:
        size, position, node = max(sizes, key=lambda entry: entry[0])
        if size >= _MIN_SHARED_INPUT_BYTES:
            largest = _canonical_json([node["source"], node["base"], node["dtype"], position, call.seed])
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
        uses_code=call.uses_code(),
        inner_ops=call.programs[call.op].ops() if is_program(call.op) else (),
        module=module,
        batch=batch,
        contract=contract,
    )


def _check_programs(call: Call) -> None:
    """Raise ``GoldensError`` unless ``call`` holds exactly the programs that it names, and each is valid."""
    for name, program in call.programs.items():
        if name != call.compare or name in (call.op, call.reference):
            check_program(program, call.args, call.kwargs)
        if name == call.compare:
            try:
                check_program(program, [UNKNOWN_VALUE, *call.args], call.kwargs)
            except GoldensError as error:
                raise GoldensError(f"compare, whose arg 0 is the result and arg 1 the case's first: {error}") from None
    named = set(filter(is_program, (call.op, call.reference, call.compare or "")))
    if named != call.programs.keys() or any(name != program.name() for name, program in call.programs.items()):
        raise GoldensError("it names a program that it does not hold; write the calls under `program`, with no op")


def stored_inputs(call: Call) -> tuple[str, ...]:
    """Return the sorted digests of the tensors that ``call`` reads from the store, including supplied results."""
    sources = [node["source"] for _, node in tensor_nodes(call.args, call.kwargs)]
    sources += [result.tensor.source for result in call.given]
    return tuple(sorted({source["stored"] for source in sources if "stored" in source}))


def case_hash(call: Call) -> str:
    """Return the case hash: the SHA-256, in hex, of ``call`` as canonical JSON.

    Details that cannot change the result are removed first. See ``_hashable_value``.
    """
    # Operators treat a tuple and a list in the same way. Indexing and users' functions may not.
    keep_tuples = is_function_or_program(call.op) or short_name(call.op) in ("__getitem__", "__setitem__")
    fields: dict[str, Any] = msgspec.to_builtins(call)
    fields["args"] = _hashable_value(call.args, keep_tuples)
    fields["kwargs"] = {key: _hashable_value(value, keep_tuples) for key, value in call.kwargs.items()}
    for result in fields.get("given", ()):
        result["tensor"]["source"] = _hashable_source(result["tensor"]["source"])
    return hashlib.sha256(_canonical_json(fields).encode()).hexdigest()


def _hashable_value(value: Json, keep_tuples: bool) -> Json:
    """Return the argument ``value`` in the form in which it is hashed.

    Dimension names are dropped, and a named dimension becomes its index. Literal data becomes its digest. A tuple
    becomes a list, unless ``keep_tuples`` is set.
    """
    if isinstance(value, list):
        return [_hashable_value(item, keep_tuples) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, body),) = value.items()
    if kind == "tensor":
        fields = {key: field for key, field in body.items() if key != "names"}
        return {kind: fields | {"source": _hashable_source(body["source"])}}
    if kind == "dimension":
        return body["index"]
    if kind == "tuple":
        items = _hashable_value(body, keep_tuples)
        return {kind: items} if keep_tuples else items
    if kind == "dict":
        return {kind: {key: _hashable_value(item, keep_tuples) for key, item in body.items()}}
    return value


def _hashable_source(source: dict[str, Json]) -> dict[str, Json]:
    """Replace literal data in a tensor's ``source`` by its SHA-256, so that inline and stored data hash equally."""
    if "data" in source:
        return {"content": hashlib.sha256(base64.b64decode(source["data"])).hexdigest()}
    return {"content": source["stored"]} if "stored" in source else source
