"""Seeded modules in which every tensor is `float32[4]`, so that any value can stand anywhere.

They have few ops, which lets `reference.py` say exactly what should merge. For programs with every
feature, see `tests/differential`.
"""

import random

import numpy as np
from tvm import relax

from tests.support.script import module

TENSOR = relax.TensorType([4], "float32")
FLAG = relax.TensorType([], "bool")
UNIT = relax.TupleType([])
INC = module("def main(x: V): return bump(x)")["inc"]


def random_module(seed, effects):
    """A module whose `main` takes two tensors and two flags."""
    return _Generator(random.Random(seed), effects).module()


class _Generator:
    def __init__(self, rng, effects):
        self.rng, self.effects = rng, effects
        self.builder = relax.BlockBuilder()
        self.inc = self.builder.add_func(INC, "bump")
        self.callees = []
        self.count = 0
        self.impure = False  # whether the function under construction is
        self.reach = rng.choice([1, 2, 5])
        self.variety = rng.choice([1, 2, 4, 8])  # how many ops are drawn from
        self.salt = rng.randrange(10**9)
        self.write_rate = rng.choice([0.03, 0.1, 0.2]) if effects else 0

    def module(self):
        for index in range(self.rng.randrange(3)):
            self.callees.append(self.builder.add_func(self.function([], 1), f"callee{index}"))
        flags = [self.var(FLAG), self.var(FLAG)]
        params = [self.var(TENSOR), self.var(TENSOR), *flags]
        body = self.body(params, depth=0, size=self.rng.randrange(8, 30), results=8)
        main = relax.Function([*flags, *params[:2]], body, is_pure=not self.effects)
        self.builder.add_func(main.with_attr("global_symbol", "main"), "main")
        return self.builder.get()

    def var(self, ty, local=False):
        self.count += 1
        return (relax.DataflowVar if local else relax.Var)(f"v{self.count}", ty)

    def pick(self, scope, kind=relax.TensorType):
        """Mostly one of the first or last few, so that choices repeat."""
        found = [v for v in scope if isinstance(v.ty, kind) and not v.ty.same_as(FLAG)]
        return self.rng.choice(found[:2] + found[-self.reach :]) if found else None

    def function(self, outer, depth):
        params = [self.var(TENSOR), self.var(TENSOR)]
        self.impure, outer_impure = False, self.impure
        body = self.body(params[:1] + outer + params[1:], depth, self.rng.randrange(1, 7), 2)
        is_pure, self.impure = not self.impure, outer_impure
        return relax.Function(params, body, is_pure=is_pure)

    def body(self, outer, depth, size, results):
        scope, blocks = list(outer), []
        while size > 0:
            length = self.rng.randint(1, size)
            size -= length
            dataflow = self.rng.random() < 0.4
            bindings = [self.binding(scope, depth, dataflow) for _ in range(length)]
            blocks.append((relax.DataflowBlock if dataflow else relax.BindingBlock)(bindings))
            scope = [v for v in scope if not isinstance(v, relax.DataflowVar)]
        tensors = [v for v in scope if isinstance(v.ty, relax.TensorType) and v.ty.ndim]
        picks = [self.rng.choice(tensors[-4 * results :]) for _ in range(results)]
        return self.typed(relax.SeqExpr(blocks, relax.Tuple(picks) if results > 1 else picks[0]))

    def typed(self, seq):
        relax.expr._update_type(seq, seq.body.ty)
        return seq

    def binding(self, scope, depth, dataflow):
        local = dataflow and self.rng.random() < 0.6
        if self.rng.random() < 0.06:
            var = self.var(TENSOR, local)
            binding = relax.MatchCast(var, self.pick(scope), TENSOR)
        else:
            value = self.value(scope, depth, dataflow)
            binding = relax.VarBinding(self.var(value.ty, local), value)
        scope.append(binding.var)
        return binding

    def value(self, scope, depth, dataflow):
        rng = self.rng
        if rng.random() < self.write_rate:
            return self.builder.normalize(self.write(scope, dataflow))
        roll = rng.random()
        if roll < 0.12 and depth < 3 and not dataflow:
            return self.nested(scope, depth)
        if (
            roll < 0.24
            and (pair := self.pick(scope, relax.TupleType)) is not None
            and pair.ty.fields
        ):
            return self.builder.normalize(relax.TupleGetItem(pair, rng.randrange(2)))
        a, b = self.pick(scope), self.pick(scope)
        callee = rng.choice([*self.callees, self.pick(scope, relax.FuncType)])
        if roll < 0.36 and callee is not None and (callee.ty.purity or not dataflow):
            self.impure |= not callee.ty.purity
            return self.builder.normalize(relax.Call(callee, [a, b]))
        constant = relax.const(np.full(4, rng.choice([2.0, 3.0]), "float32"))
        work = [relax.op.sin(a), relax.op.add(a, b), relax.op.negative(a), relax.op.multiply(b, a)]
        work += [relax.op.subtract(a, b), relax.op.maximum(a, b), relax.op.multiply(a, constant)]
        work += [relax.op.zeros((4,), "float32")]
        references = [a, b, relax.Tuple([a, b]), relax.op.reshape(a, (4,)), constant]
        choices = references if rng.random() < 0.3 else work[: self.variety]
        return self.builder.normalize(rng.choice(choices))

    def nested(self, scope, depth):
        # Drawing from a few seeds makes whole bodies repeat.
        outer_rng, self.rng = (
            self.rng,
            random.Random(self.rng.randrange(6) + 100 * depth + self.salt),
        )
        visible = scope[:6] if outer_rng.random() < 0.5 else scope
        flags = [v for v in scope if v.ty.same_as(FLAG)]
        if flags and self.rng.random() < 0.65:
            branches = [self.body(visible, depth + 1, self.rng.randrange(5), 1) for _ in range(2)]
            value = relax.If(self.rng.choice(flags), *branches)
            relax.expr._update_type(value, TENSOR)
        else:
            value = self.function(visible, depth + 1)
        self.rng = outer_rng
        return value

    def write(self, scope, dataflow):
        target = self.pick(scope)
        if dataflow or self.rng.random() < 0.5:
            return relax.call_tir_inplace(self.inc, (target,), [0], TENSOR)
        self.impure = True
        name, args = self.rng.choice([("keep", [target]), ("poke", []), (None, [target])])
        if name is None:
            return relax.Call(self.inc, args)
        return relax.Call(relax.ExternFunc(f"differential.{name}"), args, ty_args=[UNIT])
