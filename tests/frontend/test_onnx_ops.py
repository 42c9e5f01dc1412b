"""Each op gives ONNX Runtime's results, with every dynamic size at 0, at 1 and above."""

import itertools
import re

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

import relax_cse
from relax_cse.frontend.onnx import reader  # noqa: F401  (registers the converters)
from relax_cse.frontend.onnx.registry import CONVERTERS
from relax_cse.support.isolation import ChildError, isolated
from tests.frontend.onnx_cases import CASES, FINITE
from tests.frontend.test_onnx import model
from tests.support.modes import in_ci
from tests.sweeps.verdicts import difference, runner

VALUES = {
    "": lambda rng, shape: rng.standard_normal(shape),
    "integer": lambda rng, shape: rng.integers(-100, 100, shape),
    "box": lambda rng, shape: rng.integers(-2, 14, shape) / 2,
    "hundreds": lambda rng, shape: rng.uniform(100, 200, shape),
    "index": lambda rng, shape: rng.integers(-1, 1, shape),
    "large": lambda rng, shape: rng.choice([4e4, -4e4, 255.9, -129.5, 3e9, -1e19, 7e4], shape),
    "nonzero": lambda rng, shape: rng.choice([-7, -1, 1, 3], shape),
    "one": lambda _, shape: np.ones(shape),
    "scale": lambda rng, shape: rng.uniform(0.1, 1, shape),
    "small": lambda rng, shape: rng.integers(0, 3, shape),
    "tiny": lambda rng, shape: rng.uniform(0.004, 0.01, shape),
    "zero": lambda _, shape: np.zeros(shape),
}
INPUT = re.compile(r"(\w+)(?::(\w+))?\[([\w,]*)\](?:<(\w+)>)?")


def model_of(inputs, nodes):
    params = (
        f"{dtype or 'float'}{shape and f'[{shape}]'} {name}" for name, dtype, shape, _ in inputs
    )
    outputs = (f"float {name}" for name in sorted({*re.findall(r"\by\d?\b", nodes)}))
    text = f"g ({', '.join(params)}) => ({', '.join(outputs)}) {{ {nodes} }}"
    made = model(text, '"" : 21, "com.microsoft" : 1')
    for output in made.graph.output:
        output.ClearField("type")
    return made


def calls(inputs, is_finite):
    """Each is the arrays by name. The last few have NaNs and infinities."""
    rng = np.random.default_rng(0)
    symbols = sorted({n for *_, shape, _ in inputs for n in shape.split(",") if n.isalpha()})
    choices = [*itertools.product(*([1, 5] if n.isupper() else [0, 1, 5] for n in symbols))]
    for number, chosen in enumerate(choices + choices[-1:] * 4):
        sizes, arrays = dict(zip(symbols, chosen, strict=True)), {}
        for name, dtype, shape, kind in inputs:
            dtype = {"": "float32", "double": "float64"}.get(dtype, dtype)
            shape = [sizes[n] if n in sizes else int(n) for n in shape.split(",") if n]
            kind = kind or {"b": "small", "f": ""}.get(dtype[0], "integer")
            arrays[name] = np.array(VALUES[kind](rng, shape)).astype(dtype)
        first = next(iter(arrays.values()))
        if number > len(choices) and first.dtype.kind == "f" and first.size and not is_finite:
            first.flat[first.size * 3 // 4] = [np.nan, np.inf, -np.inf][number % 3]
        yield arrays


def answers(given):
    """ONNX Runtime's, or None where it fails. It crashes on some empty tensors."""

    def job():
        onnxruntime.set_default_logger_severity(4)
        peer = onnxruntime.InferenceSession("m.onnx")
        for arrays in given[len(found) :]:
            try:
                yield peer.run(None, arrays)
            except Exception:
                yield None

    found = []
    while len(found) < len(given):
        try:
            found.extend(isolated(job, 60))
        except ChildError as error:
            assert "crashed" in str(error), error
            found.append(None)
    return found


def by_onnx(made, arrays):
    try:
        with np.errstate(all="ignore"):
            return ReferenceEvaluator(made).run(None, arrays)
    except Exception:
        return []


def ops_of(case):
    return re.findall(r"= (?:com.microsoft.)?([A-Z]\w+)[(<]", case)


def test_every_converter_has_a_case():
    """The rest draw random numbers, take optionals, or are of another opset than the cases."""
    others = """BitCast CumProd Expm1 Log1p MatMulNBits Optional OptionalGetElement
    OptionalHasElement RandomNormal RandomNormalLike RandomUniform RandomUniformLike Scatter
    SequenceConstruct SequenceEmpty TensorScatter Upsample"""
    tested = {op for case in CASES for op in ops_of(case)}
    assert {op for _, op in CONVERTERS} - tested == {*others.split()}


@pytest.mark.parametrize(
    "case",
    in_ci(CASES, 9, "Einsum", "ReduceMean", "ConvTranspose", "sampling_ratio=0", "Cast<to=5>"),
    ids=lambda case: "-".join(op for op in ops_of(case) if op != "Constant"),
)
def test_op(case):
    signature, nodes = case.removesuffix(FINITE).split(" -> ", 1)
    onnx.save(made := model_of(inputs := INPUT.findall(signature), nodes), "m.onnx")
    run, given, problems = (
        runner(relax_cse.load("m.onnx")),
        [*calls(inputs, case.endswith(FINITE))],
        [],
    )
    pairs = [pair for pair in zip(given, answers(given), strict=True) if pair[1] is not None]
    assert len(pairs) >= 3
    for arrays, wanted in pairs:
        try:
            found = run(*arrays.values())
            problem = difference(found, wanted, 1e-4, 1e-5)
        except (ValueError, RuntimeError) as error:
            found, problem = [], str(error)
        # What a NaN does to an extreme depends, in ONNX Runtime, on where it lies. NumPy decides.
        is_finite = all(np.isfinite(each).all() for each in arrays.values())
        if problem and (is_finite or difference(found, by_onnx(made, arrays), 1e-4, 1e-5)):
            shapes = [each.shape for each in arrays.values()]
            problems.append(f"{shapes}{'' if is_finite else ', not finite'}: {problem}")
    assert not problems, "\n".join(problems)
