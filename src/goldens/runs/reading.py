"""Reading a run back: one file, or its shards together."""

import glob
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import TypeAlias, TypeVar

import msgspec
from msgspec.structs import replace

from goldens.errors import Corrupt, GoldensError, check_format
from goldens.model import results as model
from goldens.model.changes import describe_versions
from goldens.model.identity import Code, describe_code, differing, identifying, rewritten
from goldens.model.redaction import public_environment
from goldens.model.results import RUN_FORMAT, Environment, Footer, Header, Incident, Result

Line: TypeAlias = Header | Environment | Result | Incident | Footer
Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_decoder = msgspec.json.Decoder(Line)
_Decoded = TypeVar("_Decoded")
_BOM = b"\xef\xbb\xbf"


class _HeaderStart(msgspec.Struct):
    type: str
    format: int


def is_run_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(64).removeprefix(_BOM).replace(b" ", b"").startswith(b'{"type":"header"')


def expand(paths: Paths) -> list[Path]:
    """Each path may also be a folder of run files, a pattern, or several joined by commas."""
    found: list[Path] = []
    for given in [os.fspath(path) for path in ([paths] if isinstance(paths, (str, os.PathLike)) else paths)]:
        for part in [given] if os.path.exists(given) else given.split(","):
            pattern = os.path.join(glob.escape(part), "*.jsonl") if os.path.isdir(part) else part
            if os.path.isdir(part) and not glob.glob(pattern):
                raise GoldensError(f"{part} holds no run file; name a folder of .jsonl files, or the files")
            found += map(Path, [part] if os.path.isfile(part) else sorted(glob.glob(pattern)) or [part])
    return found


def read_lines(path: Path) -> Iterator[Line]:
    """Read a run file. Its paths come with this machine's home folder in place of `~`."""
    return (with_paths_changed(line, os.path.expanduser) for line in read_as(path, _decoder))


def with_paths_changed(line: Line, change: Callable[[str], str]) -> Line:
    """Return a line whose paths of the store, kernels, imports and loaded code have gone through `change`."""
    if isinstance(line, Header):
        impl = {op: change(where) for op, where in line.impl.items()}
        line = replace(line, store=change(line.store), impl=impl, imports=tuple(map(change, line.imports)))
    if isinstance(line, (Header, Result)) and line.code:
        return replace(line, code=[replace(code, path=change(code.path)) for code in line.code])
    return line


