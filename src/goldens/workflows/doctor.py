"""Whether this machine can record and replay. Each answer comes from doing it, on one small case."""

import importlib.util
from collections.abc import Iterator
from typing import NamedTuple

from goldens.engine.options import Target
from goldens.errors import GoldensError, describe
from goldens.model.tasks import Answer, Blob, Recorded, RecordTask, Replayed, ReplayTask, Setup, Task
from goldens.suites.calls import parse_case
from goldens.workers.pool import Answered, Pool
from goldens.workers.slot import Batch

_SECONDS = 300.0
_PROBE = {"op": "torch.sum", "args": [{"shape": [8, 32], "dtype": "float32", "uniform": [-1, 1]}, 1]}
_PACKAGES = ("torch", "numpy", "h5py", "zstandard", "ml_dtypes", "xxhash", "packaging", "psutil", "rich")


class Diagnosis(NamedTuple):
    ability: str
    problem: str  # empty if the machine can
    environment: dict[str, str]


def examine(target: Target) -> Iterator[Diagnosis]:
    case = parse_case("doctor", "probe", _PROBE)
    absent = [name for name in _PACKAGES if importlib.util.find_spec(name) is None]
    answer, diagnosis = _attempt("record", Setup(), RecordTask(case, {}, None))
    yield (
        diagnosis._replace(problem=f"{', '.join(absent)} not installed; install goldens' dependencies")
        if absent
        else diagnosis
    )
    for card in target.cards:
        device = f"{target.device}:{card}" if target.device != "cpu" else "cpu"
        blocker = "" if isinstance(answer, Recorded) else "it needs what recording lacks; mend that first"
        for mode, backend in (("eager", ""), ("compiled", target.backend)):
            ability = f"replay {mode} on {device}"
            if blocker:
                yield Diagnosis(ability, blocker, {})
                continue
            assert isinstance(answer, Recorded)
            task = ReplayTask(case, mode, Blob("the probe", data=answer.file), answer.outputs_digest, {}, None)
            setup = Setup(replays=True, device=target.device, card=card, backend=backend, imports=target.imports)
            diagnosis = _attempt(ability, setup, task)[1]
            blocker = diagnosis.problem and "it needs eager replay; mend that first"
            yield diagnosis


def _attempt(ability: str, setup: Setup, task: Task) -> tuple[Answer | None, Diagnosis]:
    try:
        with Pool(setup, _SECONDS, [setup.card]) as pool:
            (event,) = (event for event in pool.run([Batch([task])], 1) if isinstance(event, Answered))
    except (GoldensError, OSError) as error:
        problem = str(error) if isinstance(error, GoldensError) else describe(error)
        return None, Diagnosis(ability, problem, {})
    return event.answer, Diagnosis(ability, _problem(event.answer), event.worker.environment)


def _problem(answer: Answer) -> str:
    if isinstance(answer, Replayed):
        result = answer.result
        if result.status == "fail":
            return f"a small sum came out wrong ({result.message}); check the driver, CANN and its kernel package"
        return "" if result.status == "pass" else result.message
    return getattr(answer, "message", "")
