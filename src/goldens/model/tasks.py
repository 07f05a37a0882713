"""The messages between the parent process and its workers.

The parent never imports torch. It starts a worker with a ``Setup``, and the worker replies ``Ready``. The parent then
sends tasks, and gets one answer for each. A task carries everything that it needs, so that a worker on another machine
can run it. The name of a message's class is its tag when it is sent.
"""

import hashlib
import os
from typing import Literal, TypeAlias

import msgspec

from goldens.errors import Corrupt, Missing
from goldens.model.case import CaseData
from goldens.model.identity import Code
from goldens.model.policy import PolicyRule
from goldens.model.results import Mismatch, Result, Status
from goldens.model.signatures import Signature

_LFS_POINTER = b"version https://git-lfs"

# A replay also calls a kernel with other values than the case's own, to expose one that keeps earlier inputs. This says
# which values come first. See execution/replay/other_values.py.
CallOrder: TypeAlias = Literal["other_first", "own_first", "own_only"]
# What the fork server imports before it forks: torch and the compiler, only torch and the device's library, or nothing.
Preload: TypeAlias = Literal["compiler", "torch", "nothing"]


class Blob(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """One file of a store, either as a range of bytes in a file on disk, or as the bytes themselves."""

    name: str  # for messages
    sha256: str = ""  # the expected digest; empty if it is not checked
    path: str = ""
    offset: int = 0  # not 0 for a member of a bundle
    size: int = -1  # -1 for the rest of the file
    data: bytes | None = None  # if set, this is used in place of `path`

    def read(self) -> bytes:
        """Return the file's content, after checking its SHA-256.

        Raise ``Missing`` if it does not exist, and ``Corrupt`` if it is unreadable, damaged, or only a Git LFS pointer.
        """
        content = self.data if self.data is not None else self._read_disk()
        if content.startswith(_LFS_POINTER):
            raise Corrupt(f"{self.name} is only a Git LFS pointer; run `git lfs pull` in the store")
        if self.sha256 and hashlib.sha256(content).hexdigest() != self.sha256:
            raise Corrupt(
                f"{self.name} is damaged: its SHA-256 is not the recorded one; "
                "restore it from a good copy, or run `goldens record` on the store"
            )
        return content

    def with_data(self) -> "Blob":
        """Return a copy that holds the bytes, for a machine that cannot see this disk.

        If the file cannot be read, the copy has no content, and its ``read`` raises on that machine.
        """
        try:
            return Blob(self.name, self.sha256, data=self._read_disk())
        except (Missing, Corrupt):
            return Blob(self.name, self.sha256)

    def _read_disk(self) -> bytes:
        try:
            with open(self.path, "rb") as file:
                file.seek(self.offset)
                return file.read(min(self.size, os.fstat(file.fileno()).st_size))
        except (FileNotFoundError, NotADirectoryError):
            raise Missing(f"{self.name} is missing; restore it, or run `goldens record` on the store") from None
        except (OSError, ValueError) as error:
            raise Corrupt(f"{self.name} cannot be read ({error}); check the file and its permissions") from None


class Source(msgspec.Struct, frozen=True):
    """A user's Python file. ``helpers`` has the name and the text of each helper module that is sent with it."""

    path: str
    text: str
    helpers: tuple[tuple[str, str], ...] = ()


class Kernel(msgspec.Struct, frozen=True):
    """A kernel that the user gave with ``--impl``: the name of a ``function`` in a Python file."""

    source: Source
    function: str


class Setup(msgspec.Struct, frozen=True):
    """What a command's workers are for. The defaults are those for recording on the CPU."""

    replays: bool = False  # whether the worker will replay cases
    device: str = "cpu"
    backend: str = ""  # the backend for torch.compile; empty if nothing is compiled
    kernels: dict[str, Kernel] = {}  # the user's kernels, by the op that each replaces
    imports: tuple[str, ...] = ()  # modules or files to import first, such as those that register custom ops
    any_soc: bool = False  # also run the cases that name other chips
    policy: list[PolicyRule] = []
    compile_cache: str = ""  # as in ``Target``; workers/fork_server.py replaces it with the folder on its machine
    keep_bytes: int = 0  # the wrong tensors of a case are sent back if they are no larger than this
    scratch: str = ""  # a temporary folder that is deleted when the run ends; workers/fork_server.py sets it
    earlier_code: list[Code] = []  # when a run is resumed: the code that it had loaded, for the worker to digest again
    variables: dict[str, str] = {}  # environment variables to set in the worker
    memory_bytes: int = 0  # an allocation beyond this limit fails; 0 for no limit
    repeat: int = 1  # how often to call each case
    timed: bool = False  # whether to time each call


class ArrayBytes(msgspec.Struct, array_like=True):
    """An array in a message: its dtype, its shape, and its elements in row-major order."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes


class EvaluateTask(msgspec.Struct, tag=True):
    """Run a Python suite's file to get its cases as data. The answer is ``Evaluated``."""

    suite: str
    source: Source
    earlier_reads: tuple[str, ...] = ()  # the paths of the files that the suite read last time, to digest again


class RecordTask(msgspec.Struct, tag=True):
    """Record the golden of one case on the CPU. The answer is ``Recorded``."""

    case: CaseData
    inputs: dict[str, Blob]  # the case's stored inputs, by content digest
    code: Source | None  # the suite's Python file, if the case uses a function from it


class ReplayTask(msgspec.Struct, tag=True):
    """Run one case on the device in one mode, and judge it against its golden. The answer is ``Replayed``."""

    case: CaseData
    mode: str
    golden: Blob
    outputs_digest: str  # from the manifest; the golden must match it
    inputs: dict[str, Blob]  # as in RecordTask, and so is `code`
    code: Source | None
    order: CallOrder = "other_first"


class DryRunTask(RecordTask, tag=True):
    """Try a call on the CPU, to see whether it is valid. The answer is ``DryRunResult``."""

    checks_golden: bool  # also compute its golden, and check that the call would make a sound case
    max_elements: int  # the size limit for each tensor that the call makes
    plain_results: dict[str, ArrayBytes] | None = None  # from a ``PlainRunTask``; they must pass the golden


class PlainRunTask(RecordTask, tag=True):
    """Make a call with torch's plainest CPU kernels. The answer is ``DryRunResult``, with its ``arrays``."""


class CheckTask(RecordTask, tag=True):
    """Check whether ``record`` would accept a case, at a fraction of the cost. The answer is ``DryRunResult``."""


class BatchTask(RecordTask, tag=True):
    """Check a case's ``batch`` against its reference and its golden. The answer is ``DryRunResult`` or ``Refused``."""

    golden: Blob  # it holds its bytes, so that a worker on any machine can read it
    outputs_digest: str


class SignatureTask(msgspec.Struct, tag=True):
    """Look up the parameters of ``op``. The answer is ``Signature``."""

    op: str


class NamesTask(msgspec.Struct, tag=True):
    """Find the ops in torch's OpInfo database that each pattern matches. The answer is ``MatchedNames``."""

    patterns: list[str]


class SamplesTask(msgspec.Struct, tag=True):
    """Turn the OpInfo samples of one op into cases. The answer is ``Evaluated``."""

    name: str  # the op's name in OpInfo


Question: TypeAlias = DryRunTask | PlainRunTask | CheckTask | BatchTask | SignatureTask | NamesTask | SamplesTask
Task: TypeAlias = EvaluateTask | RecordTask | ReplayTask | Question


class Ready(msgspec.Struct, tag=True):
    """A worker's first message: its environment, its machine's name, and the code that it has loaded."""

    environment: dict[str, str]
    node: str
    code: list[Code] = []


class Refused(msgspec.Struct, tag=True):
    """The answer if a setup or a task could not be done. ``message`` says why, so that the user can fix it."""

    message: str


class Preparing(msgspec.Struct, tag=True):
    """Sent before and after one-time work, such as loading a compiler, which no case's timeout should include."""

    finished: bool


class Calling(msgspec.Struct, tag=True, frozen=True):
    """Sent before a call, with what the parent needs to know if that call kills the worker."""

    flaws: tuple[Mismatch, ...] = ()  # the mismatches of the case's earlier calls
    # The call uses other values than the case's own, and no kernel has accepted those yet. So a crash may not be the
    # kernel's fault.
    may_be_invalid: bool = False


class Evaluated(msgspec.Struct, tag=True):
    """The cases of a Python suite, or the OpInfo samples of an op, with their stored inputs."""

    cases: list[CaseData]
    inputs: dict[str, bytes]  # HDF5 files by content digest
    reads: dict[str, str] = {}  # a digest of each other file that the suite used, by path
    earlier_reads: dict[str, str] = {}  # the current digest of each of the task's `earlier_reads`


class Recorded(msgspec.Struct, tag=True):
    """A newly recorded golden, with what its line in the manifest needs."""

    file: bytes  # the golden's HDF5 file
    outputs_digest: str
    rules: dict[str, int]  # the version of each rule that it uses
    environment: dict[str, str]
    notes: list[str]
    uninformative_reason: str = ""  # why the golden is uninformative, if it is
    reads: dict[str, str] = {}  # as in Evaluated, but only those that this worker has not yet reported


class DryRunResult(msgspec.Struct, tag=True):
    """Whether a call can be a case. If it cannot, ``kind`` (see rejections.py) and ``reason`` say why."""

    kind: str = ""
    reason: str = ""
    results: list[tuple[str, tuple[int, ...]]] = []  # the dtype and the shape of each tensor that it returned
    digest: str = ""  # of its results and of the inputs that it changed, to tell whether two calls did the same
    cost: float = 1.0  # if its golden was computed: as how many ordinary cases it counts, in time to record and replay
    arrays: dict[str, ArrayBytes] = {}  # for a ``PlainRunTask``: its results and its final inputs, by name


class MatchedNames(msgspec.Struct, tag=True):
    """The answer to a ``NamesTask``."""

    names: dict[str, list[str]]  # the names of the matching ops, by pattern
    with_schema: dict[str, list[str]]  # for a pattern that matches none: the ops of torch's dispatcher that it matches
    known: list[str]  # all the names in OpInfo, for suggesting one if a pattern matches nothing


class Replayed(msgspec.Struct, tag=True):
    """The answer to a ``ReplayTask``."""

    result: Result
    outputs: bytes | None = None  # an HDF5 file of the failing tensors
    needs_new_worker: bool = False  # the worker may be damaged, and must be replaced by a fresh one
    again: CallOrder | None = None  # if set, the case must run again in a fresh worker, with this order of values
    sets_compiler_variables: bool = False  # user code sets them, so the compiler must be imported after that code


class Died(msgspec.Struct, tag=True):
    """What the parent uses as the answer of a worker that crashed or hung."""

    status: Status  # "crash" or "timeout"
    message: str
    log: str  # the end of the worker's output
    last_call: Calling = Calling()  # what the worker announced before its last call


Answer: TypeAlias = Refused | Evaluated | Recorded | Replayed | Died | DryRunResult | Signature | MatchedNames
