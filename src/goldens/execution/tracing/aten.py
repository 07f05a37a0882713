"""Sets of ATen op names, by how the ops behave. The sets overlap.

Recording uses them to decide which steps of a trace round, which are exact, and which are discontinuous. An op that is
not in ``EXACT`` is assumed to round, if it reads or gives floating-point or complex values. How large its rounding
error may be is in budgets/monte_carlo/op_families/.

A name has no namespace, no overload, and no mark of an in-place, foreach or view-copy variant. So "add" covers
``add.Tensor``, ``add_`` and ``_foreach_add``.
"""


def op_names(text: str) -> frozenset[str]:
    """Return the set of op names in ``text``, which are separated by white space."""
    return frozenset(text.split())


NEAREST = 1  # the value of grid_sampler's ``interpolation_mode`` for nearest-neighbour sampling

# These ops return memory that holds no defined values.
UNINITIALISED = op_names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
# Parts of the names of ops that torch tags as random, but that draw only for dropout or in training mode.
CONDITIONALLY_RANDOM = op_names("attention dropout rrelu rnn lstm gru")
CASTS = op_names("_to_copy copy")  # ``Tensor.to`` and ``Tensor.copy_``, whether or not the dtype changes

COMPARISONS = op_names("eq ne lt le gt ge equal isin bucketize searchsorted heaviside signbit sign sgn")
ROUNDINGS = op_names("floor ceil round trunc frac")  # to a whole number, or the part that is left after that
# These ops give whole numbers, even in a floating-point dtype. ``Step.gives_whole_numbers`` has the exceptions.
WHOLE_NUMBERS = COMPARISONS - {"heaviside", "sgn"} | ROUNDINGS - {"frac"} | {"floor_divide"}
# These ops pick elements by their values, and may also return the indices of those elements.
SELECTIONS = op_names(
    """sort argsort topk kthvalue median nanmedian mode max min argmax argmin cummax cummin max_pool2d_with_indices
    max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d fractional_max_pool2d fractional_max_pool3d"""
)
# These selections choose along one axis, and can return the indices of their choice.
INDEXED_SELECTIONS = op_names("sort argsort topk kthvalue median nanmedian mode max min argmax argmin cummax cummin")
# The shape of these ops' result depends on the values of a mask or of counts. ``index`` is one too, if it has a mask.
DATA_DEPENDENT_SHAPES = op_names("nonzero masked_select repeat_interleave bincount _unique2 unique_consecutive")
FRACTIONAL_POOLS = op_names("fractional_max_pool2d fractional_max_pool3d")
# These ops keep or replace each element, by comparing a value with a threshold.
MASKED_BY_THRESHOLD = op_names(
    "threshold threshold_backward hardshrink hardshrink_backward hardtanh_backward softshrink_backward"
)
# A correct kernel for these ops may return either +0 or −0, since the two compare equal.
EITHER_ZERO = (
    MASKED_BY_THRESHOLD
    | (SELECTIONS - op_names("sort cummax cummin"))
    | op_names(
        """amax amin aminmax maximum minimum fmax fmin clamp clamp_min clamp_max relu hardtanh sign sgn frac _unique
    _unique2 unique_dim unique_consecutive unique_dim_consecutive"""
    )
)

# Each element of these ops' result is a constant, or a copy of one input element (which a cast converts).
COPYING = CASTS | op_names(
    """clone cat stack index _unsafe_index index_select gather take flip roll repeat constant_pad_nd masked_fill
    slice_scatter select_scatter"""
)

# In an op that does not round, a Python number under one of these names can become an element of the result.
LITERAL_ARGUMENTS = op_names("fill_value value s min max min_val max_val nan posinf neginf")
# These functions are continuous, but are flat or nearly so on one side of a point.
KINKED = op_names("relu leaky_relu hardtanh hardsigmoid softshrink clamp clamp_min clamp_max maximum minimum")
SOFTMAXES = op_names("_softmax _safe_softmax exp")  # ``exp`` stands for a softmax that is written as a formula

