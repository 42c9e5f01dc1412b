"""
A Llama with a paged cache, in TVM's own pipeline
=================================================

``Optimize`` takes the place of three of TVM's passes: ``CanonicalizeBindings``,
``EliminateCommonSubexpr`` and ``DeadCodeElimination``. Here it does so in the usual pipeline for a
language model, and the logits stay the same to the bit.
"""

# %%
# The model
# ---------
# It is written with TVM's ``nn`` front end, and keeps its keys and values in TVM's paged cache.
# Each layer works out the same position bias for itself, as imported models are apt to.

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn import op
from tvm.relax.frontend.nn.llm.kv_cache import PagedKVCache, RopeMode, TIRPagedKVCache

import relax_cse

LAYERS, HEADS, KEY_HEADS, HEAD, VOCABULARY = 3, 4, 2, 16, 50
WIDTH = HEADS * HEAD
TARGET = tvm.target.Target("llvm")


class Layer(nn.Module):
    def __init__(self):
        self.attention_norm = nn.RMSNorm(WIDTH, -1, bias=False)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * HEAD, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp_norm = nn.RMSNorm(WIDTH, -1, bias=False)
        self.gate_up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x, bias, cache, index):
        qkv = self.qkv(self.attention_norm(x + op.tanh(bias)))
        qkv = op.reshape(qkv, (1, 1, HEADS + 2 * KEY_HEADS, HEAD))
        attended = cache.attention_with_fused_qkv(index, qkv, HEADS, HEAD**-0.5)
        x = x + self.out(op.reshape(attended, (1, 1, WIDTH)))
        gate, up = op.split(self.gate_up(self.mlp_norm(x)), 2, axis=-1)
        return x + self.down(op.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self):
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.bias = nn.Parameter((WIDTH,))
        self.layers = nn.ModuleList([Layer() for _ in range(LAYERS)])
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def decode(self, token: nn.Tensor, cache: PagedKVCache):
        x = self.embedding(token)
        for index, layer in enumerate(self.layers):
            x = layer(x, self.bias, cache, index)
        return self.head(x), cache

    def create_cache(self):
        return TIRPagedKVCache(
            attn_kind="mha",
            max_batch_size=1,
            max_total_seq_len=64,
            prefill_chunk_size=16,
            page_size=16,
            support_sliding_window=0,
            layer_partition=relax.ShapeExpr([0, LAYERS]),
            num_hidden_layers=LAYERS,
            num_attention_heads=HEADS,
            num_key_value_heads=KEY_HEADS,
            qk_head_dim=HEAD,
            v_head_dim=HEAD,
            mla_original_qk_head_dim=0,
            mla_original_v_head_dim=0,
            rope_mode=RopeMode.NORMAL,
            rope_scale=1,
            rope_theta=10000,
            rope_scaling={},
            rope_ext_factors=relax.prim_value(0),
            rotary_dim=HEAD,
            enable_disaggregation=False,
            dtype="float32",
            target=TARGET,
        )


mod, parameters = Llama().export_tvm(
    spec={
        "decode": {
            "token": nn.spec.Tensor([1, 1], "int32"),
            "cache": nn.spec.Object(object_type=PagedKVCache),
            "$": {"param_mode": "packed", "effect_mode": "none"},
        },
        "create_cache": {"$": {"param_mode": "none", "effect_mode": "none"}},
    }
)

# %%
# One pass in place of three
# --------------------------
# The attention call writes to its cache and to nothing else, so work is shared across it.

theirs = tvm.transform.Sequential(
    [
        relax.transform.CanonicalizeBindings(),
        relax.transform.EliminateCommonSubexpr(),
        relax.transform.CanonicalizeBindings(),
        relax.transform.DeadCodeElimination(),
    ]
)
ours = relax_cse.Optimize()


def count_calls(mod):
    blocks = mod["decode"].body.blocks
    return sum(isinstance(each.value, relax.Call) for block in blocks for each in block.bindings)


counts = [count_calls(each) for each in (mod, theirs(mod), ours(mod))]
print("Calls in a step: {} as written, {} after TVM's passes, {} after ours".format(*counts))
assert counts[2] < counts[1] < counts[0]

# %%
# The same logits
# ---------------
# The rest of the pipeline is TVM's.

rng = np.random.default_rng(0)
shapes = ([int(size) for size in parameter.shape] for _, parameter in parameters)
weights = [tvm.runtime.tensor(rng.normal(0, 0.2, shape).astype("float32")) for shape in shapes]


def logits_with(clean_up):
    pipeline = tvm.transform.Sequential([clean_up, relax.get_pipeline("default")])
    machine = relax.VirtualMachine(tvm.compile(mod, TARGET, relax_pipeline=pipeline), tvm.cpu())
    cache, logits = machine["create_cache"](), []
    add_sequence, begin, end = (
        tvm.get_global_func(f"vm.builtin.kv_state_{name}")
        for name in ("add_sequence", "begin_forward", "end_forward")
    )
    add_sequence(cache, 0)
    for token in 3, 14, 15, 9:
        begin(cache, tvm_ffi.Shape([0]), tvm_ffi.Shape([1]))
        step, cache = machine["decode"](tvm.runtime.tensor(np.int32([[token]])), cache, weights)
        end(cache)
        logits.append(step.numpy())
    return np.concatenate(logits)


wanted = logits_with(theirs)
np.testing.assert_array_equal(logits_with(ours), wanted)
assert np.isfinite(wanted).all()
print("The logits are the same in", len(wanted), "steps")
