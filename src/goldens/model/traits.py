"""Create a ``Result`` with the traits of its case, and with the facts about its arguments that facts.py defines.

A trait is a short property of a whole case: its dtype, its memory layout, its NPU format, the exception that it must
raise, or what ``generate`` varied in it.
"""

from collections.abc import Iterable, Mapping

from goldens.model.case import CaseData
from goldens.model.facts import argument_facts, memory_layout, tensor_facts
from goldens.model.results import Result, Status
from goldens.model.values import TensorSpec

GENERATED_TAG = "generated"  # marks a case from `generate`, whose other tags say what was varied
# Marks a case that was collected automatically. If its golden is uninformative, the case is skipped, and the skip does
# not make the run exit with 2.
SKIP_IF_UNINFORMATIVE_TAG = "skip-if-blind"
# Marks a generated call that must raise. It is skipped in the compiled modes, since a compiler may leave out a check.
EAGER_ONLY_TAG = "eager-only"
NEIGHBOUR_TAG = "neighbour"  # marks a case that must run straight after the case before it, in the same process


def with_neighbours(cases: Iterable[CaseData]) -> list[list[CaseData]]:
    """Split ``cases`` into lists, in order. Each list has one case, and then the neighbours that follow it."""
    chains: list[list[CaseData]] = []
    for case in cases:
        if not chains or NEIGHBOUR_TAG not in case.tags:
            chains.append([])
        chains[-1].append(case)
    return chains


def new_result(
    case: CaseData, mode: str, status: Status, message: str = "", specs: Mapping[str, TensorSpec] | None = None
) -> Result:
    """Return a new result for ``case`` in ``mode``, with the case's traits and facts filled in.

    The trait "dtype" is that of the first tensor argument. Pass ``specs``, the case's tensors by position, if they are
    already known.
    """
    call = case.call
    specs = call.tensors() if specs is None else specs
    first = next(iter(specs.values()), None)
    traits = {"dtype": first.dtype, "layout": _layout(specs.values())} if first else {}
    if formats := case.npu.all_formats():
        traits["format"] = "+".join(formats)
    if call.raises:
        traits["raises"] = call.raises
    traits |= {tag: "" for tag in case.tags if ":" in tag and GENERATED_TAG in case.tags}
    result = Result(case.name, case.hash, mode, status, case.op, message, traits)
    result.inner_ops, result.module = case.inner_ops, case.module
    result.tensors, result.arguments = tensor_facts(call, specs), argument_facts(call)
    return result


def _layout(tensors: Iterable[TensorSpec]) -> str:
    """Return one word for the layout of the first tensor that is not plain, or "contiguous" if they all are."""
    kinds = (memory_layout(spec) or "offset" * bool(spec.offset) if all(spec.shape) else "empty" for spec in tensors)
    return next(filter(None, kinds), "contiguous")
