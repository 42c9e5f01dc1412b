"""Rules that are true of values, and give no thought to scope, writes, views or outputs."""

import weakref

import numpy as np
import tvm_ffi
from tvm import relax
from tvm.relax import op

import relax_cse


def _is_variable(*exprs):
    """Lowering simplifies with an inline scalar, so of one the usual laws are not true."""
    return all(isinstance(each, relax.Var) for each in exprs)


@relax_cse.rule("relax.abs")
def abs_of_negative(call, graph):
    inner = graph.producer(call.args[0], "relax.negative")
    return None if inner is None else op.abs(inner.args[0])


@relax_cse.rule("relax.subtract")
def undo_addition(call, graph):
    inner = graph.producer(call.args[0], "relax.add")
    if inner is None or "float" in str(call.ty.dtype) or not inner.args[1].same_as(call.args[1]):
        return None
    return op.broadcast_to(inner.args[0], call.ty.shape)


@relax_cse.rule("relax.subtract")
def add_the_negative(call, _):
    is_signed = not str(call.ty.dtype.dtype).startswith("uint")
    return (
        op.add(call.args[0], op.negative(call.args[1]))
        if is_signed and _is_variable(*call.args)
        else None
    )


@relax_cse.rule("relax.negative", "relax.logical_not", "relax.bitwise_not")
def twice(call, graph):
    inner = graph.producer(call.args[0], call.op.name)
    return None if inner is None else inner.args[0]


@relax_cse.rule("relax.astype", "relax.tile", "relax.broadcast_to")
def copy_as_view(call, _):
    x = call.args[0]
    return op.reshape(x, x.ty.shape) if tvm_ffi.structural_equal(x.ty, call.ty) else None


@relax_cse.rule("relax.flatten", "relax.expand_dims")
def view_as_copy(call, _):
    x = call.args[0]
    return op.reshape(op.maximum(x, x), call.ty.shape) if str(x.ty.dtype.dtype) != "bool" else None


@relax_cse.rule("relax.permute_dims")
def permute_first(call, graph):
    """It computes the inner call again, from operands that may have changed or left scope."""
    inner = graph.producer(call.args[0], "relax.abs", "relax.sqrt", "relax.nn.relu")
    if inner is None or not _is_variable(*inner.args):
        return None
    return relax.Call(inner.op, [relax.Call(call.op, inner.args, call.attrs)])


@relax_cse.rule("relax.zeros", "relax.ones")
def as_constant(call, graph):
    shape = graph.shape(call)
    if any(type(size) is not int for size in shape):
        return None
    return relax.const(
        np.full(shape, call.op.name == "relax.ones", graph.dtype(call)), graph.dtype(call)
    )


_SEEN = weakref.WeakKeyDictionary()
_REMEMBERED = "relax.add", "relax.multiply", "relax.maximum", "relax.sqrt", "relax.abs", "relax.sum"


@relax_cse.rule(*_REMEMBERED)
def home_made_cse(call, graph):
    """It remembers each variable that it has met, in any branch, block or closure."""
    seen = _SEEN.setdefault(graph, [])
    seen += [(arg, made) for arg in call.args if (made := graph.producer(arg)) is not None]
    return next((var for var, made in seen if tvm_ffi.structural_equal(made, call)), None)


RULES = [each for each in [*globals().values()] if isinstance(each, type(twice))]
