"""A suite from the calls that a program makes."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from goldens.engine.filing import Harvest, file_away, start_source, suite_path
from goldens.errors import GoldensError
from goldens.model.harvesting import CaptureOrder
from goldens.store.store import Store
from goldens.store.writer import Writer


def capture(
    store: Store,
    suite: str,
    force: bool,
    script: Sequence[str],
    ops: list[str],
    limit: int,
    max_stored_megabytes: float,
) -> Harvest:
    if not script or not os.path.isfile(script[0]):
        raise GoldensError(
            f"{script[0] + ' is not a file' if script else 'no script was given'}; end with -- SCRIPT.py [ARGS]"
        )
    if limit < 1 or not 0 <= max_stored_megabytes < 1e12:
        raise GoldensError("--limit must be at least 1, and --max-stored a size in megabytes")
    with Writer(store) as writer, tempfile.TemporaryDirectory(prefix="goldens-") as folder:
        harvest = Harvest(suite_path(store, suite, force))
        order = CaptureOrder(folder, suite, list(script), ops, limit, int(max_stored_megabytes * 2**20))
        with start_source("goldens.execution.sources.capture", order) as child:
            try:
                child.wait()
            except KeyboardInterrupt:  # the script gets it too, and what it did so far is worth keeping
                with suppress(subprocess.TimeoutExpired):
                    child.wait(2)
                child.kill()
        if child.returncode and harvest.file.exists():
            raise GoldensError(
                f"{script[0]} failed with status {child.returncode}, so {harvest.file} stays as it was; "
                "mend the script, or name a new suite to keep the calls that it makes until then"
            )
        if child.returncode:
            harvest.exit_code = 1
            harvest.problems.append(f"{script[0]} failed with status {child.returncode}; its calls until then are kept")
        file_away(writer, harvest, [Path(folder)], f"Captured from {Path(script[0]).name}")
    return harvest
