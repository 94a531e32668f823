"""Throughput of `gate_heads_batched`, beside a Python loop and a plain write of as many bytes.

python benchmarks/gating.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from measure import back_to_back, machine, report, typical

from jax_headgate import gate_heads, gate_heads_batched

N_HEADS = 12


def measure(counts=(1, 4, 16, 64, 256, 1024)):
    # GPT-2's attention output. An accelerator gets more tokens, or the host's dispatch would be all it timed.
    shape = (32, 14, 768) if jax.default_backend() == "cpu" else (32, 64, 768)
    rng = np.random.default_rng(0)
    x = jax.device_put(rng.standard_normal(shape, np.float32))
    fill = jax.jit(lambda value, count: jnp.full((count, *shape), value), static_argnums=1)
    results = []
    for count in counts:
        gates = jax.device_put(rng.random((count, N_HEADS), np.float32))
        singles, value = jax.device_put(list(np.asarray(gates))), jnp.float32(0.5)
        batched, write = back_to_back(
            lambda gates=gates: gate_heads_batched(x, N_HEADS, gates),
            lambda count=count, value=value: fill(value, count),
            least=31,  # On a CPU both mostly wait for fresh pages, whose cost varies widely.
        )
        # Timed apart: whichever call followed the loop would pay for the memory that it scatters.
        (loop,) = typical(lambda singles=singles: [gate_heads(x, N_HEADS, single)[1] for single in singles])
        written = count * x.nbytes / 1e9
        rates = {"gb_per_s": written / batched, "write_gb_per_s": written / write, "loop_gb_per_s": written / loop}
        results.append({"configs": count, "gb": written, "configs_per_s": count / batched, **rates})
    return results


def show(results):
    print("configs        GB  configs/s      GB/s  plain write  Python loop")
    row = "{configs:7} {gb:9.3f} {configs_per_s:10.0f} {gb_per_s:9.1f} {write_gb_per_s:12.1f} {loop_gb_per_s:12.1f}"
    for r in results:
        print(row.format(**r))
    share = min(r["gb_per_s"] / r["write_gb_per_s"] for r in results[-2:])
    goal = 0.9 if jax.default_backend() == "cpu" else 0.8
    report("two largest, share of plain write", f"{share:.0%}", f"at least {goal:.0%}", share >= goal)


if __name__ == "__main__":
    print(machine())
    show(measure())
