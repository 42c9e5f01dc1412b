"""What `build` returns, and how it becomes a file."""

import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import tvm
from tvm import relax
from tvm.relax.vm_build import VMExecutable, _vmcodegen
from tvm.support import cc
from tvm.target import Target

from relax_cse.backend import codegen, description, mapped_weights, targets
from relax_cse.backend.build_report import BuildReport
from relax_cse.frontend import weight_store
from relax_cse.frontend.weight_store import Weights
from relax_cse.support.arguments import flag
from relax_cse.support.errors import InputError
from relax_cse.support.files import replacing
from relax_cse.support.tvm_lock import building

_WORTH_MAPPING = 1 << 20  # bytes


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
        compiler = self._compiler(path, options)
        if "fcompile" not in options and path.suffix == ".so":
            options = options | {"cc": compiler}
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
        if own.size >= _WORTH_MAPPING and compiler and self._can_map(options):
            with tempfile.TemporaryDirectory() as folder:
                mod, weights = own.fetched_by(mapped_weights.FUNCTION)
                objects = mapped_weights.compiled(weights, Path(folder), compiler)
                linked = self._linked(mod, self._facts, built)
                flags = {"options": [mapped_weights.LINKER_OPTION]} if path.suffix == ".so" else {}
                return linked.export_library(name, addons=objects, **options, **flags)
        # Once a machine has run it, `built` would log "Scope Saving" for each constant.
        is_cheap = self._options["exec_mode"] == "bytecode"
        fresh = self._linked(self._lowered, self._facts, built) if is_cheap else built
        return fresh.export_library(name, **options)

    def _compiler(self, path: Path, options: Any) -> str | None:
        """The one that makes objects for the target. Only a shared library cannot do without."""
        wanted = targets.architecture(self._target)
        is_native = wanted == platform.machine()
        name = options.get("cc") or (cc.get_cc() if is_native else f"{wanted}-linux-gnu-g++")
        if name and shutil.which(name):
            return str(name)
        if "fcompile" in options or path.suffix != ".so":
            return None
        if "cc" in options:
            raise InputError(f"the compiler {name} was not found")
        package = "g++" if is_native else f"g++-{wanted.replace('_', '-')}-linux-gnu"
        raise InputError(
            f"to link a library for {wanted} takes a C++ compiler for it, and none was found. "
            f"Install one, such as Debian's {package}, or name yours with --cc or cc="
        )

    def _can_map(self, options: Any) -> bool:
        """Whether the weights can be read-only data of an ELF file, and be used where they lie."""
        triple = (self._target.host or self._target).attrs.get("mtriple")
        is_linux = "linux" in str(triple or sys.platform) and not targets.is_gpu(self._target)
        is_shared = (
            not self._options["system_lib"] and self._lowered.get_attr("system_lib_prefix") is None
        )
        is_plain = self._options["exec_mode"] == "bytecode" and options.keys() <= {"cc"}
        return (
            is_linux and is_shared and is_plain and bool(self._facts and self._facts["reentrant"])
        )

    def _linked(self, lowered: tvm.IRModule, facts: Any, earlier: Any = None) -> Any:
        """Bytecode takes the kernels of an `earlier` executable, which are slow to compile."""
        described = description.attached(lowered, facts)
        with building(), self._target:
            if earlier is None or self._options["exec_mode"] != "bytecode":
                return relax.build(
                    described,
                    self._target,
                    relax_pipeline=None,
                    tir_pipeline=codegen.PIPELINE,
                    **self._options,
                ).mod
            _vmcodegen(builder := relax.ExecBuilder(), described)
            first, *others = earlier.imports
            return relax._ffi_api.VMLink(builder, self._target, first, others, {})
