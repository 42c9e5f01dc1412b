"""Writes the description of a library, which `artifact/description.py` reads."""

import itertools
import json
import re
from collections.abc import Container, Iterable
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.target import Target

from relax_cse.analysis import types
from relax_cse.artifact.description import FUNCTION, Port
from relax_cse.backend import targets
from relax_cse.ir import ffi
from relax_cse.ir.program import INPUT_NAMES, OUTPUT_NAMES, STATE_NAMES, USUAL_SIZES, entry_points

Facts = dict[str, Any]
Renamed = dict[int, tvm.ir.Var]  # by the handle of each symbol, one with the name to show


def entry(mod: tvm.IRModule) -> str | None:
    """The function that is the model."""
    names = [*entry_points(mod)]
    return "main" if "main" in names else next(iter(names), None)


def ports(function: relax.Function) -> tuple[list[Port], list[Port]]:
    """State is no input. An output that is a tuple counts as its leaves, as in `past.0`."""
    params = function.params[: len(function.params) - len(state(function))]
    names = function.attrs.get(INPUT_NAMES, ())
    if len(names) != len(params):
        names = [param.name for param in params]
    symbols = _symbol_names(function)
    pairs = zip(_distinct(names), params, strict=True)
    inputs = [_port(name, x.ty, symbols) for name, x in pairs]
    names, result = function.attrs.get(OUTPUT_NAMES, ()), function.ret_ty
    if len(names) > 1 and len(names) == len(getattr(result, "fields", ())):
        parts = [*zip(_distinct(names), result.fields, strict=True)]
    else:
        parts = [(str(names[0]) if len(names) == 1 else "output", result)]
    return inputs, [port for name, ty in parts for port in _leaves(name, ty, symbols)]


def state(function: relax.Function) -> list[Port]:
    """The last parameters, which a call updates. `initial_state` gives their first values."""
    names = function.attrs.get(STATE_NAMES, ())
    params = function.params[len(function.params) - len(names) :]
    return [_port(str(name), x.ty, {}) for name, x in zip(names, params, strict=True)]


def _distinct(names: Iterable[str]) -> list[str]:
    """A name that is taken gets the first free suffix, as in `x_1`."""
    given = [*map(str, names)]
    taken, found = {*given}, dict[str, None]()
    for name in given:
        if name in found:
            name = next(x for n in itertools.count(1) if (x := f"{name}_{n}") not in taken)
        taken.add(name)
        found[name] = None
    return [*found]


def _symbol_names(function: relax.Function) -> Renamed:
    """Namesakes are told apart, but a symbol that has a label in the model's file shows that."""
    signature = [*(param.ty for param in function.params), function.ret_ty]
    symbols = {ffi.handle(var): var for var in ffi.collect(signature, tvm.ir.Var)}
    labels = function.attrs.get(USUAL_SIZES, {})
    own = _distinct(var.name for var in symbols.values())
    names = [str(labels.get(name, name)) for name in own]
    shown = {
        name: tvm.ir.Var(name, var.ty) for name, var in zip(names, symbols.values(), strict=True)
    }
    return {key: shown[name] for key, name in zip(symbols, names, strict=True)}


def _leaves(name: str, ty: Any, symbols: Renamed) -> list[Port]:
    if not isinstance(ty, tvm.ir.TupleType):
        return [_port(name, ty, symbols)]
    fields = enumerate(ty.fields)
    return [port for index, field in fields for port in _leaves(f"{name}.{index}", field, symbols)]


def _port(name: str, ty: Any, symbols: Renamed) -> Port:
    if not isinstance(ty, relax.TensorType):
        return Port(name)
    extents = types.extents(ty)
    if extents is None:
        return Port(name, types.dtype_of(ty) or None, None if ty.ndim < 0 else (None,) * ty.ndim)
    texts = (_text(ffi.substitute(each, symbols)) for each in extents)
    shape = tuple(int(text) if text.isdecimal() else text for text in texts)
    return Port(name, types.dtype_of(ty) or None, shape)


def _text(size: tvm.ir.Expr) -> str:
    """A broadcast of sizes that have one label shows as that label."""
    same = tirx.Select, lambda x: x.true_value if x.true_value.same_as(x.false_value) else x
    if isinstance(size := tvm_ffi.structural_map(size, same), tvm.ir.Var):
        return str(size.name)
    return re.sub(r"T\.int64\((-?\d+)\)", r"\1", str(size)).replace("T.", "")


def facts_of(
    source: tvm.IRModule, target: Target, isolated: Container[str] = (), is_reentrant: bool = False
) -> Facts | None:
    if (model := entry(source)) is None:
        return None
    signatures = {
        str(function.attrs.get("global_symbol", name)): _signature(function, name in isolated)
        for name, function in entry_points(source).items()
    }
    symbol = str(source[model].attrs.get("global_symbol", model))
    own = signatures.pop(symbol)
    return {
        "format": 2 if own["state"] else 1,
        "function": symbol,
        **own,
        "other_functions": signatures,
        "reentrant": is_reentrant,
        "device": "cpu" if not targets.is_gpu(target) else target.kind.name,
        "target": str(target.attrs.get("mcpu") or target.attrs.get("arch") or target.kind.name),
        "instructions": targets.instructions(target),
        "tvm": tvm.__version__,
    }


def _signature(function: relax.Function, is_isolated: bool) -> Facts:
    inputs, outputs = ports(function)
    return {"inputs": inputs, "outputs": outputs, "state": state(function), "isolated": is_isolated}


def with_prepared(facts: Facts, count: int) -> Facts:
    """The model's inputs past `count` go through `transform_params`."""
    return facts | {
        "format": 3,
        "inputs": facts["inputs"][:count],
        "prepared": facts["inputs"][count:],
    }


def with_weights(facts: Facts, manifest: Any) -> Facts:
    return facts | {"format": max(facts["format"], 2), "weights": manifest}


def attached(lowered: tvm.IRModule, facts: Facts | None) -> tvm.IRModule:
    """`lowered`, with the function that tells the facts."""
    if facts is None:
        return lowered
    text = tvm.ir.StringImm(json.dumps(facts))
    function = relax.Function([], ffi.typed(relax.SeqExpr([], text), text.ty), text.ty)
    result = lowered.clone()
    result[FUNCTION] = function.with_attr("global_symbol", FUNCTION)
    return result
