"""Writes TVMScript that is known to read back."""

import contextlib

import tvm
import tvm_ffi

from relax_cse.frontend.script import IMPORTS, read, repaired


def write(mod: tvm.IRModule) -> tuple[str, bool]:
    """A script that reads back equal to `mod`, and whether it does so as TVMScript proper.

    Where TVM cannot parse what it prints, the program is a comment, and the module follows as JSON.
    """
    with contextlib.suppress(Exception):
        lines = mod.script(show_meta=True).split("\n")
        text = IMPORTS + repaired("\n".join(e for e in lines if not e.startswith("# from ")))
        if tvm_ffi.structural_equal(read(text, "<output>"), mod):
            return text, True
    listing = "".join(f"# {line}\n" for line in mod.script().splitlines())
    return f"import tvm\n\n{listing}\nModule = tvm.ir.load_json({tvm.ir.save_json(mod)!r})", False
