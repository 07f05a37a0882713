"""The child process of ``goldens capture``. It runs a user's script as ``python`` would, and captures its calls."""

import atexit
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any

import msgspec
import torch

from goldens.execution.sources.capture import watching
from goldens.execution.sources.capture.device.stubs import install_device
from goldens.execution.sources.capture.module_calls import ModuleCapture
from goldens.execution.sources.capture.op_calls import OpCapture
from goldens.execution.sources.common.device_stub import replace_compile
from goldens.model.collection import CaptureRequest


def main() -> None:
    """Run the script, or the ``-m`` module, that the request names. ``sys.argv[1]`` is the request, as JSON."""
    request = msgspec.json.decode(sys.argv[1], type=CaptureRequest)
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # the calls inside a compiled function could not be seen
    torch.backends.mha.set_fastpath_enabled(False)  # the fast path fuses a whole layer, and only on the CPU
    if request.level == "op":
        # These backends choose ATen ops that only a CPU has. Without them, attention splits into ordinary ops, so it is
        # also captured as one whole call (see ``FUSED`` in portable_calls.py).
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        torch.backends.cuda.enable_flash_sdp(False)
    capture = OpCapture(request) if request.level == "op" else ModuleCapture(request)

    def run_uncompiled(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        capture.note("torch.compile was off. The compiled modes of `goldens replay` compile each case on its own")
        return function(*args, **kwargs)

    replace_compile(run_uncompiled)  # this loads dynamo, which must find torch as it is
    if os.environ.get("ASCEND_RT_VISIBLE_DEVICES") != "":
        install_device(capture)
    atexit.register(capture.finish)  # by then the script's threads have ended
    # TorchScript's optimiser would fuse calls, and hide their gradients.
    with torch.jit.optimized_execution(False), watching.intercept_calls(capture):  # type: ignore[attr-defined]
        if request.script[0] == "-m":
            sys.argv = request.script[1:]
            sys.path.insert(0, os.getcwd())
            runpy.run_module(request.script[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = request.script
            sys.path.insert(0, os.path.dirname(os.path.abspath(request.script[0])))
            runpy.run_path(request.script[0], run_name="__main__")
