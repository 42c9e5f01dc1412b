"""Convolutions whose channels come last, in one to three dimensions."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tvm import relax

from relax_cse.backend.cpu.kernels import convolution, matmul, winograd
from relax_cse.backend.cpu.kernels.convolution import Window
from relax_cse.backend.cpu.kernels.operands import Strided, product
from relax_cse.backend.cpu.sites.absorbing import read
from relax_cse.backend.cpu.sites.site import Plan, Site
from relax_cse.backend.graph import forms
from relax_cse.rewrite.graph import NoMatch, with_type
from relax_cse.sizes.arithmetic import Size, equal

_REREAD = 2  # times. An image that windows read more often is first laid out for them.


class _Geometry(NamedTuple):
    images: Size
    windows: list[Window]
    groups: int
    inputs: int  # the channels of one group
    outputs: int  # those of all groups

    @property
    def taps(self) -> int:
        return math.prod(window.taps for window in self.windows)

    @property
    def is_padded(self) -> bool:
        return any(window.before or window.after for window in self.windows)

    @property
    def is_reread(self) -> bool:
        return math.prod(window.taps / window.stride for window in self.windows) > _REREAD


def _geometry(site: Site) -> _Geometry:
    graph, attrs, (x, w) = site.graph, site.call.attrs, site.call.args
    rank = len(site.shape) - 2
    names, padding = "DHW"[3 - rank :], [*map(int, attrs.padding)]
    is_last = attrs.data_layout == attrs.out_layout == f"N{names}C"
    if (
        not is_last
        or min(padding) < 0
        or not forms.is_convolution(graph, site.call, site.registers)
    ):
        raise NoMatch
    images, *lengths, _ = graph.shape(x)
    *taps, inputs, outputs = (graph.shape(w)[axis] for axis in _weight_order(site))
    moves = map(int, attrs.strides), map(int, attrs.dilation), padding[:rank], padding[rank:]
    windows = [*map(Window, lengths, site.shape[1:-1], taps, *moves)]
    return _Geometry(images, windows, int(attrs.groups), inputs, outputs)


def _weight_order(site: Site) -> list[int]:
    names = "DHW"[5 - len(site.shape) :]
    return [site.call.attrs.kernel_layout.index(name) for name in f"{names}IO"]


def _weights(site: Site) -> Strided:
    """The axes are (tap, ..., input, output)."""
    view: Strided = read(site.graph, site.call.args[1])
    return view.permuted(_weight_order(site))


def _by_group(image: Strided, shape: _Geometry) -> Strided:
    """The axes are (group, image, ..., channel)."""
    lengths = [window.length for window in shape.windows]
    split = image.reshaped([shape.images, *lengths, shape.groups, shape.inputs])
    return split.permuted([len(lengths) + 1, *range(len(lengths) + 1), len(lengths) + 2])


def is_of_bytes(site: Site) -> bool:
    return site.dtype == "int32"


def of_bytes(site: Site) -> Plan:
    """A word of the image holds several channels."""
    shape, x = _geometry(site), site.call.args[0]
    words = shape.inputs // site.registers.integers_in_word
    sizes = matmul.Sizes(1, product(site.shape[:-1]), shape.taps * words, shape.outputs)
    image = replace(Strided.of(x, [1, *site.graph.shape(x)[:-1], words]), dtype="int32")
    left = (
        convolution.windows_of(image, shape.windows, words, "int32")
        if shape.is_padded
        else convolution.windows_in_place(image, shape.windows)
    )
    right = _weights(site).reshaped([1, shape.taps * shape.inputs, shape.outputs])
    output = site.output([1, sizes.rows, shape.outputs])
    return Plan(matmul.matmul, sizes, left, site.packed(right, sizes), output)


def is_depthwise(site: Site) -> bool:
    """Or its groups are so small that several lie in one vector."""
    shape, lanes = _geometry(site), site.new_code().lanes
    is_square = shape.groups > 1 and shape.groups * shape.inputs == shape.outputs
    return (
        site.is_float32 and is_square and lanes // 2 % shape.inputs == 0 and len(shape.windows) <= 2
    )


def depthwise(site: Site) -> Plan:
    shape = _geometry(site)
    windows, channels = [Window(1, 1, 1), *shape.windows][-2:], shape.outputs
    image = read(site.graph, site.call.args[0])
    image = image.reshaped([shape.images, *(window.length for window in windows), channels])
    output = site.output([shape.images, *(window.count for window in windows), channels])
    rows = [shape.taps * shape.inputs, channels]
    weights = _weights(site).reshaped(rows)
    weights = site.weights.derived(site.graph, weights, rows, np.asarray) or weights
    operands = image, weights, output
    return Plan(convolution.depthwise, shape.images, windows, channels, shape.inputs, *operands)


def suits_winograd(site: Site) -> bool:
    shape = _geometry(site)
    pays = winograd.pays(site.new_code(), shape.windows, shape.inputs, shape.outputs)
    return site.is_float32 and shape.groups == 1 and pays


def by_winograd(site: Site) -> Plan:
    graph, shape, weights, x = site.graph, _geometry(site), _weights(site), site.call.args[0]
    stored = [shape.taps, shape.inputs, shape.outputs]
    spread = site.weights.derived(graph, weights, stored, winograd.transformed)
    signs = site.weights.derived(graph, weights, stored, winograd.signs)
    if spread is None or signs is None:
        raise NoMatch
    sizes = matmul.Sizes(winograd.PLACES, 1, shape.inputs, shape.outputs)
    both = winograd.Weights(site.packed(spread, sizes, may_narrow=False), signs.tensor)
    image = read(graph, x)
    if not equal(image.stride(-1), 1):
        image = Strided.of(x, graph.shape(x))
    operands = _by_group(image, shape), both, site.output(site.shape)
    channels = shape.inputs, shape.outputs
    return Plan(winograd.convolution, shape.images, shape.windows, channels, *operands)


def is_of_floats(site: Site) -> bool:
    return site.is_float32


def as_matmul(site: Site) -> Plan:
    """Its rows are the windows."""
    shape, count = _geometry(site), product(site.shape[:-1])
    groups, columns = shape.groups, shape.outputs // shape.groups
    sizes = matmul.Sizes(groups, count, shape.taps * shape.inputs, columns)
    right = _weights(site).reshaped([sizes.depth, groups, columns]).permuted([1, 0, 2])
    output = site.output([count, groups, columns]).mapped(lambda y: y.permuted([1, 0, 2]))
    return Plan(matmul.matmul, sizes, _windows(site, shape), site.packed(right, sizes), output)


def _windows(site: Site, shape: _Geometry) -> Strided | matmul.Gathered:
    """One copy of the image, padded and with its channels last, is less than one of each window."""
    x = site.call.args[0]
    image = read(site.graph, x)
    is_regular = not shape.is_padded and all(len(runs) <= 1 for runs in image.axes[1:])
    if shape.is_reread and not (is_regular and equal(image.stride(-1), 1)):
        if shape.is_padded:
            sides = [n for window in shape.windows for n in (window.before, window.after)]
            x = with_type(relax.op.nn.pad(x, [0, 0, *sides, 0, 0]))
        lengths = zip(shape.windows, site.graph.shape(x)[1:-1], strict=True)
        shape = shape._replace(
            windows=[w._replace(length=n, before=0, after=0) for w, n in lengths]
        )
        image, is_regular = Strided.of(x, site.graph.shape(x)), True
    if is_regular and (shape.taps == 1 or equal(image.stride(-1), 1) or shape.is_reread):
        return convolution.windows_in_place(_by_group(image, shape), shape.windows)
    return convolution.windows_of(_by_group(image, shape), shape.windows, shape.inputs)
