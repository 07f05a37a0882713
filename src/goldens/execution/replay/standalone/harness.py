"""Load a recorded call, and judge it with the same code that ``goldens replay`` uses. Needs only torch and NumPy.

This file is copied into each repro folder, where repro.py imports it. The package ``judge`` in that folder is a copy of
the replay code. A *golden* is the recorded, expected result of a call, with the rules for comparing against it.
"""

import faulthandler
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # as in a worker of `goldens replay`

import msgspec
import numpy as np
import torch

from goldens.arrays import dtypes, foreign
from goldens.arrays.content import Array, fast_digest
from goldens.compare.call import Golden
from goldens.compare.rules import ComparisonOptions
from goldens.errors import GoldensError
from goldens.execution.base import environment, operators
from goldens.execution.calling import plugin_inputs, user_code
from goldens.execution.calling.calls import OpUnderTest
from goldens.execution.calling.standard_form import load_compare
from goldens.execution.devices import open_device
from goldens.execution.replay.attempt import Attempt
from goldens.execution.replay.case_runner import CaseRunner
from goldens.model.batch import BatchAxes
from goldens.model.changes import describe_versions
from goldens.model.frames import describe_frames
from goldens.model.golden import Expectation, GoldenMeta, InputState
from goldens.model.identity import identifying_entries
from goldens.model.inputs import Input
from goldens.model.npu import NpuOptions
from goldens.model.results import FAILING_STATUSES, Repeats, Result
from goldens.model.tasks import CallOrder, Source

HERE = Path(__file__).absolute().parent
COULD_NOT_CHECK = 2  # an exit code; 0 means that the call was correct, and 1 that it was wrong
_INITIAL_ENVIRONMENT = dict(os.environ)  # the variables as they were when the script started
_ORDER_VARIABLE = "GOLDENS_CALL_ORDER"  # tells a restarted script in which order to make its calls
# The call as repro.py writes it. It takes the op, and the input tensors by argument position, such as "args[0]".
ScriptCall = Callable[[Any, Mapping[str, torch.Tensor]], Any]


class DataFile(Golden):
    """The golden and the inputs of one call, read from a .npz file in the repro folder.

    All digests are computed again, because xxhash, which made the original ones, may not be installed.

    Attributes:
        description: The file's JSON part: the case's name and options, and the original run's status and environment.
        meta: The golden's metadata.
        inputs: The values of the buffers behind the input tensors, by argument position.
    """

    def __init__(self, file: str) -> None:
        self._data = np.load(HERE / file)
        self.description = json.loads(str(self._data["description"]))
        self.meta = msgspec.convert(self.description["golden"], GoldenMeta)
        bases = {state.position: self._read(f"base {state.position}") for state in self.meta.inputs}
        self.inputs = {position: Input(values, fast_digest(values)) for position, values in bases.items()}
        self.meta.inputs = [
            InputState(state.position, self.inputs[state.position].digest, state.written) for state in self.meta.inputs
        ]
        for tensor in self.meta.tensors:
            tensor.digest = fast_digest(self.array(tensor))

    def array(self, tensor: Expectation, fact: str | None = None) -> Array:
        """Return the recorded values of ``tensor``, or the stored array named ``fact`` that its rule needs."""
        return self._read(f"{fact or 'expected'} {tensor.name}")

    def upstream(self) -> dict[int, Array]:
        """Return the incoming gradients for the backward pass, by the index of the output."""
        return {int(key.split()[1]): self._read(key) for key in self._data if key.startswith("upstream ")}

    def _read(self, key: str) -> Array:
        """Return the array ``key``. A dtype that NumPy lacks, such as bfloat16, is stored as its bit patterns."""
        dtype = self.description["dtypes"][key]
        return foreign.from_bits(self._data[key], dtype) if dtypes.is_foreign(dtype) else self._data[key]


@contextmanager
def _exit_on_setup_error() -> Iterator[None]:
    """Print any ``GoldensError`` from the ``with`` block, and exit with the code ``COULD_NOT_CHECK``."""
    try:
        yield
    except GoldensError as error:
        print(f"COULD NOT CHECK: {error}")
        sys.exit(COULD_NOT_CHECK)


def _users_source(name: str) -> Source:
    """Return the user's Python file ``name`` in this folder, and make sure that a suite's imports will work."""
    sys.modules.setdefault("goldens", mock.MagicMock())  # a suite imports goldens only to list its cases
    return Source(str(HERE / name), (HERE / name).read_text(encoding="utf-8"))


