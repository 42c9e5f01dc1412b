"""Joins `if`s on one condition."""

import functools
from typing import Any

from tvm import relax

from relax_cse.ir import ffi
from relax_cse.ir.edits import Rewrite
from relax_cse.ir.ffi import handle, type_leaves
from relax_cse.ir.graph import ALIAS, CALL, FIELD, IF, LITERAL, TUPLE, Body, Node
from relax_cse.rewrite.names import temporary
from relax_cse.rewrite.rewriter import Rewriter, Sweep
from relax_cse.rewrite.rule import step

_MAX_BETWEEN = 8  # calls between two ifs, which go into both branches


@step
def join_branches(sweep: Sweep) -> None:
    """Makes one `if` of several on one condition. Nothing changes its order"""
    for rewriter in sweep.rewriters.values():
        owners = dict.fromkeys(rewriter.graph.owners.values())
        for body in (each for node in owners for each in node.bodies) if len(owners) > 2 else ():
            if not body.scope.sealed:
                for run in _runs(rewriter, body):
                    _join(rewriter, run)


def _runs(rewriter: Rewriter, body: Body) -> list[list[Node]]:
    """Bindings in a row, of which the first and the last are `if`s on one flag."""
    runs: list[list[Node]] = [[]]
    between: list[Node] = []
    calls, symbols = 0, set[int]()
    for node in (node for block in body.blocks for node in block.bindings):
        run = runs[-1]
        if node.kind is not IF and not run:
            continue
        calls += node.kind is CALL
        if not _can_join(rewriter, node) or (node.kind is not IF and calls > _MAX_BETWEEN):
            runs.append([])
        elif node.kind is not IF:
            between.append(node)
            continue
        else:
            # In one branch, the second cast to a symbol would be a check.
            own = {
                s
                for each in rewriter.graph.inside(node)
                for s in rewriter.graph.defined_symbols.get(each, ())
            }
            if run and _flag(run[0]) is _flag(node) and symbols.isdisjoint(own):
                run += [*between, node]
                symbols |= own
            else:
                runs.append([node])
                symbols = own
        between, calls = [], 0
    return [run for run in runs if len(run) > 1]


def _flag(choice: Node) -> Node:
    return choice.operands[0].definition


def _can_join(rewriter: Rewriter, node: Node) -> bool:
    effects = rewriter.effects
    if node.pattern is not None or node.kind not in (IF, CALL, FIELD, ALIAS, TUPLE, LITERAL):
        return False
    if any(type(leaf) is not relax.TensorType for leaf in type_leaves(node.ty)):
        return False
    # A kill ends a register, and those change. In a branch, lowering makes no views.
    if node.op is not None and node.op.endswith(("kill_tensor", "kill_storage", "kill_object")):
        return False
    if effects.killed(node) or (
        node.kind is CALL and node.is_block_local and effects.calls.may_view(node)
    ):
        return False
    return node.kind is not IF or not effects.is_ever_written(_flag(node), node)


def _join(rewriter: Rewriter, run: list[Node]) -> None:
    *others, last = run
    if not rewriter.admit(last):
        return
    users = rewriter.graph.users
    needed = [node for node in others if node in users and users[node][-1].position > last.position]
    bodies = [body for node in run for body in node.bodies]
    for node in others:
        rewriter.editor.drop(node)
    # As operands, they keep alive what they name.
    build = functools.partial(_joined, run, [*needed, last])
    rewriter.editor.replace(last, Rewrite([run[0].operands[0], *others], build, bodies))


def _joined(run: list[Node], results: list[Node], _: Any, flag: relax.Expr, *rest: Any) -> Any:
    branches, (*others, last) = rest[len(run) - 1 :], results
    sides = [_side(run, results, iter(branches[side::2])) for side in (0, 1)]
    choice = ffi.typed(relax.If(flag, *sides), sides[0].ty)
    whole = relax.Var(temporary(None, last.var.name), choice.ty) if others else last.var
    bindings = [relax.VarBinding(whole, choice)]
    for index, node in enumerate(results if others else ()):
        bindings.append(
            relax.VarBinding(node.var, ffi.typed(relax.TupleGetItem(whole, index), node.ty))
        )
    return relax.SeqExpr([relax.BindingBlock(bindings)], last.var)


def _side(run: list[Node], results: list[Node], branches: Any) -> Any:
    """The run, with one branch in the place of each `if`, and with variables of its own."""
    fresh = {handle(node.var): type(node.var)(node.var.name, node.ty) for node in run}
    listed: list[tuple[Any, Any]] = []
    for node in run:
        value = node.expr
        if node.kind is IF:
            branch = next(branches)
            listed += [(type(block), each) for block in branch.blocks for each in block.bindings]
            value = branch.body
        cls = relax.DataflowBlock if node.scope.is_dataflow else relax.BindingBlock
        listed.append((cls, relax.VarBinding(node.var, value)))
    result = relax.Tuple([node.var for node in results]) if results[1:] else results[0].var
    return ffi.substitute(ffi.typed(relax.SeqExpr(ffi.blocks_of(listed), result), result.ty), fresh)
