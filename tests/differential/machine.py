"""Runs a module as TVM does: its lowering, LLVM's kernels and its virtual machine.

Random programs have few distinct kernels, so each is compiled only once in a process. The virtual
machine then finds it among the global functions.
"""

import contextlib

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from tests.differential.outcome import CheckFailed, Host, observe

_PRINT = "relax.run.print"
_compiled = {}


def compiled(kernel):
    kernel = kernel.with_attr("global_symbol", "kernel")
    key = tvm_ffi.StructuralKey(kernel)
    if key not in _compiled:
        _compiled[key] = tvm.tirx.build(tvm.IRModule({"kernel": kernel}), "llvm")
    return _compiled[key]["kernel"]


def call_kernel(kernel, arrays):
    """The last array is the destination."""
    given = [tvm.runtime.tensor(each) if isinstance(each, np.ndarray) else each for each in arrays]
    compiled(kernel)(*given)
    arrays[-1][...] = given[-1].numpy()


def copy(mod):
    """A run may write to the constants, which an executable shares with its module."""
    return tvm.ir.load_json(tvm.ir.save_json(mod))


def link(lowered):
    """An executable of a module that has been lowered. It is good until the next is linked."""
    builder = relax.ExecBuilder()
    kernels = relax.vm_build._vmcodegen(builder, copy(lowered), "bytecode")
    for kernel in kernels.functions.values():
        tvm_ffi.register_global_func(kernel.attrs["global_symbol"], compiled(kernel), override=True)
    return relax.vm_build._vmlink(builder, "llvm")


@contextlib.contextmanager
def _registered(host):
    original = tvm_ffi.get_global_func(_PRINT)
    for name, function in {
        _PRINT: lambda _format, x: host.print(_view(x)),
        "differential.keep": lambda x: host.keep(_view(x)),
        "differential.poke": host.poke,
        "differential.draw": lambda x: tvm.runtime.tensor(host.draw(_view(x))),
    }.items():
        tvm_ffi.register_global_func(name, function, override=True)
    try:
        yield
    finally:
        tvm_ffi.register_global_func(_PRINT, original, override=True)


def run(executable, arrays, calls=1):
    host = Host()
    tensors = {id(each): tvm.runtime.tensor(each) for each in arrays}
    given = [tensors[id(each)] for each in arrays]
    with _registered(host):  # the machine looks its functions up at once
        main = relax.VirtualMachine(executable, tvm.cpu(), "naive")["main"]

    def call():
        try:
            return _leaves(main(*given))
        except (AssertionError, RuntimeError, ValueError) as error:
            if "Assertion Failed" in str(error) or "match_cast" in str(error):
                raise CheckFailed from None
            raise

    with np.errstate(all="ignore"):
        return observe(call, [*map(_view, given)], host, calls)


class _Writable:
    def __init__(self, tensor):
        self.tensor = tensor  # NumPy's own view of a tensor is read-only
        self.__array_interface__ = np.from_dlpack(tensor).__array_interface__
        self.__array_interface__["data"] = self.__array_interface__["data"][0], False


def _view(tensor):
    return np.asarray(_Writable(tensor))


def _leaves(value):
    if isinstance(value, tvm_ffi.Array):
        return [leaf for each in value for leaf in _leaves(each)]
    return [_view(value)]
