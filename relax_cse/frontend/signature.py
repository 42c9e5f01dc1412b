"""The inputs and outputs of an imported model, and the module that is made around them."""

import contextlib
import contextvars
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tvm
from tvm import relax

from relax_cse.artifact.description import INITIAL_STATE
from relax_cse.frontend.formulas import Unreadable, formula
from relax_cse.frontend.tensors import layout, sizes
from relax_cse.frontend.tensors.builder import current
from relax_cse.frontend.tensors.sizes import Dim, Size
from relax_cse.frontend.tensors.tensor import Tensor, compute, constant
from relax_cse.ir.ffi import handle
from relax_cse.ir.program import (
    INPUT_NAMES,
    OUTPUT_NAMES,
    SIZE_RANGES,
    STATE_NAMES,
    USUAL_SIZES,
)
from relax_cse.support.errors import InputError, NeedsNumber, cause

_places: contextvars.ContextVar[dict[str, str] | None] = contextvars.ContextVar(
    "places", default=None
)


@contextlib.contextmanager
def every_value() -> Iterator[dict[str, str]]:
    """A model imported in the block returns each value that it computes. Gives their nodes."""
    places: dict[str, str] = {}
    token = _places.set(places)
    try:
        yield places
    finally:
        _places.reset(token)


def parameter(name: str, shape: Sequence[Dim], dtype: str) -> Tensor:
    """Its variable is spelt as TVM's importers spell it, and the module keeps `name` itself."""
    plain = re.sub(r"\W", "_", name)
    ty = relax.TensorType(current().shape(shape), dtype)
    var = relax.Var(plain if re.match(r"[A-Za-z_]", plain) else f"input_{plain}", ty)
    return Tensor(tuple(shape), dtype, var)


def input_size(text: str, named: Mapping[str, Dim]) -> "Dim | None":
    """The formula `text`, if it is one of `named` sizes that the type of a parameter can hold."""
    try:
        size = formula(text, named.get)
    except Unreadable:
        return None
    return size if isinstance(size, int | Size) and sizes.is_polynomial(size) else None


class State(NamedTuple):
    """A tensor that the model keeps from one call to the next."""

    parameter: Tensor
    initial: Tensor  # a constant
    updated: Tensor


def module(
    inputs: Mapping[str, Tensor],
    outputs: Sequence[tuple[str, Any]],
    state: Mapping[str, State] = {},
    usual_sizes: Mapping[str, str] = {},
) -> tvm.IRModule:
    """`main` returns its one output, or a tuple of them. Each is a tensor or a list of tensors.

    The state is updated last, so a call that fails leaves it as it was.
    """
    builder, returned = current(), set()
    if (places := _places.get()) is not None:
        computed = {name: each for name, each in builder.trace.items() if not each[1].is_constant}
        places.update({name: place for name, (place, _) in computed.items()})
        outputs = [(name, value) for name, (_, value) in computed.items()]

    def expr(value: Any) -> Any:
        """Each output has storage of its own, so that a caller may write to it."""
        if not isinstance(value, Tensor):
            return relax.Tuple([*map(expr, value)])
        own = builder.original(value.expr)
        if not builder.is_own(own) or handle(own) in returned:
            own = _copy(value).expr
        returned.add(handle(own))
        return builder.result(own, value.shape)

    builder.name = "result"
    values = [value for _, value in outputs]
    result = expr(values[0] if len(values) == 1 else values)
    for each in state.values():
        new = each.updated.expr
        builder.assign(each.parameter.var, new if builder.is_own(new) else _copy(each.updated).expr)
    params = [x.var for x in (*inputs.values(), *(each.parameter for each in state.values()))]
    attrs = {
        "global_symbol": "main",
        "num_input": len(params),
        INPUT_NAMES: [*inputs],
        OUTPUT_NAMES: [name for name, _ in outputs],
    }
    if ranges := _ranges(size for x in inputs.values() for size in x.shape):
        attrs[SIZE_RANGES] = ranges
    if usual_sizes:
        attrs[USUAL_SIZES] = dict(usual_sizes)
    if state:
        attrs[STATE_NAMES] = [*state]
    main = relax.Function(params, builder.body(builder.scope, result), is_pure=not state)
    builder.tvm.add_func(main.with_attrs(attrs), "main")
    if state:
        with builder.nested() as scope:
            first = relax.Tuple([expr(_compact(each.initial)) for each in state.values()])
        function = relax.Function([], builder.body(scope, first))
        builder.tvm.add_func(function.with_attr("global_symbol", INITIAL_STATE), INITIAL_STATE)
    return builder.tvm.get()


def _copy(x: Tensor) -> Tensor:
    return compute("copy", x.shape, lambda at, x: x(*at), x)


def _compact(x: Tensor) -> Tensor:
    """An empty cache need not be stored."""
    bits = x.known.reshape(-1).view(f"u{x.known.itemsize}")
    is_uniform = bits.size > 0 and bits.min() == bits.max()
    return layout.full(x.shape, constant(x.known.flat[0], x.dtype), x.dtype) if is_uniform else x


def _ranges(dims: Iterable[Dim]) -> dict[str, list[int]]:
    symbols = sorted(sizes.symbols(*dims), key=lambda atom: atom.serial)
    found = {atom.name: [*sizes.bounds(sizes.of_atom(atom))] for atom in symbols}
    return {name: ends for name, ends in found.items() if ends != [0, sizes.LARGEST]}


def refused(source: str, place: str, error: Exception, advice: str) -> InputError:
    """The error for a node that cannot be imported."""
    if isinstance(error, NeedsNumber):
        advice = "Fixing the sizes of the inputs with --shape, or `shapes=`, may help"
    return InputError(f"cannot import {source}: {place}: {cause(error).rstrip('.')}. {advice}")


def unsupported(source: str, nodes: Iterable[tuple[str, str]], advice: str) -> None:
    """Refuse a model for all these nodes at once. Each is an op and a name."""
    names: dict[str, list[str]] = {}
    for op, name in nodes:
        names.setdefault(op, []).append(name)
    if names:
        listed = ", ".join(
            f"{op} (node `{first}`{f' and {len(rest)} more' if rest else ''})"
            for op, (first, *rest) in sorted(names.items())
        )
        raise InputError(f"cannot import {source}: these ops are not supported: {listed}. {advice}")
