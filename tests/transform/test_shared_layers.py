"""A layer that is reached in several ways has one row; a block that is called twice has two."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from transform import toys
from transform.toys import assert_close, assert_gates_scale_rows, attend, block, finish, model, normal, some_gates

import jax_headgate as hg

X = normal(0, 2, 5, 8) / 2
WEIGHTS = toys.model_weights()


def generate(forward, weights, x):
    """Prefill on all tokens, and then two steps on one."""

    def step(state):
        return state[0] + 1, jnp.tanh(forward(weights, state[1]))

    return lax.while_loop(lambda state: state[0] < 2, step, (0, jnp.tanh(forward(weights, x))[:, -1:]))[1]


def sharing(fn, *args):
    return [layer.shares for layer in hg.find_heads(fn, *args).layers]


def test_prefill_and_decoding_take_the_models_own_gates():
    assert_gates_scale_rows(lambda weights, x: generate(model, weights, x), WEIGHTS, X)
    with pytest.raises(ValueError, match="several times with the same weights"):
        hg.record_heads(generate, model, WEIGHTS, X)


def test_weights_that_each_pass_computes_anew_are_still_the_same():
    def dequantised(weights, x):
        return model([w | {"o": w["o"].astype(jnp.int8).astype(jnp.float32) * 0.1} for w in weights], x)

    assert sharing(generate, dequantised, WEIGHTS, X) == [None, None]


def test_a_loop_over_other_rows_of_the_same_array_is_other_layers():
    def fn(weights, x, rest):
        x = block(jax.tree.map(lambda w: w[0], weights), x)
        return generate(toys.scanned, jax.tree.map(lambda w: w[rest], weights), x)

    weights = toys.stacked(toys.model_weights(3))
    assert sharing(fn, weights, X, slice(1, 3)) == [None] * 3
    assert sharing(fn, weights, X, slice(0, 2)) == [None] * 2


@pytest.mark.parametrize("copy", [jax.device_put, lax.optimization_barrier])
def test_weights_that_are_copied_together_stay_different_layers(copy):
    def fn(weights, x):
        return toys.metric(*copy((weights, x)))

    assert sharing(fn, WEIGHTS, X) == [None, None]
    gates = some_gates(2, 3)
    assert_close(hg.Experiment(fn, WEIGHTS, X, tie=True)(gates), toys.metric(toys.scaled(WEIGHTS, gates), X))


@pytest.mark.parametrize("copy", [jax.device_put, lax.optimization_barrier])
def test_weights_that_are_copied_together_with_the_stream_have_edges(copy):
    def fn(weights, x):
        return toys.score(model(weights, x, lambda w, x: block(*copy((w, x)))))

    # Removing every edge from a head is the same as switching that head off.
    experiment, gates = hg.Experiment(fn, WEIGHTS, X, parts="edge"), jnp.ones((2, 3)).at[0, 1].set(0)
    assert_close(experiment(experiment.layout.gates(off="0.1->*")), toys.metric(toys.scaled(WEIGHTS, gates), X))


def test_heads_that_are_copied_together_with_other_arrays_are_gated():
    def layer(w, x):
        return finish(*lax.optimization_barrier((w, x, attend(w, x))))

    assert_gates_scale_rows(lambda weights, x: model(weights, x, layer), WEIGHTS, X)


def test_a_barrier_may_hold_a_reference_before_the_heads():
    def layer(w, x):
        _, heads = lax.optimization_barrier((jax.new_ref(jnp.zeros(3)), attend(w, x)))
        return finish(w, x, heads)

    assert sharing(lambda weights, x: model(weights, x, layer), WEIGHTS, X) == [None, None]


def twice(weights, x):
    return model([*weights, *weights], jnp.tanh(x))


def test_a_block_that_is_called_twice_shows_it_and_takes_either_gates():
    assert sharing(twice, WEIGHTS, X) == [None, None, 0, 1]
    assert str(hg.find_heads(twice, WEIGHTS, X)).endswith("(shares weights with 1)")
    gates, gated = some_gates(4, 3), hg.gated(twice)
    for given, meant in [(gates, gates), (gates[:2], gates[[0, 1, 0, 1]])]:
        assert_close(gated(given, WEIGHTS, X), model(toys.scaled(WEIGHTS * 2, meant), jnp.tanh(X)))
    with pytest.raises(ValueError, match=r"4 layers \(or 2, with one row"):
        gated(gates[:3], WEIGHTS, X)


def test_such_a_model_has_the_same_rows_when_it_decodes_or_scans():
    def scanned_twice(weights, x):
        return toys.scanned(weights, toys.scanned(weights, x))

    assert sharing(generate, twice, WEIGHTS, X) == [None, None, 0, 1]
    assert sharing(scanned_twice, toys.stacked(WEIGHTS), X) == [None, None, 0, 1]


def test_a_run_on_such_a_model_is_stored(tmp_path):
    scores = hg.sweep(hg.Experiment(lambda w, x: toys.score(twice(w, x)), WEIGHTS[:1], X))
    hg.save_run(scores, tmp_path)
    assert [layer.shares for layer in hg.load_run(tmp_path).layout.layers] == [None, 0]


def test_chunks_with_a_remainder_are_patched_as_one_layer():
    def fn(x):
        def one(token):
            return finish(WEIGHTS[0], token[:, None], attend(WEIGHTS[0], token[:, None], x))[:, 0]

        return toys.score(lax.map(one, x.swapaxes(0, 1), batch_size=3).swapaxes(0, 1))

    other, gates = normal(1, *X.shape), some_gates(1, 3)
    g = gates[None, :, :, None]
    heads = g * attend(WEIGHTS[0], X, X) + (1 - g) * attend(WEIGHTS[0], other, other)
    experiment = hg.Experiment(fn, X, ablation="patch", counterfactual=(other,))
    assert_close(experiment(gates), toys.score(finish(WEIGHTS[0], X, heads)))
    with pytest.raises(ValueError, match="cannot gate by position"):
        hg.sweep(experiment, by="position")
    with pytest.raises(ValueError, match="several times"):
        hg.Experiment(fn, X, ablation="mean")


def test_a_run_with_new_random_weights_has_rows_only_if_it_is_used():
    def fn(weights, x, used):
        drawn = jax.tree.map(lambda w: jax.random.normal(jax.random.key(0), w.shape), weights[0])
        initial = block(drawn, x)
        return model(weights, initial if used else x)

    assert [len(hg.find_heads(fn, WEIGHTS, X, used)) for used in (False, True)] == [2, 3]
