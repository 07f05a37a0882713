"""How a replay is asked for, checked before any work starts."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from goldens.errors import GoldensError, check_keys
from goldens.model.device_names import check_device
from goldens.model.ops import canonical_op, is_function
from goldens.model.results import MODES
from goldens.model.tasks import Kernel, Source
from goldens.suites import text

REPLAY_TIMEOUT = 600.0
ADOPT_TIMEOUT = 120.0
CAPTURE_LIMITS = {"op": 64, "module": 4}  # by level
CAPTURE_STORED_MEGABYTES = 256.0
CAPTURE_MEGABYTES = 10_240.0
GENERATE_TIMEOUT = 30.0
GENERATE_LIMIT = 1000
SHRINK_SECONDS = 600.0
RECORD_TIMEOUT = 3600.0
KEEP_MEGABYTES = 256
_MOST_REPEATS = 10**9  # more than any timeout allows


@dataclass
class Target:
    """Where and how cases run."""

    device: str
    cards: list[int]
    modes: list[str]
    backend: str
    kernels: dict[str, Kernel] = field(default_factory=dict)
    imports: tuple[str, ...] = ()
    allow_code: bool = False
    any_soc: bool = False
    timeout: float = REPLAY_TIMEOUT
    compile_cache: str = ""
    repeat: int = 1
    timed: bool = False


def make_target(
    device: str = "npu",
    modes: str | Iterable[str] = ("eager", "compiled"),
    backend: str = "inductor",
    impl: Mapping[str, str] | None = None,
    imports: str | Iterable[str] = (),
    allow_code: bool = False,
    any_soc: bool = False,
    timeout: float = REPLAY_TIMEOUT,
    compile_cache: str | os.PathLike[str] | None = None,
    repeat: int = 1,
    timed: bool = False,
) -> Target:
    if repeat < 1:
        raise GoldensError(f"--repeat must be at least 1, not {repeat}")
    kind, colon, cards = device.strip().partition(":")
    check_device(kind)
    if colon and (kind == "cpu" or not re.fullmatch(r"\d{1,4}(,\d{1,4})*", cards)):
        raise GoldensError(f"'{device}' is not a device; write cpu, npu, npu:1 or npu:0,1")
    listed = list(dict.fromkeys(mode.strip() for mode in (modes.split(",") if isinstance(modes, str) else modes)))
    check_keys(listed or [""], MODES, "mode")
    cache = compile_cache or os.environ.get("GOLDENS_COMPILE_CACHE")
    return Target(
        kind,
        sorted({int(card) for card in cards.split(",")}) if colon else [0],
        [mode for mode in MODES if mode in listed],
        (backend or "inductor") if listed != ["eager"] else "",
        {op if is_function(op) else canonical_op(op): _kernel(op, where) for op, where in (impl or {}).items()},
        as_tuple(imports),
        allow_code,
        any_soc,
        check_timeout(timeout),
        os.path.abspath(cache) if cache else "",
        min(repeat, _MOST_REPEATS),
        timed,
    )


def as_tuple(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def check_timeout(seconds: float) -> float:
    if math.isnan(seconds) or seconds <= 0:
        raise GoldensError(f"--timeout must be a number of seconds above 0, not {seconds}")
    return min(seconds, 1e9)


def check_jobs(jobs: int | None) -> None:
    if jobs is not None and jobs < 1:
        raise GoldensError(f"-j must be at least 1, not {jobs}")


def parse_impl(flags: Iterable[str]) -> dict[str, str]:
    kernels: dict[str, str] = {}
    for flag in flags:
        op, equals, where = flag.partition("=")
        if not equals or op in kernels:
            raise GoldensError(f"--impl takes OP=FILE.py:FUNCTION, once for each op, not '{flag}'")
        kernels[op] = where
    return kernels


def _kernel(op: str, where: str) -> Kernel:
    file, _, function = where.rpartition(":")
    if not file or not function.isidentifier():
        raise GoldensError(f"--impl {op}={where}: name a kernel as FILE.py:FUNCTION")
    try:
        return Kernel(Source(os.path.abspath(file), text.decode_python(Path(file).read_bytes(), file)), function)
    except OSError as error:
        raise GoldensError(f"--impl {op}: cannot read {file} ({error.strerror}); check the path") from None
