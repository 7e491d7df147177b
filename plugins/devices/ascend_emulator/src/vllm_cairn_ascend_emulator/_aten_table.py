"""Where a card runs each of torch's own operators. A2 and A3 share a chip design, and this table.

A row has operators, the dtypes that run on the vector or cube cores, those that run on the AICPU,
and the source. Any other dtype fails. The dtype is the result's, or with `*` the operands'.
A name stands for its form in place too, and for the overloads that have no row of their own.
Operators that torch composes of others arrive as those.

A source is a folder of CANN's ops-math or ops-nn (branch 9.1.0), whose `op_api` chooses the unit.
`=` is the folder of the operator's own name. `wheel` is torch-npu 2.13.0, and a page is one of
its manual.
"""

from typing import NamedTuple

_GROUPS = {
    "floats": "float32 float16 bfloat16",
    "ints": "int32 int64",
    "bytes": "int8 uint8",
    "all": "float32 float16 bfloat16 int32 int64 int16 int8 uint8 bool",
}

_ROWS = """
# Arithmetic
add sub mul            | floats ints bytes bool complex64 | int16            | =
div                    | floats ints bytes                | int16 complex64  | =, floor_div
floor_divide           | floats ints bytes                | int16            | floor_div
remainder              | floats ints                      |                  | floor_mod
fmod                   | floats int32 bytes               | int64            | mod
neg                    | floats ints int8                 | complex64        | =
abs                    | floats ints                      | int16 bytes bool | =
sign                   | floats int32                     | int64 bool       | =
pow                    | floats int32 bytes               | int64 int16      | =
addcmul                | floats int32                     | int64 bytes      | =
addcdiv                | floats                           | int64            | =
maximum minimum        | floats ints int8 bool            | int16 uint8      | =
clamp clamp_min        | floats ints                      | int16 bytes      | clip_by_value_v2
clamp_max hardtanh     | floats ints                      | int16 bytes      | clip_by_value_v2
round                  | floats int32                     | int64            | =
floor ceil trunc lerp  | floats                           |                  | =
exp expm1 log log1p    | floats                           |                  | =
log2 log10             | floats                           |                  | log
exp2                   | floats                           |                  | pow
logaddexp              | floats                           |                  | log_add_exp
sqrt rsqrt reciprocal  | floats                           |                  | =
sin cos tanh erf       | floats                           |                  | =
erfinv                 | floats                           |                  | =
polar                  | complex64                        |                  | =
nan_to_num             | all                              |                  | =

# Bits and truth
bitwise_and bitwise_or | ints int16 bool                  | bytes            | =
bitwise_xor            | ints int16 bool                  | bytes            | =
bitwise_not            | int16 bool                       | ints bytes       | invert
__rshift__ __irshift__ |                                  | ints int16 bytes | right_shift
bitwise_right_shift    |                                  | ints int16 bytes | right_shift
__lshift__ __ilshift__ |                                  | ints int16 bytes | left_shift
bitwise_left_shift     |                                  | ints int16 bytes | left_shift
logical_and logical_or | all                              |                  | =
logical_not            | all                              |                  | =
logical_xor            | all                              |                  | not_equal
eq* ne* isnan*         | floats ints bytes bool           | int16            | equal, not_equal
lt* le*                | floats ints bytes bool           | int16            | less, less_equal
gt* ge*                | floats ints bytes bool           | int16            | greater(_equal)
isposinf* isneginf*    | all                              |                  | is_pos_inf
equal*                 | floats int32 bytes bool          | int64 int16      | tensor_equal
isin*                  | floats ints bytes                | int16            | equal
where                  | floats ints bytes bool           | int16 complex64  | select
masked_fill            | floats int32 int8 bool           | int64            | =

# Layers
mm addmm bmm baddbmm   | floats                           |                  | (batch_)mat_mul_v3
dot addmv              | floats                           |                  | =
convolution            | floats                           |                  | convolution_forward
avg_pool2d             | floats                           |                  | avg_pool3_d
relu                   | floats ints bytes                |                  | =
sigmoid gelu elu       | floats                           |                  | =
leaky_relu             | floats                           |                  | =
silu                   | floats                           |                  | swish
softplus               | floats                           |                  | softplus_v2
log_sigmoid_forward    | floats                           |                  | log_sigmoid
_softmax _log_softmax  | floats                           |                  | (log_)softmax_v2
native_batch_norm      | floats                           |                  | batch_norm_v3
upsample_nearest2d     | floats                           |                  | interpolate's page
upsample_bilinear2d    | floats                           |                  | interpolate's page
upsample_bicubic2d     | floats                           |                  | interpolate's page

# Reductions and orders
sum                    | floats ints bool                 | int16 bytes      | reduce_sum
prod                   | floats ints bytes                | int16 bool       | reduce_prod
mean                   | floats                           | ints int16 bytes | reduce_mean
var std                | floats                           |                  | reduce_var
linalg_vector_norm     | floats                           |                  | lp_norm_v2
amax amin aminmax      | floats ints bytes bool           | int16            | reduce_max, _min
max min                | floats ints bytes bool           | int16            | reduce_max, _min
max.dim_max min.dim_min | floats int64 bool               |                  | arg_*_with_value
all* any*              | all                              |                  | reduce_all, _any
argmax*                | floats ints                      | int16 bytes      | arg_max_v2
argmin*                | floats int64                     | int32 int16 bytes | arg_min
cumsum                 | floats int32                     | int64 int16 bytes | =
cumprod                |                                  | floats ints bytes | =
sort topk              | floats                           | ints int16 bytes | =
searchsorted*          |                                  | float32 float16 ints | search_sorted
bincount               |                                  | ints int16 bytes | =
_unique2               |                                  | all              | unique_with_counts_*
nonzero*               | floats bytes bool                | ints int16       | non_zero

# Moving
copy cat               | all complex64                    |                  | cast, concat_d
repeat                 | all complex64                    |                  | tile
repeat_interleave      | ints                             |                  | =
roll tril triu         | all                              |                  | =
flip                   | float32 float16 ints int16       | bfloat16 bytes bool | reverse_v2
constant_pad_nd        | floats int32 int8 bool           | int64 int16 uint8 | pad_v3
index                  | floats ints bytes bool           | int16            | =
_index_put_impl        | floats int32 int8 bool           | int64 int16 uint8 | index_put_v2
index_select           | all complex64                    |                  | gather_v2
index_copy             | floats ints                      | int16 bytes bool | scatter_update
index_fill             | floats ints bool                 |                  | index_fill_d
index_add              | floats int32 int16               | int64 bytes bool | inplace_scatter_add
gather                 | floats ints int16 bytes          | bool             | gather_elements
scatter scatter_add    | floats int32 bytes               | int64 int16 bool | scatter_elements_v2
masked_scatter         | floats ints int16 bytes          | bool             | =
masked_select          | all                              |                  | masked_select_v3
_local_scalar_dense    | all                              |                  | wheel

# Making
fill                   | floats ints int8 bool            | int16 uint8 complex64 | =
zero                   | floats ints bytes bool           | int16 complex64  | zero_op
arange                 | floats ints                      |                  | range
linspace               | floats int32 int16 bytes         | int64            | lin_space
eye                    | all                              |                  | =
normal uniform         | floats                           |                  | dsa_random_*
random                 | all                              |                  | dsa_random_uniform
randperm               |                                  | floats ints      | stateless_randperm
"""

_WITHOUT_KERNEL = """
_assert_async _int_mm _logcumsumexp _standard_gamma _weight_int8pack_mm _weight_norm_interface
cauchy copysign digamma fmax fmin frexp geometric heaviside histogram hypot index_reduce lcm lgamma
log_normal mode nextafter nonzero_static poisson segment_reduce
"""

HOST = frozenset(_WITHOUT_KERNEL.split())
"""The wheel has no kernel for these, so it copies their tensors to the host and back."""


class Entry(NamedTuple):
    vector: frozenset[str]
    aicpu: frozenset[str]
    by_operands: bool


def _dtypes(cell: str) -> frozenset[str]:
    return frozenset(name for word in cell.split() for name in _GROUPS.get(word, word).split())


TABLE = {
    name.removesuffix("*"): Entry(_dtypes(vector), _dtypes(aicpu), name.endswith("*"))
    for names, vector, aicpu, _ in (row.split("|") for row in _ROWS.splitlines() if "|" in row)
    for name in names.split()
}


def row_name(operator: str) -> str:
    """That of an operator such as `aten::add_.Tensor`."""
    name = operator.removeprefix("aten::").partition(".")[0]
    return name if name.endswith("__") else name.removesuffix("_")
