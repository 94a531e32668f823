"""Labels that are numbers, and rows that come back from `read_prompts` after the user has rearranged them."""

import json

import pytest

import jax_headgate as hg
from jax_headgate._networks.description import ModelDescription
from jax_headgate._prompts.preparation import make_study
from jax_headgate._prompts.request import Question, ReadOptions, Request
from jax_headgate._prompts.samples import _label

TOO_LONG = "w4 " * 900


def rows_of(*prompts):
    return hg.read_prompts([{"prompt": prompt, "answer": "w5", "wrong_answer": "w6"} for prompt in prompts])


def test_a_label_that_json_holds_as_a_float_is_spelled_out(tmp_path):
    path = tmp_path / "rows.json"
    path.write_text(json.dumps([{"prompt": "a", "label": 1.0}, {"prompt": "b", "label": 0.5}]))
    assert [row.answers for row in hg.read_prompts(path, labels={1: "yes", 0.5: "maybe"})] == [("yes",), ("maybe",)]
    with pytest.raises(ValueError, match=r"row 2: label is '0\.5'"):
        hg.read_prompts(path, labels={1: "yes"})


@pytest.mark.parametrize("labels", [("1.0", "2.0"), ("-1.0", "0.0", "1.0"), ("+1", "-1"), ("2", "4")])
def test_a_number_is_no_index_among_labels_that_are_numbers(labels):
    assert _label(labels[1], labels) == _label("1", ("bad", "good")) == 1
    with pytest.raises(ValueError, match="not one of the model's labels"):
        _label("1", labels)


@pytest.mark.parametrize("labels", [("0.0", "1.0"), ("-1", "+1"), ("0.25", "0.75")])
def test_a_number_is_an_index_if_no_label_could_be_taken_for_another(labels):
    assert [_label(answer, labels) for answer in ("0", "1")] == [0, 1]


@pytest.mark.parametrize(
    ("rows", "kept", "indices"),
    [
        (rows_of("w7", TOO_LONG, "w8")[::-1], ("w8", "w7"), [0, 2]),
        (rows_of("w7", TOO_LONG) + rows_of("w8", "w9"), ("w7", "w8", "w9"), [0, 2, 3]),
    ],
    ids=["reversed", "joined"],
)
def test_skipping_a_bad_row_leaves_the_others_at_their_indices(checkpoint, rows, kept, indices):
    request = Request.read(rows, Question.checked(), ReadOptions(skip_bad_rows=True))
    study = make_study(ModelDescription(checkpoint("gpt2")), request)
    assert (study.labels, study.row_indices.tolist(), study.n_given_rows) == (kept, indices, len(rows))


@pytest.mark.parametrize("columns", [{"wrong_answer": ""}, {"answer": "wrong_answer", "wrong_answer": "answer"}])
def test_columns_that_would_change_rows_that_were_read_are_pointed_out(columns):
    with pytest.warns(UserWarning, match="`columns=` does not change them"):
        assert ReadOptions(columns).rows(rows_of("w7")) == (rows_of("w7"), [])


def test_columns_that_exchanged_the_answers_do_so_only_once():
    columns = {"answer": "wrong_answer", "wrong_answer": "answer"}
    rows = hg.read_prompts([{"prompt": "w7", "answer": "w5", "wrong_answer": "w6"}], columns=columns)
    with pytest.warns(UserWarning, match="read already"):
        [row], _ = ReadOptions(columns).rows(rows)
    assert (row.answers, row.wrong_answers) == (("w6",), ("w5",))


def test_the_columns_that_rows_were_read_with_may_be_given_again():
    columns = {"prompt": "text", "answer": "answer", "wrong_answer": ""}
    rows = hg.read_prompts([{"text": "w7", "answer": "w5", "wrong_answer": "w6"}], columns=columns)
    assert ReadOptions(columns).rows(rows) == ([hg.Row(number=1, prompt="w7", answers=("w5",))], [])