class Repro:
    """The interface that repro.py uses: it opens a device, loads the code under test, and checks a call.

    If opening or loading fails, the script prints why and exits with 2. ``device`` is the ``torch.device`` in use.
    """

    def __init__(self, device: str, mode: str, backend: str) -> None:
        """Open ``device``, such as "npu:0". ``mode`` is "eager", or "compiled" or "dynamic" with that ``backend``."""
        faulthandler.enable()
        torch.set_num_threads(1)
        self._mode, self._scratch = mode, tempfile.TemporaryDirectory(prefix="repro-")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or self._scratch.name
        name, _, card = device.partition(":")
        environment.set_up(name)
        environment.keep_out_of_current_folder(self._scratch.name)
        with _exit_on_setup_error():
            self._device = open_device(name, int(card or 0))
        self.device = self._device.handle
        self._runner = CaseRunner(
            self._device, backend, self._scratch.name, lambda finished: None, lambda calling: None
        )

    def load_extension(self, name: str) -> None:
        """Import the extension ``name``: its file in this folder if there is one, or else an installed module."""
        self._runner.has_extensions = True
        with _exit_on_setup_error():
            user_code.import_extension(str(HERE / f"{name}.py") if (HERE / f"{name}.py").exists() else name)

    def user_function(self, name: str) -> OpUnderTest:
        """Return the function ``name`` from user_code.py, the copy of the user's kernel or suite in this folder."""
        with _exit_on_setup_error():
            return user_code.load_function(_users_source("user_code.py"), name)

    def require_operators(self, names: list[str]) -> None:
        """Exit with 2 unless each of ``names`` is a tensor operator that exists in this process."""
        with _exit_on_setup_error():
            for name in names:
                operators.resolve(name)

    with_kernels = staticmethod(user_code.with_kernels)
    sparing_meant_writes = staticmethod(plugin_inputs.sparing_meant_writes)

    def warm_up(self, file: str, op: Any, script_call: ScriptCall) -> None:
        """Make an earlier call of a dynamic-mode run, only for the compiled code that it leaves behind.

        The arguments are as for ``check``. The verdict is ignored.
        """
        self._judge(DataFile(file), op, script_call, "other_first")

    def check(self, file: str, op: Any, script_call: ScriptCall) -> int:
        """Make and judge the recorded call, print the verdict, and return the script's exit code.

        If the case needs a new process, the script is restarted and this method does not return.

        Args:
            file: The name of the data file in this folder.
            op: The function to test, or an ``OpUnderTest``.
            script_call: Calls the op with the case's arguments.

        Returns:
            0 if the call is correct, 1 if it is wrong, and 2 if it could not be checked.
        """
        recorded = DataFile(file)
        print(f"torch {torch.__version__} on {self.device}; recorded with torch {recorded.meta.environment['torch']}")
        original, current = (
            identifying_entries(recorded.description["environment"]),
            identifying_entries(self._device.environment()),
        )
        if original and (differences := describe_versions(original, current)):
            print(f"note: this differs from the run that the script was made from: {differences}")
        order: Any = os.environ.get(_ORDER_VARIABLE, "other_first")
        sys.stdout.flush()  # the call may crash
        attempt = self._judge(recorded, op, script_call, order)
        if attempt.rerun_order not in (None, order):  # only a new process can repeat a kernel's first call
            self._scratch.cleanup()
            sys.stdout.flush()
            os.execve(
                sys.executable,
                [sys.executable, *sys.argv],
                {**_INITIAL_ENVIRONMENT, _ORDER_VARIABLE: attempt.rerun_order},
            )
        result = attempt.result
        if result.status == "pass" and recorded.description["status"] in FAILING_STATUSES:
            result.notes.append(
                f"note: the run had {recorded.description['status']}, which may need the cases before it"
            )
        explanations = [text for failure in result.failures for text in failure.explanations.values()]
        exit_code = 0 if result.status == "pass" else 1 if result.status in FAILING_STATUSES else COULD_NOT_CHECK
        verdict = f"{('PASS', 'FAIL', 'COULD NOT CHECK')[exit_code]} {result.case}"
        print(
            *filter(None, [result.message, *describe_frames(result), *explanations, *result.notes, verdict]), sep="\n"
        )
        return exit_code

    def _judge(self, recorded: DataFile, op: Any, script_call: ScriptCall, order: CallOrder) -> Attempt:
        """Run the case in ``recorded`` with its calls in ``order``, and return the attempt, which holds the result."""
        under_test = op if isinstance(op, OpUnderTest) else user_code.as_op_under_test(op)
        call, description = recorded.meta.call, recorded.description
        options, comparison_options = (
            msgspec.convert(description["npu"], NpuOptions),
            msgspec.convert(description["leniency"], ComparisonOptions),
        )
        result = Result(description["case"], recorded.meta.hash, self._mode, "error")
        repeats = msgspec.convert(description["repeats"], Repeats)
        attempt = Attempt(
            call,
            call.tensors(),
            options,
            recorded,
            recorded.inputs,
            comparison_options,
            result,
            recorded.upstream(),
            repeats,
        )
        attempt.order, compare_file = order, description["compare_file"]
        attempt.batch = description["batch"] and msgspec.convert(description["batch"], BatchAxes)
        with _exit_on_setup_error():
            attempt.compare = load_compare(call, _users_source(compare_file) if compare_file else None)
        self._runner.check(
            OpUnderTest(under_test.function, under_test.settings, under_test.is_user_code, script_call), attempt
        )
        return attempt
