"""Tracing a call: running it on the CPU under a dispatch mode that lists the ATen ops that it uses.

Recording calls ``trace_call``. It then chooses each result's comparison rule from the ops in the trace, and not from
the name of the function. trace.py has the types. Terms:

- A step is one ATen op in the trace. A mask is a set of steps, held as an integer with one bit for each step.
- The native run is the ordinary run of the call, without tracing.
- A position names a tensor argument, such as "args[0]". Its base is the whole buffer that the argument is a view of.
- A ``Ref`` describes a tensor as a view of a numbered storage, and holds no values.
- An opaque step is one whose inside the trace does not show.
- The poison is a byte that fills newly allocated memory, so that a result that reads uninitialised memory shows it.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, reduce
from operator import or_
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from goldens.arrays.content import Array, fast_digest
from goldens.compare.call import Observed, base_name
from goldens.errors import Unrecordable
from goldens.execution.base import host_memory, internals
from goldens.execution.base.tensors import from_array, is_inexact, is_real_float, whole_storage
from goldens.execution.calling import calls
from goldens.execution.tracing import aten, remembered
from goldens.execution.tracing.trace import (
    WHOLE_CALL,
    Decide,
    Ref,
    Step,
    Trace,
    flat,
    float_bits,
    inexact_steps,
    map_arguments,
    refs_in,
)
from goldens.model.case import Call
from goldens.model.inputs import Input

# The ops in _OPS_WITH_UNDECLARED_WRITES change these arguments, although their schemas do not say so. The last
# two ops are seen in inference mode.
_UNDECLARED_WRITES = ("running_mean", "running_var")
_OPS_WITH_UNDECLARED_WRITES = ("native_batch_norm", "batch_norm", "instance_norm")
# Through these methods, a tensor's values leave torch.
_ESCAPING_METHODS = ("numpy", "tolist", "__array__", "data_ptr", "__dlpack__")


@dataclass
class TracedCall:
    """A call's trace, and what the traced run gave."""

    trace: Trace
    # Every tensor that can be judged, by a name such as "output", "grad(args[0])", "args[0]" or "base(args[0])".
    refs: dict[str, Ref]
    observed: Observed  # the results and side effects of the traced run
    written_inputs: set[str]  # the bases that some step wrote, each by the position of the input that defines it
    own_results: dict[str, torch.Tensor]  # the nonempty results that share no input's or incoming gradient's storage


@dataclass(frozen=True)
class Schema:
    """What tracing and capture need to know from an op's schema."""

    name: str  # "add" for ``aten.add_`` and ``aten._foreach_add`` too; "namespace::name" for an op outside ATen
    arguments: tuple[str, ...]  # the names of the arguments, in order
    defaults: dict[str, Any]
    written: frozenset[str]  # the names of the arguments that the op changes
    destinations: frozenset[str]  # the written arguments that are keyword-only, such as ``out``. They are not read.
    is_view: bool  # the op only makes or changes a view, and touches no values


@cache
def schema_of(op: internals.OpOverload) -> Schema:
    """Return the ``Schema`` of ``op``. The in-place, foreach and view-copy variants of an op get the same name."""
    arguments = internals.schema_arguments(op)
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    name = name if name.endswith("__") else name.removesuffix("_")  # ``__and__`` is not an in-place name
    if op.namespace != "aten":
        name = f"{op.namespace}::{name}"
    elif name.endswith("_copy") and name not in aten.EXACT:  # ``index_copy`` and ``_to_copy`` are not view copies
        name = name.removesuffix("_copy")
    written = {argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write}
    if name in _OPS_WITH_UNDECLARED_WRITES:
        written.update(_UNDECLARED_WRITES)
    return Schema(
        name,
        tuple(argument.name for argument in arguments),
        {argument.name: argument.default_value for argument in arguments if argument.has_default_value()},
        frozenset(written),
        frozenset(argument.name for argument in arguments if argument.name in written and argument.kwarg_only),
        op.is_view
        or torch.Tag.inplace_view in op.tags
        or name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"),  # views, but not in their schemas
    )


