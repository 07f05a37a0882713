"""Suites from what users already have. A child process finds the calls; this files them in the store."""

import os
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from goldens.arrays import dtypes
from goldens.errors import GoldensError
from goldens.model.harvesting import FINDS_FILE, CaptureOrder, Find, Found, LeftOut, Note, OpInfoOrder, Step
from goldens.model.tasks import Setup
from goldens.store.store import Store, check_name, input_file
from goldens.store.writer import Writer
from goldens.suites.catalog import suite_files
from goldens.workers import capacity
from goldens.workers.process import module_command, torch_variables
from goldens.workflows.options import check_jobs
from goldens.workflows.progress import Progress

_decoder = msgspec.json.Decoder(Find)
_MOST_OPINFO_JOBS = 8


@dataclass
class Harvest:
    file: Path
    cases: int = 0
    ops: set[str] = field(default_factory=set)
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    left_out_ops: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    exit_code: int = 0

    def by_op(self, kind: str) -> list[str]:
        return [", ".join(f"{op} ({count})" for op, count in sorted(self.left_out_ops[kind].items()))]


def capture(
    store: Store,
    suite: str,
    force: bool,
    script: Sequence[str],
    ops: list[str],
    limit: int,
    max_stored_megabytes: float,
) -> Harvest:
    if not script or not os.path.isfile(script[0]):
        raise GoldensError(
            f"{script[0] + ' is not a file' if script else 'no script was given'}; end with -- SCRIPT.py [ARGS]"
        )
    if limit < 1 or not 0 <= max_stored_megabytes < 1e12:
        raise GoldensError("--limit must be at least 1, and --max-stored a size in megabytes")
    with Writer(store) as writer, tempfile.TemporaryDirectory(prefix="goldens-") as folder:
        harvest = Harvest(_suite_path(store, suite, force))
        order = CaptureOrder(folder, suite, list(script), ops, limit, int(max_stored_megabytes * 2**20))
        with _start("goldens.execution.harvest.capture", order) as child:
            try:
                child.wait()
            except KeyboardInterrupt:  # the script gets it too, and what it did so far is worth keeping
                with suppress(subprocess.TimeoutExpired):
                    child.wait(2)
                child.kill()
        if child.returncode and harvest.file.exists():
            raise GoldensError(
                f"{script[0]} failed with status {child.returncode}, so {harvest.file} stays as it was; "
                "mend the script, or name a new suite to keep the calls that it makes until then"
            )
        if child.returncode:
            harvest.exit_code = 1
            harvest.problems.append(f"{script[0]} failed with status {child.returncode}; its calls until then are kept")
        _file_away(writer, harvest, [Path(folder)], f"Captured from {Path(script[0]).name}")
    return harvest


def opinfo(
    store: Store,
    suite: str,
    force: bool,
    ops: list[str],
    dtype_names: list[str],
    grad: bool,
    limit: int | None,
    jobs: int | None,
    progress: Progress,
) -> Harvest:
    check_jobs(jobs)
    if limit is not None and limit < 1:
        raise GoldensError("--limit must be at least 1")
    wanted = list(
        dict.fromkeys(dtypes.canonical(name) for names in dtype_names or ["float32"] for name in names.split(","))
    )
    few = 0 < len(ops) < 20 and "*" not in "".join(ops)
    parts = jobs or (1 if few else min(_MOST_OPINFO_JOBS, capacity.default_jobs(Setup(), 1, 1 << 30)))
    with Writer(store) as writer, ExitStack() as stack:
        harvest = Harvest(_suite_path(store, suite, force))
        folders = [Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="goldens-"))) for _ in range(parts)]
        children = []
        for part, folder in enumerate(folders):
            order = OpInfoOrder(str(folder), suite, ops, wanted, grad, limit, part, parts)
            children.append(stack.enter_context(_start("goldens.execution.harvest.opinfo", order)))
            stack.callback(children[-1].kill)
        _follow(children, folders, progress)
        for child, folder in zip(children, folders):
            if child.returncode:
                last = [find.op for find in _finds(folder) if isinstance(find, Step)][-1:] or ["start-up"]
                raise GoldensError(
                    f"reading OpInfo ended with status {child.returncode} at {last[0]}; leave it out with --op"
                )
        _file_away(writer, harvest, folders, "From PyTorch's OpInfo samples")
    return harvest


def _suite_path(store: Store, suite: str, force: bool) -> Path:
    name = f"cases/{check_name(suite, 'suite')}.toml"
    for other, file in suite_files(store).items():
        if other.casefold() == suite.casefold() and not (force and file == name):
            remedy = "choose another name" + ", or replace it with --force" * (file == name)
            raise GoldensError(f"{store.label(file)} exists; {remedy}")
    return store.path / name


def _start(module: str, order: CaptureOrder | OpInfoOrder) -> "subprocess.Popen[bytes]":
    command = module_command(module, msgspec.json.encode(order).decode())
    return subprocess.Popen(command, env={**torch_variables(), "CUDA_VISIBLE_DEVICES": ""})


def _follow(children: Sequence["subprocess.Popen[bytes]"], folders: Sequence[Path], progress: Progress) -> None:
    offsets, begun = [0] * len(folders), False
    while any(child.poll() is None for child in children):
        time.sleep(0.2)
        for index, path in enumerate(folder / FINDS_FILE for folder in folders):
            with suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(offsets[index])
                for line in (line for line in file if line.endswith(b"\n")):
                    offsets[index] += len(line)
                    if isinstance(step := _decoder.decode(line), Step):
                        if not begun:
                            begun = True
                            progress.begin("reading OpInfo", step.total)
                        progress.advance()


def _finds(folder: Path) -> Iterator[Find]:
    with suppress(FileNotFoundError), (folder / FINDS_FILE).open("rb") as file:
        yield from (_decoder.decode(line) for line in file if line.endswith(b"\n"))


def _file_away(writer: Writer, harvest: Harvest, folders: Sequence[Path], origin: str) -> None:
    found: list[tuple[Found, Path]] = []
    left_out: list[LeftOut] = []
    for folder in folders:
        for find in _finds(folder):
            if isinstance(find, Found):
                found.append((find, folder))
            elif isinstance(find, LeftOut):
                left_out.append(find)
            elif isinstance(find, Note):
                if find.is_error:
                    raise GoldensError(find.text)
                harvest.notes.append(find.text)
    kept: dict[str, Found] = {}
    stored: set[str] = set()
    for case, folder in sorted(found, key=lambda pair: pair[0].name):
        if (twin := kept.setdefault(case.hash, case)) is not case:
            left_out.append(LeftOut("a repeat", case.op, case.name, f"the same call as {twin.name}"))
            continue
        for digest in set(case.inputs) - stored:
            writer.write(input_file(digest), (folder / f"{digest}.h5").read_bytes())
            stored.add(digest)
    for item in left_out:
        harvest.left_out[item.kind].append(f"{item.what}: {item.reason}")
        harvest.left_out_ops[item.kind][item.op] += 1
    harvest.cases, harvest.ops = len(kept), {case.op for case in kept.values()}
    if kept:
        text = "# " + "".join(filter(str.isprintable, origin)) + ".\n\n" + "".join(case.table for case in kept.values())
        writer.write(f"cases/{harvest.file.name}", text.encode())
