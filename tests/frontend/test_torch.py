"""Small torch.export files give eager torch's results, or an error that names the cause."""

import collections
import dataclasses
import subprocess
import sys

import numpy as np
import pytest

import relax_cse
from tests.frontend.test_onnx import floats
from tests.sweeps.verdicts import difference, runner

torch = pytest.importorskip("torch")
Dim, F = torch.export.Dim, torch.nn.functional


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments):
        return self.inner(*arguments)


def tensors(values):
    return tuple(torch.from_numpy(v.copy()) if isinstance(v, np.ndarray) else v for v in values)


def save(forward, inputs, dynamic=None):
    sizes = dynamic and (tuple(dynamic),)
    program = torch.export.export(Wrapper(forward), tensors(inputs), dynamic_shapes=sizes)
    torch.export.save(program, "m.pt2")
    return "m.pt2"


def agree(forward, inputs, *others, dynamic=None):
    """Exports on `inputs`, compares on those and the `others`, and returns the library."""
    run = runner(relax_cse.load(save(forward, inputs, dynamic)))
    for call in inputs, *others:
        wanted = torch.utils._pytree.tree_leaves(forward(*tensors(call)))
        found = run(*(each for each in call if isinstance(each, np.ndarray)))
        assert difference(found, [each.detach().numpy() for each in wanted], 1e-4, 1e-5) is None
    return run


def test_types_are_promoted_as_in_torch():
    def forward(pixels, mask):
        sums = (pixels != 0).cumsum(-1), pixels.cumsum(-1), pixels.sum(), (mask > 0) + (mask < 1)
        return pixels / 255, mask * 0.25, torch.arange(0, 8, 2) / 8 + mask, pixels + 10, *sums

    agree(forward, (np.uint8([10, 128, 200, 255]), np.array([1, 1, 0, 1])))


def test_every_form_of_indexing():
    def forward(x, i):
        picked = (
            x[i],
            x[:, [0, -1]],
            x[i, :, i],
            x[:, i, i],
            x[-1],
            x[..., 1::2],
            x[None, i[:, None], i],
        )
        return *picked, x[x > 0], x[:, x[0] > 0], x[x[:, 0, 0] > 0, 1]

    run = agree(
        forward, (floats(5, 3, 4), np.array([-2, 1])), (-np.ones((5, 3, 4), "f"), np.array([0, 0]))
    )
    with pytest.raises(ValueError, match="an index is out of range"):
        run(floats(5, 3, 4), np.array([5, 0]))


def test_every_form_of_writing():
    def forward(x, i, v):
        y = x.clone()
        y[i] = v
        y[:, -1] += 1
        y[1::2, :2] = 7
        y[y < 0] = 0
        y.t()[0].mul_(2)
        y[:, i] = v[0, :2]
        return y, x.index_put((i * 0,), v, accumulate=True)

    agree(forward, (floats(5, 3), np.array([-2, 1]), floats(2, 3)))


def test_nans_and_infinities_get_through():
    def forward(x):
        pooled = F.max_pool1d(x[None], 2)
        extremes = x.amax(1), x.argmin(1), x.sort(1)[0], torch.maximum(x, x.flip(1)), pooled
        return x.relu(), x.clamp(-1, 1), x * 0, x != x.flip(1), *extremes

    agree(forward, [np.float32([[np.nan, 1], [1, np.nan], [-np.inf, -np.inf], [np.inf, -0.0]])])


def test_a_size_outside_its_range_is_an_error():
    table = torch.arange(16.0)[None]
    sizes = [{1: Dim("n", min=3, max=16)}]
    run = agree(
        lambda x: x + table[:, : x.shape[1]], [floats(2, 5)], [floats(2, 16)], dynamic=sizes
    )
    for size, words in (17, "at most 16"), (2, "at least 3"):
        with pytest.raises(
            ValueError, match=f"axis 1 of `arguments_0` was exported for .* {words}"
        ):
            run(floats(2, size))
    with pytest.raises(ValueError, match="at most 16"):
        relax_cse.load("m.pt2", {"arguments_0": (2, 17)})


def test_a_branch_on_a_size_is_not_taken_for_granted():
    def forward(x):
        return x + 1 if x.shape[0] % 2 else x - 1

    run = agree(forward, [floats(5)], [floats(7)], dynamic=[{0: Dim.AUTO}])
    with pytest.raises(ValueError, match=r"exported only for inputs with .*shape\[0\] % 2"):
        run(floats(6))


def test_sizes_derived_from_another():
    n = Dim("n", min=2, max=8)
    calls = [(floats(size), floats(2 * size)) for size in (4, 3)]
    agree(lambda x, y: torch.cat([x, x]) + y, *calls, dynamic=[{0: n}, {0: 2 * n}])
    run = agree(lambda y: y.view(-1, 2).sum(1), [floats(8)], [floats(6)], dynamic=[{0: 2 * n}])
    with pytest.raises(ValueError, match="axis 0 of `arguments_0` must have the form 2"):
        run(floats(7))


def test_generous_bounds_cost_no_memory_and_a_size_may_be_1():
    sizes = [{0: Dim("batch", max=1024), 1: Dim("length", max=8192)}]
    calls = [floats(2, 5, 8)], [floats(1, 1, 8)]
    agree(lambda x: (x @ x.transpose(1, 2)).softmax(-1) @ x, *calls, dynamic=sizes)
    assert relax_cse.build(relax_cse.load("m.pt2")).report.planned_bytes == 0


