"""Applies the results of `goldens record` to a baseline, and decides when an old golden may be replaced.

A baseline has one *manifest* for each suite. A manifest has one *entry* for each case name, which points to a golden's
file. An entry holds the case hash (of the call), a digest of the outputs, and ``code``: a digest of the suite's Python
source if the case calls a function of the suite, and otherwise empty. Cases with the same hash can share a golden, and
so can baselines. recording.py uses this module.

A merge in git can leave several entries for one name. The case is *contested* if they give it different goldens.
"""

import hashlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from goldens.engine.golden_changes import compare_entries
from goldens.errors import Corrupt, Missing, UnusableGolden
from goldens.model.case import CaseData
from goldens.model.changes import Change
from goldens.model.tasks import Blob, Recorded
from goldens.store.manifest import Entry, Merged
from goldens.store.store import Store
from goldens.store.writer import Writer

_FLUSH_SECONDS = 1.0  # the shortest time between two writes of the manifests
_FLUSH_WAIT_FACTOR = 20  # wait this many times as long as the last write took, so that long manifests stay cheap


class BaselineUpdate:
    """The changes that one `record` command makes to the baseline of ``store``.

    Use it as a context manager: leaving the block writes the remaining changes and closes ``writer``. If ``writer`` is
    None (`record --check`), it compares results in the same way but writes nothing. ``accept`` lets a result that is
    outside the old golden's budget replace that golden.
    """

    def __init__(self, store: Store, writer: Writer | None, accept: bool) -> None:
        self._store, self._writer, self._accept = store, writer, accept
        self._manifests: dict[str, Merged] = {}  # by suite
        self.contested: dict[str, list[Entry]] = {}  # by case name; `heal_merge` finds these
        # The changes that are not written yet, by suite and case name. None removes an entry.
        self._unflushed: dict[str, dict[str, Entry | None]] = defaultdict(dict)
        self._dropped: list[str] = []
        self._flush_at = time.monotonic() + _FLUSH_SECONDS

    def __enter__(self) -> None:
        pass

    def __exit__(self, exception_type: Any, *rest: Any) -> None:
        """Write the pending manifest changes, even after an exception, and close the writer."""
        # Entries are removed last, and only if nothing was raised. So a renamed case's golden always has an entry.
        for name in self._dropped if exception_type is None else ():
            self._unflushed[name.partition("/")[0]][name] = None
        with self._writer or nullcontext():
            self._flush()

    def entries(self, suite: str) -> dict[str, Entry]:
        """Return the manifest entries of ``suite`` by case name, as they were before this command changed them.

        A name with several entries is absent until ``heal_merge`` has chosen one. A contested case stays absent.
        """
        return self._manifest(suite).entries

    def _manifest(self, suite: str) -> Merged:
        if suite not in self._manifests:
            self._manifests[suite] = self._store.merged_manifest(suite)
        return self._manifests[suite]

    def heal_merge(self, suite: str, cases: Iterable[CaseData], code_of: Callable[[CaseData], str]) -> bool:
        """Repair the manifest of ``suite`` if a merge has left it unfinished, and return whether anything was repaired.

        The suite's ``cases`` decide between the entries of one name: only an entry with the case's hash can stay.
        ``code_of`` gives a case's ``code``. If such entries have different goldens, all stay, and the case is added to
        ``contested``.
        """
        manifest = self._manifest(suite)
        by_name = {case.name: case for case in cases if case.name in manifest.rivals}
        chosen: dict[str, Entry] = {}
        for name, rivals in manifest.rivals.items():
            case = by_name.get(name)
            fitting = [entry for entry in rivals if case and entry.hash == case.hash]
            if len({(entry.sha256, entry.outputs) for entry in fitting}) > 1:
                self.contested[name] = fitting
            else:  # if none fits, the case is recorded again or dropped later, so any entry will do
                current = [entry for entry in fitting if case and entry.code == code_of(case)]
                chosen[name] = (current or fitting or rivals)[0]
        if not chosen and not manifest.is_untidy:
            return False
        manifest.entries.update(chosen)
        self._unflushed[suite].update(chosen)  # even with no change, this has the file written again
        return True

    def describe_contest(self, case: CaseData) -> Change:
        """Return the failing change that reports the contested ``case``, with how its first two goldens differ."""
        first, second = self.contested[case.name][:2]
        try:
            change = compare_entries(first, self._store.golden(first), second, self._store.golden(second))
            difference = change.detail or "their values are the same"
        except UnusableGolden as error:
            change, difference = Change(case.name, "changed", ulps=None), str(error)
        detail = f"a merge left two goldens of this case: {difference}"
        return replace(change, change="changed", op=case.op, fails=True, detail=detail)

    def previous_entry(self, case: CaseData) -> Entry | None:
        """Return this baseline's entry with the same hash as ``case``, under its own name or another, or None."""
        own_entry = self.entries(case.suite).get(case.name)
        return own_entry if own_entry and own_entry.hash == case.hash else self._by_hash.get(case.hash)

    def assign(self, case: CaseData, entry: Entry) -> None:
        """Make the name of ``case`` point to the golden of ``entry``, at the next write of the manifests."""
        self._unflushed[case.suite][case.name] = replace(entry, case=case.name)

    def drop(self, name: str) -> None:
        """Remove the entry of the case ``name`` when the update ends without an exception."""
        self._dropped.append(name)

    def add_result(self, case: CaseData, code: str, answer: Recorded) -> tuple[str, Change | None]:
        """Compare a newly recorded result with the previous golden of ``case``, and keep the right one of the two.

        Args:
            case: The case that was recorded.
            code: The digest of the suite's Python source, or "" if the case uses no function of the suite.
            answer: The worker's answer, which holds the new golden's file.

        Returns:
            The outcome, and how the outputs changed (None if they did not, or if there was no golden before).

            * "recorded": there was no previous golden.
            * "identical": the outputs are the same, and the old file stays.
            * "restored": the outputs are the same, and the old file was missing or damaged.
            * "upgraded": the old golden passes the new result, but is replaced because its rules are old. Or the
              outputs are the same, but the suite's function now needs a different budget.
            * "within_budget": the outputs differ, and the old golden passes them. The old file stays, unless the
              function now needs a different budget.
            * "changed": the outputs differ, and the old golden fails them or cannot be read. The old entry stays.
            * "accepted": as "changed", but the new golden replaces the old because of ``accept``. Pass a contested
              case only with ``accept``: the new golden replaces all of its old ones.
        """
        digest = hashlib.sha256(answer.file).hexdigest()
        new = Entry(case.name, case.hash, digest, answer.outputs_digest, answer.rules, answer.environment, code)
        if case.name in self.contested:
            self._store_golden(case, new, answer.file)
            return "accepted", replace(self.describe_contest(case), fails=False)
        old = self.previous_entry(case)
        if old is None:
            self._store_golden(case, new, answer.file)
            return "recorded", None
        intact = self._is_intact(old)
        if old.outputs == new.outputs:
            if not intact or old.has_old_rules or not self._can_reuse(old, new, answer.file):
                self._store_golden(case, new, answer.file)
                return "upgraded" if intact else "restored", None
            self._set_entry(case, replace(old, code=code))
            return "identical", None
        if intact:
            change = compare_entries(old, self._store.golden(old), new, Blob(new.file, data=answer.file))
        else:
            detail = "the result differs from the recorded one, whose file is missing or damaged"
            change = Change(case.name, "changed", op=case.op, fails=True, detail=detail, ulps=None)
        if not change.fails and old.has_old_rules:  # the old golden passes the new result, so no --accept is needed
            self._store_golden(case, new, answer.file)
            return "upgraded", change
        if not change.fails:
            if self._can_reuse(old, new, answer.file):
                self._set_entry(case, replace(old, code=code))
            else:
                self._store_golden(case, new, answer.file)
            return "within_budget", change
        if not self._accept or not self._writer:
            self._set_entry(case, old)
            return "changed", change
        self._store_golden(case, new, answer.file)
        return "accepted", replace(change, fails=False)

    def written_entries(self, suite: str) -> dict[str, Entry]:
        """Write the pending manifest changes, and return the entries that ``suite`` then has, by case name."""
        self._flush()
        return self._store.merged_manifest(suite).entries

    def flush_if_due(self) -> None:
        """Write the pending manifest changes if enough time has passed. So a killed `record` loses little work."""
        if (started := time.monotonic()) >= self._flush_at:
            self._flush()
            self._flush_at = time.monotonic() + max(_FLUSH_SECONDS, _FLUSH_WAIT_FACTOR * (time.monotonic() - started))

    def _flush(self) -> None:
        """Write the pending manifest changes. Suites that lose an entry are written last."""
        for suite in sorted(self._unflushed, key=lambda suite: None in self._unflushed[suite].values()):
            if self._writer:
                self._writer.update_manifest(suite, self._unflushed[suite])
            del self._unflushed[suite]

    def _set_entry(self, case: CaseData, entry: Entry) -> None:
        """Make ``entry`` the entry of ``case``, unless the manifest has exactly that entry already."""
        if entry != self.entries(case.suite).get(case.name):
            self.assign(case, entry)

    def _store_golden(self, case: CaseData, entry: Entry, content: bytes) -> None:
        """Store the new golden file ``content``, and make ``entry`` the entry of ``case``.

        If another baseline has an equivalent golden, its file is shared and no new file is written.
        """
        if not self._writer:
            return
        equivalent = self._in_other_baselines.get((entry.hash, entry.outputs, entry.code))
        if (
            equivalent
            and equivalent.rules == entry.rules
            and self._is_intact(equivalent)
            and self._can_reuse(equivalent, entry, content)
        ):
            entry = replace(entry, sha256=equivalent.sha256)
        elif not self._is_intact(entry):
            self._writer.write(entry.file, content)
        self._set_entry(case, entry)

    def _can_reuse(self, old: Entry, new: Entry, content: bytes) -> bool:
        """Return whether the golden of ``old`` may be used in place of the new golden, whose file is ``content``.

        The case hash does not cover the body of a suite's function. So the old golden may hold the budget of an earlier
        version of the function. It is reused only if it is about as strict as the new golden.
        """
        if not new.code or old.sha256 == new.sha256:
            return True
        from goldens.compare.strictness import is_as_strict
        from goldens.store.golden_file import GoldenFile

        new_golden = GoldenFile(Blob(new.file, data=content), new.hash, new.outputs)
        return is_as_strict(GoldenFile(self._store.golden(old), old.hash, old.outputs), new_golden)

    def _is_intact(self, entry: Entry) -> bool:
        """Return whether the golden file of ``entry`` exists and has the recorded SHA-256."""
        try:
            self._store.golden(entry).read()
        except (Missing, Corrupt):
            return False
        return True

    def _readable_entries(self, baseline: str) -> list[Entry]:
        """Return the entries of all the manifests of ``baseline`` that can be read.

        They are used only to share goldens. A damaged manifest is skipped here, and reported when its suite is used.
        """
        entries: list[Entry] = []
        for suite in self._store.recorded_suites(baseline):
            try:
                is_current = baseline == self._store.baseline
                entries += (self.entries(suite) if is_current else self._store.manifest(suite, baseline)).values()
            except UnusableGolden:
                continue
        return entries

    @cached_property
    def _by_hash(self) -> dict[str, Entry]:
        """This baseline's entries, by case hash."""
        return {entry.hash: entry for entry in self._readable_entries(self._store.baseline)}

    @cached_property
    def _in_other_baselines(self) -> dict[tuple[str, str, str], Entry]:
        """The other baselines' entries, by case hash, outputs digest and code digest."""
        others = (name for name in self._store.baselines() if name != self._store.baseline)
        return {
            (entry.hash, entry.outputs, entry.code): entry for name in others for entry in self._readable_entries(name)
        }
