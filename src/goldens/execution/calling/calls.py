"""Make a case's call on a device, and read back everything that the call did.

Recording and replay use the same three steps: ``place`` puts the inputs on the device, ``invoke`` makes the call, and
``observe`` copies the results and side effects to the host. These terms are used below:

- A *position* names a tensor argument, such as "args[0]", "args[1][2]" or a keyword.
- A *base* is the contiguous buffer of which an input is a view. Inputs may share a base. It is then listed under the
  position of one of them, its *owner*.
- The *leaves* are the returned values, with lists and dicts flattened. Their names are such as "output", "output[1]"
  and, for a gradient, "grad(args[0])". The outputs of a case's ``compare`` have names such as "compared[1]".
- An *incoming* or *upstream* gradient is one that is fed into an output for the backward pass.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from goldens.arrays.content import Array, fast_digest, strided
from goldens.compare.call import Layout, Observed, has_layout_changed, owner_of
from goldens.errors import GoldensError, Unrecordable
from goldens.execution.base import internals, process_state
from goldens.execution.base.operators import Operator
from goldens.execution.base.tensors import HOST, copy_to, dtype_name, from_array, is_inexact, to_array
from goldens.execution.calling import far_strides, memory_faults, nests, side_effects
from goldens.execution.devices.base import Device
from goldens.model.case import NO_NPU_OPTIONS, Call
from goldens.model.golden import MemoryFault, Returned
from goldens.model.inputs import Input, gradient_in_layout, upstream_gradient
from goldens.model.npu import NpuOptions
from goldens.model.placing import with_target_device
from goldens.model.values import Json, TensorSpec, decode_number, keyword_position

HAS_NAMED_TENSORS = hasattr(torch.Tensor, "refine_names")
COMPARED = "compared"  # the name of each output of a case's ``compare`` starts with this

Leaves = dict[str, Any]  # by name


@dataclass(frozen=True)
class OpUnderTest:
    """The function that a case calls (an operator, a user's kernel or function, or a program), and how to call it."""

    function: Operator
    # The process-wide settings to apply during each call, as the function's file and the extensions left them.
    settings: process_state.Changes = field(default_factory=dict)
    is_user_code: bool = False  # it is a user's kernel or a suite's function, which may use the host on purpose
    # A repro script writes out the call itself. This takes the function and the input tensors by position, and makes
    # that call. If it is None, the arguments are built from the case.
    script_call: Callable[[Operator, Mapping[str, torch.Tensor]], Any] | None = None
    # The case's ``compare``, if ``invoke`` should apply it too. This is only for a reference, so that one trace has the
    # steps of both. A kernel's results go to standard_form.py instead.
    compare: "OpUnderTest | None" = None
    is_opaque: bool = False  # its ATen ops do not show all that it computes, so it must be traced as one step


@dataclass
class PlacedInputs:
    """The inputs of one call on a device, by position, and what ``invoke`` notes about that call."""

    specs: Mapping[str, TensorSpec]
    tensors: dict[str, torch.Tensor]  # the views that the call receives
    bases: dict[str, torch.Tensor]  # by the position of the owner
    device: torch.device
    uses_named_tensors: bool = False  # dimensions are passed by name, not by index
    # By output name: the incoming gradient that the backward pass was given, and its original values.
    incoming_gradients: dict[str, tuple[torch.Tensor, Array]] = field(default_factory=dict)
    changed_settings: set[str] = field(default_factory=set)  # process-wide settings that the call did not restore
    changed_containers: set[str] = field(default_factory=set)  # list and dict arguments that the call changed
    far: set[str] = field(default_factory=set)  # the inputs whose entry in `bases` is a far buffer (far_strides.py)

    def spec_on_device(self, position: str) -> TensorSpec:
        """Return the spec of the input at ``position``, with the strides that the call receives."""
        return far_strides.far_spec(self.specs[position]) if position in self.far else self.specs[position]

    def download_bases(self) -> dict[str, Array]:
        """Return the present values of each base, by the position of its owner."""
        return {
            position: to_array(far_strides.download(base, self.specs[position]) if position in self.far else base)
            for position, base in self.bases.items()
        }


def place(
    specs: Mapping[str, TensorSpec],
    inputs: Mapping[str, Input],
    device: Device,
    options: NpuOptions = NO_NPU_OPTIONS,
    named: bool = False,
    far: bool = False,
) -> PlacedInputs:
    """Copy a call's inputs to ``device``, with the strides and offsets that the case asks for.

    Each base is uploaded whole and the views are taken on the device, because a transfer drops strides and offsets. An
    input whose spec has ``host`` set stays on the CPU.

    Args:
        specs: The dtype and layout of each input, by position.
        inputs: The values of each base, by the position of its owner. They are copied, so the call cannot change them.
        device: The device that will run the call.
        options: The case's NPU options, such as the memory format.
        named: Whether to give the tensors the dimension names that their specs have.
        far: Whether to apply each spec's ``far_stride``. A replay does, and recording does not.
    """
    placed = PlacedInputs(specs, {}, {}, device.handle, named)
    for position, base_input in inputs.items():
        host = from_array(base_input.values)
        if far and specs[position].far_stride:
            placed.bases[position] = far_strides.upload(host, specs[position], device)
            placed.far.add(position)
        elif specs[position].host:
            placed.bases[position] = copy_to(host, HOST)
        else:
            placed.bases[position] = device.upload(host, options.for_tensor(position))
    for position in specs:
        spec = placed.spec_on_device(position)
        base = placed.bases[owner_of(position, spec)]
        tensor = base.detach() if spec.is_whole_base else base.as_strided(spec.shape, spec.strides, spec.offset)
        if not spec.host:
            device.confirm_placement(tensor, position, options.for_tensor(position))
        tensor = tensor.conj() if spec.conj else tensor
        tensor = internals.negated_view(tensor) if spec.neg else tensor
        placed.tensors[position] = tensor.refine_names(*spec.names) if named and spec.names else tensor  # type: ignore[attr-defined]
    return placed


def invoke(
    under_test: OpUnderTest,
    call: Call,
    placed: PlacedInputs,
    upstream: dict[int, Array] | None = None,
    run: Callable[[Callable[[], Any]], Any] = lambda work: work(),
) -> Leaves:
    """Make the call, and the backward pass if the case asks for gradients. Return the leaves by name.

    An exception from the call propagates. Changed settings and changed list or dict arguments are noted in ``placed``.

    Args:
        under_test: The function to call.
        call: The case's description of the arguments.
        placed: The inputs, from ``place``.
        upstream: A cache of incoming gradients, by the index of the output. Missing ones are generated and added.
        run: Runs the forward pass and the backward pass, each given as a function of no arguments. Timing passes a
            stopwatch here.
    """
    grad_inputs = {position: placed.tensors[position].detach().requires_grad_() for position in call.grad}
    # So that ``observe`` inspects the same tensors that the kernel received.
    tensors = placed.tensors = placed.tensors | grad_inputs
    args, kwargs = build_arguments(call, placed)
    arguments_before = nests.copied((args, kwargs)) if under_test.compare else ()
    # A factory op has no input on the device, so make the device torch's default during the call.
    is_factory = placed.device.type != "cpu" and all(spec.host for spec in placed.specs.values())

    def make_call(*args: Any, **kwargs: Any) -> Any:
        with side_effects.watch_containers(args, kwargs, placed.changed_containers):
            return run(partial(under_test.function, *args, **kwargs))

    with (
        process_state.isolated_settings(under_test.settings, placed.changed_settings),
        placed.device if is_factory else nullcontext(),
    ):
        returned = under_test.script_call(make_call, tensors) if under_test.script_call else make_call(*args, **kwargs)
    if under_test.compare:
        return call_compare(under_test.compare, nests.copied(returned), *arguments_before)
    leaves = dict(nests.flatten(returned, "output"))
    if call.grad:
        outputs, incoming = _prepare_backward(call, leaves, placed, {} if upstream is None else upstream)
        sources = [tensors[position] for position in call.grad]
        with process_state.isolated_settings(under_test.settings, placed.changed_settings):
            gradients = run(partial(torch.autograd.grad, outputs, sources, incoming, allow_unused=True))
        leaves |= {
            f"grad({position})": _gradient_or_zeros(grad, tensor)
            for position, tensor, grad in zip(call.grad, sources, gradients)
        }
    return leaves


def call_compare(compare: OpUnderTest, result: Any, args: list[Any], kwargs: dict[str, Any]) -> Leaves:
    """Call a case's ``compare`` on the ``result`` and the arguments of a call, and return its leaves by name.

    It may change what it is given, so pass it copies.
    """
    with process_state.isolated_settings(compare.settings):
        return dict(nests.flatten(compare.function(result, *args, **kwargs), COMPARED))


def build_arguments(call: Call, placed: PlacedInputs) -> tuple[list[Any], dict[str, Any]]:
    """Return the positional and the keyword arguments of ``call``, with the tensors of ``placed``."""
    args, kwargs = with_target_device(call.op, call.args, call.kwargs)
    return _build(args, "args", placed.tensors, placed), {
        key: _build(value, keyword_position(key), placed.tensors, placed) for key, value in kwargs.items()
    }


def build_constant(value: Json, device: torch.device) -> Any:
    """Return the Python value for the serialized argument ``value``, which must contain no tensor."""
    return _build(value, "a constant", {}, PlacedInputs({}, {}, {}, device))


def is_gradient(name: str) -> bool:
    """Return whether the leaf called ``name`` is a gradient, and not a value that the call returned."""
    return name.startswith("grad(")


def _build(value: Json, position: str, tensors: Mapping[str, torch.Tensor], placed: PlacedInputs) -> Any:
    """Return the Python value for the serialized argument ``value`` at ``position``.

    A value that JSON lacks is serialized as ``{kind: body}``. Tensors are looked up in ``tensors`` by position.
    """
    if isinstance(value, list):
        return [_build(item, f"{position}[{index}]", tensors, placed) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    ((kind, body),) = value.items()
    match kind:
        case "tensor":
            return tensors[position]
        case "float" | "complex":
            return decode_number(value)
        case "dtype" | "layout" | "memory_format" if isinstance(vars(torch).get(body), getattr(torch, kind)):
            return getattr(torch, body)
        case "device":
            return placed.device
        case "dimension":
            return body["name" if placed.uses_named_tensors else "index"]
        case "tuple":
            return tuple(_build(body, position, tensors, placed))
        case "dict":
            return {key: _build(item, f"{position}[{key}]", tensors, placed) for key, item in body.items()}
        case "slice":
            return slice(*body)
        case "ellipsis":
            return ...
    raise GoldensError(f"{position}: this version of goldens or torch cannot build {value}; upgrade it")


def _prepare_backward(
    call: Call, leaves: Leaves, placed: PlacedInputs, upstream: dict[int, Array]
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Return the differentiable outputs, and an incoming gradient for each. Raise ``Unrecordable`` if there are none.

    The gradients come from ``upstream``, or are generated from the case's seed. They are also noted in ``placed``.
    """
    outputs, incoming = [], []
    for index, (name, leaf) in enumerate(leaves.items()):
        if isinstance(leaf, torch.Tensor) and leaf.requires_grad and is_inexact(leaf.dtype):
            if index not in upstream:
                upstream[index] = upstream_gradient(tuple(leaf.shape), dtype_name(leaf.dtype), index, call.seed)
            outputs.append(leaf)
            base, strides = gradient_in_layout(upstream[index], call.grad_layout)
            tensor = from_array(base).to(leaf.dtype).to(leaf.device)
            incoming.append(tensor.as_strided(leaf.shape, strides) if call.grad_layout else tensor)
            values = strided(base.copy(), tuple(leaf.shape), strides, 0) if call.grad_layout else upstream[index]
            placed.incoming_gradients[name] = incoming[-1], values
    if not outputs:
        raise Unrecordable(
            "not differentiable",
            "the case asks for gradients, but no output is differentiable; "
            "for a kernel with no backward pass, remove grad, or use `generate --without gradients`",
        )
    return outputs, incoming


def _gradient_or_zeros(gradient: torch.Tensor | None, tensor: torch.Tensor) -> torch.Tensor:
    """Return ``gradient``, or zeros like ``tensor`` if it is None.

    For an unused input, eager mode gives None where a compiler may give zeros. Both are correct.
    """
    return torch.zeros(tensor.shape, dtype=tensor.dtype).to(tensor.device) if gradient is None else gradient


def own_results(placed: PlacedInputs, leaves: Leaves) -> dict[str, torch.Tensor]:
    """Return the non-empty result tensors that do not share their storage with an input or an incoming gradient.

    These are the results for which the call had to provide memory itself.
    """
    gradients = (gradient for gradient, _ in placed.incoming_gradients.values())
    provided = {_storage_address(tensor) for tensor in (*placed.tensors.values(), *gradients)}
    return {
        name: leaf
        for name, leaf in leaves.items()
        if memory_faults.has_memory(leaf) and _storage_address(leaf) not in provided
    }


def observe(call: Call, placed: PlacedInputs, leaves: Leaves) -> Observed:
    """Copy to the host everything that a finished call did, so that it can be recorded or judged.

    The result has the ``leaves``, the current values and layout of each input and base, the aliasing between outputs
    and inputs, the memory faults, and the other side effects. For a call on the CPU, its arrays may share the tensors'
    memory.

    Raises:
        Unrecordable: If a leaf is not a dense tensor, a number, a string, a dtype or None.
    """
    observed = Observed([], {}, placed.download_bases(), {})
    for position, tensor in placed.tensors.items():
        owner = owner_of(position, placed.specs[position])
        layout = _layout_within(tensor, placed.bases[owner])
        if position in placed.far:
            spec, has_moved = placed.specs[position], has_layout_changed(placed.spec_on_device(position), layout)
            layout = None if has_moved else Layout(spec.shape, spec.strides, spec.offset)
        observed.layouts[position] = layout
        observed.arrays[position] = strided(observed.bases[owner], *layout) if layout else _download(tensor, placed)
    for name, leaf in leaves.items():
        if isinstance(leaf, torch.Tensor):
            returned = Returned(name, "tensor") if is_gradient(name) else _describe_returned_tensor(name, leaf, placed)
            observed.arrays[name] = observed.arrays[returned.same_as] if returned.same_as else _download(leaf, placed)
        elif isinstance(leaf, (bool, int, float, complex, np.number, np.bool_)):
            returned = Returned(name, "number")
            observed.arrays[name] = np.asarray(leaf)
        elif leaf is None or isinstance(leaf, (str, torch.dtype)):
            returned = Returned(name, repr(leaf))
        else:
            raise Unrecordable("not plain data", f"{name} is a {type(leaf).__name__}; return tensors or numbers")
        observed.returned.append(returned)
    # A gradient may be a view of any tensor, because autograd copies it before anyone can write to it.
    outputs = {name: tensor for name, tensor in own_results(placed, leaves).items() if not is_gradient(name)}
    observed.memory_faults += memory_faults.of_outputs(call, outputs, placed.tensors, placed.bases)
    specs_on_device = {position: placed.spec_on_device(position) for position in placed.specs}
    observed.memory_faults += memory_faults.of_inputs(specs_on_device, placed.tensors, placed.bases)
    observed.memory_faults += _incoming_gradient_faults(placed)
    observed.side_effects = side_effects.describe_changes(placed.changed_settings, placed.changed_containers)
    if not call.grad:
        observed.side_effects |= side_effects.describe_requires_grad(placed.tensors)
    return observed


def side_effects_after_exception(placed: PlacedInputs, inputs: Mapping[str, Input]) -> dict[str, str]:
    """Return a message for each side effect of a call that raised, by the name of the side effect.

    Any difference between a base in ``placed`` and its original values in ``inputs`` counts as one.
    """
    written = [
        position for position, base in placed.download_bases().items() if fast_digest(base) != inputs[position].digest
    ]
    messages = side_effects.describe_changes(placed.changed_settings, placed.changed_containers)
    return messages | dict.fromkeys(written, "the call changed this input before it raised")


def _incoming_gradient_faults(placed: PlacedInputs) -> Iterator[MemoryFault]:
    """Yield a fault for each incoming gradient whose shape or values the backward pass changed."""
    for name, (tensor, before) in placed.incoming_gradients.items():
        if tensor.shape != before.shape or fast_digest(to_array(tensor)) != fast_digest(before):
            message = "the backward wrote to its incoming gradient, which other branches of a model may still need"
            yield MemoryFault(name, "incoming_gradient", message)


def _download(tensor: torch.Tensor, placed: PlacedInputs) -> Array:
    """Return the values of ``tensor`` as an array on the host, without dimension names."""
    return to_array(tensor.rename(None) if placed.uses_named_tensors else tensor)  # type: ignore[attr-defined]


def _storage_address(tensor: torch.Tensor) -> tuple[str, int] | None:
    """Return the device type and address of the storage of ``tensor``, or None if it has no ordinary storage."""
    if tensor.layout != torch.strided or tensor.is_nested or internals.is_lazy_zeros(tensor):
        return None
    return tensor.device.type, tensor.untyped_storage().data_ptr()


def _layout(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def _layout_within(tensor: torch.Tensor, base: torch.Tensor) -> Layout | None:
    """Return the layout of ``tensor`` as a view of ``base``, or None if it no longer lies within ``base``."""
    layout = _layout(tensor)
    if tensor.dtype != base.dtype:
        return None
    if tensor.numel() == 0:
        return layout
    last_index = layout.offset + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides))
    return layout if last_index < base.numel() and _storage_address(tensor) == _storage_address(base) else None


def _describe_returned_tensor(name: str, leaf: torch.Tensor, placed: PlacedInputs) -> Returned:
    """Describe the returned tensor ``leaf``: which input's base it shares, and whether it is that same view."""
    address = _storage_address(leaf) if leaf.numel() else None
    sharing = [
        position for position, tensor in placed.tensors.items() if address and _storage_address(tensor) == address
    ]
    if not sharing:
        return Returned(name, "tensor")
    same_views = (position for position in sharing if _is_same_view(leaf, placed.tensors[position]))
    return Returned(name, "tensor", owner_of(sharing[0], placed.specs[sharing[0]]), next(same_views, None))


def _is_same_view(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Return whether two tensors on one storage are the same view. Strides of dimensions of size 1 do not matter."""

    def view_key(tensor: torch.Tensor) -> tuple[Any, ...]:
        strides = [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]
        return tensor.dtype, tensor.shape, strides, tensor.storage_offset(), tensor.is_conj(), tensor.is_neg()

    return view_key(left) == view_key(right)
