"""Attention inside scans, branches, calls and custom rules is gated rightly, or refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from transform import toys
from transform.toys import (
    assert_close,
    assert_gates_scale_rows,
    attend,
    block,
    finish,
    model,
    normal,
    stacked,
)

from jax_headgate._transform import find_heads, gated, record_heads

X = normal(0, 2, 5, 8)
WEIGHTS = toys.model_weights(4)


def stack(weights):
    return jax.tree.map(lambda *each: jnp.stack(each), *weights)


def at(weights, i):
    return jax.tree.map(lambda w: w[i], weights)


def nested_scans(weights, x):
    pairs = jax.tree.map(lambda w: w.reshape(2, 2, *w.shape[1:]), stack(weights))
    return toys.scanned(pairs, x, toys.scanned)


def scan_of_pairs(weights, x):
    return toys.scanned([stack(weights[::2]), stack(weights[1::2])], x, model)


def scan_between_layers(weights, x):
    return block(weights[3], toys.scanned(stack(weights[1:3]), block(weights[0], x)))


def scan_with_outputs(weights, x):
    return lax.scan(lambda x, w: (block(w, x), x.sum(0)), x, stack(weights[::-1]), reverse=True)[1]


def scan_over_a_cond(weights, x):
    def layer(inputs, x):
        w, local = inputs
        return lax.cond(local, lambda: block(w, x), lambda: finish(w, x, attend(w, x, x)))

    return toys.scanned((stack(weights), np.arange(4) % 2 == 0), x, layer)


def cond_around_the_core(w, x):
    return finish(w, x, lax.cond(x.sum() > 0, lambda: attend(w, x), lambda: attend(w, x, x)))


CONTAINERS = {
    "scan": lambda weights, x: toys.scanned(stack(weights), x),
    "reversed scan": lambda weights, x: toys.scanned(stack(weights[::-1]), x, reverse=True, unroll=2),
    "fori_loop": lambda weights, x: lax.fori_loop(0, 4, lambda i, x: block(at(stack(weights), i), x), x),
    "remat": lambda weights, x: model(weights, x, jax.checkpoint(block)),
    "shared jit": lambda weights, x: jax.jit(model, static_argnums=2)(weights, x, jax.jit(block)),
    "jitted core": lambda weights, x: model(weights, x, lambda w, x: jax.jit(finish)(w, x, jax.jit(attend)(w, x))),
    "cond around the core": lambda weights, x: model(weights, x, cond_around_the_core),
} | {f.__name__: f for f in (nested_scans, scan_of_pairs, scan_between_layers, scan_with_outputs, scan_over_a_cond)}


@pytest.mark.parametrize("name", CONTAINERS)
def test_layers_in_containers_have_rows_in_execution_order(name):
    assert_gates_scale_rows(CONTAINERS[name], WEIGHTS, X)


@pytest.mark.parametrize("name", ["reversed scan", "nested_scans", "scan_of_pairs", "remat"])
def test_records_from_containers_equal_a_plain_loop(name):
    recorded = jax.jit(lambda: record_heads(CONTAINERS[name], WEIGHTS, X))()
    assert_close(recorded, toys.heads_by_hand(WEIGHTS, X))


def test_records_come_from_the_branch_that_is_taken():
    first, second, *_ = jax.jit(lambda: record_heads(scan_over_a_cond, WEIGHTS, X))()
    hidden = block(WEIGHTS[0], X)
    assert_close([first, second], [attend(WEIGHTS[0], X), attend(WEIGHTS[1], hidden, hidden)])


def test_scan_and_remat_survive_gating():
    def fn(weights, x):
        return toys.scanned(weights, x, jax.checkpoint(block))

    jaxpr = jax.make_jaxpr(gated(fn))(np.ones((4, 3)), stacked(WEIGHTS), X)
    [scan] = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "scan"]
    assert "prevent_cse" in str(scan)
    assert str(jaxpr).count("dot_general") == str(jax.make_jaxpr(fn)(stacked(WEIGHTS), X)).count("dot_general")


@pytest.mark.parametrize("flag", [True, False])
def test_branches_with_their_own_weights_are_layers_of_their_own(flag):
    def fn(weights, x, flag):
        return lax.cond(flag, lambda: block(weights[1], x), lambda: block(weights[0], x))

    assert_gates_scale_rows(fn, WEIGHTS[:2], X, np.array(flag))


def repeated_by_scan(weights, x):
    return lax.scan(lambda x, _: (block(weights[0], x), None), x, length=3)[0]


def repeated_by_while(weights, x):
    return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, block(c[2][0], c[1]), c[2]), (0, x, weights))[1]


def mapped_over_examples(weights, x):
    return lax.map(lambda row: block(weights[0], row[None])[0], x)


@pytest.mark.parametrize("fn", [repeated_by_scan, repeated_by_while, mapped_over_examples])
def test_a_loop_over_the_same_weights_shares_one_row(fn):
    assert_gates_scale_rows(fn, WEIGHTS[:1], X)
    with pytest.raises(ValueError, match="several times with the same weights"):
        record_heads(fn, WEIGHTS[:1], X)
    with pytest.raises(ValueError, match="several times with the same weights"):
        gated(fn)(np.ones((1, 3, 5)), WEIGHTS[:1], X)


def test_a_while_loop_over_stacked_layers_is_refused():
    def fn(weights, x):
        return lax.while_loop(lambda c: c[0] < 4, lambda c: (c[0] + 1, block(at(weights, c[0]), c[1])), (0, x))[1]

    with pytest.raises(ValueError, match=r"toys\.py:\d+ is in a `while_loop`.*lax\.scan"):
        find_heads(fn, stacked(WEIGHTS), X)


@pytest.mark.parametrize(
    "derivative",
    [
        jax.grad,
        lambda f: jax.grad(jax.jit(f)),
        lambda f: jax.jit(jax.grad(f)),
        lambda f: lambda x: jax.jvp(f, (x,), (x,))[1],
    ],
)
@pytest.mark.parametrize("name", ["scan", "remat", "shared jit"])
def test_gating_a_derivative_is_refused(derivative, name):
    with pytest.raises(ValueError, match=r"grad\(gated\(fn\)\)"):
        find_heads(derivative(lambda x: CONTAINERS[name](WEIGHTS, x).sum()), X)


def with_doubled_vjp(fn):
    custom = jax.custom_vjp(fn)
    custom.defvjp(lambda *args: jax.vjp(fn, *args), lambda back, g: back(2 * g))
    return custom


def with_doubled_jvp(fn):
    custom = jax.custom_jvp(fn)
    custom.defjvp(lambda args, tangents: (fn(*args), 2 * jax.jvp(fn, args, tangents)[1]))
    return custom


@pytest.mark.parametrize("custom", [with_doubled_jvp, with_doubled_vjp])
def test_a_custom_rule_around_a_whole_block_is_refused(custom):
    with pytest.raises(ValueError, match=r"toys\.py:\d+.*inside a `custom_.*mark"):
        find_heads(lambda x: block(WEIGHTS[0], custom(block)(WEIGHTS[1], x)), X)


@pytest.mark.parametrize("custom", [with_doubled_jvp, with_doubled_vjp])
def test_custom_rules_around_the_core_and_the_projection_are_kept(custom):
    def loss(weights, x):
        return model(weights, x, lambda w, x: custom(finish)(w, x, custom(attend)(w, x))).sum()

    gates = toys.some_gates(1, 3)
    actual = jax.jit(jax.grad(gated(loss), 2))(gates, WEIGHTS[:1], X)
    assert_close(actual, jax.jit(jax.grad(loss, 1))(toys.scaled(WEIGHTS[:1], gates), X))


@pytest.mark.parametrize("heads", [1, 3])
def test_members_of_an_ensemble_are_not_read_as_heads(heads):
    members = toys.model_weights(3, heads=heads)
    with pytest.raises(ValueError, match="ensemble"):
        find_heads(jax.vmap(block, (0, None)), stacked(members), X)
    gates = toys.some_gates(3, 1, heads)
    actual = jax.jit(jax.vmap(gated(block), (0, 0, None)))(gates, stacked(members), X)
    assert_close(actual, jax.jit(jax.vmap(block, (0, None)))(stacked(toys.scaled(members, gates[:, 0])), X))


def shared_keys(w, x, flatten=False):
    context = normal(1, 7, 8)
    k, v = (jnp.einsum("sm,mhd->shd", context, w[name]) for name in "kv")
    q = jnp.einsum("...m,mhd->...hd", x.reshape(-1, 8) if flatten else x, w["q"])
    heads = jnp.einsum("...hs,shd->...hd", jax.nn.softmax(jnp.einsum("...hd,shd->...hs", q, k)), v)
    return x + jnp.einsum("...hd,hdm->...m", heads, w["o"]).reshape(x.shape)


@pytest.mark.parametrize("flatten", [False, True])
def test_with_keys_shared_across_the_batch_the_batch_is_not_read_as_positions(flatten):
    def fn(weights, x):
        return model(weights, x, lambda w, x: shared_keys(w, x, flatten))

    x = normal(0, 3, 3, 8)
    assert_gates_scale_rows(fn, WEIGHTS[:2], x)
    with pytest.raises(ValueError, match="cannot tell examples from positions"):
        gated(fn)(np.ones((2, 3, 3)), WEIGHTS[:2], x)
    with pytest.raises(ValueError, match="cannot tell examples from positions"):
        record_heads(fn, WEIGHTS[:2], x)


def test_a_layer_written_with_sums_is_not_missed_among_others():
    def by_sums(w, x):
        q, k, v = toys.qkv(w, x)
        return jnp.einsum("bqkh,bkhd->bqhd", jax.nn.softmax((q[:, :, None] * k[:, None]).sum(-1), axis=2), v)

    def fn(weights, x):
        x = block(weights[0], x)
        return block(weights[2], finish(weights[1], x, by_sums(weights[1], x)))

    assert_gates_scale_rows(fn, WEIGHTS[:3], X)


@pytest.mark.parametrize("heads", [1, 3])
def test_weights_computed_in_the_function_are_still_weights(heads):
    def merged(w, a):
        return w + jnp.matmul(a[: w.size // w.shape[-1]], normal(2, 2, w.shape[-1]) / 20).reshape(w.shape)

    def fn(weights, x, a):
        return model(jax.tree.map(lambda w: merged(w, a), weights), x)

    weights, a, gates = toys.model_weights(2, heads=heads), normal(1, 24, 2), toys.some_gates(2, heads)
    expected = model(toys.scaled(jax.tree.map(lambda w: merged(w, a), weights), gates), X)
    assert_close(jax.jit(gated(fn))(gates, weights, X, a), expected)
