"""Writes new suites into a store, for the commands that make cases.

`capture`, `opinfo` and `adopt` each start a child process, which imports torch and finds calls. The child writes a log
of *collected items* into a temporary folder: cases that it found, calls that it left out, and notes (see
model/collection.py). It writes the cases' input tensors there too. This module reads those folders, and writes the
suite and its inputs into the store. `generate` and `shrink` use only ``new_suite_path`` and ``write_suite``.
"""

import hashlib
import re
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from goldens.errors import GoldensError
from goldens.model.collection import (
    ITEMS_FILE,
    CaptureRequest,
    CollectedItem,
    Found,
    LeftOut,
    Note,
    OpInfoRequest,
    Withdrawn,
)
from goldens.store.store import Store, check_name, input_file
from goldens.store.writer import Writer
from goldens.suites.catalog import suite_files
from goldens.workers.child_process import module_command, torch_variables

# The comment at the start of a suite's cases, which shows the command that wrote them.
_HEADING = re.compile(rb"^# (Captured from|Adopted from|From PyTorch's|Generated with|Shrunk from) ", re.MULTILINE)
item_decoder = msgspec.json.Decoder(CollectedItem)


@dataclass
class Collection:
    """The outcome of `capture`, `opinfo` or `adopt`: the suite that was written, and the calls that were left out."""

    file: Path  # of the suite; it is not written if there are no cases
    cases: int = 0
    ops: set[str] = field(default_factory=set)
    left_out: dict[str, list[LeftOut]] = field(default_factory=lambda: defaultdict(list))  # by kind of reason
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    exit_code: int = 0

    def left_out_by_op(self, kind: str) -> list[str]:
        """Return one line that counts, for each op, the calls that were left out for this ``kind`` of reason."""
        counts = Counter(item.op for item in self.left_out[kind])
        return [", ".join(f"{op} ({count})" for op, count in sorted(counts.items()))]

    def left_out_by_reason(self, kind: str) -> list[str]:
        """Return one line for each reason of this ``kind``, naming the calls that were left out for it."""
        names: dict[str, list[str]] = defaultdict(list)
        for item in self.left_out[kind]:
            names[item.reason].append(item.what)
        return [f"{', '.join(calls)}: {reason}" for reason, calls in names.items()]

    def left_out_one_by_one(self, kind: str) -> list[str]:
        """Return one line for each call that was left out for this ``kind`` of reason."""
        return [f"{item.what}: {item.reason}" for item in self.left_out[kind]]


def new_suite_path(store: Store, suite: str, force: bool, extension: str = "toml") -> Path:
    """Return the path at which the new ``suite`` will be written. Nothing is written yet.

    Raises ``GoldensError`` if the name is invalid, or if a suite has that name already (ignoring letter case).
    ``force`` allows an existing suite only if its file has exactly the same name and ``extension``.
    """
    name = f"cases/{check_name(suite, 'suite')}.{extension}"
    for other, file in suite_files(store).items():
        if other.casefold() == suite.casefold() and not (force and file == name):
            remedy = "choose another name" + ", or replace it with --force" * (file == name)
            raise GoldensError(f"{store.label(file)} exists; {remedy}")
    return store.path / name


def write_suite(writer: Writer, file: Path, text: str) -> None:
    """Write ``text`` as the suite ``file``, in the store's cases/ folder.

    If that replaces a suite, the old text is kept beside it as a .bak file, unless the same command wrote both.
    """
    old = writer.store.files.read(f"cases/{file.name}")
    if old and _HEADING.findall(old)[-1:] != _HEADING.findall(text.encode())[-1:]:
        writer.write(f"cases/{file.name}.{hashlib.sha256(old).hexdigest()[:8]}.bak", old)
    writer.write(f"cases/{file.name}", text.encode())


def start_source(module: str, request: CaptureRequest | OpInfoRequest) -> "subprocess.Popen[bytes]":
    """Start a child process that runs ``module`` with ``request`` as its JSON argument. It sees no CUDA device."""
    command = module_command(module, msgspec.json.encode(request).decode())
    return subprocess.Popen(command, env={**torch_variables(), "CUDA_VISIBLE_DEVICES": ""})


def read_items(folder: Path) -> Iterator[CollectedItem]:
    """Yield the collected items in ``folder``, if it has any. A last line that was cut off is ignored."""
    with suppress(FileNotFoundError), (folder / ITEMS_FILE).open("rb") as file:
        yield from (item_decoder.decode(line) for line in file if line.endswith(b"\n"))


def kept_items(folder: Path) -> list[CollectedItem]:
    """Return the collected items in ``folder``, without the withdrawn cases and the ``Withdrawn`` items."""
    kept: dict[int, CollectedItem] = {}
    index_of_case: dict[str, int] = {}
    for index, item in enumerate(read_items(folder)):
        if isinstance(item, Withdrawn):
            del kept[index_of_case.pop(item.name)]
            continue
        kept[index] = item
        if isinstance(item, Found):
            index_of_case[item.name] = index
    return list(kept.values())


def store_collected(
    writer: Writer, collected: Collection, folders: Sequence[Path], origin: str, keeps_repeats: bool = False
) -> None:
    """Write the cases that were collected in ``folders`` as one suite, with their stored inputs.

    Args:
        writer: Writes into the store.
        collected: Names the suite's file. Its counts, notes and left-out calls are filled in here.
        folders: The temporary folders that the child processes wrote.
        origin: Says where the cases came from. It becomes the comment on the suite's first line.
        keeps_repeats: Keep cases that have different names but the same call. Otherwise only the first by name is kept.

    Raises:
        GoldensError: A child process reported an error. Nothing is written then.
    """
    found: list[tuple[Found, Path]] = []
    left_out: list[LeftOut] = []
    for folder in folders:
        for item in kept_items(folder):
            if isinstance(item, Found):
                found.append((item, folder))
            elif isinstance(item, LeftOut):
                left_out.append(item)
            elif isinstance(item, Note):
                if item.is_error:
                    raise GoldensError(item.text)
                collected.notes.append(item.text)
    kept: dict[str, Found] = {}
    stored_digests: set[str] = set()
    for case, folder in sorted(found, key=lambda pair: pair[0].name):
        if (first := kept.setdefault(case.name if keeps_repeats else case.hash, case)) is not case:
            left_out.append(LeftOut("a repeat", case.op, case.name, f"the same call as {first.name}"))
            continue
        for digest in set(case.inputs) - stored_digests:
            writer.write(input_file(digest), (folder / f"{digest}.h5").read_bytes())
            stored_digests.add(digest)
    for omission in left_out:
        collected.left_out[omission.kind].append(omission)
    collected.cases, collected.ops = len(kept), {case.op for case in kept.values()}
    if kept:
        text = "# " + "".join(filter(str.isprintable, origin)) + ".\n\n" + "".join(case.table for case in kept.values())
        write_suite(writer, collected.file, text)
