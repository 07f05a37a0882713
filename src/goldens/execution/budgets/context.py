"""The data that the modules in rules/ share while they derive the records of one call's result tensors.

A record is what a golden stores about one tensor for its comparison rule. rules/choose.py makes the context.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from goldens.arrays.content import Array
from goldens.arrays.dtypes import name_of
from goldens.execution.tracing.rerun import Precision, as_float64
from goldens.execution.tracing.trace import Ref, Step, Trace


@dataclass
class DerivationContext:
    """One call's trace and the tensors that are to be judged.

    The trace lists the ATen ops that the call ran, each as a ``Step``. A ``Ref`` is a tensor in the trace, without its
    values. An ``Array`` is a NumPy array. A judged tensor has a name such as "output" or "grad(args[0])".
    """

    trace: Trace
    refs: Mapping[str, Ref]  # where each judged tensor is in the trace, by name. A Python number may be absent.
    native_results: Mapping[str, Array]  # the values that the ordinary CPU call gave for each, in its own dtype
    # The case's ``reference`` setting, which says how the expected output is computed: "float64", "float32", "native",
    # or the name of a function or program.
    reference: str
    seed: int  # for random draws. It comes from the case hash, so recording is repeatable.
    is_lowered: bool  # the trace was changed to use float32 where the call used float64
    is_rough: bool = False  # errors are estimated from few runs and then widened; the records will not be stored
    # The modules in rules/ update these:
    # Maps each dtype in the trace to the one that reruns use. It stays float64 unless rules/calibrated.py finds that
    # the trace does not run in float64.
    precision: Precision = as_float64
    may_flip: set[str] = field(default_factory=set)  # the tensors to check for jumps at a discontinuity
    # For some tensors, a mask of the elements in which any value passes, because another routing changes them.
    rerouted: dict[str, Array] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # for the user

    def steps_behind(self, name: str) -> list[Step]:
        """Return the steps that the storage of the tensor ``name`` depends on, in the order that they ran."""
        return self.trace.steps_behind([self.refs[name]])

    def dtype_of(self, name: str) -> str:
        """Return the dtype of the tensor ``name``, as a string such as "float32"."""
        return name_of(self.native_results[name].dtype)
