"""The shape that operands broadcast to, when some of their sizes are symbols."""

import functools
import itertools
from collections.abc import Sequence

from relax_cse.frontend.tensors import sizes
from relax_cse.frontend.tensors.builder import current
from relax_cse.frontend.tensors.sizes import Dim


def common_shape(*shapes: Sequence[Dim]) -> tuple[Dim, ...]:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(functools.reduce(_common_size, column) for column in columns)[::-1]


def _common_size(a: Dim, b: Dim) -> Dim:
    if a == b or 1 in (a, b):
        return b if a == 1 else a
    a_repeats, b_repeats = may_repeat(a, b), may_repeat(b, a)
    fits = sizes.equal(a, b)
    for size, repeats in (a, a_repeats), (b, b_repeats):
        fits = sizes.either(fits, sizes.equal(size, 1)) if repeats else fits
    current().require(fits, f"the sizes {a} and {b} do not broadcast")
    if a_repeats and b_repeats:
        return sizes.broadcast(a, b)
    return b if a_repeats else a if b_repeats else min(a, b, key=_complexity)


def may_repeat(size: Dim, other: Dim) -> bool:
    """Whether to allow for `size` being 1 when `other` is not, which costs an index computation.

    Most such pairs are two spellings of one size, as `min(n, 512)` and `n` are. A few trials tell.
    Should they mislead, the library gives an error for sizes that it could have taken.
    """
    if size == other or size == 1 or sizes.equal(size, 1) == 0 or not current().broadcasts_symbols:
        return False
    if sizes.symbols(size) != sizes.symbols(other):
        return True
    symbols = sorted(sizes.symbols(size, other), key=lambda atom: atom.serial)
    for small, rest in itertools.product((0, 1, 2, 3), (0, 1, 5)):
        for chosen in symbols:
            values = {each: small if each is chosen else rest for each in symbols}
            if sizes.evaluate(size, values) == 1 and sizes.evaluate(other, values) != 1:
                return True
    return False


def _complexity(size: Dim) -> tuple[int, int]:
    atoms = sizes.atoms(size)
    return sum(bool(atom.args) for atom in atoms), max((atom.serial for atom in atoms), default=-1)
