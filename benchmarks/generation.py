"""Greedy generation with gated heads, here and in `transformers` with a hook, in float32 on the same device.

pip install torch transformers && python benchmarks/generation.py [MODEL ...]
"""

import sys
from functools import partial

import numpy as np
import torch
import torch_peer
import transformers
from measure import IOI, machine, report, timed, typical

import jax_headgate as hg

MODELS = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
NEW_TOKENS, SETS = 32, 32


def hooked(name):
    """A function from prompts and `(layers, heads)` gates to texts."""
    device = torch_peer.device()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    projections = [module for key, module in model.named_modules() if key.endswith(("attn.c_proj", "o_proj"))]

    def gate(row, _, inputs):
        return (inputs[0].unflatten(-1, (len(row), -1)) * row[:, None]).flatten(-2)

    @torch.inference_mode()
    def generate(prompts, gates):
        rows = zip(projections, torch.tensor(gates, device=device))
        hooks = [module.register_forward_pre_hook(partial(gate, row)) for module, row in rows if (row != 1).any()]
        batch = tokenizer(prompts, return_tensors="pt", padding=True).to(device)
        ids = model.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=tokenizer.pad_token_id)
        for hook in hooks:
            hook.remove()
        return tokenizer.batch_decode(ids[:, batch.input_ids.shape[1] :], skip_special_tokens=True)

    return generate


def compare(name):
    model, peer = hg.load_model(name), hooked(name)
    heads = np.random.default_rng(0).choice(model.layout.names, SETS, replace=False)
    stack = np.stack([model.layout.gates(off=head) for head in heads.tolist()])
    texts = [row.prompt for row in hg.read_prompts(IOI)]
    print(name)
    for n_prompts, n_sets, target in ((1, 1, 1), (8, 1, 1), (1, SETS, 4)):
        ours = partial(model.generate, texts[:n_prompts], stack[:n_sets], NEW_TOKENS)
        written = []

        def theirs(n_prompts=n_prompts, n_sets=n_sets, written=written):
            written[:] = [peer(texts[:n_prompts], gates) for gates in stack[:n_sets]]

        first, found = timed(ours)
        here, there = typical(ours, theirs, least=5 if n_sets == 1 else 1)
        measured = f"{here:.2f} s against {there:.2f} s, {there / here:.2f}x; {first:.1f} s at first"
        report(f"{n_prompts} prompts, {n_sets} sets", measured, f"at least {target}x", there / here >= target)
        same = np.array(found) == np.array(written)
        report("  the same texts", f"{same.sum()} of {same.size}", "all", same.all())


if __name__ == "__main__":
    print(machine(), "transformers", transformers.__version__, "torch", torch.__version__)
    for name in sys.argv[1:] or MODELS:
        compare(name)
