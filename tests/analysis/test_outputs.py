import itertools

from relax_cse.analysis.effects.outputs import is_sure_view
from relax_cse.ir.program import Program
from tests.support.execute import expressions, run_passes
from tests.support.script import module

SHAPES = ["()", "(1,)", "(1, 1)", "(4,)", "(2, 2)", "(n,)", "(n, 1, 2)"]
OPS = ["R.flatten({})", "R.expand_dims({}, 0)", "R.squeeze({}, [])", "R.reshape({}, (-1, 1))"]


def test_what_is_taken_for_a_view_becomes_one_when_lowered():
    params = ", ".join(f'x{i}: R.Tensor({shape}, "float32")' for i, shape in enumerate(SHAPES))
    calls = [op.format(f"x{i}") for op, i in itertools.product(OPS, range(len(SHAPES)))]
    calls += ["R.reshape(x1, ())", "R.reshape(x2, (1,))", "R.squeeze(x2)", "R.nn.batch_flatten(x6)"]
    lines = "; ".join(f"v{i} = {call}" for i, call in enumerate(calls))
    mod = module(f"""
        def main({params}):
            with R.dataflow():
                {lines}
                out = ({", ".join(f"v{i}" for i in range(len(calls)))})
                R.output(out)
            return out
    """)
    sure = {node.var.name for node in Program(mod).graphs["main"].nodes if is_sure_view(node)}
    lowered = run_passes(mod, ["LegalizeOps", "RewriteDataflowReshape"])
    bindings = [each for each in expressions(lowered) if hasattr(each, "var")]
    views = {b.var.name for b in bindings if str(getattr(b.value, "op", "")).count("relax.reshape")}
    assert len(sure) > 10
    assert [calls[int(name[1:])] for name in sorted(sure - views)] == []
