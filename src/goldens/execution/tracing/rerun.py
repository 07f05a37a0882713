"""Running a trace again, at another precision or with changed values.

A trace is the list of ATen ops (steps) that one call ran; see trace.py. A rerun calls those ops again, and not the
Python code that made them. So every constant, default and branch stays as it was in the traced call. The exception is
an opaque step (a custom op, or a whole call that could not be traced), whose code does run again. The modules in
budgets/ use reruns to compute the float64 reference, and to see how random errors change the results.

A ``Ref`` describes a tensor as a view of a numbered storage. The initial values are the first contents of the storages
that no step created: the call's inputs and any constants. A traced dtype is the one that a tensor had in the trace.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from goldens.arrays.content import Array
from goldens.execution.base import internals
from goldens.execution.base.internals import negated_view
from goldens.execution.base.tensors import is_inexact, is_real_float, to_array
from goldens.execution.tracing import aten
from goldens.execution.tracing.trace import Ref, Step, Trace, flat, float_bits, is_half, map_arguments, refs_in

Precision = Callable[[torch.dtype], torch.dtype]  # maps a dtype in the trace to the dtype that a rerun uses for it
Arguments = dict[str, Any]  # a step's arguments by name, with real tensors in place of each ``Ref``
Hook = Callable[[Step, Arguments], Any]  # runs one step and returns its result; it may change the arguments or result
TensorChange = Callable[[torch.Tensor], torch.Tensor]

# What a rerun raises when changed inputs leave an op's domain or change a shape, or when the op lacks the dtype.
RERUN_ERRORS = (RuntimeError, ValueError, TypeError, IndexError, ArithmeticError, AssertionError)
_MAX_ELEMENTS_ALWAYS_COPIED = 1 << 14  # copying a smaller result costs less than checking whether the copy is needed
_LARGE_INPUT_ELEMENTS = 1 << 20  # the converted copy of a larger input is freed after each step, to save memory


def native_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return ``dtype`` unchanged. This is the ``Precision`` of a rerun in the call's own dtypes."""
    return dtype


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    """Return float32 for a narrower floating-point ``dtype``, or else ``dtype``. A correct kernel computes in this."""
    return torch.float32 if is_real_float(dtype) and is_half(dtype) else dtype


def as_float64(dtype: torch.dtype) -> torch.dtype:
    """Return float64 for a floating-point ``dtype``, complex128 for a complex one, or else ``dtype``."""
    return torch.complex128 if dtype.is_complex else torch.float64 if is_real_float(dtype) else dtype


def run_step(step: Step, args: Arguments) -> Any:
    """Call the op of ``step`` on ``args``, and return its result. This is the ``Hook`` that changes nothing.

    A cast to float8 rounds to the float8 values in any precision, and returns them in the rerun's dtype.
    """
    if step.name == "_scaled_mm" and float_bits(args["self"].dtype) > 8:
        return _scaled_product(args)
    result = step.op(**args)
    if step.casts_to_float8 and result.dtype != step.results[0].dtype:
        source = args["src" if step.name == "copy" else "self"]
        result = result.copy_(source.to(torch.float32).to(step.results[0].dtype))
    return result


def _scaled_product(args: Arguments) -> torch.Tensor:
    """Compute ``torch._scaled_mm`` from ``args`` in a wider dtype. The op itself takes only float8 operands."""
    product = (args["self"] @ args["mat2"]) * args["scale_a"] * args["scale_b"]
    product = product if args.get("bias") is None else product + args["bias"]
    return product if args.get("out") is None else args["out"].copy_(product)


def impose_decision(step: Step, args: Arguments, result: Any, decision: torch.Tensor) -> None:
    """Overwrite the ``result`` of a ``step`` that decides, so that its indices or its mask are ``decision``.

    The values of a selection become the elements of its input, ``args["self"]``, at those indices.
    """
    *values, indices = flat(result)
    indices.copy_(decision)
    if values and args["self"].ndim:
        keys, axis = args["self"].detach(), step.arg("dim")
        with_axis = decision if decision.ndim == keys.ndim else decision.unsqueeze(axis)
        values[0].copy_(keys.gather(axis, with_axis).view(decision.shape))


