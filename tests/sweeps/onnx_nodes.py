"""ONNX's node tests, from the installed package, on the types that NumPy has."""

import copy
import functools
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import relax_cse.frontend.onnx.reader  # noqa: F401  (once, and not in each child)
from tests.sweeps.verdicts import RIGHT, SKIPPED, Verdict, in_child, judge_file


def _array(value):
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    is_plain = isinstance(value, np.ndarray | np.generic) and value.dtype.isbuiltin == 1
    return value if is_plain and value.dtype.kind in "biuf" else None


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = collect_testcases()
    found = {}
    for case in every:
        calls = [[[*map(_array, part)] for part in call] for call in case.data_sets]
        if all(each is not None for call in calls for part in call for each in part):
            found[case.name] = case, calls
    return found


def op_of(name):
    case, _ = cases().get(name.partition("_expanded")[0], cases()[name])
    return case.model.graph.node[0].op_type


def _with_unnamed_sizes(model, calls):
    """Operands that give axes or shapes are vectors of integers, and keep their lengths."""
    for each in model.graph.input:
        tensor = each.type.tensor_type
        if len(tensor.shape.dim) > 1:
            for dim in tensor.shape.dim:
                dim.Clear()
    return calls


def _with_constants(model, calls):
    """Every input but the first becomes a weight, as in real models."""
    (inputs, outputs), *_ = calls
    for each, value in zip(model.graph.input[1:], inputs[1:], strict=False):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), each.name))
    return [(inputs[:1], outputs)]


VARIANTS = {
    "plain": lambda _, calls: calls,
    "dynamic": _with_unnamed_sizes,
    "constant": _with_constants,
}


def judge(name, variant="plain"):
    case, calls = cases()[name]

    def job(folder):
        model = copy.deepcopy(case.model)
        own = VARIANTS[variant](model, calls)
        onnx.save(model, folder / "m.onnx")
        is_half = any(x.dtype == "float16" for x in calls[0][1])
        rtol, atol = (4e-3, 1e-3) if is_half else (case.rtol, max(case.atol, 1e-6))
        return judge_file(folder / "m.onnx", own, rtol, atol)

    verdict = in_child(job)
    if op_of(name) == "Bernoulli" and verdict.kind in (RIGHT, "wrong"):
        return Verdict(SKIPPED, "its expected values are one draw of NumPy's")
    return verdict
