"""Time the transform on a Flax model of GPT-2's width, unrolled and scanned.

    python benchmarks/transform.py

It needs Flax, and runs on the first device of whatever backend JAX has.
"""

import argparse
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from measure import machine, report, timed

import jax_headgate

COMPILATIONS = []


class Block(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x):
        mask = nn.make_causal_mask(jnp.ones(x.shape[:2]))
        x = x + nn.MultiHeadDotProductAttention(self.heads)(nn.LayerNorm()(x), mask=mask)
        return x + nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(4 * x.shape[-1])(nn.LayerNorm()(x))))


def build(options, layers, scanned):
    """A function of weights and hidden states that returns a number for each example, and its arguments."""
    block, rng = Block(options.heads), np.random.default_rng(0)
    x = jnp.asarray(rng.standard_normal((options.examples, options.tokens, options.width), np.float32))
    shapes = jax.eval_shape(block.init, jax.random.key(0), x)

    def random(*leading):
        return jax.tree.map(
            lambda leaf: jnp.asarray(0.02 * rng.standard_normal((*leading, *leaf.shape), np.float32)), shapes
        )

    def fn(weights, x):
        if scanned:
            x, _ = jax.lax.scan(lambda x, w: (block.apply(w, x), None), x, weights)
        else:
            for w in weights:
                x = block.apply(w, x)
        return x[:, -1, 0] - x[:, -1, 1]

    return fn, (random(layers) if scanned else [random() for _ in range(layers)], x)


def first_sweep(fn, args):
    """An experiment, and how many programs it took to make and sweep it."""
    jax.clear_caches()
    before = len(COMPILATIONS)
    experiment = jax_headgate.Experiment(fn, *args, devices=1)
    jax_headgate.sweep(experiment)
    return experiment, len(COMPILATIONS) - before


def dense_sweep(fn, args, shape):
    """The least of code: `vmap` over gate arrays, a layer's heads at a time, which CPUs run fastest."""
    run = jax.jit(jax.vmap(jax_headgate.gated(fn), (0, None, None)))
    chunks = 1 - np.eye(shape[0] * shape[1], dtype=np.float32).reshape(*shape, *shape)
    baseline = np.asarray(run(np.ones_like(chunks[0]), *args))
    return lambda: (np.stack([run(gates, *args) for gates in chunks]) - baseline).mean(axis=-1)


def overhead(fn, args, shape, seconds):
    """The median ratio of gated to plain time. The two alternate, so that drift affects both alike."""
    plain, gated, gates = jax.jit(fn), jax.jit(jax_headgate.gated(fn)), jnp.ones(shape)
    calls = (lambda: plain(*args)), (lambda: gated(gates, *args))
    for call in calls:
        timed(call)
    ratios, end = [], time.perf_counter() + seconds
    while len(ratios) < 5 or time.perf_counter() < end:
        a, b, c, d = (timed(calls[i])[0] for i in (0, 1, 1, 0))
        ratios.append((b + c) / (a + d))
    return float(np.median(ratios)) - 1


def measure(options, scanned):
    print("scanned" if scanned else "unrolled")
    few = min(4, options.layers - 1)
    _, shallow = first_sweep(*build(options, few, scanned))
    fn, args = build(options, options.layers, scanned)
    experiment, deep = first_sweep(fn, args)
    counts = f"{shallow} at {few} layers, {deep} at {options.layers}"
    report("compilations", counts, "no growth", deep <= shallow)

    dense = dense_sweep(fn, args, experiment.layout.shape)
    ours, theirs = [], []
    for _ in range(options.repeats):
        ours.append(timed(lambda: jax_headgate.sweep(experiment).effect))
        theirs.append(timed(dense))
    np.testing.assert_allclose(ours[0][1], theirs[0][1], atol=1e-4)
    fast, slow = (min(seconds for seconds, _ in runs) for runs in (ours, theirs))
    speedup = f"{slow / fast:.2f}x ({fast:.3g} s against {slow:.3g} s)"
    report("warm sweep over dense vmap", speedup, "at least 1.7x", slow / fast >= 1.7)

    extra = overhead(fn, args, experiment.layout.shape, options.seconds)
    report("jit(gated(fn)) over jit(fn)", f"{extra:+.1%}", "within 3%", extra <= 0.03)


def main():
    on_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    defaults = {"layers": 12, "width": 768, "heads": 12, "seconds": 8, "repeats": 5}
    defaults |= {"examples": 4, "tokens": 16} if on_cpu else {"examples": 32, "tokens": 32}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()

    def count(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            COMPILATIONS.append(event)

    jax.monitoring.register_event_duration_secs_listener(count)
    print(machine(), vars(options))
    # Experiments multiply in full float32, so the other contenders do too.
    with jax.default_matmul_precision("highest"):
        for scanned in (False, True):
            measure(options, scanned)
    if not COMPILATIONS:
        raise SystemExit("this version of JAX reported no compilations, so they were not counted")


if __name__ == "__main__":
    main()
