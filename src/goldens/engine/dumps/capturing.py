"""`goldens capture --dump`: writes the API calls in msprobe's dumps as a suite.

Every call becomes a case of its own, also if it repeats another, because each has its own result to be judged. A worker
tries each case on the CPU, so that the suite has none that `record` would refuse.
"""

import math
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec

from goldens.engine import options
from goldens.engine.collecting import Collection, new_suite_path, store_collected
from goldens.engine.dumps.calls import DumpedCall, dumped_call
from goldens.engine.dumps.names import op_of
from goldens.engine.dumps.reading import Dump, find_dumps, has_values, tensor_nodes
from goldens.engine.progress import Progress
from goldens.errors import GoldensError, Unrecordable
from goldens.model.collection import ITEMS_FILE, Found, LeftOut
from goldens.model.ops import short_name
from goldens.model.patterns import compile_wildcard
from goldens.model.tasks import Blob, CheckTask, Died, DryRunResult, Recorded, RecordTask, Refused, Setup
from goldens.store.golden_file import write_input
from goldens.store.store import Store, input_file
from goldens.store.writer import Writer
from goldens.suites.toml_suite import render_case
from goldens.workers.clients import WorkerClient

_MEGABYTE = 2**20
_MAX_PROBLEMS = 20


def capture_dump(
    store: Store,
    suite: str,
    force: bool,
    path: Path,
    ops: Sequence[str],
    limit: int | None,
    max_stored: float | None,
    max_size: float,
    progress: Progress,
) -> Collection:
    """Write the calls in the dumps at or under ``path`` as the new ``suite`` of ``store``.

    Args:
        store: The store to write into.
        suite: The name of the suite.
        force: Allow an existing suite to be replaced.
        path: A folder at or above one or more ``dump.json``.
        ops: Patterns for the ops to keep. An empty list keeps all.
        limit: The most cases for each op and pass, or None for no limit.
        max_stored: The size in megabytes of the largest tensor that keeps its real values, or None for no limit.
        max_size: The most megabytes that all the cases' inputs and results may take.
        progress: Receives progress updates.

    Returns:
        What was written and left out. If a dump is damaged, its readable calls are kept, and ``exit_code`` is 1.

    Raises:
        GoldensError: An argument is invalid, there is no dump of API calls, or the cases are above ``max_size``.
    """
    max_stored = math.inf if max_stored is None else max_stored
    if (limit is not None and limit < 1) or not (max_stored >= 0 and max_size >= 0):
        raise GoldensError("--limit must be at least 1, and --max-stored and --max-size sizes in megabytes")
    collected, dumps = Collection(new_suite_path(store, suite, force)), find_dumps(path)
    if not any(dump.calls for dump in dumps):
        causes = [message for dump in dumps for message in (dump.damage, *dump.notes()) if message]
        raise GoldensError("\n".join(causes) or f"{path} has no call of torch's API; dump with the level L1 or mix")
    calls = [(dump, name) for dump in dumps for name in dump.calls if not ops or _is_selected(name, ops)]
    with (
        Writer(store) as writer,
        tempfile.TemporaryDirectory(prefix="goldens-") as folder,
        WorkerClient(Setup(), options.RECORD_TIMEOUT) as client,
    ):
        collector = _Collector(suite, Path(folder), client, limit or math.inf, max_stored * _MEGABYTE, max_size)
        progress.begin("checking", len(calls))
        for dump, name in calls:
            collector.add(dump, name)
            progress.advance()
        (Path(folder) / ITEMS_FILE).write_bytes(msgspec.json.Encoder().encode_lines(collector.items))
        origin = f"Captured from the dump {path.resolve().name}"
        store_collected(writer, collected, [Path(folder)], origin, keeps_repeats=True)
    problems = [dump.damage for dump in dumps if dump.damage] + collector.problems
    if len(problems) > _MAX_PROBLEMS:
        problems[_MAX_PROBLEMS:] = [f"... and {len(problems) - _MAX_PROBLEMS:,} more damaged parts of the dump"]
    collected.problems, collected.exit_code = problems, int(bool(problems))
    collected.notes += [note for dump in dumps for note in dump.notes()] + _summary(dumps, collector.tags)
    return collected


def _is_selected(name: str, patterns: Sequence[str]) -> bool:
    """Return whether an `--op` pattern matches the call ``name``: its op, its function, or its name in the dump."""
    op = op_of(name)
    op_names = op, op.replace("torch.nn.functional", "F"), short_name(op), f"torch.{short_name(op)}"
    names = *op_names, name, name.rsplit(".", 2)[0]
    return any(compile_wildcard(pattern).fullmatch(text) for pattern in patterns for text in names)


