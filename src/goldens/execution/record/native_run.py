"""Make a case's call natively on the CPU, and note everything that it does. recorder.py builds on this.

*Natively* means in the case's own dtypes and without tracing, as replay will make the call. The call is then made again
under the tracer, which lists its ATen ops. In each run new memory is *poisoned*, that is, filled with a known byte. The
two runs use different bytes, so a result that contains uninitialised memory differs between them.

A *base* is the buffer of which an input is a view, and a *position* names an argument, such as "args[0]".
"""

import random
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from goldens.arrays.content import Array, fast_digest
from goldens.compare import call as judging
from goldens.errors import GoldensError, Unrecordable, describe_exception
from goldens.execution.base import host_memory
from goldens.execution.base.tensors import torch_dtype
from goldens.execution.budgets.rules.random_ops import cannot_judge
from goldens.execution.calling import calls, memory_faults
from goldens.execution.devices.cpu import Cpu
from goldens.execution.tracing.trace import Ref, Trace
from goldens.execution.tracing.tracer import TracedCall, trace_call
from goldens.model.case import Call
from goldens.model.golden import GoldenMeta, InputState, Raised
from goldens.model.inputs import Input

_SECOND_POISON_BYTE = 0x35
_SEED = 0x5EED


class NativeRun:
    """One native call on the CPU, with the means to repeat it and to trace it.

    Attributes:
        observed: What the first call did.
        earlier: The results of the calls so far. They are kept alive to detect a later call that reuses their memory.
        is_random: Whether the call draws from torch's default generator. Every run starts from the same seed.
    """

    def __init__(
        self, under_test: calls.OpUnderTest, call: Call, inputs: Mapping[str, Input], may_draw: bool = False
    ) -> None:
        """Make the call. Its own exceptions propagate.

        Raise ``Unrecordable`` if it uses a random generator, unless that is torch's and ``may_draw`` is set.
        """
        self.under_test, self.call, self.inputs, self.specs = under_test, call, inputs, call.tensors()
        self.earlier = memory_faults.EarlierResults()
        torch.default_generator.manual_seed(_SEED)
        before = _generator_states(call)
        self.observed = self.run()
        after = _generator_states(call)
        self.is_random = before != after
        if self.is_random and not may_draw:
            raise Unrecordable("random", "its result is random (it draws from a generator); pass the draws as inputs")
        if before[1:] != after[1:] or torch.initial_seed() != _SEED:
            raise cannot_judge("it sets a seed, or draws from the generator of NumPy or Python")

    def place(self) -> calls.PlacedInputs:
        """Return new copies of the inputs, as CPU tensors, and seed the generator for the call that follows."""
        torch.default_generator.manual_seed(_SEED)
        return calls.place(self.specs, self.inputs, Cpu(0))

    def run(self, *poison: int) -> judging.Observed:
        """Make the call on new copies of the inputs, and return what it did. ``poison`` is an optional poison byte."""
        placed = self.place()
        with host_memory.poisoned(*poison):
            leaves = calls.invoke(self.under_test, self.call, placed)
            self.earlier.hold(calls.own_results(placed, leaves))
            return calls.observe(self.call, placed, leaves)

    def matches(self, other: judging.Observed) -> bool:
        """Return whether ``other`` has bit-for-bit the same results and final inputs as the first call."""

        def digests(observed: judging.Observed) -> list[Any]:
            return [(name, array.shape, fast_digest(array)) for name, array in observed.arrays.items()]

        return digests(self.observed) == digests(other)

    def trace(self) -> TracedCall:
        """Make the call again under the tracer, and return its trace.

        Raises:
            Unrecordable: If the result depends on the poison byte (uninitialised), or differs between equal runs
                (random). Also if the call draws where the trace does not show it.
        """
        traced = trace_call(self.under_test, self.call, self.place, self.inputs, self.observed, _SECOND_POISON_BYTE)
        if self.is_random != any(step.draws for step in traced.trace.steps):
            raise cannot_judge("it draws in code that goldens cannot trace, or restores the generator")
        # Tracing alone may change the bits of a result, so check a difference with a second native run.
        if self.matches(traced.observed) or self.matches(self.run(_SECOND_POISON_BYTE)):
            return traced
        if self.matches(self.run()):
            raise Unrecordable("uninitialised", "its result holds uninitialised memory; fill the whole output first")
        raise Unrecordable("random", "its result is random: it differs from run to run; pass the draws as inputs")


def _generator_states(call: Call) -> list[Any]:
    """Return the state of torch's CPU generator, and of Python's and NumPy's if ``call`` runs a user's function."""
    states: list[Any] = [torch.get_rng_state().numpy().tobytes()]
    if call.uses_code():
        states += [random.getstate(), str(np.random.get_state()[2:]), np.random.get_state()[1][:4].tolist()]  # type: ignore[index]
    return states


