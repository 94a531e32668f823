"""Gating equals scaling rows of the output projection, in each framework's own attention layer."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from transform.toys import assert_close, normal, some_gates

from jax_headgate._transform import find_heads, gated, record_heads

# batch, length, heads, dim: all different, all the same, all 1, and then each of them 1.
SIZES = [(2, 5, 3, 4), (3, 3, 3, 3), (1, 1, 1, 1), (1, 3, 3, 3), (3, 1, 3, 3), (3, 3, 1, 3), (3, 3, 3, 1)]
KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def promotion_as_frameworks_expect():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def load(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Frameworks lag behind JAX.
        try:
            return pytest.importorskip(name, exc_type=ModuleNotFoundError)
        except ImportError as error:
            if not str(error.name).startswith("jax._src"):
                raise
            pytest.xfail(f"{name} imports private parts that JAX {jax.__version__} does not have")


def random_like(shapes):
    leaves, tree = jax.tree.flatten(shapes)
    return tree.unflatten([(normal(i, *x.shape) / 2).astype(x.dtype) for i, x in enumerate(leaves)])


def scale_leaves(params, picks, gates, axis=0):
    """Scale the heads of each layer's projection: the leaves whose paths `picks` accepts, in order."""
    rows = iter(gates)

    def scale(path, leaf):
        if not picks(jax.tree_util.keystr(path)):
            return leaf
        row, moved = next(rows), np.moveaxis(np.asarray(leaf), axis, 0)
        product = (moved.reshape(len(row), -1) * row[:, None]).reshape(moved.shape)
        return np.moveaxis(product, 0, axis).astype(leaf.dtype)

    return jax.tree_util.tree_map_with_path(scale, params)


def linen(x, heads, **options):
    nn = load("flax.linen")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(2):
                mask = nn.make_causal_mask(x[..., 0])
                x = x + nn.MultiHeadDotProductAttention(heads, deterministic=False, **options)(x, mask=mask)
                x = x + nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(7)(x)))
            return x

    params = random_like(jax.eval_shape(Model().init, KEY, x))
    return (
        lambda p, x: Model().apply(p, x, rngs={"dropout": KEY}),
        params,
        lambda p: "['out']['kernel']" in p,
        0,
    )


def nnx(x, heads):
    nnx = load("flax.nnx")

    def make():
        return [nnx.MultiHeadAttention(heads, x.shape[-1], decode=False, rngs=nnx.Rngs(i)) for i in range(2)]

    def fn(layers, x):
        for layer in layers:
            x = x + layer(x)
        return x

    return fn, random_like(jax.eval_shape(make)), lambda path: "out" in path and "kernel" in path, 0


def equinox(x, heads):
    eqx = load("equinox")

    def make():
        return [eqx.nn.MultiheadAttention(heads, x.shape[-1], key=KEY) for _ in range(2)]

    shapes, static = eqx.partition(eqx.filter_eval_shape(make), lambda leaf: hasattr(leaf, "shape"))

    def fn(params, x):
        for layer in eqx.combine(params, static):
            x = x + jax.vmap(layer)(x, x, x)
        return x

    return fn, random_like(shapes), lambda path: "output_proj.weight" in path, 1