class _Collector:
    """Makes and checks the cases one by one, and writes their stored inputs into ``folder``.

    Attributes:
        items: A ``Found`` or a ``LeftOut`` for each call.
        problems: A message for each call that is damaged.
        tags: The number of cases that have each tag.
    """

    def __init__(
        self, suite: str, folder: Path, client: WorkerClient, limit: float, max_stored_bytes: float, max_size: float
    ) -> None:
        self._suite, self._folder, self._client = suite, folder, client
        self._limit, self._max_stored_bytes, self._max_size = limit, max_stored_bytes, max_size
        self.items: list[Found | LeftOut] = []
        self.problems: list[str] = []
        self.tags: Counter[str] = Counter()
        self._kept: Counter[tuple[str, str]] = Counter()  # by op and pass
        self._checked: dict[str, DryRunResult] = {}  # by case hash
        self._bytes = 0

    def add(self, dump: Dump, name: str) -> None:
        """Make the case for the call ``name`` of ``dump``, or note why there is none."""
        op, case_name = op_of(name), dump.case_name(name)
        group = op, name.rpartition(".")[2]
        try:
            if self._kept[group] >= self._limit:
                raise Unrecordable("past the limit", "--limit keeps the first calls of each op")
            call = dumped_call(self._suite, dump, name, self._max_stored_bytes)
            self._read_results(dump, call)
        except Unrecordable as error:
            self.items.append(LeftOut(error.kind, op, case_name, str(error)))
            return
        except GoldensError as error:
            self.items.append(LeftOut("damaged", op, case_name, "its entry or one of its inputs cannot be read"))
            self.problems.append(f"{case_name}: {error}")
            return
        if call.case.hash not in self._checked:
            self._checked[call.case.hash] = self._check(call)
        if (outcome := self._checked[call.case.hash]).kind:
            first_clause = outcome.reason.partition("\n")[0].partition("; ")[0]
            self.items.append(LeftOut(outcome.kind, op, case_name, first_clause))
            return
        self._kept[group] += 1
        self.tags.update(call.case.tags)
        self.items.append(Found(case_name, call.case.hash, op, render_case(call.fields), call.case.stored_inputs))

    def _read_results(self, dump: Dump, call: DumpedCall) -> None:
        """Add a problem if a saved result of ``call`` is damaged. Its case can still be replayed on a device.

        Raises ``Unrecordable`` if msprobe left out a result, or a part of one, by design.
        """
        try:
            for node in filter(has_values, tensor_nodes(call.results)):
                dump.tensor(node)
        except Unrecordable:
            raise
        except GoldensError as error:
            self.problems.append(f"{call.fields['name']} is a case, but its result cannot be judged: {error}")

    def _check(self, call: DumpedCall) -> DryRunResult:
        """Write the stored inputs of ``call``, and return why `record` would refuse it, or an empty result.

        Raises ``GoldensError`` if the cases so far are above the limit on their size.
        """
        paths = {digest: self._folder / f"{digest}.h5" for digest in call.case.stored_inputs}
        new_inputs = {digest: call.stored[digest] for digest, path in paths.items() if not path.exists()}
        self._bytes += sum(values.nbytes for values in new_inputs.values()) + call.result_bytes
        if self._bytes > self._max_size * _MEGABYTE:
            raise GoldensError(
                f"by {call.fields['name']}, the inputs and results pass the {self._max_size:,g} MB of --max-size, so "
                "nothing was written; name one step and rank, narrow it with --op or --limit, or raise --max-size"
            )
        for digest, values in new_inputs.items():
            paths[digest].write_bytes(write_input(values))
        inputs = {digest: Blob(input_file(digest), path=str(path)) for digest, path in paths.items()}
        answer = self._client.ask(CheckTask(call.case, inputs, None))
        if isinstance(answer, (Died, Refused)):
            return DryRunResult("cannot be recorded", answer.message)
        assert isinstance(answer, DryRunResult)
        # The quick check refuses every random call. Only recording one shows whether its draws can be judged.
        if answer.kind == "random" and isinstance(self._client.ask(RecordTask(call.case, inputs, None)), Recorded):
            return DryRunResult()
        return answer


def _summary(dumps: list[Dump], tags: Counter[str]) -> list[str]:
    """Return the notes that say how much of ``dumps`` the cases cover. ``tags`` counts the cases with each tag."""
    calls = Counter(name.rpartition(".")[2] for dump in dumps for name in dump.calls)
    notes = [
        f"{tags[phase]:,} of the {count:,} {phase} calls are cases ({100 * tags[phase] // count}%)"
        for phase, count in sorted(calls.items(), reverse=True)
    ]
    if others := sum(dump.other_entries for dump in dumps):
        notes.append(f"{others:,} entries of modules are not used, since a dump does not have a module's code")
    if tags["autocast"]:
        notes.append(f"{tags['autocast']:,} calls ran under autocast, so their cases have the inputs after its casts")
    if tags["recipes"]:
        notes.append(
            f"{tags['recipes']:,} cases have random values in the ranges of the real ones, so replay them on a device; "
            "`replay --dump` needs the values that the task 'tensor' saves"
        )
    return notes


def left_out_lines(collected: Collection, kind: str) -> list[str]:
    """Return one line for each reason of this ``kind``, which counts the calls of each op that were left out for it."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for item in collected.left_out[kind]:
        counts[item.reason][item.op.removeprefix("torch.nn.functional.").removeprefix("torch.")] += 1
    return [
        f"{', '.join(f'{op} ({count:,})' for op, count in by_op.most_common())}: {reason}"
        for reason, by_op in counts.items()
    ]
