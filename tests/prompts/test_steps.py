"""Shots, partners, correct rows and samples, against rows that are worked out by hand or by a plain loop."""

import json
import logging
from dataclasses import replace

import chat_cases
import jax
import numpy as np
import pytest
import tiny_images

import jax_headgate as hg
from jax_headgate import _model
from jax_headgate._analysis.holdout import split
from jax_headgate._cli import main
from jax_headgate._engine import forecast
from jax_headgate._experiment import running, source_of
from jax_headgate._networks.description import ModelDescription
from jax_headgate._prompts import data_set
from jax_headgate._prompts.request import Question, ReadOptions, Request
from jax_headgate._prompts.steps import DataSteps
from jax_headgate._scores import reading

SQUARE = [f"w{first} w{second}" for first in range(4, 10) for second in range(10, 15)]


def table(*lines, columns=("prompt", "answer")):
    return [dict(zip(columns, line.split("|"))) for line in lines]


def study(model, rows, **options):
    return source_of(model.experiment(rows, **options)).study


@pytest.fixture(scope="module")
def quiz(tiny_model):
    """Thirty rows, of which the model would write the answer to just those whose number divides by 3."""
    logits = tiny_model()(np.array([tiny_model().encode(prompt) for prompt in SQUARE]))[:, -1]
    likeliest = np.asarray(logits.argmax(-1)).tolist()
    answers = [best if number % 3 == 0 else 4 + (best == 4) for number, best in enumerate(likeliest, 1)]
    return [{"prompt": prompt, "answer": [answer]} for prompt, answer in zip(SQUARE, answers)]


def test_shots_are_the_other_rows_with_their_answers_one_on_a_line(tiny_model):
    rows = table("w4|w5|w20", "w6 |w7|w21", columns=("prompt", "answer", "counterfactual"))
    found = study(tiny_model(), rows, shots=1, ablation="patch")
    assert found.labels == ("w6 w7\nw4", "w4 w5\nw6 ")
    assert [one.prompt.tokens for one in found.samples] == [(6, 7, 4), (4, 5, 6)]
    assert [one.counterfactual.tokens for one in found.samples] == [(6, 7, 20), (4, 5, 21)]


@pytest.mark.parametrize("seed", range(4))
def test_no_shot_is_the_row_its_duplicate_or_its_counterfactual(tiny_model, seed):
    rows = table(
        "w4|w5|w8", "W4 |w6|w8", "w8|w9|w4", "w10|w11|w4", "w12|w13|w4", columns=("prompt", "answer", "counterfactual")
    )
    found = study(tiny_model(), rows, shots=2, seed=seed)
    shots = found.settings["data_set"]["shot_rows"]
    assert list(map(sorted, shots)) == [[4, 5], [4, 5], [4, 5], [3, 5], [3, 4]]
    assert shots[0] == shots[1]


def test_named_positions_stay_in_the_rows_own_prompt(tiny_model):
    columns = "prompt", "answer", "at_word", "at_index"
    rows = table("w4 w5 w6|w7|w5|0", "w5 w5 w8 w9|w10|w5#2|2", "w11 w5|w12|w5|-1", columns=columns)
    found = study(tiny_model(), rows, shots=2)
    # The shots take 8, 7 and 9 tokens.
    assert found.names.indices == {"word": (9, 8, 10), "index": (8, 9, 10)}


def test_a_chats_shots_are_earlier_turns_and_its_partner_gets_them_too(tmp_path):
    description = ModelDescription(chat_cases.write(next(iter(chat_cases.TEMPLATES)), tmp_path))

    def drawn(rows, chat=False, **steps):
        request = Request.read(
            rows, Question.checked(ablation="patch", chat=chat), ReadOptions(steps=DataSteps(**steps))
        )
        return data_set.study_of_data_set(description, request, judge=None)

    def turns(*texts):
        return [{"role": role, "content": text} for role, text in zip(("system", "user", "assistant", "user"), texts)]

    rows = [{"messages": turns("s", word), "answer": answer} for word, answer in zip("jkq", "xyx")]
    # Row 1 can be paired only with row 2, which leaves row 3 as its shot.
    by_hand = {"messages": turns("s", "q", "x", "j"), "counterfactual": turns("s", "q", "x", "k")}
    [expected] = drawn([by_hand | {"answer": "x", "wrong_answer": "y"}]).samples
    studies = [drawn(rows, shots=1, pair=True, seed=seed) for seed in range(6)]
    assert {one.samples[0] for one in studies if one.row_numbers[0] == 1} == {expected}

    plain = [{"prompt": word, "answer": answer, "counterfactual": "q"} for word, answer in zip("jk", "xy")]
    by_hand = {"prompt": "k y\nj", "counterfactual": "k y\nq", "answer": "x"}
    assert drawn(plain, chat=True, shots=1).samples[0] == drawn([by_hand], chat=True).samples[0]