class Rerun:
    """One new run of some of a trace's steps, in storages of its own. Make a new instance for each run.

    Args:
        trace: The trace, which is not changed.
        precision: Gives the dtype to use for each dtype in the trace.
        hook: Runs each step, except for the few ops whose meaning depends on the dtype (``aten.DTYPE_DEPENDENT``).
        initial_values: Flat tensors, by storage number, to use in place of ``trace.initial_values``.
        unconverted: The numbers of inputs that keep their traced dtype. ``hook`` must convert them where it uses them.
    """

    def __init__(
        self,
        trace: Trace,
        precision: Precision,
        hook: Hook = run_step,
        initial_values: Mapping[int, torch.Tensor] | None = None,
        unconverted: Collection[int] = (),
    ) -> None:
        self._trace, self._precision, self._hook, self._unconverted = trace, precision, hook, unconverted
        self._initial_values = trace.initial_values if initial_values is None else initial_values
        self._storages: dict[int, torch.Tensor] = {}

    def run(self, steps: list[Step], keep: Collection[int] | None = None) -> "Rerun":
        """Run ``steps`` in order, and return ``self``. Then ``view`` gives the results.

        If ``keep`` is given, each storage whose number is not in it is freed after the last step that uses it.
        """
        used = {step: [ref.storage for ref in refs_in([*step.args.values(), step.outputs])] for step in steps}
        last_use = {storage: step for step in steps for storage in used[step]}
        default_dtype = torch.get_default_dtype()
        # Ops such as a true division of integers return the default dtype.
        torch.set_default_dtype(self._precision(default_dtype))
        try:
            for step in steps:
                self._run(step)
                if keep is None:
                    continue
                for storage in used[step]:
                    if last_use[storage] is step and storage not in keep:
                        self._storages.pop(storage, None)
        finally:
            torch.set_default_dtype(default_dtype)
        return self

    def tensors(self, refs: Mapping[str, Ref]) -> dict[str, torch.Tensor]:
        """Run the steps that ``refs`` depend on, and return the final tensor for each of ``refs``, by name."""
        self.run(self._trace.steps_behind(refs.values()), keep={ref.storage for ref in refs.values()})
        return {name: self.view(ref) for name, ref in refs.items()}

    def arrays(self, refs: Mapping[str, Ref]) -> dict[str, Array]:
        """Do the same as ``tensors``, and return NumPy arrays."""
        return {name: to_array(tensor) for name, tensor in self.tensors(refs).items()}

    def view(self, ref: Ref) -> torch.Tensor:
        """Return the tensor that ``ref`` describes, with its present values in this rerun.

        It is a view of this rerun's storage. But if ``ref`` reinterprets the bits as another dtype, as
        ``Tensor.view(dtype)`` does, it may be a copy.
        """
        storage, storage_dtype = self._storage(ref.storage), self._trace.storages[ref.storage][0]
        if storage_dtype.is_complex and ref.dtype == storage_dtype.to_real():
            storage = torch.view_as_real(storage).view(-1)
        elif ref.dtype.is_complex and storage_dtype == ref.dtype.to_real():
            storage = torch.view_as_complex(storage[: len(storage) // 2 * 2].view(-1, 2))
        elif ref.dtype != storage_dtype:  # the view reinterprets the bits, so go back to the traced dtype first
            storage = storage.to(storage_dtype).view(ref.dtype).to(self._precision(ref.dtype))
        tensor = storage.as_strided(ref.shape, ref.strides, ref.offset)
        tensor = tensor.conj() if ref.conj else tensor
        return negated_view(tensor) if ref.neg else tensor

    def _storage(self, number: int) -> torch.Tensor:
        """Return storage ``number`` as a flat tensor. On first use, fill it with its initial values, or with zeros.

        Initial values that no step writes are shared and not copied, if they have the right dtype and length already.
        """
        if number not in self._storages:
            dtype, length = self._trace.storages[number]
            initial = self._initial_values.get(number)
            if initial is not None and number in self._unconverted:
                storage = initial.to(dtype)
            elif initial is not None and len(initial) == length:
                storage = initial.to(self._precision(dtype), copy=number in self._trace.writers)
            else:
                storage = torch.zeros(length, dtype=self._precision(dtype))
                if initial is not None:  # the call resized this storage
                    storage[: len(initial)] = initial[:length]
            self._storages[number] = storage
        return self._storages[number]

    def _run(self, step: Step) -> None:
        """Run one step, and store its new results. Raise ``ValueError`` if a result's shape is not the traced one."""
        args = {
            name: map_arguments(lambda item: self._argument(step, item), value) for name, value in step.args.items()
        }
        args |= step.rounded_literals  # these may be integers too
        if step.name in aten.DEFAULT_TOLERANCE and args.get("rtol") is None and args.get("atol") is None:
            matrix = step.inputs[0]  # use the default tolerance of its traced dtype, and not that of the rerun's
            tolerance = torch.finfo(matrix.dtype).eps * max(matrix.shape[-2:])
            # The overload whose name has "tensor" in it takes its tolerances as tensors.
            args["rtol"] = torch.tensor(tolerance, dtype=torch.float64) if "tensor" in str(step.op) else tolerance
        if cast := input_cast(step):  # that rounding is part of the op's meaning, so a wider rerun makes it too
            args["self"] = args["self"].to(cast).to(self._precision(cast))
        result = _run_in_traced_dtypes(step, args) if step.name in aten.DTYPE_DEPENDENT else self._hook(step, args)
        if step.decision is not None and step.index in self._trace.pinned:
            impose_decision(step, args, result, step.decision)
        for name in step.written:
            for ref, value in zip(flat(step.args[name]), flat(args[name])):
                self._write_back(ref, value)
        argument_storages = {ref.storage for ref in refs_in(step.args.values())}
        # A result in an argument's storage, as from an in-place op or ``out=``, is where it belongs already.
        for ref, value in zip(step.outputs, flat(result)):
            if ref is not None and ref.storage not in argument_storages and 0 not in ref.shape:
                if tuple(value.shape) != ref.shape:
                    raise ValueError(f"{step.name} changed its shape")
                # An opaque step's result is always copied: it may be a buffer that the op writes to again.
                if (
                    value.numel() > _MAX_ELEMENTS_ALWAYS_COPIED
                    and not step.is_opaque
                    and self._can_be_the_storage(ref, value)
                ):
                    self._storages[ref.storage] = value.detach().view(-1)
                else:
                    self.view(ref).copy_(value.detach())

    def _write_back(self, ref: Ref, value: torch.Tensor) -> None:
        """Store the written argument ``value``, if ``view`` gave a copy because ``ref`` reinterprets the bits."""
        storage, storage_dtype = self._storage(ref.storage), self._trace.storages[ref.storage][0]
        if ref.dtype != storage_dtype and internals.storage_id(value) != internals.storage_id(storage):
            bits = storage.to(storage_dtype, copy=True)
            bits.view(ref.dtype).as_strided(ref.shape, ref.strides, ref.offset).copy_(value)
            storage.copy_(bits)

    def _can_be_the_storage(self, ref: Ref, value: torch.Tensor) -> bool:
        """Return whether the result ``value`` can become the storage of ``ref`` without a copy.

        It must be new memory, be laid out as it was in the trace, and fill the whole storage.
        """
        numbers_in_use = map(internals.storage_id, [*self._storages.values(), *self._initial_values.values()])
        is_fresh = ref.storage not in self._storages and internals.storage_id(value) not in numbers_in_use
        is_plain = value.is_contiguous() and not (value.is_conj() or value.is_neg() or internals.is_lazy_zeros(value))
        is_as_recorded = (value.dtype, value.stride()) == (self._precision(ref.dtype), ref.strides)
        is_whole = self._trace.is_all_of_its_storage(ref) and not (value.storage_offset() or ref.conj or ref.neg)
        return is_fresh and is_plain and is_as_recorded and is_whole

    def _is_large_input(self, ref: Ref) -> bool:
        """Return whether ``ref`` is the whole storage of a large input or constant that no step writes."""
        is_only_read = ref.storage in self._initial_values and ref.storage not in self._trace.writers
        return (
            is_only_read
            and self._trace.storages[ref.storage][1] > _LARGE_INPUT_ELEMENTS
            and self._trace.is_all_of_its_storage(ref)
        )

    def _argument(self, step: Step, value: Any) -> Any:
        """Return what this rerun passes to ``step`` in place of the traced argument ``value``.

        A ``Ref`` becomes a tensor, and a dtype becomes that of this rerun. In a step that does not round, a Python
        float is a bound or a fill value. It is rounded to the traced dtype, as it was in the traced call.
        """
        if isinstance(value, Ref):
            is_temporary = self._is_large_input(value) and value.storage not in self._storages
            tensor = self.view(value)
            if is_temporary:  # the converted copy lives only as long as the step needs it
                del self._storages[value.storage]
            return tensor
        if isinstance(value, torch.dtype):
            return self._precision(value)
        if isinstance(value, float) and not step.rounds:
            dtype = next((ref.dtype for ref in step.results + step.inputs if is_real_float(ref.dtype)), torch.float64)
            return torch.tensor(value, dtype=torch.float64).to(dtype).item()
        return value


def input_cast(step: Step) -> torch.dtype | None:
    """Return the dtype that the step's ``dtype=`` first rounds its input to, or None if there is no such rounding.

    An example is ``sum(x, dtype=torch.float16)`` of a float32 x. The step must be one that rounds, which a plain cast
    is not. Both dtypes must be floating-point, and ``dtype=`` must not hold every value of the input's dtype. An
    in-place op is left out, since it must write to its own input and not to a converted copy.
    """
    dtype, source = step.args.get("dtype"), step.args.get("self")
    if not step.rounds or not isinstance(dtype, torch.dtype) or not isinstance(source, Ref) or "self" in step.written:
        return None
    is_narrower = (
        is_real_float(dtype) and is_real_float(source.dtype) and torch.promote_types(dtype, source.dtype) != dtype
    )
    return dtype if is_narrower else None


def _run_in_traced_dtypes(step: Step, args: Arguments) -> Any:
    """Run ``step`` with its tensors cast back to their traced dtypes, and copy what it writes back into ``args``."""
    lowered = {
        name: value.to(step.args[name].dtype) if isinstance(value, torch.Tensor) else value
        for name, value in args.items()
    }
    result = step.op(**lowered)
    for name in step.written:
        args[name].copy_(lowered[name])
    return result


def with_changed_inputs(
    step: Step, args: Arguments, change: TensorChange, only: Callable[[str, Ref], bool] | None = None
) -> Arguments:
    """Return ``args`` with ``change`` applied to each floating-point or complex input of ``step``, also inside lists.

    An input that the step writes is changed in place. ``out=`` arguments are left alone. If ``only`` is given, an input
    is changed only where ``only(name, ref)`` is true for the argument's name and the tensor's ``Ref``.
    """

    def apply(name: str, tensor: Any, ref: Any) -> Any:
        if isinstance(tensor, list):
            return [apply(name, item, item_ref) for item, item_ref in zip(tensor, ref)]
        if not isinstance(ref, Ref) or not is_inexact(ref.dtype) or (only and not only(name, ref)):
            return tensor
        return tensor.copy_(change(tensor)) if name in step.written else change(tensor)

    return {
        name: value if name in step.destinations else apply(name, value, step.args.get(name))
        for name, value in args.items()
    }
