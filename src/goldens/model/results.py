"""The lines of a run file, and the exit code that they add up to."""

from collections import Counter
from collections.abc import Mapping
from typing import Literal, TypeAlias

import msgspec

RUN_FORMAT = 1
MODES = ("eager", "compiled", "dynamic")

Status: TypeAlias = Literal[
    "pass", "skip", "xfail", "fail", "error", "crash", "timeout", "xpass", "missing", "stale", "corrupt"
]
FINE = ("pass", "skip", "xfail")
WRONG = ("fail", "error", "crash", "timeout", "xpass")
UNCHECKED = ("missing", "stale", "corrupt")


class Failure(msgspec.Struct, omit_defaults=True):
    """One thing that was wrong. The fields after `message` are set when values differ."""

    tensor: str
    message: str
    count: int = 0
    total: int = 0
    index: tuple[int, ...] | None = None
    expected: str = ""
    found: str = ""
    allowed: str = ""
    explanations: dict[str, str] = {}
    error_map: list[str] = []  # rows of digits: how dense the wrong elements are, 0 to 9
    histogram: list[int] = []  # elements by share of the budget used, binned by HISTOGRAM_EDGES


HISTOGRAM_EDGES = (0.01, 0.1, 0.5, 1.0, 2.0, 10.0, 100.0)  # each bin includes its upper edge; one more lies above


class Checked(msgspec.Struct, frozen=True, gc=False):
    digest: str
    score: float | None  # the share of the budget used; None when no budget could cover it


class Result(msgspec.Struct, tag="result", omit_defaults=True):
    """The verdict on one case in one mode."""

    case: str
    hash: str
    mode: str
    status: Status
    op: str = ""
    message: str = ""
    traits: dict[str, str] = {}
    golden: str = ""  # the digest of the golden's outputs
    outputs: dict[str, Checked] = {}
    failures: list[Failure] = []
    notes: list[str] = []
    policy: list[str] = []
    kernels: str = ""  # in compiled modes: "generated", "eager", or "unknown" for a backend that does not tell
    switches: dict[str, str] = {}
    device: str = ""
    node: str = ""
    environment: str = ""  # the id of the header's environment, or of an environment line
    seconds: float = 0.0
    log: str = ""
    saved: str = ""

    @property
    def score(self) -> float:
        return max((float("inf") if it.score is None else it.score for it in self.outputs.values()), default=0.0)


class Incident(msgspec.Struct, tag="incident"):
    """A worker died under a case that a fresh worker survives, so one of its earlier cases is to blame."""

    status: Literal["crash"]
    died_in: str
    suspects: list[str]  # latest first
    earlier: int
    message: str


class Header(msgspec.Struct, tag="header"):
    format: int
    goldens: str
    started: str
    store: str
    baseline: str
    device: str
    backend: str
    impl: dict[str, str]
    environment: dict[str, str]
    environment_id: str
    selection: str  # a digest of every selected case and its golden, in all shards
    settings: str  # a digest of the policy, kernels and flags
    shard: tuple[int, int]
    planned: dict[str, list[str]]  # by mode


class Environment(msgspec.Struct, tag="environment"):
    """A node that differs from the header's."""

    id: str
    environment: dict[str, str]


class Footer(msgspec.Struct, tag="footer"):
    counts: dict[str, int]
    seconds: float


def idle_modes(counts: Mapping[str, Counter[str]]) -> list[str]:
    """The modes in which everything was skipped or excused."""
    return [mode for mode, count in counts.items() if not any(n for s, n in count.items() if s not in FINE[1:])]


def exit_code(counts: Mapping[str, Counter[str]], incidents: int = 0) -> int:
    """From the count of each status in each requested mode."""
    seen = {status for count in counts.values() for status, n in count.items() if n}
    if not counts or seen.intersection(UNCHECKED) or idle_modes(counts):
        return 2
    return 1 if incidents or seen.intersection(WRONG) else 0
