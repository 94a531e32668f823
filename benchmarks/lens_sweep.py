"""The GPT-2 sweep in TransformerLens, run as its own process by the other benchmarks. It imports no JAX."""

import csv
import json
import sys
import time

import torch
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge

prompts, ablation, *parts = sys.argv[1:]
torch.set_grad_enabled(False)
model = TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu")
with open(prompts, newline="") as file:
    rows = list(csv.DictReader(file))
clean, other, right, wrong = (
    model.to_tokens([row[column] for row in rows], prepend_bos=False)
    for column in ("prompt", "counterfactual", "answer", "wrong_answer")
)


def metric(logits):
    return (logits[:, -1].gather(1, right) - logits[:, -1].gather(1, wrong)).mean()


start = time.perf_counter()
hooks = tuple(f"hook_{part}" for part in parts or "z")
_, cache = model.run_with_cache(other, names_filter=lambda name: name.endswith(hooks))
if ablation == "zero":
    for heads in cache.values():
        heads.zero_()
sweeps = [getattr(patching, f"get_act_patch_attn_head_{part}_all_pos") for part in parts or ["out"]]
effect = torch.stack([sweep(model, clean, cache, metric) for sweep in sweeps]).squeeze(0) - metric(model(clean))
seconds = time.perf_counter() - start
print(json.dumps({"effect": effect.tolist(), "seconds": seconds}))
