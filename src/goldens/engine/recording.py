"""Computes the goldens that are missing or stale, or on request all of them. `record` and `shrink` use this.

It first plans which of the selected cases need computing. CPU workers then compute them. engine/baseline_update.py
decides whether each new result replaces the old golden. Terms:

* A *manifest entry* is the line of a baseline that gives a case name its golden.
* To *evaluate* a Python suite is to run its file in a worker, which lists its cases. The list is kept in the store.
* A suite's ``reads`` are the other files that its code has used, each with a digest.
* A case's ``batch`` is outside its hash, so no golden shows that it was checked. Every `record` checks it again.
* A golden is *uninformative* if it would also pass a plainly wrong result.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby

from goldens.engine.baseline_update import BaselineUpdate
from goldens.engine.planning import suites_without_files
from goldens.engine.progress import Progress, work_of
from goldens.errors import Corrupt, GoldensError, Missing, UnusableGolden, first_and_more
from goldens.model.case import CaseData
from goldens.model.changes import Change
from goldens.model.ops import is_extension_op
from goldens.model.tasks import Answer, BatchTask, Blob, Died, Evaluated, EvaluateTask, Recorded, RecordTask, Refused
from goldens.model.traits import SKIP_IF_UNINFORMATIVE_TAG
from goldens.store.store import Store, input_file, manifest_file
from goldens.store.writer import Writer
from goldens.suites import evaluated, text
from goldens.suites.catalog import Suite, load_suite, misplaced_suites, python_source, suite_files
from goldens.suites.file_tensors import list_file
from goldens.suites.selection import Selection
from goldens.workers.batching import batches_of
from goldens.workers.pool import Answered, Pool
from goldens.workers.slot import Batch

_COPIES_OF_INPUTS = 16  # a worker's memory as a multiple of a case's inputs; half precision is rerun in float64
_NEW_GOLDEN_OUTCOMES = ("recorded", "accepted", "upgraded")  # the outcomes for which the recorder's notes are shown


@dataclass
class Recording:
    """What ``record`` did, or with ``check`` what it found.

    Attributes:
        counts: The number of cases by outcome, such as "recorded", "up_to_date", "changed" or "not_recorded".
        changes: The results that differ from their old goldens. ``fails`` is set on each that is outside the old
            golden's budget and was not accepted.
        pending: With ``check``, a message for each golden or suite that is missing or stale.
        problems: A message for each case or suite that could not be recorded.
        notes: Other messages, which do not affect ``exit_code``.
    """

    counts: Counter[str] = field(default_factory=Counter)
    changes: list[Change] = field(default_factory=list)
    pending: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        """The command's exit status: 2 for any problem, else 1 for anything pending or a failing change, else 0."""
        return 2 if self.problems else int(bool(self.pending) or any(change.fails for change in self.changes))


