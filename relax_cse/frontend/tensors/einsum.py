"""Einstein summation, as diagonals, sums and products of matrices."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

from relax_cse.frontend.tensors import broadcasting, indexing, layout, reductions, sizes
from relax_cse.frontend.tensors.arithmetic import wide
from relax_cse.frontend.tensors.layers import matmul
from relax_cse.frontend.tensors.tensor import Tensor, held
from relax_cse.support.errors import Refusal

Label: TypeAlias = str | int  # a letter, or an axis of the ellipsis, counted from its end

_TERM = r"[A-Za-z]*(?:\.\.\.)?[A-Za-z]*"


class _Term(NamedTuple):
    tensor: Tensor
    labels: list[Label]

    def shape(self, labels: Sequence[Label]) -> list[sizes.Dim]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def ordered(self, labels: Sequence[Label]) -> Tensor:
        return layout.permute(self.tensor, [*map(self.labels.index, labels)])


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """Axes of one label broadcast between operands."""
    found = re.fullmatch(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?", "".join(equation.split()))
    if not found or found[1].count(",") != len(operands) - 1:
        raise Refusal(f"`{equation}` is not an equation for {len(operands)} operands")
    texts = zip(operands, found[1].split(","), strict=True)
    terms = [_Term(wide(x), _labels(text, x.ndim)) for x, text in texts]
    every = [label for term in terms for label in term.labels]
    dots = len({label for label in every if isinstance(label, int)})
    once = "".join(sorted(x for x in every if isinstance(x, str) and every.count(x) == 1))
    output = f"...{once}" if found[2] is None else found[2]
    wanted = _labels(output, len(output.replace("...", "")) + dots * ("..." in output))
    if len({*wanted} & {*every}) < len(wanted):
        raise Refusal(f"the result of `{equation}` has a label twice, or one that no operand has")
    result, *pending = map(_diagonal, terms)
    while pending:
        other = pending.pop(0)
        kept = {*wanted, *(label for term in pending for label in term.labels)}
        result = _contracted(result, other, kept)
    return _summed(result, wanted).ordered(wanted).astype(operands[0].dtype)


def _labels(text: str, rank: int) -> list[Label]:
    before, dots, after = text.partition("...")
    rest = rank - len(before) - len(after)
    if rest < 0 or (rest and not dots):
        raise Refusal(f"`{text}` does not label {rank} axes")
    return [*before, *range(-rest, 0), *after]


def _diagonal(term: _Term) -> _Term:
    """With one axis for each label."""
    distinct = [*dict.fromkeys(term.labels)]
    if distinct == term.labels:
        return term
    x, shape = held(term.tensor, term.shape(term.labels)), term.shape(distinct)
    places = [layout.positions(shape, distinct.index(label)) for label in term.labels]
    return _Term(indexing.gather(x, places), distinct)


def _summed(term: _Term, kept: Collection[Label]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    return _Term(reductions.total(term.tensor, axes), [x for x in term.labels if x in kept])


def _contracted(left: _Term, right: _Term, kept: set[Label]) -> _Term:
    left, right = _summed(left, kept | {*right.labels}), _summed(right, kept | {*left.labels})
    shared = [label for label in left.labels if label in right.labels]
    batch, inner = [x for x in shared if x in kept], [x for x in shared if x not in kept]
    rows, columns = ([x for x in term.labels if x not in shared] for term in (left, right))
    depth = broadcasting.common_shape(left.shape(inner), right.shape(inner))

    def matrices(term: _Term, own: list[Label]) -> Tensor:
        outer, shape = term.shape(batch), term.shape(own)
        whole = layout.broadcast_to(term.ordered([*batch, *own, *inner]), [*outer, *shape, *depth])
        return layout.reshape(whole, [*outer, sizes.product(shape), sizes.product(depth)])

    product = matmul(matrices(left, rows), layout.move_axis(matrices(right, columns), -1, -2))
    shape = [*product.shape[:-2], *left.shape(rows), *right.shape(columns)]
    return _Term(layout.reshape(product, shape), [*batch, *rows, *columns])
