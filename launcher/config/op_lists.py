"""The four op lists, as data: which precision each aten op runs in at O1."""

from launcher.config.amp import OP_LISTS, OpMoves
from launcher.errors import Problem, nearest


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


LOW = _ops("""
    addbmm addmm addmv addr baddbmm bilinear bmm chain_matmul conv1d conv2d conv3d conv_depthwise3d conv_tbc
    conv_transpose1d conv_transpose2d conv_transpose3d convolution dot einsum gru gru_cell inner linalg_matmul
    linalg_multi_dot linalg_vecdot linear lstm lstm_cell matmul mm mv rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell
    scaled_dot_product_attention slow_conv3d slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d
    slow_conv_transpose2d slow_conv_transpose3d tensordot thnn_conv2d vdot
""")

# The fp32 list, in groups that the levels and modes treat differently.
LOSSES = _ops("""
    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy_loss hinge_embedding_loss
    huber_loss kl_div l1_loss margin_ranking_loss mse_loss nll_loss nll_loss2d nll_loss2d_forward nll_loss_forward
    nll_loss_nd poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
""")
NORMS = _ops("group_norm layer_norm native_group_norm native_layer_norm rms_norm")
WIDE_RANGE = _ops("""
    acos acosh arccos arccosh arcsin arcsinh arctanh asin asinh atanh corrcoef cosh cosine_similarity cov cumprod
    cumsum cumulative_trapezoid digamma dist erfc erfinv exp exp2 expm1 float_power frobenius_norm i0 ldexp lgamma
    linalg__powsum linalg_vector_norm log log10 log1p log2 log_softmax logaddexp logaddexp2 logcumsumexp logit
    logsumexp mvlgamma nanmean nansum norm norm_except_dim pairwise_distance polygamma pow prod reciprocal renorm rsqrt
    sinh softmax softplus special_digamma special_entr special_erfc special_erfinv special_exp2 special_expm1
    special_gammaln special_i0 special_i0e special_log1p special_log_softmax special_logit special_logsumexp
    special_multigammaln special_ndtr special_polygamma special_psi special_softmax special_xlog1py special_xlogy
    square std std_mean sum tan trapezoid trapz var var_mean xlogy
""")
# Some device has no usable fp16 or bf16 kernel for these, so they run in fp32 at every level and in every mode.
FP32_ONLY = _ops("""
    adaptive_avg_pool3d adaptive_max_pool3d affine_grid_generator avg_pool3d binomial cdist cholesky cholesky_inverse
    cholesky_solve complex ctc_loss det fft_fft fft_fft2 fft_fftn fft_hfft fft_hfft2 fft_hfftn fft_ifft fft_ifft2
    fft_ifftn fft_ihfft fft_ihfft2 fft_ihfftn fft_irfft fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftn
    fractional_max_pool2d fractional_max_pool3d geqrf grid_sampler grid_sampler_2d grid_sampler_3d histc histogram
    histogramdd hspmm igamma igammac inverse istft linalg_cholesky linalg_cholesky_ex linalg_cond linalg_det linalg_eig
    linalg_eigh linalg_eigvals linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex linalg_ldl_factor
    linalg_ldl_factor_ex linalg_ldl_solve linalg_lstsq linalg_lu linalg_lu_factor linalg_lu_factor_ex linalg_lu_solve
    linalg_matrix_exp linalg_matrix_norm linalg_matrix_power linalg_matrix_rank linalg_matrix_sqrth linalg_norm
    linalg_pinv linalg_polar linalg_qr linalg_slogdet linalg_solve linalg_solve_ex linalg_solve_triangular linalg_svd
    linalg_svdvals linalg_tensorinv linalg_tensorsolve linalg_vander logdet lu_solve lu_unpack matrix_exp matrix_power
    multi_margin_loss multilabel_margin_loss multilabel_margin_loss_forward nanquantile native_norm nuclear_norm orgqr
    ormqr pdist pinverse poisson polar qr quantile rrelu segment_reduce slogdet smm special_airy_ai special_bessel_j0
    special_bessel_j1 special_bessel_y0 special_bessel_y1 special_chebyshev_polynomial_t special_chebyshev_polynomial_u
    special_chebyshev_polynomial_v special_chebyshev_polynomial_w special_erfcx special_gammainc special_gammaincc
    special_hermite_polynomial_h special_hermite_polynomial_he special_i1 special_i1e special_laguerre_polynomial_l
    special_legendre_polynomial_p special_log_ndtr special_modified_bessel_i0 special_modified_bessel_i1
    special_modified_bessel_k0 special_modified_bessel_k1 special_ndtri special_scaled_modified_bessel_k0
    special_scaled_modified_bessel_k1 special_shifted_chebyshev_polynomial_t special_shifted_chebyshev_polynomial_u
    special_shifted_chebyshev_polynomial_v special_shifted_chebyshev_polynomial_w special_spherical_bessel_j0
    special_zeta sspaddmm stft svd trace triangular_solve vander
""")

