"""The ``TorchFunctionMode`` under which ``adopt`` runs a test. It routes each of the test's calls.

The mode sees only the outermost torch calls, and not those that they make in turn. The stubs for torch_npu,
``torch.compile`` and the assertions are not torch calls, so they call the ``Watcher`` themselves.

A *custom op* is one that only torch_npu or a plugin has. It cannot run on the CPU, so the test gets a ``Placeholder``
as its result. Comparing a placeholder, as with ``torch.allclose``, gives a ``DeferredComparison``. A claim counts as a
comparison only once the test asserts that it is true.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from goldens.errors import Unrecordable
from goldens.execution.base import internals
from goldens.execution.sources.adopt import call_kinds, compiled
from goldens.execution.sources.adopt.candidate_log import CandidateLog, NpuSettings
from goldens.execution.sources.adopt.comparisons import COMPARISON_FUNCTIONS, ComparedValues
from goldens.execution.sources.adopt.custom_ops import finish_custom_call
from goldens.execution.sources.adopt.draws import Draws
from goldens.execution.sources.adopt.expressions import MISSING, call_of
from goldens.execution.sources.adopt.placeholder import DeferredComparison, Difference, Placeholder, origins_of
from goldens.execution.sources.adopt.placeholder_calls import placeholder_call
from goldens.execution.sources.adopt.placement import NPU, TensorCopier, mark_on_device, memory_of
from goldens.execution.sources.adopt.plain_call import AdoptContext, PlainCall
from goldens.execution.sources.adopt.reference_matches import ReferenceMatcher
from goldens.execution.sources.adopt.tape import Tape
from goldens.execution.sources.common.trees import leaves
from goldens.model.ops import is_extension_op, is_plugin_op, short_name

_MAX_HELD_BYTES = 512 << 20  # for the tensors of the custom calls whose results the test may still compare
_EQUALITIES, _SUBTRACTIONS = ("eq", "__eq__"), ("sub", "__sub__", "subtract")
_READING_NUMBERS = ("item", "tolist", "__bool__", "__int__", "__float__", "__index__")


def _runs_on_cpu(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Return whether an extension's registered ``op`` can run here. It is tried on copies of the arguments."""
    if leaves([args, kwargs], Placeholder):
        return False
    try:
        args, kwargs = TensorCopier().copies([args, kwargs])
        with torch.no_grad():
            op(*args, **kwargs)
    except Exception:
        return False
    return True


