"""The text of repro.py."""

from collections.abc import Sequence

from goldens.model.call_text import arguments_text
from goldens.model.case import CaseData

_PROPERTIES = tuple(f"torch.Tensor.{name}" for name in ("T", "mT", "H", "mH", "real", "imag"))
_HEAD = '''\
"""Makes one call and checks it against a result recorded on a CPU.

Usage: python repro.py [DEVICE]. Exits 0 if the call is right, 1 if not, and 2 if it could not check.
"""

import sys

import harness
import torch

repro = harness.Repro(sys.argv[1] if sys.argv[1:] else {device!r}, mode={mode!r}, backend={backend!r})
DEVICE = repro.device
'''


def operator_text(op: str) -> str:
    if op in _PROPERTIES:
        return f"lambda tensor: tensor.{op.rpartition('.')[2]}"
    return "sys.modules['torch_npu']" + op.removeprefix("torch_npu") if op.startswith("torch_npu.") else op


def function_text(name: str) -> str:
    return f"repro.user_function({name!r})"


def script_text(
    device: str, mode: str, backend: str, extensions: Sequence[str], op: str, calls: dict[str, CaseData]
) -> str:
    """`calls` are by their data files. The last is the one that is judged."""
    lines = [_HEAD.format(device=device, mode=mode, backend=backend)]
    lines += [f"repro.load_extension({name!r})" for name in extensions]
    lines.append(f"op = {op}")
    *earlier, last = (f"{file!r}, op, lambda op, t: op({_arguments(case)})" for file, case in calls.items())
    lines += [f"repro.warm_up({call})" for call in earlier]
    return "\n".join([*lines, f"sys.exit(repro.check({last}))", ""])


def _arguments(case: CaseData) -> str:
    return arguments_text(case.call, lambda position: f"t[{position!r}]")
