"""The results of a replay, as they are stored in a run file, and the exit code that follows from them.

A run file is JSON Lines: a ``Header``, a ``Result`` for each case in each mode, and a ``Footer``. It may also have
``Incident`` and ``Environment`` lines. The field names in this module are stored keys, and docs/formats.md lists them.

A score is the fraction of its error budget that a tensor uses, and a score above 1 fails.
"""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, TypeAlias

import msgspec

from goldens.errors import first_and_more
from goldens.model.aliases import kernels_that_run
from goldens.model.identity import Code
from goldens.model.modules import ModuleCall
from goldens.model.timing import Timing

RUN_FORMAT = 1
MODES = ("eager", "compiled", "dynamic")  # uncompiled; compiled with static shapes; compiled with dynamic shapes

# "fail" is a wrong result, and "error" an unexpected exception. "xfail" is a failure that the policy expects, and
# "xpass" is a pass where the policy expects a failure. The last three say why the golden could not be used.
Status: TypeAlias = Literal[
    "pass", "skip", "xfail", "fail", "error", "crash", "timeout", "xpass", "missing", "stale", "corrupt"
]
OK_STATUSES = ("pass", "skip", "xfail")  # the statuses that are not failures
FAILING_STATUSES = ("fail", "error", "crash", "timeout", "xpass")  # these give exit code 1
UNCHECKED_STATUSES = ("missing", "stale", "corrupt")  # these give exit code 2


class Failure(msgspec.Struct, omit_defaults=True):
    """One thing that was wrong in a call. Most fields after ``message`` are set only if elements differ."""

    tensor: str  # the name of the tensor or of the side effect
    message: str
    count: int = 0  # the number of wrong elements, out of `total`
    total: int = 0
    index: tuple[int, ...] | None = None  # of the worst element, which the next three fields describe
    expected: str = ""
    found: str = ""
    allowed: str = ""
    explanations: dict[str, str] = {}  # what the wrong elements have in common, by kind
    error_map: list[str] = []  # rows of digits: how dense the wrong elements are, 0 to 9
    histogram: list[int] = []  # the number of elements in each range of scores; see HISTOGRAM_EDGES
    distance: float | None = None  # Σ|error| / Σ|expected|, over the elements whose error is finite
    not_finite: int = 0  # wrong elements that are, or should be, NaN or infinite
    where: tuple[str, ...] = ()  # for each axis, the ranges that hold the wrong elements, such as "0:4,56:64"
    digest: str = ""  # of values that could not be judged, since their shape or dtype is wrong
    batch: str = ""  # if the bits depend on the batch: "single rows", "prefix" or "shuffle"


HISTOGRAM_EDGES = (0.01, 0.1, 0.5, 1.0, 2.0, 10.0, 100.0)  # each bin includes its upper edge; one more lies above


