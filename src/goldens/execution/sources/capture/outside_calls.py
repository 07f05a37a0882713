"""Handles the calls that a script makes outside any module's call, for ``capture --level module``.

Such a call may be part of a module's method that the script called directly, such as ``forward`` or ``generate``, or
part of a loss. It then gets a frame. Capture sees neither the start nor the end of that code, only its calls. So the
frame begins at the first call, and is closed at the first call that comes from somewhere else. All other calls are only
counted, as those of an optimizer are. So are the ops of a backward pass.
"""

import torch

from goldens import limits
from goldens.execution.base import internals
from goldens.execution.sources.capture import coverage
from goldens.execution.sources.capture.callers import SCRIPT, find_caller
from goldens.execution.sources.capture.coverage import CallRecord
from goldens.execution.sources.capture.frame_cases import FrameCases
from goldens.execution.sources.capture.frames import Frame, FrameKind, RunningFrames
from goldens.execution.sources.capture.paths import ModuleAddress
from goldens.execution.sources.capture.watching import Capture
from goldens.model.ops import short_name

_LOSS = ModuleAddress("script", "", "script", True)
# A loss of only these calls is not worth a case. It just gives ``backward`` a scalar, and its value often cancels.
_PLAIN_REDUCTIONS = {"sum", "mean"}


class OutsideCalls:
    """Opens and closes the frames that end unseen, and counts other work. Call it inside ``Capture.own_work``."""

    def __init__(self, capture: Capture, frames: RunningFrames, cases: FrameCases) -> None:
        self._capture, self._frames, self._cases = capture, frames, cases
        self._open: dict[Frame, list[Frame]] = {}  # the frames of all threads that end unseen, each with its stack

    def follow_caller(self, operands: list[torch.Tensor]) -> None:
        """Before a call that takes ``operands``, close a frame that has ended, and open one if the call needs it.

        A loss begins with a call whose operands require a gradient.
        """
        self.close_if_ended()
        if self._frames.stack or internals.running_autograd_node_number() is not None:
            return
        capture, caller = self._capture, find_caller()
        if caller.method and isinstance(module := caller.owner, torch.nn.Module):
            new_model = None if capture.paths.has_address(module) else module
            if (address := capture.paths.address_of(module, False)) and address.is_selected:
                if (method := caller.method.f_code.co_name) == "forward":
                    frame = self._begin(address, type(module).__name__, "forward", "")
                else:
                    frame = self._begin(address, type(module).__name__, "method", f"method={method}")
                frame.method, frame.new_model = caller.method, new_model
        elif caller is SCRIPT and capture.request.modules in ([], ["*"]) and torch.is_grad_enabled():  # noqa: SIM102
            if any(tensor.requires_grad for tensor in operands):
                self._begin(_LOSS, _LOSS.model, "loss", "outside")

    def close_if_ended(self) -> None:
        """Close the innermost frame if it ends unseen, and the script has left its code.

        A long one, such as ``generate``, is also closed before it outgrows a program. Another then follows it.
        """
        if frame := self._closable():
            is_long = not frame.is_module_call and len(frame.results) >= limits.PROGRAM_CALLS.value // 10
            caller = find_caller()
            if is_long or caller.method is not frame.method or (frame.kind == "loss" and caller is not SCRIPT):
                self.close()

    def close(self, only: FrameKind | None = None) -> None:
        """Close the innermost frame if it ends unseen, and if it is of the kind ``only``, where that is given."""
        if (frame := self._closable()) and only in (None, frame.kind):
            self._frames.mark_last_op()
            self._close(frame)

    def close_all(self) -> None:
        """Close the frames of all threads, at the end of the script."""
        for frame in list(self._open):
            self._close(frame)

    def count(self, name: str, op_count: int, is_aten_op: bool) -> CallRecord | None:
        """Count the ``op_count`` ops of a call of the function ``name``, which belongs to no frame.

        Return the call's record. An op of a backward pass has none, if it counts for the call that it differentiates.
        """
        counts = self._capture.coverage
        if node := internals.running_autograd_node():
            if is_aten_op and (differentiated := coverage.record_of(node)):
                counts.count_backward(differentiated, op_count)
                return None
            of_op = coverage.NO_GRADIENT if node.next_functions else coverage.BY_AUTOGRAD
            record = counts.new_record("backward", name, "", of_op if is_aten_op else coverage.IN_HOOK)
        elif (caller := find_caller()).phase == "optimizer":
            record = counts.new_record(caller.phase, name, type(caller.owner).__name__, coverage.IN_OPTIMIZER)
        else:
            is_unselected = caller.method and self._capture.request.modules
            record = counts.new_record(
                caller.phase, name, "", coverage.NOT_SELECTED if is_unselected else coverage.OUTSIDE
            )
        record.op_count = op_count
        counts.settle(record)
        return record

    def _closable(self) -> Frame | None:
        """Return this thread's innermost frame, if it ends unseen and is not in the middle of a custom function."""
        frame = self._frames.stack[-1] if self._frames.stack else None
        return frame if frame in self._open and not frame.custom_functions else None

    def _begin(self, address: ModuleAddress, class_name: str, kind: FrameKind, detail: str) -> Frame:
        """Open a frame that ends unseen, and return it."""
        frame = Frame(address, class_name, self._capture.storages, next(self._cases.clock), kind, detail)
        self._frames.stack.append(frame)
        self._open[frame] = self._frames.stack
        return frame

    def _close(self, frame: Frame) -> None:
        """Close ``frame``, and offer its cases if it did work of the model."""
        stack = self._open.pop(frame)
        stack.remove(frame)
        if _is_work_of_model(frame):
            self._cases.offer_cases(frame, [])
            self._cases.pass_on_records(frame, stack)
            return
        for record in frame.records:
            record.phase, record.place = "other", ""
        self._cases.pass_on_records(frame, stack, coverage.OUTSIDE)
        if frame.new_model is not None and not frame.has_children:
            self._capture.paths.forget_model_of(frame.new_model)


def _is_work_of_model(frame: Frame) -> bool:
    """Return whether a frame that ends unseen is worth cases. A method that only sets the model up is not."""
    own = frame.between
    differentiable = {short_name(node.op) for node in own.nodes if node.computes and node.grad_operands}
    if frame.kind == "loss":
        return bool(differentiable - _PLAIN_REDUCTIONS) or not frame.gives_all_gradients
    uses_weights = any(argument.is_weight for argument in own.arguments.values())
    is_work = frame.kind == "forward" or frame.has_children or uses_weights or bool(differentiable)
    return is_work and not frame.sets_weights
