"""Grows patterns for a rule, by giving it what it has asked for and not found."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tvm import relax
from tvm.relax import dpl

from relax_cse.ir.ffi import handle
from relax_cse.rewrite.patterns import dataflow
from relax_cse.rewrite.patterns.terms import Apply, Field, Group, Term, Variable, subterms
from relax_cse.rewrite.patterns.tracing import traced_call
from relax_cse.rewrite.watching import Miss

_VARIED = {"axis", "axes", "keepdims", "strides"}  # of the parameters that have a default
_MAX_CALLS = 8


class Skeleton(NamedTuple):
    roots: tuple[Term, ...]
    constants: frozenset[str] = frozenset()  # the variables that may be constants


class Grower:
    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._numbers = itertools.count()

    def call_of(self, op: str) -> Term | None:
        """With new variables for operands. None if `op` cannot be called so."""
        if op == "field":
            split = self.call_of("relax.split")
            return split and Field(split, int(self._rng.integers(2)))
        try:
            function = functools.reduce(getattr, op.split(".")[1:], relax.op)
            parameters = inspect.signature(function).parameters.values()
            number = next(self._numbers)
            wanted = (x.name for x in parameters if x.default is x.empty or x.name in _VARIED)
            term = traced_call(function, {name: f"n{number}_{name}" for name in wanted})
        except Exception:  # TVM raises errors of many classes
            return None
        if op in ("relax.concat", "relax.stack") and isinstance(term, Apply):
            parts = (Variable(f"n{number}_{at}") for at in range(self._rng.integers(1, 4)))
            return replace(term, operands=(Group(tuple(parts)),))
        return term

    def of_dataflow(self, pattern: dpl.DFPattern) -> Skeleton | None:
        """With one side, at random, of each choice in it."""
        made: dict[int, Term | None] = {}
        constants = set()

        def term_of(part: dpl.DFPattern) -> Term | None:
            if handle(part) not in made:
                made[handle(part)] = new_term(part)
            return made[handle(part)]

        def new_term(part: dpl.DFPattern) -> Term | None:
            inner = dataflow.inner_patterns(part)
            if isinstance(part, dpl.CallPattern):
                ops = sorted(dataflow.root_ops(part) or ())
                call = self.call_of(str(self._rng.choice(ops))) if ops else None
                given = [term_of(operand) for operand in inner[1:]]
                if not isinstance(call, Apply) or None in given:
                    return None
                return replace(call, operands=(*filter(None, given), *call.operands[len(given) :]))
            if isinstance(part, dpl.TuplePattern):
                return Group(tuple(filter(None, map(term_of, inner))))
            if isinstance(part, dpl.TupleGetItemPattern):
                whole = term_of(inner[0])
                return whole and Field(whole, max(part.index, 0))
            if inner and not isinstance(part, dpl.NotPattern):
                return term_of(inner[int(self._rng.integers(len(inner)))])
            name = f"n{next(self._numbers)}"
            constants.update([name] if isinstance(part, dpl.ConstantPattern) else [])
            return Variable(name)

        root = term_of(pattern)
        return Skeleton((root,), frozenset(constants)) if isinstance(root, Apply | Field) else None

    def grown(self, old: Skeleton, misses: list[Miss], names: dict[int, str]) -> Iterator[Skeleton]:
        """Each answers one of the misses that concern the variables with these `names`."""
        calls = sum(isinstance(x, Apply) for root in old.roots for x in subterms(root))
        for miss in misses:
            first, *others = (names.get(handle(each)) for each in miss.operands)
            if first is None or None in others:
                continue
            if miss.question in ("constant", "uniform"):
                yield old._replace(constants=old.constants | {first})
            elif miss.question == "same":
                yield _substituted(old, first, Variable(str(others[0])))
            elif miss.ops and calls < _MAX_CALLS:
                term = self.call_of(str(self._rng.choice(sorted(miss.ops))))
                if term is not None and miss.question == "producer":
                    yield _substituted(old, first, term)
                elif isinstance(term, Apply):
                    sibling = replace(term, operands=(Variable(first), *term.operands[1:]))
                    yield old._replace(roots=(sibling, *old.roots))


def _substituted(skeleton: Skeleton, name: str, new: Term) -> Skeleton:
    def change(term: Term) -> Term:
        return new if term == Variable(name) else term

    return skeleton._replace(roots=tuple(_mapped(root, change) for root in skeleton.roots))


def _mapped(term: Term, change: Callable[[Term], Term]) -> Term:
    match term:
        case Apply():
            return replace(term, operands=tuple(_mapped(x, change) for x in term.operands))
        case Group():
            return replace(term, parts=tuple(_mapped(x, change) for x in term.parts))
        case Field():
            return replace(term, whole=_mapped(term.whole, change))
    return change(term)
