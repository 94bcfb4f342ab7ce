"""Which ops run in which precision. An op on no list gets the dtypes it was traced with.

Names are those of `names`: one for all of an op's spellings.
"""

from fxcast.cells.call import CELL_OF


def ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


MATMULS = ops("""
    addbmm addmm addmv addr baddbmm bmm chain_matmul einsum linalg_multi_dot linalg_vecdot linear
    matmul mm mv
""")
CONVOLUTIONS = ops("""
    conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution
    cudnn_convolution cudnn_convolution_transpose
""")
ATTENTION = ops("flex_attention scaled_dot_product_attention _scaled_dot_product_flash_attention")
RECURRENT = frozenset({*CELL_OF, "sru"})
STOCK_PRODUCTS = MATMULS | CONVOLUTIONS | ATTENTION
PRODUCTS = STOCK_PRODUCTS | RECURRENT
WITH_PRODUCTS = (PRODUCTS | ops("multi_head_attention_forward")) - {"flex_attention"}
"""Also the op that the passes open into products, and not the one that only a graph can hold."""

WHITELIST = PRODUCTS | ops("prelu")
"""Run in half."""

BLACKLIST = ops("""
    acos asin cosh erfinv exp expm1 log log10 log1p log2 pow reciprocal rsqrt sinh softplus tan
    div mul sub

    cumprod cumsum logsumexp mean prod scatter_add std sum var
    cdist cosine_similarity dist frobenius_norm linalg_matrix_norm linalg_matrix_sqrth
    linalg_vector_norm norm normalize nuclear_norm pdist renorm

    group_norm layer_norm local_response_norm log_softmax rms_norm softmax softmin

    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy
    ctc_loss hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss
    multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss nll_loss
    poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss

    interpolate
""")
"""Run in float32."""

PROMOTE = ops("""
    addcdiv addcmul atan2 bilinear cat cross dot eq equal ge grid_sample gt index_put le lt maximum
    minimum ne stack tensordot vdot where
""")
"""Operands must agree, so one float32 operand makes the op float32."""

VIEWS = ops("""
    H T alias broadcast_to chunk contiguous contiguous_if data detach diagonal expand expand_as
    flatten getitem mH mT merge_heads movedim narrow permute reshape reshape_as select
    sequence_first slice split split_heads split_with_sizes squeeze swapaxes t tensor_split
    transpose unbind unflatten unsqueeze view view_as
""")
DROPOUTS = ops("dropout dropout1d dropout2d dropout3d feature_dropout identity")
STRUCTURAL = (
    VIEWS
    | DROPOUTS
    | ops("""
    channel_shuffle clone flip pixel_shuffle pixel_unshuffle repeat roll tile tril triu

    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d avg_pool1d avg_pool2d max_pool1d max_pool2d max_pool3d

    batch_norm
""")
)
"""Follow ops whose first operand is the data. The others are sizes, options or statistics."""

SATURATING = ops("erf hardsigmoid sigmoid softsign tanh")
"""Follow ops that lose their distance from 1 in half, which a loss may need."""

FOLLOW = (
    STRUCTURAL
    | SATURATING
    | ops("""
    abs add celu clamp clamp_max clamp_min elu gelu glu hardswish hardtanh leaky_relu log_sigmoid
    masked_fill mish neg pad relu relu6 selu silu threshold
""")
)
"""Keep their input's range: half when it is half and a consumer wants half.

Indexing by a tensor is not here, because its backward adds up repeated rows in the tensor's dtype.
"""

QUERIES = ops("device dim is_cpu is_cuda len ndim ndimension numel shape size sym_numel sym_size")
"""Give the same answer in any dtype."""

WITH_PLANNED_BODIES = ops("""
    cond invoke_subgraph loop map_impl scan tag_activation_checkpoint while_loop wrap
    wrap_activation_checkpoint wrap_with_autocast wrap_with_set_grad_enabled
""")
"""Not a custom autograd function: its backward was written for the traced dtypes."""

CASTS = ops("float to type_as")

LIKE_ANOTHER = ops("expand_as reshape_as to type_as view_as")
"""Take only a shape, a dtype or a device from any operand but their first."""
COPIES = (VIEWS | DROPOUTS | LIKE_ANOTHER) | ops("""
    adjoint as_tensor atleast_1d atleast_2d atleast_3d block_diag cat clone column_stack complex
    conj copy cpu cuda diag diag_embed diagflat diagonal_scatter double dstack flip fliplr flipud
    float gather hstack imag index index_copy index_fill index_put index_select linalg_diagonal
    masked_fill masked_select pad ravel real repeat repeat_interleave roll rot90 row_stack
    select_scatter slice_scatter stack take_along_dim tile tril triu type unfold view_as_complex
    view_as_real vstack where
""")
"""Give values of their operands as they are, or at most scaled."""
TERMS = COPIES | ops("add div kron mul neg outer sub")
CLAMPS = ops("clamp clamp_max clamp_min fmax fmin maximum minimum")
REMAINDERS = ops("fmod mod remainder")
VECTOR_NORMS = ops("frobenius_norm linalg_vector_norm norm")

LISTED = WHITELIST | BLACKLIST | PROMOTE | FOLLOW
