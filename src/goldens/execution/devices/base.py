"""``Device``, the interface between replay and the hardware that runs a case.

docs/devices.md shows how to add a device. These terms are used below:

- A *switch* is a process-wide on/off setting of the device that affects results, such as TF32 for matrix products.
- A *profile* is a less accurate design that a policy may allow, such as "tf32".
- A run's *identity* is its environment and the code that it loaded. It shows whether two runs are comparable.
- ``options`` is a case's ``npu`` table: memory format, JIT mode, HF32 and chips. Other devices may ignore it.
"""

import os
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from goldens.execution.base.profiler import Activity
from goldens.execution.base.tensors import copy_to
from goldens.model.npu import NpuOptions
from goldens.model.redaction import public_environment

# The environment variables that can affect results, and among them those that only name a temporary folder.
_RELEVANT_VARIABLES = re.compile(
    r"(ATEN_|MKL_(CBWR|ENABLE)|ONEDNN_|DNNL_|TORCHDYNAMO_|TORCHINDUCTOR_|TORCH_COMPILE|TORCH_NPU|PYTORCH_(NPU|CUDA|NO)"
    r"|ASCEND_|ACL_|NPU_|INF_NAN_MODE|TASK_QUEUE|COMBINED_ENABLE|CUDA_(VISIBLE|LAUNCH)|NVIDIA_TF32|CUBLAS_"
    r"|INDUCTOR_ASCEND_|TRITON_|ANIR_)"
)
_SCRATCH_VARIABLES = re.compile(r"CACHE_(DIR|PATH)|DEBUG_DIR")

Switch = tuple[Callable[[], Any], Callable[[Any], None]]  # a getter and a setter


def attribute_switch(owner: Any, name: str) -> Switch:
    """Return a (getter, setter) pair for the attribute ``name`` of ``owner``, for use in ``Device.switches``.

    For example: ``attribute_switch(torch.backends.cudnn, "allow_tf32")``.
    """
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