def run_and_describe(
    under_test: calls.OpUnderTest, inputs: Mapping[str, Input], meta: GoldenMeta
) -> tuple[Trace, dict[str, Ref], dict[str, Array]] | None:
    """Run and trace the call ``meta.call``, and write into ``meta`` everything that it does except its values.

    For a case with ``compare``, raw_results.py must have described the call without it first.

    Returns:
        None if the call raised the exception that the case expects. Otherwise three things: the trace, where each named
            tensor is in the trace, and the native values of the tensors to judge. Choosing the rules needs only these,
            so the rest can be freed.

    Raises:
        Unrecordable: If the call raises unexpectedly, fails to raise when it must, or has no single correct result.
    """
    call = meta.call
    if not (native := run_natively(under_test, inputs, meta)):
        return None
    if call.raises:
        raise Unrecordable("does not raise", f"it should raise {call.raises}, but returns a value; remove raises")
    traced = native.trace()
    judged, written = judged_tensors(native, traced.written_inputs)
    meta.inputs = [InputState(state.position, state.digest, state.position in written) for state in meta.inputs]
    meta.returned = native.observed.returned
    if meta.raw:
        traced.trace.raw_dtypes = frozenset(map(torch_dtype, meta.raw.dtypes.values()))
        # An input that the call returns is judged only through ``compare``.
        returned_inputs = {value.same_as for value in meta.raw.returned}
        judged = {name: values for name, values in judged.items() if name not in returned_inputs}
    else:
        meta.side_effects = list(native.observed.side_effects)
        meta.memory_faults = [*native.observed.memory_faults, *native.earlier.find_reuse(traced.own_results)]
    return traced.trace, traced.refs, judged


def run_natively(under_test: calls.OpUnderTest, inputs: Mapping[str, Input], meta: GoldenMeta) -> NativeRun | None:
    """Make the call ``meta.call``. If it raises as the case expects, describe that in ``meta`` and return None.

    Raises:
        Unrecordable: If the call raises anything else, or is random and has ``compare``.
    """
    try:
        return NativeRun(under_test, meta.call, inputs, may_draw=not meta.call.compare)
    except (GoldensError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        meta.raised = _expected_exception(error, meta.call)
        meta.side_effects = _side_effects_when_raising(under_test, meta.call, inputs)
        return None


def _side_effects_when_raising(under_test: calls.OpUnderTest, call: Call, inputs: Mapping[str, Input]) -> list[str]:
    """Make a call that is known to raise, and return the names of the side effects that it leaves."""
    placed = calls.place(call.tensors(), inputs, Cpu(0))
    with suppress(Exception, SystemExit):
        calls.invoke(under_test, call, placed)
    return list(calls.side_effects_after_exception(placed, inputs))


def _expected_exception(error: BaseException, call: Call) -> Raised:
    """Return what the golden stores about ``error``. Raise ``Unrecordable`` unless the case expects its class."""
    if call.raises not in [error_class.__name__ for error_class in type(error).__mro__]:
        remedy = f"set raises = '{type(error).__name__}' if it should, or fix its arguments"
        raise Unrecordable("raises on the CPU", f"the call raised {describe_exception(error, 400)}; {remedy}") from None
    unimplemented = isinstance(error, NotImplementedError) and call.raises == "RuntimeError"
    return Raised("NotImplementedError" if unimplemented else str(call.raises), str(error).partition("\n")[0][:200])


def judged_tensors(native: NativeRun, traced_writes: set[str]) -> tuple[dict[str, Array], set[str]]:
    """Return the values that the golden must hold, by name, and the positions of the bases that the call writes.

    The values are those of the returned tensors and numbers, and of each input whose base is written. A whole base is
    included if the call changed it outside every input's view. A base counts as written if its values changed, if a
    view of it was moved, or if it is in ``traced_writes``, the bases that the tracer saw an op write.

    Raises:
        Unrecordable: If the call has no inputs and returns nothing.
    """
    observed, specs = native.observed, native.specs
    changed = {owner for owner, base in observed.bases.items() if fast_digest(base) != native.inputs[owner].digest}
    moved = {
        position for position, spec in specs.items() if judging.has_layout_changed(spec, observed.layouts[position])
    }
    written = changed | traced_writes | {judging.owner_of(position, specs[position]) for position in moved}
    names = [leaf.name for leaf in observed.returned if leaf.name in observed.arrays and not leaf.same_as]
    names += [position for position, spec in specs.items() if judging.owner_of(position, spec) in written]
    judged = {name: observed.arrays[name] for name in names}
    for owner in sorted(changed):
        if judging.changed_outside_views(owner, observed, specs, native.inputs[owner].values) is not None:
            judged[judging.base_name(owner)] = observed.bases[owner]
    if not observed.arrays and not any(leaf.kind != "None" for leaf in observed.returned):
        raise Unrecordable("no result", "it has no inputs and returns nothing, so there is nothing to judge")
    return judging.normalize_bool_bytes(judged, native.inputs), written
