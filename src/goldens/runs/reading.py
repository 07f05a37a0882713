"""Reading run files: line by line, or as a ``Run`` that checks whether the results are complete.

A run file has one JSON object on each line: a header that lists the planned cases, the results, and a footer. A run may
be split into *shards*, each with its own header and footer. An *incident* is a crash that belongs to no single case.
Every command that takes a run reads it through this module.
"""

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
from goldens.model.identity import Code, describe_code, differing_code, identifying_entries, rewritten_files
from goldens.model.redaction import public_environment
from goldens.model.results import RUN_FORMAT, Environment, Footer, Header, Incident, Result

Line: TypeAlias = Header | Environment | Result | Incident | Footer
Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_decoder = msgspec.json.Decoder(Line)
_Decoded = TypeVar("_Decoded")
_BOM = b"\xef\xbb\xbf"  # the UTF-8 byte order mark, which some editors add


class _HeaderFormat(msgspec.Struct):
    """The header fields that every format version has. They are read first, to check the version."""

    type: str
    format: int


def is_run_file(path: Path) -> bool:
    """Return whether ``path`` is a file that starts like a run file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(64).removeprefix(_BOM).replace(b" ", b"").startswith(b'{"type":"header"')


def expand_paths(paths: Paths) -> list[Path]:
    """Return the files that ``paths`` name.

    Each path may be a file, a folder of ``.jsonl`` files, a glob pattern, or several of those joined by commas. A name
    that matches nothing is returned as it is. Raise ``GoldensError`` for a folder that has no ``.jsonl`` file.
    """
    found: list[Path] = []
    for given in [os.fspath(path) for path in ([paths] if isinstance(paths, (str, os.PathLike)) else paths)]:
        for part in [given] if os.path.exists(given) else given.split(","):
            pattern = os.path.join(glob.escape(part), "*.jsonl") if os.path.isdir(part) else part
            if os.path.isdir(part) and not glob.glob(pattern):
                raise GoldensError(f"{part} holds no run file; name a folder of .jsonl files, or the files")
            found += map(Path, [part] if os.path.isfile(part) else sorted(glob.glob(pattern)) or [part])
    return found


def read_lines(path: Path) -> Iterator[Line]:
    """Yield the lines of a run file, as ``read_as`` does. In paths, ``~`` becomes this machine's home folder."""
    return (with_paths_changed(line, os.path.expanduser) for line in read_as(path, _decoder))


def with_paths_changed(line: Line, change: Callable[[str], str]) -> Line:
    """Return ``line`` with ``change`` applied to its paths of the store, kernels, imports and loaded code."""
    if isinstance(line, Header):
        impl = {op: change(location) for op, location in line.impl.items()}
        line = replace(line, store=change(line.store), impl=impl, imports=tuple(map(change, line.imports)))
    if isinstance(line, (Header, Result)) and line.code:
        return replace(line, code=[replace(code, path=change(code.path)) for code in line.code])
    return line


def read_as(path: Path, decoder: "msgspec.json.Decoder[_Decoded]") -> Iterator[Header | _Decoded]:
    """Yield the header of a run file, and then each later line as ``decoder`` decodes it.

    Blank lines are ignored. So is a last line that was cut off, which makes the run read as unfinished. Raise
    ``Corrupt`` for any other damaged line, and ``GoldensError`` if the file cannot be opened or has an unknown format.
    """
    try:
        file = path.open("rb")
    except OSError as error:
        raise GoldensError(f"cannot read the run file {path} ({error.strerror}); check the path") from None
    with file:
        first = file.readline().removeprefix(_BOM)
        try:
            check_format(msgspec.json.decode(first, type=_HeaderFormat).format, RUN_FORMAT, str(path))
            yield _without_secrets(msgspec.json.decode(first, type=Header))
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
                yield _without_secrets(line)


def _without_secrets(line: _Decoded) -> _Decoded:
    """Hide possible secrets in a line's environment, in place. Release 1.1 and earlier wrote more variables' values."""
    if isinstance(line, (Header, Environment)):
        line.environment = public_environment(line.environment)
    return line


