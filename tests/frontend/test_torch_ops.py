"""torch's ops give eager torch's results, with every dynamic size at 0, at 1 and above."""

import itertools

import numpy as np
import pytest

import relax_cse
from tests.frontend.test_onnx import floats
from tests.frontend.test_torch import agree, save, tensors
from tests.support.modes import in_ci
from tests.sweeps.verdicts import difference, runner

torch = pytest.importorskip("torch")
F = torch.nn.functional
KERNEL = torch.linspace(-1, 1, 24).view(2, 2, 3, 2)


def image(x):
    return torch.stack([x, -x])[None]


# Each takes a matrix of dynamic size.
CASES = {
    "sums": lambda x: (x.sum(1), x.prod(0), x.mean(1), x.logsumexp(1), x.cumsum(1), x.cumprod(0)),
    "moments": lambda x: (x.var(1), x.std(0, unbiased=False), x.norm(dim=1), x.norm(1, 0)),
    "logic": lambda x: ((x > 0).any(1), (x > 0).all(0), (x > 0).sum(), x.count_nonzero(1)),
    "extremes": lambda x: (x.amax(1), *x.min(1), x.argmax(1), *x.median(1)),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(0), F.normalize(x), x.sign(), x.sgn()),
    "activations": lambda x: (F.softplus(x), F.hardswish(x), F.elu(x), F.mish(x)),
    "products": lambda x: (x @ x.T, x.T @ x, x @ x.sum(0), torch.einsum("ab,cb->ca", x, x)),
    "attention": lambda x: (
        F.scaled_dot_product_attention(*(x.sum(1)[None, :, None].expand(1, -1, 4),) * 3),
        F.scaled_dot_product_attention(
            x.sum(1)[None, :, None], x.sum(0)[None, :, None], x.sum(0)[None, :, None], x > 0
        ),
    ),
    "slices": lambda x: (x[1:], x[:, ::2], x[:-1, -2:], x.flip(1), x.roll(1, 1)),
    "joins": lambda x: (torch.cat([x, x[:1]]), x.repeat(2, 1), x.repeat_interleave(2, 1)),
    "views": lambda x: (x.flatten(), x.T.flatten(), x[None].expand(2, -1, -1), x.diagonal()),
    "triangles": lambda x: (x.tril(), x.triu(1), torch.arange(x.shape[1]) + x),
    "pads": lambda x: (F.pad(x, (1, 2, 0, 1), value=3.0), F.pad(x[None], (1, 1), "replicate")),
    "masks": lambda x: (x[x > 0], (x > 0).nonzero(), x.masked_fill(x < 0, 2), x.clamp(min=0)),
    "sorting": lambda x: (*x.sort(1), x.argsort(0, True), x.gather(1, x.argsort(1))),
    "scatters": lambda x: (x.scatter_add(1, x.argsort(1) // 2, x), x.scatter(0, x.argsort(0), x)),
    "convolution": lambda x: F.conv2d(image(x), KERNEL, padding=1, stride=(2, 1)),
    "transposed convolution": lambda x: F.conv_transpose2d(image(x), KERNEL, stride=2),
    "pools": lambda x: (F.max_pool2d(image(x), 3, 2, 1), F.avg_pool2d(image(x), 3, 2, 1)),
    "norms": lambda x: (F.group_norm(image(x), 1), F.layer_norm(image(x).movedim(1, -1), [2])),
    "distances": lambda x: (torch.cdist(x, x, 1.0), F.cosine_similarity(x, x + 1)),
    "casts": lambda x: tuple(
        (x * 1e5).to(dtype) for dtype in (torch.int8, torch.uint8, torch.int16, torch.int32)
    ),
}


@pytest.mark.parametrize("name", in_ci(CASES, 6, "casts"))
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_op(name):
    sizes = [dict.fromkeys([0, 1], torch.export.Dim.AUTO)]
    run, problems = runner(relax_cse.load(save(CASES[name], [floats(6, 7)], sizes))), []
    given = [floats(*shape) for shape in itertools.product([0, 1, 5], [0, 1, 4])]
    for special in np.nan, np.inf, -np.inf:
        given.append(floats(5, 4))
        given[-1][3, 1] = special
    for x in given:
        try:
            wanted = torch.utils._pytree.tree_leaves(CASES[name](*tensors([x])))
        except (RuntimeError, IndexError, ValueError):
            continue
        try:
            problem = difference(run(x), [each.numpy() for each in wanted], 1e-4, 1e-5)
        except ValueError as error:  # the file may rule these sizes out, as it then says
            is_ruled_out = "exported" in str(error) and x.size < 20
            is_ruled_out |= name == "slices" and not x.size  # it states a size of -1
            problem = None if is_ruled_out else str(error)
        if problem:
            problems.append(f"{x.shape}, with a sum of {x.sum()}: {problem}")
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize(
    ("mode", "antialias", "shape", "is_last"),
    [
        ("nearest", False, (1, 1, 8), False),
        ("nearest", False, (1, 1, 8, 8), False),
        ("nearest", False, (1, 4, 8, 130), False),
        ("nearest", False, (1, 4, 8, 130), True),
        ("nearest", False, (1, 1, 8, 3, 3), False),
        ("bilinear", True, (1, 1, 8, 8), False),
        ("bicubic", True, (1, 1, 8, 8), False),
    ],
)
def test_a_factor_that_keeps_or_doubles_the_size(mode, antialias, shape, is_last):
    def forward(x):
        x = x.contiguous(memory_format=torch.channels_last) if is_last else x
        return [F.interpolate(x, None, n, mode, antialias=antialias) for n in (1.1, 2.1)]

    agree(forward, [floats(*shape)])


def test_nearest_changes_its_kernel_with_a_dynamic_size():
    def forward(x):
        return F.interpolate(x, scale_factor=1.1)

    sizes = [{3: torch.export.Dim.AUTO}]
    agree(forward, [floats(1, 1, 8, 9)], [floats(1, 1, 8, 200)], dynamic=sizes)


def test_as_strided_reads_the_storage_of_a_transpose():
    def forward(x):
        return x.t().as_strided([2, 3], [1, 2], 1), x[:, None].permute(2, 1, 0).as_strided([4], [2])

    agree(forward, [floats(3, 4)])
    agree(forward, [floats(3, 4)], [floats(5, 4)], dynamic=[{0: torch.export.Dim.AUTO}])


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_an_export_under_another_default_dtype(dtype):
    def forward(x):
        return (x / 3 + torch.ones(4) + x.sqrt() + torch.where(x > 1, 0.1, 0.2)).double()

    x = np.arange(4)
    torch.set_default_dtype(getattr(torch, dtype))
    try:
        path, wanted = save(forward, [x]), forward(torch.tensor(x))
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_allclose(runner(relax_cse.load(path))(x)[0], wanted, 1e-15)
    assert torch.get_default_dtype() == torch.float32
