"""The cheapest ways to reach TVM's objects from Python.

TVM's Python classes check and convert their arguments, which costs several times more than the
global functions behind them.
"""

import functools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from itertools import groupby, repeat
from typing import Any

import tvm
import tvm_ffi


def _brief(name: str) -> Any:
    """A global function that is over so soon that letting go of the GIL would dominate its cost."""
    function = tvm_ffi.get_global_func(name)
    function.release_gil = False
    return function


array_size = _brief("ffi.ArraySize")
array_item = _brief("ffi.ArrayGetItem")
_equal = _brief("ffi.StructuralEqual")
_walk = tvm_ffi.get_global_func("ffi.StructuralWalk")

make_call = _brief("ir.Call")  # (ty, op, args, attrs, ty_args, span)
make_binding = _brief("relax.VarBinding")  # (var, value, span)
make_sequence = _brief("relax.SeqExpr")  # (blocks, body, span)
make_if = _brief("relax.If")  # (cond, true_branch, false_branch, span)
set_type = _brief("relax.UpdateType")  # only for a node that has none yet

# An object's address. It identifies the object only while the object is alive.
handle: Callable[[Any], int] = tvm_ffi.Object.__chandle__
_OP_NAMES: dict[int, str] = {}  # by handle. An op lives as long as the process does.


def items(array: Any) -> list[Any]:
    """`list(array)`, three times as fast."""
    size = array_size(array)
    if size == 1:
        return [array_item(array, 0)]
    if size == 2:
        return [array_item(array, 0), array_item(array, 1)]
    return [*map(array_item, repeat(array), range(size))]


def type_leaves(ty: Any, whole: Container[int] = ()) -> Iterator[Any]:
    """The distinct types in `ty` that are not tuples, or whose handles are in `whole`.

    Tuple types share their parts, which TVM's own walk would visit once for each path.
    """
    pending, seen = [ty], set()
    while pending:
        part = pending.pop()
        if handle(part) not in seen:
            seen.add(handle(part))
            if type(part) is tvm.ir.TupleType and handle(part) not in whole:
                pending += items(part.fields)
            else:
                yield part


def op_name(expr: Any) -> str:
    """The name of the op that `expr` calls, or "" if it is no call of an op."""
    op: Any = getattr(expr, "op", None)
    if type(op) is not tvm.ir.Op:
        return ""
    return _OP_NAMES.get(handle(op)) or _OP_NAMES.setdefault(handle(op), str(op.name))


def call_of(op: str, attrs: Any = None, span: Any = None) -> Callable[..., Any]:
    """A function that makes a call of `op` from its type and its arguments."""
    return lambda ty, *args: make_call(ty, tvm.ir.Op.get(op), args, attrs, [], span)


def branches(choice: Any) -> list[Any]:
    return [choice.true_branch, choice.false_branch]


def bindings(body: Any) -> list[Any]:
    return [binding for block in items(body.blocks) for binding in items(block.bindings)]


def blocks_of(bindings: Iterable[tuple[Any, Any]]) -> list[Any]:
    """From bindings, each after the class of block that it belongs in."""
    runs = groupby(bindings, lambda pair: pair[0])
    return [cls([binding for _, binding in run]) for cls, run in runs]


def whole_of(field: Any) -> Any:
    return field.tuple_value


def typed(expr: Any, ty: Any) -> Any:
    """`expr`, which is given `ty` unless its constructor has worked out a type."""
    if is_missing(expr.ty) and not is_missing(ty):
        set_type(expr, ty)
    return expr


def substitute(root: Any, replacements: Mapping[int, Any]) -> Any:
    """`root` with variables replaced by handle, where they are defined too."""
    if not replacements:
        return root
    return tvm_ffi.structural_map(
        root, (tvm.ir.Var, lambda var: replacements.get(handle(var), var))
    )


def variables(expr: Any) -> set[int]:
    """The handles of the variables that `expr` mentions, in its types too."""
    return {*map(handle, collect(expr, tvm.ir.Var))}


def function_like(old: Any, params: Any, body: Any, body_ty: Any, ret_ty: Any) -> Any:
    """`body` has no type yet. Given one, the constructor would narrow the declared result type."""
    function = tvm.relax.Function(params, body, ret_ty, old.is_pure, old.attrs, old.span)
    if not is_missing(body_ty):
        set_type(body, body_ty)
    return function


def is_missing(ty: Any) -> bool:
    return type(ty) is tvm.ir.Type


def structural_equal(left: Any, right: Any) -> bool:
    return bool(_equal(left, right, False, False))


def collect(root: Any, *classes: Any) -> list[Any]:
    """Each occurrence of `classes` within `root`. TVM recurses, once for each path."""
    found: list[Any] = []
    append = tvm_ffi.convert(found.append)
    _walk(root, [(cls.__tvm_ffi_type_info__.type_index, append) for cls in classes], [], 0)
    return found


def with_fields(attrs: Any, **changes: Any) -> Any:
    """A copy of the attributes of a call, with these changed."""
    fields = {name: getattr(attrs, name) for name in field_names(attrs)}
    return tvm.ir.make_node(attrs.__tvm_ffi_type_info__.type_key, **fields | changes)


def field_names(node: Any) -> tuple[str, ...]:
    """The reflected fields of `node`, inherited ones too, without the span."""
    cls: Any = type(node)
    return _field_names(cls)


@functools.cache
def _field_names(cls: Any) -> tuple[str, ...]:
    names: list[str] = []
    info = cls.__tvm_ffi_type_info__
    while info is not None:
        names += [field.name for field in info.fields if field.name != "span"]
        info = info.parent_type_info
    return tuple(names)
