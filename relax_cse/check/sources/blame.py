"""Finds the first node of a model whose value parts from the source's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from relax_cse.backend.build import build
from relax_cse.check import outcomes
from relax_cse.check.compare import Tolerance, compare
from relax_cse.check.excuses import Excuses
from relax_cse.check.inputs.values import Case
from relax_cse.check.outcomes import Outcome
from relax_cse.check.sides import Subject
from relax_cse.frontend import loading, signature
from relax_cse.frontend.loading import File
from relax_cse.runtime.library import Library


def first_to_part(
    file: File,
    library: Library,
    device: Any,
    source: Subject,
    arguments: Sequence[Any],
    tolerance: Tolerance,
) -> str:
    """A sentence. The file is imported again, with the value of every node as an output."""
    wanted = source.trace(arguments)

    def agree(old: Any, new: Any) -> bool:
        """With no further runs to go by, an element has the scale of those around it."""
        first, second = (Outcome(outcomes.leaves(each), {}) for each in (old, new))
        excuses = Excuses(Case(()), tolerance, lambda _: first)
        return not excuses.beyond_scale(compare(first, second, tolerance))

    shapes = {
        port.name: np.shape(x) for port, x in zip(library.model.inputs, arguments, strict=True)
    }
    with signature.every_value() as places:
        mod = loading.read(file, shapes, is_strict=False)
    machine = relax.VirtualMachine(build(mod), tvm.cpu())

    def values() -> dict[str, Any]:
        found = outcomes.call(machine["main"], arguments).results.values()
        return dict(zip(map(str, mod["main"].attrs["output_names"]), found, strict=False))

    ours, again = values(), values()
    # A random draw always parts from the source's, but the outputs were found not to depend on it.
    steady = {name for name in ours if agree(ours[name], again[name])}
    shared = [name for name in places if name in wanted and name in steady]
    for name in shared:
        if not agree(wanted[name], ours[name]):
            return f"The first value to part from the source is that of {places[name]}"
    seen = _seen_in(library, device, arguments)

    def is_seen(name: str) -> bool:
        alike = seen.get((wanted[name].size, wanted[name].dtype), ())
        return any(agree(wanted[name].ravel(), x) for x in alike)

    # Fused values never reach memory, so the fault lies somewhere after the last that does.
    last = max((index for index, name in enumerate(shared) if is_seen(name)), default=-1)
    suspects = [places[name] for name in shared[last + 1 :]] or [*places.values()][-1:]
    return (
        f"A new import agrees with the source at every node, so the library may be of another "
        f"file. The first value that it does not show is that of {suspects[0]}"
    )


def _seen_in(library: Library, device: Any, arguments: Sequence[Any]) -> dict[Any, list[Any]]:
    """What each call in the library wrote or returned, by size and dtype."""
    seen: dict[Any, list[Any]] = {}

    def note(_: Any, name: str, is_before: bool, result: Any, *args: Any) -> int:
        last = args[-1] if args and not name.startswith("vm.builtin") else None
        if not is_before and isinstance(last, tvm.runtime.Tensor):
            array = last.numpy()
            seen.setdefault((array.size, array.dtype), []).append(array.ravel())
        return int(relax.VMInstrumentReturnKind.NO_OP)

    machine = relax.VirtualMachine(library.module, device)
    machine.set_instrument(note)
    outcomes.call(library.bound(machine, library.description.function, device), arguments, device)
    return seen
