"""Check the rows of docs/migrating.md: the same numbers from TransformerLens and from here, on DistilGPT-2.

pip install transformer-lens && python benchmarks/lens_mapping.py
"""

from importlib.metadata import version

import numpy as np
import torch
from measure import IOI, report
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge

import jax_headgate as hg

NAME, ROWS = "distilbert/distilgpt2", hg.read_prompts(IOI)[:1]

torch.set_grad_enabled(False)
model, lens = hg.load_model(NAME), TransformerBridge.boot_transformers(NAME, device="cpu")
lens.enable_compatibility_mode(disable_warnings=True)
[row] = ROWS
clean, corrupted = lens.to_tokens(row.prompt), lens.to_tokens(row.counterfactual)
right, wrong = (lens.to_single_token(answers[0]) for answers in (row.answers, row.wrong_answers))


def metric(logits):
    return logits[0, -1, right] - logits[0, -1, wrong]


def experiment(parts="head"):
    return model.experiment(ROWS, restore=True, bos=True, parts=parts)


def check(name, theirs, ours):
    theirs = np.asarray(theirs)
    difference = np.abs(theirs - np.reshape(ours, theirs.shape)).max()
    measured = f"{difference:.0e}, of values up to {np.abs(theirs).max():.2f}"
    report(name, measured, "under 1e-3", difference < 1e-3)


print("TransformerLens", version("transformer-lens"))
_, cache = lens.run_with_cache(clean)
logits, corrupted_cache = lens.run_with_cache(corrupted)
before = metric(logits)

for theirs, part in {"out": "head", "q": "q", "k": "k", "v": "v", "pattern": "pattern"}.items():
    name = f"attn_head_{theirs}_all_pos"
    found = getattr(patching, f"get_act_patch_{name}")(lens, corrupted, cache, metric)
    check(name, found - before, hg.sweep(experiment(part)).effect)
for name, part in {"resid_pre": "resid", "mlp_out": "mlp"}.items():
    found = getattr(patching, f"get_act_patch_{name}")(lens, corrupted, cache, metric)
    check(name, found - before, hg.sweep(experiment(part), by="position").effect)

found = patching.get_act_patch_direct_path(lens, corrupted, cache, corrupted_cache, metric, 0, 1, "v", verbose=False)
check("direct_path", (found - before)[1:], hg.sweep(experiment("edge"), only="0.1->v.*").effect)

plain = model.experiment(ROWS, bos=True)
check("pattern", cache["pattern", 4][:, 7], hg.attention(plain, "4.7")["4.7"])
# Folding moves the value biases out of the heads, so their shares differ by a constant, and those of MLPs do not.
written = cache.decompose_resid(mode="mlp", incl_embeds=False)
shares = cache.logit_attrs(written, right, incorrect_tokens=wrong)[:, 0, -1]
scores = hg.direct(model.experiment(ROWS, bos=True, parts="head,mlp"))
check("logit_attrs", shares, [scores[f"mlp.{layer}"] for layer in range(len(shares))])
