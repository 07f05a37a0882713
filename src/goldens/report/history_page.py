"""Renders the result of `goldens history` as one HTML page, which page/history.js draws.

Each run of a case takes one to three bytes: its status, and if present its score and its time. So a year of runs of a
large store still opens in a browser. A *score* is the share of its error budget that a passing result used.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from goldens.arrays.content import Array
from goldens.report.files import embedded_json, page_causes, split_template
from goldens.report.history_text import verdict
from goldens.report.table import causes_heading
from goldens.runs.summaries import STATUSES
from goldens.runs.trends import TRENDS, History, describe_differences

# How scores and times are stored in one byte each.
_NO_VALUE = 255
_STEPS_IN_A_BUDGET = 250  # the byte for a score of 1
_STEPS_IN_A_DOUBLING, _MIDDLE_STEP = 24, 127  # the case's median time is 127, and each doubling adds 24


def html(history: History) -> Iterator[str]:
    """Yield the text of the page, with ``history`` embedded as JSON."""
    before, after = split_template(
        "history.html", ["page.css", "history.css"], ["common.js", "causes.js", "history.js"]
    )
    summary = {
        "verdict": verdict(history),
        "notes": history.notes,
        "causes": [page_causes(group, causes_heading(group, "new", since)) for since, group in history.causes.items()],
        "trends": TRENDS,
        "statuses": STATUSES,
        "nights": list(_describe_runs(history)),
        "scale": {
            "none": _NO_VALUE,
            "budget": _STEPS_IN_A_BUDGET,
            "doubling": _STEPS_IN_A_DOUBLING,
            "middle": _MIDDLE_STEP,
        },
    }
    yield f'{before}{{"summary":{embedded_json(summary)},"rows":['
    for index, (case_history, row) in enumerate(zip(history.case_histories, history.rows)):
        yield ",\n" * bool(index) + embedded_json(msgspec.to_builtins(case_history) | _series(history.grid[row]))
    yield f"]}}{after}"


def _describe_runs(history: History) -> Iterator[dict[str, Any]]:
    """Yield the page's description of each run: its files, its start time, and what changed since the run before."""
    for earlier, run in zip([None, *history.runs], history.runs):
        yield {
            "files": [part.file for part in run.shards],
            "started": run.shards[0].header.started,
            "unfinished": not all(part.is_finished for part in run.shards),
            "changed": describe_differences(earlier.shards[0], run.shards[0]) if earlier else [],
        }


def _series(cells: Array) -> dict[str, Any]:
    """Return one case's statuses, scores and times, each as one byte for each run.

    ``cells`` is the case's row of the history's grid, with one record for each run. Scores and times are left out if no
    run has any. The key "time" has the median time in seconds, to which the bytes in "times" are relative.
    """
    series: dict[str, Any] = {"statuses": cells["status"].tobytes()}
    if not np.isnan(scores := cells["score"].astype(np.float32)).all():
        series["scores"] = _as_bytes(scores * _STEPS_IN_A_BUDGET)
    if (is_timed := cells["time"] > 0).any():
        series["time"] = median = float(np.median(cells["time"][is_timed]))
        ratios = np.where(is_timed, cells["time"] / median, np.nan)
        series["times"] = _as_bytes(_MIDDLE_STEP + _STEPS_IN_A_DOUBLING * np.log2(ratios))
    return series


def _as_bytes(steps: Array) -> bytes:
    """Return ``steps`` rounded and clipped to bytes from 0 to 254, with ``_NO_VALUE`` in place of NaN."""
    return np.where(np.isnan(steps), _NO_VALUE, steps.round().clip(0, _NO_VALUE - 1)).astype(np.uint8).tobytes()
