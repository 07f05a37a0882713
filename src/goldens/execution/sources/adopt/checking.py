"""The last step of ``goldens adopt`` for one test: checking its candidates, and writing them as cases.

A *candidate* is a call that the test would have sent to the NPU. Each is run on the CPU to check that ``record`` will
accept it. A *weakness* is a reason why a case could miss a bug, such as an input of all zeros. Weaknesses are reported,
and the case is kept. ``running.py`` calls this module after each test.
"""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from goldens.arrays.content import Array, raw_bytes, strided
from goldens.compare.call import owner_of
from goldens.compare.rules.formats import as_double
from goldens.errors import GoldensError, Unrecordable
from goldens.execution.record import recorder
from goldens.execution.sources.adopt.candidate_log import COMPILED, CUSTOM, CallSite, Candidate, CandidateLog
from goldens.execution.sources.common.case_writer import CaseWriter, left_out
from goldens.execution.sources.common.trees import leaves
from goldens.model.case import Call, CaseData
from goldens.model.collection import CaseRole, Weakness
from goldens.model.inputs import Input, InputCache
from goldens.model.ops import short_name
from goldens.model.values import CaseDict, is_out_argument
from goldens.suites.calls import parse_case

# These ops work only after the process has initialized the NNPACK library.
_NNPACK_PREFIXES = ("torch._nnpack", "torch.ops.aten._nnpack")
# These ops do not use the values of their first argument.
_OVERWRITING_OPS = ("fill_", "fill", "zero_", "copy_", "__setitem__", "zeros_like", "ones_like", "full_like")


class CandidateChecker:
    """Checks candidates, and writes them to ``case_writer`` as cases of ``suite``.

    ``still_alive`` is called before each check, so that the parent process does not take a long series of checks for a
    hang.
    """

    def __init__(self, suite: str, case_writer: CaseWriter, still_alive: Callable[[], None]) -> None:
        self._suite, self._case_writer, self._still_alive = suite, case_writer, still_alive
        self._inputs = InputCache()
        self._weaknesses_by_hash: dict[str, list[Weakness]] = {}  # for each case that passed its check, by hash

    def write_cases(self, candidate_log: CandidateLog, name_prefix: str, tags: list[str]) -> int:
        """Write the cases of one test and their weaknesses, and return the number of cases.

        The cases are named ``<name_prefix>.000``, ``<name_prefix>.001`` and so on, and get ``tags``. A candidate that
        fails its check is reported as left out. A repeated call is written once. An eager call is skipped if the case
        of a compiled function has the same op from the same source line.
        """
        written: set[object] = set()
        compiled_sites: set[CallSite] = set()
        for candidate in candidate_log.select_candidates():
            if not candidate.tag and candidate.sites & compiled_sites:
                continue
            self._still_alive()
            try:
                case, fields = self._case_of(candidate, f"{name_prefix}.{len(written):03}", tags)
            except Exception as error:
                self._case_writer.add(left_out(candidate.op, candidate.op, error))
                continue
            compiled_sites |= candidate.sites if candidate.tag == COMPILED else set()
            if (case.hash, case.npu) not in written:
                written.add((case.hash, case.npu))
                self._case_writer.add_case(case, fields, candidate.stored)
                custom_op = candidate.op if candidate.tag == CUSTOM else ""
                self._case_writer.add(CaseRole(custom_op, candidate_log.is_incidental(candidate)))
                for weakness in (*candidate.weaknesses, *self._weaknesses_by_hash[case.hash]):
                    self._case_writer.add(weakness)
        return len(written)

    def _case_of(self, candidate: Candidate, name: str, tags: list[str]) -> tuple[CaseData, CaseDict]:
        """Check ``candidate``, and return its case and the fields to write for it. Raises if it cannot be recorded.

        Gradients are included if the test ran a backward pass through the call. If only they cannot be recorded, that
        is reported and the case has none.
        """
        call_fields = _with_one_format(candidate.fields)
        fields = {"name": name, **{key: call_fields[key] for key in call_fields if key != "npu"}}
        fields |= {"tags": list(filter(None, [candidate.tag, *tags])), "npu": call_fields["npu"]}
        if candidate.is_differentiated and (
            grad := [position for position in candidate.grad_positions if not is_out_argument(position)]
        ):
            try:
                return self._check_case({**fields, "grad": grad}, candidate.stored)
            except GoldensError as error:
                reason = f"its gradients cannot be recorded: {error}"
                self._case_writer.add(left_out(candidate.op, candidate.op, Unrecordable("gradients", reason)))
        return self._check_case(fields, candidate.stored)

    def _check_case(self, fields: CaseDict, stored: Mapping[str, Array]) -> tuple[CaseData, CaseDict]:
        """Return the case that ``fields`` describe, and the fields that are not empty. Raises if it cannot be recorded.

        ``stored`` holds its stored inputs by digest. Each distinct call is run once, and its weaknesses are remembered.
        """
        fields = {key: value for key, value in fields.items() if value}  # the suite's file omits empty fields too
        if fields.get("op", "").startswith(_NNPACK_PREFIXES):
            raise Unrecordable("needs a CPU library", "it runs only once the process has set that library up")
        case = parse_case(self._suite, fields["name"], fields)
        if case.hash not in self._weaknesses_by_hash:
            call = case.call
            inputs = self._inputs.build(call, call.tensors(), lambda digest: raw_bytes(stored[digest]))
            recorder.check_case(call, inputs)
            self._weaknesses_by_hash[case.hash] = list(_find_weaknesses(call, inputs))
        return case, fields


