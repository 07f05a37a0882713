"""Chooses which of a large model's like blocks get cases: the first, the last, and those whose values go furthest.

*Like blocks* are children of one module that have the same classes and weight shapes, and whose names differ only in
digits, such as "layers.0" to "layers.31". They run the same kernels on the same shapes, so only their values can show
a fault that the first block misses. A *stack* here is four or more like blocks whose weights take over 32 MiB.

Which blocks go furthest is known only after a *pass*, in which the stack's blocks run once each. Until then, the
*offers* of a block wait. An offer is a function that makes one case, which is the costly part of capture.
"""

import math
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from goldens.execution.base import internals
from goldens.execution.base.tensors import is_inexact
from goldens.execution.sources.capture.extremes import Measure, extremes_of
from goldens.execution.sources.capture.paths import ModuleAddress, ModulePaths
from goldens.execution.sources.common.graph import Node
from goldens.execution.sources.common.trees import leaves
from goldens.model.collection import LeftOut

Offer = Callable[[], None]
# How far a block's values go, for each tensor of each of its calls, and each way to be extreme. Higher is further.
Reach = dict[Hashable, float]

_MIN_BLOCKS, _MIN_STACK_BYTES = 4, 32 << 20
_MAX_LEAD = 2  # a block is kept if its values are over this many times as large as those of the other kept blocks
_SMALLNESS_POWER = -1 / 4  # so that values which are 16 times as small also have a lead of 2
_MIN_ELEMENTS_TO_BE_SMALL = 64  # fewer may all be near zero by chance
_MAX_WAITING = 8  # each waiting block holds its activations


@dataclass
class _Waiting:
    """A block that has run in this pass, and is not kept so far."""

    reach: Reach = field(default_factory=dict)
    offers: list[Offer] = field(default_factory=list)


class Stack:
    """Chooses among the like ``blocks``, which are paths in the model's order. A block that is kept stays kept.

    Attributes:
        kept: The blocks that get cases.
        called: The blocks that have run.
    """

    def __init__(self, blocks: list[str]) -> None:
        self.blocks = blocks
        self.kept: set[str] = set()
        self.called: set[str] = set()
        self._pass: list[str] = []  # the blocks that have run in this pass, in order
        self._waiting: dict[str, _Waiting] = {}
        self._of_kept: Reach = {}
        self._of_all: Reach = {}
        self._is_first_choice = True

    def note_reach(self, block: str, reach: Reach) -> None:
        """Note how far the values of one call inside ``block`` go."""
        self._enter(block)
        _extend(self._of_all, reach)
        _extend(self._of_kept if block in self.kept else self._waiting[block].reach, reach)

    def offer(self, block: str, offer: Offer) -> None:
        """Call ``offer`` now if ``block`` is kept, or else when it comes to be kept in this pass."""
        self._enter(block)
        if block in self.kept:
            offer()
        else:
            self._waiting[block].offers.append(offer)

    def end_pass(self) -> None:
        """Keep the waiting blocks whose values have a lead of over 2, and forget the others.

        The first time, also keep the block that ran last, and the one with the largest lead, however small that is.
        """
        is_first_choice = self._is_first_choice and bool(self._waiting)
        if is_first_choice and self._pass[-1] in self._waiting:
            self._keep(self._pass[-1])
        self._drop_weakest(down_to=int(is_first_choice))
        for block in [block for block in self._waiting if self._lead(block)]:
            self._keep(block)
        self._is_first_choice &= not is_first_choice
        self._pass, self._waiting = [], {}

    def _enter(self, block: str) -> None:
        """Note that ``block`` is running. If it has run before in this pass, a new pass begins."""
        if self._pass[-1:] == [block]:
            return
        if block in self._pass:
            self.end_pass()
        self._drop_weakest(down_to=_MAX_WAITING)
        self._pass.append(block)
        self.called.add(block)
        self.kept = self.kept or {block}
        if block not in self.kept:
            self._waiting[block] = _Waiting()

    def _keep(self, block: str) -> None:
        waiting = self._waiting.pop(block)
        self.kept.add(block)
        _extend(self._of_kept, waiting.reach)
        for offer in waiting.offers:
            offer()

    def _drop_weakest(self, down_to: int) -> None:
        """Forget the waiting block with the smallest lead, until ``down_to`` are left or all have a lead of over 2."""
        while len(self._waiting) > down_to:
            leads = {block: self._lead(block) for block in self._waiting}
            weakest = min(leads, key=leads.__getitem__)
            if leads[weakest] > _MAX_LEAD:
                return
            del self._waiting[weakest]

    def _lead(self, block: str) -> float:
        """Return how many times further the stack's values go than the kept and waiting blocks' without ``block``.

        Only the tensors in which ``block`` goes furthest of those count. The lead is 0 if there are none, and infinite
        if it alone has some call, or a NaN or an infinity in some tensor.
        """
        others = [waiting.reach for name, waiting in self._waiting.items() if name != block]
        lead = 0.0
        for key, value in self._waiting[block].reach.items():
            if value > self._of_kept.get(key, 0):
                rest = max(reach.get(key, 0) for reach in (self._of_kept, *others))
                if value > rest:
                    lead = max(lead, self._of_all[key] / rest if rest else math.inf)
        return lead


