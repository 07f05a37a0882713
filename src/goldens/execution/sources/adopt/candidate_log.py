"""The log of the calls that one test would have sent to the NPU, and the choice of which become cases.

The watcher fills one ``CandidateLog`` for each test that ``goldens adopt`` runs. ``checking.py`` then reads it.

- A *candidate* is one such call, with its arguments serialized.
- An *auxiliary* call (``is_auxiliary``) only prepares an input or fetches a result: a transfer, cast, view or factory.
  It becomes a case only if the test does nothing else.
- A tensor's *producer* is the last candidate that created or wrote its storage.
- A *custom op* is an op of torch_npu that the CPU cannot run.
- A *position* names a tensor among a call's arguments, such as ``args[0]`` or ``out``.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from goldens import limits
from goldens.arrays.content import Array
from goldens.errors import Unrecordable
from goldens.execution.base import internals
from goldens.execution.sources.adopt.inputs import InputSerializer, check_stored_size
from goldens.execution.sources.adopt.placement import memory_of
from goldens.execution.sources.adopt.source import frames_of_test
from goldens.execution.sources.common.case_writer import left_out
from goldens.execution.sources.common.trees import leaves
from goldens.model.collection import LeftOut, Weakness
from goldens.model.ops import short_name
from goldens.model.values import CaseDict, is_out_argument

COMPILED, CUSTOM = "compiled", "custom"  # the tags for a function under torch.compile, and for a custom op
_MAX_DEPENDENT_CALLS = 16  # calls of one op from one line that take earlier results, as in a loop over rows
_SCALING_OPS = ("mul", "div", "truediv", "add", "sub", "rsub", "neg")
_CHIPS_BEFORE_A2 = ("Ascend910A", "Ascend910P", "Ascend310")  # prefixes of the chips older than the Atlas A2
_LOSS_OPS = ("sum", "mean")

CallSite = tuple[str, int, str]  # where a test makes a call: the file, the line number and the op


@dataclass
class NpuSettings:
    """The NPU settings that the test file has made. None means that the file has not set one.

    As with the real torch_npu, a setting also applies to the later tests of the file. Only ``soc`` is reset for each
    test. HF32 is Ascend's reduced-precision mode for float32 matrix products and convolutions.
    """

    jit_compile: bool | None = None
    matmul_hf32: bool | None = None
    conv_hf32: bool | None = None
    allows_internal_formats: bool | None = None
    soc: tuple[str, ...] = ()  # the chips that the test's SupportedDevices decorator names

    @property
    def has_internal_formats(self) -> bool:
        """Whether a tensor can have one of the NPU's internal memory formats, such as FRACTAL_NZ.

        Unless the file sets this, it is true only if all the test's chips are older than the A2. A test that names no
        chip is taken to run on an A2.
        """
        if self.allows_internal_formats is not None:
            return self.allows_internal_formats
        return bool(self.soc) and all(chip.startswith(_CHIPS_BEFORE_A2) for chip in self.soc)

    def serialized(self, ops: str) -> CaseDict:
        """Return the ``npu`` table of a case with these settings. ``ops`` holds the names of the case's ops.

        A case has only one HF32 setting. It takes the one for convolutions if any op name contains "conv", and
        otherwise the one for matrix products.
        """
        hf32 = self.conv_hf32 if "conv" in ops else self.matmul_hf32
        options = {"jit_compile": self.jit_compile, "hf32": hf32, "soc": list(self.soc) or None}
        return {key: value for key, value in options.items() if value is not None}


@dataclass(eq=False)
class Candidate:
    """A call that may become a case."""

    op: str  # the op's name, for messages
    fields: CaseDict  # the case's keys, as in a TOML suite
    stored: dict[str, Array]  # the tensors that are too large to go inline, by digest
    tag: str = ""  # COMPILED, CUSTOM, or empty for a plain torch call
    sites: set[CallSite] = field(
        default_factory=set
    )  # where the test made the call, or each call of a compiled function
    is_auxiliary: bool = False  # it is an auxiliary call
    is_inspected: bool = False  # the test has fetched or compared its result
    uses_earlier_result: bool = False  # it takes another candidate's result
    grad_positions: list[str] = field(default_factory=list)  # the positions of the inputs that require a gradient
    is_differentiated: bool = False  # a backward pass has gone through it
    weaknesses: list[Weakness] = field(default_factory=list)  # reasons why the case could miss a bug

    def watch_gradients(self, result: Any) -> None:
        """Add hooks to the tensors in ``result``, which set ``is_differentiated`` when a backward pass reaches them."""
        for tensor in leaves(result, torch.Tensor):
            if self.grad_positions and tensor.requires_grad:
                tensor.register_hook(lambda gradient: setattr(self, "is_differentiated", True))


def current_call_site(op: str) -> CallSite:
    """Return the site of the current call of ``op``: the innermost line of the test's own code on the stack."""
    frame = next(frames_of_test(), None)
    return (frame.f_code.co_filename, frame.f_lineno, op) if frame else ("", 0, op)


