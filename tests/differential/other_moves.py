"""The moves that name, group or check values, and those that have effects."""

import functools

import tvm
import tvm.script.parser.relax
from tvm import relax
from tvm.relax import op

from tests.differential.tensor_moves import is_number

UNIT = relax.TupleType([])


def is_flag(value):
    return value.dtype == "bool" and value.shape == []


def is_tuple(value):
    return isinstance(value.ty, relax.TupleType) and len(value.ty.fields) > 0


def alias(b, dice):
    value = b.pick(dice, lambda _: True)
    b.emit(dice, value.var, value)


def pack(b, dice):
    fields = [b.pick(dice, lambda value: value.is_tensor or is_tuple(value)) for _ in range(2)]
    whole = b.emit(dice, relax.Tuple([each.var for each in fields]))
    if dice.chance(0.6):
        b.emit(dice, relax.TupleGetItem(whole.var, dice.choose([0, 1])))


def unpack(b, dice):
    whole = b.pick(dice, is_tuple)
    order = dice.choose([[0], [1], [0, 1], [1, 0]])
    fields = [b.emit(dice, relax.TupleGetItem(whole.var, index)).var for index in order]
    if len(fields) > 1:
        b.emit(dice, relax.Tuple(fields))


def cast(b, dice):
    """One that checks nothing, forgets the sizes, names them anew, or may fail."""
    x = b.pick(dice, lambda value: value.is_tensor and value.ty.ndim > 0)
    kind = dice.choose(["same", "symbols", "forget", "symbols", "forget"])
    if kind == "forget":
        x = b.cast(dice, x, relax.TensorType(ndim=x.ty.ndim, dtype=x.dtype))
    if x.shape is None and dice.chance(0.5):
        other = b.pick(dice, lambda value: value.shape and len(value.shape) == x.ty.ndim)
        shape = other.shape
    elif kind == "same" and x.shape:
        shape = x.shape
    else:
        shape = [b.symbol() for _ in range(x.ty.ndim)]
        shape[0] = shape[-1] if dice.chance(0.05) else shape[0]
    x = b.cast(dice, x, relax.TensorType(shape, x.dtype))
    if dice.chance(0.5) and x.dtype != "bool":
        b.emit(dice, op.add(x.var, x.var))


def shape(b, dice):
    """A shape as a value, which types may then name."""
    x = b.pick(dice, lambda value: value.shape)
    sizes = x.shape[::-1]
    if dice.chance(0.5):
        named = b.emit(dice, relax.ShapeExpr(sizes))
        x = b.emit(dice, op.reshape(x.var, named.var))
        b.cast(dice, x, relax.TensorType(sizes, x.dtype))
    else:
        sizes = [b.symbol() for _ in sizes]
        b.cast(dice, b.emit(dice, op.shape_of(x.var)), relax.ShapeType(sizes))
        b.emit(dice, op.ones(sizes, x.dtype))


def view(b, dice):
    x = b.pick(dice, lambda value: value.is_static and value.shape)
    b.emit(dice, op.memory.view(x.var, x.shape[:: dice.choose([1, -1])], x.dtype, 0))


@functools.cache
def _kernel(name, rank, dtype):
    """`bump` adds one in place, and `twice` fills its second argument. Both take any sizes."""
    loops, sizes = "ijkpqr"[:rank], [f"n{axis}" for axis in range(rank)]
    buffer, at = f"T.Buffer([{', '.join(sizes)}], '{dtype}')", ", ".join(loops.upper()) or "()"
    params, store = {
        "bump": (f"A: {buffer}", f"A[{at}] = A[{at}] + T.{dtype}(1)"),
        "twice": (f"A: {buffer}, B: {buffer}", f"B[{at}] = A[{at}] + A[{at}]"),
    }[name]
    nest = [f"def {name}({params}):", "with T.sblock('root'):"]
    nest += [f"for {loop} in range({size}):" for loop, size in zip(loops, sizes, strict=True)]
    nest += ["with T.sblock('element'):"]
    body = [
        f"{v.upper()} = T.axis.spatial({size}, {v})" for v, size in zip(loops, sizes, strict=True)
    ]
    lines = [f"{size} = TypeVar('{size}')" for size in sizes]
    lines += ["@T.prim_func(private=True, s_tir=True)"]
    lines += [" " * depth + line for depth, line in enumerate(nest)]
    lines += [" " * len(nest) + line for line in (*body, store)]
    return tvm.script.from_source("\n".join(lines))


def _kernel_for(b, name, x):
    rank = len(x.shape)
    return b.define(f"{name}_{rank}_{x.dtype}", _kernel(name, rank, x.dtype))


def kernel(b, dice):
    x = b.pick(dice, is_number)
    b.emit(dice, relax.call_tir(_kernel_for(b, "twice", x), [x.var], x.ty))


def write(b, dice, may_leave_block=True):
    is_bare = dice.chance(0.2) and may_leave_block
    b.set_dataflow(b.in_dataflow and not is_bare)
    x = b.pick(dice, is_number)
    bump = _kernel_for(b, "bump", x)
    if is_bare:
        b.effect(dice, relax.Call(bump, [x.var]))
    else:
        b.emit(dice, relax.call_tir_inplace(bump, [x.var], [0], x.ty), same=x)


def packed(b, dice):
    """`keep` holds on to a tensor, `poke` bumps all that are held, and `draw` counts its calls."""
    name = dice.choose(["draw", "keep", "poke"])
    if name != "draw":
        b.set_dataflow(False)
    x = b.pick(dice, is_number)
    function = relax.ExternFunc(f"differential.{name}")
    if name == "draw":
        b.emit(dice, relax.call_pure_packed(function, x.var, ty_args=x.ty))
    else:
        b.effect(dice, relax.Call(function, [x.var] * (name == "keep"), ty_args=[UNIT]))


def show(b, dice):
    b.set_dataflow(False)
    if dice.chance(0.4):
        b.effect(dice, op.assert_op(b.pick(dice, is_flag).var))
    else:
        b.effect(dice, op.print(b.pick(dice).var))


def kill(b, dice):
    b.set_dataflow(False)
    x = b.pick(dice, lambda value: value.is_tensor and value.root.is_computed and b.is_own(value))
    b.effect(dice, op.memory.kill_tensor(x.var))
    b.forget(x)
