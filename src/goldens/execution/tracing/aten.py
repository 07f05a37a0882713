"""What kind of thing each ATen op does. An op that is not listed is taken to round."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


NEAREST = 1  # grid_sampler's interpolation_mode

UNINITIALISED = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
# Parts of the names of ops that torch tags as random, but that draw only for dropout or in training.
RANDOM_ON_REQUEST = _names("attention dropout rrelu rnn lstm gru")
CASTS = _names("_to_copy copy")

COMPARISONS = _names("eq ne lt le gt ge equal isin bucketize searchsorted heaviside signbit sign sgn")
ROUNDINGS = _names("floor ceil round trunc frac")
WHOLE_NUMBERS = COMPARISONS - {"heaviside", "sgn"} | ROUNDINGS - {"frac"} | {"floor_divide"}
# They pick elements and may return where they found them.
SELECTIONS = _names(
    """sort argsort topk kthvalue median nanmedian mode max min argmax argmin cummax cummin max_pool2d_with_indices
    max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d fractional_max_pool2d fractional_max_pool3d"""
)
PLACE_THEIR_WINDOWS = _names("fractional_max_pool2d fractional_max_pool3d")
MASKED_BY_THRESHOLD = _names(
    "threshold threshold_backward hardshrink hardshrink_backward hardtanh_backward softshrink_backward"
)
# Of two equal zeros they may return either.
EITHER_ZERO = (
    MASKED_BY_THRESHOLD
    | (SELECTIONS - _names("sort cummax cummin"))
    | _names(
        """amax amin aminmax maximum minimum fmax fmin clamp clamp_min clamp_max relu hardtanh sign sgn frac _unique
    _unique2 unique_dim unique_consecutive unique_dim_consecutive"""
    )
)

# Each element of their result is a copy of one element.
MOVES = CASTS | _names(
    """clone cat stack index _unsafe_index index_select gather take flip roll repeat constant_pad_nd masked_fill
    slice_scatter select_scatter"""
)

EXACT = (
    UNINITIALISED
    | CASTS
    | COMPARISONS
    | ROUNDINGS
    | SELECTIONS
    | EITHER_ZERO
    | _names(
        """clone cat stack fill zero zeros ones full eye scalar_tensor zeros_like ones_like full_like new_zeros new_ones
    new_full _efficientzerotensor lift_fresh _local_scalar_dense index _unsafe_index _unsafe_masked_index
    index_select gather take masked_select masked_fill masked_scatter index_fill index_copy index_put
    _index_put_impl _unsafe_index_put put scatter slice_scatter select_scatter diagonal_scatter as_strided_scatter
    where flip roll rot90 repeat repeat_interleave tril triu diag_embed block_diag _chunk_cat constant_pad_nd
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d im2col
    pixel_shuffle pixel_unshuffle channel_shuffle native_channel_shuffle embedding max_unpool2d max_unpool3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d neg abs conj_physical _conj_physical complex copysign nextafter nan_to_num frexp
    logical_and logical_or logical_xor logical_not isnan isinf isposinf isneginf any all nonzero nonzero_static
    count_nonzero select_backward slice_backward diagonal_backward lu_unpack _linalg_check_errors
    view transpose t permute expand squeeze unsqueeze narrow slice select diagonal unfold alias as_strided detach
    unbind split split_with_sizes view_as_real view_as_complex"""
    )
)
EXACT_UNLESS_COMPLEX = _names("abs sgn")

# They divide and then round to a whole number, so their own rounding can flip them.
QUOTIENTS = _names("floor_divide remainder fmod div")
SELF_ROUNDING = QUOTIENTS | _names("round histc histogram grid_sampler_2d grid_sampler_3d")
DISCONTINUOUS = (
    COMPARISONS
    | ROUNDINGS
    | SELECTIONS
    | MASKED_BY_THRESHOLD
    | SELF_ROUNDING
    | _names("leaky_relu_backward elu_backward hardsigmoid_backward hardswish_backward _prelu_kernel_backward")
)

# Their meaning depends on the dtype, through a default limit or tolerance.
DTYPE_BOUND = _names("nan_to_num nextafter frexp")
DEFAULT_TOLERANCE = _names("linalg_pinv")

SUMS = _names("sum nansum mean cumsum trace")
PRODUCTS = _names("mm bmm mv dot vdot addmm baddbmm addmv")
USES_MATRIX_UNIT = PRODUCTS | _names(
    """addbmm convolution convolution_backward _convolution conv_tbc _trilinear _addmm_activation mkldnn_rnn_layer
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward"""
)
HISTOGRAMS = _names("histogram _histogramdd_from_bin_cts")
VARIANCES = _names("var std var_mean std_mean")
NORMALISATIONS = _names("native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit")

# Any right kernel gives these exactly wherever the exact result is representable.
CORRECTLY_ROUNDED = _names("add sub rsub mul sum cumsum mm bmm addmm dot mv")

# They work element by element, though some versions of torch do not tag them so.
UNTAGGED_ELEMENTWISE = _names(
    """gelu silu elu celu mish softplus hardswish hardsigmoid leaky_relu softshrink log_sigmoid_forward glu
    _prelu_kernel floor_divide rsub polar addr gelu_backward silu_backward elu_backward mish_backward softplus_backward
    hardswish_backward hardsigmoid_backward leaky_relu_backward log_sigmoid_backward glu_backward
    _prelu_kernel_backward mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward
    binary_cross_entropy_backward nll_loss_backward nll_loss2d_backward"""
)
# Of the elementwise ops, those that need no approximation, or only one whose error is relative in every library.
RELATIVELY_ACCURATE = _names(
    """add sub rsub mul div true_divide floor_divide remainder fmod reciprocal sqrt rsqrt exp exp2 square hypot abs
    addcmul addcdiv addr lerp ldexp round deg2rad rad2deg leaky_relu softshrink _prelu_kernel hardswish hardsigmoid
    leaky_relu_backward _prelu_kernel_backward hardswish_backward hardsigmoid_backward sigmoid_backward tanh_backward
    native_dropout_backward mse_loss_backward smooth_l1_loss_backward huber_loss_backward nll_loss_backward
    nll_loss2d_backward"""
)
# Not elementwise, but with such an approximation inside.
APPROXIMATE_INSIDE = _names(
    """binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss _ctc_loss _ctc_loss_backward
    mkldnn_rnn_layer mkldnn_rnn_layer_backward _addmm_activation"""
)


# They fade to zero as exp(−x) does.
FADING = _names("sigmoid silu softplus mish gelu log_sigmoid_forward erfc")

ADDITIONS = _names("add sub rsub")
LINEAR = ADDITIONS | SUMS | PRODUCTS | _names("mul div addcmul addcdiv")
SOFTMAXES = _names("_softmax _safe_softmax")
LOG_SOFTMAXES = _names("_log_softmax log_softmax")  # the second is the step of a call with `out=`
NORMS = _names("linalg_vector_norm norm")
DISTANCES = _names("mse_loss smooth_l1_loss huber_loss dist")  # of the difference of two tensors
LOSSES = DISTANCES | _names("binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss")
# No right kernel rounds their inputs. It takes exact differences, or reduces an angle exactly.
KEEP_THEIR_INPUTS = (
    ADDITIONS
    | SOFTMAXES
    | NORMS
    | DISTANCES
    | _names(
        """mul div reciprocal sqrt rsqrt sin cos tan log log2 log10 _log_softmax logsumexp mse_loss_backward
    smooth_l1_loss_backward huber_loss_backward"""
    )
)
RUNNING_PRODUCTS = _names("prod cumprod")
# Each takes as many steps as its degree, `n`.
RECURRENCES = frozenset(
    [f"special_{kind}chebyshev_polynomial_{letter}" for kind in ("", "shifted_") for letter in "tuvw"]
    + [f"special_{it}" for it in ("hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l")]
    + ["special_legendre_polynomial_p"]
)
RANGES = _names("arange linspace logspace")
# Their error is relative to the whole matrix, even for an element that is small.
NORMWISE = _names(
    """_linalg_svd _linalg_eigh linalg_eig linalg_eigvals _linalg_eigvals linalg_qr geqrf ormqr linalg_lstsq linalg_pinv
    linalg_householder_product linalg_matrix_exp"""
)
# "Extremal values" in PyTorch's notes on numerical accuracy: given NaN or infinity, they may do anything.
NEED_FINITE_INPUTS = NORMWISE | _names(
    """linalg_cholesky_ex cholesky cholesky_inverse cholesky_solve linalg_inv_ex linalg_lu linalg_lu_factor_ex
    linalg_lu_solve _linalg_solve_ex linalg_solve_triangular triangular_solve linalg_ldl_factor_ex linalg_ldl_solve
    _linalg_det _linalg_slogdet"""
)
_INTERPOLATIONS = _names(
    """upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa"""
)
INTERPOLATIONS = _INTERPOLATIONS | {f"{name}_backward" for name in _INTERPOLATIONS}
