"""Offers the cases of a frame that has ended (see ``frames.py``), for ``capture --level module``.

A frame may give three kinds of case. ``Extent`` names them, and docs/models.md describes them:

- "whole": all the calls of the module and of its children.
- "between": only the module's own calls, between those of its children. This is used when "whole" cannot be a case, or
  lacks gradients of the module's own calls. It leaves out a call that no case can hold, such as a random one.
- "call": one of the module's own calls that a device would run as a fused kernel, such as attention.

A graph (``CallGraph``) records the calls for one case, with the tensors that enter it (its arguments) and leave it (its
outputs). A rejected graph has a ``problem``, and cannot be a case. A case is only *offered*: ``RetainedCases`` decides
whether to keep it.
"""

from collections import Counter
from functools import partial
from itertools import count
from typing import Any

import msgspec
import torch

from goldens import limits
from goldens.errors import Unrecordable
from goldens.execution.sources.capture.frames import Frame
from goldens.execution.sources.capture.graph_case import GraphCase
from goldens.execution.sources.capture.like_blocks import LikeBlocks
from goldens.execution.sources.capture.module_graph import CallGraph
from goldens.execution.sources.capture.watching import Capture
from goldens.model.modules import Extent, ModuleCall
from goldens.model.ops import short_name

# A loss has no children, and a custom function's backward is a part of its module, as a fused call is.
_EXTENT_OF_OWN_CODE: dict[str, Extent] = {"loss": "whole", "backward": "call"}


class FrameCases:
    """Makes the cases of ``capture`` from its frames. Call the methods inside ``Capture.own_work``.

    Attributes:
        clock: Gives the order in which frames begin and end.
        like_blocks: Chooses which of a large model's repeated blocks get cases.
    """

    def __init__(self, capture: Capture) -> None:
        self._capture, self.clock = capture, count()
        self.like_blocks = LikeBlocks(capture.paths, is_enabled=not capture.request.modules)
        self._call_counts: Counter[tuple[str, str]] = Counter()  # by module name and the frame's detail

    def offer_cases(self, frame: Frame, results: list[torch.Tensor]) -> None:
        """Offer the cases of ``frame``. ``results`` are the tensors that it is known to have produced.

        The fused calls come first, unless the whole module is only one computing call. Then comes the "whole" case.
        This method rejects it if it has too many calls, or if the module holds repeated blocks whose weights are too
        large. If it is rejected, the reason is reported. Then, or if it lacks gradients of the module's own calls,
        "between" is offered too.
        """
        name, whole, between = frame.address.name, frame.whole, frame.between
        call_number = self._call_counts[name, frame.detail]
        self._call_counts[name, frame.detail] += 1
        for index, (graph, result) in enumerate(frame.fused if whole.problem or len(whole.computing_ops) > 1 else []):
            if not graph.problem and graph.nodes:
                detail = f"op={short_name(graph.nodes[0].op)}" + (f".{index}" if index else "")
                self._offer(frame, graph, "call", call_number, ",".join(filter(None, [frame.detail, detail])), result)
        if frame.is_large_stack:
            reason = "all its weights would be in memory at once, so its blocks are cases instead"
            whole.reject(Unrecordable("a stack of blocks", reason))
        for graph in (whole, between):
            if len(graph.nodes) > (limit := limits.PROGRAM_CALLS).value:
                graph.reject(Unrecordable("too long", f"it makes more calls than {limit.variable}, {limit.value:,}"))
            graph.add_outputs(results)
            graph.add_leftover_results()
        if not whole.problem:
            self._offer(frame, whole, "whole", call_number, "", results)
        elif problem := whole.problem if frame.is_module_call else between.problem:
            self._capture.retained.leave_out(name, problem)
        if not between.problem and (whole.problem or _adds_gradients(between)):
            extent = _EXTENT_OF_OWN_CODE.get(frame.kind, "between")
            self._offer(frame, between, extent, call_number, frame.detail or "between", results)
        if frame.is_module_call:
            self.like_blocks.end(frame.address)

    def pass_on_records(self, frame: Frame, callers: list[Frame], reason: str = "") -> None:
        """Count the work of ``frame``, unless the ``whole`` of one of its ``callers`` may yet cover it.

        ``reason`` says why the frame has offered no case, if it has not.
        """
        if problem := frame.between.problem:
            reason = reason or (problem.kind if isinstance(problem, Unrecordable) else "not plain data")
        for record in frame.records:
            record.reason = record.reason or reason
        if any(not caller.whole.problem for caller in callers):
            callers[-1].inner_records += frame.records + frame.inner_records
        else:
            for record in frame.records + frame.inner_records:
                self._capture.coverage.settle(record)

    def _offer(
        self, frame: Frame, graph: CallGraph, extent: Extent, call_number: int, detail: str, results: Any
    ) -> None:
        """Offer one ``graph`` of ``frame`` as a case, named "MODULE[call=CALL_NUMBER,DETAIL]".

        Nothing is offered if the graph has no computing op that ``--op`` selects, or if it neither returns nor writes
        a tensor. A backward pass through ``results``, the script's own tensors, will give the case gradients.

        ``call_number`` counts the module's earlier calls, and an empty ``detail`` is left out of the name. Only the
        first input that is no weight, and the first output, are measured to decide whether the call is extreme.
        """
        if not any(map(self._capture.wants_op, graph.computing_ops)) or not (graph.outputs or graph.written):
            return
        address = frame.address
        own_graph = graph if extent == "call" else frame.between  # without the calls of children
        ops = tuple(dict.fromkeys(own_graph.computing_ops))
        module = ModuleCall(address.model, address.path, frame.class_name, frame.began, next(self.clock), ops, extent)
        fields = {
            "name": f"{address.name}[{','.join(filter(None, [f'call={call_number}', detail]))}]",
            "tags": list(
                dict.fromkeys(["backward" if frame.kind == "backward" else "forward", address.name, frame.class_name])
            ),
            "module": msgspec.to_builtins(module),
        }
        # A weight's gradient is as large as the weight. So only the module whose own code uses the weight asks for it.
        own_storages = {argument.handle for argument in own_graph.arguments.values()}
        wants_gradient = {
            argument
            for argument in graph.arguments.values()
            if not argument.is_weight or argument.handle in own_storages
            if frame.gives_all_gradients or graph is not frame.whole
        }
        case = GraphCase(graph, wants_gradient)
        # Calls without gradients must not use up the limit, as an evaluation before the first training step would.
        group = f"{address.name} {detail}" + " with gradients" * case.has_gradients
        case.add_to_records(self._capture.coverage, group)
        offer = partial(case.offer, self._capture, group, address.name, fields, case.extremes(max_tensors=1), results)
        self.like_blocks.offer(address, offer)


def _adds_gradients(between: CallGraph) -> bool:
    """Return whether ``between`` can judge the gradient of a call for which no case that was offered so far can.

    That happens in a module whose inputs are integers and whose weights are its children's, and around a custom
    autograd function.
    """
    arguments = [value for value, snapshot in between.arguments.items() if snapshot.needs_grad]
    return any(node.computes and not node.record.gradient_cases for node in between.differentiated_nodes(arguments))
