"""What must hold of a module before the first pass, and after each."""

from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from relax_cse.analysis import types
from relax_cse.analysis.module import Analysis
from relax_cse.ir.ffi import items, structural_equal
from relax_cse.ir.program import Program, is_public
from relax_cse.ir.read import MAX_NESTING
from relax_cse.ir.survey import survey
from relax_cse.ir.type_graph import INTRACTABLE, paths
from relax_cse.pipeline import census
from relax_cse.pipeline.well_formed import diagnostic
from relax_cse.support.arguments import count

_QUICK_TO_READ = 10_000  # bindings. Up to this many are read before a refusal, for exact figures.


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The most that a module may hold."""

    bindings: int = 10_000_000
    depth: int = MAX_NESTING
    """Of nested ifs and local functions. It cannot be raised."""
    constant_bytes: int = 64 << 30

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            count(name, value)
        if self.depth > MAX_NESTING:
            raise ValueError(f"depth must be at most {MAX_NESTING}, not {self.depth}")


def excess(mod: tvm.IRModule, limits: Limits) -> str | None:
    """A limit that a large module is over, if that shows before it is read."""
    for bindings, depth in survey(mod):
        if bindings > _QUICK_TO_READ and (found := _first_over(limits, bindings, depth)):
            return f"it has at least {found}"
    return None


def fault(
    analysis: Analysis, limits: Limits, original: Program, last: Program | None
) -> str | None:
    """What is wrong with a module that passes have made of `original`, by way of a sound `last`."""
    program = analysis.program
    return (
        _over_limit(program, limits) or _ill_formed(program, last) or _interface(original, program)
    )


def _over_limit(program: Program, limits: Limits) -> str | None:
    depth = max(map(census.depth, program.graphs.values()), default=0)
    found = _first_over(limits, census.bindings(program), depth, census.constant_bytes(program))
    return found and f"it has {found}"


def _first_over(limits: Limits, bindings: int, depth: int, constant_bytes: int = 0) -> str | None:
    for what, found, limit in (
        ("bindings", bindings, limits.bindings),
        ("levels of nesting", depth, limits.depth),
        ("bytes of constants", constant_bytes, limits.constant_bytes),
    ):
        if found > limit:
            return f"{found:,} {what}, and the limit is {limit:,}"
    return None


def _ill_formed(program: Program, last: Program | None) -> str | None:
    found = diagnostic(program, last)
    return None if found is None else f"it is not well-formed: {found[:1000]}"


def _interface(original: Program, program: Program) -> str | None:
    for name, old in sorted(original.functions.items()):
        new: Any = program.functions.get(name)
        if not is_public(name, old) or old.same_as(new):
            continue
        if type(new) is not type(old):
            return f"public function `{name}` is gone"
        symbol = old.attrs.get("global_symbol")
        if symbol is not None and new.attrs.get("global_symbol") != symbol:
            return f"public function `{name}` is no longer exported as `{symbol}`"
        if isinstance(old, relax.Function) and (change := _signature_change(old, new)):
            return f"public function `{name}` {change}"
        if len(old.params) != len(new.params):
            return f"public function `{name}` has other parameters"
    return None


def _signature_change(old: Any, new: Any) -> str | None:
    names = [[str(param.name) for param in items(each.params)] for each in (old, new)]
    if names[0] != names[1]:
        return f"took ({', '.join(names[0])}), and now takes ({', '.join(names[1])})"
    before, after = ([param.ty for param in items(each.params)] for each in (old, new))
    # A function type defines its symbols, so a pass is free to make them anew.
    if not all(map(types.are_identical, before, after)):
        if _is_intractable(old, new) or not structural_equal(
            *(relax.FuncType(each, relax.TupleType([])) for each in (before, after))
        ):
            return "has parameters of other types"
        is_kept = relax.FuncType(before, old.ret_ty).is_base_of(relax.FuncType(after, new.ret_ty))
    else:
        is_kept = types.can_stand_for(new.ret_ty, old.ret_ty)
    if is_kept:
        return None
    if _is_intractable(old, new):
        return "returns another type"
    return f"returned {old.ret_ty}, and now returns {new.ret_ty}"


def _is_intractable(*functions: Any) -> bool:
    """Whether TVM can neither compare their types nor print them."""
    return any(paths(each.ty) > INTRACTABLE for each in functions)
