"""Eager torch, on the graph as it was saved, as what a library is held to."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from relax_cse.artifact.description import INITIAL_STATE
from relax_cse.check import outcomes
from relax_cse.check.jitter import WEIGHT_SIZES, Jitter
from relax_cse.check.outcomes import Outcome, Path
from relax_cse.check.sides import Subject
from relax_cse.frontend.loading import File
from relax_cse.frontend.tensors.tensor import numpy_dtype
from relax_cse.frontend.torch import archive, decomposing, reader
from relax_cse.frontend.torch.registry import UNSTABLE, op_name
from relax_cse.support.isolation import describe


class EagerTorch(Subject):
    """It sets torch's default dtype, and so belongs in a child process."""

    name = "torch"

    def __init__(self, file: File, state_names: Sequence[str]) -> None:
        self._file = file
        program = self._loaded()
        torch.set_default_dtype(archive.default_dtype(program))
        self._module, self._examples = program.module(), [*reader.user_inputs(program).values()]
        self._state = [operator.attrgetter(name)(self._module).detach() for name in state_names]
        self._initial = [_array(each).copy() for each in self._state]
        stored = (*self._module.named_parameters(), *self._module.named_buffers())
        self._weights = [
            each.detach()
            for name, each in stored
            if each.is_floating_point() and each.numel() in WEIGHT_SIZES
            if each.is_contiguous() and name not in state_names
        ]
        graphs = (each.graph for each in program.graph_module.modules() if hasattr(each, "graph"))
        calls = (node for graph in graphs for node in graph.nodes if node.op == "call_function")
        self.has_unstable_sort = any(op_name(x.target).split(".")[0] in UNSTABLE for x in calls)

    def call(self, name: str, arguments: Sequence[Any], jitter: Jitter | None) -> Outcome:
        """The state comes and goes as arguments, as it does in the library."""
        if name == INITIAL_STATE:
            return Outcome(outcomes.leaves(self._initial), {})
        places = [*enumerate(self._state, len(arguments) - len(self._state))]
        for index, buffer in places:
            buffer.copy_(_tensor(arguments[index]))
        try:
            with torch.no_grad(), self._jittered(jitter):
                returned = self._module(*self._operands(arguments))
                results = [_array(each).copy() for each in returned if each is not None]
        except Exception as error:
            return Outcome.failed(describe(error))
        written = {Path("argument", (index,)): _array(x).copy() for index, x in places}
        return Outcome(outcomes.leaves(results[0] if len(results) == 1 else results), written)

    def trace(self, arguments: Sequence[Any]) -> dict[str, Any]:
        plain, _ = decomposing.decomposed(self._loaded())
        given, stored = iter(self._operands(arguments)), plain.state_dict | plain.constants
        specs = plain.graph_signature.input_specs
        interpreter = torch.fx.Interpreter(plain.graph_module, garbage_collect_values=False)
        with torch.no_grad():
            interpreter.run(*(stored[s.target] if s.target else next(given) for s in specs))
        found = interpreter.env.items()
        return {node.name: _array(x) for node, x in found if isinstance(x, torch.Tensor)}

    def _loaded(self) -> Any:
        with self._file.open() as stream:
            return archive.read(stream, self._file.name).program

    @contextlib.contextmanager
    def _jittered(self, jitter: Jitter | None) -> Iterator[None]:
        saved = [(each, each.clone()) for each in self._weights if jitter]
        try:
            for position, (weight, old) in enumerate(saved):
                weight.copy_(_tensor(jitter.of_weight(_array(old), position)) if jitter else old)
            yield
        finally:
            for weight, old in saved:
                weight.copy_(old)

    def _operands(self, arguments: Sequence[Any]) -> list[Any]:
        """Those that the export has fixed are not among the library's."""
        given = map(np.asarray, arguments)

        def operand(example: Any) -> Any:
            if isinstance(example, torch.Tensor):
                return _tensor(next(given))
            return int(next(given)) if isinstance(example, torch.SymInt) else example

        return [*map(operand, self._examples)]


def _tensor(array: Any) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16").copy()).view(torch.bfloat16)
    return torch.from_numpy(array.copy())


def _array(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return np.array(value)
    if value.dtype == torch.bfloat16:
        return value.detach().view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
    return value.detach().numpy()
