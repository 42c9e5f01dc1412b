"""The converters of torch's ops, by name, and what they share.

A converter takes the arguments of the op's schema: the positional ones in order, and the others by
name. Its signature is the list of what it honours: any other argument that is not at its default is
refused. One named `out` is given the dtype that the file states for the first result. One named
`fake` is given the fake tensor of the first operand. A result that
is costly and seldom used may be returned as a function of no arguments.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from relax_cse.frontend.tensors import scalars
from relax_cse.frontend.tensors.scalars import Real
from relax_cse.frontend.tensors.sizes import Size
from relax_cse.frontend.tensors.tensor import Tensor

Converter = TypeVar("Converter", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}
RECURRENT = ("rnn_tanh.input", "rnn_relu.input", "gru.input", "lstm.input")
# These leave the order of equal elements open.
UNSTABLE = ("argsort", "kthvalue", "median", "msort", "sort", "topk")


def converts(names: str) -> Callable[[Converter], Converter]:
    """A name is as in `sum.dim_IntList`, with no `aten.` before it and no `.default` after it."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names.split(), converter))
        return converter

    return register


def op_name(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return str(target).removeprefix("aten.").removesuffix(".default")
    is_higher_order = isinstance(target, torch._ops.HigherOrderOperator)
    return f"{'higher_order' if is_higher_order else 'python'}.{target.__name__}"


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def scalar_dtype(example: Any) -> str:
    if isinstance(example, bool | torch.SymBool):
        return "bool"
    return "int64" if isinstance(example, int | torch.SymInt) else "float64"


def cast(value: Any, dtype: str) -> Tensor:
    """A tensor or a number, as a tensor of this dtype."""
    return value.astype(dtype) if isinstance(value, Tensor) else scalars.as_tensor(value, dtype)


def working_dtype(dtype: str) -> str:
    """torch computes 16-bit floats in float32."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def common_dtype(a: Any, b: Any) -> str:
    """By torch's own rules of promotion."""

    def example(value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.empty([1] * min(value.ndim, 1), dtype=getattr(torch, value.dtype))
        return 1.0 if isinstance(value, Real) else 1 if isinstance(value, Size) else value

    return dtype_name(torch.result_type(example(a), example(b)))


def dense_order(fake: Any) -> list[int] | None:
    """The axes as they lie in storage, if the tensor leaves no gap there and repeats nothing.

    That is read from the sizes of the export, since to ask torch would add a guard on them.
    """
    shape, strides = ([*map(_at_export, each)] for each in (fake.shape, fake.stride()))
    order = sorted(range(fake.ndim), key=lambda axis: -strides[axis])
    expected = 1
    for axis in reversed(order):
        if shape[axis] != 1 and strides[axis] != expected:
            return None
        expected *= shape[axis]
    return order


def _at_export(size: Any) -> int:
    """A size that depends on data had no value then, and any above 1 will do."""
    if isinstance(size, int):
        return size
    expr, known = size.node.expr, size.node.shape_env.backed_var_to_val
    return int(expr.subs({each: known.get(each, 2) for each in expr.free_symbols}))
