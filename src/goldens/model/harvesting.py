"""What the processes behind `capture` and `opinfo` are asked for, and the lines that they answer with."""

from typing import TypeAlias

import msgspec

FINDS_FILE = "finds.jsonl"


class CaptureOrder(msgspec.Struct):
    folder: str
    suite: str
    script: list[str]
    ops: list[str]
    limit: int
    max_stored_bytes: int


class OpInfoOrder(msgspec.Struct):
    folder: str
    suite: str
    ops: list[str]
    dtypes: list[str]
    grad: bool
    limit: int | None
    part: int = 0
    parts: int = 1


class Found(msgspec.Struct, tag=True):
    """A case, as the text of its table. Its stored inputs lie in the order's folder by now."""

    name: str
    hash: str
    op: str
    table: str
    inputs: tuple[str, ...]


class LeftOut(msgspec.Struct, tag=True):
    kind: str
    op: str
    what: str
    reason: str


class Note(msgspec.Struct, tag=True):
    text: str
    is_error: bool = False


class Starting(msgspec.Struct, tag=True):
    """One of `total` ops is starting."""

    op: str
    total: int


Find: TypeAlias = Found | LeftOut | Note | Starting
