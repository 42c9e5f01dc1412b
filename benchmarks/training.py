"""A training step of a small transformer, written by hand for `relax.transform.Gradient`."""

import math

import numpy as np
import torch
import tvm
from tvm import relax
from tvm.relax import op

TOKENS = 64
WIDTH = 128
HIDDEN = 256
LAYERS = 2

# Query, key, value, output, gate, up, down.
_LAYER_SHAPES = [(WIDTH, WIDTH)] * 4 + [(WIDTH, HIDDEN)] * 2 + [(HIDDEN, WIDTH)]
_EPSILON = 1e-5


def arrays() -> list[np.ndarray]:
    """Seeded arguments of the step: the input, the wanted output, then the weights."""
    rng = np.random.default_rng(0)
    data = [rng.standard_normal((TOKENS, WIDTH)) for _ in range(2)]
    weights = [rng.standard_normal(shape) / math.sqrt(shape[0]) for shape in _LAYER_SHAPES * LAYERS]
    return [array.astype("float32") for array in data + weights]


def _norm(x: relax.Expr) -> relax.Expr:
    # Gradient has no rule for rsqrt.
    square = op.mean(x * x, axis=[1], keepdims=True)
    return x / op.sqrt(square + relax.const(_EPSILON))


def _layer(builder: relax.BlockBuilder, x: relax.Var, weights: list[relax.Var]) -> relax.Var:
    query, key, value, output, gate, up, down = weights
    h = builder.emit(_norm(x))
    scores = op.matmul(op.matmul(h, query), op.permute_dims(op.matmul(h, key)))
    attention = op.nn.softmax(scores * relax.const(WIDTH**-0.5))
    x = builder.emit(x + op.matmul(op.matmul(attention, op.matmul(h, value)), output))
    h = builder.emit(_norm(x))
    gated = builder.emit(op.matmul(h, gate))
    return builder.emit(x + op.matmul(gated * op.sigmoid(gated) * op.matmul(h, up), down))


def step(checkpointed: bool) -> tvm.IRModule:
    """A `main` that returns the loss and the gradient of each weight.

    If `checkpointed`, the backward pass computes each layer's activations again.
    """
    x, wanted, *weights = params = [
        relax.Var(f"p{index}", relax.TensorType(array.shape, "float32"))
        for index, array in enumerate(arrays())
    ]
    builder = relax.BlockBuilder()
    with builder.function("loss", params):
        with builder.dataflow():
            for start in range(0, len(weights), len(_LAYER_SHAPES)):
                if checkpointed:
                    x = builder.emit(op.grad.start_checkpoint(x))
                x = _layer(builder, x, weights[start : start + len(_LAYER_SHAPES)])
                if checkpointed:
                    x = builder.emit(op.grad.end_checkpoint(x))
            error = builder.emit(x - wanted)
            loss = builder.emit_output(op.mean(error * error))
        builder.emit_func_output(loss)
    adjoint = relax.transform.Gradient("loss", weights)(builder.get())["loss_adjoint"]
    return tvm.IRModule({"main": adjoint.with_attr("global_symbol", "main")})


def eager_step(x: torch.Tensor, wanted: torch.Tensor, *weights: torch.Tensor) -> tuple:
    """The same step in PyTorch."""

    def norm(x: torch.Tensor) -> torch.Tensor:
        return x / ((x * x).mean(1, keepdim=True) + _EPSILON).sqrt()

    leaves = [weight.detach().requires_grad_() for weight in weights]
    with torch.enable_grad():
        for start in range(0, len(leaves), len(_LAYER_SHAPES)):
            query, key, value, output, gate, up, down = leaves[start : start + len(_LAYER_SHAPES)]
            h = norm(x)
            x = x + ((h @ query) @ (h @ key).T * WIDTH**-0.5).softmax(-1) @ (h @ value) @ output
            h = norm(x)
            x = x + (torch.nn.functional.silu(h @ gate) * (h @ up)) @ down
        loss = ((x - wanted) ** 2).mean()
        return loss.detach(), torch.autograd.grad(loss, leaves)
