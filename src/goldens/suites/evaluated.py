"""Cases kept as data: a Python suite after `record` has evaluated it, and every suite in a bundle."""

import hashlib
import io
from collections.abc import Iterable, Mapping

import msgspec

from goldens import limits
from goldens.errors import Corrupt, GoldensError, check_format
from goldens.model.case import NO_NPU_OPTIONS, Call, CaseData, make_case
from goldens.model.modules import ModuleCall
from goldens.model.npu import NpuOptions

EVALUATED_FORMAT = 1


class Preamble(msgspec.Struct, omit_defaults=True):
    format: int
    source: str = ""  # the digest of the Python file
    sha256: str = ""  # of the lines that follow
    reads: dict[str, str] = {}  # a digest of each other file that the suite used, by path
    revision: str = ""  # what its functions' goldens are listed with, where that is not `source`


class _Line(msgspec.Struct, omit_defaults=True):
    case: str
    call: msgspec.Raw
    tags: tuple[str, ...] = ()
    npu: NpuOptions = NO_NPU_OPTIONS
    module: ModuleCall | None = None


def evaluated_file(suite: str) -> str:
    return f"evaluated/{suite}.jsonl"


def render(source: str, cases: Iterable[CaseData], reads: Mapping[str, str] | None = None, revision: str = "") -> bytes:
    lines = [_Line(case.name, msgspec.Raw(case.call_json), case.tags, case.npu, case.module) for case in cases]
    body = msgspec.json.Encoder().encode_lines(lines)
    preamble = Preamble(EVALUATED_FORMAT, source, hashlib.sha256(body).hexdigest(), revision=revision)
    if reads:
        preamble.reads = dict(sorted(reads.items()))
    return msgspec.json.encode(preamble) + b"\n" + body


def parse(content: bytes, label: str) -> tuple[Preamble, list[CaseData]]:
    """Return the first line and the cases."""
    first, _, body = content.replace(b"\r\n", b"\n").partition(b"\n")
    try:
        check_format(msgspec.json.decode(first, type=dict).get("format"), EVALUATED_FORMAT, label)
        header = msgspec.json.decode(first, type=Preamble)
        if hashlib.sha256(body).hexdigest() != header.sha256:
            raise ValueError("its lines do not match its digest")
        return header, [_case(line, label) for line in io.BytesIO(body)]
    except (msgspec.DecodeError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Corrupt(f"{label} is damaged ({error}); run `goldens record` to write it again") from None


def _case(text: bytes, label: str) -> CaseData:
    line = msgspec.json.decode(text, type=_Line)
    try:
        case = make_case(line.case, msgspec.json.decode(line.call, type=Call), line.tags, line.npu, line.module)
    except GoldensError as error:
        raise GoldensError(f"{label}: case {line.case}: {error}") from None
    if not all(digest.isalnum() for digest in case.stored_inputs):
        raise GoldensError(f"{label}: case {case.name} names an input outside the store")
    if case.input_bytes > 1024:
        for spec in case.call.tensors().values():
            limits.TENSOR_BYTES.check(spec.base_bytes, f"{label}: case {case.name}: a tensor's size in bytes")
    return case
