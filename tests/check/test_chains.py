"""Modules with a cache are compared through a chain of calls."""

import numpy as np
import pytest
import tvm_ffi
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn import spec

import relax_cse
from relax_cse import check_equivalent
from tests.frontend.test_onnx import floats


def decoder(stored=lambda x: x):
    class Decoder(nn.Module):
        def __init__(self):
            self.cache = nn.KVCache(8, [4], "float32")

        def prefill(self, x):
            self.cache.append(stored(x))
            return x * x + x * x

        def decode(self, x, total):
            self.cache.append(x)
            return nn.op.sum(self.cache.view(total), axis=0)

        def norm(self, x):
            return x * x

    row = spec.Tensor([1, 4], "float32")
    specs = {
        "prefill": {"x": spec.Tensor([3, 4], "float32")},
        "decode": {"x": row, "total": int},
        "norm": {"x": row, "$": {"effect_mode": "none"}},
    }
    return Decoder().export_tvm(specs, debug=True)[0]


ROWS = floats(5, 4)


def generate(functions):
    state = functions["_initialize_effect"]()
    _, state = functions["prefill"](ROWS[:3], *state)
    for total in 4, 5:
        _, state = functions["decode"](ROWS[total - 1 : total], tvm_ffi.Shape([total]), *state)


def test_an_optimised_decoder_is_equal():
    before = decoder()
    after = relax_cse.Optimize()(before)
    assert check_equivalent(before, after).verdict == "inconclusive"
    found = check_equivalent(before, after, calls=generate)
    assert found and "4 calls" in str(found)


def test_a_wrong_entry_in_the_cache_shows_in_a_later_call():
    found = check_equivalent(decoder(), decoder(lambda x: x + x), calls=generate)
    assert (found.verdict, found.function) == ("different", "decode")
    assert "call 3" in found.explanation


def test_chosen_functions():
    assert check_equivalent(decoder(), decoder(lambda x: x + x), functions=["norm"])
    for bad, error in (["nrom"], ValueError), ([], ValueError), ("norm", TypeError):
        with pytest.raises(error, match="functions"):
            check_equivalent(decoder(), decoder(), functions=bad)


@pytest.mark.parametrize(
    ("chain", "why"),
    [
        (lambda functions: None, "no call"),
        (lambda functions: functions["_initialize_effect"](), "no call"),
        (lambda functions: functions["nrom"](), "KeyError"),
        (lambda functions: functions["norm"](ROWS), "ended early"),
        (lambda functions: functions["norm"](np.full((1, 4), np.nan, "float32")), "NaN"),
        (
            lambda functions: functions["norm"](np.random.default_rng().random((1, 4), "float32")),
            "one run to the next",
        ),
    ],
)
def test_a_chain_that_shows_nothing_is_inconclusive(chain, why):
    found = check_equivalent(decoder(), decoder(), calls=chain)
    assert found.verdict == "inconclusive" and why in found.explanation
