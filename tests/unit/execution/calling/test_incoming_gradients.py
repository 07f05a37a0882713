import pytest
import torch
from in_process import case_of, judged, tensor

from goldens.errors import GoldensError


class IgnoresStrides(torch.autograd.Function):
    """Doubles its input. Its backward reads the incoming gradient as if it were contiguous."""

    @staticmethod
    def forward(ctx, x, factor):
        return x * factor

    @staticmethod
    def backward(ctx, incoming):
        stored = torch.empty(0).set_(incoming.untyped_storage())
        flat = torch.cat([stored, torch.zeros(incoming.numel())])
        return flat[: incoming.numel()].view(incoming.shape) * 2, None


@pytest.mark.parametrize("shape", [[4, 5], [2, 3, 4], [6]])
@pytest.mark.parametrize("layout", ["permuted", "padded", "expanded", None])
def test_a_backward_must_follow_the_strides_of_its_incoming_gradient(layout, shape):
    case = case_of("torch.mul", tensor(shape), 2.0, grad=True, grad_layout=layout)
    is_contiguous = layout is None or (layout == "permuted" and len(shape) == 1)
    assert judged(case, torch.mul).status == "pass"
    assert judged(case, IgnoresStrides.apply).status == ("pass" if is_contiguous else "fail")


@pytest.mark.parametrize(
    ("fields", "words"), [({"grad_layout": "padded"}, "needs grad"), ({"grad": True, "grad_layout": "paded"}, "padded")]
)
def test_a_wrong_grad_layout_is_refused(fields, words):
    with pytest.raises(GoldensError, match=words):
        case_of("torch.neg", tensor([3]), **fields)
