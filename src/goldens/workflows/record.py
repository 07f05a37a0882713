"""`goldens record`: starts CPU workers, here or on a Ray cluster, and has engine/recording.py update the store."""

from collections.abc import Sequence

from goldens.engine import options
from goldens.engine.progress import Progress
from goldens.engine.recording import Recording, StoreUpdate
from goldens.errors import GoldensError
from goldens.model.tasks import Setup
from goldens.store.store import Store
from goldens.suites.selection import Selection
from goldens.workers.opening import open_pool


def record(
    store: Store,
    selection: Selection,
    *,
    refresh: bool,
    accept: bool,
    check: bool,
    imports: Sequence[str],
    timeout: float,
    jobs: int | None,
    ray: str | None,
    progress: Progress,
) -> Recording:
    """Record the cases of ``selection`` in ``store``, and return the outcome. ``goldens.record`` explains the options.

    Raises:
        GoldensError: An option is invalid, or the selection matches nothing.
    """
    options.check_jobs(jobs)
    if accept and check:
        raise GoldensError("--check writes nothing, so it cannot --accept; drop one of them")
    pool = open_pool(Setup(imports=options.as_tuple(imports)), options.check_timeout(timeout), ray=ray)
    return StoreUpdate(store, pool, refresh, accept, check, progress).record(selection, jobs)
