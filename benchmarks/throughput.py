"""Throughput on whichever CPU, GPU or TPU is present: offline, on random weights, on one device.

    python benchmarks/throughput.py benchmarks/results/NAME.json

Each sweep zero-ablates heads on 32 prompts of 14 tokens. Where all heads would take longer than `--seconds`,
it takes an evenly spaced sample of them.
"""

import argparse
import gc
import importlib.util
import json
import math
import os
from pathlib import Path

# PyTorch needs room on the same device.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import gating
import jax
import jax.numpy as jnp
import numpy as np
import shapes
from measure import machine, matmul_rate, report, timed, typical

import jax_headgate
from jax_headgate._engine import device_memory

PROMPTS, TOKENS = 32, 14
ROWS = shapes.random_rows([TOKENS] * PROMPTS)


def hook_loop(name, dtype):
    """Heads per second for the usual loop: a forward pass for each, with a hook that zeroes it."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return None
    import torch
    import transformers

    device = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())
    if device is None or (device == "cuda" and not torch.cuda.is_available()):
        return None
    config = transformers.AutoConfig.for_model(**shapes.CONFIGS[name])
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    projections = [module for key, module in model.named_modules() if key.endswith(("attn.c_proj", "o_proj"))]
    tokens, dim = (
        torch.tensor([row["prompt"] for row in ROWS], device=device),
        config.hidden_size // config.num_attention_heads,
    )

    def zero_first_head(_, inputs):
        inputs[0][..., :dim] = 0

    @torch.inference_mode()
    def one_head():
        with projections[len(projections) // 2].register_forward_pre_hook(zero_first_head):
            logits = model(tokens, use_cache=False, logits_to_keep=1).logits[:, -1]
        return (logits[:, 7] - logits[:, 5]).mean().item()

    return 1 / typical(one_head, least=2)[0]


def sweep(name, dtype, rate, seconds):
    outline = shapes.origin(name).outline
    if shapes.size(outline) * jnp.dtype(dtype).itemsize > 0.45 * device_memory(jax.devices()[0]):
        return None
    heads = np.argwhere(outline.layout.present)
    stride = math.ceil(shapes.needed_work(name, heads[:, 0], PROMPTS, TOKENS) / rate / seconds)
    sample = heads[stride // 2 :: stride]
    experiment = shapes.random_model(name, dtype).experiment(ROWS, devices=1)
    gates = np.stack([outline.layout.gates(off=[outline.layout.name(*head)]) for head in sample])

    def run():
        scores = jax_headgate.sweep(experiment) if stride == 1 else jax_headgate.ablate(experiment, gates=gates)
        assert np.isfinite(scores.effect).all() and scores.effect.any()

    first, times = timed(run)[0], []
    while sum(times) < 2:
        times.append(timed(run)[0])
    warm = float(np.median(times))
    share = shapes.needed_work(name, sample[:, 0], PROMPTS, TOKENS) / warm / rate
    return {"heads": len(sample), "of": len(heads), "first_s": first, "warm_s": warm, "share": share}


def main():
    on_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("--models", nargs="+", default=["gpt2", "llama-1b", "llama-8b"], choices=shapes.CONFIGS)
    parser.add_argument("--dtypes", nargs="+", default=["float32"] if on_cpu else ["float32", "bfloat16"])
    parser.add_argument("--seconds", type=float, default=60 if on_cpu else 10)
    options = parser.parse_args()

    results = {"format_version": 1, **machine(), "gating": gating.measure(), "matmul_flops": {}, "sweeps": []}

    def save():
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text(json.dumps(results, indent=1) + "\n")

    print(machine())
    gating.show(results["gating"])
    for dtype in options.dtypes:
        rate = results["matmul_flops"][dtype] = matmul_rate(dtype)
        print(f"{dtype}: matmul at {rate / 1e12:.3g} TFLOP/s")
        for name in options.models:
            found = sweep(name, dtype, rate, options.seconds)
            gc.collect()
            if found is None:
                print(f"  {name} does not fit")
                continue
            results["sweeps"].append({"model": name, "dtype": dtype, **found, "torch_heads_per_s": None})
            save()
            measured = "{heads} of {of} in {warm_s:.3g} s, {share:.0%}; first {first_s:.0f} s".format(**found)
            goal = 0.9 if on_cpu else 0.6
            report(f"{name}, share of matmul rate", measured, f"at least {goal:.0%}", found["share"] >= goal)
            if name == "gpt2" and not on_cpu:
                report("gpt2, all heads", f"{found['warm_s'] * 1e3:.0f} ms", "under 100 ms", found["warm_s"] < 0.1)
    if importlib.util.find_spec("torch"):
        results["versions"]["torch"] = importlib.import_module("torch").__version__
    for entry in results["sweeps"]:
        entry["torch_heads_per_s"] = hook_loop(entry["model"], entry["dtype"])
        gc.collect()
        print("{model}, {dtype}: a PyTorch hook loop does {torch_heads_per_s} heads/s".format(**entry), flush=True)
        save()


if __name__ == "__main__":
    main()
