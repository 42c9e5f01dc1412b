"""
Generating text
===============

This tutorial builds two language models whose caches stay inside the library, and holds their
greedy tokens to those of transformers. It needs ``pip install torch transformers``, downloads
600 MB, and takes a few minutes.
"""

# %%
# Exporting with a cache
# ----------------------
# transformers' wrapper keeps a static cache in buffers, which each call updates. The number of
# tokens is dynamic, so one library takes both the prompt and each token after it.

import pathlib
import tempfile

import numpy as np
import torch
import transformers
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import relax_cse

LONGEST, NEW_TOKENS = 128, 24


def export(model, path):
    model.generation_config.update(use_cache=True, cache_implementation="static")
    decoder = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=LONGEST)
    example = {"input_ids": torch.tensor([[1, 2, 3]]), "cache_position": torch.arange(3)}
    tokens = torch.export.Dim("tokens", max=LONGEST - 1)
    sizes = {"input_ids": {1: tokens}, "cache_position": {0: tokens}}
    with torch.no_grad():
        torch.export.save(torch.export.export(decoder, (), example, dynamic_shapes=sizes), path)


# %%
# The loop
# --------
# ``Model`` keeps the cache from one call to the next, and ``reset`` empties it.


def generate(runner, prompt, count):
    runner.reset()
    tokens, seen = list(prompt), 0
    for _ in range(count):
        inputs = {
            "input_ids": np.array([tokens[seen:]]),
            "cache_position": np.arange(seen, len(tokens)),
        }
        seen = len(tokens)
        tokens.append(int(runner.run(inputs)["output"][0, -1].argmax()))
    return tokens


# %%
# Both models
# -----------
# From a shell, ``relax-cse build model.pt2 -o model.so --check`` builds the same library.

for name in "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct":
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = tokenizer("A compiler is a program that", return_tensors="pt")
    wanted = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0].tolist()

    with tempfile.TemporaryDirectory() as folder:
        export(model, path := pathlib.Path(folder, "model.pt2"))
        runner = relax_cse.Model(relax_cse.build(relax_cse.load(path)))

    start = prompt.input_ids[0].tolist()
    found = generate(runner, start, len(wanted) - len(start))
    print(f"{name} keeps {len(runner.state)} tensors, and says: {tokenizer.decode(found)}")
    assert found == wanted
