"""The table of what ops and packed functions do. A name that is absent gets the cautious answer."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from relax_cse.analysis.reasons import Reason

T = TypeVar("T")


class Work(enum.Enum):
    """How an op goes over its data, which decides what it costs and what it fuses with."""

    RESHAPE = enum.auto()  # the same elements in the same order
    MOVE = enum.auto()  # each element of the result is one of an operand's, or is made up
    ELEMENTWISE = enum.auto()
    REDUCE = enum.auto()
    OTHER = enum.auto()


@dataclass(frozen=True)
class Facts:
    """What a call does, beyond computing a new value. Integers index its arguments."""

    barrier: Reason | None = None  # why two equal calls must both run
    writes: tuple[int, ...] = ()
    aliases: tuple[int, ...] = ()  # the result may share storage with these
    has_state: bool = False  # it may change state of its own, and return a part of it
    kills: bool = False  # the write also ends the variable's life, even that of a shape
    appends: bool = False  # the write leaves alone all that earlier views of a cache can show
    reads_elements: bool = True  # or only the shape and dtype
    may_only_copy: bool = False  # in some cases it just copies, and lowering makes that a view
    may_copy_integers: bool = False  # the same, but only for unsigned integers or booleans
    mirror: str | None = None  # gives the same result with the two operands swapped
    mirror_needs_integers: bool = False
    work: Work = Work.OTHER
    divides: bool = False  # by its second argument
    indexes: bool = False  # some argument's values pick addresses, and are not checked
    asserts: bool = False  # it makes a check that may fail


_TABLE: dict[str, Facts] = {}


def lookup(name: str) -> Facts | None:
    return _TABLE.get(name)


def pick(args: Sequence[T], positions: Iterable[int]) -> list[T]:
    """The arguments at `positions`, of those that this call has."""
    return [args[position] for position in positions if -len(args) <= position < len(args)]


def declare(
    name: str,
    *,
    deterministic: bool,
    writes: Iterable[int] = (),
    aliases: Iterable[int] = (),
    commutative: bool = False,
) -> None:
    """Describe an op or a packed function, for every later run of a pass in this process.

    A declaration replaces any earlier one, and is trusted: it also promises that the callee
    keeps no reference to an argument once it has returned.

    Args:
        name: The name of the op, or of the packed function.
        deterministic: Whether the result depends on the arguments alone, and the call changes
            no hidden state. Only such calls merge.
        writes: The arguments that it modifies, counted as the callee receives them, so with
            any destination buffers. Negative positions count from the end.
        aliases: The arguments whose storage the result may share.
        commutative: Whether swapping its two arguments keeps every bit of the result. This
            is used for ops, and for functions called by `call_pure_packed`.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"name must be that of an op or a packed function, not {name!r}")
    for label, flag in ("deterministic", deterministic), ("commutative", commutative):
        if not isinstance(flag, bool):
            raise TypeError(f"{label} must be True or False, not {flag!r}")
    _TABLE[name] = Facts(
        barrier=None if deterministic else Reason.STATEFUL,
        has_state=not deterministic,
        writes=_positions("writes", writes),
        aliases=_positions("aliases", aliases),
        mirror=name if commutative else None,
    )


def _positions(label: str, given: Iterable[int]) -> tuple[int, ...]:
    positions = tuple(given) if isinstance(given, Iterable) else None
    if positions is None or any(type(position) is not int for position in positions):
        raise TypeError(f"{label} must be a list of argument positions, not {given!r}")
    return positions


def _add(prefix: str, names: str, facts: Facts) -> None:
    _TABLE.update(dict.fromkeys((prefix + name for name in names.split()), facts))


def _mirror(left: str, right: str, facts: Facts) -> None:
    _TABLE[f"relax.{left}"] = replace(facts, mirror=f"relax.{right}")
    _TABLE[f"relax.{right}"] = replace(facts, mirror=f"relax.{left}")


def _mark(prefix: str, names: str, **fields: Any) -> None:
    for name in names.split():
        _TABLE[prefix + name] = replace(_TABLE[prefix + name], **fields)


_PLAIN = Facts()
_COPY = Facts(may_only_copy=True)
_VIEW = Facts(aliases=(0,))

