"""ViT and DINOv2 against `transformers`' stored results, from the image files on, and the analyses on them."""

import json
import re
import shutil
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pytest
import tiny
import tiny_images
from tiny_images import ROWS, stored

import jax_headgate as hg
from jax_headgate._cli import main
from jax_headgate._media import reading as media_reading
from jax_headgate._scores.over_images import attention_over_images, effects_over_images

NAMES = "vit", "vit_plain", "dinov2", "dinov2_swiglu"
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_images.everything(tmp_path_factory.mktemp("images"))


@pytest.fixture(autouse=True)
def in_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.fixture(scope="module")
def model(folder):
    return cache(lambda name: hg.load_model(folder / name))


def close(found, wanted, tolerance=2e-5):
    assert np.abs(wanted).max() > 50 * tolerance
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance)


def outputs(model):
    return model([model.prepare(row["image"]) for row in ROWS])


@pytest.mark.parametrize("name", NAMES)
def test_outputs_match_transformers(model, name):
    close(outputs(model(name)), stored(name)["output"])


@pytest.mark.parametrize(
    ("name", "ablation"),
    [("vit", "patch"), ("dinov2", "zero")]
    + [pytest.param(*case, marks=slow) for case in [("vit", "zero"), ("vit", "mean"), ("dinov2", "patch")]]
    + [pytest.param(name, "zero", marks=slow) for name in ("vit_plain", "dinov2_swiglu")],
)
def test_every_heads_effect_matches_transformers(model, name, ablation):
    scores = hg.sweep(model(name).experiment(ROWS, ablation=ablation))
    close(scores.baseline_per_example, stored(name)["baseline"])
    close(scores.per_example, stored(name)[ablation])
    assert scores.examples == ("0.png", "1.png", "2.png")
    assert scores.settings["metric"] == ("logprob" if name in ("vit", "dinov2_swiglu") else "similarity")
    assert not scores.details["provenance"]["model"]["edited"]


@slow
@pytest.mark.parametrize("name", tiny_images.REAL)
def test_real_effects_match_transformers(hub_model, tmp_path, name):
    paths = tiny_images.draw(tmp_path, tiny_images.REAL_SIZES)
    rows = [{"image": path, "answer": answer} for path, answer in zip(paths, tiny_images.REAL_ANSWERS)]
    scores = hg.sweep(hub_model(name).experiment(rows), only=tiny_images.REAL[name])
    for head in tiny_images.REAL[name]:
        np.testing.assert_allclose(scores.per_example[scores.layout.index(head)], stored(name)[head], atol=1e-4)


@slow
def test_the_documented_sweeps_of_vit_and_of_a_function_of_it_agree(hub_model):
    hub_model("google/vit-base-patch16-224")
    names = {}
    for page in ("any-model.md", "images-and-speech.md"):
        text = (Path(__file__).parents[2] / "docs" / page).read_text("utf-8")
        exec(re.search(r"(?ms)^```py\n(.*?)^```", text)[1], names)
    close(names["scores"].effect[11], hg.sweep(names["experiment"], only="11.*").effect[11], 1e-4)


def test_a_command_draws_effects_and_attention_over_the_image(tmp_path):
    hostile = shutil.copy("0.png", tmp_path / "<img src=x>$.png")
    table = tmp_path / "rows.csv"
    table.write_text(f"image,answer\n{Path(hostile).name},Tabby\n{Path('1.png').absolute()},fire_truck\n")
    assert main(["sweep", "vit", str(table), "--by", "position", "--only", "0.1", "--out", str(tmp_path / "run")]) == 0
    scores, wanted = hg.load_run(tmp_path / "run"), np.array(stored("vit")["0.1 by position"])[:, :2]
    close(scores.per_example[0, 1], wanted)

    own, mean = (overlays.each[0] for overlays in effects_over_images(scores))
    close(own.values, wanted[1:, 0].reshape(3, 3))
    close(mean.values, wanted[1:].mean(1).reshape(3, 3))
    assert own.jpeg and not mean.jpeg
    [[attended]] = (overlays.each for overlays in attention_over_images(scores))
    assert attended.title.startswith("0.1 on ") and 0 < attended.values.sum() < 1

    page = (tmp_path / "run/report.html").read_text()
    assert page.count("data:image/png") == 3 and 1 <= page.count("data:image/jpeg") <= 2
    assert "<img src=x>" not in page and "on 2 images" in page and len(page) < 100_000


