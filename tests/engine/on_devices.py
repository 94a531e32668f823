"""Run by `test_devices.py` under several simulated devices or processes. Prints one line of JSON."""

import json
import sys
from collections import Counter

import jax
import numpy as np

if len(sys.argv) > 3:
    jax.distributed.initialize(sys.argv[3], 2, int(sys.argv[4]))

import tiny
from engine.helpers import gradients

import jax_headgate as hg
from jax_headgate._engine.placed import PlacedChain

launch, work = PlacedChain.launch, Counter()


def counting(self, configs, chunk):
    output = launch(self, configs, chunk)
    work[" ".join(sorted(str(device.id) for device in output.devices()))] += len(chunk.configs)
    return output


PlacedChain.launch = counting
sharded = sys.argv[2] == "sharded"
model = hg.load_model(sys.argv[1], shard=sharded)
experiment = model.experiment(tiny.rows("causal"))
scores = hg.sweep(experiment)
gates = np.stack([np.full(model.layout.shape, value) for value in (1.0, 0.5)])
weight = model._network.blocks[0].after.mlp.up.weight.array
report = {
    "effects": scores.per_example.tolist(),
    "baseline": scores.baseline_per_example.tolist(),
    "slopes": gradients(experiment)(gates)[1].tolist(),
    "devices": scores.settings["devices"],
    "work": work,
    "part_of_weight": weight.addressable_shards[0].data.size / weight.size,
}
if sharded:
    x = np.arange(4 * 2 * 8, dtype=np.float32).reshape(4, 2, 8)
    merged = hg.gate_heads(jax.device_put(x, weight.sharding.update(spec=jax.P("weights"))), 2, [1.0, 0.0])[1]
    report["core"] = [merged.addressable_shards[0].data.shape, np.array_equal(merged, x * (np.arange(8) < 4))]
if jax.device_count() == 5:
    report["work"] = dict(work)
    edges = hg.sweep(model.experiment(tiny.rows("causal"), parts="edge"), only="[01].*->out")
    report["edges"] = edges.settings["devices"], edges["1.2->out"]
print(json.dumps(report))
