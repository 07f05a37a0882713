"""Checking a store's or a bundle's files against their digests and manifests."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from goldens.arrays.content import fast_digest
from goldens.compare.call import check_rules_known
from goldens.engine.progress import Progress
from goldens.errors import Corrupt, GoldensError
from goldens.model.case import case_hash, stored_inputs
from goldens.store.bundle import Bundle
from goldens.store.golden_file import GoldenFile, read_input
from goldens.store.manifest import Entry
from goldens.store.store import Store, input_file
from goldens.suites.catalog import load_suite, suite_files
from goldens.suites.policy_file import load_policy


@dataclass
class Verification:
    goldens: int = 0
    inputs: set[str] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)


def verify(store: Store, baselines: list[str], progress: Progress) -> Verification:
    found = Verification()
    found.problems += _check_other_files(store)
    for baseline in baselines:
        for suite in store.recorded_suites(baseline):
            try:
                entries = store.manifest(suite, baseline)
            except GoldensError as error:
                found.problems.append(str(error))
                continue
            progress.begin(f"verifying {baseline}/{suite}", len(entries))
            for entry in entries.values():
                try:
                    _check_golden(store, suite, entry, found)
                except GoldensError as error:
                    found.problems.append(f"{entry.case} (baseline {baseline}): {error}")
                found.goldens += 1
                progress.advance()
    if not found.goldens and not found.problems:
        raise GoldensError(f"{store.path} has no goldens to verify; run `goldens record`")
    return found


def _check_other_files(store: Store) -> Iterator[str]:
    checks: list[Callable[[], object]] = [partial(load_policy, store)]
    checks += [partial(load_suite, store, name, file) for name, file in suite_files(store).items()]
    if isinstance(store.files, Bundle):
        checks.append(store.files.check_seal)
    for check in checks:
        try:
            check()
        except GoldensError as error:
            yield str(error)


def _check_golden(store: Store, suite: str, entry: Entry, found: Verification) -> None:
    golden = GoldenFile(store.golden(entry), entry.hash, entry.outputs)
    meta = golden.meta
    check_rules_known(meta)
    if case_hash(meta.call) != entry.hash or meta.rules() != entry.rules or not entry.case.startswith(f"{suite}/"):
        raise Corrupt(f"{entry.file} does not match its manifest line; restore the manifest from a good copy")
    for tensor in meta.tensors:
        if fast_digest(golden.expected(tensor).values) != tensor.digest:
            raise Corrupt(f"{entry.file} is damaged: {tensor.name} is not what its digest says; record it again")
    for digest in stored_inputs(meta.call):
        if digest not in found.inputs:
            read_input(store.files.blob(input_file(digest)), digest)
            found.inputs.add(digest)
