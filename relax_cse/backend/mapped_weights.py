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

_SOURCE = """\
#include <tvm/ffi/c_api.h>

asm(".section .rodata\\n.balign {alignment}\\nweights: .incbin \\"weights.bin\\"\\n.previous");
extern "C" __attribute__((visibility("hidden"))) char weights[];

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


def compiled(weights: Sequence[tvm.runtime.Tensor], folder: Path, compiler: str) -> str:
    """An object file in which `FUNCTION(i)` gives weight number `i`."""
    sizes: list[int] = []
    entries = []
    with (folder / "weights.bin").open("wb") as file:
        for weight in weights:
            file.write(bytes(-file.tell() % ALIGNMENT))
            dtype = f"{{{weight.dtype.type_code}, {weight.dtype.bits}, 1}}"
            fields = f"{{kDLCPU, 0}}, {len(weight.shape)}, {dtype}, sizes + {len(sizes)}"
            entries.append(f"\n{{{{weights + {file.tell()}, {fields}}}}}")
            sizes += weight.shape
            file.write(stored(weight).data)
    lists = {"sizes": ", ".join(map(str, sizes)), "tensors": ",".join(entries)}
    (folder / "weights.cc").write_text(
        _SOURCE.format(alignment=ALIGNMENT, function=FUNCTION, **lists)
    )
    includes = (
        f"-I{path}" for path in (libinfo.find_include_path(), libinfo.find_dlpack_include_path())
    )
    command = [compiler, "-c", "-fPIC", *includes, "weights.cc"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise InputError(f"{compiler} cannot compile the weights: {done.stderr.strip()[-500:]}")
    (folder / "weights.bin").unlink()
    return str(folder / "weights.o")
