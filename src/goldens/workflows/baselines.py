"""Listing baselines, and removing one."""

import shutil
from collections.abc import Iterator

from goldens.engine.progress import Progress
from goldens.errors import GoldensError, suggest
from goldens.store.store import Store
from goldens.store.writer import Writer


def summaries(store: Store) -> Iterator[str]:
    for name in store.baselines():
        suites = (store.manifest(suite, name).values() for suite in store.recorded_suites(name))
        versions = [entry.environment.get("torch", "unknown") for entries in suites for entry in entries]
        yield f"{name}: {len(versions):,} cases, recorded with torch {', '.join(sorted(set(versions)))}"


def remove_baseline(store: Store, name: str, progress: Progress) -> None:
    """Its goldens stay until `gc`."""
    with Writer(store) as writer:
        if name not in store.baselines():
            raise GoldensError(f"{store.path} has no baseline '{name}'; {suggest(name, store.baselines())}")
        writer.hold_alone(progress.say)
        shutil.rmtree(store.path / "baselines" / name)
