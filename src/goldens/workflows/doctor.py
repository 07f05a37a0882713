"""`goldens doctor`: finds out whether this machine can record and replay, by trying each on one small sum."""

import importlib.util
from collections.abc import Iterator
from typing import NamedTuple

from goldens.engine.options import Target
from goldens.errors import GoldensError, describe_exception
from goldens.model.tasks import Answer, Blob, Recorded, RecordTask, Replayed, ReplayTask, Setup, Task
from goldens.suites.calls import parse_case
from goldens.workers.pool import Answered, Pool
from goldens.workers.slot import Batch

_TIMEOUT_SECONDS = 300.0
_PROBE_CASE = {"op": "torch.sum", "args": [{"shape": [8, 32], "dtype": "float32", "uniform": [-1, 1]}, 1]}
_REQUIRED_PACKAGES = ("torch", "numpy", "h5py", "zstandard", "ml_dtypes", "xxhash", "packaging", "psutil", "rich")


class Diagnosis(NamedTuple):
    """The result of trying one ability."""

    ability: str  # such as "record" or "replay eager on npu:0"
    problem: str  # empty if it works
    environment: dict[str, str]  # the versions and hardware that the worker reported, if it started


def diagnose(target: Target) -> Iterator[Diagnosis]:
    """Yield a diagnosis for recording, and then for eager and compiled replay on each card of ``target``.

    A step is not tried if a step that it needs has failed. Replay needs recording, and compiled replay needs eager.
    """
    case = parse_case("doctor", "probe", _PROBE_CASE)
    absent = [name for name in _REQUIRED_PACKAGES if importlib.util.find_spec(name) is None]
    answer, diagnosis = _attempt("record", Setup(), RecordTask(case, {}, None))
    yield (
        diagnosis._replace(problem=f"{', '.join(absent)} not installed; install goldens' dependencies")
        if absent
        else diagnosis
    )
    for card in target.cards:
        device = f"{target.device}:{card}" if target.device != "cpu" else "cpu"
        blocker = "" if isinstance(answer, Recorded) else "it needs what recording lacks; fix that first"
        for mode, backend in (("eager", ""), ("compiled", target.backend)):
            ability = f"replay {mode} on {device}"
            if blocker:
                yield Diagnosis(ability, blocker, {})
                continue
            assert isinstance(answer, Recorded)
            task = ReplayTask(case, mode, Blob("the probe", data=answer.file), answer.outputs_digest, {}, None)
            setup = Setup(
                replays=True,
                device=target.device,
                backend=backend,
                imports=target.imports,
                compile_cache=target.compile_cache,
            )
            diagnosis = _attempt(ability, setup, task, card)[1]
            blocker = diagnosis.problem and "it needs eager replay; fix that first"
            yield diagnosis


def _attempt(ability: str, setup: Setup, task: Task, card: int = 0) -> tuple[Answer | None, Diagnosis]:
    """Run ``task`` in a new worker on ``card``. Return its answer (None if no worker started), and the diagnosis."""
    try:
        with Pool(setup, _TIMEOUT_SECONDS, [card]) as pool:
            (event,) = (event for event in pool.run([Batch([task])], 1) if isinstance(event, Answered))
    except (GoldensError, OSError) as error:
        problem = str(error) if isinstance(error, GoldensError) else describe_exception(error)
        return None, Diagnosis(ability, problem, {})
    return event.answer, Diagnosis(ability, _problem(event.answer), event.worker.environment)


def _problem(answer: Answer) -> str:
    """Return what went wrong according to a worker's ``answer``, or "" if nothing did."""
    if isinstance(answer, Replayed):
        result = answer.result
        if result.status == "fail":
            return f"a small sum came out wrong ({result.message}); check the driver, CANN and its kernel package"
        return "" if result.status == "pass" else result.message
    return getattr(answer, "message", "")
