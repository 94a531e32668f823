"""Attention built from random layouts, blockings and loops is gated rightly or refused, and never wrong.

For a long run: `HEADGATE_SEEDS=1000 pytest tests/transform/test_random_attention.py`.
"""

import os
import warnings

import jax
import numpy as np
import pytest
from transform import spellings
from transform.toys import assert_close, some_gates

from jax_headgate._transform import find_heads, gated, record_heads


@pytest.mark.parametrize("seed", range(int(os.environ.get("HEADGATE_SEEDS", 12))))
def test_it_is_gated_rightly_or_refused(seed):
    model = spellings.draw(seed)
    print(model)
    weights, x = model.arguments()
    batch, time, n_heads, _ = model.sizes
    try:
        with warnings.catch_warnings(action="error"):
            layout = find_heads(model, weights, x)
    except (ValueError, UserWarning) as refusal:
        assert model.may_be_refused and "test" in str(refusal), refusal
        return
    assert layout.shape == (spellings.LAYERS, n_heads)

    # Where heads can be recorded, gates by token are accepted too, and both must get every token right.
    try:
        gates = some_gates(*layout.shape, batch, time)
        run = jax.jit(lambda: (gated(model)(gates, weights, x), record_heads(model, weights, x)))
        result, records = run()
    except ValueError as refusal:
        assert "so cannot" in str(refusal)
        gates = some_gates(*layout.shape, 1, 1)
        result, records = jax.jit(gated(model))(gates, weights, x), None

    by_token = gates.transpose(0, 2, 3, 1)[..., None]
    assert_close(result, model.plainly(weights, x, lambda layer, heads: heads * by_token[layer]), 5e-4)
    if records is not None:
        expected = []
        model.plainly(weights, x, lambda _, heads: expected.append(heads) or heads)
        assert_close(records, expected, 5e-4)
    assert not np.allclose(result, model.plainly(weights, x, lambda _, heads: heads), atol=5e-3), "gates must matter"
