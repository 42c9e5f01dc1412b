"""Which features a program has, and which rules fire on it."""

import numpy as np
import tvm
from tvm import relax

_CHAINS = {
    "reshape chain": {"reshape", "flatten", "expand_dims", "squeeze"},
    "permute chain": {"permute_dims"},
}
_BY_LABEL = {
    "If": "if",
    "Function": "closure",
    "Tuple": "tuple",
    "TupleGetItem": "tuple field",
    "ShapeExpr": "bound shape",
    "GenericConst": "bound constant",
    "alias": "alias",
    "call": "call",
    "match_cast": "match_cast",
    "call_tir": "kernel",
    "call_tir_inplace": "in-place write",
    "call_pure_packed": "random draw",
    "memory.view": "explicit view",
    "memory.kill_tensor": "kill",
    "print": "print",
    "assert_op": "assert",
}
_ODDITIES = {
    "NaN": np.isnan,
    "infinity": np.isinf,
    "negative zero": lambda data: (data == 0) & np.signbit(data),
}
FEATURES = [
    *_CHAINS,
    *_BY_LABEL.values(),
    *_ODDITIES,
    *("dataflow block", "plain block", "nested if", "callee", "recursion", "packed call"),
    *("symbolic shape", "three dtypes", "failing check"),
]


def features(subject):
    bindings = subject.bindings
    found = {each for entry in bindings.values() for each in _features(entry, bindings)}
    types = (entry.binding.var.ty for entry in bindings.values())
    tensors = [ty for ty in types if isinstance(ty, relax.TensorType)]
    tests = {
        "symbolic shape": any(
            relax.Var in map(type, getattr(ty.shape, "values", ())) for ty in tensors
        ),
        "three dtypes": len({str(ty.dtype.dtype) for ty in tensors}) >= 3,
        "failing check": any(each.failed for each in subject.outcomes),
    }
    return (found - {None}) | {name for name, holds in tests.items() if holds}


def _features(entry, bindings):
    yield _BY_LABEL.get(entry.label)
    yield "dataflow block" if entry.in_dataflow else "plain block"
    if entry.label == "If" and any(bindings[each].label == "If" for each in entry.owners):
        yield "nested if"
    if entry.label == "call":
        yield _kind_of_callee(entry)
    args = list(entry.value.args) if isinstance(entry.value, relax.Call) else [entry.value]
    for arg in args:
        if isinstance(arg, tvm.ir.GenericConst) and isinstance(arg.ty, relax.TensorType):
            yield from (name for name, test in _ODDITIES.items() if test(arg.value.numpy()).any())
    for name, ops in _CHAINS.items():
        if entry.label in ops and getattr(bindings.get(args[0].name), "label", "") in ops:
            yield name


def _kind_of_callee(entry):
    callee = entry.value.op
    if isinstance(callee, relax.ExternFunc):
        return "packed call"
    name = callee.name if isinstance(callee, relax.Var) else callee.name_hint
    if name in (entry.function, *entry.owners):
        return "recursion"
    return "callee" if name.startswith("f") else None


def rules(subject, name, result, decisions):
    """What the pass called `name` did."""
    found = {
        f"rule {each.rule}" if each.merged else f"refusal, {each.reason.name}" for each in decisions
    }
    return found if result.same_as(subject.mod) else {*found, name}
