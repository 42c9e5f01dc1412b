"""Looks for an instance on which the two sides of a rule differ, and then for a smaller one."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tvm
from tvm import relax

from relax_cse.analysis import types
from relax_cse.analysis.module import analyse
from relax_cse.check.compare import Tolerance, differing
from relax_cse.check.rules import domains
from relax_cse.check.rules.elementwise import Array, Undefined, is_float
from relax_cse.check.rules.instances import IllTyped, Instance, Place, Source, instance
from relax_cse.check.rules.reference import NoReference, Reference, Values
from relax_cse.check.rules.samples import sample
from relax_cse.check.rules.skeletons import Grower, Skeleton
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import CALL, Node
from relax_cse.ir.program import functions_of
from relax_cse.ops.facts import facts_of
from relax_cse.rewrite.context import Context
from relax_cse.rewrite.graph import NoMatch, with_type
from relax_cse.rewrite.patterns.dataflow import DataflowRewrite
from relax_cse.rewrite.patterns.equation import Several
from relax_cse.rewrite.patterns.tracing import traced
from relax_cse.rewrite.recipe import Recipe
from relax_cse.rewrite.rewriter import Options, Rewriter
from relax_cse.rewrite.rule import Rule
from relax_cse.rewrite.watching import Miss, WatchedGraph
from relax_cse.rewrite.why_not import sites
from relax_cse.sizes.arithmetic import Size

T = TypeVar("T")

_TRIES = 400  # for each rule, though each pattern gets at least
_LEAST_TRIES = 60
_PATIENCE = 8  # times as many, while the rule has hardly applied
_FEW = 8  # rewrites
_MOST_BUILDS = 16  # by TVM, of ops that the reference lacks
_LONG = 4096  # elements, among which most pairs of edge values meet
_SIZES = 2, 2, 3, 3, 1, 1, 0, 4


class Counterexample(NamedTuple):
    mod: tvm.IRModule
    site: relax.Var | None  # None if the rule has made `result`, a module, of the whole
    result: Any
    inputs: dict[str, Array]
    problem: str
    hints: dict[str, Any]  # by variable, its value at an element that differs

    @property
    def size(self) -> tuple[int, int]:
        arrays = self.inputs.values()
        return sum(max(each.size, 1) for each in arrays), sum(each.ndim for each in arrays)


class RuleFailure(Exception):
    """The rule's own code has raised an error."""


class _Random(Source):
    def __init__(
        self,
        rng: np.random.Generator,
        skeleton: Skeleton,
        dtype: str,
        base: list[int],
        is_tame: bool,
    ) -> None:
        self._rng, self._skeleton, self._dtype, self._base = rng, skeleton, dtype, base
        self._is_tame = is_tame

    def choose(self, options: Sequence[T]) -> T:
        if not options:
            raise IllTyped
        return options[int(self._rng.integers(len(options)))]

    def dtype(self, place: Place) -> str:
        return (place.beside is not None and types.dtype_of(place.beside)) or self._dtype

    def shape(self, place: Place) -> list[Size]:
        like = self._base if place.shape is None else place.shape
        size, facts = self.choose(_SIZES), facts_of(place.op)
        if like == [_LONG]:
            return like
        if place.role == "shape":
            wider = [size if each == 1 else each for each in like]
            if place.op == "relax.broadcast_to":
                return self.choose([like, wider, [size, *wider]])
            joined = [math.prod(like[:-1]), *like[-1:]]
            return self.choose([like, [math.prod(like)], like[::-1], [1, *like], joined])
        if place.role == "indices":
            return self.choose([[size], [1], [2], [], [size, 1]])
        if place.op == "relax.matmul" and place.shape:
            inner = [like[-1], size] if place.position else [size, like[-2:][0]]
            return self.choose([inner, [*like[:-2], *inner], like])
        if facts.is_contraction and place.shape and len(like) > 2:
            return [size, like[1], *[1] * (len(like) - 2)]
        if place.shape and (facts.mixes_rows or place.op == "relax.nn.batch_norm"):
            return like[-1:]
        narrower = [self.choose([each, 1]) for each in like[self._rng.integers(len(like) + 1) :]]
        return self.choose([like, like, like, narrower, narrower, self._base])

    def constant(self, name: str, place: Place, shape: list[Size], dtype: str) -> Array | None:
        rng = self._rng
        if name not in self._skeleton.constants or rng.random() < 0.2:
            return None
        if place.role == "indices":
            start = self.choose([0, 0, 1])
            return np.arange(start, start + math.prod(shape)).reshape(shape)
        shape = self.choose([shape, shape, []])
        if rng.random() < 0.5:
            return np.full(shape, domains.round_number(rng, dtype)).astype(dtype)
        draw = domains.tame_values if self._is_tame else domains.edge_values
        return draw(rng, shape, dtype)