def test_scaling_a_dynamic_size_by_a_float():
    def forward(x):
        return F.interpolate(x, scale_factor=1.5, mode="linear") * x.shape[2] ** -0.5

    agree(forward, [floats(1, 2, 6)], [floats(1, 2, 9)], dynamic=[{2: Dim.AUTO}])


def test_an_empty_cache_and_arguments_that_are_not_tensors():
    def forward(x, mask, use_cache, scale):
        return torch.cat([torch.tensor([]), x], dim=-2) * scale

    agree(forward, (floats(1, 2, 3, 4), None, False, 3))


def test_branches_and_loops():
    def forward(x):
        halved = torch.cond(x.sum() > 0, lambda v: v / 2, lambda v: v.cos(), [x])
        return torch.while_loop(lambda v: v.abs().sum() < 50, lambda v: (v * 2,), (halved,))

    agree(forward, [np.float32([1, 2])], [np.float32([-1, -2])], [np.float32([100, 100])])


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_recurrent_layers(kind):
    layer = getattr(torch.nn, kind)(3, 4, 2, batch_first=True, bidirectional=True).eval()
    agree(layer, [floats(2, 3, 3)], [floats(1, 3, 3)], dynamic=[{0: Dim.AUTO}])


def test_a_model_in_bfloat16():
    layer = torch.nn.Sequential(torch.nn.Linear(300, 4), torch.nn.LayerNorm(4)).bfloat16()
    x = floats(2, 300)
    (found,) = runner(relax_cse.load(save(Wrapper(layer), [torch.tensor(x).bfloat16()])))(
        x.astype("bfloat16")
    )
    wanted = layer(torch.tensor(x).bfloat16()).float().detach()
    np.testing.assert_allclose(found.astype("float32"), wanted, atol=0.03)


def test_random_ops_draw_afresh():
    def forward(x):
        return torch.randn(4000), torch.rand_like(x), F.dropout(x, 0.25, training=True)

    run, ones = runner(relax_cse.load(save(forward, [floats(4000)]))), np.ones(4000, "float32")
    first, second = run(ones), run(ones)
    assert not any(map(np.array_equal, first, second))
    np.testing.assert_allclose([each.mean() for each in first], [0, 0.5, 1], atol=0.1)
    np.testing.assert_allclose(np.unique(first[2]), [0, 4 / 3])


@dataclasses.dataclass
class Output:
    logits: object
    absent: object
    past: object


def test_classes_are_not_needed_and_no_module_is_imported():
    torch.export.register_dataclass(Output, serialized_type_name="this.Output")
    table = collections.defaultdict(list)

    def forward(x, unused):
        return Output(x + 1, None, (x * 2, x * 3))

    save(forward, [floats(2), table])
    code = """import relax_cse, sys
main = relax_cse.load("m.pt2")["main"]
assert "this" not in sys.modules
assert [*main.attrs["output_names"]] == ["logits", "past.0", "past.1"]"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@torch.library.custom_op("tests::relu", mutates_args=())
def namesake(x: torch.Tensor) -> torch.Tensor:
    return -x


namesake.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: x.add_(1) * 2, "updates arguments_0 in place"),
        (lambda x: x.lgamma() + x.digamma(), r"aten.digamma.* \(node `digamma`\), aten.lgamma"),
        (lambda x: namesake(x), "not supported: tests.relu"),
        (
            lambda x: x[1:].as_strided([2], [1], 0),
            r"\(aten.as_strided.default\): it reads the storage",
        ),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(forward, message):
    with pytest.raises(ValueError, match=f"m.pt2.*{message}"):
        relax_cse.load(save(forward, [floats(2)]))


def test_an_argument_that_a_converter_does_not_take_is_refused(monkeypatch):
    from relax_cse.frontend.torch.registry import CONVERTERS

    relax_cse.load(save(lambda x: F.gelu(x, approximate="tanh"), [floats(2)]))
    monkeypatch.setitem(CONVERTERS, "gelu", lambda x: x)
    with pytest.raises(ValueError, match="its argument approximate is not supported"):
        relax_cse.load("m.pt2")
    monkeypatch.setitem(CONVERTERS, "gelu", lambda x, *, approximate: x.astype("int32"))
    with pytest.raises(ValueError, match="it gives int32, but the file says float32"):
        relax_cse.load("m.pt2")


def test_a_window_over_a_cache_that_is_still_short():
    sizes, calls = [{0: Dim.DYNAMIC}] * 2, [(floats(a), floats(b)) for a, b in [(5, 3), (0, 1)]]
    agree(lambda past, x: torch.cat([past, x])[-4:] * 2, *calls, dynamic=sizes)


def test_a_divisor_of_no_axes_keeps_its_digits():
    agree(lambda x: (x.half() / x.sum()).float() * 1000, [np.full(1000, 100, "float32")])


def test_arguments_keep_their_case():
    class Cased(torch.nn.Module):
        def forward(self, X, x):
            return X - x

    torch.export.save(torch.export.export(Cased(), (torch.ones(2), torch.ones(2))), "m.pt2")
    assert [*relax_cse.load("m.pt2")["main"].attrs["input_names"]] == ["X", "x"]
