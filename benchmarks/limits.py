"""Extreme inputs under caps on memory and time: python -m benchmarks.limits [WORD ...]"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import tvm

import relax_cse
from benchmarks import extremes
from benchmarks.capped import Cost, Failure, in_child, measured
from benchmarks.extremes import Input
from benchmarks.measure import header, row
from relax_cse import MAX_NESTING, Limits
from relax_cse.ir.program import Program
from relax_cse.pipeline import census


class Case(NamedTuple):
    make: Callable[[int], Input]
    size: int


def _case(size: int, make: Callable[..., Input], **options: object) -> Case:
    return Case(partial(make, **options), size)


_graph = partial(_case, 2000, extremes.call_graph)
_nested = partial(_case, MAX_NESTING)
_shared = partial(_case, 500, extremes.tuples, width=2)
_constants = partial(_case, 2 << 30, extremes.constants)

CASES = {
    "bindings": _case(1_000_000, extremes.bindings),
    "calls: chain": _graph(callees=extremes.chain),
    "calls: chain, with a write": _graph(callees=extremes.chain, writes=True),
    "calls: one cycle, with a write": _graph(callees=extremes.cycle, writes=True),
    "calls: mutual, with a write": _graph(callees=extremes.neighbours, writes=True),
    "calls: hub, with a write": _graph(callees=extremes.hub, writes=True),
    "calls: scattered, with a write": _graph(callees=extremes.scattered, writes=True),
    "calls: two equal chains": _case(2000, extremes.equal_functions, towers=2),
    "calls: all equal": Case(lambda size: extremes.equal_functions(size, size), 2000),
    "nesting: equal ifs": _nested(extremes.nested_ifs),
    "nesting: common work, in then": _nested(extremes.common_work, side=0),
    "nesting: common work, in else": _nested(extremes.common_work, side=1),
    "nesting: ifs that write": _nested(extremes.writing_ifs),
    "nesting: idle ifs": _nested(extremes.idle_ifs),
    "nesting: equal closures": _nested(extremes.nested_closures),
    "nesting: inline tuples": _nested(extremes.tuples, width=1, inline=True),
    "shared tuples: bound": _shared(inline=False),
    "shared tuples: inline": _shared(inline=True),
    "shared tuples: returned": _shared(inline=False, use="returned"),
    "shared tuples: passed": _shared(inline=False, use="passed"),
    "constants: equal": _constants(differing=None),
    "constants: distinct": _constants(differing=slice(None)),
    "constants: last byte differs": _constants(differing=slice(-1, None)),
}


def cse(mod: tvm.IRModule) -> tvm.IRModule:
    return relax_cse.EliminateCommonSubexpr()(mod)


def optimize(mod: tvm.IRModule, **limits: int) -> tvm.IRModule:
    result, report = relax_cse.optimize(mod, limits=Limits(**limits))
    if not (report.converged and str(report)):
        raise Failure("it did not converge")
    return result


REFUSALS = {
    "refusal: 513 ifs, CSE": (_case(MAX_NESTING + 1, extremes.nested_ifs), cse),
    "refusal: 513 closures, CSE": (_case(MAX_NESTING + 1, extremes.nested_closures), cse),
    "refusal: 513 inline tuples, CSE": (_shared(inline=True)._replace(size=MAX_NESTING + 1), cse),
    "refusal: 5,000 ifs": (_case(5000, extremes.nested_ifs), optimize),
    "refusal: 512 ifs, depth=100": (CASES["nesting: equal ifs"], partial(optimize, depth=100)),
    "refusal: a million, bindings=999_999": (
        CASES["bindings"],
        partial(optimize, bindings=999_999),
    ),
    "refusal: 2 GiB, constant_bytes=1 << 30": (
        CASES["constants: equal"],
        partial(optimize, constant_bytes=1 << 30),
    ),
}


def calls_in(mod: tvm.IRModule) -> int:
    return sum(census.calls(Program(mod)).values())


def _cost(transform: Callable, mod: tvm.IRModule, left: int) -> Cost:
    transform(extremes.nested_ifs(2).mod)  # a new process has yet to page TVM in
    result, cost = measured(partial(transform, mod))
    if (found := calls_in(result)) != left:
        raise Failure(f"{found} calls are left, not {left}")
    return cost


def _costs(make: Callable[[int], Input], size: int, capped: Callable) -> list[Cost]:
    mod, after_cse, after_optimize = make(size)
    jobs = partial(_cost, cse, mod, after_cse), partial(_cost, optimize, mod, after_optimize)
    return [*map(capped, jobs)]


def _growth(case: Case, scale: float, capped: Callable) -> list[str]:
    size = round(case.size * scale)
    tenth, whole = (capped(partial(_costs, case.make, n, capped)) for n in (size // 10, size))
    cells = [f"{size:,}"]
    for small, large in zip(tenth, whole, strict=True):
        # Under a megabyte, resident memory shows the allocator more than the pass.
        more = f" (x{large.bytes / small.bytes:.1f})" if small.bytes > 1e6 else ""
        cells.append(f"{large.seconds:.3f} (x{large.seconds / small.seconds:.1f})")
        cells.append(f"{large.bytes / 1e6:.0f}{more}")
    return cells


def _refusal(case: Case, transform: Callable) -> list[str]:
    def refuse() -> str:
        try:
            transform(mod)
        except ValueError as error:
            return str(error).rpartition(": ")[2]
        raise Failure("it was not refused")

    mod = case.make(case.size).mod
    message, cost = measured(refuse)
    return [f"{cost.seconds * 1e3:.1f}", f"{cost.bytes / 1e6:.0f}", message]


def _table(titles: list[str], jobs: dict[str, Callable[[], list[str]]], words: list[str]) -> bool:
    """Whether all the chosen jobs passed."""
    chosen = [name for name in jobs if not words or any(word in name for word in words)]
    if chosen:
        header(*titles)
    passed = True
    for name in chosen:
        try:
            row(name, *jobs[name]())
        except Failure as failure:
            row(name, f"FAILED: {failure}")
            passed = False
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.limits")
    parser.add_argument("words", nargs="*", help="run only the cases whose names hold one of these")
    parser.add_argument("--scale", type=float, default=1, help="of each size but a refusal's")
    parser.add_argument("--seconds", type=int, default=300, help="the cap on processor time")
    parser.add_argument("--gigabytes", type=int, default=6, help="the cap on address space")
    args = parser.parse_args()
    if unknown := [w for w in args.words if not any(w in name for name in CASES | REFUSALS)]:
        parser.error(f"no case has `{unknown[0]}` in its name")
    capped = partial(in_child, seconds=args.seconds, memory=args.gigabytes << 30)
    growth = {name: partial(_growth, case, args.scale, capped) for name, case in CASES.items()}
    refusals = {name: partial(capped, partial(_refusal, *each)) for name, each in REFUSALS.items()}
    titles = ["Case", "Size", "CSE (s)", "CSE (MB)", "optimize (s)", "optimize (MB)"]
    passed = _table(titles, growth, args.words)
    passed &= _table(["Case", "ms", "MB", "Message"], refusals, args.words)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