# Ops. Those that only wrap a call of something else are in `calls.py`.
_add(
    "relax.",
    """acos acosh arange argmax argmin argsort asin asinh atan atan2 atanh bitwise_not
    bucketize cos cosh cumprod cumsum divide erf exp eye floor_divide floor_mod hamming_window
    isfinite isinf isnan left_shift log log_add_exp logical_not matmul mod multinomial_from_uniform
    negative nonzero null_value ones power right_shift rsqrt shape_to_tensor sigmoid sin sinh
    sort sqrt subtract tan tanh tensor_to_shape topk unique zeros
    vision.all_class_non_max_suppression vision.get_valid_counts vision.multibox_transform_loc
    vision.non_max_suppression""",
    _PLAIN,
)
_add(
    "relax.nn.",
    """attention attention_bias attention_var_len conv1d conv1d_transpose conv2d conv2d_transpose
    conv3d conv3d_transpose cross_entropy_with_logits gelu gelu_tanh group_norm instance_norm
    layer_norm log_softmax nll_loss rms_norm selu silu softmax""",
    _PLAIN,
)
_add(
    "relax.",
    """eye_like ones_like shape_of size zeros_like
    inspect.tensor_byte_offset inspect.tensor_dtype_bits inspect.tensor_dtype_code
    inspect.tensor_dtype_lanes inspect.tensor_elem_offset inspect.tensor_ndim
    inspect.tensor_shape_i inspect.tensor_stride_i""",
    Facts(reads_elements=False),
)
_add("relax.", "abs sign square nn.relu", Facts(may_copy_integers=True))
# Ops that move data, and those that some attribute or operand could make an identity.
_add(
    "relax.",
    """astype broadcast_to ceil clip collapse_sum_like collapse_sum_to concat dequantize
    dynamic_strided_slice einsum ewise_fma expand_dims flatten flip floor full full_like
    gather_elements gather_nd index_put index_tensor layout_transform max mean median meshgrid min
    one_hot outer permute_dims prod quantize repeat reshape reverse_sequence round scatter_elements
    scatter_nd slice_scatter split squeeze stack std strided_slice sum take tile tril triu trunc
    variance where
    grad.avg_pool2d_backward grad.max_pool2d_backward grad.nll_loss_backward grad.take_backward
    image.affine_grid image.grid_sample image.resize2d image.resize3d
    vision.roi_align vision.roi_pool""",
    _COPY,
)
_add(
    "relax.nn.",
    """adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool3d
    batch_flatten batch_norm leakyrelu max_pool1d max_pool2d max_pool3d pad pixel_shuffle prelu
    softplus""",
    _COPY,
)
_add(
    "relax.",
    """builtin.stop_lift_params dist.annotate_sharding grad.no_grad hint_on_device
    memory.ensure_zero_offset memory.view to_vdevice wrap_param""",
    _VIEW,
)
for _name in (
    *("add", "multiply", "equal", "not_equal"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "logical_and", "logical_or", "logical_xor"),
):
    _mirror(_name, _name, _PLAIN)
for _name in "maximum", "minimum":  # on floats, the order decides NaNs and the sign of zero
    _mirror(_name, _name, Facts(mirror_needs_integers=True))
_mirror("less", "greater", _PLAIN)
_mirror("less_equal", "greater_equal", _PLAIN)

