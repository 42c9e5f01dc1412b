"""The calls whose time goes into moving data: norms, softmax, concatenations and reductions."""

from tvm import tirx

from relax_cse.backend.cpu.kernels import rows, streams
from relax_cse.backend.cpu.kernels.operands import Apply, mapped, product
from relax_cse.backend.cpu.sites.absorbing import read
from relax_cse.backend.cpu.sites.site import Plan, Site
from relax_cse.backend.graph import forms
from relax_cse.ir.ffi import op_name
from relax_cse.rewrite.graph import NoMatch
from relax_cse.rules.terms import own_axes
from relax_cse.sizes.arithmetic import Size, equal

_FEW = 4  # operands, which a fused kernel can choose among for each element
_WIDE = 64  # elements. Along a longer row, those choices cost more than a copy.
_SHORT = 512  # terms. The schedules do well on shorter sums, and fuse more with them.
_DEPTH = 3  # of elementwise ops before a sum


def _extents(site: Site) -> tuple[Size, Size, Size]:
    """Of the operand: the elements before, along and after the call's axes, if those adjoin."""
    shape, over = site.graph.shape(site.call.args[0]), sorted(own_axes(site.graph, site.call))
    if not site.is_float32 or not over or over != [*range(over[0], over[-1] + 1)]:
        raise NoMatch
    start, end = over[0], over[-1] + 1
    return product(shape[:start]), product(shape[start:end]), product(shape[end:])


def is_along_rows(site: Site) -> bool:
    _, length, inner = _extents(site)
    over = own_axes(site.graph, site.call)
    return equal(inner, 1) and over == sorted(over) and not forms.is_long(length)


def softmax(site: Site) -> Plan:
    shape = [*_extents(site)[:2]]
    given = read(site.graph, site.call.args[0]).reshaped(shape)
    return Plan(rows.softmax, *shape, given, site.output(shape))


def is_affine_norm(site: Site) -> bool:
    attrs = site.call.attrs
    is_affine = getattr(attrs, "center", True) and getattr(attrs, "scale", True)
    is_last = max(own_axes(site.graph, site.call), default=-1) == len(site.shape) - 1
    return is_affine and is_last and is_along_rows(site) and type(_extents(site)[1]) is int


def norm(site: Site) -> Plan:
    (x, *weights), shape, affine = site.call.args, [*_extents(site)[:2]], None
    for function, weight in zip((tirx.Mul, tirx.Add), weights, strict=False):
        affine = Apply(function, (affine, read(site.graph, weight).broadcast(site.shape)))
    given, epsilon = read(site.graph, x).reshaped(shape), float(site.call.attrs.epsilon)
    return Plan(
        rows.normalise, *shape, given, epsilon, len(weights) > 1, site.output(shape, affine)
    )


def is_worth_copying(site: Site) -> bool:
    """Any other concatenation is better fused with its neighbours."""
    given = site.graph.fields(site.call.args[0])
    if site.call.attrs.axis is None or not all(forms.is_plain(x.ty) for x in (site.call, *given)):
        return False
    axis = int(site.call.attrs.axis) % len(site.shape)
    lengths = [site.graph.shape(x)[axis] for x in given]
    is_wide = any(type(n) is int and n > _WIDE for n in lengths)
    is_inner = axis == len(site.shape) - 1
    return len(given) > 1 and (len(given) > _FEW or not is_inner or is_wide)


def concat(site: Site) -> Plan:
    graph, axis = site.graph, int(site.call.attrs.axis) % len(site.shape)
    outer, inner = product(site.shape[:axis]), product(site.shape[axis + 1 :])
    pairs = [(graph.shape(x)[axis], read(graph, x)) for x in graph.fields(site.call.args[0])]
    return Plan(
        streams.concat, outer, inner, [(n, x.reshaped([outer, n, inner])) for n, x in pairs]
    )


def is_long_sum(site: Site) -> bool:
    length = _extents(site)[1]
    return forms.is_plain(site.call.args[0].ty) and (type(length) is not int or length > _SHORT)


def is_long_row(site: Site) -> bool:
    return is_long_sum(site) and equal(_extents(site)[2], 1)


def reduction(site: Site) -> Plan:
    (outer, length, inner), op = _extents(site), op_name(site.call)
    shape = [outer, length] if equal(inner, 1) else [outer, length, inner]
    terms = mapped(read(site.graph, site.call.args[0], _DEPTH), lambda x: x.reshaped(shape))
    if op in ("relax.max", "relax.min"):
        return Plan(streams.extreme, outer, length, terms, op == "relax.max")
    return Plan(streams.total, outer, length, inner, terms, op == "relax.mean")
