import sys
import threading
from collections import OrderedDict
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import msgspec
import pytest
import tomli
import torch
from torch.autograd.function import BackwardCFunction
from torch.optim import optimizer
from torch.utils import checkpoint

from goldens.execution.sources.capture import watching
from goldens.execution.sources.capture.module_calls import ModuleCapture
from goldens.execution.sources.capture.op_calls import OpCapture
from goldens.model.collection import ITEMS_FILE, CaptureRequest, CollectedItem, Found, LeftOut, Withdrawn
from goldens.model.coverage import WORK_FILE, Work


class Cases(NamedTuple):
    cases: dict  # the fields of each case, by name
    left_out: list  # (op or module, kind of reason)


class Captured(Cases):
    work: list  # the account of the script's op calls

    @property
    def uncovered(self):
        """The reason for each function of a forward or backward pass that no case covers."""
        return {
            item.name: item.reason
            for item in self.work
            if item.phase in ("forward", "backward") and not self.cases.keys() & item.cases
        }


@pytest.fixture
def capture(tmp_path):
    """A function that runs `script()` under capture, in this process, and returns what was captured."""

    def run(level, script, ops=(), modules=(), limit=4):
        (tmp_path / ITEMS_FILE).unlink(missing_ok=True)
        request = CaptureRequest(str(tmp_path), "s", [], level, list(ops), list(modules), limit, 1 << 20, 1 << 30)
        with pytest.MonkeyPatch.context() as patch:
            # Capture has a process of its own, and so undoes none of these changes.
            patch.setattr(torch.nn.Module, "__call__", torch.nn.Module.__call__)
            patch.setattr(torch.autograd.Function, "apply", vars(torch.autograd.Function)["apply"])
            patch.setattr(checkpoint.CheckpointFunction, "apply", None)
            patch.setattr(checkpoint, "_checkpoint_without_reentrant_generator", None)
            patch.setattr(torch.autograd, "_engine_run_backward", torch.autograd._engine_run_backward)
            for name in {"apply", "apply_boxed"} & vars(BackwardCFunction).keys():
                patch.setattr(BackwardCFunction, name, vars(BackwardCFunction)[name])
            patch.setattr(threading.Thread, "start", threading.Thread.start)
            patch.setattr(BaseProcess, "start", BaseProcess.start)
            patch.setattr(sys, "addaudithook", lambda hook: None)
            patch.setattr(torch.nn.modules.module, "_global_module_registration_hooks", OrderedDict())
            patch.setattr(optimizer, "_global_optimizer_pre_hooks", OrderedDict())
            patch.setattr(optimizer, "_global_optimizer_post_hooks", OrderedDict())
            capturing = OpCapture(request) if level == "op" else ModuleCapture(request)
            with watching.intercept_calls(capturing):
                script()
            capturing.finish()
        captured = Captured({}, [])
        captured.work = msgspec.json.decode((tmp_path / WORK_FILE).read_bytes(), type=list[Work])
        for line in (tmp_path / ITEMS_FILE).read_bytes().splitlines():
            match item := msgspec.json.decode(line, type=CollectedItem):
                case Found():
                    (captured.cases[item.name],) = tomli.loads(item.table)["case"]
                case Withdrawn():
                    del captured.cases[item.name]
                case LeftOut():
                    captured.left_out.append((item.op, item.kind))
        return captured

    return run
