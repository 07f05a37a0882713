"""Inferring the casts that autocast made inside a dumped call.

A dump has each argument as it was before autocast cast it, and does not say whether autocast was on. Only the dtype of
the result shows that. It is believed only for the functions that autocast handles, so that any other function with a
result of the wrong dtype still fails.
"""

from contextlib import suppress
from functools import lru_cache

from goldens.engine.dumps.reading import Dump, tensor_nodes
from goldens.model.values import Json

_HALF = ("torch.float16", "torch.bfloat16")
_CASTABLE = (*_HALF, "torch.float32")
_ATTENTION = "scaled_dot_product_attention"
# The functions that autocast runs in half precision, and in float32, on any of the CPU, CUDA and an NPU.
_TO_HALF = frozenset(
    f"""{_ATTENTION} multi_head_attention_forward linear matmul __matmul__ einsum mm mv bmm addmm addmv addr addbmm
    baddbmm chain_matmul inner tensordot prelu conv1d conv2d conv3d conv_tbc convolution _convolution conv_transpose1d
    conv_transpose2d conv_transpose3d lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell""".split()
)
_TO_FLOAT32 = frozenset(
    """acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt pow __pow__ __rpow__ __rdiv__
    square softplus softmax softmin log_softmax logsumexp sum prod cumsum cumprod norm normalize renorm frobenius_norm
    nuclear_norm dist pdist cdist cosine_similarity layer_norm native_layer_norm group_norm rms_norm cross_entropy
    kl_div binary_cross_entropy binary_cross_entropy_with_logits interpolate upsample upsample_nearest upsample_bilinear
    grid_sample grid_sampler addcdiv addcmul atan2 bilinear cross dot vdot tensordot index_put index_copy scatter_add
    avg_pool3d max_pool3d max_unpool2d max_unpool3d adaptive_avg_pool3d adaptive_max_pool3d pad polar quantile
    nanquantile stft trace cholesky inverse pinverse qr svd""".split()  # noqa: SIM905
)


def autocast_dtype(dump: Dump, function: str, entry: Json) -> str | None:
    """Return the dtype, such as "torch.bfloat16", to which autocast cast the operands of a forward call, or None.

    ``entry`` is the call in ``dump``, and ``function`` its name without a namespace, such as "linear".
    """
    operands = [node["dtype"] for node in tensor_nodes([entry["input_args"], entry["input_kwargs"]])]
    result = next((node["dtype"] for node in tensor_nodes(entry.get("output"))), None)
    if all(dtype == result for dtype in operands if is_castable(dtype)):
        return None
    if function == _ATTENTION and operands[:3] == [result] * 3:  # without autocast, too, the mask may be float32
        return result if _has_cast_to_half(dump) else None
    if result in _HALF and function in _TO_HALF:
        return result
    names_dtype = (entry["input_kwargs"].get("dtype") or {}).get("value", "None") != "None" or {} in entry["input_args"]
    is_float32_op = function in _TO_FLOAT32 or function.endswith("_loss")
    return result if result == "torch.float32" and is_float32_op and not names_dtype else None


def is_castable(dtype: str) -> bool:
    """Return whether autocast casts an operand of this ``dtype``, as a dump names it. It leaves float64 alone."""
    return dtype in _CASTABLE


@lru_cache(maxsize=1)
def _has_cast_to_half(dump: Dump) -> bool:
    """Return whether any call of ``dump``, other than attention, shows a cast to half precision."""
    for name, entry in dump.calls.items():
        function = name.split(".")[1]
        with suppress(AttributeError, KeyError, TypeError):
            if function != _ATTENTION and function in _TO_HALF and autocast_dtype(dump, function, entry) in _HALF:
                return True
    return False
