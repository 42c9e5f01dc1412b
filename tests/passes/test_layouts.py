import pytest

from relax_cse import ElideLayouts, Reason
from tests.support.rewrites import assert_same_bits, expect, expect_kept, run
from tests.support.script import module

PASS = ElideLayouts()
PARAMS = """x: R.Tensor((2, 3, 4), "float32"), q: R.Tensor((3, 3, 3), "float32"),
             u: R.Tensor((1, 4), "float32"), s: R.Tensor((n, 4), "float32")"""

# A chain, and what it becomes.
CHAINS = [
    ("R.permute_dims(R.permute_dims(x))", "x"),
    ("R.permute_dims(R.permute_dims(x, [1, 2, 0]), [-1, 0, 1])", "x"),
    ("R.permute_dims(R.permute_dims(q, [1, 2, 0]), [1, 2, 0])", "R.permute_dims(q, [2, 0, 1])"),
    ("R.permute_dims(R.permute_dims(x, [1, 0, 2]), [0, 2, 1])", "R.permute_dims(x, [1, 2, 0])"),
    ("R.reshape(R.flatten(x), (2, 3, 4))", "x"),
    ("R.reshape(R.expand_dims(R.reshape(x, (6, 4)), 0), (4, 6))", "R.reshape(x, (4, 6))"),
    ("R.reshape(R.permute_dims(u), (2, 2))", "R.reshape(u, (2, 2))"),
    ("R.permute_dims(R.reshape(R.flatten(R.permute_dims(x)), (4, 3, 2)))", "x"),
    ("R.broadcast_to(R.broadcast_to(u, (3, 4)), (2, 3, 4))", "R.broadcast_to(u, (2, 3, 4))"),
    ("R.reshape(R.reshape(s, (n * 2, 2)), (n, 4))", "s"),
    ("R.reshape(R.flatten(s), (n, 2, 2))", "R.reshape(s, (n, 2, 2))"),
    ("R.expand_dims(R.expand_dims(s, 0), 2)", "R.expand_dims(s, [0, 2])"),
]


@pytest.mark.parametrize(("chain", "joined"), CHAINS)
def test_chain(chain, joined):
    listing = f"""
        def main({PARAMS}):
            with R.dataflow():
                r = R.exp({chain})  #> r = R.exp({joined})
                R.output(r)
            return r
    """
    expect(PASS, listing)


def test_every_chain_keeps_its_bits():
    results = ", ".join(f"R.negative({chain})" for chain, _ in CHAINS)
    before = module(f"def main({PARAMS}): return ({results})")
    assert_same_bits(before, run(PASS, before)[0])


@pytest.mark.parametrize(
    "chain",
    [
        "R.reshape(R.permute_dims(x), (2, 3, 4))",
        "R.permute_dims(R.reshape(q, (9, 3)))",
        "R.reshape(R.broadcast_to(u, (3, 4)), (4, 3))",
        "R.permute_dims(R.exp(R.permute_dims(q)))",
    ],
)
def test_near_miss(chain):
    expect_kept(PASS, f"def main({PARAMS}): return R.exp({chain})")


def test_a_chain_that_tvm_can_fuse_does_not_become_a_reshape_that_it_cannot():
    source = """
        def main(s: R.Tensor((1, n), "float32")):
            return R.exp(R.expand_dims(R.squeeze(s, 0), 1))
    """
    expect_kept(PASS, source)


def test_a_link_that_has_another_user_stays():
    expect(
        PASS,
        """
        def main(w: M, c: FLAG):
            a = R.permute_dims(w)
            if c:
                r = R.sum(R.permute_dims(a))  #> r = R.sum(w)
            else:
                r = R.sum(a)
            return r
        """,
    )


@pytest.mark.parametrize("written", ["x", "copy"])
def test_a_chain_stays_if_it_is_written(written):
    source = f"""
        def main(x: V):
            copy = R.flatten(x)
            b = bump({written})
            return R.exp(R.reshape(copy, (4,)))
    """
    expect_kept(PASS, source, Reason.OPERAND_WRITTEN)


def test_a_source_that_is_out_of_scope_stays_hidden():
    source = """
        def main(w: M):
            with R.dataflow():
                a = R.exp(w)
                b = R.permute_dims(a)
                R.output(b)
            return R.sin(R.permute_dims(b))
    """
    expect_kept(PASS, source, Reason.OUT_OF_SCOPE)


def test_a_round_trip_to_an_output_becomes_a_copy():
    listing = """
        def main(w: M):
            r = R.permute_dims(R.permute_dims(w))  #> r = R.maximum(w, w)
            return r
    """
    expect(PASS, listing)


def test_an_output_does_not_become_a_view_of_an_input():
    source = """
        def main(w: M):
            copy = R.flatten(w)
            with R.dataflow():
                view = R.reshape(copy, (3, 2))
                r = view
                R.output(r)
            return r
    """
    expect_kept(PASS, source, Reason.OUTPUT)
