"""The facts about TVM's own ops and packed functions."""

from dataclasses import replace
from typing import Any

from relax_cse.ops.reasons import Reason
from relax_cse.ops.schema import Axes, Convention, Facts, Work

# These ops only wrap a call of something else, which is what has facts.
CONVENTIONS = {
    "relax.call_tir": Convention(in_tuple=True, fills_result=True),
    "relax.call_tir_with_grad": Convention(in_tuple=True, fills_result=True),
    "relax.call_tir_inplace": Convention(in_tuple=True, fills_result=True, in_place=True),
    "relax.dist.call_tir_local_view": Convention(in_tuple=True, fills_result=True),
    "relax.call_dps_packed": Convention(in_tuple=True, fills_result=True),
    "relax.call_pure_packed": Convention(),
    "relax.call_inplace_packed": Convention(in_place=True),
    "relax.call_py_func": Convention(in_tuple=True),
    "relax.invoke_pure_closure": Convention(in_tuple=True, runs_closure=True),
    "relax.invoke_closure": Convention(in_tuple=True, pure=False, runs_closure=True),
    "relax.call_builtin_with_ctx": Convention(in_tuple=True, pure=False),
    "relax.vm.call_tir_dyn": Convention(in_tuple=True, pure=False),
}

BUILT_IN: dict[str, Facts] = {}


def _add(prefix: str, names: str, facts: Facts) -> None:
    BUILT_IN.update(dict.fromkeys((prefix + name for name in names.split()), facts))


def _mirror(left: str, right: str, facts: Facts) -> None:
    BUILT_IN[f"relax.{left}"] = replace(facts, mirror=f"relax.{right}")
    BUILT_IN[f"relax.{right}"] = replace(facts, mirror=f"relax.{left}")


def _mark(prefix: str, names: str, **fields: Any) -> None:
    for name in names.split():
        BUILT_IN[prefix + name] = replace(BUILT_IN[prefix + name], **fields)


_PLAIN = Facts()
_COPY = Facts(may_only_copy=True)
_VIEW = Facts(aliases=(0,))

# Ops that only compute, or pass on their operand.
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
    Facts(reads_elements=False, reads_first=False),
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

# What lowering makes of them.
_RESHAPES = "expand_dims flatten reshape squeeze nn.batch_flatten"
_mark("relax.", _RESHAPES, work=Work.RESHAPE)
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
_mark(
    "relax.",
    """acos acosh asin asinh atan atan2 atanh cos cosh erf exp log log_add_exp power sigmoid sin
    sinh tan tanh nn.gelu nn.gelu_tanh nn.selu nn.silu nn.softplus""",
    is_costly=True,
)
_mark("relax.", "matmul nn.conv1d nn.conv2d nn.conv3d", is_contraction=True)
_mark(
    "relax.",
    """collapse_sum_like collapse_sum_to einsum matmul mean prod std sum variance
    nn.adaptive_avg_pool1d nn.adaptive_avg_pool2d nn.adaptive_avg_pool3d nn.attention
    nn.attention_bias nn.avg_pool1d nn.avg_pool2d nn.avg_pool3d nn.conv1d nn.conv1d_transpose
    nn.conv2d nn.conv2d_transpose nn.conv3d nn.conv3d_transpose nn.cross_entropy_with_logits
    nn.group_norm nn.instance_norm nn.layer_norm nn.log_softmax nn.nll_loss nn.rms_norm
    nn.softmax""",
    sums=True,
)
_mark("relax.", "argsort median sort topk", sorts=True)
_mark("relax.", "flatten reshape nn.batch_flatten", fuses_only_if_static=True)
_mark("relax.", "add divide multiply subtract", simplifies_only_zero=True)

# What they read, and how they can fail.
_mark("relax.", "full_like", reads_first=False)
_mark("relax.", "broadcast_to full ones reshape shape_to_tensor zeros", takes_shape=True)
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

# Their axes. Those of `strided_slice` are an operand.
_mark(
    "relax.",
    """argmax argmin argsort concat cumprod cumsum dequantize flip gather_elements quantize repeat
    scatter_elements slice_scatter sort split take topk nn.log_softmax nn.prelu nn.softmax""",
    axes=Axes(),
)
_mark("relax.", "max mean min prod std sum variance", axes=Axes(is_set=True, default_step=1))
_mark("relax.", "median squeeze", axes=Axes(is_set=True))
_mark("relax.", "expand_dims", axes=Axes(is_set=True, of_result=True))
_mark("relax.", "one_hot stack", axes=Axes(of_result=True))
_mark("relax.", "permute_dims", axes=Axes("axes", default_step=-1))
_mark("relax.", "reverse_sequence", axes=Axes("seq_axis"))
_mark("relax.nn.", "group_norm instance_norm layer_norm rms_norm", axes=Axes("axes"))

# Their algebra.
_mark("relax.", "add bitwise_or bitwise_xor logical_or logical_xor", neutral=0)
_mark("relax.", "left_shift right_shift subtract", neutral=0)
_mark("relax.", "logical_and multiply", neutral=1)
_mark("relax.", "divide floor_divide power", neutral=1)
_mark("relax.", "bitwise_not logical_not negative", is_involution=True)
_mark("relax.", "abs nn.relu", is_idempotent=True)
_mark("relax.", "ceil floor round trunc", is_idempotent=True, keeps_integers=True)
_mark("relax.", "bitwise_and maximum minimum", keeps_equals=True)
_mark("relax.", f"{_RESHAPES} broadcast_to repeat tile", spreads=0)
_mark("relax.", "dequantize ewise_fma outer quantize nn.prelu", broadcasts=False)
_mark("relax.nn.", "layer_norm log_softmax rms_norm softmax", mixes_rows=True)
_mark("relax.", "permute_dims", spreads=0)
_mark("relax.", "equal not_equal subtract", cancels=True)
_mark("relax.", "abs add ewise_fma multiply negative outer square subtract", may_overflow=True)
_mark("relax.", "full full_like", spreads=1)
_mark("relax.", "zeros zeros_like", fill=0)
_mark("relax.", "ones ones_like", fill=1)

