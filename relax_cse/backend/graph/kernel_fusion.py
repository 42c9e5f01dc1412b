"""Fuses kernels with TVM's passes, where no effect can tell.

Those passes take all that is in a dataflow block to be free of effects. They reorder it and drop
what is unused, though an in-place write, a random draw or a cache update may all stand there. Nor
do they look inside a branch. So each run of bindings that truly only compute is handed to them as
a function of its own, and put back afterwards.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import tvm
from tvm import relax, tirx

from relax_cse.analysis.call_graph import callees_first
from relax_cse.analysis.kernels import kernel_facts
from relax_cse.backend.build_report import failure
from relax_cse.backend.tir.calls import symbols_as_called
from relax_cse.backend.tir.stages import is_regular
from relax_cse.backend.tir.sums import is_narrow
from relax_cse.ir import ffi
from relax_cse.ir.edits import Rewrite
from relax_cse.ir.ffi import collect, handle, op_name
from relax_cse.ir.graph import CALL, Graph, Node
from relax_cse.ir.program import Program
from relax_cse.rewrite.editor import Editor


def fuse(mod: tvm.IRModule) -> tuple[tvm.IRModule, list[str]]:
    """`mod` must be legalised, with its views made and no dataflow block left.

    The kernels of a group that TVM fails on stay apart. There is a note for each such group.
    """
    apart: set[str] = set()
    notes: list[str] = []
    while True:
        runs = _Runs(Program(mod), apart)
        patterns = relax.transform.AnnotateTIROpPattern()(runs.mod)
        grouped = relax.transform.FuseOps(fuse_opt_level=2)(patterns)
        try:
            runs.mod = _merge(grouped)
            break
        except Exception:  # it asserts much about kernels
            if not (failing := [*_failing_groups(grouped)]):
                raise
        apart.update(name for names, _ in failing for name in names)
        notes += [failure(f"Fusing {', '.join(names)}", error) for names, error in failing]
    result = runs.put_back()
    for var, function in runs.mod.functions_items():
        if isinstance(function, tirx.PrimFunc):
            result[var] = function
    return without_unused_kernels(result), notes


def _failing_groups(mod: tvm.IRModule) -> Iterator[tuple[list[str], Exception]]:
    for var, function in mod.functions_items():
        if isinstance(function, relax.Function) and "Primitive" in function.attrs:
            callees = {each: mod[each] for each in collect(function.body, tvm.ir.GlobalVar)}
            try:
                _merge(tvm.IRModule({var: function, **callees}))
            except Exception as error:
                yield [str(each.name_hint) for each in callees], error


def merge_groups(mod: tvm.IRModule) -> tvm.IRModule:
    """Make one kernel of each group that was fused before the module came to us."""
    has_groups = any(
        isinstance(function, relax.Function) and "Primitive" in function.attrs
        for function in mod.functions.values()
    )
    return without_unused_kernels(_merge(mod) if has_groups else mod)


def _merge(mod: tvm.IRModule) -> tvm.IRModule:
    # The other steps of `FuseTIR` drop unused calls that are marked as pure.
    (step,) = (each for each in relax.transform.FuseTIR().passes if "Inner" in each.info.name)
    return step(mod)


class _Runs:
    def __init__(self, program: Program, apart: set[str]) -> None:
        source = self._source = program.mod
        self._program, self._apart = program, apart
        self._is_fusable = functools.cache(self._check_kernel)
        # Other functions are there in name only, so that no new kernel takes that name.
        self.mod = tvm.IRModule(
            {
                var: each if isinstance(each, tirx.PrimFunc) else relax.ExternFunc(var.name_hint)
                for var, each in source.functions_items()
            },
            global_infos=source.global_infos,
        )
        # By the name of its function: each run, and what that takes and returns.
        self._taken: dict[str, tuple[list[Node], list[Any], list[Any]]] = {}
        for graph in program.graphs.values():
            bodies = (body for node in (*graph.nodes, graph.root) for body in node.bodies)
            for block in (b for body in bodies if not body.scope.sealed for b in body.blocks):
                for only_computes, group in itertools.groupby(block.bindings, self._only_computes):
                    if only_computes and len(run := [*group]) > 1:
                        self._take_out(run, graph)

    def put_back(self) -> tvm.IRModule:
        editors = {graph: Editor(graph) for graph in self._program.graphs.values()}
        for name, (run, inputs, outputs) in self._taken.items():
            function, editor = self.mod[name], editors[self._program.graph_of(run[0])]
            inner = map(handle, [*function.params[:-1], *function.body.body.fields])
            outer = dict(zip(inner, inputs + outputs, strict=True))
            fused = [relax.BindingBlock(ffi.substitute(ffi.bindings(function.body), outer))]
            for node in run[:-1]:
                editor.drop(node)
            editor.replace(run[-1], Rewrite.to(relax.SeqExpr(fused, run[-1].var)))
        result = self._source.clone()
        for graph, editor in editors.items():
            result[graph.name] = editor.written()
        return result

    def _take_out(self, run: list[Node], graph: Graph) -> None:
        own = {handle(node.var): node.var for node in run}
        used = {handle(var): var for node in run for var in collect(node.expr, tvm.ir.Var)}
        outer = [var for key, var in used.items() if key not in own]
        inputs = [var for var in outer if not isinstance(var.ty, tvm.ir.PrimType)]
        sizes = [var for var in outer if isinstance(var.ty, tvm.ir.PrimType)]
        end = run[-1].position
        outputs = [n.var for n in run if n not in graph.users or graph.users[n][-1].position > end]
        fresh = {key: relax.DataflowVar(var.name, var.ty) for key, var in own.items()}
        for var in inputs + outputs:
            fresh[handle(var)] = relax.Var(var.name, var.ty)
        result = relax.Tuple([fresh[handle(var)] for var in outputs])
        block = ffi.substitute(relax.DataflowBlock([node.binding for node in run]), fresh)
        body = ffi.typed(relax.SeqExpr([block], result), result.ty)
        name = f"relax_cse.run{len(self._taken)}"
        params = [fresh[handle(var)] for var in inputs]
        self.mod[name] = relax.Function([*params, relax.Var("sizes", relax.ShapeType(sizes))], body)
        self._taken[name] = run, inputs, outputs

    def _only_computes(self, node: Node) -> bool:
        value = node.expr
        if node.kind is not CALL or node.pattern is not None:
            return False
        scalars = [var.ty for var in collect(value, tvm.ir.Var) if type(var.ty) is tvm.ir.PrimType]
        if any(str(ty.dtype) != "int64" for ty in scalars):
            return False  # only sizes can be passed to a fused group
        op = op_name(value)
        if op == "relax.call_tir":
            kernel, inputs = value.args[:2]
            is_fusable = self._is_fusable(kernel.name_hint, len(inputs.ty.fields))
            # `FuseTIR` needs two kernels to describe the tensor between them in the same terms.
            return is_fusable and symbols_as_called(self._source[kernel], value) is not None
        return op == "relax.reshape"

    def _check_kernel(self, name: str, inputs: int) -> bool:
        kernel = self._source[name]
        if name in self._apart or not isinstance(kernel, tirx.PrimFunc):
            return False
        if (
            "tirx.is_scheduled" in kernel.attrs
            or "target" in kernel.attrs
            or not is_regular(kernel)
        ):
            return False
        if any(map(_loses_rounding, kernel.params[inputs:])):
            return False
        # Sizes of another dtype are other terms to `FuseTIR`.
        sizes = [size for param in kernel.params for size in getattr(param.ty, "shape", ())]
        return all(str(size.ty.dtype) == "int64" for size in sizes) and all(
            position >= inputs for position in kernel_facts(kernel).writes
        )


def _loses_rounding(result: tvm.ir.Var) -> bool:
    """Within a kernel, TVM would hold it in a wider type."""
    dtype = str(getattr(result.ty, "dtype", ""))
    return is_narrow(dtype) and dtype != "float16"


def without_unused_kernels(mod: tvm.IRModule) -> tvm.IRModule:
    program = Program(mod)
    roots = [
        name
        for name, function in program.functions.items()
        if not isinstance(function, tirx.PrimFunc) or "global_symbol" in function.attrs
    ]
    return program.with_functions({}, program.functions.keys() - callees_first(program, roots))
