"""Makes a matmul read a transposed operand where it lies."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tvm
from tvm import relax, te, tirx

from relax_cse.ir import blocks
from relax_cse.ir.ffi import collect, handle, op_name
from relax_cse.ops.facts import lookup

_STREAMED_BYTES = 1 << 20
_STREAMED_ROWS = range(8, 33)


class _Operand(NamedTuple):
    """A tensor, read as if `permute_dims` had put its axes in this order."""

    tensor: relax.Expr
    axes: tuple[int, ...]


def absorb_transposes(mod: tvm.IRModule) -> tvm.IRModule:
    """Let each matmul read through the `permute_dims` of its operands, which then need no copy."""
    builder = relax.BlockBuilder(mod)
    # Even a constant can be written in place, and a copy of it would not follow.
    calls = collect([function for _, function in blocks.relax_functions(mod)], relax.Call)
    if not any(_may_write(call) for call in calls if not isinstance(call.ty, tvm.ir.PrimType)):
        mod = blocks.rewrite_bodies(mod, lambda body: _transpose_weights(body, builder))
    result = blocks.rewrite_bodies(mod, lambda body: _absorb_in(body, builder))
    for var, function in builder.get().functions_items():
        if var.name_hint not in result:
            result[var] = function
    return result


def _absorb_in(body: relax.SeqExpr, builder: relax.BlockBuilder) -> list[relax.BindingBlock]:
    permuted: dict[int, _Operand] = {}
    absorbed: set[int] = set()
    listed = []
    for block in body.blocks:
        bindings = []
        for binding in block.bindings:
            value = binding.value
            op = op_name(value)
            if op == "relax.permute_dims" and _is_known(value.args[0]):
                permuted[handle(binding.var)] = _permuted(value, permuted)
            elif op == "relax.matmul" and all(map(_is_known, [*value.args, value])):
                absorbed |= {*map(handle, value.args)} & permuted.keys()
                *before, binding = _rewrite_matmul(binding, permuted, builder, block)
                bindings += before
            elif _may_write(value):
                permuted.clear()  # the copy and its source may differ from here on
            bindings.append(binding)
        listed.append((type(block), bindings))
        permuted = {
            key: operand
            for key, operand in permuted.items()
            if not isinstance(operand.tensor, relax.DataflowVar)
        }
    return _without_unused(listed, body.body, absorbed)


def _rewrite_matmul(
    binding: relax.Binding,
    permuted: dict[int, _Operand],
    builder: relax.BlockBuilder,
    block: relax.BindingBlock,
) -> list[relax.Binding]:
    call = binding.value
    left, right = (_operand(arg, permuted) for arg in call.args)
    before = []
    if left.tensor.same_as(right.tensor):
        # A schedule cannot pack one operand alone if both are the same buffer.
        kind = relax.DataflowVar if isinstance(block, relax.DataflowBlock) else relax.Var
        view = builder.normalize(relax.op.reshape(right.tensor, right.tensor.ty.shape))
        right = right._replace(tensor=kind("view", view.ty))
        before.append(relax.VarBinding(right.tensor, view))
    elif all(handle(arg) not in permuted for arg in call.args):
        return [binding]
    return [*before, blocks.rebind(binding, _matmul(builder, call, left, right))]


def _transpose_weights(
    body: relax.SeqExpr, builder: relax.BlockBuilder
) -> list[relax.BindingBlock]:
    def value(binding: relax.Binding) -> relax.Expr:
        if not _is_streamed_weight(call := binding.value):
            return call
        weight = relax.const(tvm.runtime.tensor(call.args[1].value.numpy().T.copy()))
        return _matmul(builder, call, _operand(call.args[0], {}), _Operand(weight, (1, 0)))

    return list(blocks.with_values(body, map(value, blocks.bindings(body))).blocks)


def _is_streamed_weight(call: relax.Expr) -> bool:
    """Whether this is a matmul by a large constant that is faster to read if stored transposed.

    With a vector's worth of rows or so, each weight is used once and memory sets the pace. Stored
    transposed, the weights are read in the order in which they lie.
    """
    if op_name(call) != "relax.matmul" or not _is_known(call) or call.args[0].ty.ndim < 2:
        return False
    if not isinstance(call.args[1], tvm.ir.GenericConst) or call.args[1].ty.ndim != 2:
        return False
    rows, weight = call.ty.shape.values[-2], call.args[1].value
    is_large = math.prod(weight.shape) * weight.dtype.itemsize >= _STREAMED_BYTES
    return is_large and isinstance(rows, tirx.IntImm) and rows.value in _STREAMED_ROWS


def _without_unused(
    listed: list[tuple[Any, list[relax.Binding]]], result: relax.Expr, candidates: set[int]
) -> list[relax.BindingBlock]:
    used = blocks.uses(result)
    kept_blocks = []
    for kind, bindings in reversed(listed):
        kept = []
        for binding in reversed(bindings if candidates else []):
            key = handle(binding.var)
            is_permute = isinstance(binding, relax.VarBinding) and key in candidates
            if is_permute and key not in used and op_name(binding.value) == "relax.permute_dims":
                candidates.add(handle(binding.value.args[0]))
            else:
                kept.append(binding)
                used |= blocks.uses(binding.value)
        kept_blocks.append(kind(kept[::-1] if candidates else bindings))
    return kept_blocks[::-1]


def _may_write(value: relax.Expr) -> bool:
    if not isinstance(value, relax.Call):
        return isinstance(value, relax.If)
    facts = lookup(op_name(value))
    return facts is None or bool(facts.writes) or facts.has_state


def _is_known(tensor: relax.Expr) -> bool:
    ty = tensor.ty
    if not isinstance(ty, relax.TensorType) or not isinstance(ty.shape, relax.ShapeExpr):
        return False
    empty = any(isinstance(size, tirx.IntImm) and size.value == 0 for size in ty.shape.values)
    return ty.dtype is not None and not empty


def _operand(tensor: relax.Expr, permuted: dict[int, _Operand]) -> _Operand:
    return permuted.get(handle(tensor)) or _Operand(tensor, tuple(range(tensor.ty.ndim)))


def _permuted(call: relax.Call, permuted: dict[int, _Operand]) -> _Operand:
    source, axes = _operand(call.args[0], permuted)
    order = call.attrs.axes
    return _Operand(source, axes[::-1] if order is None else tuple(axes[int(i)] for i in order))


def _matmul(
    builder: relax.BlockBuilder, call: relax.Call, left: _Operand, right: _Operand
) -> relax.Expr:
    dtype = call.ty.dtype.dtype

    def read(tensor: te.Tensor, axes: Sequence[int], indices: Sequence[Any]) -> Any:
        by_axis = dict(zip(axes, indices[-len(axes) :], strict=True))
        return tensor(
            *(
                0 if isinstance(size, tirx.IntImm) and size.value == 1 else by_axis[axis]
                for axis, size in enumerate(tensor.shape)
            )
        ).astype(dtype)

    def matmul(a: te.Tensor, b: te.Tensor, shape: Sequence[Any]) -> te.Tensor:
        k = te.reduce_axis((0, a.shape[left.axes[-1]]), name="k")

        def element(*indices: Any) -> Any:
            batch = list(indices)
            column = [batch.pop()] if b.ndim > 1 else []
            row = [batch.pop()] if a.ndim > 1 else []
            product = read(a, left.axes, [*batch, *row, k]) * read(
                b, right.axes, [*batch, k, *column]
            )
            return te.sum(product, axis=k)

        return te.compute(shape, element, name="matmul")

    shape = list(call.ty.shape.values)
    return builder.normalize(
        builder.call_te(matmul, left.tensor, right.tensor, shape, primfunc_name_hint="matmul_t")
    )
