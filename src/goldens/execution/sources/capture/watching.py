"""Intercepts the calls of a user's script, in all its threads, for ``goldens capture``.

There are three kinds of call, and each may contain calls of the next kind:

- A module's call, seen by patching ``torch.nn.Module.__call__``.
- A torch function's call, such as ``F.linear``, seen by a ``TorchFunctionMode``.
- An ATen op's call, such as ``aten.addmm``, seen by a ``TorchDispatchMode``.

``autograd_hooks.py`` adds custom autograd functions, and the start of each backward pass.

``intercept_calls`` sends each call to a ``Capture``. Its two subclasses are in ``op_calls.py`` and ``module_calls.py``.

A snapshot keeps the values that a tensor had at one moment. It shares the script's storage until an op writes to that.
A ``StorageHandle`` identifies one storage. ``leaves`` lists the objects of one type in nested lists, tuples and dicts.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from goldens.errors import suggestion_for
from goldens.execution.base import internals
from goldens.execution.calling.memory_faults import has_memory
from goldens.execution.sources.capture.autograd_hooks import patch_autograd
from goldens.execution.sources.capture.coverage import Coverage
from goldens.execution.sources.capture.paths import ModulePaths
from goldens.execution.sources.capture.retained_cases import RetainedCases
from goldens.execution.sources.capture.snapshots import StorageHandle, StorageTracker
from goldens.execution.sources.common.trees import leaves
from goldens.execution.tracing import aten, remembered
from goldens.execution.tracing.tracer import schema_of
from goldens.model.collection import CaptureRequest, Note
from goldens.model.ops import short_name
from goldens.model.patterns import compile_wildcard

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# ATen ops that compute nothing that a kernel could get wrong.
_BOOKKEEPING = frozenset(
    "_local_scalar_dense lift_fresh _unsafe_view set is_same_size _has_compatible_shallow_copy_type".split()  # noqa: SIM905
)

_FILLER_BYTE = 0x3C  # fills uninitialised tensors. It makes an ordinary nonzero number in every dtype.


@dataclass
class Effects:
    """What one call did, apart from returning its result."""

    computes: bool = False  # it ran an op that is more than a view or bookkeeping
    op_count: int = 0  # how many such ops it ran, without those that only allocate memory
    is_random: bool = False  # it changed the state of the CPU's default random generator, or used another generator
    written: set[StorageHandle] = field(default_factory=set)  # the storages that it wrote


class _ThreadState(threading.local):
    effects: Effects | None = None  # of the call that ``Capture.run_function`` is running in this thread


class Capture:
    """The base class of both levels of capture.

    A subclass implements the ``on_`` methods. Each is called in place of the script's call, so it must make that call
    and return the result.

    Attributes:
        request: The options of the command.
        storages: Takes snapshots of tensors, and protects the snapshots from later writes.
        retained: The cases that are kept so far. It also sends messages for the user to the parent process.
        paths: The names of the script's modules.
        coverage: Counts the script's work, and how much of it the cases cover.
        outer_modes: Further function modes, which see each of the script's calls before capture does.
    """

    def __init__(self, request: CaptureRequest) -> None:
        self.request = request
        self.storages = StorageTracker()
        self.retained = RetainedCases(request)
        self.paths = ModulePaths(request.modules)
        self.coverage = Coverage()
        self.outer_modes: list[TorchFunctionMode] = []
        self._function_mode = _FunctionMode(self)
        self._thread_state, self._lock, self._pid = _ThreadState(), threading.RLock(), os.getpid()

    def on_module(self, module: torch.nn.Module, call: Function, args: Args, kwargs: Kwargs) -> Any:
        """Handle a call of ``module``. ``call`` is the original ``Module.__call__``."""
        raise NotImplementedError

    def on_function(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Handle a call of a torch function or a tensor method."""
        raise NotImplementedError

    def on_op(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        """Handle a call of an ATen op. The call must be made with ``run_op``."""
        raise NotImplementedError

    def on_custom_function(self, name: str, apply: Callable[[], Any], inputs: Any) -> Any:
        """Handle a call of the ``autograd.Function`` with this ``name`` on ``inputs``. ``apply`` makes the call."""
        return apply()

    def on_custom_backward(self, node: Any, backward: Callable[[], Any]) -> Any:
        """Handle a call of the ``backward`` of an ``autograd.Function``, whose context is the autograd ``node``."""
        return backward()

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        """Surround a backward pass, so that the Python code in it is intercepted too, as in hooks."""
        with self.function_modes():
            yield

    @contextmanager
    def function_modes(self) -> Iterator[None]:
        """Intercept the torch functions that this thread calls in the block.

        torch suspends a mode while the mode handles a call, such as ``backward``. Such a mode is entered again.
        """
        with ExitStack() as stack:
            for mode in (self._function_mode, *self.outer_modes):
                if mode not in internals.active_function_modes():
                    stack.enter_context(mode)
            yield

    @property
    def is_in_original_process(self) -> bool:
        """False in a forked child. The child inherits this object, but must not write to its files."""
        return os.getpid() == self._pid

    @property
    def is_inside_function(self) -> bool:
        """Whether this thread is inside a call that ``run_function`` is running."""
        return self._thread_state.effects is not None

    def wants_op(self, op: str) -> bool:
        """Return whether ``--op`` selects the op with this full name. Without that option, every op is selected."""
        return not self.request.ops or any(_pattern_matches(pattern, op) for pattern in self.request.ops)

    @contextmanager
    def own_work(self) -> Iterator[None]:
        """Run capture's own code: its torch calls are not intercepted, and only one thread runs it at a time."""
        with self._lock, internals.function_modes_disabled(), internals.dispatch_modes_disabled():
            yield

    def run_function(self, function: Function, args: Args, kwargs: Kwargs) -> tuple[Any, Effects]:
        """Call a torch function, and return its result and the combined effects of the ATen ops that it ran.

        Those ops still go through ``on_op``, and ``run_op`` adds up their effects. Calls of this method must not nest.
        """
        effects = self._thread_state.effects = Effects()
        try:
            result = function(*args, **kwargs)
        finally:
            self._thread_state.effects = None
        return result, effects

    def run_op(self, op: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Effects]:
        """Call an ATen op, and return its result and its effects.

        Before the op runs, any snapshot of a storage that the op will write gets its own copy of the bytes.
        Afterwards, the effects are also added to those of the enclosing ``run_function``, if there is one.
        """
        schema = schema_of(op)
        effects = Effects(computes(op), int(computes(op) and schema.name not in aten.UNINITIALISED))
        with self.own_work():
            arguments = dict(zip(schema.arguments, args)) | kwargs
            written = leaves([arguments.get(name) for name in schema.written], torch.Tensor)
            effects.written = self.storages.before_writing(written)
            # An op from outside ATen may draw random numbers without having the tag.
            may_be_random = torch.Tag.nondeterministic_seeded in op.tags or op.namespace != "aten"
            rng_state = torch.get_rng_state() if may_be_random else None
        with internals.function_modes_disabled():  # or else ``on_function`` could see these calls too
            result = remembered.call_op(op, args, kwargs)
            effects.is_random = rng_state is not None and not rng_state.equal(torch.get_rng_state())
        effects.is_random |= may_be_random and bool(leaves([args, kwargs], torch.Generator))
        if schema.name in aten.UNINITIALISED and has_memory(result):
            with self.own_work():  # old heap contents would reach a case, and change its hash in every run
                result.untyped_storage().fill_(1 if result.dtype == torch.bool else _FILLER_BYTE)
        if enclosing := self._thread_state.effects:
            enclosing.computes |= effects.computes
            enclosing.op_count += effects.op_count
            enclosing.is_random |= effects.is_random
            enclosing.written |= effects.written
        return result, effects

    def note(self, text: str) -> None:
        """Show ``text`` to the user at the end of the capture, once."""
        if self.is_in_original_process:
            self.retained.report(Note(text))

    def note_process(self, name: str) -> None:
        """Tell the user that the script started another process, ``name``, whose calls are not captured."""
        self.note(f"another process ran ({name}); its calls are not seen, so capture it on its own")

    def finish(self) -> None:
        """Report what is known only at the end: coverage, a too large capture's size, and unmatched ``--module``s."""
        if self.is_in_original_process:
            with self.own_work():
                self.coverage.write(self.request.folder)
            self.retained.report_if_too_large()
            for pattern in self.paths.unmatched:
                hint = suggestion_for(pattern, self.paths.names)
                self.retained.report(
                    Note(f"--module {pattern} matches no module that was called; {hint}", is_error=True)
                )


def computes(op: Any) -> bool:
    """Return whether the ATen op ``op`` computes values, unlike a view, a profiler's marker or other bookkeeping."""
    schema = schema_of(op)
    return not (schema.is_view or schema.name in _BOOKKEEPING or op.namespace in ("profiler", "prim"))


def _pattern_matches(pattern: str, op: str) -> bool:
    """Return whether an ``--op`` pattern, in which ``*`` matches any text, matches the full name ``op``.

    ``addmm``, ``torch.addmm``, ``aten.addmm`` and ``aten::addmm.default`` all match torch.ops.aten.addmm.default.
    """
    bare_pattern = pattern.replace("::", ".")
    for prefix in ("torch.ops.", "torch.nn.functional.", "torch.Tensor.", "torch.", "aten."):
        bare_pattern = bare_pattern.removeprefix(prefix)
    with_overload = op.removeprefix("torch.ops.").removeprefix("aten.")
    names = with_overload, with_overload.rpartition(".")[0], short_name(op)
    return any(compile_wildcard(bare_pattern).fullmatch(name) for name in names)


class _FunctionMode(TorchFunctionMode):
    """Sends each call of a torch function to ``capture.on_function``."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._capture.is_in_original_process:
            return self._capture.on_function(function, args, kwargs or {})
        return function(*args, **kwargs or {})


class _OpMode(internals.TorchDispatchMode):
    """Sends each call of an ATen op to ``capture.on_op``."""

    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self._capture = capture

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._capture.is_in_original_process:
            return self._capture.on_op(op, args, kwargs or {})
        return op(*args, **kwargs or {})


@contextmanager
def intercept_calls(capture: Capture) -> Iterator[None]:
    """Send the calls of modules, torch functions and ATen ops to ``capture``, and tell it of each new process.

    A torch mode applies to one thread only, so ``Thread.start`` is patched to make each new thread enter its own
    modes. Leaving the block ends only this thread's modes. The patches and the audit hook last as long as the process.
    """
    call_module, start_thread, start_process = torch.nn.Module.__call__, threading.Thread.start, BaseProcess.start

    def patched_module_call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if capture.is_in_original_process:
            return capture.on_module(module, call_module, args, kwargs)
        return call_module(module, *args, **kwargs)

    def patched_thread_start(thread: threading.Thread) -> None:
        run = thread.run

        def run_under_modes() -> None:
            with capture.function_modes(), _OpMode(capture):
                run()

        thread.run = run_under_modes  # type: ignore[method-assign]
        start_thread(thread)

    def patched_process_start(process: BaseProcess) -> None:
        capture.note_process("multiprocessing")
        start_process(process)

    def audit(event: str, details: tuple[Any, ...]) -> None:
        if event in ("subprocess.Popen", "os.posix_spawn", "os.exec"):
            capture.note_process(os.path.basename(os.fsdecode(details[0])))
        elif event in ("os.fork", "os.system"):
            capture.note_process(event)

    torch.nn.Module.__call__ = patched_module_call  # type: ignore[method-assign]
    threading.Thread.start = patched_thread_start  # type: ignore[method-assign, assignment]
    BaseProcess.start = patched_process_start  # type: ignore[method-assign, assignment]
    patch_autograd(capture)
    probe = torch.empty(0)
    with capture.function_modes(), _OpMode(capture):
        # The first op under a mode loads dynamo, which starts processes of its own. Those must not be reported as the
        # script's, so run an op before the audit hook is added.
        probe.detach()
        sys.addaudithook(audit)
        yield
