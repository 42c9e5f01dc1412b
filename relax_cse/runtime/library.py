"""Opens a library, if this machine can run it."""

import os
import platform
import shutil
import struct
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import tvm_ffi
from tvm_ffi import Tensor

from ..artifact import description, weights
from ..artifact.description import INITIAL_STATE, TRANSFORM, Description, Port, Signature
from ..support.errors import InputError, cause, explained
from . import arguments, host, native, tensors, threads
from .tensors import CPU

if TYPE_CHECKING:
    import tvm

Source: TypeAlias = "str | os.PathLike[str] | tvm.runtime.Executable | tvm.runtime.Module"

SUFFIXES = (".so", ".tar", ".dylib", ".dll")

_POOLED = 2  # TVM's number for the allocator that keeps what is freed
_WORTH_SHARING = 1 << 20  # bytes of a library
_ARCHITECTURES = {62: "x86_64", 183: "aarch64", 243: "riscv64"}  # by ELF's number


class Library(NamedTuple):
    name: str
    module: tvm_ffi.Module
    description: Description
    weights: Mapping[str, list[Tensor]] = {}  # those that are outside, for each function

    @property
    def model(self) -> Signature:
        return self.description.signatures[self.description.function]

    def signature(self, name: str) -> Signature:
        """That of any public function, as much as the library tells of it."""
        if name in self.description.signatures:
            return self.description.signatures[name]
        machine = self.machine(CPU)
        if not _has(machine, name):
            known = ", ".join(f"`{each}`" for each in self.description.signatures)
            raise InputError(f"{self.name} has no function `{name}`. It has {known}")
        return _undescribed(machine, name, len(self.weights.get(name, ())))

    def machine(self, device: tvm_ffi.Device) -> tvm_ffi.Module:
        """A new virtual machine, which one thread at a time may use."""
        return _machine(self.module, device)

    def bound(self, machine: Any, name: str, device: tvm_ffi.Device) -> Callable[..., Any]:
        """A function of a machine that runs this library, which is given its weights."""
        function, own = machine[name], self.weights.get(name, ())
        placed = [each if each.device == device else tensors.copy(each, device) for each in own]
        return (lambda *inputs: function(*inputs, *placed)) if placed else function

    def given(self, weights: Mapping[str, Any] | None, device: tvm_ffi.Device) -> "Library":
        """With copies of the weights that it was built to be given, prepared for its kernels."""
        ports, name = self.description.prepared, self.description.function
        if bool(ports) != (weights is not None):
            raise InputError(
                f"{self.name} was built with prepare_weights, so it needs Model(..., weights=...)"
                if ports
                else f"{self.name} takes no weights. Build it with prepare_weights=True"
            )
        if weights is None:
            return self
        copies = tuple(arguments.placed(*x, device) for x in arguments.checked(ports, weights))
        transform = self.bound(self.machine(device), TRANSFORM, device)
        prepared, _ = threads.Runner(1).run(True, transform, copies)
        return self._replace(
            weights={**self.weights, name: [*prepared, *self.weights.get(name, ())]}
        )

    def initial_state(self, machine: Any, device: tvm_ffi.Device) -> list[Tensor]:
        """Copies, since a function may give a constant."""
        values = self.bound(machine, INITIAL_STATE, device)() if self.model.state else ()
        return [tensors.copy(each, device) for each in values]

    def device_named(self, name: str | None = None) -> tvm_ffi.Device:
        """The device, once it is known to be there and to be the one that this was built for."""
        built_for, target = self.description.device, self.description.target
        name = name or built_for or "cpu"
        kind = name.partition(":")[0]
        if built_for not in (None, kind):
            raise InputError(f"{self.name} was built for the device {built_for}, not for {kind}")
        if absent := host.lacking(self.description.instructions):
            raise InputError(
                f"{self.name} was built for another CPU ({target}), and needs "
                f"{', '.join(absent)}, which this one lacks. Build it again here"
            )
        if kind == "cuda" and not host.has_cuda_device():
            raise RuntimeError(host.why_no_gpu())
        if kind != "cpu":
            native.load_rest()
        with explained(f"unknown device {name!r}"):
            device = tvm_ffi.device(name)
        if kind != "cpu" and not device.exist:
            raise RuntimeError(f"there is no device {name}")
        return device


