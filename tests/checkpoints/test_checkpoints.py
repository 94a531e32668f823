import json
import sys

import jax
import numpy as np
import plain
import pytest
import tiny
from safetensors.numpy import load_file, save_file

import jax_headgate as hg
from jax_headgate._networks.description import ModelDescription


def changed(folder, name, drop=(), **config):
    stored = tiny.stored(name)
    kept = {key: value for key, value in stored["config"].items() if key not in drop}
    return tiny.write(folder, {**kept, **config}, stored["shapes"])


def assert_same_logits(folder, name):
    logits = hg.load_model(folder)([tiny.rows("causal")[0]["prompt"]])[0]
    np.testing.assert_allclose(logits, tiny.stored(name)["logits"], atol=5e-5)


@pytest.mark.parametrize("name", ["gpt2", "gemma3"])
def test_whole_numbers_may_be_written_with_a_point(tmp_path, name):
    floats = {key: float(value) for key, value in tiny.stored(name)["config"].items() if type(value) is int}
    assert_same_logits(changed(tmp_path, name, **floats), name)


def test_a_checkpoint_in_several_files(tmp_path):
    stored = tiny.stored("llama")
    assert_same_logits(tiny.write(tmp_path, stored["config"], stored["shapes"], shards=3), "llama")


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama_linear", {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 10000, "rope_scaling": None}),
        ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window_pattern": 2}),
        (
            "olmo3",
            {
                "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8},
                "layer_types": ["sliding_attention", "full_attention"],
            },
        ),
        ("gemma", {"hidden_act": "gelu"}),
        ("ministral", {"model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen2", {"rope_theta": 10000.0, "unsloth_version": "1", "use_mrope": False}),
    ],
)
def test_configs_as_transformers_4_wrote_them(tmp_path, name, config):
    assert_same_logits(changed(tmp_path, name, ("rope_parameters", "layer_types"), **config), name)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("gpt2", {"model_type": "mamba"}, "'mamba' is not implemented"),
        ("gpt2", {"architectures": ["GPT2ForSequenceClassification"]}, "GPT2ForSequenceClassification"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "mish"}, "activation_function='mish'"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("gpt2", {"n_layer": 2}, r"does not account for: transformer\.h\.2"),
        ("gpt2", {"n_layer": 4}, r"lacks the tensor h\.3"),
        ("gpt2", {"n_positions": 64}, r"\(32, 16\).*\(64, 16\)"),
        ("gpt2", {"n_head": 5}, "shape"),
        ("gpt2", {"n_head": 0}, "n_head must be a whole number"),
        ("gpt2", {"n_head": "4"}, "n_head is the text '4'"),
        ("gpt2", {"scale_attn_weights": "False"}, "scale_attn_weights is the text"),
        ("llama", {"rope_parameters": {"rope_theta": "1e4"}}, r"rope_parameters\.rope_theta is the text"),
        ("gpt2", {"headgate": {"format_version": 3}}, "format version 3"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2, "mscale": 3}}, "mscale"),
        ("mistral", {"sliding_window": 0}, "a window of 0"),
        ("phi3", {"sliding_window": -1}, "a window of -1"),
        ("gpt_neo", {"window_size": 0}, "a window of 0"),
        ("llama", {"is_causal": False}, "is_causal=False"),
        ("t5", {"is_encoder_decoder": False}, "is_encoder_decoder=False"),
        ("gpt2", {"transformers_weights": "weights.bin"}, "not safetensors"),
        ("gpt2", {"transformers_weights": "../model.safetensors"}, "outside its own folder"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"auto_map": {"AutoModel": "own.Code"}}, "auto_map"),
        ("llama_linear", {"attention_bias": False}, "does not account for.*bias"),
        ("qwen2", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_multimodal", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "own.Code"}}, "auto_map"),
        ("mixtral", {"num_local_experts": 5}, r"lacks the tensor .*|shape"),
        ("opt", {"_remove_final_layer_norm": True}, "does not account for.*final_layer_norm"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert_classifier", {"problem_type": "regression"}, "problem_type"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, name, config, message):
    with pytest.raises(ValueError, match=message):
        hg.load_model(changed(tmp_path, name, **config))


def test_pickles_and_damaged_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    weights = changed(tmp_path, "gpt2") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged or incomplete"):
        hg.load_model(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickled"):
        hg.load_model(tmp_path)


def test_weights_that_cannot_fit_are_refused_before_they_are_read(checkpoint, monkeypatch):
    description = ModelDescription(checkpoint("gpt2"))
    monkeypatch.setattr(description.checkpoint, "read", None)
    with pytest.raises(MemoryError, match=r"need 0\.04.* MiB in float32.*bfloat16"):
        description.load(memory=1000)


def test_tied_weights_are_held_once(tiny_model):
    arrays = {id(leaf): leaf.size for leaf in jax.tree.leaves(tiny_model())}
    assert sum(arrays.values()) == sum(np.prod(shape) for shape in tiny.stored("gpt2")["shapes"].values())


PRUNED = "gpt2 gpt_neox llama llama_linear qwen2 gemma3 bert distilbert_classifier t5_gated olmo2 phi3 gptj"


@pytest.mark.parametrize("name", [name for name in tiny.families() if name not in PRUNED.split()])
def test_a_pruned_model_has_the_effects_that_transformers_found(checkpoint, tmp_path, name):
    stored, layout = tiny.stored(name), ModelDescription(checkpoint(name)).outline.layout
    pruned = hg.load_model(hg.prune(checkpoint(name), layout.name(0, 1), tmp_path))
    found = jax.jit(hg.Experiment.__call__)(pruned.experiment(tiny.rows(stored["task"])))
    np.testing.assert_allclose(found, np.add(stored["baseline"], stored["zero"][0][1]), atol=1e-4)


@pytest.mark.parametrize("name", PRUNED.split())
def test_pruning_twice_and_emptying_a_layer_equals_gating(tiny_model, tmp_path, name):
    model = tiny_model(name)
    first, last = model.layout.layers[0].name, model.layout.layers[-1].name
    once, twice = [f"{first}.1", f"{last}.0", f"{last}.3"], [f"{last}.1", f"{last}.2"]
    pruned = hg.load_model(hg.prune(hg.prune(model, once, tmp_path / "once"), twice, tmp_path / "twice"))
    assert (pruned.layout.layers[0].heads, pruned.layout.layers[-1].heads) == ((0, 2, 3), ())
    sizes = [(tmp_path / step / "model.safetensors").stat().st_size for step in ("once", "twice")]
    assert sizes[0] > sizes[1]

    rows = tiny.rows(tiny.stored(name)["task"])
    gates = [model.layout.gates(off=once + twice + more) for more in ([], [f"{first}.2"])]
    wanted = [model.experiment(rows)(gate) for gate in gates]
    found = hg.ablate(pruned.experiment(rows), f"{first}.2")
    np.testing.assert_allclose(found.baseline_per_example, wanted[0], atol=1e-4)
    np.testing.assert_allclose(found.per_example[0], wanted[1] - wanted[0], atol=1e-4)


def test_a_key_value_head_goes_with_its_last_query_head(checkpoint, tmp_path):
    folder = hg.prune(checkpoint("llama"), "0.0,0.1,1.2", tmp_path)
    before, after = (load_file(path / "model.safetensors") for path in (checkpoint("llama"), folder))
    keys = "model.layers.{}.self_attn.k_proj.weight"
    np.testing.assert_array_equal(after[keys.format(0)], before[keys.format(0)][8:])
    np.testing.assert_array_equal(after[keys.format(1)], before[keys.format(1)])

    scores = hg.sweep(hg.load_model(folder).experiment(tiny.rows("causal")))
    assert np.argwhere(np.isnan(scores.effect)).tolist() == [[0, 0], [0, 1], [1, 2]]
    assert {name for name, _ in scores.top(9)} == {"0.2", "0.3", "1.0", "1.1", "1.3"}
    with pytest.raises(ValueError, match=r"'0\.1'.*has heads 2, 3"):
        hg.prune(folder, "0.1", tmp_path / "again")


def test_a_model_can_lose_every_head(tiny_model, tmp_path):
    model, rows = tiny_model(), tiny.rows("causal")
    pruned = hg.load_model(hg.prune(model, model.layout.names, tmp_path))
    np.testing.assert_allclose(pruned.experiment(rows)(), model.experiment(rows)(np.zeros((3, 4))), atol=1e-4)
    assert np.isfinite(pruned([[5, 6]])).all()
    with pytest.raises(ValueError, match="no heads"):
        hg.sweep(pruned.experiment(rows))


def test_a_full_size_copy_differs_only_in_zeroed_projection_rows(tmp_path):
    source = changed(tmp_path / "source", "gpt2")
    wanted = {name: w.astype(np.float16) for name, w in load_file(source / "model.safetensors").items()}
    save_file(wanted, source / "model.safetensors")
    found = load_file(hg.prune(source, "1.2", tmp_path / "full", full_size=True) / "model.safetensors")
    wanted["transformer.h.1.attn.c_proj.weight"][8:12] = 0
    assert found.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_array_equal(found[name], wanted[name], strict=True)
    assert json.loads((tmp_path / "full" / "config.json").read_text())["headgate"]["format_version"] == 1


def test_a_pruned_model_in_several_files_grows_back_to_full_size(tmp_path):
    stored = tiny.stored("llama")
    source = tiny.write(tmp_path / "source", stored["config"], stored["shapes"], shards=2)
    small = hg.prune(source, "0.0,0.1", tmp_path / "small")
    full = hg.load_model(hg.prune(small, "1.3", tmp_path / "full", full_size=True))
    whole, rows = hg.load_model(source), tiny.rows("causal")
    assert full.layout == whole.layout
    wanted = whole.experiment(rows)(whole.layout.gates(off="0.0,0.1,1.3"))
    np.testing.assert_allclose(full.experiment(rows)(), wanted, atol=1e-4)


def test_pruning_overwrites_nothing(checkpoint, tmp_path):
    with pytest.raises(ValueError, match="never overwritten"):
        hg.prune(checkpoint("gpt2"), "0.0", checkpoint("gpt2") / ".." / checkpoint("gpt2").name)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="not empty"):
        hg.prune(checkpoint("gpt2"), "0.0", tmp_path)


@pytest.mark.parametrize(
    ("name", "kept", "other"),
    [
        ("gpt2", "transformer.wte.weight", "lm_head.weight"),
        ("bert", "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"),
        ("bert", "cls.predictions.bias", "cls.predictions.decoder.bias"),
        ("t5", "shared.weight", "decoder.embed_tokens.weight"),
    ],
)
def test_tied_weights_may_be_stored_under_either_name(tiny_model, tmp_path, name, kept, other):
    file = changed(tmp_path, name) / "model.safetensors"
    save_file({other if key == kept else key: weight for key, weight in load_file(file).items()}, file)
    model = hg.load_model(tmp_path)
    rows = tiny.rows(tiny.stored(name)["task"])
    np.testing.assert_allclose(model.experiment(rows)(), tiny.stored(name)["baseline"], atol=5e-5)
    assert len(set(map(id, jax.tree.leaves(model)))) == len(set(map(id, jax.tree.leaves(tiny_model(name)))))


def test_the_weights_that_the_config_names_are_read_and_pruned(tmp_path):
    folder = changed(tmp_path / "source", "gpt2", transformers_weights="best.safetensors")
    with pytest.raises(FileNotFoundError, match=r"lacks best\.safetensors"):
        hg.load_model(folder)
    usual = folder / "model.safetensors"
    usual.rename(folder / "best.safetensors")
    save_file({name: 2 * weight for name, weight in load_file(folder / "best.safetensors").items()}, usual)
    assert_same_logits(folder, "gpt2")
    assert_same_logits(hg.prune(folder, [], tmp_path / "copy"), "gpt2")


def test_xlm_roberta_and_the_pooler_settings_of_multilingual_bert(tmp_path):
    for name, config in (("roberta", {"model_type": "xlm-roberta"}), ("bert", {"pooler_num_attention_heads": 12})):
        experiment = hg.load_model(changed(tmp_path / name, name, **config)).experiment(tiny.rows("masked"))
        np.testing.assert_allclose(experiment(), tiny.stored(name)["baseline"], atol=5e-5)


def test_the_transform_knows_a_pruned_models_heads_by_their_own_names(tiny_model, tmp_path):
    gone, tokens = [(0, 0), (1, 0), (1, 1), (1, 2), (1, 3), (2, 2)], np.array([[5, 6, 7], [8, 9, 10]])
    pruned = hg.load_model(hg.prune(tiny_model(), [f"{layer}.{head}" for layer, head in gone], tmp_path))
    assert hg.find_heads(pruned, tokens) == pruned.layout

    def wanted(*more):
        return np.array([plain.forward(row, plain.off(*gone, *more)[..., None])[0][-1, 4] for row in tokens])

    def metric(model, tokens):
        return jax.nn.log_softmax(model(tokens))[:, -1, 4]

    gates = pruned.layout.gates(off="0.1,2.3")
    for given in (gates, gates.tolist()):
        np.testing.assert_allclose(hg.gated(metric)(given, pruned, tokens), wanted((0, 1), (2, 3)), atol=5e-5)
    experiment = hg.Experiment(metric, pruned, tokens)
    for scores in (hg.sweep(experiment), hg.rank(experiment, top=6)):
        np.testing.assert_allclose(scores.per_example[2, 3], wanted((2, 3)) - wanted(), atol=5e-5)
    np.testing.assert_allclose(experiment(gates), wanted((0, 1), (2, 3)), atol=5e-5)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_moe", {"use_qk_norm": True}),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 2}, "attention_bias": True}),
        ("llama", {"use_sliding_window": True, "layer_norm_eps": 0.5, "is_decoder": True}),
        (
            "llama_yarn",
            {"rope_parameters": tiny.stored("llama_yarn")["config"]["rope_parameters"] | {"attn_factor": 3}},
        ),
    ],
)
def test_a_setting_that_transformers_ignores_changes_nothing(tmp_path, name, settings):
    experiment = hg.load_model(changed(tmp_path, name, **settings)).experiment(tiny.rows("causal"))
    np.testing.assert_allclose(experiment(), tiny.stored(name)["baseline"], atol=5e-5)


def test_a_setting_is_ignored_only_in_the_families_that_list_it(tmp_path):
    with pytest.raises(ValueError, match="use_qk_norm is not implemented for llama"):
        hg.load_model(changed(tmp_path, "llama", use_qk_norm=True))
