"""Proves an equation, by giving the solver its rewrite of each of a complete set of instances.

The set has every dtype for an elementwise pattern. For one that moves elements it has every rank up
to four and every choice of axes, with symbols for sizes.
"""

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import tvm
import z3
from tvm import relax

from relax_cse.analysis import types
from relax_cse.analysis.module import analyse
from relax_cse.check.rules import domains
from relax_cse.check.rules.index_maps import IndexMaps, Tensor
from relax_cse.check.rules.instances import IllTyped, Place, Source, instance
from relax_cse.check.rules.theories import NotProvable, Theory
from relax_cse.ir import ffi
from relax_cse.ops.facts import Work, facts_of
from relax_cse.rewrite.context import Context
from relax_cse.rewrite.graph import NoMatch, RuleGraph, with_type
from relax_cse.rewrite.patterns.equation import Equation, Several
from relax_cse.rewrite.patterns.terms import Apply, subterms
from relax_cse.rewrite.rewriter import Options, Rewriter
from relax_cse.rewrite.rule import Rule
from relax_cse.rewrite.why_not import sites
from relax_cse.sizes.arithmetic import Size

T = TypeVar("T")

_MOST_INSTANCES = 3000  # of one equation
_MOST_SECONDS = 60.0  # for one rule
_ONE_GOAL = 10_000  # milliseconds
_IS_FLOATS = z3.Probe("is-qffp")


class _Every(Source):
    """Makes every sequence of choices in turn, as an odometer counts."""

    def __init__(self, ops: set[str]) -> None:
        works = {facts_of(op).work for op in ops}
        self._moves, self._computes = works != {Work.ELEMENTWISE}, Work.ELEMENTWISE in works
        self.has_ones = False  # whether a size may be 1, as well as a symbol
        self._path: list[list[int]] = []  # for each choice, the one that is taken, and how many
        self._depth = self._symbols = 0

    def __iter__(self) -> Iterator[None]:
        for _ in range(_MOST_INSTANCES):
            self._depth = self._symbols = 0
            yield
            while self._path and self._path[-1][0] + 1 == self._path[-1][1]:
                self._path.pop()
            if not self._path:
                return
            self._path[-1][0] += 1
        raise NotProvable(f"it has more than {_MOST_INSTANCES} instances")

    def choose(self, options: Sequence[T]) -> T:
        if isinstance(options, domains.Unbounded):
            raise NotProvable("one of its attributes has endlessly many values")
        if not options:
            raise IllTyped
        if self._depth == len(self._path):
            self._path.append([0, len(options)])
        self._depth += 1
        return options[self._path[self._depth - 1][0]]

    def dtype(self, place: Place) -> str:
        if place.beside is not None:
            return types.dtype_of(place.beside)
        return self.choose(domains.DTYPES) if self._computes else "float32"

    def shape(self, place: Place) -> list[Size]:
        if not self._moves:
            return []
        if place.shape is not None and self.choose([True, False]):
            return place.shape
        return [self._size() for _ in range(self.choose(range(domains.MAX_RANK + 1)))]

    def _size(self) -> Size:
        if self.has_ones and self.choose([False, True]):
            return 1
        self._symbols += 1
        return tvm.ir.Var(f"size{self._symbols}", tvm.ir.PrimType("int64"))


class _Opaque(RuleGraph):
    """For a rule's own code, whose answer must not depend on what a tensor holds."""

    has_seen_sizes = False

    def constant(self, expr: relax.Expr) -> NoReturn:
        raise NotProvable("it depends on the values of constants")

    uniform = tensor = constant

    def shape(self, expr: relax.Expr) -> list[Size]:
        self.has_seen_sizes = True
        return super().shape(expr)


