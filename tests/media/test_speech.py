"""Whisper, from sounds to effects and transcripts, against what `transformers` computed with the same tiny weights."""

import json
import shutil

import jax
import numpy as np
import pytest
import soundfile
import tiny_speech as speech
from scipy.io import wavfile

import jax_headgate as hg
from jax_headgate._cli import main
from jax_headgate._media import make_media_study
from jax_headgate._networks.description import ModelDescription
from jax_headgate._prompts.request import Question, ReadOptions

STORED, ROWS, RATE = speech.stored(), speech.rows(), speech.RATE
TONE = ROWS[0]["audio"][0]
OPENING = [speech.START, speech.ENGLISH, speech.TRANSCRIBE, speech.NO_TIMESTAMPS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return speech.write(tmp_path_factory.mktemp("whisper"), STORED["config"], STORED["shapes"])


@pytest.fixture(scope="module")
def model(folder):
    return hg.load_model(folder)


@pytest.fixture(scope="module")
def experiment(model):
    return model.experiment(ROWS)


def edited(folder, copy, name, **settings):
    shutil.copytree(folder, copy)
    (copy / name).write_text(json.dumps(json.loads((copy / name).read_text()) | settings))
    return hg.load_model(copy)


def test_features_and_logits_are_those_of_transformers(model):
    features = model.prepare((TONE, RATE))
    np.testing.assert_allclose(features, STORED["features"], atol=1e-4)
    logits = model(features[None], decoder_tokens=[[*OPENING, 4, 9, 6]])
    np.testing.assert_allclose(logits[0], STORED["logits"], atol=1e-4)


@pytest.mark.parametrize(
    "ablation", ["zero", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mean", "patch"))]
)
def test_effects_are_those_of_transformers(model, ablation):
    scores = hg.sweep(model.experiment(ROWS, ablation=ablation))
    assert [layer.name for layer in scores.layout.layers[1:4]] == ["encoder.1", "decoder.0", "cross.0"]
    np.testing.assert_allclose(scores.baseline_per_example, STORED["baseline"], atol=1e-4)
    np.testing.assert_allclose(scores.per_example, STORED[ablation], atol=2e-4)


def test_a_sound_gives_the_same_features_however_it_is_stored(model, tmp_path):
    def sound(rate):
        # The noise keeps the spectrum well above the rounding of 16 bits, and is the same function of time at any rate.
        rng, time = np.random.default_rng(0), np.arange(rate // 2) / rate
        waves = np.sin(2 * np.pi * (rng.uniform(30, 6500, (300, 1)) * time + rng.uniform(size=(300, 1))))
        return waves.sum(0) * np.sin(2 * np.pi * time) ** 2 / 100

    fast, apart = sound(44100), 0.1 * np.sin(np.arange(22050))
    stereo = np.stack([fast + apart, fast - apart], axis=1)
    soundfile.write(tmp_path / "stereo.flac", stereo, 44100)
    soundfile.write(tmp_path / "mono.wav", sound(48000), 48000, "PCM_24")
    cells = [
        tmp_path / "stereo.flac",
        {"bytes": (tmp_path / "mono.wav").read_bytes(), "path": None},
        wavfile.read(tmp_path / "mono.wav"),
        (stereo.T, 44100),
        ((32768 * stereo).astype(np.int16), 44100),
        {"array": sound(22050).tolist(), "sampling_rate": 22050},
    ]
    wanted = model.prepare((sound(RATE), RATE))[:, 5:45]
    for cell in cells:
        np.testing.assert_allclose(model.prepare(cell)[:, 5:45], wanted, atol=5e-3)


def test_a_column_gives_the_rate_of_an_array_and_none_is_pointed_out(model):
    fast = speech.chirp(200, 3000, 0.9, 48000)
    rows = [{"audio": fast, "sampling_rate": 48000}, {"audio": (fast, 48000)}, {"audio": TONE}]
    source = model.experiment(rows, metric=None)._source
    np.testing.assert_array_equal(*source.study.inputs[:2])
    assert "as in row 3, were taken to be at 16000 Hz" in source.warnings(np.zeros(3))[0]


def test_bad_rows_are_refused_with_their_cause_or_skipped(model, tmp_path):
    soundfile.write(tmp_path / "good.wav", TONE, RATE, "FLOAT")
    soundfile.write(tmp_path / "long.wav", np.zeros(RATE + 1), RATE)
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), RATE)
    soundfile.write(tmp_path / "whole.flac", TONE, RATE)
    for whole, cut in (("good.wav", "cut.wav"), ("whole.flac", "cut.flac")):
        content = (tmp_path / whole).read_bytes()
        (tmp_path / cut).write_bytes(content[: len(content) // 2])
    (tmp_path / "page.wav").write_text("<html>")
    good = {"audio": tmp_path / "good.wav", "answer": "w4 w9 w6"}
    causes = {
        "long.wav lasts 1.01 s, and the model hears at most 1 s": {"audio": tmp_path / "long.wav"},
        "empty.wav is empty": {"audio": tmp_path / "empty.wav"},
        "cut.wav is cut short": {"audio": tmp_path / "cut.wav"},
        "cut.flac is (cut short|damaged)": {"audio": tmp_path / "cut.flac"},
        "page.wav is damaged": {"audio": tmp_path / "page.wav"},
        "there is no file": {"audio": tmp_path / "absent.wav"},
        "not finite": {"audio": (np.full(9, np.nan), RATE)},
        "1 is full scale": {"audio": (32768 * TONE, RATE)},
        "64-bit integers": {"audio": ([0, 5, -5], RATE)},
        "too many channels": {"audio": (np.zeros((12, 100)), RATE)},
        "sampling rate 16,": {"audio": (TONE, 16)},
        "knows no language 'Elvish'": {"language": "Elvish"},
        r"no token <\|de\|>": {"language": "German"},
        "has 17 tokens, and the decoder reads at most 16": {"answer": "w4 " * 17},
        "special token": {"answer": "w4 <|endoftext|>"},
        "a row of its own": {"answer": ["w4", "w5"]},
    }
    for cause, cells in causes.items():
        with pytest.raises(ValueError, match=f"row 2: .*{cause}"):
            model.experiment([good, good | cells])
    kept = model.experiment([*(good | cells for cells in causes.values()), good], skip_bad_rows=True)
    assert len(kept._source.settings["skipped_rows"]) == len(causes)
    np.testing.assert_allclose(kept(), STORED["baseline"][:1], atol=1e-4)


@pytest.mark.slow
def test_a_checkpoint_for_english_alone_has_no_token_for_the_language(folder, tmp_path):
    model = edited(folder, tmp_path / "english", "generation_config.json", is_multilingual=False)
    logits = model(model.prepare((TONE, RATE))[None], decoder_tokens=[[speech.START, speech.NO_TIMESTAMPS, 4, 9, 6]])
    wanted = np.asarray(jax.nn.log_softmax(logits[0]))[[1, 2, 3, 4], [4, 9, 6, speech.END]].sum()
    np.testing.assert_allclose(model.experiment(ROWS[:1])(), [wanted], atol=1e-4)
    with pytest.raises(ValueError, match="row 2: this checkpoint knows only English"):
        model.experiment(ROWS)


@pytest.mark.parametrize(
    ("setting", "cause"), [({"dither": 0.1}, "dither=0.1"), ({"feature_size": 80}, "of one model")]
)
def test_a_preprocessor_that_would_give_other_features_is_refused(folder, tmp_path, setting, cause):
    with pytest.raises(ValueError, match=cause):
        edited(folder, tmp_path / "copy", "preprocessor_config.json", **setting).experiment(ROWS)


def test_transcripts_under_gates_are_those_of_transformers(model):
    gates = [model.layout.gates(off=names) for names in ([], "encoder.0.1", "decoder.1.2", "cross.0.3")]
    wanted = [[" ".join(f"w{id_}" for id_ in ids if id_ != speech.END) for ids in each] for each in STORED["generated"]]
    assert len({text for each in wanted for text in each}) > 2
    assert model.generate(ROWS, np.stack(gates), max_new_tokens=6) == wanted


@pytest.mark.slow
def test_a_token_that_may_not_begin_a_transcript_may_come_later(folder, tmp_path):
    model = edited(folder, tmp_path / "copy", "generation_config.json", begin_suppress_tokens=[7, speech.END])
    first, *later = model.generate(ROWS[:1], "decoder.1.2", max_new_tokens=6)[0].split()
    assert STORED["generated"][2][0][0] == 7 and first != "w7" and "w7" in later


def test_attention_is_that_of_transformers_and_is_drawn_along_time(experiment):
    found = hg.attention(experiment, "cross.1.2,encoder.0.0,decoder.1.1")
    np.testing.assert_allclose(found["cross.1.2"][0], STORED["cross_pattern"], atol=1e-5)
    np.testing.assert_allclose(found["cross.1.2"][1].sum(-1), [1] * 5 + [0] * 2, atol=1e-5)
    assert found.tokens[0][25] == "0.50 s" and found.decoder_tokens[1][1:] == [
        "<|fr|>",
        *speech.SPECIAL[4:],
        "w7",
        "",
        "",
    ]
    # The second sound lasts half a second.
    assert found.plot("cross.1.2", example=1).axes[0].get_xlim() == pytest.approx((0, 0.5), abs=0.03)


@pytest.mark.slow
def test_a_sweep_by_position_covers_the_sound_and_the_tokens(model, tmp_path):
    experiment = model.experiment([ROWS[1], ROWS[1] | {"answer": "w4 w5"}])
    scores = hg.sweep(experiment, by="position", only="encoder.0.1,cross.1.2")
    assert 25 <= scores.exact[0, 1].sum() <= 26 and scores.exact[5, 2].sum() == 6
    for row, head, position in ((0, 1, 10), (5, 2, 3), (5, 2, 5)):
        gates = np.ones((6, 4, 50), np.float32)
        gates[row, head, position] = 0
        wanted = jax.jit(hg.Experiment.__call__)(experiment, gates) - experiment()
        np.testing.assert_allclose(scores.per_example[row, head, position], wanted, atol=1e-4)
    assert scores.per_example[5, 2, 5, 0] == 0 != scores.per_example[5, 2, 5, 1]
    hg.save_run(scores, tmp_path / "run", experiment=experiment)
    assert hg.load_run(tmp_path / "run").plot().axes[0].get_xlabel() == "time (s)"
    with pytest.raises(ValueError, match="run from @0 to @5"):
        hg.ablate(experiment, "decoder.0.1@-1")


@pytest.mark.slow
def test_any_part_is_recorded_at_its_own_tokens(model):
    found = hg.record(model.experiment(ROWS, parts="mlp"), "cross.0.1,k.cross.0.1,resid.encoder.1,mlp.decoder.0")
    counts = [np.isfinite(array[..., 0]).sum(1).tolist() for array in found.values()]
    assert counts == [[7, 5, 6], [50] * 3, [50] * 3, [7, 5, 6]]


@pytest.mark.slow
@pytest.mark.parametrize("part", ["mlp", "neuron", "resid", "q", "k", "v", "pattern"])
def test_other_parts_have_the_effects_of_their_gates_in_a_plain_pass(model, part):
    scores = hg.sweep(model.experiment(ROWS, parts=part))
    features, tokens = model.prepare((TONE, RATE))[None], np.array([[*OPENING, 4, 9, 6]])
    gated, layout = hg.gated(model.with_parts(part)), model.with_parts(part).layout
    assert scores.layout.names == layout.names
    for name in (layout.names[0], layout.names[-1]):
        logits = gated(layout.gates(off=name), features, decoder_tokens=tokens)
        value = np.asarray(jax.nn.log_softmax(logits[0]))[[3, 4, 5, 6], [4, 9, 6, speech.END]].sum()
        # The effects of neurons are a list, and those of other parts are a map by layer.
        index = scores.labels.index(name) if part == "neuron" else layout.index(name)
        np.testing.assert_allclose(scores.per_example[index][0], value - STORED["baseline"][0], atol=2e-4)


@pytest.mark.slow
def test_other_analyses_agree_with_the_sweep_or_are_refused(model, experiment):
    zero = np.mean(STORED["zero"], axis=-1)
    ranked = hg.rank(experiment)
    np.testing.assert_allclose(ranked.effect[ranked.exact], zero[ranked.exact], atol=2e-4)
    np.testing.assert_allclose(
        np.diag(hg.pairs(experiment, "encoder.0.1,cross.1.2").effect), zero[[0, 5], [1, 2]], atol=2e-4
    )
    for refused in (hg.direct, lambda _: model.experiment(ROWS, parts="edge")):
        with pytest.raises(ValueError, match=r"use ablate|no edges"):
            refused(experiment)


@pytest.mark.slow
def test_mean_ablation_in_generation_takes_each_head_its_own_mean(model):
    first_tokens = [text.split()[0] for text in model.generate(ROWS, "cross.*,decoder.0.1", 1, ablation="mean")]
    allowed = np.array([5, 7, 9, 11, 13, 15, 17, 19, 23])
    means = model.experiment(ROWS, ablation="mean", metric=lambda logits, _: logits[allowed].argmax().astype("float32"))
    chosen = np.asarray(means(means.layout.gates(off="cross.*,decoder.0.1")), int)
    assert first_tokens == [f"w{id_}" for id_ in allowed[chosen]]


@pytest.mark.slow
def test_a_pruned_copy_has_the_effect_of_its_head(model, tmp_path):
    for name in ("encoder.1.2", "cross.0.3"):
        pruned = hg.load_model(hg.prune(model, name, tmp_path / name))
        wanted = np.add(STORED["baseline"], np.array(STORED["zero"])[model.layout.index(name)])
        np.testing.assert_allclose(pruned.experiment(ROWS)(), wanted, atol=2e-4)


@pytest.mark.slow
def test_commands_read_a_table_whose_paths_are_relative_to_it(folder, tmp_path, capsys):
    lines = ["audio,answer,language"]
    for index, row in enumerate(ROWS):
        soundfile.write(tmp_path / f"{index}.wav", *row["audio"], "FLOAT")
        lines.append(f"{index}.wav,{row['answer']},{row['language']}")
    (tmp_path / "rows.csv").write_text("\n".join(lines))

    def run(command, *flags):
        main([command, str(folder), str(tmp_path / "rows.csv"), "--out", str(tmp_path / command), *flags])
        return tmp_path / command

    np.testing.assert_allclose(hg.load_run(run("sweep")).per_example, STORED["zero"], atol=2e-4)
    texts = hg.load_run(run("generate", "--heads", "encoder.0.1", "--max-new-tokens", "6")).details["texts"]
    assert texts[1][0] == " ".join(f"w{id_}" for id_ in STORED["generated"][1][0] if id_ != speech.END)
    assert (run("attention", "--heads", "cross.1.2") / "attention.png").is_file()


def test_the_name_of_a_folder_is_no_transcript(model, tmp_path):
    (tmp_path / "w4").mkdir()
    soundfile.write(tmp_path / "w4" / "1.wav", TONE, RATE)
    with pytest.raises(ValueError, match="the rows have no answer column"):
        model.experiment(tmp_path)


@pytest.mark.slow
def test_a_comparison_pairs_sounds_by_what_they_hold(model, experiment):
    patched = hg.sweep(model.experiment(ROWS[::-1], ablation="patch"))
    compared = hg.compare(hg.sweep(experiment), patched)
    np.testing.assert_allclose(compared.per_example, np.subtract(STORED["patch"], STORED["zero"]), atol=4e-4)


@pytest.mark.slow
def test_shapley_values_span_the_encoder_and_the_decoder(model, experiment):
    names = ["encoder.1.1", "cross.0.0"]
    cells = [model.layout.index(name) for name in names]
    alone = np.array([np.mean(np.array(STORED["zero"])[cell]) for cell in cells])
    together = np.mean(experiment(model.layout.gates(off=names)) - np.array(STORED["baseline"]))
    found = hg.shapley(experiment, names).effect
    np.testing.assert_allclose([found[cell] for cell in cells], (alone + together - alone[::-1]) / 2, atol=2e-4)


@pytest.mark.slow
def test_a_circuit_has_the_faithfulness_that_its_gates_give(model):
    rows = [{"audio": (speech.chirp(200 + 10 * step, 3000, 0.9), RATE), "answer": "w4 w9 w6"} for step in range(4)]
    experiment = model.experiment(rows)
    found = hg.circuit(experiment, holdout=[2, 3], tolerance=0.3).details
    off = [name for name in model.layout.names if name not in found["heads"]]
    whole, kept, none = (
        np.mean(experiment(model.layout.gates(off=each))[2:]) for each in ([], off, model.layout.names)
    )
    assert off and found["heads"]
    np.testing.assert_allclose(found["faithfulness"], (kept - none) / (whole - none), atol=1e-3)


def study_of(folder, rows, reference=None, **reading):
    question = Question.checked(ablation="mean")
    return make_media_study(ModelDescription(folder), rows, question, ReadOptions(**reading), None, reference)[0]


def test_the_labels_of_a_reference_are_spelled_out_for_the_decoder(folder):
    rows = [{"audio": (TONE, RATE), "label": 0}]
    study = study_of(folder, rows, reference=rows, labels={0: "w4 w9 w6"})
    assert study.reference_study.examples[0].context.tokens == (*OPENING, 4, 9, 6)


def test_a_missing_language_is_pointed_out_only_beside_foreign_ones(folder):
    def warnings(*languages):
        study = study_of(folder, [{"audio": (TONE, RATE), "answer": "w4", "language": each} for each in languages])
        return study.medium.warnings(study.examples)

    [warning] = warnings("fr", "")
    assert "such as row 2, were taken to be English" in warning
    assert warnings("English", "") == warnings("fr", "en") == []
