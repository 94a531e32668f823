"""Pruned copies without some neurons, and with rescaled units."""

import json

import jax
import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file

import jax_headgate as hg

QUICK = ["phi3"]
WITH_EXPERTS = "mixtral", "qwen3_moe", "gpt_oss", "gemma4_moe"
WITH_NEURONS = [name for name in [*tiny.families(), "t5_gated"] if name not in WITH_EXPERTS]
run = jax.jit(hg.Experiment.__call__)


def setting(folder):
    return json.loads((folder / "config.json").read_text())["headgate"]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in WITH_NEURONS]
)
def test_pruning_neurons_twice_and_emptying_an_mlp_equals_gating(tiny_model, tmp_path, name):
    model, rows = tiny_model(name), tiny.rows(tiny.stored(name)["task"])
    first, *_, last = model.with_parts("neuron").layout.layers
    head, other_head = model.layout.names[1], model.layout.names[2]
    once, twice = [first.name_of(0), first.name_of(5), last.name_of(2), head], [first.name_of(3), f"{last.name}.*"]
    scales = {first.name_of(6): -1.5, other_head: 0.5}
    smaller = hg.prune(model, once, tmp_path / "once")
    pruned = hg.load_model(hg.prune(smaller, twice, tmp_path / "twice", scales=scales))
    full = hg.load_model(hg.prune(smaller, twice, tmp_path / "full", scales=scales, full_size=True))

    left, *_, emptied = pruned.with_parts("neuron").layout.layers
    assert (tuple(left.heads), tuple(emptied.heads)) == ((1, 2, 4, *first.heads[6:]), ())
    assert full.with_parts("neuron").layout == model.with_parts("neuron").layout

    experiment = model.experiment(rows, parts="head,neuron")
    gates = experiment.layout.gates(off=once + twice)
    for unit, scale in scales.items():
        gates[experiment.layout.index(unit)] = scale
    wanted = run(experiment, gates)
    np.testing.assert_allclose(run(full.experiment(rows, parts="head,neuron"), np.ones_like(gates)), wanted, atol=1e-4)

    gates[experiment.layout.index(first.name_of(4))] = 0
    found = hg.ablate(pruned.experiment(rows, parts="neuron"), first.name_of(4))
    np.testing.assert_allclose(found.baseline_per_example, wanted, atol=1e-4)
    np.testing.assert_allclose(found.per_example[0], run(experiment, gates) - wanted, atol=1e-4)


def test_neurons_keep_their_numbers_inside_ones_own_function(tiny_model, tmp_path):
    model, tokens = tiny_model(), np.array([[5, 6, 7], [8, 9, 10]])
    gone = "neuron.0.1,neuron.1.*"
    pruned = hg.load_model(hg.prune(model, gone, tmp_path))
    experiment = hg.Experiment(lambda tokens: pruned(tokens)[:, -1, 4], tokens, parts="neuron")
    assert experiment.layout.names == pruned.with_parts("neuron").layout.names
    whole = model.with_parts("neuron")
    wanted = hg.gated(whole)(whole.layout.gates(off=f"{gone},neuron.0.2"), tokens)[:, -1, 4]
    np.testing.assert_allclose(run(experiment, experiment.layout.gates(off="neuron.0.2")), wanted, atol=1e-4)


def test_a_fused_mlp_loses_a_neuron_from_both_halves(checkpoint, tmp_path):
    folder = hg.prune(checkpoint("phi3"), "neuron.1.2", tmp_path)
    wanted, found = (load_file(path / "model.safetensors") for path in (checkpoint("phi3"), folder))
    fused, down = "model.layers.1.mlp.gate_up_proj.weight", "model.layers.1.mlp.down_proj.weight"
    wanted[fused] = np.delete(wanted[fused], [2, len(wanted[fused]) // 2 + 2], axis=0)
    wanted[down] = np.delete(wanted[down], 2, axis=1)
    assert found.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_array_equal(found[name], wanted[name], strict=True)


def test_a_full_size_copy_zeroes_and_rescales_rows_and_widens_only_what_it_rescales(tmp_path):
    stored = tiny.stored("gpt2")
    file = tiny.write(tmp_path / "source", stored["config"], stored["shapes"]) / "model.safetensors"
    wanted = {name: weight.astype(np.float16) for name, weight in load_file(file).items()}
    save_file(wanted, file)
    folder = hg.prune(file.parent, "neuron.1.2", tmp_path / "full", scales={"neuron.2.7": 1.1}, full_size=True)
    wanted["transformer.h.1.mlp.c_proj.weight"][2] = 0
    rescaled = "transformer.h.2.mlp.c_proj.weight"
    wanted[rescaled] = wanted[rescaled].astype(np.float32)
    wanted[rescaled][7] *= np.float32(1.1)
    for name, weight in load_file(folder / "model.safetensors").items():
        np.testing.assert_array_equal(weight, wanted[name], strict=True)


def test_only_a_narrower_mlp_raises_the_format(checkpoint, tmp_path):
    source = checkpoint("gpt2")
    narrower = hg.prune(source, "neuron.1.0", tmp_path / "a")
    assert (setting(narrower)["format_version"], list(setting(narrower)["neurons"])) == (2, ["1"])
    assert setting(hg.prune(narrower, "0.0", tmp_path / "b"))["neurons"] == setting(narrower)["neurons"]
    assert setting(hg.prune(narrower, "0.0", tmp_path / "c", full_size=True))["format_version"] == 1
    # A pattern that does not name neurons matches none.
    heads = {layer: [0, 2, 3] for layer in "012"}
    rescaled = hg.prune(source, "*.1", tmp_path / "d", scales={"neuron.0.0": 2})
    assert setting(rescaled) == {"format_version": 1, "heads": heads}


def test_what_cannot_be_pruned_is_refused(checkpoint, tmp_path):
    source = hg.prune(checkpoint("gpt2"), "neuron.1.0", tmp_path / "source")
    for names, scales, message in [
        ("neuron.1.0", None, "unknown neuron"),
        ("mlp.1", None, "only heads and neurons"),
        ("", {"neuron.1.1": np.nan}, "finite number"),
        ("", {"neuron.1.0": 2.0}, "unknown neuron"),
    ]:
        with pytest.raises(ValueError, match=message):
            hg.prune(source, names, tmp_path / "out", scales=scales)
    with pytest.raises(ValueError, match="mixture of experts, whose neurons"):
        hg.prune(checkpoint("mixtral"), "neuron.0.0", tmp_path / "out")
    assert not (tmp_path / "out" / "config.json").exists()

    config = json.loads((source / "config.json").read_text())
    config["headgate"]["neurons"]["1"][:2] = 2, 1
    (source / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="impossible neurons for layer 1"):
        hg.load_model(source)


def test_a_scale_may_be_an_element_of_an_array_of_gates(checkpoint, tmp_path):
    gates = jax.numpy.array([0.5, 2.0])
    folder = hg.prune(checkpoint("gpt2"), "1.0", tmp_path / "out", scales={"0.0": gates[0], "0.1": np.array(2.0)})
    name = "transformer.h.0.attn.c_proj.weight"
    before, after = (load_file(each / "model.safetensors")[name] for each in (checkpoint("gpt2"), folder))
    np.testing.assert_array_equal(after, before * np.repeat([0.5, 2, 1, 1], 4)[:, None])