def test_a_partner_has_as_many_tokens_and_another_answer(tiny_model):
    rows = table("w4 w5|w6", "w7 w8 w9|w10", "w11 w12|w13", "w14|w15", "w16|w15", "w4 w5|w17")
    found = study(tiny_model(), rows[:5], pair=True, ablation="patch")
    assert [(one.counterfactual.tokens, one.wrong_answers) for one in found.samples] == [
        ((11, 12), ((13,),)),
        ((4, 5), ((6,),)),
    ]
    assert found.row_numbers == (1, 3) and found.settings["data_set"]["counts"]["unpaired"] == 3
    # A row that asks the same is no partner, and its answer is not wrong.
    found = study(tiny_model(), [rows[0], rows[5], *table("w18 w19|w17")], pair=True)
    assert (found.row_numbers, found.settings["data_set"]["partners"]) == ((3,), [1])


@pytest.mark.parametrize("seed", range(3))
def test_a_partner_is_no_shot_and_a_sample_changes_neither(tiny_model, seed):
    rows = [{"prompt": prompt, "answer": f"w{20 + index % 3}"} for index, prompt in enumerate(SQUARE[:8])]
    whole = study(tiny_model(), rows, shots=3, pair=True, ablation="patch", seed=seed)
    for row in whole.rows:
        *shots, own = row.prompt.split("\n")
        *other_shots, partner = row.counterfactual.split("\n")
        assert shots == other_shots and len({own, partner, *(shot[:-4] for shot in shots)}) == 5
        assert row.wrong_answers == (rows[SQUARE.index(partner)]["answer"],) != row.answers
    some = study(tiny_model(), rows, shots=3, pair=True, ablation="patch", seed=seed, sample=3, restore=True)
    assert len(some.rows) == 3 and set(some.rows) <= set(whole.rows)


def test_pairing_keeps_to_a_rows_own_counterfactual_and_wrong_answers(tiny_model):
    columns = "prompt", "answer", "wrong_answer", "counterfactual"
    rows = table("w4|w5|w9|", "w6|w7|w20|w21", "w8|w9||", "w10|w11|w22|", columns=columns)
    found = study(tiny_model(), rows, pair=True, ablation="patch")
    assert found.row_numbers == (1, 2, 3)
    assert [(row.counterfactual, row.wrong_answers) for row in found.rows[:2]] == [("w8", ("w9",)), ("w21", ("w20",))]


def test_an_encoders_partner_has_its_mask_in_place_and_another_label(tiny_model):
    rows = [{"prompt": ids, "answer": [answer]} for ids, answer in [([3, 5], 6), ([7, 3], 8), ([3, 9], 10)]]
    assert study(tiny_model("bert"), rows, pair=True).settings["data_set"]["partners"] == [3, 1]
    classifier = tiny_model("bert_classifier")
    # A label's name and its number are one answer.
    with pytest.raises(ValueError, match="a partner for none"):
        study(classifier, table("w4|0", f"w5|{_model.description_of(classifier).outline.labels[0]}"), pair=True)


def test_the_model_runs_on_no_more_rows_than_the_sample_needs(tiny_model, quiz, monkeypatch):
    assert study(tiny_model(), quiz, keep_correct=True).row_numbers == tuple(range(3, 31, 3))
    run, baseline_on = [], _model.baseline_on
    monkeypatch.setattr(
        _model.model, "baseline_on", lambda *args: run.extend(args[-1].row_numbers) or baseline_on(*args)
    )
    found = study(tiny_model(), quiz, keep_correct=True, sample=2)
    assert len(run) == len(set(run)) < 30 and run[-1] % 3 == 0
    assert found.row_numbers == tuple(sorted(number for number in run if number % 3 == 0))
    counts = found.settings["data_set"]["counts"]
    assert (counts["judged"], counts["correct"], counts["kept"]) == (len(run), 2, 2)
    assert study(tiny_model(), quiz, keep_correct=True, sample=2, memory=300_000).rows == found.rows


