"""Stores weights as plain data of a library, so that the loader maps them and processes share them.

TVM would serialise them with the program, and copy them all each time that it is loaded. Here the
program instead calls a function of the library, which gives a tensor that points at the data.
"""

import subprocess
from collections.abc import Sequence
from pathlib import Path

import tvm
from tvm_ffi import libinfo

from relax_cse.artifact.tensor_file import ALIGNMENT
from relax_cse.frontend.weight_store import stored
from relax_cse.support.errors import InputError

FUNCTION = "relax_cse_weight"
LINKER_OPTION = "-Wl,--build-id=none"  # to work one out, it would hold all the weights

# The assembler and the linker each hold a whole section in memory, so there are many small ones.
_SECTION_BYTES = 1 << 25

_SECTION = """\
.section .note.GNU-stack,"",%progbits
.section .rodata
.balign {alignment}
.globl {name}
.hidden {name}
{name}: .incbin "{name}.bin"
"""

_TABLE = """\
#include <tvm/ffi/c_api.h>

extern "C" __attribute__((visibility("hidden"))) char {sections};

static int64_t sizes[] = {{{sizes}}};
static DLManagedTensor tensors[] = {{{tensors}}};

extern "C" int __tvm_ffi_{function}(void*, const TVMFFIAny* args, int32_t, TVMFFIAny* result) {{
  TVMFFIObjectHandle tensor;
  if (TVMFFITensorFromDLPack(&tensors[args[0].v_int64], 0, 0, &tensor)) return -1;
  result->type_index = kTVMFFITensor;
  result->v_obj = static_cast<TVMFFIObject*>(tensor);
  return 0;
}}
"""


def compiled(weights: Sequence[tvm.runtime.Tensor], folder: Path, compiler: str) -> list[str]:
    """Object files in which `FUNCTION(i)` gives weight number `i`."""
    sizes: list[int] = []
    sections: list[str] = []
    entries, offset = [], _SECTION_BYTES
    for weight in weights:
        if offset >= _SECTION_BYTES:
            sections.append(name := f"weights{len(sections)}")
            (folder / f"{name}.s").write_text(_SECTION.format(alignment=ALIGNMENT, name=name))
            offset = 0
        dtype = f"{{{weight.dtype.type_code}, {weight.dtype.bits}, 1}}"
        fields = f"{{kDLCPU, 0}}, {len(weight.shape)}, {dtype}, sizes + {len(sizes)}"
        entries.append(f"\n{{{{{name} + {offset}, {fields}}}}}")
        sizes += weight.shape
        with (folder / f"{name}.bin").open("ab") as file:
            offset += file.write(stored(weight).data)
            offset += file.write(bytes(-offset % ALIGNMENT))
    table = _TABLE.format(
        function=FUNCTION,
        sections=", ".join(f"{name}[]" for name in sections),
        sizes=", ".join(map(str, sizes)),
        tensors=",".join(entries),
    )
    (folder / "table.cc").write_text(table)
    includes = libinfo.find_include_path(), libinfo.find_dlpack_include_path()
    command = [compiler, "-c", "-fPIC", *(f"-I{path}" for path in includes), "table.cc"]
    command += [f"{name}.s" for name in sections]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise InputError(f"{compiler} cannot compile the weights: {done.stderr.strip()[-500:]}")
    for name in sections:
        (folder / f"{name}.bin").unlink()
    return [str(folder / f"{name}.o") for name in ("table", *sections)]
