"""Branches and loops."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tvm
from tvm import relax

from relax_cse.frontend.tensors import layout, sizes
from relax_cse.frontend.tensors.builder import current
from relax_cse.frontend.tensors.sizes import Dim
from relax_cse.frontend.tensors.tensor import Tensor, constant
from relax_cse.frontend.tensors.values import truth
from relax_cse.ir.ffi import handle
from relax_cse.support.errors import Impossible, InputError, NeedsNumber, Refusal

Body = Callable[[], Sequence[Tensor]]
# Sizes that are None may be anything.
Pattern = Sequence["Dim | None"]

MAX_CASES = 64
MAX_UNROLLED = 1000
_USUAL = 64


class Step(NamedTuple):
    """What one iteration gives."""

    state: Sequence[Tensor]
    outputs: Sequence[Tensor] = ()
    goes_on: Tensor | None = None


def branch(condition: Dim, then: Body, otherwise: Body) -> list[Tensor]:
    if isinstance(condition, int):
        return [*(then if condition else otherwise)()]
    builder, bodies, results = current(), [], []
    for body, holds in (then, condition), (otherwise, 1 - condition):
        try:
            with builder.nested() as scope:
                sizes.assume(holds)
                results.append(body())
                if not all(isinstance(x, Tensor) for x in results[-1]):
                    raise Refusal("a branch that gives anything but tensors is not supported")
                bodies.append(builder.body(scope, relax.Tuple([x.expr for x in results[-1]])))
        except (InputError, Impossible) as error:
            if not isinstance(reason := error.__cause__ or error, Impossible):
                raise
            builder.require(1 - holds, str(reason))  # which leaves the other branch
            return branch(int(body is otherwise), then, otherwise)
    patterns = []
    for a, b in zip(*results, strict=True):
        if a.dtype != b.dtype:
            raise Refusal(f"its branches give {a.dtype} and {b.dtype}")
        if a.ndim != b.ndim and builder.is_from_inputs(condition):
            # This is how exporters squeeze a dynamic axis. The case of larger sizes is kept.
            is_usual = sizes.evaluate(condition, dict.fromkeys(sizes.symbols(condition), _USUAL))
            message = "these sizes would change the rank of its result. Fix them with --shape"
            builder.require(condition if is_usual else 1 - condition, message)
            return branch(is_usual, then, otherwise)
        if a.ndim != b.ndim:
            raise NeedsNumber(f"its branches give tensors of {a.ndim} and of {b.ndim} axes")
        pairs = zip(a.shape, b.shape, strict=True)
        patterns.append([m if m == n and builder.is_visible(m) else None for m, n in pairs])
    return _fields(relax.If(builder.test(condition), *bodies), patterns)


def switch(cases: Sequence[tuple[Dim, Body]], message: str) -> list[Tensor]:
    """The first case whose condition holds. It is an error if there is none."""
    cases = [case for case in cases if case[0] != 0]
    if len(cases) > MAX_CASES:
        raise NeedsNumber("it needs a constant where the model computes a value")
    current().require(sizes.less(0, sum(condition for condition, _ in cases)), message)

    def chain(index: int) -> list[Tensor]:
        condition, body = cases[index]
        return branch(1 if index == len(cases) - 1 else condition, body, lambda: chain(index + 1))

    return chain(0)


def loop(
    count: Dim,
    state: Sequence[Tensor],
    step: Callable[[Dim, list[Tensor]], Step],
    starts: Tensor | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Run `step` on 0, 1, 2 and so on. Gives the last state, and each of the outputs stacked.

    The loop runs only while `starts`, and then each step's `goes_on`, is true.
    """
    patterns: list[Pattern] = [x.shape for x in state]
    while True:
        try:
            return _Loop(count, state, patterns, step, starts).run()
        except _Changes as changes:
            patterns = changes.patterns


class _Changes(Exception):
    """The state does not keep its shape, so the loop must be made again for looser patterns."""

    def __init__(self, patterns: list[Pattern]) -> None:
        self.patterns = patterns


