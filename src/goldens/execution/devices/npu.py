"""Ascend NPUs as a device (``--device npu``). This is the only module that imports torch_npu.

base.py documents the methods that are overridden here, and docs/ascend.md lists the risks that they guard against.

- CANN is Ascend's software stack, and torch_npu connects torch to it. torchair is its graph compiler, the
  ``torch.compile`` backend "npu".
- HF32 is a reduced-precision mode for float32 matrix products and convolutions, similar to NVIDIA's TF32.
- A *format* is a tensor's memory layout on the NPU. *Internal* formats, such as FRACTAL_NZ, are the tiled ones.
- A torch_npu without the extension module ``_C`` is a stub for tests, which computes on the CPU.
"""

import importlib
import importlib.metadata
import importlib.util
import os
import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from goldens.compare.raising import exception_chain
from goldens.errors import GoldensError, describe_exception
from goldens.execution.base import internals, profiler
from goldens.execution.devices.accelerator import Accelerator
from goldens.execution.devices.base import Switch, attribute_switch
from goldens.model.npu import BASE_FORMATS, FORMATS, NpuOptions, chip_matches, format_name

_FALLBACK_NOTICE = re.compile(r"fall ?back to run on the CPU|CPU fallback is (dis|allow)|kernel is running on CPU")
# Profiler events that are kernels: aclnn and Triton kernels, and legacy kernels with CamelCase names. The lookaheads
# exclude other CamelCase events, such as autograd's nodes.
_KERNEL_NAME = re.compile(
    r"aclnn\w+|triton_\w+|(?!InitAclops|CompiledF|Pregraph|Profiler)(?!\w*Backward\d*$)[A-Z][A-Za-z0-9]+"
)

# An error message may hold CANN's code, and a code of torch_npu's whose last three digits give the kind of error.
_CANN_CODE = re.compile(r"error code is:? ?(\d+)")
_CANN_BAD_ARGUMENT = "161002"
_TORCH_NPU_CODE = re.compile(r"\bERR\d\d(\d{3})\b")
_TORCH_NPU_BAD_ARGUMENT = ("001", "002", "003")  # an invalid parameter, type or value
_PROCESS_ID = re.compile(r"\bPID: ?\d+", re.IGNORECASE)
_FAULT_MESSAGE = re.compile(r"\b507\d{3}\b|The Inner error is reported|NPU out of memory|NPU function error")
_HF32_SWITCHES = ("matmul_hf32", "conv_hf32")


def import_torch_npu() -> Any:
    """Import and return torch_npu, with its CPU fallback disabled. Raise ``GoldensError`` if it cannot be loaded."""
    os.environ["TORCH_NPU_FALLBACK_CPU_DISABLE"] = "1"
    # With the task queue on, one failed launch makes torch_npu silently drop all later launches, even if the error was
    # caught.
    os.environ.setdefault("TASK_QUEUE_ENABLE", "0")
    if importlib.util.find_spec("torch_npu") is None:
        raise GoldensError(
            f"no NPU: torch_npu is not installed; install the release that matches torch {torch.__version__} "
            "and CANN, or replay on the CPU with --device cpu"
        )
    try:
        return importlib.import_module("torch_npu")
    except Exception as error:
        raise GoldensError(
            f"no NPU: torch_npu is installed but does not load ({describe_exception(error, 400)}); "
            "source CANN's set_env.sh "
            "and check that torch, torch_npu and CANN match, or replay on the CPU with --device cpu"
        ) from None


