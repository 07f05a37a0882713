"""Do once, in the fork server, the work that every worker needs and that a fork can safely inherit.

A process that has opened a device cannot be forked: CUDA raises in the child, and torch_npu hangs. ``import torch_npu``
makes no call to the driver, but ``import torch_npu._inductor`` opens a card, so each worker imports that itself.
Another release of a library may differ, so ``can_fork`` checks the process afterwards.
"""

import importlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path

import ml_dtypes  # noqa: F401  (else each worker imports it for its first failure or bfloat16 case)
import psutil
import torch

from goldens.execution import compile_cache
from goldens.execution.base import environment, host_memory, process_state
from goldens.execution.base.loaded_code import LoadedCode
from goldens.execution.calling import user_code
from goldens.execution.devices import import_libraries, open_device
from goldens.model.device_names import BUILT_IN_DEVICES
from goldens.model.identity import Code
from goldens.model.tasks import Setup

_RECORDING_MODULES = ("goldens.execution.record.recorder", "goldens.execution.record.dry_run")
# What the first compilations in a process import. Some releases of torch lack some of these.
_DYNAMO_MODULES = (
    "torch.distributed.tensor.experimental",
    "torch._dynamo.repro.after_dynamo",
    "sympy.tensor.tensor",
    "sympy.physics.units",
)
_CPU_BACKENDS = ("inductor", "eager", "aot_eager", "aot_eager_decomp_partition")  # torch's own, which need no card
# The variables that dynamo and inductor may read while they are imported.
_COMPILER_VARIABLES = re.compile(r"(?!.*_(DIR|AUTOLOAD)$)(.*(TORCH|INDUCTOR|DYNAMO|AOT_).*|CXX|ATEN_.*)")
_HARMLESS_DEVICE_FILES = re.compile(r"/dev/(null|u?random|shm/.*)")


class Preloaded:
    """The state that each worker starts from.

    Attributes:
        setup: What the workers are for.
        loaded_code: Tracks the code that this process loads.
        code: The code that is loaded so far, with its digests. It is empty for recording.
        shared_paths: The paths of the code that the run's first server loaded. A later server may preload less.
        is_compiler_tested: Whether the backend has already compiled a function for the device.
    """

    def __init__(self, setup: Setup, with_compiler: bool) -> None:
        """Configure the process, and import the device's libraries. If ``with_compiler``, import the compiler too.

        Raises:
            GoldensError: If the device's libraries do not load, or the compile cache cannot be used.
        """
        self.setup = setup
        if setup.replays:
            host_memory.keep_freed_memory()
        else:
            host_memory.release_large_blocks()
        torch.set_num_threads(1)  # the result of a float32 sum depends on the number of threads
        environment.set_up(setup.device)
        environment.keep_out_of_current_folder(setup.scratch)
        import_libraries(setup.device)
        for module in () if setup.replays else _RECORDING_MODULES:
            importlib.import_module(module)
        if setup.compile_cache:
            compile_cache.set_up(setup.compile_cache)
        self.is_compiler_tested = self._is_half_imported = False
        self._variables_at_import: dict[str, str] | None = None
        # The package of an added device may need to be imported before the compiler.
        if with_compiler and setup.device in BUILT_IN_DEVICES:
            self._load_compiler()
        self.loaded_code = LoadedCode(setup.device, _own_folders(setup), [setup.scratch, setup.compile_cache])
        self.code = self.loaded_code.collect_new() if setup.replays else []
        self.shared_paths = _paths_of_first_server(setup.scratch, self.code) if setup.replays else set()

    def _load_compiler(self) -> None:
        """Import dynamo and inductor. For the CPU, also do what they do only in their first compilation."""
        try:
            from goldens.execution.replay.compiler_check import compiler_problem

            for module in _DYNAMO_MODULES:
                with suppress(ModuleNotFoundError):
                    importlib.import_module(module)
            if self.setup.backend == "inductor":
                importlib.import_module("torch._inductor.compile_fx")
                compile_cache.protect_cpp_builds()
        except Exception:  # a worker that imports it again will report the cause, and only for the compiled cases
            self._is_half_imported = True
            return
        # Any compilation looks for a GPU, and opens the driver if there is one.
        if self.setup.device == "cpu" and not os.path.exists("/dev/nvidiactl"):
            from goldens.execution.base.compiling import forget_cached_tables

            backend = self.setup.backend if self.setup.backend in _CPU_BACKENDS else "aot_eager"
            with process_state.isolated_settings({process_state.CURRENT_FOLDER: self.setup.scratch}):
                problem = compiler_problem(open_device("cpu"), backend, self.setup.scratch)
            self.is_compiler_tested = not problem and backend == self.setup.backend
            forget_cached_tables()
        self._variables_at_import = _compiler_variables()

    def can_fork(self) -> bool:
        """Return whether this process is safe to fork: it has one thread and no child, and has opened no device."""
        process = psutil.Process()
        apis = (getattr(torch, name) for name in ("cuda", "xpu", "npu") if hasattr(torch, name))
        is_initialized = any(api.is_initialized() for api in apis if hasattr(api, "is_initialized"))
        is_alone = process.num_threads() == 1 and not process.children()
        return is_alone and not (self._is_half_imported or is_initialized or _has_device_file_open())

    def has_missed_variables(self) -> bool:
        """Return whether user code has changed a variable that the preloaded compiler may have read already."""
        return self._variables_at_import not in (None, _compiler_variables())


def kernel_and_extension_folders(setup: Setup) -> list[str]:
    """Return the folders of the files that were given with ``--impl`` and ``--import``."""
    folders = [os.path.dirname(kernel.source.path) for kernel in setup.kernels.values()]
    return folders + [user_code.locate_extension(name)[0] for name in setup.imports]


def _own_folders(setup: Setup) -> list[str]:
    """Return the folders that may hold the user's own code: the current one, those of its files, and PYTHONPATH."""
    folders = [os.getcwd(), *kernel_and_extension_folders(setup), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return [folder for folder in folders if os.path.realpath(folder) != "/"]


def _paths_of_first_server(scratch: str, code: list[Code]) -> set[str]:
    """Return the paths of the code that the run's first server loaded. If this is the first, save those of ``code``."""
    file = Path(scratch, "preloaded.json")
    if not file.exists():
        file.write_text(json.dumps([entry.path for entry in code]))
    return set(json.loads(file.read_text()))


def _compiler_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _COMPILER_VARIABLES.fullmatch(name)}


def _has_device_file_open() -> bool:
    """Return whether this process has a file such as /dev/davinci0 or /dev/nvidiactl open."""
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # the listing's own descriptor
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            if path.startswith("/dev/") and not _HARMLESS_DEVICE_FILES.fullmatch(path):
                return True
    return False