class CandidateLog:
    """The candidates of one test in the order of its calls, and the reasons why other calls were left out."""

    def __init__(self, switches: NpuSettings) -> None:
        self.switches = switches
        self.candidates: list[Candidate] = []
        self.left_out: list[LeftOut] = []
        self.has_computation = False  # the test has made a call that is not auxiliary, even if that gave no candidate
        # Whether the test has drawn random numbers on the NPU, called a custom op, and run a backward pass.
        self.has_drawn = self.has_custom_op = self.has_run_autograd = False
        self.has_plugin_op = False  # one of its custom ops is a plugin's (see ``plugin_ops.py``)
        self.has_stopped_early = False  # it raised, so it may not have reached the op that it is about
        self.expected_exceptions: tuple[
            type[BaseException], ...
        ] = ()  # the exceptions that the current assertRaises expects
        self._producers: dict[int, Candidate] = {}  # by the number of the storage
        self._dependent_calls: Counter[CallSite] = Counter()  # the number of kept calls that take an earlier result
        # The size of each stored tensor by digest, separately for candidates with a tag (True) and without one.
        self._stored_sizes: dict[bool, dict[str, int]] = {True: {}, False: {}}

    def leave_out(self, op: str, error: Exception) -> None:
        """Record that a call of ``op`` gives no case, with ``error`` as the reason."""
        self.left_out.append(left_out(op, op, error))

    def new_candidate(self, op: str, fields: CaseDict, serializer: InputSerializer, tag: str = "") -> Candidate:
        """Return a new candidate with the current NPU settings. It is not in the log until it is passed to ``keep``.

        ``fields`` holds the op or program and the arguments. ``serializer`` is the one that serialized the arguments.
        """
        tensors = serializer.tensors.items()
        grad_positions = [position for position, tensor in tensors if tensor.requires_grad and torch.is_grad_enabled()]
        npu = self.switches.serialized(" ".join(statement["op"] for statement in fields.get("program", [fields])))
        return Candidate(op, {"npu": npu, **fields}, serializer.stored, tag, grad_positions=grad_positions)

    def check_call_limits(self, site: CallSite | None = None) -> None:
        """Raise ``Unrecordable`` if the test has reached its limit of candidates.

        If ``site`` is given, also raise if that site has reached its limit of calls that take earlier results.
        """
        if len(self.candidates) >= (limit := limits.ADOPTED_CALLS).value:
            raise Unrecordable("past the limit", f"the test makes more calls than {limit.variable}, {limit.value:,}")
        if site and self._dependent_calls[site] >= _MAX_DEPENDENT_CALLS:
            raise Unrecordable("past the limit", f"one line makes over {_MAX_DEPENDENT_CALLS} calls on earlier results")

    def keep(self, candidate: Candidate) -> None:
        """Add ``candidate`` to the log. Raises ``Unrecordable`` if the test's stored tensors would pass their limit."""
        # Candidates with a tag are counted separately. A test often runs a compiled function eagerly too. Those eager
        # calls are dropped later, so they must not use up the limit that the compiled function's program needs.
        sizes = self._stored_sizes[bool(candidate.tag)]
        new_sizes = {digest: values.nbytes for digest, values in candidate.stored.items() if digest not in sizes}
        check_stored_size(sum(sizes.values()) + sum(new_sizes.values()) if new_sizes else 0)
        sizes |= new_sizes
        self._dependent_calls.update(candidate.sites if candidate.uses_earlier_result else ())
        self.candidates.append(candidate)

    def note_inputs(self, candidate: Candidate | None, serializer: InputSerializer) -> None:
        """Update the producers of a new call's inputs, which ``serializer`` has just serialized.

        A producer becomes auxiliary if it only prepared the input: it assigned to elements, or it scaled or shifted
        random values, as in ``randn(...) * 2000``. This does not apply if the test has inspected the producer's result,
        or if the producer has a tag or needs gradients. Any other producer that is not auxiliary sets
        ``uses_earlier_result`` on ``candidate``, the new call, if that is given. ``out`` arguments are ignored.
        """
        for position, tensor in serializer.tensors.items():
            producer = self._producers.get(memory_of(tensor).number)
            if not producer or producer.is_auxiliary or is_out_argument(position):
                continue
            op = short_name(producer.op)
            only_prepared_input = op == "__setitem__" or (
                op.strip("_") in _SCALING_OPS and position in serializer.matches
            )
            if only_prepared_input and not (producer.is_inspected or producer.tag or producer.grad_positions):
                producer.is_auxiliary = True
            elif candidate:
                candidate.uses_earlier_result = True

    def note_custom_op_inputs(self, tensors: list[torch.Tensor]) -> None:
        """Mark the producers of a custom op's input ``tensors`` as auxiliary.

        A producer is not marked if it has a tag, or if the test has inspected its result.
        """
        for producer in filter(None, (self._producers.get(memory_of(tensor).number) for tensor in tensors)):
            producer.is_auxiliary |= not (producer.is_inspected or producer.tag)

    def note_plugin_op(self) -> None:
        """Record that the test calls a plugin's op. Its plain calls only serve that op, so none of them is kept."""
        if not self.has_plugin_op:
            self.has_computation = self.has_custom_op = self.has_plugin_op = True
            self.candidates = [candidate for candidate in self.candidates if candidate.tag]
            self.left_out = [item for item in self.left_out if item.kind != "past the limit"]

    def note_outputs(self, candidate: Candidate, memories: set[int]) -> None:
        """Record ``candidate`` as the producer of the storages whose numbers are in ``memories``."""
        self._producers |= dict.fromkeys(memories, candidate)

    def drop_producer_of(self, tensor: torch.Tensor) -> None:
        """Remove the candidate that produced ``tensor``. Use this for a copy that a stub made, and not the test."""
        with internals.function_modes_disabled():
            producer = self._producers.get(memory_of(tensor).number)
        self.candidates = [candidate for candidate in self.candidates if candidate is not producer]

    def note_inspected(self, value: Any) -> None:
        """Record that the test has fetched or compared the tensors in ``value``, which may be nested."""
        for tensor in leaves(value, torch.Tensor):
            if producer := self._producers.get(memory_of(tensor).number):
                producer.is_inspected = True

    def is_incidental(self, candidate: Candidate) -> bool:
        """Return whether ``candidate`` may be only a torch call around the op that the test is about."""
        return not candidate.tag and (self.has_custom_op or self.has_stopped_early)

    def select_candidates(self) -> Iterator[Candidate]:
        """Yield the candidates that should become cases.

        Compiled functions come first, so that the caller can skip the eager calls from the same sites. These are not
        yielded:

        - a ``sum`` or ``mean`` of an earlier result that a backward pass went through, since it only computes a loss;
        - in a test with a custom op, a plain call that has stored inputs;
        - an auxiliary call, unless the test does nothing else.
        """
        for candidate in sorted(self.candidates, key=lambda entry: entry.tag != COMPILED):
            computes_loss = (
                candidate.uses_earlier_result and candidate.is_differentiated and short_name(candidate.op) in _LOSS_OPS
            )
            # In a test of a custom op, calls on stored values are taken to compute the test's own expected result,
            # even if no assertion shows that.
            is_reference = self.has_custom_op and candidate.stored and not candidate.tag
            if not computes_loss and not is_reference and not (candidate.is_auxiliary and self.has_computation):
                yield candidate