class Npu(Accelerator):
    """An Ascend NPU, used through ``torch.npu``."""

    name = "npu"
    padding_bytes = 32

    def __init__(self, card: int) -> None:
        self._torch_npu = import_torch_npu()
        self._has_task_queue = os.environ["TASK_QUEUE_ENABLE"] != "0"
        super().__init__(card)
        self._chip = str(self.api.get_device_name(card))
        self._check_profiler_sees_downloads()

    def _check_profiler_sees_downloads(self) -> None:
        """Raise ``GoldensError`` if the profiler misses a copy to the host, since CPU fallbacks would then pass."""
        probe = self.upload(torch.zeros(2), NpuOptions())
        with self.watched() as activity:
            probe.cpu()
        if not activity.downloads:
            raise GoldensError(
                f"torch {torch.__version__}'s profiler does not show downloads here, so work on the host would go "
                "unnoticed; run without any other profiler, or report this with the versions that `doctor` prints"
            )

    def watched(self) -> AbstractContextManager[profiler.Activity]:
        return profiler.watched(self.name, _KERNEL_NAME.fullmatch)

    def kernel_folders(self) -> list[str]:
        """Return the existing folders of CANN's custom operator packages."""
        folders = os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(":")
        installed = [os.path.join(root, "vendors") for root in [os.environ.get("ASCEND_OPP_PATH")] if root]
        return list(filter(os.path.isdir, folders + installed))

    def details(self) -> dict[str, str]:
        """Return the chip, the versions of torch_npu, CANN and the driver, and a note if the NPU is not real."""
        version = str(self._torch_npu.__version__)
        details = {"chip": self._chip, "torch_npu": version, "cann": self._version("CANN")}
        details["driver"] = self._version("DRIVER")
        if not hasattr(self._torch_npu, "_C"):
            details["stand_in"] = "this torch_npu is a stand-in: the CPU computed every result"
        elif hasattr(self._torch_npu.npu.utils, "is_support_inf_nan"):
            details["inf_nan_mode"] = "on" if self._torch_npu.npu.utils.is_support_inf_nan() else "off"
        if note := os.environ.get("GOLDENS_STAND_IN_NOTE"):  # tools/fake_npu sets it
            details["stand_in"] = note
        return details

    def _version(self, part: str) -> str:
        """Return the version of ``part``, which is "CANN" or "DRIVER", or "unknown" if it cannot be found."""
        try:
            version = self._torch_npu.npu.utils.get_cann_version(part)  # every release since 2.5.1 has it here
        except (AttributeError, RuntimeError):  # this CANN does not report its version
            version = ""
        driver = Path("/usr/local/Ascend/driver/version.info")
        if not version and part == "DRIVER" and os.access(driver, os.R_OK):
            version = "".join(re.findall(r"^Version=(.*)", driver.read_text(), re.MULTILINE)[:1])
        return version or "unknown"

    def cannot_run(self, options: NpuOptions) -> str:
        if not options.soc or chip_matches(self._chip, options.soc):
            return ""
        return f"the case is for {', '.join(options.soc)}, and this chip is {self._chip}; --any-soc runs it anyway"

    def switches(self) -> dict[str, Switch]:
        """Return those of the switches for JIT compilation, HF32 and internal formats that this torch_npu has."""
        api, switches = self.api, {}
        if hasattr(api, "is_jit_compile_false"):
            switches["jit_compile"] = (lambda: not api.is_jit_compile_false(), lambda on: api.set_compile_mode(on))
        for unit in ("matmul", "conv"):
            if hasattr(api, unit):
                switches[f"{unit}_hf32"] = attribute_switch(getattr(api, unit), "allow_hf32")
        if hasattr(api, "config"):
            _, write = attribute_switch(api.config, "allow_internal_format")
            switches["internal_formats"] = (self._allows_internal_formats, write)
        return switches

    def _allows_internal_formats(self) -> bool:
        if not hasattr(self._torch_npu, "_C"):
            return bool(getattr(self.api.config, "allow_internal_format", False))
        option = self._torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT")  # the public switch is write-only
        return option != b"disable"  # torch_npu sets "disable" itself on chips where they are off by default

    def wanted_switches(self, options: NpuOptions, profiles: frozenset[str]) -> dict[str, bool]:
        """Follow the case's ``options``. HF32 is off unless the case or the "hf32" profile allows it."""
        wanted = {} if options.jit_compile is None else {"jit_compile": options.jit_compile}
        # Under the hf32 profile, a case that does not set hf32 keeps torch_npu's defaults: on for convolutions only.
        if options.hf32 is not None or "hf32" not in profiles:
            wanted["matmul_hf32"] = wanted["conv_hf32"] = bool(options.hf32)
        if not set(options.all_formats()) <= set(BASE_FORMATS):
            wanted["internal_formats"] = True
        return wanted

    def confirm_switches(self, options: NpuOptions, in_force: dict[str, str]) -> None:
        for name, wanted in (("jit_compile", options.jit_compile), ("matmul_hf32", options.hf32)):
            if wanted is not None and (in_force.get(name) == "on") != wanted:
                raise GoldensError(
                    f"{self._chip} did not take {name} = {str(wanted).lower()}, so the case did not run as written; "
                    "skip it on this chip in policy.toml"
                )

    def upload(self, host: torch.Tensor, options: NpuOptions) -> torch.Tensor:
        """Copy ``host`` to the NPU, and cast it to the format that ``options`` asks for, if any."""
        tensor = super().upload(host, options)
        if options.format and _takes_format(tensor):
            return self._torch_npu.npu_format_cast(tensor, FORMATS[options.format])
        return tensor

    def confirm_placement(self, tensor: torch.Tensor, position: str, options: NpuOptions) -> None:
        if options.format and _takes_format(tensor):
            found = format_name(int(self._torch_npu.get_npu_format(tensor)))
            if found != options.format:
                raise GoldensError(
                    f"the cast of {position} to format {options.format} did not hold: {self._chip} keeps it as "
                    f"{found}; change the case's format, or skip it on this chip in policy.toml"
                )

    def load_compiler(self, backend: str) -> None:
        """Load torch_npu's support for inductor, or raise if the backend "npu" would only run graphs eagerly."""
        if backend == "inductor":
            importlib.import_module("torch_npu._inductor")
        elif backend == "npu":
            compiler = internals.lookup_compile_backend(backend)
            if "eager" in getattr(compiler, "__name__", ""):
                raise ModuleNotFoundError("this torch_npu was built without torchair, and would run graphs eagerly")

    def switches_read_once(self, backend: str) -> tuple[str, ...]:
        return _HF32_SWITCHES if backend == "npu" else ()  # CANN's graph engine reads them when it starts

    def compiler_remedy(self, backend: str) -> str:
        if backend != "inductor":
            return "torchair, which is a part of torch_npu, needs protobuf and CANN" * (backend != "npugraphs")
        wanted = f"the release that is made for torch_npu {self._torch_npu.__version__}"
        try:
            installed = importlib.metadata.version("triton-ascend")
        except importlib.metadata.PackageNotFoundError:
            return f"inductor needs the triton-ascend package here; install {wanted}"
        return (
            f"the installed triton-ascend {installed} lacks something that torch_npu needs; install {wanted} "
            "if there is one, or else use --backend npugraphs or --mode eager"
        )

    def cpu_fallback(self, text: str) -> str:
        return next((line.strip() for line in text.splitlines() if _FALLBACK_NOTICE.search(line)), "")

    def is_fault(self, error: BaseException) -> bool:
        """Return False if the error codes in the message all mean a bad argument, and True for any other code.

        CANN's codes take precedence over torch_npu's. A message with neither is judged by its wording.
        """
        text = _PROCESS_ID.sub("", str(error))  # a process ID could look like an error code
        if codes := _CANN_CODE.findall(text):
            return any(code != _CANN_BAD_ARGUMENT for code in codes)
        if codes := _TORCH_NPU_CODE.findall(text):
            return any(code not in _TORCH_NPU_BAD_ARGUMENT for code in codes)
        return super().is_fault(error) or bool(_FAULT_MESSAGE.search(text))

    def is_usable_after(self, error: BaseException) -> bool:
        """Return False after a fault. With the task queue on, return True only if dynamo itself raised the error.

        After a queued launch has failed, torch_npu silently drops all later launches, and only its error shows that.
        """
        causes = exception_chain(error)
        if self._has_task_queue:
            return all(type(cause).__module__.startswith("torch._dynamo") for cause in causes)
        return not any(map(self.is_fault, causes))


def _takes_format(tensor: torch.Tensor) -> bool:
    """Return whether a format applies to ``tensor``. A scalar has no layout to choose."""
    return tensor.ndim > 0


DEVICE = Npu
