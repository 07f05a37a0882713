"""Check that ``torch.compile`` works on a device, before any case depends on it.

case_runner.py calls this before its first compiled case, so that a missing compiler gives one clear message with a
remedy.
"""

import os
import re

import torch

from goldens.compare.raising import exception_chain
from goldens.errors import describe_exception
from goldens.execution.base import environment
from goldens.execution.base.compiling import Compiled, redirect_graph_caches, skip_work_for_logs
from goldens.execution.devices.base import Device

_MISSING_SOFTWARE = re.compile(
    r"ImportError|ModuleNotFoundError|AttributeError|FileNotFoundError|InvalidCxxCompiler|TritonMissing"
    r"|Device \w+ not supported|cannot open shared object|[Ff]ailed to find C compiler"
)


def compiler_problem(device: Device, backend: str, scratch: str, is_tested: bool = False) -> str:
    """Compile and run a trivial function with ``backend`` on ``device``. Return "" if that works.

    Otherwise return why it does not, and what the user should do. This also prepares the process for later
    compilations: it loads the device's compiler, and moves the graph caches into the folder ``scratch``.
    If ``is_tested``, because this process is a fork of one that passed the test, only that preparation is done.
    """
    try:
        environment.disable_kernel_substitution()
        redirect_graph_caches(os.path.join(scratch, f"graphs-{os.getpid()}"))
        skip_work_for_logs()
        device.load_compiler(backend)
        if is_tested:
            return ""
        probe = Compiled(lambda tensor: tensor * 2 + 1, backend, dynamic=False)
        probe.function(torch.ones(8).to(device.handle))
        device.synchronize()
        if probe.graph_runs:
            return ""
    except Exception as error:
        if "no compiled frames" not in str(error):
            return f"the {backend} backend does not work here: {_describe_with_remedy(error, device, backend)}"
    return "the compiler is off, so calls would run eagerly; unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE"


def _describe_with_remedy(error: BaseException, device: Device, backend: str) -> str:
    """Return a remedy followed by a description of ``error``. Advise installing only if some software is missing."""
    if any(_MISSING_SOFTWARE.search(f"{type(cause).__name__} {cause}") for cause in exception_chain(error)):
        remedy = device.compiler_remedy(backend) or "install what that names, or choose another with --backend"
    else:
        remedy = "check the device with `goldens doctor`, or choose another backend with --backend"
    return f"{remedy} ({describe_exception(error, 400)})"