class _Tracer(internals.TorchDispatchMode):
    """A dispatch mode that runs each ATen op, and appends it to ``trace``.

    It sets ``opaque`` when it meets something that a trace cannot describe. ``placed`` holds the call's input tensors
    and their bases. ``inputs`` holds the values of each base from before the call, as a NumPy array. ``decide`` may
    change the indices that a selection returns, or the mask that a comparison returns.
    """

    def __init__(
        self, placed: calls.PlacedInputs, inputs: Mapping[str, Input], poison: int, decide: Decide | None = None
    ) -> None:
        super().__init__()
        self._decide = decide
        self.trace = Trace()
        self.opaque = False
        self._poison = poison
        self._alive: dict[int, torch.UntypedStorage] = {}  # held, so that no storage's number is used again
        for position, base in placed.bases.items():
            ref = self.ref(base, from_outside=False)
            self.trace.initial_values[ref.storage] = from_array(inputs[position].values).reshape(-1)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # this avoids importing dynamo, which takes longer than most recordings

    def ref(self, tensor: Any, from_outside: bool = True) -> Any:
        """Return the ``Ref`` of ``tensor``, and register its storage. Return any other kind of value unchanged.

        If the storage is new and ``from_outside`` is true, no step created it, so its contents are saved in
        ``trace.initial_values``. For a sparse, nested, meta or quantized tensor, set ``opaque`` and return None.
        """
        if not isinstance(tensor, torch.Tensor):
            return tensor
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
            self.opaque = True
            return None
        if internals.is_lazy_zeros(tensor):  # autograd's ZeroTensor has no memory, so trace real zeros as a constant
            tensor, from_outside = torch.zeros(tensor.shape, dtype=tensor.dtype), True
        storage = tensor.untyped_storage()
        number = internals.storage_id(tensor)
        if number not in self._alive:
            self._alive[number] = storage
            self.trace.storages[number] = tensor.dtype, 0
            if from_outside:
                self.trace.initial_values[number] = whole_storage(tensor).clone()
        dtype = self.trace.storages[number][0]
        self.trace.storages[number] = dtype, storage.nbytes() // dtype.itemsize
        shape, offset = tuple(tensor.shape), int(tensor.storage_offset())
        return Ref(number, tensor.dtype, shape, tensor.stride(), offset, tensor.is_conj(), tensor.is_neg())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run ``op``, and record it unless it is a view op. The result of an op such as ``empty`` gets the poison.

        Raise ``Unrecordable`` if the op is given a generator, since replay can seed only the default ones.
        """
        schema = schema_of(op)
        if schema.is_view:
            return op(*args, **(kwargs or {}))
        named_args = dict(zip(schema.arguments, args)) | (kwargs or {})
        rng_state = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in op.tags else None
        result = self.step(schema, op, named_args, lambda: remembered.call_op(op, args, kwargs or {}))
        self.trace.steps[-1].is_tagged_pointwise = torch.Tag.pointwise in op.tags
        self.trace.steps[-1].is_tagged_random = rng_state is not None
        self.trace.steps[-1].draws = rng_state is not None and not rng_state.equal(torch.get_rng_state())
        if rng_state is not None and named_args.get("generator") is not None:
            raise Unrecordable("random", f"its result is random, and {op} has a generator of its own; leave that out")
        if schema.name in aten.UNINITIALISED and not self.opaque:
            result.untyped_storage().fill_(self._poison)
        if (step := self.trace.steps[-1]).decides and not self.opaque:
            self._note_decision(step, named_args, result)
        return result

    def _note_decision(self, step: Step, named_args: dict[str, Any], result: Any) -> None:
        """Let ``decide`` change the ``result`` of ``step``, and then keep a copy of it in the step."""
        if self._decide:
            self._decide(step, named_args, result)
        *_, decision = flat(result)
        if step.gives_indices or step.upstream:  # a comparison of the call's own inputs is the same in every rerun
            step.decision = decision.clone()
        if step.gives_indices and step.upstream:
            step.keys = named_args["self"].detach().clone()

    def step(self, schema: Schema, op: Callable[..., Any], named_args: dict[str, Any], run: Callable[[], Any]) -> Any:
        """Call ``run``, append it to the trace as a step of ``op`` on ``named_args``, and return its result.

        For each storage that the step creates or writes, also update the masks ``trace.writers`` and
        ``trace.error_sources``. Set ``opaque`` if the step returns a Python float or complex number that depends on an
        earlier rounding.
        """
        args = {name: map_arguments(self.ref, value) for name, value in named_args.items()}
        result = run()
        args |= {name: map_arguments(self.ref, named_args[name]) for name in schema.destinations}  # out= may be resized
        upstream = 0
        for ref in refs_in(args.values()):
            upstream |= self.trace.writers.get(ref.storage, 0)
        outputs = [
            self.ref(item, from_outside=False) if isinstance(item, torch.Tensor) else None for item in flat(result)
        ]
        written = frozenset(name for name in schema.written if refs_in([args.get(name)]))
        index = len(self.trace.steps)
        sources = {ref.storage: self.trace.error_sources.get(ref.storage, 0) for ref in refs_in(args.values())}
        step = Step(
            index, schema.name, op, args, schema.defaults, outputs, written, schema.destinations, upstream, sources
        )
        self.trace.steps.append(step)
        changed = {ref.storage for ref in refs_in(args[name] for name in written)}
        only_read = {ref.storage for ref in step.inputs} - changed
        for ref in step.results:
            if ref.storage not in only_read:
                self.trace.writers[ref.storage] = upstream | 1 << index
                self.trace.error_sources[ref.storage] = self._error_sources(step, ref)
        # A rounded value may leave as a Python number, as with item(). A later step would show it only as a constant.
        if any(isinstance(item, (float, complex)) for item in flat(result)) and inexact_steps(
            self.trace.steps_in_mask(upstream)
        ):
            self.opaque = True
        return result

    def _error_sources(self, step: Step, result: Ref) -> int:
        """Return the mask of the steps whose rounding errors may be in the storage of ``result``, after ``step``.

        Integers, bools, whole numbers (as from ``floor``) and the results of a cast to float8 hold no rounding error:
        an earlier error either makes them jump, or vanishes. If such floating-point numbers fill only a part of the
        storage, it keeps the errors that it had. Any other result holds the errors of all the arguments, and the step
        itself is added even if it is exact.
        """
        if not is_inexact(result.dtype):
            return 0
        if step.gives_whole_numbers or step.casts_to_float8:
            is_whole_storage = self.trace.is_all_of_its_storage(result)
            return 0 if is_whole_storage else step.error_sources.get(result.storage, 0)
        return reduce(or_, step.error_sources.values(), 1 << step.index)


class _EscapeWatch(TorchFunctionMode):
    """A function mode that sets ``escaped`` when floating-point or complex values leave torch, for example to NumPy.

    A trace cannot see what is computed from those values.
    """

    escaped = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in _ESCAPING_METHODS and is_inexact(args[0].dtype):
            self.escaped = True
        return function(*args, **(kwargs or {}))


def trace_call(
    under_test: calls.OpUnderTest,
    call: Call,
    place: Callable[[], calls.PlacedInputs],
    inputs: Mapping[str, Input],
    native: Observed,
    poison: int,
) -> TracedCall:
    """Run ``call`` on the CPU and return its trace.

    If the ATen ops do not account for all that the call does, the call is run again and traced as one opaque step.

    Args:
        under_test: The op or function to call.
        call: Its arguments, as data.
        place: Returns new CPU tensors for the call's inputs, each time that it is called.
        inputs: The values of those inputs' bases, by position.
        native: What the native run gave.
        poison: The byte that fills newly allocated memory.

    Raises:
        Unrecordable: The call has its own generator, or the last step behind a result is an op such as ``empty``.
    """
    placed, watch = place(), _EscapeWatch()
    tracer = _Tracer(placed, inputs, poison)
    # Only a user's function is watched, since torch's own ops do not compute outside torch.
    watch_user_code = watch if under_test.is_user_code else nullcontext()
    with host_memory.poisoned(poison), watch_user_code, tracer:
        returned = calls.invoke(under_test, call, placed)
    traced = _finish(tracer, call, placed, returned)
    if under_test.is_opaque or tracer.opaque or watch.escaped or not _trace_is_complete(traced, native, inputs):
        return _as_one_step(under_test, call, place(), inputs, native, poison)
    for name, ref in traced.refs.items():
        steps = traced.trace.steps_behind([ref])
        if name in returned and 0 not in ref.shape and steps and steps[-1].name in aten.UNINITIALISED:
            raise Unrecordable("uninitialised", f"{name} is uninitialised memory, from {steps[-1].name}; fill it first")

    def retrace(decide: Decide) -> tuple[Trace, dict[str, Ref]]:
        placed = place()
        tracer = _Tracer(placed, inputs, poison, decide)
        with tracer:
            returned = calls.invoke(under_test, call, placed)
        return tracer.trace, _finish(tracer, call, placed, returned).refs

    traced.trace.retrace = retrace
    return traced


def _finish(tracer: _Tracer, call: Call, placed: calls.PlacedInputs, returned: calls.Leaves) -> TracedCall:
    """Return the ``TracedCall`` of a finished run. ``returned`` holds the call's results and gradients, by name.

    This sets ``tracer.opaque`` if a result is of a kind that a trace cannot describe, such as a sparse tensor.
    """
    refs = {name: tracer.ref(value) for name, value in returned.items() if isinstance(value, torch.Tensor)}
    # An input is judged by its stored values, without its lazy conjugation or negation.
    refs |= {
        position: tracer.ref(tensor)._replace(conj=False, neg=False) for position, tensor in placed.tensors.items()
    }
    refs |= {base_name(position): tracer.ref(base) for position, base in placed.bases.items()}
    written = {position for position in placed.bases if refs[base_name(position)].storage in tracer.trace.writers}
    return TracedCall(
        tracer.trace, refs, calls.observe(call, placed, returned), written, calls.own_results(placed, returned)
    )


def _trace_is_complete(traced: TracedCall, native: Observed, inputs: Mapping[str, Input]) -> bool:
    """Return whether the trace accounts for all that the native run did.

    It does not if the two runs gave different names, shapes or dtypes. Nor does it if a base that no step wrote
    differs, after the native run, from its values in ``inputs``. Nor does it if the call returns a Python float or
    complex number and some step rounds, since the trace does not show where that number came from.
    """

    def signature(observed: Observed) -> list[Any]:
        return [(name, array.shape, array.dtype) for name, array in observed.arrays.items()]

    unseen_write = any(
        position not in traced.written_inputs and fast_digest(base) != inputs[position].digest
        for position, base in native.bases.items()
    )
    returns_python_float = any(
        result.kind == "number" and native.arrays[result.name].dtype.kind in "fc" for result in native.returned
    )
    may_return_rounded_float = returns_python_float and any(step.rounds for step in traced.trace.steps)
    return signature(native) == signature(traced.observed) and not unseen_write and not may_return_rounded_float


def _as_one_step(
    under_test: calls.OpUnderTest,
    call: Call,
    placed: calls.PlacedInputs,
    inputs: Mapping[str, Input],
    native: Observed,
    poison: int,
) -> TracedCall:
    """Run the call on ``placed``, and return a trace whose only step is the whole call.

    The step counts as writing each input whose base the native run changed. A Python float among its results gets a
    ``Ref`` too, as a tensor with no axes. The other arguments are as for ``trace_call``.
    """
    # ``invoke`` keeps the gradients that it feeds into the backward pass here, so every rerun gets the same ones.
    incoming_gradients: dict[int, Array] = {}
    first_results: calls.Leaves = {}  # the results and gradients of the first run, by name

    def whole_call(**tensors: torch.Tensor) -> list[Any]:
        """Make the call on ``tensors``, and return its results as a list, with each Python float as a tensor."""
        returned = calls.invoke(
            under_test, call, replace(placed, tensors=tensors, incoming_gradients={}), incoming_gradients
        )
        # A Python float is only as precise as the tensors that it came from.
        float_dtypes = (tensor.dtype for tensor in tensors.values() if is_real_float(tensor.dtype))
        narrowest = min(float_dtypes, key=float_bits, default=torch.float64)
        if not first_results:
            first_results.update(returned)
        return [
            torch.tensor(value, dtype=narrowest) if isinstance(value, float) else value for value in returned.values()
        ]

    changed = {position for position, base in native.bases.items() if fast_digest(base) != inputs[position].digest}
    # "shares" names the input that defines this input's base, if that is another one.
    written = frozenset(
        position for position, spec in placed.specs.items() if spec.source.get("shares", position) in changed
    )
    tracer = _Tracer(placed, inputs, poison)
    with host_memory.poisoned(poison):
        results = tracer.step(
            Schema(WHOLE_CALL, (), {}, written, frozenset(), False),
            whole_call,
            placed.tensors,
            lambda: whole_call(**placed.tensors),
        )
    traced = _finish(tracer, call, placed, first_results)
    traced.refs |= {
        name: tracer.ref(result)
        for name, result in zip(first_results, results)
        if isinstance(first_results[name], float)
    }
    return traced
