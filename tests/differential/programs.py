"""Well-formed modules that are rich in duplicates and near misses.

Hypothesis draws a plan: a list of moves, each with the bytes that make its choices. Any list gives
a module, so a failing plan shrinks well. A move that has a body takes the next few steps for it.
"""

import contextlib
import operator
from collections import deque
from typing import NamedTuple

import tvm
from hypothesis import strategies as st
from tvm import relax
from tvm.relax import op

from tests.differential import other_moves, rule_moves, tensor_moves
from tests.differential.builder import Builder, Dice, Impossible, typed
from tests.differential.other_moves import is_flag, is_tuple

_PURE = """unary*3 binary*5 repeat*12 dataflow*4 compare neutral*2 convert reduce matmul layout*3
    resize gather constant*2 layer_norm alias pack unpack cast*2 shape kernel branch*3 closure
    callee*2 call*3 recursion"""
_RULES = """cut*6 shrink*3 sink*6 logic*5 arithmetic*5 flag*3 branch*5 repeat*6 dataflow*3
    unary binary callee*2 call*2 closure alias cast"""
KINDS = {
    "rules": _RULES,
    "rules and effects": f"{_RULES} write*5 view packed show kill",
    "formulas": "formula*8 layer_norm arithmetic*2 repeat*2 dataflow*2 branch closure write*2",
    "pure": _PURE,
    "effects": f"{_PURE} write*9 view*2 packed*3 show*2 kill*3",
    "dataflow": "smooth*6 repeat*6 layout*2 neutral reduce matmul alias pack unpack constant",
    "smooth": "smooth*6 repeat*4 matmul alias",  # one block, that ends in a scalar
}
_MOVES = {
    name: move
    for file in (tensor_moves, other_moves, rule_moves)
    for name, move in vars(file).items()
    if getattr(move, "__module__", "") == file.__name__
}
_SMALL = [2, 3, 1, 4, None, None]  # None is a symbol
AWKWARD = [7, 17, 1, 33, 65, 16, 2, None, None]
_FLAG = relax.TensorType([], "bool")
_COUNT = relax.TensorType([], "int16")  # no move sees one, or a recursion might not end
_MAX_DEPTH = 4
_MAX_VALUES = 120


class Plan(NamedTuple):
    kind: str
    sizes: tuple
    header: bytes
    steps: list


def plans(kinds=("pure", "effects", "effects", "rules", "rules and effects"), sizes=_SMALL):
    choices = st.binary(min_size=12, max_size=12)

    def of_kind(kind):
        weighted = (word.partition("*") for word in KINDS[kind].split())
        moves = [name for name, _, weight in weighted for _ in range(int(weight or 1))]
        # Hypothesis favours short lists, so two are joined.
        part = st.lists(st.tuples(st.sampled_from(moves), choices), min_size=1, max_size=10)
        steps = st.builds(operator.add, part, part)
        size = st.sampled_from(sizes)
        return st.builds(Plan, st.just(kind), st.tuples(size, size), choices, steps)

    return st.sampled_from(kinds).flatmap({kind: of_kind(kind) for kind in kinds}.get)


def module_of(plan):
    return _Writer().module(plan)


class _Played(NamedTuple):
    steps: list
    pool: list
    played: list
    values: list


class _Callee(NamedTuple):
    var: object
    closure: object
    suits: list  # for each parameter, a test of an argument