class Watcher(TorchFunctionMode):
    """Collects the candidate cases of a test. Call ``begin``, run the test inside this mode, and then call ``end``.

    Creating a watcher also makes it the handler of all calls on placeholders in this process.

    Attributes:
        draws: The random tensors that tests have made. They are kept from one test to the next.
        switches: The NPU settings that tests have changed. They are kept likewise.
        candidate_log: The present test's candidates, and the calls that it left out.
    """

    def __init__(self) -> None:
        super().__init__()
        self.draws, self.switches = Draws(), NpuSettings()
        Placeholder.on_call = partial(placeholder_call, self._claim)
        self.begin()

    @property
    def custom_call_count(self) -> int:
        """How many calls of custom ops the present test has made."""
        return len(self._matcher.calls)

    def begin(self) -> None:
        """Start a new test, with an empty tape and an empty log."""
        MISSING.is_unreliable = False
        self.candidate_log, tape = CandidateLog(self.switches), Tape()
        self._matcher = ReferenceMatcher(self.candidate_log, tape)
        self._context = AdoptContext(self.draws, self.candidate_log, tape, self._matcher)

    def end(self) -> CandidateLog:
        """Make candidates from the test's remaining custom calls, and return the test's log."""
        # Later calls go first, because an earlier call may be a part of their cases.
        for call in reversed(self._matcher.calls):
            if not call.is_finished:
                finish_custom_call(call, self._matcher, self.candidate_log, self.draws)
        return self.candidate_log

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Handle one torch call of the test, and return what the test should get."""
        # A default device is a mode below this one. It would put the tensors that adopt itself makes on the NPU.
        has_default_device = internals.default_device_for(torch.arange)  # a factory that named_dims.py does not wrap
        with internals.function_modes_disabled() if has_default_device else nullcontext():
            return self._route(function, types, args, kwargs or {})

    def _route(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Pass one torch call to the code that handles its kind, and return the result.

        A call that takes a claim or a placeholder cannot run. Bookkeeping, such as ``size`` or ``backward``, runs but
        is not recorded. A comparison of a custom op's argument gives a claim. Any other call is a ``PlainCall``,
        unless it reads a tensor that a custom op has written.
        """
        name = call_kinds.original_name(function)
        op = short_name(name)
        operands = [] if call_kinds.is_tensor_literal(op, args) else [args, kwargs]
        if is_extension_op(name) and not _runs_on_cpu(function, args, kwargs):
            return self.call_custom(name, *args, **kwargs)
        if leaves(operands, DeferredComparison):
            return DeferredComparison.__torch_function__(function, types, args, kwargs)
        if leaves(operands, Placeholder):
            return placeholder_call(self._claim, op, args, kwargs)
        if op in call_kinds.BOOKKEEPING:
            return self._run_bookkeeping(function, name, args, kwargs)
        if op in call_kinds.COMPARISONS and any(map(self._matcher.expression_of, args[:2])):
            # One side is an argument that a custom op may have written, so the real answer is not known.
            return self._claim(COMPARISON_FUNCTIONS[op](*args, **kwargs))
        if op in _EQUALITIES + _SUBTRACTIONS and len(args) == 2 and not kwargs:
            if call := self._matcher.call_checked_by(*args):
                is_equality = op in _EQUALITIES
                return self._claim(COMPARISON_FUNCTIONS[op](*args)) if is_equality else Difference(args, {call})
        elif op in _READING_NUMBERS and (writers := self._matcher.plugin_calls_behind(args[0])):
            unknown = Placeholder(origins=writers)
            if op in ("item", "tolist", "__bool__"):
                return bool(unknown) if op == "__bool__" else unknown
            MISSING.is_unreliable = True  # Python needs a real number, so the test goes on with a wrong one
        return PlainCall(self._context, function, args, kwargs).run()

    def _run_bookkeeping(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a call that is neither recorded nor a case, and return the answer that it would give on an NPU.

        A tensor that is marked as on the NPU reports that device, and its gradient is marked so too. A missing gradient
        is a placeholder if any call did not run. A backward pass is noted in the log.
        """
        result = function(*args, **kwargs)
        if name in ("torch.Tensor.device", "torch.Tensor.is_cpu") and memory_of(args[0]).on_device:
            return False if result is True else torch.device(NPU, 0)
        if (
            name == "torch.Tensor.grad"
            and result is None
            and (self.candidate_log.has_custom_op or self.candidate_log.left_out)
        ):
            return Placeholder()  # the gradient may have had to pass through a call that did not run
        if name == "torch.Tensor.grad" and result is not None and memory_of(args[0]).on_device:
            mark_on_device(result)
        elif name == "torch.autograd.grad":
            inputs = leaves(args[1] if len(args) > 1 else kwargs["inputs"], torch.Tensor)
            for tensor, gradient in zip(inputs, result):
                if gradient is not None and memory_of(tensor).on_device:
                    mark_on_device(gradient)
        if short_name(name) in ("backward", "grad") and name != "torch.Tensor.grad":
            self.candidate_log.has_run_autograd = True
            self._context.reject_compiled(Unrecordable("not one graph", "the compiled function runs autograd itself"))
        return result

    def call_compiled(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call ``function``, which the test passed to ``torch.compile``, and return its result.

        The function runs eagerly. Its calls on the NPU become one candidate, or are noted as left out. A compiled
        function that is called inside another is simply part of the outer one.
        """
        if self._context.compiled:
            return function(*args, **kwargs)
        call = self._context.compiled = compiled.CompiledCall(self._context.tape)
        try:
            result = function(*args, **kwargs)
        finally:
            self._context.compiled = None
        self.candidate_log.has_computation = True
        if leaves([args, kwargs], Placeholder):
            return result  # the reason why those inputs are missing has been noted already
        with internals.function_modes_disabled():
            try:
                self.candidate_log.check_call_limits()
                self.candidate_log.keep(call.candidate(result, self.candidate_log, self.draws))
            except Exception as error:
                self.candidate_log.leave_out(compiled.COMPILE_OP, error)
        return result

    def call_custom(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        """Record a call of the custom op named ``op``, and return a placeholder for its result.

        The call becomes a candidate only later, once the test has compared its result. Until then, copies of its
        tensors are held. If those take too much memory, the oldest calls are finished early. Inside ``assertRaises``
        the call is left out.
        """
        with internals.function_modes_disabled():
            self.candidate_log.has_computation = self.candidate_log.has_custom_op = True
            if is_plugin_op(op):
                self.candidate_log.note_plugin_op()
            self._context.reject_compiled(Unrecordable("needs the NPU's result", f"the compiled function calls {op}"))
            if self.candidate_log.expected_exceptions:
                self.candidate_log.leave_out(
                    op, Unrecordable("needs the NPU's result", "only an NPU can tell that it raises")
                )
                return Placeholder()
            unfinished = [call for call in self._matcher.calls if not call.is_finished]
            while unfinished and sum(call.held_bytes for call in unfinished) > _MAX_HELD_BYTES:
                finish_custom_call(oldest := unfinished.pop(0), self._matcher, self.candidate_log, self.draws)
                oldest.args, oldest.kwargs = [Placeholder()], {}  # frees the copies; no later case can include it
            self.candidate_log.note_custom_op_inputs(leaves([args, kwargs], torch.Tensor))
            return Placeholder(self._matcher.record_call(op, args, kwargs))

    def compare(self, compared: ComparedValues) -> None:
        """Handle an assertion that two values agree. ``compared`` is those two values and the kind of comparison."""
        with internals.function_modes_disabled():
            self.candidate_log.note_inspected(compared[:2])
            self._matcher.compare(*compared)

    def _claim(self, compared: ComparedValues) -> DeferredComparison:
        """Return a claim that calls ``compare`` with ``compared`` if the test goes on to assert it."""
        expressions = filter(None, map(self._matcher.expression_of, compared[:2]))

        def confirm() -> None:
            for side, other in (compared[:2], compared[1::-1]):
                if isinstance(side, Placeholder):
                    side.note_equal(other)
            self.compare(compared)

        return DeferredComparison(confirm, origins_of(compared[:2]) | set(map(call_of, expressions)))
