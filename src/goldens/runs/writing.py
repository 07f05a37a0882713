"""Writing a run file, and taking up an interrupted one."""

import hashlib
import json
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from goldens.errors import GoldensError
from goldens.model.changes import describe_versions
from goldens.model.identity import Code, describe_code, differing, identifying
from goldens.model.redaction import without_home
from goldens.model.results import Environment, Footer, Header, Incident, Result
from goldens.model.tasks import Ready
from goldens.runs.reading import Line, is_run_file, read_lines, with_paths_changed
from goldens.store.writer import check_replaceable, replacing

RUNS_FOLDER = Path("goldens-runs")
_encoder = msgspec.json.Encoder()
_SAVED_OUTPUT = re.compile(r"[0-9a-f]{12}-[0-9a-f]{6}-[a-z]+\.h5")


def _encode(line: Line) -> bytes:
    return _encoder.encode(with_paths_changed(line, without_home))


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(msgspec.to_builtins(value), sort_keys=True).encode()).hexdigest()[:16]


def default_path(shard: tuple[int, int], resume: bool) -> Path:
    suffix = f"-shard{shard[0]}of{shard[1]}" if shard[1] > 1 else ""
    if resume:
        earlier = (path for path in RUNS_FOLDER.glob(f"run-*{suffix}.jsonl") if suffix or "-shard" not in path.name)
        if (latest := max(earlier, default=None)) is None:
            raise GoldensError(f"there is no run to resume in {RUNS_FOLDER}; name its file with --out")
        return latest
    now = time.time()
    return (
        RUNS_FOLDER / f"run-{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}.{int(now % 1 * 1000):03}{suffix}.jsonl"
    )


def check_target(path: Path) -> None:
    check_replaceable(path, is_run_file, "a run file")


def code_of(path: Path) -> list[Code]:
    """All that an earlier run loaded."""
    lines = (line for line in read_lines(path) if isinstance(line, (Header, Result)))
    return list(dict.fromkeys(code for line in lines for code in line.code))


class RunWriter:
    def __init__(self, path: Path, header: Header, keep_bytes: int) -> None:
        self.path, self._header, self._room = path, header, keep_bytes
        self.done: set[tuple[str, str]] = set()
        self._outputs = path.with_name(f"{path.name.removesuffix('.jsonl')}.outputs")
        self._counts: Counter[str] = Counter()
        self._environments = {header.environment_id: header.environment}
        self._code = set(header.code)
        self._last_worker: Ready | None = None
        self._started = time.monotonic()

    def begin(self) -> None:
        with replacing(self.path) as file:
            file.write(_encode(self._header) + b"\n")
        for path in self._saved_outputs():
            path.unlink()
        with suppress(OSError):  # it is absent, or holds the user's own files too
            self._outputs.rmdir()

    def _saved_outputs(self) -> list[Path]:
        return [path for path in self._outputs.glob("*.h5") if _SAVED_OUTPUT.fullmatch(path.name)]

    def resume(self, is_reusable: Callable[[Result, set[tuple[str, str]]], bool]) -> None:
        """Keep the earlier lines. `is_reusable` is asked of each result, with the keys of all of them."""
        lines = read_lines(self.path)
        earlier = next(lines)
        assert isinstance(earlier, Header)
        self._check_same(earlier)
        if not earlier.code:  # goldens 1.0 did not say what its results came from
            return self.begin()
        # The header's code covers all the earlier lines', since the worker was asked about each.
        now = self._header
        header = replace(earlier, code=now.code, lost=now.lost, unused=now.unused, notes=now.notes)
        self._environments = {earlier.environment_id: earlier.environment}
        present = {(line.case, line.mode) for line in lines if isinstance(line, Result)}
        with replacing(self.path) as file:
            file.write(_encode(header) + b"\n")
            for line in read_lines(self.path):
                if isinstance(line, (Header, Footer)) or (isinstance(line, Result) and not is_reusable(line, present)):
                    continue
                if isinstance(line, Result):
                    self.done.add((line.case, line.mode))
                self._count(line)
                file.write(_encode(line) + b"\n")
        self._room -= sum(path.stat().st_size for path in self._saved_outputs())

    @contextmanager
    def appending(self) -> Iterator[None]:
        """The footer is written only if the block finishes."""
        with self.path.open("ab", buffering=0) as self._file:
            yield
            self.add(Footer(dict(self._counts), round(time.monotonic() - self._started, 2)))
            if not self.path.exists() or not os.path.samestat(self.path.stat(), os.fstat(self._file.fileno())):
                raise GoldensError(f"{self.path} was deleted or replaced while it was written; replay again")

    def add(self, line: Line) -> None:
        content = _encode(line) + b"\n"
        try:
            while content:
                content = content[self._file.write(content) :]
        except OSError as error:
            raise GoldensError(
                f"cannot write {self.path} ({error.strerror}); free some space, then use --resume"
            ) from None
        self._count(line)

    def add_result(self, result: Result, worker: Ready | None, outputs: bytes | None) -> None:
        if worker:
            result.node, result.environment = worker.node, self._environment_id(worker.environment)
            if worker is not self._last_worker:
                result.code, self._last_worker = worker.code + result.code, worker
        result.code = [code for code in dict.fromkeys(result.code) if code not in self._code]
        self._code.update(result.code)
        if outputs and len(outputs) <= self._room:
            name = f"{result.hash[:12]}-{digest_of(result.case)[:6]}-{result.mode}.h5"
            with replacing(self._outputs / name) as file:
                file.write(outputs)
            self._room -= len(outputs)
            result.saved = f"{self._outputs.name}/{name}"
        self.add(result)

    def _environment_id(self, environment: dict[str, str]) -> str:
        for key, known in self._environments.items():
            if known == environment:
                return key
        self.add(Environment(digest_of(environment), environment))
        return digest_of(environment)

    def _count(self, line: Line) -> None:
        if isinstance(line, (Result, Incident)):
            self._counts[line.status if isinstance(line, Result) else "incident"] += 1
        elif isinstance(line, Environment):
            self._environments[line.id] = line.environment

    def _check_same(self, earlier: Header) -> None:
        now = self._header
        environments = identifying(earlier.environment), identifying(now.environment)
        changed = differing(code_of(self.path), now.code)
        differences = {
            "the selected cases, modes or goldens differ": earlier.selection != now.selection,
            "the shard differs": earlier.shard != now.shard,
            "the device, policy, kernels or flags differ": earlier.settings != now.settings,
            f"the code of {describe_code(changed)} has changed": bool(changed),
            f"the environment differs ({describe_versions(*environments)})": environments[0] != environments[1],
        }
        for cause, differs in differences.items():
            if differs:
                raise GoldensError(f"cannot resume {self.path}: {cause}; replay without --resume to start again")
