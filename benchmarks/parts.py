"""Patch every query, key and value of GPT-2 on 8 indirect-object prompts, here and in TransformerLens, on the CPU.

pip install transformer-lens && python benchmarks/parts.py
"""

import json
import os
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

import numpy as np
from measure import IOI, machine, process, report, timed, typical

import jax_headgate

PROMPTS = IOI.with_name("ioi_8.csv")

print(machine())
experiment = jax_headgate.load_model("openai-community/gpt2").experiment(PROMPTS, ablation="patch", parts="q,k,v")
first, scores = timed(lambda: jax_headgate.sweep(experiment))
[warm] = typical(lambda: jax_headgate.sweep(experiment))
lens = json.loads(process(Path(__file__).with_name("lens_sweep.py"), PROMPTS, "patch", *"qkv", TQDM_DISABLE="1")[2])

print(f"  TransformerLens {lens['seconds']:.1f} s; here {first:.1f} s at first, and {warm:.1f} s warm")
report("lead, warm", f"{lens['seconds'] / warm:.1f}x", "at least 8x", lens["seconds"] / warm >= 8)
# Our rows are each layer's queries, keys and values in turn.
difference = np.abs(scores.effect.reshape(12, 3, 12).swapaxes(0, 1) - lens["effect"]).max()
report("largest difference", f"{difference:.1e}", "under 1e-3", difference < 1e-3)
