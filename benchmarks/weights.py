"""A token through layers with weights of several kinds: python -m benchmarks.weights"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import tvm
from tvm import relax, te
from tvm.relax import op

import relax_cse
from benchmarks.measure import best_seconds_in_bursts, header, row
from relax_cse.runtime import threads

WIDTH, LAYERS, GROUP = 2048, 8, 32


class Layers:
    """Each method gives a weight with a row for each output, and its values."""

    def __init__(self, are_constant: bool) -> None:
        self.builder, self.rng = relax.BlockBuilder(), np.random.default_rng(0)
        self.params: dict[Any, np.ndarray] = {}
        self._are_constant = are_constant

    def stored(self, array: np.ndarray) -> Any:
        if self._are_constant:
            return relax.const(tvm.runtime.tensor(array))
        ty = relax.TensorType(array.shape, array.dtype.name)
        self.params[var := relax.Var(f"w{len(self.params)}", ty)] = array
        return var

    def floats(self, dtype: Any) -> tuple[Any, np.ndarray]:
        values = (self.rng.standard_normal((WIDTH, WIDTH), "float32") / WIDTH**0.5).astype(dtype)
        weight = self.stored(values)
        return weight if dtype == "float32" else op.astype(weight, "float32"), values

    def four_bits(self) -> tuple[Any, np.ndarray]:
        words = self.rng.integers(0, 1 << 32, (WIDTH, WIDTH // 8), "uint32")
        scales = self.rng.random((WIDTH, WIDTH // GROUP), "float32") / 100

        def dequantise(words: te.Tensor, scales: te.Tensor) -> te.Tensor:
            def element(i: Any, k: Any) -> Any:
                number = words[i, k // 8] >> (k % 8 * 4).astype("uint32") & 15
                return (number.astype("float32") - 7.5) * scales[i, k // GROUP]

            return te.compute((WIDTH, WIDTH), element)

        numbers = (words[..., None] >> np.arange(0, 32, 4) & 15).reshape(WIDTH, WIDTH)
        weight = self.builder.emit_te(dequantise, self.stored(words), self.stored(scales))
        return weight, (numbers - 7.5) * scales.repeat(GROUP, 1)


FORMS: dict[str, Callable[[Layers], tuple[Any, np.ndarray]]] = {
    "float32": lambda layers: layers.floats("float32"),
    "Legalised before `build`": lambda layers: layers.floats("float32"),
    "float16": lambda layers: layers.floats("float16"),
    "bfloat16": lambda layers: layers.floats(ml_dtypes.bfloat16),
    "4-bit, in groups of 32": Layers.four_bits,
}


def job(form: str, are_constant: bool, tokens: int) -> Callable[[], object]:
    """It is first held to NumPy."""
    layers = Layers(are_constant)
    x = value = relax.Var("x", relax.TensorType((tokens, WIDTH), "float32"))
    given = wanted = layers.rng.standard_normal((tokens, WIDTH), "float32")
    with layers.builder.function("main"):
        with layers.builder.dataflow():
            for _ in range(LAYERS):
                weight, values = FORMS[form](layers)
                value = layers.builder.emit(op.nn.relu(op.linear(value, weight)))
                wanted = np.maximum(wanted @ values.astype("float64").T, 0)
            result = layers.builder.emit_output(value)
        layers.builder.emit_func_output(result, [x, *layers.params])
    mod = layers.builder.get()
    mod = relax.transform.LegalizeOps()(mod) if form.startswith("Legalised") else mod
    main = relax.VirtualMachine(relax_cse.build(mod), tvm.cpu())["main"]
    call = functools.partial(main, *map(tvm.runtime.tensor, (given, *layers.params.values())))
    np.testing.assert_allclose(call().numpy(), wanted, atol=1e-4 * wanted.max())
    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1)
    tokens = parser.parse_args().tokens
    threads.configure(None)
    jobs = [job(form, is_known, tokens) for form in FORMS for is_known in (False, True)]
    times = np.reshape(best_seconds_in_bursts(jobs, 5), (-1, 2))
    header("Weights", "As parameters (ms)", "Over float32", "As constants (ms)", "Over float32")
    for form, own in zip(FORMS, times, strict=True):
        pairs = ((f"{1e3 * a:.2f}", f"{a / b:.2f}") for a, b in zip(own, times[0], strict=True))
        row(form, *(cell for pair in pairs for cell in pair))


if __name__ == "__main__":
    main()
