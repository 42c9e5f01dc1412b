import pytest

from relax_cse import OrderOperands
from tests.support.rewrites import expect, expect_kept

PROGRAM = """
    def main(x: V, y: V, i: INTS, j: INTS):
        a = R.exp(x)
        b = R.{0}({2}, {1})  #> b = R.{0}({1}, {2})
        return b
"""


@pytest.mark.parametrize(
    "call",
    [
        ("add", "x", "y"),
        ("multiply", "y", "a"),
        ("equal", "a", "R.const(2.0)"),
        ("bitwise_xor", "i", "j"),
        ("maximum", "i", "j"),
    ],
)
def test_the_earlier_operand_comes_first(call):
    expect(OrderOperands(), PROGRAM.format(*call))


@pytest.mark.parametrize(
    "call",
    [
        ("subtract", "x", "y"),
        ("divide", "x", "y"),
        ("left_shift", "i", "j"),
        ("less", "x", "y"),
        ("minimum", "x", "y"),
        ("add", "R.const(1.0)", "R.const(2.0)"),
    ],
)
def test_an_order_that_matters_stays(call):
    expect_kept(OrderOperands(), PROGRAM.format(*call))


def test_fast_math_commutes_the_minimum_of_floats():
    expect(OrderOperands(fast_math=True), PROGRAM.format("minimum", "x", "y"))


def test_inside_a_branch_of_a_closure():
    expect(
        OrderOperands(),
        """
        def main(x: V, c: FLAG):
            def f(p: V):
                if c:
                    r = R.add(p, x)  #> r = R.add(x, p)
                else:
                    r = R.subtract(p, x)
                return r
            return f(x)
        """,
    )
