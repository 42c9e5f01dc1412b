"""From a `.pt2` file to a module: its decomposition, signature and stated ranges."""

import functools
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import IO, Any

import torch
import tvm
from torch.export.graph_signature import InputKind, OutputKind

from relax_cse.frontend import signature
from relax_cse.frontend.formulas import formula
from relax_cse.frontend.shapes import Shape, by_input, check_fit
from relax_cse.frontend.tensors import layout, scalars, sizes, values
from relax_cse.frontend.tensors.builder import Builder, current
from relax_cse.frontend.tensors.sizes import Dim
from relax_cse.frontend.tensors.tensor import Tensor
from relax_cse.frontend.torch import archive, graphs
from relax_cse.frontend.torch.decomposing import TRACED_FROM, decomposed
from relax_cse.frontend.torch.registry import dtype_name, scalar_dtype
from relax_cse.support.errors import InputError, explained
from relax_cse.support.isolation import isolated

_TIMEOUT = 3600.0


def read(
    file: IO[bytes], source: str, shapes: Mapping[str, Shape], is_strict: bool
) -> tvm.IRModule:
    saved = archive.read(file, source)
    if (dtype := archive.default_dtype(saved.program)) == torch.get_default_dtype():
        return _imported(saved, source, shapes, is_strict)

    # Decomposing traces the program again, under a default that is the whole process's.
    def job() -> Iterator[tvm.IRModule | str]:
        torch.set_default_dtype(dtype)
        try:
            yield _imported(saved, source, shapes, is_strict)
        except InputError as error:
            yield str(error)

    if isinstance(found := next(isolated(job, _TIMEOUT)), str):
        raise InputError(found)
    return found


def _imported(
    saved: archive.Archive, source: str, shapes: Mapping[str, Shape], is_strict: bool
) -> tvm.IRModule:
    stated = _result_dtypes(saved.program)
    examples = user_inputs(saved.program)
    names = ["_".join(map(str, path)) for path in saved.inputs if isinstance(path[0], str)]
    if len({*names}) == len(examples):  # the graph's own are in lower case
        examples = dict(zip(names, examples.values(), strict=True))
    tie = _tie(saved.program, saved.program.graph_signature.buffers, saved.program.state_dict)
    with explained(f"torch cannot decompose {source}" + (f", in which {tie}" if tie else "")):
        program, assumed = decomposed(saved.program)
    if (found := _result_dtypes(program)) != stated:
        raise InputError(f"{source} gives {stated}, but decomposed by torch it gives {found}")
    _check_updates(program, dict(zip(user_inputs(program), examples, strict=True)), source)
    importer = graphs.Importer(source)
    importer.check_ops(program.graph_module)
    with Builder(broadcasts_symbols=False).active():
        inputs = _parameters(examples, shapes, is_strict, importer.symbols)
        given = [
            _argument(example, inputs.get(name), importer) for name, example in examples.items()
        ]
        _check_ranges(saved.program, examples, importer.symbols)
        _check_guards(saved, given)
        for text in assumed:
            holds = formula(text, importer.symbols.get, has_floats=True)
            current().require(
                holds, f"torch has decomposed the model only for sizes with {text}", is_stated=True
            )
        initial = {name: _weight(program, name) for name in updated(program)}
        state = {name: signature.parameter(name, x.shape, x.dtype) for name, x in initial.items()}
        pending, specs = iter(given), program.graph_signature
        arguments = [
            next(pending) if spec.kind is InputKind.USER_INPUT else _stored(program, spec, state)
            for spec in specs.input_specs
        ]
        results = importer.run(program.graph_module, arguments)
        new = {spec.target: x for spec, x in zip(specs.output_specs, results, strict=True)}
        kept = {name: _state(name, x, initial[name], new[name]) for name, x in state.items()}
        return signature.module(inputs, _outputs(program, saved.outputs, results), kept)


