"""Spellings of an axis that we take as equal must compute the same."""

import numpy as np
import pytest

from relax_cse.ops.facts import ops_where
from tests.support.execute import bits, execute
from tests.support.script import apply, module

SIMPLE = "argmax argmin argsort cumprod cumsum flip sort nn.softmax nn.log_softmax".split()
REDUCTIONS = "max mean min prod std sum variance".split()

# A call with a gap, two spellings to put in it, and another axis.
CALLS = [
    *((f"R.{op}(x, axis=@)", "-1", "2", "1") for op in SIMPLE),
    *((f"R.{op}(x, axis=@)", "[-1, 0]", "[0, 2]", "[0, 1]") for op in REDUCTIONS),
    *((f"R.{op}(x, axis=@)", "None", "[2, 1, 0]", "[0, 1]") for op in REDUCTIONS),
    *(
        (f"R.{op}((x, x), axis=@)", "-1", last, "1")
        for op, last in [("concat", "2"), ("stack", "3")]
    ),
    ("R.median(x, axis=@)", "[-1]", "[2]", "[1]"),
    ("R.squeeze(ones, axis=@)", "[-1, 0]", "[0, 2]", "[0, 1]"),
    ("R.expand_dims(x, axis=@)", "[-1, 0]", "[0, 4]", "[0, 3]"),
    ("R.permute_dims(x, @)", "None", "[-1, 1, 0]", "[0, 1, 2]"),
    ("R.repeat(x, 2, axis=@)", "-1", "2", "None"),
    ("R.split(x, 2, axis=@)", "-1", "2", "1"),
    ("R.topk(x, axis=@)", "-1", "2", "1"),
    ("R.take(x, i, axis=@)", "-1", "2", "1"),
    ("R.gather_elements(x, i, axis=@)", "-1", "2", "1"),
    ("R.scatter_elements(x, i, x, axis=@)", "-1", "2", "1"),
    ("R.slice_scatter(x, x, 0, 2, 1, axis=@)", "-1", "2", "1"),
    ("R.strided_slice(x, [@], [0], [1])", "-1", "2", "1"),
    ("R.one_hot(i, R.prim_value(1), R.prim_value(0), 2, axis=@)", "-1", "3", "2"),
    ("R.reverse_sequence(x, j, seq_axis=@)", "-1", "2", "1"),
    ("R.quantize(x, v, z, axis=@)", "-1", "2", "1"),
    ("R.dequantize(i, v, z, axis=@)", "-1", "2", "1"),
    ("R.nn.prelu(x, v, axis=@)", "-1", "2", "1"),
    ("R.nn.layer_norm(x, v, v, axes=@)", "[-1]", "[2]", "[1]"),
    ("R.nn.rms_norm(x, v, axes=@)", "[-1]", "[2]", "[1]"),
    ("R.nn.group_norm(x, v, v, 1, channel_axis=1, axes=@)", "[-1]", "[2]", "[0]"),
    ("R.nn.instance_norm(x, v, v, channel_axis=1, axes=@)", "[-1]", "[2]", "[0]"),
]


def three_calls(call, *spellings):
    first, second, third = (call.replace("@", spelling) for spelling in spellings)
    return module(f"""
        def main(x: R.Tensor((2, 2, 2), "float32"), i: R.Tensor((2, 2, 2), "int32"),
                 v: R.Tensor((2,), "float32"), j: R.Tensor((2,), "int32"),
                 z: R.Tensor((2,), "int8"), ones: R.Tensor((1, 1, 1), "float32")):
            a = {first}
            b = {second}
            c = {third}
            return (a, b, c)
    """)


@pytest.mark.parametrize("case", CALLS, ids=lambda case: case[0].replace("@", case[1]))
def test_spellings_merge_and_give_the_same_bits(case):
    before = three_calls(*case)
    _, decisions = apply(before)
    assert [(each.variable, each.twin, each.merged) for each in decisions] == [("b", "a", True)]

    both = three_calls(*case[:3], case[1])
    rng = np.random.default_rng(0)
    inputs = [
        rng.uniform(0, 2, [int(n) for n in param.ty.shape.values]).astype(str(param.ty.dtype.dtype))
        for param in both["main"].params
    ]
    assert bits(execute(apply(both)[0], [inputs])) == bits(execute(both, [inputs]))


def test_every_op_in_the_table_is_tried():
    tried = {"relax." + call[2:].split("(")[0] for call, *_ in CALLS}
    assert tried == {*ops_where(lambda facts: facts.axes), "relax.strided_slice"}
