"""Branches, loops, assertions, and arithmetic on Python's numbers."""

from collections.abc import Callable, Sequence
from typing import Any

from relax_cse.frontend.tensors import control, layout, sizes, values
from relax_cse.frontend.tensors.builder import current
from relax_cse.frontend.tensors.control import Step
from relax_cse.frontend.tensors.scalars import OPERATIONS, Real
from relax_cse.frontend.tensors.sizes import Dim
from relax_cse.frontend.tensors.tensor import Tensor
from relax_cse.frontend.torch.registry import cast, converts

Graph = Callable[..., list[Any]]

for _name, _operation in OPERATIONS.items():
    converts(f"python.{_name} python.{_name}_ python.sym_{_name} python._sym_{_name}")(_operation)
converts("python.sym_int")(OPERATIONS["trunc"])
converts("python.sym_sum")(sum)
converts("python.sym_ite")(sizes.select)


@converts("_local_scalar_dense item")
def _item(x: Tensor) -> Any:
    if x.is_float:
        return Real(layout.reshape(x.astype("float64"), ()))
    if x.dtype in ("int64", "uint64"):
        exact = x.astype("float64")
        fits = (exact <= sizes.LARGEST) & (exact >= -sizes.LARGEST)
        values.require_all(fits, "an integer beyond 2**48 cannot be taken out of a tensor")
    return values.integer(x)


@converts("_assert_scalar")
def _assert_scalar(holds: Dim, message: str) -> None:
    current().require(int(holds) if isinstance(holds, bool) else holds, message)


@converts("_assert_async _assert_async.msg")
def _assert_tensor(holds: Tensor, message: str = "an assertion of the model fails") -> None:
    values.require_all(holds.astype("bool"), message)


@converts("sym_constrain_range sym_constrain_range_for_size")
def _constrain(size: Dim, *, min: int | None, max: int | None) -> None:
    for low, high in (min, size), (size, max):
        if low is not None and high is not None:
            current().require(sizes.less_equal(low, high), f"a size must be from {min} to {max}")


@converts("_assert_tensor_metadata")
def _assert_metadata(x: Tensor, shape: Any, strides: Any, dtype: Any) -> None:
    """Every value is held to its type and shape already."""


@converts("higher_order.cond")
def _cond(condition: Any, then: Graph, otherwise: Graph, operands: Sequence[Any]) -> Any:
    truth = values.truth(cast(condition, "bool"))
    return control.branch(truth, lambda: then(*operands), lambda: otherwise(*operands))


@converts("higher_order.while_loop")
def _while_loop(test: Graph, body: Graph, state: Sequence[Tensor], others: Sequence[Any]) -> Any:
    def step(_: Dim, old: list[Tensor]) -> Step:
        new = body(*old, *others)
        return Step(new, (), cast(test(*new, *others)[0], "bool"))

    return control.loop(sizes.LARGEST, state, step, cast(test(*state, *others)[0], "bool"))[0]


@converts("higher_order.scan")
def _scan(body: Graph, state: Sequence[Tensor], rows: Sequence[Tensor], others: Any) -> Any:
    def step(index: Dim, old: list[Tensor]) -> Step:
        results = body(*old, *(layout.row(x, index) for x in rows), *others)
        return Step(results[: len(state)], results[len(state) :])

    last, outputs = control.loop(rows[0].shape[0], state, step)
    return last + outputs


@converts("higher_order.map_impl")
def _map(body: Graph, rows: Sequence[Tensor], others: Sequence[Any]) -> Any:
    return _scan(body, [], rows, others)