class _Loop:
    """Relax has no loops, and its machine recurses on the C stack.

    So this is a function that runs one step, or else calls itself for each half of its range. It
    nests as deep as the logarithm of the count, and stacks outputs with no write in place.
    """

    def __init__(
        self,
        count: Dim,
        state: Sequence[Tensor],
        patterns: list[Pattern],
        step: Callable[[Dim, list[Tensor]], Step],
        starts: Tensor | None,
    ) -> None:
        self._builder = current()
        self._count, self._step = count, step
        self._stops = False  # whether it may end before `count`
        self._state, self._patterns = [self._flag(starts), *state], [(), *patterns]
        self._rows: list[tuple[Pattern, str]] = []  # of the outputs of one step
        self._captured: list[Any] = []
        self._symbols = [*self._builder.scope.symbols.values()]
        self._callee = tvm.ir.GlobalVar(self._builder.identifier("loop"))

    def run(self) -> tuple[list[Tensor], list[Tensor]]:
        self._define()
        state, outputs = self._call(0, self._count, self._state)
        return state[1:], outputs

    def _flag(self, given: Tensor | None) -> Tensor:
        flag = constant(True) if given is None else layout.reshape(given.astype("bool"), ())
        self._stops |= not (flag.is_constant and flag.numbers() == [True])
        return flag

    def _define(self) -> None:
        builder = self._builder
        outer = builder.scope
        with builder.nested() as scope:
            start, count = builder.symbol("start"), builder.symbol("count")
            state = [*map(_parameter, self._state, self._patterns)]
            with builder.nested() as inner:
                once = builder.body(inner, self._once(start, state, outer))
            own = {handle(x.var) for x in state}
            free = (var for var in relax.analysis.free_vars(once) if handle(var) not in own)
            self._captured = [var for var in free if isinstance(var.ty, relax.TensorType)]
            params = [
                relax.Var("sizes", relax.ShapeType(self._symbols)),
                relax.Var("range", relax.ShapeType([builder.spell(start), builder.spell(count)])),
                *(x.var for x in state),
                *self._captured,
            ]
            ranks = [(x.ndim, x.dtype) for x in state] + [
                (len(row) + 1, ty) for row, ty in self._rows
            ]
            ty = tvm.ir.TupleType([relax.TensorType(None, dtype, ndim=n) for n, dtype in ranks])
            self._callee = builder.tvm.add_func(
                relax.Function.create_empty(params, ty), self._callee.name_hint
            )
            steps = count * truth(state[0]) if self._stops else count
            with builder.nested() as inner:
                rest = branch(
                    sizes.equal(steps, 0),
                    lambda: [*state, *(_no_rows(*each) for each in self._rows)],
                    lambda: self._halves(start, count, state),
                )
                others = builder.body(inner, relax.Tuple([x.expr for x in rest]))
            result = builder.bind(relax.If(builder.test(sizes.equal(steps, 1)), once, others))
            function = relax.Function(params, builder.body(scope, result), ty)
        builder.tvm.update_func(self._callee, relax.utils.copy_with_new_vars(function))

    def _once(self, index: Dim, state: list[Tensor], outer: Any) -> Any:
        sizes.assume(sizes.less(index, self._count))
        after, outputs, goes_on = self._step(index, state[1:])
        flag = self._flag(goes_on)
        looser = []
        for old, new, pattern in zip(state[1:], after, self._patterns[1:], strict=True):
            if (old.ndim, old.dtype) != (new.ndim, new.dtype):
                raise Refusal("a value that it carries changes its rank or its type")
            looser.append(
                tuple(a if a == b else None for a, b in zip(pattern, new.shape, strict=True))
            )
        if looser != self._patterns[1:]:
            raise _Changes([*looser])
        self._rows = [
            ([size if _is_outer(size, outer) else None for size in x.shape], x.dtype)
            for x in outputs
        ]
        stacked = (layout.unsqueeze(x, 0) for x in outputs)
        return relax.Tuple([x.expr for x in (flag, *after, *stacked)])

    def _halves(self, start: Dim, count: Dim, state: list[Tensor]) -> list[Tensor]:
        half = count // 2
        state, early = self._call(start, half, state)

        def rest() -> list[Tensor]:
            last, late = self._call(start + half, count - half, state)
            return [*last, *(layout.concat(pair, 0) for pair in zip(early, late, strict=True))]

        return branch(truth(state[0]) if self._stops else 1, rest, lambda: [*state, *early])

    def _call(
        self, start: Dim, count: Dim, state: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        shapes = relax.ShapeExpr(self._symbols), self._builder.shape([start, count])
        call = relax.Call(self._callee, [*shapes, *(x.expr for x in state), *self._captured])
        stacks = [(None if self._stops else count, *row) for row, _ in self._rows]
        results = _fields(call, [*self._patterns, *stacks])
        return results[: len(state)], results[len(state) :]


def _is_outer(size: Dim, outer: Any) -> bool:
    return all(sizes.of_atom(each) in outer.symbols for each in sizes.symbols(size))


def _no_rows(row: Pattern, dtype: str) -> Tensor:
    return layout.empty([0, *(0 if size is None else size for size in row)], dtype)


def _shape(pattern: Pattern) -> tuple[Dim, ...]:
    return tuple(current().symbol("size") if size is None else size for size in pattern)


def _parameter(example: Tensor, pattern: Pattern) -> Tensor:
    shape = _shape(pattern)
    ty = relax.TensorType(current().shape(shape), example.dtype)
    return Tensor(shape, example.dtype, relax.Var("state", ty))


def _fields(value: Any, patterns: Sequence[Pattern]) -> list[Tensor]:
    """The tensors in a tuple, with a new symbol for each size that is not known."""
    builder = current()
    whole, found = builder.bind(value), []
    for index, pattern in enumerate(patterns):
        field, shape = builder.bind(relax.TupleGetItem(whole, index)), _shape(pattern)
        ty = relax.TensorType(builder.shape(shape), field.ty.dtype)
        found.append(Tensor(shape, str(field.ty.dtype.dtype), builder.cast(field, ty)))
    return found
