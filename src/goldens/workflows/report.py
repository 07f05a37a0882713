"""A finished run, read back whole."""

from goldens.runs.reading import Paths, Run


def whole_run(paths: Paths) -> Run:
    """A replay answers for its own shard. A report answers for all of them."""
    return Run(paths).require_all_shards()
