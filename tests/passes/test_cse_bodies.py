"""When two ifs, or two local functions, are the same value."""

import pytest

from relax_cse import Reason
from tests.passes.test_cse_equality import merged
from tests.support.script import check_kept, module


def two_ifs(first, second):
    branch = """
            if c:
                {}
            else:
                r = R.const(0, "float32")
            {} = R.negative(r)"""
    head = """
        def main(x: VAGUE, s: R.Tensor((n, m), "float32"), c: FLAG):
            k, h = T.int64(), T.int64()"""
    return module(
        head
        + branch.format(first, "a")
        + branch.format(second, "b")
        + "\n            return (a, b)"
    )


def checked(size):
    return f'v = R.match_cast(x, R.Tensor(({size},), "float32")); r = R.sum(v)'


@pytest.mark.parametrize(
    ("first", "second", "is_equal"),
    [
        ("r = R.sum(x)", "v = x; r = R.sum(v)", True),
        ("r = R.sum(x)", "r = R.prod(x)", False),
        (checked("k"), checked("h"), True),
        (checked("n"), checked("n"), True),
        (checked("n"), checked("m"), False),
        (checked("k"), checked("n"), False),
        ("r = R.sum(x)", checked("n").replace("sum(v)", "sum(x)"), False),
        (
            "u = R.exp(x); v = R.exp(x); w = R.add(u, v); r = R.sum(w)",
            "u = R.exp(x); w = R.add(u, u); r = R.sum(w)",
            True,
        ),
    ],
)
def test_ifs_are_compared_deeply(first, second, is_equal):
    assert (("b", "a") in merged(two_ifs(first, second))) == is_equal


def test_symbol_that_is_fresh_in_one_if_and_checked_in_the_next():
    check_kept(
        """
        def main(x: VAGUE, y: VAGUE, c: FLAG):
            n = T.int64()
            if c:
                u = R.match_cast(x, R.Tensor((n,), "float32"))
                a = R.sum(u)
            else:
                a = R.sum(y)
            defines = R.match_cast(y, R.Tensor((n,), "float32"))
            if c:
                v = R.match_cast(x, R.Tensor((n,), "float32"))
                b = R.sum(v)
            else:
                b = R.sum(y)
            return (a, b)
        """,
        *[Reason.OUT_OF_SCOPE] * 3,
    )


@pytest.mark.parametrize(("index", "is_equal"), [(0, True), (1, False)])
@pytest.mark.parametrize("whole", ["t", "R.split(x, 2)"])
def test_ifs_that_read_fields(whole, index, is_equal):
    mod = module(f"""
        def main(x: R.Tensor((8,), "float32"), t: R.Tuple(V, V), c: FLAG):
            if c:
                a = R.exp({whole}[0])
            else:
                a = t[0]
            between = t[0]
            if c:
                b = R.exp({whole}[{index}])
            else:
                b = t[0]
            return (a, b)
    """)
    assert (("b", "a") in merged(mod)) == is_equal


def test_check_inside_a_nested_if_differs_from_one_before_it():
    mod = module("""
        def main(x: VAGUE, c: FLAG, d: FLAG):
            if c:
                u = R.match_cast(x, V)
                if d:
                    a = x
                else:
                    a = x
            else:
                a = x
            if c:
                if d:
                    v = R.match_cast(x, V)
                    b = x
                else:
                    b = x
            else:
                b = x
            return (a, b)
    """)
    assert merged(mod) == []


CLOSURES = """
    def main(x: R.Tensor((n,), "float32"), y: R.Tensor((m,), "float32")):
        k, h = T.int64(), T.int64()
        def f(p: R.Tensor(({},), "float32"), q: V):
            return R.sum(R.subtract(p, R.sum(x)))
        def g(p: R.Tensor(({},), "float32"), q: V):
            return R.sum(R.subtract({}, R.sum({})))
        return (f, g)
"""


@pytest.mark.parametrize(
    ("blanks", "is_equal"),
    [
        (("4", "4", "p", "x"), True),
        (("n", "n", "p", "x"), True),
        (("k", "h", "p", "x"), True),
        (("4", "4", "q", "x"), False),
        (("4", "4", "p", "y"), False),
        (("n", "m", "p", "x"), False),
        (("k", "n", "p", "x"), False),
    ],
)
def test_local_functions_are_compared_deeply(blanks, is_equal):
    assert (("g", "f") in merged(module(CLOSURES.format(*blanks)))) == is_equal


def test_recursive_local_functions_merge():
    function = """
            def {0}(p: V, go: FLAG) -> V:
                if go:
                    r = {0}(R.exp(p), R.logical_not(go))
                else:
                    r = p
                return r"""
    head = "\n        def main(x: V, c: FLAG):"
    mod = module(
        head + function.format("f") + function.format("g") + "\n            return g(x, c)"
    )
    assert merged(mod) == [("g", "f")]
