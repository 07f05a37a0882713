"""The functions whose operands autocast casts, on any of the CPU, CUDA and an NPU. The names have no namespace.

Neither a dump nor a captured call shows those casts. They are inferred from these names and the dtype of the result.
"""

TO_HALF = frozenset(
    """scaled_dot_product_attention multi_head_attention_forward linear matmul __matmul__ einsum mm mv bmm addmm addmv
    addr addbmm baddbmm chain_matmul inner tensordot prelu conv1d conv2d conv3d conv_tbc convolution _convolution
    conv_transpose1d conv_transpose2d conv_transpose3d lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell""".split()  # noqa: SIM905
)
TO_FLOAT32 = frozenset(
    """acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt pow __pow__ __rpow__ __rdiv__
    square softplus softmax softmin log_softmax logsumexp sum prod cumsum cumprod norm normalize renorm frobenius_norm
    nuclear_norm dist pdist cdist cosine_similarity layer_norm native_layer_norm group_norm rms_norm cross_entropy
    kl_div binary_cross_entropy binary_cross_entropy_with_logits interpolate upsample upsample_nearest upsample_bilinear
    grid_sample grid_sampler addcdiv addcmul atan2 bilinear cross dot vdot tensordot index_put index_copy scatter_add
    avg_pool3d max_pool3d max_unpool2d max_unpool3d adaptive_avg_pool3d adaptive_max_pool3d pad polar quantile
    nanquantile stft trace cholesky inverse pinverse qr svd""".split()  # noqa: SIM905
)
