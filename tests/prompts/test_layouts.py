import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from jax_headgate._prompts import Row, read_prompts, refuse_rows


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        path = tmp_path / ("p.csv" if isinstance(data, str) else "p.json")
        path.write_text(data if isinstance(data, str) else json.dumps(data), encoding="utf-8")
        return [(r.prompt, r.answers, r.wrong_answers, r.counterfactual) for r in read_prompts(path, **options)]

    return read


def test_auto_circuit_lists_are_alternatives_counted_once(read):
    row = {"clean": "from 1732 to 17", "corrupt": "from 1701 to 17", "answers": ["33", "34", "33"]}
    data = {"seq_labels": ["a"], "word_idxs": {"end": 4}, "prompts": [row | {"wrong_answers": ["31"]}]}
    assert read(data) == [("from 1732 to 17", ("33", "34"), ("31",), "from 1701 to 17")]


EAP_IG = ",clean,corrupted,corrupted_hard,correct_idx,incorrect_idx,label\n0,a to,b to,c to,5335,1757,Mary\n"


def test_eap_ig_token_ids_are_used_only_when_asked_for(read):
    assert read(EAP_IG, token_ids=True) == [("a to", ((5335,),), ((1757,),), "b to")]
    for columns in (None, {"answer": "correct_idx"}, {"counterfactual": "corrupted_hard"}):
        with pytest.raises(ValueError, match=r"another model's: pass `token_ids=True`"):
            read(EAP_IG, columns=columns)
    with pytest.raises(ValueError, match="row 1: correct_idx is 'x', which is not a token id"):
        read(EAP_IG.replace("5335", "x"), token_ids=True)


def test_eap_ig_is_read_without_its_token_ids_when_the_answer_is_mapped(read):
    assert read(EAP_IG, columns={"answer": "label"}) == [("a to", ("Mary",), (), "b to")]
    assert read(EAP_IG, columns={"answer": ""}) == [("a to", (), (), "b to")]
    assert read(EAP_IG, columns={"prompt": "corrupted", "counterfactual": "clean"}) == [("b to", (), (), "a to")]


def test_blimp_uses_its_prefix_where_there_is_one_and_whole_sentences_elsewhere(read):
    whole = {"sentence_good": "Cats purr.", "sentence_bad": "Cats purrs.", "UID": "mine", "pairID": "0"}
    prefix = {"one_prefix_prefix": "Cats", "one_prefix_word_good": "purr", "one_prefix_word_bad": "purrs"}
    expected = [("Cats", ("purr",), ("purrs",), None), ("", ("Cats purr.",), ("Cats purrs.",), None)]
    assert read([whole | prefix, whole]) == expected
    assert read([whole]) == read(pd.DataFrame([whole]).to_csv()) == expected[1:]
    assert read([whole | prefix], columns={"prompt": "sentence_good"}) == [("Cats purr.", (), (), None)]
    with pytest.raises(ValueError, match="row 1: sentence_bad is empty"):
        read([{"sentence_good": "Cats purr."}])


def test_counterfact_fills_in_its_subject(read):
    rewrite = {"prompt": "{} stands in", "subject": "The {Tower}", "relation_id": "P1"}
    rewrite |= {"target_true": {"str": "Paris", "id": "Q1"}, "target_new": {"str": "Rome", "id": "Q2"}}
    case = {"case_id": 0, "requested_rewrite": rewrite, "paraphrase_prompts": ["It is in"]}
    expected = [("The {Tower} stands in", ("Paris",), ("Rome",), None)]
    assert read([case]) == read(case) == read([rewrite]) == read(pd.json_normalize(case).to_csv()) == expected
    assert read([case], columns={"prompt": "paraphrase_prompts.0"})[0][:2] == ("It is in", ("Paris",))
    with pytest.raises(ValueError, match=r"row 2: requested_rewrite.prompt needs \{\}"):
        read([case, {"requested_rewrite": rewrite | {"subject": ""}}])


def test_columns_map_any_other_layout(read):
    assert read("My set\nText;Label;answer\na;1;b\n", columns={"prompt": "text", "answer": "label"}) == [
        ("a", ("1",), (), None)
    ]
    nested = [{"q": {"text": "a"}, "choices": ["x", "y"]}]
    columns = {"prompt": "q.text", "answer": "choices.1", "Wrong Answer": "choices.0"}
    assert read(nested, columns=columns) == [("a", ("y",), ("x",), None)]
    with pytest.raises(ValueError, match=r"maps answer to 'lable'.*'q', 'choices'"):
        read(nested, columns={"prompt": "q.text", "answer": "lable"})
    with pytest.raises(ValueError, match="maps 'text', which is not one of prompt, answer"):
        read(nested, columns={"text": "prompt"})


