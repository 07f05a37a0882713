"""The metadata of a golden: everything that it says about a call, apart from the arrays.

A golden is the recorded, expected result of one call. ``GoldenMeta`` is stored as JSON in its HDF5 file, so every field
name in this module is a stored key. docs/formats.md describes them.

The reference is the code that ran on the CPU at recording: the case's op, or a function or program that the case names
in its place. A rule is one way to judge a tensor's values, such as "exact". A position is the name of an input tensor,
such as "args[0]". A base is the contiguous buffer that an input is a view of. Inputs may share a base, which is then
named by the position of one of them.
"""

import hashlib
from typing import Any

import msgspec

from goldens.model.case import Call
from goldens.model.values import Json

GOLDEN_FORMAT = 1
OWN_RESULT_FAILS = "the recording CPU's own result fails this golden"  # the start of a note in `GoldenMeta.notes`


class Returned(msgspec.Struct, frozen=True, omit_defaults=True):
    """One value that the call returned, or one gradient. Nested results are flattened into these."""

    name: str  # such as "output", "output[1]", "grad(args[0])", or "compared[1]" for an output of `compare`
    kind: str  # "tensor", "number", or the repr of a string, a dtype or None
    alias: str | None = None  # the position that names the input's base, if the value shares memory with an input
    # The position of the input, if the value is that same view. It is then judged as that input, and has no recorded
    # values of its own.
    same_as: str | None = None


class RawResults(msgspec.Struct, frozen=True):
    """What the reference returned in a case that has ``compare``, before ``compare`` was applied. It has no values."""

    form: Json  # the containers around the values; execution/calling/nests.py describes it
    returned: list[Returned]
    dtypes: dict[str, str]  # of each tensor, by name
    shapes: dict[str, tuple[int, ...]]


class InputState(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a golden knows about the base of one input."""

    position: str
    digest: str  # of the base's bytes before the call
    written: bool = False  # the reference writes this base


class Sensitivity(msgspec.Struct, frozen=True, omit_defaults=True):
    """Which wrong results the rule of one tensor catches. compare/sensitivity.py measures this at recording."""

    # The smallest relative error that was found to fail if every element has it. 0 means any difference. None means
    # that no such error was found, as for a result that is all zeros.
    catches: float | None
    misses: tuple[str, ...] = ()  # the kinds of wrong result that passed, such as "zeros"
    is_blind: bool = False  # the golden is uninformative: it cannot tell the result from garbage


class Expectation(msgspec.Struct, omit_defaults=True):
    """The description of one recorded tensor, and the rule that judges a kernel's version of it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    digest: str  # of the bytes of the recorded values
    rule: str
    version: int  # of the rule
    params: dict[str, Any] = {}  # the rule's parameters, by the keys that its class in compare/rules/ declares
    facts: dict[str, str] = {}  # the key and the dtype of each array that is stored for the rule
    score: float = 0.0  # the fraction of the error budget that the recorded values themselves use; above 1 fails
    sight: Sensitivity | None = None  # None in a golden from release 1.0, which did not measure it


class MemoryFault(msgspec.Struct, frozen=True):
    """Something that is wrong with a tensor's use of memory, whatever its values are."""

    tensor: str  # the name of an output, or the position of an input
    # "self_overlap", "shared", "reused", "memory_format", "moved" or "incoming_gradient". ``message`` explains it.
    kind: str
    message: str


class Raised(msgspec.Struct, frozen=True):
    """The exception that a call must raise."""

    # The name of the class that the case declares in `raises`. The reference raised that class or a subclass. One
    # subclass is named itself: "NotImplementedError", where the case declares "RuntimeError".
    type: str
    message: str  # the first line of the reference's message, cut to 200 characters


class GoldenMeta(msgspec.Struct, omit_defaults=True):
    """Everything that a golden stores, apart from its arrays."""

    format: int
    hash: str  # the case hash
    call: Call
    environment: dict[str, str]  # the library versions and the CPU with which it was recorded
    inputs: list[InputState]  # one for each base
    returned: list[Returned] = []
    tensors: list[Expectation] = []  # the tensors whose values are judged: outputs, written inputs and gradients
    raised: Raised | None = None  # set if the call must raise
    notes: list[str] = []
    # The memory faults of the reference itself, which a kernel may have too. None in a golden from release 1.0.
    memory_faults: list[MemoryFault] | None = None
    # The side effects of the reference itself, which a kernel may have too. execution/calling/side_effects.py names
    # them. None in a golden from release 1.1 or earlier.
    side_effects: list[str] | None = None
    raw: RawResults | None = None  # set if the call has `compare`, whose outputs are then in `returned`

    def structure(self) -> list[Any]:
        """Return a list for comparing two goldens, apart from the values of their results.

        It has the inputs, the returned values and their aliases, each tensor's dtype and shape, and the exception's
        class. With ``compare``, it also has the raw results. It leaves out memory faults and side effects. A random
        tensor has no recorded values, so its distribution counts as structure.
        """
        shapes = [(tensor.name, tensor.dtype, tensor.shape) for tensor in self.tensors]
        optional = filter(None, [self.raw, self.random_parameters()])
        return [self.inputs, self.returned, shapes, self.raised and self.raised.type, *optional]

    def random_parameters(self) -> dict[str, dict[str, Any]]:
        """Return the parameters of each tensor that has the ``random`` rule, by name. Most goldens have none."""
        return {tensor.name: tensor.params for tensor in self.tensors if tensor.rule == "random"}

    def outputs_digest(self) -> str:
        """Return a digest of ``structure`` and the recorded values.

        It leaves out the environment, the rules and the file's encoding, so equal results always have equal digests.
        """
        content = msgspec.json.encode([self.structure(), [tensor.digest for tensor in self.tensors]])
        return hashlib.sha256(content).hexdigest()[:32]

    def rules(self) -> dict[str, int]:
        """Return the version of each rule that the golden uses, by the rule's name, in name order."""
        return {tensor.rule: tensor.version for tensor in sorted(self.tensors, key=lambda tensor: tensor.rule)}