def host_environment() -> dict[str, str]:
    """Return what decides a CPU's results: the torch, NumPy and Python versions, the CPU and its vector unit."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.*)", info.read_text() if info.exists() else "", re.MULTILINE)
    return {
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": platform.python_version(),
        "cpu": f"{platform.machine()} {model[1] if model else ''}".strip(),
        "capability": torch.backends.cpu.get_cpu_capability(),
    }


class Device:
    """A kind of hardware on which cases are replayed. Each worker process creates one instance.

    The defaults are correct for a device that computes synchronously in the host's memory. A subclass must set
    ``name``, and overrides only the methods that it needs. For real hardware, subclass ``Accelerator``.

    Attributes:
        name: The name that ``--device`` takes.
        has_own_exceptions: Whether the device's libraries reject bad arguments with other exception classes than the
            CPU does. If so, a case that must raise accepts any class.
        handle: The ``torch.device`` on which inputs are placed, and on which results must be.
    """

    name: str
    has_own_exceptions = False

    def __init__(self, card: int) -> None:
        """Open the card with index ``card``. The default ignores the index, and uses the host's memory."""
        self.handle = torch.device("cpu")

    def environment(self) -> dict[str, str]:
        """Return the environment for a run's identity: the device, its ``details``, the host and relevant variables.

        Values of environment variables that may be private are redacted. To add entries, override ``details``.
        """
        variables = {
            name: value
            for name, value in sorted(os.environ.items())
            if _RELEVANT_VARIABLES.match(name) and not _SCRATCH_VARIABLES.search(name)
        }
        return {"device": self.name, **self.details(), **host_environment(), **public_environment(variables)}

    def details(self) -> dict[str, str]:
        """Return extra entries for a run's identity, such as "chip" and the driver's version."""
        return {}

    def cannot_run(self, options: NpuOptions) -> str:
        """Return why a case with these ``options`` must be skipped on this chip, or "" if it can run."""
        return ""

    def switches(self) -> dict[str, Switch]:
        """Return the device's switches, as a (getter, setter) pair for each name. ``attribute_switch`` makes a pair.

        Replay records their values in each result, and restores them after each case. A call that leaves one changed
        fails.
        """
        return {}

    def wanted_switches(self, options: NpuOptions, profiles: frozenset[str]) -> dict[str, bool]:
        """Return the value that each switch must have for one case, by name.

        ``options`` are the case's own, and ``profiles`` are those that the policy allows for it. A switch that is left
        out keeps its value. A name that ``switches`` does not have is ignored.
        """
        return {}

    @contextmanager
    def configured(self, options: NpuOptions, profiles: frozenset[str]) -> Iterator[dict[str, str]]:
        """Set the switches to ``wanted_switches`` for the duration of a ``with`` block.

        Yields the state of every switch, "on" or "off", as read back after setting it. When the block ends, every
        switch is restored, including any that the block itself changed.
        """
        switches = self.switches()
        before = {name: read() for name, (read, _) in switches.items()}
        try:
            for name, value in self.wanted_switches(options, profiles).items():
                if name in switches and before[name] != value:
                    switches[name][1](value)
            yield {name: "on" if read() else "off" for name, (read, _) in switches.items()}
        finally:
            for name, (read, write) in switches.items():
                if read() != before[name]:
                    write(before[name])

    def upload(self, host: torch.Tensor, options: NpuOptions) -> torch.Tensor:
        """Return a bit-for-bit copy of the CPU tensor ``host`` on this device.

        ``host`` is the whole buffer behind an input. The caller takes the input's view of it afterwards.
        """
        return copy_to(host, self.handle)

    def allocate_far_buffer(self, size: int) -> torch.Tensor:
        """Return ``size`` uninitialised bytes on this device, for an input that has ``far_stride``."""
        return torch.empty(size, dtype=torch.uint8, device=self.handle)

    def confirm_placement(self, tensor: torch.Tensor, position: str, options: NpuOptions) -> None:
        """Raise ``GoldensError`` if the input ``tensor`` is not stored on the device as ``options`` asks.

        ``position`` names the argument for the message, such as "args[0]". The default checks nothing.
        """

    def confirm_switches(self, options: NpuOptions, in_force: dict[str, str]) -> None:
        """Raise ``GoldensError`` if a switch does not have the value that the case's ``options`` ask for.

        ``in_force`` is the dict that ``configured`` yielded. The default checks nothing.
        """

    def poison_free_memory(self, output_bytes: Sequence[int]) -> None:
        """Fill the free memory that the next call could be given with a known byte.

        Otherwise a kernel that writes nothing could pass on an earlier, correct result. ``output_bytes`` has the size
        of each output that the call should allocate. The default does nothing, because replay already fills host memory
        as it is allocated.
        """

    def synchronize(self) -> None:
        """Wait until the device has finished all the work that was queued on it. The default does nothing."""

    def random_seed(self) -> int | None:
        """Return the seed of the device's own random generator, or None if it has none."""
        return None

    def set_random_seed(self, seed: int) -> None:
        """Seed the device's own random generator. Replay uses this to restore a seed that a call has changed."""

    def watched(self) -> AbstractContextManager[Activity]:
        """Return a context manager that reports the kernels launched, and the work done on the host, during one call.

        It yields an ``Activity``, which is complete when the block ends. The default reports nothing. To get kernel
        names into results, return ``goldens.devices.watched(self.name, is_kernel)``.
        """
        return nullcontext(Activity())

    def kernel_folders(self) -> list[str]:
        """Return the folders of custom kernels that no version number covers. Their digests join the run's identity."""
        return []

    def load_compiler(self, backend: str) -> None:
        """Import or set up whatever the ``torch.compile`` backend named ``backend`` needs on this device.

        This is called before the first compiled case. If it raises, every compiled case is an error.
        """

    def switches_read_once(self, backend: str) -> tuple[str, ...]:
        """Return the names of the switches that ``backend`` reads only once in a process, when it first compiles.

        A case that needs other values for them is run in a new worker process.
        """
        return ()

    def compiler_remedy(self, backend: str) -> str:
        """Return what to install when ``backend`` lacks a package or a program, or "" for the default advice."""
        return "inductor needs a C++ compiler here: install g++, or name one in CXX" if backend == "inductor" else ""

    def cpu_fallback(self, text: str) -> str:
        """Return the part of ``text`` that says that an op fell back to the CPU, or "" if there is none.

        ``text`` is an exception's message, or a piece of the worker's output. A match makes the case an error.
        """
        return ""

    def is_fault(self, error: BaseException) -> bool:
        """Return whether ``error`` means that the device failed, rather than that an op rejected its arguments.

        A fault never passes a case that must raise. The default counts only running out of memory.
        """
        return isinstance(error, (MemoryError, torch.OutOfMemoryError))

    def is_usable_after(self, error: BaseException) -> bool:
        """Return whether this process can still use the device after a call raised ``error``.

        If not, the worker process is replaced after the current case.
        """
        return True