def _extend(reach: Reach, further: Reach) -> None:
    """Raise each value of ``reach`` to that of ``further``, in place."""
    for key, value in further.items():
        if value > reach.get(key, 0):
            reach[key] = value


class _Place(NamedTuple):
    """Where a module is among like blocks."""

    role: str = ""  # the same for the modules that have the same path within like blocks
    # Each stack that it is in, with the path of its block there. The outermost comes first.
    blocks: tuple[tuple[Stack, str], ...] = ()


class LikeBlocks:
    """The stacks of all the script's models. Call the methods inside ``Capture.own_work``.

    A module that is in no stack has its cases made at once. So has every module, unless ``is_enabled``.
    """

    def __init__(self, paths: ModulePaths, is_enabled: bool) -> None:
        self._paths, self._is_enabled = paths, is_enabled
        self._models: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()  # by label
        self._places: dict[str, dict[str, _Place]] = {}  # by the model's label, and then by the module's path
        # Each stack, with its model's label and the place of the module that holds it. Outer stacks come first.
        self._stacks: list[tuple[Stack, str, _Place]] = []

    def measure(self, address: ModuleAddress, call: Node, result: Any) -> None:
        """Note the values that one torch ``call`` took and returned, in the own code of the module at ``address``."""
        place = self._place(address)
        reach = dict(_reach_of_call(place.role, call, result)) if place.blocks else {}
        for stack, block in place.blocks:
            stack.note_reach(block, reach)

    def offer(self, address: ModuleAddress, offer: Offer) -> None:
        """Call ``offer``, now or at the end of the pass, if each block that holds the module at ``address`` is kept."""
        for stack, block in self._place(address).blocks:
            offer = partial(stack.offer, block, offer)
        offer()

    def end(self, address: ModuleAddress) -> None:
        """Note that the module at ``address`` has returned. That ends the pass of each stack that it ends or holds."""
        inside = address.path + "." * bool(address.path)
        for stack, model, _ in reversed(self._stacks):
            if model == address.model and (stack.blocks[-1] == address.path or stack.blocks[0].startswith(inside)):
                stack.end_pass()

    def end_passes(self) -> None:
        """End the pass of every stack. A case must be made before a backward pass if it is to get gradients."""
        for stack, _, _ in reversed(self._stacks):
            stack.end_pass()

    def left_out(self) -> Iterator[LeftOut]:
        """Yield an item for each block that has run and got no case, unless the block around it got none either."""
        for stack, model, holder in self._stacks:
            if all(block in outer.kept for outer, block in holder.blocks):
                kept = ", ".join(block for block in stack.blocks if block in stack.kept)
                reason = (
                    f"their values are at most twice those of {kept}, which are kept; "
                    "keep others with --module PATH, or all with --module '*'"
                )
                for block in stack.blocks:
                    if block in stack.called - stack.kept:
                        yield LeftOut(f"like blocks of {model}", block, block, reason)

    def _place(self, address: ModuleAddress) -> _Place:
        """Return the place of the module at ``address``. If the module is new, first find the stacks of its model."""
        model = self._paths.module_named(address.model) if self._is_enabled else None
        if model is None:
            return _Place()
        if self._models.get(address.model) is not model:  # it may have taken the label of another model
            self._models[address.model], self._places[address.model] = model, {"": _Place()}
            self._add_places(address.model)
        places = self._places[address.model]
        if address.path not in places:
            self._add_places(address.model)
        return places.setdefault(address.path, _Place())

    def _add_places(self, label: str) -> None:
        """Give a place to each module that has none yet, in the model that has ``label``."""
        places = self._places[label]
        for path, module in self._models[label].named_modules():
            around, prefix = places[path], path + "." * bool(path)
            alike: dict[Hashable, dict[str, Module]] = defaultdict(dict)
            for name, child in module.named_children():
                if prefix + name not in places:
                    alike[re.sub(r"\d+", "", name), _structure(child)][prefix + name] = child
            for group in alike.values():
                stack = Stack(list(group)) if _is_stack(group.values()) else None
                self._stacks += [(stack, label, around)] if stack else []
                role = f"{around.role}.{next(iter(group)).removeprefix(prefix)}"  # all take the name of the first
                for block in group:
                    places[block] = _Place(role, (*around.blocks, *([(stack, block)] if stack else [])))


