"""`mark` is an identity, and names heads where detection cannot."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas
from transform import toys
from transform.toys import assert_close, assert_gates_scale_rows, attend, block, finish, model, normal, qkv

from jax_headgate._transform import find_heads, gated, mark, record_heads

X = normal(0, 2, 5, 8)
WEIGHTS = toys.model_weights(3)


def marked(heads, **options):
    return mark(heads.reshape(*heads.shape[:-2], -1), heads.shape[-2], **options).reshape(heads.shape)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        jax.jit,
        jax.checkpoint,
        lambda f: jax.vmap(f, in_axes=2, out_axes=1),
        lambda f: jax.grad(lambda x: f(x).sum()),
        lambda f: lambda x: jax.jvp(f, (x,), (x,)),
        lambda f: lambda x: jax.lax.map(f, x),
        lambda f: jax.grad(lambda x: jax.lax.map(jax.checkpoint(f), x).sum()),
        lambda f: lambda x: jax.export.export(jax.jit(f), platforms=["cpu", "cuda", "tpu"])(x).call(x),
    ],
)
def test_a_mark_is_an_identity_outside_the_transform(transform):
    x = normal(0, 3, 4, 4)
    np.testing.assert_array_equal(transform(lambda x: jnp.sin(mark(x, 2)))(x), transform(jnp.sin)(x))


def test_marks_agree_with_detection_and_replace_it():
    def fn(weights, x):
        return model(weights, x, lambda w, x: finish(w, x, marked(attend(w, x))))

    assert find_heads(fn, WEIGHTS, X) == find_heads(model, WEIGHTS, X)
    assert_close(record_heads(fn, WEIGHTS, X), record_heads(model, WEIGHTS, X))
    assert_gates_scale_rows(fn, WEIGHTS, X)


def one_head(q, k, v):
    return jax.nn.softmax(q @ k.swapaxes(-1, -2)) @ v


def head_loop(w, x):
    q, k, v = qkv(w, x)
    return jnp.stack([one_head(q[:, :, h], k[:, :, h], v[:, :, h]) for h in range(3)], axis=2)


def head_map(w, x):
    return jnp.moveaxis(jax.lax.map(lambda each: one_head(*each), [jnp.moveaxis(y, 2, 0) for y in qkv(w, x)]), 0, 2)


def pallas_kernel(w, x):
    def kernel(q, k, v, out):
        out[...] = one_head(q[...], k[...], v[...])

    call = pallas.pallas_call(kernel, jax.ShapeDtypeStruct((5, 2), jnp.float32), interpret=True)
    return jax.vmap(jax.vmap(call))(*(y.swapaxes(1, 2) for y in qkv(w, x))).swapaxes(1, 2)


@pytest.mark.parametrize("hidden", [head_loop, head_map, pallas_kernel])
def test_hidden_heads_are_refused_until_marked_and_mix_with_detected_ones(hidden):
    def fn(weights, x, name=marked):
        x = block(weights[0], x) / 4
        return block(weights[2], finish(weights[1], x, name(hidden(weights[1], x))))

    with pytest.raises(ValueError, match=r"found attention at .*test_marker\.py:\d+.*mark\(x, n_heads\)"):
        find_heads(fn, WEIGHTS, X, lambda heads: heads)
    assert_gates_scale_rows(fn, WEIGHTS, X)


@pytest.mark.parametrize("residual", [True, False])
def test_a_later_mark_does_not_excuse_an_earlier_layer(residual):
    def fn(x):
        first = finish(WEIGHTS[0], x * residual, head_loop(WEIGHTS[0], x))
        return finish(WEIGHTS[1], first if residual else x, marked(head_loop(WEIGHTS[1], first)))

    with jax.numpy_dtype_promotion("standard"), pytest.raises(ValueError, match="cannot gate it"):
        find_heads(fn, X)


def test_marks_in_a_scan_have_a_row_for_each_layer():
    def fn(weights, x):
        stack = jax.tree.map(lambda *each: jnp.stack(each), *weights)
        return toys.scanned(stack, x, lambda w, x: finish(w, x, marked(head_loop(w, x))))

    assert_gates_scale_rows(fn, WEIGHTS, X)


def test_layers_are_counted_within_their_stack():
    def fn(x):
        for w, stack in zip(WEIGHTS, ["encoder", "cross", "encoder"]):
            x = finish(w, x, marked(attend(w, x), stack=stack))
        return block(WEIGHTS[0], x)

    assert [layer.name for layer in find_heads(fn, X).layers] == ["encoder.0", "cross.0", "encoder.1", "0"]


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_vmap_does_not_move_the_marked_axes(axis):
    x, gates = normal(0, 4, 4, 4), toys.some_gates(1, 4, 4, 4)
    result = gated(jax.vmap(lambda x: mark(x, 4), in_axes=axis))(gates, x)
    assert_close(result, np.moveaxis(x, axis, 0) * gates[0].transpose(1, 2, 0))


def test_a_mark_after_the_projection_is_refused():
    with pytest.raises(ValueError, match="comes after the output projection"):
        find_heads(lambda x: mark(attend(WEIGHTS[0], x).reshape(2, 5, 6) @ normal(1, 6, 6) + 1, 3), X)


def test_a_mark_inside_a_custom_rule_or_a_derivative_is_refused():
    custom = jax.custom_jvp(lambda x: mark(x, 2))
    custom.defjvps(lambda tangent, *_: tangent)
    with pytest.raises(ValueError, match=r"test_marker\.py:\d+.*custom_jvp"):
        find_heads(custom, X)
    with pytest.raises(ValueError, match=r"grad\(gated"):
        find_heads(jax.grad(lambda x: jnp.sin(mark(x, 2)).sum()), X)


@pytest.mark.parametrize(
    ("x", "n_heads", "stack", "message"),
    [
        (X, 3, "attn", "n_heads=3 does not divide the width of x, 8"),
        (X, 0, "attn", "n_heads=0"),
        (X[0, 0], 2, "attn", r"\(8,\)"),
        (X.astype(np.int32), 2, "attn", "int32"),
        (X, 2, "a.b", "without dots"),
    ],
)
def test_bad_marks_are_refused(x, n_heads, stack, message):
    with pytest.raises(ValueError, match=message):
        mark(x, n_heads, stack=stack)