def _result_dtypes(program: Any) -> list[Any]:
    pairs = zip(
        program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True
    )
    results = (node for node, spec in pairs if spec.kind is OutputKind.USER_OUTPUT)
    return [getattr(getattr(node, "meta", {}).get("val"), "dtype", None) for node in results]


def updated(program: Any) -> list[str]:
    """The buffers, parameters and inputs that a decomposed program writes to."""
    specs = program.graph_signature.output_specs
    return [spec.target for spec in specs if "MUTATION" in spec.kind.name]


def user_inputs(program: Any) -> dict[str, Any]:
    """What each was at export: a fake tensor, a symbol or a constant."""
    nodes = (node for node in program.graph.nodes if node.op == "placeholder")
    return {
        node.name: getattr(spec.arg, "value", node.meta.get("val"))
        for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True)
        if spec.kind is InputKind.USER_INPUT
    }


def _check_updates(program: Any, names: Mapping[str, str], source: str) -> None:
    """Decomposing renames the inputs, and `names` gives back their own."""
    if changed := [names[each] for each in updated(program) if each in names]:
        raise InputError(
            f"{source} updates {', '.join(changed[:5])} in place, and a library leaves its inputs "
            "as they are. Return the new values, or keep them in buffers"
        )
    nodes = (node for node in program.graph.nodes if node.op == "placeholder")
    pairs = zip(nodes, program.graph_signature.input_specs, strict=True)
    used = {spec.target for node, spec in pairs if node.users} | {*updated(program)}
    if tie := _tie(program, updated(program), used):
        raise InputError(f"{source} updates a tensor that has two names: {tie}")


def _tie(program: Any, names: Iterable[str], others: Container[str]) -> str | None:
    """Says which of the named tensors lies in the storage of one of the others."""
    places = {
        name: x.untyped_storage().data_ptr()
        for name, x in (program.state_dict | program.constants).items()
        if name in others and isinstance(x, torch.Tensor) and x.numel()
    }
    for name in names:
        if tied := [n for n, place in places.items() if n != name and place == places.get(name)]:
            return f"{name} shares its storage with {tied[0]}"
    return None


def _state(name: str, parameter: Tensor, initial: Tensor, new: Tensor) -> signature.State:
    """torch gives the operand of a `copy_`, which is still to be converted and broadcast."""
    current().place = f"the update of {name}"
    fitted = layout.broadcast_to(new.astype(parameter.dtype), parameter.shape)
    return signature.State(parameter, initial, fitted)


def _parameters(
    examples: Mapping[str, Any], shapes: Mapping[str, Shape], is_strict: bool, known: dict[str, Dim]
) -> dict[str, Tensor]:
    """Tensors, and integers that are dynamic. `known` gains torch's symbols."""
    declared: dict[str, list[Any]] = {
        name: [graphs.spelling(size) for size in getattr(example, "shape", ())]
        for name, example in examples.items()
        if isinstance(example, torch.Tensor | torch.SymInt)
    }
    for name, shape in by_input(shapes, declared, is_strict).items():
        check_fit(name, shape, declared[name], known)
    for text, size in [*known.items()]:
        _solve(text, size, known)
    axes = [(name, *each) for name, dims in declared.items() for each in enumerate(dims)]
    for name, axis, text in sorted(axes, key=lambda each: not str(each[2]).isidentifier()):
        if isinstance(text, str) and text not in known:
            found = signature.input_size(text, known)
            known[text] = current().symbol(f"{name}_{axis}", True) if found is None else found
            _solve(text, known[text], known)
    parameters = {}
    for name, dims in declared.items():
        dtype = dtype_name(getattr(examples[name], "dtype", torch.int64))
        parameters[name] = signature.parameter(name, [known.get(n, n) for n in dims], dtype)
    for name, axis, text in axes:
        if isinstance(text, str) and not text.isidentifier():
            holds = sizes.equal(known[text], formula(text, known.get))
            current().require(holds, f"axis {axis} of `{name}` must have the form {text}")
    return parameters


