"""Takes the large constants out of a module, so that they are stored with no copy in memory.

They either stay outside, in a file beside the program, or are spliced into what TVM has written
of a module that holds a small stand-in for each.
"""

import ctypes
import math
import os
import struct
import uuid
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from relax_cse.analysis import constants, types
from relax_cse.ir import ffi
from relax_cse.ir.ffi import handle
from relax_cse.ir.program import Program, entry_points
from relax_cse.support import tensor_file
from relax_cse.support.errors import InputError, explained
from relax_cse.support.tensor_file import Stored

SUFFIX = ".safetensors"  # after the whole name of the program, so that no two share a file
FORMAT = 1  # of a manifest
MOST_EMBEDDED = 2**31 - 2**26  # bytes. A linker reaches no further, and code takes some.
_LARGE = 4096  # bytes

# Lists the weights that each function takes last, and the type and checksum of each weight.
Manifest = dict[str, Any]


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
        tensors = {name: _identity(each) for name, each in kept.items()}
        return mod, {"format": FORMAT, "functions": functions, "tensors": tensors}

    def _taking(self, function: relax.Function, used: dict[str, Any]) -> relax.Function:
        params = {name: relax.Var(name, ty) for name, ty in used.items()}
        body = self._replaced(function.body, lambda name, _: params[name])
        return _like(function, [*function.params, *params.values()], body)

    def _replaced(self, root: Any, by: Callable[[str, Any], Any]) -> Any:
        def new(old: Any) -> Any:
            name = self._names.get(handle(old.value)) if is_tensor(old) else None
            return old if name is None else by(name, old.ty)

        return tvm_ffi.structural_map(root, (tvm.ir.GenericConst, new))


def beside(program: str | os.PathLike[str], manifest: Manifest) -> dict[str, list[Any]]:
    """The weights that each function takes, mapped from the file beside the program."""
    if manifest["format"] > FORMAT:
        raise InputError(f"{program} was written by a later release of relax_cse. Upgrade this one")
    path = _file_beside(os.fspath(program))
    if not path.is_file():
        raise InputError(f"{program} keeps its weights in {path}, which is missing")
    with explained(f"cannot read the weights in {path}"):
        found = tensor_file.mapped(path)
    for name, wanted in manifest["tensors"].items():
        if name not in found or _identity(found[name]) != wanted:
            raise InputError(
                f"{path} is damaged, or holds the weights of another program than {program}: "
                f"`{name}` {'differs' if name in found else 'is missing'}"
            )
    tensors = {name: _tensor(found[name]) for name in manifest["tensors"]}
    return {key: [tensors[name] for name in names] for key, names in manifest["functions"].items()}


def _file_beside(program: str) -> Path:
    """Beside the target of a link. Or else beside the link, as where each file is linked apart."""
    named = Path(program + SUFFIX)
    if not os.path.islink(program):
        return named
    resolved = Path(os.path.realpath(program) + SUFFIX)
    return named if named.is_file() and not resolved.is_file() else resolved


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


def _identity(tensor: Stored) -> list[Any]:
    return [tensor.dtype, [*tensor.shape], zlib.crc32(tensor.data)]


def _tensor(each: Stored) -> Any:
    """It is copied only if another tool has written the file again, and moved it."""
    is_aligned = each.data.ctypes.data % tensor_file.ALIGNMENT == 0
    data = (tvm.runtime.from_dlpack if is_aligned else tvm.runtime.tensor)(np.asarray(each.data))
    return data._create_view(each.shape, each.dtype)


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
