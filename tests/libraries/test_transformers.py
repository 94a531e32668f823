"""The Flax models of `transformers` 4, with their published weights."""

import functools

import jax
import numpy as np
import pytest
from libraries import oracle
from libraries.oracle import by_path, check, check_sweep, load
from transform.toys import normal

import jax_headgate as hg
from jax_headgate._checkpoints.hub import Repository

transformers = load("transformers")


def pretrained(kind, name):
    """From the safetensors file, which needs neither PyTorch nor a Flax checkpoint."""
    return kind.from_pretrained(Repository(name, None, ["*config.json", "model.safetensors"]).folder)


@pytest.fixture(scope="module")
def gpt2():
    model = pretrained(transformers.FlaxGPT2LMHeadModel, "distilbert/distilgpt2")
    return model, by_path([f"transformer/h/{i}/attn/c_proj/kernel" for i in range(6)], axis=1)


# "When Mary and John went to the store" and "The capital of France is the city of".
TOKENS = np.array([[2215, 5335, 290, 1757, 1816, 284, 262, 3650], [464, 3139, 286, 4881, 318, 262, 1748, 286]])


def test_gpt2_sweep(gpt2):
    model, scale = gpt2

    def metric(params):
        return jax.nn.log_softmax(model(TOKENS, params=params).logits[:, -1])[:, 11]

    check(metric, model.params, scale, (6, 12))
    check_sweep(metric, model.params, scale, [(0, 0), (2, 7), (5, 11)])


def in_turn(*scales):
    """An edit of weights that applies several, such as to a kernel and to its bias."""
    return lambda params, gates: functools.reduce(lambda params, scale: scale(params, gates), scales, params)


def outputs_of(paths, axis=1):
    """Scale what some dense layers give."""
    return in_turn(by_path([f"{path}/kernel" for path in paths], axis), by_path([f"{path}/bias" for path in paths]))


def by_query(attentions):
    return [np.swapaxes(each, 1, 2) for each in attentions]


def test_gpt2_parts_and_edges(gpt2):
    model, scale = gpt2

    def metric(params):
        return jax.nn.log_softmax(model(TOKENS, params=params).logits[:, -1])[:, 11]

    def queries(params, gates):
        fused = outputs_of([f"transformer/h/{i}/attn/c_attn" for i in range(6)], axis=0)
        return fused(params, np.pad(gates, [(0, 0), (0, 24)], constant_values=1))

    mlps = outputs_of([f"transformer/h/{i}/mlp/c_proj" for i in range(6)])
    edits = {"q": queries, "k": queries, "v": scale, "pattern": scale, "mlp": mlps}
    oracle.check_gates_of_parts(metric, model.params, edits)
    oracle.check_queries_are_not_keys(metric, model.params, queries, (6, 12))
    own = model(TOKENS, output_attentions=True, output_hidden_states=True)
    oracle.check_records(metric, model.params, {"resid": own.hidden_states[:-1], "pattern": by_query(own.attentions)})
    oracle.check_edges(metric, model.params, scale, layer=0)


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 2}], ids=["greedy", "sampled", "beams"])
def test_gpt2_generate(gpt2, options):
    model, scale = gpt2

    def generate(params):
        return model.generate(TOKENS, params=params, max_new_tokens=6, pad_token_id=50256, **options).sequences

    check(generate, model.params, scale, (6, 12), tolerance=0)


SCALE_VIT = by_path([f"vit/encoder/layer/{i}/attention/output/dense/kernel" for i in range(12)])


def test_vit():
    model = pretrained(transformers.FlaxViTForImageClassification, "google/vit-base-patch16-224")
    images = normal(0, 2, 3, 224, 224)

    def logits(params):
        return model(images, params=params).logits

    check(logits, model.params, SCALE_VIT, (12, 12))
    assert jax.eval_shape(lambda: hg.record_heads(logits, model.params))[0].shape == (2, 197, 12, 64)