def _solve(text: str, size: Dim, known: dict[str, Dim]) -> None:
    """An axis may be `2*n + 1` where no axis is `n`."""
    if found := re.fullmatch(r"(?:(\d+)\*)?(\w+)(?: ([+-] \d+))?", text):
        factor, offset = int(found[1] or 1), int((found[3] or "0").replace(" ", ""))
        known.setdefault(found[2], (size - offset) // factor)


def _argument(example: Any, parameter: Tensor | None, importer: graphs.Importer) -> Any:
    """The export has built each constant argument into the graph, so it needs no parameter."""
    if isinstance(example, torch.SymInt) and parameter is not None:
        return importer.held(values.integer(parameter), example)
    return example if parameter is None else parameter


def _check_ranges(program: Any, examples: Mapping[str, Any], known: Mapping[str, Dim]) -> None:
    places = {str(example): f"`{name}`" for name, example in examples.items()}
    for name, example in reversed([*examples.items()]):
        for axis, size in enumerate(getattr(example, "shape", ())):
            places[str(size)] = f"axis {axis} of `{name}`"
    for symbol, ends in program.range_constraints.items():
        if (text := str(symbol)) in known and text in places:
            start = f"{places[text]} was exported for sizes of"
            if ends.lower > symbol.subs(dict.fromkeys(symbol.free_symbols, TRACED_FROM)):
                holds = sizes.less_equal(int(ends.lower), known[text])
                current().require(holds, f"{start} at least {ends.lower}", is_stated=True)
            if ends.upper < sizes.LARGEST:
                holds = sizes.less_equal(known[text], int(ends.upper))
                current().require(holds, f"{start} at most {ends.upper}", is_stated=True)


def _check_guards(saved: archive.Archive, given: list[Any]) -> None:
    """A branch on a size is not in the graph. The file only states the condition that held."""
    known: dict[str, Any] = {}
    for path, value in zip(saved.inputs, given, strict=True):
        name = ".".join(map(str, path))
        known[name] = value
        for axis, size in enumerate(getattr(value, "shape", ())):
            known[f"{name}.size().{axis}"] = size

    def named(text: str) -> Any:
        """Guards reach an input as in `L['args'][0].mask.size()[1]`, but `forward` has `args_0`."""
        name = re.sub(r"\['?([^\]']*)'?\]", r".\1", text).removeprefix("L.")
        return known.get(name, known.get(name.replace(".", "_", 1)))

    for guard in saved.guards:
        if not re.search(r"\.(stride|storage_offset)\(", guard):  # inputs are always contiguous
            plain = re.sub(r"L\['(\w+)'\]", r"\1", guard).replace(".size()", ".shape")
            holds = formula(guard, named, has_floats=True)
            current().require(
                holds, f"the model was exported only for inputs with {plain}", is_stated=True
            )


def _stored(program: Any, spec: Any, state: Mapping[str, Tensor]) -> Any:
    if spec.kind is InputKind.TOKEN:  # it only orders effects
        return None
    return state.get(spec.target, functools.cache(lambda: _weight(program, spec.target)))


def _weight(program: Any, name: str) -> Tensor:
    return graphs.from_torch((program.state_dict | program.constants)[name])


def _outputs(program: Any, paths: list[archive.Path], results: Any) -> list[tuple[str, Tensor]]:
    """A result of None is left out, and a number becomes a tensor."""
    specs, nodes = program.graph_signature.output_specs, program.graph.output_node().args[0]
    own = [
        (result, node)
        for result, node, spec in zip(results, nodes, specs, strict=True)
        if spec.kind is OutputKind.USER_OUTPUT
    ]
    outputs = []
    for path, (result, node) in zip(paths, own, strict=True):
        name = ".".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))
        if isinstance(result, Tensor):
            outputs.append((name, result))
        elif result is not None:
            example = node.meta["val"] if isinstance(node, torch.fx.Node) else node
            outputs.append((name, scalars.as_tensor(result, scalar_dtype(example))))
    return outputs
