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
