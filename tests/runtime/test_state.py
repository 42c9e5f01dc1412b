"""A `.pt2` that updates its buffers behaves, call after call, as it does in torch."""

import copy
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm

import relax_cse
from relax_cse import Model
from tests.cli.conftest import run  # noqa: F401
from tests.frontend.test_onnx import floats

torch = pytest.importorskip("torch")


class Stateful(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("cache", torch.zeros(6, 4))
        self.register_buffer("a", torch.arange(4.0))
        self.register_buffer("b", torch.ones(4), persistent=False)
        self.register_buffer("column", torch.arange(6.0))
        self.register_buffer("count", torch.tensor(0))
        self.rate = torch.nn.Parameter(torch.ones(4), requires_grad=False)

    def forward(self, x):
        return self.step(self, x)


def appends(m, x):
    m.cache.index_copy_(0, m.count.reshape(1), x[None])
    m.count += 1
    return m.cache.softmax(0).sum(1) + m.cache.sum(1)


def swaps(m, x):
    old = m.a.clone()
    m.a.copy_(m.b)
    m.b.copy_(old)
    return m.a + x


def gives_old_and_new(m, x):
    old = m.a.clone()
    m.a += x
    return old, m.a, m.a.reshape(2, 2), x


def broadcasts(m, x):
    total = m.cache.sum(0) + x
    m.cache.copy_(x.double())
    return total


def shifts(m, x):
    m.cache.copy_(torch.cat([m.cache[1:], x[None]]))
    return m.cache.T @ m.cache


def repeats_around_the_write(m, x):
    first = m.a.exp()
    m.a.mul_(0.5).add_(x)
    return first - m.a.exp()


def learns(m, x):
    return m.rate.mul_(0.5) * x


def saved(step, path):
    module = Stateful(step)
    torch.export.save(torch.export.export(copy.deepcopy(module), (torch.ones(4),)), path)
    return module


STEPS = [appends, swaps, gives_old_and_new, broadcasts, shifts, repeats_around_the_write, learns]


@pytest.mark.parametrize("step", STEPS)
def test_each_call_sees_the_last_and_a_reset_starts_again(step, tmp_path):
    first = saved(step, path := tmp_path / "m.pt2")
    built = relax_cse.build(relax_cse.load(path))
    model = Model(built)
    assert [port.name for port in model.inputs] == ["x"] and model.state
    for _ in range(2):
        module, calls = copy.deepcopy(first), []
        for x in floats(3, 4):
            wanted = torch.utils._pytree.tree_leaves(module(torch.from_numpy(x)))
            calls.append(([each.numpy().copy() for each in wanted], model.run({"x": x})))
        for wanted, found in calls:  # later calls have not changed earlier results
            for a, b in zip(found.values(), wanted, strict=True):
                np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)
        model.reset()
    assert relax_cse.check_library(path, built)


def test_a_failed_call_leaves_the_state_and_models_do_not_share_it(tmp_path):
    def step(m, x):
        m.a += 1
        return m.a[x[0].long().reshape(1)] + m.a

    saved(step, path := tmp_path / "m.pt2")
    built = relax_cse.build(relax_cse.load(path))
    one, other, x = Model(built), Model(built), np.zeros(4, "float32")
    with pytest.raises(Exception, match="out of"):
        one.run({"x": x + 9})
    assert one.run({"x": x})["output"][0] == other.run({"x": x})["output"][0] == 2


def test_sequences_share_a_library_and_no_state(tmp_path):
    saved(lambda m, x: m.a.add_(x) + 0, path := tmp_path / "m.pt2")
    first, ones = Model(relax_cse.build(relax_cse.load(path))), np.ones(4, "float32")
    start = first.run({"x": 0 * ones})["output"]
    first.run({"x": ones})
    sequences = [first.new_sequence() for _ in range(4)]

    def generate(step):
        return [sequences[step].run({"x": step * ones}) for _ in range(50)][-1]["output"]

    with ThreadPoolExecutor(4) as pool:
        for step, found in enumerate(pool.map(generate, range(4))):
            np.testing.assert_array_equal(found, start + 50 * step)
    assert first._may_overlap and all(each._library is first._library for each in sequences)