# The widest list. Torch promotes the first group's inputs by itself, so these need no cast from us.
PROMOTING = _ops("""
    add addcdiv addcmul arctan2 atan2 block_diag cat column_stack concat concatenate copysign div divide dstack
    floor_divide fmax fmin fmod ger hstack hypot kron maximum minimum mul multiply outer remainder row_stack rsub stack
    sub subtract true_divide vstack where
""")
SAME_DTYPE = _ops("""
    cartesian_prod cross embedding_bag heaviside index_add index_copy index_put index_reduce isclose lerp linalg_cross
    masked_scatter meshgrid prelu put scatter scatter_add scatter_reduce
""")

# The follow list: ops that compute, ops that update running statistics, and ops that only move or test values.
MILD = _ops("""
    abs absolute adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d alpha_dropout amax
    amin aminmax arctan atan avg_pool1d avg_pool2d celu clamp clamp_max clamp_min clip cos cummax cummin deg2rad diff
    dropout elu erf feature_alpha_dropout feature_dropout gelu glu gradient hardshrink hardsigmoid hardswish hardtanh
    leaky_relu log_sigmoid log_sigmoid_forward max max_pool1d max_pool1d_with_indices max_pool2d
    max_pool2d_with_indices max_pool3d max_pool3d_with_indices mean min mish native_dropout neg negative rad2deg relu
    relu6 selu sigmoid silu sin sinc softshrink special_erf special_expit special_sinc sqrt tanh threshold
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d
""")
STATEFUL = _ops("""
    batch_norm batch_norm_gather_stats batch_norm_gather_stats_with_counts batch_norm_update_stats instance_norm
    native_batch_norm
""")
EXACT = _ops("""
    align_as align_tensors all angle any argmax argmin argsort argwhere as_strided_scatter atleast_1d atleast_2d
    atleast_3d batch_norm_elemt batch_norm_stats bernoulli bincount bitwise_and bitwise_left_shift bitwise_not
    bitwise_or bitwise_right_shift bitwise_xor broadcast_tensors bucketize cauchy ceil chalf channel_shuffle clone
    col2im combinations conj_physical constant_pad_nd copy count_nonzero data diag diag_embed diagflat diagonal_scatter
    embedding embedding_renorm empty_like eq exponential fft_fftshift fft_ifftshift fill fix flatten_dense_tensors flip
    fliplr flipud floor frac frexp full_like gather gcd ge geometric glu_jvp greater greater_equal gt hash_tensor
    im2col index index_fill index_select isfinite isin isinf isnan isneginf isposinf isreal kthvalue lcm le less
    less_equal lift linspace log_normal logical_and logical_not logical_or logical_xor logspace lt masked_fill
    masked_select max_unpool2d max_unpool3d median mode msort multinomial nan_to_num nanmedian native_channel_shuffle
    ne nested_to_padded_tensor new_empty new_empty_strided new_full new_ones new_zeros nextafter nonzero nonzero_numpy
    nonzero_static normal normal_functional not_equal one_hot ones_like pad pad_sequence pixel_shuffle pixel_unshuffle
    rand_like randint_like randn_like random reflection_pad1d reflection_pad2d reflection_pad3d repeat
    repeat_interleave replication_pad1d replication_pad2d replication_pad3d resize resize_as roll rot90 round
    rrelu_with_noise_functional searchsorted select_scatter set sgn sign signbit slice_scatter sort special_round
    sum_to_size take take_along_dim tile to_dense to_padded_tensor topk tril triu trunc type_as unflatten_dense_tensors
    uniform unique_consecutive unique_dim unique_dim_consecutive unsafe_chunk unsafe_split unsafe_split_with_sizes zero
    zeros_like
""")

