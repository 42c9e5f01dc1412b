"""What a library is held to: the runtime of its source's framework, or else a plain build."""

import importlib
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import relax
from tvm.target import Target

from relax_cse.backend import description
from relax_cse.backend.build import build
from relax_cse.check import outcomes
from relax_cse.check.outcomes import Outcome
from relax_cse.frontend.loading import File
from relax_cse.frontend.tensors.tensor import numpy_dtype
from relax_cse.ir.program import INITIAL_STATE
from relax_cse.support.errors import cause
from relax_cse.support.isolation import describe

# Ops to which a NaN or an infinity means nothing definite. Runtimes often drop them there.
_UNDEFINED_ON_NAN = re.compile(
    "attention|cast|clamp|clip|conv|copy|elu|gru|hard|lstm|max|min|norm|quant|resize|rnn|sign|sort"
    r"|topk|upsample|\.to\.|type_as",
    re.IGNORECASE,
)


class Reference(NamedTuple):
    name: str
    call: Callable[[str, Sequence[Any]], Outcome]
    # The value of each node for these arguments, by the name that the import gives it.
    trace: Callable[[Sequence[Any]], dict[str, Any]] | None = None
    ops: str = ""  # the names of those in the model
    unchecked: str = ""  # what it leaves unchecked, and what to do about that
    # The same call with the source's own optimisations, which round in other places.
    optimized: Callable[[str, Sequence[Any]], Outcome] | None = None

    @property
    def may_drop_nans(self) -> bool:
        return bool(_UNDEFINED_ON_NAN.search(self.ops))

    @property
    def may_reorder_ties(self) -> bool:
        return bool(re.search("kthvalue|median|sort|topk", self.ops))  # ONNX defines their order


def reference(file: File, mod: tvm.IRModule) -> Reference:
    if file.kind == ".pt2":
        return _torch(file, [each.name for each in description.state(mod["main"])])
    if file.kind != ".onnx":
        return _plain(mod)
    try:
        return _onnx_runtime(file, mod)
    except ImportError:
        why = "onnxruntime is not installed. Run: pip install onnxruntime"
    except Exception as error:
        why = f"ONNX Runtime cannot load it: {cause(error)}"
    return _plain(mod)._replace(unchecked=f"The import of {file.name} is unchecked, since {why}")


def _plain(mod: tvm.IRModule) -> Reference:
    executable = build(mod, Target("llvm"), optimize=False, schedule=False)
    machine = relax.VirtualMachine(executable, tvm.cpu())
    return Reference("the plain build", lambda name, given: outcomes.call(machine[name], given))


def _calling(run: Callable[[Sequence[Any]], Any]) -> Callable[[str, Sequence[Any]], Outcome]:
    def call(_: str, arguments: Sequence[Any]) -> Outcome:
        try:
            results = run(arguments)
        except Exception as error:
            return Outcome({}, {}, describe(error))
        return Outcome(dict(outcomes.leaves(results[0] if len(results) == 1 else results)), {})

    return call


def _onnx_runtime(file: File, mod: tvm.IRModule) -> Reference:
    runtime, onnx = map(importlib.import_module, ("onnxruntime", "onnx"))
    reader = importlib.import_module("relax_cse.frontend.onnx.reader")
    with file.open() as stream:
        model, apart = reader.whole(stream, file.name)
    names = [*map(str, mod["main"].attrs["input_names"])]
    values = [*map(runtime.OrtValue.ortvalue_from_numpy, apart.values())]

    def runner(level: str = "ORT_DISABLE_ALL") -> Callable[[Sequence[Any]], Any]:
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = getattr(runtime.GraphOptimizationLevel, level)
        options.add_external_initializers([*apart], values)
        text = model.SerializeToString()
        session = runtime.InferenceSession(text, options, ["CPUExecutionProvider"])
        session.kept = values  # which it does not own
        return lambda given: session.run(None, dict(zip(names, given, strict=True)))

    def trace(arguments: Sequence[Any]) -> dict[str, Any]:
        made = [name for node in model.graph.node for name in node.output if name]
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in made)
        return dict(zip(made, runner()(arguments), strict=True))

    def op_types(owner: Any) -> str:
        inner = (op_types(each.g) for node in owner.node for each in node.attribute)
        return " ".join([*(node.op_type for node in owner.node), *inner])

    ops = " ".join(map(op_types, (model.graph, *model.functions)))
    optimized = _calling(lambda given: runner("ORT_ENABLE_ALL")(given))  # seldom needed
    return Reference("ONNX Runtime", _calling(runner()), trace, ops, optimized=optimized)


def _torch(file: File, state: list[str]) -> Reference:
    torch = importlib.import_module("torch")
    archive, reader, decomposing = (
        importlib.import_module(f"relax_cse.frontend.torch.{name}")
        for name in ("archive", "reader", "decomposing")
    )

    def loaded() -> Any:
        with file.open() as stream:
            return archive.read(stream, file.name).program

    program = loaded()
    module, examples = program.module(), [*reader.user_inputs(program).values()]

    def tensor(array: Any) -> Any:
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view("int16").copy()).view(torch.bfloat16)
        return torch.from_numpy(array.copy())

    def array(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return np.array(value)
        if value.dtype == torch.bfloat16:
            return value.detach().view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
        return value.detach().numpy()

    def operands(arguments: Sequence[Any]) -> list[Any]:
        """Those that the export has fixed are not among the library's."""
        given = map(np.asarray, arguments)
        return [
            tensor(next(given))
            if isinstance(x, torch.Tensor)
            else int(next(given))
            if isinstance(x, torch.SymInt)
            else x
            for x in examples
        ]

    def run(arguments: Sequence[Any]) -> Any:
        with torch.no_grad():
            return [array(x).copy() for x in module(*operands(arguments)) if x is not None]

    buffers = [operator.attrgetter(name)(module).detach() for name in state]
    initial = [array(each).copy() for each in buffers]

    def call(name: str, arguments: Sequence[Any]) -> Outcome:
        """The state comes and goes as arguments, as it does in the library."""
        if name == INITIAL_STATE:
            return Outcome(dict(outcomes.leaves(initial)), {})
        places = [*enumerate(buffers, len(arguments) - len(buffers))]
        for index, buffer in places:
            buffer.copy_(tensor(arguments[index]))
        outcome = _calling(run)(name, arguments)
        return outcome._replace(written={f"argument {i}": array(x).copy() for i, x in places})

    def trace(arguments: Sequence[Any]) -> dict[str, Any]:
        plain, _ = decomposing.decomposed(loaded())
        given, stored = iter(operands(arguments)), plain.state_dict | plain.constants
        specs = plain.graph_signature.input_specs
        interpreter = torch.fx.Interpreter(plain.graph_module, garbage_collect_values=False)
        with torch.no_grad():
            interpreter.run(*(stored[s.target] if s.target else next(given) for s in specs))
        found = interpreter.env.items()
        return {node.name: array(x) for node, x in found if isinstance(x, torch.Tensor)}

    graphs = (each.graph for each in program.graph_module.modules() if hasattr(each, "graph"))
    ops = " ".join(str(n.target) for each in graphs for n in each.nodes if n.op == "call_function")
    return Reference("torch", call, trace, ops)
