"""Doing a worker's tasks."""

import hashlib
import importlib.metadata
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch

from goldens.errors import GoldensError, describe
from goldens.execution import host_memory, user_code
from goldens.execution.devices import open_device
from goldens.execution.replayer import Replayer
from goldens.model.tasks import Answer, EvaluateTask, RecordTask, Refused, Replayed, ReplayTask, Setup, Task
from goldens.version import __version__


class Executor:
    def __init__(self, setup: Setup, preparing: Callable[[bool], None]) -> None:
        host_memory.keep_freed_memory()
        torch.set_num_threads(1)  # a float32 sum changes with the thread count
        device = open_device(setup.device, setup.card)
        self.environment = device.environment()
        if setup.backend and setup.compile_cache:
            folder = os.path.join(setup.compile_cache, _cache_key(self.environment, setup.backend))
            os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TRITON_CACHE_DIR=os.path.join(folder, "triton"))
        modules = set(sys.modules)
        for name in setup.imports:
            user_code.import_extension(name)
        for kernel in setup.kernels.values():
            user_code.kernel(kernel)
        if digest := user_code.digest_of_modules(set(sys.modules) - modules):
            self.environment["imported_code"] = digest
        self._replayer = Replayer(setup, device, preparing)
        if setup.backend not in ("", "inductor"):
            from goldens.execution.compiling import check_backend

            check_backend(setup.backend)
        self._record: Callable[[RecordTask], Answer] | None = None

    def run(self, tasks: list[Task]) -> Iterator[Answer]:
        """An answer for each task, up to the first that leaves this process unfit for more."""
        self._replayer.start_unit()
        for task in tasks:
            # What one case's code did to torch must not reach the next.
            torch.set_default_dtype(torch.float32)
            torch.set_grad_enabled(True)
            answer = self._replayer.replay(task, task is tasks[-1]) if isinstance(task, ReplayTask) else self._do(task)
            yield answer
            if isinstance(answer, Replayed) and answer.retire:
                return

    def _do(self, task: EvaluateTask | RecordTask) -> Answer:
        from goldens.execution import python_suite, recorder

        try:
            if isinstance(task, EvaluateTask):
                return python_suite.evaluate(task)
            self._record = self._record or recorder.Recorder().record
            return self._record(task)
        except GoldensError as error:
            return Refused(str(error))
        except MemoryError:
            return Refused("it does not fit this machine's memory; lower -j, or make it smaller")
        except (Exception, SystemExit) as error:
            return Refused(describe(error))


def _cache_key(environment: dict[str, str], backend: str) -> str:
    """Any upgrade gives an empty cache: of a package, torch's commit, CANN, the driver or the C++ compiler."""
    packages = sorted(f"{package.name}=={package.version}" for package in importlib.metadata.distributions())
    compiler = ""
    with suppress(OSError):
        compiler = subprocess.run([os.environ.get("CXX", "g++"), "--version"], capture_output=True, text=True).stdout
    parts = [environment, backend, packages, compiler, torch.version.git_version, __version__]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]
