"""Small hand-written models, and the check that gating equals scaling rows of the output projection."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_headgate._transform import find_heads, gated


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def some_gates(*shape):
    return np.random.default_rng(99).uniform(-0.5, 1.5, shape).astype(np.float32)


def assert_close(actual, expected, tolerance=2e-5):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        assert a.shape == b.shape
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * max(1.0, np.abs(b).max()))


def layer_weights(seed, heads=3, dim=2, width=8):
    shapes = dict.fromkeys("qkv", (width, heads, dim)) | {"o": (heads, dim, width)}
    shapes |= {"up": (width, 2 * width), "down": (2 * width, width)}
    return {name: normal([seed, i], *shape) / width**0.5 for i, (name, shape) in enumerate(shapes.items())}


def model_weights(layers=2, **sizes):
    return [layer_weights(seed, **sizes) for seed in range(layers)]


def stacked(weights):
    return jax.tree.map(lambda *each: np.stack(each), *weights)


def scaled(weights, gates):
    """The weights in which each head's rows of the output projection are multiplied by its gate."""
    return [w | {"o": w["o"] * g[: len(w["o"]), None, None]} for w, g in zip(weights, gates, strict=True)]


def qkv(w, x, context=None):
    context = x if context is None else context
    return (jnp.einsum("btm,mhd->bthd", y, w[name]) for name, y in zip("qkv", (x, context, context)))


def attend(w, x, context=None):
    """Causal self-attention or cross-attention: `(batch, time, head, dim)`."""
    q, k, v = qkv(w, x, context)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
    if context is None:
        scores = jnp.where(np.tri(x.shape[1], dtype=bool)[None, None], scores, -1e4)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def finish(w, x, heads):
    x = x + jnp.einsum("bthd,hdm->btm", heads, w["o"])
    return x + jax.nn.relu(x @ w["up"]) @ w["down"]


def block(w, x):
    return finish(w, x, attend(w, x))


def model(weights, x, layer=block):
    for w in weights:
        x = layer(w, x)
    return x


def scanned(weights, x, layer=block, **options):
    return jax.lax.scan(lambda x, w: (layer(w, x), None), x, weights, **options)[0]


def score(y):
    return jnp.tanh(y / 4).astype(jnp.float32).sum(axis=(1, 2))


def metric(weights, x):
    return score(model(weights, x))


def by_hand(weights, x, change):
    """The model, with `change(layer, heads)` applied to each layer's head outputs."""
    for layer, w in enumerate(weights):
        x = finish(w, x, change(layer, attend(w, x)))
    return x


def heads_by_hand(weights, x):
    seen = []
    by_hand(weights, x, lambda _, heads: seen.append(np.asarray(heads)) or heads)
    return seen


def assert_gates_scale_rows(fn, weights, *args, shape=None, scale=scaled, tolerance=2e-5):
    shape = shape or (len(weights), max(len(w["o"]) for w in weights))
    assert find_heads(fn, weights, *args).shape == shape
    gates = some_gates(*shape)
    plain = jax.jit(fn)
    expected = plain(scale(weights, gates), *args)
    assert_close(jax.jit(gated(fn))(gates, weights, *args), expected, tolerance)
    assert not np.array_equal(plain(weights, *args), expected), "the gates must matter"