_mark("relax.", "expand_dims flatten reshape squeeze nn.batch_flatten", work=Work.RESHAPE)
_mark(
    "relax.",
    """arange broadcast_to concat eye eye_like flip full full_like gather_elements gather_nd
    index_tensor layout_transform one_hot ones ones_like permute_dims repeat stack strided_slice
    take tile tril triu zeros zeros_like nn.pad nn.pixel_shuffle""",
    work=Work.MOVE,
)
_mark(
    "relax.",
    """abs acos acosh add asin asinh astype atan atan2 atanh bitwise_and bitwise_not bitwise_or
    bitwise_xor ceil clip cos cosh dequantize divide equal erf ewise_fma exp floor floor_divide
    floor_mod greater greater_equal isfinite isinf isnan left_shift less less_equal log log_add_exp
    logical_and logical_not logical_or logical_xor maximum minimum mod multiply negative not_equal
    outer power quantize right_shift round rsqrt sigmoid sign sin sinh sqrt square subtract tan tanh
    trunc where nn.gelu nn.gelu_tanh nn.leakyrelu nn.prelu nn.relu nn.selu nn.silu nn.softplus""",
    work=Work.ELEMENTWISE,
)
_mark(
    "relax.",
    "argmax argmin collapse_sum_like collapse_sum_to max mean min prod std sum variance",
    work=Work.REDUCE,
)
_mark("relax.", "memory.view", asserts=True)
_mark("relax.", "divide floor_divide floor_mod mod", divides=True)
_mark(
    "relax.",
    """dynamic_strided_slice gather_elements gather_nd index_put index_tensor
    multinomial_from_uniform reverse_sequence scatter_elements scatter_nd take
    grad.nll_loss_backward grad.take_backward nn.attention_var_len nn.nll_loss
    vision.all_class_non_max_suppression vision.non_max_suppression
    vision.roi_align vision.roi_pool""",
    indexes=True,
)

_add("relax.", "make_closure", Facts(aliases=(0, 1)))
_add("relax.", "print assert_op", Facts(Reason.IMPURE))
_add("relax.", "nn.dropout", Facts(Reason.RANDOM, may_only_copy=True))
_add("relax.grad.", "start_checkpoint end_checkpoint", Facts(Reason.CHECKPOINT, aliases=(0,)))
_add(
    "relax.",
    """ccl.allgather ccl.allreduce ccl.broadcast_from_worker0 ccl.scatter_from_worker0
    dist.redistribute dist.redistribute_replica_to_shard""",
    Facts(Reason.COLLECTIVE, aliases=(0,)),
)
_add(
    "relax.",
    "builtin.alloc_tensor memory.alloc_storage vm.alloc_storage",
    Facts(Reason.ALLOCATES),
)
_add("relax.", "memory.alloc_tensor vm.alloc_tensor", Facts(Reason.ALLOCATES, aliases=(0,)))
_add(
    "relax.",
    "memory.kill_storage memory.kill_tensor vm.kill_object",
    Facts(writes=(0,), kills=True),
)

# Packed functions.
_add("relax.run.", "nonzero shape_to_tensor unique", _PLAIN)
_add("relax.run.", "assert_op print", Facts(Reason.IMPURE))
_add("vm.builtin.", "null_value shape_of tensor_to_shape", _PLAIN)
_add("vm.builtin.", "copy ensure_zero_offset reshape to_device tuple_getitem", _VIEW)
_mark("vm.builtin.", "reshape", asserts=True)
_add("vm.builtin.", "tuple_reset_item", Facts(writes=(0,), kills=True))
_add(
    "vm.builtin.",
    """check_func_info check_prim_value_info check_shape_info check_string_info check_tensor_info
    check_tuple_info debug_print""",
    Facts(Reason.IMPURE),
)
_add("vm.builtin.", "alloc_shape_heap", Facts(Reason.ALLOCATES))
_add("vm.builtin.", "make_prim_value make_shape", _PLAIN)
_add("vm.builtin.", "match_prim_value match_shape", Facts(writes=(1,)))

_KV = "vm.builtin.attention_kv_cache_"
_add(_KV, "create", Facts(Reason.ALLOCATES))
_add(_KV, "view get_query_positions", Facts(Reason.STATEFUL, aliases=(0,)))
_add(_KV, "append append_mla_kv", Facts(writes=(0,), aliases=(0,), appends=True))
_add(_KV, "update window_override window_override_with_sinks", Facts(writes=(0,), aliases=(0,)))

_add(
    "tvm.contrib.random.",
    "normal randint random_fill random_fill_for_measure uniform",
    Facts(Reason.RANDOM, writes=(-1,)),
)
_add("tvm.contrib.sort.", "argsort sort", Facts(writes=(1,)))
_add("tvm.contrib.sort.", "argsort_nms", Facts(writes=(2,)))
_add("tvm.contrib.sort.", "topk", Facts(writes=(1, 2)))
