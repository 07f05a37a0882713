"""Finds the settings with which a run replayed one case, for the `--run` flag of `repro` and `shrink`."""

from collections.abc import Mapping
from typing import Any

from goldens.engine.planning import SelectedSuite
from goldens.errors import GoldensError
from goldens.model.aliases import kernels_that_run
from goldens.model.case import CaseData
from goldens.model.results import OK_STATUSES
from goldens.runs.reading import Run


def replay_settings_of(run: Run, selected: SelectedSuite, case: CaseData) -> dict[str, Any]:
    """Return the keyword arguments of ``make_target`` that replay ``case`` as ``run`` did.

    The mode is one in which the case went wrong, if there is any, and eager mode is preferred. Only the run's first
    card is kept, and only the `--impl` kernels that apply to this case. ``selected`` is the case's suite.

    Raises:
        GoldensError: The run has no result for the case, or the case or its golden has changed since the run.
    """
    results = [result for result in run.results() if result.case == case.name]
    if not results:
        raise GoldensError(f"{run.paths[0]} has no result for {case.name}; name a case of that run")
    result = min(results, key=lambda result: (result.status in OK_STATUSES, result.mode != "eager"))
    if result.hash != case.hash or result.golden not in ("", selected.entry(case).outputs):
        raise GoldensError(
            f"{case.name} or its golden changed since that run; name the run's --store and --baseline, or replay again"
        )
    header = run.header
    return {
        "device": header.device.partition(",")[0],
        "modes": result.mode,
        "backend": header.backend,
        "impl": {op: kernel for op, kernel in header.impl.items() if op in kernels_that_run(case.ops, header.impl)},
        "imports": header.imports,
        "repeat": header.repeat,
    }


def given_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of ``flags`` that the user gave, which replace a run's settings. A 0 counts as given."""
    return {key: value for key, value in flags.items() if value or type(value) in (int, float)}