def test_a_sample_keeps_row_numbers_and_a_metrics_index(tiny_model):
    rows = [{"prompt": prompt} for prompt in ["", *SQUARE]]
    rows[0]["id"] = "a row with no prompt"
    experiment = tiny_model().experiment(
        rows, metric=lambda logits, index: 0 * logits[0] + index.astype(float), sample=4, skip_bad_rows=True
    )
    numbers = [SQUARE.index(label) + 2 for label in experiment.examples]
    scores = hg.ablate(experiment, "0.0")
    assert [number for number, _ in reading.example_rows(scores)] == numbers != [2, 3, 4, 5]
    assert scores.baseline_per_example.tolist() == [number - 1 for number in numbers]
    assert "rows: a sample of 4 of 30; seed 0" in str(scores) and "1 of 31 rows were left out" in str(scores)


def test_a_sample_is_filled_past_bad_rows_and_tokenises_few(tiny_model, monkeypatch):
    rows = [{"prompt": SQUARE[index % 30], "answer": "w5" if index % 2 else "unknown"} for index in range(600)]
    seen, make_study = set(), data_set.make_study
    monkeypatch.setattr(data_set, "make_study", lambda *args: seen.update(args[1].rows) or make_study(*args))
    found = study(tiny_model(), rows, sample=5, skip_bad_rows=True)
    assert [number % 2 for number in found.row_numbers] == [0] * 5 and len(seen) == 5 + len(found.skipped) < 30
    assert study(tiny_model(), rows, sample=5, skip_bad_rows=True, seed=1).row_numbers != found.row_numbers


def test_rows_that_share_numbers_are_all_kept(tiny_model):
    rows = hg.read_prompts(table("w4|w5", "w6|w7"))
    joined = [*rows, *(replace(row, prompt="w8") for row in rows)]
    assert study(tiny_model(), joined, sample=9).labels == ("w4", "w6", "w8", "w8")


@pytest.mark.parametrize(
    ("name", "rows", "options", "message"),
    [
        ("gpt2", table("w4|w5", "w4|w6"), {"shots": 1}, "at least 2 different prompts"),
        ("gpt2", ["w4", "w5"], {"shots": 1, "metric": "kl"}, "no answer column"),
        ("gpt2", [{"prompt": [4], "answer": [5]}], {"shots": 1}, "token ids"),
        ("bert", table("w4|w5"), {"shots": 1}, "writes text"),
        ("gpt2", table("w4|w5"), {"sample": 0}, "at least 1"),
        ("gpt2", table("w4|w5"), {"sample": 0.5}, "integer"),
        ("gpt2", table("w4|0"), {"labels": {1: "w5"}}, "row 1: answer is '0', but"),
        ("gpt2", ["w4"], {"labels": {1: "w5"}}, "no column to spell out"),
    ],
)
def test_what_cannot_be_done_is_refused(tiny_model, name, rows, options, message):
    with pytest.raises(ValueError, match=message):
        tiny_model(name).experiment(rows, **options)


def test_correct_rows_cannot_be_chosen_under_jit(tiny_model, quiz):
    with pytest.raises(ValueError, match="make the experiment outside"):
        jax.jit(lambda model: model.experiment(quiz, keep_correct=True)())(tiny_model())


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        ([0, 1], {0: "no", 1: "yes"}),
        (["0.0", " 1"], {"0": "no", "1": "yes"}),
        ([False, "TRUE"], {False: "no", "true": "yes"}),
    ],
)
def test_labels_are_spelled_out(cells, labels):
    rows = hg.read_prompts([{"prompt": "p", "label": cell, "choices": ["a", "b"]} for cell in cells], labels=labels)
    assert [(row.answers, row.wrong_answers) for row in rows] == [(("no",), ()), (("yes",), ())]


def test_a_test_set_lends_no_rows_and_a_random_split_says_that_it_does(tiny_model):
    model, rows = tiny_model(), table("w4|w5", "w6|w7")
    request = Request.read(rows, Question.checked(), ReadOptions(steps=DataSteps(shots=1)))
    found = data_set.study_of_data_set(
        _model.description_of(model), request.followed_by(table("w8|w9", "w10|w11")), None, 2
    )
    assert found.settings["data_set"]["shot_rows"] == [[2], [1], [4], [3]]
    [warning] = split(model.experiment(rows, pair=True), 0.5, seed=0).warnings
    assert warning.startswith("1 of the 1 held-out example also served")


