"""The op table: the one place that says what each of torch's functions is.

A row is found by the function object, so that `torch.abs`, `x.absolute()`, `abs(x)` and
`aten.abs.default` are one op. In a row, `|` separates the `spellings` of one op and a space
separates ops.

A row is also a promise that vmap batches the op exactly, apart from the corners in `trust.py`. An
op with no row runs once for each lane, unless all that it does is call ops that have one.

Rules for particular ops stay in their layers, in tables whose keys are rows or families.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable

import torch

from fxfuse._base import internals
from fxfuse._ops.properties import Effect, Family, Op, Trait
from fxfuse._ops.spellings import Function, functions, in_place_pairs

_by_function: dict[Hashable, Op] = {}
_out_of_place: dict[Hashable, Function] = {}
#: Every row, in the order of this file.
ROWS: list[Op] = []


def row(
    spellings: str,
    family: Family = Family.OTHER,
    traits: Trait = Trait.NONE,
    effect: Effect = Effect.PURE,
    dim_at: int | None = None,
    identity: float | None = None,
) -> Op:
    """Adds one op. Reports call it by its first spelling."""
    names = tuple(spellings.split("|"))
    op = Op(names[0].rpartition(".")[2], names, family, traits, effect, dim_at, identity)
    ROWS.append(op)
    for name in names:
        _by_function.update(dict.fromkeys(functions(name), op))
        if Trait.HAS_IN_PLACE_FORM in traits and "." not in name:
            _out_of_place.update(in_place_pairs(name))
    return op


def rows(
    names: str,
    family: Family = Family.OTHER,
    traits: Trait = Trait.NONE,
    effect: Effect = Effect.PURE,
    dim_at: int | None = None,
    identity: float | None = None,
) -> frozenset[Op]:
    """Adds several ops that are alike."""
    return frozenset(row(name, family, traits, effect, dim_at, identity) for name in names.split())


def op_of(function: Hashable) -> Op:
    """The row of a function. One that is not in the table gets a row that promises nothing."""
    found = _by_function.get(function) or _by_function.get(getattr(function, "overloadpacket", 0))
    if found is not None:
        return found
    name = str(getattr(function, "__name__", "")).partition(".")[0]
    # torch marks an op that works in place with one trailing underscore.
    return _unlisted(name, function in _out_of_place or name[-1:] == "_" != name[-2:-1])


@functools.lru_cache(maxsize=4096)
def _unlisted(name: str, mutates: bool) -> Op:
    return Op(name, effect=Effect.MUTATES if mutates else Effect.UNKNOWN)


def out_of_place(function: Hashable) -> Function | None:
    """The function that returns what this one stores in place, if the table knows one."""
    if not isinstance(function, internals.OpOverload):
        return _out_of_place.get(function)
    packet = _out_of_place.get(function.overloadpacket)
    return getattr(packet, function.__name__.partition(".")[2], None)


@functools.lru_cache(maxsize=256)
def on_a_copy(function: Function) -> Function | None:
    """An op that only changes the elements of its first operand, made to return them instead."""
    packet = getattr(torch.ops.aten, op_of(function).name, None)
    if not isinstance(packet, internals.OpOverloadPacket):
        return None
    if any(torch.Tag.inplace_view in getattr(packet, name).tags for name in packet.overloads()):
        return None
    if op_of(function) is DETACH_ or function is torch.Tensor.requires_grad_:
        return None

    def changed(x: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        function(copy := x.clone(), *args, **kwargs)
        return copy

    changed.__name__ = f"{op_of(function).name}copy"
    return changed


def method_name(function: Hashable) -> str | None:
    """What a tensor calls this method. `Tensor.__pow__`, for one, calls itself `pow`."""
    own = str(getattr(function, "__name__", ""))
    names = (own, f"__{own}__", f"__i{own.rstrip('_')}__")
    return next((name for name in names if getattr(torch.Tensor, name, None) is function), None)


def where(family: Family | None = None, traits: Trait = Trait.NONE) -> frozenset[Op]:
    """The rows of a family that have all of some traits."""
    return frozenset(op for op in ROWS if family in (None, op.family) and traits in op.traits)


_IN_PLACE, _SAFE, _SELF = Trait.HAS_IN_PLACE_FORM, Trait.SAFE_ON_PADDING, Trait.MAY_RETURN_SELF
_PROMOTING = Trait.PROMOTES | _IN_PLACE
_ARITHMETIC = _PROMOTING | Trait.TAKES_NUMBERS

# Pointwise ops
ADD = row("add", Family.POINTWISE, _ARITHMETIC | Trait.LINEAR | _SAFE)
SUB = row("sub|subtract", Family.POINTWISE, _ARITHMETIC | Trait.LINEAR | _SAFE)
MUL = row("mul|multiply", Family.POINTWISE, _ARITHMETIC)
DIV = row(
    "div|divide|truediv|true_divide", Family.POINTWISE, _ARITHMETIC | Trait.DIVIDES | Trait.STEEP
)
POW = row("pow", Family.POINTWISE, _ARITHMETIC | Trait.DIVIDES | Trait.STEEP)
row("neg|negative", Family.POINTWISE, _IN_PLACE | Trait.LINEAR | _SAFE)
row("positive|pos", Family.POINTWISE, _SAFE | _SELF)
WHERE = row("where", Family.POINTWISE, Trait.PROMOTES | Trait.LINEAR | _SAFE)
DETACH = row("detach", Family.POINTWISE, _SAFE)
rows("floor_divide|floordiv remainder|mod fmod", Family.POINTWISE, _ARITHMETIC | Trait.DIVIDES)
rows(
    "rsub bitwise_and|and_ bitwise_or|or_ bitwise_xor|xor bitwise_left_shift|lshift "
    "bitwise_right_shift|rshift",
    Family.POINTWISE,
    _ARITHMETIC,
)
rows(
    "lt|less le|less_equal gt|greater ge|greater_equal eq ne|not_equal",
    Family.POINTWISE,
    _ARITHMETIC | Trait.COMPARES | _SAFE,
)
MAXIMUM = row("maximum", Family.POINTWISE, _PROMOTING)
MINIMUM = row("minimum", Family.POINTWISE, _PROMOTING)
CLAMP = row("clamp|clip", Family.POINTWISE, _PROMOTING)
rows("fmax fmin copysign clamp_min clamp_max addcmul", Family.POINTWISE, _PROMOTING)
LOGADDEXP = row("logaddexp", Family.POINTWISE, _PROMOTING | Trait.STEEP)
rows("atan2|arctan2 hypot xlogy addcdiv", Family.POINTWISE, _PROMOTING | Trait.STEEP)
rows(
    "abs|absolute bitwise_not|invert logical_not logical_and logical_or logical_xor "
    "sign sgn square sin cos atan|arctan tanh asinh|arcsinh erf erfc floor ceil round trunc|fix "
    "frac sigmoid|expit relu relu6 leaky_relu elu selu celu gelu silu mish softplus softsign "
    "hardtanh hardswish hardsigmoid logsigmoid|log_sigmoid isnan isinf isfinite isneginf isposinf "
    "signbit nan_to_num deg2rad rad2deg sinc hardshrink softshrink tanhshrink ndtr",
    Family.POINTWISE,
    _IN_PLACE,
)
rows(
    "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal tan asin|arcsin acos|arccos sinh "
    "cosh acosh|arccosh atanh|arctanh erfinv lgamma|gammaln digamma|psi logit entr erfcx i0 i0e "
    "i1 i1e ndtri log_ndtr airy_ai",
    Family.POINTWISE,
    _IN_PLACE | Trait.STEEP,
)
CASTS = rows("float double half bfloat16", Family.POINTWISE, _SAFE | _SELF) | rows(
    "long int short char byte bool cfloat cdouble chalf", Family.POINTWISE, _SELF
)

# Conversions
TO = row("to|type|aten._to_copy", Family.CONVERSION, _SAFE | _SELF)
CLONE = row("clone", Family.CONVERSION, _SAFE)
CONTIGUOUS = row("contiguous", Family.CONVERSION, _SAFE)
rows("type_as cpu cuda", Family.CONVERSION, _SELF)

# Reductions, and ops along a dimension
_EXTREME = Trait.NEEDS_AN_ELEMENT | Trait.FUSIBLE
_ALL = Trait.DEFAULTS_TO_ALL_DIMS
_POSITIONS = Trait.NEEDS_AN_ELEMENT | Trait.GIVES_POSITIONS
SUM = row("sum", Family.REDUCTION, _ALL, dim_at=1, identity=0)
MEAN = row("mean", Family.REDUCTION, _ALL | Trait.FUSIBLE, dim_at=1)
VAR = row("var", Family.REDUCTION, Trait.FUSIBLE, dim_at=1)
STD = row("std", Family.REDUCTION, Trait.FUSIBLE | Trait.STEEP, dim_at=1)
MAX = row("max", Family.REDUCTION, _EXTREME | _POSITIONS, dim_at=1, identity=-math.inf)
MIN = row("min", Family.REDUCTION, _EXTREME | _POSITIONS, dim_at=1, identity=math.inf)
AMAX = row("amax", Family.REDUCTION, _EXTREME | _ALL, dim_at=1, identity=-math.inf)
AMIN = row("amin", Family.REDUCTION, _EXTREME | _ALL, dim_at=1, identity=math.inf)
ARGMAX = row("argmax", Family.REDUCTION, _POSITIONS, dim_at=1, identity=-math.inf)
ARGMIN = row("argmin", Family.REDUCTION, _POSITIONS, dim_at=1, identity=math.inf)
MATRIX_OR_VECTOR_NORM = row("linalg.norm", Family.REDUCTION, Trait.FUSIBLE, dim_at=2, identity=0)
NORMS = rows(
    "norm linalg.vector_norm|aten.linalg_vector_norm",
    Family.REDUCTION,
    Trait.FUSIBLE,
    dim_at=2,
    identity=0,
) | {MATRIX_OR_VECTOR_NORM}
MEDIANS = rows("median nanmedian", Family.REDUCTION, _POSITIONS, dim_at=1)
row("logsumexp", Family.REDUCTION, _ALL | Trait.FUSIBLE, dim_at=1, identity=-math.inf)
row("nansum", Family.REDUCTION, dim_at=1, identity=0)
row("any", Family.REDUCTION, Trait.FUSIBLE, dim_at=1, identity=0)
rows("nanmean count_nonzero", Family.REDUCTION, dim_at=1)
rows("prod all", Family.REDUCTION, Trait.FUSIBLE, dim_at=1, identity=1)
rows(
    "softmax|aten._softmax log_softmax|aten._log_softmax",
    Family.ALONG,
    Trait.FUSIBLE,
    dim_at=1,
    identity=-math.inf,
)
row("cumsum", Family.ALONG, _IN_PLACE, dim_at=1, identity=0)
row("cumprod", Family.ALONG, _IN_PLACE, dim_at=1)
row("logcumsumexp", Family.ALONG, dim_at=1)

# Views and reshapes
SELECT = row("select", Family.VIEW, dim_at=1)
NARROW = row("narrow", Family.VIEW, dim_at=1)
SLICE = row("aten.slice", Family.VIEW, dim_at=1)
ALIAS = row("aten.alias", Family.VIEW)
row("expand|broadcast_to", Family.VIEW, Trait.TAKES_SIZES)
SQUEEZE = row("squeeze", Family.RESHAPE, _IN_PLACE, dim_at=1)
UNSQUEEZE = row("unsqueeze", Family.RESHAPE, _IN_PLACE, dim_at=1)
VIEW = row("view|aten._unsafe_view", Family.RESHAPE, Trait.TAKES_SIZES)
RESHAPE = row("reshape", Family.RESHAPE, Trait.TAKES_SIZES)
rows("flatten unflatten ravel", Family.RESHAPE)
#: They change a tensor's shape in place. With as many elements as before, they are a `view`.
RESIZE_AS_ = row("resize_as_", effect=Effect.MUTATES)
RESIZES = {row("resize_", effect=Effect.MUTATES), RESIZE_AS_}
rows("view_as reshape_as", Family.RESHAPE, Trait.TAKES_A_MODEL)
rows("t transpose|swapaxes|swapdims", Family.VIEW, Trait.PERMUTES | _IN_PLACE)
rows("permute movedim|moveaxis Tensor.T Tensor.mT", Family.VIEW, Trait.PERMUTES)
rows(
    "diagonal Tensor.unfold|aten.unfold unbind split split_with_sizes chunk tensor_split",
    Family.VIEW,
)
row("expand_as", Family.VIEW, Trait.TAKES_A_MODEL)
AS_STRIDED_SCATTER = row("as_strided_scatter", traits=Trait.READS_LAYOUT)
STRIDED = rows("as_strided as_strided_copy", traits=Trait.READS_LAYOUT) | {AS_STRIDED_SCATTER}
row("pin_memory", traits=Trait.READS_LAYOUT)

# Joins
STACK = row("stack", Family.JOIN, dim_at=1)
CAT = row("cat|torch.concat|aten.concat|concatenate", Family.JOIN, dim_at=1)
VSTACK = row("vstack|row_stack", Family.JOIN)
HSTACK = row("hstack", Family.JOIN)

# Products, layers and losses
rows("matmul|linalg.matmul mm bmm mv dot", Family.MATMUL)
LINEAR = row("linear", Family.ROW_WISE)
CONVOLUTIONS = rows(
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution"
)
LAYER_NORM = row("layer_norm", Family.ROW_WISE, Trait.FUSIBLE)
EMBEDDING = row("F.embedding", Family.ROW_WISE)
TABLE_LOOKUP = row("torch.embedding|aten.embedding")
NORMALIZE = row("normalize", traits=Trait.FUSIBLE, dim_at=2)
PAD = row("pad")
CLASSIFICATION_LOSSES = rows("F.cross_entropy F.nll_loss")
rows(
    "F.mse_loss F.l1_loss F.smooth_l1_loss F.huber_loss F.binary_cross_entropy "
    "F.binary_cross_entropy_with_logits",
    Family.LOSS,
)
rows(
    "aten.mse_loss aten.smooth_l1_loss aten.huber_loss aten.binary_cross_entropy "
    "aten.binary_cross_entropy_with_logits aten.nll_loss_forward aten.cross_entropy_loss"
)
#: vmap has no rule for these, but they have a batch dimension.
MARGIN_LOSSES = rows("soft_margin_loss multi_margin_loss multilabel_margin_loss")
STFT = row("stft")
DISTANCES = rows("dist cosine_similarity pairwise_distance", traits=Trait.FUSIBLE)
MASKED_FILL = row("masked_fill", traits=_IN_PLACE | _SAFE)
SCALED_PRODUCTS = rows("addmm addmv addr addbmm baddbmm", traits=_IN_PLACE)
#: The product that some of those add to their first operand.
PRODUCT_IN: dict[Op, Function] = {
    op_of(torch.addmm): torch.mm,
    op_of(torch.addmv): torch.mv,
    op_of(torch.addr): torch.outer,
    op_of(torch.baddbmm): torch.bmm,
}
INDEX_ADD = row("index_add", traits=_IN_PLACE)
INDEX_COPY = row("index_copy", traits=_IN_PLACE)
INDEX_FILL = row("index_fill", traits=_IN_PLACE)
INDEX_SELECT = row("index_select", dim_at=1)
GATHER = row("gather", dim_at=1)
BROADCAST = row("broadcast_tensors")
ROLL = row("roll")
LSTM = row("lstm")
RECURRENT_LAYERS = rows("gru rnn_tanh rnn_relu") | {LSTM}
ATTENTION = row("scaled_dot_product_attention")
FAST_ATTENTION = row("_native_multi_head_attention")
FAST_ENCODER_LAYER = row("_transformer_encoder_layer_fwd")

# Ops of which nothing more is known than that vmap batches them
rows(
    "scatter scatter_add scatter_reduce tril triu lerp threshold float_power "
    "gcd lcm heaviside igamma|gammainc igammac|gammaincc ldexp nextafter mvlgamma conj_physical",
    traits=_IN_PLACE,
)
rows(
    "aminmax angle argsort atleast_1d atleast_2d atleast_3d block_diag bucketize "
    "cartesian_prod cdist cholesky cholesky_inverse cholesky_solve complex conj constant_pad_nd "
    "cross cummax cummin cumulative_trapezoid diag diag_embed diagonal_scatter diff dsplit dstack "
    "einsum flip fliplr flipud frexp geqrf gradient hsplit imag inner isreal kron kthvalue "
    "logaddexp2 logdet lu lu_unpack matrix_exp meshgrid mode msort outer|ger pinverse polar "
    "polygamma qr real repeat_interleave resolve_conj resolve_neg rot90 searchsorted sort std_mean "
    "sum_to_size take_along_dim tensordot tile topk trace trapezoid|trapz triangular_solve "
    "unravel_index unsafe_chunk unsafe_split var_mean vdot view_as_complex view_as_real vsplit "
    "xlog1py zeta det inverse slogdet matrix_power eye linspace logspace scalar_tensor"
)
rows(
    "adaptive_avg_pool1d adaptive_avg_pool2d|_adaptive_avg_pool2d adaptive_max_pool1d "
    "adaptive_avg_pool3d|_adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d avg_pool1d "
    "avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d max_pool2d_with_indices "
    "max_pool3d_with_indices channel_shuffle pixel_shuffle pixel_unshuffle F.unfold|im2col "
    "F.fold|col2im glu prelu|_prelu_kernel softmin _safe_softmax interpolate grid_sample "
    "grid_sampler_2d grid_sampler_3d group_norm native_group_norm native_layer_norm rms_norm "
    "local_response_norm cosine_embedding_loss hinge_embedding_loss "
    "poisson_nll_loss multilabel_soft_margin_loss multi_head_attention_forward"
)
# `linalg.lu_solve` has no row: where it broadcasts its factors, it takes another matrix's pivots.
rows(
    "linalg.det|_linalg_det linalg.eigh|_linalg_eigh linalg.slogdet|_linalg_slogdet "
    "linalg.solve_ex|_linalg_solve_ex linalg.svd|_linalg_svd "
    "linalg.cholesky linalg.cholesky_ex linalg.cond linalg.cross linalg.diagonal "
    "linalg.eig linalg.eigvals linalg.eigvalsh linalg.householder_product linalg.inv "
    "linalg.inv_ex linalg.lu_factor linalg.lu_factor_ex linalg.matrix_exp "
    "linalg.matrix_norm linalg.matrix_power linalg.matrix_rank linalg.multi_dot linalg.pinv "
    "linalg.qr linalg.solve linalg.solve_triangular linalg.svdvals linalg.vander linalg.vecdot svd"
)
rows(
    "fft.fft fft.fft2 fft.fftn fft.ifft fft.ifft2 fft.ifftn fft.rfft fft.rfft2 fft.rfftn fft.irfft "
    "fft.irfft2 fft.irfftn fft.hfft fft.hfft2 fft.hfftn fft.ihfft fft.fftshift fft.ifftshift"
)

# Factories
ARANGE = row("arange", Family.FACTORY, Trait.TAKES_SIZES)
REPEAT = row("repeat", traits=Trait.TAKES_SIZES)
#: They make a tensor from Python's or NumPy's numbers.
FROM_DATA = rows(
    "torch.tensor as_tensor from_numpy new_tensor torch.Tensor torch.FloatTensor "
    "torch.DoubleTensor torch.HalfTensor torch.LongTensor torch.IntTensor torch.ByteTensor "
    "torch.BoolTensor",
    Family.FACTORY,
)
FULL = rows("full new_full", Family.FACTORY) | {row("full_like", Family.FACTORY, _SAFE)}
ZEROS = row("zeros", Family.FACTORY, Trait.TAKES_SIZES, identity=0)
row("ones", Family.FACTORY, Trait.TAKES_SIZES, identity=1)
row("empty", Family.FACTORY, Trait.TAKES_SIZES, identity=0)
_SIZED_LIKE = Trait.TAKES_SIZES | Trait.TAKES_A_MODEL
rows("new_zeros new_empty", Family.FACTORY, _SIZED_LIKE, identity=0)
row("new_ones", Family.FACTORY, _SIZED_LIKE, identity=1)
rows("zeros_like empty_like", Family.FACTORY, Trait.TAKES_A_MODEL | _SAFE, identity=0)
row("ones_like", Family.FACTORY, Trait.TAKES_A_MODEL | _SAFE, identity=1)

# Queries, and reads of a tensor's values
SIZE = row("size|shape|sym_size", Family.QUERY, dim_at=1)
DIM = row("dim|ndimension|ndim", Family.QUERY)
NUMEL = row("numel|nelement|aten.sym_numel", Family.QUERY)
IS_FLOATING_POINT = row("is_floating_point", Family.QUERY)
IS_COMPLEX = row("is_complex", Family.QUERY)
ELEMENT_SIZE = row("element_size", Family.QUERY)
GET_DEVICE = row("get_device", Family.QUERY)
rows("dtype device is_nested Tensor.__len__", Family.QUERY)
ITEM = row("item", effect=Effect.READS_DATA)
TOLIST = row("tolist", effect=Effect.READS_DATA)
NONZERO = row("nonzero", effect=Effect.READS_DATA)
rows("masked_select bincount", effect=Effect.READS_DATA)

# Indexing and stores
GETITEM = row("getitem")
INDEX = row("aten.index")
SETITEM = row("setitem", effect=Effect.MUTATES)
COPY_ = row("copy_", effect=Effect.MUTATES)
FILL_ = row("fill_", effect=Effect.MUTATES)
ZERO_ = row("zero_", effect=Effect.MUTATES)
INDEX_ADD_ = row("index_add_", effect=Effect.MUTATES)
INDEX_COPY_ = row("index_copy_", effect=Effect.MUTATES)
INDEX_PUT_ = row("index_put_", effect=Effect.MUTATES)
INDEXED_STORES = {INDEX_ADD_, INDEX_COPY_, INDEX_PUT_} | rows(
    "index_fill_ scatter_ scatter_add_", effect=Effect.MUTATES
)

# What tracers write in place of a store, a constant and a check
SELECT_SCATTER = row("select_scatter", dim_at=2)
SLICE_SCATTER = row("slice_scatter", dim_at=2)
INDEX_PUT = row("index_put", traits=_IN_PLACE)
COPY = row("aten.copy")
LIFT_FRESH = row("aten.lift_fresh_copy")
ASSERT_METADATA = row("aten._assert_tensor_metadata")

# Ops with other effects. Whether a call really has them may depend on a flag such as `training`.
DROPOUT = row("dropout", traits=_SAFE | _SELF, effect=Effect.RANDOM)
#: Each multiplies its operand by what it would make of ones.
DROPOUTS = {DROPOUT, *rows("dropout1d dropout2d dropout3d", traits=_SELF, effect=Effect.RANDOM)}
row("alpha_dropout", traits=_SELF, effect=Effect.RANDOM)
RANDOM_FILLS = rows(
    "uniform_ normal_ random_ bernoulli_ exponential_ cauchy_ log_normal_ geometric_",
    effect=Effect.MUTATES,
)
#: No gradient passes through these.
DRAWS = (
    RANDOM_FILLS
    | rows("rand randn randint randperm", effect=Effect.RANDOM)
    | rows("rand_like randn_like randint_like", traits=Trait.TAKES_A_MODEL, effect=Effect.RANDOM)
    | rows("bernoulli binomial multinomial normal poisson", effect=Effect.RANDOM)
)
CHECK_ERRORS = row("aten._linalg_check_errors")

DETACH_ = row("detach_", effect=Effect.MUTATES)
REQUIRES_GRAD_ = row("requires_grad_", effect=Effect.MUTATES)
#: They change how autograd treats a tensor from then on.
GRAD_SWITCHES = rows("retain_grad register_hook", effect=Effect.MUTATES) | {REQUIRES_GRAD_}
BACKWARD = row("Tensor.backward", effect=Effect.UNKNOWN)
#: In training they update running statistics, if they are given any.
RUNNING_NORMS = rows(
    "batch_norm instance_norm batch_norm_update_stats aten._batch_norm_impl_index",
    effect=Effect.UNKNOWN,
)
#: They update their running statistics in place, and count no new version of them.
BATCH_NORM_KERNELS = rows(
    "aten.native_batch_norm aten.cudnn_batch_norm aten.miopen_batch_norm "
    "aten._native_batch_norm_legit aten._batch_norm_with_update",
    effect=Effect.MUTATES,
)
FROZEN_BATCH_NORM = row("aten._native_batch_norm_legit_no_training")

#: For `h = op(h, x[t])`, the function that gives h for all steps.
RUNNING = {
    **dict.fromkeys((MAXIMUM, MAX), "cummax"),
    **dict.fromkeys((MINIMUM, MIN), "cummin"),
    LOGADDEXP: "logcumsumexp",
}
#: The ops of which the step of a scan may consist.
SCANNABLE = frozenset({ADD, SUB, MUL, DIV, *where(Family.MATMUL), *RUNNING})

# fxfuse's own ops
PICK = row("kernels.pick", dim_at=1)
rows("kernels.pick_many kernels.best_element", traits=Trait.FUSIBLE)
SHIFT = row("kernels.shift")
row("kernels.scan", effect=Effect.READS_DATA)
SAFEGUARDS = rows(
    "kernels.require_any kernels.require_foreseen kernels.unless_zero", effect=Effect.READS_DATA
)
row("segments.segment_unstable_sort", effect=Effect.READS_DATA)
TIES = row("kernels.shared_by_ties", traits=Trait.FUSIBLE)
rows("kernels.added_at kernels.reduced_at")
row("kernels.lookup", traits=Trait.FUSIBLE)
