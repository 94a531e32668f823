"""`resume=` repeats no finished work, and never lends one experiment's numbers to another."""

import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest
import tiny

import jax_headgate as hg
from jax_headgate._engine.gradients import Gradients
from jax_headgate._engine.placed import PlacedChain
from jax_headgate._experiment import running

ROWS = tiny.rows("causal")


@pytest.fixture
def launched(monkeypatch):
    """The first site of each chunk that is launched. With `stop_at` set, Ctrl-C comes at that one."""

    class Launched(list):
        stop_at = None

    starts, launch = Launched(), PlacedChain.launch

    def counting(self, configs, chunk):
        if chunk.start == starts.stop_at:
            raise KeyboardInterrupt
        starts.append(chunk.start)
        return launch(self, configs, chunk)

    monkeypatch.setattr(PlacedChain, "launch", counting)
    return starts


def test_an_interrupted_analysis_goes_on_without_repeating_work(checkpoint, tmp_path, launched):
    def sweep():
        launched.clear()
        return hg.sweep(hg.load_model(checkpoint("gpt2")).experiment(ROWS, devices=1, resume=tmp_path / "new"))

    launched.stop_at = 2
    with pytest.raises(KeyboardInterrupt):
        sweep()
    launched.stop_at = None
    np.testing.assert_allclose(sweep().per_example, plain.STORED["zero"], atol=5e-5)
    # The second layer's chunk may have been in flight.
    assert sorted(launched) in ([2], [1, 2])
    np.testing.assert_allclose(sweep().per_example, plain.STORED["zero"], atol=5e-5)
    assert not launched


def test_other_prompts_weights_ablations_and_metrics_share_a_folder_but_no_work(tiny_model, tmp_path):
    model = tiny_model()
    doubled = jax.tree.map(lambda weight: np.asarray(weight) * 2, model)
    variants = [
        (model, ROWS, {}),
        (model, ROWS[::-1], {}),
        (doubled, ROWS, {}),
        (model, ROWS, {"ablation": "mean"}),
        (model, ROWS, {"metric": lambda logits, _: logits[4]}),
        (model, ROWS, {"metric": lambda logits, _: logits[5]}),
    ]
    for each, rows, options in variants:
        found, wanted = (hg.ablate(each.experiment(rows, resume=at, **options), "1.2") for at in (tmp_path, None))
        np.testing.assert_array_equal(found.per_example, wanted.per_example)
    assert len(list(tmp_path.iterdir())) == len(variants)


def test_a_function_is_known_by_what_it_computes(tmp_path, launched):
    def effect(scale=1.0, held=1.0, given=1.0):
        weights = np.full(4, held, np.float32)
        inner = jax.checkpoint(jax.jit(lambda x: x @ jnp.asarray(weights)))
        x = np.full((2, 3, 4), given, np.float32)
        launched.clear()
        return hg.ablate(hg.Experiment(lambda x: scale * inner(hg.mark(x, 2)).sum(1), x, resume=tmp_path), "0.0").effect

    assert (effect(), bool(launched)) == (-6, True)
    assert (effect(), bool(launched)) == (-6, False)
    assert (effect(scale=2.0), effect(held=3.0), effect(given=4.0)) == (-12, -18, -24)


@pytest.mark.parametrize("damage", ["not a database", "cut off", "a changed number"])
def test_damaged_progress_is_done_again(tiny_model, tmp_path, launched, damage):
    experiment = tiny_model().experiment(ROWS, devices=1, resume=tmp_path)
    baseline = hg.sweep(experiment).baseline_per_example
    (path,) = tmp_path.iterdir()
    data = path.read_bytes()
    changed = data.replace(baseline[:1].tobytes(), np.float32(7).tobytes())
    path.write_bytes({"not a database": b"text" * 999, "cut off": data[:5000], "a changed number": changed}[damage])
    assert path.read_bytes() != data
    np.testing.assert_allclose(hg.sweep(experiment).per_example, plain.STORED["zero"], atol=5e-5)
    launched.clear()
    hg.sweep(experiment)
    assert not launched


def test_a_gradient_at_the_same_gates_is_recalled_only_for_the_same_weights(tmp_path, monkeypatch):
    experiment = hg.Experiment(lambda x: hg.mark(x, n_heads=2).sum((1, 2)), np.ones((3, 5, 4)), resume=tmp_path)

    def slopes():
        with running(experiment) as runner:
            gradients = runner.gradients()
            found = [gradients(np.ones((1, 2)), lambda metric, _, by=by: by * metric)[1] for by in (1, -2)]
        return np.squeeze(found).tolist()

    # Each of 3 examples has a metric of 20, of which each head gives 10.
    assert slopes() == [[600, 600], [-1200, -1200]]
    monkeypatch.setattr(Gradients, "_backward", lambda *_: pytest.fail("a gradient was taken again"))
    assert slopes() == [[600, 600], [-1200, -1200]]