class Search:
    def __init__(self, rule: Rule, seed: int) -> None:
        self._rule = rule
        self._rng = np.random.default_rng(seed)
        self._reference = Reference()
        self._grower = Grower(self._rng)
        self._misses: list[Miss] = []
        self.rewrites = 0  # that have been compared

    def run(self) -> Counterexample | None:
        rule = self._rule
        if not rule.ops or rule.ops <= {"if", "call"}:
            return self._on_the_sample()
        given = [equation.roots for equation in rule.equations] + [*map(traced, rule.examples)]
        pools = [([Skeleton(roots)], False) for roots in given]
        if isinstance(rule.function, DataflowRewrite):
            drawn = (self._grower.of_dataflow(rule.function.pattern) for _ in range(_FEW))
            pools.append(([*filter(None, drawn)], False))
        if not pools:
            calls = filter(None, map(self._grower.call_of, sorted(rule.ops)))
            pools.append(([Skeleton((call,)) for call in calls], True))
        tries = max(_TRIES // len(pools), _LEAST_TRIES)
        return next(filter(None, (self._among(*each, tries) for each in pools if each[0])), None)

    def _among(self, pool: list[Skeleton], may_grow: bool, tries: int) -> Counterexample | None:
        """`pool` gains each skeleton that is rewritten, and those with what the rule asks for."""
        rng, start, builds = self._rng, self.rewrites, self._reference.builds
        for attempt in range(tries * _PATIENCE):
            is_enough = attempt >= tries and self.rewrites - start >= _FEW
            if is_enough or self._reference.builds - builds > _MOST_BUILDS:
                break
            is_sweep = attempt < len(domains.DTYPES)
            skeleton = pool[0 if is_sweep else int(len(pool) * rng.random() ** 0.5)]
            dtype = domains.DTYPES[attempt // (1 if is_sweep else 2) % len(domains.DTYPES)]
            dtype = dtype if is_sweep or attempt % 2 else "float32"
            before = self.rewrites
            base = [_LONG] if is_sweep else self._shape(int(rng.integers(domains.MAX_RANK + 1)))
            made, found = self._try(skeleton, dtype, base, {})
            if found:
                return self._shrunk(found, skeleton, dtype)
            if self.rewrites > before:
                pool.append(skeleton)
            elif made and (grown := [*self._grower.grown(skeleton, self._misses, made.names)]):
                chosen = grown[rng.integers(len(grown))]
                pool += [chosen] if may_grow or chosen.roots is skeleton.roots else []
        return None

    def _shape(self, rank: int) -> list[int]:
        sizes = self._rng.choice(_SIZES, rank).tolist()
        return [max(sizes, default=0)] * rank if self._rng.random() < 0.3 else sizes

    def _shrunk(self, best: Counterexample, skeleton: Skeleton, dtype: str) -> Counterexample:
        builds = self._reference.builds
        for attempt in range(_TRIES):
            if best.size <= (len(best.inputs), 0) or self._reference.builds - builds > _MOST_BUILDS:
                break
            base = self._rng.integers(1, 3 + attempt % 2, attempt // 2 % 4).tolist()
            _, found = self._try(skeleton, dtype, base, best.hints)
            best = found if found and found.size < best.size else best
        return best

    def _try(
        self, skeleton: Skeleton, dtype: str, base: list[int], hints: dict[str, Any]
    ) -> tuple[Instance | None, Counterexample | None]:
        source = _Random(self._rng, skeleton, dtype, base, self._rule.fast_math)
        try:
            made = instance(skeleton.roots, source)
        except IllTyped:
            return None, None
        for site, result in self._results(made.mod):
            if found := self._compared(made, site.var, result, hints):
                return made, found
        return made, None

    def _results(self, mod: tvm.IRModule) -> Iterator[tuple[Node, relax.Expr]]:
        """What the rule gives for each binding, with none of the engine's checks."""
        rule, analysis, self._misses = self._rule, analyse(mod, frozenset()), []
        options = Options(fast_math=rule.fast_math)
        context = Context(Rewriter(analysis.program.graphs["main"], analysis, options, rule.name))
        calls = (node for node in context.rewriter.graph.nodes if node.kind is CALL)
        if not all(context.rewriter.is_open(call) for call in calls if call.op):
            return
        graph = WatchedGraph(context)
        self._misses = graph.misses
        for site in sites(context, rule):
            try:
                result = rule(site.expr, graph)
            except NoMatch:
                continue
            except Exception as error:
                raise RuleFailure(f"{type(error).__name__}: {error}", mod) from error
            self._reference.functions = functions_of(mod) | analysis.program.new_kernels
            if result is not None:
                yield from (
                    result.values.items() if isinstance(result, Several) else [(site, result)]
                )

    def _compared(
        self, made: Instance, site: relax.Var, result: relax.Expr, hints: dict[str, Any]
    ) -> Counterexample | None:
        function, reference = made.mod["main"], self._reference
        try:
            result = with_type(result)
            problem = _type_change(site.ty, result.ty)
        except Exception as error:  # TVM raises errors of many classes
            problem = f"its result is ill-typed: {str(error).strip().splitlines()[0]}"
        is_compared = False
        for inputs in self._inputs(made, hints):
            values: Values = {}
            reference.is_lowered = not reference.is_lowered
            if not self._runs(function, inputs, values) or handle(site) not in values:
                continue
            is_compared, where = True, None
            if not problem:
                try:
                    problem, where = self._difference(
                        values[handle(site)], reference.value(result, values)
                    )
                except NoReference:
                    return None
                except Undefined:
                    problem = "its result divides by zero, or is otherwise undefined"
            if problem:
                return Counterexample(made.mod, site, result, inputs, problem, _at(inputs, where))
        self.rewrites += is_compared
        return None

    def _runs(self, function: relax.Function, inputs: dict[str, Array], values: Values) -> bool:
        """Changes the elements of `inputs` on which the function is undefined, if it can."""
        for _ in range(4):
            try:
                values.clear()
                self._reference.call(function, [*inputs.values()], values)
            except Undefined as error:
                alike = [each for each in inputs.values() if each.shape == error.where.shape]
                for array in alike:
                    array[error.where] = 1
                if not alike:
                    break
            except Exception:  # TVM's types admit more than can be run
                break
            else:
                return True
        return False

    def _inputs(self, made: Instance, hints: dict[str, Any]) -> Iterator[dict[str, Array]]:
        edge = domains.tame_values if self._rule.fast_math else domains.edge_values
        for draw in (edge, edge) * bool(hints) + (domains.tame_values, edge, edge, edge, edge):
            inputs = {}
            for param in made.mod["main"].params:
                name, dtype = str(param.name), types.dtype_of(param.ty)
                shape = types.static_extents(param.ty) or []
                if name in made.index_limits:
                    limit = max(made.index_limits[name], 1)
                    inputs[name] = np.asarray(self._rng.integers(limit, size=shape))
                elif name in hints and self._rng.random() < 0.9:
                    inputs[name] = np.full(shape, hints[name]).astype(dtype)
                else:
                    inputs[name] = draw(self._rng, shape, dtype)
            yield inputs

    def _difference(self, wanted: Any, found: Any) -> tuple[str | None, Array | None]:
        """In words, and as a mask."""
        if isinstance(wanted, tuple):
            each = (self._difference(*pair) for pair in zip(wanted, found, strict=True))
            return next((pair for pair in each if pair[0]), (None, None))
        if (wanted.shape, wanted.dtype) != (found.shape, found.dtype):
            return f"it turns {_form(wanted)} into {_form(found)}", None
        wanted, found = np.array(wanted), np.array(found)
        if self._rule.fast_math and is_float(wanted):
            finite = np.nan_to_num(wanted.astype(np.float64), posinf=0, neginf=0)
            slack = 1e-3 if wanted.itemsize > 2 else 0.25
            tolerance = Tolerance(slack, slack * max(np.abs(finite).max(initial=0), 1))
            where = differing(wanted, found, tolerance) & np.isfinite(wanted)
        else:
            where = differing(wanted, found, Tolerance())
        if not where.any():
            return None, None
        return f"an element is {wanted[where][0]} before and {found[where][0]} after", where

    def _on_the_sample(self) -> Counterexample | None:
        mod, reference = sample(), self._reference
        after = Recipe("check_rule", [self._rule]).apply(mod, Options(fast_math=True))
        for inputs in () if after.same_as(mod) else self._inputs(Instance(mod, {}, {}), {}):
            results = []
            for each in mod, after:
                reference.functions = functions_of(each)
                results.append(reference.call(each["main"], [*inputs.values()], {}))
            if problem := self._difference(*results)[0]:
                return Counterexample(mod, None, after, inputs, problem, {})
            self.rewrites = 1
        return None


def _type_change(old: tvm.ir.Type, new: tvm.ir.Type) -> str | None:
    return f"it changes a type from {old} to {new}" if types.contradicts(old, new) else None


def _form(array: Array) -> str:
    return f"{array.dtype}{[*array.shape]}"


def _at(inputs: dict[str, Array], where: Array | None) -> dict[str, Any]:
    if where is None:
        return {}
    return {name: x[where][0] for name, x in inputs.items() if x.shape == where.shape}