def test_the_command_gives_the_numbers_of_rows_written_by_hand(checkpoint, tiny_model, tmp_path, capsys):
    (tmp_path / "set.csv").write_text("text,label\nw4 w5,0\nw6 w7 w8,1\nw9 w10,1\n")
    flags = ["--columns", "prompt=text", "--labels", "0=w20,1=w21", "--pair", "--keep-correct", "--sample", "5"]
    common = [str(checkpoint("gpt2")), str(tmp_path / "set.csv"), *flags, "--ablate", "patch", "--heads", "1.1"]
    assert main(["ablate", *common, "--out", str(tmp_path / "run")]) == 0

    columns = "prompt", "answer", "counterfactual", "wrong_answer"
    by_hand = table("w4 w5|w20|w9 w10|w21", "w9 w10|w21|w4 w5|w20", columns=columns)
    expected = hg.ablate(tiny_model().experiment(by_hand, ablation="patch"), "1.1")
    right = expected.baseline_per_example > 0
    scores = hg.load_run(tmp_path / "run")
    np.testing.assert_allclose(scores.per_example, expected.per_example[:, right], atol=1e-5)
    assert scores.settings["data_set"]["rows"] == np.array([1, 3])[right].tolist()
    said = f"for want of a partner; only those that the model gets right, which were {right.sum()} of the 2"
    assert said in capsys.readouterr().out and said in (tmp_path / "run/report.html").read_text()
    assert json.loads((tmp_path / "run/run.json").read_text())["format_version"] == 3

    assert main(["record", *common[:-4], "--names", "1.1@-1", "--out", str(tmp_path / "found.npz")]) == 0
    assert np.load(tmp_path / "found.npz")["rows"].tolist() == scores.settings["data_set"]["rows"]


@pytest.mark.parametrize(("is_loaded", "remedy"), [(True, "--sample N"), (False, "fewer examples")])
def test_a_run_of_over_ten_minutes_says_so_early_even_without_a_bar(tiny_model, is_loaded, remedy, monkeypatch, caplog):
    experiment = tiny_model().experiment(table("w4|w5"))
    if not is_loaded:
        experiment = hg.Experiment(lambda x: hg.mark(x, 2).sum((1, 2)), np.ones((2, 3, 4), np.float32))
    for n_chunks in (10, 60):
        monkeypatch.setattr(forecast, "monotonic", iter(range(0, 999, 40)).__next__)
        with (
            caplog.at_level(logging.WARNING),
            running(experiment) as runner,
            runner.progress("sweep", n_chunks) as advance,
        ):
            for _ in range(3):
                advance(1)
    [message] = caplog.messages
    assert message.startswith("sweep: about 38 minutes to go") and remedy in message and "rank" in message
    assert ("sample" in message.replace("examples", "")) == is_loaded


@pytest.mark.slow
def test_pictures_are_spelled_out_judged_and_sampled(tmp_path):
    stored = tiny_images.stored("vit")
    model = hg.load_model(tiny_images.write(tmp_path, stored["config"], stored["shapes"], stored["preprocessor"]))
    # Each picture has both answers in turn, so the model gets just one row of each picture right.
    sides = [(path, label, 1 - label) for path in tiny_images.draw(tmp_path) for label in (0, 1)]
    rows = [{"image": path, "label": right, "wrong_answer": wrong} for path, right, wrong in sides]
    by_hand = [{"image": path, "answer": 2 * right, "wrong_answer": 2 * wrong} for path, right, wrong in sides]
    leads = np.asarray(model.experiment(by_hand)())

    rows.insert(0, {"image": "missing.png", "label": 0, "wrong_answer": 1})
    labels = {0: tiny_images.LABELS[0], 1: tiny_images.LABELS[2]}
    scores = hg.ablate(model.experiment(rows, labels=labels, keep_correct=True, sample=3, skip_bad_rows=True), "0.0")
    assert [number - 2 for number, _ in reading.example_rows(scores)] == np.flatnonzero(leads > 0).tolist()
    np.testing.assert_allclose(scores.baseline_per_example, leads[leads > 0], atol=1e-4)
    assert "rows: a sample of 3 of 7" in str(scores)
    with pytest.raises(ValueError, match="`pair=` is for text"):
        model.experiment(by_hand, pair=True)
