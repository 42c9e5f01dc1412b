"""Symbolic sizes agree with Python's integers, and equal ones compare equal."""

import itertools
import operator
import random

import pytest

from relax_cse.frontend.formulas import Unreadable, formula
from relax_cse.frontend.tensors import layout, sizes
from relax_cse.frontend.tensors.builder import Builder

# Each operation on sizes, and the same on integers.
OPERATIONS = [
    *((each, each) for each in (operator.add, operator.sub, operator.mul)),
    *((lambda a, _, k=k: a // k,) * 2 for k in (2, 3, 4, -2)),
    (lambda a, _: a % 4,) * 2,
    (lambda a, b: a // (b * b + 1),) * 2,
    (sizes.minimum, min),
    (sizes.maximum, max),
    (sizes.less_equal, operator.le),
    (sizes.equal, operator.eq),
    (lambda a, b: sizes.select(sizes.less(a, 2), a, b), lambda a, b: a if a < 2 else b),
]


@pytest.fixture
def symbols():
    with Builder(broadcasts_symbols=True).active() as builder:
        yield builder.symbol("n", True), builder.symbol("m", True)


def at(size, symbols, values):
    return sizes.evaluate(size, dict(zip(sizes.atoms(*symbols), values, strict=True)))


@pytest.mark.parametrize("seed", range(40))
def test_random_expressions_have_the_values_of_integers(symbols, seed):
    rng, points = random.Random(seed), [*itertools.product(range(7), repeat=2)]
    pool = [(size, [point[i] for point in points]) for i, size in enumerate(symbols)]
    pool += [(number, [number] * len(points)) for number in (-3, -1, 0, 1, 2, 5)]
    holding = [*range(len(points))]
    for _ in range(60):
        symbolic, plain = rng.choice(OPERATIONS)
        (a, left), (b, right) = rng.choice(pool), rng.choice(pool)
        size, values = symbolic(a, b), [*map(int, map(plain, left, right))]
        low, high = sizes.bounds(size)
        for index in holding:
            assert low <= at(size, symbols, points[index]) == values[index] <= high, (size, a, b)
        if len(sizes.terms(size)) < 6 and max(map(abs, values)) < 10**4:
            pool.append((size, values))
        is_condition = symbolic in (sizes.less_equal, sizes.equal)
        if is_condition and len(rest := [i for i in holding if values[i]]) > 8:
            sizes.assume(size)
            holding = rest


def test_spellings_of_one_size_are_equal(symbols):
    n, m = symbols
    assert (n * (m + 3) * 768) // (12 * (3 + m)) == 64 * n
    assert ((n - 1) // 2 + 1 - 1) // 2 + 1 == (n + 3) // 4
    assert sizes.minimum(n // 2, n) == n // 2
    assert sizes.minimum(n + m, 2**63 - 1) == m + n
    assert sizes.broadcast(sizes.broadcast(n, m), n) == sizes.broadcast(m, n)
    assert sizes.minimum(n, 512) != n
    sizes.assume(sizes.less_equal(n, 512))
    assert sizes.minimum(n, 512) == n


def test_what_a_branch_assumes_ends_with_it(symbols):
    n, _ = symbols
    with sizes.scope():
        sizes.assume(sizes.less(3, n))
        assert sizes.equal(n, 0) == 0
    assert sizes.equal(n, 0) != 0


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_a_slice_of_any_length_is_pythons(symbols, step):
    for start, end in itertools.product([-(2**63), -4, -1, 0, 2, 2**63 - 1], repeat=2):
        first, count = layout.slice_range(symbols[0], start, end, step)
        for length in range(7):
            found = (at(each, symbols, (length, 0)) for each in (first, count))
            assert [*itertools.islice(itertools.count(next(found), step), next(found))] == [
                *range(length)[start:end:step]
            ]


def test_a_formula_is_read_and_never_run(symbols):
    n, m = symbols
    named = {"n": n, "m": m}.get
    assert formula("2*(n + m) - Max(0, m) // 1", named) == 2 * n + m
    for text in "n + k", "__import__('os').getpid()", "n +", "n // 0":
        with pytest.raises(Unreadable if "0" not in text else Exception, match=r"formula|zero"):
            formula(text, named)
