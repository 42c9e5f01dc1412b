"""What a library is held to: the runtime of its source's framework, or else a plain build."""

import tvm
from tvm import relax
from tvm.target import Target

from relax_cse.backend import description
from relax_cse.backend.build import build
from relax_cse.check.sides import Subject
from relax_cse.frontend.loading import File
from relax_cse.ir.program import INPUT_NAMES
from relax_cse.support.errors import cause

PLAIN = "the plain build"


def reference(file: File, mod: tvm.IRModule) -> Subject:
    """The frameworks are optional, and so are imported here."""
    if file.kind == ".pt2":
        from relax_cse.check.sources.eager_torch import EagerTorch

        return EagerTorch(file, [each.name for each in description.state(mod["main"])])
    if file.kind != ".onnx":
        return plain_build(mod)
    try:
        from relax_cse.check.sources.onnx_runtime import OnnxRuntime

        return OnnxRuntime(file, [*map(str, mod["main"].attrs[INPUT_NAMES])])
    except ImportError:
        why = "onnxruntime is not installed. Run: pip install onnxruntime"
    except Exception as error:
        why = f"ONNX Runtime cannot load it: {cause(error)}"
    stand_in = plain_build(mod)
    stand_in.unchecked = f"The import of {file.name} is unchecked, since {why}"
    return stand_in


def plain_build(mod: tvm.IRModule) -> Subject:
    executable = build(mod, Target("llvm"), optimize=False, schedule=False)
    subject = Subject(relax.VirtualMachine(executable, tvm.cpu()).__getitem__)
    subject.name = PLAIN
    return subject