class StoreUpdate:
    """One run of `record` on ``store``, with the workers of ``pool``. Create it, then call ``record`` once.

    ``refresh`` also recomputes the goldens that are up to date. ``accept`` lets a changed result replace its golden.
    ``check`` writes nothing, and only reports what would have to be recorded.
    """

    def __init__(self, store: Store, pool: Pool, refresh: bool, accept: bool, check: bool, progress: Progress) -> None:
        self._store, self._pool, self._refresh, self._check, self._progress = store, pool, refresh, check, progress
        self._accept = accept
        self._writer = Writer(store) if not check else None
        self._baseline_update = BaselineUpdate(store, self._writer, accept)
        self._report = Recording()
        self._suites: dict[str, Suite] = {}
        self._uninformative: list[str] = []  # cases with an uninformative golden, and a tag that allows this
        self._unwritten_inputs: dict[str, Blob] = {}  # with `check`: inputs that the store lacks, by digest
        self._with_batch: dict[str, CaseData] = {}  # by name: the cases that have `batch` and a current golden
        self._to_compute: dict[str, list[CaseData]] = {}  # by hash, since several names may have the same call

    def record(self, selection: Selection, jobs: int | None) -> Recording:
        """Record the cases of ``selection`` with ``jobs`` workers (None for the default), and return the outcome.

        A case or suite that cannot be recorded is listed in ``problems``, and the others are still recorded. Raises
        ``GoldensError`` if the selection matches nothing. The pool is closed afterwards.
        """
        with self._pool, self._baseline_update:
            self._plan(selection)
            self._compute(jobs)
            self._check_batches(jobs)
            self._report.notes += [incident.message for incident in self._pool.finish()]
        if self._uninformative:
            names = first_and_more(sorted(self._uninformative))
            count = f"{len(self._uninformative):,} uninformative cases are set aside"
            self._report.notes.insert(0, f"{count} ({names}): each can fail, but never pass; `goldens show` says why")
        self._report.changes.sort(key=lambda change: change.case)
        self._report.problems.sort()
        return self._report

    def _plan(self, selection: Selection) -> None:
        """Load the selected suites, queue the cases that need computing, and drop the entries of removed cases.

        Entries are dropped only for suites that are selected whole. While any case file is misplaced, the suites
        without a file keep their entries.
        """
        selected_cases: list[CaseData] = []
        removed: list[str] = []
        for name, file in suite_files(self._store).items():
            if not selection.may_select_from(name):
                continue
            try:
                suite = self._suites[name] = self._load(name, file)
                self._heal_merge(name, suite.cases)
                entries = self._baseline_update.entries(name)
            except GoldensError as error:
                self._report.problems.append(str(error))
                continue
            selected_cases += selection.pick(suite.cases)
            if selection.selects_whole_suite(name):
                removed += entries.keys() - {case.name for case in suite.cases}
        misplaced = [] if selection.terms else misplaced_suites(self._store)
        self._report.problems += misplaced
        for name in [] if misplaced else suites_without_files(self._store, selection):
            self._heal_merge(name, [])
            removed += self._baseline_update.entries(name)
        try:
            selection.check()
        except GoldensError:
            if self._report.problems:  # the unmatched name may be in a file that could not be read
                return
            raise
        selected_cases = list(filter(self._meets_contract, selected_cases))
        self._with_batch = {case.name: case for case in selected_cases if case.batch and self._writer}
        for case in selected_cases:
            self._plan_case(case)
        self._drop_entries(sorted(removed))

    def _meets_contract(self, case: CaseData) -> bool:
        """Return whether ``case`` meets its contract, if it has one. If it does not, report that as a problem."""
        if not case.contract:
            return True
        from goldens.mutation.contracts.check import check_case
        from goldens.store.golden_file import read_input

        try:
            check_case(case, lambda digest: read_input(self._record_task(case).inputs[digest], digest))
        except GoldensError as error:
            self._report.counts["not_recorded"] += 1
            self._add_problem(case, str(error))
            return False
        return True

    def _heal_merge(self, suite: str, cases: list[CaseData]) -> None:
        """Repair the manifest of ``suite``, which has these ``cases``, if a merge left it unfinished. Report that."""
        if self._baseline_update.heal_merge(suite, cases, self._code_digest):
            label = self._store.label(manifest_file(self._store.baseline, suite))
            if self._check:
                self._report.pending.append(f"stale: {label} has an unresolved merge")
            else:
                self._report.notes.append(f"joined the lines that a merge left in {label}; commit that file")

    def _drop_entries(self, names: list[str]) -> None:
        """Drop the manifest entries ``names``, which are sorted and are in no case file, and report that."""
        for name in names:
            self._report.counts["removed"] += 1
            self._baseline_update.drop(name)
        if self._check:
            self._report.pending += [f"stale: {name} is recorded, but in no case file" for name in names]
            return
        for suite, group in groupby(names, key=lambda name: name.partition("/")[0]):
            what = "cases of the suite" if suite in self._suites else "the whole suite"
            self._report.notes.append(
                f"forgot {what} {suite} ({first_and_more(list(group))}), which no case file has; "
                "if that is a mistake, restore the file and record again"
            )

    def _load(self, name: str, file: str) -> Suite:
        """Load a suite. Evaluate a Python suite again if its cases may have changed or a stored input is missing.

        For a TOML suite, store the tensors that it takes from files.
        """
        if not file.lower().endswith(".py"):
            suite = load_suite(self._store, name, file)
            self._store_file_tensors(suite)
            return suite
        try:
            suite = load_suite(self._store, name, file)
        except Corrupt:  # the stored list of its cases is damaged, so start again from the source
            suite = python_source(self._store, name, file)
        stored = {digest for case in suite.cases for digest in case.stored_inputs}
        may_differ = suite.stale or suite.has_missing_reads or self._refresh
        if suite.source and (may_differ or not all(map(self._has_input, stored))):
            self._evaluate(suite)
        return suite

    def _store_file_tensors(self, suite: Suite) -> None:
        """Copy the tensors that a TOML ``suite`` takes from files into the store, and then write their list.

        With ``check``, a difference is reported as pending instead.
        """
        tensors = suite.file_tensors
        if not tensors or not (content := tensors.list_text()):
            return
        from goldens.store.golden_file import write_input

        lacking = [digest for digest in tensors.stored() if not self._has_input(digest)]
        for digest in lacking:
            file = write_input(tensors.values_of(digest))
            if self._writer:
                self._writer.add_inputs({digest: file})
            else:
                self._unwritten_inputs[digest] = Blob(input_file(digest), data=file)
        differs = content != (self._store.files.read(list_file(suite.name)) or b"").replace(b"\r\n", b"\n")
        if self._writer and differs:
            self._writer.write(list_file(suite.name), content)
        elif self._check and (differs or lacking):
            self._report.pending.append(f"stale: the store lacks a tensor that {suite.label} takes from a file")
        if tensors.absent:
            names = first_and_more(tensors.absent)
            self._report.notes.append(f"{suite.label}: {names}: no such file here, so the values in the store are used")

    def _has_input(self, digest: str) -> bool:
        """Return whether the store has an undamaged input tensor with this ``digest``."""
        from goldens.store.golden_file import read_input

        try:
            read_input(self._store.files.blob(input_file(digest)), digest)
        except UnusableGolden:
            return False
        return True

    def _evaluate(self, suite: Suite) -> None:
        """Run a Python suite in a worker, and update ``suite`` in place with its cases, reads and digest.

        The list of cases and any missing inputs are written to the store. With ``check``, a difference is reported as
        pending instead. Raises ``GoldensError`` if the suite's code fails.
        """
        assert suite.source
        events = self._pool.run([Batch([EvaluateTask(suite.name, suite.source, tuple(suite.reads))])], 1)
        (answer,) = (event.answer for event in events if isinstance(event, Answered))
        if not isinstance(answer, Evaluated):
            cause = _failure_message(answer)
            raise GoldensError(cause if suite.source.path in cause else f"{suite.label}: {cause}")
        changed = suite.changed or suite.label
        if suite.stale or answer.earlier_reads != suite.reads:
            # The source or a file that it read has changed. A new digest makes every golden of the suite's functions
            # stale. Recording those again will report which files the functions read.
            used = sorted({*answer.earlier_reads.values(), *answer.reads.values()})
            suite.digest = text.digest(" ".join([suite.source_digest, *used])) if used else suite.source_digest
            suite.reads = {}
        suite.cases, suite.changed, suite.reads = answer.cases, "", suite.reads | answer.reads
        name, content = evaluated.evaluated_file(suite.name), suite.evaluated_text(self._store)
        inputs = {digest: file for digest, file in answer.inputs.items() if not self._has_input(digest)}
        differs = content != (self._store.files.read(name) or b"").replace(b"\r\n", b"\n")
        if self._writer:
            self._writer.add_inputs(inputs)
            if differs:
                self._writer.write(name, content)
        elif differs or inputs:
            self._unwritten_inputs |= {digest: Blob(input_file(digest), data=file) for digest, file in inputs.items()}
            self._report.pending.append(f"stale: {changed} has changed since it was recorded, or lacks an input")

    def _code_digest(self, case: CaseData) -> str:
        """Return the digest of the suite's code if ``case`` uses a function of its suite, and otherwise ""."""
        return self._suites[case.suite].digest if case.uses_code else ""

    def _plan_case(self, case: CaseData) -> None:
        """Queue ``case`` for computing, give it an existing golden of the same call, or count it as up to date.

        With ``check``, a case whose golden is missing, stale or corrupt is reported as pending. It is then computed
        only if ``refresh`` is set and there is a stale golden of the same call to compare with. A case to which a
        merge gave two goldens is computed only with ``accept``, and is otherwise reported as changed.
        """
        if case.name in self._baseline_update.contested:
            if self._accept:
                self._to_compute.setdefault(case.hash, []).append(case)
            else:
                self._report.counts["changed"] += 1
                self._report.changes.append(self._baseline_update.describe_contest(case))
                self._with_batch.pop(case.name, None)
            return
        own_entry = self._baseline_update.entries(case.suite).get(case.name)  # under this name, perhaps of an old call
        entry = self._baseline_update.previous_entry(case)  # of this call, perhaps under another name
        defect = ""  # "missing", "stale" or "corrupt"; empty if the golden is usable
        if entry is None:
            defect = "stale" if own_entry else "missing"
        else:
            try:
                self._store.golden(entry).read()
                defect = "stale" if entry.code != self._code_digest(case) or entry.has_old_rules else ""
            except Missing:
                defect = "missing"
            except Corrupt as error:
                defect = "corrupt"
                if self._check:
                    self._report.problems.append(f"{case.name}: {error}")
        if self._check and (defect or entry is not own_entry):
            self._report.counts[defect or "missing"] += 1
            self._report.pending.append(f"{defect or 'missing'}: {case.name}")
            if not (self._refresh and entry and defect == "stale"):
                return
        # A golden does not record the version of an imported extension. So an extension's ops are always recomputed.
        if defect or self._refresh or (self._pool.setup.imports and any(map(is_extension_op, case.ops))):
            self._to_compute.setdefault(case.hash, []).append(case)
        elif entry and entry is not own_entry:
            self._baseline_update.assign(case, entry)
            self._report.counts["recorded"] += 1
        else:
            self._report.counts["up_to_date"] += 1

    def _compute(self, jobs: int | None) -> None:
        """Record each queued call once in a worker, and give the answer to every case that has that call."""
        cases = [same_call[0] for same_call in self._to_compute.values()]
        if not cases:
            return
        if self._writer:
            self._writer.lock_shared()
        jobs = jobs or self._pool.default_jobs(_COPIES_OF_INPUTS * max(case.input_bytes for case in cases))
        self._progress.begin("recording", len(cases), sum(map(work_of, cases)))
        batches = (Batch(list(map(self._record_task, group))) for group in batches_of(cases, jobs))
        for event in self._pool.run(batches, jobs):
            if not isinstance(event, Answered):
                self._report.notes.append(event.message)
                continue
            assert isinstance(event.task, RecordTask)
            for case in self._to_compute[event.task.case.hash]:
                self._handle_answer(case, event.answer)
            self._baseline_update.flush_if_due()
            self._progress.advance(work=work_of(event.task.case))

    def _check_batches(self, jobs: int | None) -> None:
        """Have workers check each case's ``batch`` against its reference and its golden, and report any problem."""
        cases = list(self._with_batch.values())
        if not cases:
            return
        entries = {suite: self._baseline_update.written_entries(suite) for suite in {case.suite for case in cases}}

        def batch_task(case: CaseData) -> BatchTask:
            task, entry = self._record_task(case), entries[case.suite][case.name]
            return BatchTask(case, task.inputs, task.code, self._store.golden(entry).with_data(), entry.outputs)

        jobs = jobs or self._pool.default_jobs(_COPIES_OF_INPUTS * max(case.input_bytes for case in cases))
        self._progress.begin("checking batches", len(cases))
        for event in self._pool.run((Batch(list(map(batch_task, group))) for group in batches_of(cases, jobs)), jobs):
            if not isinstance(event, Answered):
                self._report.notes.append(event.message)
                continue
            assert isinstance(event.task, BatchTask)
            if isinstance(event.answer, (Refused, Died)):
                self._add_problem(event.task.case, _failure_message(event.answer))
            self._progress.advance()

    def _record_task(self, case: CaseData) -> RecordTask:
        """Return the message that asks a worker to record ``case``."""
        inputs = {key: self._unwritten_inputs.get(key, blob) for key, blob in self._store.inputs(case).items()}
        return RecordTask(case, inputs, self._suites[case.suite].source if case.uses_code else None)

    def _add_problem(self, case: CaseData, message: str) -> None:
        """Report ``message`` as a problem, after the names of ``case`` and its file."""
        self._report.problems.append(f"{self._suites[case.suite].label}: case {case.name}: {message}")

    def _handle_answer(self, case: CaseData, answer: Answer) -> None:
        """Pass a worker's ``answer`` for ``case`` to the baseline, and report the outcome or the failure."""
        if not isinstance(answer, Recorded):
            kept = "; its old golden is kept" if self._baseline_update.entries(case.suite).get(case.name) else ""
            self._report.counts["not_recorded"] += 1
            self._add_problem(case, _failure_message(answer) + kept)
            self._with_batch.pop(case.name, None)
            return
        self._add_reads(self._suites[case.suite], answer.reads)
        outcome, change = self._baseline_update.add_result(case, self._code_digest(case), answer)
        self._report.counts[outcome] += 1
        if outcome == "changed":
            self._with_batch.pop(case.name, None)
        if change:
            change.inner_ops, change.module = case.inner_ops, case.module
            self._report.changes.append(change)
        if outcome in _NEW_GOLDEN_OUTCOMES:
            self._report.notes += [f"{case.name}: {note}" for note in answer.notes]
            if answer.uninformative_reason and SKIP_IF_UNINFORMATIVE_TAG in case.tags:
                self._uninformative.append(case.name)
            elif answer.uninformative_reason:
                self._report.notes.append(f"{case.name}: {answer.uninformative_reason}; until then replay exits 2")

    def _add_reads(self, suite: Suite, reads: dict[str, str]) -> None:
        """Store any new files in ``reads`` with the suite's list of cases.

        A function may import a module or read a file only when it is called, so evaluating the suite can miss those.
        """
        if self._writer and suite.source and reads.keys() - suite.reads.keys():
            suite.reads = reads | suite.reads
            self._writer.write(evaluated.evaluated_file(suite.name), suite.evaluated_text(self._store))


def _failure_message(answer: Answer) -> str:
    """Return the message of a worker that refused a task, or died during it."""
    assert isinstance(answer, (Refused, Died))
    return f"{answer.status}: {answer.message}" if isinstance(answer, Died) else answer.message
