"""``capture --level module``: makes a case of each call of a module, as a program of the torch calls inside it.

Each running module has a ``Frame``, and each torch call is recorded in the graphs of the open frames. When a module
returns, ``frame_cases.py`` offers its cases. ``outside_calls.py`` handles the calls that are in no module's call.

A program is a list of calls as data. A graph (``CallGraph``) records the calls for one program, with the tensors that
enter it (its arguments) and leave it (its outputs). A frame has two: ``whole`` has all its calls, and ``between`` only
those of its own code. A rejected graph cannot be a case. A module's *address* is its place and name in its model.
``own_work`` hides capture's own torch calls from capture.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from goldens.errors import Unrecordable
from goldens.execution.base import internals
from goldens.execution.sources.capture import coverage
from goldens.execution.sources.capture.coverage import CallRecord, mark_autograd_nodes, record_of
from goldens.execution.sources.capture.frame_cases import FrameCases
from goldens.execution.sources.capture.frames import Frame, RunningFrames, tensors_in
from goldens.execution.sources.capture.module_graph import CallGraph, graph_without_dropout
from goldens.execution.sources.capture.outside_calls import OutsideCalls
from goldens.execution.sources.capture.paths import is_wrapper
from goldens.execution.sources.capture.portable_calls import FUSED, portable_call
from goldens.execution.sources.capture.watching import Args, Capture, Effects, Function, Kwargs
from goldens.execution.sources.common.function_names import is_operator, name_of_function
from goldens.execution.sources.common.graph import Node
from goldens.execution.sources.common.trees import leaves
from goldens.model.collection import CaptureRequest
from goldens.model.coverage import Phase
from goldens.model.ops import short_name

# Tensor methods that give the tensor's values to code outside torch.
_TO_ARRAYS = ("numpy", "tolist", "__array__", "__dlpack__")
_TO_NUMBERS = ("item", "__bool__", "__int__", "__float__", "__index__")
_TO_TEXT = ("__repr__", "__format__")
# Tensor methods that only read metadata or control autograd. They are never nodes of a graph.
_IGNORED = ("size", "dim", "stride", "numel", "is_contiguous", "is_floating_point", "requires_grad_")
# With these, a custom function passes a tensor on as it is. So does the one behind a module's backward hooks.
_IDENTITIES = ("view", "view_as", "alias")


class ModuleCapture(Capture):
    """Records the torch calls inside each selected module, and offers the module's cases when it returns."""

    def __init__(self, request: CaptureRequest) -> None:
        super().__init__(request)
        self._frames, self._cases = RunningFrames(), FrameCases(self)
        self._outside = OutsideCalls(self, self._frames, self._cases)
        self._last_began: dict[str, int] = {}  # for the latest call of each module outside a backward pass, by name
        # The script may register further ops, which the processes that record and replay do not have.
        self._namespaces = {name.partition("::")[0] for name in internals.registered_op_names()}

    @property
    def _is_recording(self) -> bool:
        """Whether a call made now belongs in a graph: it is inside a frame, but not inside a call being recorded.

        A backward pass belongs to a frame only if a module's own call starts it, as for a gradient penalty.
        """
        if not self._frames.stack or self.is_inside_function:
            return False
        frame = self._frames.stack[-1]
        return frame.kind == "module" or frame.autograd_node == internals.running_autograd_node_number()

    @property
    def _is_hidden(self) -> bool:
        """Whether only the ATen ops of a call made now are handled: it is inside a function, or a ``vmap`` or such."""
        return self.is_inside_function or internals.is_in_function_transform()

    def on_module(self, module: torch.nn.Module, call: Function, args: Args, kwargs: Kwargs) -> Any:
        """Run ``module`` in a new frame, and then offer its cases.

        A module gets no frame if ``--module`` selects neither it nor a caller, or if it is a temporary module with no
        address, as in ``nn.ReLU()(x)``. Nor does it get one if it runs inside a recorded function, or only wraps a
        model. A module that raises offers no case.
        """
        if self._is_hidden or is_wrapper(module):
            return call(module, *args, **kwargs)
        stack = self._frames.stack
        with self.own_work():
            self._outside.close(only="loss")
            self._outside.follow_caller([])
            address = self.paths.address_of(module, bool(stack))
            if address and stack:
                # What the caller's own code computed for this child is an output of that code.
                stack[-1].between.add_outputs(tensors_in(args, kwargs))
        if not address or not (address.is_selected or stack):
            return call(module, *args, **kwargs)
        frame = Frame(address, type(module).__name__, self.storages, next(self._cases.clock))
        if frame.autograd_node is None:
            self._last_began[address.name] = frame.began
        else:  # A checkpoint of the script's own making runs it again. Wrong gradients are ordered by the first run.
            frame.began = self._last_began.get(address.name, frame.began)
        # A module may also leave results in its arguments, such as a cache, or in its own attributes.
        return self._run_in(frame, lambda: call(module, *args, **kwargs), args, kwargs, vars(module))

    def on_function(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Call a torch function. Inside a frame, record the call as one node if a case can name the function."""
        name = name_of_function(function)
        if self._is_hidden or short_name(name) in _IGNORED:
            return function(*args, **kwargs)
        if short_name(name) in (*_TO_ARRAYS, *_TO_NUMBERS, *_TO_TEXT):
            return self._read_values(name, function, args, kwargs)
        if is_operator(name):
            call = portable_call(function, args, kwargs)
            with self.own_work():
                self._outside.follow_caller([] if short_name(name) == "detach" else call.operands(torch.Tensor))
            handle = self._record if self._is_recording else self._count
            return handle(call, lambda: self.run_function(function, args, kwargs))
        if function in (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            self._before_backward()  # already now, because it first makes the incoming gradients
        with self.own_work():
            self._outside.close_if_ended()
        return function(*args, **kwargs)  # ``on_op`` handles the ATen ops that it calls

    def on_op(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        """Call an ATen op. Record or count the call, unless it is part of a function that is being handled.

        Ops in the namespaces ``profiler`` and ``prim`` are never recorded. They compute nothing, and no case may call
        them.
        """
        if self.is_inside_function or op.namespace in ("profiler", "prim"):
            return self.run_op(op, args, kwargs)[0]
        call = Node(f"torch.ops.{op}", args, kwargs, hides_gradient=not torch.is_grad_enabled())
        if self._is_recording:
            return self._record(call, lambda: self.run_op(op, args, kwargs), is_aten_op=True)
        return self._count(call, lambda: self.run_op(op, args, kwargs), is_aten_op=True)

    def on_custom_function(self, name: str, apply: Callable[[], Any], inputs: Any) -> Any:
        """Call an ``autograd.Function``. Its ``forward`` is recorded as a part of the innermost frame's own code.

        No gradient passes through it in a program, unless it only passes its input on. So ``between`` is cut there:
        the inputs become outputs, and the results become arguments. The calls on both sides then keep their gradients.
        """
        if self._is_hidden:
            return apply()
        with self.own_work():
            self._outside.follow_caller(leaves(inputs, torch.Tensor))
        if not self._is_recording:
            return apply()
        frame, first_node = self._frames.stack[-1], internals.next_autograd_node_number()
        op_count = self._frames.op_count
        frame.custom_functions += torch.is_grad_enabled()
        try:
            result = apply()
        finally:
            frame.custom_functions -= torch.is_grad_enabled()
        with self.own_work():
            results = [tensor for tensor in leaves(result, torch.Tensor) if tensor.requires_grad]
            self._frames.unmarked = None
            record = self._new_record(frame, name, coverage.BY_AUTOGRAD)
            mark_autograd_nodes(record, results, first_node)
            if results and self._frames.op_count > op_count:
                handles = set(filter(None, map(self.storages.handle_of, results)))
                frame.between.add_outputs([*leaves(inputs, torch.Tensor), *results])
                frame.between.forget(handles)
                for caller in self._frames.stack:
                    caller.gives_all_gradients = False
        return result

    def on_custom_backward(self, node: Any, backward: Callable[[], Any]) -> Any:
        """Run a custom function's ``backward`` in a new frame, as a part of the module that called the function."""
        record = record_of(node)
        if self._is_hidden or not record or not record.module:
            return backward()
        detail = "backward=" + type(node).__name__.removesuffix("Backward")
        return self._run_in(Frame(*record.module, self.storages, next(self._cases.clock), "backward", detail), backward)

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        """Surround a backward pass. The frames that it ends are closed first."""
        if self.is_in_original_process and not self._is_hidden:
            self._before_backward()
        with super().backward_pass():
            yield

    def finish(self) -> None:
        """Offer the cases of the frames that are still open, and then report what is known only at the end."""
        if self.is_in_original_process:
            with self.own_work():
                self._outside.close_all()
                self._cases.like_blocks.end_passes()
            for item in self._cases.like_blocks.left_out():
                self.retained.report(item)
        super().finish()

    def _before_backward(self) -> None:
        """End a loss, or a method that the script called directly, so that its cases can get the coming gradients."""
        with self.own_work():
            self._outside.close()
            self._cases.like_blocks.end_passes()

    def _run_in(self, frame: Frame, run: Callable[[], Any], *holders: Any) -> Any:
        """Call ``run`` inside ``frame``, offer the frame's cases, and return the result.

        ``holders`` are further objects in which the call may leave results.
        """
        stack = self._frames.stack
        stack.append(frame)
        try:
            result = run()
        except BaseException:
            stack.pop()
            with self.own_work():
                self._cases.pass_on_records(frame, stack, "in a module that raised")
            raise
        stack.pop()
        with self.own_work():
            self._frames.mark_last_op()
            self._cases.offer_cases(frame, tensors_in(result, *holders))
            self._cases.pass_on_records(frame, stack)
            if stack:
                stack[-1].note_child(frame)
                stack[-1].keep_results(result)
        return result

    def _new_record(self, frame: Frame, name: str, reason: str = "") -> CallRecord:
        """Return a record for a call of the function ``name`` in the own code of ``frame``."""
        phase: Phase = "forward" if frame.autograd_node is None else "backward"
        record = self.coverage.new_record(phase, name, frame.address.name, reason)
        record.module = frame.address, frame.class_name
        frame.records.append(record)
        return record

    def _count(self, call: Node, run: Callable[[], tuple[Any, Effects]], is_aten_op: bool = False) -> Any:
        """Make a ``call`` that belongs to no frame by calling ``run``, count its work, and return its result."""
        first_node = internals.next_autograd_node_number()
        result, effects = run()
        with self.own_work():
            for frame in self._frames.stack:
                frame.between.forget(effects.written)
            may_make_nodes = not is_aten_op and not call.hides_gradient
            if effects.op_count or may_make_nodes:
                record = self._outside.count(short_name(call.op), effects.op_count, is_aten_op)
                if record and may_make_nodes:
                    mark_autograd_nodes(record, _results_of(call, result, effects), first_node)
        return result

    def _open_graphs(self) -> list[CallGraph]:
        """Return the graphs that a call made now belongs to: each frame's ``whole``, and the innermost ``between``."""
        return [*(frame.whole for frame in self._frames.stack), self._frames.stack[-1].between]

    def _record(self, call: Node, run: Callable[[], tuple[Any, Effects]], is_aten_op: bool = False) -> Any:
        """Make ``call`` by calling ``run``, record it in the open graphs, and return its result.

        A fused call is also recorded in a new graph of its own, which the innermost frame keeps. A call that no case
        can hold rejects each ``whole``, but ``between`` only leaves it out.
        """
        if any(map(is_lazy, call.operands(torch.Tensor))):  # a lazy module is about to make its weights
            return run()[0]
        *outer_frames, innermost = self._frames.stack
        name, between = short_name(call.op), innermost.between
        fused = CallGraph(self.storages) if name in FUSED else None
        graphs = self._open_graphs() + ([fused] if fused else [])
        call.hides_gradient &= not (innermost.custom_functions and name in _IDENTITIES)
        with self.own_work():
            self._frames.mark_last_op()
            reason = "" if self.wants_op(call.op) else coverage.NOT_SELECTED
            record = call.record = self._new_record(innermost, name, reason)
            for graph in graphs:
                graph.before_call(call)
        first_node = internals.next_autograd_node_number() - is_aten_op  # an ATen op's node exists before it runs
        result, effects = run()
        with self.own_work():
            record.op_count = effects.op_count
            self._frames.op_count += effects.op_count
            if not call.hides_gradient:
                self._frames.unmarked = record, _results_of(call, result, effects), first_node
                if not is_aten_op:
                    self._frames.mark_last_op()
            if problem := self._problem_of(call, effects):
                record.reason = record.reason or problem.kind
                between.leave_out_call(call.operands(torch.Tensor), effects.written)
                for frame in self._frames.stack:
                    frame.whole.reject(problem)
                fused = graph_without_dropout(self, call) if effects.is_random else None
            else:
                for graph in graphs:
                    graph.after_call(call, result, effects)
            # The callers' ``between`` graphs do not contain this call, so they cannot reproduce what it wrote.
            for frame in outer_frames:
                frame.between.forget(effects.written)
            if fused:
                fused.add_outputs(leaves(result, torch.Tensor))
                innermost.fused.append((fused, result))
            innermost.keep_results(result)
            if innermost.kind == "method" and innermost.note_written(effects.written) and not is_aten_op:
                self._outside.close()  # at once, or its snapshots would copy each weight that it sets
            if effects.op_count and innermost.kind != "backward" and not innermost.sets_weights:
                self._cases.like_blocks.measure(innermost.address, call, result)
        return result

    def _problem_of(self, call: Node, effects: Effects) -> Unrecordable | None:
        """Return why no case can hold ``call``, which had these ``effects``, or None if one can."""
        if effects.is_random:
            return Unrecordable("random", f"it calls {call.op}, which draws from a generator")
        if call.op.startswith("torch.ops.") and effects.computes:
            if call.op.split(".")[2] not in self._namespaces:
                return Unrecordable("an extension's op", f"it calls {call.op}, which torch alone does not have")
            if "_for_cpu" in call.op or "mkldnn" in call.op:
                return Unrecordable("an op of the CPU", f"it calls {call.op}, which a device does not have")
        return None

    def _read_values(self, op: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Make a call of ``op``, such as ``item`` or ``numpy``, that gives a tensor's values to Python. Return them.

        Whatever Python computes from those values becomes a constant of the program. So the tensor becomes an output of
        each open graph that computed it, and is judged too. But a floating-point array or list, as from ``numpy`` or
        ``tolist``, may feed a computation that capture cannot see. So that rejects each ``whole``. In ``between``, what
        comes back from that computation is an argument. Printing a tensor changes nothing.
        """
        tensor = args[0]
        with self.own_work():
            self._outside.close_if_ended()
            if self._is_recording and short_name(op) not in _TO_TEXT:
                for frame in self._frames.stack if short_name(op) in _TO_ARRAYS and tensor.is_floating_point() else ():
                    problem = Unrecordable("leaves torch", f"it hands a tensor's values to other code, with {op}")
                    frame.whole.reject(problem)
                for graph in self._open_graphs():
                    graph.add_outputs([tensor])
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):  # a subclass may need its own ops
            return function(*args, **kwargs)
        with internals.dispatch_modes_disabled():  # the ops that read or format the values are not the script's work
            return function(*args, **kwargs)


def _results_of(call: Node, result: Any, effects: Effects) -> list[torch.Tensor]:
    """Return the tensors that ``call`` returned as ``result``, and the one that it wrote, as ``x[0] = y`` does."""
    return leaves([result, call.args[:1] if effects.written else ()], torch.Tensor)