@slow
def test_attention_matches_transformers_and_is_drawn_from_the_class_token(model):
    patterns, wanted = (
        hg.attention(model("dinov2").experiment(ROWS), "1.2"),
        np.array(stored("dinov2")["attention of 1.2"]),
    )
    close(patterns["1.2"][0], wanted)
    assert patterns.tokens[0][:5] == ["class", "r0c0", "r0c1", "r0c2", "r1c0"]
    opacity = patterns.plot().axes[0].images[1].get_array()[..., 3]
    close(opacity / opacity.max(), (wanted[0, 1:] / wanted[0, 1:].max()).reshape(3, 3), 0.01)


@slow
@pytest.mark.parametrize("full_size", [False, True])
def test_a_pruned_model_computes_what_its_gates_did(model, tmp_path, full_size):
    whole = stored("dinov2_swiglu")
    for name, effect in (("0.1", whole["zero"][0][1]), ("neuron.0.3", whole["neuron.0.3"])):
        pruned = hg.load_model(hg.prune(model("dinov2_swiglu"), name, tmp_path / name, full_size=full_size))
        found = jax.nn.log_softmax(outputs(pruned))[np.arange(3), np.array([row["answer"] for row in ROWS])]
        close(found - np.float32(whole["baseline"]), effect)


@slow
@pytest.mark.parametrize("name", ["vit", "dinov2_swiglu"])
def test_pruning_to_flops_saves_the_model_that_it_measured(model, tmp_path, name):
    scores = hg.least_important(model(name).experiment(ROWS, parts="head,neuron"), flops=0.7, holdout=[2])
    pruned = hg.load_model(hg.prune(model(name), scores.heads, tmp_path, scales=scores.details["scales"]))
    close(pruned.experiment(ROWS[2:])() - scores.baseline, scores.per_example[0], 1e-4)


@slow
def test_other_parts_agree_with_transformers(model):
    experiment = model("dinov2_swiglu").experiment(ROWS, parts="head,mlp,neuron,resid,q,k,v,pattern")
    wanted = stored("dinov2_swiglu")
    for name in ("v.0.1", "pattern.0.1"):
        close(hg.ablate(experiment, name).per_example[0], wanted["zero"][0][1])
    close(hg.ablate(experiment, "neuron.0.3").per_example[0], wanted["neuron.0.3"])


@slow
def test_what_heads_write_includes_the_layer_scale(model):
    experiment = model("dinov2").experiment(ROWS, metric=None)
    found, written = hg.record(experiment, "resid.0,resid.1,mlp.0,out@0"), hg.record(experiment, "0.*", written=True)
    bias = found["resid.1"] - found["resid.0"] - found["mlp.0"] - sum(written.values())
    assert np.ptp(bias, axis=(0, 1)).max() < 1e-5 < 100 * 1e-5 < np.abs(written["0.0"]).max()
    close(model("dinov2").unembed(found["out@0"]), stored("dinov2")["output"])


@slow
def test_direct_shares_sum_to_the_logit_difference(model):
    scores = hg.direct(model("vit").experiment([row | {"wrong_answer": 1} for row in ROWS], parts="head,mlp"))
    logits = np.array(stored("vit")["output"])
    wanted = logits[range(3), [row["answer"] for row in ROWS]] - logits[:, 1]
    close(np.nansum(scores.effect) + scores.details["biases"], wanted.mean())


@slow
@pytest.mark.parametrize("name", ["vit", "dinov2"])
def test_all_the_edges_from_a_head_are_that_head(folder, tensor_cores, name):
    experiment = hg.load_model(folder / name).experiment(ROWS, ablation="patch", parts="edge")
    close(hg.ablate(experiment, "0.2->*").per_example[0], stored(name)["patch"][0][2], 1e-4)