GROUPS: dict[str, tuple[frozenset[str], ...]] = {
    "low": (LOW,),
    "fp32": (LOSSES, NORMS, WIDE_RANGE, FP32_ONLY),
    "follow": (MILD, STATEFUL, EXACT),
    "widest": (PROMOTING, SAME_DTYPE),
}
LISTS: dict[str, frozenset[str]] = {name: frozenset().union(*groups) for name, groups in GROUPS.items()}
LIST_OF: dict[str, str] = {op: name for name, ops in LISTS.items() for op in ops}

# Common names of ops, mostly from torch.nn.functional, that are too different for a spelling suggestion.
_KNOWN_AS = {
    "cross_entropy": "cross_entropy_loss",
    "grid_sample": "grid_sampler",
    "interpolate": "upsample_bilinear2d",
    "logsigmoid": "log_sigmoid",
    "sdpa": "scaled_dot_product_attention",
    "attention": "scaled_dot_product_attention",
}


def plain_name(op: str) -> str:
    """The name that the lists use: aten ops go without their namespace."""
    return str(op).removeprefix("aten::")


def moved(ops: OpMoves) -> dict[str, str]:
    """Each moved op with the list that it goes to."""
    return {plain_name(op): name for name in OP_LISTS for op in getattr(ops, name)}


def check_moves(ops: OpMoves) -> list[Problem]:
    """What is wrong with `amp.ops`, as far as that can be checked without torch."""
    problems = []
    first_list: dict[str, str] = {}
    for name in OP_LISTS:
        for op in dict.fromkeys(map(plain_name, getattr(ops, name))):
            if first_list.setdefault(op, name) != name:
                what = f"{op} is in both amp.ops.{first_list[op]} and amp.ops.{name}"
                problems.append(Problem(what, "An op belongs to exactly one list.", "Remove it from one of them."))
            elif problem := _check_move(op, name):
                problems.append(problem)
    return problems


def _check_move(op: str, name: str) -> Problem | None:
    what = f"amp.ops.{name} names {op}"
    if "::" in op:
        return None
    if op not in LIST_OF:
        if op.endswith("_") and op[:-1] in LIST_OF:
            why = "An in-place op writes into its input, so it cannot be cast."
            return Problem(what, why, f"Call {op[:-1]} and list that, or name the module in amp.keep_fp32.")
        guess = _KNOWN_AS.get(op) or nearest(op.rpartition(".")[2], LIST_OF) or nearest(op.partition(".")[0], LIST_OF)
        hint = f"Did you mean {guess}? " if guess else ""
        why = "No op in the lists has that name. A custom op is written as namespace::name."
        return Problem(what, why, f"{hint}`python -m launcher ops --all` prints the lists.")
    if name == "low" and op in STATEFUL:
        why = "It would update a low-precision copy of its running statistics, and the real ones would never change."
        return Problem(what, why, f"Remove {op} from amp.ops.low: it takes low-precision inputs as it is.")
    if name == "low" and op in FP32_ONLY:
        why = "Torch has no usable fp16 and bf16 kernels for it on every device."
        return Problem(what, why, f"Remove {op} from amp.ops.low.")
    return None