# Ops that do more than compute.
_add("relax.", "make_closure", Facts(aliases=(0, 1)))
_add("relax.", "print assert_op", Facts(Reason.IMPURE))
_add("relax.", "nn.dropout", Facts(Reason.RANDOM, may_only_copy=True))
_add("relax.grad.", "start_checkpoint end_checkpoint", Facts(Reason.CHECKPOINT, aliases=(0,)))
_add(
    "relax.ccl.",
    "allgather allreduce broadcast_from_worker0 scatter_from_worker0",
    Facts(Reason.COLLECTIVE),
)
_add(
    "relax.dist.",
    "redistribute redistribute_replica_to_shard",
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

_add(
    "vm.builtin.",
    "multinomial_from_uniform sample_top_p_from_logits sample_top_p_from_prob",
    _PLAIN,
)
_add(
    "vm.builtin.apply_",
    "presence_and_frequency_penalty repetition_penalty softmax_with_temperature",
    Facts(writes=(0,)),
)

# Caches and recurrent state. Each function takes the object first, and any results last.
_KV, _RNN = "vm.builtin.attention_kv_cache_", "vm.builtin.rnn_state_"
_READS_STATE = Facts(Reason.STATEFUL)
_UPDATES_STATE = Facts(Reason.STATEFUL, writes_inside=(0,))
_add(
    "vm.builtin.",
    "attention_kv_cache_create paged_attention_kv_cache_create rnn_state_create",
    Facts(Reason.ALLOCATES),
)
_add(_KV, "view get_query_positions", Facts(Reason.STATEFUL, aliases=(0,)))
_add(_KV, "append append_mla_kv", Facts(writes_inside=(0,), aliases=(0,)))
# After these, rows of a plain cache that an earlier view shows are written again.
_add(_KV, "update window_override window_override_with_sinks", Facts(writes=(0,), aliases=(0,)))
_add(_KV, "array_clear array_popn", Facts(writes=(0,)))
_add(
    "vm.builtin.",
    """kv_state_add_sequence kv_state_begin_forward kv_state_clear kv_state_end_forward
    kv_state_fork_sequence kv_state_popn kv_state_remove_sequence kv_cache_disagg_mark_send
    kv_cache_disagg_prepare_recv""",
    _UPDATES_STATE,
)
_add(
    _KV,
    """commit_accepted_token_tree_nodes enable_sliding_window_for_seq finish_import
    import_page_group prepare_import""",
    _UPDATES_STATE,
)
_add(
    _KV,
    """empty get_checkpoint_metadata get_layout_hash get_num_available_pages get_sequence_length
    get_total_sequence_length""",
    _READS_STATE,
)
_add(
    _KV, "attention_with_fused_qkv attention_with_shared_kv", replace(_UPDATES_STATE, writes=(-1,))
)
_add(_KV, "cross_attention self_attention", replace(_UPDATES_STATE, writes=(-2, -1)))
_add(_KV, "debug_get_kv", replace(_READS_STATE, writes=(-2, -1)))
_add(_KV, "debug_get_kv_mla export_page_group", replace(_READS_STATE, writes=(-1,)))
_add(_KV, "merge_attn_output_inplace", Facts(writes=(1, 2), aliases=(1, 2)))
_add(_RNN, "debug_get", _READS_STATE)
_add(_RNN, "get", replace(_READS_STATE, writes=(-1,)))
_add(_RNN, "set", Facts(writes_inside=(0,), aliases=(0,)))
_add("vm.builtin.tensor_cache.", "clear load remove", _READS_STATE)
_add("vm.builtin.tensor_cache.", "get", Facts(Reason.STATEFUL, has_state=True))
_add(
    "vm.builtin.param_array_from_",
    "cache cache_by_name cache_by_name_unpacked",
    Facts(Reason.STATEFUL, has_state=True),
)

# Disco, which is what the collectives are legalised to.
_DISCO = "runtime.disco."
_add(
    _DISCO,
    """allgather allreduce broadcast_from_worker0 gather_to_worker0 scatter_from_worker0""",
    Facts(Reason.COLLECTIVE, writes=(-1,)),
)
_add(
    _DISCO,
    "recv_from_prev_group recv_from_worker recv_from_worker0",
    Facts(Reason.COLLECTIVE, writes=(0,)),
)
_add(_DISCO, "send_to_next_group send_to_worker", Facts(Reason.COLLECTIVE))
_add(_DISCO, "device worker_id worker_rank world_size", _PLAIN)
_add(_DISCO, "empty", Facts(Reason.ALLOCATES))

# What `RunCodegen` leaves of a group of ops, which only fills its destination.
OFFLOADED = _PLAIN

_add(
    "tvm.contrib.random.",
    "normal randint random_fill random_fill_for_measure uniform",
    Facts(Reason.RANDOM, writes=(-1,)),
)
_add("tvm.contrib.sort.", "argsort sort", Facts(writes=(1,)))
_add("tvm.contrib.sort.", "argsort_nms", Facts(writes=(2,)))
_add("tvm.contrib.sort.", "topk", Facts(writes=(1, 2)))