class Run:
    """One run: a run file, or several shards of the same run. ``goldens.replay`` returns this.

    The constructor reads the files once to count the results, which stay on disk until ``results`` is called. It raises
    ``GoldensError`` if a file is damaged, or if the files are not different shards of one run.

    Attributes:
        paths: The run files.
        headers: The header of each shard.
        incidents: The crashes that belong to no single case.
        counts: The number of results, by mode and then by status.
        gaps: A message for each reason why the run is incomplete.
        seconds: The duration of the slowest shard.
        blind: The number of results that were skipped because their golden is uninformative.
        outdated: The number of results whose golden has an older version of a rule.
        varying: The number of results whose repeated calls were all right, but gave different bits.
        timed: The number of results that have a time.
        ops_by_profile: For each precision profile, the number of failures that it would have passed, by op.
        failures: For each failing result, by its case and mode, its op and the file that holds it.
        has_modules: Whether a case was captured from a module of a model.
        environments: The environments of the nodes, by id.
    """

    def __init__(self, paths: Paths) -> None:
        self.paths = expand_paths(paths)
        self.headers: list[Header] = []
        self.incidents: list[Incident] = []
        self.counts: dict[str, Counter[str]] = {}
        self.gaps: list[str] = []
        self.seconds = 0.0
        self.blind = self.outdated = self.varying = self.timed = 0
        self.ops_by_profile: dict[str, Counter[str]] = defaultdict(Counter)
        self.failures: dict[tuple[str, str], tuple[str, Path]] = {}
        self.has_modules = False
        self._unchecked: set[str] = set()  # cases that were skipped although no policy asked for that
        self._passed_eagerly: set[str] = set()
        self._code: list[set[Code]] = []  # the loaded code of each shard
        self.environments: dict[str, dict[str, str]] = {}
        self._environments: list[dict[str, str]] = []  # all of them, since ids may repeat in joined or edited files
        self._kernel_use = model.KernelUse(())
        for path in self.paths:
            self._scan(path)
        if not self.headers:
            raise GoldensError("no run file was given")
        self._check_shards()

    @property
    def header(self) -> Header:
        """The header of the first shard."""
        return self.headers[0]

    @property
    def absent_shards(self) -> list[int]:
        """The numbers, counted from 1, of the run's shards that were not given."""
        present = {header.shard[0] for header in self.headers}
        return [shard for shard in range(1, min(self.header.shard[1], 10_000) + 1) if shard not in present]

    @property
    def code(self) -> set[Code]:
        """The packages and files that the workers of any shard loaded."""
        return set().union(*self._code)

    @cached_property
    def caveats(self) -> list[str]:
        """A message for each reason why these results cannot be trusted as a full check of one set of kernels.

        For example, a recorded case is in no case file, nothing passed in a mode, an ``--impl`` kernel was never
        judged, or the results come from different versions of the code.
        """
        lost = sorted({name for header in self.headers for name in header.lost})
        messages = [model.describe_lost(lost)] if lost else []
        messages += dict.fromkeys(message for header in self.headers for message in header.unused)
        messages += [model.describe_unchecked(sorted(self._unchecked))] if self._unchecked else []
        messages += map(model.describe_unchecked_mode, model.unchecked_modes(self.counts) if not self.gaps else ())
        return messages + self._kernel_use.problems() + list(self._mixed_versions())

    def _mixed_versions(self) -> Iterator[str]:
        """Yield a message if the results come from different environments, and one if from different code."""
        first, *others = map(identifying_entries, self._environments)
        if other := next((environment for environment in others if environment != first), None):
            yield f"the results come from unlike nodes ({describe_versions(first, other)}); replay all on one kind"
        names = {name for loaded in self._code for name in rewritten_files(loaded)}
        for pair in combinations(set(map(frozenset, self._code)), 2):
            names.update(differing_code(*pair))
        if names:
            yield f"the results come from different versions of {describe_code(sorted(names))}; replay all with one"

    @property
    def exit_code(self) -> int:
        """0 if everything given was checked and right, 1 if something was wrong, 2 if something went unchecked."""
        return 2 if self.gaps or self.caveats else model.exit_code(self.counts, len(self.incidents))

    def require_all_shards(self) -> "Run":
        """Add a message to ``gaps`` if a shard is absent, and return this run. This does not raise."""
        if absent := self.absent_shards:
            total = self.header.shard[1]
            self.gaps.append(
                f"shard {', '.join(f'{shard}/{total}' for shard in absent[:20])} is absent; give every shard's file"
            )
        return self

    def results(self) -> Iterator[Result]:
        """Read the results from disk, and yield them in the order of the files.

        A compiled failure gets a note if the same case passed in eager mode. Raise ``GoldensError`` if a file has been
        replaced by another run since this object was made.
        """
        for path in self.paths:
            for line in read_lines(path):
                if isinstance(line, Header) and _run_identity(line) not in map(_run_identity, self.headers):
                    raise GoldensError(f"{path} has been replaced by another run; give each replay its own --out")
                if isinstance(line, Result):
                    if (
                        line.mode != "eager"
                        and line.status in model.FAILING_STATUSES[:4]
                        and line.case in self._passed_eagerly
                    ):
                        line.notes = [*line.notes, f"eager passes and {line.mode} fails, which points at the compiler"]
                    yield line

    def _scan(self, path: Path) -> None:
        """Read one file, and add its lines to the counts. Raise ``Corrupt`` for a repeated or unplanned result."""
        outstanding: dict[str, set[str]] = {}  # by mode: the planned cases that have no result yet
        counted: Counter[str] = Counter()
        footer = None
        for line in read_lines(path):
            if isinstance(line, Header):  # shards may have been joined into one file
                if outstanding:
                    self._check_finished(path, outstanding, counted, footer)
                outstanding, counted, footer = (
                    {mode: set(cases) for mode, cases in line.planned.items()},
                    Counter(),
                    None,
                )
                self.counts |= {mode: Counter() for mode in line.planned if mode not in self.counts}
                line.planned = {mode: [] for mode in line.planned}  # the names are not kept, to save memory
                self._add_header(line)
            elif isinstance(line, Environment):
                self._add_environment(line.id, line.environment)
            elif isinstance(line, Result):
                if line.case not in outstanding.get(line.mode, ()):
                    raise Corrupt(f"{path} holds a repeated or unplanned result for {line.case}; replay again")
                outstanding[line.mode].remove(line.case)
                counted[line.status] += 1
                self.counts[line.mode][line.status] += 1
                self._code[-1].update(line.code)
                self.blind += line.blind
                self._unchecked.update([line.case] * line.unchecked)
                self.outdated += line.outdated
                self.varying += bool(line.variants)
                self.timed += bool(line.time)
                self.has_modules |= bool(line.module)
                if line.status in model.FAILING_STATUSES:
                    self.failures[line.case, line.mode] = line.op, path
                if line.profile and line.status == "fail":
                    self.ops_by_profile[line.profile][line.op] += 1
                self._kernel_use.add([line.op, *line.inner_ops], line.mode, model.kernel_coverage(line))
                if (line.mode, line.status) == ("eager", "pass"):
                    self._passed_eagerly.add(line.case)
            elif isinstance(line, Incident):
                counted["incident"] += 1
                self.incidents.append(line)
            elif isinstance(line, Footer):
                footer = line
        self._check_finished(path, outstanding, counted, footer)

    def _add_header(self, header: Header) -> None:
        if not self.headers:
            self._kernel_use = model.KernelUse(header.impl)
        self.headers.append(header)
        self._code.append(set(header.code))
        self._add_environment(header.environment_id, header.environment)

    def _add_environment(self, key: str, environment: dict[str, str]) -> None:
        self._environments.append(environment)
        self.environments[key] = environment

    def _check_finished(
        self, path: Path, outstanding: dict[str, set[str]], counted: Counter[str], footer: Footer | None
    ) -> None:
        """Add to ``gaps`` if a shard is unfinished or disagrees with its footer, and note its duration."""
        missing_count = sum(map(len, outstanding.values()))
        if missing_count or footer is None:
            self.gaps.append(
                f"{path} is unfinished, with {missing_count} results to go; continue it with `goldens replay --resume`"
            )
        elif footer.counts != counted:
            self.gaps.append(f"{path} has results that do not add up to its footer; copy it again, or replay again")
        self.seconds = max(self.seconds, footer.seconds if footer else 0.0)

    def _check_shards(self) -> None:
        """Raise ``GoldensError`` unless the headers are those of different shards of one run."""
        if not are_shards_of_one_run(self.headers):
            raise GoldensError(
                f"{', '.join(map(str, self.paths))} are not different shards of one run; "
                "give each shard once, all replayed with the same goldens, selection, policy and flags"
            )


def _run_identity(header: Header) -> tuple[str, ...]:
    """Return the header fields that tell one run from another that later wrote the same file."""
    return header.started, header.selection, header.settings, header.environment_id


def are_shards_of_one_run(headers: Iterable[Header]) -> bool:
    """Return whether ``headers`` have the same selection, settings and number of shards, and no shard twice."""
    listed = list(headers)
    are_alike = len({(header.selection, header.settings, header.shard[1]) for header in listed}) == 1
    return are_alike and len({header.shard for header in listed}) == len(listed)
