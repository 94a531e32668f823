"""Other parts of any function, restoring, and given references, against the same function with edits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_headgate as hg

RNG = np.random.default_rng(0)
X, OTHER = RNG.normal(size=(2, 3, 5, 6)).astype("f")
WEIGHTS = {name: 0.4 * RNG.normal(size=(2, 6, 6)).astype("f") for name in ("q", "k", "v", "o", "mlp")}


def marking(part, x):
    return x if part == "head" else hg.mark(x, None if part in ("mlp", "resid") else 2, part=part)


def layer(x, w, at):
    x = at("resid", x)
    q, k, v = (at(part, x @ w[part]).reshape(-1, 5, 2, 3) for part in "qkv")
    pattern = at("pattern", jax.nn.softmax(jnp.einsum("bqhd,bkhd->bqhk", q, k)).reshape(-1, 5, 10))
    x = x + at("head", jnp.einsum("bqhk,bkhd->bqhd", pattern.reshape(-1, 5, 2, 5), v).reshape(x.shape)) @ w["o"]
    return x + at("mlp", jnp.tanh(x @ w["mlp"]))


def scanned(weights, x):
    return jax.lax.scan(lambda x, w: (layer(x, w, marking), None), x, weights)[0][:, -1, 0]


def edited(x, name=None, stand_ins=None):
    """The metric with the part of that name replaced, and every part's value."""
    seen = {}
    for index in range(2):

        def at(part, value, index=index):
            row = f"{part}.{index}".removeprefix("head.")
            units = seen[row] = np.array(value).reshape(3, 5, 1 if part in ("mlp", "resid") else 2, -1)
            for head in range(units.shape[2]):
                if name in (row, f"{row}.{head}"):
                    units[:, :, head] = stand_ins[row][:, :, head]
            return units.reshape(value.shape)

        x = layer(x, {kind: w[index] for kind, w in WEIGHTS.items()}, at)
    return np.asarray(x[:, -1, 0]), seen


def test_marked_parts_are_restored_beside_the_heads_that_are_found():
    scores = hg.sweep(hg.Experiment(scanned, WEIGHTS, X, counterfactual=(WEIGHTS, OTHER), restore=True))
    assert " ".join(row.name for row in scores.layout.layers[:8]) == "resid.0 q.0 k.0 v.0 pattern.0 0 mlp.0 resid.1"
    (mine, seen), baseline = edited(X), edited(OTHER)[0]
    for name in scores.layout.names:
        np.testing.assert_allclose(scores[name], (edited(OTHER, name, seen)[0] - baseline).mean(), atol=1e-5)
    # The first stream is all that the model reads, so restoring it closes the whole gap.
    np.testing.assert_allclose(scores.per_example[0, 0], mine - baseline, atol=1e-5)


def test_the_gap_is_to_the_counterfactuals_metric():
    experiment = hg.Experiment(lambda x: hg.mark(x, 2).sum((1, 2)), X, ablation="patch", counterfactual=(X + 1,))
    scores = hg.sweep(experiment)
    np.testing.assert_allclose([scores.details["gap"], *scores.share[0]], [30, 0.5, 0.5], rtol=1e-5)


def test_recorded_heads_serve_as_a_reference():
    experiment = hg.Experiment(scanned, WEIGHTS, X, reference=hg.record_heads(scanned, WEIGHTS, OTHER))
    wanted = edited(X, "v.1.0", edited(OTHER)[1])[0]
    np.testing.assert_allclose(experiment(experiment.layout.gates(off="v.1.0")), wanted, atol=1e-5)


def test_another_parts_mark_does_not_excuse_attention_that_cannot_be_gated():
    def unprojected(x):
        heads = x.reshape(3, 5, 2, 3)
        return hg.mark(jax.nn.dot_product_attention(heads, heads, heads).reshape(x.shape), part="resid")

    with pytest.raises(ValueError, match="cannot gate it"):
        hg.find_heads(unprojected, X)
    with pytest.raises(ValueError, match="takes no n_heads"):
        hg.mark(X, 2, part="mlp")
    with pytest.raises(ValueError, match="ambiguous"):
        hg.find_heads(lambda x: hg.mark(hg.mark(x, 2, part="q") + 1, 2, stack="q"), X)
