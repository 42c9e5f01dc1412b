"""Evaluates many constant expressions in one build."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import relax

from relax_cse.analysis import constants, types
from relax_cse.analysis.constant_expressions import read_by
from relax_cse.analysis.hazards import Hazard
from relax_cse.ir import ffi
from relax_cse.ir.graph import FIELD, LITERAL, TUPLE, Node
from relax_cse.ir.program import Program
from relax_cse.support.tvm_lock import building

Evaluator = Callable[[tvm.IRModule], Sequence[Any]]


def evaluate_with_tvm(mod: tvm.IRModule) -> Sequence[Any]:
    """Build `mod` as `tvm.compile` does by default, and run it."""
    try:
        # Not under the caller's instruments or options.
        with building(), tvm.transform.PassContext():
            machine = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu(), "naive")
        return ffi.items(machine["main"]())
    except Exception as error:  # TVM raises errors of many classes for what it cannot build
        raise NotImplementedError(str(error)) from error


class Job(NamedTuple):
    """A constant expression. Its operands are literals or earlier jobs, unless only types count."""

    node: Node
    hazards: Sequence[Hazard]  # of operands whose values are not known yet


def evaluate(
    jobs: Sequence[Job], wanted: Sequence[Node], program: Program, evaluator: Evaluator
) -> list[Any]:
    """The tensors that the `wanted` nodes hold. Raises NotImplementedError as `evaluator` does."""
    results = evaluator(_Batch(program).module(jobs, wanted))
    if len(results) != len(wanted):
        raise ValueError(f"the evaluator gave {len(results)} results for {len(wanted)} values")
    return [_checked(result, node) for result, node in zip(results, wanted, strict=True)]


def first_failure(jobs: Sequence[Job], program: Program, evaluator: Evaluator) -> Node:
    """The first of `jobs` that cannot be evaluated, given that there is one."""
    good, bad = 0, len(jobs)
    while bad - good > 1:
        middle = (good + bad) // 2
        tensors = [job.node for job in jobs[:middle] if type(job.node.ty) is relax.TensorType]
        try:
            evaluate(jobs[:middle], tensors[-1:], program, evaluator)
            good = middle
        except NotImplementedError:
            bad = middle
    return jobs[good].node


def _checked(result: Any, node: Node) -> Any:
    is_array = isinstance(result, np.ndarray | np.generic)
    tensor = tvm.runtime.tensor(np.asarray(result)) if is_array else result
    wanted = types.static_extents(node.ty), types.dtype_of(node.ty)
    if not isinstance(tensor, tvm.runtime.Tensor) or not constants.is_readable(tensor):
        raise TypeError(f"the evaluator must give arrays or CPU tensors, not {type(result)}")
    if (given := ([*tensor.shape], str(tensor.dtype))) != wanted:
        raise ValueError(f"the evaluator gave {given} for `{node.var.name}`, which is {wanted}")
    return tensor


class _Batch:
    """A module whose `main` runs the jobs, with each operand inline or bound as it was."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._builder = relax.BlockBuilder()
        self._names: dict[Node, Any] = {}
        self._kernels: dict[str, Any] = {}

    def module(self, jobs: Sequence[Job], wanted: Sequence[Node]) -> tvm.IRModule:
        builder = self._builder
        # Outside a dataflow block, lowering makes no views, so each result has its own storage.
        with building(), builder.function("main", []):
            for job in jobs:
                self._names[job.node] = builder.emit(self._value(job))
            builder.emit_func_output(relax.Tuple([*map(self._name, wanted)]))
        return builder.get()

    def _value(self, job: Job) -> Any:
        node, old = job.node, job.node.expr
        if node.kind is FIELD:
            return relax.TupleGetItem(self._name(node.operands[0]), old.index)
        hazards = {hazard.operand: hazard for hazard in job.hazards}
        args = [self._argument(operand, hazards) for operand in read_by(node)]
        if len(args) < len(node.operands):
            ty = node.operands[0].ty
            args.insert(0, relax.op.zeros(types.static_extents(ty), types.dtype_of(ty)))
        return relax.Call(old.op, args, old.attrs, old.ty_args)

    def _argument(self, operand: Node, hazards: dict[Node, Hazard]) -> Any:
        if operand.definition.kind is TUPLE:
            return relax.Tuple(
                [self._argument(each, hazards) for each in operand.definition.operands]
            )
        value, hazard = self._name(operand), hazards.get(operand)
        # One bad value must not fault the whole batch. What comes of it is thrown away.
        return hazard.defused(value) if hazard else value

    def _name(self, operand: Node) -> Any:
        definition = operand.definition
        if type(operand.ty) is relax.ShapeType:
            return relax.ShapeExpr(types.static_extents(operand.ty))
        if definition.kind is not LITERAL:
            return self._names[definition]
        if type(definition.expr) is tvm.ir.GlobalVar:
            name, _, kernel = self._program.resolve(definition)
            if name not in self._kernels:
                private = kernel.without_attr("global_symbol")
                self._kernels[name or ""] = self._builder.add_func(private, name)
            return self._kernels[name or ""]
        if operand.var is None or not definition.is_tensor_constant:
            return definition.expr
        if definition not in self._names:
            self._names[definition] = self._builder.emit(definition.expr)
        return self._names[definition]
