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
from relax_cse.support.tvm_lock import building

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

    def __init__(self, mod: tvm.runtime.Module, report: BuildReport, linker: "Linker") -> None:
        super().__init__(mod)
        self.report = report
        self._kernels = tvm.IRModule()  # before scheduling, for a profile
        self._linker = linker

    def export_library(
        self, file_name: Any, *, external_weights: bool | None = None, **options: Any
    ) -> Any:
        """As TVM's. With `external_weights`, the weights go to `<file_name>.safetensors`.

        That is the default above 2 GB, which a library cannot hold. A failure leaves the files
        as they were.
        """
        if external_weights is not None:
            flag("external_weights", external_weights)
        name = os.fspath(file_name)
        with building(), replacing(name, explains=False) as path:
            result = self._linker.export(self.mod, path, external_weights, options)
        # What `fcompile` gives may be the path that it was told to write.
        return name if isinstance(result, str | Path) and Path(result) == path else result


class Linker:
    """Makes the executable of a lowered module, and makes it again with other constants."""

    def __init__(self, lowered: tvm.IRModule, facts: Any, target: Target, options: Any) -> None:
        self._lowered, self._facts, self._target, self._options = lowered, facts, target, options

    def executable(self, report: BuildReport) -> Executable:
        return Executable(self._linked(self._lowered, self._facts), report, self)

    def export(self, built: Any, path: Path, external: bool | None, options: Any) -> Any:
        """`path` is from `replacing`, and so exists only if it is such as /dev/null."""
        own, name = Weights(self._lowered), str(path)
        if self._facts is not None and own.stay_outside(external) and not path.exists():
            mod, manifest = own.written_beside(path)
            if (left := Weights(mod).size) > weight_store.MOST_EMBEDDED:
                raise InputError(
                    f"a library cannot hold {left} bytes of weights, and those of functions that "
                    "the module calls itself cannot go outside. Inline those functions, or pass "
                    "them their weights as arguments"
                )
            facts = description.with_weights(self._facts, manifest)
            return self._linked(mod, facts, built).export_library(name, **options)
        if own.size > weight_store.MOST_EMBEDDED:
            raise InputError(
                f"a library cannot hold {own.size} bytes of weights. Keep them outside"
            )
        if own.size < _WORTH_SPLICING or options or not self._is_plain():
            # Once a machine has run it, `built` would log "Scope Saving" for each constant.
            is_cheap = self._options["exec_mode"] == "bytecode"
            fresh = self._linked(self._lowered, self._facts, built) if is_cheap else built
            return fresh.export_library(name, **options)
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
        return sys.platform == "linux" and is_native and is_shared and cc.get_cc() is not None

    def _linked(self, lowered: tvm.IRModule, facts: Any, earlier: Any = None) -> Any:
        """Bytecode takes the kernels of an `earlier` executable, which are slow to compile."""
        described = description.attached(lowered, facts)
        with building(), self._target:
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
    weight_store.check_found(tensors, pieces[1::2])
    parts = [
        x
        for each in pieces
        for x in (weight_store.record(tensors[each]) if each in tensors else [each])
    ]
    growth, head = sum(map(len, parts)) - len(blob), bytearray(parts[0])
    for place in 0, head.index(kind := b"relax.VMExecutable") + len(kind):
        struct.pack_into("<Q", head, place, struct.unpack_from("<Q", head, place)[0] + growth)
    yield from (head, *parts[1:])
