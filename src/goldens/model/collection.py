"""The messages between ``capture``, ``opinfo`` or ``adopt`` and the child processes that collect cases for it.

The command starts a child with a request. The child appends one JSON line for each collected item to a file in the
request's ``folder``, and the command reads that file. An item is a case, or a report such as a warning or progress. The
name of an item's class is its tag in that file.
"""

from typing import TypeAlias

import msgspec

ITEMS_FILE = "finds.jsonl"
ENDED_FILE = "ended"  # created in the same folder when no more items will come


class CaptureRequest(msgspec.Struct):
    """A request to run a user's script, and to collect its calls as cases of the suite ``suite``."""

    folder: str
    suite: str
    script: list[str]  # the command line that would follow `python`
    level: str  # "op" or "module": what one case covers
    ops: list[str]  # patterns of the ops to capture; empty for all
    modules: list[str]  # patterns of the modules to capture in; empty for all
    limit: int  # the most cases to keep for one op or one kind of module
    max_stored_bytes: int  # the limit for one stored tensor
    max_bytes: int  # the limit for the inputs and results of all cases together


class OpInfoRequest(msgspec.Struct):
    """A request to turn samples from torch's OpInfo database into cases of the suite ``suite``."""

    folder: str
    suite: str
    ops: list[str]  # patterns of the ops to take
    dtypes: list[str]
    grad: bool  # whether to check gradients too
    limit: int | None  # the most cases for one op in one dtype
    # The ops are divided among `parts` processes, and this request is for the one with the number `part`.
    part: int = 0
    parts: int = 1


class AdoptRequest(msgspec.Struct):
    """A request to run torch_npu's test files, and to collect their NPU calls as cases of the suite ``suite``.

    The items of each file go into a subfolder of ``folder``, which is named by the file's index in ``files``.
    """

    folder: str
    suite: str
    files: list[tuple[str, str]]  # each file's path, and the prefix for the names of its cases
    jobs: int  # how many files to run at a time
    timeout: float  # the seconds that a file's process may go without reporting an item
    memory_bytes: int  # the memory limit for each file's process
    limit: int  # the most parameter sets to run for one pytest test
    users_folder: str  # the current folder of the command


class Found(msgspec.Struct, tag=True):
    """A case that was collected. Its stored inputs are already in the request's folder."""

    name: str
    hash: str
    op: str
    table: str  # the case as TOML text, for the suite's file
    inputs: tuple[str, ...]  # the digests of its stored inputs


class Withdrawn(msgspec.Struct, tag=True):
    """The case that was found earlier under this name is dropped, usually in favour of another."""

    name: str


class TooLarge(msgspec.Struct, tag=True):
    """A capture has exceeded its size limit, so its inputs are no longer written. ``size`` is in bytes."""

    size: int
    largest: list[tuple[str, int]]  # the ops or modules that take the most bytes, with those bytes


class LeftOut(msgspec.Struct, tag=True):
    """A call, a sample or a test did not become a case, or only a part of it did."""

    kind: str  # a short phrase by which the summary groups these, such as "random"
    op: str
    what: str  # the name of the case or the sample, if it has one
    reason: str


class Note(msgspec.Struct, tag=True):
    """A message for the user."""

    text: str
    is_error: bool = False


class Starting(msgspec.Struct, tag=True):
    """``opinfo`` is starting on ``op``, which is one of ``total`` ops."""

    op: str
    total: int


class Collected(msgspec.Struct, tag=True):
    """``adopt`` has loaded a test file, and found these tests in it."""

    tests: list[str]


class Running(msgspec.Struct, tag=True):
    """``adopt`` is running ``test``, and the items that follow belong to it. This also shows that it has not hung."""

    test: str


class Weakness(msgspec.Struct, tag=True):
    """``adopt`` found that the current test, or a case from it, checks less than it appears to."""

    kind: str  # a short phrase, such as "an input is all zeros"
    detail: str


class CaseRole(msgspec.Struct, tag=True):
    """``adopt`` says how the case that it has just found relates to the current test."""

    custom_op: str  # the custom op that the case is of, if any
    is_incidental: bool  # it is only a torch call around the op that the test is about


class Stubbed(msgspec.Struct, tag=True):
    """``adopt`` has replaced the module or function ``name`` by a stub, because it failed for this ``reason``."""

    name: str
    reason: str
    is_in_test_file: bool  # the test file imports it, and not only a conftest.py or a helper


class Ended(msgspec.Struct, tag=True):
    """The process of a test file has ended. ``kind`` and ``reason`` say why it stopped early, if it did."""

    kind: str = ""
    reason: str = ""


CollectedItem: TypeAlias = (
    Found
    | Withdrawn
    | TooLarge
    | LeftOut
    | Note
    | Starting
    | Collected
    | Running
    | Weakness
    | CaseRole
    | Stubbed
    | Ended
)
