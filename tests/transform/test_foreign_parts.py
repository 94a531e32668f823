"""Parts of a model that the transform cannot see into, batch or place as usual."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from transform import spellings, toys
from transform.toys import assert_close, block, finish, model, normal, qkv, score, some_gates

import jax_headgate as hg

X = normal(0, 2, 4, 8)
WEIGHTS = toys.model_weights()


def exported(fn):
    return lambda x: jax.export.export(jax.jit(fn))(X).call(x)


def called_back(fn):
    return lambda x: jax.pure_callback(fn, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


@pytest.mark.parametrize(("hide", "kind"), [(exported, "an exported function"), (called_back, "a callback")])
def test_a_call_that_could_hold_attention_is_reported_until_it_is_marked(hide, kind):
    hidden = hide(lambda x: block(WEIGHTS[0], x))
    with pytest.warns(UserWarning, match=rf"{kind} at .*test_foreign_parts\.py:\d+.*numbered without it"):
        assert len(hg.find_heads(lambda x: block(WEIGHTS[1], hidden(x)), X)) == 1
    with pytest.raises(ValueError, match=f"found no attention.*{kind}"):
        hg.find_heads(hidden, X)
    assert len(hg.find_heads(lambda x: block(WEIGHTS[1], hg.mark(hidden(x), 2) @ normal(1, 8, 8)), X)) == 2


def test_a_call_that_could_not_is_passed_in_silence():
    assert len(hg.find_heads(lambda x: called_back(np.sin)(toys.metric(WEIGHTS, exported(jnp.sin)(x))), X)) == 2


@pytest.mark.parametrize("heads", [1, 3])
def test_a_recurrence_that_cannot_be_gated_is_never_passed_in_silence(heads):
    def fn(x, name=lambda heads: heads):
        w = toys.layer_weights(0, heads=heads)
        q, k, v = qkv(w, x)
        skipped = spellings.delta_rule(q, k, v, np.random.default_rng(0)) + v
        return block(WEIGHTS[1], finish(w, x, name(skipped.reshape(2, 4, -1)).reshape(v.shape)))

    expected = pytest.warns(UserWarning, match="one head") if heads == 1 else pytest.raises(ValueError, match="`add`")
    with expected:
        hg.find_heads(fn, X)
    assert len(hg.find_heads(fn, X, lambda x: hg.mark(x, heads))) == 2


@jax.jit
def experts(x):
    tokens = x.reshape(-1, 8)
    choice = (tokens[:, 0] > 0).astype(int)
    order = jnp.argsort(choice)
    routed = lax.ragged_dot(tokens[order], normal(1, 2, 8, 8) / 3, jnp.bincount(choice, length=2))
    return routed[jnp.argsort(order)].reshape(x.shape)


def test_experts_can_be_swept_and_their_gradients_mapped():
    def fn(weights, x):
        return score(experts(model(weights, x)))

    weights, off = WEIGHTS[:1], 1 - np.eye(3, dtype=np.float32)[:, None]
    by_rows = jax.jit(jax.value_and_grad(lambda gates: fn(toys.scaled(weights, gates), X).mean()))
    values, slopes = map(np.stack, zip(*map(by_rows, off)))
    assert_close(hg.sweep(hg.Experiment(fn, weights, X)).effect[0], values - by_rows(np.ones_like(off[0]))[0])
    mapped = jax.vmap(jax.value_and_grad(jax.jit(lambda gates: hg.gated(fn)(gates, weights, X).mean())))
    assert_close(jax.jit(mapped)(off), (values, slopes))


def test_a_callback_with_no_way_to_be_mapped_can_be_swept():
    experiment = hg.Experiment(lambda x: called_back(np.square)(toys.metric(WEIGHTS[:1], x)), X)
    after = [toys.metric(toys.scaled(WEIGHTS[:1], [gates]), X) for gates in 1 - np.eye(3, dtype=np.float32)]
    assert_close(
        hg.sweep(experiment).effect[0], (np.square(after) - np.square(toys.metric(WEIGHTS[:1], X))[None]).mean(1)
    )


def test_export_with_symbolic_examples_and_positions():
    def layer(w, x):
        heads = spellings.heads_in_the_batch(*qkv(w, x), np.random.default_rng(0))
        return finish(w, x, lax.slice_in_dim(jnp.concatenate([heads, heads], 1), 0, x.shape[1], axis=1))

    def fn(weights, x):
        return toys.scanned(weights, x, layer)

    batch, time = jax.export.symbolic_shape("batch, time")
    shapes = (
        jax.ShapeDtypeStruct((2, 3, time), X.dtype),
        toys.stacked(WEIGHTS),
        jax.ShapeDtypeStruct((batch, time, 8), X.dtype),
    )
    program = jax.export.export(jax.jit(hg.gated(fn)))(*shapes)
    for x in (X, X[:1, :3]):
        gates = some_gates(2, 3, x.shape[1])
        expected = x
        for w, g in zip(WEIGHTS, gates):
            expected = finish(w, expected, toys.attend(w, expected, expected) * g.T[None, :, :, None])
        assert_close(program.call(gates, toys.stacked(WEIGHTS), x), expected)
