"""Takes the large constants out of a module, so that they are stored with no copy in memory.

They stay outside, in a file beside the program, or are fetched by a function of a library. In text,
they take the places of small stand-ins.
"""

import ctypes
import math
import struct
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from relax_cse.analysis import constants, types
from relax_cse.artifact import tensor_file
from relax_cse.artifact.tensor_file import Stored
from relax_cse.artifact.weights import FORMAT, SUFFIX, Manifest, identity
from relax_cse.ir import ffi
from relax_cse.ir.ffi import handle
from relax_cse.ir.program import Program, entry_points
from relax_cse.support.errors import InputError

MOST_EMBEDDED = 2**31 - 2**26  # bytes. A linker reaches no further, and code takes some.
_LARGE = 4096  # bytes


class Weights:
    """The large constants of a module. Equal ones count once, as in TVM's own pool."""

    def __init__(self, mod: tvm.IRModule) -> None:
        self._mod, self._program = mod, Program(mod)
        numbers = constants.ConstantNumbers()
        self._names: dict[int, str] = {}  # by the handle of a tensor
        self._tensors: dict[str, Any] = {}
        self._used: dict[str, dict[str, Any]] = {}  # by each function, with their types
        for function, graph in sorted(self._program.graphs.items()):
            for node in graph.literals:
                if node.is_tensor_constant and _is_large(tensor := node.expr.value):
                    first = numbers.of(tensor)
                    name = self._names.setdefault(first, f"weight_{len(self._tensors)}")
                    self._names[handle(tensor)] = name
                    self._tensors.setdefault(name, tensor)
                    self._used.setdefault(function, {})[name] = node.expr.ty
        self.size = sum(stored(each).data.size for each in self._tensors.values())

    def stay_outside(self, wanted: bool | None) -> bool:
        return self.size > MOST_EMBEDDED if wanted is None else wanted

    def with_stand_ins(self) -> tuple[tvm.IRModule, dict[bytes, Any]]:
        """A module that is fit only to be written, and the tensor for each stand-in's record."""
        small = {name: stand_in() for name in self._tensors}
        mod = self._mod.clone()
        for function in self._used:
            mod[function] = self._replaced(
                mod[function], lambda name, ty: tvm.ir.GenericConst(small[name], ty)
            )
        return mod, {b"".join(record(small[name])): x for name, x in self._tensors.items()}

    def written_beside(self, program: Path) -> tuple[tvm.IRModule, Manifest]:
        """Gives the module that takes them as arguments. What it calls itself keeps its own."""
        graphs = self._program.graphs.values()
        called = {self._program.resolve(node).name for each in graphs for node in each.globals}
        taken = {n: self._used.get(n, {}) for n in entry_points(self._mod) if n not in called}
        mod = self._mod.clone()
        for function, used in taken.items():
            _replace(mod, function, self._taking(mod[function], used))
        kept = {name: stored(self._tensors[name]) for used in taken.values() for name in used}
        tensor_file.write(Path(f"{program}{SUFFIX}"), kept)
        functions = {function: [*used] for function, used in taken.items()}
        tensors = {name: identity(each) for name, each in kept.items()}
        return mod, {"format": FORMAT, "functions": functions, "tensors": tensors}

    def fetched_by(self, packed: str) -> tuple[tvm.IRModule, list[tvm.runtime.Tensor]]:
        """A lowered module that gets weight number `i` of the list by the call `packed(i)`."""
        mod, numbers = self._mod.clone(), {name: at for at, name in enumerate(self._tensors)}
        for name, used in self._used.items():
            variables = {weight: relax.Var(weight, ty) for weight, ty in used.items()}
            calls = (
                ffi.make_call(x.ty, relax.ExternFunc(packed), [numbers[weight]], None, [x.ty], None)
                for weight, x in variables.items()
            )
            fetches = relax.BindingBlock([*map(relax.VarBinding, variables.values(), calls)])
            body = self._replaced(mod[name].body, lambda weight, _: variables[weight])  # noqa: B023
            whole = ffi.typed(relax.SeqExpr([fetches, *body.blocks], body.body), body.ty)
            mod[name] = _like(mod[name], mod[name].params, whole)
        return mod, [*self._tensors.values()]

    def _taking(self, function: relax.Function, used: dict[str, Any]) -> relax.Function:
        params = {name: relax.Var(name, ty) for name, ty in used.items()}
        body = self._replaced(function.body, lambda name, _: params[name])
        return _like(function, [*function.params, *params.values()], body)

    def _replaced(self, root: Any, by: Callable[[str, Any], Any]) -> Any:
        def new(old: Any) -> Any:
            name = self._names.get(handle(old.value)) if is_tensor(old) else None
            return old if name is None else by(name, old.ty)

        return tvm_ffi.structural_map(root, (tvm.ir.GenericConst, new))