@slow
def test_means_may_be_over_other_images_and_restoring_exchanges_the_two(model):
    wanted = stored("vit")
    on_one = hg.sweep(model("vit").experiment(ROWS[:1], reference=["2.png", "1.png", "0.png"]))
    close(on_one.per_example[..., 0], np.array(wanted["mean"])[..., 0])
    exchanged = [row | {"image": row["counterfactual"], "counterfactual": row["image"]} for row in ROWS]
    close(hg.sweep(model("vit").experiment(exchanged, restore=True)).per_example, wanted["patch"])


@slow
def test_many_images_are_read_from_disk_in_batches_and_in_bfloat16(folder, monkeypatch):
    monkeypatch.setattr(media_reading, "_MOST_BYTES_HELD", 0)
    experiment = hg.load_model(folder / "vit", dtype="bfloat16").experiment(ROWS * 9, ablation="patch", memory=300_000)
    assert sum(isinstance(leaf, np.memmap) for leaf in jax.tree.leaves(experiment)) == 2
    close(hg.sweep(experiment).per_example, np.tile(stored("vit")["patch"], 9), 5e-3)


@slow
def test_weights_stay_arguments_under_jit(model):
    close(jax.jit(lambda vit: hg.effects(vit.experiment(ROWS)))(model("vit")), stored("vit")["zero"])
    edited = hg.sweep(jax.tree.map(lambda weight: 0.9 * weight, model("vit")).experiment(ROWS))
    assert edited.settings["edited_weights"]


@pytest.mark.parametrize(
    ("name", "use", "message"),
    [
        ("dinov2", lambda model: model.experiment(ROWS, metric="accuracy"), 'no classifier.*metric="similarity"'),
        ("vit", lambda model: model.experiment(["0.png"]), 'no answer column.*metric="kl"'),
        ("vit", lambda model: model.experiment(ROWS, chat=True), "`chat=` is for text"),
        ("vit", lambda model: model.experiment(np.zeros((12, 12, 3), np.uint8)), "give a list"),
        ("vit", lambda model: model.generate(ROWS), "does not generate text"),
        ("vit", lambda model: model(np.zeros((1, 12, 12, 3))), r"\(batch, 3, 12, 12\), such as \[model.prepare"),
        ("dinov2_swiglu", lambda model: model.unembed(np.zeros(12)), "reads all tokens"),
    ],
)
def test_what_cannot_work_is_refused(model, name, use, message):
    with pytest.raises(ValueError, match=message):
        use(model(name))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"do_pad": True}, "do_pad=True"),
        ({"crop_pct": 0.875}, "crop_pct"),
        ({"do_resize": "false"}, "do_resize"),
        ({"size": {"shortest_edge": 12, "longest_edge": 20}}, "size="),
        ({"size": {"shortest_edge": 12}}, "different sizes"),
        ({"size": 16}, r"gives images of \(3, 16, 16\)"),
        ({"image_processor_type": "ConvNextImageProcessor"}, "ConvNextImageProcessor is not implemented"),
    ],
)
def test_settings_of_a_processor_are_refused_unless_implemented(tmp_path, setting, message):
    copy = shutil.copytree("vit", tmp_path / "copy")
    (copy / "preprocessor_config.json").write_text(json.dumps({"size": 12} | setting))
    with pytest.raises(ValueError, match=message):
        hg.load_model(copy).prepare("0.png")


@slow
def test_similarity_serves_a_language_model_too(tiny_model):
    model, prompts = tiny_model(), [[5, 6, 7], [8, 9]]
    weights = tiny.weights(tiny.stored("gpt2")["shapes"])
    experiment = model.experiment(prompts, metric="similarity")

    def direction(off):
        stream = hg.record(experiment, "out@-1", model.layout.gates(off=off))["out@-1"]
        normed = (stream - stream.mean(-1, keepdims=True)) / stream.std(-1, keepdims=True)
        state = normed * weights["transformer.ln_f.weight"] + weights["transformer.ln_f.bias"]
        return state / np.linalg.norm(state, axis=-1, keepdims=True)

    close(hg.ablate(experiment, "0.*").per_example[0], (direction("0.*") * direction([])).sum(-1) - 1)