# These ops do no arithmetic that rounds, so all correct kernels agree. ``Step.rounds`` has the exceptions.
EXACT = (
    UNINITIALISED
    | CASTS
    | COMPARISONS
    | ROUNDINGS
    | SELECTIONS
    | EITHER_ZERO
    | op_names(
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
EXACT_UNLESS_COMPLEX = op_names("abs sgn")  # the modulus of a complex number rounds

# These ops divide and then round to a whole number (``div`` does so only with a ``rounding_mode``).
QUOTIENTS = op_names("floor_divide remainder fmod div")
# These ops compute a value and then apply a discontinuous function, so their own rounding can make the result jump.
SELF_ROUNDING = QUOTIENTS | op_names("round histc histogram grid_sampler_2d grid_sampler_3d")
# A tiny change of an input can make these ops' result jump. ``Step.is_discontinuous`` has the exceptions.
DISCONTINUOUS = (
    COMPARISONS
    | ROUNDINGS
    | SELECTIONS
    | MASKED_BY_THRESHOLD
    | SELF_ROUNDING
    | op_names("leaky_relu_backward elu_backward hardsigmoid_backward hardswish_backward _prelu_kernel_backward")
)

# The meaning of these ops depends on the dtype, through its limits or spacing. A rerun keeps them in the traced dtype.
DTYPE_DEPENDENT = op_names("nan_to_num nextafter frexp")
# The default tolerance of these ops depends on the dtype. A rerun passes the tolerance of the traced dtype.
DEFAULT_TOLERANCE = op_names("linalg_pinv")

# Each element of these ops' result is one sum of known terms, so the ``sum`` rule can judge it.
SUMS = op_names("sum nansum mean cumsum trace")
PRODUCTS = op_names("mm bmm mv dot vdot addmm baddbmm addmv")  # of matrices and vectors; not ``prod`` or ``mul``
# An accelerator computes these ops on its matrix multiplication hardware.
USES_MATRIX_UNIT = PRODUCTS | op_names(
    """addbmm convolution convolution_backward _convolution conv_tbc _trilinear _addmm_activation mkldnn_rnn_layer
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    _int_mm _scaled_mm _grouped_mm"""
)

# For these ops, every correct kernel gives the exact result wherever the dtype can represent it.
CORRECTLY_ROUNDED = op_names("add sub rsub mul sum cumsum mm bmm addmm dot mv")

# These ops work element by element, but some versions of torch do not tag them as pointwise.
UNTAGGED_ELEMENTWISE = op_names(
    """gelu silu elu celu mish softplus hardswish hardsigmoid leaky_relu softshrink log_sigmoid_forward glu
    _prelu_kernel floor_divide rsub polar addr gelu_backward silu_backward elu_backward mish_backward softplus_backward
    hardswish_backward hardsigmoid_backward leaky_relu_backward log_sigmoid_backward glu_backward
    _prelu_kernel_backward mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward
    binary_cross_entropy_backward nll_loss_backward nll_loss2d_backward"""
)


# In one tail, these functions approach zero at least as fast as exp(−|x|).
EXPONENTIAL_TAIL = op_names("sigmoid silu softplus mish gelu log_sigmoid_forward erfc")

# Orthogonal polynomials. A recurrence computes each in as many steps as its degree, the argument ``n``.
ORTHOGONAL_POLYNOMIALS = frozenset(
    [f"special_{kind}chebyshev_polynomial_{letter}" for kind in ("", "shifted_") for letter in "tuvw"]
    + [
        f"special_{polynomial}"
        for polynomial in ("hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l")
    ]
    + ["special_legendre_polynomial_p"]
)
# The error of these ops is relative to the norm of the whole matrix, even for an element that is small.
NORMWISE = op_names(
    """_linalg_svd _linalg_eigh linalg_eig linalg_eigvals _linalg_eigvals linalg_qr geqrf ormqr linalg_lstsq linalg_pinv
    linalg_householder_product linalg_matrix_exp"""
)
# Given NaN or infinity, these ops may do anything. See "Extremal values" in PyTorch's notes on numerical accuracy.
NEED_FINITE_INPUTS = NORMWISE | op_names(
    """linalg_cholesky_ex cholesky cholesky_inverse cholesky_solve linalg_inv_ex linalg_lu linalg_lu_factor_ex
    linalg_lu_solve _linalg_solve_ex linalg_solve_triangular triangular_solve linalg_ldl_factor_ex linalg_ldl_solve
    _linalg_det _linalg_slogdet"""
)