def read_as(path: Path, decoder: "msgspec.json.Decoder[_Decoded]") -> Iterator[Header | _Decoded]:
    """A last line that was cut off is left out, so the run just reads as unfinished."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise GoldensError(f"cannot read the run file {path} ({error.strerror}); check the path") from None
    with file:
        first = file.readline().removeprefix(_BOM)
        try:
            check_format(msgspec.json.decode(first, type=_HeaderStart).format, RUN_FORMAT, str(path))
            yield _made_public(msgspec.json.decode(first, type=Header))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise Corrupt(f"{path} is not a run file, or its header is damaged ({error}); replay again") from None
        for number, text in enumerate(file, 2):
            try:
                line = decoder.decode(text)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                if text.strip() and text.endswith(b"\n"):
                    raise Corrupt(
                        f"{path}, line {number}, is damaged ({error}); copy it again, or replay again"
                    ) from None
            else:
                yield _made_public(line)


def _made_public(line: _Decoded) -> _Decoded:
    """Releases before 1.2 wrote the values of more variables."""
    if isinstance(line, (Header, Environment)):
        line.environment = public_environment(line.environment)
    return line


class Run:
    """A run file, or all the shards of one run. Results stay on the disk until they are asked for."""

    def __init__(self, paths: Paths) -> None:
        self.paths = expand(paths)
        self.headers: list[Header] = []
        self.incidents: list[Incident] = []
        self.counts: dict[str, Counter[str]] = {}
        self.gaps: list[str] = []  # why the run is not whole
        self.seconds = 0.0
        self.blind = self.outdated = self.varying = self.timed = 0  # results
        self.ops_by_profile: dict[str, Counter[str]] = defaultdict(Counter)  # the failures that it would have passed
        self._unchecked: set[str] = set()  # cases with a skip that nobody asked for
        self._passed_eagerly: set[str] = set()
        self._code: list[set[Code]] = []  # by header
        self.environments: dict[str, dict[str, str]] = {}  # by id
        self._environments: list[dict[str, str]] = []  # ids may repeat in files that were joined or edited
        self._kernel_use = model.KernelUse(())
        for path in self.paths:
            self._scan(path)
        if not self.headers:
            raise GoldensError("no run file was given")
        self._check_shards()

    @property
    def header(self) -> Header:
        return self.headers[0]

    @property
    def absent_shards(self) -> list[int]:
        present = {header.shard[0] for header in self.headers}
        return [shard for shard in range(1, min(self.header.shard[1], 10_000) + 1) if shard not in present]

    @property
    def code(self) -> set[Code]:
        return set().union(*self._code)

    @cached_property
    def doubts(self) -> list[str]:
        """Why the results that are here do not vouch for all that was asked, or not for one kernel."""
        lost = sorted({name for header in self.headers for name in header.lost})
        doubts = [model.describe_lost(lost)] if lost else []
        doubts += dict.fromkeys(message for header in self.headers for message in header.unused)
        doubts += [model.describe_unchecked(sorted(self._unchecked))] if self._unchecked else []
        doubts += map(model.describe_idle, model.idle_modes(self.counts) if not self.gaps else ())
        return doubts + self._kernel_use.problems() + list(self._mixtures())

    def _mixtures(self) -> Iterator[str]:
        first, *others = map(identifying, self._environments)
        if other := next((it for it in others if it != first), None):
            yield f"the results come from unlike nodes ({describe_versions(first, other)}); replay all on one kind"
        names = {name for loaded in self._code for name in rewritten(loaded)}
        for pair in combinations(set(map(frozenset, self._code)), 2):
            names.update(differing(*pair))
        if names:
            yield f"the results come from different versions of {describe_code(sorted(names))}; replay all with one"

    @property
    def exit_code(self) -> int:
        """0 if everything given was checked and right, 1 if something was wrong, 2 if something went unchecked."""
        return 2 if self.gaps or self.doubts else model.exit_code(self.counts, len(self.incidents))

    def require_all_shards(self) -> "Run":
        if absent := self.absent_shards:
            total = self.header.shard[1]
            self.gaps.append(
                f"shard {', '.join(f'{it}/{total}' for it in absent[:20])} is absent; give every shard's file"
            )
        return self

    def results(self) -> Iterator[Result]:
        for path in self.paths:
            for line in read_lines(path):
                if isinstance(line, Header) and _origin(line) not in map(_origin, self.headers):
                    raise GoldensError(f"{path} has been replaced by another run; give each replay its own --out")
                if isinstance(line, Result):
                    if line.mode != "eager" and line.status in model.WRONG[:4] and line.case in self._passed_eagerly:
                        line.notes = [*line.notes, f"eager passes and {line.mode} fails, which points at the compiler"]
                    yield line

    def _scan(self, path: Path) -> None:
        waiting: dict[str, set[str]] = {}
        counted: Counter[str] = Counter()
        footer = None
        for line in read_lines(path):
            if isinstance(line, Header):  # shards may have been joined into one file
                if waiting:
                    self._check_finished(path, waiting, counted, footer)
                waiting, counted, footer = {mode: set(cases) for mode, cases in line.planned.items()}, Counter(), None
                self.counts |= {mode: Counter() for mode in line.planned if mode not in self.counts}
                line.planned = {mode: [] for mode in line.planned}
                self._begin(line)
            elif isinstance(line, Environment):
                self._add_environment(line.id, line.environment)
            elif isinstance(line, Result):
                if line.case not in waiting.get(line.mode, ()):
                    raise Corrupt(f"{path} holds a repeated or unplanned result for {line.case}; replay again")
                waiting[line.mode].remove(line.case)
                counted[line.status] += 1
                self.counts[line.mode][line.status] += 1
                self._code[-1].update(line.code)
                self.blind += line.blind
                self._unchecked.update([line.case] * line.unchecked)
                self.outdated += line.outdated
                self.varying += bool(line.variants)
                self.timed += bool(line.time)
                if line.profile and line.status == "fail":
                    self.ops_by_profile[line.profile][line.op] += 1
                self._kernel_use.add([line.op, *line.inner_ops], line.mode, model.kind_of_trial(line))
                if (line.mode, line.status) == ("eager", "pass"):
                    self._passed_eagerly.add(line.case)
            elif isinstance(line, Incident):
                counted["incident"] += 1
                self.incidents.append(line)
            elif isinstance(line, Footer):
                footer = line
        self._check_finished(path, waiting, counted, footer)

    def _begin(self, header: Header) -> None:
        if not self.headers:
            self._kernel_use = model.KernelUse(header.impl)
        self.headers.append(header)
        self._code.append(set(header.code))
        self._add_environment(header.environment_id, header.environment)

    def _add_environment(self, key: str, environment: dict[str, str]) -> None:
        self._environments.append(environment)
        self.environments[key] = environment

    def _check_finished(
        self, path: Path, waiting: dict[str, set[str]], counted: Counter[str], footer: Footer | None
    ) -> None:
        left = sum(map(len, waiting.values()))
        if left or footer is None:
            self.gaps.append(
                f"{path} is unfinished, with {left} results to go; continue it with `goldens replay --resume`"
            )
        elif footer.counts != counted:
            self.gaps.append(f"{path} has results that do not add up to its footer; copy it again, or replay again")
        self.seconds = max(self.seconds, footer.seconds if footer else 0.0)

    def _check_shards(self) -> None:
        if not are_shards_of_one_run(self.headers):
            raise GoldensError(
                f"{', '.join(map(str, self.paths))} are not different shards of one run; "
                "give each shard once, all replayed with the same goldens, selection, policy and flags"
            )


def _origin(header: Header) -> tuple[str, ...]:
    return header.started, header.selection, header.settings, header.environment_id


def are_shards_of_one_run(headers: Iterable[Header]) -> bool:
    listed = list(headers)
    alike = len({(it.selection, it.settings, it.shard[1]) for it in listed}) == 1
    return alike and len({it.shard for it in listed}) == len(listed)
