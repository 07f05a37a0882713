"""Create a ``Result`` with the traits of its case, so that reports can say what failures have in common.

A trait is a short property of a case: its dtype, its memory layout, its NPU format, or what ``generate`` varied in it.
"""

from collections.abc import Iterable, Mapping

from goldens.model.case import CaseData
from goldens.model.results import Result, Status
from goldens.model.values import TensorSpec, contiguous_strides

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
    """Return a new result for ``case`` in ``mode``, with the case's traits filled in.

    The trait "dtype" is that of the first tensor argument. Pass ``specs``, the case's tensors by position, if they are
    already known. That avoids decoding the call again.
    """
    specs = case.call.tensors() if specs is None else specs
    first = next(iter(specs.values()), None)
    traits = {"dtype": first.dtype, "layout": _layout(specs)} if first else {}
    if formats := case.npu.all_formats():
        traits["format"] = "+".join(formats)
    traits |= {tag: "" for tag in case.tags if ":" in tag and GENERATED_TAG in case.tags}
    return Result(
        case.name, case.hash, mode, status, case.op, message, traits, inner_ops=case.inner_ops, module=case.module
    )


def _layout(specs: Mapping[str, TensorSpec]) -> str:
    """Return the layout of the first tensor that is not contiguous, or "contiguous" if they all are."""
    kinds = (_tensor_layout(spec) for spec in specs.values())
    return next((kind for kind in kinds if kind != "contiguous"), "contiguous")


def _tensor_layout(spec: TensorSpec) -> str:
    """Return one word for the tensor's layout.

    The first of these that applies is used: "empty", "expanded" (a stride is 0), "strided" (its elements have gaps or
    overlap), "permuted" (its axes are reordered), "offset" (it starts after the start of its buffer), "contiguous".
    """
    if 0 in spec.shape:
        return "empty"
    if spec.is_whole_base:
        return "contiguous"
    axes = [(stride, size) for size, stride in zip(spec.shape, spec.strides) if size > 1]
    if any(stride == 0 for stride, _ in axes):
        return "expanded"
    by_stride = sorted(axes, reverse=True)
    if tuple(stride for stride, _ in by_stride) != contiguous_strides(tuple(size for _, size in by_stride)):
        return "strided"
    if axes != by_stride:
        return "permuted"
    return "offset" if spec.offset else "contiguous"
