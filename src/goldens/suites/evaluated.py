"""Reading and writing ``evaluated/<suite>.jsonl``, which holds the cases of a suite as data.

``record`` writes this file after it has run a Python suite, so that other commands can list the cases without running
the code. A bundle holds every suite in this form. The first line is a ``Preamble``, and each later line is a case.
"""

import hashlib
import io
from collections.abc import Iterable, Mapping

import msgspec

from goldens import limits
from goldens.errors import Corrupt, GoldensError, check_format
from goldens.model.batch import BatchAxes
from goldens.model.case import NO_NPU_OPTIONS, Call, CaseData, make_case
from goldens.model.contract import Contract
from goldens.model.modules import ModuleCall
from goldens.model.npu import NpuOptions

EVALUATED_FORMAT = 1


class Preamble(msgspec.Struct, omit_defaults=True):
    """The first line of the file. It says what the cases were made from, so that a later edit can be noticed."""

    format: int
    source: str = ""  # the digest of the Python file and its helper modules
    sha256: str = ""  # the digest of the lines that follow
    reads: dict[str, str] = {}  # the digest of each other file that the suite used, by path
    revision: str = ""  # the `code` digest that manifests give for the suite's functions, if it differs from `source`


class _Line(msgspec.Struct, omit_defaults=True):
    """One case, as a line of the file. ``case`` is its full name, and ``call`` is the JSON of its ``Call``."""

    case: str
    call: msgspec.Raw
    tags: tuple[str, ...] = ()
    npu: NpuOptions = NO_NPU_OPTIONS
    module: ModuleCall | None = None
    batch: BatchAxes | None = None
    contract: Contract | None = None


def evaluated_file(suite: str) -> str:
    """Return the path of the evaluated file of ``suite``, relative to the store."""
    return f"evaluated/{suite}.jsonl"


def render(source: str, cases: Iterable[CaseData], reads: Mapping[str, str] | None = None, revision: str = "") -> bytes:
    """Return the content of an evaluated file that holds ``cases``. The other arguments go into its ``Preamble``."""
    lines = [
        _Line(case.name, msgspec.Raw(case.call_json), case.tags, case.npu, case.module, case.batch, case.contract)
        for case in cases
    ]
    body = msgspec.json.Encoder().encode_lines(lines)
    preamble = Preamble(EVALUATED_FORMAT, source, hashlib.sha256(body).hexdigest(), revision=revision)
    if reads:
        preamble.reads = dict(sorted(reads.items()))
    return msgspec.json.encode(preamble) + b"\n" + body


def parse(content: bytes, label: str) -> tuple[Preamble, list[CaseData]]:
    """Return the preamble and the cases in an evaluated file's ``content``.

    ``label`` names the file in messages. Raises ``Corrupt`` if the file is damaged, and ``GoldensError`` if its format
    is too new or a case is not valid.
    """
    first_line, _, body = content.replace(b"\r\n", b"\n").partition(b"\n")
    try:
        check_format(msgspec.json.decode(first_line, type=dict).get("format"), EVALUATED_FORMAT, label)
        preamble = msgspec.json.decode(first_line, type=Preamble)
        if hashlib.sha256(body).hexdigest() != preamble.sha256:
            raise ValueError("its lines do not match its digest")
        return preamble, [_parse_case(line, label) for line in io.BytesIO(body)]
    except (msgspec.DecodeError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Corrupt(f"{label} is damaged ({error}); run `goldens record` to write it again") from None


def _parse_case(text: bytes, label: str) -> CaseData:
    """Parse one line into a case. Checks the names of its stored inputs and the sizes of its tensors."""
    line = msgspec.json.decode(text, type=_Line)
    try:
        call = msgspec.json.decode(line.call, type=Call)
        case = make_case(line.case, call, line.tags, line.npu, line.module, line.batch, line.contract)
    except GoldensError as error:
        raise GoldensError(f"{label}: case {line.case}: {error}") from None
    if not all(digest.isalnum() for digest in case.stored_inputs):
        raise GoldensError(f"{label}: case {case.name} names an input outside the store")
    if case.input_bytes > 1024:
        for spec in case.call.tensors().values():
            limits.TENSOR_BYTES.check(spec.base_bytes, f"{label}: case {case.name}: a tensor's size in bytes")
    return case