@pytest.mark.parametrize("name", ["wrong_anwser", "wrong", "Incorrect answer", "distractor", "wrong_answer_1"])
def test_a_near_miss_is_never_dropped_silently(read, name):
    data = f"prompt,answer,{name}\na,b,c\n"
    with pytest.raises(ValueError, match=f"'{name}' looks like 'wrong_answer'"):
        read(data)
    assert read(data, columns={"wrong_answer": name})[0][2] == ("c",)
    assert read(data, columns={"wrong_answer": ""})[0][2] == ()


def test_unrelated_columns_are_ignored_and_rival_ones_refused(read):
    assert read("id,prompt,prompt_len,answer,pair_id,notes\n1,a,1,b,2,\n") == [("a", ("b",), (), None)]
    with pytest.raises(ValueError, match="both 'prompt' and 'clean' could be the prompt"):
        read("prompt,clean\na,b\n")
    with pytest.raises(ValueError, match=r"'answer\.1' looks like 'answer'"):
        read("prompt,answer,answer.1\na,b,c\n")
    with pytest.raises(ValueError, match="a wrong_answer but no answer"):
        read("prompt,wrong_answer\na,b\n")


def test_all_bad_rows_are_reported_together(read):
    with pytest.raises(ValueError) as error:
        read("prompt,answer,wrong_answer\na,b,c\n,b,c\na,b,\na,b,c,d\na,b\n")
    assert str(error.value).split("p.csv: ")[1] == (
        "4 bad rows: row 2: prompt is empty; row 3, row 5: wrong_answer is empty, though other rows have "
        "one; row 4: more cells than the header has names: quote any text that holds ','"
    )


def test_thousands_of_bad_rows_make_one_short_line():
    refuse_rows([])
    with pytest.raises(ValueError, match=r"^5,000 bad rows: row 1: cause 1 here; .* and 4,982 more$") as error:
        refuse_rows([(i, f"cause {i}\nhere") for i in range(1, 5001)])
    assert len(str(error.value)) < 400


def test_python_lists_frames_and_rows():
    record = {"prompt": "a", "pair": "b", "counterfactual": "c", "counterfactual_pair": "d", "template": 1}
    expected = [Row(number=1, **record | {"template": "1"}, answers=("0",))]
    records = [record | {"answer": np.int64(0), "wrong_answer": None}]
    frame = pd.DataFrame(records)
    assert read_prompts(records) == read_prompts(frame) == read_prompts(frame.convert_dtypes()) == expected
    assert read_prompts(expected) == expected
    assert read_prompts(iter([" a", "b"])) == [Row(number=1, prompt=" a"), Row(number=2, prompt="b")]


def test_integers_in_a_list_or_array_are_one_token_sequence():
    [row] = read_prompts(
        [{"prompt": jnp.arange(3), "counterfactual": (3, 4, 5), "answer": [7, 8], "wrong_answer": [[9], "x"]}]
    )
    assert (row.prompt, row.counterfactual) == ((0, 1, 2), (3, 4, 5))
    assert (row.answers, row.wrong_answers) == (((7, 8),), ((9,), "x"))
    assert [row.prompt for row in read_prompts(np.arange(4).reshape(2, 2))] == [(0, 1), (2, 3)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no prompts"),
        (7, "must be a path, a list or a pandas frame"),
        (["a", "", None], "row 2, row 3: prompt is empty"),
        ([{"prompt": [1, -1]}], "negative token id"),
        ([{"prompt": ["a", "b"]}], "prompt must be text, not a list"),
        ([{"prompt": "a", "answer": ["b", ""]}], "empty alternative"),
        ([{"prompt": "a", "answer": True}], "give it as text"),
        (
            pd.DataFrame({"prompt": ["a", "b"], "answer": [7, None]}),
            "row 1: .*whole float.*row 2: answer is empty",
        ),
    ],
)
def test_doubtful_python_values_are_refused(source, message):
    with pytest.raises(ValueError, match=message):
        read_prompts(source)
