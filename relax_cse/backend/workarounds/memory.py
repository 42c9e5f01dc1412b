"""Plans storage with TVM's pass, and mends what that gets wrong."""

from typing import Any

import tvm
from tvm import relax

from relax_cse.ir import ffi
from relax_cse.ir.graph import CALL, IF, Graph, Node
from relax_cse.ir.program import Program
from relax_cse.ir.read import read
from relax_cse.ir.walk import ScopedWalk, in_scope
from relax_cse.rewrite.editor import Editor


def plan_memory(mod: tvm.IRModule) -> tvm.IRModule:
    """Share storage between tensors, in the functions where that is safe.

    `StaticPlanBlockMemory` reuses that of a tensor of which a packed function has returned a view.
    """
    planned = relax.transform.StaticPlanBlockMemory()(mod)
    for name, graph in Program(mod).graphs.items():
        if any(map(_may_return_view, graph.nodes)):
            planned[name] = mod[name]
        elif any(node.kind is IF for node in graph.nodes):
            planned[name] = _with_storage_in_scope(read(name, planned[name]))
    return planned


def _with_storage_in_scope(graph: Graph) -> relax.Function:
    """The plan may name storage that a branch has allocated, after that branch has ended."""
    editor, walk = Editor(graph), ScopedWalk(graph)
    for node in walk:
        if node.op == "relax.memory.alloc_tensor" and not in_scope(old := node.operands[0], node):
            storage = next(iter(walk.candidates(old, node)), None)
            inserted = []
            if storage is None:
                storage = Node(CALL, old.expr, node.scope, node.position, (), old.op)
                storage.var = relax.Var(old.var.name, old.ty)
                storage.binding = relax.VarBinding(storage.var, old.expr)
                inserted.append(storage)
                walk.offer(old, [storage])
            operands = (storage, *node.operands[1:])
            value = Node(CALL, node.expr, node.scope, node.position, operands, node.op)
            editor.rebind(node, value, inserted)
    return editor.written()


def _may_return_view(node: Node) -> bool:
    def has_tensor(ty: Any) -> bool:
        return any(isinstance(leaf, relax.TensorType) for leaf in ffi.type_leaves(ty))

    is_packed = node.kind is CALL and isinstance(node.expr.op, relax.ExternFunc)
    return is_packed and has_tensor(node.ty) and any(has_tensor(x.ty) for x in node.operands[1:])