def _with_one_format(fields: CaseDict) -> CaseDict:
    """Return ``fields``, with the format moved to the case's ``npu`` table if all its NPU tensors have the same one.

    The tensors' tables are changed in place.
    """
    tables = [table for table in _tensor_tables([fields["args"], fields["kwargs"]]) if not table.get("host")]
    if len(formats := {table.get("format") for table in tables}) != 1 or None in formats:
        return fields
    for table in tables:
        del table["format"]
    return {**fields, "npu": {"format": formats.pop(), **fields["npu"]}}


def _tensor_tables(value: object) -> Iterator[CaseDict]:
    """Yield each table that describes a tensor in ``value``, which holds serialized arguments."""
    for table in leaves(value, dict):
        if "shape" in table and isinstance(table.get("dtype"), str):
            yield table
        else:
            yield from _tensor_tables(list(table.values()))


def _find_weaknesses(call: Call, inputs: Mapping[str, Input]) -> Iterator[Weakness]:
    """Yield the weaknesses of a call with these ``inputs``: an input of all zeros, or a stable sort with no tie."""
    op = short_name(call.op)
    for number, (position, spec) in enumerate(call.tensors().items()):
        values = strided(inputs[owner_of(position, spec)].values, spec.shape, spec.strides, spec.offset)
        # Zeros are normal for a bias or a buffer. They are a weakness only in the first operand or in a random input.
        is_operand = number == 0 and op not in _OVERWRITING_OPS
        is_random = "generator" in spec.source and "constant" not in spec.source
        is_read = not is_out_argument(position) and not call.raises
        if (is_operand or is_random) and is_read and values.size > 1 and not values.any():
            yield Weakness("an input is all zeros", f"{position} of {call.op}")
        if number == 0 and op in ("sort", "argsort") and call.kwargs.get("stable") is True and not call.raises:
            axis = call.kwargs.get("dim", -1)
            if type(axis) is int and not _has_tie(values, axis):
                yield Weakness("a stable sort has no tie", call.op)


def _has_tie(values: Array, axis: int) -> bool:
    """Return whether two elements of ``values`` along ``axis`` are equal."""
    keys = np.atleast_1d(values if values.dtype.kind in "iu" else as_double(values))
    ordered = np.moveaxis(np.sort(keys, axis), axis, -1)
    return bool((ordered[..., 1:] == ordered[..., :-1]).any())
