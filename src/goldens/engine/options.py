"""The commands' default limits, and the checks of a replay's options that are made before any work starts.

The command line, the Python API and the pytest plugin all use this module. Each check raises ``GoldensError``.
"""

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
from goldens.store import cache_folders
from goldens.suites import text

REPLAY_TIMEOUT = 600.0  # seconds for each case
ADOPT_TIMEOUT = 120.0  # seconds for each test
ADOPT_LIMIT = 12  # parameter sets for each test
CAPTURE_LIMITS = {"op": 64, "module": 4}  # `capture --limit`, for each `--level`
CAPTURE_STORED_MEGABYTES = 256.0  # `capture --max-stored`: the largest tensor that keeps its real values
CAPTURE_MEGABYTES = 10_240.0  # `capture --max-size`: all the inputs and results together
GENERATE_TIMEOUT = 30.0  # seconds for each varied call that is tried
GENERATE_LIMIT = 1000  # cases for each op
SHRINK_SECONDS = 600.0  # for the whole search
RECORD_TIMEOUT = 3600.0  # seconds for each case
KEEP_MEGABYTES = 256  # `replay --keep-outputs`: the failing outputs that are saved beside a run
_MAX_REPEATS = 10**9  # more calls than any replay has time for


@dataclass
class Target:
    """Where and how a replay runs its cases. ``make_target`` builds it from the user's options."""

    device: str  # such as "npu", without card numbers
    cards: list[int]  # the device indices to use, sorted
    modes: list[str]  # among "eager", "compiled" and "dynamic", in that order
    backend: str  # of torch.compile; empty if the only mode is eager
    kernels: dict[str, Kernel] = field(default_factory=dict)  # the user's `--impl` kernels, by the op that they replace
    imports: tuple[str, ...] = ()  # modules that each worker imports first
    allow_code: bool = False  # the Python code in a bundle may run
    any_soc: bool = False  # cases that are marked for other chips run too
    timeout: float = REPLAY_TIMEOUT  # seconds for each case
    compile_cache: str = ""  # the folder that keeps compiled code: an absolute path, "off", or "" for the default
    repeat: int = 1  # how many times each call is made and judged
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
    """Check the options of a replay, and return them as a ``Target``.

    ``device`` may name cards, as in "npu:0,1"; the default is card 0. ``modes`` may be one string with commas. ``impl``
    maps an op to "FILE.py:FUNCTION", and each such file is read here. ``compile_cache`` defaults to
    ``$GOLDENS_COMPILE_CACHE``. The fields of ``Target`` explain the other parameters.

    Raises ``GoldensError`` if an option is invalid, or if a kernel's file cannot be read.
    """
    if repeat < 1:
        raise GoldensError(f"--repeat must be at least 1, not {repeat}")
    device_name, colon, cards = device.strip().partition(":")
    check_device(device_name)
    if colon and (device_name == "cpu" or not re.fullmatch(r"\d{1,4}(,\d{1,4})*", cards)):
        raise GoldensError(f"'{device}' is not a device; write cpu, npu, npu:1 or npu:0,1")
    requested_modes = list(
        dict.fromkeys(mode.strip() for mode in (modes.split(",") if isinstance(modes, str) else modes))
    )
    check_keys(requested_modes or [""], MODES, "mode")
    cache = compile_cache or os.environ.get("GOLDENS_COMPILE_CACHE", "")
    return Target(
        device_name,
        sorted({int(card) for card in cards.split(",")}) if colon else [0],
        [mode for mode in MODES if mode in requested_modes],
        (backend or "inductor") if requested_modes != ["eager"] else "",
        {
            op if is_function(op) else canonical_op(op): _read_kernel(op, location)
            for op, location in (impl or {}).items()
        },
        as_tuple(imports),
        allow_code,
        any_soc,
        check_timeout(timeout),
        str(cache) if cache in ("", cache_folders.OFF) else os.path.abspath(os.path.expanduser(cache)),
        min(repeat, _MAX_REPEATS),
        timed,
    )


def check_dump_options(target: Target, shard: str, resume: bool, ray: str | None) -> None:
    """Raise ``GoldensError`` for an option of a replay that needs ops to run, and so cannot go with `--dump`."""
    needs_a_device = {
        "--impl": target.kernels,
        "--import": target.imports,
        "--repeat": target.repeat > 1,
        "--time": target.timed,
        f"--mode {','.join(target.modes)}": target.modes not in (["eager"], ["eager", "compiled"]),
        "--shard": shard != "1/1",
        "--resume": resume,
        "--ray": ray is not None,
    }
    for flag in filter(needs_a_device.get, needs_a_device):
        raise GoldensError(f"--dump judges eager results that exist already, so it cannot go with {flag}; drop one")


def as_tuple(names: str | Iterable[str]) -> tuple[str, ...]:
    """Return ``names`` as a tuple. A single string is one name."""
    return (names,) if isinstance(names, str) else tuple(names)


def check_timeout(seconds: float) -> float:
    """Return ``seconds``, limited to 1e9 so that it is finite. Raise ``GoldensError`` unless it is above 0."""
    if math.isnan(seconds) or seconds <= 0:
        raise GoldensError(f"--timeout must be a number of seconds above 0, not {seconds}")
    return min(seconds, 1e9)


def check_jobs(jobs: int | None) -> None:
    """Raise ``GoldensError`` if the number of workers is below 1. None, which asks for the default, is valid."""
    if jobs is not None and jobs < 1:
        raise GoldensError(f"-j must be at least 1, not {jobs}")


def parse_impl(flags: Iterable[str]) -> dict[str, str]:
    """Turn `--impl` values, each "OP=FILE.py:FUNCTION", into a dict from OP to "FILE.py:FUNCTION".

    Raises ``GoldensError`` if a value has no "=", or if an op is given twice.
    """
    kernels: dict[str, str] = {}
    for flag in flags:
        op, equals, location = flag.partition("=")
        if not equals or op in kernels:
            raise GoldensError(f"--impl takes OP=FILE.py:FUNCTION, once for each op, not '{flag}'")
        kernels[op] = location
    return kernels


def _read_kernel(op: str, location: str) -> Kernel:
    """Read the source of the kernel at ``location``, which is "FILE.py:FUNCTION". ``op`` is for error messages."""
    file, _, function = location.rpartition(":")
    if not file or not function.isidentifier():
        raise GoldensError(f"--impl {op}={location}: name a kernel as FILE.py:FUNCTION")
    try:
        return Kernel(Source(os.path.abspath(file), text.decode_python(Path(file).read_bytes(), file)), function)
    except OSError as error:
        raise GoldensError(f"--impl {op}: cannot read {file} ({error.strerror}); check the path") from None
