"""The work of ``goldens generate --programs``: build the programs, check each one, and write them as a suite."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from goldens.engine.collecting import new_suite_path, write_suite
from goldens.engine.progress import Progress
from goldens.errors import GoldensError
from goldens.model.traits import GENERATED_TAG
from goldens.mutation.generate import origins
from goldens.mutation.mutable_call import MutableCall
from goldens.mutation.programs import samples, themes
from goldens.mutation.programs.builder import Builder, Unfit
from goldens.mutation.suite_text import case_as_toml, suite_text
from goldens.mutation.validator import SerializedCase, Validator
from goldens.store.writer import Writer
from goldens.workers.clients import WorkerClient, WorkerClients

# A dtype that is listed twice is twice as likely. Ascend chips have little support for float64 and complex numbers.
_DEFAULT_DTYPES = (*["float32"] * 8, *["int64"] * 3, "int32", "float16", "bfloat16", "int8", "uint8", "bool")
_MAX_TRIES = 60  # for one program
_WORKER_ELEMENTS = 2**20  # sets the worker's memory limit. The builder has a far lower limit for each tensor.


@dataclass
class ProgramSuite:
    """The outcome of `generate --programs`."""

    file: Path
    cases: int = 0
    themes: Counter[str] = field(default_factory=Counter)  # the number of programs with each theme
    left_out: Counter[str] = field(default_factory=Counter)  # the number of rejected programs, by rejection reason
    examples: dict[str, str] = field(default_factory=dict)  # the first message for each rejection reason

    def lines(self, everything: bool) -> Iterator[str]:
        """Yield the summary to print. With ``everything``, each rejection reason has an example."""
        yield from (f"{count:6,}  program:{theme}" for theme, count in sorted(self.themes.items()))
        for kind, count in sorted(self.left_out.items()):
            yield f"left out, {kind}: {count:,}" + f", such as: {self.examples[kind]}" * everything
        yield f"wrote {self.cases:,} programs to {self.file}; run `goldens record`"


@dataclass
class Subject:
    """What a program must contain, for ``--op`` or ``--from``. An empty subject allows any program."""

    name: str = ""
    ops: frozenset[str] = frozenset()  # one of these ops from the tables of steps
    calls: Sequence[MutableCall] = ()  # or one of these sample calls


@dataclass
class BuiltProgram:
    """A program that makes a sound case, and the complete programs that were rejected before it."""

    serialized: SerializedCase
    themes: list[str]
    rejected: list[tuple[str, str]]  # the reason and the message for each


def write_programs(
    writer: Writer,
    clients: WorkerClients,
    plain_clients: WorkerClients,
    suite: str,
    force: bool,
    count: int,
    ops: Sequence[str],
    selects: Sequence[str],
    dtypes: Sequence[str],
    seed: int,
    progress: Progress,
) -> ProgramSuite:
    """Generate ``count`` different programs, and write them as the new ``suite`` of the writer's store.

    Args:
        writer: Writes into the store.
        clients: The CPU workers that try each call.
        plain_clients: The workers with ATen's scalar kernels. A program is left out if they disagree with the others.
        suite: The name of the suite.
        force: Allow an existing suite to be replaced.
        count: The number of programs. A lower count gives the first of the same programs.
        ops: Patterns for ops. Each program then has an op that one of them matches, and they take turns.
        selects: Suites or cases of the store. Each program is then built around one of their calls.
        dtypes: The dtypes of the data. An empty list takes the usual ones.
        seed: The random seed. Each program gets its own generator, seeded from this and its number.
        progress: Receives progress updates.

    Raises:
        GoldensError: An argument is invalid, or no valid program has the given op and dtypes.
    """
    if count < 1:
        raise GoldensError("--programs must be at least 1")
    written = ProgramSuite(new_suite_path(writer.store, suite, force))
    (subjects,) = clients.map(lambda client, name: _subjects(client, writer, name, ops, selects), [suite])

    def build(client: WorkerClient, number: int) -> BuiltProgram:
        validator = Validator(client, None, _WORKER_ELEMENTS, plain_clients.client_of_this_thread())
        return build_program(validator, Random(f"{seed} {number}"), dtypes, subjects[number % len(subjects)])

    tables: dict[str, str] = {}  # each case's TOML text, by case hash
    progress.begin("generating", count)
    tried = 0
    while missing := count - len(tables):  # this repeats only if two programs were the same
        if tried > _MAX_TRIES * count:
            raise GoldensError(f"only {len(tables):,} different programs came of it; lower --programs, or widen --op")
        for built in clients.map(build, range(tried, tried + missing)):
            for kind, message in built.rejected:
                written.left_out[kind] += 1
                written.examples.setdefault(kind, message)
            if (digest := built.serialized.case.hash) not in tables:
                tags = [GENERATED_TAG, *(f"program:{theme}" for theme in built.themes)]
                tables[digest] = case_as_toml(built.serialized, f"program.{len(tables):04}", tags)
                writer.add_inputs(built.serialized.files)
                written.themes.update(built.themes)
                progress.advance()
        tried += missing
    written.cases = len(tables)
    write_suite(writer, written.file, suite_text(f"Generated with seed {seed}", tables.values(), None))
    return written


def build_program(validator: Validator, random: Random, dtypes: Sequence[str], subject: Subject) -> BuiltProgram:
    """Build random programs with ``subject`` until one makes a sound case. Raise ``GoldensError`` if none does."""
    rejected: list[tuple[str, str]] = []
    refusal = ""
    for attempt in range(_MAX_TRIES):
        builder = Builder(validator, random, dtypes or _DEFAULT_DTYPES, subject.ops)
        try:
            names = _add_calls(builder, subject, attempt)
            call = builder.finish()
        except Unfit as unfit:
            refusal = str(unfit) or refusal
            continue
        finally:
            rejected += builder.crashes
        if builder.lacks_wanted_op:
            continue
        outcome, serialized = validator.validate(call)
        if serialized:
            return BuiltProgram(serialized, names, rejected)
        rejected.append((outcome.kind, outcome.reason))
    wanted = f" with {subject.name}" * bool(subject.name) + f" in {', '.join(dtypes)}" * bool(dtypes)
    reason = rejected[-1][1] if rejected else refusal or "no step fits"
    raise GoldensError(f"found no valid program{wanted} ({reason}); choose another --op or --dtype")


def _add_calls(builder: Builder, subject: Subject, attempt: int) -> list[str]:
    """Fill the empty ``builder``, and return the names of the themes. Raise ``Unfit`` if that does not work out."""
    if subject.calls:
        samples.add_sample(builder, builder.pick(*subject.calls))
        return ["sample"]
    if subject.ops and attempt % 3 == 2:  # the themes reach some ops only rarely
        themes.add_steps_around(builder, themes.ALL_STEPS)
        return ["op"]
    return themes.add_themes(builder)


def _subjects(
    client: WorkerClient, writer: Writer, suite: str, patterns: Sequence[str], selects: Sequence[str]
) -> list[Subject]:
    """Return the subjects for the op ``patterns`` and the ``selects`` of the store's cases. There is at least one.

    A pattern takes its ops from the tables of steps if it can, and otherwise from OpInfo or the store. Raise
    ``GoldensError`` if it matches nothing, or if the samples come from ``suite``, which is about to be replaced.
    """
    subjects, unknown = [], []
    for pattern in () if selects else patterns:
        if matched := frozenset(op for op in themes.ALL_STEPS.ops if origins.matches_op(pattern, op)):
            subjects.append(Subject(pattern, ops=matched))
        else:
            unknown.append(pattern)
    found = origins.find_in_store(writer.store, selects, patterns) if selects else []
    found += origins.find_in_opinfo(client, writer.store, unknown) if unknown else []
    for origin in found:
        if suite in origin.suites:
            raise GoldensError(f"it starts from the suite {suite}, which would be lost; name another with --suite")
        if not (calls := samples.usable_samples(origin.load_calls(client), origin.only_in_place)):
            raise GoldensError(
                f"{origin.name} has no small, plain call that the CPU computes, so it cannot be part of a program; "
                "leave it out with --op, or write such a case and name it with --from"
            )
        subjects.append(Subject(origin.name, calls=calls))
    return subjects or [Subject()]
