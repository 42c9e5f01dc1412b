"""Puts the kernels that `select.py` chooses in the place of their calls."""

import dataclasses
import functools
from collections.abc import Collection, Hashable
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from relax_cse.backend.build_report import failure
from relax_cse.backend.cpu.kernels.operands import Inexpressible
from relax_cse.backend.cpu.select import Kernel
from relax_cse.backend.cpu.sites import absorbing
from relax_cse.backend.cpu.sites.site import Site
from relax_cse.backend.cpu.sites.weights import Weights
from relax_cse.backend.graph.forms import is_plain
from relax_cse.backend.targets import Registers
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import Node
from relax_cse.rewrite.driver import Matcher
from relax_cse.rewrite.graph import NoMatch, RuleGraph
from relax_cse.rewrite.rewriter import Rewriter, Sweep
from relax_cse.rewrite.rule import Rule, rule, step


class Generator:
    """For one module. `refused` has the bodies of kernels that TVM has failed to compile."""

    def __init__(
        self, registers: Registers, weights: Weights, refused: Collection[Hashable] = ()
    ) -> None:
        self.weights = weights
        self.failures: dict[str, None] = {}  # a note for each, once
        self._registers, self._refused = registers, refused
        # Each kernel, and for each of its arguments a place among the plan's tensors, or a size.
        self._written: dict[Hashable, tuple[tirx.PrimFunc, list[Any]]] = {}

    def round(self, kernels: list[Kernel]) -> Rule:
        @step
        def generate_kernels(sweep: Sweep) -> None:
            for rewriter in sweep.rewriters.values():
                self._replace_heads(rewriter, kernels)

        return generate_kernels

    def _replace_heads(self, rewriter: Rewriter, kernels: list[Kernel]) -> None:
        """A head and its epilogue are replaced at the last call of that."""
        has_epilogue = {op: kernel.has_epilogue for kernel in kernels for op in kernel.ops}
        taken: set[Node] = set()
        chains: dict[Node, tuple[Node, list[Node]]] = {}  # by last call
        for head in rewriter.graph.nodes:
            if (
                head.op not in has_epilogue
                or head.pattern is not None
                or not rewriter.is_open(head)
            ):
                continue
            if not has_epilogue[head.op]:
                chains[head] = head, []
            elif all(is_plain(each.ty, None) for each in (head, *head.operands)):
                epilogue = absorbing.followers(rewriter, head, taken)
                taken.update(epilogue)
                chains[[head, *epilogue][-1]] = head, epilogue
        alone: list[Node] = []  # heads whose epilogues could not be expressed

        def generate(_: relax.Call, graph: RuleGraph) -> relax.Expr | None:
            head, epilogue = chains.pop(graph.site, (None, []))
            if head is None:
                return None
            site = Site(self._registers, self.weights, graph, head, epilogue)
            for kernel in (each for each in kernels if head.op in each.ops):
                try:
                    if kernel.suits(site):
                        return self._call(kernel, site, epilogue)
                except NoMatch:
                    continue
                except Inexpressible:
                    if epilogue:
                        alone.append(head)
                        return None
                except Exception as error:  # the call is right without its kernel
                    self.failures[failure(f"Generating a {kernel.name}", error)] = None
            return None

        if chains:
            ops = {node.op or "" for node in chains} | has_epilogue.keys()
            matcher = Matcher(rewriter, [rule(*ops)(generate)])
            for last in sorted(chains, key=lambda node: node.position):
                matcher.visit(last)
                while alone:
                    chains[alone[-1]] = alone[-1], []
                    matcher.visit(alone.pop())

    def _call(self, kernel: Kernel, site: Site, epilogue: list[Node]) -> relax.Expr:
        plan, result, fingerprint = kernel.plan(site), site.graph.site.ty, _Fingerprint()
        key = fingerprint.of([kernel.name, plan.write, plan.arguments, result, site.dtype])
        if key not in self._written:
            plan.write(code := site.new_code(), *plan.arguments)
            function, given = code.finish(kernel.name)
            self._written[key] = function, [fingerprint.places.get(handle(x), x) for x in given]
        function, places = self._written[key]
        if self._refused and body_of(function) in self._refused:
            raise NoMatch
        arguments = [fingerprint.tensors[x] if type(x) is int else x for x in places]
        ops = dict.fromkeys((node.op or "").rpartition(".")[2] for node in epilogue)
        name = "_".join([kernel.name.replace(" ", "_"), *ops])
        return relax.call_tir(site.graph.kernel(name, function), arguments, result)


def body_of(kernel: tirx.PrimFunc) -> Hashable:
    """A key that leaves out the kernel's name and other attributes."""
    key: Hashable = tvm_ffi.StructuralKey(tirx.PrimFunc(kernel.params, kernel.body))
    return key


class _Fingerprint:
    """Makes a key of a plan, in which each tensor stands as its type and its place in `tensors`."""

    def __init__(self) -> None:
        self.tensors: list[relax.Expr] = []
        self.places: dict[int, int] = {}  # by handle
        self._operands: dict[object, int] = {}  # which a plan may name many times

    def of(self, part: Any) -> Any:
        if isinstance(part, list | tuple):
            return type(part), *map(self.of, part)
        if isinstance(part, functools.partial):
            return part.func, self.of(part.args), self.of([*part.keywords.items()])
        if dataclasses.is_dataclass(part) and not isinstance(part, tvm_ffi.Object | type):
            if part in self._operands:
                return "again", self._operands[part]
            self._operands[part] = len(self._operands)
            return type(part), self.of([*vars(part).values()])
        if isinstance(part, tvm.ir.Expr) and type(part.ty) is relax.TensorType:
            if handle(part) not in self.places:
                self.places[handle(part)] = len(self.tensors)
                self.tensors.append(part)
            return "tensor", self.places[handle(part)], self.of(part.ty)
        if isinstance(part, relax.TensorType):
            return self.of([part.dtype, *part.shape.values])
        if isinstance(part, tvm_ffi.Object):
            return tvm_ffi.StructuralKey(part)
        return (type(part), repr(part)) if isinstance(part, float | int) else part