class Checked(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """The outcome for one tensor that was judged, whether it passed or not."""

    digest: str  # of the values that the kernel produced
    score: float | None  # the fraction of the budget used; None if no budget could cover the error
    catches: float | None = None  # the smallest relative error that the golden is sure to catch; 0 for any


class Mismatch(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One thing that was wrong, and how wrong it was: a summary of a ``Failure`` for comparing with later ones.

    A policy file stores these to describe an expected failure. excuses.py builds and compares them.
    """

    problem: str  # "values", "side effect", a kind of batch such as "batch: shuffle", or the failure's message
    tensor: str = ""
    wrong: int = 0  # the number of wrong elements
    not_finite: int = 0  # as in Failure, and so are `distance`, `where` and `digest`
    score: float = 0.0
    distance: float = 0.0
    where: tuple[str, ...] = ()
    digest: str = ""
    pattern: str = ""  # what the wrong elements held, such as "zeros"


class Repeats(msgspec.Struct, frozen=True):
    """How often a case is called in a replay. A repro folder stores this."""

    # The smallest number of calls. If it is 1, the calls stop at the first wrong one.
    calls: int = 1
    need_same_bits: bool = False  # the policy requires identical results from all the calls


class TensorFacts(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """What a run file says about one tensor of a case. It holds none of the tensor's values. See facts.py."""

    dtype: str
    shape: tuple[int, ...]
    layout: str = ""  # words such as "permuted offset"; empty for a plain contiguous tensor
    values: str | None = None  # the kinds of value that it holds, such as "nan + -"; None if they were not seen
    exponent: int | None = None  # floor(log2(m)) for its largest finite magnitude m; None if m is 0 or unknown


# An argument that is not a tensor. A list of integers is a tuple, and a value that JSON lacks is text, such as "nan".
Argument: TypeAlias = bool | int | float | str | tuple[int, ...] | None


class Result(msgspec.Struct, tag="result", omit_defaults=True):
    """The outcome of one case in one mode. It is one line of a run file."""

    case: str
    hash: str
    mode: str
    status: Status
    op: str = ""
    message: str = ""
    traits: dict[str, str] = {}  # properties of the case, such as its dtype and layout; see traits.py
    golden: str = ""  # the digest of the golden's outputs
    outputs: dict[str, Checked] = {}  # by the tensor's name
    failures: list[Failure] = []
    notes: list[str] = []
    policy: list[str] = []  # the policy rules that applied
    kernels: str = ""  # in compiled modes: "generated", "eager", "mixed", or "unknown" for a backend that does not tell
    launched: list[str] = []  # the names of the device kernels that ran, if the device reports them
    code: list[Code] = []  # the code that was loaded by the end of this case, and that no earlier line lists
    switches: dict[str, str] = {}  # the device's settings during the call, such as HF32
    device: str = ""
    node: str = ""  # the machine that ran the case
    environment: str = ""  # the id of the header's environment, or of an environment line
    seconds: float = 0.0
    log: str = ""  # the end of the worker's output, if the case went wrong
    saved: str = ""  # the file that holds the kernel's wrong tensors
    profile: str = ""  # for a failure: the precision profile that would have passed it
    blind: bool = False  # for a skip: the result fits its golden, but the golden is uninformative
    unchecked: bool = False  # for a skip: the user did not ask for it, so the run exits with 2
    inner_ops: tuple[str, ...] = ()  # the ops that its program calls
    outdated: bool = False  # the golden has an older version of a rule
    module: ModuleCall | None = None
    # The number of calls. This and the next three fields are for a call that was repeated.
    calls: int = 0
    wrong_calls: int = 0
    flaws: tuple[Mismatch, ...] = ()  # the mismatches of all the wrong calls
    variants: int = 0  # the number of different results, if all calls were correct but their bits differed
    time: Timing | None = None
    excused: str = ""  # for an xfail: the status that it would otherwise have
    # Facts about the call, by which failures are grouped. Releases 1.0 and 1.1 did not write them.
    tensors: dict[str, TensorFacts] = {}  # by position; the first result is under "output"
    arguments: dict[str, Argument] = {}  # the other arguments, by position
    parameters: str = ""  # the names of the op's positional parameters, with the default axis, as in "input k dim=-1"
    frames: tuple[str, ...] = ()  # where the user's code raised, innermost first; see frames.py

    @property
    def catches(self) -> float | None:
        """The smallest relative error that is sure to be caught in the least sensitive tensor, if known."""
        return max((output.catches for output in self.outputs.values() if output.catches is not None), default=None)

    @property
    def score(self) -> float:
        """The highest score of any tensor. It is infinite for a failure that no budget measures."""
        scores = (math.inf if output.score is None else output.score for output in self.outputs.values())
        worst = max(scores, default=0.0)
        return math.inf if self.failures and worst < 1 else worst


class Incident(msgspec.Struct, tag="incident"):
    """A crash of a worker that cannot be blamed on one case.

    The worker died in a case that a fresh worker survives, or after its last case. So one of its earlier cases probably
    corrupted its memory.
    """

    status: Literal["crash"]
    died_in: str  # the case that was running; empty if the worker had finished its cases
    suspects: list[str]  # the worker's most recent cases, latest first
    earlier: int  # how many cases the worker had run before
    message: str


class Header(msgspec.Struct, tag="header"):
    """The first line of a run file: what was planned, and with which settings, hardware and code."""

    format: int
    goldens: str  # the version of goldens that wrote the file
    started: str
    store: str
    baseline: str
    device: str
    backend: str
    impl: dict[str, str]  # for each op that was replaced with --impl, its kernel as "file:function"
    environment: dict[str, str]  # the first worker's library versions, hardware and environment variables
    environment_id: str  # a digest of `environment`, by which results refer to it
    selection: str  # a digest of every selected case and its golden, in all shards
    settings: str  # a digest of the policy, kernels and flags
    shard: tuple[int, int]  # this shard's number, and the number of shards
    planned: dict[str, list[str]]  # the names of the cases to run, by mode
    imports: tuple[str, ...] = ()  # the modules or files that were given with --import
    code: list[Code] = []  # the code that the first worker had loaded before any case; empty in release 1.0
    lost: list[str] = []  # cases that were recorded, but are no longer in any case file
    repeat: int = 1
    timed: bool = False
    unused: list[str] = []  # a message for each case file or rule of the store that checked nothing
    notes: list[str] = []  # for the summary; they do not change the exit status

    @property
    def conditions(self) -> dict[str, str]:
        """The environment and the settings of the run, by name, for saying how two runs differ."""
        kernels = {f"the kernel for {op}": os.path.basename(location) for op, location in self.impl.items()}
        return {**self.environment, "backend": self.backend or "none", "repeat": str(self.repeat), **kernels}


class Environment(msgspec.Struct, tag="environment"):
    """The environment of a machine, where it differs from the header's. Results refer to it by ``id``."""

    id: str
    environment: dict[str, str]


class Footer(msgspec.Struct, tag="footer"):
    """The last line of a run file, with the number of results by status. A file without it is unfinished."""

    counts: dict[str, int]
    seconds: float


def unchecked_modes(counts: Mapping[str, Counter[str]]) -> list[str]:
    """Return the modes in which every result is a skip or an expected failure, so that nothing was checked.

    ``counts`` has the number of results with each status, by mode.
    """
    return [
        mode
        for mode, by_status in counts.items()
        if not any(count for status, count in by_status.items() if status not in ("skip", "xfail"))
    ]


def kernel_coverage(result: Result) -> str:
    """Return how thoroughly ``result`` tested its kernel.

    - "none": the case was skipped, its golden is uninformative, or it is an expected failure that had nothing to
      compare.
    - "refusal": the case only showed that the kernel rejects invalid arguments.
    - "full": results were compared, or the status already makes the run fail.
    """
    if result.blind:
        return "none"
    if result.status in FAILING_STATUSES + UNCHECKED_STATUSES or result.outputs or result.failures:
        return "full"
    return "refusal" if result.status == "pass" else "none"


class KernelUse:
    """Tracks whether each kernel that was given with ``--impl`` was really tested in each mode.

    Otherwise a run could pass although all the cases of the user's kernel were skipped. A case that only rejects
    invalid arguments does not make up for skipped cases. ``replaced`` holds the ops for which kernels were given.
    """

    def __init__(self, replaced: Collection[str]) -> None:
        self._replaced = replaced
        self._coverage: dict[tuple[str, str], set[str]] = defaultdict(set)

    def add(self, ops: Sequence[str], mode: str, coverage: str) -> None:
        """Count one result, of a case with these ``ops``, in ``mode``. ``coverage`` is from ``kernel_coverage``."""
        for name in kernels_that_run(ops, self._replaced):
            self._coverage[name, mode].add(coverage)

    def problems(self) -> list[str]:
        """Return a message for each kernel and mode in which some case was not checked, and none was fully checked."""
        return [
            f"the kernel for {op} was never judged in {mode} mode: no result of it was compared; "
            "see why its cases were skipped or excused, or leave that mode out"
            for (op, mode), levels in self._coverage.items()
            if "none" in levels and "full" not in levels
        ]


def describe_profile(profile: str) -> str:
    """Return the note for a failure that the precision ``profile`` would have passed."""
    return f"the precision profile '{profile}' would have passed this; see [[profile]] in policy.toml"


def describe_unchecked_mode(mode: str) -> str:
    """Return the message for a ``mode`` in which every case was skipped or was an expected failure."""
    return f"nothing passed in {mode} mode: every case was skipped or excused; see their reasons"


def describe_unchecked(names: list[str]) -> str:
    """Return the message for the cases ``names``, which were skipped although no policy rule asked for that."""
    return (
        f"{first_and_more(names)}: not checked, and no policy asked for that; "
        "follow the remedy beside the skip, or add a [[skip]] with your reason to policy.toml"
    )


def describe_lost(names: list[str]) -> str:
    """Return the message for the cases ``names``, which have goldens but are no longer in any case file."""
    return (
        f"{first_and_more(names)}: recorded, but in no case file; "
        "restore the file, or run `goldens record` to forget what is gone"
    )


def exit_code(counts: Mapping[str, Counter[str]], incidents: int = 0) -> int:
    """Return the exit code of a run: 0 if it passed, 1 if something was wrong, and 2 if something was not checked.

    2 takes priority, and includes an empty run. ``counts`` has the number of results with each status in each requested
    mode. ``incidents`` is the number of crashes that no one case is to blame for.
    """
    seen = {status for by_status in counts.values() for status, count in by_status.items() if count}
    if not counts or seen.intersection(UNCHECKED_STATUSES) or unchecked_modes(counts):
        return 2
    return 1 if incidents or seen.intersection(FAILING_STATUSES) else 0
