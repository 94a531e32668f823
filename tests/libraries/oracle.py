"""Gating a library's model must equal running it, unchanged, with the rows of its output projections scaled."""

import importlib
import warnings

import jax
import numpy as np
from transform.toys import assert_close, normal, some_gates

import jax_headgate as hg


def load(name):
    with warnings.catch_warnings(action="ignore"):
        return importlib.import_module(name)


def randomised(params, scale=0.3):
    """Initial weights are too small for a head to change which token comes next."""
    leaves, tree = jax.tree.flatten(params)
    return tree.unflatten([(scale * normal(i, *x.shape)).astype(x.dtype) for i, x in enumerate(leaves)])


def scale_rows(kernel, row, axis=0):
    moved = np.moveaxis(np.asarray(kernel), axis, 0)
    product = moved.reshape(len(row), -1) * row[:, None]
    return np.moveaxis(product.reshape(moved.shape), 0, axis).astype(kernel.dtype)


def by_path(paths, axis=0):
    """A `scale` for `check`, given the path of each layer's projection in nested dicts."""

    def scale(params, gates):
        params = jax.tree.map(lambda x: x, params)
        for path, row in zip(paths, gates, strict=True):
            *parents, name = path.split("/")
            parent = params
            for key in parents:
                parent = parent[key]
            parent[name] = scale_rows(parent[name], row, axis)
        return params

    return scale


def check(fn, params, scale, shape, tolerance=2e-4):
    """`fn(params)` may return anything, tokens included. Returns its layout."""
    layout = hg.find_heads(fn, params)
    assert layout.shape == shape
    assert all(layer.shares is None for layer in layout.layers)
    gates, plain = some_gates(*shape), jax.jit(fn)
    expected = plain(scale(params, gates))
    assert_close(jax.jit(hg.gated(fn))(gates, params), expected, tolerance)
    pairs = zip(jax.tree.leaves(plain(params)), jax.tree.leaves(expected))
    assert not all(np.allclose(a, b, atol=1e-2) for a, b in pairs), "the gates must matter"
    return layout


def check_sweep(metric, params, scale, heads=None, tolerance=2e-4):
    """Each head's effect, or that of the given `(row, head)`s."""
    effect, plain = hg.sweep(hg.Experiment(metric, params)).effect, jax.jit(metric)
    baseline, heads = plain(params), heads or list(np.ndindex(effect.shape))
    expected = []
    for head in heads:
        gates = np.ones(effect.shape, np.float32)
        gates[head] = 0
        expected.append(np.mean(plain(scale(params, gates)) - baseline))
    assert np.abs(expected).max() > 10 * tolerance
    assert_close(np.array([effect[head] for head in heads]), np.array(expected), tolerance)
