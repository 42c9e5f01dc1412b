"""Which dynamic axes of the inputs share a symbol.

A file names each such axis, but ONNX Runtime takes the name for a label: two axes named `length`
may differ, and one named `past + 1` may be anything. Yet kernels are simpler and faster where equal
sizes are one symbol. So a model is first read with a symbol for each axis. Where its ops then need
what the labels say, it is read again with those axes tied.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from relax_cse.frontend import signature
from relax_cse.frontend.tensors import sizes
from relax_cse.frontend.tensors.builder import current
from relax_cse.frontend.tensors.sizes import Atom, Dim

Declared = Mapping[str, list[int | str | None]]  # for each input, a number or a label for each axis

_NAME = re.compile(r"[^\W\d]\w*")
# The conditions are tried at sizes that most strides divide, and within most tables of positions.
_PROBE, _STEP = 96, 32


class Axis(NamedTuple):
    input: str
    place: int


class Labels:
    def __init__(self, declared: Declared) -> None:
        self._declared = declared
        self._labels = {
            Axis(name, place): size
            for name, shape in declared.items()
            for place, size in enumerate(shape)
            if isinstance(size, str)
        }
        self._first = {label: axis for axis, label in reversed(self._labels.items())}
        self._tied: dict[Axis, Axis] = {}  # to an earlier axis of its label
        self._formulas: set[Axis] = set()  # those that are held to their labels
        self._sizes: dict[Axis, Dim] = {}  # in the latest reading

    @property
    def say_anything(self) -> bool:
        """Whether any label is on two axes, or may be a formula."""
        return len(self._first) < len(self._labels) or not all(map(str.isidentifier, self._first))

    def shapes(self) -> dict[str, list[Dim]]:
        """Those of the inputs, in symbols of the current builder."""
        self._sizes = {}
        for axis in sorted(self._labels, key=self._formulas.__contains__):
            formula = self._formula(axis) if axis in self._formulas else None
            if formula is not None:
                self._sizes[axis] = formula
            elif (leader := self._leader(axis)) in self._sizes:
                self._sizes[axis] = self._sizes[leader]
            else:
                self._sizes[axis] = current().symbol(self._labels[axis], is_input=True)

        def size(axis: Axis, declared: int | str | None) -> Dim:
            if declared is None:
                return current().symbol(f"{axis.input}_{axis.place}", is_input=True)
            return declared if isinstance(declared, int) else self._sizes[axis]

        return {
            name: [size(Axis(name, place), each) for place, each in enumerate(shape)]
            for name, shape in self._declared.items()
        }

    def usual_sizes(self) -> dict[str, str]:
        """What its label says of each symbol that is not held to that, in the other symbols."""
        usual = {axis: self._usual(axis) for axis in self._labels}
        return {str(self._sizes[a]): str(n) for a, n in usual.items() if n != self._sizes[a]}

    def tie_all(self) -> None:
        self._tied = {
            axis: self._first[x] for axis, x in self._labels.items() if self._first[x] != axis
        }
        self._formulas = {axis for axis, x in self._labels.items() if not x.isidentifier()}

    def tie_for(self, conditions: Iterable[Dim]) -> None:
        """Ties the axes that these conditions of the latest reading need as their labels say."""
        axes = {sizes.as_atom(size): axis for axis, size in self._sizes.items()}
        probe = {atom: _PROBE + _STEP * number for number, atom in enumerate(axes) if atom}
        usual = {x: sizes.evaluate(self._usual(axes[x]), dict(probe)) for x in probe}
        for condition in conditions:
            values = {atom: usual.get(atom, _PROBE) for atom in sizes.symbols(condition)}
            if sizes.evaluate(condition, dict(values)):
                pinned = (x for x in values if _is_pinned(x, condition, values))
                self._tie([axes[atom] for atom in pinned if atom in axes])

    def _tie(self, axes: list[Axis]) -> None:
        """Those of one label to one another, and a formula to the axes that it names."""
        for axis in axes:
            label = self._labels[axis]
            if len(axes) > 1 and self._formula(axis) is not None:
                self._formulas.add(axis)
                for other in axes:
                    if self._labels[other] in _NAME.findall(label):
                        self._unite(other, self._first[self._labels[other]])
            else:
                self._unite(axis, next(each for each in axes if self._labels[each] == label))

    def _unite(self, one: Axis, other: Axis) -> None:
        first, second = sorted(map(self._leader, (one, other)), key=[*self._labels].index)
        if first != second:
            self._tied[second] = first

    def _leader(self, axis: Axis) -> Axis:
        while axis in self._tied:
            axis = self._tied[axis]
        return axis

    def _usual(self, axis: Axis) -> Dim:
        formula = self._formula(axis)
        return self._sizes[self._first[self._labels[axis]]] if formula is None else formula

    def _formula(self, axis: Axis) -> "Dim | None":
        """`past + seq` is a sum if inputs have those sizes. `batch-size` is just a name."""
        if self._labels[axis].isidentifier():
            return None
        named = {x: self._sizes[first] for x, first in self._first.items() if x.isidentifier()}
        return signature.input_size(self._labels[axis], named)


def _is_pinned(symbol: Atom, condition: Dim, values: dict[Atom, int]) -> bool:
    """Whether `condition` fails as soon as this one symbol has another value."""
    others = 1, values[symbol] - _STEP, values[symbol] + _STEP
    return not any(sizes.evaluate(condition, values | {symbol: other}) for other in others)