def opened(source: "Source | Library") -> Library:
    """None of its compiled code is run."""
    if isinstance(source, Library):
        return source
    version = native.load()
    try:
        library = _opened(source)
    except InputError:
        # TVM has a few ops, and some formats and devices, only in its Python package.
        if not native.load_rest():
            raise
        library = _opened(source)
    built_by = library.description.tvm or version
    if built_by.split(".")[:2] != version.split(".")[:2]:
        raise InputError(
            f"{library.name} was built by TVM {built_by}, and the runtime is {version}"
        )
    return library


def _opened(source: Source) -> Library:
    if isinstance(source, str | os.PathLike):
        name, module = os.fspath(source), _loaded(Path(source))
    elif isinstance(source, tvm_ffi.Module) or hasattr(source, "jit"):
        name, module = "the library", getattr(source, "jit", lambda: source)()
    else:
        raise TypeError(f"a library is a path or an executable, not {type(source).__name__}")
    with explained(f"{name} is not a library of a Relax module that runs here"):
        machine = _machine(module, CPU)
    if not _has(machine, description.FUNCTION):
        if not _has(machine, "main"):
            raise InputError(f"{name} has no function `main`")
        return Library(name, module, Description("main", {"main": _undescribed(machine, "main")}))
    found = description.parsed(machine[description.FUNCTION](), name)
    if found.manifest is None:
        return Library(name, module, found)
    if not isinstance(source, str | os.PathLike):
        raise InputError("the library keeps its weights in a file beside it, so give its path")
    return Library(name, module, found, weights_beside(name, found.manifest))


def weights_beside(program: str, manifest: weights.Manifest) -> dict[str, list[Tensor]]:
    """The weights that each function takes, mapped from the file beside the program."""
    stored = weights.mapped_beside(program, manifest)
    mapped = {name: tensors.view(x.data, x.shape, x.dtype) for name, x in stored.items()}
    return {key: [mapped[name] for name in names] for key, names in manifest["functions"].items()}


def _machine(module: tvm_ffi.Module, device: tvm_ffi.Device) -> tvm_ffi.Module:
    machine = module["vm_load_executable"]()
    devices = [device] if device == CPU else [device, CPU]  # sizes are worked out on the CPU
    settings = (x for each in devices for x in (each.dlpack_device_type(), each.index, _POOLED))
    machine["vm_initialization"](*settings)
    return machine


def _has(machine: tvm_ffi.Module, name: str) -> bool:
    try:
        machine["get_function_arity"](name)
    except (RuntimeError, ValueError):
        return False
    return True


def _undescribed(machine: tvm_ffi.Module, name: str, weight_count: int = 0) -> Signature:
    count = machine["get_function_arity"](name) - weight_count
    return Signature(
        tuple(Port(str(machine["get_function_param_name"](name, i))) for i in range(count))
    )


def _loaded(path: Path) -> tvm_ffi.Module:
    """Under a new name, or the loader would give back a file that has been replaced.

    A large file is linked and not copied, so that processes share its pages.
    """
    built_for = architecture(path)
    if built_for not in (None, platform.machine()):
        raise InputError(f"{path} was built for {built_for}, and this is {platform.machine()}")
    suffix = path.suffix.lower() if path.suffix.lower() in SUFFIXES else ".so"
    with tempfile.TemporaryDirectory() as folder:
        alias = f"{folder}/library{suffix}"
        if built_for and path.stat().st_size >= _WORTH_SHARING:
            os.symlink(path.resolve(), alias)
        else:
            shutil.copyfile(path, alias)
        try:
            if suffix == ".tar" and sys.modules.get("tvm"):  # which links the objects in it
                return sys.modules["tvm"].runtime.load_module(alias)
            return tvm_ffi.load_module(alias)
        except Exception as error:
            problem = cause(error).replace(alias, str(path))
            raise InputError(f"{path} is not a library that loads here: {problem}") from None


def architecture(path: Path) -> str | None:
    """That of an ELF file. To load one that is cut short would end the process, so that raises."""
    with path.open("rb") as file:
        header = file.read(64)
    if header[:6] != b"\x7fELF\x02\x01" or len(header) < 64:
        return None
    machine, last_table, size, count = struct.unpack_from("<H20xQ10xHH", header, 18)
    if last_table + size * count > path.stat().st_size:
        raise InputError(f"{path} is cut short")
    return _ARCHITECTURES.get(machine)
