"""Real checkpoints against results that `transformers` gave, one forward pass per head."""

import json

import jax
import numpy as np
import pytest
import tiny

import jax_headgate as hg

pytestmark = pytest.mark.hub
REFERENCE = tiny.DATA / "reference"


@pytest.mark.parametrize("path", sorted(REFERENCE.glob("*.json")), ids=lambda path: path.stem)
def test_sweeps_match_the_reference(hub_model, path):
    reference = json.loads(path.read_text())
    model = hub_model(reference["model"])
    scores = hg.sweep(model.experiment(REFERENCE / reference["prompts"], ablation=reference["ablation"]))
    # In Pythia, float32 itself is 3e-3 from float64.
    tolerance = 1e-2 if "pythia" in path.name else 1e-3
    assert scores.baseline == pytest.approx(reference["baseline"], abs=tolerance)
    np.testing.assert_allclose(scores.effect, reference["effect"]["attn"], atol=tolerance)
    np.testing.assert_allclose(scores.stderr, reference["stderr"]["attn"], atol=tolerance)


@pytest.mark.parametrize("path", sorted((tiny.DATA / "real").glob("*.json")), ids=lambda path: path.stem)
def test_encoders_and_t5_match_transformers(hub_model, path):
    stored = json.loads(path.read_text())
    model = hub_model(stored["model"])
    scores = hg.sweep(model.experiment(stored["rows"]))
    np.testing.assert_allclose(scores.baseline_per_example, stored["baseline"], atol=1e-3)
    np.testing.assert_allclose(scores.per_example, stored["zero"], atol=1e-3)

    first = stored["rows"][0]
    tokens, _ = model._origin.tokenizer.encode(first["prompt"], first.get("pair"))
    logits = model([tokens], **({"decoder_tokens": [[0]]} if "t5" in path.name else {}))
    np.testing.assert_allclose(logits[0, :, ::997], stored["logits"], atol=1e-3)


def test_gpt2_as_a_plain_function_matches_the_reference(hub_model):
    model = hub_model("openai-community/gpt2")
    rows = hg.read_prompts(REFERENCE / "ioi_32.csv")
    tokens = np.array([model.encode(row.prompt) for row in rows])
    names = np.array([model.encode(row.answers[0] + row.wrong_answers[0]) for row in rows])

    def logit_difference(model, tokens):
        right, wrong = jax.numpy.take_along_axis(model(tokens)[:, -1], names, axis=1).T
        return right - wrong

    reference = json.loads((REFERENCE / "gpt2.ioi_32.zero.json").read_text())
    scores = hg.sweep(hg.Experiment(logit_difference, model, tokens))
    np.testing.assert_allclose(scores.effect, reference["effect"]["attn"], atol=1e-3)