def haiku(x, heads):
    hk = load("haiku")

    @hk.without_apply_rng
    @hk.transform
    def model(x):
        for _ in range(2):
            x = x + hk.MultiHeadAttention(heads, x.shape[-1] // heads, w_init=jnp.zeros)(x, x, x)
        return x

    return model.apply, random_like(jax.eval_shape(model.init, KEY, x)), lambda p: "/linear']['w']" in p, 0


def keras(x, heads, groups=None):
    keras = load("keras")
    dim = x.shape[-1] // heads
    options = {"kernel_initializer": "zeros"}
    layers = [
        keras.layers.GroupQueryAttention(dim, heads, groups, **options)
        if groups
        else keras.layers.MultiHeadAttention(heads, dim, **options)
        for _ in range(2)
    ]
    for layer in layers:
        layer.build(x.shape, x.shape)

    def fn(params, x):
        for layer, variables in zip(layers, params):
            x = x + layer.stateless_call(variables, [], x, x, use_causal_mask=True)[0]
        return x

    params = random_like([[v.value for v in layer.trainable_variables] for layer in layers])
    return fn, params, lambda path: path.endswith("[6]"), 0


def check(built, x, heads, tolerance=2e-5):
    fn, params, picks, axis = built
    gates = some_gates(2, heads)

    @jax.jit
    def both(params, other):
        return gated(fn)(gates, params, x), fn(other, x)

    assert_close(*both(params, scale_leaves(params, picks, gates, axis)), tolerance)
    shapes = jax.eval_shape(lambda: record_heads(fn, params, x))
    assert [each.shape for each in shapes] == [(*x.shape[:2], heads, x.shape[2] // heads)] * 2


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("framework", [linen, nnx, equinox, haiku, keras])
def test_gating_scales_projection_rows(framework, sizes):
    batch, length, heads, dim = sizes
    x = normal(0, batch, length, heads * dim)
    check(framework(x, heads), x, heads)


@pytest.mark.parametrize("groups", [1, 2])
def test_keras_grouped_heads(groups):
    x = normal(0, 2, 3, 8)
    check(keras(x, 4, groups), x, 4)


def test_linen_dropout():
    x = normal(0, 2, 5, 6)
    check(linen(x, 3, dropout_rate=0.3, broadcast_dropout=False), x, 3)


def test_linen_bfloat16():
    x = normal(0, 2, 5, 6) / 2
    check(linen(x, 3, dtype=jnp.bfloat16), x, 3, tolerance=3e-2)


def test_linen_scan_and_remat_give_a_row_to_each_layer():
    nn = load("flax.linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x)), None

    model = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()
    x, gates = normal(0, 2, 5, 6), some_gates(3, 2)
    params = random_like(jax.eval_shape(model.init, KEY, x, None))
    other = scale_leaves(params, lambda path: "['out']['kernel']" in path, [gates.ravel()])
    assert_close(jax.jit(gated(model.apply))(gates, params, x, None), jax.jit(model.apply)(other, x, None))


def test_nnx_lora_on_the_projection():
    nnx = load("flax.nnx")
    x, gates = normal(0, 2, 5, 3, 2), some_gates(1, 3)
    projection = random_like(jax.eval_shape(lambda: nnx.LoRALinear(6, 6, lora_rank=2, rngs=nnx.Rngs(0))))

    def fn(projection, x):
        return projection(nnx.dot_product_attention(x, x, x).reshape(2, 5, 6))

    other = scale_leaves(projection, lambda path: "kernel" in path or "lora_a" in path, [gates[0]] * 2)
    assert_close(jax.jit(gated(fn))(gates, projection, x), jax.jit(fn)(other, x))


def test_equinox_module_with_static_leaves_and_no_batch_axis():
    eqx = load("equinox")
    layer, x = eqx.nn.MultiheadAttention(2, 4, key=KEY), normal(0, 5, 4)
    [heads] = record_heads(lambda layer, x: layer(x, x, x), layer, x)
    assert heads.shape == (1, 5, 2, 2)
    assert_close(heads.reshape(5, 4) @ layer.output_proj.weight.T, layer(x, x, x))


def test_source_is_the_users_line_not_the_frameworks():
    x = normal(0, 2, 5, 6)
    fn, params, *_ = linen(x, 3)
    file, line = find_heads(fn, params, x).layers[0].source.rsplit(":", 1)
    assert file == __file__
    with open(file) as text:
        assert "MultiHeadDotProductAttention" in text.readlines()[int(line) - 1]


def test_a_refusal_shows_the_librarys_line_and_the_users():
    nn = load("flax.linen")
    x = normal(0, 2, 5, 3, 2)
    with pytest.raises(ValueError, match=r"linen.attention\.py:\d+ \(called from .*test_frameworks\.py:\d+\)"):
        find_heads(lambda x: nn.dot_product_attention(x, x, x), x)
