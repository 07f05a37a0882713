"""A few words on what kind of case this is, so that reports can say what failures share."""

from collections.abc import Mapping

from goldens.model.case import CaseData
from goldens.model.results import Result, Status
from goldens.model.values import TensorSpec, contiguous_strides

GENERATED_TAG = "generated"  # its other tags say what was varied
BLIND_TAG = "skip-if-blind"  # nobody chose the case, so a blind golden sets it aside and does not make the exit 2


def new_result(
    case: CaseData, mode: str, status: Status, message: str = "", specs: Mapping[str, TensorSpec] | None = None
) -> Result:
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
    kinds = (_tensor_layout(spec) for spec in specs.values())
    return next((kind for kind in kinds if kind != "contiguous"), "contiguous")


def _tensor_layout(spec: TensorSpec) -> str:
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
