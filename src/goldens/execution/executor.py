"""The entry point of ``execution``: set up a worker process, and run the tasks that the parent process sends.

workers/main.py creates one ``Executor`` and sends its answers back. model/tasks.py defines the tasks and the answers.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import torch

from goldens.errors import GoldensError, describe_exception
from goldens.execution import compile_cache
from goldens.execution.base import host_memory
from goldens.execution.base.file_reads import FileReads
from goldens.execution.calling import user_code
from goldens.execution.devices import open_device
from goldens.execution.preloading import Preloaded, kernel_and_extension_folders
from goldens.execution.replay.attempt import RunAgain
from goldens.execution.replay.case_runner import CaseRunner
from goldens.execution.replay.replayer import Replayer
from goldens.execution.sources.parameter_names import parameter_names
from goldens.model.identity import Code, comparable_code, identifying_entries
from goldens.model.tasks import (
    Answer,
    BatchTask,
    Calling,
    CallOrder,
    CheckTask,
    DryRunResult,
    DryRunTask,
    EvaluateTask,
    NamesTask,
    PlainRunTask,
    Question,
    Recorded,
    RecordTask,
    Refused,
    Replayed,
    ReplayTask,
    SamplesTask,
    Setup,
    SignatureTask,
    Source,
    Task,
)
from goldens.store import fingerprints


class Executor:
    """Runs the tasks of one worker process.

    Attributes:
        environment: The device, versions and variables of this worker, which the parent records for the run.
        code: The code that was loaded during set-up, with its digests. A recording worker does not list its packages.
    """

    def __init__(
        self,
        preloaded: Preloaded,
        card: int,
        on_preparing: Callable[[bool], None],
        before_call: Callable[[Calling], None],
    ) -> None:
        """Open the device, and load the user's extensions and kernels.

        Args:
            preloaded: The state that this process has from the fork server, with the setup that says what it is for.
            card: The index of the accelerator to use.
            on_preparing: Called with False before one-off work that no case's timeout should include, such as loading a
                compiler, and with True after it.
            before_call: Sends the parent what it must know if the next call kills this process.

        Raises:
            GoldensError: If the device, the backend or the user's code cannot be loaded.
        """
        self._preloaded, self._loaded_code, setup = preloaded, preloaded.loaded_code, preloaded.setup
        torch.default_generator.seed()  # every fork has the server's random state
        np.random.seed()
        if setup.compile_cache:  # user code may call torch.compile itself, and its graphs must not be kept
            compile_cache.use_scratch(setup.scratch)
        if setup.memory_bytes:
            host_memory.limit_memory(setup.memory_bytes)
        device = open_device(setup.device, card)
        self.environment = device.environment()
        self.code = list(preloaded.code)
        if setup.replays:
            self.code += self._loaded_code.collect_new()
            self.code += self._loaded_code.describe_kernel_folders(device.kernel_folders())
        runner = CaseRunner(device, setup.backend, setup.scratch, on_preparing, before_call)
        runner.has_extensions, runner.before_compiling = bool(setup.imports), self._before_compiling
        runner.is_compiler_tested = preloaded.is_compiler_tested
        self._load_user_code(setup)
        self._replayer = Replayer(setup, device, runner)
        if setup.backend not in ("", "inductor"):
            from goldens.execution.base.compiling import check_backend

            check_backend(setup.backend)
        self._on_preparing, self._runner = on_preparing, runner
        self._suite: Source | None = None  # the Python suite whose code has run
        self._record: Callable[[RecordTask], Recorded] | None = None

    def _load_user_code(self, setup: Setup) -> None:
        """Load the extensions and kernels that ``setup`` names, and add them and their imports to ``code``."""
        if setup.imports or setup.kernels:
            self._loaded_code.watch_user_code()
        self.code += dict.fromkeys(
            self._loaded_code.add_sent_source(kernel.source) for kernel in setup.kernels.values()
        )
        user_code.reject_ambiguous_imports(kernel_and_extension_folders(setup))
        for name in setup.imports:
            user_code.import_extension(name)
        for kernel in setup.kernels.values():
            user_code.load_kernel(kernel)
        imported = self._loaded_code.collect_new() if setup.replays else []
        self.code += imported
        # This digest must be the same whether or not the worker had the compiler preloaded.
        if added := [code for code in imported if code.path not in self._preloaded.shared_paths]:
            self.environment["imported_code"] = fingerprints.of_text(str(_names_and_digests(added)))
        self._cache_identity = [identifying_entries(self.environment), _names_and_digests(self.code), setup.backend]
        self.code += self._loaded_code.current_versions(setup.earlier_code, self.code)

    def _choose_cache_folder(self) -> None:
        """Send compiled code to the folder for this device, the code of the set-up, and the Python suite if any."""
        suite = self._suite and [self._suite.text, self._suite.helpers]
        compile_cache.use_folder(self._preloaded.setup.compile_cache, [*self._cache_identity, suite])

    def _before_compiling(self, order: CallOrder) -> None:
        """Prepare for this worker's first compilation, which is for a case with the call order ``order``.

        Raises:
            RunAgain: If user code has set a variable of the compiler after the compiler was preloaded.
        """
        if self._preloaded.has_missed_variables():
            raise RunAgain(order)
        self._choose_cache_folder()
        if self._preloaded.setup.backend == "inductor":
            compile_cache.protect_cpp_builds()

    def run(self, tasks: list[Task]) -> Iterator[Answer]:
        """Run one batch of ``tasks`` in order, and yield an answer for each.

        Stop early after an answer that has ``needs_new_worker`` set, which means that this process must be replaced. In
        dynamic mode, the cases of one batch (a *unit*) share one compiled function.
        """
        self._replayer.start_unit()
        for task in tasks:
            answer = (
                self._replay(task, task is tasks[-1]) if isinstance(task, ReplayTask) else self._run_other_task(task)
            )
            yield answer
            if isinstance(answer, Replayed) and answer.needs_new_worker:
                return

    def _replay(self, task: ReplayTask, ends_unit: bool) -> Replayed:
        """Replay one case, and add to its result the code that was loaded meanwhile."""
        if task.code:
            self._loaded_code.watch_user_code()
            self._loaded_code.ignore(task.code)  # the digest of the run's selected cases already covers this file
            if task.code != self._suite:
                self._suite = task.code
                if self._runner.compiler_problem is not None:  # this worker has compiled before
                    self._choose_cache_folder()
        answer = self._replayer.replay(task, ends_unit)
        answer.result.parameters = parameter_names(answer.result)
        answer.sets_compiler_variables = bool(answer.again) and self._preloaded.has_missed_variables()
        answer.result.code = self._loaded_code.collect_new()
        return answer

    @cached_property
    def _file_reads(self) -> FileReads:
        """Tracks the files that a suite reads. It starts on first access, which must precede the suite's code."""
        return FileReads()

    def _run_other_task(self, task: EvaluateTask | RecordTask | Question) -> Answer:
        """Run any task other than a replay. If it raises, return ``Refused`` with a message for the user."""
        from goldens.execution.record import batch_check, dry_run, recorder
        from goldens.execution.sources import opinfo, python_suite, samples, signatures

        try:
            if isinstance(task, (NamesTask, SamplesTask)):
                self._on_preparing(False)  # loading OpInfo takes longer than the task's own time limit may be
                opinfo.entries()
                self._on_preparing(True)
            match task:
                case EvaluateTask():
                    files, evaluated = self._file_reads, python_suite.evaluate(task)
                    evaluated.reads = files.new_dependencies(task.source)
                    evaluated.earlier_reads = {path: fingerprints.of_dependency(path) for path in task.earlier_reads}
                    return evaluated
                case DryRunTask():
                    return dry_run.try_call(task)
                case PlainRunTask():
                    return dry_run.run_plainly(task)
                case CheckTask():
                    return dry_run.check_can_record(task)
                case BatchTask():
                    batch_check.check_batch(task)
                    return DryRunResult()
                case SignatureTask():
                    return signatures.signature_of(task.op)
                case NamesTask():
                    return samples.matching_names(task.patterns)
                case SamplesTask():
                    return samples.samples_of(task.name)
            self._record = self._record or recorder.Recorder().record
            if not task.code:
                return self._record(task)
            files, recorded = self._file_reads, self._record(task)
            recorded.reads = files.new_dependencies(task.code)
            return recorded
        except GoldensError as error:
            return Refused(str(error))
        except MemoryError:
            return Refused("it does not fit this machine's memory; lower -j, or make it smaller")
        except (Exception, SystemExit) as error:
            return Refused(describe_exception(error))


def _names_and_digests(loaded: list[Code]) -> list[tuple[str, str]]:
    """Return the sorted (name, digest) pairs of ``loaded``. Unlike paths, these are the same on every machine."""
    return sorted((code.name, code.digest) for code in comparable_code(loaded))