@pytest.mark.parametrize("fault", ["update", "start"])
def test_the_check_sees_wrong_state_behind_right_outputs(fault, tmp_path):
    def step(by):
        return lambda m, x: (m.a.add_(x * by), x + 1)[1]

    saved(step(1), tmp_path / "m.pt2")
    other = Stateful(step(2 if fault == "update" else 1))
    other.a += fault == "start"
    torch.export.save(torch.export.export(other, (torch.ones(4),)), tmp_path / "other.pt2")
    built = relax_cse.build(relax_cse.load(tmp_path / "other.pt2"))
    found = relax_cse.check_library(tmp_path / "m.pt2", built)
    assert found.verdict == "different"
    assert ("the state `a`" if fault == "update" else "initial_state") in str(found)


def test_buffers_that_share_storage_are_refused(tmp_path):
    module = Stateful(lambda m, x: m.a.add_(x) + m.cache)
    module.a = module.cache[0]
    torch.export.save(torch.export.export(module, (torch.ones(4),)), tmp_path / "m.pt2")
    with pytest.raises(ValueError, match="shares its storage"):
        relax_cse.load(tmp_path / "m.pt2")


def test_a_buffer_that_is_reached_through_another_object(tmp_path):
    module = Stateful(lambda m, x: m.holder.keys.add_(x) + m.b)
    module.holder = types.SimpleNamespace(keys=module.b)
    torch.export.save(torch.export.export(module, (torch.ones(4),)), tmp_path / "m.pt2")
    built = relax_cse.build(relax_cse.load(tmp_path / "m.pt2"))
    model, x = Model(built), np.ones(4, "float32")
    assert [port.name for port in model.state] == ["b"]
    first, second = (model.run({"x": x})["output"] for _ in range(2))
    np.testing.assert_array_equal(second, first + 2)
    assert relax_cse.check_library(tmp_path / "m.pt2", built)


def test_the_command_line(run):  # noqa: F811
    saved(appends, "m.pt2")
    np.savez("in.npz", x=floats(4))
    for line in (
        "optimize m.pt2 -o m.py --check --inputs in.npz",
        "build m.py -o m.so --profile",
        "check m.pt2 m.so --inputs in.npz",
        "run m.so --inputs in.npz",
    ):
        assert run(*line.split()).status == 0, line
    assert "cache" in run("inspect", "m.so").err


def caches(m, x):
    m.cache.index_copy_(1, m.count.reshape(1), x.sum().expand(6, 1))
    m.count += 1
    return m.cache @ x


def returns_its_cache(m, x):
    caches(m, x)
    return m.cache


def reads_the_old_cache(m, x):
    old = m.cache.clone()
    return caches(m, x) + (old * m.cache).sum()


def caches_other_state(m, x):
    m.cache.index_copy_(1, m.count.reshape(1), m.column.view(6, 1))
    m.column += x.sum()
    m.count += 1
    return m.cache @ x


def checks_after_caching(m, x):
    return m.b[(caches(m, x)[:1] * 0 + x[0]).long()]


@pytest.mark.parametrize(
    "step",
    [caches, returns_its_cache, reads_the_old_cache, caches_other_state, checks_after_caching],
)
def test_a_cache_is_updated_in_place_where_nothing_can_tell(step, tmp_path):
    module = saved(step, path := tmp_path / "m.pt2")
    built = relax_cse.build(relax_cse.load(path))
    is_in_place = any("in_place" in kernel.name for kernel in built.report.kernels)
    assert is_in_place == (step in (caches, checks_after_caching))
    model, inputs = Model(built), np.abs(floats(4, 4)).clip(0, 2)
    wanted = [module(torch.from_numpy(x)).numpy().copy() for x in inputs]
    found = [model.run({"x": x})["output"] for x in inputs]
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)
    with pytest.raises(Exception, match="out of"):
        model.run({"x": inputs[0]})


def test_a_call_that_fails_after_its_cache_was_read_leaves_that_as_it_was(tmp_path):
    saved(checks_after_caching, path := tmp_path / "m.pt2")
    machine = tvm.relax.VirtualMachine(relax_cse.build(relax_cse.load(path)), tvm.cpu())
    state = [tvm.runtime.tensor(each.numpy()) for each in machine["initial_state"]()]
    machine["main"](tvm.runtime.tensor(np.ones(4, "float32")), *state)
    before = [each.numpy() for each in state]
    assert before[0][:, 0].all()
    with pytest.raises(Exception, match="out of"):
        machine["main"](tvm.runtime.tensor(np.full(4, 9, "float32")), *state)
    np.testing.assert_equal([each.numpy() for each in state], before)
