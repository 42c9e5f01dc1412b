"""Short TVMScript: the boilerplate that nearly every test module has, written once."""

import inspect
import re
import textwrap
from unittest import mock

import tvm
import tvm.script.parser.relax
import tvm_ffi
from tvm import relax

import relax_cse

_KERNELS = """
@T.prim_func(private=True, s_tir=True)
def inc(A: T.Buffer((4,), "float32")):
    for i in range(4):
        A[i] = A[i] + T.float32(1)

@T.prim_func(private=True, s_tir=True)
def twice(A: T.Buffer((4,), "float32"), B: T.Buffer((4,), "float32")):
    for i in range(4):
        with T.sblock("b"):
            v = T.axis.spatial(4, i)
            B[v] = A[v] * T.float32(2)
"""
_TYPES = {
    "V": 'R.Tensor((4,), "float32")',
    "M": 'R.Tensor((2, 3), "float32")',
    "INTS": 'R.Tensor((4,), "int32")',
    "FLAG": 'R.Tensor((), "bool")',
    "VAGUE": 'R.Tensor(ndim=1, dtype="float32")',
}


def module(source):
    """A module of the functions in `source`, with the kernels `inc` and `twice` if it uses them.

    A `def` with no decorator is an `R.function`, and the names in `_TYPES` stand for types.
    `bump(t)` adds one to `t` in place. `n` and `m` are symbolic sizes for parameters.
    """
    lines = []
    for line in textwrap.dedent(source).strip("\n").splitlines():
        if (found := re.match(r"( *)def ", line)) and not (lines and "@" in lines[-1]):
            lines.append(f"{found[1]}@R.function")
        lines.append(line)
    body = "\n".join(lines)
    body = re.sub(r"(?m)(^ *|; )(R.call_packed)", r"\1_ = \2", body)
    body = re.sub(
        r"\bbump\((\w+|[\w.]+\([^()]*\))\)",
        r"R.call_tir_inplace(Module.inc, (\1,), [0], out_ty=V)",
        body,
    )
    body = re.sub(rf"\b({'|'.join(_TYPES)})\b", lambda found: _TYPES[found[1]], body)
    sizes = "" if re.search(r"\bn\b.* = T.int64", body) else 'n = TypeVar("n")\nm = TypeVar("m")\n'
    header = f"{sizes}@I.ir_module\nclass Module:\n"
    kernels = _KERNELS if re.search(r"Module\.(inc|twice)", body) else ""  # slow to parse
    with mock.patch.object(inspect, "getouterframes", _outer_frames):
        return tvm.script.from_source(header + textwrap.indent(f"{kernels}\n{body}\n", "    "))


def _outer_frames(frame, context=1):
    """TVMScript asks for these at each `def`, and reads the source of only the nearest three.

    Finding the source of all the others would take longer than the parsing.
    """
    frames = []
    while frame:
        code = frame.f_code
        if len(frames) < 3 and not code.co_filename.startswith("<"):
            place = inspect.getframeinfo(frame, context)
        else:
            place = code.co_filename, frame.f_lineno, code.co_name, None, None
        frames.append(inspect.FrameInfo(frame, *place))
        frame = frame.f_back
    return frames


def apply(mod, **options):
    """Run the pass, check what must always hold, and return the result with the decisions."""
    transform = relax_cse.EliminateCommonSubexpr(**options)
    snapshot = tvm.ir.save_json(mod)
    with relax_cse.record_decisions() as decisions:
        result = transform(mod)
    assert tvm.ir.save_json(mod) == snapshot, "the input was mutated"
    relax.analysis.well_formed(result)
    assert result.same_as(mod) != any(decision.merged for decision in decisions)
    assert transform(result).same_as(result), "a second run changed the module"
    return result, decisions


def check(before, expected, **options):
    """The pass turns `before` into `expected`."""
    result, _ = apply(module(before), **options)
    tvm.ir.assert_structural_equal(result, module(expected))
    assert not tvm_ffi.structural_equal(result, module(before))


def check_lines(source, **options):
    """As `check`, in one listing: a line `old  #> new` is expected to change."""
    before = re.sub(r"  #> .*", "", source)
    expected = re.sub(r"(?m)^( *).*  #> ", r"\1", source)
    check(before, expected, **options)


def check_kept(source, *reasons, **options):
    """The pass changes nothing, and refuses exactly as many twins as there are `reasons`."""
    mod = module(source)
    result, decisions = apply(mod, **options)
    assert result.same_as(mod), "\n".join(map(str, decisions))
    assert tuple(decision.reason for decision in decisions) == reasons
    return decisions
