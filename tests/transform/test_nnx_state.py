"""What a function changes in a Flax NNX module reaches the caller's module."""

import jax
import numpy as np
import pytest
from transform.test_frameworks import load, promotion_as_frameworks_expect  # noqa: F401
from transform.toys import assert_close, normal, some_gates

from jax_headgate._transform import find_heads, gated, record_heads

X, GATES = normal(0, 2, 3, 4), some_gates(1, 2)


def decoder(gates=None):
    nnx = load("flax.nnx")

    class Decoder(nnx.Module):
        def __init__(self, rngs):
            self.attention = nnx.MultiHeadAttention(2, 4, decode=True, rngs=rngs)
            self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)

        def __call__(self, x):
            y = self.attention(x)
            if not hasattr(self, "first"):  # Later calls change only values, and not which variables there are.
                self.first = nnx.Intermediate(y)
            return self.norm(y)

    module = Decoder(nnx.Rngs(0))
    module.attention.init_cache(X.shape)
    if gates is not None:
        module.attention.out.kernel[...] *= gates[0, :, None, None]
    return module


def state(module):
    """Without the weights, in which a scaled module differs."""
    nnx = load("flax.nnx")
    return nnx.state(module, nnx.Any(nnx.Cache, nnx.BatchStat, nnx.Intermediate))


def call(module, x):
    return module(x)


@pytest.mark.parametrize("way", ["argument", "module", "method", "nnx.jit"])
def test_caches_statistics_and_new_variables_are_kept(way):
    module, scaled, jitted = decoder(), decoder(GATES), load("flax.nnx").jit(gated(call))
    step = {
        "argument": lambda x: gated(call)(GATES, module=module, x=x),
        "module": lambda x: gated(module)(GATES, x),
        "method": lambda x: gated(module.__call__)(GATES, x),
        "nnx.jit": lambda x: jitted(GATES, module, x),
    }[way]
    for x in np.split(X[:, :2], 2, 1):
        assert_close(step(x), scaled(x), 1e-3)
    assert_close(state(module), state(scaled), 1e-4)


def test_finding_and_recording_change_nothing():
    module = decoder()
    find_heads(call, module, X[:, :1])
    record_heads(module, X[:, :1])
    assert_close(state(module), state(decoder()), 0)


def test_a_module_that_a_trace_closes_over_may_be_read_but_not_changed():
    nnx = load("flax.nnx")
    layer, module = nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(0)), decoder()
    before = layer(X)
    assert np.abs(jax.jit(jax.grad(lambda gates: gated(call)(gates, layer, X).sum()))(GATES)).min() > 0
    assert_close(layer(X), before, 0)
    with pytest.raises(Exception, match="trace level"):
        jax.jit(lambda gates: gated(call)(gates, module, X[:, :1]))(GATES)
