"""Work climbs through nests of ifs in one sweep. Random nests keep their results when it does."""

import random

from tvm import relax

import relax_cse
from tests.differential.properties import Subject
from tests.support.random_programs import FLAG, INC, TENSOR


class Nest:
    """Nearly every leaf follows one recipe. Other branches may too, before or after their `if`."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.recipe = self.rng.random()
        self.builder = relax.BlockBuilder()
        self.inc = self.builder.add_func(INC, "bump")
        self.inputs = [relax.Var(name, TENSOR) for name in "xy"]
        self.flags = [relax.Var(name, FLAG) for name in "cd"]

    def module(self):
        self.builder._begin_binding_block()
        result = relax.Tuple([self.builder.emit(self.choice(self.rng.randint(2, 4), self.inputs))])
        body = relax.SeqExpr([self.builder._end_block()], result)
        main = relax.Function([*self.flags, *self.inputs], self.builder.normalize(body))
        self.builder.add_func(main.with_attr("global_symbol", "main"), "main")
        return self.builder.get()

    def choice(self, depth, scope):
        depths = self.rng.sample([depth - 1, self.rng.randrange(depth) // 2], 2)
        return relax.If(self.rng.choice(self.flags), *(self.branch(d, scope) for d in depths))

    def branch(self, depth, scope):
        rng, blocks, scope = self.rng, [], [*scope]
        steps = ["if"] * (depth > 0) + ["work"] * (rng.random() < (0.2 if depth else 0.95))
        steps += ["write"] * (rng.random() < 0.06)
        for step in rng.sample(steps, len(steps)):
            if step == "work":
                blocks += self.work(scope)
            elif step == "if":
                blocks.append(self.bind(self.choice(depth, scope), scope))
            else:
                write = relax.call_tir_inplace(self.inc, (rng.choice(scope),), [0], TENSOR)
                blocks.append(self.bind(write, scope))
        blocks.append(self.bind(relax.op.subtract(scope[-1], rng.choice(scope)), scope))
        return relax.SeqExpr(blocks, scope[-1])

    def work(self, scope):
        rng, values, blocks = random.Random(self.recipe), [*self.inputs], []
        for _ in range(rng.randint(1, 3) + (self.rng.random() < 0.3)):
            one, other, draw = values[-1], rng.choice(values), rng.random()
            if draw < 0.15:
                z, function = relax.Var("z", TENSOR), []
                closure = self.bind(relax.Function([z], relax.op.add(z, one), TENSOR), function)
                true = relax.SeqExpr([closure], function[0](other))
                blocks.append(self.bind(relax.If(self.flags[0], true, one), values))
            elif draw < 0.3:
                equal = [relax.op.add(relax.op.sin(one), each) for each in (one, other)]
                blocks.append(self.bind(relax.If(self.flags[1], *equal), values))
            elif self.rng.random() < 0.5:
                blocks.append(self.bind(relax.op.multiply(relax.op.sin(one), other), values))
            else:
                self.builder._begin_dataflow_block()
                local = self.builder.emit(relax.op.sin(one))
                self.builder.emit_output(relax.op.add(local, self.rng.choice(scope)))
                values.append(self.builder.emit_output(relax.op.multiply(local, other)))
                blocks.append(self.builder._end_block())
        scope += values[2:]
        return blocks

    def bind(self, value, scope):
        self.builder._begin_binding_block()
        scope.append(self.builder.emit(value))
        return self.builder._end_block()


def check(seed):
    """How many calls and ifs have left the nest altogether."""
    before, transform = Nest(seed).module(), relax_cse.ShareWork()
    relax.analysis.well_formed(before)
    after = transform(before)
    relax.analysis.well_formed(after)
    Subject(before).check_behaviour("ShareWork", after)
    assert transform(after).same_as(after), seed
    return sum(len(block.bindings) for block in after["main"].body.blocks) - 1


def test_random_nests():
    assert sum(check(seed) > 0 for seed in range(16)) > 8
