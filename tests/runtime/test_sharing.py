"""`Model` copies an array only where a caller could otherwise tell."""

import numpy as np
import onnx
import pytest
import tvm

import relax_cse
from relax_cse import Model
from tests.frontend.test_onnx import floats, model
from tests.passes.snippets import program

GROWS = """g (float[n,4] past, float[1,4] x) => (float[m,4] present)
    { present = Concat<axis=0>(past, x) }"""


@pytest.mark.parametrize("numpy", [True, False])
def test_a_result_is_fed_back_without_a_copy(numpy, tmp_path):
    onnx.save(model(GROWS), tmp_path / "m.onnx")
    runner = Model(relax_cse.build(relax_cse.load(tmp_path / "m.onnx")))
    rows, past = floats(40, 1, 4), np.zeros((0, 4), "float32")
    past = runner.run({"past": past, "x": rows[0]}, numpy=numpy)["present"]
    (machine,), seen = runner._callers[None]._idle, []
    function = machine.function

    def watched(*arguments):
        result = function(*arguments)
        seen.append((arguments[0].data_ptr(), result.data_ptr()))
        return result

    machine.function = watched
    for row in rows[1:]:
        past = runner.run({"past": past, "x": row}, numpy=numpy)["present"]
    np.testing.assert_array_equal(np.from_dlpack(past), rows[:, 0])
    assert [taken for taken, _ in seen[1:]] == [given for _, given in seen[:-1]]


@pytest.mark.parametrize(
    "body",
    [
        "return x",
        "return R.const([1.0, 2.0, 3.0, 4.0])",
        "y = R.exp(x); return (y, y)",
        "return R.memory.view(x, R.shape([2, 2]))",
        "y = R.const([1.0, 2.0, 3.0, 4.0]); return (R.exp(x), (y,))",
    ],
)
def test_writing_to_a_result_changes_nothing_else(body):
    runner = Model(relax_cse.build(program(body, x='R.Tensor((4,), "float32")')))
    x = np.from_dlpack(tvm.runtime.tensor(floats(4)))  # which is aligned
    inputs = {port.name: np.zeros(port.shape, port.dtype) for port in runner.inputs} | {"x": x}
    wanted = [each.copy() for each in (x, *runner.run(inputs).values())]
    results = [*runner.run(inputs).values()]
    for each in results:
        each += 1
    for found, old in zip(results, wanted[1:], strict=True):
        np.testing.assert_array_equal(found, old + 1)
    for found, old in zip((x, *runner.run(inputs).values()), wanted, strict=True):
        np.testing.assert_array_equal(found, old)
