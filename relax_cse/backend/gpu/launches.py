"""Keeps the launches of a GPU kernel within what a device allows, whatever the sizes.

CUDA has no grid of 0, which TVM raises to 1, and its second and third axes end at 65,535.
"""

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from relax_cse.ir.ffi import collect, handle, substitute

_LONGEST = 65535
_SHORT_AXES = ("blockIdx.y", "blockIdx.z")


def with_safe_launches(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    return with_each_launch(kernel, _launch)


def with_each_launch(kernel: tirx.PrimFunc, change: Callable[[Any], Any]) -> tirx.PrimFunc:
    """A launch is an outermost loop over blocks or threads."""
    bindings = _bindings(kernel.body)
    inner = {handle(each) for node in bindings for each in _bindings(node.body)}
    roots = {*map(handle, bindings)} - inner
    return kernel.with_body(_mapped(kernel.body, lambda x: change(x) if handle(x) in roots else x))


def _bindings(root: Any) -> list[Any]:
    return [*filter(_axis, collect(root, tirx.For, tirx.AttrStmt))]


def _mapped(root: Any, function: Callable[[Any], Any]) -> Any:
    return tvm_ffi.structural_map(root, ((tirx.For, tirx.AttrStmt), function))


def _axis(node: Any) -> tuple[str, Any, Any] | None:
    """The tag, the variable and the extent, if `node` binds an axis of threads or of blocks."""
    if isinstance(node, tirx.For) and node.kind == tirx.ForKind.THREAD_BINDING:
        return str(node.thread_binding.thread_tag), node.loop_var, node.extent
    if isinstance(node, tirx.AttrStmt) and node.attr_key == "thread_extent":
        return str(node.node.thread_tag), node.node.var, node.value
    return None


def _launch(root: Any) -> Any:
    """The host skips an empty launch, and makes several of one that is too long."""
    axes = filter(None, map(_axis, _bindings(root)))
    grid = {tag: extent for tag, _, extent in axes if tag.startswith("blockIdx")}
    for tag, extent in grid.items():
        if tag in _SHORT_AXES and getattr(extent, "value", _LONGEST + 1) not in range(_LONGEST + 1):
            root = _in_parts(root, tag, extent)
        elif not isinstance(extent, tirx.IntImm):
            root = _repeated(tvm.ir.Var("once", extent.ty), tirx.min(extent, 1), root)
    return root


def _in_parts(root: Any, tag: str, extent: Any) -> Any:
    part = tvm.ir.Var("part", extent.ty)
    start = part * _LONGEST

    def shortened(node: Any) -> Any:
        if (axis := _axis(node)) is None or axis[0] != tag:
            return node
        body = substitute(node.body, {handle(axis[1]): axis[1] + start.astype(axis[1].ty.dtype)})
        length = tirx.min(extent - start, _LONGEST)
        if isinstance(node, tirx.AttrStmt):
            return tirx.AttrStmt(node.node, node.attr_key, length, body)
        rest = node.thread_binding, node.annotations
        return tirx.For(node.loop_var, node.min, length, node.kind, body, *rest)

    return _repeated(part, tirx.ceildiv(extent, _LONGEST), _mapped(root, shortened))


def _repeated(var: Any, count: Any, body: Any) -> Any:
    """Also in place of an `if`, within which TVM would refuse to put a barrier."""
    return tirx.For(var, tirx.IntImm(var.ty.dtype, 0), count, tirx.ForKind.SERIAL, body)