def attached(mod: tvm.IRModule, weights: dict[str, list[Any]]) -> tvm.IRModule:
    """With constants again in place of the last parameters."""
    mod = mod.clone()
    for name, tensors in weights.items():
        function = mod[name]
        count = len(function.params) - len(tensors)
        pairs = zip(function.params[count:], tensors, strict=True)
        body = ffi.substitute(function.body, {handle(p): _constant(x, p) for p, x in pairs})
        _replace(mod, name, _like(function, function.params[:count], body))
    return mod


def stand_in() -> Any:
    return tvm.runtime.tensor(np.frombuffer(uuid.uuid4().bytes, "uint8"))


def check_found(tensors: dict[bytes, Any], records: Iterable[bytes]) -> None:
    """A stand-in that is not among the `records` of what TVM wrote would ship as the weight."""
    if lost := tensors.keys() - records:
        raise RuntimeError(
            f"the places of {len(lost)} of {len(tensors)} weights were not found in what TVM "
            "wrote. Keep the weights outside the program"
        )


def record(tensor: Any) -> Iterable[Any]:
    """A tensor as TVM stores it: a header, and its bytes where they lie."""
    dtype, (_, shape, data) = tensor.dtype, stored(tensor)
    fields = 1, 0, len(shape), dtype.type_code, dtype.bits, dtype.lanes, *shape, data.size
    return struct.pack(f"<QQiiiBBH{len(shape)}qq", 0xDD5E40F096B4A13F, 0, *fields), data


def stored(tensor: Any) -> Stored:
    """Its bytes are valid while `tensor` lives."""
    size = math.prod(tensor.shape) * types.bits(tensor.dtype) // 8
    data = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(tensor.data_ptr()))
    return Stored(str(tensor.dtype), tuple(tensor.shape), data)


def is_tensor(constant: Any) -> bool:
    return isinstance(constant.value, tvm_ffi.Tensor)


def _is_large(tensor: Any) -> bool:
    is_plain = str(tensor.dtype) in tensor_file.DTYPES and constants.is_readable(tensor)
    return is_plain and math.prod(tensor.shape) * types.bits(tensor.dtype) >= 8 * _LARGE


def _constant(tensor: Any, param: relax.Var) -> Any:
    wanted = types.dtype_of(param.ty), (*(types.static_extents(param.ty) or ()),)
    if wanted != (str(tensor.dtype), tuple(tensor.shape)):
        raise InputError(f"the parameter `{param.name}` does not have the type of its weight")
    return tvm.ir.GenericConst(tensor, param.ty)


def _like(function: relax.Function, params: Any, body: Any) -> relax.Function:
    untyped = ffi.make_sequence(body.blocks, body.body, body.span)
    return ffi.function_like(function, params, untyped, body.ty, function.ret_ty)


def _replace(mod: tvm.IRModule, name: str, function: relax.Function) -> None:
    """Its global variable has its type, and so is replaced too."""
    del mod[name]
    mod.update_func(ffi.typed(tvm.ir.GlobalVar(name), function.ty), function)
