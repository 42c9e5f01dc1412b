"""How many broken libraries `check_library` catches: python -m benchmarks.checker [PATTERN]

Each model's library is checked as it is, and then broken in small ways. A break may change nothing,
as in a row that no token reads. So each broken library is also run beside the whole one on the
model's own inputs, and one whose outputs move by 0.1% of their largest counts as visible.
"""

import argparse
import collections
import logging
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import tvm
import tvm_ffi
from huggingface_hub import hf_hub_download
from tvm import relax

import relax_cse
from benchmarks import files, full_size, zoo
from benchmarks.measure import header, row
from relax_cse.backend.executable import Executable
from relax_cse.check.compare import Tolerance
from relax_cse.check.library import Check
from relax_cse.check.sides import Subject
from relax_cse.check.sources import blame
from relax_cse.frontend.loading import File
from relax_cse.ir.ffi import collect, handle
from relax_cse.runtime.library import opened
from relax_cse.support.isolation import isolated

VISIBLE = 1e-3
QUANTISED = "MiniLM in int8"
Change = Callable[[np.ndarray, np.random.Generator], None]


def one_weight(weight: np.ndarray, rng: np.random.Generator) -> None:
    weight.flat[rng.integers(weight.size)] += 3 * weight.std() or 1


def dropped_bias(weight: np.ndarray, _: np.random.Generator) -> None:
    weight[...] = 0


def swapped_rows(weight: np.ndarray, rng: np.random.Generator) -> None:
    rows = weight.reshape(-1, weight.shape[-1])
    pair = rng.choice(len(rows), 2, replace=False)
    rows[pair] = rows[pair[::-1]]


# Each change, and whether it is for a vector or for a larger weight.
CHANGES = {one_weight: False, dropped_bias: True, swapped_rows: False}


def broken(built: Executable, change: Change, seed: int) -> Executable | None:
    """The same kernels, linked with one constant changed."""
    linker, rng = built._linker, np.random.default_rng(seed)
    constants = collect(linker._lowered["main"], tvm.ir.GenericConst)
    tensors = {handle(x.value): x.value for x in constants if hasattr(x.value, "numpy")}
    arrays = {key: tensor.numpy() for key, tensor in tensors.items()}
    fitting = [
        key
        for key, x in arrays.items()
        if x.dtype == "float32" and x.size > 8 and x.any() and np.isfinite(x).all()
        if (x.squeeze().ndim == 1) == CHANGES[change] and (CHANGES[change] or x.size > x.shape[-1])
    ]
    if not fitting:
        return None
    change(arrays[chosen := fitting[rng.integers(len(fitting))]], rng)
    new, lowered = relax.const(arrays[chosen]), linker._lowered.clone()
    swap = tvm.ir.GenericConst, lambda x: new if _is(x, chosen) else x
    lowered["main"] = tvm_ffi.structural_map(lowered["main"], swap)
    return Executable(linker._linked(lowered, linker._facts, built.mod), built.report, linker)


def _is(constant: tvm.ir.GenericConst, key: int) -> bool:
    return hasattr(constant.value, "numpy") and handle(constant.value) == key


def scaled_output(call: Callable[..., object]) -> Callable[..., object]:
    """Makes the first output of each library 1% larger, as it leaves the library."""

    def scaled(subject: Subject, *arguments: object) -> object:
        outcome = call(subject, *arguments)
        for path in [*outcome.results][: not subject.name]:
            outcome.results[path] = outcome.results[path] * np.float32(1.01)
        return outcome

    return scaled


def model_file(name: str, kind: str, folder: Path) -> tuple[Path, files.Arrays]:
    if name in full_size.MODELS:
        return full_size.onnx_file(name, folder)
    if name == QUANTISED:
        ids = np.random.default_rng(0).integers(1000, 9000, (2, 24))
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")), inputs
    architecture, path = zoo.ARCHITECTURES[name], folder / (name + zoo.FORMATS[kind])
    model, seen, unseen = zoo.seeded(architecture), *map(architecture.inputs, (False, True))
    zoo.export(model, seen, unseen, kind, path)
    return path, {key: value.numpy() for key, value in unseen.items()}


def trial(name: str, kind: str, folder: Path, seeds: int) -> Iterator[tuple[str, bool, str, float]]:
    """For the whole library and each broken one: the change, if it shows, the verdict, the time."""
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    path, inputs = model_file(name, kind, folder)
    built = relax_cse.build(mod := relax_cse.load(path))

    def outputs(library: Executable) -> list[np.ndarray]:
        model = relax_cse.Model(library)
        return [*model.run({port.name: inputs[port.name] for port in model.inputs}).values()]

    def checked(library: Executable) -> tuple[str, float]:
        start = time.perf_counter()
        with mock.patch.object(blame, "first_to_part", lambda *_: ""):  # which takes a build
            check = Check(File.of(str(path)), mod, opened(library), Tolerance.given(None, None))
            found = check.run(None, 0, 600)
        return found.verdict if found or library is not built else str(
            found
        ), time.perf_counter() - start

    yield "none", False, *checked(built)
    for change, seed in ((change, seed) for change in CHANGES for seed in range(seeds)):
        if (other := broken(built, change, seed)) is not None:
            is_visible = not files.error(outputs(other), outputs(built)) < VISIBLE
            yield change.__name__, is_visible, *checked(other)
    if seeds:
        with mock.patch.object(Subject, "call", scaled_output(Subject.call)):
            yield "scaled_output", True, checked(built)[0].partition(" ")[0], 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pattern", nargs="?", default="", help="only names that match")
    parser.add_argument("--format", default="onnx", choices=zoo.FORMATS, help="of the small models")
    parser.add_argument("--seeds", type=int, default=1, help="how often to make each change")
    parser.add_argument("--keep", type=Path, help="a folder for the exported files, to use again")
    options, counts = parser.parse_args(), collections.defaultdict(collections.Counter)
    names = [*full_size.MODELS, QUANTISED, *zoo.ARCHITECTURES]
    header("Model", "Whole library", "Check (s)", "Missed")
    with tempfile.TemporaryDirectory() as temporary:
        how = options.format, options.keep or Path(temporary), options.seeds
        for name in filter(re.compile(options.pattern).search, names):
            (*_, verdict, seconds), *rest = isolated(lambda n=name: trial(n, *how), 1800)
            counts["none"].update(all=1, caught=verdict != "equal")
            for change, is_visible, found, _ in rest:
                is_caught = found == "different"
                counts[change].update(
                    all=1, caught=is_caught, visible=is_visible, both=is_visible and is_caught
                )
            missed = (
                f"{x}{' (visible)' * seen}" for x, seen, found, _ in rest if found != "different"
            )
            row(name, verdict, f"{seconds:.0f}", ", ".join(missed))
    header("Change", "Libraries", "Not equal", "Visible", "Visible and caught")
    for change, count in counts.items():
        row(change, *(int(count[key]) for key in ("all", "caught", "visible", "both")))
    raise SystemExit(counts["none"]["caught"] > 0)


if __name__ == "__main__":
    main()
