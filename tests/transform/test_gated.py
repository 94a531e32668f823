"""`gated` and `record_heads` as pure functions."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from transform import toys
from transform.toys import assert_close, by_hand, model, normal, some_gates

from jax_headgate._transform import gated, record_heads

X = normal(0, 2, 5, 8)
WEIGHTS = toys.model_weights()
FORMS = {"loop": (model, WEIGHTS), "scan": (toys.scanned, toys.stacked(WEIGHTS))}


@pytest.mark.parametrize("reference", [None, [normal(1, 3, 2)] * 2])
def test_gates_of_one_change_no_bit(reference):
    chex.assert_trees_all_equal(gated(model, reference=reference)(np.ones((2, 3)), WEIGHTS, X), model(WEIGHTS, X))


@pytest.mark.parametrize("form", FORMS)
def test_vmap_and_grad_work_inside_one_jit(form):
    fn, weights = FORMS[form]
    gates = some_gates(4, 2, 3)

    def gradients(loss, weights):
        return jax.jit(jax.vmap(jax.value_and_grad(loss, (0, 1)), (0, None)))(gates, weights)

    value, (by_gate, by_weight) = gradients(lambda g, w: toys.score(gated(fn)(g, w, X)).sum(), weights)
    expected = gradients(lambda g, w: toys.metric(toys.scaled(w, g), X).sum(), WEIGHTS)
    if form == "scan":
        by_weight = [{name: w[:, i] for name, w in by_weight.items()} for i in range(2)]
    assert_close((value, (by_gate, by_weight)), expected)


def test_new_gates_do_not_trace_again():
    chex.clear_trace_counter()
    fn = jax.jit(gated(chex.assert_max_traces(lambda x: model(WEIGHTS, x), 1)))
    assert not np.allclose(fn(some_gates(2, 3), X), fn(1 - some_gates(2, 3), X))


def test_arguments_and_results_may_have_static_leaves():
    def fn(inputs, *, depth, gates):
        return {
            "y": inputs["activation"](model(WEIGHTS[:depth], inputs["x"])),
            "name": inputs["name"] + gates,
        }

    gates = some_gates(1, 3)
    result = gated(fn)(gates, {"x": X, "activation": jnp.tanh, "name": "a"}, depth=1, gates="b")
    assert result["name"] == "ab"
    assert_close(result["y"], jnp.tanh(model(toys.scaled(WEIGHTS[:1], gates), X)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("tokens", [(5,), (2, 5), (2, 1), (1, 5)], ids=str)
def test_gates_vary_by_position_and_example(form, tokens):
    fn, weights = FORMS[form]
    gates = some_gates(2, 3, *tokens)
    full = gates.reshape(2, 3, -1, tokens[-1]).transpose(0, 2, 3, 1)[..., None]
    assert_close(jax.jit(gated(fn))(gates, weights, X), by_hand(WEIGHTS, X, lambda i, h: h * full[i]))


def test_layers_may_differ_in_head_count():
    weights = [toys.layer_weights(0, heads=2), toys.layer_weights(1, heads=4)]
    toys.assert_gates_scale_rows(model, weights, X)
    gates = [some_gates(2), some_gates(4, 5)]
    full = [gates[0][None, None, :, None], gates[1].T[None, :, :, None]]
    assert_close(gated(model)(gates, weights, X), by_hand(weights, X, lambda i, h: h * full[i]))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("reduce", [lambda h: h, lambda h: h.mean((0, 1))], ids=["patch", "mean"])
def test_a_traced_reference_stands_in_for_zero(form, reduce):
    fn, weights = FORMS[form]
    other, gates = normal(1, *X.shape), some_gates(2, 3)

    @jax.jit
    def patched(other):
        return gated(fn, reference=[reduce(h) for h in record_heads(fn, weights, other)])(gates, weights, X)

    references, g = [reduce(h) for h in toys.heads_by_hand(WEIGHTS, other)], gates[:, None, None, :, None]
    assert_close(patched(other), by_hand(WEIGHTS, X, lambda i, h: g[i] * h + (1 - g[i]) * references[i]))


@pytest.mark.parametrize(
    ("gates", "message"),
    [
        (np.ones((3, 2)), r"\(2, 3\).*not \(3, 2\)"),
        (np.ones(3), r"\(2, 3\).*not \(3,\)"),
        (np.ones((2, 1)), r"\(2, 3\).*not \(2, 1\)"),
        (np.ones((2, 3, 2)), r"2 positions.*\(2, 5, 3, 2\)"),
        (np.ones((2, 3, 5, 2)), r"5 examples and 2 positions.*\(2, 5, 3, 2\)"),
        (np.ones((2, 3, 1, 1, 1)), r"not \(2, 3, 1, 1, 1\)"),
        ([np.ones(3)], "1 layers, but the function has 2"),
        ([np.ones(3), np.ones(1)], r"layer 1 must have shape \(3,\).*not \(1,\)"),
    ],
)
def test_gates_of_a_wrong_shape_are_refused(gates, message):
    with pytest.raises(ValueError, match=message):
        gated(model)(gates, WEIGHTS, X)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ([np.ones((3, 2))], "1 layers, but the function has 2"),
        ([np.ones((2, 4, 3, 2))] * 2, r"\(2, 4, 3, 2\)"),
    ],
)
def test_a_reference_of_a_wrong_shape_is_refused(reference, message):
    with pytest.raises(ValueError, match=message):
        gated(model, reference=reference)(np.ones((2, 3)), WEIGHTS, X)