def test_vit_parts_and_edges():
    full = pretrained(transformers.FlaxViTForImageClassification, "google/vit-base-patch16-224")
    # Images of four patches take a shorter table of positions, and keep the test quick.
    model = type(full)(type(full.config).from_dict(full.config.to_dict() | {"image_size": 32}), _do_init=False)
    params = jax.tree.map(lambda x: x, full.params)
    embeddings = params["vit"]["embeddings"]
    embeddings["position_embeddings"] = embeddings["position_embeddings"][:, :5]
    image, layers = normal(0, 2, 3, 32, 32), [f"vit/encoder/layer/{i}" for i in range(12)]

    def metric(params):
        return model(image, params=params).logits[:, 7]

    queries = outputs_of([f"{layer}/attention/attention/query" for layer in layers])
    mlps = outputs_of([f"{layer}/output/dense" for layer in layers])
    edits = {"q": queries, "k": queries, "v": SCALE_VIT, "pattern": SCALE_VIT, "mlp": mlps}
    oracle.check_gates_of_parts(metric, params, edits)
    oracle.check_queries_are_not_keys(metric, params, queries, (12, 12))
    own = model(image, params=params, output_attentions=True, output_hidden_states=True)
    oracle.check_records(metric, params, {"resid": own.hidden_states[:-1], "pattern": by_query(own.attentions)})
    oracle.check_edges(metric, params, SCALE_VIT, layer=10)


@pytest.fixture(scope="module")
def whisper():
    model = pretrained(transformers.FlaxWhisperForConditionalGeneration, "openai/whisper-tiny")
    names = [f"encoder/layers/{i}/self_attn" for i in range(4)]
    names += [f"decoder/layers/{i}/{kind}_attn" for i in range(4) for kind in ("self", "encoder")]
    return model, by_path([f"model/{name}/out_proj/kernel" for name in names])


SOUND = normal(0, 1, 80, 3000) / 2


def test_whisper(whisper):
    model, scale = whisper
    tokens = np.array([[50258, 50259, 50359, 50363]])
    check(lambda params: model(SOUND, tokens, params=params).logits, model.params, scale, (12, 6), tolerance=1e-3)


def test_whisper_parts(whisper):
    model, scale = whisper
    tokens = np.array([[50258, 50259, 50359, 50363]])
    # A shorter sound takes a shorter table of positions, and keeps the patterns small.
    config = type(model.config).from_dict(model.config.to_dict() | {"max_source_positions": 50})
    params, sound = jax.tree.map(lambda x: x, model.params), SOUND[..., :100]
    positions = params["model"]["encoder"]["embed_positions"]
    positions["embedding"] = positions["embedding"][:50]
    short = type(model)(config, _do_init=False)

    def metric(params):
        return short(sound, tokens, params=params).logits[:, -1, 7]

    layers = [f"model/{side}/layers/{i}" for side in ("encoder", "decoder") for i in range(4)]
    attentions = [f"{layer}/self_attn" for layer in layers[:4]]
    attentions += [f"{layer}/{kind}_attn" for layer in layers[4:] for kind in ("self", "encoder")]
    queries, mlps = (
        outputs_of([f"{each}/q_proj" for each in attentions]),
        outputs_of([f"{each}/fc2" for each in layers]),
    )
    edits = {"q": queries, "k": queries, "v": scale, "pattern": scale, "mlp": mlps}
    oracle.check_gates_of_parts(metric, params, edits, tolerance=1e-3)
    oracle.check_queries_are_not_keys(metric, params, queries, (12, 6))

    own = short(sound, tokens, params=params, output_attentions=True, output_hidden_states=True)
    patterns = [
        *own.encoder_attentions,
        *(x for pair in zip(own.decoder_attentions, own.cross_attentions) for x in pair),
    ]
    oracle.check_records(metric, params, {"pattern": by_query(patterns)})
    # Cross-attention is a layer of its own here, so every second stream of the decoder is one that the model returns.
    streams = oracle.recorded(metric, params, "resid")["resid"]
    for ours, theirs in zip(
        streams[:4] + streams[4::2], own.encoder_hidden_states[:-1] + own.decoder_hidden_states[:-1], strict=True
    ):
        np.testing.assert_allclose(ours[:, :, 0], theirs, atol=1e-3 * np.abs(theirs).max())
    with pytest.raises(ValueError, match="no edges"):
        hg.Experiment(metric, params, parts="edge")


def test_whisper_generate(whisper):
    model, scale = whisper

    def generate(params):
        return model.generate(SOUND, params=params, max_length=10).sequences

    check(generate, model.params, scale, (12, 6), tolerance=0)
