"""`goldens baselines`: lists the baselines of a store, or removes one. A baseline is a named set of goldens."""

import shutil
from collections.abc import Iterator

from goldens.engine.progress import Progress
from goldens.errors import GoldensError, counted, suggestion_for
from goldens.store.store import Store
from goldens.store.writer import Writer


def describe_baselines(store: Store) -> Iterator[str]:
    """Yield one line for each baseline, with its number of cases and the torch versions that recorded them."""
    for name in store.baselines():
        suites = (store.manifest(suite, name).values() for suite in store.recorded_suites(name))
        versions = [entry.environment.get("torch", "unknown") for entries in suites for entry in entries]
        yield f"{name}: {counted(len(versions), 'case')}, recorded with torch {', '.join(sorted(set(versions)))}"


def remove_baseline(store: Store, name: str, progress: Progress) -> None:
    """Delete the manifests of the baseline ``name``. Its golden files stay until `goldens gc` deletes them.

    Waits for any other command that is writing to the store. Raises ``GoldensError`` if there is no such baseline.
    """
    with Writer(store) as writer:
        if name not in store.baselines():
            raise GoldensError(f"{store.path} has no baseline '{name}'; {suggestion_for(name, store.baselines())}")
        writer.lock_exclusive(progress.say)
        shutil.rmtree(store.path / "baselines" / name)