def _weights(module: Module) -> list[torch.Tensor]:
    """Return the parameters and buffers of ``module``, without those of a lazy module that have no shape yet."""
    return [tensor for tensor in (*module.parameters(), *module.buffers()) if not torch.nn.parameter.is_lazy(tensor)]


def _structure(module: Module) -> tuple[Any, ...]:
    """Return what like blocks have in common: the names and classes of their modules, and their weights' shapes."""
    classes = tuple((name, type(inner)) for name, inner in module.named_modules())
    return classes, tuple((weight.dtype, weight.shape) for weight in _weights(module))


def _is_stack(blocks: Iterable[Module]) -> bool:
    """Return whether the like ``blocks`` are so many and so large that only some should get cases."""
    weights = [_weights(block) for block in blocks]
    sizes = {id(weight): weight.numel() * weight.element_size() for of_block in weights for weight in of_block}
    return len(weights) >= _MIN_BLOCKS and sum(sizes.values()) > _MIN_STACK_BYTES


def _reach_of_call(role: str, call: Node, result: Any) -> Iterator[tuple[Hashable, float]]:
    """Yield the entries of a ``Reach`` for the tensors, other than weights, that ``call`` took and returned.

    Calls that may run another kernel have other keys: they differ in an op, a dtype, a flag, or the window of a
    convolution or a pooling. Other numbers may be the block's own index, so they do not count.
    """
    kinds = (int, str) if "conv" in call.op or "pool" in call.op else (bool, str)
    options = tuple(value for value in internals.tree_leaves([call.args, call.kwargs]) if isinstance(value, kinds))
    has_seen_non_finite = False  # it tells the call where a NaN arises from the calls that only pass it on
    for side, tensors in enumerate([call.operands(torch.Tensor), leaves(result, torch.Tensor)]):
        for index, tensor in enumerate(tensors):
            key = role, call.op, options, side, index, tensor.dtype
            yield key, 1
            is_activation = is_inexact(tensor.dtype) and not internals.is_parameter_or_view(tensor)
            extremes = extremes_of(tensor) if is_activation else {}
            non_finite = extremes.keys() & {Measure.NAN, Measure.INFINITE}
            yield from (((key, measure, has_seen_non_finite), 1) for measure in non_finite)
            has_seen_non_finite |= bool(non_finite)
            if largest := extremes.get(Measure.LARGEST):
                yield (key, Measure.LARGEST), largest
                if tensor.numel() >= _MIN_ELEMENTS_TO_BE_SMALL:
                    yield (key, Measure.SMALLEST), largest**_SMALLNESS_POWER