class _Writer:
    def __init__(self):
        self._b = Builder()
        self._played = []
        self._callees = []

    def module(self, plan):
        b, dice = self._b, Dice(plan.header)
        shape = [size or b.symbol() for size in plan.sizes]
        other = dice.choose([*tensor_moves.INTEGERS, *tensor_moves.FLOATS])
        types = [([], "bool")] * 2 + [(shape, other), (shape[1:], "float32")]
        types = types * (plan.kind != "smooth") + [(shape, "float32")] * 2
        params = [b.param(relax.TensorType(*each)) for each in types]
        b.has_effects = "write" in KINDS[plan.kind]
        b.set_dataflow(plan.kind in ("smooth", "dataflow") or dice.chance(0.5))
        self._play(plan.steps)
        result = self._loss() if plan.kind == "smooth" else self._outputs(dice)
        main = self._function(params, result).with_attr("global_symbol", "main")
        b.define("main", main)
        return tvm.IRModule(b.functions)

    def _outputs(self, dice):
        b = self._b
        b.set_dataflow(False)
        data = [v for v in b.bound if v in b.visible and (v.is_tensor or is_tuple(v))]
        chosen = [value for value in data[6:] if dice.chance(0.1 if value.is_used else 0.85)]
        return relax.Tuple([value.var for value in (*chosen, data[-1])])

    def _loss(self):
        b, output = self._b, Dice(b"\0")
        ends = [value for value in b.bound[2:] if not value.is_used] or b.bound[-1:]
        total, *others = [b.emit(Dice(b"\xff"), op.sum(value.var)) for value in ends]
        for other in others:
            total = b.emit(Dice(b"\xff"), op.add(total.var, other.var))
        return b.emit(output, total.var).var

    def _play(self, steps):
        b, steps = self._b, deque(steps)
        while steps and len(b.bound) < _MAX_VALUES:
            (name, data), start = steps[0], len(b.bound)
            before = list(b.pool), list(self._played)
            dice, own = Dice(data), [steps.popleft()]
            with contextlib.suppress(Impossible):
                if name in ("branch", "closure", "callee", "recursion"):
                    length = dice.choose(range(1, 7))
                    if b.depth < _MAX_DEPTH:
                        own += [steps.popleft() for _ in range(min(length, len(steps)))]
                        getattr(self, f"_{name}")(dice, own[1:])
                elif name in _MOVES:
                    _MOVES[name](b, dice)
                else:
                    getattr(self, f"_{name}")(dice)
            if name != "repeat" and len(b.bound) > start:
                self._played.append(_Played(own, *before, b.bound[start:]))

    def _repeat(self, dice):
        """Play earlier steps again: as they were, on twins of their operands, or nearly so."""
        b = self._b
        steps, pool, played, values = dice.choose(self._played[: -dice.choose([3, 5, 99]) : -1])
        if dice.chance(0.25):
            steps, index = list(steps), dice.choose(range(len(steps)))
            name, data = steps[index]
            at = dice.choose(range(7))
            steps[index] = name, data[:at] + bytes([(data[at] + 1) % 256]) + data[at + 1 :]
        if dice.chance(0.5):
            pool = [value.twin or value for value in pool]
        outer_pool, outer_played, start = b.pool, self._played, len(b.bound)
        b.pool, self._played = list(pool), list(played)
        self._play(steps)
        b.pool = outer_pool + b.pool[len(pool) :]
        self._played = outer_played + self._played[len(played) :]
        for old, new in zip(values, b.bound[start:], strict=False):
            old.twin = new if new.is_like(old) or not (old.is_tensor or new.is_tensor) else None

    def _dataflow(self, _):
        self._b.set_dataflow(not self._b.in_dataflow)

    def _branch(self, dice, steps):
        """Both branches may begin with the same steps."""
        b = self._b
        b.set_dataflow(False)
        like = b.pick(dice)
        if dice.chance(0.2):
            x = b.pick(dice, tensor_moves.is_number)
            b.emit(dice, op.less(b.emit(dice, op.sum(x.var)).var, relax.const(2, x.dtype)))
        flag = b.pick(dice, is_flag)
        shared = dice.choose(range(len(steps) + 1))
        branches = []
        for own in steps[shared::2], steps[shared + 1 :: 2]:
            with b.scope():
                b.set_dataflow(dice.chance(0.3))
                self._play(steps[:shared] + own)
                b.set_dataflow(False)
                branches.append(b.sequence(b.pick(dice, like.is_like).var))
        b.emit(dice, typed(relax.If(flag.var, *branches), like.ty))

    def _closure(self, dice, steps):
        b, x = self._b, self._b.pick(dice)
        with self._inside(dice, [x.ty], steps, _can_capture) as params:
            function = self._returning(dice, params)
        closure = b.emit(dice, function)
        self._callees.append(_Callee(closure.var, closure, [x.is_like]))
        self._call(dice)

    def _callee(self, dice, steps):
        b, x = self._b, self._b.pick(dice)
        ty = self._parameter_type(dice, x)
        with self._inside(dice, [_FLAG, ty, ty], steps, lambda _: False) as params:
            function = self._returning(dice, params)
        var = b.define(b.name("f"), function)
        self._callees.append(_Callee(var, None, [is_flag, x.is_like, x.is_like]))
        self._call(dice)

    def _recursion(self, dice, steps):
        """A function, local or global, that plays its steps and then calls itself until done."""
        b, is_local = self._b, dice.chance(0.3)
        b.set_dataflow(False)
        x = b.pick(dice, lambda value: value.is_static)
        types = [_COUNT, x.ty]
        with self._inside(dice, types, steps, lambda _: is_local) as params:
            count, zero, one = params[0].var, *(relax.const(k, "int16") for k in (0, 1))
            ty = relax.FuncType(types, x.ty, purity=not b.is_impure)
            var = (
                relax.Var(b.name("v"), ty) if is_local else typed(tvm.ir.GlobalVar(b.name("f")), ty)
            )
            latest = b.pick(dice, x.is_like).var
            goes_on = b.emit(dice, op.greater(count, zero)).var
            with b.scope():
                rest = b.emit(dice, op.subtract(count, one)).var
                again = b.sequence(b.emit(dice, relax.Call(var, [rest, latest])).var)
            with b.scope():
                done = b.sequence(latest)
            result = b.emit(dice, typed(relax.If(goes_on, again, done), x.ty))
            function = self._function(params, result.var)
        if is_local:
            b.emit(dice, function, var=var)
        else:
            b.functions[var] = function
        call = relax.Call(var, [relax.const(dice.choose([1, 2]), "int16"), x.var])
        result = (b.emit if ty.purity else b.effect)(dice, call)
        if is_local:
            self._restate(dice, result)

    def _parameter_type(self, dice, x):
        if x.is_static and dice.chance(0.7):
            return x.ty
        return relax.TensorType([self._b.symbol() for _ in x.shape], x.dtype)

    @contextlib.contextmanager
    def _inside(self, dice, types, steps, sees):
        """A function whose body begins with `steps`."""
        b = self._b
        outer, b.is_impure = b.is_impure, False
        try:
            with b.scope(sees):
                params = [b.param(ty) for ty in types]
                b.visible -= {each for each in params if each.ty.same_as(_COUNT)}
                b.set_dataflow(dice.chance(0.4))
                self._play(steps)
                b.set_dataflow(False)
                yield params
        finally:
            b.is_impure = outer

    def _returning(self, dice, params):
        first, second = (self._b.pick(dice, params[-1].is_like).var for _ in range(2))
        return self._function(params, relax.Tuple([first, second]) if dice.chance(0.3) else first)

    def _function(self, params, result):
        body = self._b.sequence(result)
        return relax.Function([each.var for each in params], body, is_pure=not self._b.is_impure)

    def _call(self, dice):
        b = self._b
        known = [each for each in self._callees if not each.closure or each.closure in b.visible]
        callee, closure, suits = dice.choose(known[: -dice.choose([2, 2, 9]) : -1])
        if not callee.ty.purity:
            b.set_dataflow(False)
            if closure and closure not in b.visible:
                raise Impossible
        call = relax.Call(callee, [b.pick(dice, each).var for each in suits])
        result = (b.emit if callee.ty.purity else b.effect)(dice, call)
        if closure:
            self._restate(dice, result)

    def _restate(self, dice, result):
        """TVM forgets the type of a closure's result, unless one cast widens and one narrows it."""
        if dice.chance(0.85):
            b = self._b
            vague = b.cast(dice, result, relax.AnyType())
            b.cast(dice, vague, result.ty)
            b.visible -= {result, vague}


def _can_capture(value):
    return not value.is_local
