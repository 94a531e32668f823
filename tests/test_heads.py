import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_headgate import gate_heads, gate_heads_batched, gate_sets, merge_heads, split_heads

X = np.random.default_rng(0).standard_normal((2, 3, 6)).astype(np.float32)
GATES = np.array([1.0, 0.5, -2.0], np.float32)


def test_the_documented_examples():
    heads, merged = gate_heads(np.arange(8).reshape(1, 2, 4), 2, [1.0, 0.0])
    assert heads.tolist() == [[[[0, 1], [4, 5]], [[2, 3], [6, 7]]]]
    assert merged.tolist() == [[[0, 1, 0, 0], [4, 5, 0, 0]]]
    heads, merged = gate_heads(np.arange(12).reshape(1, 2, 6), 3, [1.0, 0.5, 2.0])
    assert heads.tolist() == [[[[0, 1], [6, 7]], [[2, 3], [8, 9]], [[4, 5], [10, 11]]]]
    assert merged.tolist() == [[[0, 1, 1, 1.5, 8, 10], [6, 7, 4, 4.5, 20, 22]]]


@given(st.tuples(*[st.integers(1, 3)] * 5), st.integers(0, 99))
def test_each_head_is_its_slice_of_columns(sizes, seed):
    batch, time, n_heads, dim, configs = sizes
    rng = np.random.default_rng(seed)
    x, gates = (
        rng.standard_normal((batch, time, n_heads * dim), np.float32),
        rng.standard_normal((configs, n_heads), np.float32),
    )
    heads, merged = map(np.asarray, gate_heads_batched(x, n_heads, gates))
    chex.assert_shape([heads, merged], [(batch, n_heads, time, dim), (configs, *x.shape)])
    for config, head in np.ndindex(configs, n_heads):
        columns = np.s_[..., head * dim : (head + 1) * dim]
        np.testing.assert_array_equal(heads[:, head], x[columns])
        np.testing.assert_array_equal(merged[config][columns], x[columns] * gates[config, head])


def test_split_and_merge_match_slices():
    slices = np.stack([X[..., 0:2], X[..., 2:4], X[..., 4:6]], axis=1)
    np.testing.assert_array_equal(split_heads(X, 3), slices)
    np.testing.assert_array_equal(merge_heads(slices), X)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [(jnp.int8, jnp.float32), (jnp.int32, jnp.float32), (bool, jnp.float32), (jnp.float16,) * 2, (jnp.bfloat16,) * 2],
)
def test_floats_keep_their_dtype_and_others_become_float(given, wanted):
    chex.assert_type(list(gate_heads(jnp.ones((1, 1, 2), given), 2, [1, 0])), [wanted] * 2)
    chex.assert_type(list(gate_heads_batched(jnp.ones((1, 1, 2), given), 2, [[1, 0]])), [wanted] * 2)


def test_float64_stays_float64():
    with jax.enable_x64():
        assert gate_heads([[[1, 1]]], 2, [0.1, 1])[1].tolist() == [[[0.1, 1.0]]]


class TestComposition(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_gradients_in_gates_are_each_heads_sum(self):
        slopes = self.variant(jax.grad(lambda gates: gate_heads(X, 3, gates)[1].sum()))(GATES)
        chex.assert_trees_all_close(slopes, np.array([X[..., i : i + 2].sum() for i in (0, 2, 4)]), atol=1e-5)

    @chex.variants(with_jit=True, without_jit=True)
    def test_scan_and_vmap(self):
        def twice(x):
            return jax.lax.scan(lambda x, gates: (gate_heads(x, 3, gates)[1], None), x, np.stack([GATES] * 2))[0]

        stacked = np.stack([X, -X])
        chex.assert_trees_all_close(self.variant(jax.vmap(twice))(stacked), stacked * np.repeat(GATES, 2) ** 2)


@pytest.mark.parametrize(("function", "gates"), [(gate_heads, GATES), (gate_heads_batched, GATES[None])])
def test_new_gate_values_never_recompile(compilations, function, gates):
    x = np.ones((1, 7, 9), np.float32)
    function(x, 3, gates)
    assert compilations
    compilations.clear()
    function(x, 3, gates + 1)
    assert not compilations


def test_gate_sets():
    assert gate_sets(3).tolist() == [[0, 1, 1], [1, 0, 1], [1, 1, 0]]
    assert gate_sets(2, "keep_one").tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gate_heads(X[0], 3, GATES), r"3 axes.*\(3, 6\)"),
        (lambda: gate_heads(X, 4, [1] * 4), "4 does not divide.*6"),
        (lambda: gate_heads(X, 3, [1.0]), r"\(3,\).*\(1,\)"),
        (lambda: gate_heads(X, 3, 1.0), r"\(3,\).*\(\)"),
        (lambda: gate_heads(X, 0, []), "at least 1, not 0"),
        (lambda: gate_heads_batched(X, 3, GATES), r"\(configs, 3\).*\(3,\)"),
        (lambda: gate_heads_batched(X, 3, [[1.0]] * 3), r"\(3, 1\)"),
        (lambda: merge_heads(X), "4 axes"),
        (lambda: gate_sets(3, "drop"), "leave_one_out"),
    ],
)
def test_wrong_shapes_are_refused_with_the_numbers(call, message):
    with pytest.raises(ValueError, match=message):
        call()
