"""Choosing between this machine's workers and a cluster's."""

from collections.abc import Sequence

from goldens.model.tasks import Setup
from goldens.workers.pool import Pool


def open_pool(setup: Setup, timeout: float, cards: Sequence[int] = (0,), ray: str | None = None) -> Pool:
    """`ray` is a cluster's address, or empty for a cluster of this machine alone."""
    if ray is None:
        return Pool(setup, timeout, cards)
    from goldens.workers.cluster import RayPool

    return RayPool(setup, timeout, ray)
