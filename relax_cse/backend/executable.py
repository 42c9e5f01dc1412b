"""What `build` returns, and how it becomes a file."""

import os
import platform
import re
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tvm
from tvm import relax
from tvm.relax.vm_build import VMExecutable, _vmcodegen
from tvm.support import cc
from tvm.target import Target

from relax_cse.backend import description
from relax_cse.backend.build_report import BuildReport
from relax_cse.frontend import weight_store
from relax_cse.frontend.weight_store import Weights
from relax_cse.support.arguments import flag
from relax_cse.support.errors import InputError
from relax_cse.support.files import replacing
from relax_cse.support.streams import without_lines

_WORTH_SPLICING = 1 << 24  # bytes. TVM's own way copies the weights four times.
_ASSEMBLY = """\
.section .note.GNU-stack,"",%progbits
.section .rodata
.balign 64
.globl __tvm_ffi__library_bin
__tvm_ffi__library_bin: .incbin "program.bin"
"""


class Executable(VMExecutable):  # type: ignore[misc]
    """TVM's executable, with the report of its build."""

    def __init__(self, mod: tvm.runtime.Module, report: BuildReport) -> None:
        super().__init__(mod)
        self.report = report
        self._kernels = tvm.IRModule()  # before scheduling, for a profile
        self._recipe: Linker | None = None

    def export_library(
        self, file_name: Any, *, external_weights: bool | None = None, **options: Any
    ) -> Any:
        """As TVM's. With `external_weights`, the weights go to `<file_name>.safetensors`.

        That is the default above 2 GB, which a library cannot hold.
        """
        if external_weights is not None:
            flag("external_weights", external_weights)
        with without_lines(b"Scope Saving"):  # which TVM logs for each allocation
            if self._recipe is None:
                return super().export_library(file_name, **options)
            return self._recipe.export(self.mod, os.fspath(file_name), external_weights, options)


class Linker:
    """Makes the executable of a lowered module, and makes it again with other constants."""

    def __init__(self, lowered: tvm.IRModule, facts: Any, target: Target, options: Any) -> None:
        self._lowered, self._facts, self._target, self._options = lowered, facts, target, options

    def executable(self, report: BuildReport) -> Executable:
        executable = Executable(self._linked(self._lowered, self._facts), report)
        executable._recipe = self
        return executable

    def export(self, built: Any, name: str, external: bool | None, options: Any) -> Any:
        own = Weights(self._lowered)
        if self._facts is not None and own.stay_outside(external):
            with replacing(name) as path:
                mod, manifest = own.written_beside(path)
                facts = description.with_weights(self._facts, manifest)
                return self._linked(mod, facts, built).export_library(str(path), **options)
        if own.size > weight_store.MOST_EMBEDDED:
            raise InputError(
                f"a library cannot hold {own.size} bytes of weights. Keep them outside"
            )
        if own.size < _WORTH_SPLICING or options or not self._is_plain():
            return built.export_library(name, **options)
        mod, tensors = own.with_stand_ins()
        return self._linked(mod, self._facts, built).export_library(
            name, fpack_imports=lambda small, _, __, folder: _packed(small, tensors, Path(folder))
        )

    def _is_plain(self) -> bool:
        """Whether this machine's assembler can make the object that holds the program."""
        triple = (self._target.host or self._target).attrs.get("mtriple", "")
        is_native = not triple or re.match(f"{platform.machine()}-.*linux", str(triple)) is not None
        prefix = self._lowered.get_attr("system_lib_prefix")
        is_shared = not self._options["system_lib"] and prefix is None
        return sys.platform == "linux" and is_native and is_shared

    def _linked(self, lowered: tvm.IRModule, facts: Any, earlier: Any = None) -> Any:
        """Bytecode takes the kernels of an `earlier` executable, which are slow to compile."""
        described = description.attached(lowered, facts)
        with self._target:
            if earlier is None or self._options["exec_mode"] != "bytecode":
                return relax.build(
                    described, self._target, relax_pipeline=None, **self._options
                ).mod
            _vmcodegen(builder := relax.ExecBuilder(), described)
            first, *others = earlier.imports
            return relax._ffi_api.VMLink(builder, self._target, first, others, {})


def _packed(small: Any, tensors: dict[bytes, Any], folder: Path) -> str:
    """An object file with the serialised modules, and each weight in place of its stand-in."""
    blob = tvm.runtime._ffi_api.ModulePackImportsToTensor(small).numpy().tobytes()
    with (folder / "program.bin").open("wb") as file:
        file.writelines(_spliced(blob, tensors))
    (folder / "program.s").write_text(_ASSEMBLY)
    subprocess.run([cc.get_cc(), "-c", "program.s"], cwd=folder, check=True)
    (folder / "program.bin").unlink()
    return str(folder / "program.o")


def _spliced(blob: bytes, tensors: dict[bytes, Any]) -> Iterator[Any]:
    """Two lengths grow: that of the whole, and that of the bytecode, which follows its kind."""
    first = next(iter(tensors))
    pieces = re.split(b"(?s)(%b.{16})" % re.escape(first[:-16]), blob)
    parts = [
        x
        for each in pieces
        for x in (weight_store.record(tensors[each]) if each in tensors else [each])
    ]
    growth, head = sum(map(len, parts)) - len(blob), bytearray(parts[0])
    for place in 0, head.index(kind := b"relax.VMExecutable") + len(kind):
        struct.pack_into("<Q", head, place, struct.unpack_from("<Q", head, place)[0] + growth)
    yield from (head, *parts[1:])
