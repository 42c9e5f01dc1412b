"""Opens a library, if this machine can run it."""

import json
import os
import shutil
import struct
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import tvm
from tvm import relax

from relax_cse.backend import description, targets
from relax_cse.backend.description import Port
from relax_cse.frontend import weight_store
from relax_cse.ir.program import INITIAL_STATE
from relax_cse.support.errors import InputError, explained

Source: TypeAlias = "str | os.PathLike[str] | tvm.runtime.Executable | tvm.runtime.Module"

SUFFIXES = (".so", ".tar", ".dylib", ".dll")


class Library(NamedTuple):
    name: str
    module: Any
    function: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...] = ()
    device: str | None = None  # these three are unknown if `build` did not describe it
    target: str | None = None
    instructions: tuple[str, ...] = ()
    state: tuple[Port, ...] = ()
    is_isolated: bool = False  # whether it neither writes to an input nor keeps an output
    weights: Mapping[str, list[Any]] = {}  # those that are outside, for each function

    def bound(self, machine: Any, name: str, device: Any) -> Callable[..., Any]:
        """A function of a machine that runs this library, which is given its weights."""
        function, own = machine[name], self.weights.get(name, ())
        placed = [each if each.device == device else each.copyto(device) for each in own]
        return lambda *arguments: function(*arguments, *placed)

    def initial_state(self, machine: Any, device: Any) -> list[Any]:
        """Copies, since a function may give a constant."""
        values = self.bound(machine, INITIAL_STATE, device)() if self.state else ()
        return [each.copyto(device) for each in values]

    def device_named(self, name: str) -> Any:
        """The device, once it is known to be there and to be the one that this was built for."""
        kind = name.partition(":")[0]
        if self.device not in (None, kind):
            raise InputError(f"{self.name} was built for the device {self.device}, not for {kind}")
        if absent := targets.lacking(self.instructions):
            raise InputError(
                f"{self.name} was built for another CPU ({self.target}), and needs "
                f"{', '.join(absent)}, which this one lacks. Build it again here"
            )
        if kind == "cuda" and not targets.has_cuda_device():
            raise RuntimeError(targets.why_no_gpu())
        with explained(f"unknown device {name!r}"):
            device = tvm.device(name)
        if not device.exist:
            raise RuntimeError(f"there is no device {name}")
        return device


def opened(source: "Source | Library") -> Library:
    """None of its compiled code is run."""
    if isinstance(source, Library):
        return source
    if isinstance(source, str | os.PathLike):
        name, module = os.fspath(source), _loaded(Path(source))
    elif isinstance(source, tvm.runtime.Executable | tvm.runtime.Module):
        name, module = "the library", getattr(source, "jit", lambda: source)()
    else:
        raise TypeError(f"a library is a path or an executable, not {type(source).__name__}")
    with explained(f"{name} is not a library of a Relax module"):
        machine = relax.VirtualMachine(module, tvm.cpu())
    if not machine.module.implements_function(description.FUNCTION):
        with explained(f"{name} has no function `main`"):
            count = machine.module["get_function_arity"]("main")
        names = (machine.module["get_function_param_name"]("main", i) for i in range(count))
        return Library(name, module, "main", tuple(Port(str(each)) for each in names))
    facts = json.loads(machine[description.FUNCTION]())
    if facts["format"] > description.FORMAT:
        raise InputError(f"{name} was built by a later release of relax_cse. Upgrade this one")
    sides = "inputs", "outputs", "state"
    inputs, outputs, state = (tuple(map(_port, facts.get(key, ()))) for key in sides)
    needs = facts["device"], facts["target"], tuple(facts["instructions"])
    if "weights" in facts and not isinstance(source, str | os.PathLike):
        raise InputError("the library keeps its weights in a file beside it, so give its path")
    outside = weight_store.beside(name, facts["weights"]) if "weights" in facts else {}
    more = state, facts.get("isolated", False), outside
    return Library(name, module, facts["function"], inputs, outputs, *needs, *more)


def _port(fields: list[Any]) -> Port:
    name, dtype, shape = fields[:3]
    return Port(name, dtype, None if shape is None else tuple(shape))


def _loaded(path: Path) -> Any:
    """From a copy, or the loader would give back a file that has been replaced."""
    _check_whole(path)
    with tempfile.TemporaryDirectory() as folder:
        suffix = path.suffix.lower()
        copy = shutil.copyfile(path, f"{folder}/library{suffix if suffix in SUFFIXES else '.so'}")
        try:
            return tvm.runtime.load_module(copy)
        except Exception as error:
            cause = str(error).strip().replace(copy, str(path))
            raise InputError(f"{path} is not a library that loads here: {cause}") from None


def _check_whole(path: Path) -> None:
    """Loading an ELF file that is cut short ends the process. Its last table shows its length."""
    with path.open("rb") as file:
        header = file.read(64)
    if header[:6] == b"\x7fELF\x02\x01" and len(header) == 64:
        start, size, count = struct.unpack_from("<Q10xHH", header, 40)
        if start + size * count > path.stat().st_size:
            raise InputError(f"{path} is cut short")
