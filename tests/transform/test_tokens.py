"""Which token is which, where a model cuts, joins or folds its tokens around attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from transform import spellings, toys
from transform.toys import assert_close, attend, normal, qkv, some_gates

import jax_headgate as hg

X = normal(0, 2, 4, 8)
W = toys.layer_weights(0)


def project(heads):
    return jnp.einsum("...hd,hdm->...m", heads, W["o"])


def total(y):
    return jnp.tanh(y).reshape(len(y), -1).sum(1)


def class_token_first(x):
    return attend(W, x, x)[:, :1]


def class_token_joined(x):
    return jnp.concatenate([jnp.broadcast_to(normal(1, 1, 1, 3, 2), (len(x), 1, 3, 2)), attend(W, x)], 1)


def broadcast_gate(x):
    return attend(W, x[:, :1], x) * jax.nn.sigmoid(next(qkv(W, x)))


def online_in_blocks(x):
    def core(q, k, v):
        return spellings.online_in_a_scan(q, k, v, np.random.default_rng(0))

    return spellings.mapped(core, *qkv(W, x))


def recurrent(x):
    return spellings.recurrent(*qkv(W, x), np.random.default_rng(0))


@pytest.mark.parametrize("heads", [class_token_first, class_token_joined, broadcast_gate, online_in_blocks, recurrent])
def test_means_and_gates_by_token_act_just_before_the_projection(heads):
    plain = np.asarray(jax.jit(heads)(X))
    gates = some_gates(1, 3, *plain.shape[:2])
    g = gates[0].transpose(1, 2, 0)[..., None]
    experiment = hg.Experiment(lambda x: total(project(heads(x))), X, ablation="mean")
    assert_close(experiment(gates), total(project(g * plain + (1 - g) * plain.mean((0, 1)))))


def test_a_later_token_that_is_picked_out_is_not_called_the_first():
    def fn(x):
        return total(project(attend(W, x)[:, -1]))

    gates = some_gates(1, 3)
    experiment = hg.Experiment(fn, X)
    assert_close(experiment(gates), total(project(attend(W, X)[:, -1] * gates[..., None])))
    with pytest.raises(ValueError, match=r"only some tokens.*cannot gate by position"):
        hg.sweep(experiment, by="position")


def test_a_probe_on_a_slice_of_the_heads_is_no_second_projection():
    def fn(x):
        heads = attend(W, x)
        return project(heads), heads[:, 1, 0] @ normal(1, 2, 2)

    assert jax.eval_shape(lambda: hg.record_heads(fn, X))[0].shape == (2, 4, 3, 2)


def test_heads_that_are_rounded_to_integers_are_refused():
    def fn(x):
        return jnp.einsum("bthd,hdm->btm", jnp.round(attend(W, x)).astype(jnp.int8), np.ones((3, 2, 8), np.int8))

    with pytest.raises(ValueError, match="reads int8"):
        hg.find_heads(fn, X)


def shifted_squares(x):
    grid = jnp.roll(x.reshape(-1, 4, 4, 8), 1, (1, 2))
    return grid.reshape(-1, 2, 2, 2, 2, 8).swapaxes(2, 3).reshape(-1, 4, 8)


FOLDS = {
    "windows": lambda x: x.reshape(-1, 4, 8),
    "squares": shifted_squares,
    "padded": lambda x: jnp.pad(x, [(0, 0), (0, 2), (0, 0)]).reshape(-1, 6, 8),
    "indexed": lambda x: x[:, np.arange(16).reshape(4, 4).T].reshape(-1, 4, 8),
    "joined": lambda x: jnp.concatenate(jnp.split(x, 2, 1)),
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("fold", FOLDS)
def test_windows_are_not_examples_in_any_layer(fold, batch):
    def fn(x):
        return toys.block(toys.layer_weights(1), project(attend(W, FOLDS[fold](x @ normal(1, 8, 8)))))

    x = normal(0, batch, 16, 8)
    assert hg.find_heads(fn, x).shape == (2, 3)
    with pytest.raises(ValueError, match="within windows"):
        hg.record_heads(fn, x)
    with pytest.raises(ValueError, match="within windows"):
        hg.gated(fn)([np.ones(3), np.ones((3, 4))], x)


@pytest.mark.parametrize(
    "change", [lambda x: jnp.concatenate([x, -x]), lambda x: x.repeat(2, 0), lambda x: jnp.tile(x, (2, 1, 1))]
)
def test_a_batch_that_is_made_longer_still_counts_examples(change):
    assert jax.eval_shape(lambda x: hg.record_heads(lambda x: toys.block(W, change(x)), x), X)[0].shape == (4, 4, 3, 2)