class Prover:
    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._deadline = time.monotonic() + _MOST_SECONDS
        self._has_seen_sizes = False
        self._proved: dict[int, z3.BoolRef] = {}  # goals by identity, which equal ones share

    def prove(self) -> None:
        """Raises `NotProvable` unless the solver has shown every goal."""
        if not self._rule.equations:
            raise NotProvable("it is a function, and no equation")
        for equation in self._rule.equations:
            ops = {x.op for root in equation.roots for x in subterms(root) if isinstance(x, Apply)}
            source, self._has_seen_sizes = _Every(ops), False
            goals = self._prove_all(equation, source)
            if self._has_seen_sizes and any(
                facts_of(op).work is not Work.ELEMENTWISE for op in ops
            ):
                source.has_ones = True
                goals += self._prove_all(equation, source)
            if not goals:
                raise NotProvable("it rewrites no instance whose sizes are symbols")

    def _prove_all(self, equation: Equation, source: _Every) -> int:
        goals = 0
        for _ in source:
            if time.monotonic() > self._deadline:
                raise NotProvable("the solver ran out of time")
            try:
                mod = instance(equation.roots, source).mod
            except IllTyped:
                continue
            for left, right in self._rewrites(equation, mod):
                self._prove_equal(mod["main"], left, right)
                goals += 1
        return goals

    def _rewrites(self, equation: Equation, mod: tvm.IRModule) -> Iterator[tuple[Any, Any]]:
        analysis = analyse(mod, frozenset())
        options = Options(fast_math=self._rule.fast_math)
        context = Context(Rewriter(analysis.program.graphs["main"], analysis, options, ""))
        if not all(context.rewriter.is_open(x) for x in context.rewriter.graph.nodes if x.op):
            return
        graph, opaque = RuleGraph(context), _Opaque(context)
        for site in sites(context, self._rule):
            is_own = (site.op or "field") in equation.ops
            for match in equation.matches(site.expr, graph) if is_own else ():
                try:
                    result = equation.result(*match, site.expr, opaque)
                except NoMatch:
                    continue
                except NotProvable:
                    raise
                except Exception:  # such as a test of a symbol as if it were a number
                    raise NotProvable("its code does not run on symbolic sizes") from None
                finally:
                    self._has_seen_sizes |= opaque.has_seen_sizes
                pairs = result.values if isinstance(result, Several) else {site: result}
                yield from ((node.var, new) for node, new in pairs.items() if new is not None)

    def _prove_equal(self, function: relax.Function, left: relax.Var, right: relax.Expr) -> None:
        try:
            right = with_type(right)
        except Exception:  # TVM raises errors of many classes
            raise NotProvable("TVM cannot type its result for symbolic sizes") from None
        values = {ffi.handle(each.var): each.value for each in ffi.bindings(function.body)}
        calls = ffi.collect([function.body, right], relax.Call)
        has_reshapes = any(facts_of(ffi.op_name(call)).work is Work.RESHAPE for call in calls)
        theory = Theory(uses_reals=self._rule.fast_math)
        maps = IndexMaps(theory, values, has_reshapes)
        old = maps.of(left)
        if not isinstance(old, Tensor):
            raise NotProvable("its result is a tuple")
        index = [z3.Int(f"index{axis}") for axis in range(len(old.shape))]
        wanted, given = old.at(index), [*theory.conditions]
        new = maps.of(right)
        if (old.dtype, len(old.shape)) != (new.dtype, len(new.shape)):
            raise NotProvable("it changes a type")
        needed = theory.conditions[len(given) :]
        is_inside = (z3.And(i >= 0, i < size) for i, size in zip(index, old.shape, strict=True))
        found = new.at(index)
        has_value = z3.And(wanted == found, *theory.conditions[len(given) + len(needed) :])
        sizes = itertools.starmap(lambda a, b: a == b, zip(old.shape, new.shape, strict=True))
        claim = z3.And(*needed, *sizes, z3.Implies(z3.And(*is_inside), has_value))
        self._solve(z3.simplify(z3.Implies(z3.And(*theory.facts, *given), claim), som=True))

    def _solve(self, goal: z3.BoolRef) -> None:
        if z3.is_true(goal) or goal.get_id() in self._proved:
            return
        # Turning floats into bits at once is many times faster, where that is all that there is.
        solver = z3.Tactic("qffp" if _IS_FLOATS(_as_goal(goal)) else "smt").solver()
        solver.set(timeout=_ONE_GOAL)
        answer = solver.check(z3.Not(goal))
        if answer == z3.sat:
            raise NotProvable("it does not follow from what the solver knows of its ops")
        if answer != z3.unsat:
            raise NotProvable("the solver ran out of time")
        self._proved[goal.get_id()] = goal


def _as_goal(formula: z3.BoolRef) -> z3.Goal:
    goal = z3.Goal()
    goal.add(formula)
    return goal
